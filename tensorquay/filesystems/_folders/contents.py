"""Describes one version of a folder, so that a copy of it is whole and never a mix of two.

    contents = describe(runtime.resolve(url, options), Selection(include, exclude))
    for name, described in contents.files.items():
        with contents.open(name) as file:
            checksum = FileChecksum(file, described.checksum)
            copy_windows(checksum.windows(), writer)  # Or `update` in order, and `finish`.
    contents.require_unchanged()  # Only now is the copy known to be one version.

AbortedError from the last three steps means that the folder has changed: describe it again.
"""

import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeVar

from tensorquay.filesystems._core.rooted import ROOT
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._files.internal import InternalFile
from tensorquay.filesystems._files.pinned import PinnedFile
from tensorquay.filesystems._folders import manifest
from tensorquay.filesystems._folders.checkpoint_names import STEP_FOLDER
from tensorquay.filesystems._folders.file_checksum import FileChecksum
from tensorquay.filesystems._folders.listing import list_tree
from tensorquay.filesystems._folders.manifest import Entry, Manifest, folders_above, stamp_of
from tensorquay.filesystems._folders.selection import Selection
from tensorquay.filesystems._folders.transfer import Endpoint, changed_meanwhile
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._copying import OnCopied
from tensorquay.plugin_api._handles import Call
from tensorquay.plugin_api._location import LOCAL, Location
from tensorquay.plugin_api._tables import FileStat

T = TypeVar("T")

_CLOCK_TICK_NS = 2 * 10**9  # The coarsest that a storage's modification times are taken to be.
UNLISTABLE = (errors.PermissionDeniedError, errors.UnimplementedError)


class SourceFile(NamedTuple):
    stat: FileStat
    checksum: str | None = None
    """What its bytes must hash to, in a spelling that `FileChecksum` takes."""
    is_vouched_for: bool = False
    """Whether `checksum` is known to fit this version. Otherwise only reading it can tell."""
    origin: str | None = None
    """A file with the same origin has the same bytes, in any process. None if nothing tells."""

    @property
    def content_id(self) -> str | None:
        """Equal only for equal bytes. It is the checksum where that needs no confirming."""
        return self.checksum if self.is_vouched_for else self.origin


@dataclass(frozen=True, kw_only=True)
class Contents:
    folder: Endpoint
    """For the Hub, its URL names the commit."""
    files: Mapping[str, SourceFile]
    """The chosen files by relative path, without manifests and writers' temporary files."""
    manifests: Mapping[str, Manifest] = field(default_factory=dict)
    """By the prefix of their folder: "" for the top, or else like "step-1/"."""
    revision: str | None = None
    """The Hub's commit, also for a mirror of it."""
    selection: Selection | None = None
    """None if the folder cannot change."""

    def file(self, name: str) -> Endpoint:
        return inside(self.folder, name)

    def open(self, name: str) -> InternalFile:
        """Opens the version that was described, or raises AbortedError."""
        backend, location = self.file(name)
        listed = self.files[name].stat
        for _ in range(2):  # The first try may get a cached stat.
            try:
                file = InternalFile(PinnedFile.open(backend, location))
            except errors.NotFoundError as cause:
                raise changed_meanwhile(location) from cause
            if file.size == listed.size and not (self.selection and _differs(file.stat, listed)):
                return file
            file.close()
            runtime.forget(backend, location.path)
        raise changed_meanwhile(location)

    def check(self, name: str, on_read: OnCopied = lambda count: None) -> str:
        """Reads a file, and gives its checksum. DataLossError if it is not the expected one."""
        with self.open(name) as file:
            return FileChecksum(file, self.files[name].checksum).read(on_read)

    def require_unchanged(self) -> None:
        """Lists the folder again. Raises AbortedError, or FailedPreconditionError during a sync."""
        if self.selection is None:
            return
        try:
            stats, manifests = survey(self.folder, self.selection)
        except errors.NotFoundError as cause:
            raise changed_meanwhile(self.folder[1]) from cause
        for name in sorted(stats.keys() | self.files.keys()):
            if name not in stats or name not in self.files or stats[name] != self.files[name].stat:
                raise changed_meanwhile(self.file(name)[1])
        if manifests != self.manifests:
            raise changed_meanwhile(self.folder[1])


