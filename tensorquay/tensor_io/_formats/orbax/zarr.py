"""Turns the metadata of a zarr 2 or zarr 3 array into an entry, with a piece for each chunk."""

import itertools
import math
import re
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorquay.plugin_api._errors import DataLossError, Error, UnimplementedError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.orbax import chunks
from tensorquay.tensor_io._formats.orbax.chunks import Chunk, Encoding, ShardIndex
from tensorquay.tensor_io._formats.orbax.stores import Store, Stored, parse_json
from tensorquay.tensor_io._formats.parsing import corrupt, extended_dtype
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._formats.zstd import MOST_RATIO
from tensorquay.tensor_io._model import dtypes, stand_ins
from tensorquay.tensor_io._model.index import Array, Entry, Piece, Shape
from tensorquay.tensor_io._model.layout import c_strides
from tensorquay.tensor_io._model.limits import CHUNK_COUNT, element_count
from tensorquay.tensor_io._model.value_types import typed

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
"""What JSON of the wrong structure causes."""
_NUMPY_CODE = re.compile(r"[<>|](b1|[iu][1248]|f[248]|c8|c16)")
_FIRST_KEYS = 64


class _UnsupportedError(Exception):
    pass


class _Layout(NamedTuple):
    shape: Shape
    chunk_shape: Shape
    encoding: Encoding
    separator: str
    key_start: tuple[str, ...] = ()


