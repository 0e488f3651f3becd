"""The file that `torch.load` reads. It checks the archive's CRCs, which torch does not."""

import io
import os
import struct
import zipfile
import zlib
from contextlib import ExitStack
from typing import IO, Any, Self

import tensorquay as tq
from tensorquay._crc import crc32
from tensorquay.integrations.lightning._allowlist import Allowlist

_STEP = 8 << 20
_HEADER = struct.Struct("<26xHH")  # A member's header ends with the lengths of its other fields.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError)


def checked_if_archive(file: IO[bytes], url: str, allowlist: Allowlist | None = None) -> Any:
    """PyTorch's legacy format has no checksums, and the loggers' files are text."""
    try:
        is_archive = file.read(4) == b"PK\x03\x04"
        file.seek(0)
    except BaseException:
        file.close()
        raise
    return CheckedArchive(file, url, allowlist or Allowlist()) if is_archive else file


class CheckedArchive(io.RawIOBase):
    """Load inside its `with` block, which raises at its end unless every member was sound.

    torch reads each member in one call, so the very bytes that it gets are checked in passing.
    """

    def __init__(self, file: IO[bytes], url: str, allowlist: Allowlist) -> None:
        self._file, self._url, self._allowlist = file, url, allowlist
        self._by_header: dict[int, zipfile.ZipInfo] = {}
        self._by_data: dict[int, zipfile.ZipInfo] = {}
        self._is_sound: dict[zipfile.ZipInfo, bool] = {}
        self._failure: BaseException | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start = self._file.tell()
        try:
            count: int = self._file.readinto(buffer)  # type: ignore[attr-defined]
        except BaseException as error:
            self._failure = self._failure or error  # torch and zipfile would hide its type.
            raise
        if (member := self._by_header.get(start)) and count >= _HEADER.size:
            self._by_data[start + _HEADER.size + sum(_HEADER.unpack_from(buffer))] = member
        member = self._by_data.get(start)
        if member and count == member.file_size and member.compress_type == zipfile.ZIP_STORED:
            self._is_sound[member] = crc32(memoryview(buffer)[:count]) == member.CRC
        return count

    def close(self) -> None:
        super().close()
        self._file.close()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.callback(self.close)
            stack.push(self._raise_the_cause)
            try:
                self._archive = zipfile.ZipFile(self._file)
            except _DAMAGE as cause:
                self._file.seek(-1, os.SEEK_END)
                self._file.read()  # zipfile takes an outage for damage. This raises it as itself.
                raise self._damaged(f"its zip directory is unreadable ({cause})") from cause
            # torch writes 0 when it is told not to compute checksums.
            members = [member for member in self._archive.infolist() if member.CRC]
            self._by_header = {member.header_offset: member for member in members}
            self._check([member for member in members if member.filename.endswith(".pkl")])
            stack.enter_context(self._allowlist.covering(self))
            self.seek(0)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self._stack:
            if error is None:
                self._check([it for it in self._by_header.values() if it not in self._is_sound])

    def _raise_the_cause(self, *details: Any) -> None:
        if self._failure is not None:
            raise self._failure
        for member, is_sound in self._is_sound.items():
            if not is_sound:
                raise self._damaged(f"zip member {member.filename!r} fails its CRC32 checksum")

    def _check(self, members: list[zipfile.ZipInfo]) -> None:
        for member in members:
            try:
                with self._archive.open(member) as stream:
                    while stream.read(_STEP):
                        pass
            except _DAMAGE as cause:
                raise self._damaged(str(cause)) from cause

    def _damaged(self, how: str) -> tq.Error:
        return tq.DataLossError(f"the checkpoint is damaged: {how}", url=self._url)
