"""A started plugin with our policies around it: retries, tracing and a cache identity."""

import hashlib
import os
import weakref
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property, partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from tensorquay.filesystems._retry import RetryPolicy
from tensorquay.filesystems._tracing import traced
from tensorquay.plugin_api._error_mapping import as_error
from tensorquay.plugin_api._errors import AlreadyExistsError, NotFoundError
from tensorquay.plugin_api._handles import Call
from tensorquay.plugin_api._plugin import Plugin
from tensorquay.plugin_api._registry import Registration

if TYPE_CHECKING:
    from tensorquay.filesystems._runtime import Runtime

T = TypeVar("T")

# Reads are absent because they resume instead; see `PinnedFile`.
_REPEATABLE = frozenset(
    {
        *("init", "stat", "path_exists", "paths_exist", "is_directory", "get_file_size"),
        *("get_children", "get_matching_paths", "get_unfinished_uploads", "abort_upload"),
        *("new_random_access_file", "new_writable_file", "new_read_only_memory_region_from_file"),
        *("random_access_file.stat", "create_dir", "recursively_create_dir", "copy_file"),
        *("delete_file", "delete_dir"),
    }
)
# What a repeated request says when only the answer to the first one was lost.
_DONE_ALREADY = {
    "create_dir": AlreadyExistsError,
    "delete_file": NotFoundError,
    "delete_dir": NotFoundError,
}
_PROCESS_TOKEN = os.urandom(8).hex()


def fingerprint(value: Any) -> Hashable:
    """Equal for equal options. An object that is not plain data equals only itself."""
    if isinstance(value, Mapping):
        return ("dict", *sorted((str(key), fingerprint(item)) for key, item in value.items()))
    if isinstance(value, list | tuple):
        return ("list", *map(fingerprint, value))
    if value is None or isinstance(value, str | bytes | int | float | os.PathLike):
        return repr(value)
    return f"<{_PROCESS_TOKEN} {id(value)}>"


class _Context:
    """The `PluginContext` of a backend."""

    def __init__(self, runtime: "Runtime", scheme: str, options: Mapping[str, Any]) -> None:
        self._runtime = runtime
        self.scheme = scheme
        self.options = MappingProxyType(options)

    @property
    def timeout(self) -> float | None:
        return self._runtime.settings.io.timeout

    @property
    def max_concurrency(self) -> int:
        return self._runtime.settings.io.max_concurrency

    @property
    def max_buffer_bytes(self) -> int:
        return self._runtime.settings.io.max_buffer_bytes

    def retry(self, request: Callable[[], T]) -> T:
        def attempt() -> T:
            try:
                return request()
            except (ConnectionError, TimeoutError) as cause:
                error = as_error(cause, None)
            raise error

        io, count = self._runtime.settings.io, self._runtime.traffic.count_retry
        policy = RetryPolicy(
            retries=io.retries, deadline=io.retry_deadline, on_retry=partial(count, self.scheme)
        )
        return policy.run(attempt)


class Backend(Plugin):
    """One scheme with one set of options. The plugin is cleaned up once nothing uses it."""

    def __init__(
        self,
        runtime: "Runtime",
        scheme: str,
        registration: Registration,
        options: Mapping[str, Any],
    ) -> None:
        self.runtime = runtime
        self.registration = registration
        self.context = _Context(runtime, scheme, options)
        self.generation = runtime.generation
        super().__init__(registration.ops, self.context)
        cleanup = registration.ops.filesystem.cleanup
        weakref.finalize(self, _clean_up, os.getpid(), cleanup, self.fs)

    @property
    def is_inherited(self) -> bool:
        """It holds connections of a parent process, which this one must not touch."""
        return self.generation != self.runtime.generation and not self.capabilities.local

    @cached_property
    def identity(self) -> str:
        """Equal for two backends only if a path and a version mean the same bytes in both."""
        if not self.capabilities.durable_versions:
            return os.urandom(16).hex()
        init = self.ops.filesystem.init
        author = getattr(init, "__module__", ""), getattr(init, "__qualname__", "")
        storage = self.registration.protocol, self.call("identity")
        described = repr((self.scheme, author, storage, fingerprint(self.context.options)))
        return hashlib.sha256(described.encode()).hexdigest()[:32]

    def invoke(self, call: Call, function: Callable[[], T]) -> T:
        if self.runtime.tracers or call.operation in _REPEATABLE:
            return self._invoke_with_policies(call, partial(super().invoke, call, function))
        return super().invoke(call, function)

    def _invoke_with_policies(self, call: Call, attempt: Callable[[], T]) -> T:
        if self.runtime.tracers:
            attempt = partial(traced, self.runtime.tracers, self.scheme, call, attempt)
        if call.operation not in _REPEATABLE:
            return attempt()
        attempts = 0

        def counted() -> Any:
            nonlocal attempts
            attempts += 1
            try:
                return attempt()
            except _DONE_ALREADY.get(call.operation, ()):
                if attempts == 1:
                    raise
                return None

        result: T = self.context.retry(counted)
        return result


def _clean_up(owner_pid: int, cleanup: Any, fs: Any) -> None:
    if os.getpid() == owner_pid:
        cleanup(fs)
