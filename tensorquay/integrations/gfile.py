"""The interface of `tf.io.gfile` on our schemes, without TensorFlow."""

import io
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self, TypeAlias

import tensorquay as tq
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._folders import trees
from tensorquay.tensor_io._run.incremental.plain import open_step

__all__ = [
    "GFile",
    "copy",
    "exists",
    "get_registered_schemes",
    "glob",
    "isdir",
    "join",
    "listdir",
    "makedirs",
    "mkdir",
    "remove",
    "rename",
    "rmtree",
    "stat",
    "walk",
]

_Path: TypeAlias = str | bytes | os.PathLike[str]


class _FileStatistics(NamedTuple):
    length: int
    mtime_nsec: int
    is_directory: bool


class GFile:
    """Opens the file on first use. Offsets and lengths count bytes, in text mode too."""

    def __init__(self, name: _Path, mode: str = "r") -> None:
        self._action = mode.replace("b", "")
        if self._action not in ("r", "w", "a", "r+", "w+", "a+"):
            raise tq.InvalidArgumentError(f"the mode must be r, w, a, r+, w+ or a+, not {mode!r}")
        self.name = name
        self.mode = mode
        self.closed = False
        self._url = os.fsdecode(name)
        self._reader: Any = None
        self._writer: Any = None
        self._size_on_opening = 0

    def size(self) -> int:
        return stat(self._url).length if self._writer is None else int(self._writer.tell())

    def read(self, n: int | None = -1) -> Any:
        return self._decoded(self._input().read(n))

    def readline(self) -> Any:
        line = self._decoded(self._input().readline())
        return line if "b" in self.mode else line.replace("\r", "")

    def readlines(self) -> list[Any]:
        return list(self)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        if whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
            raise tq.InvalidArgumentError(f"whence must be 0, 1 or 2, not {whence!r}")
        reader = self._input()
        position = offset + (0, reader.tell(), self._size_on_opening)[whence]
        if position < 0:
            raise tq.InvalidArgumentError("cannot seek before the start", url=self._url)
        if position > self._size_on_opening:
            raise tq.OutOfRangeError("cannot seek past the end", url=self._url)
        reader.seek(position)

    def tell(self) -> int:
        is_writing = self._action in ("w", "a") or (self._writer and not self._reader)
        return int((self._output() if is_writing else self._input()).tell())

    def seekable(self) -> bool:
        return True

    def fileno(self) -> int:
        raise io.UnsupportedOperation("a GFile has no file descriptor")

    def write(self, file_content: Any) -> None:
        is_text = isinstance(file_content, str)
        self._output().write(file_content.encode() if is_text else file_content)

    def flush(self) -> None:
        if self._writer is not None and not self.closed:
            self._writer.flush()

    def close(self) -> None:
        if not self.closed and self._action[0] != "r":
            self._output()  # A file that was never written to is still created.
        self._close_files(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self.close() if kind is None else self._close_files(kind, *details)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if line := self.readline():
            return line
        raise StopIteration

    next = __next__

    def _close_files(self, *exception: Any) -> None:
        self.closed = True
        files, self._reader, self._writer = (self._reader, self._writer), None, None
        for file in filter(None, files):
            file.__exit__(*exception)

    def _input(self) -> Any:
        self._require(self._action not in ("w", "a"), "reading")
        if self._writer is not None and self._action != "a+":
            raise tq.UnimplementedError("close the file before reading it back", url=self._url)
        if self._reader is None:
            self.flush()
            self._reader = tq.open(self._url, "rb")
            self._size_on_opening = self._reader.seek(0, os.SEEK_END)
            self._reader.seek(0)
        return self._reader

    def _output(self) -> Any:
        self._require(self._action != "r", "writing")
        if self._writer is None:
            self._writer = tq.open(self._url, "ab" if self._action[0] == "a" else "wb")
        return self._writer

    def _require(self, is_allowed: bool, purpose: str) -> None:
        if self.closed:
            raise tq.InvalidArgumentError("the file is closed", url=self._url)
        if not is_allowed:
            raise tq.PermissionDeniedError(f"the file is not open for {purpose}", url=self._url)

    def _decoded(self, data: bytes) -> Any:
        return data if "b" in self.mode else data.decode()


def exists(path: _Path) -> bool:
    return bool(url := os.fsdecode(path)) and tq.fs.exists(url)


def isdir(path: _Path) -> bool:
    return bool(url := os.fsdecode(path)) and tq.fs.isdir(url)


def stat(path: _Path) -> _FileStatistics:
    """An object with `length`, `mtime_nsec` and `is_directory`."""
    found = tq.fs.stat(os.fsdecode(path))
    return _FileStatistics(found.size, found.mtime_ns or 0, found.is_directory)


def listdir(path: _Path) -> list[str]:
    try:
        return tq.fs.listdir(os.fsdecode(path))
    except tq.FailedPreconditionError as cause:
        if isdir(path):
            raise
        raise tq.NotFoundError("no such directory", url=os.fsdecode(path)) from cause


def walk(
    top: _Path, topdown: bool = True, onerror: Callable[[tq.Error], object] | None = None
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Follows local links. A missing directory is skipped, or passed to `onerror`."""
    top = os.fsdecode(top)
    try:
        children = tq.fs.scandir(top)
    except (tq.NotFoundError, tq.FailedPreconditionError) as error:
        exists(top)  # This raises if the cause was a refusal, such as an unknown host key.
        if onerror is not None:
            onerror(error)
        return
    directories: list[str] = []
    files: list[str] = []
    for name, found in children.items():
        is_directory = isdir(join(top, name)) if _local_path(top) else found.is_directory
        (directories if is_directory else files).append(name)
    here = top, directories, files
    if topdown:
        yield here
    for name in directories:
        yield from walk(join(top, name), topdown, onerror)
    if not topdown:
        yield here


def glob(pattern: _Path | Iterable[_Path]) -> list[str]:
    """Matches one pattern or several. As in TensorFlow, `**` means no more than `*`."""
    if not isinstance(pattern, str | bytes | os.PathLike):
        return [match for one in pattern for match in glob(one)]
    text = re.sub(r"(\\.)|\*+", lambda found: found[1] or "*", os.fsdecode(pattern))
    matches = tq.fs.glob(text) if text else []
    if text.startswith("file://"):
        return [f"file://{match}" for match in matches]
    if _local_path(text) and not os.path.isabs(text):
        start = "./" if re.match(r"[^/]*[*?[\\]", text) else ""
        here = runtime.locate(os.getcwd()).child("").path
        return [start + match.removeprefix(here) for match in matches]
    return matches


def join(path: _Path, *paths: _Path) -> str:
    return posixpath.join(os.fsdecode(path), *map(os.fsdecode, paths))


def mkdir(path: _Path) -> None:
    """Creates one directory, unless it exists."""
    try:
        tq.fs.mkdir(os.fsdecode(path))
    except tq.AlreadyExistsError:
        if not isdir(path):
            raise


def makedirs(path: _Path) -> None:
    if url := os.fsdecode(path):  # The dirname of a bare file name is empty.
        tq.fs.makedirs(url)


def remove(path: _Path) -> None:
    tq.fs.remove(os.fsdecode(path))


def rmtree(path: _Path) -> None:
    tq.fs.rmtree(os.fsdecode(path))


def copy(src: _Path, dst: _Path, overwrite: bool = False) -> None:
    tq.fs.copy(os.fsdecode(src), _target(dst, overwrite))


def rename(src: _Path, dst: _Path, overwrite: bool = False) -> None:
    """Moves a file or a directory. A directory moves in one step only on one local disk."""
    source, target = os.fsdecode(src), _target(dst, overwrite)
    if not isdir(source):
        tq.fs.rename(source, target)
        return
    old, new = runtime.resolve(source, None), runtime.resolve(target, None)
    if not (trees.is_within(old[1], new[1]) and trees.is_within(new[1], old[1])):
        move = trees.Transfer(moving=True, open_step=open_step, creates_parents=True)
        move.add_folder(old, new)
        move.run()
    elif old != new and (trees.is_link(*old) or trees.is_link(*new)):
        raise tq.FailedPreconditionError(f"is the same folder as {new[1]}, by a link", url=source)


def get_registered_schemes() -> list[str]:
    """The list includes the empty scheme, which stands for local paths."""
    return ["", *tq.schemes()]


def _target(path: _Path, overwrite: bool) -> str:
    url = os.fsdecode(path)
    if not overwrite and exists(url):
        raise tq.AlreadyExistsError("already exists; pass overwrite=True to replace it", url=url)
    return url


def _local_path(url: str) -> str | None:
    path = url.removeprefix("file://")
    return None if "://" in path else path
