"""The index of an incremental step: parsing it, and the rows that a writer puts in it."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from tensorquay.filesystems._core.survey import PAGE, Listing
from tensorquay.filesystems._folders.checkpoint_names import SHARED_FILE, SHARED_FOLDER
from tensorquay.plugin_api._errors import DataLossError
from tensorquay.plugin_api._location import LOCAL, Location
from tensorquay.tensor_io._formats.folder.index import expect_shards
from tensorquay.tensor_io._formats.folder.pieces import TENSORS_KEY, parsing_index, tiled_entry
from tensorquay.tensor_io._formats.folder.sharded import our_metadata
from tensorquay.tensor_io._formats.incremental import INCREMENTAL
from tensorquay.tensor_io._formats.incremental.patches import TABLE_ROW
from tensorquay.tensor_io._formats.safetensors.reader import attach_checksums
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.annotations import SHARED_KEY
from tensorquay.tensor_io._model.index import Chain, CheckpointIndex, Entry, Patch, Piece
from tensorquay.tensor_io._model.limits import TENSOR_COUNT

CHUNK_SIZE_KEY = "tensorquay.chunk_size"
MOST_PATCHES = 64
"""Readers accept this many for a piece."""


class SharedFile(NamedTuple):
    """An item of an index's list of files."""

    name: str
    size: int
    stamp: str | None
    """Stands for the version of the file that was last known to be good."""
    is_needed: bool
    """False if it holds only patches for followers, which a load can do without."""


def written_by(name: str) -> tuple[int, str]:
    """The step and the attempt of the save that wrote a shared file."""
    step, attempt, _ = name.split("-", 2)
    return int(step), attempt


def shared_files(metadata: Mapping[str, Any], index: Location) -> list[SharedFile]:
    with parsing_index(index):
        files = [SharedFile(*item) for item in metadata[SHARED_KEY]]
        for name, size, _, _ in files:
            if not SHARED_FILE.fullmatch(name) or type(size) is not int:
                raise ValueError(f"{name!r:.200} is not a file in the shared folder")
    return files


def shared_folder(index: Location, files: Sequence[SharedFile]) -> Location:
    """It is beside the step's folder, or else beside the folder that a link leads to."""
    folder = index.parent.sibling(SHARED_FOLDER)
    if index.scheme == LOCAL and not any(os.path.exists(folder.child(f.name).path) for f in files):
        return Location(LOCAL, os.path.realpath(index.path)).parent.sibling(SHARED_FOLDER)
    return folder


def probe_index(
    source: Source, location: Location, document: Mapping[str, Any]
) -> CheckpointIndex | None:
    if SHARED_KEY not in document["metadata"]:
        return None
    files = shared_files(document["metadata"], location)
    folder = shared_folder(location, files)
    entries = parse_entries(location, document, folder)
    source.sizes.update((folder.child(file.name), file.size) for file in files)
    # One listing opens all the files of a save, however many other saves the run has kept.
    saves = Counter(file.name.rsplit("-", 2)[0] for file in files)
    stems = (folder.child(f"{save}-") for save, count in saves.items() if 1 < count < PAGE)
    source.survey += filter(None, (Listing(source.backend(folder), stem) for stem in stems))
    source.has_patches = any(p.patches for entry in entries.values() for p in entry.pieces)
    expect_shards(source, location)
    assert source.explain_missing is not None
    source.explain_missing = partial(_explain_missing, source.explain_missing)
    return CheckpointIndex(INCREMENTAL.name, entries, our_metadata(document["metadata"], location))


def parse_entries(
    index: Location, document: Mapping[str, Any], folder: Location
) -> dict[str, Entry]:
    files = shared_files(document["metadata"], index)
    locations = [folder.child(file.name) for file in files]
    steps = [written_by(file.name)[0] for file in files]

    def require_inside(number: int, offset: int, nbytes: int, is_needed: bool) -> None:
        if {type(number), type(offset), type(nbytes)} != {int} or min(number, offset, nbytes) < 0:
            raise ValueError("a patch has a negative or inexact number")
        if offset + nbytes > files[number].size or (is_needed and not files[number].is_needed):
            raise ValueError(f"it refers to bytes that {files[number].name} is not said to have")

    def add_chain(piece: Piece, number: int, rest: Sequence[Any]) -> None:
        content_hash, checksums, first_step, applied, rows = rest
        require_inside(number, piece.offset, piece.nbytes, True)
        attach_checksums([piece], document["metadata"][CHUNK_SIZE_KEY], checksums, index)
        are_numbers = type(first_step) is type(applied) is int
        if not (are_numbers and 0 <= applied <= len(rows) <= MOST_PATCHES):
            raise ValueError("a piece has an impossible count of patches")
        patches = []
        for at, (file, offset, nbytes) in enumerate(rows):
            require_inside(file, offset, nbytes, at >= applied)
            if nbytes < len(piece.digests) // 8 * TABLE_ROW.size:
                raise ValueError("a patch is shorter than its table")
            patches.append(Patch(locations[file], offset, nbytes, steps[file]))
        piece.chain = Chain(content_hash, first_step, tuple(patches), applied)

    with parsing_index(index):
        TENSOR_COUNT.check(len(tensors := document[TENSORS_KEY]), index)
        return {
            name: tiled_entry(name, fields, locations, add_chain, index)
            for name, fields in tensors.items()
        }


def piece_row(piece: Piece, numbers: Mapping[Location, int]) -> list[Any]:
    """The inverse of parsing, for a piece that has its `start` and `shape`."""
    assert piece.chain is not None
    content_hash, first_step, patches, applied = piece.chain
    rows = [(numbers[patch.file], patch.offset, patch.nbytes) for patch in patches]
    place = numbers[piece.file], piece.offset, piece.start, piece.shape
    return [*place, content_hash, piece.digests.hex(), first_step, applied, rows]


def _explain_missing(explain: Callable[[Location], Exception], file: Location) -> Exception:
    if not isinstance(error := explain(file), DataLossError):
        return error
    return DataLossError(
        "this file is missing. The step is part of an incremental run, and keeps its tensors in "
        f"the run's folder {SHARED_FOLDER}. If it was copied without that, copy the whole run, or "
        "copy the step with `tensorquay cp` or `convert`, which make a folder that stands alone",
        url=str(file),
    )
