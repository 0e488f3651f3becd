"""Claims and condemnations: small files in the shared folder that list names of its other files."""

import json
import os
import re
from collections.abc import Collection, Iterable
from contextlib import closing

from tensorquay.filesystems._core.survey import PAGE, Listing, unprobed
from tensorquay.filesystems._files.writable import open_writable
from tensorquay.filesystems._folders.checkpoint_names import SHARED_FILE
from tensorquay.filesystems._folders.listing import scan
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._location import LOCAL
from tensorquay.plugin_api._tables import FileStat
from tensorquay.tensor_io._formats.incremental.index import written_by
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.annotations import compact_json
from tensorquay.tensor_io._model.limits import INDEX_BYTES
from tensorquay.tensor_io._run.steps import Run

CLAIM, CONDEMNATION = "claim", "condemned"
_PREFIX = "note-"
NOTE = re.compile(rf"{_PREFIX}([0-9a-f]{{16}})\.({CLAIM}|{CONDEMNATION})")


def name_of(author: str, kind: str) -> str:
    return f"{_PREFIX}{author}.{kind}"


def list_shared(run: Run) -> dict[str, FileStat]:
    try:
        listing = scan(*run.at(run.shared))
    except errors.NotFoundError:
        listing = {}
    run.shared_count = len(listing)
    return listing


def find_shared(run: Run, names: Collection[str]) -> dict[str, FileStat]:
    """A listing that has all notes, and at least those of these files that are there.

    On a store, a long run is listed by prefixes, so that a save does not get slower with each step.
    """

    def starting(prefix: str) -> dict[str, FileStat] | None:
        listing = Listing(*run.at(run.shared.child(prefix)), most=None, may_be_empty=True)
        listing.fetch()
        return listing.keys

    if run.shared_count < len(names) + PAGE or (found := starting(_PREFIX)) is None:
        return list_shared(run)
    # The notes come first: once a condemnation is gone, so are its files.
    for keys in run.map(starting, sorted({name.rsplit("-", 2)[0] + "-" for name in names})):
        if keys is None:
            return list_shared(run)
        found |= keys
    return {key.rpartition(f"{run.shared.name}/")[2]: stat for key, stat in found.items()}


def write_note(run: Run, note: str, names: Iterable[str]) -> None:
    """Both saving and freeing begin with this."""
    if run.shared.scheme == LOCAL and os.path.islink(run.shared.path):
        raise errors.FailedPreconditionError(
            "this is a symbolic link, and two runs that share the folder would free each other's "
            "files; put a copy of the folder in its place (`cp -rl` makes one of hard links)",
            url=str(run.shared),
        )
    assert NOTE.fullmatch(note)
    text = compact_json(sorted(names)).encode()
    url, options = run.shared.child(note).url, run.storage_options
    with unprobed(open_writable, url, size_hint=len(text), storage_options=options) as file:
        file.append(text)


def notes_among(listing: Iterable[str], kind: str) -> list[str]:
    return [name for name in listing if (found := NOTE.fullmatch(name)) and found[2] == kind]


def covered(run: Run, notes: Collection[str], names: Collection[str]) -> set[str]:
    """Those of `names` that the notes list. A claim also covers all that its own save writes."""
    attempts = {note.removeprefix(_PREFIX).partition(".")[0] for note in notes}
    listed = set().union(*run.map(lambda note: read_note(run, note, names), list(notes)))
    return {name for name in names if name in listed or written_by(name)[1] in attempts}


def read_note(run: Run, note: str, if_damaged: Collection[str]) -> Collection[str]:
    """A note that has been withdrawn lists nothing."""
    with closing(Source(run.storage_options)) as source:
        try:
            names = json.loads(source.read_start(run.shared.child(note), INDEX_BYTES.most))
            is_valid = isinstance(names, list) and all(map(SHARED_FILE.fullmatch, names))
            return set(names) if is_valid else if_damaged
        except (errors.NotFoundError, errors.AbortedError):
            return ()
        except (ValueError, TypeError, RecursionError, errors.DataLossError):
            return if_damaged
