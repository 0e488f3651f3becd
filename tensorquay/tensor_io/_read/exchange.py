"""Lets the ranks that divide the same rows of a tensor fetch those rows once between them.

A checksum chunk spans whole rows, so a rank cannot fetch its columns alone. Instead, the ranks that
need the same rows form a team. Each reads and verifies one share of the rows, and sends the others
their columns of it. Only bytes travel, so no dtype can be altered on the way.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, Protocol, cast

import numpy as np
from xxhash import xxh3_64_digest

from tensorquay.filesystems._core.runtime import runtime
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._frameworks import Exchanging, Ranges, Teams
from tensorquay.tensor_io._model.checksums import ChunkedXxh3
from tensorquay.tensor_io._model.index import Array, Entry
from tensorquay.tensor_io._model.layout import overlap
from tensorquay.tensor_io._model.outgoing import batches
from tensorquay.tensor_io._model.progress import Progress
from tensorquay.tensor_io._read.casts import Casts
from tensorquay.tensor_io._read.groups import Group
from tensorquay.tensor_io._read.planner import ReadPlan
from tensorquay.tensor_io._read.spans import WIDEST_GAP

_LEAST_GAIN = 1.1
_MOST_ROUND_BYTES = 16 << 20


class Ranks(Protocol):
    """The operation of a load that every rank makes."""

    rank: int
    world_size: int

    def agree(self, value: bytes) -> bool: ...

    @property
    def barrier(self) -> Callable[[], None]: ...


class Split(NamedTuple):
    """How the ranks share the reading of one tensor. It is the same on all of them."""

    teams: Teams
    boxes: Sequence[list[Ranges]]
    """What each rank needs."""
    axis: int
    """The shares are cut along this axis."""
    slot: int
    """The most bytes that one rank sends to another."""

    def share(self, entry: Entry, box: Ranges, member: int) -> Ranges:
        """What a team's `member` reads of the rows of `box`."""
        rows = (box[0], *map(range, entry.shape[1:]))
        line, size = rows[self.axis], len(self.teams[0])
        cut = line[len(line) * member // size : len(line) * (member + 1) // size]
        return (*rows[: self.axis], cut, *rows[self.axis + 1 :])


def _split_of(entry: Entry, boxes: Sequence[list[Ranges]]) -> Split | None:
    """None if the ranks would fetch no less that way, or would form teams of unequal sizes."""
    if not entry.shape or not entry.nbytes:
        return None
    by_rows: dict[frozenset[range], list[int]] = {}
    for rank, own in enumerate(boxes):
        by_rows.setdefault(frozenset(box[0] for box in own), []).append(rank)
    teams, first = tuple(map(tuple, by_rows.values())), next(filter(None, boxes))
    if (size := len(teams[0])) == 1 or any(len(team) != size for team in teams):
        return None
    # All ranks judge by one rank's costs, so that they come to the same choice.
    alone = sum(_fetched(entry, box) for box in first)
    if alone <= _LEAST_GAIN * sum(_nbytes(entry, box) for box in first):
        return None

    def cost(split: Split) -> int:  # The last member's share is the largest.
        return sum(_fetched(entry, it) for it in {split.share(entry, it, size - 1) for it in first})

    best = min((Split(teams, boxes, axis, 0) for axis in range(len(entry.shape))), key=cost)
    if alone <= _LEAST_GAIN * cost(best):
        return None

    def most_sent(box: Ranges) -> int:
        largest = best.share(entry, box, size - 1)
        return _nbytes(
            entry, tuple(min(lines, key=len) for lines in zip(box, largest, strict=True))
        )

    return best._replace(slot=max(sum(map(most_sent, own)) for own in boxes))


class Shared(NamedTuple):
    """A tensor of `group` whose reading the ranks share."""

    group: Group
    entry: Entry
    split: Split

    @property
    def nbytes(self) -> int:
        return self.split.slot * len(self.split.teams[0])


class Exchange:
    """Every rank makes one. It takes no `tensors` unless all can exchange the very same ones."""

    def __init__(self, ranks: Ranks, wanted: Iterable[tuple[Group, Entry]]) -> None:
        self.tensors: list[Shared] = []
        self._ranks, self._budget = ranks, runtime.settings.io.max_buffer_bytes
        offered = [
            Shared(group, entry, split)
            for group, entry in wanted
            if (boxes := group.boxes_by_rank(entry, ranks.rank, ranks.world_size))
            and (split := _split_of(entry, boxes))
        ]
        offered.sort(key=lambda it: it.split.teams)
        # Collectives from another thread could interleave with those of the training loop.
        is_offering = offered and threading.current_thread() is threading.main_thread()
        offer = ascii([self._budget, *((_identity(it.entry), it.split) for it in offered)])
        if not ranks.agree(xxh3_64_digest(offer.encode()) if is_offering else b""):
            return
        nbytes, self._swaps = min(_MOST_ROUND_BYTES, self._budget // 4), {}
        for teams, framework in {it.split.teams: it.group.framework for it in offered}.items():
            swap = cast(Exchanging, framework).all_to_all(teams, nbytes, ranks.agree)
            if swap is None:
                return
            self._swaps[teams] = swap
        self.tensors = offered

    def spared_bytes(self) -> int:
        """By how much this rank's boxes exceed its shares."""
        needed = sum(it.group.nbytes(it.entry) for it in self.tensors)
        return needed - sum(
            _nbytes(it.entry, box) for it in self.tensors for box in self._shares(it)
        )

    def run(
        self, source: Source, progress: Progress | None, casts: Casts, names: dict[Entry, str]
    ) -> None:
        """Makes the `tensors` in their groups. `names` is as for `Group.prepare`."""

        def fill(batch: list[Shared]) -> None:
            teams, ends = batch[0].split.teams, np.cumsum([it.split.slot for it in batch])
            slots = np.zeros((len(teams[0]), ends[-1]), np.uint8)
            views = np.split(slots, ends[:-1], axis=1)
            self._read(ReadPlan(source), batch, views, progress)
            # A collective would wait for ever for a rank whose read has failed. This raises.
            self._ranks.barrier()
            self._swaps[teams](slots)
            for (group, entry, split), view in zip(batch, views, strict=True):
                made = group.allocate_boxes(entry, casts, names.get(entry, entry.name))
                for member, slot in enumerate(view):
                    for box, part, values in _packed(entry, split, self._ranks.rank, member, slot):
                        made[box][_within(part, box)] = values

        for _, tensors in groupby(self.tensors, lambda it: it.split.teams):
            for batch in batches(tensors, self._budget // 2):
                fill(batch)  # Its slots are freed before the devices get their copies.
                for it in batch:
                    it.group.finish()

    def _team(self, split: Split) -> tuple[int, ...]:
        return next(team for team in split.teams if self._ranks.rank in team)

    def _shares(self, it: Shared) -> set[Ranges]:
        member = self._team(it.split).index(rank := self._ranks.rank)
        return {it.split.share(it.entry, box, member) for box in it.split.boxes[rank]}

    def _read(
        self, plan: ReadPlan, batch: list[Shared], views: list[Array], progress: Progress | None
    ) -> None:
        """Reads this rank's shares, and copies them to the slots of the ranks that need them."""
        shares = {}
        for it in batch:
            for share in self._shares(it):
                shares[it.entry, share] = np.empty(tuple(map(len, share)), it.entry.dtype)
        for (entry, share), values in shares.items():
            plan.add(entry, values, share)
        plan.skip_other_ranks_rows([values.nbytes for values in shares.values()])
        plan.run(progress, bulk=True)
        for (_, entry, split), slots in zip(batch, views, strict=True):
            member = (team := self._team(split)).index(self._ranks.rank)
            for rank, slot in zip(team, slots, strict=True):
                for box, part, values in _packed(entry, split, rank, member, slot):
                    share = split.share(entry, box, member)
                    values[...] = shares[entry, share][_within(part, share)]


def _identity(entry: Entry) -> object:
    """Tells the tensors of a checkpoint apart, however a rank has renamed them."""
    return entry.shape, [(it.file.name, it.offset, it.first, it.strides) for it in entry.pieces]


def _packed(
    entry: Entry, split: Split, rank: int, member: int, slot: Array
) -> Iterator[tuple[Ranges, Ranges, Array]]:
    """Each box of `rank`, the part of it that `member` reads, and that part's place in a slot."""
    offset = 0
    for box in split.boxes[rank]:
        if all(part := _common(box, split.share(entry, box, member))):
            yield box, part, np.ndarray(tuple(map(len, part)), entry.dtype, slot.data, offset)
            offset += _nbytes(entry, part)


def _fetched(entry: Entry, box: Ranges) -> int:
    """About how many bytes the planner fetches for a box."""
    total = 0
    for piece in entry.pieces:
        if (found := overlap(entry, piece, box)) is None:
            continue
        chunk = piece.checksum.chunk_size if isinstance(piece.checksum, ChunkedXxh3) else 1
        if piece.decode or (piece.checksum and chunk == 1):  # It is read whole or not at all.
            total += piece.nbytes
            continue
        for part in found[0].cut(piece.nbytes, max(WIDEST_GAP, chunk)):
            end = part.first + part.extent
            total += min(end + -end % chunk, piece.nbytes) - part.first // chunk * chunk
    return total


def _common(box: Ranges, other: Ranges) -> Ranges:
    axes = zip(box, other, strict=True)
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in axes)


def _within(part: Ranges, box: Ranges) -> tuple[slice, ...]:
    axes = zip(part, box, strict=True)
    return tuple(slice(it.start - line.start, it.stop - line.start) for it, line in axes)


def _nbytes(entry: Entry, box: Ranges) -> int:
    return math.prod(map(len, box)) * entry.dtype.itemsize