class Arrays:
    """The arrays of one item."""

    def __init__(
        self, source: Source, store: Store, index: Location, *, is_zarr3: bool, is_complete: bool
    ) -> None:
        """With `is_complete`, the writer stored even the chunks that hold only the fill value."""
        self._source, self._store, self._index = source, store, index
        self._is_zarr3, self._is_complete = is_zarr3, is_complete
        self._chunk_counter = itertools.count(1)
        self.absent: list[str] = []
        """The keys of the chunks that are taken to hold only the fill value."""

    def entry(self, name: str, path: str) -> Entry:
        prefix = path and f"{path.removesuffix('/')}/"
        layout = self._layout(name, prefix + ("zarr.json" if self._is_zarr3 else ".zarray"))
        shape, sizes, encoding = layout[:3]
        counts = [-(-whole // n) for whole, n in zip(shape, sizes, strict=True)]
        CHUNK_COUNT.check(math.prod(counts), self._index)
        positions = itertools.product(*map(range, counts if all(counts) else [0]))
        pieces: list[Piece] = []
        # The batches grow, so that a false shape is refused before its keys take much time.
        while batch := list(itertools.islice(positions, max(_FIRST_KEYS, 8 * len(pieces)))):
            parts = [(*layout.key_start, *map(str, position)) for position in batch]
            keys = [prefix + (layout.separator.join(part) or "0") for part in parts]
            for position, key, stored in zip(batch, keys, self._store.find(keys), strict=True):
                CHUNK_COUNT.check(next(self._chunk_counter), self._index)
                start = tuple(at * n for at, n in zip(position, sizes, strict=True))
                box = tuple(
                    min(n, end - at) for n, end, at in zip(sizes, shape, start, strict=True)
                )
                if stored is not None:
                    piece = _piece(Chunk(name, stored.file, encoding, box), stored)
                elif encoding.fill is not None:
                    self.absent.append(key)
                    decode = partial(chunks.filled, encoding.fill, box)
                    piece = Piece(self._index, 0, 0, decode=decode, unchecked=True)
                else:
                    raise self._missing(key)
                piece.start, piece.shape = (None, None) if box == shape else (start, box)
                pieces.append(piece)
        return Entry(name, encoding.dtype, shape, tuple(pieces))

    def _missing(self, key: str) -> DataLossError:
        problem = f"{key!r:.200} is missing; the checkpoint is incomplete"
        return DataLossError(problem, url=str(self._index.parent))

    def _layout(self, name: str, key: str) -> _Layout:
        if (stored := self._store.find([key])[0]) is None:
            raise self._missing(key)
        document = parse_json(stored.read(self._source), stored.file)
        try:
            layout = (_zarr3 if self._is_zarr3 else _zarr2)(document)
            for shape in (layout.shape, layout.chunk_shape, layout.encoding.shape):
                element_count(shape, name, stored.file)
                if len(shape) != len(layout.shape):
                    raise ValueError("its chunks have another rank")
            if 0 in layout.chunk_shape or layout.separator not in (".", "/"):
                raise ValueError("its chunks are empty, or have odd names")
            # tensorstore stores every chunk of an array that has no fill value.
            if self._is_complete or document["fill_value"] is None:
                return layout
            fill = _fill(document["fill_value"], layout.encoding.dtype)
            return layout._replace(encoding=layout.encoding._replace(fill=fill))
        except Error:
            raise
        except _UnsupportedError as what:
            problem = f"zarr arrays with {what!s:.200} are not supported; restore it with Orbax"
            raise UnimplementedError(problem, url=str(stored.file)) from None
        except MALFORMED as cause:
            raise corrupt(stored.file, f"{key!r:.200} is malformed ({cause!r:.200})") from cause


def _piece(chunk: Chunk, stored: Stored) -> Piece:
    encoding, index = chunk.encoding, chunk.encoding.shard_index
    payload = stored.nbytes - (index.nbytes if index else 0)
    needed = encoding.nbytes if encoding.fill is not None else max(encoding.nbytes, chunk.nbytes)
    if payload * (MOST_RATIO if encoding.compressor else 1) < needed:
        problem = f"{stored.nbytes:,} bytes cannot hold a chunk of the shape {encoding.shape}"
        raise corrupt(stored.file, problem)
    memory = chunk.nbytes + (0 if chunk.needs_no_copy else encoding.nbytes)
    if stored.inline is not None:  # The CRC of its node has covered it.
        decode = partial(chunk.decode_inline, stored.inline)
        return Piece(stored.file, 0, 0, decode=decode, decoded_bytes=memory)
    is_alone = index is None or (math.prod(index.grid) == 1 and not index.is_first)
    if is_alone and payload == encoding.nbytes and not (encoding.compressor or encoding.has_crc):
        piece = Piece(stored.file, stored.offset, payload, swapped=encoding.swapped)
        if not chunk.needs_no_copy:
            step = 1 if encoding.order == "C" else -1
            piece.strides = c_strides(encoding.shape[::step], encoding.dtype.itemsize)[::step]
        return piece
    return Piece(
        stored.file,
        stored.offset,
        stored.nbytes,
        decode=chunk.view,
        unchecked=not (encoding.has_crc or encoding.compressor in ("gzip", "zlib")),
        unpack=chunk.unpack,
        decoded_bytes=memory,
        decode_into=chunk.decode_into if chunk.needs_no_copy else None,
    )


def _zarr2(document: Any) -> _Layout:
    _require("zarr_format", document["zarr_format"], 2)
    _require("filters", document.get("filters") or None, None)
    _require("order", document["order"], "C", "F")
    compressor = document["compressor"] and document["compressor"]["id"]
    _require("compressor", compressor, None, *chunks.COMPRESSORS)
    code, sizes = document["dtype"], tuple(document["chunks"])
    is_code = type(code) is str and _NUMPY_CODE.fullmatch(code) is not None
    dtype = _dtype(np.dtype(code).name if is_code else code)
    swapped = is_code and code.startswith(">")
    encoding = Encoding(dtype, sizes, document["order"], swapped, compressor, False, None, None)
    separator = document.get("dimension_separator", ".")
    return _Layout(tuple(document["shape"]), sizes, encoding, separator)


def _zarr3(document: Any) -> _Layout:
    _require("zarr_format", document["zarr_format"], 3)
    _require("storage_transformers", document.get("storage_transformers") or None, None)
    grid, options = _extension(document["chunk_grid"])
    _require("chunk_grid", grid, "regular")
    outer = inner = tuple(typed(n, int) for n in options["chunk_shape"])
    codecs, index = dict(pairs := [*map(_extension, document["codecs"])]), None
    if len(pairs) == 1 and (shard := codecs.get("sharding_indexed")) is not None:
        inner = tuple(typed(n, int) for n in shard["chunk_shape"])
        index = _shard_index(shard, outer, inner)
        codecs = dict(pairs := [*map(_extension, shard["codecs"])])
    names = [name for name, _ in pairs]
    compressor = next((name for name in names if name in chunks.COMPRESSORS), None)
    has_crc = "crc32c" in names
    _require("codecs", names, ["bytes", *filter(None, [compressor]), *["crc32c"] * has_crc])
    _require("endian", endian := codecs["bytes"].get("endian", "little"), "little", "big")
    dtype = _dtype(document["data_type"])
    encoding = Encoding(dtype, inner, "C", endian == "big", compressor, has_crc, index, None)
    keys, options = _extension(document["chunk_key_encoding"])
    _require("chunk_key_encoding", keys, "default", "v2")
    separator, start = ("/", ("c",)) if keys == "default" else (".", ())
    separator = options.get("separator", separator)
    return _Layout(tuple(document["shape"]), outer, encoding, separator, start)


def _shard_index(options: Any, outer: Shape, inner: Shape) -> ShardIndex:
    if any(whole % n for whole, n in zip(outer, inner, strict=True)):
        raise ValueError("its inner chunks do not divide its shards")
    codecs = [*map(_extension, options["index_codecs"])]
    little = "bytes", {"endian": "little"}
    _require("index_codecs", codecs, [little], [little, ("crc32c", {})])
    _require("index_location", place := options.get("index_location", "end"), "start", "end")
    grid = tuple(whole // n for whole, n in zip(outer, inner, strict=True))
    return ShardIndex(grid, len(codecs) > 1, place == "start")


def _extension(value: Any) -> tuple[str, Any]:
    return (value, {}) if type(value) is str else (value["name"], value.get("configuration", {}))


def _require(field: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        raise _UnsupportedError(f"{field} {value!r}")


def _dtype(name: Any) -> np.dtype[Any]:
    if type(name) is str and name in dtypes.BY_NAME:
        return dtypes.BY_NAME[name]
    if type(name) is str and (dtype := extended_dtype(name)) is not None:
        return dtype
    raise _UnsupportedError(f"the dtype {name!r}")


def _fill(value: Any, dtype: np.dtype[Any]) -> Array:
    if type(value) is list:
        real, imaginary = (_fill(part, np.zeros((), dtype).real.dtype) for part in value)
        return np.array(complex(real, imaginary), dtype)
    if type(value) is str and value.startswith("0x"):
        return np.frombuffer(int(value, 16).to_bytes(dtype.itemsize, "little"), dtype).reshape(())
    if type(value) is str:
        _require("fill_value", value, "NaN", "Infinity", "-Infinity")
        value = float(value)
    if str(value) in ("0", "0.0") and "e8m0" not in stand_ins.name_of(dtype):  # That has no zero.
        return np.zeros((), dtype)
    with np.errstate(over="raise"):
        return stand_ins.hidden(np.array(value, stand_ins.real_dtype(dtype)).reshape(()))
