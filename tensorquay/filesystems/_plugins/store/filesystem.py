"""Directories over an object store's flat keys, and the tables that follow from them.

A directory exists while a key lies below it, or a marker stands for it. Buckets are directories
that we never create or delete: a mistyped name must not become one.

A policy may deny any request. A check that only guards against a slip is then skipped, but a path
is called missing only if the store has said so.
"""

import posixpath
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._plugins.readers import READER_OPS
from tensorquay.filesystems._plugins.store.base import DIRECTORY, Address, ObjectStore
from tensorquay.filesystems._plugins.store.lookups import Lookups, parents
from tensorquay.filesystems._plugins.store.writer import StoreWriter, send_request
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api import _tables as tables
from tensorquay.plugin_api._buffers import skip_bytes
from tensorquay.plugin_api._copying import copy_windows, read_windows

_UNANSWERED = (errors.PermissionDeniedError, errors.InvalidArgumentError, errors.UnimplementedError)


class _Reader(NamedTuple):
    keys: Lookups
    address: Address
    stat: tables.FileStat

    def readv(self, offset: int, buffers: Sequence[memoryview]) -> int:
        length = max(0, min(sum(map(len, buffers)), self.stat.size - offset))
        if beyond := skip_bytes(buffers, length):
            *whole, last = buffers[: len(buffers) - len(beyond) + 1]
            buffers = [*whole, last[: len(last) - len(beyond[0])]]
        try:
            if length:
                self.keys.store.read(self.address, self.stat, offset, buffers)
        except (errors.AbortedError, errors.NotFoundError):
            self.keys.note_failed_read(self.address)
            raise
        return length

    def close(self) -> None:
        pass


def _plain(key: str) -> str:
    return posixpath.normpath("/" + key.lstrip("/"))[1:]


