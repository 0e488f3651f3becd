"""Our schemes and cache as an fsspec filesystem: `tensorquay://s3/bucket/key`.

A path starts with its scheme, as a folder, because PyArrow refuses paths that look like URLs.
"""

import os
import posixpath
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from datetime import UTC, datetime
from functools import cache, partial
from typing import Any, TypeVar

import fsspec
from fsspec import AbstractFileSystem
from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.core import get_compression

import tensorquay as tq
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._folders.checkpoint_names import sending_order
from tensorquay.filesystems._folders.transfer import File
from tensorquay.filesystems._folders.trees import Transfer
from tensorquay.integrations._fsspec_output import Compressed, Output
from tensorquay.integrations._fsspec_switch import set_default
from tensorquay.plugin_api._location import LOCAL
from tensorquay.plugin_api._validation import normal_scheme
from tensorquay.tensor_io._run.incremental.plain import open_step

__all__ = ["FileSystem", "register"]

_T = TypeVar("_T")
_Pair = tuple[Any, Any]

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_ABSENT = (tq.NotFoundError, tq.FailedPreconditionError)


class FileSystem(AbstractFileSystem):  # type: ignore[misc]
    """Keyword arguments are the `storage_options` of every call. Writes create parent folders."""

    protocol = "tensorquay"
    cachable = False  # It holds no connection; the backends behind it are shared already.

    def __init__(self, **storage_options: Any) -> None:
        super().__init__()
        self._options: dict[str, Any] = {"storage_options": storage_options}

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(one) for one in path]
        path = os.fspath(path).removeprefix(f"{cls.protocol}://").removeprefix("file://")
        if os.path.splitdrive(path)[0]:
            path = "file/" + path.replace("\\", "/")
        elif match := _URL.fullmatch(path):
            path = f"{match[1]}/{match[2]}"
        return ("file" + path if path.startswith("/") else path).rstrip("/")

    def info(self, path: str, **ignored: Any) -> dict[str, Any]:
        return _describe(self._strip_protocol(path), tq.fs.stat(self._url(path), **self._options))

    def ls(self, path: str, detail: bool = True, **ignored: Any) -> list[Any]:
        path = self._strip_protocol(path)
        try:
            children = tq.fs.scandir(self._url(path), **self._options)
            found = [_describe(posixpath.join(path, name), stat) for name, stat in children.items()]
        except tq.FailedPreconditionError:
            found = [self.info(path)]
        return found if detail else [entry["name"] for entry in found]

    # The inherited versions of the next four take an outage or a denial for "not there".

    def exists(self, path: str, **ignored: Any) -> bool:
        return tq.fs.exists(self._url(path), **self._options)

    def isdir(self, path: str) -> bool:
        return tq.fs.isdir(self._url(path), **self._options)

    def isfile(self, path: str) -> bool:
        try:
            return bool(self.info(path)["type"] == "file")
        except _ABSENT as error:
            self._raise_unless_absent(path, error)
            return False

    def walk(self, path: str, *arguments: Any, **options: Any) -> Iterator[Any]:
        if len(arguments) < 3:
            options.setdefault("on_error", partial(self._raise_unless_absent, path))
        yield from super().walk(path, *arguments, **options)

    def modified(self, path: str) -> datetime:
        if (mtime := self.info(path)["mtime"]) is None:
            raise tq.UnimplementedError("has no modification time", url=self._url(path))
        return datetime.fromtimestamp(mtime, UTC)

    def mkdir(self, path: str, create_parents: bool = True, **ignored: Any) -> None:
        def create() -> None:
            if self._can_make(path, "create_dir"):
                tq.fs.mkdir(self._url(path), **self._options)

        self._with_parents(path, create) if create_parents else create()

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        if not exist_ok:
            self.mkdir(path)
        elif self._can_make(path, "recursively_create_dir"):
            tq.fs.makedirs(self._url(path), **self._options)

    def rmdir(self, path: str) -> None:
        tq.fs.rmdir(self._url(path), **self._options)

    def rm_file(self, path: str) -> None:
        tq.fs.remove(self._url(path), **self._options)

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        if recursive and maxdepth is None:  # Unlike a walk, this follows no symbolic link.
            tops = self.expand_path(path)
            for top in tops:
                if not any(top.startswith(f"{other}/") for other in tops):
                    tq.fs.rmtree(self._url(top), **self._options)
            return
        for one in reversed(self.expand_path(path, recursive=recursive, maxdepth=maxdepth)):
            self._rmdir_if_empty(one) if recursive and self.isdir(one) else self.rm_file(one)

    def cp_file(self, path1: str, path2: str, **ignored: Any) -> None:
        self._copy_one(path1, path2)

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        **ignored: Any,
    ) -> None:
        skips_missing = recursive if on_error is None else on_error != "raise"
        guard = partial(suppress, FileNotFoundError) if skips_missing else nullcontext
        transfer = Transfer(moving=False, open_step=open_step, guard=guard, creates_parents=True)
        self._plan(transfer, self._pairs("copy", path1, path2, recursive, maxdepth)).run()

    def mv(
        self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None
    ) -> None:
        # The inherited version copies and then deletes, which loses a file moved onto itself.
        if path1 != path2:
            sources = self.expand_path(path1, recursive=recursive, maxdepth=maxdepth)
            transfer = Transfer(moving=True, open_step=open_step, creates_parents=True)
            self._plan(transfer, self._pairs("copy", path1, path2, recursive, maxdepth)).run()
            for source in reversed(sources if recursive else []):
                self._rmdir_if_empty(source)

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        pairs = self._pairs("get", rpath, lpath, recursive, maxdepth)
        if len(pairs) > 1 and all(isinstance(new, str | os.PathLike) for _, new in pairs):
            self._copy_all([(old, _local(new)) for old, new in pairs], callback)
        else:
            super().get(*_sides(pairs), callback=callback, **options)

    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        pairs = self._pairs("put", lpath, rpath, recursive, maxdepth)
        if len(pairs) > 1 and options.get("mode") != "create":
            self._copy_all([(_local(old), new) for old, new in pairs], callback)
        else:  # Nothing is replaced half way, and the first error ends it, so order is enough.
            pairs.sort(key=lambda pair: sending_order(runtime.locate(self._url(pair[1]))))
            super().put(*_sides(pairs), callback=callback, **options)

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **ignored: Any
    ) -> bytes:
        with tq.open_random_access(self._url(path), **self._options) as file:
            span = range(file.size)[start:end]
            return file.read(span.start, len(span))

    def pipe_file(self, path: str, value: Any, mode: str = "overwrite", **ignored: Any) -> None:
        with self.open(path, "xb" if mode == "create" else "wb") as file:
            file.write(value)

    def get_file(
        self, rpath: str, lpath: Any = None, callback: Any = DEFAULT_CALLBACK, **options: Any
    ) -> None:
        if isinstance(lpath, str | os.PathLike) and options.get("outfile") is None:
            _report(callback, self._copy_one(rpath, _local(lpath)))
        else:
            super().get_file(rpath, lpath, callback=callback, **options)

    def put_file(
        self,
        lpath: str,
        rpath: str,
        callback: Any = DEFAULT_CALLBACK,
        mode: str = "overwrite",
        **ignored: Any,
    ) -> None:
        if mode == "create" and not os.path.isdir(lpath):
            with open(lpath, "rb") as source, self.open(rpath, "xb") as target:
                shutil.copyfileobj(source, target)
                _report(callback, source.tell())
        else:
            _report(callback, self._copy_one(_local(lpath), rpath))

    def open(
        self,
        path: str,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: Any = None,
        compression: str | None = None,
        **options: Any,
    ) -> Any:
        codec = get_compression(self._strip_protocol(path), compression)
        if codec is None or mode not in ("wb", "xb", "ab"):
            return super().open(path, mode, compression=codec, **options)
        return Compressed(super().open(path, mode, **options), codec)

    def _open(self, path: str, mode: str = "rb", autocommit: bool = True, **ignored: Any) -> Any:
        def start() -> Any:
            return tq.open(self._url(path), mode, **self._options)

        if "r" not in mode:
            return Output(self._with_parents(path, start), autocommit)
        file = start()
        file.size = file.seek(0, os.SEEK_END)
        file.seek(0)
        return file

    def _url(self, path: str) -> str:
        scheme, _, rest = self._strip_protocol(path).partition("/")
        return f"/{rest}" if scheme == "file" else f"{scheme}://{rest}"

    def _can_make(self, path: str, operation: str) -> bool:
        """Where folders are implied by their files, a plugin need have no way to make one."""
        backend = runtime.resolve(self._url(path), **self._options)[0]
        return backend.capabilities.real_directories or backend.supports(operation)

    def _pairs(
        self, method: str, sources: Any, targets: Any, recursive: bool, maxdepth: int | None
    ) -> list[_Pair]:
        """Pairs sources with targets by the rules of fsspec's `copy`, `get` or `put`."""
        pairs: list[_Pair] = []
        planner: Any = type(self)(**self._options["storage_options"])
        planner.cp_file = planner.get_file = planner.put_file = lambda old, new, **ignored: (
            pairs.append((old, new))
        )
        getattr(AbstractFileSystem, method)(planner, sources, targets, recursive, maxdepth=maxdepth)
        return pairs

    def _plan(self, transfer: Transfer, pairs: list[_Pair]) -> Transfer:
        """Adds the files to `transfer`, and creates the folders."""
        options = self._options["storage_options"]
        for source, target in pairs:
            old, new = tq.fs._endpoints(self._url(source), self._url(target), options)
            if (found := old[0].find(old[1].path)) and found.is_directory:
                self.makedirs(target, exist_ok=True)
                transfer.mark_whole(old)
            else:
                transfer.files.append(File(old, new, found.size if found else 0))
        return transfer

    def _copy_all(self, pairs: list[_Pair], callback: Any) -> None:
        def report(file: File) -> None:
            with callback.branched(file.source[1].url, file.target[1].url) as child:
                _report(child, file.size)
            callback.relative_update(1)

        transfer = Transfer(
            moving=False, open_step=open_step, creates_parents=True, on_arrived=report
        )
        callback.set_size(len(pairs))
        self._plan(transfer, pairs)
        callback.relative_update(len(pairs) - len(transfer.files))
        transfer.run()

    def _copy_one(self, source: str, target: str) -> int:
        found = self.info(source)
        if found["type"] == "directory":
            self.makedirs(target, exist_ok=True)
        else:
            urls = self._url(source), self._url(target)
            self._with_parents(target, lambda: tq.fs.copy(*urls, **self._options))
        return int(found["size"])

    def _with_parents(self, path: str, create: Callable[[], _T]) -> _T:
        with suppress(tq.NotFoundError):
            return create()
        is_local = isinstance(path, _LocalPath)
        parent = _local(os.path.dirname(path)) if is_local else self._parent(path)
        self.makedirs(parent, exist_ok=True)
        return create()

    def _raise_unless_absent(self, path: str, error: Exception) -> None:
        if not isinstance(error, _ABSENT):
            raise error
        if isinstance(error, tq.FailedPreconditionError):
            self.exists(path)  # This raises for a refusal, such as an unknown host key.

    def _rmdir_if_empty(self, path: str) -> None:
        with suppress(*_ABSENT):
            self.rmdir(path)


