"""The one host copy of an incremental run's state, and what a new state changes in it.

The comparison happens as the copy is brought up to date, so the old values need no second copy,
and a background save writes from this one.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_digest, xxh3_128_digest, xxh3_128_hexdigest

from tensorquay._fork import after_fork
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.tensor_io._formats.incremental import patches as codec
from tensorquay.tensor_io._model.host_memory import allocate
from tensorquay.tensor_io._model.index import Array
from tensorquay.tensor_io._model.outgoing import STAGING_BYTES, OutgoingTensor, batches
from tensorquay.tensor_io._write.staging import thread_count

_LARGEST_PATCH = 0.25
"""Of its tensor's size. A load would spend more on a larger one than the save gains."""
_ROW_BYTES = 32  # What a patch adds to the index.
_SMALLEST_MAPPING = 1 << 20
_LONGEST_SHORT_INPUT = 240  # Past this, XXH3-64 is by its definition the low half of XXH3-128.


class Copy(NamedTuple):
    """One tensor's bytes, and the XXH3-128 of each of their chunks."""

    data: Array
    digests: list[bytes]
    hash: str


class Change(NamedTuple):
    copy: Copy
    old_hash: str | None
    """That of the values that `frames` apply to. None if there is no patch."""
    frames: list[codec.Frame]

    def checksums(self, chunk_size: int) -> bytes:
        checksums = [digest[8:] for digest in self.copy.digests]
        last = self.copy.data[(len(checksums) - 1) * chunk_size :]
        if 0 < len(last) <= _LONGEST_SHORT_INPUT:
            checksums[-1] = xxh3_64_digest(last.data)
        return b"".join(checksums)


class _Task(NamedTuple):
    tensor: OutgoingTensor
    old: Copy | None
    nbytes: int


class HostCopy:
    """A save takes the copies out and gives them back, so two saves never change the same one."""

    _spare: list[dict[Hashable, Copy]]

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size
        self._forget()
        after_fork(self, HostCopy._forget)

    def update(self, tensors: Mapping[Hashable, OutgoingTensor]) -> dict[Hashable, Change]:
        """Copies the tensors, and points each at its copy."""
        old = self._spare.pop() if self._spare else {}
        tasks = [_Task(it, old.pop(key, None), it.nbytes) for key, it in tensors.items()]
        del old  # What the state no longer has is freed before anything is allocated.
        runs = [partial(self._update_each, batch) for batch in batches(tasks, STAGING_BYTES)]
        changes = runtime.workers.run_all(runs, thread_count(list(tensors.values())))
        return dict(zip(tensors, chain.from_iterable(changes), strict=True))

    def give_back(self, changes: Mapping[Hashable, Change]) -> None:
        self._spare = [{key: change.copy for key, change in changes.items()}]

    def _update_each(self, tasks: Sequence[_Task]) -> list[Change]:
        return [self._update(tensor, old) for tensor, old, _ in tasks]

    def _update(self, tensor: OutgoingTensor, old: Copy | None) -> Change:
        size, element = self.chunk_size, codec.element_type(tensor.dtype, self.chunk_size)
        data = _allocate(tensor.nbytes) if old is None else old.data
        room = -1 if old is None else int(_LARGEST_PATCH * tensor.nbytes) - _ROW_BYTES
        digests: list[bytes] = []
        frames: list[codec.Frame] = []
        for number, chunk in enumerate(_chunks(tensor.buffers(), size)):
            digest = xxh3_128_digest(chunk) if room >= 0 else None
            frame: codec.Frame = b""
            if old is None or digest != old.digests[number]:
                held = data[number * size : (number + 1) * size]
                new = np.frombuffer(chunk, element)
                frame = (room >= 0 and codec.encode_frame(held.view(element), new)) or held.data
                np.copyto(held.view(element), new)
                # If another thread has changed the chunk meanwhile, the frame does not lead to the
                # copy, and every later patch would be wrong too.
                digests.append(xxh3_128_digest(held.data))
                room = room if digests[-1] == digest else -1
            else:
                digests.append(old.digests[number])
            frames.append(frame)
            room -= codec.TABLE_ROW.size + len(frame)
        tensor.source = np.ndarray(tensor.shape, tensor.dtype, data)
        copy = Copy(data, digests, xxh3_128_hexdigest(b"".join(digests)))
        if old is None or room < 0 or old.hash == copy.hash:
            return Change(copy, None, [])
        return Change(copy, old.hash, frames)

    def _forget(self) -> None:
        self._spare = []

    def __reduce__(self) -> tuple[Any, ...]:
        return HostCopy, (self.chunk_size,)  # The copies stay with their process.


def _allocate(nbytes: int) -> Array:
    if nbytes < _SMALLEST_MAPPING:
        return np.empty(nbytes, np.uint8)
    return np.frombuffer(allocate(nbytes).pages, np.uint8)


def _chunks(buffers: Iterable[memoryview], size: int) -> Iterator[memoryview]:
    """The same bytes in buffers of `size`. Only those that span two of the given are copied."""
    started = bytearray()
    for buffer in buffers:
        head = min(len(buffer), -len(started) % size)
        started += buffer[:head]
        if len(started) == size:
            yield memoryview(started)
            started = bytearray()
        tail = len(buffer) - (len(buffer) - head) % size
        yield from (buffer[at : at + size] for at in range(head, tail, size))
        started += buffer[tail:]
    if started:
        yield memoryview(started)
