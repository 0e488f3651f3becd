"""Rebuilds the bytes, NumPy scalars and NumPy arrays that a pickle describes."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.parsing import corrupt, extended_dtype
from tensorquay.tensor_io._formats.torch.pickle import Call, Global
from tensorquay.tensor_io._model.index import Array
from tensorquay.tensor_io._model.limits import element_count
from tensorquay.tensor_io._model.stand_ins import real_dtype

_BUILDER = re.compile(r"numpy\._?core\.(?:multiarray|numeric)\.(scalar|_reconstruct|_frombuffer)")
_SIMPLE_TYPE = re.compile(r"[biufcSU][1-9][0-9]{0,7}")

CountBytes = Callable[[int], None]
"""Is called with a number of bytes before they are copied, and raises past a limit."""


def as_bytes(node: Any, count_bytes: CountBytes) -> bytes | None:
    """Before protocol 3, bytes are pickled as a call that encodes a string."""
    match node:
        case bytes() | bytearray():
            count_bytes(len(node))
            return bytes(node)
        case Call(name="_codecs.encode", args=(str(text), "latin1" | "latin-1")):
            count_bytes(len(text))
            return text.encode("latin1")
        case Call(name="builtins.bytes", args=()):
            return b""
    return None


def as_dtype(node: Any) -> np.dtype[Any] | None:
    """Returns None for objects, records and dates, which stay placeholders."""
    match node:
        case Call(name="numpy.dtype", args=(kind, *_), state=(_, "<" | ">" | "|" as order, *_)):
            if type(kind) is str and _SIMPLE_TYPE.fullmatch(kind):
                return np.dtype(f"{order}{kind}")
            if type(kind) is Global and kind.name.startswith("ml_dtypes.") and order != ">":
                dtype = extended_dtype(kind.name.removeprefix("ml_dtypes."))
                return None if dtype is None else real_dtype(dtype)
    return None


def as_numpy(node: Call, location: Location, count_bytes: CountBytes) -> Array | np.generic | None:
    """Returns None for other objects. A malformed value raises `ValueError` or `TypeError`."""
    builder = _BUILDER.fullmatch(node.name)
    axes: Any = None
    shape: Any
    match builder and builder[1], node.args, node.state:
        case "scalar", (kind, data), _:
            shape, fortran = (), False
        case "_reconstruct", _, (_, tuple(shape), kind, bool(fortran), data):
            pass
        case "_frombuffer", (data, kind, tuple(shape), "C" | "F" as order), _:
            fortran = order == "F"
        case "_frombuffer", (data, kind, tuple(shape), "K", tuple(axes)), _:
            fortran = False
        case _:
            return None
    if (dtype := as_dtype(kind)) is None:
        return None
    if type(data) is str:  # Python 2 pickled bytes as strings.
        data = data.encode(errors="surrogateescape")
    data = as_bytes(data, count_bytes)
    if data is None or element_count(shape, "NumPy array", location) * dtype.itemsize != len(data):
        raise corrupt(location, "a pickled NumPy value's bytes do not fit its shape")
    array: Array = np.ndarray(shape, dtype, data, order="F" if fortran else "C").transpose(
        range(len(shape)) if axes is None else axes
    )
    if not dtype.isnative:
        array = array.astype(dtype.newbyteorder("="))
    if dtype.kind == "U" and np.frombuffer(array.tobytes(), "u4").max(initial=0) > 0x10FFFF:
        raise corrupt(location, "a pickled NumPy string is not Unicode")
    return array[()] if node.name.endswith("scalar") else array
