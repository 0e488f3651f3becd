"""Tells sequential readers from the rest, and decides how far ahead of each to fetch."""

from collections import deque
from dataclasses import dataclass

_MOST_STREAMS = 64
_REQUESTS_PER_WINDOW = 8
_LONGEST_REQUEST = 8 << 20


@dataclass(slots=True, eq=False)
class Stream:
    """A run of sequential reads. It has reached block `next`, and planned up to `frontier`."""

    next: int
    frontier: int
    position: int
    consumed: int
    complete: bool = False


class Crowd:
    """The streams that have advanced lately, in every file that shares a pool."""

    def __init__(self) -> None:
        self._recent: deque[Stream] = deque(maxlen=_MOST_STREAMS)

    def join(self, stream: Stream) -> int:
        """Returns how many there are. One that read to the end of its file no longer counts."""
        self._recent.append(stream)
        return max(1, sum(not other.complete for other in set(self._recent)))


class Readahead:
    """The streams of one open file. Its owner serializes the calls."""

    def __init__(self, size: int, block_size: int, max_window: int, crowd: Crowd) -> None:
        self._block_size = block_size
        self._block_count = -(-size // block_size)
        self._max_window = max_window
        self._crowd = crowd
        self._streams: deque[Stream] = deque(maxlen=_MOST_STREAMS)

    def advance(
        self, offset: int, end: int, *, absent: int | None, room: int
    ) -> tuple[Stream, list[range]]:
        """Notes a read, and returns its stream and the runs of blocks to fetch ahead of it.

        `absent` is the first block of the read that is not cached, and `room` the bytes that all
        streams together may hold unread.
        """
        size = self._block_size
        first, after = offset // size, (end - 1) // size + 1
        stream = self._continued_by(first, offset)
        if stream is None:
            stream = Stream(next=after, frontier=after, position=end, consumed=end - offset)
            self._streams.appendleft(stream)
            return stream, []
        if after <= stream.next:
            return stream, []
        self._streams.remove(stream)
        self._streams.appendleft(stream)
        stream.consumed += min(end - stream.position, end - offset + size)
        if absent is not None and stream.next <= absent < stream.frontier:
            stream.consumed //= 4  # Its readahead was evicted unread.
            stream.frontier = after
        elif first > stream.next:
            stream.consumed //= 2  # It skipped part of its window.
        stream.next, stream.position = after, end
        stream.frontier = max(stream.frontier, after)
        stream.complete = after == self._block_count
        return stream, self._runs(stream, room)

    def _continued_by(self, first: int, offset: int) -> Stream | None:
        at_start = offset % self._block_size <= self._block_size // 8
        for stream in self._streams:
            if stream.next - 1 <= first < stream.frontier or (first == stream.next and at_start):
                return stream
        return None

    def _runs(self, stream: Stream, room: int) -> list[range]:
        # What a stream wastes by stopping is its window. Alone, it needs a wide one soon to keep
        # several requests in flight; in a crowd the others do that, so it risks only a sixth.
        crowd = self._crowd.join(stream)
        growth = max(2 / crowd**2, 1 / 6)
        window = min(int(stream.consumed * growth), self._max_window, room // crowd)
        step = max(1, min(window // _REQUESTS_PER_WINDOW, _LONGEST_REQUEST) // self._block_size)
        limit = stream.next + window // self._block_size
        starts = range(stream.frontier, min(limit - step + 1, self._block_count), step)
        return [range(start, min(start + step, self._block_count)) for start in starts]
