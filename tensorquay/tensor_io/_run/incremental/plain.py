"""Presents an incremental step as the files of an ordinary folder checkpoint, for copies.

The step's checksums are of its final values, so the new index is known before a tensor is read.
"""

import itertools
from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tensorquay._text import decode_text
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._folders.contents import stat_each
from tensorquay.filesystems._folders.made_folder import MadeFile, made_folder
from tensorquay.filesystems._folders.manifest import digest_of
from tensorquay.filesystems._folders.transfer import Endpoint, changed_meanwhile, parent
from tensorquay.plugin_api._errors import NotFoundError
from tensorquay.plugin_api._tables import FileStat
from tensorquay.tensor_io._formats.folder import index as index_format
from tensorquay.tensor_io._formats.folder.pieces import TENSORS_KEY, parsing_index
from tensorquay.tensor_io._formats.incremental import index as step_format
from tensorquay.tensor_io._formats.safetensors import writer as safetensors
from tensorquay.tensor_io._formats.safetensors.reader import text_checksum
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model import annotations
from tensorquay.tensor_io._model.index import Entry, Piece
from tensorquay.tensor_io._model.limits import INDEX_BYTES
from tensorquay.tensor_io._model.outgoing import OutgoingTensor, batches, raw_bytes
from tensorquay.tensor_io._model.tree import BUILTIN_VALUES, RankValues, map_tree
from tensorquay.tensor_io._read.planner import ReadPlan

_SHARD_BYTES = 5 * 10**9  # As for a save. Other files would need another attempt in their names.


class _Part(NamedTuple):
    entry: Entry
    piece: Piece

    @property
    def nbytes(self) -> int:
        return self.piece.nbytes


def open_step(index: Endpoint, go_along: Callable[[Collection[str]], bool]) -> Endpoint | None:
    """The `OpenStep` of all copies. It raises if a shared file is missing."""
    backend, location = index
    is_default = backend is runtime.backend(location.scheme)
    source = Source(None if is_default else dict(backend.context.options))
    if (document := _read_step(source, index)) is None:
        return None
    files = step_format.shared_files(document["metadata"], location)
    if go_along([file.name for file in files if file.is_needed]):
        return None
    if stat_each(parent(index), [index_format.INDEX_NAME]):
        return None  # An ordinary checkpoint has replaced the step, and a load takes that.
    step = step_format.probe_index(source, location, document)
    assert step is not None
    parts = [_Part(entry, piece) for entry in step.entries.values() for piece in entry.pieces]
    source.check_sizes(file for part in parts for file in part.piece.files)
    with parsing_index(location):
        made = _plain_files(source, document, parts)
    return made_folder(made, is_local=backend.capabilities.local)


def _read_step(source: Source, index: Endpoint) -> dict[str, Any] | None:
    """Any other index is copied as it is, even if it is damaged."""
    backend, location = index
    runtime.forget(backend, location.path)
    try:
        text = decode_text(source.read_start(location, INDEX_BYTES.most), "replace")
    except NotFoundError as cause:
        raise changed_meanwhile(location) from cause
    if annotations.SHARED_KEY not in text:
        return None
    document = index_format.read_index(source, location)
    return document if annotations.SHARED_KEY in document["metadata"] else None


