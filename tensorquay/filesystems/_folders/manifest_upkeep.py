"""Keeps manifests true when a save, a copy or a deletion changes files that they cover.

The entries are taken out before the change and put back after it. So a writer that is killed
leaves files that the manifest names as withdrawn, and never a manifest that is wrong.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import replace
from functools import partial

from tensorquay._fork import after_fork
from tensorquay.cache._latch import Latch
from tensorquay.filesystems._core.cancellation import run_cancellable, run_cleanup
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._core.survey import afresh
from tensorquay.filesystems._files.internal import InternalFile
from tensorquay.filesystems._files.pinned import PinnedFile
from tensorquay.filesystems._folders import manifest
from tensorquay.filesystems._folders.checkpoint_names import superseded_shards
from tensorquay.filesystems._folders.contents import inside, stat_each
from tensorquay.filesystems._folders.file_checksum import FileChecksum
from tensorquay.filesystems._folders.listing import file_names, list_tree
from tensorquay.filesystems._folders.manifest import Entry, Manifest, folders_above, stamp_of
from tensorquay.filesystems._folders.transfer import Endpoint, enclosing_folders
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._location import LOCAL, Location

_MOST_REWRITES = 5


class _Turns:
    """Saves in the threads of one process take turns to rewrite a manifest."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.taken = 0


_turns = _Turns()
after_fork(_turns, _Turns.__init__)
_without_manifest: ContextVar[set[Endpoint] | None] = ContextVar("without_manifest", default=None)


def searching_once(work: Callable[[], None]) -> None:
    """For changes in quick succession: a remote folder without a manifest is not asked again."""
    context = copy_context()
    context.run(_without_manifest.set, set())
    context.run(work)


@contextmanager
def keeping_manifests(
    paths: Iterable[Endpoint],
    *,
    with_suffixes: bool = False,
    are_folders: bool = False,
    deleting: bool = False,
    deferred: bool = False,
) -> Iterator[Callable[..., None]]:
    """Surrounds a change to these files or folders, and with `with_suffixes` to `PATH.*` too.

    It looks for a manifest in each folder above them, and reads new files back only if there is
    one. Unless it is `deleting`, it refuses a file whose own folder has an unfinished sync.
    If the paths `are_folders`, it lists them afterwards to learn of their new files.

    If `deferred`, it looks in the background, and the block must call what it is given before its
    first change. The first such call may name further paths in the same folders.
    """
    paths, updates = list(paths), []
    below = _names_below(paths)
    search, lock, has_begun = _Search(list(below)), threading.Lock(), False

    def begin(*more: Endpoint) -> None:
        nonlocal has_begun
        with lock:
            if has_begun:
                return
            manifests = search.result()
            names = _names_below([*paths, *more]) if more and manifests else below
            for folder, found in manifests.items():
                if not found.is_unfinished:
                    updates.append(
                        _Update(folder, found, names[folder], with_suffixes, are_folders)
                    )
                elif found.step is not None and manifest.NAME in names[folder]:
                    pass  # The copy of a whole step replaces what an interrupted one has left.
                elif not deleting and any("/" not in name for name in names[folder]):
                    raise manifest.unfinished(folder[1], found)
            for update in updates:
                afresh(update.withdraw)
            has_begun = True

    try:
        (search.start if deferred else begin)()
        yield begin
    except BaseException as error:
        search.stop.set()
        for update in () if isinstance(error, errors.TRANSIENT) else updates:
            run_cleanup(partial(afresh, update.record, None))
        raise
    checksums: dict[tuple[str, str | None], str] = {}
    for update in updates:
        afresh(update.record, checksums)


def _names_below(paths: Iterable[Endpoint]) -> dict[Endpoint, set[str]]:
    """For each folder above the paths, their names from there."""
    by_parent: dict[Endpoint, list[Location]] = defaultdict(list)
    for backend, location in paths:
        if location.name and backend.supports("new_writable_file"):
            by_parent[backend, location.parent].append(location)
    below: dict[Endpoint, set[str]] = defaultdict(set)
    for (backend, parent), files in by_parent.items():
        first, names = files[0], [file.name for file in files]
        if parent.scheme == LOCAL:  # Links and `..` hide which folders are above.
            first = runtime.locate(os.path.realpath(parent.path)).child(first.name)
        prefix = ""
        for folder in enclosing_folders((backend, first)):
            below[folder].update(prefix + name for name in names)
            prefix = f"{folder[1].name}/{prefix}"
    return below


class _Search:
    """Asks all the folders for their manifests at once, with one request for each that has none."""

    def __init__(self, folders: list[Endpoint]) -> None:
        self._folders, self._lock, self.stop = folders, threading.Lock(), Latch()
        self._found: dict[Endpoint, Manifest] | None = None

    def start(self) -> None:
        def work() -> None:
            with suppress(errors.Error):  # The caller of `result` tries again.
                run_cancellable(self.stop, self.result)

        if self._folders and not self._folders[0][0].capabilities.local:
            runtime.workers.submit(partial(copy_context().run, work), urgent=True)

    def result(self) -> dict[Endpoint, Manifest]:
        """Waits for the search if it is running, and otherwise does it."""
        with self._lock:
            if self._found is None:
                tasks = [partial(_find, folder) for folder in self._folders]
                found = self._folders[0][0].run_all(tasks) if tasks else []
                self._found = {at: it for at, it in zip(self._folders, found, strict=True) if it}
            return self._found


