"""The writable file of every object store: parts sent in parallel, published by one request."""

import contextvars
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from tensorquay.cache._budget import Reservation
from tensorquay.cache._latch import Latch
from tensorquay.filesystems._core.cancellation import (
    check_cancelled,
    run_cancellable,
    run_cleanup,
)
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._files.writable import Overwriting
from tensorquay.filesystems._plugins.store.parts import PartLimits
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._buffers import Scatter
from tensorquay.plugin_api._tables import PluginContext

ID_KEY = "tensorquay"
"""The metadata key of a random id, by which a writer that got no reply knows its own object."""

_POLL_SECONDS = 0.05
_STOPPING_SECONDS = 15.0
_EMPTY = memoryview(b"")


@dataclass
class Part:
    number: int
    """The first part is number 1."""
    offset: int
    data: memoryview
    reservation: Reservation = field(default_factory=partial(Reservation, 0))
    """Covers the buffer that holds `data`. It is empty if `data` is the caller's memory."""


class Upload(Protocol):
    """One attempt to write one object. Each method may be repeated, and none retries."""

    limits: PartLimits
    """`start` may replace them, when it learns what the server allows."""

    def put(self, data: memoryview) -> None:
        """Publishes a small object whole, without `start`."""

    def start(self) -> None: ...

    def send(self, part: Part) -> Any:
        """Stores a part and gives a receipt. Thread-safe."""

    def complete(self, receipts: Sequence[Any], last: Part) -> None:
        """Publishes the parts. Only a sequential upload has a `last` that is still to be sent."""

    def abort(self) -> None: ...

    def is_published(self) -> bool:
        """Whether the object that is there now bears this upload's id."""


def new_id() -> str:
    return os.urandom(16).hex()


def send_request(context: PluginContext, request: Callable[[], Any]) -> Any:
    """Retries `request`, with each attempt in a request slot."""
    return context.retry(partial(runtime.slots.run, request))


def publish(context: PluginContext, upload: Upload, request: Callable[[], None]) -> None:
    """Sends the request that publishes an object, and finds out if a lost reply hid a success."""
    unanswered = False

    def attempt() -> None:
        nonlocal unanswered
        try:
            request()
        except errors.TRANSIENT:
            unanswered = True
            with suppress(errors.Error):
                if upload.is_published():
                    return
            raise
        except (errors.AlreadyExistsError, errors.AbortedError):
            if not (unanswered and is_ours()):
                raise

    def is_ours() -> bool:
        try:
            return upload.is_published()
        except errors.NotFoundError:
            return False
        except errors.PermissionDeniedError as cause:
            raise errors.UnknownError(
                "a reply was lost, and without the right to read the file there is no telling "
                "whether this write is the one that succeeded"
            ) from cause

    send_request(context, attempt)


def abandon(context: PluginContext, upload: Upload) -> None:
    """Frees the parts of an upload, even for a caller that has been cancelled."""
    with suppress(errors.NotFoundError, errors.AbortedError):
        contextvars.Context().run(run_cleanup, partial(send_request, context, upload.abort))


