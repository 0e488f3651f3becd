"""One snapshot's folder: its tree of names, its room under the cap, and its keep.

NAME/contents.json      each file's name, key and size; NAME is its digest
NAME/data/              the bytes, by key
NAME/files/             hard links to them, by name
"""

import hashlib
import json
import os
import stat
import sys
import time
from collections.abc import Mapping
from contextlib import suppress

from tensorquay.cache._disk.folder import DiskFolder
from tensorquay.cache._disk.snapshot_file import DATA, SnapshotFile
from tensorquay.cache._disk.snapshots import FILES, cost_of, set_folder_modes
from tensorquay.config._values import format_size
from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._errors import ResourceExhaustedError

_CONTENTS = "contents.json"
_CLOCK_TICK = 0.011
_KEPT_OF_A_SERIES = 3

_kept: dict[tuple[str | None, str], int] = {}
"""The descriptors that hold the snapshots which this process has been given, by series and path."""


def kept_of(series: str | None) -> list[str]:
    """The paths of the snapshots that a series holds, oldest first."""
    return [path for its_series, path in _kept.copy() if series and its_series == series]


def release(series: str | None, path: str) -> None:
    """Lets a snapshot be evicted."""
    if (hold := _kept.pop((series, path), None)) is not None:
        os.close(hold)


