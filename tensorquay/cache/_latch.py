"""An event that Ctrl-C cannot break.

`threading.Event`, `Semaphore` and `Condition` take their lock in Python code, where an interrupt
leaves it taken for good. So use this, and enter a condition's lock instead of the condition.
"""

from contextlib import suppress
from queue import Empty, SimpleQueue


class Latch:
    def __init__(self) -> None:
        self._is_set = False
        self._baton: SimpleQueue[None] = SimpleQueue()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        self._baton.put(None)

    def wait(self, timeout: float) -> bool:
        """Each waiter wakes the next. After an interrupted one, the next waits out its timeout."""
        if not self._is_set:
            with suppress(Empty):
                self._baton.put(self._baton.get(timeout=timeout))
        return self._is_set
