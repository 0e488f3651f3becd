"""The stated limits, which hold on save and on load."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorquay.plugin_api._errors import DataLossError, InvalidArgumentError


class Limit(NamedTuple):
    what: str
    most: int

    def check(self, value: int, url: object = None) -> None:
        if value > self.most:
            raise InvalidArgumentError(
                f"the {self.what} is {value:,}, over the limit of {self.most:,}",
                url=None if url is None else str(url),
                payload={"limit": self.what, "most": self.most},
            )


INDEX_BYTES = Limit("size of the header or index in bytes", 100_000_000)
TENSOR_COUNT = Limit("number of tensors", 500_000)
CHUNK_COUNT = Limit("number of zarr chunks", 5_000_000)
BTREE_BYTES = Limit("size of an OCDBT database's tree in bytes", 1_000_000_000)
TREE_DEPTH = Limit("tree depth", 100)
TENSOR_RANK = Limit("tensor rank", 64)
EQUAL_HASHES = Limit("number of keys with one hash", 64)
NUMBER_BITS = Limit("size in bits of a number in a range or a Fraction", 65_536)
ZERO_RANKS = Limit("number of ZeRO ranks", 65_536)
ZERO_PARTS = Limit("number of ZeRO stage 3 parameters times ranks", 4_000_000)


def element_count(shape: Sequence[object], name: str, url: object) -> int:
    """The size of a shape that was read from a file, which must be one that NumPy can hold."""
    TENSOR_RANK.check(len(shape), url)
    sizes = [size for size in shape if type(size) is int and size >= 0]
    # NumPy refuses an overflowing shape even when another of its sizes is 0.
    if len(sizes) != len(shape) or math.prod(filter(None, sizes)) >= 1 << 59:
        raise DataLossError(
            f"tensor {name!r} has an invalid or overflowing shape: {list(shape)!r:.200}",
            url=str(url),
        )
    return math.prod(sizes)
