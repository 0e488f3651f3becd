"""Finds what interrupted saves have left: shards, steps, temporary files and open uploads."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import Literal, NamedTuple

from tensorquay import fs
from tensorquay.filesystems._core.runtime import Options, runtime
from tensorquay.filesystems._core.temporary import is_temporary_name
from tensorquay.filesystems._folders import manifest
from tensorquay.filesystems._folders.checkpoint_names import SHARED_FILE, SHARED_FOLDER, STEP_FOLDER
from tensorquay.filesystems._folders.manifest_upkeep import keeping_manifests
from tensorquay.filesystems._plugins.local.plugin import arrival_ns
from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._errors import DataLossError, Error, NotFoundError, PermissionDeniedError
from tensorquay.plugin_api._location import Location
from tensorquay.plugin_api._tables import FileStat
from tensorquay.tensor_io._formats.folder.commit import named_shards
from tensorquay.tensor_io._formats.folder.index import (
    INDEX_NAME,
    PIECES_INDEX_NAME,
    is_our_shard_name,
    read_index,
    shard_location,
)
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.annotations import SHARED_KEY
from tensorquay.tensor_io._run import removal, step_files
from tensorquay.tensor_io._run.incremental import freeing
from tensorquay.tensor_io._run.incremental.notes import NOTE
from tensorquay.tensor_io._run.shards import Shards
from tensorquay.tensor_io._run.shared_files import SharedFiles
from tensorquay.tensor_io._run.steps import OUTAGES, Contents, Run, Step

# It matches a shard, a shared file, a note, and the temporary file of each.
_ATTEMPT = re.compile(r"\.?(?:model-|note-|[0-9]+-)?([0-9a-f]{16})[-.]")


class Leftover(NamedTuple):
    kind: Literal["shard", "shared", "note", "unfinished", "replaced", "temporary", "upload"]
    location: Location
    size: int | None
    changed_ns: int | None
    upload_id: str | None = None

    def delete(self, storage_options: Options) -> None:
        run = Run(self.location.parent, storage_options)
        with suppress(NotFoundError):
            if self.kind == "unfinished":
                removal.discard_unfinished(run, self.location)
            elif self.kind == "replaced":
                if (number := _replaced_number(run, self.location)) is not None:
                    removal.clear(run, self.location, number)
            elif self.upload_id is None:
                file = runtime.resolve(self.location.url, storage_options)
                with keeping_manifests([file] if self.kind == "shard" else [], deleting=True):
                    fs.remove(self.location.url, storage_options=storage_options)
            else:
                backend = runtime.backend(self.location.scheme, storage_options)
                backend.call("abort_upload", self.location.path, self.upload_id)


class FolderReport(NamedTuple):
    """What was found in one folder. If there is a `problem`, nothing in it may be deleted."""

    folder: Location
    garbage: tuple[Leftover, ...] = ()
    recent: tuple[Leftover, ...] = ()
    problem: Error | None = None

    def delete(self, storage_options: Options) -> Iterator[tuple[Leftover, bool]]:
        """Yields each item of the garbage, and whether it was deleted or is needed after all."""
        shared = {it.location.name: it for it in self.garbage if it.kind == "shared"}
        for leftover in self.garbage:
            if leftover.kind != "shared":
                leftover.delete(storage_options)
                yield leftover, True
        freed = freeing.free(Run(self.folder.parent, storage_options), shared)
        yield from ((leftover, name in freed) for name, leftover in shared.items())


def find_garbage(top: Location, before_ns: int, storage_options: Options) -> Iterator[FolderReport]:
    """Reports on each folder, top down. Garbage is what arrived before `before_ns`."""
    uploads = _unfinished_uploads(top, storage_options)
    named: set[Location] = set()
    of_steps: set[Location] = set()
    try:
        top_entries = fs.scandir(top.url, storage_options=storage_options)
    except NotFoundError:
        if not uploads:
            raise
        top_entries = {}
    folders = [top]
    while folders or uploads:
        # On an object store, a folder that holds only uploads is in no listing.
        folder = folders.pop() if folders else next(iter(uploads.values()))[0].location.parent
        leftovers = uploads.pop(_key(folder), [])
        try:
            entries = top_entries if folder is top else _entries(folder, storage_options)
            whole, of_step = _step_as_garbage(folder, entries, storage_options)
            named |= of_step
            of_steps |= of_step
            if whole is not None:
                yield _by_age(folder, [*leftovers, whole], before_ns)
                continue
            names = [name for name, stat in reversed(entries.items()) if stat.is_directory]
            # The shared folder comes last, since deleting a replaced step may free its files.
            folders += map(folder.child, sorted(names, key=lambda name: name != SHARED_FOLDER))
            leftovers += (x for x in _leftover_files(folder, entries) if x.location not in named)
            if folder.name == SHARED_FOLDER:
                run = Run(folder.parent, storage_options)
                leftovers += _shared_leftovers(run, entries, leftovers, before_ns)
            committed = []
            # List again and read the indexes last, so that a commit made meanwhile is seen.
            for name in _index_names(_entries(folder, storage_options) if leftovers else entries):
                try:
                    locations, shards = _named_by(folder.child(name), storage_options)
                    named |= locations
                    committed += [shards] if name in (INDEX_NAME, PIECES_INDEX_NAME) else []
                except DataLossError:
                    # An unreadable index does not matter with nothing to delete, or in a folder
                    # step, whose manifest says which files it needs.
                    if leftovers and folder.child(name) not in of_steps:
                        raise
            unnamed = [x for x in leftovers if x.kind != "shard" or x.location not in named]
            report = _by_age(folder, unnamed, before_ns)
            if any(x.kind == "shard" for x in report.garbage):
                _require_whole(folder, committed)
        except Error as error:
            report = FolderReport(folder, problem=error)
        yield report


def _step_as_garbage(
    folder: Location, entries: dict[str, FileStat], storage_options: Options
) -> tuple[Leftover | None, set[Location]]:
    """Gives the folder if it is garbage as a whole, and the files that a folder step owns."""
    run, found = Run(folder.parent, storage_options), None
    if manifest.NAME in entries:
        try:
            found = manifest.read(run.at(folder))
        except Error as error:  # Nothing tells which files a damaged step needs.
            if isinstance(error, OUTAGES) or "is_step" in error.payload:
                raise
    owned = step_files.owned_by(found) if found and found.step is not None else set()
    locations = {folder.child(name) for name in owned}
    is_unfinished = found is not None and found.is_unfinished_step
    if not is_unfinished and _replaced_number(run, folder) is None:
        return None, locations
    stats = step_files.list_files(run.at(folder))
    names = step_files.leftovers(stats, owned | {manifest.NAME}) if is_unfinished else stats
    times = [arrival_ns(stats[name]) for name in names]
    changed_ns = None if None in times else max(filter(None, times), default=None)
    size = sum(stats[name].size for name in names)
    kind: Literal["unfinished", "replaced"] = "unfinished" if is_unfinished else "replaced"
    return Leftover(kind, folder, size, changed_ns), locations


def _replaced_number(run: Run, folder: Location) -> int | None:
    """For the old copy of a step whose replacement is committed and whole."""
    match = STEP_FOLDER.fullmatch(folder.name)
    if not (match and match[2] and (old := run.find_in(folder, number := int(match[1])))):
        return None
    new = run.find_in(run.step_folder(number), number)
    if not (new and not new.problem and (contents := run.contents(new))):
        return None
    # While both are one version, a save may be about to delete the original.
    copied = None if old.problem else run.contents(old)
    if copied and _version(old, copied) == _version(new, contents):
        return None
    return number if contents.files.are_whole() else None


def _version(step: Step, contents: Contents) -> object:
    files = contents.files
    return files.attempt if isinstance(files, SharedFiles) else (step.attempt, set(files.names))


def _require_whole(folder: Location, committed: list[Shards]) -> None:
    if not all(shards.are_whole() for shards in committed):
        raise DataLossError(
            "a shard that the index names is missing or damaged, so the other shards may be the "
            "only good copy; finish the copy, save again, or remove the index",
            url=str(folder),
        )


def _key(folder: Location) -> str:
    return folder.path.rstrip("/")


def _entries(folder: Location, storage_options: Options) -> dict[str, FileStat]:
    try:
        return fs.scandir(folder.url, storage_options=storage_options)
    except NotFoundError:
        return {}


def _index_names(entries: dict[str, FileStat]) -> list[str]:
    files = (name for name, stat in entries.items() if not stat.is_directory)
    return [name for name in files if ".index.json" in name and not is_temporary_name(name)]


def _unfinished_uploads(top: Location, storage_options: Options) -> dict[str, list[Leftover]]:
    backend = runtime.backend(top.scheme, storage_options)
    by_folder = defaultdict(list)
    found = []
    if backend.supports("get_unfinished_uploads"):
        try:
            found = backend.call("get_unfinished_uploads", top.path)
        except PermissionDeniedError as denial:
            warnings.warn(f"unfinished uploads could not be looked for ({denial})", stacklevel=2)
    for path, upload_id, started_ns in found:
        upload = Leftover("upload", Location(top.scheme, path), None, started_ns, upload_id)
        by_folder[_key(upload.location.parent)].append(upload)
    return by_folder


def _leftover_files(folder: Location, entries: dict[str, FileStat]) -> Iterator[Leftover]:
    for name, stat in entries.items():
        if not stat.is_directory and is_our_shard_name(name):
            yield Leftover("shard", folder.child(name), stat.size, arrival_ns(stat))
        elif not stat.is_directory and is_temporary_name(name):
            yield Leftover("temporary", folder.child(name), stat.size, arrival_ns(stat))


def _shared_leftovers(
    run: Run, entries: dict[str, FileStat], unfinished: list[Leftover], before_ns: int
) -> list[Leftover]:
    """A note protects nothing once it and all the files of its save are old."""

    def leftovers(kind: Literal["shared", "note"], names: Iterable[str]) -> list[Leftover]:
        stats = {run.shared.child(name): entries[name] for name in sorted(names)}
        return [Leftover(kind, file, it.size, arrival_ns(it)) for file, it in stats.items()]

    notes = leftovers("note", filter(NOTE.fullmatch, entries))
    files = leftovers("shared", filter(SHARED_FILE.fullmatch, entries))
    by_age = _by_age(run.shared, [*notes, *files, *unfinished], before_ns)
    dead = [it for it in by_age.garbage if it.kind == "note"]
    live = entries.keys() - {it.location.name for it in dead}
    run.folders()
    unneeded = freeing.unneeded(run, {name: entries[name] for name in live})
    recent = _by_age(run.shared, notes, before_ns).recent
    return [*dead, *recent, *leftovers("shared", unneeded)]


def _named_by(index: Location, storage_options: Options) -> tuple[set[Location], Shards]:
    """Any index counts: another tool's, or a copy that someone keeps under another name."""
    with closing(Source(storage_options)) as source:
        runtime.forget(source.backend(index), index.path)
        document = read_index(source, index)
    names, weight_map = [*named_shards(document["metadata"])], document.get("weight_map")
    if isinstance(weight_map, dict):
        names += map(str, weight_map.values())
    elif not names and SHARED_KEY not in document["metadata"]:
        raise DataLossError("the index names no shards", url=str(index))
    shards = Shards(index.parent, document["metadata"], storage_options)
    return {shard_location(index, name) for name in set(names)}, shards


def _by_age(folder: Location, leftovers: list[Leftover], before_ns: int) -> FolderReport:
    """Keeps every file of a save that has a recent file, since that save may still be running."""

    def group(leftover: Leftover) -> object:
        match = _ATTEMPT.match(leftover.location.name)
        return match[1] if match else leftover

    active = {group(x) for x in leftovers if x.changed_ns is None or x.changed_ns >= before_ns}
    return FolderReport(
        folder,
        garbage=tuple(x for x in leftovers if group(x) not in active),
        recent=tuple(x for x in leftovers if group(x) in active),
    )
