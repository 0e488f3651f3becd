"""Parses msgpack with Flax's extension types. It steps over the bytes of arrays."""

import struct
from typing import Any, NamedTuple

from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.parsing import corrupt
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.limits import INDEX_BYTES, TREE_DEPTH
from tensorquay.tensor_io._model.tree import BUILTIN_VALUES, Value

_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = {tag: struct.Struct(f">{code}") for tag, code in enumerate("fdBHIQbhiq", 0xCA)}
# Each of these gives the width of the length that follows the tag.
_BYTES = {0xC4: 1, 0xC5: 2, 0xC6: 4}
_EXTENSIONS = {0xC7: 1, 0xC8: 2, 0xC9: 4}
_STRINGS = {0xD9: 1, 0xDA: 2, 0xDB: 4}
_LISTS = {0xDC: 2, 0xDD: 4}
_MAPS = {0xDE: 2, 0xDF: 4}
_SMALLEST_READ, _LARGEST_READ, _WIDEST_GAP = 1 << 10, 1 << 20, 1 << 15
_GAP_PER_BYTE_AHEAD, _MOST_AHEAD_OF_GAP = 64, 1 << 17


class StoredArray(NamedTuple):
    shape: list[Any]
    dtype: str
    offset: int
    nbytes: int
    is_scalar: bool


class Extension(NamedTuple):
    """A value of a type that Flax does not write."""

    code: int


class Parser:
    def __init__(self, source: Source, location: Location) -> None:
        self._source, self._location = source, location
        self._size = source.file(location).size
        self._at = self._skipped = 0
        self._window_start, self._window = 0, source.read_start(location, _SMALLEST_READ)

    def document(self) -> Any:
        value = self._value(0)
        if spare := self._size - self._at:
            raise corrupt(self._location, f"{spare:,} bytes follow the end of the msgpack value")
        return value

    def _value(self, depth: int) -> Any:
        tag = self._take(1)[0]
        if tag < 0x80 or tag >= 0xE0:
            return tag if tag < 0x80 else tag - 0x100
        if tag in _NUMBERS:
            return _NUMBERS[tag].unpack(self._take(_NUMBERS[tag].size))[0]
        if tag < 0x90 or tag in _MAPS:
            return self._map(self._length(tag, _MAPS, 0x0F), depth + 1)
        if tag < 0xA0 or tag in _LISTS:
            TREE_DEPTH.check(depth + 1, self._location)
            return [self._value(depth + 1) for _ in range(self._length(tag, _LISTS, 0x0F))]
        if tag < 0xC0 or tag in _STRINGS:
            try:
                return self._take(self._length(tag, _STRINGS, 0x1F)).decode()
            except UnicodeDecodeError as cause:
                raise self._malformed("a string is not UTF-8") from cause
        if tag in _CONSTANTS:
            return _CONSTANTS[tag]
        if tag in _BYTES:
            return self._take(self._length(tag, _BYTES))
        if tag in _EXTENSIONS:
            return self._extension(self._length(tag, _EXTENSIONS), depth + 1)
        if 0xD4 <= tag <= 0xD8:
            return self._extension(1 << tag - 0xD4, depth + 1)
        raise self._malformed("a byte is no msgpack type")

    def _length(self, tag: int, widths: dict[int, int], mask: int = 0) -> int:
        length = int.from_bytes(self._take(widths[tag])) if tag in widths else tag & mask
        self._require(length)  # An item takes at least a byte.
        return length

    def _map(self, count: int, depth: int) -> dict[Any, Any]:
        TREE_DEPTH.check(depth, self._location)
        items = {}
        for _ in range(count):
            if type(key := self._value(depth)) not in BUILTIN_VALUES or key in items:
                raise self._malformed("a key is repeated, or is no plain value")
            items[key] = self._value(depth)
        return items

    def _extension(self, nbytes: int, depth: int) -> Any:
        TREE_DEPTH.check(depth, self._location)
        code, end = self._take(1)[0], self._at + nbytes
        value: Any = Extension(code)
        if code in (_ARRAY, _SCALAR):
            is_triple = self._take(1) == b"\x93"
            shape, dtype, tag = self._value(depth), self._value(depth), self._take(1)[0]
            if not (is_triple and type(shape) is list and type(dtype) is str and tag in _BYTES):
                raise self._malformed("an array is not a shape, a dtype and bytes")
            nbytes = self._length(tag, _BYTES)
            value = StoredArray(shape, dtype, self._at, nbytes, code == _SCALAR)
            self._skip(nbytes)
        elif code == _COMPLEX:
            parts = self._value(depth)
            if type(parts) is not list or [*map(type, parts)] != [float, float]:
                raise self._malformed("a complex number is not two floats")
            value = Value("complex", tuple(parts))
        else:
            self._skip(nbytes)
        if self._at != end:
            raise self._malformed("a value has another length than it states")
        return value

    def _skip(self, nbytes: int) -> None:
        self._require(nbytes)
        self._at += nbytes
        self._skipped += nbytes

    def _take(self, nbytes: int) -> bytes:
        start = self._at - self._window_start
        if start + nbytes > len(self._window):
            self._fetch(nbytes, gap=start - len(self._window))
            start = 0
        self._at += nbytes
        return self._window[start : start + nbytes]

    def _fetch(self, nbytes: int, gap: int) -> None:
        """Reads little after a large array, and more and more while the values are small."""
        self._require(nbytes)
        INDEX_BYTES.check(self._at + nbytes - self._skipped, self._location)
        if gap > _WIDEST_GAP:  # Biases and norms follow a matrix, and a request would cost more.
            ahead = max(_SMALLEST_READ, min(gap // _GAP_PER_BYTE_AHEAD, _MOST_AHEAD_OF_GAP))
        else:
            ahead = min(2 * max(len(self._window), gap), _LARGEST_READ)
        wanted = self._at, min(max(nbytes, ahead), self._size - self._at)
        if self._size <= _LARGEST_READ:
            self._window = self._source.read(self._location, *wanted)
        else:
            (self._window,) = self._source.read_scattered(self._location, [wanted])
        self._window_start = self._at

    def _require(self, nbytes: int) -> None:
        if (end := self._at + nbytes) > self._size:
            raise corrupt(self._location, f"a msgpack value runs to byte {end:,} of {self._size:,}")

    def _malformed(self, problem: str) -> Exception:
        return corrupt(self._location, f"near byte {self._at:,} of the msgpack, {problem}")
