"""Copies a state's tensors into memory that is kept from one background save to the next."""

import os
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorquay.filesystems._core.runtime import runtime
from tensorquay.tensor_io._model import stand_ins
from tensorquay.tensor_io._model.host_memory import HostMemory, allocate
from tensorquay.tensor_io._model.index import Array
from tensorquay.tensor_io._model.outgoing import (
    STAGING_BYTES,
    DeviceSource,
    OutgoingTensor,
    batches,
    boxes,
    view_of,
)

_ALIGNMENT = 64
_HOST_BOX_BYTES = 64 << 20  # Large copies bypass the processor's caches, which is faster.
_MOST_THREADS = 16  # More would only compete for memory bandwidth.


class _Copy(NamedTuple):
    tensor: OutgoingTensor
    staged: Array
    box: tuple[slice, ...]
    nbytes: int


def snapshot(tensors: Sequence[OutgoingTensor], memory: HostMemory | None) -> HostMemory:
    """Points each tensor at a copy of its values, in `memory` if that is large enough.

    Returns the memory that holds the copies. The caller must keep no other reference to `memory`,
    so that it is freed before a larger one is filled.
    """
    sizes = [tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors]
    if memory is None or len(memory.pages) < sum(sizes):
        memory = allocate(sum(sizes))
    on_device = [(it.source, it.nbytes) for it in tensors if isinstance(it.source, DeviceSource)]
    if 2 * sum(nbytes for _, nbytes in on_device) > len(memory.pages):  # Pinned memory is scarce.
        memory.pin(on_device[0][0].pin)
    whole = np.frombuffer(memory.pages, np.uint8)
    arrays, copies, offset = [], [], 0
    for tensor, size in zip(tensors, sizes, strict=True):
        if tensor.dtype.hasobject:  # NumPy would take the last snapshot's bytes for pointers.
            arrays.append(tensor.read().copy())
            continue
        arrays.append(staged := np.ndarray(tensor.shape, tensor.dtype, whole, offset))
        offset += size
        most_bytes = tensor.staging_bytes if callable(tensor.source) else _HOST_BOX_BYTES
        for box in boxes(tensor.shape, tensor.dtype.itemsize, most_bytes):
            copies.append(_Copy(tensor, staged, box, view_of(staged, box).nbytes))
    # Large copies go first, so that the threads finish together. The boxes of a tensor that is not
    # in memory stay side by side, since its source may hold a temporary file until the last one.
    copies.sort(key=lambda it: -(it.tensor if callable(it.tensor.source) else it).nbytes)
    tasks = [partial(_copy, batch) for batch in batches(copies, STAGING_BYTES)]
    runtime.workers.run_all(tasks, thread_count(tensors))
    for tensor, staged in zip(tensors, arrays, strict=True):
        tensor.source = staged
    return memory


def _copy(batch: Sequence[_Copy]) -> None:
    for tensor, staged, box, _ in batch:
        source, out = tensor.source, view_of(staged, box)
        if isinstance(source, DeviceSource):
            source.copy_out(box, out)
        else:
            stand_ins.assign(out, source(box) if callable(source) else view_of(source, box))


def thread_count(tensors: Sequence[OutgoingTensor]) -> int:
    most = min(os.cpu_count() or 1, _MOST_THREADS)
    if any(callable(tensor.source) for tensor in tensors):  # Each thread holds one box in memory.
        return max(1, min(most, runtime.settings.io.max_buffer_bytes // STAGING_BYTES))
    return most
