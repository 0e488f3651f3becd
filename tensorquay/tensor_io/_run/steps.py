"""How a run is stored: a folder for each step, committed by an index or by a manifest.

A tensor step has an index. A folder step has a complete manifest with the key `step`, and any such
manifest overrules the indexes beside it, which are then only the user's files. While a step is
saved again, a copy of it may stand in the folder `step-N.old`. That counts only if `step-N` is
not committed.
"""

import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from tensorquay.filesystems._core.backend import Backend
from tensorquay.filesystems._core.catalog import STORES
from tensorquay.filesystems._core.runtime import Options, runtime
from tensorquay.filesystems._core.survey import FEW, PAGE, Listing, afresh, surveyed, unprobed
from tensorquay.filesystems._folders import manifest
from tensorquay.filesystems._folders.checkpoint_names import SHARED_FOLDER, STEP_FOLDER
from tensorquay.filesystems._folders.manifest import Manifest
from tensorquay.filesystems._folders.manifest_check import FolderCheck
from tensorquay.filesystems._folders.transfer import Endpoint
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._location import Location
from tensorquay.plugin_api._tables import FileStat
from tensorquay.tensor_io._formats.folder.commit import read_committed
from tensorquay.tensor_io._formats.folder.index import INDEX_NAME, PIECES_INDEX_NAME
from tensorquay.tensor_io._model.annotations import SHARED_KEY
from tensorquay.tensor_io._model.index import METRICS_KEY
from tensorquay.tensor_io._run import step_files
from tensorquay.tensor_io._run.shards import Shards, list_shards
from tensorquay.tensor_io._run.shared_files import SharedFiles
from tensorquay.tensor_io._run.step_files import ListedFiles

T = TypeVar("T")

_USUAL_FILES = 8
"""Steps with more files than this are looked at one by one."""
_MOST_LISTINGS = 20

OUTAGES = (
    *errors.TRANSIENT,
    errors.CancelledError,
    errors.ResourceExhaustedError,
    errors.UnauthenticatedError,
)
"""The errors that say nothing about the step that was being read."""


@dataclass(frozen=True)
class Step:
    """A committed step: a folder with an index or a step's manifest in it."""

    number: int
    index_file: Location
    """The file that commits it."""
    index_stat: FileStat
    manifest: Manifest | None = field(default=None, compare=False)
    """A folder step's, unless that cannot be read."""
    problem: errors.Error | None = field(default=None, compare=False)
    """Why the index could not be looked for. Such a folder may hold a step, so it counts as one."""

    @property
    def folder(self) -> Location:
        return self.index_file.parent

    @property
    def is_folder_step(self) -> bool:
        return self.index_file.name == manifest.NAME

    @property
    def attempt(self) -> str | None:
        return self.manifest.attempt if self.manifest else None

    def is_still(self, now: "Step | None") -> bool:
        """Whether it has not been deleted or saved again."""
        return now is not None and (now, now.attempt) == (self, self.attempt)


class Contents(NamedTuple):
    """What a step's index or manifest says."""

    metrics: dict[str, float]
    files: Shards | SharedFiles | ListedFiles
    nbytes: int | None


def checked_metrics(metrics: Any) -> dict[str, float | str]:
    """Gives them as they are stored."""
    if not isinstance(metrics, Mapping):
        raise errors.InvalidArgumentError(f"metrics must be a dict, not {type(metrics).__name__}")
    stored: dict[str, float | str] = {}
    for name, value in metrics.items():
        try:
            if not isinstance(name, str) or isinstance(value, str | bytes):
                raise TypeError
            number = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            raise errors.InvalidArgumentError(
                f"metrics maps names to single real numbers, and {name!r} does not"
            ) from None
        if json.loads(json.dumps(name)) != name:  # JSON joins the halves of a surrogate pair.
            raise errors.InvalidArgumentError(f"the metric's name {name!a} is not valid Unicode")
        stored[name] = number if math.isfinite(number) else str(number)
    return stored


def _decode_metrics(stored: Any) -> dict[str, float] | None:
    try:
        return {name: float(value) for name, value in stored.items()}
    except (ValueError, TypeError, AttributeError, OverflowError):
        return None


def _may_be_folder(backend: Backend, stat: FileStat | None) -> bool:
    """A listing shows a symbolic link as a file."""
    return stat is None or stat.is_directory or backend.capabilities.real_directories


