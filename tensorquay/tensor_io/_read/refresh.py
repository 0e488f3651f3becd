"""Fills tensors that already hold an earlier step, and fetches only what differs.

Nothing is taken on trust. A chunk is kept if it has the new step's checksum, patched if that gives
it the checksum, and read otherwise.
"""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from xxhash import xxh3_64_digest

from tensorquay.filesystems._core.runtime import runtime
from tensorquay.plugin_api._errors import DataLossError
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.checksums import ChunkedXxh3
from tensorquay.tensor_io._model.index import Array, Entry, Patch, Piece
from tensorquay.tensor_io._model.layout import Window, overlap
from tensorquay.tensor_io._model.outgoing import STAGING_BYTES, batches, raw_bytes
from tensorquay.tensor_io._model.progress import Progress
from tensorquay.tensor_io._read.patching import Frames, Wanted, chunk_size_of, chunks_in
from tensorquay.tensor_io._read.planner import Destination, ReadPlan


@dataclass(eq=False)
class _Region:
    """A run of a piece's bytes that a destination holds."""

    entry: Entry
    piece: Piece
    window: Window
    destination: Any
    patches: Sequence[Patch]
    """Those that lead from the held step to this one."""
    values: Array = field(init=False)
    """The destination's own memory, or a copy of the box if that is strided or on a device."""
    stale: list[int] = field(init=False)
    """The chunks that do not have the new values yet."""
    is_changed: bool = False

    @property
    def is_in_place(self) -> bool:
        is_array = isinstance(self.destination, np.ndarray)
        return is_array and self.destination[(*self.window.box, ...)].flags.c_contiguous

    @property
    def nbytes(self) -> int:
        """The memory that it takes to refresh."""
        patched = sum(patch.nbytes for patch in self.patches) * self.window.extent
        return patched // self.piece.nbytes + (0 if self.is_in_place else self.window.extent)

    @property
    def chunks(self) -> range:
        return chunks_in(self.piece, self.window.first, self.window.first + self.window.extent)

    def memory_of(self, number: int) -> memoryview | None:
        """None for a chunk that is only partly in the region, which cannot be checked."""
        size, first = chunk_size_of(self.piece), self.window.first
        begin, end = number * size - first, min((number + 1) * size, self.piece.nbytes) - first
        return raw_bytes(self.values)[begin:end] if 0 <= begin < end <= self.window.extent else None

    def is_right(self, number: int, data: memoryview | None) -> bool:
        return data is not None and self.piece.digests.startswith(xxh3_64_digest(data), 8 * number)

    def look(self) -> None:
        self.values = np.require(self.destination[(*self.window.box, ...)], None, ["C", "W"])
        self.stale = [n for n in self.chunks if not self.is_right(n, self.memory_of(n))]
        self.is_changed = bool(self.stale)

    def patch(self, frames: Frames, numbers: Sequence[int]) -> list[int]:
        """Gives the chunks that stay stale. Each is tried on a copy, so none is left garbled."""
        size, stale = chunk_size_of(self.piece), []
        scratch = np.empty(min(size, self.piece.nbytes), np.uint8).data
        for number in numbers:
            if (memory := self.memory_of(number)) is not None:
                (trial := scratch[: len(memory)])[:] = memory
                with suppress(DataLossError):
                    frames.apply(self.piece, number * size, trial)
                if self.is_right(number, trial):
                    memory[:] = trial
                    continue
            stale.append(number)
        return stale

    def take(self, begin: int, data: memoryview) -> None:
        """Copies what the region has of these bytes, which start at `begin` in the piece."""
        skipped, at = max(self.window.first - begin, 0), max(begin - self.window.first, 0)
        target = raw_bytes(self.values)[at : at + len(data) - skipped]
        target[:] = data[skipped : skipped + len(target)]

    def finish(self) -> None:
        if self.is_changed and not self.is_in_place:
            self.destination[(*self.window.box, ...)] = self.values
        del self.values


