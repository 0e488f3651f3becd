"""Parses `tensorquay.index.json`, whose tensors are made of pieces in many shards.

The index has every offset and checksum, so a reader opens only the shards that it needs.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from operator import add, attrgetter, gt
from typing import Any, NamedTuple

from tensorquay.filesystems._core.runtime import runtime
from tensorquay.plugin_api._errors import DataLossError, Error
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.folder.index import SHARDS_KEY, expect_shards, shard_location
from tensorquay.tensor_io._formats.folder.sharded import our_metadata
from tensorquay.tensor_io._formats.safetensors import reader as safetensors
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.annotations import is_ours
from tensorquay.tensor_io._model.index import CheckpointIndex, Entry, Piece
from tensorquay.tensor_io._model.limits import TENSOR_COUNT
from tensorquay.tensor_io._model.tiling import Box, find_flaw

FORMAT = "tensorquay-pieces"
TENSORS_KEY = "tensors"


class _Shard(NamedTuple):
    location: Location
    record: Mapping[str, Any]
    pieces: list[Piece]


def probe_index(
    source: Source, location: Location, document: Mapping[str, Any]
) -> CheckpointIndex | None:
    if TENSORS_KEY not in document or not is_ours(document["metadata"]):
        return None

    def add_to_shard(piece: Piece, number: int, rest: Sequence[Any]) -> None:
        if rest:
            raise ValueError("a piece has too many items")
        shards[number].pieces.append(piece)

    with parsing_index(location):
        records, tensors = document["metadata"][SHARDS_KEY], document[TENSORS_KEY]
        TENSOR_COUNT.check(len(tensors), location)
        shards = [_Shard(shard_location(location, r["file"]), r, []) for r in records]
        files = [shard.location for shard in shards]
        entries = {
            name: tiled_entry(name, fields, files, add_to_shard, location)
            for name, fields in tensors.items()
        }
        sizes = {shard.location: _checked_size(shard) for shard in shards}
        if len(sizes) != len(shards):
            raise ValueError("it lists a shard twice")
    if source.verify:
        for _, record, pieces in shards:
            chunk_size, digests = record.get("chunk_size"), record.get("checksums")
            safetensors.attach_checksums(pieces, chunk_size, digests, location)
    source.sizes.update(sizes)
    expect_shards(source, location)
    metadata = our_metadata(document["metadata"], location)
    check = partial(_check_headers, source, shards)
    return CheckpointIndex(FORMAT, entries, metadata, check_containers=check)


@contextmanager
def parsing_index(location: Location) -> Iterator[None]:
    """Reports a document of the wrong shape as damage."""
    try:
        yield
    except Error:
        raise
    except (ValueError, TypeError, KeyError, IndexError, AttributeError) as cause:
        reason = cause if type(cause) is ValueError else f"{cause!r:.200}"
        raise DataLossError(f"the index is invalid: {reason}", url=str(location)) from cause


def tiled_entry(
    name: str,
    fields: Mapping[str, Any],
    files: Sequence[Location],
    note: Callable[[Piece, int, Sequence[Any]], None],
    url: Location,
) -> Entry:
    """`note` gets each piece, the number of its file, and any further items of its row."""
    whole = safetensors.tensor_type(name, fields["dtype"], fields["shape"], url)
    shape = tuple(fields["shape"])
    boxes, pieces = [], []
    for shard, offset, start, sizes, *rest in fields["pieces"]:
        box, numbers = Box(tuple(start), tuple(sizes)), (shard, offset, *start, *sizes)
        if set(map(type, numbers)) != {int} or min(numbers) < 0:
            raise ValueError(f"a piece of tensor {name!r:.200} has a negative or inexact number")
        ends = map(add, start, sizes)
        if not len(start) == len(sizes) == len(shape) or any(map(gt, ends, shape)):
            raise ValueError(f"a piece of tensor {name!r:.200} lies outside it")
        piece = Piece(files[shard], offset, whole.nbytes)
        if box.shape != shape:
            piece.nbytes = math.prod(sizes) * whole.dtype.itemsize
            piece.start, piece.shape = box
            if whole.packing is not None or not piece.nbytes:
                raise ValueError(f"tensor {name!r:.200} has an empty or sub-byte piece")
        boxes.append(box)
        pieces.append(piece)
        note(piece, shard, rest)
    if not pieces:
        raise ValueError(f"tensor {name!r:.200} has no pieces")
    if flaw := find_flaw(shape, boxes):
        problem = "overlap" if flaw.boxes else "leave a gap"
        raise ValueError(f"the pieces of tensor {name!r:.200} {problem} at {list(flaw.element)}")
    return Entry(name, whole.dtype, whole.shape, tuple(pieces), whole.packing)


def _checked_size(shard: _Shard) -> int:
    """Puts the pieces in the order of their bytes. They must fill the shard after its header."""
    shard.pieces.sort(key=attrgetter("offset", "nbytes"))
    position = shard.pieces[0].offset
    for piece in shard.pieces:
        if piece.offset != position:
            raise ValueError(f"the pieces in {shard.location.name} overlap or leave a hole")
        position += piece.nbytes
    if position != shard.record["size"]:
        raise ValueError(f"the pieces in {shard.location.name} do not end where it does")
    return position


def _check_headers(source: Source, shards: list[_Shard]) -> None:
    def check(shard: _Shard) -> None:
        checksum = str(shard.record.get("header_checksum"))
        header = safetensors.read_header(source, shard.location, checksum)
        if 8 + len(header.raw) != shard.pieces[0].offset:
            problem = "the header does not end where the index says"
            raise DataLossError(problem, url=str(shard.location))

    runtime.workers.run_all([partial(check, shard) for shard in shards])
