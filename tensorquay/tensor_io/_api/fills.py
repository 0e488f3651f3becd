"""Plans the reads that fill existing tensors in place."""

import math
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from tensorquay.filesystems._core.runtime import runtime
from tensorquay.tensor_io._api.matching import misfit
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._frameworks import Footprint, Ranges, footprint_of, framework_of
from tensorquay.tensor_io._frameworks.stateful import is_meta, tie_of
from tensorquay.tensor_io._model import dtypes
from tensorquay.tensor_io._model.checksums import ChunkedXxh3
from tensorquay.tensor_io._model.index import Entry, Shape
from tensorquay.tensor_io._read.casts import Casts
from tensorquay.tensor_io._read.handle import TensorHandle
from tensorquay.tensor_io._read.materialize import LoadOptions
from tensorquay.tensor_io._read.planner import ReadPlan
from tensorquay.tensor_io._read.refresh import RefreshPlan
from tensorquay.tensor_io._state.leaves import division_of, is_divided


class MisfitError(Exception):
    """A sound target and a stored tensor do not fit each other."""


class Target:
    """A tensor to fill. Making one raises TypeError if it cannot be filled with anything."""

    def __init__(self, name: str, tensor: Any, tie: Hashable, casts: bool) -> None:
        self.tensor, self.casts = tensor, casts
        shape, local, boxes = division_of(tensor) if is_divided(tensor) else (None, tensor, None)
        if (framework := framework_of(local)) is None:
            raise TypeError(f"a {type(local).__name__} cannot be filled")
        try:
            have, _, memory = framework.describe(name, local)
        except TypeError:
            if is_meta(local):
                raise TypeError("it is on the meta device; pass its module, or use like=") from None
            raise
        self.is_divided = boxes is not None
        self.framework, self.dtype, self.nbytes = framework, have.dtype, have.nbytes
        self.shape = have.shape if shape is None else shape
        self.boxes: list[tuple[Shape, Any]] = [((), tensor)] if boxes is None else boxes
        if tie is None:
            tie = tie_of(tensor) if memory is None else memory
        self.tie: Hashable = tie
        """Equal for tied targets, or None."""


class Fills:
    """Plans the reads of one tensor after another, and notes which memory each will fill."""

    def __init__(self, source: Source, options: LoadOptions, since: int | None = None) -> None:
        """`since` is the step that the tensors are said to hold."""
        self._source, self._options = source, options
        self.plan = ReadPlan(source) if since is None else RefreshPlan(source, since)
        self.casts = Casts()
        self._filled_from: dict[Hashable, tuple[str, Entry, Any, Shape]] = {}
        self.footprints: list[tuple[str, Footprint]] = []
        self.box_sizes: list[int] = []

    def add(self, name: str, target: Target, entry: Entry) -> Any:
        """Gives the tensor that will have the values. Raises MisfitError or TypeError."""
        entry.require_readable()
        dtype = self._options.dtype_for(entry)
        is_free = target.casts and self._options.dtype is None
        if is_free and dtypes.is_floating(dtype) and dtypes.is_floating(target.dtype):
            dtype = target.dtype
        if (target.shape, target.dtype) != (entry.shape, dtype):
            raise MisfitError(misfit(target.dtype, target.shape, dtype, entry.shape))
        if self._options.dtype is not None:
            self.casts.note_if_quantized(name, entry)
        corner = target.boxes[0][0] if target.boxes else ()
        if target.tie in self._filled_from:
            other, others_entry, first, others_corner = self._filled_from[target.tie]
            if corner != others_corner or not self._are_equal(entry, others_entry, target):
                raise MisfitError(f"it is tied to {other!r}, but their stored values differ")
            return first if target.casts else target.tensor  # A module may give copies.
        for start, box in target.boxes:
            destination = target.framework.destination(box)
            filled = self.casts.into(name, entry, destination, dtype)
            add = self.plan.add_held if dtype == entry.dtype else self.plan.add
            add(entry, filled, _ranges(start, box) if start else None)
            self.footprints.append((name, footprint_of(destination)))
            self.box_sizes.append(target.nbytes // len(target.boxes))
        if target.tie is not None:
            self._filled_from[target.tie] = name, entry, target.tensor, corner
        return target.tensor

    def filled(self, tie: Hashable) -> Any:
        """The tensor that is to be filled among those with this tie, or None."""
        return self._filled_from[tie][2] if tie in self._filled_from else None

    def _are_equal(self, first: Entry, second: Entry, target: Target) -> bool:
        """Whether two stored tensors agree where `target` is. Reads them unless hashes tell."""
        if first is second:
            return True
        if (first.dtype, first.shape) != (second.dtype, second.shape):
            return False
        if self._source.verify and (hashes := _hashes(first)) and hashes == _hashes(second):
            return True
        handles = [TensorHandle(self._source, entry.name, entry) for entry in (first, second)]
        for start, box in target.boxes:
            for key in _slabs(first, _ranges(start, box) or tuple(map(range, first.shape))):
                one, other = (it._read_slice(key, bulk=True).reshape(-1) for it in handles)
                if not np.array_equal(one.view(np.uint8), other.view(np.uint8)):
                    return False
        return True


def _ranges(start: Shape, box: Any) -> Ranges:
    return tuple(range(at, at + size) for at, size in zip(start, box.shape, strict=False))


def _hashes(entry: Entry) -> list[tuple[Any, ...]]:
    if not all(isinstance(it.checksum, ChunkedXxh3) and not it.strides for it in entry.pieces):
        return []
    return [(it.start, it.shape, it.checksum, it.digests) for it in entry.pieces]


def _slabs(entry: Entry, box: Ranges) -> Iterator[tuple[slice, ...]]:
    """Cuts a box into runs of rows, of which two fit in the buffer budget."""
    key = tuple(slice(axis.start, axis.stop) for axis in box)
    if not box or entry.is_decoded_whole:  # Each run would decode it all.
        yield key
        return
    row_bytes = math.prod(map(len, box[1:])) * entry.dtype.itemsize
    step = max(1, runtime.settings.io.max_buffer_bytes // 8 // max(row_bytes, 1))
    for first in box[0][::step]:
        yield slice(first, min(first + step, box[0].stop)), *key[1:]
