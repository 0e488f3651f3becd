"""The items of a `.distcp` file. Each is all that one `torch.save` wrote: a zip archive.

The metadata says where an item is, but not where in it the elements are. So an item is parsed only
when it is read: in memory if it is fetched whole, and otherwise from its two ends.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from tensorquay.plugin_api._errors import UnimplementedError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats import zip as _zip
from tensorquay.tensor_io._formats.parsing import REFUSALS, corrupt, listed
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._formats.torch.reader import probe_archive
from tensorquay.tensor_io._formats.torch_distributed.metadata import Item
from tensorquay.tensor_io._model.index import Array, CheckpointIndex, Entry, Piece, TensorRef
from tensorquay.tensor_io._model.stand_ins import shown
from tensorquay.tensor_io._model.tiling import Box

_ZSTD = ("stream.zstd/1",)
_HEAD_BYTES = 2048
_TAIL_BYTES = _zip.MOST_COMMENT_BYTES + 64  # This much is searched for the end of an archive.
_MOST_READ_WHOLE = 256 << 10  # A part of a smaller item is not worth two more requests.
_MOST_FRAMING_BYTES = 1 << 16


class Excerpt:
    """Stands in for a `Source` whose only file is one item, with parts of it already `held`."""

    def __init__(
        self, source: Source, item: Item, held: Iterable[tuple[int, bytes | memoryview]] = ()
    ) -> None:
        self._source, self._item, self._held = source, item, list(held)
        self.size, self.verify = item.nbytes, source.verify

    def as_source(self) -> Source:
        return cast(Source, self)

    def file(self, location: Location) -> "Excerpt":
        return self

    def read(self, location: Location, offset: int, n: int) -> bytes:
        if not 0 <= offset <= offset + n <= self.size:
            raise corrupt(location, "an item refers to bytes outside itself")
        for start, data in self._held:
            if start <= offset and offset + n <= start + len(data):
                return bytes(data[offset - start : offset - start + n])
        return self._source.read_scattered(location, [(self._item.offset + offset, n)])[0]

    def read_start(self, location: Location, most: int) -> bytes:
        return self.read(location, 0, min(self.size, most))

    def read_scattered(self, location: Location, ranges: Iterable[tuple[int, int]]) -> list[bytes]:
        return [self.read(location, offset, n) for offset, n in ranges]


def most_unpacked(item: Item) -> int:
    """The most bytes that an item can stand for. Refuses a transform that is not known."""
    if not item.transforms:
        return item.nbytes
    if item.transforms != _ZSTD:
        raise UnimplementedError(
            f"it was written through the extension {listed(item.transforms)}: "
            "load it with torch.distributed.checkpoint and that extension",
            url=str(item.file),
        )
    from tensorquay.tensor_io._formats import zstd

    return item.nbytes * zstd.MOST_RATIO


def unpacked(item: Item, stored: memoryview, most: int) -> memoryview:
    if not item.transforms:
        return stored
    from tensorquay.tensor_io._formats import zstd

    return zstd.decompress(item.file, stored, most)


def parse_whole(source: Source, item: Item, data: memoryview) -> CheckpointIndex:
    """The offsets in the result count from the start of `data`."""
    return _parse(Excerpt(source, item._replace(nbytes=len(data)), [(0, data)]), item.file)


def _parse(excerpt: Excerpt, file: Location) -> CheckpointIndex:
    index = probe_archive(_zip.Archive(excerpt.as_source(), file))
    if index is None:
        raise corrupt(file, "an item is not what torch.save writes")
    return index


def elements(entry: Entry, data: memoryview, verify: bool) -> Array:
    """A tensor that `parse_whole` found in `data`, as a view of that where it can be."""
    entry.require_readable()
    (piece,) = entry.pieces
    stored = data[piece.offset : piece.offset + piece.nbytes]
    if piece.decode:
        return piece.decode(piece.unpack(stored, verify) if piece.unpack else stored, verify)
    if verify and piece.checksum and piece.checksum.digest(stored) != piece.digests:
        raise corrupt(piece.file, "it does not match its CRC32 checksum")
    values: Array = np.ndarray(entry.shape, entry.dtype, stored, piece.first, piece.strides)
    return values.byteswap() if piece.swapped else values


@dataclass(slots=True)
class StoredBox:
    """One box of a tensor, in an item that has not been looked into."""

    source: Source
    item: Item
    name: str
    dtype: np.dtype[Any]
    box: Box
    nbytes: int
    _located: Piece | None = None

    def piece(self) -> Piece:
        file, offset, nbytes, transforms = self.item
        piece = Piece(file, offset, nbytes, start=self.box.start, shape=self.box.shape)
        piece.decode = self._decode
        if transforms:
            piece.unpack, piece.decoded_bytes = self._unpack, self.nbytes + _MOST_FRAMING_BYTES
        elif nbytes > _MOST_READ_WHOLE:
            piece.locate = self._locate
        return piece

    def _unpack(self, stored: memoryview, verify: bool) -> memoryview:
        try:
            return unpacked(self.item, stored, self.nbytes + _MOST_FRAMING_BYTES)
        except REFUSALS as cause:
            raise self._named(cause) from cause

    def _decode(self, data: memoryview, verify: bool) -> Array:
        try:
            return elements(self._entry(parse_whole(self.source, self.item, data)), data, verify)
        except REFUSALS as cause:
            raise self._named(cause) from cause

    def _locate(self) -> Piece:
        if self._located is None:
            file, offset, nbytes, _ = self.item
            tail_start = nbytes - _TAIL_BYTES
            ends = [(offset, _HEAD_BYTES), (offset + tail_start, _TAIL_BYTES)]
            try:
                held = zip((0, tail_start), self.source.read_scattered(file, ends), strict=True)
                (piece,) = self._entry(_parse(Excerpt(self.source, self.item, held), file)).pieces
            except REFUSALS as cause:
                raise self._named(cause) from cause
            start, shape = self.box
            self._located = replace(piece, offset=offset + piece.offset, start=start, shape=shape)
        return self._located

    def _entry(self, index: CheckpointIndex) -> Entry:
        if type(index.tree) is not TensorRef:
            raise UnimplementedError(
                "its item is not a plain tensor: load it with torch.distributed.checkpoint",
                url=str(self.item.file),
            )
        (entry := index.entries[index.tree.name]).require_readable()
        if (entry.dtype, entry.shape) != (self.dtype, self.box.shape):
            raise corrupt(
                self.item.file,
                f"its item is {shown(entry.dtype)} {entry.shape}, and the metadata says "
                f"{shown(self.dtype)} {self.box.shape}, "
                "as when another save has replaced this file",
            )
        return entry

    def _named(self, cause: Any) -> Any:
        message = f"tensor {listed([self.name])} cannot be read: {cause.args[0]}"
        return type(cause)(message, url=cause.url, payload={**cause.payload, "tensor": self.name})