def _find(folder: Endpoint) -> Manifest | None:
    without = None if folder[0].capabilities.local else _without_manifest.get()
    if without and folder in without:
        return None
    try:
        if manifest.exists(folder):
            return manifest.read(folder)
    except (*errors.TRANSIENT, errors.CancelledError):
        raise
    except errors.Error:  # It is missing or damaged, or the folder is not ours to look into.
        pass
    if without is not None:
        without.add(folder)
    return None


class _Update:
    """The change to one manifest. `names` are relative to its folder."""

    def __init__(
        self,
        folder: Endpoint,
        before: Manifest,
        names: Collection[str],
        with_suffixes: bool,
        are_folders: bool,
    ) -> None:
        self._folder, self._before = folder, before
        self._names, self._with_suffixes, self._are_folders = names, with_suffixes, are_folders
        self._old = {name: it for name, it in before.files.items() if self._is_touched(name)}

    def withdraw(self) -> None:
        if self._old:
            self._rewrite(dict, is_done=False)

    def record(self, checksums: dict[tuple[str, str | None], str] | None) -> None:
        """Lists what is there now. Without `checksums`, only files that have not changed."""
        if self._old or checksums is not None:
            self._rewrite(partial(self._entries, checksums), is_done=checksums is not None)

    def _rewrite(self, entries: Callable[[], Mapping[str, Entry]], *, is_done: bool) -> None:
        """Reads it back, since a writer in another process may be doing the same."""
        try:
            if (now := self._current()) is None:
                return
            # Another writer may have listed these files since. A failure must not lose its entries.
            self._old |= {name: it for name, it in now.files.items() if self._is_touched(name)}
            taken, new = _turns.taken, entries()
            with _turns.lock:
                if _turns.taken != taken:  # Another thread may have replaced these files since.
                    new = entries()
                _turns.taken += 1
                for _ in range(_MOST_REWRITES):
                    if (now := self._current()) is None:
                        return
                    files = {n: it for n, it in now.files.items() if not self._is_touched(n)}
                    files |= new
                    withdrawn = now.withdrawn.union(now.files).difference(files)
                    if is_done:
                        withdrawn = frozenset(n for n in withdrawn if not self._is_touched(n))
                        withdrawn -= superseded_shards(withdrawn, new)
                    if (files, withdrawn) == (now.files, now.withdrawn):
                        return
                    changed = replace(
                        now, files=files, withdrawn=withdrawn, source=None, revision=None
                    )
                    is_as_before = (files, withdrawn) == (
                        self._before.files,
                        self._before.withdrawn,
                    )
                    manifest.write(self._folder, self._before if is_as_before else changed)
        except errors.CancelledError:
            raise
        except errors.Error as error:
            warnings.warn(
                f"the manifest of {self._folder[1]} could not be updated ({error}); "
                f"{manifest.IF_STALE}",
                stacklevel=2,
            )

    def _current(self) -> Manifest | None:
        """None if a sync or a copy has replaced the manifest."""
        now = manifest.read(self._folder)
        return now if now is not None and now.attempt == self._before.attempt else None

    def _entries(self, checksums: dict[tuple[str, str | None], str] | None) -> dict[str, Entry]:
        names = set(self._old)
        for name in () if checksums is None else self._names:
            names.update(self._files_at(name))
        entries = {}
        for name, stat in stat_each(self._folder, filter(_can_be_listed, names)).items():
            if name in self._old and self._old[name].vouches_for(stat):
                entries[name] = self._old[name]
            elif checksums is not None:
                backend, location = inside(self._folder, name)
                runtime.forget(backend, location.path)
                with (
                    suppress(errors.NotFoundError, errors.AbortedError),  # Its new writer lists it.
                    InternalFile(PinnedFile.open(backend, location)) as file,
                ):
                    key = location.url, stamp_of(file.stat)
                    checksums[key] = checksums.get(key) or FileChecksum(file).read()
                    entries[name] = Entry(file.size, checksums[key], key[1])
        return entries

    def _files_at(self, name: str) -> list[str]:
        backend, location = inside(self._folder, name)
        if self._with_suffixes:
            prefix = folders_above(name)[-1]
            siblings = (prefix + it for it in file_names(backend, location.parent))
            return [name, *filter(self._is_touched, siblings)]
        # On a local disk, any path may be a folder that was renamed.
        if self._are_folders or (
            backend.capabilities.local and backend.is_directory(location.path)
        ):
            with suppress(errors.NotFoundError):
                return [f"{name}/{below}" for below, _ in list_tree(backend, location)]
        return [name]

    def _is_touched(self, name: str) -> bool:
        if any(prefix[:-1] in self._names for prefix in folders_above(name + "/")):
            return True
        return self._with_suffixes and any(name.startswith(f"{it}.") for it in self._names)


def _can_be_listed(name: str) -> bool:
    return manifest.is_content(name) and manifest.is_inside(name)
