"""Reads GGUF, versions 1 to 3, in either byte order."""

import re
import struct
from bisect import bisect_right
from typing import Any, NamedTuple

from tensorquay.plugin_api._errors import DataLossError, Error, NotFoundError, UnimplementedError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats import parsing
from tensorquay.tensor_io._formats.parsing import REFUSALS, Cursor, corrupt, listed, warn
from tensorquay.tensor_io._formats.record import Format
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.dtypes import BYTE, DtypeTable
from tensorquay.tensor_io._model.index import CheckpointIndex, Entry, Packing, Piece, Shape
from tensorquay.tensor_io._model.limits import TENSOR_COUNT, TENSOR_RANK, TREE_DEPTH, element_count

_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))

_PLAIN = DtypeTable({
    0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64", 28: "float64",
    30: "bfloat16",
})  # fmt: skip

# Each type has a name, and a number of elements and of bytes in one of GGML's blocks.
_QUANTIZED = {
    2: ("Q4_0", 32, 18), 3: ("Q4_1", 32, 20), 6: ("Q5_0", 32, 22), 7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34), 9: ("Q8_1", 32, 40), 10: ("Q2_K", 256, 84), 11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144), 13: ("Q5_K", 256, 176), 14: ("Q6_K", 256, 210),
    15: ("Q8_K", 256, 292), 16: ("IQ2_XXS", 256, 66), 17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98), 19: ("IQ1_S", 256, 50), 20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110), 22: ("IQ2_S", 256, 82), 23: ("IQ4_XS", 256, 136),
    29: ("IQ1_M", 256, 56), 34: ("TQ1_0", 256, 54), 35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17), 40: ("NVFP4", 64, 36), 41: ("Q1_0", 128, 18),
}  # fmt: skip

_ALIGNMENT_KEY = "general.alignment"
_FIRST_FILE = re.compile(r"(.*)-00001-of-([0-9]{5})\.gguf", re.DOTALL)


class _Record(NamedTuple):
    name: str
    shape: Shape
    kind: int
    offset: int


class _Header:
    def __init__(self, cursor: Cursor) -> None:
        self._cursor, self._location = cursor, cursor.location
        magic, version = cursor.unpack("<4sI")
        if magic != b"GGUF":
            raise corrupt(self._location, "this part is not in the GGUF format")
        self.swapped = version & 0xFFFF == 0
        if self.swapped:
            version = int.from_bytes(version.to_bytes(4), "little")
        if version not in (1, 2, 3):
            raise UnimplementedError(
                f"GGUF version {version} is not one of 1 to 3: try a newer tensorquay",
                url=str(self._location),
            )
        self._order = ">" if self.swapped else "<"
        self._count = struct.Struct(self._order + ("I" if version == 1 else "Q"))

    def count(self, least_bytes_each: int = 0) -> int:
        count: int = self._count.unpack(self._cursor.read(self._count.size))[0]
        if least_bytes_each:
            self._cursor.require(count * least_bytes_each)
        return count

    def _number(self, code: str) -> Any:
        return self._cursor.unpack(self._order + code)[0]

    def _string(self) -> str:
        # Vocabularies hold fragments of characters, which this keeps recoverable.
        return self._cursor.read(self.count()).decode(errors="surrogateescape")

    def _values(self, kind: int, count: int, depth: int) -> list[Any]:
        if code := _NUMBERS.get(kind):
            data = self._cursor.read(count * struct.calcsize(self._order + code))
            return list(struct.unpack(f"{self._order}{count}{code}", data))
        self._cursor.require(count * self._count.size)
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind != _ARRAY:
            raise corrupt(self._location, f"a GGUF metadata value has the unknown type {kind}")
        TREE_DEPTH.check(depth, self._location)
        return [self._values(self._number("I"), self.count(), depth + 1) for _ in range(count)]

    def metadata(self, count: int) -> dict[str, Any]:
        pairs = [(self._string(), self._values(self._number("I"), 1, 1)[0]) for _ in range(count)]
        if repeats := parsing.repeated(pairs):
            problem = f"the metadata key {listed(repeats)} occurs twice"
            if repeats.get(_ALIGNMENT_KEY):
                raise corrupt(self._location, f"{problem}, so the tensors' places are in doubt")
            warn(self._location, f"{problem}, and the last value is used")
        return dict(pairs)

    def record(self) -> _Record:
        name, rank = self._string(), self._number("I")
        TENSOR_RANK.check(rank, self._location)
        shape = tuple(reversed([self.count() for _ in range(rank)]))
        return _Record(name, shape, self._number("I"), self._number("Q"))


