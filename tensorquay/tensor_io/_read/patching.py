"""Fetches the frames of patches that some chunks need, and applies them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._files.random_access import REQUEST_BYTES
from tensorquay.plugin_api._errors import DataLossError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.incremental import patches as codec
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.checksums import ChunkedXxh3
from tensorquay.tensor_io._model.index import Array, Entry, Patch, Piece
from tensorquay.tensor_io._model.outgoing import batches
from tensorquay.tensor_io._model.progress import Progress
from tensorquay.tensor_io._read.spans import Request, Span, fetch_spans, merge_spans

_WIDEST_GAP = 16 << 10  # Frames are small, so a wider gap would dwarf them.
_REQUEST_BYTES = REQUEST_BYTES // 4  # A step's patches are few bytes, and still need connections.


class Wanted(NamedTuple):
    """Chunks of a piece, by their numbers, and the patches to apply to them in order."""

    entry: Entry
    chunks: set[int]
    patches: Sequence[Patch]


def chunk_size_of(piece: Piece) -> int:
    assert isinstance(piece.checksum, ChunkedXxh3)
    return piece.checksum.chunk_size


def chunks_in(piece: Piece, begin: int, end: int) -> range:
    return range(begin // (size := chunk_size_of(piece)), -(-end // size))


class Frames:
    """The frames for some chunks of some pieces. Making it fetches them."""

    def __init__(self, source: Source, wanted: Mapping[Piece, Wanted]) -> None:
        self._source, self._wanted = source, wanted
        self._planned: defaultdict[Location, list[Span]] = defaultdict(list)
        self._frames: defaultdict[Piece, defaultdict[int, list[tuple[Patch, memoryview, int]]]]
        self._frames = defaultdict(partial(defaultdict, list))
        starts = []
        for piece, (_, chunks, patches) in wanted.items():
            count = len(piece.digests) // 8
            for patch in patches:
                # A patch that is wanted whole needs no request for its table alone.
                table_bytes = count * codec.TABLE_ROW.itemsize
                is_whole = len(chunks) == count or patch.nbytes <= _WIDEST_GAP
                start = self._plan(piece, patch, 0, patch.nbytes if is_whole else table_bytes)
                starts.append((piece, patch, np.frombuffer(start, codec.TABLE_ROW, count), start))
        self._fetch()
        for piece, patch, table, start in starts:
            self._find_frames(piece, patch, table, start)
        self._fetch()

    def apply(self, piece: Piece, begin: int, data: memoryview) -> None:
        """Patches the chunks in `data`, which starts at the byte `begin` of the piece."""
        size, frames = chunk_size_of(piece), self._frames[piece]
        element = codec.element_type(self._wanted[piece].entry.dtype, size)
        for at in range(0, len(data), size):
            chunk = np.frombuffer(data[at : at + size], element)
            for patch, frame, checksum in frames.get((begin + at) // size, ()):
                if self._source.verify and codec.frame_checksum(frame) != checksum:
                    raise self._damaged(piece, patch)
                if frame:
                    codec.apply_frame(frame, chunk, patch.file)

    def _find_frames(self, piece: Piece, patch: Patch, table: Array, start: memoryview) -> None:
        ends = (table.nbytes + np.cumsum(table["length"], dtype=np.int64)).tolist()
        if ends and ends[-1] != patch.nbytes:
            raise self._damaged(piece, patch)
        rows, frames = table.tolist(), self._frames[piece]
        for number in self._wanted[piece].chunks:
            (length, checksum), end = rows[number], ends[number]
            frame = start[end - length : end]
            if len(frame) != length:
                frame = self._plan(piece, patch, end - length, length)
            frames[number].append((patch, frame, checksum))

    def _plan(self, piece: Piece, patch: Patch, begin: int, nbytes: int) -> memoryview:
        """Gives the memory that the next `_fetch` fills."""
        target, entry = np.empty(nbytes, np.uint8).data, self._wanted[piece].entry
        for at in range(0, nbytes, _REQUEST_BYTES):
            part = target[at : at + _REQUEST_BYTES]
            span = Span(patch.offset + begin + at, len(part), entry, piece, None, part)
            self._planned[patch.file].append(span)
        return target

    def _fetch(self) -> None:
        requests = merge_spans(self._planned, _REQUEST_BYTES, _WIDEST_GAP)
        self._planned.clear()
        fetch_spans(self._source, requests, Progress(), bulk=True)

    def _damaged(self, piece: Piece, patch: Patch) -> DataLossError:
        self._source.file(patch.file).discard(patch.offset, patch.nbytes)
        self._source.distrust_index()
        name = self._wanted[piece].entry.name
        return DataLossError(
            f"a patch of tensor {name!r} does not match its checksum",
            url=str(patch.file),
            payload={"tensor": name},
        )


class _Weighed(NamedTuple):
    request: Request
    nbytes: int
    """About those of the frames that it needs."""


def with_patches(source: Source, requests: list[Request]) -> Iterator[list[Request]]:
    """Yields the requests in batches, each once its spans can patch themselves on arrival."""
    most_bytes = runtime.settings.io.max_buffer_bytes // 2
    for batch in batches((_Weighed(it, _frame_bytes(it.spans)) for it in requests), most_bytes):
        spans = [span for it in batch for span in it.request.spans if span.piece.patches]
        wanted: dict[Piece, Wanted] = {}
        for span in spans:
            piece, begin = span.piece, span.offset - span.piece.offset
            chunks = wanted.setdefault(piece, Wanted(span.entry, set(), piece.patches)).chunks
            chunks.update(chunks_in(piece, begin, begin + span.nbytes))
        frames = Frames(source, wanted)
        for span in spans:
            span.patch = partial(frames.apply, span.piece, span.offset - span.piece.offset)
            span.check = span.check if source.verify else None
        yield [it.request for it in batch]
        for span in spans:
            span.patch = None
        del frames


def _frame_bytes(spans: Iterable[Span]) -> int:
    return sum(p.nbytes * s.nbytes // s.piece.nbytes for s in spans for p in s.piece.patches)
