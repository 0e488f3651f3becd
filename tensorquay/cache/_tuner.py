"""Replays a trace through the real pool, reader and readahead, with lengths in place of bytes."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import cast

from tensorquay.cache._blocks import Account, FileKey
from tensorquay.cache._budget import Budget
from tensorquay.cache._destination import Destination
from tensorquay.cache._pool import BlockPool
from tensorquay.cache._prefetcher import Prefetcher
from tensorquay.cache._readahead import Crowd
from tensorquay.cache._reader import Reader, Resources
from tensorquay.cache._trace import Event
from tensorquay.config import Settings

BLOCK_SIZES = (16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20)

_FEWEST_BLOCKS = 4
_CLOSE_ENOUGH = 1.05  # More memory must buy more than this much time.


@dataclass
class Outcome:
    """What a trace costs with one choice of settings. A `max_bytes` of 0 is no cache."""

    block_size: int
    max_bytes: int
    hits: int = 0
    misses: int = 0
    evictions: int = 0
    requests: int = 0
    fetched_bytes: int = 0

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)

    def seconds(self, latency: float, bandwidth: float) -> float:
        """The time of all its requests, one after another."""
        return self.requests * latency + self.fetched_bytes / bandwidth


def capacities_up_to(most: int) -> list[int]:
    return [size for size in (16 << 20 << 2 * step for step in range(10)) if size < most] + [most]


def explore(
    events: Sequence[Event],
    settings: Settings,
    block_sizes: Iterable[int],
    capacities: Iterable[int],
    progress: Callable[[int], object] = lambda count: None,
) -> list[Outcome]:
    """Tries no cache, then each block size at growing capacities while growing may still help."""
    outcomes = [replay(events, settings, settings.cache.block_size, 0)]
    for block_size in sorted(set(block_sizes)):
        previous = None
        for capacity in sorted(set(capacities)):
            if capacity < _FEWEST_BLOCKS * block_size:
                continue
            outcome = replay(events, settings, block_size, capacity)
            if previous and not previous.evictions and outcome.requests == previous.requests:
                break
            outcomes.append(previous := outcome)
        progress(1)
    return outcomes


def best(outcomes: Sequence[Outcome], latency: float, bandwidth: float) -> Outcome:
    """Of the outcomes that are about as fast as the fastest, the one with the least memory."""
    limit = _CLOSE_ENOUGH * min(it.seconds(latency, bandwidth) for it in outcomes)
    fast = [it for it in outcomes if it.seconds(latency, bandwidth) <= limit]
    return min(fast, key=lambda it: (it.max_bytes, it.seconds(latency, bandwidth)))


def replay(events: Sequence[Event], settings: Settings, block_size: int, max_bytes: int) -> Outcome:
    """Each process starts with an empty cache of its own, and prefetches finish at once."""
    outcome = Outcome(block_size, max_bytes)
    if not max_bytes:
        lengths = [it.length for it in events if it.length and it.operation != "prefetch"]
        outcome.requests, outcome.fetched_bytes = len(lengths), sum(lengths)
        return outcome
    account, jobs = Account(), deque[Callable[[], None]]()
    budget = Budget(settings.io.max_buffer_bytes)
    prefetcher = Prefetcher(jobs.append, budget, settings.io.max_concurrency)
    processes: dict[int, Resources] = {}
    readers: dict[tuple[int, int, str, int], Reader] = {}

    def fetch(offset: int, buffers: Sequence[memoryview]) -> None:
        outcome.requests += 1
        outcome.fetched_bytes += sum(map(len, buffers))

    for event in events:
        if event.process not in processes:
            processes[event.process] = Resources(
                pool=BlockPool(max_bytes, clock=lambda: 0),
                budget=budget,
                account=account,
                crowd=Crowd(),
                prefetcher=prefetcher,
                max_readahead=settings.cache.max_readahead,
                allocate=_hollow,
            )
        handle = event.process, event.handle, event.file, event.size
        if handle not in readers:
            key = FileKey(event.file, None, event.size, block_size)
            readers[handle] = Reader(processes[event.process], key, fetch)
        if event.operation == "close":
            readers.pop(handle).close()
        else:
            _perform(readers[handle], event)
        while jobs:
            jobs.popleft()()
    outcome.hits, outcome.misses = account.hits, account.misses
    outcome.evictions = account.evictions
    return outcome


def _perform(reader: Reader, event: Event) -> None:
    if event.operation == "prefetch":
        reader.prefetch([(event.offset, event.length)])
    elif event.operation == "bulk":
        reader.read_bulk(_Nowhere(event.offset, [_hollow(event.length)]))
    else:
        end, readahead = event.offset + event.length, event.operation == "read"
        reader.visit(event.offset, end, lambda at, data: None, readahead=readahead)


def _hollow(length: int) -> memoryview:
    """Can be measured and sliced like a buffer, and takes no memory."""
    return cast(memoryview, range(length))


class _Nowhere(Destination):
    def write(self, offset: int, data: memoryview) -> None:
        pass
