"""LevelDB's sorted table, in which TensorFlow keeps a checkpoint's index.

It has blocks of prefix-compressed rows, a block that lists them, and a footer that points at that.
A malformed table raises `ValueError` or `IndexError`.
"""

from collections.abc import Iterable, Iterator

from tensorquay._imports import import_part
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.tensorflow.protobuf import read_varint, varint
from tensorquay.tensor_io._model.checksums import CRC32C
from tensorquay.tensor_io._model.limits import INDEX_BYTES

MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")

_FOOTER_BYTES, _TRAILER_BYTES = 48, 5
_PLAIN, _SNAPPY = 0, 1
_MOST_SNAPPY_RATIO = 22  # A 64-byte copy takes three bytes.
_BLOCK_BYTES = 256 << 10
_MASK_DELTA, _WORD = 0xA282EAD8, 0xFFFFFFFF

Row = tuple[bytes, bytes]


def mask(crc: int) -> int:
    """A CRC is stored scrambled, so that the CRC of data that holds CRCs stays strong."""
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & _WORD


def unmask(stored: int) -> int:
    rotated = (stored - _MASK_DELTA) & _WORD
    return (rotated >> 17 | rotated << 15) & _WORD


class Reader:
    def __init__(self, table: bytes, location: Location, verify: bool) -> None:
        self._table, self._location, self._verify = table, location, verify
        self._block_bytes = self._key_bytes = 0

    def rows(self) -> Iterator[Row]:
        footer = self._table[-_FOOTER_BYTES:]
        if len(footer) < _FOOTER_BYTES or not footer.endswith(MAGIC):
            raise ValueError("its footer is missing")
        at = read_varint(footer, read_varint(footer, 0)[1])[1]  # Skip the unused meta index.
        previous_key, free = None, 0
        for _, handle in self._block_rows(self._block(footer[at:], 0)[0]):
            block, free = self._block(handle, free)
            for key, value in self._block_rows(block):
                if previous_key is not None and key <= previous_key:
                    raise ValueError("its keys are out of order")
                previous_key = key
                yield key, value

    def _block(self, handle: bytes, earliest: int) -> tuple[bytes, int]:
        """The block that `handle` points at, and where it ends."""
        offset, at = read_varint(handle, 0)
        end = offset + read_varint(handle, at)[0] + _TRAILER_BYTES
        if offset < earliest or end > len(self._table) - _FOOTER_BYTES:
            raise ValueError("a block overlaps another or lies outside the file")
        covered, stored_crc = self._table[offset : end - 4], self._table[end - 4 : end]
        if self._verify and mask(CRC32C.value(covered)) != int.from_bytes(stored_crc, "little"):
            raise ValueError("a block fails its CRC32C checksum")
        block, compression = covered[:-1], covered[-1]
        if compression == _SNAPPY:
            return self._decompress(block), end
        if compression != _PLAIN:
            raise ValueError(f"a block has the unknown compression {compression}")
        self._count_bytes(len(block))
        return block, end

    def _decompress(self, block: bytes) -> bytes:
        cramjam = import_part("cramjam")  # TensorFlow itself rarely compresses an index.
        try:
            size = cramjam.snappy.decompress_raw_len(block)
            if size > len(block) * _MOST_SNAPPY_RATIO:
                raise ValueError(
                    f"a compressed block of {len(block):,} bytes claims to hold {size:,}"
                )
            self._count_bytes(size)
            return bytes(cramjam.snappy.decompress_raw(block))
        except cramjam.DecompressionError as error:
            raise ValueError(f"a compressed block is damaged ({error})") from error

    def _count_bytes(self, nbytes: int) -> None:
        self._block_bytes += nbytes
        INDEX_BYTES.check(self._block_bytes, self._location)

    def _block_rows(self, block: bytes) -> Iterator[Row]:
        end = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
        if end < 0:
            raise ValueError("a block is smaller than its list of restart points")
        key, at = b"", 0
        while at < end:
            shared, at = read_varint(block, at)
            unshared, at = read_varint(block, at)
            value_size, at = read_varint(block, at)
            value_at = at + unshared
            if shared > len(key) or value_at + value_size > end:
                raise ValueError("a row does not fit in its block")
            self._key_bytes += shared + unshared
            INDEX_BYTES.check(self._key_bytes, self._location)
            key, at = key[:shared] + block[at:value_at], value_at + value_size
            yield key, block[value_at:at]


def _append_block(table: bytearray, rows: Iterable[Row]) -> bytes:
    """Appends a block in which every row is a restart point, and gives its handle."""
    block, restarts = bytearray(), []
    for key, value in rows:
        restarts.append(len(block))
        block += b"\0" + varint(len(key)) + varint(len(value)) + key + value
    restarts = restarts or [0]
    block += b"".join(number.to_bytes(4, "little") for number in [*restarts, len(restarts)])
    handle = varint(len(table)) + varint(len(block))
    block.append(_PLAIN)
    table += block + mask(CRC32C.value(bytes(block))).to_bytes(4, "little")
    return handle


def build(rows: Iterable[Row]) -> bytes:
    blocks: list[list[Row]] = []
    size = _BLOCK_BYTES
    for key, value in sorted(rows):
        if size >= _BLOCK_BYTES:
            blocks.append([])
            size = 0
        blocks[-1].append((key, value))
        size += len(key) + len(value)
    table = bytearray()
    listing = [(block[-1][0], _append_block(table, block)) for block in blocks]
    handles = _append_block(table, []) + _append_block(table, listing)
    return bytes(table + handles.ljust(_FOOTER_BYTES - len(MAGIC), b"\0") + MAGIC)
