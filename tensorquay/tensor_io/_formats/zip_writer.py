"""Streams an uncompressed zip archive whose members can be mapped into memory."""

import struct
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

from tensorquay.filesystems._files.writable import open_writable
from tensorquay.tensor_io._formats.zip import LOCAL_HEADER
from tensorquay.tensor_io._model.outgoing import WriteJob

PADDING_FIELD = 0x5154
_ALIGNMENT = 64  # NumPy and PyTorch both use this.
_ZIP64_FIELD_BYTES = 20


class _AppendOnlyFile:
    """The unseekable file that `zipfile` writes to."""

    def __init__(self, append: Callable[[Any], object]) -> None:
        self._append, self._failed, self._position = append, False, 0

    def write(self, data: Any) -> int:
        # `zipfile` goes on to write its trailers after a failure, whose error would hide the first.
        if not self._failed:
            self._failed = True
            self._append(data)
            self._failed = False
        self._position += len(data)
        return len(data)

    def tell(self) -> int:
        return self._position

    def flush(self) -> None:
        pass


class ZipWriter:
    def __init__(self, archive: zipfile.ZipFile, output: _AppendOnlyFile, job: WriteJob) -> None:
        self.archive, self._output, self._job = archive, output, job

    def add(self, name: str, head: bytes, buffers: Iterable[memoryview] = ()) -> None:
        """Adds a member that starts at an aligned offset. `buffers` count as the job's progress."""
        member = zipfile.ZipInfo(name)
        header_size = LOCAL_HEADER.size + len(name.encode()) + _ZIP64_FIELD_BYTES + 4
        padding = -(self._output.tell() + header_size) % _ALIGNMENT
        member.extra = struct.pack("<HH", PADDING_FIELD, padding) + bytes(padding)
        with self.archive.open(member, "w", force_zip64=True) as stream:
            if head:
                stream.write(head)
            for buffer in buffers:
                stream.write(buffer)
                self._job.advance(len(buffer))


@contextmanager
def writing_zip(job: WriteJob) -> Iterator[ZipWriter]:
    with open_writable(job.location.url, storage_options=job.storage_options) as file:
        output = _AppendOnlyFile(file.append)
        with zipfile.ZipFile(cast(IO[bytes], output), "w") as archive:
            yield ZipWriter(archive, output, job)
