"""A thread-safe block cache. It is given a function that fetches, and knows no filesystem."""

from tensorquay.cache._block_cache import BlockCache
from tensorquay.cache._blocks import FetchState

__all__ = ["BlockCache", "FetchState"]
