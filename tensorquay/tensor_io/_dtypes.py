"""The element types that can be stored, and their names."""

from typing import Any

import ml_dtypes
import numpy as np

from tensorquay.tensor_io._index import Shape

BY_SAFETENSORS_NAME: dict[str, np.dtype[Any]] = {
    name: np.dtype(kind)
    for name, kind in {
        "BOOL": np.bool_,
        "U8": np.uint8,
        "I8": np.int8,
        "U16": np.uint16,
        "I16": np.int16,
        "U32": np.uint32,
        "I32": np.int32,
        "U64": np.uint64,
        "I64": np.int64,
        "F16": np.float16,
        "F32": np.float32,
        "F64": np.float64,
        "C64": np.complex64,
        "BF16": ml_dtypes.bfloat16,
        "F8_E4M3": ml_dtypes.float8_e4m3fn,
        "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
        "F8_E5M2": ml_dtypes.float8_e5m2,
        "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
        "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    }.items()
}
SAFETENSORS_NAME = {dtype: name for name, dtype in BY_SAFETENSORS_NAME.items()}
PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}

BY_NAME = {dtype.name: dtype for dtype in (*SAFETENSORS_NAME, np.dtype(np.complex128))}
"""By NumPy's names, which torch and JAX share."""
FLOATING = frozenset(dtype for name, dtype in BY_NAME.items() if "float" in name)
BYTE = np.dtype(np.uint8)


def packed_shape(shape: Shape, bits: int, nbytes: int) -> Shape:
    """The shape in bytes of a sub-byte tensor: its rows if they are whole bytes, else flat."""
    if shape and shape[-1] * bits % 8 == 0:
        return (*shape[:-1], shape[-1] * bits // 8)
    return (nbytes,)
