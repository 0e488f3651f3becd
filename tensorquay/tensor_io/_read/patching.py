"""Fetches the frames of patches that some chunks need, and applies them."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorquay.filesystems._core.cancellation import check_cancelled
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._files.random_access import REQUEST_BYTES
from tensorquay.plugin_api._errors import DataLossError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.incremental import patches as codec
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.checksums import ChunkedXxh3
from tensorquay.tensor_io._model.index import Entry, Patch, Piece
from tensorquay.tensor_io._model.outgoing import batches, raw_bytes
from tensorquay.tensor_io._model.progress import Progress
from tensorquay.tensor_io._read.pages import Pages
from tensorquay.tensor_io._read.spans import Request, Span, fetch_spans, finish_span, merge_spans

WIDEST_FRAME_GAP = 16 << 10  # Frames are small, so a wider gap would dwarf them.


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
        # Patching is many short calls. Several threads would only hand the interpreter to and fro.
        self._one_at_a_time = threading.Lock()
        self._planned: defaultdict[Location, list[Span]] = defaultdict(list)
        self._frames: defaultdict[Piece, defaultdict[int, list[tuple[Patch, memoryview, int]]]]
        self._frames = defaultdict(partial(defaultdict, list))
        starts = []
        for piece, (_, chunks, patches) in wanted.items():
            count = len(piece.digests) // 8
            for patch in patches:
                # A patch that is wanted whole needs no request for its table alone.
                table_bytes = count * codec.TABLE_ROW.size
                is_whole = len(chunks) == count or patch.nbytes <= WIDEST_FRAME_GAP
                start = self._plan(piece, patch, 0, patch.nbytes if is_whole else table_bytes)
                starts.append((piece, patch, start[:table_bytes], start))
        self._fetch()
        for piece, patch, table, start in starts:
            self._find_frames(piece, patch, table, start)
        self._fetch()

    def apply(self, piece: Piece, begin: int, data: memoryview) -> None:
        """Patches the chunks in `data`, which starts at the byte `begin` of the piece."""
        size, frames = chunk_size_of(piece), self._frames[piece]
        element = codec.element_type(self._wanted[piece].entry.dtype, size)
        with self._one_at_a_time:
            for at in range(0, len(data), size):
                own = frames.get((begin + at) // size, [])
                for patch, frame, checksum in own if self._source.verify else ():
                    if codec.frame_checksum(frame) != checksum:
                        raise self._damaged(piece, patch)
                chunk = np.frombuffer(data[at : at + size], element)
                codec.apply_frames(((frame, patch.file) for patch, frame, _ in own), chunk)

    def _find_frames(
        self, piece: Piece, patch: Patch, table: memoryview, start: memoryview
    ) -> None:
        rows, end = list(codec.TABLE_ROW.iter_unpack(table)), len(table)
        if end + sum([length for length, _ in rows]) != patch.nbytes:
            raise self._damaged(piece, patch)
        frames, wanted = self._frames[piece], self._wanted[piece].chunks
        for number, (length, checksum) in enumerate(rows):
            begin, end = end, end + length
            if number in wanted:
                if len(frame := start[begin:end]) != length:
                    frame = self._plan(piece, patch, begin, length)
                frames[number].append((patch, frame, checksum))

    def _plan(self, piece: Piece, patch: Patch, begin: int, nbytes: int) -> memoryview:
        """Gives the memory that the next `_fetch` fills."""
        target, entry = np.empty(nbytes, np.uint8).data, self._wanted[piece].entry
        for at in range(0, nbytes, REQUEST_BYTES):
            part = target[at : at + REQUEST_BYTES]
            span = Span(patch.offset + begin + at, len(part), entry, piece, None, part)
            self._planned[patch.file].append(span)
        return target

    def _fetch(self) -> None:
        requests = merge_spans(self._planned, REQUEST_BYTES, WIDEST_FRAME_GAP)
        self._planned.clear()
        fetch_spans(self._source, requests, Progress(), Pages(), bulk=True)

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


def fetch_patched(
    source: Source, requests: list[Request], fetch: Callable[[list[Request]], None]
) -> None:
    """Has `fetch` make the requests, in batches whose frames fit in the budget."""
    most_bytes = runtime.settings.io.max_buffer_bytes // 2
    for batch in batches((_Weighed(it, _frame_bytes(it.spans)) for it in requests), most_bytes):
        _fetch_batch(source, [it.request for it in batch], fetch)


def _fetch_batch(
    source: Source, requests: list[Request], fetch: Callable[[list[Request]], None]
) -> None:
    spans = [span for request in requests for span in request.spans if span.piece.patches]
    checks = [span.check if source.verify else None for span in spans]
    wanted: dict[Piece, Wanted] = {}
    for span in spans:
        piece, begin = span.piece, span.offset - span.piece.offset
        chunks = wanted.setdefault(piece, Wanted(span.entry, set(), piece.patches)).chunks
        chunks.update(chunks_in(piece, begin, begin + span.nbytes))
        span.check = None
    # Bytes in their final place can wait for their frames, but those in scratch memory cannot.
    can_wait = all(span.target is not None for span in spans)
    tasks: list[Callable[[], Any]] = [partial(Frames, source, wanted)]
    frames = runtime.workers.run_all(tasks + [partial(fetch, requests)] * can_wait)[0]
    for span, check in zip(spans, checks, strict=True):
        span.patch = partial(frames.apply, span.piece, span.offset - span.piece.offset)
        span.check = check
    if not can_wait:
        fetch(requests)
    for span in spans:
        if can_wait and (data := span.target) is not None:
            check_cancelled()
            finish_span(source, span, data if isinstance(data, memoryview) else raw_bytes(data))
        span.patch = None  # The caller keeps the spans, and must not keep the frames.


def _frame_bytes(spans: Iterable[Span]) -> int:
    return sum(p.nbytes * s.nbytes // s.piece.nbytes for s in spans for p in s.piece.patches)
