"""The earlier step that a save builds on, and which of its pieces are fit for that."""

from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._folders.manifest import stamp_of
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._tables import FileStat
from tensorquay.tensor_io._formats.folder.index import ATTEMPT_KEY, PIECES_INDEX_NAME, read_index
from tensorquay.tensor_io._formats.folder.pieces import TENSORS_KEY
from tensorquay.tensor_io._formats.incremental.index import (
    CHUNK_SIZE_KEY,
    SharedFile,
    parse_entries,
    shared_files,
    shared_folder,
    written_by,
)
from tensorquay.tensor_io._formats.safetensors.reader import tensor_type
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.annotations import SHARED_KEY
from tensorquay.tensor_io._model.checksums import ChunkedXxh3
from tensorquay.tensor_io._model.index import Entry, Piece
from tensorquay.tensor_io._model.tiling import Box
from tensorquay.tensor_io._read.planner import ReadPlan
from tensorquay.tensor_io._run.incremental import damage, notes
from tensorquay.tensor_io._run.steps import OUTAGES, Run, Step

_MOST_SEARCHED_STEPS = 10


class PieceId(NamedTuple):
    name: str
    dtype: str
    box: Box


class Baseline:
    def __init__(
        self, run: Run, number: int, metadata: Mapping[str, Any], pieces: Mapping[PieceId, Piece]
    ) -> None:
        self._run, self.number, self.pieces = run, number, pieces
        self.attempt, self.chunk_size = metadata.get(ATTEMPT_KEY), metadata.get(CHUNK_SIZE_KEY, 0)
        self.files = {file.name: file for file in map(SharedFile._make, metadata[SHARED_KEY])}

    def sound_pieces(
        self, wanted: Collection[PieceId], listing: Mapping[str, FileStat], *, in_doubt: bool
    ) -> dict[PieceId, Piece]:
        """Those whose files are whole and not condemned. `listing` is from after the claim.

        A piece is read and verified if one of its files was written to, or copied, since it was
        last known to be good. So are all if the run is `in_doubt`.
        """
        condemnations = notes.notes_among(listing, notes.CONDEMNATION)
        condemned = notes.covered(self._run, condemnations, self.files)
        if condemnations:  # One may have been carried out, and withdrawn, before we read it.
            condemned |= listing.keys() - notes.find_shared(self._run, self.files).keys()
        stats = {name: listing[name] for name in self.files.keys() & listing.keys()}
        whole = {name for name, stat in stats.items() if stat.size == self.files[name].size}
        usable = whole - condemned
        trusted = {name for name in usable if stamp_of(stats[name]) == self.files[name].stamp}
        problems: list[errors.Error] = [
            errors.DataLossError("it is missing or cut short", url=str(self._run.shared.child(it)))
            for it in sorted(self.files.keys() - whole)
            if self.files[it].is_needed
        ]
        sound, doubted = {}, []
        for key in wanted:
            names = {file.name for file in self.pieces[key].files}
            if names <= usable:
                sound[key] = _without_patches_outside(self.pieces[key], usable)
                doubted += [key] if in_doubt or not names <= trusted else []
        for key, problem in zip(doubted, self._problems_with(doubted), strict=True):
            if problem is not None:
                problems.append(problem)
                del sound[key]
        self._warn_of(problems)
        return sound

    def _problems_with(self, keys: list[PieceId]) -> list[errors.Error | None]:
        def check(key: PieceId) -> errors.Error | None:
            dtype, shape, _, packing = tensor_type(key.name, key.dtype, key.box.shape, None)
            checksum = ChunkedXxh3(int(self.chunk_size))
            piece = replace(self.pieces[key], checksum=checksum, start=None, shape=None)
            entry = Entry(key.name, dtype, shape, (piece,), packing)
            try:
                (plan := ReadPlan(source)).add_check(entry)
                plan.run(bulk=True)
            except (errors.DataLossError, errors.NotFoundError, errors.AbortedError) as problem:
                return problem
            return None

        with closing(Source(self._run.storage_options)) as source:
            source.has_patches = True
            for file in {file for key in keys for file in self.pieces[key].files}:
                runtime.forget(source.backend(file), file.path)
            return self._run.map(check, keys)

    def _warn_of(self, problems: list[errors.Error]) -> None:
        """A missing file that no step needs was only freed."""
        if numbers := damage.note_affected(self._run, problems):
            first = next((it for it in problems if damage.affected_steps(self._run, [it])), "")
            message = f"{first}. {damage.naming(numbers)}. This save does not build on them"
            warnings.warn(message, stacklevel=2)


def _without_patches_outside(piece: Piece, usable: Collection[str]) -> Piece:
    """Drops the patches for followers, if one of them is gone."""
    chain = piece.chain
    if chain is None or all(patch.file.name in usable for patch in chain.patches[: chain.applied]):
        return piece
    first_step = chain.patches[chain.applied - 1].step
    return replace(
        piece, chain=chain._replace(first_step=first_step, patches=piece.patches, applied=0)
    )


def find_baseline(run: Run, highest: int) -> Baseline | None:
    """The latest incremental step up to `highest` whose index can be read."""
    numbers = [number for number in run.folders() if number <= highest]
    for number in numbers[::-1][:_MOST_SEARCHED_STEPS]:
        step = run.find_listed(number)
        if step is None or step.index_file.name != PIECES_INDEX_NAME:
            continue
        try:
            with closing(Source(run.storage_options)) as source:
                document = read_index(source, step.index_file)
            if SHARED_KEY in document["metadata"] and _is_in_place(run, step, document):
                run.is_in_doubt |= run.has_met_damage(step)
                return Baseline(run, number, document["metadata"], _pieces(run, step, document))
        except OUTAGES:
            raise
        except errors.Error:
            continue
    return None


def _pieces(run: Run, step: Step, document: Mapping[str, Any]) -> dict[PieceId, Piece]:
    pieces = {}
    for name, entry in parse_entries(step.index_file, document, run.shared).items():
        dtype, shape = (document[TENSORS_KEY][name][key] for key in ("dtype", "shape"))
        for piece in entry.pieces:
            box = Box(piece.start or (0,) * len(shape), piece.shape or tuple(shape))
            pieces[PieceId(name, dtype, box)] = piece
    return pieces


def _is_in_place(run: Run, step: Step, document: Mapping[str, Any]) -> bool:
    """False for a link to another run's step, and for a step that was given a lower number."""
    files = shared_files(document["metadata"], step.index_file)
    is_ours = shared_folder(step.index_file, files) == run.shared
    return is_ours and all(written_by(file.name)[0] <= step.number for file in files)
