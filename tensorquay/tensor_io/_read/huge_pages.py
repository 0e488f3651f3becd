"""Gives up huge pages for the rest of a load, once they prove slower than plain ones.

NumPy asks for huge pages for large arrays. They are usually several times cheaper than plain ones,
but several times dearer where the kernel must first compact memory, or a virtual machine must get
it back from its host. Only timing them tells which, and that can change in the middle of a load.
"""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable, Iterable
from functools import cache
from time import thread_time
from typing import Any

import numpy as np

from tensorquay.tensor_io._model.index import Array

_HUGEPAGE, _NOHUGEPAGE, _POPULATE_WRITE = 14, 15, 23  # These are Linux's values for `madvise`.
_HUGE_PAGE_BYTES = 2 << 20
_HUGE_ARRAY_BYTES = 4 << 20  # From this size on, NumPy asks for huge pages.
_PLAIN_SAMPLE_BYTES = 256 << 10
_TOLERANCE = 1.5
_MOST_LOST_SECONDS = 0.003


class HugePages:
    """Thread-safe. It changes no byte, so it can ignore any advice that the system refuses."""

    def __init__(self, targets: Iterable[memoryview | Array | None]) -> None:
        """`targets` is all that the load fills. It is iterated only to give up huge pages."""
        self._targets = [targets]
        self._plain_arrays: list[Array] = []
        self._lost_seconds = 0.0

    def sample(self, buffer: memoryview) -> None:
        """Times one page fault that filling `buffer` is about to cause anyway."""
        is_large = len(buffer) >= _HUGE_PAGE_BYTES and _large_owner(buffer) is not None
        if not (is_large and self._targets and (plain_seconds := _plain_seconds())):
            return
        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        if (skipped := -address % _HUGE_PAGE_BYTES) + _HUGE_PAGE_BYTES > len(buffer):
            return
        started = thread_time()
        _advise(address + skipped, _HUGE_PAGE_BYTES, _POPULATE_WRITE)
        lost = thread_time() - started - _TOLERANCE * plain_seconds
        self._lost_seconds = max(0.0, self._lost_seconds + lost)
        if self._lost_seconds > _MOST_LOST_SECONDS:
            self._give_up()

    def close(self) -> None:
        """Restores NumPy's advice, since the allocator may reuse these addresses."""
        for array in self._plain_arrays:
            _advise(array.ctypes.data, array.nbytes, _HUGEPAGE)

    def _give_up(self) -> None:
        try:
            owners = map(_large_owner, self._targets.pop())
        except IndexError:  # Another thread has done it.
            return
        self._plain_arrays = list({id(it): it for it in owners if it is not None}.values())
        for array in self._plain_arrays:
            _advise(array.ctypes.data, array.nbytes, _NOHUGEPAGE)


def _large_owner(target: Any) -> Array | None:
    """The array that owns this memory, if NumPy has asked for huge pages for it."""
    array = target.obj if isinstance(target, memoryview) else target
    while isinstance(array, np.ndarray) and not array.flags.owndata:
        array = array.base
    return array if isinstance(array, np.ndarray) and array.nbytes >= _HUGE_ARRAY_BYTES else None


def _advise(address: int, nbytes: int, advice: int) -> None:
    skipped = -address % mmap.PAGESIZE
    _madvise()(address + skipped, nbytes - skipped, advice)


@cache
def _madvise() -> Callable[[int, int, int], int]:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return madvise


@cache
def _plain_seconds() -> float | None:
    """What a huge page's worth of plain pages costs. None if there is nothing to compare."""
    if sys.platform != "linux" or os.environ.get("NUMPY_MADVISE_HUGEPAGE") == "0":
        return None
    try:
        with mmap.mmap(-1, _PLAIN_SAMPLE_BYTES, access=mmap.ACCESS_COPY) as memory:
            started = thread_time()
            memory.madvise(_POPULATE_WRITE)
            return (thread_time() - started) * _HUGE_PAGE_BYTES / _PLAIN_SAMPLE_BYTES
    except OSError:  # Linux has had this advice since 5.14.
        return None
