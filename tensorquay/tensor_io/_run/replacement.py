"""Saves a step number again, where one write cannot switch from the old step to the new.

A folder step's files have the user's names, so the new ones cannot lie beside the old. The old
step is therefore copied to `step-N.old`, where readers find it until the new one is committed.
"""

from contextlib import nullcontext, suppress

from tensorquay.filesystems._core.survey import around, surveyed
from tensorquay.filesystems._folders import manifest, transfer
from tensorquay.filesystems._folders.checkpoint_names import OUR_SHARD, marks_checkpoint
from tensorquay.filesystems._folders.contents import UNLISTABLE, inside
from tensorquay.filesystems._folders.manifest_upkeep import keeping_manifests
from tensorquay.filesystems._folders.trees import each_by_size
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api import _warnings as warnings
from tensorquay.tensor_io._formats.folder.commit import read_committed
from tensorquay.tensor_io._formats.folder.index import INDEX_NAME, PIECES_INDEX_NAME
from tensorquay.tensor_io._ranks.coordinator import Operation
from tensorquay.tensor_io._run import removal, step_files
from tensorquay.tensor_io._run.shards import Shards
from tensorquay.tensor_io._run.shared_files import SharedFiles
from tensorquay.tensor_io._run.steps import OUTAGES, Run, Step
from tensorquay.tensor_io._write.target import Target


def make_way_for_tensors(
    run: Run, number: int, target: Target, operation: Operation | None, *, incremental: bool
) -> bool:
    """A tensor step replaces one of its own kind by itself, so only another kind has to go.

    Returns whether the step that is being replaced is an incremental one. If nothing has to go,
    it may leave its listing of the folder in `target`, for the writer's check.
    """
    run.refuse_file()
    folder = run.step_folder(number)
    with suppress(*UNLISTABLE, errors.FailedPreconditionError):  # The save reports these itself.
        backend = run.at(folder)[0]
        listings = around(backend, folder, may_be_empty=True)
        children = surveyed(listings, backend.unless_absent, backend.get_children, folder.path)
        names = dict(children or ()).keys()
        if not names & {manifest.NAME, PIECES_INDEX_NAME, *[INDEX_NAME] * incremental}:
            # Other ranks may write here until they join the save, so their writer looks again.
            is_alone = operation is None or operation.world_size == 1
            target.listings.extend(it for it in listings if is_alone and it.keys is not None)
            return False
    files = _files_of(run, number)
    if isinstance(files, Shards if incremental else SharedFiles) or _is_folder_step(run, number):
        with operation.staying_alive() if operation else nullcontext():
            make_way(run, number)
    return isinstance(files, SharedFiles)


def _files_of(run: Run, number: int) -> object:
    try:
        step = run.find_in(run.step_folder(number), number)
        return (contents := step and run.contents(step)) and contents.files
    except OUTAGES:
        raise
    except errors.Error:
        return None


def _is_folder_step(run: Run, number: int) -> bool:
    """An unfinished one counts."""
    try:
        found = step_files.read_manifest(run.at(run.step_folder(number)))
    except OUTAGES:
        raise
    except errors.Error:
        step = run.find_in(run.step_folder(number), number)
        return step is not None and step.is_folder_step
    return found is not None and found[0].step is not None


def make_way(run: Run, number: int) -> None:
    """Leaves nothing of an earlier step or attempt in the step's own folder."""
    folder = run.step_folder(number)
    if (step := run.find_in(folder, number)) is None:
        # A killed save of this number has left its mark, and may have left a copy.
        if removal.discard_unfinished(run, folder):
            run.old_copies.add(number)
    elif isinstance(step.problem, errors.DataLossError):
        removal.delete_committed(run, step, None)
    elif step.problem is not None:
        # Without the right to list, S3 denies a missing index too. One that exists stays as it is.
        if step.is_folder_step or not isinstance(step.problem, errors.PermissionDeniedError):
            raise step.problem
        removal.discard_unfinished(run, folder)
    else:
        if not step.is_folder_step:
            read_committed(step.index_file, run.storage_options)  # It refuses another tool's.
        contents = run.contents(step)
        if contents is not None:
            _copy_aside(run, step, contents.files.names)
        removal.delete_committed(run, step, contents)


def refuse_other_checkpoints(run: Run, number: int) -> None:
    """Files that are not ours stay, and a load of the new step could take them for its own."""
    folder = run.at(run.step_folder(number))
    present = step_files.list_files(folder, ())
    for name in sorted(present):
        if marks_checkpoint(name) and name != manifest.NAME:
            raise errors.FailedPreconditionError(
                f"the folder holds a {name} that belongs to no step of ours, and that a load would "
                "go on taking; remove it, or choose another step",
                url=str(folder[1]),
            )
    # An interrupted tensor save leaves shards that no index will ever name.
    step_files.delete_files(folder, list(filter(OUR_SHARD.fullmatch, present)))


def drop_old_copy(run: Run, number: int) -> None:
    """After the commit."""
    if number in run.old_copies:
        run.old_copies.discard(number)
        try:
            removal.clear(run, run.old_copy(number), number)
        except errors.Error as error:
            warnings.warn(
                f"step {number} is saved, but the step that it replaces could not be deleted "
                f"({error}); `tensorquay gc` removes it",
                stacklevel=2,
            )


def _copy_aside(run: Run, step: Step, names: tuple[str, ...]) -> None:
    """Makes hard links on a local disk, and has a store copy within itself."""
    source, target = run.at(step.folder), run.at(run.old_copy(step.number))
    removal.clear(run, target[1], step.number)
    run.old_copies.add(step.number)

    def copy(name: str) -> None:
        transfer.link_or_copy(inside(source, name), inside(target, name), lambda count: None)

    # A damaged step is copied as it is.
    stats = step_files.list_files(source, names)
    present = [name for name in names if name in stats]
    needed = [step.index_file.name, *present]
    # `gc` may take the copy, and its folder, for a leftover while it is being made.
    with suppress(errors.NotFoundError), keeping_manifests([target], are_folders=True):
        if step.manifest is not None:
            step_files.mark(target, names)
        step_files.make_folders(target, needed)
        each_by_size(copy, present, lambda name: stats[name].size)
        if step.manifest is None:
            copy(step.index_file.name)
        else:
            manifest.write(target, step.manifest)
    is_whole = step_files.list_files(target, needed).keys() >= set(needed)
    if not (is_whole and run.find_in(target[1], step.number)):
        with keeping_manifests([target], are_folders=True, deleting=True):
            step_files.discard(target, {*filter(manifest.is_content, needed)})
        raise errors.AbortedError(
            f"the copy of step {step.number} was deleted as it was made, as by `tensorquay gc`, "
            "so the step was not replaced",
            url=str(target[1]),
        )
