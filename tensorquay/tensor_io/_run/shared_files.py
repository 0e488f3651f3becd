"""The files in a run's shared folder that one incremental step names."""

from collections.abc import Mapping
from typing import Any

from tensorquay.filesystems._core.runtime import Options, runtime
from tensorquay.filesystems._folders.transfer import Endpoint
from tensorquay.plugin_api._location import Location
from tensorquay.plugin_api._tables import FileStat
from tensorquay.tensor_io._formats.folder.index import ATTEMPT_KEY
from tensorquay.tensor_io._formats.incremental.index import shared_files, shared_folder, written_by
from tensorquay.tensor_io._run.step_files import list_files


class SharedFiles:
    names: tuple[str, ...] = ()
    """The step's own folder has only its index."""

    def __init__(self, index: Location, metadata: Mapping[str, Any], options: Options) -> None:
        files, attempt = shared_files(metadata, index), metadata.get(ATTEMPT_KEY)
        self._folder, self._options = shared_folder(index, files), options
        self.attempt = attempt
        self.named = frozenset(file.name for file in files)
        self.needed = {file.name: file.size for file in files if file.is_needed}
        self.added = sum(file.size for file in files if written_by(file.name)[1] == attempt)

    def stats(self) -> dict[str, FileStat]:
        at: Endpoint = runtime.backend(self._folder.scheme, self._options), self._folder
        return {name: it for name, it in list_files(at, self.needed).items() if name in self.needed}

    def are_whole(self) -> bool:
        return {name: stat.size for name, stat in self.stats().items()} == self.needed