class StoreWriter(Overwriting):
    """A part is sent once a byte follows it, so that `close` always has the last one."""

    def __init__(self, upload: Upload, size_hint: int | None, context: PluginContext) -> None:
        self._upload = upload
        self._size_hint = size_hint
        self._context = context
        self._budget = runtime.caches.budget
        self._first_size = upload.limits.first_size(size_hint, context.max_buffer_bytes)
        self._buffer = _EMPTY
        self._reservation = Reservation(0)
        self._filled = 0
        self._offset = 0
        self._parts = 0
        self._needs_abort = False
        self._lock = threading.RLock()  # Unlike the condition, safe to enter under Ctrl-C.
        self._changed = threading.Condition(self._lock)
        self._held_bytes = 0
        self._held: list[Part] = []
        """The parts with those first bytes, which are sent last so that they can be replaced."""
        self._queued: deque[Part] = deque()
        self._sending: dict[int, Part] = {}
        self._receipts: dict[int, Any] = {}
        self._failure: BaseException | None = None
        self._stop = Latch()

    def append(self, data: memoryview) -> None:
        try:
            while data:
                data = data[self._take(data) :]
            self._wait(lambda: not self._uses_callers_memory())
        except BaseException:
            self._stop_sending()
            while True:
                with suppress(KeyboardInterrupt), self._lock:  # The caller may reuse its memory.
                    self._changed.wait_for(lambda: not self._uses_callers_memory())
                    break
            raise

    def hold_start(self, nbytes: int) -> bool:
        assert self._size_hint is not None
        if self._size_hint > self._first_size:
            # Nobody waits for a held part, so those of all writers must stay a small share.
            self._grow_buffer(self._first_size)
            if self._budget.used + nbytes > self._budget.limit // 4:
                return False
            self._start()  # Only then is it known whether parts may come in any order.
            if self._upload.limits.sequential:
                return False
        self._held_bytes = nbytes
        return True

    def overwrite_start(self, data: bytes) -> bool:
        buffers = [*(part.data for part in self._held), self._buffer[: self._filled]]
        Scatter(buffers).write(memoryview(data))
        return True

    def close(self) -> None:
        if not self._parts:
            data = self._buffer[: self._filled]
            publish(self._context, self._upload, partial(self._upload.put, data))
            return
        if not self._upload.limits.sequential:
            self._submit_buffer()
        while self._held:
            self._queue(self._held[-1])
            self._held.pop()
        last = Part(self._parts + 1, self._offset, self._buffer[: self._filled])
        self._wait(lambda: not self._unfinished())
        receipts = [receipt for _, receipt in sorted(self._receipts.items())]
        publish(self._context, self._upload, partial(self._upload.complete, receipts, last))
        self._needs_abort = False

    def cleanup(self) -> None:
        self._stop_sending()
        self._buffer = _EMPTY
        self._budget.release(self._reservation)
        while self._held:
            self._budget.release(self._held.pop().reservation)
        with self._lock:
            # A part that lands after the abort could stay stored. The wait has a limit because a
            # destructor may have brought us here on a thread that those parts need.
            self._changed.wait_for(lambda: not self._sending, _STOPPING_SECONDS)
        if self._needs_abort:
            self._needs_abort = False
            abandon(self._context, self._upload)

    def _take(self, data: memoryview) -> int:
        """Consumes the start of `data`, and says how much of it."""
        size = self._upload.limits.size_at(self._offset, self._first_size, self._size_hint)
        if self._filled == size:
            self._submit_buffer()
            return 0
        # The end of the data is copied, so that parts stay in flight after `append` returns.
        copied_end = min(self._most_in_flight() * size, self._context.max_buffer_bytes)
        if not self._filled and len(data) - size > copied_end and not self._is_holding():
            self._submit(data[:size], Reservation(0))
            return size
        count = min(len(data), size - self._filled)
        if (needed := self._filled + count) > len(self._buffer):
            # The first buffer grows with the file, so that a small file takes little memory.
            expected = self._size_hint if needed <= (self._size_hint or 0) else None
            self._grow_buffer(size if self._parts else min(size, expected or 2 * needed))
        room = self._buffer[self._filled : self._filled + count]
        np.copyto(np.asarray(room), np.asarray(data[:count]))  # NumPy lets other threads run.
        self._filled += count
        return count

    def _grow_buffer(self, size: int) -> None:
        previous, self._reservation = self._reservation, Reservation(size, is_upload=True)
        try:
            # A writer with parts in flight waits for those. Only others stand in line.
            while unfinished := len(self._unfinished()):
                if self._budget.acquire(self._reservation, lambda: True, may_exceed=False):
                    break
                self._wait(lambda: len(self._unfinished()) < unfinished)
            else:
                self._budget.acquire(self._reservation, self._check)
            buffer = self._budget.allocate(self._reservation)
            if self._filled:
                buffer[: self._filled] = self._buffer[: self._filled]
            self._buffer = buffer
        finally:
            self._budget.release(previous)

    def _submit_buffer(self) -> None:
        self._submit(self._buffer[: self._filled], self._reservation)

    def _submit(self, data: memoryview, reservation: Reservation) -> None:
        if self._parts == self._upload.limits.most_parts:
            raise self._upload.limits.too_large()
        self._start()
        self._wait(lambda: len(self._unfinished()) < self._most_in_flight())
        self._parts += 1
        part = Part(self._parts, self._offset, data, reservation)
        (self._held.append if self._is_holding() else self._queue)(part)
        self._buffer, self._filled, self._reservation = _EMPTY, 0, Reservation(0)
        self._offset += len(data)

    def _is_holding(self) -> bool:
        return self._offset < self._held_bytes

    def _start(self) -> None:
        if not self._needs_abort:
            send_request(self._context, self._upload.start)
            self._needs_abort = True

    def _queue(self, part: Part) -> None:
        with self._lock:
            self._queued.append(part)
        runtime.workers.submit(partial(contextvars.Context().run, self._send_next))

    def _send_next(self) -> None:
        with self._lock:
            if not self._queued:
                return
            part = self._queued.popleft()
            self._sending[part.number] = part
        try:
            part.reservation.thread = threading.get_ident()  # Now others can wait for its memory.
            send = partial(send_request, self._context, partial(self._upload.send, part))
            self._receipts[part.number] = run_cancellable(self._stop, send)
        except BaseException as failure:
            self._failure = self._failure or failure
            self._stop_sending()
        finally:
            # A failed request may still be reading its buffer, so that one is not reused.
            self._budget.release(part.reservation, reuse=part.number in self._receipts)
            with self._lock:
                del self._sending[part.number]
                self._changed.notify_all()

    def _wait(self, is_ready: Callable[[], bool]) -> None:
        while True:
            with self._lock:
                if self._failure is None and is_ready():
                    return
                self._check()
                is_stuck = not self._changed.wait(_POLL_SECONDS) and not self._sending
            if is_stuck:  # The workers are busy, or cannot start while the interpreter exits.
                self._send_next()

    def _check(self) -> None:
        if self._failure is not None:
            raise self._failure
        check_cancelled()

    def _stop_sending(self) -> None:
        self._stop.set()
        with self._lock:
            dropped, self._queued = self._queued, deque()
        for part in dropped:
            self._budget.release(part.reservation)

    def _unfinished(self) -> list[Part]:
        with self._lock:
            return [*self._queued, *self._sending.values()]

    def _uses_callers_memory(self) -> bool:
        return any(not part.reservation.amount for part in self._unfinished())

    def _most_in_flight(self) -> int:
        return 1 if self._upload.limits.sequential else self._context.max_concurrency
