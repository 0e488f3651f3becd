"""CRC32 and CRC32C, and joining the CRCs of neighbouring ranges that threads computed apart."""

from functools import lru_cache
from typing import Any

import numpy as np

from tensorquay._imports import import_part

ZIP_POLYNOMIAL = 0xEDB88320


def crc32(data: Any) -> int:
    return int(import_part("zlib_ng.zlib_ng").crc32(data))  # It is over thrice as fast as zlib's.


def crc32c(data: Any, before: int = 0) -> int:
    """The CRC32C of `data`, following bytes whose CRC32C is `before`."""
    # Before 1.9.1 the library refuses a memoryview, but it takes an array over the same memory.
    return int(import_part("google_crc32c").extend(before, np.frombuffer(data, np.uint8)))


def join_crcs(first: int, second: int, second_length: int, polynomial: int) -> int:
    return (first and _multiply(first, _shift(second_length, polynomial), polynomial)) ^ second


def _multiply(left: int, right: int, polynomial: int) -> int:
    """The product of two bit-reflected polynomials over GF(2), modulo a third."""
    product = 0
    for bit in range(31, -1, -1):
        if left >> bit & 1:
            product ^= right
        right = right >> 1 ^ (polynomial if right & 1 else 0)
    return product


@lru_cache(maxsize=1024)
def _shift(nbytes: int, polynomial: int) -> int:
    """x to the power of 8 * nbytes: the factor that moves a CRC past that many bytes."""
    if nbytes <= 1:
        return 1 << (31 - 8 * nbytes)
    half = _shift(nbytes // 2, polynomial)
    return _multiply(_multiply(half, half, polynomial), _shift(nbytes % 2, polynomial), polynomial)
