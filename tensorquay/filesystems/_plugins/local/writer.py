"""Writes a local file so that a crash at any point leaves the old one or the new one."""

import errno
import os
import stat as modes
from contextlib import suppress

from tensorquay._descriptors import open_binary
from tensorquay.filesystems._core.cancellation import check_cancelled
from tensorquay.filesystems._core.temporary import temporary_name
from tensorquay.filesystems._files.writable import Overwriting
from tensorquay.filesystems._plugins.local import naming
from tensorquay.plugin_api import _errors as errors

_WRITE_BACK_BYTES = 8 << 20
_CANNOT_SYNC_FOLDERS = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF)


def require_regular(status: os.stat_result) -> None:
    if modes.S_ISDIR(status.st_mode):
        raise errors.FailedPreconditionError("is a directory")
    if not modes.S_ISREG(status.st_mode):
        raise errors.FailedPreconditionError("is a device, pipe or socket, not a regular file")


def sync_folder(path: str) -> None:
    try:
        fd = open_binary(path or ".", os.O_RDONLY)
    except PermissionError:  # The folder is write-only, or this is Windows, which opens none.
        return
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC_FOLDERS:
            raise
    finally:
        os.close(fd)


class LocalWriter(Overwriting):
    def __init__(self, fd: int, target: str, temporary: str | None, exclusive: bool) -> None:
        self._fd: int | None = fd
        self._target = target
        self._temporary = temporary
        self._exclusive = exclusive
        self._position = self._written_back = os.fstat(fd).st_size

    @classmethod
    def replacing(
        cls, path: str, *, exclusive: bool = False, new_mode: int = 0o666
    ) -> "LocalWriter":
        old = _existing_file(path)
        if old is not None and exclusive:
            raise errors.AlreadyExistsError("already exists")
        if old is not None and not os.access(path, os.W_OK):  # A rename ignores the file's mode.
            raise errors.PermissionDeniedError("the file is read-only")
        target = os.path.realpath(path)
        folder, name = os.path.split(target)
        naming.require_renames(folder)
        temporary = os.path.join(folder, temporary_name(name))
        mode = new_mode if old is None else 0o600
        try:
            fd = open_binary(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            if old is not None:
                _inherit_access(fd, old)
            return cls(fd, target, temporary, exclusive)
        except KeyboardInterrupt:
            with suppress(OSError):
                os.unlink(temporary)
            raise

    @classmethod
    def appending(cls, path: str) -> "LocalWriter":
        _existing_file(path)
        fd = open_binary(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        return cls(fd, os.path.realpath(path), None, False)

    def append(self, data: memoryview) -> None:
        assert self._fd is not None
        while data:
            check_cancelled()
            count = os.write(self._fd, data[:_WRITE_BACK_BYTES])
            data = data[count:]
            self._position += count
            pending = self._position - self._written_back
            if pending >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
                # On dirty pages this starts the write-back, leaving `fsync` little to wait for.
                with suppress(OSError):
                    os.posix_fadvise(self._fd, self._written_back, pending, os.POSIX_FADV_DONTNEED)
                self._written_back = self._position

    def overwrite_start(self, data: bytes) -> bool:
        assert self._fd is not None
        with suppress(OSError):  # Some mounts of object stores take only sequential writes.
            return os.lseek(self._fd, 0, os.SEEK_SET) == 0 and os.write(self._fd, data) == len(data)
        return False

    def tell(self) -> int:
        return self._position

    def sync(self) -> None:
        assert self._fd is not None
        os.fsync(self._fd)

    def close(self) -> None:
        self.sync()
        self._close_descriptor()
        if self._temporary is not None:
            check_cancelled()  # The sync may have taken long, and this is the last chance.
            try:
                naming.publish(self._temporary, self._target, exclusive=self._exclusive)
            except errors.UnimplementedError as error:
                try:
                    self.cleanup()
                except OSError:
                    raise errors.UnimplementedError(
                        f"{error}. It cannot delete either, so {self._temporary} stays"
                    ) from error
                raise
        sync_folder(os.path.dirname(self._target))

    def cleanup(self) -> None:
        try:
            self._close_descriptor()
        finally:
            if self._temporary is not None:
                with suppress(FileNotFoundError):
                    os.unlink(self._temporary)

    def _close_descriptor(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)


def _existing_file(path: str) -> os.stat_result | None:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        if path.endswith("/"):
            raise errors.FailedPreconditionError("the name of a file cannot end in '/'") from None
        return None
    require_regular(status)
    return status


def _inherit_access(fd: int, old: os.stat_result) -> None:
    if hasattr(os, "fchown"):
        for owner in (old.st_uid, -1):  # Only root can give a file away; others keep the group.
            with suppress(OSError):
                os.fchown(fd, owner, old.st_gid)
                break
    if hasattr(os, "fchmod"):
        with suppress(OSError):  # Some mounts have no permissions.
            os.fchmod(fd, modes.S_IMODE(old.st_mode))
