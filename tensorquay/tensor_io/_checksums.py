"""The checksums that formats store over runs of bytes."""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import xxhash


@dataclass(frozen=True, slots=True)
class ChunkedXxh3:
    """An XXH3-64 of each chunk of a run: 8 big-endian bytes apiece, joined."""

    chunk_size: int

    def digest(self, data: Any) -> bytes:
        """The digests of `data`, which starts at a chunk boundary."""
        view, step = memoryview(data), self.chunk_size
        return b"".join([_xxh3(view[at : at + step]) for at in range(0, len(view), step)])

    def digest_size(self, nbytes: int) -> int:
        return -(-nbytes // self.chunk_size) * 8


def _xxh3(data: memoryview) -> bytes:
    return xxhash.xxh3_64_digest(data)


@dataclass(frozen=True, slots=True)
class Crc:
    """One 32-bit CRC of a whole run: 4 big-endian bytes, unmasked."""

    value: Callable[[Any], int]
    polynomial: int

    def digest(self, data: Any) -> bytes:
        return self.value(data).to_bytes(4)

    def combine(self, parts: Iterable[tuple[int, int]]) -> bytes:
        """The digest of a run from the (CRC, length) of its parts, so they can be done apart."""
        total = 0
        for crc, length in parts:
            total = _multiply(total, _shift(length, self.polynomial), self.polynomial) ^ crc
        return total.to_bytes(4)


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


def _crc32c(data: Any) -> int:
    import google_crc32c

    return int(google_crc32c.value(data))


CRC32 = Crc(zlib.crc32, 0xEDB88320)
CRC32C = Crc(_crc32c, 0x82F63B78)

Checksum = ChunkedXxh3 | Crc
