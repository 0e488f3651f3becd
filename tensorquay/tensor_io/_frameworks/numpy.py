"""NumPy arrays, which the other frameworks' tensors pass through."""

import ctypes
from typing import Any

import numpy as np

from tensorquay.tensor_io._frameworks import Described, Placement
from tensorquay.tensor_io._model import stand_ins
from tensorquay.tensor_io._model.index import Array, Entry
from tensorquay.tensor_io._model.outgoing import OutgoingTensor

TAKES_WHOLE_ARRAYS = False


def describe(name: str, tensor: Array) -> Described:
    if type(tensor) not in (np.ndarray, np.memmap):
        raise TypeError(f"a {type(tensor).__name__} is more than its elements; use np.asarray")
    tensor = stand_ins.hidden(tensor)
    dtype, shape = tensor.dtype, tensor.shape
    memory = (_address(tensor), shape, tensor.strides, dtype) if tensor.size else None
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    return Described(OutgoingTensor(name, native, shape, tensor), "numpy", memory)


def _address(array: Array) -> int:
    """`array.ctypes` takes three times as long, which counts with many small tensors."""
    if array.flags.carray and array.dtype.kind in "biufc":
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    return array.ctypes.data


def destination(tensor: Array) -> Array:
    if not tensor.flags.writeable:
        raise TypeError("it is read-only")
    axes = zip(tensor.shape, tensor.strides, strict=True)
    if tensor.size and any(n > 1 and not step for n, step in axes):
        raise TypeError("its elements share memory, as after a broadcast")
    return stand_ins.hidden(np.asarray(tensor))


def placement(leaf: Array) -> Placement:
    return Placement(leaf.shape, describe("", leaf).tensor.dtype, "numpy")


def resolve_device(device: Any) -> None:
    return None


def allocate(entry: Entry, dtype: np.dtype[Any], device: None) -> Array:
    empty = np.empty if dtype.names is None else stand_ins.empty_to_hand_out
    return empty(entry.shape, dtype)


def finish(entry: Entry, filled: Array, kind: str, device: None) -> Array:
    return filled if filled.dtype.names is None else stand_ins.real(filled)


def local_boxes(entry: Entry, device: None) -> None:
    return None