def _entry(location: Location, record: _Record, start: int, room: int, swapped: bool) -> Entry:
    name, shape, kind, offset = record
    element_count(shape, name, location)
    dtype, packing = _PLAIN.get(kind, BYTE), None
    if kind in _QUANTIZED:
        type_name, elements, nbytes = _QUANTIZED[kind]
        if not shape or shape[-1] % elements:
            raise corrupt(
                location, f"the rows of {listed([name])} are not whole {type_name} blocks"
            )
        packing, shape = Packing(type_name, shape), (*shape[:-1], shape[-1] // elements * nbytes)
    elif kind not in _PLAIN:
        # New types keep coming. Without a block size, all that is known is where the next starts.
        if room <= 0 and all(shape):
            raise corrupt(location, f"tensor {listed([name])} starts past the end")
        packing, shape = Packing(f"GGML_TYPE_{kind}", shape), (room,)
    nbytes = element_count(shape, name, location) * dtype.itemsize
    has_order = dtype.itemsize > 1 or packing is not None  # Blocks have scales of several bytes.
    piece = Piece(location, start + offset, nbytes, swapped=swapped and has_order)
    return Entry(name, dtype, shape, (piece,), packing)


def _parse_file(source: Source, location: Location) -> CheckpointIndex:
    cursor = Cursor(source.stream(location), location)
    header = _Header(cursor)
    tensor_count, key_count = header.count(20), header.count(9)
    TENSOR_COUNT.check(tensor_count, location)
    metadata = header.metadata(key_count)
    records = [header.record() for _ in range(tensor_count)]
    alignment = metadata.get(_ALIGNMENT_KEY, 32)
    if type(alignment) is not int or alignment <= 0:
        raise corrupt(location, "general.alignment is not a positive integer")
    start = cursor.position + -cursor.position % alignment

    entries = {}
    bounds = sorted([cursor.size - start, *(r.offset for r in records)])
    for record in records:
        following = bounds[min(bisect_right(bounds, record.offset), len(bounds) - 1)]
        room = following - record.offset if all(record.shape) else 0
        try:
            entries[record.name] = _entry(location, record, start, room, header.swapped)
        except REFUSALS as error:
            entries[record.name] = Entry.unreadable(record.name, error)
    for name, differs in parsing.repeated((r.name, r) for r in records).items():
        if differs:
            entries[name] = _blocked(location, name, "is repeated with different records")
        else:
            warn(location, f"tensor {listed([name])} is repeated")
    _settle_layout(source, cursor, entries, alignment)
    last = records[-1] if len(records) > 1 else None
    if last and not entries[last.name].nbytes and _is_garbled(last, cursor.size):
        raise corrupt(location, "the last record is garbled, so the tensors' places are in doubt")
    return CheckpointIndex(GGUF.name, entries, metadata)


def _is_garbled(record: _Record, file_size: int) -> bool:
    """A wrong length or rank spoils all the fields after it, and moves the end of the header."""
    is_unknown = record.kind not in _PLAIN and record.kind not in _QUANTIZED
    is_huge = len(record.shape) > 4 or max(record.shape, default=0) >= 1 << 32
    is_astray = record.offset > file_size or record.offset == 0
    return is_unknown + is_huge + is_astray + (not record.name.isprintable()) > 1


def _blocked(location: Location, name: str, problem: str) -> Entry:
    return Entry.unreadable(name, corrupt(location, f"tensor {listed([name])} {problem}"))


def _settle_layout(
    source: Source, cursor: Cursor, entries: dict[str, Entry], alignment: int
) -> None:
    """Blocks the tensors whose bytes are in doubt. The cursor is at the end of the header."""
    location, padding = cursor.location, -cursor.position % alignment
    start = cursor.position + padding
    tied = parsing.tie_twins(entries)
    distinct = [entry for entry in dict.fromkeys(tied.values()) if entry.nbytes]
    # A wrong offset that lands on another tensor leaves a hole, and a deliberate tie does not.
    filled = sum(entry.nbytes + -entry.nbytes % alignment for entry in distinct)
    if tied != entries and filled >= cursor.size - start:
        warn(location, "tensors share their bytes")
        entries.update(tied)
    pieces = {name: entry.pieces[0] for name, entry in entries.items() if entry.nbytes}
    ends = {piece: piece.offset + piece.nbytes for piece in pieces.values()}
    inside = {piece for piece, end in ends.items() if end <= cursor.size}
    shared, ends_inside = parsing.overlapping(inside), {ends[piece] for piece in inside}
    unaligned = [name for name, piece in pieces.items() if (piece.offset - start) % alignment]
    problems = {
        name: "is misaligned" for name in unaligned if pieces[name].offset not in ends_inside
    }
    for name, piece in pieces.items():
        if piece in shared or piece not in inside:
            problems[name] = "runs into the next one or past the end"
    overrun = max(ends.values(), default=cursor.size) - cursor.size
    is_odd = problems or unaligned or any(entry.problem for entry in entries.values())
    if not is_odd and overrun > -alignment:
        return
    if overrun <= -alignment and not any(entry.problem for entry in entries.values()):
        end = cursor.size + overrun
        for padding_after in (0, (start - end) % alignment):  # Only some writers pad the last.
            parsing.require_nothing_inserted(source, location, end + padding_after)
        warn(location, f"{-overrun:,} bytes follow the last tensor; {parsing.IF_INSERTED}")
    # If the header does not end in its padding, it was misread or every tensor is shifted.
    present = min(padding, cursor.size - cursor.position, 4096)
    if unaligned and alignment.bit_count() != 1:
        raise corrupt(location, f"{_ALIGNMENT_KEY} is no power of two, and the tensors ignore it")
    if 0 < overrun == padding or any(source.read(location, cursor.position, present)):
        raise corrupt(location, "the header is not padded, so the tensors' places are in doubt")
    parsing.require_nothing_lost(location, ends, cursor.size, alignment - 1)
    if packed := [name for name in unaligned if name not in problems]:
        warn(location, f"these tensors follow the one before without padding: {listed(packed)}")
    entries.update({name: _blocked(location, name, problem) for name, problem in problems.items()})


def parse(source: Source, location: Location) -> CheckpointIndex:
    """The first file of a split model stands for all of it, and any other file for itself."""
    index = _parse_file(source, location)
    split = _FIRST_FILE.fullmatch(location.name)
    if split and index.metadata.get("split.count") == int(split[2]):
        for number in range(2, int(split[2]) + 1):
            sibling = location.sibling(f"{split[1]}-{number:05}-of-{split[2]}.gguf")
            for name, entry in _part_entries(source, sibling).items():
                is_new = name not in index.entries
                index.entries[name] = (
                    entry if is_new else _blocked(sibling, name, "is in two parts")
                )
            TENSOR_COUNT.check(len(index.entries), location)
    parsing.require_one_readable(index.entries)
    return index


def _part_entries(source: Source, part: Location) -> dict[str, Entry]:
    """Only a part knows its tensors' names, so one that cannot be read is listed under its own."""
    try:
        return _parse_file(source, part).entries
    except NotFoundError:
        problem: Error = DataLossError(
            "this part of a split GGUF model is missing: copy or download it too", url=str(part)
        )
    except REFUSALS as error:
        problem = error
    warn(part, "this part of a split GGUF model cannot be read, so its tensors are not listed")
    return {part.name: Entry.unreadable(part.name, problem)}


GGUF = Format("gguf", (".gguf",), suggested_suffixes=(".gguf",), signature=b"GGUF", parse=parse)