class Snapshot:
    """`listing` gives each name's key and size. Whoever changes the folder must be alone in it."""

    def __init__(self, folder: DiskFolder, listing: Mapping[str, tuple[str, int]]) -> None:
        self._folder = folder
        self._contents = json.dumps(listing, sort_keys=True).encode()
        self.name = hashlib.sha256(self._contents).hexdigest()[:32]
        self._top = os.path.join(folder.snapshots.path, self.name)
        self.path = os.path.join(self._top, FILES)
        self.names: dict[SnapshotFile, list[str]] = {}
        """Each different content, and the names that have it."""
        files = {key: SnapshotFile(self._top, key, size) for key, size in listing.values()}
        for name, (key, _) in listing.items():
            self.names.setdefault(files[key], []).append(name)
        self._hold: int | None = None

    @classmethod
    def find(cls, folder: DiskFolder, name: str) -> "Snapshot | None":
        """A snapshot that was once completed."""
        path = os.path.join(folder.snapshots.path, name, _CONTENTS)
        with suppress(OSError), open(path, "rb") as file:
            contents = file.read()
            if hashlib.sha256(contents).hexdigest()[:32] == name:
                return cls(folder, json.loads(contents))
        return None

    def __enter__(self) -> "Snapshot":
        self._hold = self._folder.snapshots.hold(self.name)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._hold is not None:
            os.close(self._hold)
            self._hold = None
            if not any(file.is_begun or file.is_finished for file in self.names):
                self._folder.snapshots.remove(self.name)

    def keep(self, lease: float, series: str | None) -> str:
        """Holds it until this process ends, or keeps a few more of the same series.

        It is also leased for so many seconds from now.
        """
        assert self._hold is not None
        self._folder.snapshots.touch(self.name, lease)
        os.set_inheritable(self._hold, True)  # A launcher may `exec` the server.
        hold, self._hold = self._hold, None
        release(series, self.path)  # An earlier hold's folder may have been deleted.
        if _kept.setdefault((series, self.path), hold) != hold:
            os.close(hold)
        for path in kept_of(series)[:-_KEPT_OF_A_SERIES]:
            release(series, path)
        return self.path

    def is_intact(self) -> bool:
        """Whether it is complete, and nothing in it has been touched since it was checked."""
        return (
            self.find(self._folder, self.name) is not None
            and stat.S_IMODE(os.lstat(self.path).st_mode) == 0o500
            and all(file.is_untouched for file in self.names)
            and self._links() == (sum(map(len, self.names.values())), [])
        )

    def open_for_changes(self) -> None:
        """Makes the folders writable, and removes whatever does not belong in them."""
        os.makedirs(os.path.join(self._top, DATA), 0o700, exist_ok=True)
        set_folder_modes(self.path, 0o700)
        for path in self._links()[1]:
            (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)

    def place(self, file: SnapshotFile) -> None:
        """Gives a file that was just found right its names."""
        if stat.S_IMODE(os.lstat(file.path).st_mode) != 0o400:
            os.chmod(file.path, 0o400)
        for name in self.names[file]:
            path = os.path.join(self.path, name)
            if not _is_same_file(path, file.path):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with suppress(FileNotFoundError):
                    os.unlink(path)
                os.link(file.path, path)
        file.stamp()

    def drop(self, file: SnapshotFile) -> None:
        file.remove()
        for name in self.names[file]:
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(self.path, name))

    def complete(self) -> None:
        if self.find(self._folder, self.name) is None:
            with open(os.path.join(self._top, _CONTENTS), "wb", opener=_open_private) as file:
                file.write(self._contents)
        set_folder_modes(self.path, 0o500)
        time.sleep(_CLOCK_TICK)  # An edit within the same tick would leave the stamps as they are.

    def reserve(
        self, files: list[SnapshotFile], max_bytes: int, min_free: int, *, on_top: bool
    ) -> None:
        """Makes room for the files that are not begun, and begins them. Else it evicts nothing.

        With `on_top`, neither they nor the snapshots in use count towards `max_bytes`.
        """
        snapshots = self._folder.snapshots
        new = [file for file in files if not file.is_begun]
        needed = sum(file.cost for file in new) + cost_of(len(self._contents))
        stored = snapshots.stored()
        held = sum(it.cost for it in stored if it.is_held)
        max_bytes += held + needed if on_top else 0
        limit = min(max_bytes, self._room_on_disk() - min_free)
        if held + needed <= limit:
            leased = [it for it in stored if not (it.is_held or it.is_evictable)]
            while held + sum(it.cost for it in leased) + needed > limit:
                if snapshots.remove(name := leased.pop(0).name):
                    warnings.warn(
                        f"evicted {os.path.join(snapshots.path, name, FILES)} to make room, though "
                        "`tensorquay snapshot` had just given it out; raise cache.disk_max_bytes",
                        RuntimeWarning,
                        stacklevel=2,
                    )
            with self._folder.reserving(needed, limit) as fits:
                for file in new if fits else ():
                    file.begin()
            if fits:
                return
        raise self._no_room(needed, held, limit, max_bytes, min_free)

    def _room_on_disk(self) -> int:
        """What the disk has free, and what the cache already takes of it."""
        snapshots, disk = self._folder.snapshots, os.statvfs(self._top)
        files = {it.st_ino: it for name in snapshots.names() for it in snapshots.file_stats(name)}
        if not disk.f_blocks:  # The filesystem does not tell.
            return sys.maxsize
        # A file that is being downloaded is sparse.
        taken = sum(min(cost_of(it.st_size), it.st_blocks * 512) for it in files.values())
        blocks = sum(block.cost for block in self._folder.stored_blocks())
        return disk.f_bavail * disk.f_frsize + taken + blocks

    def _no_room(
        self, needed: int, held: int, limit: int, max_bytes: int, min_free: int
    ) -> ResourceExhaustedError:
        if limit == max_bytes:
            problem = f"cannot fit under cache.disk_max_bytes ({format_size(max_bytes)})"
        else:
            problem = f"would not leave cache.disk_min_free ({format_size(min_free)}) free"
        beside = f", beside {held:,} bytes of snapshots that are in use" if held else ""
        return ResourceExhaustedError(
            f"the snapshot needs {needed:,} bytes in {self._folder.path}, and {problem}{beside}. "
            "Change that setting or cache.disk_dir, or choose fewer files with include or exclude",
            payload={"needed_bytes": needed, "available_bytes": max(0, limit - held)},
        )

    def _links(self) -> tuple[int, list[str]]:
        """How many names are as they should be, and the paths of all else, deepest first."""
        wanted = {
            os.path.join(self.path, name): file.path
            for file, names in self.names.items()
            for name in names
        }
        needed_folders, right, strays = set(), 0, []
        for folder, folders, files in os.walk(self.path, topdown=False):
            for path in (os.path.join(folder, name) for name in (*folders, *files)):
                is_right = path in wanted and _is_same_file(path, wanted[path])
                right += is_right
                if is_right or path in needed_folders:
                    needed_folders.add(folder)
                else:
                    strays.append(path)
        return right, strays


def _is_same_file(first: str, second: str) -> bool:
    try:
        return os.path.samestat(os.lstat(first), os.lstat(second))
    except FileNotFoundError:
        return False


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