def describe(folder: Endpoint, selection: Selection | None = None) -> Contents:
    """Lists a folder, with what its manifests or the Hub know. It reads no other file's body.

    Raises NotFoundError if it is missing, FailedPreconditionError if a sync into it is unfinished,
    and DataLossError if a manifest lists a chosen file that is gone or has another size.
    """
    selection = selection or Selection()
    if folder[0].registration.protocol == "hf":
        return _describe_hub(folder, selection)
    now = time.time_ns()
    stats, manifests = survey(folder, selection)
    entries = {name: it for name, it in listed_files(manifests).items() if name in selection}
    for name, entry in entries.items():
        if problem := mismatch(entry, stats.get(name)):
            if survey(folder, selection) != (stats, manifests):
                raise changed_meanwhile(folder[1])  # A sync or a save ran during the listing.
            raise manifest.stale(inside(folder, name)[1], problem)
    files = {}
    for name, stat in stats.items():
        _require_regular(file := inside(folder, name))
        checksum = entries[name].checksum if name in entries else None
        is_vouched_for = name in entries and entries[name].vouches_for(stat)
        files[name] = SourceFile(stat, checksum, is_vouched_for, _origin(file, stat, now))
    revision = manifests[""].revision if "" in manifests else None
    return Contents(
        folder=folder, files=files, manifests=manifests, revision=revision, selection=selection
    )


def survey(
    folder: Endpoint, selection: Selection
) -> tuple[dict[str, FileStat], dict[str, Manifest]]:
    """The chosen files and the manifests that a folder holds now. Refuses an unfinished one.

    An unfinished step of a run is no part of the run, and is left out.
    """
    try:
        tree = list_chosen(folder, selection)
        stats = {name: stat for name, stat in tree.items() if not stat.is_directory}
    except UNLISTABLE:
        if (top := manifest.read_if_allowed(folder)) is None:
            raise
        if withdrawn := sorted(name for name in top.withdrawn if name in selection):
            raise errors.FailedPreconditionError(
                f"a save of {withdrawn[0]!r} is unfinished, and without a listing its files are "
                "unknown. Wait for the save. If it has stopped, repeat it, or sync into the folder "
                "again, with --delete if the source lacks that file",
                url=str(folder[1]),
            ) from None
        manifests = {"": top, **_step_manifests(folder, top)}
        stats = stat_each(folder, [name for name in top.files if name in selection])
    else:
        prefixes = [
            name.removesuffix(manifest.NAME) for name in filter(manifest.is_manifest, stats)
        ]
        found = folder[0].run_all([partial(manifest.read, inside(folder, it)) for it in prefixes])
        if None in found:  # A sync has finished since the listing, which may be a mix.
            raise changed_meanwhile(folder[1])
        manifests = {prefix: it for prefix, it in zip(prefixes, found, strict=True) if it}
    hidden = {prefix for prefix, it in manifests.items() if it.is_unfinished}
    for prefix in sorted(hidden):
        if not (prefix and manifests[prefix].is_unfinished_step):
            raise manifest.unfinished(inside(folder, prefix)[1], manifests[prefix])
    if hidden:
        stats = _outside(hidden, stats)
        manifests = {
            prefix: replace(it, files=_outside(hidden, it.files, prefix))
            for prefix, it in _outside(hidden, manifests).items()
        }
    chosen = (name for name in sorted(stats) if manifest.is_content(name) and name in selection)
    return {name: stats[name] for name in chosen}, manifests


def _outside(folders: set[str], by_name: Mapping[str, T], prefix: str = "") -> dict[str, T]:
    return {n: it for n, it in by_name.items() if folders.isdisjoint(folders_above(prefix + n))}


def _step_manifests(folder: Endpoint, top: Manifest) -> dict[str, Manifest]:
    """Without a listing, only its name tells that a subfolder may be a step."""
    prefixes = {prefix for name in top.files for prefix in folders_above(name)[1:]}
    steps = sorted(it for it in prefixes if STEP_FOLDER.fullmatch(it.split("/")[-2]))
    reads = [partial(manifest.read_if_allowed, inside(folder, prefix)) for prefix in steps]
    found = zip(steps, folder[0].run_all(reads), strict=True)
    return {prefix: it for prefix, it in found if it and it.step is not None}


