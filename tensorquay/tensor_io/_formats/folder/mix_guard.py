"""Keeps a load from opening a checkpoint in a folder that a sync is changing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tensorquay._imports import deferred
from tensorquay.filesystems._folders.checkpoint_names import OUR_SHARD, is_index
from tensorquay.filesystems._folders.transfer import Endpoint, enclosing_folders
from tensorquay.plugin_api._errors import DataLossError, NotFoundError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.annotations import is_ours
from tensorquay.tensor_io._model.index import CheckpointIndex

if TYPE_CHECKING:
    from tensorquay.filesystems._folders.manifest_check import FolderCheck
else:
    FolderCheck = deferred("tensorquay.filesystems._folders.manifest_check", "FolderCheck")


class MixGuard:
    """`location` is what the user named: a folder, a file, an index or a prefix."""

    def __init__(self, source: Source, location: Location) -> None:
        self._source, self._location = source, location
        self._check: FolderCheck | None = None

    def names(self) -> list[str]:
        """Lists `location`. The one listing serves the search for weights and the check."""
        if listing := self._source.listing(self._location):
            self._check = FolderCheck(self._at(self._location), listing)
        return list(listing)

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (NotFoundError, DataLossError):
            # A file that was named and opened is whole, so its damage is not a sync's doing.
            if not self._is_one_file():
                (self._check or self._unlisted()).require_finished()
            raise

    def finish(self, index: CheckpointIndex) -> None:
        if self._is_one_file():
            return
        source, files = self._source, self._source.opened()
        # Our index has its shards' checksums, and no two of our saves share a shard's name.
        is_sealed = is_ours(index.metadata) and (
            source.verify or all(OUR_SHARD.fullmatch(file.name) for file in _data_files(index))
        )
        (self._check or self._unlisted()).finish(files, is_sealed=is_sealed, verify=source.verify)

    def _is_one_file(self) -> bool:
        named = [file.location for file in self._source.opened()] == [self._location]
        return named and not is_index(self._location.name)

    def _unlisted(self) -> "FolderCheck":
        start = self._location.child("_").split_tail()[0][:-1]
        paths = {file.location.path for file in self._source.opened()} - {self._location.path}
        is_folder = any(path.startswith(start) for path in paths)
        if is_folder or not (paths or enclosing_folders(self._at(self._location))):
            return FolderCheck(self._at(self._location))
        return FolderCheck(self._at(self._location.parent))

    def _at(self, folder: Location) -> Endpoint:
        return self._source.backend(folder), folder


def _data_files(index: CheckpointIndex) -> set[Location]:
    return {piece.file for entry in index.entries.values() for piece in entry.pieces}
