"""Blocks, the fetches that fill them, and the counts of what happens to them."""

import enum
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tensorquay.cache._latch import Latch

Fetch: TypeAlias = Callable[[int, Sequence[memoryview]], object]
"""Fills the buffers in turn from one range that starts at an offset, in one request, or raises."""

NO_DATA = memoryview(b"")
POLL_SECONDS = 0.05
"""How often a waiting thread looks whether its caller has given up."""


class FetchState(enum.Enum):
    """A block goes from CREATED to FETCHING, then to FINISHED or ERROR."""

    CREATED = "created"
    """Planned. The first thread that needs it fetches it."""
    FETCHING = "fetching"
    """One thread is fetching it, and others wait for that thread."""
    FINISHED = "finished"
    ERROR = "error"
    """Its fetch failed. The next read fetches it again."""


class FileKey(NamedTuple):
    """Names one version of a file. `name` is what all of its versions share."""

    name: Hashable
    version: Hashable
    size: int
    block_size: int


@dataclass(slots=True, eq=False)
class Account:
    """The counts of a group of files, such as one scheme's, and how long their blocks last."""

    max_staleness: float = 0
    hits: int = 0
    misses: int = 0
    evictions: int = 0
    disk_hits: int = 0
    disk_misses: int = 0
    disk_evictions: int = 0
    disk_errors: int = 0


class Flight:
    """One thread's fetch of adjacent blocks."""

    def __init__(self, owner: object, *, speculative: bool) -> None:
        self.owner = owner
        self.speculative = speculative
        self.blocks: list[Block] = []
        self.error: BaseException | None = None
        self.landed = Latch()


class Block:
    """Only its pool changes it, under the pool's lock. `data` never changes once it is set."""

    __slots__ = (
        "account",
        "cost",
        "data",
        "fetched_at",
        "flight",
        "key",
        "planned_at",
        "read_from",
        "read_to",
        "segment",
        "served",
        "state",
    )

    def __init__(self, key: tuple[FileKey, int], account: Account) -> None:
        self.key = key
        self.account = account
        self.state = FetchState.CREATED
        self.data = NO_DATA
        self.flight: Flight | None = None
        self.segment: Segment | None = None
        self.cost = 0
        self.fetched_at = 0.0
        self.planned_at = 0
        # The span of the block that has been read, and the bytes served from it, repeats included.
        self.read_from = self.read_to = self.served = 0

    @property
    def index(self) -> int:
        return self.key[1]

    @property
    def length(self) -> int:
        file, index = self.key
        return min(file.block_size, file.size - index * file.block_size)


class Segment:
    """Blocks from least to most recently used, and the sum of their costs."""

    __slots__ = ("blocks", "cost")

    def __init__(self) -> None:
        self.blocks: OrderedDict[Block, None] = OrderedDict()
        self.cost = 0

    @property
    def oldest(self) -> Block:
        return next(iter(self.blocks))


def adjacent_runs(indices: Iterable[int], longest: int) -> Iterator[range]:
    """Groups ascending block indices into runs without gaps."""
    run = range(0)
    for index in indices:
        if run and index == run.stop and len(run) < longest:
            run = range(run.start, index + 1)
            continue
        if run:
            yield run
        run = range(index, index + 1)
    if run:
        yield run
