"""The blocks in RAM, and the policy that decides which of them stay.

Invariants, all under `lock`, which is never held during I/O:

- `blocks` has every block that a new read may use. One that is removed while FETCHING still
  serves the threads that already wait for it, and is not kept.
- A FETCHING block has a running thread that will land it. Nobody waits for a CREATED block.
- A block that costs memory is in one segment, and the segments' costs sum to at most `capacity`:
  `ahead` has prefetched blocks that nobody has read yet, `probation` what has been read once,
  and `protected` what has been read again. Eviction takes from probation, so a scan, which
  reads nothing twice, displaces only its own kind.
- `_evicted` remembers what was read of the last `capacity` bytes to be evicted. Without it, a new
  working set that is larger than probation would never be seen to be read again.
"""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

from tensorquay.cache._blocks import Account, Block, FetchState, FileKey, Flight, Segment

CREATED, FETCHING, FINISHED, ERROR = FetchState

_PROTECTED_SHARE = 0.75
_LEAST_COST = 1024  # About what the records of a block take, so that tiny files are bounded too.
_PRUNE_INTERVAL = 1.0


class Listing(NamedTuple):
    file: FileKey
    position: int
    account: Account
    state: FetchState
    nbytes: int


class _Evicted(NamedTuple):
    read_from: int
    read_to: int
    evicted_at: int


M = TypeVar("M", bound=Callable[..., Any])


def _locked(method: M) -> M:
    """For a method with a loop: Python 3.13 can leave its own `with` unexited on Ctrl-C there."""

    @wraps(method)
    def locked(self: "BlockPool", *arguments: Any) -> Any:
        with self.lock:
            return method(self, *arguments)

    return cast(M, locked)


