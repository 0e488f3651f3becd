"""The one planner: turns wanted tensors and slices into the spans of files to read."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from tensorquay._imports import deferred
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._files.random_access import REQUEST_BYTES
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.checksums import Checksum, ChunkedXxh3, Crc
from tensorquay.tensor_io._model.index import Array, Entry, Piece
from tensorquay.tensor_io._model.layout import Window, c_strides, overlap
from tensorquay.tensor_io._model.outgoing import raw_bytes, view_of
from tensorquay.tensor_io._model.progress import Progress
from tensorquay.tensor_io._read.pages import Pages
from tensorquay.tensor_io._read.partitions import PartitionChecks
from tensorquay.tensor_io._read.points import POINT_GAP, Points, deliver_decoded, point_runs
from tensorquay.tensor_io._read.sharing import share_overlaps
from tensorquay.tensor_io._read.spans import WIDEST_GAP, Span, SpanCrcs, fetch_spans, merge_spans

_SMALLEST_REQUEST = 1 << 20
_WANTED_BYTES_PER_GAP_BYTE = 16

_fetch_patched = deferred("tensorquay.tensor_io._read.patching", "fetch_patched")


class Destination(Protocol):
    """A NumPy array, or anything else that takes boxes of values from several threads."""

    def __setitem__(self, box: Any, values: Array, /) -> None: ...


class _View(NamedTuple):
    """A read from a storage that must be unpacked first."""

    entry: Entry
    piece: Piece
    deliver: Callable[[Array], None] | None
    """None if the storage is only to be verified."""
    nbytes: int = 0


class ReadPlan:
    """Collects reads with `add` and `add_check`, then does them all at once with `run`."""

    def __init__(self, source: Source) -> None:
        self.widest_gap = WIDEST_GAP
        """`run` fetches spans in one request if they are at most this many bytes apart."""
        self.pages = Pages()
        self._source = source
        self._verify = source.verify
        budget = runtime.settings.io.max_buffer_bytes
        self._request_bytes = max(_SMALLEST_REQUEST, min(REQUEST_BYTES, budget // 4))
        self._spans: defaultdict[Location, list[Span]] = defaultdict(list)
        self._shareable: defaultdict[Location, list[Span]] = defaultdict(list)
        """Spans that may overlap others, as those of views do."""
        self._views: defaultdict[tuple[Location, int, int], list[_View]] = defaultdict(list)
        self._unlocated: defaultdict[Piece, list[Callable[[Piece], None]]] = defaultdict(list)
        """What to plan for each piece, once it is known where in it the elements are."""
        self._crcs: list[SpanCrcs] = []
        self._crc_pieces: set[tuple[Location, int, int]] = set()
        self._partitions = PartitionChecks(source, self._request_bytes)
        self._looked_up_bytes = 0
        self._widenings: dict[tuple[Location, int], tuple[int, int, int]] = {}
        """By file and chunk size: the boxes that were wanted, their bytes, and those of chunks."""

    def add(
        self, entry: Entry, destination: Destination, ranges: tuple[range, ...] | None = None
    ) -> None:
        """Fills `destination`, with a cast if need be, from all of `entry` or a range per axis."""
        if ranges is None and len(entry.pieces) == 1 and isinstance(destination, np.ndarray):
            piece = entry.pieces[0]
            nbytes, check = piece.nbytes, piece.checksum if self._verify else None
            is_plain = piece.strides is None and nbytes == destination.nbytes
            if is_plain and _takes_raw_bytes(destination, entry, piece):  # The usual case.
                if 0 < nbytes <= self._request_bytes and type(check) is not Crc:
                    span = Span(piece.offset, nbytes, entry, piece, check, destination)
                    self._spans[piece.file].append(span)
                else:
                    self._add_plain(entry, piece, 0, nbytes, raw_bytes(destination))
                return
        entry.require_readable()
        ranges = tuple(map(range, entry.shape)) if ranges is None else ranges
        for piece in entry.pieces:
            if (found := overlap(entry, piece, ranges)) is None:
                continue
            window, slices = found
            if piece.decode is None:
                self._add_window(entry, piece, window, destination)
                continue
            is_part = window.shape != (piece.shape or entry.shape)
            if piece.locate and (is_part or piece.nbytes > self._request_bytes):
                self._unlocated[piece].append(
                    lambda it: self.add(replace(entry, pieces=(it,)), destination, ranges)
                )
                continue
            if piece.decode_into and (target := _whole_target(destination, entry, piece, window)):
                self._add_stored(entry, piece, partial(_decode_into, piece, target, self._verify))
                continue
            deliver = partial(_deliver_box, destination, window, slices)
            self._add_decoded(entry, piece, deliver, math.prod(window.shape) * window.itemsize)

    add_held = add
    """For a destination of the entry's dtype, whose present values another plan may use."""

    def add_points(
        self, entry: Entry, piece: Piece, corner: tuple[range, ...], points: Points, boxes: Array
    ) -> None:
        """Fills `boxes[n]` with the box `corner` of a piece, moved to the point numbered `n`."""
        if piece.locate:
            self._unlocated[piece].append(
                lambda it: self.add_points(entry, it, corner, points, boxes)
            )
            return
        found = overlap(entry, piece, corner)
        assert found is not None
        window, slices = found
        self.widest_gap, self._looked_up_bytes = POINT_GAP, boxes.nbytes
        if piece.decode is not None:
            deliver = partial(deliver_decoded, boxes, points, window, slices)
            taken = len(points.numbers) * math.prod(window.shape) * window.itemsize
            self._add_decoded(entry, piece, deliver, taken)
            return
        check = self._check_for_part(entry, piece)
        chunk = check.chunk_size if isinstance(check, ChunkedXxh3) else 1
        strides = piece.strides or c_strides(piece.shape or entry.shape, window.itemsize)
        parts = window.cut(self._request_bytes, max(WIDEST_GAP, chunk))
        for run in point_runs(points, strides, parts, chunk, self._request_bytes):
            begin, end = run.begin, min(run.end, piece.nbytes)
            fill = partial(run.deliver, boxes, piece.swapped)
            span = Span(piece.offset + begin, end - begin, entry, piece, check, None, fill)
            self._spans_of(piece).append(span)
            self._note_widening(span, chunk, len(run.numbers), run.window.extent)

    def add_bytes(
        self, entry: Entry, piece: Piece, begin: int, end: int, take: Callable[[memoryview], None]
    ) -> None:
        """Gives `take` whole chunks of a piece, once they are checked."""
        check = self._checksum_of(piece)
        span = Span(piece.offset + begin, end - begin, entry, piece, check, None, take)
        self._spans[piece.file].append(span)

    def add_check(self, entry: Entry) -> None:
        """Reads all of `entry` only to verify it."""
        entry.require_readable()
        for piece in entry.pieces:
            if piece.locate and piece.nbytes > self._request_bytes:
                self._unlocated[piece].append(
                    lambda it: self.add_check(replace(entry, pieces=(it,)))
                )
            elif piece.decode is not None:
                self._add_decoded(entry, piece, None, 0)
            elif piece.checksum is not None and piece.key not in self._crc_pieces:
                self._add_plain(entry, piece, 0, piece.nbytes, None, may_overlap=True)

    def add_partition_checks(self, share: float) -> None:
        """Reads the rest of each partition of which `share` or more was read, to verify it."""
        for span in self._partitions.remaining(share):
            self._spans[span.piece.file].append(span)

    def skip_other_ranks_rows(self, box_sizes: Sequence[int]) -> None:
        """Reads through only smaller gaps when this rank's boxes are small."""
        mean = sum(box_sizes) // max(len(box_sizes), 1)
        self.widest_gap = min(self.widest_gap, mean // _WANTED_BYTES_PER_GAP_BYTE)

    def run(self, progress: Progress | None = None, *, bulk: bool = False) -> None:
        """With `bulk`, even a small read leaves the cache as it is."""
        self._locate()
        while self._views:
            self._add_views(self._views.popitem()[1])
        while self._shareable:
            file, spans = self._shareable.popitem()
            spans += self._partitions.attach(spans, self._crc_pieces)
            self._spans[file] += share_overlaps(spans, 2 * self._request_bytes)
        requests = merge_spans(self._spans, self._request_bytes, self.widest_gap)
        self._spans.clear()
        while self._widenings:
            (file, chunk), counts = self._widenings.popitem()
            self._source.file(file)._cache().note_widening(chunk, *counts)
        progress = progress or Progress()
        progress.expect(sum(request.nbytes for request in requests))
        source, looked_up = self._source, self._looked_up_bytes
        fetch = partial(
            fetch_spans, source, progress=progress, pages=self.pages, bulk=bulk, looked_up=looked_up
        )
        if source.has_patches:
            _fetch_patched(source, requests, fetch)
        else:
            fetch(requests)
        for crcs in self._crcs:
            crcs.check(self._source)
        self._source.verified_pieces.update(self._crc_pieces)
        self._partitions.finish()

    def _locate(self) -> None:
        if not self._unlocated:
            return
        tasks = [piece.locate for piece in self._unlocated if piece.locate]
        with self._source.distrusting_on_error():
            located = self._source.backend(next(iter(self._unlocated)).file).run_all(tasks)
        for piece, plans in zip(located, self._unlocated.values(), strict=True):
            for plan in plans:
                plan(piece)
        self._unlocated.clear()

    def _add_plain(
        self,
        entry: Entry,
        piece: Piece,
        begin: int,
        end: int,
        target: memoryview | None,
        *,
        may_overlap: bool = False,
    ) -> None:
        """Plans bytes that need no rearranging, cut where each span can be verified alone."""
        checksum = self._checksum_of(piece)
        step = self._request_bytes
        spans = self._spans_of(piece) if may_overlap else self._spans[piece.file]
        if type(checksum) is Crc:
            check: Any = self._span_crcs(entry, piece) if end - begin == piece.nbytes else None
        else:
            check = checksum
            if check is not None and step % check.chunk_size:
                step += check.chunk_size - step % check.chunk_size
        for at in range(0, end - begin, step):
            nbytes = min(step, end - begin - at)
            part = target and target[at : at + nbytes]
            spans.append(Span(piece.offset + begin + at, nbytes, entry, piece, check, part))

    def _add_window(
        self, entry: Entry, piece: Piece, window: Window, destination: Destination
    ) -> None:
        checksum = self._checksum_of(piece)
        chunk = checksum.chunk_size if isinstance(checksum, ChunkedXxh3) else 1
        is_whole = window.is_dense and (window.first, window.extent) == (0, piece.nbytes)
        is_whole_crc = isinstance(checksum, Crc) and is_whole
        if not is_whole:
            checksum = self._check_for_part(entry, piece)

        exact = window.first, window.first + window.extent
        if isinstance(destination, np.ndarray) and window.is_c_contiguous:
            box = view_of(destination, window.box)
            if _takes_raw_bytes(box, entry, piece) and _widen(window, chunk, piece) == exact:
                self._add_plain(entry, piece, *exact, raw_bytes(box), may_overlap=True)
                return
        check: Any = self._span_crcs(entry, piece) if is_whole_crc else checksum
        for part in window.cut(self._request_bytes, max(WIDEST_GAP, chunk)):
            begin, end = _widen(part, chunk, piece)
            deliver = partial(_deliver_window, destination, part, begin, entry.dtype, piece.swapped)
            span = Span(piece.offset + begin, end - begin, entry, piece, check, None, deliver)
            self._spans_of(piece).append(span)
            self._note_widening(span, chunk, 1, part.extent)

    def _checksum_of(self, piece: Piece) -> Checksum | None:
        """Patches apply to whole chunks, so even an unverified read of such a piece needs those."""
        return piece.checksum if self._verify or piece.patches else None

    def _check_for_part(self, entry: Entry, piece: Piece) -> Checksum | None:
        """One CRC covers the whole piece, so its first part also reads and checks the rest."""
        checksum = self._checksum_of(piece)
        if not isinstance(checksum, Crc):
            return checksum
        if not piece.is_partition and piece.key not in self._source.verified_pieces:
            self.add_check(Entry(entry.name, entry.dtype, entry.shape, (piece,)))
        return None

    def _note_widening(self, span: Span, chunk: int, count: int, extent: int) -> None:
        """Counts for the trace, from which `tune` tells when smaller chunks would pay."""
        if chunk > 1 and count * extent < span.nbytes:
            boxes, wanted, read = self._widenings.get(key := (span.piece.file, chunk), (0, 0, 0))
            self._widenings[key] = boxes + count, wanted + count * extent, read + span.nbytes

    def _spans_of(self, piece: Piece) -> list[Span]:
        """Chunks are checked span by span, so their spans stay apart."""
        is_chunked = isinstance(piece.checksum, ChunkedXxh3)
        return (self._spans if is_chunked else self._shareable)[piece.file]

    def _add_views(self, views: list[_View]) -> None:
        """Plans one read for all the views of a storage, or none if an earlier plan kept it."""
        (entry, piece, *_), verify, unpacked = views[0], self._verify, self._source.unpacked
        unpack, key = piece.unpack, piece.key
        assert unpack is not None

        def deliver(data: memoryview) -> None:
            for view in views:
                if view.deliver and view.piece.decode:
                    view.deliver(view.piece.decode(data, verify))
            if taken := sum(view.nbytes for view in views):
                unpacked.took(key, data, taken)

        if all(view.deliver for view in views) and (kept := unpacked.get(key)) is not None:
            deliver(kept)
        else:
            self._add_stored(
                entry, piece, lambda stored: deliver(unpack(stored, verify)), piece.decoded_bytes
            )

    def _add_decoded(
        self, entry: Entry, piece: Piece, deliver: Callable[[Array], None] | None, taken: int
    ) -> None:
        """`deliver` takes `taken` bytes of the values. Without it they are only verified."""
        if piece.unpack is not None:
            self._views[piece.key].append(_View(entry, piece, deliver, taken))
            return
        take = deliver or (lambda values: None)
        decode, verify = piece.decode, self._verify
        assert decode is not None
        self._add_stored(
            entry, piece, lambda stored: take(decode(stored, verify)), piece.decoded_bytes
        )

    def _add_stored(
        self, entry: Entry, piece: Piece, deliver: Callable[[memoryview], None], decoded: int = 0
    ) -> None:
        """Plans to give a worker all the stored bytes of a piece."""
        check = piece.checksum if self._verify else None
        span = Span(piece.offset, piece.nbytes, entry, piece, check, None, deliver, decoded)
        self._spans[piece.file].append(span)

    def _span_crcs(self, entry: Entry, piece: Piece) -> SpanCrcs:
        self._crc_pieces.add(piece.key)
        self._crcs.append(SpanCrcs(entry, piece))
        return self._crcs[-1]


def _takes_raw_bytes(destination: Array, entry: Entry, piece: Piece) -> bool:
    return (
        destination.dtype == entry.dtype
        and destination.flags.c_contiguous
        and piece.decode is None
        and not piece.swapped
    )


def _whole_target(
    destination: Destination, entry: Entry, piece: Piece, window: Window
) -> memoryview | None:
    """The memory for all of a piece's box, if that is wanted in one run and without a cast."""
    if not isinstance(destination, np.ndarray) or window.shape != (piece.shape or entry.shape):
        return None
    box = view_of(destination, window.box)
    return raw_bytes(box) if box.dtype == entry.dtype and box.flags.c_contiguous else None


def _decode_into(piece: Piece, target: memoryview, verify: bool, stored: memoryview) -> None:
    assert piece.decode_into is not None
    piece.decode_into(stored, target, verify)


def _widen(window: Window, chunk: int, piece: Piece) -> tuple[int, int]:
    """The bytes of the whole chunks that a window touches."""
    end = window.first + window.extent
    return window.first - window.first % chunk, min(end + -end % chunk, piece.nbytes)


def _deliver_window(
    destination: Destination,
    window: Window,
    begin: int,
    dtype: np.dtype[Any],
    swapped: bool,
    data: memoryview,
) -> None:
    values: Array = np.ndarray(window.shape, dtype, data, window.first - begin, window.strides)
    destination[(*window.box, ...)] = values.byteswap() if swapped else values


def _deliver_box(
    destination: Destination, window: Window, slices: tuple[slice, ...], values: Array
) -> None:
    destination[(*window.box, ...)] = view_of(values, slices)