class _OneScheme(FileSystem):
    """Its paths are what follows `scheme://`."""

    _serves_tensorquay = True

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(one) for one in path]
        path = os.fspath(path).removeprefix(f"{cls.protocol}://")
        return path.rstrip("/") or path[:1]

    def _url(self, path: str) -> str:
        if isinstance(path, _LocalPath):
            return str(path)
        return f"{self.protocol}://{self._strip_protocol(path)}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _instance_for, (self.protocol, self._options["storage_options"])


@cache
def _class_for(scheme: str) -> Any:
    return type("FileSystem", (_OneScheme,), {"protocol": scheme})


def _instance_for(scheme: str, storage_options: dict[str, Any]) -> Any:
    return _class_for(scheme)(**storage_options)


def register(scheme: str, *, replace: bool = False) -> None:
    """Gives fsspec one of our schemes under its own name, so that pandas reads `scheme://...`.

    `replace=True` takes over a protocol that fsspec knows already, such as `s3`.
    """
    scheme = normal_scheme(scheme)
    if scheme in (LOCAL, FileSystem.protocol):
        raise tq.InvalidArgumentError(f"fsspec needs its own '{scheme}' protocol")
    runtime.registration(scheme)  # This refuses a scheme that nothing serves.
    known = fsspec.registry.get(scheme) or fsspec.available_protocols().count(scheme)
    if known and not replace and not _is_ours(known):
        raise tq.AlreadyExistsError(
            f"fsspec has a protocol '{scheme}' already; pass replace=True to take it over"
        )
    set_default(scheme, _class_for(scheme))


def _is_ours(filesystem: Any) -> bool:
    with suppress(ImportError):  # A diverted protocol imports its class only now.
        return hasattr(filesystem, "_serves_tensorquay")
    return False


class _LocalPath(str):
    """The local side of `get` or `put`. No path that a caller writes can be taken for one."""


def _local(path: Any) -> _LocalPath:
    return _LocalPath(os.path.abspath(path))


def _describe(name: str, stat: tq.FileStat) -> dict[str, Any]:
    return {
        "name": name,
        "size": stat.size,
        "type": "directory" if stat.is_directory else "file",
        "mtime": None if stat.mtime_ns is None else stat.mtime_ns / 1e9,
        "version": stat.version,
    }


def _sides(pairs: list[_Pair]) -> tuple[list[Any], list[Any]]:
    return [old for old, _ in pairs], [new for _, new in pairs]


def _report(callback: Any, size: int) -> None:
    callback.set_size(size)
    callback.relative_update(size)
