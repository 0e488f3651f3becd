"""Decompresses Zstandard frames into memory of a size that the caller has chosen."""

import cramjam
import numpy as np

from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.parsing import corrupt

MOST_RATIO = 1 << 15
"""A block of 4 bytes gives at most 128 KiB. A parser refuses a size beyond this ratio."""


def decompress_into(location: Location, stored: bytes | memoryview, target: memoryview) -> int:
    """Gives the number of bytes written. Frames that hold more than `target` takes are refused."""
    try:
        return cramjam.zstd.decompress_into(stored, target)
    except cramjam.DecompressionError as cause:
        problem = f"Zstandard data is damaged, or holds more than {len(target):,} bytes ({cause})"
        raise corrupt(location, problem) from cause


def decompress(location: Location, stored: bytes | memoryview, most: int) -> memoryview:
    """At most `most` bytes. Pages beyond what the frames hold are never touched."""
    target = np.empty(min(most, len(stored) * MOST_RATIO), np.uint8).data
    return target[: decompress_into(location, stored, target)]
