"""Deletes steps so that a kill leaves a whole step or none, and nothing that `gc` cannot find."""

from contextlib import suppress

from tensorquay.filesystems._folders import manifest
from tensorquay.filesystems._folders.checkpoint_names import OUR_SHARD
from tensorquay.filesystems._folders.manifest_upkeep import keeping_manifests
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.folder.commit import delete_files
from tensorquay.tensor_io._run import step_files
from tensorquay.tensor_io._run.steps import Contents, Run, Step


def delete_step(run: Run, step: Step, contents: Contents) -> list[errors.Error]:
    """Deletes a step unless it was saved again since it was judged. Returns the failures."""
    if step.is_folder_step or step.number in run.old_copies:
        return _delete_step(run, step, contents)
    return run.looking_into(step.folder, _delete_step, run, step, contents)


def _delete_step(run: Run, step: Step, contents: Contents) -> list[errors.Error]:
    if not step.is_still(now := run.find(step.number)):
        return [now.problem] if now and now.problem else []
    try:
        if step.number in run.old_copies and step.folder != run.old_copy(step.number):
            clear(run, run.old_copy(step.number), step.number)  # Or it would become the step.
        delete_committed(run, step, contents)
    except errors.Error as error:
        return [error]
    return []


def clear(run: Run, folder: Location, number: int) -> None:
    """Deletes the step in a folder, or what is left of an unfinished folder step."""
    if (step := run.find_in(folder, number)) is None:
        discard_unfinished(run, folder)
    elif not isinstance(step.problem, errors.PermissionDeniedError):
        contents = None if step.problem else run.contents(step)
        if contents or step.problem or step.is_still(run.find_in(folder, number)):
            delete_committed(run, step, contents)
        else:  # Another writer has replaced it, and the shards here are that one's.
            clear(run, folder, number)


def delete_committed(run: Run, step: Step, contents: Contents | None) -> None:
    """Without `contents`, the files are told by their names."""
    run.forget(step.number)
    if step.is_folder_step:
        _delete_folder_step(run, step)
        return
    folder = run.at(step.folder)
    if contents is not None:
        shards = list(contents.files.names)
    else:
        shards = list(filter(OUR_SHARD.fullmatch, step_files.list_files(folder)))
    groups = [step.index_file.name], shards  # The index goes first, so no step lacks a shard.
    files = [run.at(step.folder.child(name)) for names in groups for name in names]
    with keeping_manifests(files, deleting=True):
        for names in groups:
            if failures := delete_files(step.folder, names, run.storage_options):
                raise failures[0]
    step_files.delete_if_empty(folder)  # It stays if it holds someone's files.


def discard_unfinished(run: Run, folder: Location, *, only_if_deleting: bool = False) -> bool:
    """False if the folder holds no unfinished folder step, nor a copy of a part of one."""
    found, _ = step_files.read_manifest(at := run.at(folder)) or (None, None)
    if found is None or not found.is_part_of_step:
        return False
    if (found.step or {}).get("deleting") or not only_if_deleting:
        with keeping_manifests([at], are_folders=True, deleting=True):
            step_files.discard(at, step_files.owned_by(found))
    return True


def resume_deletion(run: Run, number: int) -> list[errors.Error]:
    """Finishes a deletion that was cut short. An upload may still be running, so that stays."""
    try:
        discard_unfinished(run, run.step_folder(number), only_if_deleting=True)
    except errors.Error as error:
        return [error]
    return []


def _delete_folder_step(run: Run, step: Step) -> None:
    folder, found = run.at(step.folder), step.manifest
    if found is not None:
        owned = step_files.owned_by(found)
    else:
        owned = set(filter(manifest.is_content, step_files.list_files(folder)))
    with keeping_manifests([folder], are_folders=True, deleting=True):
        step_files.mark(folder, owned, deleting=True)
        try:
            step_files.discard(folder, owned)
        except (errors.PermissionDeniedError, errors.UnimplementedError):
            with suppress(errors.Error):  # A step that may not be deleted stays a step.
                if found is not None and step_files.ListedFiles(folder, found).are_whole():
                    manifest.write(folder, found)
            raise
