"""The values in the sample files. Every peer's environment can import this."""

import collections
import datetime as dt
import decimal
import fractions
import math
import pathlib
import uuid
import zlib
from argparse import Namespace

import ml_dtypes
import numpy as np

PLAIN = [
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64", "complex64", "complex128",
]  # fmt: skip
FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
TORCH = [*PLAIN, "bfloat16", *FLOAT8, "float8_e8m0fnu"]
TORCH_BITS = ["bits8", "bits1x8", "bits2x4", "bits4x2"]
TORCH_QUANTIZED = ["qint8", "quint8", "qint32", "quint4x2", "quint2x4"]
SUB_BYTE = {"int4": 4, "uint4": 4, "int2": 2, "uint2": 2, "float4_e2m1fn": 4}
TENSORFLOW = [*PLAIN, "bfloat16", *FLOAT8, "float8_e4m3b11fnuz", *SUB_BYTE]
TENSORFLOW_QUANTIZED = ["qint8", "quint8", "qint16", "quint16", "qint32"]
NUMPY = [*PLAIN, "S3", "datetime64[ms]", "timedelta64[s]", "<i2,<f4"]
GGUF = ["int8", "int16", "int32", "int64", "float16", "float32", "float64"]

STRINGS = np.array([[b"", b"\0\xff\0"], ["naïve".encode(), b"long " * 60]], object)


def values(dtype, shape=(3, 5), seed=""):
    """Arbitrary bit patterns, NaNs included, which are the same with any version of NumPy."""
    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    positions = np.arange(math.prod(shape) * dtype.itemsize, dtype=np.uint64)
    mixed = (positions + np.uint64(zlib.crc32(f"{dtype}{seed}".encode()))) * np.uint64(2654435761)
    mask = (1 << {"bool": 1, **SUB_BYTE}.get(dtype.name, 8)) - 1
    return ((mixed * mixed >> np.uint64(40)).astype("u1") & mask).view(dtype).reshape(shape)


def counting(*shape):
    return np.arange(math.prod(shape), dtype="float32").reshape(shape)


def assert_same(actual, expected):
    """Equal in dtype, shape and every bit."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.hasobject:
        assert actual.tolist() == expected.tolist()
    else:
        assert actual.tobytes() == expected.tobytes()


def assert_all_same(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name in expected:
        assert_same(actual[name], expected[name])


def pickled_values():
    zone = dt.timezone(dt.timedelta(hours=-3), "west")
    return [
        *(pathlib.Path("/runs/a"), pathlib.PureWindowsPath("c:/a"), pathlib.PurePosixPath()),
        *(dt.date(2020, 2, 29), dt.time(1, 2, 3, 4), dt.timedelta(-1, 2, 3), zone),
        *(dt.datetime(2020, 1, 2, 3, 4, 5, 600_000, dt.UTC), {dt.date.max: {pathlib.Path("k")}}),
        *(decimal.Decimal("0.10"), fractions.Fraction(-1, 3), uuid.UUID(int=7), range(0)),
        *(slice(1, None), ..., int, str, float, np.float32, np.dtype(">i2")),
        *(collections.deque([1, 2], 5), collections.deque([3]), Namespace(), Namespace(a=[1])),
    ]
