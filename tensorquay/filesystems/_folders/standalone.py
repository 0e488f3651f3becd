"""Makes the copy of an incremental step stand alone, if the shared files do not go with it.

The step's index is then left out, and the files of an ordinary checkpoint are sent in its place.
This layer cannot read an index, so callers bring an `OpenStep`.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from tensorquay.filesystems._folders import checkpoint_names as names
from tensorquay.filesystems._folders import manifest
from tensorquay.filesystems._folders.checkpoint_copy import require_finished
from tensorquay.filesystems._folders.contents import Contents, SourceFile, describe, inside
from tensorquay.filesystems._folders.listing import scan
from tensorquay.filesystems._folders.selection import Selection
from tensorquay.filesystems._folders.transfer import Endpoint, File, parent
from tensorquay.plugin_api._location import LOCAL

OpenStep: TypeAlias = Callable[[Endpoint, Callable[[Collection[str]], bool]], Endpoint | None]
"""`open_step(index, go_along)` gives a folder with the step as an ordinary checkpoint.

It gives None if the index is no incremental step's, or if `go_along` accepts the names of the
shared files that the step needs.
"""


@dataclass(frozen=True, kw_only=True)
class _Presented(Contents):
    stored: Contents
    made: Mapping[str, Endpoint]

    def file(self, name: str) -> Endpoint:
        return self.made.get(name) or self.stored.file(name)

    def require_unchanged(self) -> None:
        self.stored.require_unchanged()


class _WithTopIndex(Selection):
    """Patterns apply to the names in the copy, which are known only once the index is read."""

    def __init__(self, chosen: Selection) -> None:
        super().__init__(exclude=chosen.exclude)
        self._chosen = chosen

    def __contains__(self, name: str) -> bool:
        return name == names.STEP_INDEX or name in self._chosen


def describe_standalone(folder: Endpoint, selection: Selection, open_step: OpenStep) -> Contents:
    """As `describe`. A run whose shared files are all chosen stays as it is."""
    stored = describe(folder, _WithTopIndex(selection))
    prefixes = [""] if names.STEP_INDEX in stored.files else []
    if selection.include or selection.exclude:
        prefixes += _steps_inside(stored.files)

    def are_chosen(prefix: str, needed: Collection[str]) -> bool:
        shared = manifest.folders_above(prefix[:-1])[-1] + names.SHARED_FOLDER
        return bool(prefix) and all(f"{shared}/{name}" in selection for name in needed)

    indexes = {prefix: stored.file(prefix + names.STEP_INDEX) for prefix in prefixes}
    tasks = [partial(open_step, it, partial(are_chosen, prefix)) for prefix, it in indexes.items()]
    steps = {p: it for p, it in zip(indexes, folder[0].run_all(tasks), strict=True) if it}
    if "" in indexes and "" not in steps and names.STEP_INDEX not in selection:
        stored = describe(folder, selection)  # A save that replaces this index is no concern.
    files, made = dict(stored.files), {}
    for prefix, step in steps.items():
        files.pop(prefix + names.STEP_INDEX, None)
        for name, stat in scan(*step).items():
            if prefix + name in selection:
                made[prefix + name] = inside(step, name)
                files[prefix + name] = SourceFile(stat, origin=stat.version)
    if not steps:
        return stored
    fields = vars(replace(stored, files=dict(sorted(files.items()))))
    return _Presented(**fields, stored=stored, made=made)


def _steps_inside(files: Iterable[str]) -> list[str]:
    """The prefixes of the subfolders that have an index of that name, and no shards for it."""
    paths = [name.rpartition("/") for name in files]
    plain = {folder for folder, _, last in paths if names.OUR_SHARD.fullmatch(last)}
    indexed = (folder for folder, _, last in paths if folder and last == names.STEP_INDEX)
    return [f"{folder}/" for folder in indexed if folder not in plain]


class TransferPlan:
    """Adapts the files of a copy or a move. It keeps `whole`, the folders sent whole, in step."""

    def __init__(self, files: list[File], whole: set[Endpoint], moving: bool) -> None:
        self._files, self._whole, self._moving = files, whole, moving
        self._routes = {(file.source, file.target) for file in files}
        notes = (file for file in files if names.SHARED_NOTE.fullmatch(file.source[1].path))
        self._dropped = {file for file in notes if parent(file.source) in whole}
        self._made: list[File] = []
        self.needs: dict[Endpoint, set[Endpoint]] = {}
        """The shared files that must arrive before each index that is sent as it is."""
        self.undecided = self._possible_steps()
        """Indexes, each with all the files of its folder. None of these is sent."""

    def decide(self, index: File, open_step: OpenStep) -> None:
        old, new = parent(index.source), parent(index.target)
        if step := open_step(index.source, partial(self._go_along, index)):
            require_finished(old)
            # A manifest in the folder lists the stored index, so it would be wrong in the copy.
            manifests = (it for it in self.undecided[index] if it.source[1].name == manifest.NAME)
            self._dropped.update([index, *manifests])
            self._whole.discard(old)
            self._whole.add(step)
            for name, stat in scan(*step).items():
                self._made.append(File(inside(step, name), inside(new, name), stat.size))
        del self.undecided[index]

    def files(self) -> list[File]:
        gone = self._dropped.union(*self.undecided.values())
        return [*(file for file in self._files if file not in gone), *self._made]

    def unsent(self) -> list[Endpoint]:
        """The sources that are left out on purpose, and that a move deletes all the same."""
        return [file.source for file in self._dropped]

    def _possible_steps(self) -> dict[File, list[File]]:
        """The indexes of an ordinary run have shards beside them, and need not be read."""
        indexes = [file for file in self._files if file.source[1].name == names.STEP_INDEX]
        by_folders = defaultdict(list)
        for file in self._files if indexes else ():
            by_folders[parent(file.source), parent(file.target)].append(file)
        steps = {}
        for index in indexes:
            inner = by_folders[folder := parent(index.source), parent(index.target)]
            has_shards = any(names.OUR_SHARD.fullmatch(file.source[1].name) for file in inner)
            if folder in self._whole and not (has_shards and parent(folder) in self._whole):
                steps[index] = inner
        return steps

    def _go_along(self, index: File, needed: Collection[str]) -> bool:
        folders = parent(index.source), parent(index.target)
        old, new = map(_shared_beside, folders)
        if needed and all(
            (inside(old, name), inside(new, name)) in self._routes for name in needed
        ):
            self.needs[index.target] = {inside(new, name) for name in needed}
            return True
        return self._moving and not _leaves_its_run(*folders)


def _shared_beside(step: Endpoint) -> Endpoint:
    return inside(parent(step), names.SHARED_FOLDER)


def _leaves_its_run(source: Endpoint, target: Endpoint) -> bool:
    """Whether a move would take this folder away from a shared folder."""
    backend, shared = _shared_beside(source)
    if target[0] is backend and backend.is_same_path(shared.path, _shared_beside(target)[1].path):
        return False
    return backend.is_directory(shared.path)


def splits_a_run(source: Endpoint, target: Endpoint) -> bool:
    """Whether renaming this local folder would part a step from its shared files."""
    if source[1].scheme != LOCAL or os.path.islink(source[1].path.rstrip("/")):
        return False
    is_step = os.path.exists(source[1].child(names.STEP_INDEX).path)
    return (is_step or source[1].name == names.SHARED_FOLDER) and _leaves_its_run(source, target)
