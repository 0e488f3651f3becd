"""A patch: a table, and then a frame for each checksum chunk of a piece.

A frame is empty if its chunk is unchanged, and is the new chunk itself if it has that length. Any
other is Zstandard data: the gaps between the changed elements and their XORs, split by byte.
"""

import math
import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from xxhash import xxh3_64_intdigest

from tensorquay._imports import import_part
from tensorquay.plugin_api._errors import DataLossError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._model.index import Array

Frame: TypeAlias = bytes | memoryview

TABLE_ROW = struct.Struct("<II")
"""A frame's length and checksum."""

_GAP = np.dtype("<u4")
_SAMPLES = 64
_SAMPLED_FRACTIONS: Array = (
    np.array([n + xxh3_64_intdigest(bytes([n])) / 2**64 for n in range(_SAMPLES)]) / _SAMPLES
)
"""One arbitrary place in each equal stretch. A regular spacing would keep to some columns."""
_MOST_CHANGED_SHARE = 0.3  # With more, encoding is slow and saves little.


def element_type(dtype: np.dtype[Any], chunk_size: int) -> np.dtype[Any]:
    """The integers that a tensor's bytes are compared as. None of them spans two chunks."""
    return np.dtype(f"<u{math.gcd(dtype.itemsize, chunk_size, 8)}")


def changed_share(old: Array, new: Array) -> float:
    """Estimates, from a sample, how many of the elements differ."""
    places = _sampled_places(len(new))
    return np.count_nonzero(old[places] != new[places]) / _SAMPLES


@lru_cache
def _sampled_places(length: int) -> Array:
    return (_SAMPLED_FRACTIONS * length).astype(np.intp)


def encode_frame(old: Array, new: Array) -> bytes | None:
    """Takes two chunks of `element_type` that differ. None if the new one is best stored whole."""
    if changed_share(old, new) > _MOST_CHANGED_SHARE:
        return None
    positions = np.flatnonzero(old != new)
    rows = np.empty(len(positions), _row_type(new.dtype))
    rows["gap"] = positions
    rows["gap"][1:] -= rows["gap"][:-1] + 1
    rows["xor"] = old[positions] ^ new[positions]
    by_byte = rows.view(np.uint8).reshape(-1, rows.itemsize).T.tobytes()
    frame = bytes(import_part("cramjam").zstd.compress(by_byte, level=1))
    return frame if len(frame) < new.nbytes else None


def apply_frames(frames: Iterable[tuple[Frame, Location]], chunk: Array) -> None:
    """Changes a chunk of `element_type` in place. Each frame comes with its file."""
    cramjam = import_part("cramjam")
    width = _GAP.itemsize + chunk.itemsize
    most = len(chunk) * width
    scratch, used = np.empty(2 * most, np.uint8), 0
    waiting: list[tuple[Array, Location]] = []
    for frame, file in frames:
        if len(frame) == chunk.nbytes:
            chunk[:], waiting, used = np.frombuffer(frame, chunk.dtype), [], 0
        elif frame:
            try:
                size = cramjam.zstd.decompress_into(frame, scratch.data[used : used + most])
                waiting.append((scratch[used : used + size].reshape(width, -1), file))
            except (cramjam.DecompressionError, ValueError) as cause:
                raise DataLossError(f"a patch is invalid ({cause})", url=str(file)) from cause
            if (used := used + size) > most:
                _apply_planes(waiting, chunk)
                waiting, used = [], 0
    if waiting:
        _apply_planes(waiting, chunk)


def _apply_planes(frames: Sequence[tuple[Array, Location]], chunk: Array) -> None:
    """Decodes the frames together, since NumPy's cost for each call outweighs a frame's work."""
    planes = np.concatenate([planes for planes, _ in frames], axis=1)
    steps = _joined(planes[: _GAP.itemsize], _GAP).astype(np.int64) + 1
    ends, xors = np.cumsum(steps), _joined(planes[_GAP.itemsize :], chunk.dtype)
    start = 0
    for own, file in frames:
        stop = start + own.shape[1]
        positions = ends[start:stop] - (ends.item(start - 1) + 1 if start else 1)
        try:
            chunk[positions] = chunk.take(positions) ^ xors[start:stop]
        except IndexError as cause:
            raise DataLossError(f"a patch is invalid ({cause})", url=str(file)) from cause
        start = stop


def _joined(planes: Array, dtype: np.dtype[Any]) -> Array:
    """The integers whose bytes are the columns of `planes`."""
    values = np.empty((planes.shape[1], dtype.itemsize), np.uint8)
    for number, plane in enumerate(planes):
        values[:, number] = plane
    return values.view(dtype).reshape(-1)


def _row_type(element: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype([("gap", _GAP), ("xor", element)])


def frame_checksum(frame: Frame) -> int:
    """It tells which file is damaged. The values have a longer checksum of their own."""
    return xxh3_64_intdigest(frame) & 0xFFFFFFFF


def encode_table(frames: Sequence[Frame]) -> bytes:
    return b"".join([TABLE_ROW.pack(len(frame), frame_checksum(frame)) for frame in frames])


def patch_size(frames: Sequence[Frame]) -> int:
    return len(frames) * TABLE_ROW.size + sum(map(len, frames))
