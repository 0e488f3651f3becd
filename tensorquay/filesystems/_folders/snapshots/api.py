"""Takes a snapshot, for `tq.snapshot`, the command and runs."""

import errno
import os
import tempfile
from dataclasses import replace
from typing import TYPE_CHECKING

from tensorquay.filesystems._core.caches import snapshot_folder
from tensorquay.filesystems._core.runtime import Options, runtime
from tensorquay.filesystems._folders.selection import Selection
from tensorquay.filesystems._folders.standalone import OpenStep
from tensorquay.plugin_api._error_mapping import as_error
from tensorquay.plugin_api._errors import Error, FailedPreconditionError
from tensorquay.plugin_api._location import Url

if TYPE_CHECKING:
    from tensorquay.cache._disk.folder import DiskFolder
    from tensorquay.filesystems._folders.snapshots.maker import Progress

_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)


def cache_for_steps(scheme: str) -> "DiskFolder | None":
    """A job must save and resume in a container whose home folder is read-only too."""
    disk = snapshot_folder(settings := runtime.settings.cache_for(scheme))
    if disk is not None and not settings.disk_dir:
        try:
            disk.prepare()
        except OSError:
            return snapshot_folder(replace(settings, disk_dir=tempfile.gettempdir()))
    return disk


def take(
    url: Url,
    selection: Selection,
    open_step: OpenStep,
    storage_options: Options = None,
    *,
    lease: float = 0,
    progress: "Progress | None" = None,
    series: str | None = None,
) -> str:
    """`lease` keeps it for so many seconds, in case this process ends before its user starts.

    A `series` names a run, of whose snapshots this process holds only the last few.
    """
    source = runtime.resolve(url, storage_options)
    scheme = source[1].scheme
    disk = (
        cache_for_steps(scheme) if series else snapshot_folder(runtime.settings.cache_for(scheme))
    )
    if disk is None:
        raise FailedPreconditionError(
            "snapshots need POSIX file locks, which this system lacks; "
            "use tq.sync to copy the folder to a place of your own",
            url=str(source[1]),
        )
    from tensorquay.filesystems._folders.snapshots.maker import SnapshotMaker

    try:
        disk.prepare()
        return SnapshotMaker(source, selection, open_step, disk, lease, progress, series).run()
    except Error as error:
        error.url = error.url or str(source[1])
        raise
    except OSError as cause:
        is_link = cause.errno == errno.EPERM and cause.filename2 is not None
        if is_link or cause.errno in _UNSUPPORTED:
            raise FailedPreconditionError(
                f"snapshots need file locks and hard links, and this folder refuses them "
                f"({os.strerror(cause.errno or 0)}); set cache.disk_dir to a local disk",
                url=disk.path,
            ) from cause
        raise as_error(cause, disk.path) from cause
