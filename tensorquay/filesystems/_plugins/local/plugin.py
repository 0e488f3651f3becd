"""Local files: positional reads, mapped regions, and writes by temp file, fsync and rename."""

import errno
import mmap
import os
import re
import stat as modes
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from tensorquay._descriptors import PositionalFile, open_binary
from tensorquay.filesystems._plugins.local import naming
from tensorquay.filesystems._plugins.local.mapping import map_privately
from tensorquay.filesystems._plugins.local.windows import with_posix_errors
from tensorquay.filesystems._plugins.local.writer import LocalWriter, require_regular, sync_folder
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api import _tables as tables
from tensorquay.plugin_api._buffers import skip_bytes
from tensorquay.plugin_api._copying import copy_windows, read_windows

_JUNCTION = 0xA0000003  # This is the reparse tag of Windows's own kind of link to a folder.


def _is_folder(status: os.stat_result) -> bool:
    return modes.S_ISDIR(status.st_mode) and getattr(status, "st_reparse_tag", 0) != _JUNCTION


def _describe(status: os.stat_result) -> tables.FileStat:
    if _is_folder(status):
        return tables.FileStat(mtime_ns=status.st_mtime_ns, is_directory=True)
    # Only Windows has a birth time in nanoseconds. Its `stat` and `fstat` disagree on the ctime.
    ctime_ns = getattr(status, "st_birthtime_ns", status.st_ctime_ns)
    version = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, ctime_ns)
    return tables.FileStat(status.st_size, status.st_mtime_ns, version="-".join(map(str, version)))


def arrival_ns(stat: tables.FileStat) -> int | None:
    """When a file was last written or put in its place. A copy can keep its mtime, but no ctime.

    The ctime is taken from the version that `_describe` gives, so it is found under any scheme that
    leads to this plugin. The files of other plugins have only their mtime.
    """
    ours = re.fullmatch(rf"\d+-\d+-{stat.size}-{stat.mtime_ns}-(\d+)", stat.version or "")
    return max(int(ours[1]), stat.mtime_ns or 0) if ours else stat.mtime_ns


class _Reader:
    def __init__(self, path: str) -> None:
        try:
            # Opening a pipe must not hang.
            self.fd = open_binary(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
        except PermissionError:  # Windows says this of a folder too.
            require_regular(os.stat(path))
            raise
        try:
            self._file = PositionalFile(self.fd)
            self.status = os.fstat(self.fd)
            require_regular(self.status)
        except BaseException:
            self.close()
            raise

    def readv(self, offset: int, buffers: Sequence[memoryview]) -> int:
        done, wanted = 0, sum(map(len, buffers))
        while count := self._file.read(offset + done, buffers):
            done += count
            if done == wanted:
                break
            buffers = skip_bytes(buffers, count)
        # Replacing the file by a rename does not affect us, but writing into it in place does.
        now = os.fstat(self.fd)
        if (now.st_mtime_ns, now.st_size) != (self.status.st_mtime_ns, self.status.st_size):
            raise errors.AbortedError(
                "the file was changed in place after it was opened; open it again"
            )
        return done

    def read(self, offset: int, buffer: memoryview) -> int:
        return self.readv(offset, [buffer])

    def close(self) -> None:
        os.close(self.fd)


def _map(fs: tables.PluginContext, path: str) -> mmap.mmap:
    with closing(_Reader(path)) as reader:
        if not reader.status.st_size:
            raise errors.InvalidArgumentError("an empty file cannot be a memory region")
        try:
            # Private pages let mapped tensors be written to without touching the file.
            return map_privately(reader.fd, reader.status.st_size, writable=True)
        except OSError:  # The kernel will not promise that much memory.
            return map_privately(reader.fd, reader.status.st_size, writable=False)


def _unmap(mapping: mmap.mmap) -> None:
    with suppress(BufferError):  # Views are alive, and the last one to go unmaps it.
        mapping.close()


def _create_dir(fs: tables.PluginContext, path: str) -> None:
    os.mkdir(path)
    sync_folder(os.path.dirname(path.rstrip("/")))


def _delete_file(fs: tables.PluginContext, path: str) -> None:
    if _is_folder(os.lstat(path)):  # On some systems `unlink` says EPERM instead.
        raise errors.FailedPreconditionError("is a directory")
    naming.remove(path)


def _copy_file(fs: tables.PluginContext, source: str, target: str) -> None:
    with closing(_Reader(source)) as reader:
        writer = LocalWriter.replacing(target, new_mode=reader.status.st_mode & 0o777)
        try:
            copy_windows(read_windows(fs, reader.status.st_size, reader.read), writer)
        finally:
            writer.cleanup()


def _rename_file(fs: tables.PluginContext, source: str, target: str) -> None:
    if _is_folder(os.lstat(source)):
        raise errors.FailedPreconditionError("is a directory, and only files can be renamed")
    try:
        naming.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _copy_file(fs, source, target)
        naming.remove(source)
    sync_folder(os.path.dirname(target))


def _children(fs: tables.PluginContext, path: str) -> Iterator[tuple[str, tables.FileStat]]:
    with os.scandir(path) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):  # The entry was deleted during the listing.
                is_link_to_file = entry.is_symlink() and os.path.isfile(entry.path)
                # On Windows, `entry.stat` has no inode, and may have an old size.
                yield entry.name, _describe(os.stat(entry.path, follow_symlinks=is_link_to_file))


def _real_path(fs: tables.PluginContext, path: str) -> str:
    is_drive = path and not os.path.splitdrive(path)[1]  # Alone, `C:` is a working directory.
    return os.path.realpath(f"{path}/" if is_drive else path)


def plugin(protocol: str) -> tables.PluginOps:
    ops = tables.PluginOps(
        filesystem=tables.FilesystemOps(
            init=lambda context: context,
            cleanup=lambda fs: None,
            new_random_access_file=lambda fs, path: _Reader(path),
            new_writable_file=lambda fs, path, options: LocalWriter.replacing(
                path, exclusive=options.exclusive
            ),
            new_appendable_file=lambda fs, path: LocalWriter.appending(path),
            new_read_only_memory_region_from_file=_map,
            create_dir=_create_dir,
            delete_file=_delete_file,
            delete_dir=lambda fs, path: os.rmdir(path),
            rename_file=_rename_file,
            copy_file=_copy_file,
            stat=lambda fs, path: _describe(os.stat(path)),
            get_children=_children,
            translate_name=_real_path,
        ),
        random_access_file=tables.RandomAccessFileOps(
            read=_Reader.read,
            readv=_Reader.readv,
            stat=lambda reader: _describe(reader.status),
            cleanup=_Reader.close,
        ),
        writable_file=tables.WritableFileOps(
            append=LocalWriter.append,
            tell=LocalWriter.tell,
            sync=LocalWriter.sync,
            close=LocalWriter.close,
            cleanup=LocalWriter.cleanup,
        ),
        read_only_memory_region=tables.ReadOnlyMemoryRegionOps(
            data=lambda mapping: mapping, length=len, cleanup=_unmap
        ),
        capabilities=tables.Capabilities(
            real_directories=True,
            atomic_rename=True,
            exclusive_create=True,
            durable_versions=True,
            local=True,
        ),
    )
    return replace(ops, filesystem=with_posix_errors(ops.filesystem)) if os.name == "nt" else ops
