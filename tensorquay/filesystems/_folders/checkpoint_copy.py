"""Copies the files of one checkpoint so that a load of the target never finds a mix of two.

Data goes first. A file that would replace another waits under a temporary name until all the data
has arrived, and the indexes go last.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import closing, suppress
from functools import cached_property

from tensorquay.filesystems._core.cancellation import run_cleanup
from tensorquay.filesystems._folders import checkpoint_names as names
from tensorquay.filesystems._folders import manifest, transfer
from tensorquay.filesystems._folders.listing import change, file_names
from tensorquay.filesystems._folders.transfer import Endpoint, File, parent, parents
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._tables import FileStat

_MOST_INDEX_BYTES = 256 << 20
_STAND_IN = b"A copy is replacing this checkpoint. If it has stopped, copy again.\n"


class CheckpointCopy:
    """`files` are all that go into `folder` or below it."""

    def __init__(self, folder: Endpoint, files: Iterable[File]) -> None:
        self.folder = folder
        self.files = sorted(files, key=lambda file: names.sending_order(file.target[1]))
        self.indexes = [file for file in self.files if names.is_index(file.target[1].name)]
        self.data = [file for file in self.files if not names.is_index(file.target[1].name)]
        self._present: set[Endpoint] = set()
        self._staged: dict[Endpoint, Endpoint] = {}
        self._set_aside: dict[Endpoint, Endpoint] = {}
        self._step_marks: dict[Endpoint, bytes] = {}
        """What stands in for the manifest of each folder step, so that no index commits it."""

    def prepare(self, whole_folders: Collection[Endpoint]) -> None:
        """Looks at both ends and writes nothing. The sources' versions are noted before this."""
        by_folder = defaultdict(list)
        for file in self.files:
            by_folder[parent(file.target)].append(file)
        for (backend, folder), files in by_folder.items():
            source, present = parent(files[0].source), file_names(backend, folder)
            arriving, whole = {file.target[1].name for file in files}, source in whole_folders
            older = names.in_the_way(arriving, present, whole=whole)
            if older := older or self._at_a_prefix((backend, folder), arriving, present):
                raise errors.FailedPreconditionError(
                    f"the folder holds a {older}, which a load would go on taking for the "
                    "weights; remove it, or choose another folder",
                    url=str(folder),
                )
            found = require_finished(source) if names.MANIFEST in arriving else None
            if found is not None and found.step is not None:
                mark = manifest.Manifest(pending=frozenset(found.files), step={})
                self._step_marks[backend, folder.child(names.MANIFEST)] = manifest.encode(mark)
            if whole and any(map(names.is_index, arriving)):
                # A save since the listing leaves an index whose shards are not among the files.
                for name in file_names(*source) - arriving:
                    new = source[0], source[1].child(name)
                    if names.is_read_by_a_load(name) and not _links_to_folder(new):
                        raise transfer.changed_meanwhile(source[1])
            _require_complete(files, present, whole=whole)
            self._present.update(file.target for file in files if file.target[1].name in present)
        if self.folder[0].supports("rename_file"):
            unchanged = self._unchanged_bundles()
            self._staged = {
                file.target: transfer.temporary_beside(file.target)
                for file in self.data
                if file.target in self._present
                and not names.is_written_once(file.target[1].name)
                and _bundle_index(file.target) not in unchanged
            }

    def first_stop(self, target: Endpoint) -> Endpoint:
        """Where a data file is to be copied before `commit`."""
        return self._staged.get(target, target)

    def is_in_place(self) -> bool:
        """Whether the target is the source by another name, so that nothing may be moved aside."""
        file = next((file for file in self.data if file.target in self._staged), None)
        return file is not None and transfer.is_one_file(file.source, file.target)

    def commit(self, versions: Mapping[Endpoint, FileStat], send: Callable[[File], None]) -> None:
        """Gives the waiting files their names, and has the indexes sent."""
        # A sync marks every folder above a file that it changes, so the outermost one tells.
        outermost = min(
            (parent(file.source) for file in self.files), key=lambda it: len(it[1].path)
        )
        require_finished(outermost)
        transfer.require_versions(self.watched(), versions)
        # An old pointer stays, since without it a training script would start from scratch.
        pointers = [file for file in self.indexes if file.target[1].name in names.POINTERS]
        steps = set(map(parent, self._step_marks))
        of_steps = [file for file in pointers if not steps.isdisjoint(parents(file.target))]
        indexes = [*of_steps, *(file for file in self.indexes if file not in pointers)]
        pointers = [file for file in pointers if file not in of_steps]
        old_indexes = [file.target for file in indexes if file.target in self._present]
        withdrawn = [*self._staged, *old_indexes] if self._could_mix(old_indexes) else []
        try:
            for target in reversed(withdrawn):
                self._set_aside[target] = aside = transfer.temporary_beside(target)
                if stand_in := self._stand_in(target):
                    transfer.copy(target, aside)
                    _put_stand_in(target, stand_in)
                else:
                    transfer.within_backend("rename_file", target, aside)
            for target in self._step_marks.keys() - self._present:
                with transfer.open_sized(target, len(self._step_marks[target])) as writer:
                    writer.append(self._step_marks[target])
            for target, staged in self._staged.items():
                is_quick = target[0].capabilities.atomic_rename
                transfer.within_backend("rename_file" if is_quick else "copy_file", staged, target)
            for file in indexes:
                send(file)
        except BaseException:
            if withdrawn:
                run_cleanup(self._restore)
            raise
        for file in pointers:
            send(file)

    def watched(self) -> list[Endpoint]:
        """The sources that must stay as they are for the copy to be one checkpoint."""
        return [file.source for file in self.files if names.is_read_by_a_load(file.target[1].name)]

    def tidy(self) -> None:
        """Deletes the temporary files. `gc` finds those that an outage leaves."""
        with suppress(errors.Error):
            for temporary in (*self._staged.values(), *self._set_aside.values()):
                with suppress(errors.NotFoundError):
                    change("delete_file", *temporary)

    def _restore(self) -> None:
        """Puts the old checkpoint back, index last. If that fails, its files are not deleted."""
        set_aside, self._set_aside = self._set_aside, {}
        with suppress(errors.Error):
            # Any operation may have taken effect although it failed, so ask the storage.
            moved = {old: new for old, new in set_aside.items() if new[0].path_exists(new[1].path)}
            for _, target, _ in reversed(self.files):
                is_new = target in moved or target not in self._present
                if target in moved and (stand_in := self._stand_in(target)):
                    with suppress(errors.Error):  # On a full disk, deleting it has to do.
                        if _read_index(target) != stand_in:
                            _put_stand_in(target, stand_in)
                        continue
                if is_new and names.marks_checkpoint(target[1].name):
                    with suppress(errors.NotFoundError):
                        change("delete_file", *target)
            for target, aside in reversed(moved.items()):
                transfer.within_backend("rename_file", aside, target)

    def _stand_in(self, index: Endpoint) -> bytes | None:
        return _STAND_IN if _has_stand_in(index) else self._step_marks.get(index)

    def _at_a_prefix(
        self, folder: Endpoint, arriving: Collection[str], present: Collection[str]
    ) -> str | None:
        """A load of a TensorFlow prefix tries a file and a folder of that name first."""
        stems = {found[1] for found in map(names.BUNDLE_DATA.fullmatch, arriving) if found}
        for stem in sorted(stem for stem in stems if f"{stem}.index" in arriving):
            prefix = folder[0], folder[1].child(stem)
            if prefix in self._targets_and_folders:
                continue  # The source has it too.
            if stem in present and not _links_to_folder(prefix):
                return stem
            if older := names.first_weights(file_names(*prefix)):
                return f"{stem}/{older}"
        return None

    @cached_property
    def _targets_and_folders(self) -> set[Endpoint]:
        return {path for file in self.files for path in (file.target, parent(file.target))}

    def _unchanged_bundles(self) -> set[Endpoint]:
        """A TensorFlow index holds its tensors' checksums, so equal indexes mean equal data."""
        return {
            target
            for source, target, _ in self.indexes
            if target in self._present
            and names.BUNDLE_INDEX.fullmatch(target[1].name)
            and (old := _read_index(target))
            and old == _read_index(source)
        }

    def _could_mix(self, old_indexes: list[Endpoint]) -> bool:
        """Whether replacing files one by one would leave old tensors beside new ones."""
        count = sum(names.is_read_by_a_load(target[1].name) for target in self._staged)
        if count:
            return count > 1 or bool(old_indexes)
        return bool(self._staged) and any(map(self._names_a_staged_file, old_indexes))

    def _names_a_staged_file(self, index: Endpoint) -> bool:
        backend, location = index
        if not names.JSON_INDEX.fullmatch(location.name):
            return location.name in names.FOLDER_INDEXES
        if (shards := _shards_of(index)) is None:
            return True  # It may name anything.
        try:
            return any((backend, location.sibling(shard)) in self._staged for shard in shards)
        except ValueError:
            return True


