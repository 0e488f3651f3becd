"""Compares the two folders of a sync, and decides what to copy and delete. It writes nothing."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._files.internal import InternalFile
from tensorquay.filesystems._files.pinned import PinnedFile
from tensorquay.filesystems._folders import checkpoint_names, manifest
from tensorquay.filesystems._folders.checkpoint_names import superseded_shards
from tensorquay.filesystems._folders.contents import (
    UNLISTABLE,
    Contents,
    inside,
    list_chosen,
    listed_files,
    stat_each,
)
from tensorquay.filesystems._folders.file_checksum import OURS, FileChecksum
from tensorquay.filesystems._folders.manifest import Entry, Manifest, folders_above, stamp_of
from tensorquay.filesystems._folders.selection import Selection
from tensorquay.filesystems._folders.transfer import Endpoint, changed_meanwhile
from tensorquay.filesystems._folders.trees import each_by_size
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._tables import FileStat

_SAMPLE_BYTES = 16 << 10


class Meter(Protocol):
    def expect(self, nbytes: int) -> None: ...
    def advance(self, nbytes: int) -> None: ...


class SyncPlan:
    """Names are relative paths. A prefix is a folder's, with its slash, or "" for the top."""

    def __init__(
        self, source: Contents, target: Endpoint, selection: Selection, delete: bool
    ) -> None:
        self.source, self.target = source, target
        self.selection, self.delete = selection, delete
        self.tree = self.list_target()
        """The target's files and folders."""
        self.present = {n: stat for n, stat in self.tree.items() if not stat.is_directory}
        prefixes = [n.removesuffix(manifest.NAME) for n in self.present if manifest.is_manifest(n)]
        found = target[0].run_all([partial(self._read_manifest, it) for it in prefixes])
        self.manifests = {prefix: it for prefix, it in zip(prefixes, found, strict=True) if it}
        self.unfinished_steps = {
            prefix
            for prefix, it in self.manifests.items()
            if prefix and it.is_unfinished_step and prefix not in source.manifests
        }
        """Only the target has them, and they may be its own trainer's."""
        self.pending = {
            prefix + name
            for prefix, it in self.manifests.items()
            for name in it.pending or ()
            if prefix not in self.unfinished_steps
        }
        """What an earlier sync left undone."""
        self.entries: dict[str, Entry] = {}
        """What is known of the target's files that stay."""
        self.to_copy: list[str] = []
        self._spared = self._shared_with_unchosen_steps()
        self.to_delete = sorted(filter(self.is_surplus, self.present))
        self.in_the_way = self._find_clashes()
        """The files and folders that must go before the first copy."""
        self.withdrawn = self._still_withdrawn()
        """The files of an unfinished save that this sync neither lists nor deletes."""

    def decide(self, meter: Meter) -> None:
        """Reads only the files whose versions and checksums leave the question open."""
        self._require_pending_chosen()
        self._refuse_rivals()
        known, doomed = self._known_entries(), set(self.to_delete)
        doubts: list[tuple[Callable[[], None], int]] = []
        for name, file in self.source.files.items():
            stat, entry = self.present.get(name), self._vouching(name, known.pop(name, None))
            if stat is None or stat.size != file.stat.size:
                continue
            if entry and file.origin and file.origin == entry.origin:
                self.entries[name] = entry
            elif entry and file.is_vouched_for and file.checksum == entry.checksum:
                self.entries[name] = entry._replace(origin=file.origin)
            else:
                doubts.append((partial(self._compare, name, entry), stat.size))
        for name, entry in known.items():
            if name not in doomed and (name not in self.selection or self._vouching(name, entry)):
                self.entries[name] = entry
            elif name not in doomed and name in self.present:
                doubts.append((partial(self._confirm, name, entry), self.present[name].size))

        def settle(doubt: tuple[Callable[[], None], int]) -> None:
            doubt[0]()
            meter.advance(doubt[1])

        meter.expect(sum(size for _, size in doubts))
        each_by_size(settle, doubts, lambda doubt: doubt[1])
        self.to_copy = [name for name in self.source.files if name not in self.entries]
        manifest.check_room({*self.entries, *self.to_copy, *self.to_delete}, self.target[1])

    def is_surplus(self, name: str) -> bool:
        """Whether a file of the target is to be deleted."""
        is_only_here = manifest.is_content(name) and name not in self.source.files
        is_spared = name.rpartition("/")[0] in self._spared
        return self.delete and is_only_here and name in self.selection and not is_spared

    def _shared_with_unchosen_steps(self) -> set[str]:
        """The shared folders of the runs that keep a step which this sync leaves alone."""
        paths = ((name, *name.rpartition("/")) for name in self.tree)
        return {
            run + slash + checkpoint_names.SHARED_FOLDER
            for name, run, slash, last in paths
            if checkpoint_names.STEP_FOLDER.fullmatch(last)
            and f"{name}/{checkpoint_names.STEP_INDEX}" not in self.selection
        }

    def list_target(self) -> dict[str, FileStat]:
        try:
            return list_chosen(self.target, self.selection)
        except errors.NotFoundError:
            return {}
        except UNLISTABLE:
            if self.delete:
                raise
        prefixes = {prefix for name in self.source.files for prefix in folders_above(name)}
        names = {*self.source.files, *(prefix + manifest.NAME for prefix in {"", *prefixes})}
        with suppress(errors.DataLossError):
            top = manifest.read_if_allowed(self.target) or Manifest()
            names.update(top.files, top.withdrawn)
        return stat_each(self.target, names)

    def _read_manifest(self, prefix: str) -> Manifest | None:
        try:
            return manifest.read(inside(self.target, prefix))
        except errors.DataLossError:  # The sync mends it, and meanwhile trusts nothing.
            return Manifest(pending=frozenset())

    def _still_withdrawn(self) -> set[str]:
        # The mark of a step withdraws all of its files, and no save is meant by that.
        saves = {p: it for p, it in self.manifests.items() if not it.is_unfinished_step}
        names = {prefix + name for prefix, it in saves.items() for name in it.withdrawn}
        names = {name for name in names if name in self.present or name not in self.selection}
        written = self.source.files
        return names.difference(written, self.to_delete, superseded_shards(names, written))

    def _known_entries(self) -> dict[str, Entry]:
        """An unfinished sync keeps its notes in the top manifest, and only marks the others."""
        return listed_files({p: it for p, it in self.manifests.items() if it.files})

    def _vouching(self, name: str, entry: Entry | None) -> Entry | None:
        stat, top = self.present.get(name), self.present.get(manifest.NAME)
        if entry is None or stat is None or not entry.vouches_for(stat):
            return None
        # Without versions, a write in the tick of the clock in which a sync ended leaves no trace.
        if stat.version is None and top and (stat.mtime_ns or 0) >= (top.mtime_ns or 0):
            return None
        return entry

    def _compare(self, name: str, entry: Entry | None) -> None:
        """Notes a target file that turns out to have the bytes of the source's."""
        described = self.source.files[name]
        expected, ours = described.checksum, entry and entry.checksum
        if expected is None and self._samples_differ(name):
            return
        if ours is None or (expected and not expected.startswith(OURS)):
            ours = self._target_checksum(name, expected)
        if ours is None or (expected and expected.startswith(OURS) and ours != expected):
            return
        if described.is_vouched_for or self.source.check(name) == ours:
            stat = self.present[name]
            self.entries[name] = Entry(stat.size, ours, stamp_of(stat), described.origin)

    def _confirm(self, name: str, entry: Entry) -> None:
        """For a file that only the target has, and that has been touched since it was listed."""
        if self._target_checksum(name, entry.checksum):
            self.entries[name] = entry._replace(stamp=stamp_of(self.present[name]))
        else:
            file = inside(self.target, name)[1]
            warnings.warn(f"{file} has changed, and the manifest no longer lists it", stacklevel=2)

    def _samples_differ(self, name: str) -> bool:
        """New weights mostly have the old ones' size. This spares reading them twice."""
        if (size := self.present[name].size) < 64 * _SAMPLE_BYTES:
            return False
        ours, theirs = bytearray(_SAMPLE_BYTES), bytearray(_SAMPLE_BYTES)
        with self.source.open(name) as new, self._open_target(name) as old:
            for offset in (size // 2, size - _SAMPLE_BYTES, 0):
                old.read_uncached(offset, memoryview(ours))
                new.read_uncached(offset, memoryview(theirs))
                if ours != theirs:
                    return True
        return False

    def _target_checksum(self, name: str, expected: str | None) -> str | None:
        """None if it is not the expected one, or if the name is a link that leads to no file."""
        with (
            suppress(errors.DataLossError, errors.NotFoundError, errors.FailedPreconditionError),
            self._open_target(name) as file,
        ):
            return FileChecksum(file, expected).read()
        return None

    def _open_target(self, name: str) -> InternalFile:
        backend, location = inside(self.target, name)
        runtime.forget(backend, location.path)
        file = InternalFile(PinnedFile.open(backend, location))
        if file.size != self.present[name].size:
            file.close()
            raise changed_meanwhile(location)
        return file

    def _find_clashes(self) -> list[str]:
        files = self.source.files
        folders = {prefix[:-1] for name in files for prefix in folders_above(name)[1:]}
        clashes = {n for n, it in self.tree.items() if n in (files if it.is_directory else folders)}
        doomed, found = set(self.to_delete), []
        for name, stat in self.tree.items() if clashes else ():
            paths = [prefix[:-1] for prefix in folders_above(name + "/")]
            if clash := next((path for path in paths if path in clashes), None):
                found.append(name)
                is_kept = name not in doomed and manifest.is_content(name)
                if self.selection.excludes(name) if stat.is_directory else is_kept:
                    kinds = "file", "folder"
                    raise errors.FailedPreconditionError(
                        f"is a {kinds[clash in files]}, and the source has a "
                        f"{kinds[clash not in files]} of this name; remove it, or sync with "
                        "--delete and without excluding it",
                        url=str(inside(self.target, clash)[1]),
                    )
        return found

    def _require_pending_chosen(self) -> None:
        """Otherwise a sync of a few files would call a half-replaced folder finished."""
        left = sorted(name for name in self.pending if name not in self.selection)
        for name in left:
            if checkpoint_names.is_read_by_a_load(name.rpartition("/")[2]):
                raise errors.FailedPreconditionError(
                    f"an unfinished sync was changing {name!r:.200}, which this one leaves out; "
                    "include it, so that the folder does not stay a mix of two versions",
                    url=str(self.target[1]),
                )
        if left:
            warnings.warn(
                f"{self.target[1]}: an unfinished sync was changing {len(left)} file(s) that "
                f"this one leaves as they are, such as {left[0]!r:.200}",
                stacklevel=2,
            )

    def _refuse_rivals(self) -> None:
        """Old weights that stay must not hide the new ones."""
        arriving: dict[str, set[str]] = defaultdict(set)
        staying: dict[str, set[str]] = defaultdict(set)
        remaining = self.present.keys() - set(self.to_delete)
        for names, by_folder in ((self.source.files, arriving), (remaining, staying)):
            for name in names:
                folder, _, last = name.rpartition("/")
                by_folder[folder].add(last)
        for folder, new in arriving.items():
            is_new = not new <= staying[folder] or bool(self.pending)
            if is_new and (older := checkpoint_names.in_the_way(new, staying[folder], whole=False)):
                raise errors.FailedPreconditionError(
                    f"the folder holds a {older}, which a load would go on taking for the "
                    "weights; remove it, or sync with --delete",
                    url=str(inside(self.target, folder)[1]),
                )
