"""The local folder that `run.folder` hands out, and the removal of those that kills have left.

PARENT/HOST-RANDOM/lock     locked for as long as the process that made it lives
PARENT/HOST-RANDOM/files/   what the user is given
"""

import os
import platform
import re
import shutil
import stat as modes
import sys
import tempfile
import time
from contextlib import suppress
from typing import NamedTuple

from tensorquay.filesystems._core.temporary import is_temporary_name
from tensorquay.filesystems._folders import manifest
from tensorquay.filesystems._folders.snapshots.api import cache_for_steps
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._error_mapping import as_error

_NAME = re.compile(r"([0-9a-f]{16})-[0-9a-f]{16}")
_WITHIN = ".tensorquay-staging"
# A network disk may keep each host's locks apart, so another host's folder is judged by age too.
_OTHER_HOSTS_SECONDS = 24 * 3600


class LocalFile(NamedTuple):
    path: str
    size: int
    mtime_ns: int


class LocalFolder:
    """It lies in the cache's folder, which is meant for large files, or else `within` another."""

    def __init__(self, scheme: str, within: str | None = None) -> None:
        self._pid, self._lock, self._is_within = os.getpid(), -1, within is not None
        try:
            self._top = self._create(scheme, within)
            os.mkdir(path := os.path.join(self._top, "files"))
        except OSError as cause:
            error = as_error(cause, cause.filename)
            error.add_note("A step's files are first written here; cache.disk_dir sets the place.")
            raise error from cause
        self.path = path

    def files(self) -> dict[str, LocalFile]:
        """By relative path. Manifests are left out."""

        def fail(cause: OSError) -> None:
            raise cause

        found = {}
        try:
            for folder, folders, names in os.walk(self.path, onerror=fail):
                links = [name for name in folders if os.path.islink(os.path.join(folder, name))]
                for path in (os.path.join(folder, name) for name in (*names, *links)):
                    name = os.path.relpath(path, self.path).replace(os.sep, "/")
                    if not manifest.is_manifest(name):
                        found[name] = _describe(path, name)
        except errors.Error:
            raise
        except FileNotFoundError as cause:
            raise still_written(os.path.basename(cause.filename), cause.filename) from cause
        except OSError as cause:
            raise as_error(cause, cause.filename) from cause
        return found

    def remove(self) -> None:
        if self._pid != os.getpid():  # A fork that leaves the block must not take the files along.
            return
        lock, self._lock = self._lock, -1
        _remove_tree(self._top)
        if lock >= 0:
            os.close(lock)
        if self._is_within:
            with suppress(OSError):
                os.rmdir(os.path.dirname(self._top))

    def _create(self, scheme: str, within: str | None) -> str:
        if within is not None:
            return self._create_in(os.path.join(os.path.abspath(within), _WITHIN))
        if (disk := cache_for_steps(scheme)) is None:
            return tempfile.mkdtemp(prefix="tensorquay-")
        disk.prepare()
        return self._create_in(os.path.join(os.path.abspath(disk.path), "staging"))

    def _create_in(self, parent: str) -> str:
        host = manifest.digest_of(platform.node())
        while True:
            top = os.path.join(parent, f"{host}-{os.urandom(8).hex()}")
            # Another process may remove the parent, or this folder before it is locked.
            with suppress(FileNotFoundError, BlockingIOError):
                os.makedirs(top, 0o700)
                self._lock = _lock(top)
                break
            os.makedirs(parent, exist_ok=True)  # If the fault lasts, this raises it.
        _sweep(parent, host)
        return top


def still_written(name: str, path: str) -> errors.AbortedError:
    """It is no NotFoundError, which a script would take for a missing checkpoint."""
    return errors.AbortedError(
        f"{name!r} was written, changed or deleted after the block had ended, so the step was not "
        "committed; close every file and wait for every background save within the block",
        url=path,
    )


def _describe(path: str, name: str) -> LocalFile:
    if is_temporary_name(os.path.basename(path)) or not os.path.lexists(path):
        raise still_written(name, path)
    try:
        name.encode()
    except UnicodeEncodeError:
        raise errors.InvalidArgumentError(f"the name {name!a} is not valid Unicode") from None
    if not os.path.isfile(path):
        raise errors.FailedPreconditionError(
            f"{name!r} is a link to a folder, a broken link or a special file, which a step "
            "cannot hold; copy its contents instead"
        )
    status = os.stat(path)
    return LocalFile(path, status.st_size, status.st_mtime_ns)


def _lock(top: str, *, insist: bool = False) -> int:
    """Raises BlockingIOError if a process has the lock. Gives -1 where there are no locks."""
    descriptor = os.open(path := os.path.join(top, "lock"), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        if sys.platform == "win32":
            raise OSError("no locks")
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.stat(path)
    except OSError as error:
        os.close(descriptor)
        if insist or isinstance(error, BlockingIOError | FileNotFoundError):
            raise
        return -1
    return descriptor


def _sweep(parent: str, host: str) -> None:
    for name in os.listdir(parent):
        top = os.path.join(parent, name)
        with suppress(OSError):
            status, match = os.lstat(top), _NAME.fullmatch(name)
            is_old = status.st_mtime < time.time() - _OTHER_HOSTS_SECONDS
            if match and modes.S_ISDIR(status.st_mode) and (match[1] == host or is_old):
                lock = _lock(top, insist=True)
                try:
                    _remove_tree(top)
                finally:
                    os.close(lock)


def _remove_tree(top: str) -> None:
    """A copy of a snapshot has read-only folders. What cannot go is left for the next sweep."""
    for folder, folders, _ in os.walk(top):
        for path in (os.path.join(folder, name) for name in folders):
            if not os.path.islink(path):
                with suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(top, ignore_errors=True)
