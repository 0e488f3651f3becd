"""JAX: a coordinator for `save` and `load` on the coordination service of `jax.distributed`."""

import threading
from datetime import timedelta
from typing import Any
from urllib.parse import quote

from tensorquay.plugin_api._errors import FailedPreconditionError, UnimplementedError, missing_extra
from tensorquay.tensor_io._frameworks import job_size
from tensorquay.tensor_io._ranks.coordinator import Coordinator, SingleProcess
from tensorquay.tensor_io._ranks.key_value import KeyValueCoordinator, timeout_seconds

try:
    import jax
except ModuleNotFoundError as cause:
    raise missing_extra("tensorquay.integrations.jax", "jax", "jax") from cause

__all__ = ["coordinator"]

_METHODS = ("key_value_set_bytes", "key_value_dir_get_bytes", "key_value_delete")


def coordinator(*, timeout: float | str | timedelta = "10m") -> Coordinator:
    """Joins the processes of `jax.distributed`, which must all call it. A rank is a process index.

    It uses no collectives, so a background save cannot disturb training. A process that runs alone
    gets a coordinator of one rank, so one script serves for any number of hosts.

    Args:
        timeout: How long a process waits while no other shows a sign of life.
    """
    seconds = timeout_seconds(timeout)
    rank, size = jax.process_index(), jax.process_count()
    if _client() is None and (launched := max(size, job_size())) > 1:
        raise FailedPreconditionError(
            f"this job has {launched} processes, but they are not joined: call "
            "jax.distributed.initialize() first. A process that works on its own needs no "
            "coordinator"
        )
    if size == 1:
        return SingleProcess()
    return KeyValueCoordinator(_Store(rank), rank, size, seconds)


def _client() -> Any:
    """The connection to the service, or None. JAX has no public way to it."""
    try:
        client = jax._src.distributed.global_state.client
        for method in () if client is None else _METHODS:
            getattr(client, method)
    except AttributeError as cause:
        raise UnimplementedError(
            f"tensorquay cannot reach the coordination service of JAX {jax.__version__}; upgrade "
            "tensorquay, or pass a tq.Coordinator of your own"
        ) from cause
    return client


class _Store:
    """The service as a `KeyValueClient`.

    Each key is a directory there, because a listing is the one read that never blocks in any JAX.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._has_counters = hasattr(_client(), "key_value_increment")
        self._adding = threading.Lock()

    def set(self, key: str, value: bytes) -> None:
        self._service.key_value_set_bytes(_path(key, "value"), value, allow_overwrite=True)

    def add(self, key: str, amount: int) -> int:
        if self._has_counters:
            return int(self._service.key_value_increment(_path(key, "value"), amount))
        # In older JAX each rank counts for itself, and a reader takes the sum.
        with self._adding:
            own = _path(key, str(self._rank))
            count = b"%d" % (int(self._entries(key).get(own, 0)) + amount)
            self._service.key_value_set_bytes(own, count, allow_overwrite=True)
        return int(self.compare_set(key, b"0", b"0"))

    def compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:
        if expected != desired:
            try:
                self._service.key_value_set_bytes(_path(key, "value"), desired)
            except RuntimeError as error:
                if "ALREADY_EXISTS" not in str(error):
                    raise
        values = list(self._entries(key).values()) or [expected]
        return values[0] if len(values) == 1 else b"%d" % sum(map(int, values))

    def delete_key(self, key: str) -> bool:
        self._service.key_value_delete(_path(key))
        return True

    def _entries(self, key: str) -> dict[str, bytes]:
        return dict(self._service.key_value_dir_get_bytes(_path(key)))

    @property
    def _service(self) -> Any:
        """Looked up for each call: a connection that was kept would outlive its shutdown."""
        if (client := _client()) is None:
            raise RuntimeError("jax.distributed.shutdown() was called")
        return client


def _path(key: str, *entry: str) -> str:
    return "/".join(("tensorquay", quote(key, safe=""), *entry))
