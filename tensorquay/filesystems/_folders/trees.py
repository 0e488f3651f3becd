"""Copies and moves folders, for `fs`, the command, gfile and the fsspec integration."""

import errno
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from tensorquay.filesystems._core.backend import Backend
from tensorquay.filesystems._core.cancellation import run_cleanup
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._files.random_access import REQUEST_BYTES
from tensorquay.filesystems._folders import standalone, transfer
from tensorquay.filesystems._folders.checkpoint_copy import (
    CheckpointCopy,
    group_by_checkpoint,
)
from tensorquay.filesystems._folders.checkpoint_names import (
    MANIFEST,
    is_index,
    marks_checkpoint,
    sending_order,
)
from tensorquay.filesystems._folders.listing import change, list_tree, scan
from tensorquay.filesystems._folders.manifest_upkeep import keeping_manifests
from tensorquay.filesystems._folders.transfer import Endpoint, File, parent, parents
from tensorquay.plugin_api._copying import OnCopied
from tensorquay.plugin_api._error_mapping import as_error
from tensorquay.plugin_api._errors import (
    AbortedError,
    AlreadyExistsError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
)
from tensorquay.plugin_api._location import LOCAL, Location
from tensorquay.plugin_api._tables import FileStat

T = TypeVar("T")
R = TypeVar("R")

_SMALL_FILES_AT_ONCE = 8
# EMFILE is what gcsfuse says of a folder with more files than its `rename-dir-limit`.
_CANNOT_RENAME_FOLDER = (errno.EXDEV, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EMFILE)
_NOT_EMPTY = "is a folder that is not empty; to merge, use cp -r and then rm -r"
_IS_LINK = "is a link to a folder; copy it with cp -r"
_HELD_BACK = "a file of this checkpoint failed, so its index was not sent and no file was replaced"