class StoreFilesystem:
    def __init__(self, store: ObjectStore) -> None:
        self.store, self.keys = store, Lookups(store)

    def translate_name(self, path: str) -> str:
        bucket, key = self.store.split(path)
        return f"{bucket}/{_plain(key)}".rstrip("/")

    def locate(self, path: str) -> Address:
        """`a//b` and `a/./b` mean `a/b`, unless only a key with the doubled slash exists."""
        spelled = self.store.split(path)
        plain, literal = spelled.at(_plain(spelled.key)), spelled.at(spelled.key.rstrip("/"))
        if plain != literal and {".", ".."}.isdisjoint(literal.key.split("/")):
            with suppress(errors.InvalidArgumentError, errors.PermissionDeniedError):
                if self._find(literal) and not self._find(plain):
                    return literal
        return plain

    def stat(self, path: str) -> tables.FileStat:
        return self._stat(self.locate(path), as_directory=path.endswith("/"))

    def is_directory(self, path: str) -> bool:
        return self._stat(self.locate(path), as_directory=True).is_directory

    def path_exists(self, path: str) -> bool:
        return self._find(self.locate(path), as_directory=path.endswith("/")) is not None

    def paths_exist(self, paths: Sequence[str]) -> list[bool]:
        return self.store.workers.run_all([partial(self.path_exists, path) for path in paths])

    def get_children(self, path: str) -> list[tuple[str, tables.FileStat]]:
        address = self.locate(path)
        if not address.bucket:
            return [(name, DIRECTORY) for name in self.store.buckets()]
        entries = list(self.keys.children(address))
        if not entries:
            self._require_directory(address)
        children: dict[str, tables.FileStat] = {}
        for key, stat in sorted(entries, key=lambda entry: entry[0]):
            name, slash, _ = key[len(address.prefix) :].partition("/")
            if name not in ("", ".", "..") and "\0" not in name:
                children[name] = DIRECTORY if slash else stat
        return list(children.items())

    def open_reader(self, path: str) -> _Reader:
        address = self.locate(path)
        return _Reader(self.keys, address, self._file(address, as_directory=path.endswith("/")))

    def open_writer(self, path: str, options: tables.WriteOptions) -> StoreWriter:
        address = self.locate(path)
        if options.exclusive or self.keys.needs_probes:
            self._check_target(address, exclusive=options.exclusive)
        return self._new_writer(address, options)

    def _new_writer(self, address: Address, options: tables.WriteOptions) -> StoreWriter:
        self.keys.outdate(address)
        upload = self.store.upload(address, exclusive=options.exclusive)
        return StoreWriter(upload, options.size_hint, self.store.context)

    def copy_file(self, source_path: str, target_path: str) -> None:
        source, target = self.locate(source_path), self.locate(target_path)
        stat = self._file(source)
        self._check_target(target)
        self.keys.outdate(target)
        try:
            self.store.copy(source, stat, target)
        except errors.UnimplementedError:
            with runtime.slots.released():
                self._stream(_Reader(self.keys, source, stat), target)

    def create_dir(self, path: str) -> None:
        address = self.locate(path)
        if self._find(address, as_directory=True):
            raise errors.AlreadyExistsError("already exists")
        self._mark_directory(address)

    def recursively_create_dir(self, path: str) -> None:
        address, stat = self.locate(path), None
        with suppress(errors.PermissionDeniedError):
            stat = self._find(address, as_directory=True)
        if stat is None:
            self._mark_directory(address)
        elif not stat.is_directory:
            raise errors.FailedPreconditionError("is a file, not a directory")

    def delete_file(self, path: str) -> None:
        address = self.locate(path)
        with suppress(errors.PermissionDeniedError):  # The right to delete is one of its own.
            if self.keys.needs_probes:
                self._file(address)
        self.keys.delete(address)

    def delete_dir(self, path: str) -> None:
        address = self.locate(path)
        self._require_directory(address)
        if not address.key:
            raise errors.FailedPreconditionError("is a bucket; delete it with the provider's tools")
        markers = []
        for key, _ in self.keys.children(address, page_size=2):
            if key != address.prefix:
                raise errors.FailedPreconditionError("the directory is not empty")
            markers.append(key)
        for key in [*markers, *self._own_marker(address)]:
            self.keys.delete(address.at(key))

    def delete_recursively(self, path: str) -> None:
        store, retry = self.store, self.store.context.retry
        top = retry(partial(self.locate, path))
        if not top.bucket:
            raise errors.InvalidArgumentError("name the bucket to empty")
        if (stat := retry(partial(self._stat, top, as_directory=path.endswith("/")))).is_directory:
            entries = retry(lambda: list(store.scan(top.bucket, top.prefix, recursive=True)))
            entries += [(key, DIRECTORY) for key in retry(partial(self._own_marker, top))]
        else:
            entries = [(top.key, stat)]
        failures: dict[str, errors.Error] = {}

        def delete(key: str) -> None:
            try:
                retry(partial(store.delete, top.at(key)))
            except errors.NotFoundError:
                pass
            except errors.CancelledError:
                raise
            except errors.Error as error:
                failures[key] = error

        # Some stores keep real directories, so delete files first, then the deepest markers.
        markers = {key for key, stat in entries if stat.is_directory or key.endswith("/")}
        order = {key: -key.count("/") if key in markers else -(1 << 30) for key, _ in entries}
        for _, keys in groupby(sorted(order, key=order.__getitem__), order.__getitem__):
            store.workers.run_all([partial(delete, key) for key in keys])
        if failures:
            raise _undeleted(top, failures, markers)

    def _stream(self, reader: _Reader, target: Address) -> None:
        def read(offset: int, buffer: memoryview) -> None:
            send_request(self.store.context, partial(reader.readv, offset, [buffer]))

        writer = self._new_writer(target, tables.WriteOptions(size_hint=reader.stat.size))
        try:
            copy_windows(read_windows(self.store.context, reader.stat.size, read), writer)
        finally:
            writer.cleanup()

    def _has_children(self, address: Address) -> bool:
        """Raises NotFound if the bucket is missing."""
        return next(self.keys.children(address, page_size=1), None) is not None or not address.key

    def _look(self, address: Address, *, as_directory: bool) -> tables.FileStat | None:
        """With `as_directory`, the caller wants a directory, so a file need not be ruled out."""
        if not address.bucket:
            return DIRECTORY
        try:
            stat = self.keys.head(address)
        except errors.PermissionDeniedError as denial:
            stat = self._ask_listings(address, denial, as_directory=as_directory)
        if stat is None:
            return DIRECTORY if self._has_children(address) else None
        return DIRECTORY if self._stands_for_directory(address, stat) else stat

    def _ask_listings(
        self, address: Address, denial: errors.Error, *, as_directory: bool
    ) -> tables.FileStat | None:
        """What listings prove of a path whose `head` met this denial, or else it is raised."""
        with suppress(*_UNANSWERED):
            return self.store.find_by_listing(address)
        with suppress(*_UNANSWERED):  # A policy for `run/*` does not cover the key `run`.
            if self._has_children(address):
                return DIRECTORY
            if as_directory and not self.store.marks_by_name:
                return None
            denial = errors.PermissionDeniedError(
                "nothing lies below this name, but a file of that name cannot be ruled out; to "
                f"mean only a folder, end the URL with '/'. For the file, {denial}",
                payload=denial.payload,
            )
        raise denial

    def _stands_for_directory(self, address: Address, stat: tables.FileStat) -> bool:
        """Some tools mark a directory with an empty object of its name, without the slash."""
        with suppress(errors.PermissionDeniedError):
            return not stat.size and not stat.is_directory and self._has_children(address)
        return False

    def _find(self, address: Address, *, as_directory: bool = False) -> tables.FileStat | None:
        try:
            return self._look(address, as_directory=as_directory)
        except errors.NotFoundError:
            return None

    def _stat(self, address: Address, *, as_directory: bool = False) -> tables.FileStat:
        if stat := self._look(address, as_directory=as_directory):
            return stat
        self._run_checks(self._parent_checks(address))
        raise errors.NotFoundError("no such file or directory")

    def _file(self, address: Address, *, as_directory: bool = False) -> tables.FileStat:
        """Takes only one request if the file exists and is not empty."""
        try:
            stat = self.keys.head(address)
        except errors.PermissionDeniedError as denial:
            stat = self._ask_listings(address, denial, as_directory=as_directory)
            if stat and not stat.is_directory and not self._stands_for_directory(address, stat):
                raise
        if stat is None:
            self._check_target(address)
            raise errors.NotFoundError("no such file or directory")
        if stat.is_directory or self._stands_for_directory(address, stat):
            raise errors.FailedPreconditionError("is a directory")
        return stat

    def _require_directory(self, address: Address) -> None:
        if not self._stat(address, as_directory=True).is_directory:
            raise errors.FailedPreconditionError("is a file, not a directory")

    def _own_marker(self, address: Address) -> list[str]:
        """A directory's key, if it is marked by an object of its very name."""
        with suppress(errors.PermissionDeniedError):
            if (stat := self.keys.head(address)) and (stat.is_directory or not stat.size):
                return [address.key]
        return []

    def _mark_directory(self, address: Address) -> None:
        self._check_target(address, may_be_directory=True)
        self.store.mark_directory(address)

    def _check_target(
        self, address: Address, *, exclusive: bool = False, may_be_directory: bool = False
    ) -> None:
        """Raises if no file can be at `address`."""

        def is_no_directory() -> None:
            if (not address.bucket or self._has_children(address)) and not may_be_directory:
                raise errors.FailedPreconditionError("is a directory")

        def is_free() -> None:
            if (stat := self.keys.head(address)) and stat.is_directory and not may_be_directory:
                raise errors.FailedPreconditionError("is a directory")
            if stat and exclusive:
                raise errors.AlreadyExistsError("already exists")

        checks = [is_no_directory, *self._parent_checks(address)]
        self._run_checks([*checks, is_free] if exclusive or self.store.marks_by_name else checks)

    def _parent_checks(self, address: Address) -> list[Callable[[], None]]:
        def is_no_file(parent: Address) -> None:
            stat = self.keys.head(parent)
            # Hadoop and others leave an object beside a directory of the same name.
            if stat and not stat.is_directory and not self._has_children(parent):
                raise errors.FailedPreconditionError(f"'{parent.key}' is a file, not a directory")

        above = parents(address.key) if self.keys.needs_probes else []
        return [partial(is_no_file, address.at(key)) for key in above if not key.endswith("/")]

    def _run_checks(self, checks: Sequence[Callable[[], None]]) -> None:
        """Runs the checks in parallel, and skips those that the credentials do not permit."""

        def run(check: Callable[[], None]) -> errors.Error | None:
            try:
                check()
            except errors.PermissionDeniedError:
                pass
            except errors.Error as error:  # Raising here would cut the other checks' connections.
                return error
            return None

        failures = self.store.workers.run_all([partial(run, check) for check in checks])
        try:
            if any(failures):
                raise next(filter(None, failures))
        finally:
            failures.clear()  # A cycle through this frame would keep the caller's buffers alive.


