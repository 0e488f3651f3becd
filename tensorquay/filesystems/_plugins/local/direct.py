"""Reads large ranges that are not in the page cache straight from a fast disk.

Filling the page cache costs more processor time than such a disk takes. But a range that is read
twice belongs in it, and so does all of a file on a slow disk.
"""

import mmap
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from tensorquay.plugin_api._buffers import Scatter

_SMALLEST_READ = 2 << 20
_ALIGNMENT = 4096
_BUFFER_BYTES = 2 << 20
_SLOWEST_BYTES_PER_SECOND = 1e9
_GRACE_SECONDS = 0.1


class DirectReads:
    """Thread-safe. Tensors are not aligned as direct I/O needs, so bytes pass through a buffer."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._spare: list[mmap.mmap] = []
        self._deadline: float | None = None
        """Each read moves it on. Once it has passed, the disk or the caller is too slow to gain."""

    def read(self, offset: int, buffers: Sequence[memoryview], nbytes: int) -> int:
        """Gives how many bytes it read. The caller reads the rest, and meets any error itself."""
        if nbytes < _SMALLEST_READ or sys.platform != "linux":
            return 0
        if not (hasattr(os, "preadv") and hasattr(os, "RWF_NOWAIT")):  # Some builds lack them.
            return 0
        target = Scatter(buffers)
        if self._deadline is None or monotonic() < self._deadline:
            try:
                if self._is_first_read(offset + nbytes // 2):
                    self._fill(offset, target)
            except OSError:
                self._deadline = 0
        return target.received

    def _is_first_read(self, offset: int) -> bool:
        """Asking brings that one page into the cache, so the range's next reader gets False."""
        try:
            os.preadv(self._fd, [bytearray(1)], offset, os.RWF_NOWAIT)
        except BlockingIOError:
            return True
        return False

    def _fill(self, offset: int, target: Scatter) -> None:
        if self._deadline is None:
            self._deadline = monotonic() + _GRACE_SECONDS
        try:
            buffer = self._spare.pop()
        except IndexError:
            buffer = mmap.mmap(-1, _BUFFER_BYTES, access=mmap.ACCESS_COPY)
            with suppress(OSError):
                buffer.madvise(mmap.MADV_HUGEPAGE)
        # The file's own path may lead to another file by now.
        fd = os.open(f"/proc/self/fd/{self._fd}", os.O_RDONLY | os.O_DIRECT)
        try:
            while left := target.size - target.received:
                position = offset + target.received
                skipped = position % _ALIGNMENT
                room = memoryview(buffer)[: skipped + left + -(skipped + left) % _ALIGNMENT]
                if (count := os.preadv(fd, [room], position - skipped)) <= skipped:
                    break
                target.write(room[skipped:count])
                self._deadline += count / _SLOWEST_BYTES_PER_SECOND
        finally:
            os.close(fd)
            self._spare.append(buffer)
