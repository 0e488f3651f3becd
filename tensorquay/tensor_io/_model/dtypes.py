"""The element types that can be stored, and their names."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, TypeVar

import numpy as np

from tensorquay.tensor_io._model import stand_ins
from tensorquay.tensor_io._model.index import Shape

K = TypeVar("K")


@cache
def _named(name: str) -> np.dtype[Any]:
    try:
        return stand_ins.BY_NAME[name] if name in stand_ins.BY_NAME else np.dtype(name)
    except TypeError:
        return stand_ins.from_ml_dtypes(name)


class DtypeTable(Mapping[K, np.dtype[Any]]):
    """A format's or a framework's keys for dtypes, which are given by NumPy's names.

    It gives a stand-in where there is one, and finds the key of both that and the real dtype.
    """

    def __init__(self, names: Mapping[K, str]) -> None:
        self._names = names
        self._keys = {name: key for key, name in reversed(list(names.items()))}
        self.key_of = cache(self._key_of)

    def _key_of(self, dtype: np.dtype[Any]) -> K | None:
        """The first key of a dtype, or None."""
        return self._keys.get(stand_ins.name_of(dtype)) if dtype.isnative else None

    def __getitem__(self, key: K) -> np.dtype[Any]:
        return _named(self._names[key])

    def __contains__(self, key: object) -> bool:
        return key in self._names

    def __iter__(self) -> Iterator[K]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


_SAFETENSORS_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
BY_SAFETENSORS_NAME = DtypeTable(_SAFETENSORS_NAMES)
PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}

BY_NAME = DtypeTable({name: name for name in (*_SAFETENSORS_NAMES.values(), "complex128")})
"""By NumPy's names, which torch and JAX share."""
_NARROW = (
    *("int2", "uint2", "int4", "uint4", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"),
    *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"),
)
NARROW = DtypeTable({name: name for name in _NARROW})
"""Our writers store no tensor of these, but Orbax may, and a configuration may name one."""
BYTE = np.dtype(np.uint8)


def is_floating(dtype: np.dtype[Any]) -> bool:
    return "float" in (BY_NAME.key_of(dtype) or "")


def packed_shape(shape: Shape, bits: int, nbytes: int) -> Shape:
    """The shape in bytes of a sub-byte tensor: its rows if they are whole bytes, else flat."""
    if shape and shape[-1] * bits % 8 == 0:
        return (*shape[:-1], shape[-1] * bits // 8)
    return (nbytes,)
