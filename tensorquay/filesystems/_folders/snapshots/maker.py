"""Finds or makes the snapshot of a folder's current version, or in an outage of its last one."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Protocol

from tensorquay.cache._disk.folder import DiskFolder, backoff
from tensorquay.cache._disk.records import Record, Records
from tensorquay.cache._disk.snapshot import Snapshot, kept_of, release
from tensorquay.cache._disk.snapshot_blocks import note_copy
from tensorquay.cache._disk.snapshot_file import SnapshotFile
from tensorquay.config._settings import CacheSettings
from tensorquay.filesystems._core import outage
from tensorquay.filesystems._core.cancellation import check_cancelled
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._folders import manifest
from tensorquay.filesystems._folders.contents import Contents, SourceFile, inside
from tensorquay.filesystems._folders.selection import Selection
from tensorquay.filesystems._folders.snapshots import download as downloads
from tensorquay.filesystems._folders.standalone import OpenStep, describe_standalone
from tensorquay.filesystems._folders.transfer import Endpoint
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api import _warnings as warnings

_MOST_TRIES = 5
_BEAT_SECONDS = 0.1
_FIRST_LOCK = 1 << 60  # The blocks' locks start at twice this.
_REFUSALS = (errors.NotFoundError, errors.PermissionDeniedError, errors.UnauthenticatedError)


class Progress(Protocol):
    def restart(self) -> None: ...
    def expect(self, nbytes: int) -> None: ...
    def advance(self, nbytes: int) -> None: ...


class SnapshotMaker:
    def __init__(
        self,
        source: Endpoint,
        selection: Selection,
        open_step: OpenStep,
        disk: DiskFolder,
        lease: float,
        progress: Progress | None,
        series: str | None,
    ) -> None:
        self._source, self._selection, self._disk = source, selection, disk
        self._backend, self._location = source
        self._open_step = open_step
        self._lease, self._progress, self._series = lease, progress, series
        self._records = Records(disk, "snapshots")
        path = self._backend.call("translate_name", self._location.path).rstrip("/")
        self._place = self._backend.storage, path
        self._last_key = "last", *self._place, sorted(selection.include), sorted(selection.exclude)
        self._locks: list[str] = []
        self._next_beat = 0.0
        self._has_noted_folder = False

    def run(self) -> str:
        may_fall_back = outage.uses_cached(self._backend)
        try:
            if may_fall_back and self._last():
                outage.reach(self._backend, self._ping, has_copy=True)
        except errors.TRANSIENT as error:
            if path := self._fall_back(error):
                return path
        try:
            return self._until_unchanged()
        except errors.TRANSIENT as error:
            if may_fall_back and (path := self._fall_back(error)):
                return path
            raise

    def _until_unchanged(self) -> str:
        for _ in range(_MOST_TRIES - 1):
            with suppress(errors.AbortedError):
                return self._current()
        return self._current()

    def _current(self) -> str:
        with self._noting_refusal():
            contents = describe_standalone(self._source, self._selection, self._open_step)
        seen_ns = time.time_ns()
        if not contents.files:
            self._records.drop(*self._last_key)
            is_chosen = self._selection.include or self._selection.exclude
            problem = "no file matches include and exclude" if is_chosen else "the folder is empty"
            raise errors.NotFoundError(problem, url=str(self._location))
        manifest.check_room(contents.files, self._location)
        listing = {name: (self._key(it), it.stat.size) for name, it in contents.files.items()}
        with Snapshot(self._disk, listing) as snapshot:
            if not snapshot.is_intact():
                # The first lock lets other choices of files from this folder share our download.
                with self._alone(_digest(self._place)), self._alone(snapshot.name):
                    if not snapshot.is_intact():
                        self._fill(snapshot, contents)
            self._replace_blocks(snapshot, contents)
            self._records.put(*self._last_key, value=[snapshot.name, seen_ns])
            return snapshot.keep(self._lease, self._series)

    def _fill(self, snapshot: Snapshot, contents: Contents) -> None:
        missing = downloads.reuse_what_is_on_disk(self._disk.snapshots, snapshot, self._advance)
        if missing:
            self._reserve(snapshot, missing)
        if self._progress is not None:
            self._progress.restart()
            self._progress.expect(sum(file.size for file in missing))
        with self._noting_refusal():
            downloads.download(
                snapshot, missing, contents, self._source, self._advance, beside=self._note_folder
            )
            self._has_noted_folder = True  # Only now, since a download that fails cancels it.
            # Files that all match one finished manifest are one version, whatever came since.
            is_vouched_for = all(file.is_vouched_for for file in contents.files.values())
            if not (is_vouched_for and len(contents.manifests) == 1):
                contents.require_unchanged()
        snapshot.complete()

    def _reserve(self, snapshot: Snapshot, files: list[SnapshotFile]) -> None:
        """Gives up the earlier snapshots of its series, oldest first, only if it must."""
        settings = runtime.settings.cache_for(self._location.scheme)
        limits = settings.disk_max_bytes, settings.disk_min_free
        # A limit that nobody has chosen must not keep a large model from resuming.
        on_top = bool(self._series) and settings.disk_max_bytes == CacheSettings.disk_max_bytes
        earlier = kept_of(self._series)
        for path in earlier:
            with suppress(errors.ResourceExhaustedError):
                snapshot.reserve(files, *limits, on_top=on_top)
                return
            release(self._series, path)
        snapshot.reserve(files, *limits, on_top=on_top)
        if earlier:
            warnings.warn(
                f"two steps do not fit in {self._disk.path}, so the run's previous snapshot was "
                "evicted and its path is no longer valid; see cache.disk_max_bytes and disk_dir",
                RuntimeWarning,
                stacklevel=2,
            )

    def _key(self, file: SourceFile) -> str:
        # A manifest's checksum can be forged, so one bucket's files never stand in for another's.
        bucket = self._place[1].lstrip("/").partition("/")[0]
        content = file.content_id or os.urandom(16).hex()
        return _digest((self._place[0], bucket, content, file.checksum, file.stat.size))

    def _replace_blocks(self, snapshot: Snapshot, contents: Contents) -> None:
        """From now on, reads of the source's files take their blocks from the snapshot."""
        if (last_seen := self._backend.last_seen()) is None:
            return
        # The Hub is read under its commit's name, so nothing was noted under the user's URL.
        is_new, is_renamed = False, contents.folder != self._source
        for file, names in snapshot.names.items():
            for name in names:
                source, stat = inside(self._source, name), contents.files[name].stat
                key = self._backend.identity, self._backend.call("translate_name", source[1].path)
                if stat.version is None or contents.file(name)[0] is not contents.folder[0]:
                    continue  # A file that was made from a step is no copy of a stored one.
                last_seen.note_member(source[1].path, stat.version, snapshot.name)
                if note_copy(self._disk, key, stat.version, file):
                    is_new = True
                    if is_renamed:
                        last_seen.note_result("stat", source[1].path, stat)
                    with closing(downloads.cached_blocks(source, stat)) as blocks:
                        blocks.discard(0, stat.size)
        if is_new:
            self._note_folder()
            if is_renamed:  # List only now: a new listing hides the previous version from `load`.
                with suppress(errors.Error):
                    self._backend.get_children(self._location.path)

    def _note_folder(self) -> None:
        """In an outage, `load` has to know that the URL names a folder and not a file."""
        if self._has_noted_folder or self._backend.last_seen() is None:
            return
        with suppress(errors.Error):
            self._backend.stat(self._location.path)

    def _ping(self) -> None:
        try:
            self._backend.stat(self._location.path)
        except errors.Error as error:  # Any other error is an answer, which `describe` judges.
            if isinstance(error, errors.TRANSIENT):
                raise

    def _last(self) -> Record | None:
        """The last complete snapshot's name, unless the folder has been refused or gone since."""
        if (last := self._records.get(*self._last_key)) is None:
            return None
        name, seen_ns = last.value
        refusal, last_seen = self._records.get("refused", *self._place), self._backend.last_seen()
        if refusal and refusal.seen_ns >= last.seen_ns:
            return None
        if last_seen and last_seen.has_refused_folder(self._location.path, last.seen_ns):
            return None
        return Record(name, seen_ns)

    def _fall_back(self, error: errors.Error) -> str | None:
        last = self._last()
        if last is None or (snapshot := Snapshot.find(self._disk, last.value)) is None:
            return None
        with snapshot:
            if not snapshot.is_intact():
                with self._alone(snapshot.name):
                    snapshots = self._disk.snapshots
                    if downloads.reuse_what_is_on_disk(snapshots, snapshot, self._advance):
                        return None
                    snapshot.complete()
            outage.warn_of_age(self._location, error, last.seen_ns)
            return snapshot.keep(self._lease, self._series)

    @contextmanager
    def _noting_refusal(self) -> Iterator[None]:
        try:
            yield
        except _REFUSALS:
            self._records.drop(*self._last_key)
            self._records.put("refused", *self._place, value=True)  # For other choices of files.
            raise

    @contextmanager
    def _alone(self, name: str) -> Iterator[None]:
        """Waits for whoever has this lock, for as long as they make progress."""
        offset, holder, io = _FIRST_LOCK + int(name[:14], 16), object(), runtime.settings.io
        patience = io.timeout and 2 * io.timeout + (io.retry_deadline or 0)
        pauses, heard, heard_at = backoff(), None, time.monotonic()
        try:
            while not self._disk.try_lock(offset, holder):
                check_cancelled()
                if (beat := Records(self._disk).get("progress", name)) != heard:
                    heard, heard_at = beat, time.monotonic()
                elif patience and time.monotonic() - heard_at > patience:
                    raise errors.DeadlineExceededError(
                        "another process is downloading this folder, and has made no progress "
                        f"for {patience:g} s; resume or end it",
                        url=str(self._location),
                    )
                next(pauses)
            self._locks.append(name)
            yield
        finally:
            self._locks = [it for it in self._locks if it != name]
            self._disk.unlock(offset, holder)

    def _advance(self, nbytes: int) -> None:
        if time.monotonic() > self._next_beat:
            self._next_beat = time.monotonic() + _BEAT_SECONDS
            for name in self._locks:
                Records(self._disk).put("progress", name, value=True)
        if nbytes and self._progress is not None:
            self._progress.advance(nbytes)


def _digest(key: object) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:32]
