"""Runs saves in the background: in order, to their end, and with no failure unreported.

A queue holds one save at a time, and the memory of its snapshot. `save_async` has one queue, and
each manager another. Saves in different queues wait for each other only if they share a place or
a coordinator.
"""

import importlib
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from tensorquay._fork import after_fork
from tensorquay.filesystems._core.cancellation import cancellable
from tensorquay.filesystems._core.lifecycle import before_finalizing
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.plugin_api._errors import FailedPreconditionError
from tensorquay.plugin_api._location import LOCAL
from tensorquay.tensor_io._model.host_memory import HostMemory
from tensorquay.tensor_io._model.outgoing import OutgoingTensor
from tensorquay.tensor_io._write.exit_status import fail_exit_status
from tensorquay.tensor_io._write.staging import snapshot
from tensorquay.tensor_io._write.target import Target

# This private hook runs a function at exit while thread pools, which plugins use, still take work.
# The public `atexit` is too late for that.
_register_early_exit_hook: Any = getattr(threading, "_register_atexit", None)


class _Save(Future[None]):
    """A future that records when a caller has seen its outcome."""

    def __init__(self, target: Target, coordinator: object) -> None:
        super().__init__()
        self._location = target.location
        self._place = _place_of(target)
        self._coordinator = coordinator
        self.set_running_or_notify_cancel()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _process.unsettled.pop(self, None)
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def _wait(self) -> None:
        super().exception()

    def _claim_error(self) -> BaseException | None:
        """Gives a finished save's error to the first caller only."""
        if not self.done() or _process.unsettled.pop(self, None) is None:
            return None
        return super().exception()


class SaveQueue:
    _spare: list[HostMemory]
    """The last snapshot's memory, once written. It is popped for reuse, so no reference stays."""

    def __init__(self) -> None:
        self._reset()
        after_fork(self, SaveQueue._reset)

    def start(
        self,
        target: Target,
        coordinator: object,
        tensors: Sequence[OutgoingTensor],
        write: Callable[[], None],
        stage: Callable[[], None] = lambda: None,
    ) -> Future[None]:
        """Waits for its turn, snapshots `tensors`, and leaves `write` to a thread.

        A save that keeps a copy of its own makes it in `stage`, and has no `tensors`.
        """
        save = _Save(target, coordinator)
        with self._starting:
            self.drain(target, coordinator)
            memory = snapshot(tensors, self._spare.pop() if self._spare else None)
            stage()
            self.drain(target, coordinator)  # A signal handler may have begun a save meanwhile.

            def write_and_release() -> None:
                try:
                    write()
                finally:
                    self._spare = [memory]

            _process.launch(self, save, write_and_release)
        return save

    @contextmanager
    def in_turn(self, target: Target, coordinator: object = None) -> Iterator[None]:
        """Wraps a save on the caller's thread, and first waits for earlier ones to the same place.

        An earlier failure is raised afterwards, so that it does not cost this checkpoint too.
        """
        wait_for_saves_to(target, coordinator)
        yield
        self.raise_unseen("The save that reports it succeeded.")

    def drain(self, target: Target | None = None, coordinator: object = None) -> None:
        """Waits for this queue's save, and raises none of its errors."""
        for save in self._saves():
            save._wait()
        if target is not None:
            wait_for_saves_to(target, coordinator)

    def wait(self) -> None:
        self.drain()
        self.raise_unseen()

    def raise_unseen(self, remark: str = "", but: object = None) -> None:
        """Raises the oldest failure in this queue that nobody has seen."""
        for save in self._saves():
            if save is not but and (error := save._claim_error()) is not None:
                error.add_note(f"The background save to {save._location} failed. {remark}".strip())
                raise error

    def _saves(self) -> list[_Save]:
        return [save for save, queue in _process.unsettled.copy().items() if queue is self]

    def _reset(self) -> None:
        self._starting = threading.RLock()
        self._spare = []

    def __reduce__(self) -> tuple[Any, ...]:
        return SaveQueue, ()  # Saves in progress stay with their process.