def group_by_checkpoint(files: Iterable[File]) -> tuple[list[CheckpointCopy], list[File]]:
    """Gives each outermost checkpoint folder with its files, and the files that are in none."""
    files = list(files)
    marks = (file for file in files if names.marks_checkpoint(file.target[1].name))
    marked = {parent(file.target) for file in marks if not _links_to_folder(file.source)}
    groups: dict[Endpoint, list[File]] = defaultdict(list)
    others: list[File] = []
    for file in files:
        folders = [folder for folder in parents(file.target) if folder in marked]
        is_part = folders and not _links_to_folder(file.source)
        (groups[folders[-1]] if is_part else others).append(file)
    return [CheckpointCopy(*group) for group in groups.items()], others


def require_finished(source: Endpoint) -> manifest.Manifest | None:
    with suppress(errors.DataLossError):  # A damaged file is copied like any other.
        if (found := manifest.read_if_allowed(source)) and found.is_unfinished:
            raise manifest.unfinished(source[1], found)
        return found
    return None


def _links_to_folder(file: Endpoint) -> bool:
    """Such a link cannot be copied. One like `latest` must not keep a whole run from arriving."""
    with suppress(errors.PermissionDeniedError):
        return file[0].capabilities.real_directories and file[0].is_directory(file[1].path)
    return False


