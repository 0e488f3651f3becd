"""Checks the one CRC of a flat partition, which may hold all that a rank has of a model.

A check at the first read would make one tensor cost the whole model. So reads leave the CRCs of
the bytes that they took. Once little is left, that is fetched too, and all of them are checked.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from operator import itemgetter

from tensorquay.tensor_io._formats.source import Source, Taken
from tensorquay.tensor_io._model.index import PieceKey
from tensorquay.tensor_io._read.spans import Span, SpanCrcs

_LITTLE_BYTES = 1 << 20
_SMALLEST_KEPT = 1 << 16  # A smaller span is fetched again, so that look-ups leave no long list.


class PartitionChecks:
    """The part that one plan has in these checks."""

    def __init__(self, source: Source, request_bytes: int) -> None:
        self._source, self._request_bytes = source, request_bytes
        self._begun: list[tuple[Taken, SpanCrcs]] = []
        self._completed: list[SpanCrcs] = []

    def attach(self, spans: list[Span], checked: Collection[PieceKey]) -> list[Span]:
        """Gives checks to the spans of partitions, and returns the other spans that those need."""
        source, by_partition, rest = self._source, defaultdict(list), list[Span]()
        for span in spans if source.verify else ():
            if span.piece.is_partition:
                by_partition[span.piece.key].append(span)
        for key, reads in by_partition.items():
            if key in checked or key in source.verified_pieces:
                continue
            entry, piece = reads[0].entry, reads[0].piece
            taken = source.partitions.setdefault(key, Taken(entry, piece))
            taken.nbytes += (now := sum(span.nbytes for span in reads))
            is_last = piece.nbytes - taken.nbytes <= _LITTLE_BYTES
            if source.is_strict or is_last or 2 * now >= piece.nbytes:
                rest += self._complete(taken, SpanCrcs(entry, piece), reads)
                continue
            self._begun.append((taken, crcs := SpanCrcs(entry, piece)))
            for span in reads:
                span.check = crcs if span.nbytes >= _SMALLEST_KEPT else None
        return rest

    def remaining(self, share: float) -> Iterator[Span]:
        """The spans that complete the check of each partition of which `share` has been taken."""
        for key, taken in list(self._source.partitions.items()):
            is_due = taken.nbytes >= share * taken.piece.nbytes
            if is_due and key not in self._source.verified_pieces:
                yield from self._complete(taken, SpanCrcs(taken.entry, taken.piece), [])

    def finish(self) -> None:
        """Call it when the spans have been fetched."""
        for taken, crcs in self._begun:
            taken.crcs += crcs.crcs
        for crcs in self._completed:
            crcs.check(self._source)
            self._source.verified_pieces.add(crcs.piece.key)

    def _complete(self, taken: Taken, crcs: SpanCrcs, reads: list[Span]) -> Iterator[Span]:
        """Covers the partition once: by earlier reads, by these, and by new spans in the gaps."""
        self._completed.append(crcs)
        # If the check fails, every later read repeats it from the start, however small it is.
        earlier, taken.crcs, taken.nbytes = taken.crcs, [], taken.piece.nbytes
        parts: list[tuple[int, int, Span | int]] = [(it.offset, it.nbytes, it) for it in reads]
        parts += [(offset, nbytes, crc) for offset, crc, nbytes in earlier]
        position = crcs.piece.offset
        for offset, nbytes, part in sorted(parts, key=itemgetter(0)):
            if offset >= position:
                yield from self._gap(crcs, position, offset)
                if isinstance(part, Span):
                    part.check = crcs
                else:
                    crcs.crcs.append((offset, part, nbytes))
                position = offset + nbytes
        yield from self._gap(crcs, position, crcs.piece.offset + crcs.piece.nbytes)

    def _gap(self, crcs: SpanCrcs, begin: int, end: int) -> Iterator[Span]:
        for at in range(begin, end, self._request_bytes):
            yield Span(at, min(self._request_bytes, end - at), crcs.entry, crcs.piece, crcs, None)
