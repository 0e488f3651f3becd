"""A read-only folder whose files are made as they are read, for use as the source of a copy."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from tensorquay.filesystems._core.backend import Backend
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._folders.transfer import Endpoint
from tensorquay.plugin_api import _tables as tables
from tensorquay.plugin_api._errors import NotFoundError
from tensorquay.plugin_api._location import Location
from tensorquay.plugin_api._registry import Registration

_SCHEME = "standalone"


class MadeFile(NamedTuple):
    stat: tables.FileStat
    """Its version must be equal only for equal bytes, in any process."""
    fill: Callable[[int, memoryview], None]
    """Fills a buffer from an offset. The range lies inside the file."""


class _MadeBackend(Backend):
    def _needs_slot(self, operation: str) -> bool:
        return False  # The requests that make the bytes take slots of their own.


def made_folder(files: Mapping[str, MadeFile], *, is_local: bool) -> Endpoint:
    """A move may delete the files, which does nothing."""
    folder = Location(_SCHEME, "step")

    def find(_: object, path: str) -> MadeFile:
        if (file := files.get(path.removeprefix(f"{folder.path}/"))) is None:
            raise NotFoundError("no such file")
        return file

    def stat(_: object, path: str) -> tables.FileStat:
        return tables.FileStat(is_directory=True) if path == folder.path else find(_, path).stat

    def read(file: MadeFile, offset: int, buffer: memoryview) -> int:
        file.fill(offset, buffer := buffer[: max(file.stat.size - offset, 0)])
        return len(buffer)

    def nothing(*arguments: object) -> None:
        pass

    ops = tables.PluginOps(
        filesystem=tables.FilesystemOps(
            init=nothing,
            cleanup=nothing,
            new_random_access_file=find,
            delete_file=nothing,
            stat=stat,
            get_children=lambda _, path: [(name, file.stat) for name, file in files.items()],
        ),
        random_access_file=tables.RandomAccessFileOps(
            read=read, stat=lambda file: file.stat, cleanup=nothing
        ),
        capabilities=tables.Capabilities(local=is_local),
    )
    return _MadeBackend(runtime, _SCHEME, Registration(ops), {}), folder