def list_chosen(folder: Endpoint, selection: Selection) -> dict[str, FileStat]:
    """The files and folders of a tree, without entering the excluded folders."""
    tree: dict[str, FileStat] = {}
    try:
        tree.update(list_tree(*folder, prune=selection.excludes))
    except errors.NotFoundError as cause:
        if tree:  # It is a folder inside that has gone.
            raise changed_meanwhile(folder[1]) from cause
        raise
    return tree


def listed_files(manifests: Mapping[str, Manifest]) -> dict[str, Entry]:
    """The entries of all of a tree's manifests. Only the one nearest above a file counts."""
    return {
        prefix + name: entry
        for prefix, found in manifests.items()
        for name, entry in found.files.items()
        if not any(prefix + below in manifests for below in folders_above(name)[1:])
    }


def mismatch(entry: Entry, stat: FileStat | None) -> str | None:
    """What a listing alone shows to be wrong with a file of a manifest."""
    if stat is None:
        return f"is listed in {manifest.NAME} but is missing"
    if stat.size != entry.size:
        return f"has {stat.size:,} bytes where {manifest.NAME} says {entry.size:,}"
    return None


def inside(folder: Endpoint, name: str) -> Endpoint:
    """The file or folder at a relative path or prefix."""
    return folder[0], folder[1].child(name.rstrip("/")) if name else folder[1]


def stat_each(folder: Endpoint, names: Iterable[str]) -> dict[str, FileStat]:
    """Stands in for a listing that is denied. S3 then denies a missing key too."""

    def find(name: str) -> FileStat | None:
        try:
            return folder[0].find(inside(folder, name)[1].path)
        except errors.PermissionDeniedError:
            return None

    names = list(names)
    found = zip(names, folder[0].run_all([partial(find, name) for name in names]), strict=True)
    return {name: stat for name, stat in found if stat and not stat.is_directory}


def _describe_hub(folder: Endpoint, selection: Selection) -> Contents:
    backend, location = folder
    if not backend.stat(location.path).is_directory:
        raise errors.FailedPreconditionError("is a file, not a directory", url=str(location))
    if (whole := backend.call("translate_name", location.path)) != location.path:
        # The scheme has a root, under which no path can name a commit.
        options = {n: it for n, it in backend.context.options.items() if n != ROOT}
        backend = runtime.start("hf", backend.registration, options, evictable=True)
        location = Location("hf", whole)
    pinned = backend.invoke(Call("pin", location.path), partial(backend.fs.pin, location.path))
    files = {}
    for name, file in sorted(pinned.files.items()):
        if manifest.is_content(name) and name in selection:
            checksum = f"{file.algorithm}:{file.digest}"
            stat = FileStat(file.size, version=file.digest)
            files[name] = SourceFile(stat, checksum, True, manifest.digest_of(checksum))
    manifest.check_room(files, location)
    folder = backend, Location(location.scheme, pinned.path)
    return Contents(folder=folder, files=files, revision=pinned.commit)


def _differs(opened: FileStat, listed: FileStat) -> bool:
    """A listing may tell less than opening does. `require_unchanged` compares like with like."""
    if (opened.version is None) != (listed.version is None):
        return False
    return listed.version is not None and stamp_of(opened) != stamp_of(listed)


def _origin(file: Endpoint, stat: FileStat, now: int) -> str | None:
    backend, location = file
    marks: list[object] = [stamp_of(stat)]
    if stat.version is None:
        # Another write within the same tick of the clock would leave the time as it is.
        if stat.mtime_ns is None or stat.mtime_ns > now - _CLOCK_TICK_NS:
            return None
    elif not backend.capabilities.durable_versions:  # Another process may count them anew.
        marks.append(backend.identity if stat.mtime_ns is None else stat.mtime_ns)
    # A signature in the URL would make every file look new.
    return manifest.digest_of(str(location), stat.size, *marks)


def _require_regular(file: Endpoint) -> None:
    location = file[1]
    if location.scheme != LOCAL or os.path.isfile(location.path):
        return
    if not os.path.lexists(location.path):
        raise changed_meanwhile(location)
    raise errors.FailedPreconditionError(
        "is a link to a folder, a broken link or a special file; remove it, or exclude it",
        url=str(location),
    )