class RefreshPlan(ReadPlan):
    """A plan whose destinations are thought to hold the step `since`."""

    def __init__(self, source: Source, since: int) -> None:
        super().__init__(source)
        self._since = since
        self._regions: list[_Region] = []

    def add_held(
        self, entry: Entry, destination: Destination, ranges: tuple[range, ...] | None = None
    ) -> None:
        if isinstance(destination, np.ndarray) and not destination.dtype.isnative:
            self.add(entry, destination, ranges)  # Its memory is not in the stored byte order.
            return
        for piece in entry.pieces:
            found = overlap(entry, piece, ranges or tuple(map(range, entry.shape)))
            is_chunked = isinstance(piece.checksum, ChunkedXxh3) and piece.strides is None
            if found and is_chunked and piece.nbytes and found[0].is_c_contiguous:
                region = _Region(entry, piece, found[0], destination, self._patches_for(piece))
                self._regions.append(region)
            elif found:
                self.add(replace(entry, pieces=(piece,)), destination, ranges)

    def run(self, progress: Progress | None = None, *, bulk: bool = False) -> None:
        progress = progress or Progress()
        regions, self._regions = self._regions, []
        progress.expect(sum(region.window.extent for region in regions))
        for batch in batches(regions, runtime.settings.io.max_buffer_bytes // 2):
            _in_parallel([region.look for region in batch])
            patched = [region for region in batch if region.stale and region.patches]
            stale = sum(self._plan_stale(region) for region in batch if not region.patches)
            read = partial(super().run, progress, bulk=True)
            runtime.workers.run_all([read, partial(self._patch, patched)])  # In one round trip.
            stale += sum(map(self._plan_stale, patched))
            progress.advance(sum(region.window.extent for region in batch) - stale)
            read()
            _in_parallel([region.finish for region in batch])
        super().run(progress, bulk=True)

    def _patches_for(self, piece: Piece) -> list[Patch]:
        if piece.chain is None or self._since < piece.chain.first_step:
            return []
        return [patch for patch in piece.chain.patches if patch.step > self._since]

    def _patch(self, regions: list[_Region]) -> None:
        wanted: dict[Piece, Wanted] = {}
        for it in regions:
            wanted.setdefault(it.piece, Wanted(it.entry, set(), it.patches))[1].update(it.chunks)
        try:
            frames = Frames(self._source, wanted)
        except DataLossError:  # The read raises it again, if the step needs that patch.
            return
        parts = [(it, numbers) for it in regions for numbers in _split(it.stale, it.piece)]
        left = _in_parallel([partial(it.patch, frames, numbers) for it, numbers in parts])
        for region in regions:
            region.stale = []
        for (region, _), numbers in zip(parts, left, strict=True):
            region.stale += numbers

    def _plan_stale(self, region: _Region) -> int:
        """Plans to read the stale chunks, and gives their bytes in the region."""
        piece, size, total = region.piece, chunk_size_of(region.piece), 0
        first, last = region.window.first, region.window.first + region.window.extent
        for _, pairs in groupby(enumerate(region.stale), lambda pair: pair[1] - pair[0]):
            for numbers in _split([number for _, number in pairs], piece):
                begin, end = numbers[0] * size, min((numbers[-1] + 1) * size, piece.nbytes)
                self.add_bytes(region.entry, piece, begin, end, partial(region.take, begin))
                total += min(end, last) - max(begin, first)
        return total


def _split(numbers: list[int], piece: Piece) -> list[list[int]]:
    """Cuts a list of chunks into tasks of a bounded size."""
    count = math.ceil(STAGING_BYTES / chunk_size_of(piece))
    return [numbers[at : at + count] for at in range(0, len(numbers), count)]


def _in_parallel(tasks: Sequence[Callable[[], Any]]) -> list[Any]:
    return runtime.workers.run_all(tasks, os.cpu_count() or 1)
