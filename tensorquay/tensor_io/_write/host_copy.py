"""The one host copy of an incremental run's state, and what a new state changes in it.

The comparison happens as the copy is brought up to date, so the old values need no second copy,
and a background save writes from this one. A tensor that is plainly too changed for a patch needs
no comparison, so a blocking save copies it while it is already writing.
"""

import threading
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
_REPLACED_SHARE = 2 / 3  # Far above what patches hold, which leaves room for a sample's error.
_LATE_PART_BYTES = 4 << 20


class Copy(NamedTuple):
    """One tensor's bytes, and the XXH3-128 of each of their chunks."""

    data: Array
    digests: list[bytes]

    @property
    def hash(self) -> str:
        return xxh3_128_hexdigest(b"".join(self.digests))


class _LatePart:
    """Some chunks that are still to be copied, by the first thread that comes to them."""

    def __init__(self, copy: Copy, new: Array, span: slice, chunk_size: int) -> None:
        self._copy, self._span, self._chunk_size = copy, span, chunk_size
        self._new: Array | None = new[span]
        self._lock = threading.RLock()
        self.is_done = False

    def fill(self) -> memoryview:
        held, size = self._copy.data[self._span], self._chunk_size
        with self._lock:
            if self._new is not None:
                for at in range(0, len(held), size):
                    np.copyto(chunk := held[at : at + size], self._new[at : at + size])
                    number = (self._span.start + at) // size
                    self._copy.digests[number] = xxh3_128_digest(chunk.data)
                self._new, self.is_done = None, True
        return held.data

    def cancel(self) -> None:
        with self._lock:
            self._new = None


class Change(NamedTuple):
    copy: Copy
    old_hash: str | None = None
    """That of the values that `frames` apply to. None if there is no patch."""
    frames: Sequence[codec.Frame] = ()
    late_parts: Sequence[_LatePart] = ()
    """With these, the copy's digests and hash are right only after `values` has been read."""

    def values(self) -> Iterable[memoryview]:
        return map(_LatePart.fill, self.late_parts) if self.late_parts else [self.copy.data.data]

    def patch(self) -> Iterable[memoryview]:
        return map(memoryview, (codec.encode_table(self.frames), *self.frames))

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

    def update(
        self, tensors: Mapping[Hashable, OutgoingTensor], *, may_be_late: bool
    ) -> dict[Hashable, Change]:
        """Copies the tensors, and points each at its copy.

        If it `may_be_late`, some are left to be copied, and their memory is read until `give_back`.
        """
        old = self._spare.pop() if self._spare else {}
        tasks = {key: _Task(it, old.pop(key, None), it.nbytes) for key, it in tensors.items()}
        del old  # What the state no longer has is freed before anything is allocated.
        late = {key: it for key in tasks if may_be_late and (it := self._if_replaced(tasks[key]))}
        tasks = {key: task for key, task in tasks.items() if key not in late}
        runs = [partial(self._update_each, it) for it in batches(tasks.values(), STAGING_BYTES)]
        threads = thread_count([task.tensor for task in tasks.values()])
        changes = chain.from_iterable(runtime.workers.run_all(runs, threads))
        return dict(zip(tasks, changes, strict=True)) | late

    def copy_ahead(self, changes: Mapping[Hashable, Change]) -> None:
        """Sets workers to the late parts. They leave one core to the writer."""
        waiting = iter(parts := _late_parts(changes))
        for _ in range(min(max(thread_count(()) - 1, 1), len(parts))):
            runtime.workers.submit(partial(_fill_each, waiting))

    def give_back(self, changes: Mapping[Hashable, Change], *, finish: bool) -> None:
        """Unless it is to `finish` them, copies that still lack parts are dropped."""
        parts = _late_parts(changes)
        try:
            _fill_each(parts if finish else ())  # Another rank may have written these.
        finally:
            for part in reversed(parts):
                part.cancel()
        done = (key for key, it in changes.items() if all(part.is_done for part in it.late_parts))
        self._spare = [{key: changes[key].copy for key in done}]

    def _if_replaced(self, task: _Task) -> Change | None:
        """A late change, if the tensor is in host memory and a sample of it rules out a patch."""
        (tensor, old, nbytes), size = task, self.chunk_size
        if old is None or (data := tensor.whole(any_size=True)) is None:
            return None
        element = codec.element_type(tensor.dtype, size)
        share = codec.changed_share(old.data.view(element), np.frombuffer(data, element))
        if share <= _REPLACED_SHARE:
            return None
        new, step = np.frombuffer(data, np.uint8), max(_LATE_PART_BYTES // size, 1) * size
        spans = (slice(at, at + step) for at in range(0, nbytes, step))
        return Change(old, late_parts=[_LatePart(old, new, span, size) for span in spans])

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
        copy = Copy(data, digests)
        if old is None or room < 0 or old.digests == digests:
            return Change(copy)
        return Change(copy, old.hash, frames)

    def _forget(self) -> None:
        self._spare = []

    def __reduce__(self) -> tuple[Any, ...]:
        return HostCopy, (self.chunk_size,)  # The copies stay with their process.


def _late_parts(changes: Mapping[Hashable, Change]) -> list[_LatePart]:
    return [part for change in changes.values() for part in change.late_parts]


def _fill_each(parts: Iterable[_LatePart]) -> None:
    for part in parts:
        part.fill()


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
