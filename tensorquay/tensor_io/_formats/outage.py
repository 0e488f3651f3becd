"""Opens a checkpoint from the disk tier during an outage, if it is whole and of one version."""

from collections.abc import Callable

from tensorquay.filesystems._core.outage import has_recalled, through_outage
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.index import CheckpointIndex, Patch, Piece


def open_through_outage(
    source: Source, location: Location, find: Callable[[], CheckpointIndex]
) -> CheckpointIndex:
    def attempt() -> CheckpointIndex:
        index = find()
        last_seen = source.backend(location).last_seen()
        if last_seen and len(source.opened()) > 1 and not has_recalled():
            last_seen.records.put(*_versions(source), value=True)
        return index

    def is_usable(index: CheckpointIndex) -> bool:
        return _is_one_version(source, location) and _is_on_disk(source, index)

    return through_outage(location, attempt, is_usable, source.reset)


def _versions(source: Source) -> tuple[object, ...]:
    """The key of the record which says that these versions were once opened together."""
    files = source.opened()
    names = [file.backend.call("translate_name", file.location.path) for file in files]
    pairs = sorted(zip(names, (str(file.stat.version) for file in files), strict=True))
    return "together", files[0].backend.identity, pairs


def _is_one_version(source: Source, location: Location) -> bool:
    """Each file's last version is kept apart from the others, so one may be newer than the rest."""
    if len(files := source.opened()) == 1:
        return True
    if (last_seen := source.backend(location).last_seen()) is None:
        return False
    if last_seen.records.get(*_versions(source)):
        return True
    snapshots = {last_seen.snapshot_of(it.location.path, it.stat.version) for it in files}
    return len(snapshots) == 1 and None not in snapshots


def _is_on_disk(source: Source, index: CheckpointIndex) -> bool:
    pieces = {piece for entry in index.entries.values() for piece in entry.pieces}
    stored: list[Piece | Patch] = [*pieces, *(it for piece in pieces for it in piece.patches)]
    return all(source.file(it.file).is_on_disk(it.offset, it.nbytes) for it in stored)
