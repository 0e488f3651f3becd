"""Makes one folder a mirror of another, under the protection of a manifest."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from tensorquay.filesystems._core.cancellation import run_cleanup
from tensorquay.filesystems._core.temporary import replaced_by
from tensorquay.filesystems._folders import manifest, transfer
from tensorquay.filesystems._folders.checkpoint_names import STEP_FOLDER
from tensorquay.filesystems._folders.contents import Contents, inside, survey
from tensorquay.filesystems._folders.file_checksum import FileChecksum
from tensorquay.filesystems._folders.listing import change
from tensorquay.filesystems._folders.manifest import Entry, Manifest, folders_above, stamp_of
from tensorquay.filesystems._folders.selection import Selection
from tensorquay.filesystems._folders.standalone import OpenStep, describe_standalone
from tensorquay.filesystems._folders.sync_marks import Marks, OvertakenError, entries_below, is_same
from tensorquay.filesystems._folders.sync_plan import Meter, SyncPlan
from tensorquay.filesystems._folders.transfer import Endpoint, File
from tensorquay.filesystems._folders.trees import Transfer, in_sending_order, is_within
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._copying import OnCopied, append_windows
from tensorquay.plugin_api._location import LOCAL

_MOST_ROUNDS = 3


@dataclass(frozen=True, kw_only=True)
class SyncReport:
    """What a sync did, or would do. Each list holds sorted paths, relative to the folders."""

    copied: list[str]
    skipped: list[str]
    """The files that the target had already."""
    deleted: list[str]
    copied_bytes: int
    revision: str | None
    """The commit on the Hub that the files come from."""


def sync_folders(
    source: Endpoint,
    target: Endpoint,
    selection: Selection,
    meter: Meter,
    open_step: OpenStep,
    *,
    delete: bool = False,
    dry_run: bool = False,
) -> SyncReport:
    """Starts again if either folder changes meanwhile, and then sends only what still differs."""
    if not target[0].supports("new_writable_file"):
        problem = f"the '{target[1].scheme}' scheme is read-only: it has no new_writable_file"
        raise errors.UnimplementedError(problem, url=str(target[1]))
    if source[0] is target[0] and (
        is_within(source[1], target[1], source[0]) or is_within(target[1], source[1], source[0])
    ):
        raise _overlap(source, target)
    copied: set[str] = set()
    deleted: set[str] = set()
    for rounds_left in reversed(range(_MOST_ROUNDS)):
        try:
            contents = describe_standalone(source, selection, open_step)
            _require_files(contents, selection, delete)
            plan = SyncPlan(contents, target, selection, delete)
            plan.decide(meter)
            _require_steps_to_stay(plan)
            if dry_run:
                copied, deleted = set(plan.to_copy), set(plan.to_delete)
            else:
                _Round(plan, copied, deleted).run(meter)
            break
        except OvertakenError as error:
            raise errors.AbortedError(error.args[0], url=error.url) from None
        except errors.AbortedError as error:
            if not rounds_left:
                raise errors.AbortedError(
                    f"it kept changing through {_MOST_ROUNDS} tries to sync; try again when "
                    "nothing writes to it, or exclude it",
                    url=error.url,
                ) from error
    files = contents.files
    return SyncReport(
        copied=sorted(copied & files.keys()),
        skipped=sorted(files.keys() - copied),
        deleted=sorted(deleted - files.keys()),
        copied_bytes=sum(files[name].stat.size for name in copied & files.keys()),
        revision=contents.revision,
    )


class _Round:
    """Carries out one plan, and adds to `copied` and `deleted` as it goes."""

    def __init__(self, plan: SyncPlan, copied: set[str], deleted: set[str]) -> None:
        self._plan, self._source, self._target = plan, plan.source, plan.target
        self._copied, self._deleted = copied, deleted
        self._changes = [*plan.to_copy, *plan.to_delete]
        pending = {*self._changes, *plan.pending}
        both = (*plan.source.manifests.items(), *plan.manifests.items())
        steps = {prefix for prefix, it in both if it.step is not None}
        self._marks = Marks(
            plan.target, plan.manifests, plan.entries, pending, plan.withdrawn, steps
        )
        self._names = {inside(plan.target, name): name for name in plan.to_copy}

    def run(self, meter: Meter) -> None:
        plan, marks = self._plan, self._marks
        if not self._changes and self._only_renew_manifests():
            return
        prefixes = {prefix for name in self._changes for prefix in folders_above(name)}
        # A file may stand where a folder is to be, and then that folder is marked later.
        files_in_the_way = {name + "/" for name in plan.in_the_way if name in plan.present}
        self._require_manifest_as_planned("")
        try:
            marks.mark(it for it in prefixes if files_in_the_way.isdisjoint(folders_above(it)))
            self._require_apart()
            self._delete_leftovers()
            self._clear_the_way()
            marks.mark(prefix for name in plan.to_copy for prefix in folders_above(name))
            sizes = {name: self._source.files[name].stat.size for name in plan.to_copy}
            files = [File(self._source.file(n), end, sizes[n]) for end, n in self._names.items()]
            meter.expect(sum(sizes.values()))
            Transfer(moving=False, files=files).send_each(self._send, meter.advance)
            self._source.require_unchanged()
            self._delete(set(plan.to_delete).difference(plan.in_the_way))
            self._require_intact()
            marks.finish(self._wanted_manifests())
        except BaseException as error:
            if not isinstance(error, (*errors.TRANSIENT, OvertakenError)):
                run_cleanup(marks.give_up)
            if isinstance(error, errors.NotFoundError):  # Another sync deletes temporary files.
                marks.require_ownership()
            raise
        self._remove_emptied_folders()

    def _only_renew_manifests(self) -> bool:
        """With no file to change, readers need not be kept out. False if they must be after all."""
        old, wanted = self._plan.manifests, self._wanted_manifests()
        is_marked = any(it.is_unfinished and it is not wanted.get(p) for p, it in old.items())
        if is_marked or old.keys() - wanted.keys():
            return False
        if "" not in old and not self._plan.tree:  # The folder has to be made.
            return False
        self._source.require_unchanged()
        for prefix in sorted(wanted, reverse=True):
            if not is_same(old.get(prefix), wanted[prefix]) or self._has_coarse_times():
                self._require_manifest_as_planned(prefix)
                manifest.write(inside(self._target, prefix), wanted[prefix])
        return True

    def _require_manifest_as_planned(self, prefix: str) -> None:
        """Another sync may have finished while the folders were being compared."""
        folder, planned = inside(self._target, prefix), self._plan.manifests.get(prefix)
        if not (planned and planned.is_unfinished) and manifest.read_if_allowed(folder) != planned:
            raise transfer.changed_meanwhile(folder[1])

    def _has_coarse_times(self) -> bool:
        """Whether a file is as new as the manifest, so that each sync would read it again."""
        present = self._plan.present
        top = present.get(manifest.NAME)
        if top is None or top.version is not None or top.mtime_ns is None:
            return False
        times = (present[name].mtime_ns or 0 for name in self._source.files)
        return max(times, default=0) >= top.mtime_ns

    def _wanted_manifests(self) -> dict[str, Manifest]:
        """A folder inside keeps a manifest of its own if it has one at either end."""
        plan, source = self._plan, self._source
        kept = [p for p, it in plan.manifests.items() if not (it.is_unfinished or plan.delete)]
        changed = {prefix for name in self._changes for prefix in folders_above(name)}
        wanted, own_steps = {}, _own_steps(plan)
        below = entries_below(self._marks.entries, {"", *source.manifests, *kept})
        for prefix, files in below.items():
            is_own = prefix in own_steps or (prefix and prefix not in source.manifests)
            if is_own and prefix not in changed:
                old = plan.manifests[prefix]
                is_true = (old.files, old.withdrawn) == (files, self._marks.withdrawn_below(prefix))
                if is_true or old.step is not None:  # A damaged step must stay a damaged step.
                    wanted[prefix] = old
                    continue
            if files or not prefix:
                revision = source.manifests[prefix].revision if prefix in source.manifests else None
                wanted[prefix] = Manifest(
                    files=files,
                    withdrawn=self._marks.withdrawn_below(prefix),
                    source=str(source.file(prefix)[1]),
                    revision=revision or source.revision,
                    place=manifest.place_of(inside(self._target, prefix)),
                )
                if prefix in source.manifests:
                    wanted[prefix] = _as_step(wanted[prefix], source.manifests[prefix])
        # Without its mark, an index among a step's files would make it look committed.
        arriving = {prefix for name in source.files for prefix in folders_above(name)}
        deleted = set(plan.to_delete)
        for prefix in plan.unfinished_steps - arriving:
            staying = (n for n in plan.present if manifest.is_content(n) and n not in deleted)
            if any(name.startswith(prefix) for name in staying):
                wanted[prefix] = plan.manifests[prefix]
        return wanted

    def _require_apart(self) -> None:
        """Two schemes may reach one storage. Then our mark shows in the source."""
        source = self._source
        if source.selection is None or source.folder[0] is self._target[0]:
            return
        try:
            survey(source.folder, source.selection)
        except errors.FailedPreconditionError as error:
            if error.payload.get("attempt") == self._marks.attempt:
                raise _overlap(source.folder, self._target) from None
            raise

    def _send(self, source: Endpoint, target: Endpoint, on_copied: OnCopied) -> None:
        name, location = self._names[target], target[1]
        described = self._source.files[name]
        with self._source.open(name) as file:
            checksum = FileChecksum(file, described.checksum)
            if location.scheme == LOCAL and os.path.islink(location.path):
                self._delete_file(name)  # A write would follow the link out of the folder.
            with transfer.open_sized(target, file.size) as writer:
                append_windows(checksum.windows(), writer, on_copied)
                with self._marks.changing(name):
                    writer.close()
                    stat = transfer.version_of(target)
        self._copied.add(name)
        self._marks.add(name, Entry(file.size, checksum.finish(), stamp_of(stat), described.origin))

    def _delete(self, names: Collection[str]) -> None:
        """Deletes indexes first, so that none is left to name a file that is gone."""
        ranks = in_sending_order(names, lambda name: inside(self._target, name)[1])
        for rank in reversed(ranks):
            self._target[0].run_all([partial(self._delete_file, name) for name in rank])
            self._deleted.update(filter(manifest.is_content, rank))

    def _delete_file(self, name: str) -> None:
        with self._marks.changing(name), suppress(errors.NotFoundError):
            change("delete_file", *inside(self._target, name))

    def _delete_leftovers(self) -> None:
        """The temporary files of a killed sync would otherwise take room beside the new ones."""
        plan = self._plan
        ours = {
            (folder, last[:40]) for folder, _, last in (n.rpartition("/") for n in plan.pending)
        }
        for name in plan.present:
            folder, _, last = name.rpartition("/")
            if (final := replaced_by(last)) and (final == manifest.NAME or (folder, final) in ours):
                with suppress(errors.NotFoundError, errors.PermissionDeniedError):
                    change("delete_file", *inside(self._target, name))

    def _clear_the_way(self) -> None:
        plan = self._plan
        self._delete([n for n in plan.in_the_way if n in plan.present and manifest.is_content(n)])
        for name in reversed(plan.in_the_way):
            if name in self._source.files:
                with self._marks.changing(name), suppress(errors.NotFoundError):
                    change("delete_recursively", *inside(self._target, name))

    def _require_intact(self) -> None:
        """Another writer may have changed a file since it was compared or copied."""
        plan, now = self._plan, self._plan.list_target()
        for name in now.keys() - plan.tree.keys() - self._source.files.keys():
            if plan.is_surplus(name) and not now[name].is_directory:
                raise transfer.changed_meanwhile(inside(self._target, name)[1])
        for name in self._source.files:
            entry, (backend, location) = self._marks.entries[name], inside(self._target, name)
            # A listing may spell a version otherwise than opening does.
            if name not in now or (
                entry.stamp != stamp_of(now[name])
                and entry.stamp != stamp_of(transfer.version_of((backend, location)))
            ):
                raise transfer.changed_meanwhile(location)

    def _remove_emptied_folders(self) -> None:
        kept = {prefix for name in self._source.files for prefix in folders_above(name)}
        gone = [*self._plan.to_delete, *self._plan.pending]
        emptied = {prefix for name in gone for prefix in folders_above(name)}
        for prefix in sorted(emptied - kept - {""}, reverse=True):
            with suppress(errors.Error):  # It stays if it holds something.
                change("delete_dir", *inside(self._target, prefix))


def _own_steps(plan: SyncPlan) -> set[str]:
    """The prefixes of the target's folder steps where the source has none."""

    def steps(manifests: Mapping[str, Manifest]) -> set[str]:
        return {p for p, it in manifests.items() if it.step is not None and not it.is_part_of_step}

    only_here = steps(plan.manifests) - steps(plan.source.manifests)
    return {it for it in only_here if STEP_FOLDER.fullmatch(inside(plan.target, it)[1].name)}


