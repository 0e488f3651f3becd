"""Reads one step of either kind: as a state, as a local folder, or only to check it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tensorquay.filesystems._core.runtime import Options, runtime
from tensorquay.filesystems._folders.checkpoint_names import OUR_SHARD
from tensorquay.filesystems._folders.manifest import digest_of
from tensorquay.filesystems._folders.mirror_check import check_mirror
from tensorquay.filesystems._folders.selection import Exactly, Selection
from tensorquay.filesystems._folders.snapshots.api import take
from tensorquay.plugin_api import _errors as errors
from tensorquay.tensor_io._model.progress import Progress
from tensorquay.tensor_io._ranks.coordinator import Coordinator, Operation, failing_together
from tensorquay.tensor_io._read.checkpoint import open_checkpoint
from tensorquay.tensor_io._run import step_files
from tensorquay.tensor_io._run.incremental.plain import open_step
from tensorquay.tensor_io._run.shared_files import SharedFiles
from tensorquay.tensor_io._run.steps import OUTAGES, Run, Step

PASSING = (*OUTAGES, errors.AbortedError)


def load_step(
    run: Run, coordinator: Coordinator | None, load: Callable[[str], Any], step: Step
) -> Any:
    if not step.is_folder_step:
        runtime.forget(run.at(step.folder)[0], step.index_file.path)
        with _noticing_replacement(run, step, errors.NotFoundError):
            return load(step.index_file.url)
    # Its files keep their names when it is saved again, so any error may be due to that.
    with failing_together(coordinator), _noticing_replacement(run, step, errors.Error):
        files = _listed_files(run, step)
        for name in files.names:
            runtime.forget(run.at(step.folder)[0], step.folder.child(name).path)
        files.require_whole()
        try:
            open_checkpoint(step.folder.url, storage_options=run.storage_options).close()
        except (errors.NotFoundError, errors.InvalidArgumentError) as cause:
            raise errors.FailedPreconditionError(
                f"step {step.number} is a folder of files, which snapshot({step.number}) gives; "
                f"load() cannot take it for a state ({cause.args[0]})",
                url=str(step.folder),
            ) from cause
    with _noticing_replacement(run, step, errors.Error):
        return load(step.folder.url)


def snapshot_step(run: Run, coordinator: Coordinator | None, step: Step) -> str:
    """Returns once every rank has its copy."""
    with Operation(coordinator) as operation:
        progress = Progress(lambda done, total: operation.note_progress())
        with _noticing_replacement(run, step, errors.Error):
            # Only rank 0 has seen a tensor step's index.
            step = step if step.is_folder_step else _found_again(run, step)
            chosen = _files_to_copy(run, step)
            url, options, series = step.folder.url, run.storage_options, run.folder.url.rstrip("/")
            path = take(url, chosen, open_step, options, progress=progress, series=series)
            # An incremental step's bytes were checked as its files were made.
            if isinstance(chosen, Exactly) and not step.is_folder_step:
                _verify_copy(step, path, progress)
        # Otherwise these names may have chosen a part of a newer step.
        if not step.is_still(run.find_in(step.folder, step.number)):
            raise _replaced(step)
        _require_one_version(operation, step, set(os.listdir(path)))
    return path


def problem_with(
    run: Run, step: Step, operation: Operation, *, in_full: bool
) -> errors.Error | None:
    """Why a step cannot be read. An outage is raised, since it says nothing of the step."""
    progress = Progress(lambda done, total: operation.note_progress())
    try:
        if not step.is_folder_step:
            _check_tensors(step.index_file.url, run.storage_options, progress if in_full else None)
            return None
        _listed_files(run, step).require_whole()
        if in_full and (findings := check_mirror(run.at(step.folder), progress)):
            return next(iter(findings.problems), None)
    except PASSING:
        raise
    except errors.Error as error:
        return error
    return None


def _listed_files(run: Run, step: Step) -> step_files.ListedFiles:
    if step.problem is not None:
        raise step.problem
    assert step.manifest is not None
    return step_files.ListedFiles(run.at(step.folder), step.manifest)


def _found_again(run: Run, step: Step) -> Step:
    if (now := run.find_in(step.folder, step.number)) is None or now.index_file != step.index_file:
        raise _replaced(step)
    return now


def _require_one_version(operation: Operation, step: Step, names: set[str]) -> None:
    """A tensor step's shards have new names at each save, and a folder step a new attempt."""
    version = digest_of(step.attempt, sorted(filter(OUR_SHARD.fullmatch, names))).encode()
    if operation.rank == 0:
        operation.set("version", version)
    if operation.get("version", 0) != version:
        raise _replaced(step)
    operation.barrier()


def _files_to_copy(run: Run, step: Step) -> Selection:
    """Leaves out what other attempts have left in the folder."""
    if step.is_folder_step:
        (files := _listed_files(run, step)).require_whole()
        return Exactly(files.names)
    contents = run.contents(step)
    shards = set(contents.files.names if contents else ())
    present = step_files.list_files(run.at(step.folder), [step.index_file.name, *shards])
    leftovers = set(filter(OUR_SHARD.fullmatch, present)) - shards
    if contents and isinstance(contents.files, SharedFiles):
        return Selection(exclude=leftovers)  # The copy's shards and index have other names.
    return Exactly(set(present) - leftovers)


def _check_tensors(index: str, options: Options, progress: Progress | None) -> None:
    try:
        with open_checkpoint(index, storage_options=options) as checkpoint:
            if progress is not None:
                checkpoint.verify(progress=progress.callback)
    except errors.FailedPreconditionError as error:
        if "tensor" not in error.payload:  # A step that only lacks checksums counts as good.
            raise


def _verify_copy(step: Step, path: str, progress: Progress) -> None:
    """A tensor step has no manifest for the snapshot to go by, but checksums of its own."""
    try:
        _check_tensors(f"{path}/{step.index_file.name}", None, progress)
    except errors.DataLossError as damage:
        damage.url = str(step.folder) + str(damage.url or path).removeprefix(path)
        raise


@contextmanager
def _noticing_replacement(run: Run, step: Step, kind: type[errors.Error]) -> Iterator[None]:
    """A training script would take a NotFoundError for "start from scratch"."""
    try:
        yield
    except PASSING:
        raise
    except kind as cause:
        now = run.find_in(step.folder, step.number)
        if now and (now.index_file, now.attempt) == (step.index_file, step.attempt):
            raise
        raise _replaced(step) from cause


def _replaced(step: Step) -> errors.AbortedError:
    problem = f"step {step.number} was deleted or saved again as it was read"
    return errors.AbortedError(problem, url=str(step.index_file))