class Run:
    """A folder of steps. Every call asks the storage, so it sees what other processes did."""

    def __init__(self, folder: Location, storage_options: Options) -> None:
        self.folder = folder
        self.storage_options = storage_options
        self._contents: dict[int, tuple[Step, Contents]] = {}
        self._damaged: dict[Step, dict[str, FileStat]] = {}
        self._tensor_steps: dict[int, Step] = {}
        self.old_copies: set[int] = set()
        """The steps that had a folder `step-N.old` in the last listing."""
        self.shared = folder.child(SHARED_FOLDER)
        self.children: list[str] = []
        """Every folder, or link, in the last listing."""
        self.shared_names: dict[str, frozenset[str]] = {}
        """The shared files that the index in each of those named, when it was last read."""
        self.shared_count = 0
        """How many files the shared folder had, when it was last listed whole."""
        self.is_in_doubt = False
        """Damage was found, so the next incremental save verifies what it builds on."""

    def step_folder(self, number: int) -> Location:
        return self.folder.child(f"step-{number:08}")

    def old_copy(self, number: int) -> Location:
        return self.folder.child(f"step-{number:08}.old")

    def at(self, location: Location) -> Endpoint:
        return runtime.backend(location.scheme, self.storage_options), location

    def folders(self) -> dict[int, FileStat | None]:
        """Lists everything that is named as a step, committed or not, in ascending order."""
        backend = runtime.backend(self.folder.scheme, self.storage_options)
        try:
            children = backend.get_children(self.folder.path)
        except errors.NotFoundError:
            children = []
        self.children = [name for name, stat in children if _may_be_folder(backend, stat)]
        known = self.shared_names
        self.shared_names = {name: known[name] for name in self.children if name in known}
        matches = [(m, stat) for name, stat in children if (m := STEP_FOLDER.fullmatch(name))]
        copies = {int(match[1]): stat for match, stat in matches if match[2]}
        self.old_copies = set(copies)
        found = copies | {int(match[1]): stat for match, stat in matches if not match[2]}
        return dict(sorted(found.items()))

    def refuse_file(self) -> None:
        """A store takes steps below a file of the run's name, but MinIO never lists them."""
        backend = self.at(self.folder)[0]
        if backend.registration.protocol in STORES and not self.children:
            with suppress(errors.PermissionDeniedError):
                if (stat := unprobed(backend.find, self.folder.path)) and not stat.is_directory:
                    self.folders()  # It raises, unless steps can be seen beside the file.

    def listing_from(self, number: int, most: int = PAGE) -> Listing:
        """Covers this step and all later ones."""
        start = self.folder.child(f"{self.step_folder(number - 1).name}~") if number else None
        return Listing(*self.at(self.folder.child("step-")), start=start, most=most)

    def looking_into(self, folder: Location, work: Callable[..., T], *arguments: Any) -> T:
        """On an object store, one listing then answers what `work` asks about a small folder."""
        return surveyed([Listing(*self.at(folder), most=FEW)], work, *arguments)

    def find(self, number: int) -> Step | None:
        step = self.find_in(home := self.step_folder(number), number)
        if step is not None and not isinstance(step.problem, errors.PermissionDeniedError):
            return step
        old = self.find_in(self.old_copy(number), number)
        if step is not None:  # Without the right to list, S3 denies whatever is missing.
            return old if old and not old.problem else step
        # The new step may have been committed, and the copy deleted, between our two looks.
        if old is None or isinstance(old.problem, errors.PermissionDeniedError):
            return self.find_in(home, number)
        return old

    def find_listed(self, number: int) -> Step | None:
        """Spares requests just after `folders`, which has shown the copies that there are."""
        if number in self.old_copies:
            return afresh(self.find, number)  # The step may be moving between its two folders.
        return self.find_in(self.step_folder(number), number)

    def find_in(self, folder: Location, number: int) -> Step | None:
        step = self.looking_into(folder, self._find_in, folder, number)
        if step is None and self.at(folder)[0].registration.protocol in STORES:
            return afresh(unprobed, self._find_in, folder, number)  # A listing may lag behind.
        return step

    def _find_in(self, folder: Location, number: int) -> Step | None:
        indexed = self._find_by_index(folder, number)
        if indexed and indexed.index_stat.version and self._tensor_steps.get(number) == indexed:
            return indexed  # A folder step would have replaced this index.
        # The manifest is looked for last, since a folder step gets one before any other file.
        if (step := self._find_by_manifest(folder, number, indexed)) and step is indexed:
            self._tensor_steps[number] = step
        return step

    def _find_by_manifest(self, folder: Location, number: int, indexed: Step | None) -> Step | None:
        file = folder.child(manifest.NAME)
        try:
            found = step_files.read_manifest(self.at(folder))
        except OUTAGES:
            raise
        except errors.Error as error:
            if indexed and "is_step" not in error.payload:
                return indexed  # It may be a mirror's manifest, and a load will report it.
            return Step(number, file, FileStat(), problem=error)
        if found is None or found[0].step is None:
            return indexed
        return None if found[0].is_part_of_step else Step(number, file, found[1], found[0])

    def _find_by_index(self, folder: Location, number: int) -> Step | None:
        backend = runtime.backend(self.folder.scheme, self.storage_options)
        unseen = None
        for name in (INDEX_NAME, PIECES_INDEX_NAME):
            index = folder.child(name)
            try:
                if stat := backend.unless_absent(backend.stat, index.path):
                    return Step(number, index, stat)
            except OUTAGES:
                raise
            except errors.Error as error:
                unseen = unseen or Step(number, index, FileStat(), problem=error)
                # Without the right to list, S3 denies a missing key, so the other name may exist.
                if not isinstance(error, errors.PermissionDeniedError):
                    break
        return unseen

    def find_all(self, numbers: list[int]) -> list[Step]:
        listing = self.listing_from(min(numbers, default=0), FEW + _USUAL_FILES * len(numbers))
        found = surveyed([listing], self.map, self.find_listed, numbers)
        return [step for step in found if step is not None]

    def steps(self) -> list[Step]:
        return self._list(self.find_all)

    def latest(self) -> Step | None:
        def newest(numbers: list[int]) -> list[Step]:
            steps: list[Step] = []
            for step in filter(None, map(self.find_listed, reversed(numbers))):
                steps.insert(0, step)
                if step.problem is None:
                    break
            return steps

        return next(reversed(self._list(newest)), None)

    def contents(self, step: Step) -> Contents | None:
        """Returns None if the index is damaged, gone, or written by another tool."""
        if step.problem is not None:
            raise step.problem
        if step.manifest is not None:
            files = ListedFiles(self.at(step.folder), step.manifest)
            metrics = _decode_metrics((step.manifest.step or {}).get("metrics", {}))
            return None if metrics is None else Contents(metrics, files, files.nbytes)
        known_step, known = self._contents.get(step.number, (None, None))
        if known_step == step and step.index_stat.version is not None:
            return known
        try:
            committed = read_committed(step.index_file, self.storage_options)
        except errors.FailedPreconditionError:
            return None
        if committed is None or committed.attempt is None:
            return None
        try:
            metrics = _decode_metrics(json.loads(committed.metadata.get(METRICS_KEY, "{}")))
        except (ValueError, TypeError, RecursionError):
            return None
        if metrics is None:
            return None
        metadata, options = committed.metadata, self.storage_options
        stored: Shards | SharedFiles = Shards(step.folder, metadata, options)
        if SHARED_KEY in metadata:
            stored = SharedFiles(step.index_file, metadata, options)
        contents = Contents(metrics, stored, metadata.get("total_size"))
        self._contents[step.number] = step, contents
        return contents

    def is_whole(self, step: Step, contents: Contents) -> bool:
        """Whether every file has its size, and no load has found these same files damaged."""
        damaged = self._damaged.get(step)
        if damaged and damaged == self._stored_files(step):
            return False
        return contents.files.are_whole()

    def note_damage(self, step: Step) -> None:
        self.is_in_doubt = True
        with suppress(errors.Error):  # The damage is the error to report.
            self._damaged[step] = self._stored_files(step)

    def has_met_damage(self, step: Step) -> bool:
        return step in self._damaged

    def forget(self, number: int) -> None:
        self._contents.pop(number, None)
        self._tensor_steps.pop(number, None)
        for folder in (self.step_folder(number), self.old_copy(number)):
            self.shared_names[folder.name] = frozenset()

    def map(self, function: Callable[[Any], T], items: list[Any]) -> list[T]:
        backend = runtime.backend(self.folder.scheme, self.storage_options)
        return backend.run_all([partial(function, item) for item in items])

    def _stored_files(self, step: Step) -> dict[str, FileStat]:
        if step.is_folder_step:
            return step_files.list_files(self.at(step.folder))
        if (contents := self.contents(step)) and isinstance(contents.files, SharedFiles):
            return contents.files.stats()
        return list_shards(step.folder, self.storage_options)

    def _list(self, committed_among: Callable[[list[int]], list[Step]]) -> list[Step]:
        """Looks again while a trainer may have replaced the newest step between two requests.

        Otherwise a run could seem empty for a moment, and its reader would start from scratch.
        """
        previous = None
        for _ in range(_MOST_LISTINGS):
            numbers = list(self.folders())
            steps = committed_among(numbers)
            if (steps and steps[-1].number == numbers[-1]) or (numbers, steps) == previous:
                break
            previous = numbers, steps
        if numbers and not steps:  # A first sync sends the steps' indexes last.
            FolderCheck(runtime.resolve(self.folder.url, self.storage_options)).require_finished()
        problems = [step.problem for step in steps if step.problem is not None]
        is_damage = any(isinstance(problem, errors.DataLossError) for problem in problems)
        if problems and len(problems) == len(steps) and not is_damage:
            raise problems[0]  # The fault is not one step's.
        return steps
