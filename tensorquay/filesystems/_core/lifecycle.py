"""How open things end: at the end of a `with` block, or at exit.

At exit they are finalized while the threads that they may need are still running. Destructors run
too late for that: by then the interpreter has frozen every other thread. The hook is registered on
import, so it follows the `atexit` handlers that a program registers afterwards.
"""

import atexit
import itertools
import logging
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from typing import Protocol, Self


class _Finalizable(Protocol):
    def __del__(self) -> None: ...


_order = itertools.count()
_alive: weakref.WeakValueDictionary[tuple[bool, int], _Finalizable] = weakref.WeakValueDictionary()
before_finalizing: list[Callable[[], None]] = []
"""The exit hooks of parts that are imported late, when `atexit` would run them too early."""


def finalize_at_exit(resource: _Finalizable, *, last: bool = False) -> None:
    """The newest resource is finalized first. Its destructor must be safe to call twice."""
    _alive[not last, next(_order)] = resource


@atexit.register
def _finalize() -> None:
    with ExitStack() as steps:  # It takes every step, even after one has failed.
        for step in (_finalize_resources, *before_finalizing):
            steps.callback(step)


def _finalize_resources() -> None:
    # Unlike iterating, `valuerefs` is one step, so other threads may go on opening files.
    for reference in sorted(_alive.valuerefs(), key=lambda it: it.key, reverse=True):
        try:
            if (resource := reference()) is not None:
                resource.__del__()
        except Exception:
            logging.getLogger("tensorquay").exception("cleaning up at exit failed")


class ClosedOnExit(ABC):
    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AbortedOnError(ClosedOnExit):
    """For what `close` publishes: an exception in the `with` block calls `abort` instead."""

    @abstractmethod
    def abort(self) -> None: ...

    def __exit__(self, *exception: object) -> None:
        self.close() if exception[0] is None else self.abort()