def _require_steps_to_stay(plan: SyncPlan) -> None:
    changed = {prefix for name in plan.to_copy for prefix in folders_above(name)}
    if not plan.delete and (lost := _own_steps(plan) & changed):
        raise errors.FailedPreconditionError(
            "this is a step of a run, and would be none after the sync; add files to it with "
            "`tensorquay cp`, or replace it with delete=True (--delete)",
            url=str(inside(plan.target, min(lost))[1]),
        )


def _as_step(copy: Manifest, original: Manifest) -> Manifest:
    """A folder step's copy is a step too if it has all of that step's files. It lists no more."""
    is_whole = not original.withdrawn and all(
        name in copy.files and copy.files[name].checksum == entry.checksum
        for name, entry in original.files.items()
    )
    if original.step is None:
        return copy
    if not is_whole:  # Without this key, an index among the files would make them a tensor step.
        return replace(copy, step={"partial": True})
    files = {name: copy.files[name] for name in original.files}
    return replace(copy, files=files, withdrawn=frozenset(), step=original.step)


def _require_files(contents: Contents, selection: Selection, delete: bool) -> None:
    url = str(contents.folder[1])
    if not contents.files and selection.include:
        raise errors.NotFoundError(f"no file matches {list(selection.include)!r:.300}", url=url)
    if not contents.files and delete:  # It may be a disk that is not mounted.
        raise errors.FailedPreconditionError(
            "the source has no file to sync, so nothing was deleted; `rm -r` empties a folder",
            url=url,
        )


def _overlap(source: Endpoint, target: Endpoint) -> errors.Error:
    return errors.InvalidArgumentError(
        f"a folder cannot be synced with itself, or with one inside or around it ({target[1]})",
        url=str(source[1]),
    )
