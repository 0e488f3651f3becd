"""Finds the shared files that no step names, and deletes them. See the package's invariants."""

import math
import os
from collections.abc import Collection, Mapping
from typing import NamedTuple

from tensorquay.filesystems._core import survey
from tensorquay.filesystems._folders.checkpoint_names import SHARED_FILE, SHARED_FOLDER, STEP_FOLDER
from tensorquay.filesystems._folders.manifest_upkeep import keeping_manifests
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._tables import FileStat
from tensorquay.tensor_io._formats.folder.commit import delete_files
from tensorquay.tensor_io._formats.folder.index import PIECES_INDEX_NAME
from tensorquay.tensor_io._formats.incremental.index import written_by
from tensorquay.tensor_io._run.incremental import notes
from tensorquay.tensor_io._run.shared_files import SharedFiles
from tensorquay.tensor_io._run.steps import OUTAGES, Run, Step

_MOST_RECHECKED = 16
"""A step below a file's own names it only if it was renumbered. This many are read again."""


class Condemned(NamedTuple):
    note: str
    names: set[str]
    """Those that no claim covered."""


def free_unneeded(run: Run, listing: Mapping[str, FileStat]) -> None:
    """After steps were deleted or replaced. It also finishes what a killed process began."""
    free(run, unneeded(run, listing))
    for note in notes.notes_among(listing, notes.CONDEMNATION):
        # While one of its files is there, its author may be about to delete that.
        if listing.keys().isdisjoint(notes.read_note(run, note, listing)):
            _delete(run, [note])


def unneeded(run: Run, listing: Mapping[str, FileStat], going: Collection[str] = ()) -> set[str]:
    """A suggestion for `free`. It believes what earlier calls saw, which can only keep a file.

    `going` names the folders of steps that are about to be deleted.
    """
    names = set(filter(SHARED_FILE.fullmatch, listing))
    names = names.difference(
        *(it for folder, it in run.shared_names.items() if folder not in going)
    )
    if names:
        names -= notes.covered(run, notes.notes_among(listing, notes.CLAIM), names)
    return _unnamed(run, names, afresh=False)


def free(run: Run, names: Collection[str]) -> set[str]:
    """Deletes those of these files that nothing names or claims, and gives their names."""
    return carry_out(run, condemn(run, names))


def condemn(run: Run, names: Collection[str]) -> Condemned | None:
    """The first half of `free`. Each look must follow the last, so no earlier listing answers."""

    def announce() -> Condemned:
        note = notes.name_of(os.urandom(8).hex(), notes.CONDEMNATION)
        notes.write_note(run, note, names)
        claims = notes.notes_among(notes.find_shared(run, ()), notes.CLAIM)
        return Condemned(note, set(names) - notes.covered(run, claims, names))

    return survey.afresh(survey.unprobed, announce) if names else None


def carry_out(run: Run, condemned: Condemned | None) -> set[str]:
    if condemned is None:
        return set()
    note, names = condemned

    def delete() -> set[str]:
        _delete(run, doomed := _unnamed(run, names, afresh=True))
        _delete(run, [note])  # After a failure it stays, since a deletion may still be on its way.
        return doomed

    return survey.afresh(survey.unprobed, delete)


def _delete(run: Run, names: Collection[str]) -> None:
    files = [run.at(run.shared.child(name)) for name in names if SHARED_FILE.fullmatch(name)]
    with keeping_manifests(files, deleting=True):
        if failures := delete_files(run.shared, sorted(names), run.storage_options):
            raise failures[0]


def _unnamed(run: Run, names: set[str], *, afresh: bool) -> set[str]:
    """Any folder beside the shared one counts, since a user may keep a step under another name."""
    if not names:
        return names
    oldest, listings = min(written_by(name)[0] for name in names), []
    if afresh:  # On a store, a second listing shows the indexes that would be asked for next.
        known = sorted(number for number in map(_number_of, run.children) if number < oldest)
        listings = [run.listing_from(int(min(known[-_MOST_RECHECKED:], default=0)), survey.PAGE)]
        run.map(lambda ask: ask(), [run.folders, listings[0].fetch])
    folders = sorted(set(run.children) - {SHARED_FOLDER}, key=lambda it: (_number_of(it), it))
    below = sum(_number_of(folder) < oldest for folder in folders)
    rechecked = set(folders[max(below - _MOST_RECHECKED, 0) :] if afresh else ())
    folders = [it for it in folders if it in rechecked or it not in run.shared_names]
    answers = survey.surveyed(listings, run.map, lambda it: _named_in(run, it), folders)
    found = dict(zip(folders, answers, strict=True))
    readable = {folder: named for folder, named in found.items() if named is not None}
    run.shared_names.update(readable)
    names = names.difference(*(run.shared_names if afresh else readable).values())
    for folder in reversed([it for it in folders if it not in readable]):
        if held := {name for name in names if written_by(name)[0] <= _number_of(folder)}:
            names = names - held
            warnings.warn(
                f"the index in {run.folder.child(folder)} cannot be read, so the shared files "
                "that it may name are not freed; remove the folder if you have given it up",
                stacklevel=2,
            )
    return names


def _number_of(folder: str) -> float:
    return int(found[1]) if (found := STEP_FOLDER.fullmatch(folder)) else math.inf


def _named_in(run: Run, folder: str) -> frozenset[str] | None:
    """None if the folder has an index that cannot be read."""
    backend, index = run.at(run.folder.child(folder).child(PIECES_INDEX_NAME))
    found = STEP_FOLDER.fullmatch(folder)
    stat = None
    try:
        if stat := backend.unless_absent(backend.stat, index.path):
            if contents := run.contents(Step(int(found[1]) if found else -1, index, stat)):
                files = contents.files
                return files.named if isinstance(files, SharedFiles) else frozenset()
            if backend.find(index.path):
                return None
    except OUTAGES:
        raise
    except errors.Error:
        return None if found or stat else frozenset()  # A closed folder of the user's is no step.
    # A step that is being saved again may have moved since the listing.
    return _named_in(run, f"{folder}.old") if found and not found[2] else frozenset()
