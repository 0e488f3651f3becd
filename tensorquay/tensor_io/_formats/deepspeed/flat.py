"""Describes a tensor whose elements, in C order, are ranges of flat partitions."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from tensorquay.tensor_io._model.index import Entry, Shape

Run = tuple[Entry, int, int]
"""A partition, and the first element and the number of elements that are taken from it."""


class Joined:
    """Partitions, end to end."""

    def __init__(self, partitions: Sequence[Entry]) -> None:
        self._partitions = [it for it in partitions if it.nbytes]
        self._starts = [0, *accumulate(math.prod(it.shape) for it in self._partitions)]
        self.size = self._starts[-1]

    def runs(self, begin: int, count: int) -> Iterator[Run]:
        """The range must lie inside."""
        number, end = bisect_right(self._starts, begin) - 1, begin + count
        while begin < end:
            stop = min(end, self._starts[number + 1])
            yield self._partitions[number], begin - self._starts[number], stop - begin
            begin, number = stop, number + 1


def boxes(shape: Shape, begin: int, end: int) -> Iterator[tuple[Shape, Shape]]:
    """The starts and shapes of the boxes that make up a flat range: under two for each axis."""
    if (begin, end) == (0, math.prod(shape)):
        yield (0,) * len(shape), shape
        return
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while begin < end:
        start = tuple(begin // step % size for step, size in zip(steps, shape, strict=True))
        axis = next(n for n, step in enumerate(steps) if not begin % step and step <= end - begin)
        rows = min((end - begin) // steps[axis], shape[axis] - start[axis])
        yield start, (*(1,) * axis, rows, *shape[axis + 1 :])
        begin += rows * steps[axis]


def gathered(name: str, like: Entry, shape: Shape, runs: Iterable[Run]) -> Entry:
    """The runs fill the tensor. Their partitions are plain elements of the dtype of `like`."""
    pieces, filled, itemsize = [], 0, like.dtype.itemsize
    for partition, first, count in runs:
        (whole,) = partition.pieces
        for start, sizes in boxes(shape, filled, filled + count):
            at = whole.first + first * itemsize
            if whole.checksum is None:
                piece = replace(whole, offset=whole.offset + at, first=0)
                piece.nbytes = math.prod(sizes) * itemsize
            else:
                # A small view of a storage is checked at once: no load would reach half of that.
                piece = replace(whole, first=at, is_partition=2 * partition.nbytes >= whole.nbytes)
            if sizes != shape:
                piece.start, piece.shape = start, sizes
            pieces.append(piece)
            first += math.prod(sizes)
        filled += count
    return Entry(name, like.dtype, shape, tuple(pieces))
