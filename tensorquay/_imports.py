"""Imports the package's parts on first use, safely beside forks and signal handlers.

A module that is half imported must never be met. In a forked child nobody would finish it, so a
fork waits for an import. A signal handler would find its names missing, so where one could
interrupt, another thread imports while the main thread waits.
"""

import _thread
import importlib
import logging  # noqa: F401 - It locks before a fork too, and our later hook must run first.
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

_LONGEST_FORK_WAIT = 30.0  # The import may itself be waiting for the thread that forks.

_lock = threading.RLock()
_imported: set[str] = set()


def holding_off_forks() -> AbstractContextManager[object]:
    return _lock


def import_part(name: str) -> Any:
    """Takes the full name of a module, whose import must not wait for a user's code."""
    if name in _imported:
        return importlib.import_module(name)
    if _may_be_interrupted():
        (finished := _thread.allocate_lock()).acquire()
        with suppress(RuntimeError):  # The interpreter is exiting, or is out of threads.
            _thread.start_new_thread(_try_import, (name, finished))
            finished.acquire()
    with _lock:
        module = importlib.import_module(name)
    _imported.add(name)
    return module


def deferred(module: str, name: str) -> Callable[..., Any]:
    """Stands for a function or a constructor, whose module is imported at the first call."""
    return lambda *args, **options: getattr(import_part(module), name)(*args, **options)


def _may_be_interrupted() -> bool:
    if threading.get_ident() != threading.main_thread().ident or sys.is_finalizing():
        return False
    handlers = filter(callable, map(signal.getsignal, signal.valid_signals()))
    if all(handler is signal.default_int_handler for handler in handlers):
        return False
    # Inside another import, this thread may hold a module's lock that the other would need.
    frames = traceback.walk_stack(sys._getframe())
    return not any("importlib._bootstrap" in frame.f_code.co_filename for frame, _ in frames)


def _try_import(name: str, finished: _thread.LockType) -> None:
    try:
        with _lock, suppress(Exception):  # The waiting thread then gets the error itself.
            importlib.import_module(name)
    finally:
        finished.release()


def _after_fork_in_parent() -> None:
    with suppress(RuntimeError):  # The wait has timed out.
        _lock.release()


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _lock.acquire(timeout=_LONGEST_FORK_WAIT),
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
