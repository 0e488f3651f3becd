"""Stand-ins for bfloat16 and the float8 types, which spare the slow import of ml_dtypes.

Entries, outgoing tensors and the arrays that move between them have a stand-in: a record of the
same size that holds the bits. It can be copied, compared and byte-swapped, but has no arithmetic.
So an array goes through `hidden` as it comes in, through `real` before it is handed out or computed
on, and through `assign` to get another dtype. All other dtypes pass through these unchanged.
"""

from functools import cache
from typing import Any

import numpy as np

from tensorquay._imports import import_part
from tensorquay.tensor_io._model.index import Array, Shape

_FLOAT8 = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_SIZES = {"bfloat16": "u2"} | {f"float8_{name}": "u1" for name in _FLOAT8}
# With a second field, NumPy refuses to cast the bits as if they were an integer. It is an empty
# record, since an empty field of any other type makes copies 15 times as slow.
_NOTHING = np.dtype([])
BY_NAME = {
    name: np.dtype([(name, bits), ("stand-in", _NOTHING)], align=True)
    for name, bits in _SIZES.items()
}
_NAMES = {dtype: name for name, dtype in BY_NAME.items()}
_BFLOAT16 = BY_NAME["bfloat16"]
_ELEMENTS_AT_ONCE = 1 << 16  # The steps of a cast then stay in the processor's cache.


def is_stand_in(dtype: np.dtype[Any]) -> bool:
    return dtype.names is not None and dtype in _NAMES


def name_of(dtype: np.dtype[Any]) -> str:
    """The real dtype's `name`."""
    return _NAMES.get(dtype) or dtype.name


def shown(dtype: np.dtype[Any]) -> str:
    """The real dtype as it is printed."""
    return _NAMES.get(dtype) or str(dtype)


def hidden_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if (stand_in := BY_NAME.get(dtype.type.__name__)) is None:
        return dtype
    return stand_in if dtype.isnative else stand_in.newbyteorder()


def hidden(array: Array) -> Array:
    return array.view(hidden_dtype(array.dtype)) if array.dtype.type.__name__ in BY_NAME else array


def real_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return from_ml_dtypes(_NAMES[dtype]) if is_stand_in(dtype) else dtype


def real(array: Array) -> Array:
    """A view with the real dtype, or else the array itself that `hidden` made this one of."""
    if not is_stand_in(array.dtype):
        return array
    view, base = array.view(real_dtype(array.dtype)), array.base
    if type(base) is np.ndarray and base.dtype == view.dtype:
        return base if base.__array_interface__ == view.__array_interface__ else view
    return view


def empty_to_hand_out(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Like `np.empty`, but `real` makes of it an array that owns its memory."""
    array = np.empty(shape, real_dtype(dtype))
    return hidden(array) if is_stand_in(dtype) else array


@cache
def from_ml_dtypes(name: str) -> np.dtype[Any]:
    """Its release 0.7 takes most of a second to import."""
    kind: type[np.generic] = getattr(import_part("ml_dtypes"), name)
    return np.dtype(kind)


def _bits(array: Array) -> Array:
    """A stand-in's elements as unsigned integers."""
    return array[_NAMES[array.dtype]]


def assign(target: Array, values: Array) -> None:
    """`target[...] = values`. The usual casts to and from bfloat16 need no ml_dtypes."""
    if target.dtype == values.dtype:
        target[...] = values
    elif target.dtype.names and not target.dtype.isnative:
        target[...] = cast(values, target.dtype.newbyteorder("="))
    elif values.dtype.names and not values.dtype.isnative:
        assign(target, values.astype(values.dtype.newbyteorder("=")))
    elif values.dtype == _BFLOAT16 and target.dtype.char in "efd":
        _widen(_bits(values), target)
    elif target.dtype == _BFLOAT16 and values.dtype.char in "ef":
        _round(values, _bits(target))
    else:
        real(target)[...] = real(values)


def cast(values: Array, dtype: np.dtype[Any]) -> Array:
    """`values.astype(dtype)`."""
    if not is_stand_in(values.dtype) and not is_stand_in(dtype):
        return values.astype(dtype)
    assign(result := np.empty(values.shape, dtype), values)
    return result


def is_finite(array: Array) -> bool:
    if array.dtype == _BFLOAT16:
        return bool((_bits(array) & 0x7F80).max(initial=0) != 0x7F80)
    return bool(np.isfinite(real(array)).all())


def _in_runs(source: Array, target: Array, *dtypes: type[np.generic]) -> np.nditer:
    return np.nditer(
        (source, target),
        ("external_loop", "buffered", "zerosize_ok"),
        (("readonly",), ("writeonly",)),
        dtypes,
        casting="unsafe",
        buffersize=_ELEMENTS_AT_ONCE,
    )


def _widen(halves: Array, target: Array) -> None:
    """A bfloat16 is the upper half of a float32."""
    with _in_runs(halves, target, np.uint32, np.float32) as runs:
        for source, result in runs:
            np.left_shift(source, 16, out=result.view(np.uint32))
            if target.itemsize == 2 and (is_nan := np.isnan(result)).any():
                result[is_nan] = np.copysign(np.nan, result[is_nan])  # Quiet, as in ml_dtypes.


def _round(values: Array, halves: Array) -> None:
    """To the nearest, and ties to even."""
    with _in_runs(values, halves, np.float32, np.uint32) as runs:
        for source, result in runs:
            whole = source.view(np.uint32)
            np.right_shift(whole, 16, out=result)
            result &= 1
            result += 0x7FFF
            result += whole
            result >>= 16
            if (is_nan := np.isnan(source)).any():
                result[is_nan] = whole[is_nan] >> 16 & 0x8000 | 0x7FC0
