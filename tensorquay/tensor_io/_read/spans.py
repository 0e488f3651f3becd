"""Merges planned spans into requests, fetches them in parallel, and verifies each on arrival."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

import numpy as np
from xxhash import xxh3_64_digest

from tensorquay.filesystems._core.runtime import runtime
from tensorquay.plugin_api._errors import DataLossError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.parsing import REFUSALS
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.annotations import REWRITE_HINT
from tensorquay.tensor_io._model.checksums import Checksum, ChunkedXxh3, Crc
from tensorquay.tensor_io._model.host_memory import pinned_buffers
from tensorquay.tensor_io._model.index import Array, Entry, Piece
from tensorquay.tensor_io._model.outgoing import raw_bytes
from tensorquay.tensor_io._model.progress import Progress
from tensorquay.tensor_io._read.pages import SMALLEST_POPULATED, Pages

WIDEST_GAP = 128 << 10
"""Up to this many unwanted bytes are read to save a request."""

_MOST_CACHED_BYTES = 16 << 20  # A larger read is bulk: it goes around the cache.
_MOST_BLOCK_WASTE = 4  # A default block holds this many default chunks.
_LONGEST_REQUEST = 32 << 20
_SHARED_HINT = "Other steps of the run may share these bytes"


@dataclass(slots=True, eq=False)
class SpanCrcs:
    """The CRCs of the spans that make up one piece."""

    entry: Entry
    piece: Piece
    crcs: list[tuple[int, int, int]] = field(default_factory=list)
    """The offset, CRC and length of each span."""

    def check(self, source: Source) -> None:
        assert isinstance(self.piece.checksum, Crc)
        ordered = ((crc, nbytes) for _, crc, nbytes in sorted(self.crcs))
        if self.piece.checksum.combine(ordered) != self.piece.digests:
            raise _mismatch(source, self.entry, self.piece)


@dataclass(slots=True, eq=False)
class Span:
    """Bytes of a file. They go to `target`, or else to scratch memory that `deliver` is given."""

    offset: int
    nbytes: int
    entry: Entry
    piece: Piece
    check: Checksum | SpanCrcs | None
    target: memoryview | Array | None
    """An array is viewed only while it is fetched, which spares the garbage collector."""
    deliver: Callable[[memoryview], None] | None = None
    decoded_bytes: int = 0
    """The memory that `deliver` allocates, and frees again."""
    patch: Callable[[memoryview], None] | None = None
    """Changes the bytes on arrival, before they are checked."""


@dataclass(slots=True, eq=False)
class Request:
    file: Location
    offset: int
    nbytes: int
    spans: list[Span]

    @property
    def scratch_bytes(self) -> int:
        return self.nbytes - sum([span.nbytes for span in self.spans if span.target is not None])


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


def _joined_evenly(requests: list[Request], concurrency: int) -> list[Request]:
    """Joins neighbours that need no scratch memory, so each connection makes few, equal requests.

    A request costs a round trip, and milliseconds of an SDK's time under the interpreter lock.
    """
    total = sum(request.nbytes for request in requests)
    rounds = 1 + total // (concurrency * _LONGEST_REQUEST)
    share = 1 + total // (concurrency * rounds)
    joined: list[Request] = []
    done, last_place = 0, None
    for request in requests:
        place = None if request.scratch_bytes else (done + request.nbytes // 2) // share
        done += request.nbytes
        follows = place is not None and place == last_place and joined[-1].file == request.file
        if follows and joined[-1].offset + joined[-1].nbytes == request.offset:
            joined[-1].spans += request.spans
            joined[-1].nbytes += request.nbytes
        else:
            joined.append(request)
        last_place = place
    if len(joined) <= concurrency:  # Start the longest first, or it would end last.
        joined.sort(key=attrgetter("nbytes"), reverse=True)
    return joined


def _in_stretches(requests: list[Request], count: int) -> list[Request]:
    """Takes turns among `count` long stretches, so that reads at one time are far apart.

    Neighbours would each run into the kernel's readahead for the other, which slows a cold disk.
    """
    length = -(-len(requests) // count)
    return [request for turn in range(length) for request in requests[turn::length]]


def fetch_spans(
    source: Source,
    requests: list[Request],
    progress: Progress,
    pages: Pages,
    *,
    bulk: bool,
    looked_up: int = 0,
) -> None:
    """`looked_up` is the size of the rows that the requests are for, if they are a look-up."""
    if not requests:
        return
    first = requests[0].file
    cache = runtime.settings.cache_for(first.scheme)
    asked = sum(request.nbytes for request in requests)
    touched = sum(max(request.nbytes, cache.block_size) for request in requests)
    most_cached = max(_MOST_CACHED_BYTES, cache.block_size)
    if 0 < looked_up <= _MOST_CACHED_BYTES:  # Rows are asked for again, so keep their blocks.
        most_cached = max(most_cached, min(cache.max_bytes // 2, _MOST_BLOCK_WASTE * asked))
    bulk = bulk or touched > most_cached
    progress.expect(asked)
    backend, most = source.file(first).backend, runtime.settings.io.max_concurrency
    is_local = backend.capabilities.local or (bulk and _are_on_disk(source, requests))
    if is_local:
        # Each core has a thread to run while another waits.
        most = pinned_buffers.most_readers(min(most, 2 * (os.cpu_count() or 1)))
        requests = _in_stretches(requests, most)
    elif bulk and backend.ops.random_access_file and backend.ops.random_access_file.readv:
        requests = _joined_evenly(requests, most)

    def fetch(request: Request) -> None:
        for span in request.spans if bulk and is_local else ():
            if span.nbytes >= SMALLEST_POPULATED and (target := span.target) is not None:
                pages.populate(target if isinstance(target, memoryview) else raw_bytes(target))
        _fetch(source, request, progress, bulk)

    def fetch_all() -> None:
        runtime.workers.run_all([partial(fetch, request) for request in requests], most)

    # A lone request stays on this thread, where Ctrl-C can interrupt any plugin.
    if bulk and not is_local and min(len(requests), most) > 1:
        runtime.workers.run_all([fetch_all, pages.populate_allocated])  # During the round trips.
    else:
        fetch_all()


def _are_on_disk(source: Source, requests: list[Request]) -> bool:
    def is_there(request: Request) -> bool:
        return source.file(request.file).is_on_disk(request.offset, request.nbytes)

    if not is_there(requests[0]):
        return False
    source.check_sizes(request.file for request in requests)  # Opens them in parallel.
    return all(map(is_there, requests[1:]))


def _fetch(source: Source, request: Request, progress: Progress, bulk: bool) -> None:
    spans, scratch_bytes = request.spans, request.scratch_bytes
    reserved = scratch_bytes and scratch_bytes + max([span.decoded_bytes for span in spans])
    with runtime.caches.budget.reserve(reserved) if reserved else nullcontext():
        # A decoder may keep its input, and a forked child could not read that if it were pinned.
        may_pin = scratch_bytes and all(span.piece.decode is None for span in spans)
        scratch = (
            pinned_buffers.scratch(scratch_bytes) if may_pin else np.empty(scratch_bytes, np.uint8)
        ).data
        buffers, received, position = [], [], request.offset
        for span in spans:
            if gap := span.offset - position:
                buffers.append(scratch[:gap])
                scratch = scratch[gap:]
            data = span.target
            if data is None:
                data, scratch = scratch[: span.nbytes], scratch[span.nbytes :]
            elif not isinstance(data, memoryview):
                data = raw_bytes(data)
            buffers.append(data)
            received.append(data)
            position = span.offset + span.nbytes
        if request.nbytes:
            source.file(request.file).readv(request.offset, buffers, bulk=bulk)
        for span, data in zip(spans, received, strict=True):
            finish_span(source, span, data)
    progress.advance(request.nbytes)


def finish_span(source: Source, span: Span, data: memoryview) -> None:
    """Patches, checks and delivers the bytes that have arrived for a span."""
    if span.patch is not None:
        span.patch(data)
    if span.check is not None and not _passes(span, data):
        raise _mismatch(source, span.entry, span.piece)
    if span.deliver is not None:
        try:
            span.deliver(data)
        except REFUSALS:  # A decoder has checks of its own.
            _distrust(source, span.piece)
            raise


def _passes(span: Span, data: memoryview) -> bool:
    check, piece = span.check, span.piece
    if type(check) is ChunkedXxh3:
        if 0 < span.nbytes == piece.nbytes <= check.chunk_size:  # The quick way for one chunk.
            return xxh3_64_digest(data) == piece.digests
        return piece.digests.startswith(
            check.digest(data), check.digest_size(span.offset - piece.offset)
        )
    assert isinstance(piece.checksum, Crc)
    if isinstance(check, SpanCrcs):
        check.crcs.append((span.offset, piece.checksum.value(data), span.nbytes))
        return True
    return piece.checksum.digest(data) == piece.digests


def _distrust(source: Source, piece: Piece) -> None:
    """The piece or its place or checksum may have been damaged in transit, so neither is kept."""
    source.file(piece.file).discard(piece.offset, piece.nbytes)
    source.distrust_index()


def _mismatch(source: Source, entry: Entry, piece: Piece) -> DataLossError:
    _distrust(source, piece)
    if piece.is_partition:
        return DataLossError(
            f"the partition that holds {entry.name!r} does not match its checksum, "
            "so any tensor in it may be damaged",
            url=str(piece.file),
            payload={"tensor": entry.name},
        )
    hint = _SHARED_HINT if piece.chain else REWRITE_HINT
    return DataLossError(
        f"tensor {entry.name!r} does not match its checksum. {hint}",
        url=str(piece.file),
        payload={"tensor": entry.name},
    )
