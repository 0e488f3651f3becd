"""One of DeepSpeed's files, with checked access to the values in it."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tensorquay.plugin_api._errors import DataLossError, NotFoundError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.deepspeed.paths import refusal
from tensorquay.tensor_io._formats.parsing import corrupt, listed
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._formats.torch import PYTORCH, reader
from tensorquay.tensor_io._formats.zip import Archive
from tensorquay.tensor_io._model import dtypes, oddities, stand_ins
from tensorquay.tensor_io._model.index import Array, CheckpointIndex, Entry, Shape, TensorRef
from tensorquay.tensor_io._model.limits import element_count

T = TypeVar("T")
FLOAT32 = np.dtype(np.float32)
_RANK = re.compile(r"zero_pp_rank_(\d+)_mp_rank_00_(?:model|optim)_states(?:/|\.pt\Z)")


def missing(location: Location) -> DataLossError:
    """Not a NotFoundError, which a training script would take for "start from scratch"."""
    return DataLossError(
        f"{location.name} is missing, so the DeepSpeed checkpoint is incomplete; "
        "gather the files of every rank in one folder",
        url=str(location),
    )


def find(value: Any, *keys: object) -> Any:
    """What nested dicts hold under these keys, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _parse(source: Source, location: Location) -> CheckpointIndex:
    head = source.read_start(location, 64)
    if re.match(PYTORCH.signature, head, re.DOTALL):
        return reader.parse_legacy(source, location)
    if head.startswith(b"version https://git-lfs"):
        problem = "this is a Git LFS pointer, not the weights; run `git lfs pull` to fetch them"
        raise DataLossError(problem, url=str(location))
    _require_own_rank(archive := Archive(source, location))
    if index := reader.probe_archive(archive):
        return index
    raise corrupt(location, "torch.save did not write this archive")


def _require_own_rank(archive: Archive) -> None:
    """The state has no rank in it, but torch.save names the archive's folder after the file."""
    named = _RANK.search(archive.location.name)
    saved = _RANK.search(next(iter(archive.members), ""))
    if named and saved and named[1] != saved[1]:
        raise DataLossError(
            f"this file was saved by rank {saved[1]:.20}, yet has the name of rank {named[1]}; "
            "give each rank's file the name that it was saved under",
            url=str(archive.location),
        )


class StatesFile:
    def __init__(self, source: Source, location: Location) -> None:
        self.location, self._source = location, source
        try:
            self.size = source.file(location).size
        except NotFoundError as cause:
            raise missing(location) from cause
        # Every such file has objects that become placeholders, and the weights need none of them.
        with oddities.collecting():
            index = _parse(source, location)
        self.state, self._entries = index.tree, index.entries

    def expect(self, value: Any, kind: type[T], what: str) -> T:
        if not isinstance(value, kind):
            raise refusal(self.location, f"an unknown form of {what}")
        return value

    def named(self, value: Any, what: str) -> Mapping[str, Any]:
        """A dict by the names of tensors, for which None stands if it is empty."""
        found = {} if value is None else self.expect(value, dict, what)
        for name in found:
            self.expect(name, str, what)
        return found

    def shapes(self, value: Any, what: str) -> dict[str, Shape]:
        shapes = {}
        for name, shape in self.named(value, what).items():
            shapes[name] = self.expect(tuple(shape) if type(shape) is list else shape, tuple, what)
            element_count(shapes[name], name, self.location)
        return shapes

    def tensor(self, value: Any, what: str) -> Entry:
        return self._entries[self.expect(value, TensorRef, what).name]

    def partition(self, value: Any, what: str) -> Entry:
        """A tensor from which ranges can be cut."""
        entry = self.tensor(value, what)
        if entry.problem is not None:
            raise entry.problem
        if len(entry.pieces) != 1 or entry.packing or entry.pieces[0].strides:
            raise refusal(self.location, f"an unknown form of {what}")
        if entry.pieces[0].decode:
            raise refusal(self.location, f"compressed {what}")
        return entry

    def whole(self, value: Any, name: str, shape: Shape) -> Entry:
        entry = self.tensor(value, f"parameter {listed([name])}")
        if entry.problem is None and entry.shape != shape:
            raise corrupt(self.location, f"parameter {listed([name])} does not have its own shape")
        return replace(entry, name=name)

    def number(self, value: Any) -> object:
        """A plain number, or the bytes of a tensor that has one element. Otherwise None."""
        if type(value) is not TensorRef:
            return repr(value) if type(value) in (int, float) else None
        entry = self._entries[value.name]
        if entry.problem or math.prod(entry.shape) != 1 or (piece := entry.pieces[0]).decode:
            return None
        where = piece.offset + piece.first, entry.nbytes
        return self._source.read(self.location, *where)


def widened(name: str, entry: Entry) -> Entry:
    """A buffer as DeepSpeed's own reader gives it: as float32, if it is of any floating type."""
    if entry.problem or entry.dtype == FLOAT32 or not dtypes.is_floating(entry.dtype):
        return replace(entry, name=name)
    piece, decode = entry.pieces[0], partial(_decode_widened, entry)
    cast = replace(piece, decode=decode, strides=None, unchecked=not entry.is_checksummed)
    cast.decoded_bytes += math.prod(entry.shape) * FLOAT32.itemsize
    return Entry(name, FLOAT32, entry.shape, (cast,))


def _decode_widened(entry: Entry, stored: memoryview, verify: bool) -> Array:
    if (piece := entry.pieces[0]).decode:
        return stand_ins.cast(piece.decode(stored, verify), FLOAT32)
    values: Array = np.ndarray(entry.shape, entry.dtype, stored, piece.first, piece.strides)
    return stand_ins.cast(values.byteswap() if piece.swapped else values, FLOAT32)
