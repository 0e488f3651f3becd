"""Presents GGUF's quantized tensors as float32. The gguf package decodes their blocks."""

import math
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from tensorquay.plugin_api._errors import UnimplementedError, missing_extra
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._model.dtypes import PACKED_BITS
from tensorquay.tensor_io._model.index import Array, CheckpointIndex, Entry, Packing, Piece, Shape
from tensorquay.tensor_io._model.outgoing import boxes

_FLOAT32 = np.dtype(np.float32)
# A piece is decoded whole, so this bounds the scratch memory and what a small slice costs.
_PIECE_BYTES = 1 << 20
_WORKING_COPIES = 4


def dequantize_index(index: CheckpointIndex, location: Location) -> None:
    """A packed tensor that cannot be decoded becomes unreadable, and blocks only itself."""
    floats = {
        entry: _as_floats(entry, entry.packing, location)
        for entry in dict.fromkeys(index.entries.values())
        if entry.packing is not None and entry.problem is None
    }
    index.entries = {name: floats.get(entry, entry) for name, entry in index.entries.items()}


def _as_floats(entry: Entry, packing: Packing, location: Location) -> Entry:
    def refused(why: str) -> Entry:
        problem = f"tensor {entry.name!r:.200} cannot be dequantized, since {why}"
        advice = "without dequantize= it reads as its bytes"
        error = UnimplementedError(f"{problem}; {advice}", url=str(location))
        return replace(entry, pieces=(), problem=error)

    if packing.name in PACKED_BITS:
        return refused(f"{packing.name} is none of GGUF's types")
    try:
        block = _block_size(packing.name)
    except ImportError as cause:
        raise missing_extra("dequantize=True", "gguf", "gguf") from cause
    if block is None or math.prod(packing.shape) * block[1] != entry.nbytes * block[0]:
        return refused(f"the installed gguf package does not decode {packing.name}")
    (stored,) = entry.pieces
    if stored.swapped:
        return refused("the gguf package decodes only little-endian blocks")
    pieces, offset, shape = [], stored.offset, packing.shape
    for box in boxes(shape, _FLOAT32.itemsize, _PIECE_BYTES):
        start = (*(part.start for part in box), *(0 for _ in shape[len(box) :]))
        sizes = (*(part.stop - part.start for part in box), *shape[len(box) :])
        piece = Piece(stored.file, offset, math.prod(sizes) // block[0] * block[1])
        piece.start, piece.shape = start, sizes
        piece.decode, piece.unchecked = partial(_decode, packing.name, sizes), True
        piece.decoded_bytes = _WORKING_COPIES * math.prod(sizes) * _FLOAT32.itemsize
        pieces.append(piece)
        offset += piece.nbytes
    return Entry(entry.name, _FLOAT32, shape, tuple(pieces))


@cache
def _block_size(type_name: str) -> tuple[int, int] | None:
    """The elements and the bytes in a block, or None if the package cannot decode the type."""
    import gguf

    try:
        elements, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
        _decode(type_name, (elements,), memoryview(bytes(nbytes)), False)
    except (KeyError, NotImplementedError):
        return None
    return elements, nbytes


def _decode(type_name: str, shape: Shape, stored: memoryview, verify: bool) -> Array:
    import gguf

    # The package loops over groups of rows in Python, so one long row is the fastest.
    row: Any = np.frombuffer(stored, np.uint8).reshape(1, -1)
    with np.errstate(all="ignore"):  # A stored scale may be infinite.
        values: Array = gguf.dequantize(row, gguf.GGMLQuantizationType[type_name])
    return values.reshape(shape)
