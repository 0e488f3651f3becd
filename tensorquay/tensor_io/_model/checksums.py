"""The checksums that formats store over the bytes of pieces."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_64_digest

from tensorquay._crc import ZIP_POLYNOMIAL, crc32, crc32c, join_crcs
from tensorquay.config._values import format_size
from tensorquay.plugin_api._errors import InvalidArgumentError
from tensorquay.tensor_io._model.limits import INDEX_BYTES

CHUNK_SIZES = range(1 << 12, (1 << 30) + 1)
DIGITS_PER_CHUNK = 16


def count_chunks(sizes: Collection[int], chunk_size: int, url: object = None) -> int:
    """The chunks in tensors of these sizes. Refuses more than a header or an index can list."""

    def count(size: int) -> int:
        return sum(-(-nbytes // size) for nbytes in sizes)

    most = INDEX_BYTES.most // DIGITS_PER_CHUNK
    if (chunks := count(chunk_size)) <= most:
        return chunks
    larger = (1 << bits for bits in range(chunk_size.bit_length(), 31))
    enough = next((size for size in larger if count(size) <= most), CHUNK_SIZES[-1])
    raise InvalidArgumentError(
        f"the checksums of {chunks:,} chunks of {format_size(chunk_size)} would pass the limit of "
        f"{INDEX_BYTES.most:,} bytes on a header or index; "
        f"choose a checksum_chunk of {format_size(enough)} or more",
        url=None if url is None else str(url),
        payload={"limit": INDEX_BYTES.what, "most": INDEX_BYTES.most},
    )


@dataclass(frozen=True, slots=True)
class ChunkedXxh3:
    """An XXH3-64 of each chunk of a piece: 8 big-endian bytes apiece, joined."""

    chunk_size: int

    def digest(self, data: memoryview) -> bytes:
        """The digests of `data`, which starts at a chunk boundary."""
        step = self.chunk_size
        if 0 < len(data) <= step:
            return xxh3_64_digest(data)
        return b"".join([xxh3_64_digest(data[at : at + step]) for at in range(0, len(data), step)])

    def passing(self, buffers: Iterable[memoryview], digests: bytearray) -> Iterator[memoryview]:
        """Yields the buffers of one piece, of any sizes, and adds its digests to `digests`."""
        started, step = bytearray(), self.chunk_size
        for buffer in buffers:
            head = min(len(buffer), -len(started) % step)
            tail = len(buffer) - (len(buffer) - head) % step
            started += buffer[:head]
            if len(started) == step:
                digests += xxh3_64_digest(started)
                started.clear()
            if head < tail:
                digests += self.digest(buffer[head:tail])
            started += buffer[tail:]
            yield buffer
        if started:
            digests += xxh3_64_digest(started)

    def digest_size(self, nbytes: int) -> int:
        return -(-nbytes // self.chunk_size) * 8


@dataclass(frozen=True, slots=True)
class Crc:
    """One 32-bit CRC of a whole piece: 4 big-endian bytes, unmasked."""

    value: Callable[[Any], int]
    polynomial: int

    def digest(self, data: Any) -> bytes:
        return self.value(data).to_bytes(4)

    def combine(self, spans: Iterable[tuple[int, int]]) -> bytes:
        """The digest of a piece from the (CRC, length) of its spans, each computed apart."""
        total = 0
        for crc, length in spans:
            total = join_crcs(total, crc, length, self.polynomial)
        return total.to_bytes(4)


CRC32 = Crc(crc32, ZIP_POLYNOMIAL)
CRC32C = Crc(crc32c, 0x82F63B78)

Checksum = ChunkedXxh3 | Crc
