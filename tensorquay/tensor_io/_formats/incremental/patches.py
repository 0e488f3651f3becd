"""A patch: a table, and then a frame for each checksum chunk of a piece.

A frame is empty if its chunk is unchanged, and is the new chunk itself if it has that length. Any
other is Zstandard data: the gaps between the changed elements and their XORs, split by byte.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from xxhash import xxh3_64_intdigest

from tensorquay.plugin_api._errors import DataLossError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._model.index import Array

Frame: TypeAlias = bytes | memoryview

TABLE_ROW = np.dtype([("length", "<u4"), ("checksum", "<u4")])

_GAP = np.dtype("<u4")
_SAMPLES = 64
_MOST_CHANGED_SAMPLES = 0.3  # With more, encoding is slow and saves little.


def element_type(dtype: np.dtype[Any], chunk_size: int) -> np.dtype[Any]:
    """The integers that a tensor's bytes are compared as. None of them spans two chunks."""
    return np.dtype(f"<u{math.gcd(dtype.itemsize, chunk_size, 8)}")


def encode_frame(old: Array, new: Array) -> bytes | None:
    """Takes two chunks of `element_type` that differ. None if the new one is best stored whole."""
    import cramjam  # A program that never meets a patch need not load it.

    stride = len(new) // _SAMPLES | 1
    sampled = old[::stride] != new[::stride]
    if np.count_nonzero(sampled) > _MOST_CHANGED_SAMPLES * len(sampled):
        return None
    positions = np.flatnonzero(old != new)
    rows = np.empty(len(positions), _row_type(new.dtype))
    rows["gap"] = positions
    rows["gap"][1:] -= rows["gap"][:-1] + 1
    rows["xor"] = old[positions] ^ new[positions]
    by_byte = rows.view(np.uint8).reshape(-1, rows.itemsize).T.tobytes()
    frame = bytes(cramjam.zstd.compress(by_byte, level=1))
    return frame if len(frame) < new.nbytes else None


def apply_frame(frame: Frame, chunk: Array, file: Location) -> None:
    """Changes a chunk of `element_type` in place."""
    import cramjam

    if len(frame) == chunk.nbytes:
        chunk[:] = np.frombuffer(frame, chunk.dtype)
        return
    row = _row_type(chunk.dtype)
    by_byte = np.empty(len(chunk) * row.itemsize, np.uint8)
    try:
        size = cramjam.zstd.decompress_into(frame, by_byte.data)
        rows = np.frombuffer(by_byte[:size].reshape(row.itemsize, -1).T.tobytes(), row)
        chunk[np.cumsum(rows["gap"], dtype=np.int64) + np.arange(len(rows))] ^= rows["xor"]
    except (cramjam.DecompressionError, ValueError, IndexError) as cause:
        raise DataLossError(f"a patch is invalid ({cause})", url=str(file)) from cause


def _row_type(element: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype([("gap", _GAP), ("xor", element)])


def frame_checksum(frame: Frame) -> int:
    """It tells which file is damaged. The values have a longer checksum of their own."""
    return xxh3_64_intdigest(frame) & 0xFFFFFFFF


def encode_table(frames: Sequence[Frame]) -> bytes:
    return np.array([(len(frame), frame_checksum(frame)) for frame in frames], TABLE_ROW).tobytes()


def patch_size(frames: Sequence[Frame]) -> int:
    return len(frames) * TABLE_ROW.itemsize + sum(map(len, frames))