@dataclass(kw_only=True)
class Transfer:
    """A copy or a move of many files. All are listed first, so no copy is taken for a source.

    `guard` surrounds the work on each path. If it swallows an error, the other paths go on.
    With `creates_parents`, a target's missing parent folders are created.
    `left_out` are the targets of files that failed before they could be added.
    Without `open_step`, an incremental step is sent as it is stored.
    """

    moving: bool
    open_step: standalone.OpenStep = lambda index, go_along: None
    guard: Callable[[], AbstractContextManager[object]] = nullcontext
    creates_parents: bool = False
    files: list[File] = field(default_factory=list)
    left_out: list[Endpoint] = field(default_factory=list)
    on_arrived: Callable[[File], object] = lambda file: None
    _source_folders: list[Endpoint] = field(default_factory=list)
    _whole_folders: set[Endpoint] = field(default_factory=set)
    _unsent: list[Endpoint] = field(default_factory=list)
    _needs: dict[Endpoint, set[Endpoint]] = field(default_factory=dict)
    _crosses_disks: bool = False
    _failed: bool = False
    _versions: dict[Endpoint, FileStat] = field(default_factory=dict)
    _on_copied: OnCopied = lambda count: None
    _parallel: bool = False

    def add_folder(self, source: Endpoint, target: Endpoint) -> None:
        """Adds a folder's files and creates their folders. On one disk, a move happens at once."""
        (reader, old), (writer, new) = source, target
        if is_within(new, old, reader):
            raise InvalidArgumentError(f"a folder cannot go into itself ({new})", url=str(old))
        if self.moving:
            if writer.is_directory(new.path) and writer.get_children(new.path):
                raise FailedPreconditionError(_NOT_EMPTY, url=str(new))
            may_rename = not standalone.splits_a_run(source, target)
            if may_rename and _rename_on_disk(source, target):
                return
            if is_link(*source):
                raise FailedPreconditionError(_IS_LINK, url=str(old))
            self._crosses_disks |= old.scheme == new.scheme == LOCAL
        entries = list(list_tree(*source))
        filled = {name.rpartition("/")[0] for name, _ in entries}
        if self.creates_parents:
            change("recursively_create_dir", *target)
        _create_folder(*target, stays_empty=not entries)
        self._source_folders.append(source)
        self.mark_whole(source)
        for name, stat in entries:
            child = File((reader, old.child(name)), (writer, new.child(name)), stat.size)
            if stat.is_directory:
                with self.guard():
                    _create_folder(*child.target, stays_empty=name not in filled)
                    self._source_folders.append(child.source)
                    self.mark_whole(child.source)
                    continue
                self._failed = True
            else:
                self.files.append(child)

    def mark_whole(self, folder: Endpoint) -> None:
        """Notes that all the files of a source folder are added."""
        # It is looked up as the parent of its files, which has no trailing slash.
        self._whole_folders.add((folder[0], folder[1].child("_").parent))

    def run(
        self,
        on_copied: OnCopied = lambda count: None,
        *,
        parallel: bool = False,
        expect: OnCopied = lambda total: None,
    ) -> None:
        """Sends the files. Only this method decides their order, and when sources are deleted."""
        self._on_copied, self._parallel = on_copied, parallel
        self._plan_steps()
        expect(sum(file.size for file in self.files))
        changed = [file.target for file in self.files]
        if self.moving:  # A manifest that moves with its files stays as it is.
            leaving = {parent(it) for it, _, _ in self.files if it[1].name == MANIFEST}
            sources = [*(file.source for file in self.files), *self._unsent]
            changed += [it for it in sources if leaving.isdisjoint(parents(it))]
        with keeping_manifests(changed):
            self._run()

    def send_each(self, how: Callable[..., object], on_copied: OnCopied) -> None:
        """Replaces files in place by `how(source, target, on_copied)`, each after all it may name.

        The caller keeps readers out meanwhile.
        """
        self._on_copied, self._parallel = on_copied, True
        for rank in in_sending_order(self.files, lambda file: file.target[1]):
            self._each_file(partial(self._send, how), rank)

    def _plan_steps(self) -> None:
        plan = standalone.TransferPlan(self.files, self._whole_folders, self.moving)

        def decide(index: File) -> None:
            self._note_version(index.source)
            plan.decide(index, self.open_step)

        self._each(decide, list(plan.undecided))
        self.files, self._unsent, self._needs = plan.files(), plan.unsent(), plan.needs
        self.left_out += [index.target for index in plan.undecided]

    def _run(self) -> None:
        if len(self.files) == 1 and not (self._whole_folders or self.left_out):
            send = transfer.rename if self.moving else transfer.copy
            self._each_file(partial(self._send, send), self.files)
        elif self.moving and self._can_rename():
            if self._each(self._prepare, group_by_checkpoint(self.files)[0]):
                self._each_file(partial(self._send, transfer.rename), self.files)
        else:
            self._copy_then_delete()
        # Folders are not deleted recursively, so a file that failed to move, or is new, stays.
        if self.moving and not self._failed:
            for backend, folder in reversed(self._source_folders):
                if backend.supports("delete_dir"):
                    with self.guard(), suppress(NotFoundError):
                        change("delete_dir", backend, folder)

    def _can_rename(self) -> bool:
        """Renames that stop half way would leave a checkpoint whole on neither side."""
        is_risky = marks_checkpoint if self._whole_folders else is_index
        if self._crosses_disks or self._unsent:
            return False
        if any(is_risky(file.target[1].name) for file in self.files):
            return False
        return all(
            source[0] is target[0] and source[0].capabilities.atomic_rename
            for source, target, _ in self.files
        )

    def _copy_then_delete(self) -> None:
        files = self.files
        if self.moving:
            for backend, location in {file.source[0]: file.source[1] for file in files}.items():
                transfer.require_deletion((backend, location))
            in_place: set[File] = set()
            self._each_file(partial(self._note_source, in_place), files)
            files = [file for file in files if file not in in_place]
        checkpoints, others = group_by_checkpoint(files)
        absent = {file.target for file in others}
        self._each_file(partial(self._send_other, absent), self._still_there(others))
        self.left_out += [index for index, needed in self._needs.items() if needed & absent]
        self._each(self._copy_checkpoint, checkpoints, lambda it: max(f.size for f in it.files))
        if self.moving and not self._failed:
            check = partial(transfer.require_versions, versions=self._versions)
            if self._each(check, [checkpoint.watched() for checkpoint in checkpoints]):
                self._delete_sources(files)

    def _note_source(self, in_place: set[File], file: File) -> None:
        if transfer.is_one_file(file.source, file.target):
            in_place.add(file)
        else:
            self._note_version(file.source)

    def _send_other(self, absent: set[Endpoint], file: File) -> None:
        self._send(self._copy, file)
        absent.discard(file.target)

    def _note_version(self, source: Endpoint) -> None:
        if source in self._versions:  # A step was planned for this version of its index.
            return
        runtime.forget(source[0], source[1].path)  # A cached stat would have an older one copied.
        self._versions[source] = transfer.version_of(source)

    def _still_there(self, files: list[File]) -> list[File]:
        """Leaves out those of a move that have been reported already."""
        return [file for file in files if not self.moving or file.source in self._versions]

    def _prepare(self, checkpoint: CheckpointCopy) -> None:
        checkpoint.prepare(self._whole_folders)

    def _copy_checkpoint(self, checkpoint: CheckpointCopy) -> None:
        is_whole = self._still_there(checkpoint.files) == checkpoint.files and not any(
            checkpoint.folder in parents(target) for target in self.left_out
        )
        if is_whole and not self.moving:
            is_whole = self._each(self._note_version, checkpoint.watched())
        try:
            if is_whole:
                self._prepare(checkpoint)
                if not self.moving and checkpoint.is_in_place():
                    return
                is_whole = self._each_file(partial(self._send_data, checkpoint), checkpoint.data)
            if not is_whole:
                raise AbortedError(_HELD_BACK, url=str(checkpoint.folder[1]))
            checkpoint.commit(self._versions, self._send_index)
        finally:
            run_cleanup(checkpoint.tidy)

    def _send_data(self, checkpoint: CheckpointCopy, file: File) -> None:
        self._send(self._copy, file, checkpoint.first_stop(file.target))

    def _copy(self, source: Endpoint, target: Endpoint, on_copied: OnCopied) -> None:
        (transfer.link_or_copy if self.moving else transfer.copy)(source, target, on_copied)

    def _send_index(self, file: File) -> None:
        self._send(partial(transfer.copy_version, self._versions[file.source]), file)

    def _send(self, how: Callable[..., object], file: File, stop: Endpoint | None = None) -> None:
        source, target, left = file

        def count(done: int) -> None:
            nonlocal left
            left -= done
            self._on_copied(done)

        send = partial(how, source, stop or target, count)
        try:
            send()
        except NotFoundError:
            if not (self.creates_parents and source[0].find(source[1].path)):
                raise
            change("recursively_create_dir", target[0], target[1].parent)
            send()
        finally:
            self._on_copied(max(left, 0))
        self.on_arrived(file)

    def _delete_sources(self, files: list[File]) -> None:
        """Deletes the indexes first, so that none is left to name a file that is gone."""

        def delete(source: Endpoint) -> None:
            if source in self._versions:
                transfer.delete_version(source, self._versions[source])
                return
            with suppress(NotFoundError):
                change("delete_file", *source)

        ranks: dict[tuple[int, ...], list[Endpoint]] = defaultdict(list)
        targets = {file.target for file in files}
        for source, target, _ in files:
            if source not in targets:
                ranks[max(sending_order(source[1]), sending_order(target[1]))].append(source)
        for source in self._unsent:
            ranks[sending_order(source[1])].append(source)
        for rank in sorted(ranks, reverse=True):
            if not self._each(delete, ranks[rank]):
                return

    def _each_file(self, work: Callable[[File], object], files: Sequence[File]) -> bool:
        return self._each(work, files, lambda file: file.size)

    def _each(
        self,
        work: Callable[[T], object],
        items: Sequence[T],
        size: Callable[[T], int] = lambda item: 0,
    ) -> bool:
        """Gives False if any item failed and `guard` swallowed the error."""

        def attempt(item: T) -> bool:
            with self.guard():
                work(item)
                return True
            self._failed = True
            return False

        return all(each_by_size(attempt, items, size) if self._parallel else [*map(attempt, items)])


