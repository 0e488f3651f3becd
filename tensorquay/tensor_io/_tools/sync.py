"""`tq.sync` and `tq.snapshot`."""

from tensorquay import fs
from tensorquay.filesystems._core.runtime import Options
from tensorquay.filesystems._folders.selection import Patterns, Selection
from tensorquay.filesystems._folders.snapshots.api import take
from tensorquay.filesystems._folders.sync import SyncReport, sync_folders
from tensorquay.plugin_api._errors import InvalidArgumentError
from tensorquay.plugin_api._location import Url
from tensorquay.tensor_io._model.progress import ProgressOption, reporting
from tensorquay.tensor_io._run.incremental.plain import open_step


def sync(
    source: Url,
    target: Url,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    delete: bool = False,
    dry_run: bool = False,
    progress: ProgressOption = None,
    storage_options: Options = None,
    target_options: Options = None,
) -> SyncReport:
    """Makes the folder `target` a mirror of `source`, sending only the files that differ.

    The target gets a manifest of its files' checksums. Until the sync has finished, a load of the
    target raises instead of giving parts of two versions, and a rerun finishes it.

    Args:
        include: Glob patterns for paths relative to the folder. By default all files are included.
        exclude: Patterns for files and folders that are neither copied nor deleted.
        delete: Deletes the target's files that the source lacks.
        dry_run: Only reports what would be done.
        progress: True for a bar on a terminal, or a function of the bytes done and in all.
        storage_options: For each side that is not local, unless `target_options` are given.
    """
    for name, flag in (("delete", delete), ("dry_run", dry_run)):
        if not isinstance(flag, bool):  # The string "false" must not delete anything.
            raise InvalidArgumentError(f"{name} must be True or False, not {flag!r}")
    selection = Selection(include, exclude)
    ends = fs._endpoints(source, target, storage_options, target_options)
    with reporting(progress, "sync") as meter:
        return sync_folders(*ends, selection, meter, open_step, delete=delete, dry_run=dry_run)


def snapshot(
    url: Url, *, include: Patterns = None, exclude: Patterns = None, storage_options: Options = None
) -> str:
    """The path of a verified, read-only local copy of one version of a folder.

    It lies in the disk cache, and is not evicted while this process or a fork of it lives.

    Args:
        include: Glob patterns of the files to take, matched against their relative paths.
        exclude: Patterns of files to leave out, even if they are included.
    """
    return take(url, Selection(include, exclude), open_step, storage_options)
