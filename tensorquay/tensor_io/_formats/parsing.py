"""Bounded reading of untrusted headers, and the errors and warnings that it gives."""

import os
import struct
from collections.abc import Collection, Iterable, Mapping
from typing import IO, Any

import numpy as np

from tensorquay._imports import import_part
from tensorquay.plugin_api._errors import (
    DataLossError,
    Error,
    InvalidArgumentError,
    UnimplementedError,
)
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model import oddities, stand_ins
from tensorquay.tensor_io._model.index import Entry, Piece
from tensorquay.tensor_io._model.limits import INDEX_BYTES, TENSOR_COUNT

REFUSALS = (DataLossError, InvalidArgumentError, UnimplementedError)
"""The errors that a file's content causes, unlike those of the storage."""

IF_INSERTED = "if the file was not written so, its values may be shifted: download it again"
_SAMPLE_BYTES = 1 << 16


def extended_dtype(name: str) -> np.dtype[Any] | None:
    """Looks up a dtype that NumPy itself lacks, such as bfloat16, or its stand-in."""
    if name in stand_ins.BY_NAME:
        return stand_ins.BY_NAME[name]
    kind = vars(import_part("ml_dtypes")).get(name)
    return np.dtype(kind) if isinstance(kind, type) and issubclass(kind, np.generic) else None


def is_extended(dtype: np.dtype[Any]) -> bool:
    return stand_ins.is_stand_in(dtype) or dtype.type.__module__.startswith("ml_dtypes")


def corrupt(location: Location, problem: str) -> DataLossError:
    return DataLossError(
        f"{problem}. The file is corrupt or cut short: copy or download it again",
        url=str(location),
    )


def listed(names: Iterable[str], most: int = 5) -> str:
    """Lists the first few names, escaped and shortened because they came from a file."""
    unique = list(dict.fromkeys(names))
    shown = ", ".join(repr(name[:200]) for name in unique[:most])
    return shown if len(unique) <= most else f"{shown} and {len(unique) - most:,} more"


def warn(location: Location, message: str, *, is_verified: bool = False) -> None:
    """Notes a slip by the writer. Opening gives one warning for all of them, if it succeeds.

    It `is_verified` if a checksum shows that the file was written so. The index then stays cached.
    """
    found = oddities.current()
    found.slips.append((location, message))
    if not is_verified:
        found.doubts_index = True


def require_nothing_inserted(source: Source, location: Location, end: int) -> None:
    """Refuses a file that goes on after its tensors' `end` because a transfer has shifted them."""
    spare = source.file(location).size - end
    head = source.read_start(location, _SAMPLE_BYTES)
    start = head[: min(spare, 16)]
    if 8 <= spare < end and source.read(location, spare, len(start)) == start:
        raise corrupt(location, f"the file starts again at byte {spare:,}, as a bad resume does")
    line_ends = head.count(b"\n")
    if min(spare, 8) <= line_ends <= spare and head.count(b"\r\n") == line_ends:
        raise corrupt(location, "a transfer in text mode has put a byte before each line feed")


def require_nothing_lost(
    location: Location, pieces: Collection[Piece], size: int, pad: int
) -> None:
    """Refuses a file that ends among its tensors: the bytes may have been lost at any place.

    An entry that starts far past the end, or before a tensor that fits, is only odd itself.
    """
    reach = max((p.offset + p.nbytes for p in pieces if p.offset + p.nbytes <= size), default=0)
    if any(reach <= p.offset <= size + pad and p.offset + p.nbytes > size for p in pieces):
        raise corrupt(location, f"the tensors run past the end, as if truncated at byte {size:,}")


def repeated(pairs: Iterable[tuple[str, Any]]) -> dict[str, bool]:
    """The keys that occur more than once, each with whether its values differ."""
    firsts: dict[str, Any] = {}
    found: dict[str, bool] = {}
    for key, value in pairs:
        if key in firsts:
            found[key] = found.get(key, False) or firsts[key] != value
        firsts.setdefault(key, value)
    return found


def unreadable(name: str, cause: Error) -> Entry:
    """Gives the entry an error of its own, since several tensors may share one cause."""
    message = f"tensor {listed([name])} cannot be read: {cause.args[0]}"
    return Entry.unreadable(name, type(cause)(message, url=cause.url, payload=cause.payload))


def require_one_readable(entries: Mapping[str, Entry], other: Error | None = None) -> None:
    """Refuses a checkpoint whole if it has no readable tensor, but an odd one or `other` fault."""
    first = None
    for entry in entries.values():
        if entry.problem is None:
            return
        first = first or entry.problem
    if problem := first or other:
        raise problem


def named_once(entries: Collection[Entry], location: Location) -> dict[str, Entry]:
    """The entries of a tree by name. Keys that have a slash can give two paths one name."""
    TENSOR_COUNT.check(len(entries), location)
    if clashes := repeated((entry.name, entry) for entry in entries):
        problem = f"several tensors have the name {listed(clashes)}, since a key has a slash"
        raise InvalidArgumentError(problem, url=str(location))
    return {entry.name: entry for entry in entries}


def has_weights(names: Iterable[str]) -> bool:
    """Whether a folder has a file that is likely to be its checkpoint."""
    return any(name.endswith((".safetensors", ".bin", ".gguf")) for name in names)


def overlapping(pieces: Iterable[Piece]) -> dict[Piece, Piece]:
    """The pieces of one file that share a byte with another, each with such another."""
    found: dict[Piece, Piece] = {}
    reach, furthest = 0, None
    for piece in sorted((p for p in pieces if p.nbytes), key=lambda piece: piece.offset):
        if furthest is not None and piece.offset < reach:
            found |= {piece: furthest, furthest: piece}
        if piece.offset + piece.nbytes > reach:
            reach, furthest = piece.offset + piece.nbytes, piece
    return found


def tie_twins(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Gives one `Entry` to the names that describe the same bytes of one file in the same way."""
    firsts: dict[object, Entry] = {}
    tied = dict(entries)
    for name, entry in entries.items():
        if entry.nbytes:
            key = entry.pieces[0].offset, entry.dtype, entry.shape, entry.packing
            tied[name] = firsts.setdefault(key, entry)
    return tied


class Cursor:
    """Reads a header from the start of a file, never past the file's end or the size limit."""

    def __init__(self, stream: IO[bytes], location: Location) -> None:
        self.location = location
        self.size = stream.seek(0, os.SEEK_END)
        self.position = stream.seek(0)
        self._stream = stream
        self._end = min(self.size, INDEX_BYTES.most)

    def require(self, nbytes: int) -> None:
        """Fails unless that many more bytes of header can follow."""
        end = self.position + nbytes
        if end > self.size:
            raise corrupt(self.location, f"the header runs to byte {end:,} of {self.size:,}")
        INDEX_BYTES.check(end, self.location)

    def read(self, nbytes: int) -> bytes:
        if self.position + nbytes > self._end:
            self.require(nbytes)
        self.position += nbytes
        return self._stream.read(nbytes)

    def readline(self) -> bytes:
        line = self._stream.readline(self._end - self.position)
        self.position += len(line)
        if not line.endswith(b"\n"):
            self.require(1)
        return line

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.read(struct.calcsize(layout)))
