"""Marks a folder unfinished while a sync changes it, and completes its manifest last.

Each folder inside in which something changes is marked too, so that a reader need not look above
the folder that it was given. There are no locks, which a killed sync would leave behind: the sync
that marked the top last owns the folder, and any other stops.
"""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from tensorquay.filesystems._core.cancellation import run_cleanup
from tensorquay.filesystems._folders import manifest
from tensorquay.filesystems._folders.contents import inside
from tensorquay.filesystems._folders.listing import change
from tensorquay.filesystems._folders.manifest import Entry, Manifest, folders_above
from tensorquay.filesystems._folders.transfer import Endpoint, version_of
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._tables import FileStat

_BYTES_BETWEEN_NOTES = 256 << 20


class OvertakenError(errors.AbortedError):
    """Unlike other changes, this one is no reason to start again."""


class Marks:
    """`old` are the manifests that the folder has, and `entries` the files that are to stay.

    `steps` are the prefixes of a run's folder steps, whose marks must say that they hold no step.
    """

    def __init__(
        self,
        folder: Endpoint,
        old: Mapping[str, Manifest],
        entries: Mapping[str, Entry],
        pending: Collection[str],
        withdrawn: Collection[str],
        steps: Collection[str],
    ) -> None:
        self._folder, self._old, self.entries = folder, old, dict(entries)
        self._withdrawn, self._steps = withdrawn, steps
        self._mark = Manifest(pending=frozenset(pending))
        self.attempt = self._mark.attempt
        self._pending: dict[str, set[str]] = defaultdict(set)
        for name in pending:
            for prefix in folders_above(name):
                self._pending[prefix].add(name.removeprefix(prefix))
        self.marked: set[str] = set()
        self._has_changed = False
        self._seen: FileStat | None = None
        self._unnoted_bytes = 0
        self._lock = threading.Lock()

    def mark(self, prefixes: Iterable[str]) -> None:
        """Marks the top first, and then the others."""
        for group in ({""}, set(prefixes)):
            group -= self.marked
            self.marked |= group
            self._folder[0].run_all([partial(self._write_mark, it) for it in sorted(group)])

    def withdrawn_below(self, prefix: str) -> frozenset[str]:
        return frozenset(n.removeprefix(prefix) for n in self._withdrawn if n.startswith(prefix))

    def require_ownership(self) -> None:
        """Reads the manifest only if it has been written since the last look."""
        with suppress(errors.NotFoundError, errors.DataLossError):
            stat = version_of(inside(self._folder, manifest.NAME))
            if (
                stat == self._seen
                or (manifest.read(self._folder) or Manifest()).attempt == self.attempt
            ):
                self._seen = stat
                return
        raise OvertakenError(
            "another sync has started on this folder, so this one has stopped",
            url=str(self._folder[1]),
        )

    @contextmanager
    def changing(self, name: str) -> Iterator[None]:
        """Surrounds the one step that publishes or deletes a file."""
        self.require_ownership()
        self._has_changed = True
        yield
        try:
            self.require_ownership()
        except OvertakenError:
            # The change may have landed among the other sync's files, so neither may finish.
            for prefix in folders_above(name):
                run_cleanup(partial(self._write_mark, prefix))
            raise

    def add(self, name: str, entry: Entry) -> None:
        """Now and then it notes what has arrived, so that a rerun need not read that again."""
        with self._lock:
            self.entries[name] = entry
            self._unnoted_bytes += entry.size
            if self._unnoted_bytes >= max(_BYTES_BETWEEN_NOTES, len(self.entries) << 14):
                self._unnoted_bytes = 0
                self.require_ownership()
                self._write_mark("")

    def give_up(self) -> None:
        """Leaves the folder as it was if no file has changed, or else notes what has arrived."""
        with suppress(errors.Error):
            self.require_ownership()
            if self._has_changed:
                self._write_mark("")
                return
            for prefix in sorted(self.marked, reverse=True):
                self._replace(prefix, self._old.get(prefix))

    def finish(self, wanted: Mapping[str, Manifest]) -> None:
        """Puts these manifests in place, the top one last, and removes all others."""
        prefixes = sorted({*wanted, *self.marked, *self._old} - {""})
        self._seen, self._has_changed = None, True
        self.require_ownership()
        self._folder[0].run_all([partial(self._finish, it, wanted.get(it)) for it in prefixes])
        if prefixes:
            self.require_ownership()
        manifest.write(self._folder, wanted[""])

    def _finish(self, prefix: str, wanted: Manifest | None) -> None:
        old = None if prefix in self.marked else self._old.get(prefix)
        if wanted is None or not is_same(old, wanted):
            try:
                self._replace(prefix, wanted)
            except (errors.PermissionDeniedError, errors.UnimplementedError):
                if wanted is not None:
                    raise
                # Without the right to delete, a true manifest takes the mark's place.
                files = entries_below(self.entries, [prefix])[prefix]
                self._replace(prefix, Manifest(files=files, withdrawn=self.withdrawn_below(prefix)))

    def _replace(self, prefix: str, new: Manifest | None) -> None:
        if new is not None:
            manifest.write(inside(self._folder, prefix), new)
            return
        file = inside(self._folder, prefix + manifest.NAME)
        file[0].unless_absent(lambda _: change("delete_file", *file), file[1].path)

    def _write_mark(self, prefix: str) -> None:
        backend, location = folder = inside(self._folder, prefix)
        if backend.capabilities.real_directories and backend.supports("recursively_create_dir"):
            backend.call("recursively_create_dir", location.path)
        files = {} if prefix else dict(self.entries)
        pending, withdrawn = frozenset(self._pending[prefix]), self.withdrawn_below(prefix)
        mark = replace(self._mark, files=files, pending=pending, withdrawn=withdrawn)
        if prefix in self._steps:  # It names all of the step's files, so that `gc` leaves none.
            old = self._old.get(prefix) or Manifest()
            mark = replace(mark, step={}, withdrawn=withdrawn.union(old.files, old.withdrawn))
        manifest.write(folder, mark)


def is_same(old: Manifest | None, new: Manifest) -> bool:
    return old is not None and replace(old, attempt=new.attempt) == new


def entries_below(
    entries: Mapping[str, Entry], prefixes: Iterable[str]
) -> dict[str, dict[str, Entry]]:
    """For each folder, its files by their paths from there."""
    found: dict[str, dict[str, Entry]] = {prefix: {} for prefix in prefixes}
    for name, entry in entries.items():
        for prefix in folders_above(name):
            if prefix in found:
                found[prefix][name.removeprefix(prefix)] = entry
    return found
