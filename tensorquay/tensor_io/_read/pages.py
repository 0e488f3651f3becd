"""Has Linux provide a buffer's pages in one call, just before a read would fault on each.

NumPy asks for huge pages for large arrays. They are usually the cheapest, but several times dearer
than plain ones where the kernel must first compact memory, or a virtual machine must get it back
from its host. That can begin in the middle of a load, so only timing them tells.

No advice changes a byte, so whatever the system refuses is ignored.
"""

import ctypes
import mmap
import sys
from collections.abc import Callable
from functools import cache
from time import thread_time

import numpy as np

from tensorquay.filesystems._core.cancellation import check_cancelled
from tensorquay.tensor_io._model.index import Array

SMALLEST_POPULATED = 64 << 10
"""For fewer bytes, the call costs about what it saves."""

_NOHUGEPAGE, _POPULATE_WRITE = 15, 23  # These are Linux's values for `madvise`.
_STEP_BYTES = 8 << 20
_HUGE_PAGE_BYTES = 2 << 20
_HUGE_ARRAY_BYTES = 4 << 20  # From this size on, NumPy asks for huge pages.
_PLAIN_BYTES_PER_SECOND = 2e9  # One core gets plain pages at about this rate, or faster.
_MOST_LOST_SECONDS = 0.003


class Pages:
    """For one plan's reads, from any thread."""

    def __init__(self) -> None:
        self._allocated: list[Array] = []
        self._huge: list[Array] = []
        self._lost_seconds = 0.0

    def note_allocated(self, memory: object) -> None:
        """Only such arrays may lose their huge pages: a caller's own advice would be lost."""
        if type(memory) is np.ndarray and memory.nbytes >= SMALLEST_POPULATED:
            self._allocated.append(memory)
            if memory.nbytes >= _HUGE_ARRAY_BYTES:
                self._huge.append(memory)

    def populate(self, buffer: memoryview) -> None:
        """For a buffer that is about to be filled."""
        self._populate(ctypes.addressof(ctypes.c_char.from_buffer(buffer)), len(buffer))

    def populate_allocated(self) -> None:
        """Can run far ahead of the reads. So it spares the caller's memory, which may be a file."""
        arrays, self._allocated = self._allocated, []
        for array in arrays:
            for at in range(0, array.nbytes, _STEP_BYTES):
                check_cancelled()
                self._populate(array.ctypes.data + at, min(_STEP_BYTES, array.nbytes - at))

    def _populate(self, address: int, left: int) -> None:
        while self._huge and left >= _HUGE_PAGE_BYTES:
            started, nbytes = thread_time(), _HUGE_PAGE_BYTES - address % _HUGE_PAGE_BYTES
            _advise(address, nbytes, _POPULATE_WRITE)
            self._count_loss(thread_time() - started - nbytes / _PLAIN_BYTES_PER_SECOND)
            address, left = address + nbytes, left - nbytes
        _advise(address, left, _POPULATE_WRITE)

    def _count_loss(self, seconds: float) -> None:
        """Earlier gains count too, so that one stall does not cost a long load its huge pages."""
        self._lost_seconds += seconds
        if self._lost_seconds > _MOST_LOST_SECONDS:
            arrays, self._huge = self._huge, []
            for array in arrays:
                _advise(array.ctypes.data, array.nbytes, _NOHUGEPAGE)


def _advise(address: int, nbytes: int, advice: int) -> None:
    """Leaves out the pages at each end that other memory may share."""
    if (madvise := _madvise()) is not None:
        skipped = -address % mmap.PAGESIZE
        madvise(address + skipped, max(nbytes - skipped, 0) & -mmap.PAGESIZE, advice)


@cache
def _madvise() -> Callable[[int, int, int], int] | None:
    if sys.platform != "linux":
        return None
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return madvise
