"""Whole response bodies: decoding them, and keeping one for a server that serves no ranges."""

import os
import tempfile
import threading
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing

from tensorquay.filesystems._plugins.http_client import Reply
from tensorquay.plugin_api._buffers import Scatter
from tensorquay.plugin_api._errors import (
    AbortedError,
    DataLossError,
    UnavailableError,
    UnimplementedError,
)

_STEP = 1 << 20
_DECODABLE = ("gzip", "x-gzip", "deflate")
# Any other value is a mistake in an object's metadata, such as 'utf-8', and changes no byte.
_ENCODINGS = (*_DECODABLE, "br", "zstd", "compress")


def changed() -> AbortedError:
    return AbortedError("the file was replaced after it was opened; open it again")


def encodings(reply: Reply) -> list[str]:
    named = reply.headers.get("Content-Encoding", "").lower().split(",")
    return [name for name in map(str.strip, named) if name in _ENCODINGS]


def decoded_chunks(reply: Reply) -> Generator[bytes, None, None]:
    """The file's bytes. It closes `reply`."""
    with reply:
        chunks: Iterator[bytes] = iter(reply.read_some, b"")
        for name in encodings(reply):
            if name not in _DECODABLE:
                raise UnimplementedError(
                    f"the server compresses with '{name}', though we asked for no compression"
                )
            chunks = _inflate(chunks)
        yield from chunks


def _inflate(chunks: Iterator[bytes]) -> Iterator[bytes]:
    inflater = None
    try:
        for pending in chunks:
            while True:
                if inflater is None or (inflater.eof and pending):  # gzip may have several members.
                    is_framed = pending[0] == 0x1F or pending[0] & 0x8F == 0x08
                    inflater = zlib.decompressobj(32 + 15 if is_framed else -15)
                yield (part := inflater.decompress(pending, _STEP))
                pending = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                if not pending and (inflater.eof or len(part) < _STEP):
                    break
    except zlib.error as cause:
        raise DataLossError(f"the compressed body is damaged: {cause}") from cause
    if inflater is not None and not inflater.eof:
        raise UnavailableError("the compressed body was cut short")


class Spool:
    """A body in a temporary file, downloaded only as far as it is read. Thread-safe."""

    def __init__(self, first: Reply, request: Callable[[], Reply]) -> None:
        self._file = tempfile.TemporaryFile(prefix="tensorquay-")  # noqa: SIM115
        self._request = request
        self._reply = first
        self._chunks: Generator[bytes, None, None] | None = decoded_chunks(first)
        self._lock = threading.Lock()
        self._kept = 0
        self._position = 0
        """In the current download, which after a cut starts again from nothing."""
        self._complete = False

    def measure(self) -> int:
        with self._lock:
            while not self._complete:
                self._advance()
        return self._kept

    def read(self, offset: int, scatter: Scatter, size: int) -> None:
        end = offset + scatter.size
        with self._lock:
            # A read of the last byte waits for the end, where a checksum and the length are known.
            while not self._complete and (self._kept < end or end == size == self._kept):
                self._advance()
            if self._kept > size or (self._complete and self._kept != size):
                self._complete = self._kept > size
                raise DataLossError(f"the server announced {size} bytes, but sent another count")
        for at in range(offset, end, _STEP):
            scatter.write(os.pread(self._file.fileno(), min(_STEP, end - at), at))

    def close(self) -> None:
        self._stop()
        self._file.close()

    def _advance(self) -> None:
        try:
            if self._chunks is None:
                self._reply, self._position = self._request(), 0
                self._chunks = decoded_chunks(self._reply)
            if (chunk := next(self._chunks, None)) is not None:
                self._keep(chunk)
            elif self._position < self._kept:
                raise UnavailableError("the body was cut short")
            else:
                self._complete = True
        except BaseException:
            self._stop()
            raise

    def _keep(self, chunk: bytes) -> None:
        known = chunk[: self._kept - self._position]
        if os.pread(self._file.fileno(), len(known), self._position) != known:
            raise changed()
        self._file.seek(self._kept)
        self._file.write(chunk[len(known) :])
        self._file.flush()
        self._position += len(chunk)
        self._kept = max(self._kept, self._position)

    def _stop(self) -> None:
        chunks, self._chunks = self._chunks, None
        if chunks is not None:
            with closing(self._reply):
                chunks.close()
