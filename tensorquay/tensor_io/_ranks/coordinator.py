"""What ranks need in order to save or load together."""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Protocol, runtime_checkable

from tensorquay.plugin_api._errors import AbortedError, Code, Error, InvalidArgumentError
from tensorquay.tensor_io._model.progress import Progress, ProgressOption, reporting

_KEEP_ALIVE_SECONDS = 0.25


@runtime_checkable
class Coordinator(Protocol):
    """Passes small messages between ranks. Every method is safe on any thread.

    Each save or load is an operation with keys of its own. Once a rank has reported a failure,
    `get`, `barrier` and `keep_alive` raise AbortedError on the others, with that "rank" and its
    "error", "code" and "details" (the error's own payload) in the payload. When no rank has shown
    a sign of life within the timeout, `get` and `barrier` raise DeadlineExceededError, with the
    missing "ranks" in the payload.
    """

    @property
    def rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    def begin(self) -> int:
        """Numbers the next operation, without waiting. Ranks begin theirs in the same order."""

    def set(self, operation: int, key: str, value: bytes) -> None:
        """Sets one of this rank's keys, once."""

    def get(self, operation: int, key: str, rank: int) -> bytes:
        """Waits for a key of `rank`."""

    def barrier(self, operation: int) -> None:
        """Waits until every rank has come this far."""

    def keep_alive(self, operation: int) -> None:
        """Restarts the timeout of the ranks that wait."""

    def fail(self, operation: int, error: BaseException) -> None:
        """Tells the other ranks. The first report stands. Never raises."""

    def end(self, operation: int) -> None:
        """Deletes this rank's keys. Rank 0's stay until every rank has ended. Never raises."""


class SingleProcess:
    """The coordinator of a process that is alone."""

    rank, world_size = 0, 1

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._values: dict[int, dict[str, bytes]] = {}

    def begin(self) -> int:
        self._values[operation := next(self._numbers)] = {}
        return operation

    def set(self, operation: int, key: str, value: bytes) -> None:
        self._values[operation][key] = value

    def get(self, operation: int, key: str, rank: int) -> bytes:
        return self._values[operation][key]

    def barrier(self, operation: int) -> None:
        pass

    def keep_alive(self, operation: int) -> None:
        pass

    def fail(self, operation: int, error: BaseException) -> None:
        pass

    def end(self, operation: int) -> None:
        self._values.pop(operation, None)


def disagreement(problem: str, ranks: list[int], name: str | None = None) -> InvalidArgumentError:
    """An error that is no single rank's fault, so every rank raises the same one."""
    return InvalidArgumentError(problem, payload={"name": name, "ranks": ranks})


class Operation:
    """One save or load. As a context manager it reports a failure, and cleans up."""

    def __init__(self, coordinator: Coordinator | None) -> None:
        if coordinator is not None and not isinstance(coordinator, Coordinator):
            raise InvalidArgumentError(
                f"coordinator must be a Coordinator, not {type(coordinator).__name__}; "
                "tensorquay.integrations.torch.coordinator() or .jax.coordinator() makes one"
            )
        self._coordinator = coordinator = SingleProcess() if coordinator is None else coordinator
        self.rank, self.world_size = coordinator.rank, coordinator.world_size
        self._number = number = coordinator.begin()
        self.set = partial(coordinator.set, number)
        self.get = partial(coordinator.get, number)
        self.barrier = partial(coordinator.barrier, number)
        self.keep_alive = partial(coordinator.keep_alive, number)
        self._has_ended = False
        self._votes = itertools.count()
        self._next_keep_alive = 0.0
        self._lock = threading.Lock()

    def agree(self, value: bytes) -> bool:
        """Whether all ranks gave the same value. An empty one is a veto, and waits for nobody."""
        key = f"vote{next(self._votes)}"
        if self.rank != 0:
            self.set(key, value)
            return bool(value and self.get(key, 0))
        agreed = bool(value) and all(self.get(key, it) == value for it in range(1, self.world_size))
        self.set(key, b"agreed" if agreed else b"")
        return agreed

    def note_progress(self) -> None:
        """`keep_alive`, but cheap enough to call for every few bytes."""
        with self._lock:
            if (now := time.monotonic()) < self._next_keep_alive:
                return
            self._next_keep_alive = now + _KEEP_ALIVE_SECONDS
        self.keep_alive()

    @contextmanager
    def staying_alive(self) -> Iterator[None]:
        """Sends signs of life during work that reports no progress, such as a server's copy."""
        done = threading.Event()

        def beat() -> None:
            with suppress(Error):  # The next message raises it.
                while not done.wait(_KEEP_ALIVE_SECONDS):
                    self.keep_alive()

        thread = threading.Thread(target=beat, name="tensorquay-alive", daemon=True)
        try:
            with suppress(RuntimeError):  # Python may start no thread while it exits.
                if self.world_size > 1:
                    thread.start()
            yield
        finally:
            done.set()
            if thread.is_alive():
                thread.join()

    @contextmanager
    def reporting(self, option: ProgressOption, label: str) -> Iterator[Progress]:
        """Gives a Progress that also sends signs of life, and raises once a rank has failed."""

        def report(done: int, total: int) -> None:
            self.note_progress()
            shown.callback(done, total)

        with reporting(option, label) as shown:
            yield shown if type(self._coordinator) is SingleProcess else Progress(report)

    def fail(self, error: BaseException) -> None:
        if not self._has_ended:
            self._coordinator.fail(self._number, error)

    def end(self, error: BaseException | None = None) -> None:
        if error is not None:
            self.fail(error)
        if not self._has_ended:
            self._has_ended = True
            self._coordinator.end(self._number)

    def __enter__(self) -> "Operation":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end(error)
        if isinstance(error, AbortedError) and _is_disagreement(error):
            message = error.payload["error"].partition(": ")[2]
            raise InvalidArgumentError(message, payload=error.payload["details"]) from None


def _is_disagreement(error: AbortedError) -> bool:
    code, details = error.payload.get("code"), error.payload.get("details", ())
    return code == Code.INVALID_ARGUMENT and "ranks" in details


@contextmanager
def failing_together(coordinator: Coordinator | None) -> Iterator[None]:
    """Wraps the checks before an operation, so that an error here aborts the other ranks too."""
    try:
        yield
    except BaseException as error:
        Operation(coordinator).end(error)
        raise
