"""Merges planned spans into requests, fetches them in parallel, and checks them while hot."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

import numpy as np

from tensorquay.filesystems._runtime import runtime
from tensorquay.plugin_api._errors import DataLossError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._annotations import REWRITE_HINT
from tensorquay.tensor_io._checksums import Checksum, ChunkedXxh3, Crc
from tensorquay.tensor_io._index import Entry, Piece
from tensorquay.tensor_io._progress import Progress
from tensorquay.tensor_io._source import Source

WIDEST_GAP = 128 << 10
"""Up to this many unwanted bytes are read to save a request."""

_MOST_CACHED_BYTES = 16 << 20  # A larger read is bulk: it goes around the cache.


@dataclass(slots=True, eq=False)
class CrcParts:
    """The CRCs of the spans that make up one run."""

    entry: Entry
    piece: Piece
    parts: list[tuple[int, int, int]] = field(default_factory=list)

    def check(self, source: Source) -> None:
        assert isinstance(self.piece.checksum, Crc)
        ordered = (part[1:] for part in sorted(self.parts))
        if self.piece.checksum.combine(ordered) != self.piece.digests:
            raise _mismatch(source, self.entry, self.piece)


@dataclass(slots=True, eq=False)
class Span:
    """Bytes of a file. They land in `target`, or else in scratch memory that `store` is shown."""

    offset: int
    nbytes: int
    entry: Entry
    piece: Piece
    check: Checksum | CrcParts | None
    target: memoryview | None
    store: Callable[[memoryview], None] | None = None


@dataclass(slots=True, eq=False)
class Request:
    file: Location
    offset: int
    nbytes: int
    spans: list[Span]


def merge_spans(
    spans: Mapping[Location, list[Span]], most_bytes: int, widest_gap: int
) -> list[Request]:
    requests = []
    for file, in_file in spans.items():
        request, end = None, 0
        for span in sorted(in_file, key=attrgetter("offset")):
            gap, end = span.offset - end, span.offset + span.nbytes
            if request is None or not 0 <= gap <= widest_gap or end - request.offset > most_bytes:
                request = Request(file, span.offset, 0, [])
                requests.append(request)
            request.spans.append(span)
            request.nbytes = end - request.offset
    return requests


def fetch_spans(
    source: Source, requests: list[Request], progress: Progress | None, *, bulk: bool
) -> None:
    if not requests:
        return
    first = requests[0].file
    block_size = runtime.settings.cache_for(first.scheme).block_size
    touched = sum(max(request.nbytes, block_size) for request in requests)
    bulk = bulk or touched > max(_MOST_CACHED_BYTES, block_size)
    if progress is not None:
        progress.expect(sum(request.nbytes for request in requests))
    # Local reads are bound by the processor, and a few more threads hide the disk.
    most = 2 * (os.cpu_count() or 1) if source.file(first)._is_local else None
    tasks = [partial(_fetch, source, request, progress, bulk) for request in requests]
    runtime.workers.run_all(tasks, most)


def _fetch(source: Source, request: Request, progress: Progress | None, bulk: bool) -> None:
    spans = request.spans
    scratch_bytes = request.nbytes - sum(span.nbytes for span in spans if span.target is not None)
    with runtime.caches.budget.reserve(scratch_bytes) if scratch_bytes else nullcontext():
        scratch = np.empty(scratch_bytes, np.uint8).data
        buffers, landed, position = [], [], request.offset
        for span in spans:
            if gap := span.offset - position:
                buffers.append(scratch[:gap])
                scratch = scratch[gap:]
            data = span.target
            if data is None:
                data, scratch = scratch[: span.nbytes], scratch[span.nbytes :]
            buffers.append(data)
            landed.append(data)
            position = span.offset + span.nbytes
        if request.nbytes:
            source.file(request.file)._readv(request.offset, buffers, bulk=bulk)
        for span, data in zip(spans, landed, strict=True):
            if span.check is not None and not _passes(span, data):
                raise _mismatch(source, span.entry, span.piece)
            if span.store is not None:
                span.store(data)
    if progress is not None:
        progress.advance(request.nbytes)


def _passes(span: Span, data: memoryview) -> bool:
    check, piece = span.check, span.piece
    if type(check) is ChunkedXxh3:
        if span.nbytes == piece.nbytes:
            return check.digest(data) == piece.digests
        return piece.digests.startswith(
            check.digest(data), check.digest_size(span.offset - piece.offset)
        )
    assert isinstance(piece.checksum, Crc)
    if isinstance(check, CrcParts):
        check.parts.append((span.offset, piece.checksum.value(data), span.nbytes))
        return True
    return piece.checksum.digest(data) == piece.digests


def _mismatch(source: Source, entry: Entry, piece: Piece) -> DataLossError:
    # If the damage happened on the way, the next attempt should not find it in the cache.
    source.file(piece.file)._cache().discard(piece.offset, piece.nbytes)
    return DataLossError(
        f"tensor {entry.name!r} does not match its checksum. {REWRITE_HINT}",
        url=str(piece.file),
        payload={"tensor": entry.name},
    )
