"""The writable file: published whole by `close`, or not at all."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tensorquay.filesystems._core.backend import Backend
from tensorquay.filesystems._core.cancellation import check_cancelled
from tensorquay.filesystems._core.lifecycle import AbortedOnError, finalize_at_exit
from tensorquay.filesystems._core.runtime import Options, runtime
from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._buffers import byte_view
from tensorquay.plugin_api._errors import Error, FailedPreconditionError, InvalidArgumentError
from tensorquay.plugin_api._handles import Call, WriteHandle
from tensorquay.plugin_api._location import Url
from tensorquay.plugin_api._tables import WriteOptions


class Overwriting(ABC):
    """A built-in plugin's writer that can go back in its unpublished file."""

    def hold_start(self, nbytes: int) -> bool:
        """Comes before the first append. Gives False if so many bytes cannot be replaced later."""
        return True

    @abstractmethod
    def overwrite_start(self, data: bytes) -> bool:
        """Gives False if it failed. Nothing is appended afterwards."""


class WritableFile(AbortedOnError):
    """For one thread. After any failure the file is discarded, and `close` refuses it."""

    _url = "a file"
    _closed = True

    def __init__(self, backend: Backend, handle: WriteHandle, *, in_place: bool = False) -> None:
        self._backend = backend
        self._handle = handle
        self._in_place = in_place
        self._changed_storage = in_place
        self._pid = os.getpid()
        self._closed = False
        self._failed = False
        self._url = backend.url(handle.path)  # `__del__` works even if Ctrl-C stops this line.
        finalize_at_exit(self)

    @property
    def closed(self) -> bool:
        return self._closed

    def append(self, data: Any) -> None:
        """Adds all of a bytes-like object, which the caller may reuse afterwards."""
        self._run(lambda: self._handle.append(byte_view(data)))

    def _overwriting(self, nbytes: int) -> Overwriting | None:
        """What can replace the first `nbytes` of this empty file. Users' plugins only append."""
        writer = self._handle._handle
        if not isinstance(writer, Overwriting):
            return None
        call = Call("writable_file.append", self._handle.path, 0, 0)
        return writer if self._backend.invoke(call, lambda: writer.hold_start(nbytes)) else None

    def tell(self) -> int:
        self._check_usable()
        return self._handle.tell()

    def flush(self) -> None:
        """Hands buffered data to the backend. It publishes nothing."""
        self._run(self._handle.flush)
        self._forget_cached()

    def sync(self) -> None:
        """Asks the backend to make the data durable. It publishes nothing."""
        self._run(self._handle.sync)
        self._forget_cached()

    def close(self) -> None:
        """Publishes the file."""
        if self._closed and not self._failed:
            return
        self._changed_storage = True  # Even a failed close may have gone through.
        try:
            self._run(self._handle.close)
        finally:
            self.abort()

    def abort(self) -> None:
        """Leaves the old file as it was. What an appendable file wrote in place may stay."""
        self._failed = False
        if self._closed:
            return
        self._closed = True
        if self._pid != os.getpid():
            runtime.inherited.append(self._handle)
            return
        with suppress(Error):  # `gc` removes what is left. The caller needs the first error.
            self._handle.cleanup()
        if self._changed_storage:
            runtime.forget(self._backend, self._handle.path)

    def __del__(self) -> None:
        self._drop()

    def __reduce__(self) -> tuple[Any, ...]:
        raise InvalidArgumentError("a writable file cannot leave its process", url=self._url)

    def __repr__(self) -> str:
        return f"<WritableFile {self._url!r}>"

    def _drop(self) -> None:
        was_ours = not self._closed and self._pid == os.getpid()
        self.abort()
        if was_ours:
            outcome = "appended data may be lost" if self._in_place else "nothing was written"
            message = f"{self._url} was dropped without close(), so {outcome}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def _forget_cached(self) -> None:
        if self._in_place:
            runtime.forget(self._backend, self._handle.path)

    def _run(self, operation: Callable[[], None]) -> None:
        self._check_usable()
        try:
            check_cancelled()
            operation()
        except BaseException:
            self.abort()
            self._failed = True
            raise

    def _check_usable(self) -> None:
        if self._failed:
            raise FailedPreconditionError(
                "an earlier write failed, so the file was discarded; write it again", url=self._url
            )
        if self._closed:
            raise InvalidArgumentError("the file is closed", url=self._url)
        if self._pid != os.getpid():
            raise FailedPreconditionError(
                "the file belongs to the process that opened it, before the fork", url=self._url
            )


def open_writable(
    url: Url,
    *,
    exclusive: bool = False,
    size_hint: int | None = None,
    storage_options: Options = None,
) -> WritableFile:
    """Starts a new version of a file. With `exclusive`, an existing file is an error."""
    backend, location = runtime.resolve(url, storage_options)
    options = WriteOptions(exclusive=exclusive, size_hint=size_hint)
    return WritableFile(backend, backend.open_writer(location.path, options))


def open_appendable(url: Url, *, storage_options: Options = None) -> WritableFile:
    """Opens or creates a file to add to its end, in place."""
    backend, location = runtime.resolve(url, storage_options)
    return WritableFile(backend, backend.open_appender(location.path), in_place=True)