class BlockPool:
    def __init__(self, capacity: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.capacity = capacity
        self.clock = clock
        self.blocks: dict[tuple[FileKey, int], Block] = {}
        self._loaded = 0  # Bytes ever fetched: the clock by which unread blocks age.
        self._evicted_cost = 0  # Ever: the clock by which evicted blocks are forgotten.
        self._pruned_at = clock()
        self.after_fork()

    def after_fork(self) -> None:
        """Keeps the finished blocks. A thread that is gone may have been changing the segments."""
        self.lock = threading.Lock()
        self._by_name: dict[Hashable, set[Block]] = {}
        self._evicted: OrderedDict[tuple[FileKey, int], _Evicted] = OrderedDict()
        self.deferred: deque[Callable[[], None]] = deque()
        self._ahead, self._probation, self._protected = Segment(), Segment(), Segment()
        kept = [block for block in self.blocks.values() if block.state is FINISHED]
        self.blocks = {}
        for block in kept:
            block.segment = None
            self._add(block)
            self._place(block, self._probation)
        self._trim()

    def resize(self, capacity: int) -> None:
        with self.lock:
            self.capacity = capacity
            self._trim()

    @property
    def spare(self) -> int:
        """Bytes that can be filled without evicting the working set."""
        return self.capacity - self._protected.cost

    def touch(self, block: Block, start: int, stop: int, revisit: bool) -> None:
        """Records a read of part of a finished block. The caller holds the lock.

        A scan makes many small reads of one block, which may overlap a little, so a block is
        promoted only for bytes that are read again on a later visit, or again and again.
        """
        segment = block.segment
        if segment is self._protected:
            segment.blocks.move_to_end(block)
            return
        if segment is None:
            return
        repeated = start < block.read_to and stop > block.read_from
        if start < block.read_from or not block.served:
            block.read_from = start
        if stop > block.read_to:
            block.read_to = stop
        block.served += stop - start
        if repeated and (revisit or block.served > 2 * (block.read_to - block.read_from)):
            self._place(block, self._protected)
            self._trim()
        elif segment is self._probation:
            segment.blocks.move_to_end(block)
        else:
            self._place(block, self._probation)

    @_locked
    def find(self, file: FileKey, indices: Iterable[int]) -> dict[int, Block]:
        """Those of the blocks that are there, in any state, and not stale."""
        self._tidy()
        return {index: block for index in indices if (block := self._fresh(file, index))}

    @_locked
    def plan(self, file: FileKey, run: range, account: Account, share: float) -> list[Block] | None:
        """Creates the missing blocks of a run that is to be fetched ahead of its reader.

        Gives None if unread blocks would then take more than `share` of the spare capacity.
        """
        found = {index: self._fresh(file, index) for index in run}
        planned = [Block((file, index), account) for index in run if found[index] is None]
        if self._ahead.cost + sum(block.length for block in planned) > self.spare * share:
            return None
        for block in found.values():
            if block is not None and block.segment is self._probation:
                self._place(block, self._probation)  # It is about to be read.
        for block in planned:
            block.planned_at = self._loaded
            self._place(self._add(block), self._ahead)
        self._trim()
        return planned

    @_locked
    def claim(self, flight: Flight, file: FileKey, run: range, account: Account) -> None:
        """Gives `flight` the start of `run`, up to a block that is ready or being fetched."""
        for index in run:
            block = self._fresh(file, index)
            if block is None or block.state is ERROR:
                block = self._add(Block((file, index), account))
            elif block.state is not CREATED:
                return
            self._board(flight, block)

    @_locked
    def claim_planned(self, flight: Flight, planned: Sequence[Block]) -> None:
        """Gives `flight` the first run of the blocks that no reader has claimed meanwhile."""
        for block in planned:
            if block.state is CREATED and self.blocks.get(block.key) is block:
                if flight.blocks and block.index != flight.blocks[-1].index + 1:
                    return
                self._board(flight, block)

    def land(self, flight: Flight, buffers: Sequence[memoryview] | None) -> None:
        """Ends a flight with its data, or with None after a failure. A second call does nothing."""
        self._land(flight, buffers, self.clock())
        flight.landed.set()

    @_locked
    def _land(self, flight: Flight, buffers: Sequence[memoryview] | None, now: float) -> None:
        for position, block in enumerate(flight.blocks):
            if block.flight is not flight:
                continue
            if buffers is None:
                block.state = ERROR
            else:
                block.data, block.fetched_at, block.state = buffers[position], now, FINISHED
                self._loaded += len(block.data)
            block.flight = None
            if self.blocks.get(block.key) is block:
                unread = block.state is FINISHED and block.segment is self._ahead
                self._place(block, self._ahead if unread else self._probation)
        flight.blocks = []
        self._trim()

    def abandon(self, planned: Iterable[Block]) -> None:
        """Gives up blocks that will not be read. Safe in a finalizer: it never waits."""

        def release() -> None:
            for block in planned:
                if block.state is CREATED:
                    self._remove(block)
                elif block.segment is self._ahead:
                    self._place(block, self._probation)

        self._defer(release)

    def remove_file(self, name: Hashable) -> None:
        """Removes every version of a file. Safe in a finalizer, and no later `find` sees them."""

        def remove() -> None:
            for block in list(self._by_name.get(name, ())):
                self._remove(block)

        self._defer(remove)

    def remove_where(self, unwanted: Callable[[Block], object]) -> None:
        with self.lock:
            self._remove_where(unwanted)

    def snapshot(self) -> list[Listing]:
        """Every block as it is at one moment, after pruning the stale ones."""
        with self.lock:
            self._tidy(prune=True)
            return [
                Listing(*block.key, block.account, block.state, len(block.data))
                for block in self.blocks.values()
            ]

    def is_stale(self, block: Block) -> bool:
        limit = block.account.max_staleness
        return bool(limit) and block.state is FINISHED and self.clock() - block.fetched_at > limit

    def _defer(self, change: Callable[[], None]) -> None:
        # The collector can run a finalizer in a thread that holds the lock.
        self.deferred.append(change)
        if not self.lock.locked():
            with self.lock:
                self._tidy()

    def _tidy(self, *, prune: bool = False) -> None:
        while self.deferred:
            self.deferred.popleft()()
        if prune or self.clock() - self._pruned_at >= _PRUNE_INTERVAL:
            self._pruned_at = self.clock()
            self._remove_where(self.is_stale)

    def _fresh(self, file: FileKey, index: int) -> Block | None:
        block = self.blocks.get((file, index))
        if block is not None and self.is_stale(block):
            self._remove(block)
            return None
        return block

    def _board(self, flight: Flight, block: Block) -> None:
        flight.blocks.append(block)
        block.flight, block.state = flight, FETCHING

    def _add(self, block: Block) -> Block:
        if (old := self.blocks.get(block.key)) is not None:
            self._remove(old)
        if (earlier := self._evicted.pop(block.key, None)) is not None:
            block.read_from, block.read_to = earlier.read_from, earlier.read_to
        self._by_name.setdefault(block.key[0].name, set()).add(block)
        self.blocks[block.key] = block
        return block

    def _remove_where(self, unwanted: Callable[[Block], object]) -> None:
        for block in list(filter(unwanted, self.blocks.values())):
            self._remove(block)

    def _remove(self, block: Block) -> None:
        self._place(block, None)
        if self.blocks.get(block.key) is block:
            del self.blocks[block.key]
            name = block.key[0].name
            self._by_name[name].discard(block)
            if not self._by_name[name]:
                del self._by_name[name]

    def _place(self, block: Block, segment: Segment | None) -> None:
        """Makes `block` the most recent of `segment`.

        Nothing is called between a change of membership and its sum, so Ctrl-C cannot part them.
        """
        length = 0 if block.state is ERROR else block.length
        cost = max(length, min(_LEAST_COST, block.key[0].block_size))
        if block.segment is not None:
            del block.segment.blocks[block]
            block.segment.cost -= block.cost
        block.segment, block.cost = segment, cost
        if segment is not None:
            segment.blocks[block] = None
            segment.cost += cost

    def _trim(self) -> None:
        ahead, probation, protected = self._ahead, self._probation, self._protected
        while protected.cost > self.capacity * _PROTECTED_SHARE:
            self._place(protected.oldest, probation)
        while ahead.cost and self._loaded - ahead.oldest.planned_at > 2 * self.capacity:
            self._place(ahead.oldest, probation)  # Its reader has gone elsewhere.
        while ahead.cost + probation.cost + protected.cost > self.capacity:
            self._evict(
                (probation if probation.cost else ahead if ahead.cost else protected).oldest
            )

    def _evict(self, block: Block) -> None:
        block.account.evictions += block.state is FINISHED
        self._remove(block)
        if block.served:
            self._evicted_cost += block.cost
            self._evicted[block.key] = _Evicted(block.read_from, block.read_to, self._evicted_cost)
            horizon = self._evicted_cost - self.capacity
            while self._evicted and next(iter(self._evicted.values())).evicted_at <= horizon:
                self._evicted.popitem(last=False)
