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
_LEAST_TURN_BYTES = 1 << 20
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
    slot: int = 0
    """The most bytes that one rank sends to another in one turn."""
    turns: int = 1
    """A share that would exceed the buffer budget is read and sent in several turns."""

    def share(self, entry: Entry, box: Ranges, member: int, turn: int) -> Ranges:
        """What a team's `member` reads of the rows of `box`."""
        rows = (box[0], *map(range, entry.shape[1:]))
        line, count, at = (
            rows[self.axis],
            len(self.teams[0]) * self.turns,
            member * self.turns + turn,
        )
        cut = line[len(line) * at // count : len(line) * (at + 1) // count]
        return (*rows[: self.axis], cut, *rows[self.axis + 1 :])

    def shares(self, entry: Entry, rank: int, member: int, turn: int) -> set[Ranges]:
        return set(filter(all, (self.share(entry, it, member, turn) for it in self.boxes[rank])))


def _split_of(entry: Entry, boxes: Sequence[list[Ranges]], most_bytes: int) -> Split | None:
    """None if the ranks would fetch no less that way, or would form teams of unequal sizes."""
    if not entry.shape or not entry.nbytes:
        return None
    by_rows: dict[frozenset[range], list[int]] = {}
    for rank, own in enumerate(boxes):
        by_rows.setdefault(frozenset(box[0] for box in own), []).append(rank)
    teams = tuple(map(tuple, by_rows.values()))
    if (size := len(teams[0])) == 1 or any(len(team) != size for team in teams):
        return None
    # All ranks judge by one rank's costs, so that they come to the same choice.
    judge = next(rank for rank, own in enumerate(boxes) if own)
    alone = sum(_fetched(entry, box) for box in boxes[judge])
    if alone <= _LEAST_GAIN * (needed := sum(_nbytes(entry, box) for box in boxes[judge])):
        return None
    turns = -(-needed // most_bytes)

    def cost(split: Split) -> int:  # The last member's share is the largest.
        shares = (it for turn in range(turns) for it in split.shares(entry, judge, size - 1, turn))
        return sum(_fetched(entry, it) for it in shares)

    def most_sent(split: Split, box: Ranges) -> int:
        largest = split.share(entry, box, size - 1, turns - 1)
        return _nbytes(entry, tuple(min(it, key=len) for it in zip(box, largest, strict=True)))

    splits = [Split(teams, boxes, axis, turns=turns) for axis in range(len(entry.shape))]
    splits = [
        it._replace(slot=max(sum(most_sent(it, box) for box in own) for own in boxes))
        for it in splits
    ]
    # Along a short axis, or one that the ranks divide, a few slots would hold nearly all the bytes.
    best = min((it for it in splits if it.slot * size <= 2 * most_bytes), key=cost, default=None)
    return best if best and alone > _LEAST_GAIN * cost(best) else None


class Shared(NamedTuple):
    """A tensor of `group` whose reading the ranks share."""

    group: Group
    entry: Entry
    split: Split

    @property
    def nbytes(self) -> int:
        """Those of its slots in all turns, so one with several turns is a batch of its own."""
        return self.split.slot * len(self.split.teams[0]) * self.split.turns


class Exchange:
    """Every rank makes one. It takes no `tensors` unless all can exchange the very same ones."""

    def __init__(self, ranks: Ranks, wanted: Iterable[tuple[Group, Entry]]) -> None:
        self.tensors: list[Shared] = []
        self._ranks = ranks
        # A turn holds its bytes twice: as they were read, and in their slots.
        self._turn_bytes = max(runtime.settings.io.max_buffer_bytes // 2, _LEAST_TURN_BYTES)
        offered = [
            Shared(group, entry, split)
            for group, entry in wanted
            if (boxes := group.boxes_by_rank(entry, ranks.rank, ranks.world_size))
            and (split := _split_of(entry, boxes, self._turn_bytes))
        ]
        offered.sort(key=lambda it: it.split.teams)
        # Collectives from another thread could interleave with those of the training loop.
        is_offering = offered and threading.current_thread() is threading.main_thread()
        offer = ascii([self._turn_bytes, *((_identity(it.entry), it.split) for it in offered)])
        if not ranks.agree(xxh3_64_digest(offer.encode()) if is_offering else b""):
            return
        # Every round has the same size, so a small load gets small ones.
        needed = 1 << (sum(it.nbytes for it in offered) - 1).bit_length()
        nbytes, self._swaps = min(_MOST_ROUND_BYTES, self._turn_bytes // 2, needed), {}
        for teams, framework in {it.split.teams: it.group.framework for it in offered}.items():
            swap = cast(Exchanging, framework).all_to_all(teams, nbytes, ranks.agree)
            if swap is None:
                return
            self._swaps[teams] = swap
        self.tensors = offered

    def spared_bytes(self) -> int:
        """By how much this rank's boxes exceed its shares."""
        return sum(it.group.nbytes(it.entry) for it in self.tensors) - sum(
            _nbytes(it.entry, share)
            for it in self.tensors
            for turn in range(it.split.turns)
            for share in self._shares(it, turn)
        )

    def run(
        self, source: Source, progress: Progress | None, casts: Casts, names: dict[Entry, str]
    ) -> None:
        """Makes the `tensors` in their groups. `names` is as for `Group.prepare`."""
        rank = self._ranks.rank

        def fill(batch: list[Shared]) -> None:
            teams, ends = batch[0].split.teams, np.cumsum([it.split.slot for it in batch])
            slots = np.zeros((len(teams[0]), ends[-1]), np.uint8)
            views = np.split(slots, ends[:-1], axis=1)
            made = [
                group.allocate_boxes(entry, casts, names.get(entry, entry.name))
                for group, entry, _ in batch
            ]
            for turn in range(batch[0].split.turns):
                self._read(ReadPlan(source), batch, turn, views, progress)
                # A collective would wait for ever for a rank whose read has failed. This raises.
                self._ranks.barrier()
                self._swaps[teams](slots)
                for it, view, boxes in zip(batch, views, made, strict=True):
                    for member, slot in enumerate(view):
                        for box, part, values in _packed(it, rank, member, turn, slot):
                            boxes[box][_within(part, box)] = values

        for _, tensors in groupby(self.tensors, lambda it: it.split.teams):
            for batch in batches(tensors, self._turn_bytes):
                fill(batch)  # Its slots are freed before the devices get their copies.
                for it in batch:
                    it.group.finish()

    def _team(self, split: Split) -> tuple[int, ...]:
        return next(team for team in split.teams if self._ranks.rank in team)

    def _shares(self, it: Shared, turn: int) -> set[Ranges]:
        member = self._team(it.split).index(rank := self._ranks.rank)
        return it.split.shares(it.entry, rank, member, turn)

    def _read(
        self,
        plan: ReadPlan,
        batch: list[Shared],
        turn: int,
        views: list[Array],
        progress: Progress | None,
    ) -> None:
        """Reads this rank's shares, and copies them to the slots of the ranks that need them."""
        shares = {}
        for it in batch:
            for share in self._shares(it, turn):
                shares[it.entry, share] = np.empty(tuple(map(len, share)), it.entry.dtype)
        for (entry, share), values in shares.items():
            plan.add(entry, values, share)
        if shares:
            plan.skip_other_ranks_rows([values.nbytes for values in shares.values()])
        plan.run(progress, bulk=True)
        for it, slots in zip(batch, views, strict=True):
            member = (team := self._team(it.split)).index(self._ranks.rank)
            for rank, slot in zip(team, slots, strict=True):
                for box, part, values in _packed(it, rank, member, turn, slot):
                    share = it.split.share(it.entry, box, member, turn)
                    values[...] = shares[it.entry, share][_within(part, share)]


def _identity(entry: Entry) -> object:
    """Tells the tensors of a checkpoint apart, however a rank has renamed them."""
    return entry.shape, [(it.file.name, it.offset, it.first, it.strides) for it in entry.pieces]


def _packed(
    tensor: Shared, rank: int, member: int, turn: int, slot: Array
) -> Iterator[tuple[Ranges, Ranges, Array]]:
    """Each box of `rank`, the part of it that `member` reads, and that part's place in a slot."""
    (_, entry, split), offset = tensor, 0
    for box in split.boxes[rank]:
        if all(part := _common(box, split.share(entry, box, member, turn))):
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
