"""Host memory that is kept for reuse, and pinned where a device copies to and from it."""

import ctypes
import mmap
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeAlias

import numpy as np

from tensorquay._fork import after_fork
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.plugin_api._errors import ResourceExhaustedError
from tensorquay.tensor_io._model.index import Array

Pin: TypeAlias = Callable[[int, int], Callable[[], None] | None]
"""Pins an address and a length for a device. Gives what unpins them, or None if it failed."""

_BUFFER_BYTES = 9 << 20  # A request or a staged box, widened to whole chunks.
_MADV_WIPEONFORK = 18  # Linux has it, and the mmap module does not name it.


class HostMemory:
    """Anonymous pages whose contents a forked child does not get. They are pinned while it lives.

    Arrays view `pages`, a plain mapping. The collector cannot see through an array, so a view of
    an object of ours would keep our modules, and users' open files with them, from ending at exit.
    """

    _unpin: Callable[[], None] | None = None

    def __init__(self, pages: mmap.mmap) -> None:
        self.pages = pages
        self._has_tried_pinning = False

    def pin(self, pin: Pin) -> None:
        """Tries once. If that fails, the memory stays pageable, which is only slower."""
        if not self._has_tried_pinning:
            self._has_tried_pinning = True
            after_fork(self, HostMemory._disown)
            with suppress(OSError):
                if sys.platform == "linux":
                    # After a copy on write, the device would go on using the child's pages.
                    self.pages.madvise(mmap.MADV_DONTFORK)
                self._unpin = pin(np.frombuffer(self.pages, np.uint8).ctypes.data, len(self.pages))

    def _disown(self) -> None:
        """A child maps other things at this address, so it must never unmap it, even at exit."""
        self._has_tried_pinning, self._unpin = False, None
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.pages))

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not self._has_tried_pinning or is_exiting():  # The module's globals may be gone by then.
            return
        if self._unpin is not None:
            self._unpin()
        if sys.platform == "linux":
            with suppress(OSError):  # A view may outlive this object, and a child would unmap it.
                self.pages.madvise(mmap.MADV_DOFORK)


def allocate(nbytes: int) -> HostMemory:
    try:
        pages = mmap.mmap(-1, max(nbytes, 1), access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as cause:
        raise ResourceExhaustedError(
            f"there is no memory for a snapshot of {nbytes} bytes; a plain `save` needs none"
        ) from cause
    if sys.platform == "linux":
        # If a forked data loader shared these pages, the next snapshot would copy each again.
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with suppress(OSError):
                pages.madvise(advice)
    return HostMemory(pages)


class _PinnedBuffers:
    """Buffers of one size, which together stay within `io.max_buffer_bytes`.

    A buffer is free once no view of it is left, so bytes that somebody keeps are never overwritten.
    There is no lock, since a signal handler that saves would wait for the thread it interrupted.
    """

    def __init__(self) -> None:
        self.reset()
        after_fork(self, _PinnedBuffers.reset)

    def reset(self) -> None:
        self._buffers: dict[HostMemory, weakref.ref[Array] | None] = {}
        self._free: dict[HostMemory, object] = {}
        self._receivers: weakref.WeakSet[object] = weakref.WeakSet()
        self._pin: Pin | None = None

    def take(self, nbytes: int, pin: Pin) -> Array:
        """Uninitialised bytes. It never waits: where no buffer can be had, they are pageable."""
        with suppress(KeyError):
            while len(self._buffers) > _most_buffers():  # The budget has been lowered.
                del self._buffers[self._free.popitem()[0]]
        if not 0 < nbytes <= _BUFFER_BYTES or (memory := self._free_or_new()) is None:
            return np.empty(nbytes, np.uint8)
        lent = np.frombuffer(memory.pages, np.uint8, nbytes)
        self._buffers[memory] = weakref.ref(lent, partial(self._free.setdefault, memory))
        memory.pin(pin)
        return lent

    def serve(self, receiver: object, pin: Pin) -> None:
        """Makes `scratch` pinned for as long as `receiver`, a destination on a device, lives."""
        self._pin = pin
        self._receivers.add(receiver)

    def scratch(self, nbytes: int) -> Array:
        if self._pin is not None and self._receivers:
            return self.take(nbytes, self._pin)
        return np.empty(nbytes, np.uint8)

    def most_readers(self, wanted: int) -> int:
        """Leaves out the threads that would get no pinned `scratch`."""
        return min(wanted, _most_buffers() or wanted) if self._receivers else wanted

    def _free_or_new(self) -> HostMemory | None:
        with suppress(KeyError):
            return self._free.popitem()[0]
        with suppress(ResourceExhaustedError):
            if len(self._buffers) < _most_buffers():
                self._buffers[memory := allocate(_BUFFER_BYTES)] = None
                if len(self._buffers) <= _most_buffers():  # Another thread may have added one.
                    return memory
                del self._buffers[memory]
        return None


def _most_buffers() -> int:
    return runtime.settings.io.max_buffer_bytes // _BUFFER_BYTES


pinned_buffers = _PinnedBuffers()