def _plain_files(
    source: Source, document: Mapping[str, Any], parts: Sequence[_Part]
) -> dict[str, MadeFile]:
    metadata = dict(document["metadata"])
    del metadata[annotations.SHARED_KEY]
    # Equal steps give equal names, so that a repeated sync finds its files.
    attempt = digest_of(metadata.pop(index_format.INDEX_CHECKSUM_KEY), _SHARD_BYTES)
    chunk_size = metadata.pop(step_format.CHUNK_SIZE_KEY, None)
    tree, aliases = annotations.stored_tree(metadata)
    has_pieces = _has_rank_values(tree) or any(part.piece.shape for part in parts)
    tensors = {name: {**fields, "pieces": []} for name, fields in document[TENSORS_KEY].items()}
    user = {**safetensors.DEFAULT_METADATA, **metadata.get(index_format.USER_METADATA_KEY, {})}
    files, records = {}, []
    weight_map: dict[str, str] = {}
    for number, batch in enumerate(batches(parts, _SHARD_BYTES)):
        name = index_format.shard_name(attempt, number + 1)
        stored = {_in_header(part, tensors, has_pieces): part for part in batch}
        header = safetensors.encode_header(list(stored), {"format": user["format"]})
        ordered = [stored[it] for it in safetensors.in_file_order(list(stored))]
        shard = _Shard(source, len(header).to_bytes(8, "little") + header, ordered)
        files[name] = MadeFile(_stat(shard.size, attempt, name), shard.fill)
        record = {
            "file": name,
            "header_checksum": text_checksum(header),
            "chunk_size": chunk_size,
            "checksums": "".join(part.piece.digests.hex() for part in ordered),
        }
        records.append({**record, "size": shard.size} if has_pieces else record)
        weight_map |= {part.entry.name: name for part in batch}
        for part, offset in zip(ordered, shard.offsets, strict=False):
            tensors[part.entry.name]["pieces"].append((number, offset, *_box(part, tensors)))
    version = annotations.annotations_for(tree, aliases).get(annotations.VERSION_KEY)
    metadata[annotations.VERSION_KEY] = version or annotations.FORMAT_VERSION
    metadata |= {index_format.ATTEMPT_KEY: attempt, index_format.SHARDS_KEY: records}
    name = index_format.PIECES_INDEX_NAME if has_pieces else index_format.INDEX_NAME
    body = {TENSORS_KEY: tensors} if has_pieces else {"weight_map": weight_map}
    index = _Shard(source, index_format.encode_index({"metadata": metadata, **body}), [])
    return {**files, name: MadeFile(_stat(index.size, attempt, name), index.fill)}


def _has_rank_values(tree: Any) -> bool:
    """Only a folder of pieces may hold them."""
    kinds: set[type] = set()
    map_tree(tree, lambda path, leaf: kinds.add(type(leaf)), skip=BUILTIN_VALUES)
    return RankValues in kinds


def _stat(size: int, *identity: str) -> FileStat:
    return FileStat(size, version=digest_of(*identity))


def _box(part: _Part, tensors: Mapping[str, Any]) -> tuple[Sequence[int], Sequence[int]]:
    whole = tensors[part.entry.name]["shape"]
    return part.piece.start or (0,) * len(whole), part.piece.shape or whole


def _in_header(part: _Part, tensors: Mapping[str, Any], has_pieces: bool) -> OutgoingTensor:
    """A tensor without values. A piece's name has its start, as in a save."""
    entry, shape = part.entry, part.piece.shape or part.entry.shape
    suffix = "@" + ",".join(map(str, _box(part, tensors)[0])) if has_pieces else ""
    return OutgoingTensor(entry.name + suffix, entry.dtype, shape, np.empty(0), entry.packing)


class _Shard:
    """A file that has these bytes at its start, and then the values of these parts."""

    def __init__(self, source: Source, start: bytes, parts: Sequence[_Part]) -> None:
        self._source, self._start, self._parts = source, start, parts
        self.offsets = list(itertools.accumulate((it.nbytes for it in parts), initial=len(start)))
        self.size = self.offsets[-1]

    def fill(self, offset: int, buffer: memoryview) -> None:
        """The planner applies the patches, and checks every chunk that the range touches."""
        end, start = offset + len(buffer), self._start[offset : offset + len(buffer)]
        buffer[: len(start)] = start
        plan, cut = ReadPlan(self._source), []
        for at in range(max(bisect_right(self.offsets, offset) - 1, 0), len(self._parts)):
            (entry, piece), place = self._parts[at], self.offsets[at]
            if place >= end:
                break
            first, last = max(offset - place, 0), min(end - place, piece.nbytes)
            target, size = buffer[place + first - offset :][: last - first], entry.dtype.itemsize
            elements = range(first // size, -(-last // size))
            if first % size or last % size:  # The range starts or ends inside an element.
                values = np.empty(len(elements), entry.dtype)
                cut.append((target, raw_bytes(values)[first % size :][: len(target)]))
            else:
                values = np.frombuffer(target, entry.dtype)
            flat = replace(piece, start=None, shape=None)
            row = Entry(entry.name, entry.dtype, (piece.nbytes // size,), (flat,))
            plan.add(row, values, (elements,))
        plan.run(bulk=True)
        for target, data in cut:
            target[:] = data