def each_by_size(work: Callable[[T], R], items: Sequence[T], size: Callable[[T], int]) -> list[R]:
    """Small files go several at once. A large one is parallel in itself, and takes the budget."""
    small = [partial(work, item) for item in items if size(item) <= REQUEST_BYTES]
    done = runtime.workers.run_all(small, _SMALL_FILES_AT_ONCE)
    return done + [work(item) for item in items if size(item) > REQUEST_BYTES]


def in_sending_order(items: Iterable[T], location: Callable[[T], Location]) -> list[list[T]]:
    """Groups files so that none names one of its own group or of a later one."""
    ranks = defaultdict(list)
    for item in items:
        ranks[sending_order(location(item))].append(item)
    return [ranks[rank] for rank in sorted(ranks)]


def is_within(inner: Location, outer: Location, backend: Backend | None = None) -> bool:
    """Whether `inner` is `outer` or lies inside it, also by way of a local link."""
    if inner.scheme != outer.scheme:
        return False
    backend = backend or runtime.backend(outer.scheme)
    while not backend.is_same_path(*(it.path.rstrip("/") or "/" for it in (inner, outer))):
        if inner.scheme == LOCAL:  # A link's parents are those of the path that it leads to.
            inner = Location(LOCAL, os.path.realpath(inner.path))
        if inner.parent == inner:
            return False
        if not transfer.holds_files((backend, inner := inner.parent)):
            return not outer.name
    return True


def is_link(backend: Backend, folder: Location) -> bool:
    """A link to a folder is listed as a file in its parent."""
    listed = backend.capabilities.real_directories and scan(backend, folder.parent).get(folder.name)
    return isinstance(listed, FileStat) and not listed.is_directory


def _rename_on_disk(*ends: Endpoint) -> bool:
    """Moves a folder in one step. Gives False unless one local disk can do that."""
    (_, source), (_, target) = ends
    if not source.scheme == target.scheme == LOCAL:
        return False
    try:
        with keeping_manifests(ends):
            os.rename(source.path.rstrip("/"), target.path.rstrip("/"))
    except Error:
        raise
    except OSError as cause:
        if cause.errno in _CANNOT_RENAME_FOLDER:
            return False
        raise as_error(cause, f"{source} -> {target}") from cause
    return True


def _create_folder(backend: Backend, folder: Location, *, stays_empty: bool) -> None:
    if backend.supports("create_dir") and (backend.capabilities.real_directories or stays_empty):
        with suppress(AlreadyExistsError):
            change("create_dir", backend, folder)
            return
    found = backend.find(folder.path)
    if found is not None and not found.is_directory:
        raise FailedPreconditionError("is a file, and a folder cannot replace it", url=str(folder))
