"""A coordinator on a key-value store, such as that of torch.distributed or jax.distributed.

It polls, and never blocks in the store: a blocking call would hold the connection against other
threads, and could not notice that a rank has failed.
"""

import itertools
import json
import logging
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Protocol

from tensorquay import config
from tensorquay.filesystems._core.cancellation import check_cancelled
from tensorquay.plugin_api._errors import (
    AbortedError,
    Code,
    DeadlineExceededError,
    Error,
    InvalidArgumentError,
)
from tensorquay.plugin_api._redaction import redact

_ABSENT = b"?"
_MOST_VALUE_BYTES = 3 << 20  # Older JAX refuses a message over 4 MiB, and torch one over 8 MiB.
_POLLS_PER_SECOND = 2000  # All ranks together slow down to this rate in a long wait.
_GRACE_SECONDS = 5.0
_SHARED_KEYS = ("arrived", "pulse", "searching", "failure", "left", "leftovers")


class KeyValueClient(Protocol):
    """The methods of `torch.distributed.Store` that a coordinator uses."""

    def set(self, key: str, value: bytes, /) -> None: ...

    def add(self, key: str, amount: int, /) -> int: ...

    def compare_set(self, key: str, expected: bytes, desired: bytes, /) -> bytes:
        """Gives the value afterwards, or `expected` if there is none. b"" expects no value.

        It is used only to read, with `desired` equal to `expected`, and to set a key that has none.
        """

    def delete_key(self, key: str, /) -> bool: ...


def timeout_seconds(timeout: float | str | timedelta) -> float:
    if not (seconds := config.parse_duration(timeout, "timeout")):
        raise InvalidArgumentError("timeout must be longer than 0, or no rank could ever wait")
    return seconds


@dataclass(eq=False)
class _OperationState:
    """How far this rank has come in one operation."""

    keys: set[str] = field(default_factory=set)
    barriers: int = 0