def _undeleted(top: Address, failures: dict[str, errors.Error], markers: set[str]) -> errors.Error:
    folders = {key.rstrip("/") for key in failures if key in markers}
    folders |= {above for key in failures for above in parents(key) if len(above) >= len(top.key)}
    files, (key, first) = len(failures.keys() - markers), next(iter(failures.items()))
    error = type(first)(
        f"could not delete {files} file(s) and {len(folders)} directory(ies); "
        f"the first failure was {key!r}: {first}",
        payload={"undeleted_files": files, "undeleted_dirs": len(folders)},
    )
    error.__cause__ = first
    return error


def store_plugin(
    connect: Callable[[tables.PluginContext], ObjectStore], **more_operations: Any
) -> tables.PluginOps:
    return tables.PluginOps(
        filesystem=tables.FilesystemOps(
            init=lambda context: StoreFilesystem(connect(context)),
            cleanup=lambda fs: fs.store.close(),
            identity=lambda fs: fs.store.identity(),
            new_random_access_file=StoreFilesystem.open_reader,
            new_writable_file=StoreFilesystem.open_writer,
            create_dir=StoreFilesystem.create_dir,
            recursively_create_dir=StoreFilesystem.recursively_create_dir,
            delete_file=StoreFilesystem.delete_file,
            delete_dir=StoreFilesystem.delete_dir,
            delete_recursively=StoreFilesystem.delete_recursively,
            copy_file=StoreFilesystem.copy_file,
            stat=StoreFilesystem.stat,
            is_directory=StoreFilesystem.is_directory,
            path_exists=StoreFilesystem.path_exists,
            paths_exist=StoreFilesystem.paths_exist,
            get_children=StoreFilesystem.get_children,
            translate_name=StoreFilesystem.translate_name,
            **more_operations,
        ),
        random_access_file=READER_OPS,
        writable_file=tables.WritableFileOps(
            append=StoreWriter.append, close=StoreWriter.close, cleanup=StoreWriter.cleanup
        ),
        capabilities=tables.Capabilities(exclusive_create=True, durable_versions=True),
    )
