"""Tensors as views of memory-mapped files."""

import mmap
from typing import Any

import numpy as np

from tensorquay.filesystems._files.pinned import is_same_version
from tensorquay.filesystems._files.region import open_region
from tensorquay.plugin_api._errors import AbortedError, NotFoundError
from tensorquay.plugin_api._location import LOCAL, Location
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model import dtypes
from tensorquay.tensor_io._model.index import Array, Entry
from tensorquay.tensor_io._read.planner import ReadPlan


class MappedFiles:
    def __init__(self, source: Source, *, verify: bool) -> None:
        self._source = source
        self._verify = verify
        self._mappings: dict[Location, Array | None] = {}

    def view(self, entry: Entry, dtype: np.dtype[Any], plan: ReadPlan) -> Array | None:
        """The tensor without a copy, or None if its stored bytes are not the wanted ones."""
        if len(entry.pieces) != 1 or dtype != entry.dtype or not dtypes.BY_NAME.key_of(dtype):
            return None
        piece = entry.pieces[0]
        offset = piece.offset + piece.first
        is_plain = not (piece.decode or piece.swapped or piece.patches)
        if not is_plain or not entry.nbytes or offset % dtype.alignment:
            return None
        if piece.file not in self._mappings:
            self._mappings[piece.file] = self._map(piece.file)
        if (mapping := self._mappings[piece.file]) is None:
            return None
        if self._verify:
            plan.add_check(entry)
        return np.ndarray(entry.shape, dtype, mapping, offset, piece.strides)

    def _map(self, location: Location) -> Array | None:
        backend = self._source.backend(location)
        if backend.ops.filesystem.new_read_only_memory_region_from_file is None:
            return None
        parsed = self._source.file(location).stat
        try:
            region = open_region(location.url, storage_options=self._source.storage_options)
        except NotFoundError as cause:
            # A training script would take a NotFoundError to mean "start from scratch".
            raise _replaced(location) from cause
        with region:
            now = self._source.stat(location)
            if now is None or not is_same_version(parsed, now) or len(region) != parsed.size:
                raise _replaced(location)
            # A local file's pages are private, so its tensors can be written to safely.
            if isinstance(mapping := region.data.obj, mmap.mmap) and location.scheme == LOCAL:
                return np.frombuffer(mapping, np.uint8)
            return np.frombuffer(region.data, np.uint8)


def _replaced(location: Location) -> AbortedError:
    return AbortedError(
        "the file was replaced or deleted while it was being opened; load it again",
        url=str(location),
    )