def _shards_of(index: Endpoint) -> set[str] | None:
    text = _read_index(index)
    try:
        return {name.removeprefix("./") for name in json.loads(text).get("weight_map", {}).values()}
    except (ValueError, AttributeError, TypeError, RecursionError):
        return None


def _require_complete(files: list[File], present: set[str], *, whole: bool) -> None:
    """A source that lacks a shard must not break a whole target, nor borrow its older shard."""
    arriving = {file.target[1].name for file in files}
    new_data, old_data = names.bundle_data(arriving), names.bundle_data(present)
    for source, target, _ in files:
        if (name := target[1].name) not in present or not _has_stand_in(target):
            continue
        if is_json := bool(names.JSON_INDEX.fullmatch(name)):
            shards = {shard for shard in _shards_of(source) or () if "/" not in shard}
        else:
            shards = new_data.get(name) or old_data.get(name, set())
        shared = {shard for shard in shards & present if names.OUR_SHARD.fullmatch(shard)}
        if not (missing := shards - arriving - shared):
            continue
        if missing <= present and shards.isdisjoint(arriving) and (is_json or not whole):
            continue  # Only the index is replaced.
        if missing <= present and not whole and missing <= file_names(*parent(source)):
            continue  # The source has them, so they may have been sent ahead.
        old = _shards_of(target) if is_json else old_data.get(name)
        if missing & present or (old and old <= present):
            raise errors.FailedPreconditionError(
                f"it names {min(missing)}, which is not among the files to send, so the checkpoint "
                f"in {target[1].parent} was not replaced; complete the source first",
                url=str(source[1]),
            )


def _has_stand_in(file: Endpoint) -> bool:
    name = file[1].name
    return bool(names.JSON_INDEX.fullmatch(name) or names.BUNDLE_INDEX.fullmatch(name))


def _put_stand_in(index: Endpoint, content: bytes) -> None:
    """Without an index a load would find nothing, and a script would start from scratch."""
    temporary = transfer.temporary_beside(index)  # The index may be a link.
    try:
        with transfer.open_sized(temporary, len(content)) as writer:
            writer.append(content)
        transfer.within_backend("rename_file", temporary, index)
    except BaseException:
        with suppress(errors.Error):
            change("delete_file", *temporary)
        raise


def _bundle_index(data: Endpoint) -> Endpoint | None:
    match = names.BUNDLE_DATA.fullmatch(data[1].name)
    return (data[0], data[1].sibling(f"{match[1]}.index")) if match else None


def _read_index(index: Endpoint) -> bytes:
    """Gives no bytes for a file that is too large to be an index."""
    with closing(index[0].open_reader(index[1].path)) as reader:
        content = bytearray(reader.stat.size if reader.stat.size <= _MOST_INDEX_BYTES else 0)
        if content:
            index[0].repeat(lambda: reader.readv(0, [memoryview(content)]))
    return bytes(content)
