"""Decodes one stored chunk of a zarr array. This runs in the workers."""

import itertools
import math
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorquay._crc import crc32c
from tensorquay.plugin_api._errors import DataLossError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats import zstd
from tensorquay.tensor_io._formats.parsing import corrupt
from tensorquay.tensor_io._model.index import Array, Shape
from tensorquay.tensor_io._model.outgoing import raw_bytes, view_of

COMPRESSORS = ("zstd", "gzip", "zlib")
CRC_BYTES = 4
_PLACE_BYTES = 16
_ABSENT = (1 << 64) - 1
_ZLIB_OR_GZIP = 32 + zlib.MAX_WBITS


class ShardIndex(NamedTuple):
    """The table of a shard, which has an offset and a size for each of its inner chunks."""

    grid: Shape
    has_crc: bool
    is_first: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.grid) * _PLACE_BYTES + self.has_crc * CRC_BYTES


class Encoding(NamedTuple):
    """What the chunks of one array have in common."""

    dtype: np.dtype[Any]
    shape: Shape
    """Of what is compressed as one: a chunk, or in a shard an inner chunk. Edges are padded."""
    order: Any
    swapped: bool
    compressor: str | None
    has_crc: bool
    shard_index: ShardIndex | None
    fill: Array | None
    """What a missing chunk stands for. None if the writer stored every chunk."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Chunk(NamedTuple):
    """A stored value, which holds the box `shape` at the start of a chunk."""

    name: str
    file: Location
    encoding: Encoding
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.encoding.dtype.itemsize

    @property
    def needs_no_copy(self) -> bool:
        encoding = self.encoding
        return encoding.shape == self.shape and encoding.order == "C" and not encoding.swapped

    def unpack(self, stored: memoryview, verify: bool) -> memoryview:
        target = np.empty(self.nbytes, np.uint8).data
        self.decode_into(stored, target, verify)
        return target

    def view(self, unpacked: memoryview, verify: bool) -> Array:
        if len(unpacked) != self.nbytes:
            raise self._corrupt("shares its bytes with a chunk of another size")
        return np.ndarray(self.shape, self.encoding.dtype, unpacked)

    def decode_inline(self, inline: bytes, stored: memoryview, verify: bool) -> Array:
        return self.view(self.unpack(memoryview(inline), verify), verify)

    def decode_into(self, stored: memoryview, target: memoryview, verify: bool) -> None:
        encoding, box = self.encoding, self.view(target, verify)
        for start, data in self._inner_chunks(stored, verify):
            key = tuple(slice(at, at + n) for at, n in zip(start, encoding.shape, strict=True))
            part = view_of(box, key)
            if data is None:
                if encoding.fill is None:
                    raise self._corrupt("lacks an inner chunk, though every chunk was written")
                part[...] = encoding.fill
            elif self.needs_no_copy:
                self._decompress(data, target, verify)
            else:
                values = np.empty(encoding.shape, encoding.dtype, encoding.order)
                self._decompress(data, raw_bytes(values.ravel("K")), verify)
                if encoding.swapped:
                    values.byteswap(inplace=True)
                part[...] = view_of(values, tuple(map(slice, part.shape)))

    def _inner_chunks(
        self, stored: memoryview, verify: bool
    ) -> Iterator[tuple[Shape, memoryview | None]]:
        """The start and the bytes of each that has a part of the box."""
        index, sizes = self.encoding.shard_index, self.encoding.shape
        if index is None:
            yield (0,) * len(sizes), stored
            return
        table = stored[: index.nbytes] if index.is_first else stored[-index.nbytes :]
        table = self._without_crc(table, verify) if index.has_crc else table
        places = np.frombuffer(table, "<u8").reshape(-1, 2)
        counts = (range(-(-whole // n)) for whole, n in zip(self.shape, sizes, strict=True))
        for position in itertools.product(*counts):
            number = 0
            for at, count in zip(position, index.grid, strict=True):
                number = number * count + at
            offset, nbytes = places[number].tolist()
            start = tuple(at * n for at, n in zip(position, sizes, strict=True))
            if offset == nbytes == _ABSENT:
                yield start, None
            elif offset + nbytes > len(stored):
                raise self._corrupt("has an inner chunk that runs past its end")
            else:
                yield start, stored[offset : offset + nbytes]

    def _decompress(self, data: memoryview, target: memoryview, verify: bool) -> None:
        if self.encoding.has_crc:
            data = self._without_crc(data, verify)
        if self.encoding.compressor == "zstd":
            try:
                is_exact = zstd.decompress_into(self.file, data, target) == len(target)
            except DataLossError as cause:
                raise self._corrupt(f"cannot be decompressed ({cause.__cause__})") from cause
        else:
            plain = data if self.encoding.compressor is None else self._inflate(data, len(target))
            if is_exact := len(plain) == len(target):
                target[:] = plain
        if not is_exact:
            raise self._corrupt(f"does not hold the {len(target):,} bytes that its shape needs")

    def _inflate(self, data: memoryview, nbytes: int) -> bytes:
        stream = zlib.decompressobj(_ZLIB_OR_GZIP)
        try:
            plain = stream.decompress(data, nbytes + 1)
        except zlib.error as cause:
            raise self._corrupt(f"cannot be decompressed ({cause})") from cause
        return plain if stream.eof else b""

    def _without_crc(self, data: memoryview, verify: bool) -> memoryview:
        body, crc = data[:-CRC_BYTES], int.from_bytes(data[-CRC_BYTES:], "little")
        if verify and crc32c(body) != crc:
            raise self._corrupt("does not match its checksum")
        return body

    def _corrupt(self, problem: str) -> DataLossError:
        error = corrupt(self.file, f"a chunk of tensor {self.name!r:.200} {problem}")
        error.payload = {"tensor": self.name}
        return error


def filled(fill: Array, shape: Shape, stored: memoryview, verify: bool) -> Array:
    """Decodes a chunk that was not stored."""
    return np.broadcast_to(fill, shape)
