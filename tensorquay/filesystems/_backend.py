"""A started plugin with our policies around it: retries, tracing and a cache identity."""

import hashlib
import os
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from tensorquay.filesystems._cancellation import uncancellable
from tensorquay.filesystems._exit import finalize_at_exit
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

    is_running = False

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
        self._pid = os.getpid()
        self._random_identity = os.urandom(16).hex()
        self._durable_identity: str | None = None
        self.is_running = True
        finalize_at_exit(self, last=True)

    def __del__(self) -> None:
        if not self.is_running:
            return
        self.is_running = False
        if self._pid != os.getpid():
            self.runtime.inherited.append(self.fs)
        else:
            assert self.ops.filesystem.cleanup is not None
            self.invoke(Call("cleanup"), partial(self.ops.filesystem.cleanup, self.fs))

    @property
    def is_inherited(self) -> bool:
        """It holds connections of a parent process, which this one must not touch."""
        return self.generation != self.runtime.generation and not self.capabilities.local

    @property
    def identity(self) -> str:
        """Equal for two backends only if a path and a version mean the same bytes in both."""
        if not self.capabilities.durable_versions:
            return self._random_identity
        # Not a cached_property, whose lock a fork may copy while another thread holds it.
        self._durable_identity = self._durable_identity or self._describe_storage()
        return self._durable_identity

    def _describe_storage(self) -> str:
        init = self.ops.filesystem.init
        author = getattr(init, "__module__", ""), getattr(init, "__qualname__", "")
        storage = self.registration.protocol, self.call("identity")
        described = repr((self.scheme, author, storage, fingerprint(self.context.options)))
        return hashlib.sha256(described.encode()).hexdigest()[:32]

    def invoke(self, call: Call, function: Callable[[], T]) -> T:
        if call.operation.endswith("cleanup"):
            with uncancellable():
                return self._invoke_with_policies(call, partial(super().invoke, call, function))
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