class KeyValueCoordinator:
    """Every rank makes one at the same point in its program, and waits for the others."""

    def __init__(self, store: KeyValueClient, rank: int, world_size: int, timeout: float) -> None:
        self.rank, self.world_size, self.timeout = rank, world_size, timeout
        self._store = store
        self._numbers = itertools.count()
        self._operations: dict[int, _OperationState] = {}
        with self._typed_errors():
            self._prefix = self._invite() if rank == 0 else self._join()

    def begin(self) -> int:
        self._operations[operation := next(self._numbers)] = _OperationState()
        return operation

    def set(self, operation: int, key: str, value: bytes) -> None:
        packed, step = zlib.compress(value, 1), _MOST_VALUE_BYTES
        with self._typed_errors():
            # Set the first segment last, so that a reader who finds it finds them all.
            for at in reversed(range(0, len(packed), step)):
                self._set_own(operation, f"{key}/{at // step}", packed[at : at + step])

    def get(self, operation: int, key: str, rank: int) -> bytes:
        unpacker, segments = zlib.decompressobj(), list[bytes]()

        def is_complete() -> bool:
            while not unpacker.eof:
                segment = self._peek(self._key(operation, f"{rank}/{key}/{len(segments)}"))
                if segment is None:
                    return False
                segments.append(unpacker.decompress(segment[1:]))
            return True

        with self._typed_errors():
            self._wait(operation, is_complete, lambda: [rank])
        return b"".join(segments)

    def barrier(self, operation: int) -> None:
        state, arrived = self._operations[operation], self._key(operation, "arrived")
        state.barriers += 1
        mark, enough = f"barrier{state.barriers}", state.barriers * self.world_size

        def missing_ranks() -> list[int]:
            ranks = range(self.world_size)
            return [r for r in ranks if self._peek(self._key(operation, f"{r}/{mark}")) is None]

        with self._typed_errors():
            self._store.add(arrived, 1)
            self._set_own(operation, mark, b"")  # Last, so a rank that dies here is named.
            self.keep_alive(operation)
            self._wait(operation, lambda: self._count(arrived) >= enough, missing_ranks)

    def keep_alive(self, operation: int) -> None:
        with self._typed_errors():
            self._raise_failure(operation)
            self._store.add(self._key(operation, "pulse"), 1)

    def fail(self, operation: int, error: BaseException) -> None:
        details = error.payload if isinstance(error, Error) else {}
        report = {
            "rank": self.rank,
            "error": redact(f"{type(error).__name__}: {error}")[:4000],
            "code": error.code if isinstance(error, Error) else Code.UNKNOWN,
            "details": details,
        }
        with _only_logging_errors():
            self._report(operation, report)

    def end(self, operation: int) -> None:
        keys, leftovers = self._operations.pop(operation).keys, self._key(operation, "leftovers")
        with _only_logging_errors():
            if self.rank != 0 or self._wait_for_others_to_end(operation):
                self._delete(keys)
            else:  # Leave rank 0's keys for the last rank that ends to delete.
                self._store.set(leftovers, json.dumps(list(keys)).encode())
            if self._store.add(self._key(operation, "left"), 1) == self.world_size:
                self._delete(json.loads(self._peek(leftovers) or b"[]"))
                self._delete(self._key(operation, name) for name in _SHARED_KEYS)

    def __repr__(self) -> str:
        return f"<Coordinator, rank {self.rank} of {self.world_size}>"

    @property
    def _grace(self) -> float:
        return min(_GRACE_SECONDS, self.timeout)

    def _wait_for_others_to_end(self, operation: int) -> bool:
        """Keeps rank 0, which may serve the store, for a while. True if its keys can now go."""
        failure = self._failure(operation)
        expected = self.world_size - 1 - len((failure or {}).get("ranks", ()))
        left = self._key(operation, "left")
        polls = self._polls(self._grace)
        return any(self._count(left) >= expected for _ in polls) or failure is not None

    def _wait(
        self, operation: int, is_done: Callable[[], bool], missing_ranks: Callable[[], list[int]]
    ) -> None:
        pulse, last_sign = -1, 0.0
        for _ in self._polls(float("inf")):
            if is_done():
                return
            check_cancelled()
            self._raise_failure(operation)
            if pulse != (pulse := self._count(self._key(operation, "pulse"))):
                last_sign = time.monotonic()
            if (late := time.monotonic() - last_sign - self.timeout) < 0:
                continue
            # One rank looks for the missing ones, unless it goes missing itself.
            is_first = self._store.add(self._key(operation, "searching"), 1) == 1
            if (is_first or late > self._grace) and (missing := missing_ranks()):
                self._report(operation, {"ranks": missing})
                self._raise_failure(operation)

    def _polls(self, seconds: float) -> Iterator[None]:
        end, pause = time.monotonic() + seconds, 0.0005
        longest = max(0.02, self.world_size / _POLLS_PER_SECOND)
        yield
        while time.monotonic() < end:
            time.sleep(pause := min(pause * 1.5, longest))
            yield

    def _report(self, operation: int, report: dict[str, Any]) -> None:
        text = json.dumps(report, default=str, skipkeys=True).encode()
        if len(text) > _MOST_VALUE_BYTES:  # The store would refuse it, and nobody would be told.
            text = json.dumps({**report, "details": {}}).encode()
        self._store.compare_set(self._key(operation, "failure"), b"", text)

    def _failure(self, operation: int) -> dict[str, Any] | None:
        text = self._peek(self._key(operation, "failure"))
        return None if text is None else dict(json.loads(text))

    def _raise_failure(self, operation: int) -> None:
        if (report := self._failure(operation)) is None:
            return
        if "ranks" in report:
            raise self._timeout_error(report["ranks"])
        report["code"] = Code(report["code"])
        raise AbortedError(f"rank {report['rank']} failed with {report['error']}", payload=report)

    def _timeout_error(self, ranks: list[int]) -> DeadlineExceededError:
        shown = ", ".join(map(str, ranks[:10])) + (" and others" if len(ranks) > 10 else "")
        return DeadlineExceededError(
            f"rank{'s' * (len(ranks) > 1)} {shown} gave no sign of life for {self.timeout:g} s. "
            "See its log, and check that every rank makes the same calls in the same order",
            payload={"ranks": ranks},
        )

    def _invite(self) -> str:
        """Gives all ranks a new key prefix, since a restarted job finds old keys in the store."""
        prefix, hellos = f"tensorquay/{os.urandom(8).hex()}", dict[int, bytes]()
        self._store.set("tensorquay/invitation", prefix.encode())
        missing = list(range(1, self.world_size))
        for _ in self._polls(self.timeout):
            for rank in missing:
                if (nonce := self._peek(f"{prefix}/hello/{rank}")) is not None:
                    hellos[rank] = nonce
            if not (missing := [rank for rank in missing if rank not in hellos]):
                break
        self._store.delete_key("tensorquay/invitation")
        for nonce in hellos.values():
            self._store.set(nonce.decode(), json.dumps(missing).encode())
        if missing:
            raise self._timeout_error(missing)
        return prefix

    def _join(self) -> str:
        """Gets the prefix. An invitation may be a dead job's, so this waits for rank 0's reply."""
        reply_key, prefix = f"tensorquay/reply/{os.urandom(8).hex()}", b""
        hellos, missing = [reply_key], [0]
        for _ in self._polls(self.timeout + self._grace):
            # Read the invitation first: one read after the reply could be the next coordinator's.
            seen = self._peek("tensorquay/invitation")
            if (reply := self._peek(reply_key)) is not None:
                missing = json.loads(reply)
                break
            if seen not in (None, prefix):
                prefix = seen or b""
                hellos.append(f"{prefix.decode()}/hello/{self.rank}")
                self._store.set(hellos[-1], reply_key.encode())
        self._delete(hellos)
        if missing:
            raise self._timeout_error(missing)
        return prefix.decode()

    def _key(self, operation: int, name: str) -> str:
        return f"{self._prefix}/{operation}/{name}"

    def _set_own(self, operation: int, name: str, value: bytes) -> None:
        self._operations[operation].keys.add(key := self._key(operation, f"{self.rank}/{name}"))
        self._store.set(key, b"=" + value)

    def _delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._store.delete_key(key)

    def _peek(self, key: str) -> bytes | None:
        """Reads a key in one call. After `check`, `get` would block if the key were deleted."""
        value = self._store.compare_set(key, _ABSENT, _ABSENT)
        return None if value == _ABSENT else value

    def _count(self, key: str) -> int:
        """Reads a counter. `add(key, 0)` would be a write, and a FileStore grows with each."""
        return int(self._peek(key) or 0)

    @contextmanager
    def _typed_errors(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except (RuntimeError, OSError) as cause:
            reason = str(cause).partition("\n")[0][:200]
            raise DeadlineExceededError(
                f"the ranks' store, which rank 0 or its launcher serves, is gone ({reason})",
                payload={"ranks": [0]},
            ) from cause


@contextmanager
def _only_logging_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        logging.getLogger("tensorquay").debug("the ranks' store cannot be reached: %s", error)
