"""The one limit on memory that is held by reads in flight."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tensorquay.cache._blocks import POLL_SECONDS


class Budget:
    """Admits reservations in order of arrival, while their sum is within `limit`.

    Two rules keep it from deadlocking: a thread that holds a reservation never waits for
    another, and a request of any size is admitted when nothing is held.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # Unlike the condition, safe to enter under Ctrl-C.
        self._changed = threading.Condition(self._lock)
        self._held: dict[object, tuple[int, int]] = {}  # Ticket -> thread and bytes.
        self._waiting: deque[object] = deque()

    @property
    def used(self) -> int:
        return sum(nbytes for _, nbytes in self._held.copy().values())

    def resize(self, limit: int) -> None:
        with self._lock:
            self.limit = limit
            self._changed.notify_all()

    @contextmanager
    def reserve(self, nbytes: int, check: Callable[[], None] = lambda: None) -> Iterator[None]:
        """`check` is called during a wait, which it ends by raising."""
        ticket, thread = object(), threading.get_ident()
        try:
            with self._lock:
                if not self._admits(nbytes, self.limit) and not self._is_holding(thread):
                    self._waiting.append(ticket)
                    self._wait_in_queue(nbytes, ticket, check)
                    self._leave_queue(ticket)
                self._hold(ticket, nbytes)
            yield
        finally:
            self._held.pop(ticket, None)  # First, where Ctrl-C cannot come before it.
            self._leave_queue(ticket)

    @contextmanager
    def reserve_spare(self, nbytes: int, timeout: float) -> Iterator[bool]:
        """Gives whether it got the bytes. It yields to `reserve`, and leaves it half the limit."""
        ticket = object()
        try:
            with self._lock:
                got = self._changed.wait_for(lambda: self._admits(nbytes, self.limit // 2), timeout)
                if got:
                    self._hold(ticket, nbytes)
            yield got
        finally:
            self._held.pop(ticket, None)  # First, where Ctrl-C cannot come before it.
            self._leave_queue(ticket)

    def _wait_in_queue(self, nbytes: int, ticket: object, check: Callable[[], None]) -> None:
        while not self._admits(nbytes, self.limit, ticket):
            check()
            self._changed.wait(POLL_SECONDS)

    def _admits(self, nbytes: int, limit: int, ticket: object = None) -> bool:
        if self._waiting and self._waiting[0] is not ticket:
            return False
        used = self.used
        return not used or used + nbytes <= limit

    def _is_holding(self, thread: int) -> bool:
        return any(holder == thread for holder, _ in self._held.copy().values())

    def _hold(self, ticket: object, nbytes: int) -> None:
        self._held[ticket] = (threading.get_ident(), nbytes)

    def _leave_queue(self, ticket: object) -> None:
        with self._lock:
            if ticket in self._waiting:
                self._waiting.remove(ticket)
            self._changed.notify_all()
