"""Remembers what opening a file found, for `cache.stat_ttl` seconds."""

import time
from collections import OrderedDict
from collections.abc import Callable

from tensorquay.plugin_api._tables import FileStat

_MOST_ENTRIES = 10_000


class StatCache:
    """Needs no lock: each step is one atomic operation on the dict."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self._entries: OrderedDict[tuple[str, str], tuple[float, FileStat]] = OrderedDict()

    def get(self, identity: str, path: str, ttl: float) -> FileStat | None:
        entry = self._entries.get((identity, path))
        return entry[1] if entry and self.clock() - entry[0] < ttl else None

    def put(self, identity: str, path: str, stat: FileStat) -> None:
        self._entries[identity, path] = self.clock(), stat
        if len(self._entries) > _MOST_ENTRIES:
            self._entries.popitem(last=False)

    def forget(self, identity: str, path: str) -> None:
        self._entries.pop((identity, path), None)

    def clear(self) -> None:
        self._entries = OrderedDict()