def wait_for_saves_to(target: Target, coordinator: object = None) -> None:
    """Waits for background saves, in any queue, to the same place or with the same coordinator."""
    if saves := _process.unsettled.copy():
        place = _place_of(target)
        for save in saves:
            shares_coordinator = coordinator is not None and save._coordinator is coordinator
            if save._place == place or shares_coordinator:
                save._wait()


def finish_saves_under(folder: str) -> None:
    """Waits for background saves into a local folder, and raises a failure that nobody has seen."""
    top = os.path.join(os.path.realpath(folder), "")
    saves = [it for it in _process.unsettled.copy() if os.path.join(it._place, "").startswith(top)]
    for error in list(filter(None, (save.exception() for save in saves))):
        raise error


def _place_of(target: Target) -> str:
    """The target's path without its scheme and options, since several may reach one storage."""
    scheme, path = target.location
    if scheme == LOCAL:
        return os.path.realpath(path)
    name: str = runtime.backend(scheme, target.storage_options).call("translate_name", path)
    return name.rstrip("/")


class _Process:
    """The saves of all queues, and what becomes of them at a fork and at exit."""

    def __init__(self) -> None:
        self.unsettled: dict[_Save, SaveQueue] = {}
        """The saves that are running, or whose failure nobody has seen, oldest first."""
        self._given_up = threading.Event()
        self._is_hooked = self._is_exiting = False

    def launch(self, queue: SaveQueue, save: _Save, write: Callable[[], None]) -> None:
        if _register_early_exit_hook is None:  # A thread could not finish the save at exit.
            write()
            return save.set_result(None)
        claim = threading.Lock()  # After Ctrl-C in `start`, the thread may or may not be running.

        def run_once() -> None:
            if claim.acquire(blocking=False):
                self._run(save, write)

        try:
            self.unsettled[save] = queue
            if not self._start_thread(run_once):
                run_once()
        except BaseException as interruption:
            if claim.acquire(blocking=False):  # Otherwise every later save would wait for it.
                self.unsettled.pop(save, None)
                save.set_exception(interruption)
            raise

    def _start_thread(self, run: Callable[[], None]) -> bool:
        try:
            self._hook_exit()
            if self._is_exiting:
                return False
            threading.Thread(target=run, name="tensorquay-save", daemon=False).start()
        except RuntimeError:  # The interpreter is exiting, or is out of threads.
            return False
        return True

    def _run(self, save: _Save, write: Callable[[], None]) -> None:
        try:
            with cancellable(self._given_up):
                write()
        except BaseException as error:
            save.set_exception(error)
        else:
            save.set_result(None)
            self.unsettled.pop(save, None)

    def _hook_exit(self) -> None:
        if not self._is_hooked:
            # The pools stop through the same hook, and the last to register runs first.
            importlib.import_module("concurrent.futures.thread")
            _register_early_exit_hook(self._finish)
            self._is_hooked = True

    def _finish(self) -> None:
        self._is_exiting = True
        try:
            while running := [save for save in self.unsettled.copy() if not save.done()]:
                running[0]._wait()
        except KeyboardInterrupt:
            self._given_up.set()
        multiprocessing = sys.modules.get("multiprocessing")
        if multiprocessing and multiprocessing.parent_process():  # A child may skip `atexit`.
            self.report()

    def report(self) -> None:
        for save in self.unsettled.copy():
            save._wait()
            if (error := save._claim_error()) is not None:
                heading = f"tensorquay: the background save to {save._location} failed:\n"
                print(heading, *traceback.format_exception(error), sep="", end="", file=sys.stderr)
                fail_exit_status()

    def after_fork(self) -> None:
        inherited, self.unsettled = self.unsettled, {}
        self._given_up, self._is_exiting = threading.Event(), False
        for save in inherited:
            Future.__init__(save)  # Its lock may be held, and its callbacks are the parent's.
            problem = "this save belongs to the process that started it, before the fork"
            save.set_exception(FailedPreconditionError(problem, url=str(save._location)))


_process = _Process()
default_queue = SaveQueue()

before_finalizing.append(_process.report)  # A program's own exit handlers run first.
after_fork(_process, _Process.after_fork)
