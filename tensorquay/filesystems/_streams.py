"""`tq.open`: our files behind the standard `io` interfaces."""

import io
import os
from collections.abc import Callable
from types import TracebackType
from typing import IO, Any

from tensorquay.filesystems._random_access import RandomAccessFile, open_random_access
from tensorquay.filesystems._runtime import Options, runtime
from tensorquay.filesystems._writable import WritableFile, open_appendable, open_writable
from tensorquay.plugin_api._buffers import byte_view
from tensorquay.plugin_api._errors import InvalidArgumentError
from tensorquay.plugin_api._location import Url

_BUFFER_BYTES = 64 << 10


class RawReader(io.RawIOBase):
    """A cursor over a random-access file, which it closes."""

    mode = "rb"

    def __init__(self, file: RandomAccessFile, position: int = 0) -> None:
        self.name = str(file._pinned.location)
        self._file = file
        self._position = position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view = byte_view(buffer)[: self._remaining()]
        self._fill(view)
        self._position += len(view)
        return len(view)

    def readall(self) -> bytes:
        data = self._file.read(self._position, self._remaining())
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}
        if whence not in origins:
            raise InvalidArgumentError(f"{whence!r} is not a valid whence", url=self.name)
        if origins[whence] + offset < 0:
            # An OSError, as from a local file: zipfile probes for its directory this way.
            raise io.UnsupportedOperation(f"{self.name}: cannot seek before the start")
        self._position = origins[whence] + offset
        return self._position

    def close(self) -> None:
        super().close()
        self._file.close()

    def _fill(self, view: memoryview) -> None:
        self._file.readinto(self._position, view)

    def _remaining(self) -> int:
        return max(0, self._file.size - self._position)


class _Reader(io.BufferedReader):
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        assert isinstance(self.raw, RawReader)
        return _buffered_reader, (self.raw._file, self.tell())


def _buffered_reader(file: RandomAccessFile, position: int = 0) -> _Reader:
    return _Reader(RawReader(file, position), _BUFFER_BYTES)


class _RawWriter(io.RawIOBase):
    def __init__(self, file: WritableFile, mode: str) -> None:
        self.name = file._url
        self.mode = mode
        self.file = file

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.file.append(data)
        return memoryview(data).nbytes

    def tell(self) -> int:
        return self.file.tell()

    def close(self) -> None:
        super().close()
        self.file.close()

    def discard(self, how: Callable[[WritableFile], None]) -> None:
        super().close()  # Seeing this closed, the layers above neither flush nor publish.
        how(self.file)

    def __del__(self) -> None:
        self.discard(WritableFile._drop)


class _PublishedByCloseOnly:
    """The standard wrappers close after an exception and when collected. These abort."""

    _raw: _RawWriter
    close: Callable[[], None]
    flush: Callable[[], None]

    def abort(self) -> None:
        """Leaves the old file as it was."""
        self._end(WritableFile.abort)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close() if kind is None else self.abort()

    def __del__(self) -> None:
        self._end(WritableFile._drop)

    def _end(self, how: Callable[[WritableFile], None]) -> None:
        file = self._raw.file
        try:
            if file._in_place and not file.closed and file._pid == os.getpid():
                self.close()  # An append has no old version to go back to, so it loses nothing.
        finally:
            self._raw.discard(how)


class _Writer(_PublishedByCloseOnly, io.BufferedWriter):  # type: ignore[misc]
    def __init__(self, raw: _RawWriter) -> None:
        self._raw = raw
        io.BufferedWriter.__init__(self, raw, _BUFFER_BYTES)


class _TextWriter(_PublishedByCloseOnly, io.TextIOWrapper):  # type: ignore[misc]
    def __init__(self, buffer: _Writer, **text_options: Any) -> None:
        self._raw = buffer._raw
        io.TextIOWrapper.__init__(self, buffer, **text_options)

    def detach(self) -> Any:
        buffer = super().detach()
        self._end = lambda how: None  # type: ignore[method-assign]
        return buffer


def open(
    url: Url,
    mode: str = "r",
    *,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    storage_options: Options = None,
) -> IO[Any]:
    """Like the built-in, for modes r, w, a and x. Text is UTF-8 unless `encoding` says otherwise.

    A file opened with w or x is published by `close`. An exception in its `with` block, `abort()`
    or dropping it leaves the old file.
    """
    action = mode.replace("b" if "b" in mode else "t", "", 1)
    if action not in ("r", "w", "a", "x"):
        raise InvalidArgumentError(f"the mode must be r, w, a or x, with b or t, not {mode!r}")
    if "b" in mode and (encoding, errors, newline) != (None, None, None):
        raise InvalidArgumentError("a binary mode takes no encoding, errors or newline")
    text: dict[str, Any] = {"encoding": encoding or "utf-8", "errors": errors, "newline": newline}
    try:
        io.TextIOWrapper(io.BytesIO(), **text)  # Before a file is opened, let alone created.
    except (LookupError, ValueError, TypeError) as cause:
        raise InvalidArgumentError(str(cause), url=str(runtime.locate(url))) from cause
    if action == "r":
        reader = _buffered_reader(open_random_access(url, storage_options=storage_options))
        return reader if "b" in mode else io.TextIOWrapper(reader, **text)
    if action == "a":
        file = open_appendable(url, storage_options=storage_options)
    else:
        file = open_writable(url, exclusive=action == "x", storage_options=storage_options)
    writer = _Writer(_RawWriter(file, action + "b"))
    return writer if "b" in mode else _TextWriter(writer, **text)
