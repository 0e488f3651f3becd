"""Writes a folder checkpoint: safetensors shards, then the index that commits them.

Whole tensors make a Hugging Face folder, and pieces a folder with `tensorquay.index.json`. When
several ranks save, each has a writer, and one of them adopts the others' shards and commits.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

from tensorquay.filesystems._core.runtime import Options, runtime
from tensorquay.filesystems._core.survey import Listing, around, surveyed
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.folder import index as index_format
from tensorquay.tensor_io._formats.folder.commit import (
    Commit,
    delete_files,
    make_folder,
    refuse_linked_index,
)
from tensorquay.tensor_io._formats.folder.pieces import TENSORS_KEY
from tensorquay.tensor_io._formats.record import lazy
from tensorquay.tensor_io._formats.safetensors import writer as safetensors
from tensorquay.tensor_io._model.annotations import FORMAT_VERSION, VERSION_KEY
from tensorquay.tensor_io._model.checksums import DIGITS_PER_CHUNK, ChunkedXxh3, count_chunks
from tensorquay.tensor_io._model.index import Shape
from tensorquay.tensor_io._model.limits import INDEX_BYTES
from tensorquay.tensor_io._model.outgoing import OutgoingTensor, WriteJob, batches

T = TypeVar("T")

_MOST_PARALLEL_SHARDS = 8
_SMALLEST_CHUNK, _LARGEST_CHUNK = 4 << 10, 256 << 10
_CHUNKS_IN_A_TENSOR = 64
_LEAST_PIECE_BYTES = len("[0,64,[][]]")  # In the index, without the numbers of its box.

_check_folder = lazy("rivals", "check_folder")  # It asks the registry, which imports this module.

TensorTypes: TypeAlias = Mapping[str, tuple[str, Shape]]
"""Each tensor's safetensors dtype and whole shape, by name."""


class OutgoingPiece(NamedTuple):
    """A box of the tensor `name` that is to be written."""

    name: str
    start: Shape
    values: OutgoingTensor

    @property
    def shape(self) -> Shape:
        return (self.values.packing or self.values).shape

    @property
    def nbytes(self) -> int:
        return self.values.nbytes


class WrittenShard(NamedTuple):
    """What the index needs to know of a shard. It can be sent to another rank as JSON."""

    record: dict[str, Any]
    """Its item in the index's list of shards."""
    nbytes: int
    """The bytes of its tensors, without the header."""
    contents: list[Any]
    """The name of each whole tensor, or the name, offset, start and shape of each piece."""


def piece_chunk_size(total_bytes: int, tensor_count: int) -> int:
    """A reader fetches whole chunks, so they must be much smaller than a rank's box of a tensor."""
    mean = total_bytes // max(tensor_count, 1)
    wanted = min(max(mean // _CHUNKS_IN_A_TENSOR, _SMALLEST_CHUNK), _LARGEST_CHUNK)
    return safetensors.chunk_size_for(total_bytes, 1 << (wanted.bit_length() - 1))


def check_index_size(
    texts: Iterable[str],
    boxes: Iterable[tuple[Shape, Shape]] = (),
    chunks: int = 0,
    url: object = None,
) -> None:
    """Refuses, before the upload, an index whose texts, boxes and checksums pass the limit."""
    size = sum(map(len, texts)) + DIGITS_PER_CHUNK * chunks
    for start, shape in boxes:
        size += _LEAST_PIECE_BYTES + sum(len(f"{number},") for number in start + shape)
    INDEX_BYTES.check(size, url)


def most_parallel(file_bytes: int, most: int) -> int:
    """A large file is uploaded in parallel parts anyway, and may take the whole budget."""
    return max(1, min(runtime.settings.io.max_buffer_bytes // (2 * file_bytes + 1), most))


class FolderWriter:
    """One attempt to replace a folder's checkpoint. An error in a `with` block abandons it."""

    def __init__(
        self,
        folder: Location,
        storage_options: Options,
        metadata: Mapping[str, str],
        has_pieces: bool = False,
        listings: Sequence[Listing] = (),
    ) -> None:
        self._listings = listings
        self._folder, self._options, self._has_pieces = folder, storage_options, has_pieces
        self._metadata = {**safetensors.DEFAULT_METADATA, **metadata}
        name = index_format.PIECES_INDEX_NAME if has_pieces else index_format.INDEX_NAME
        self._index = folder.child(name)
        self._commit = Commit(self._index, storage_options, os.urandom(8).hex())
        self._files: set[str] = set()
        """Every shard that may exist, and that `abandon` therefore deletes."""
        self.written: list[WrittenShard] = []

    def begin(self) -> None:
        """Checks and creates the folder. Of several ranks, only one calls it."""
        self.check()
        make_folder(self._folder, self._options)

    def check(self) -> None:
        refuse_linked_index(self._index)
        backend = runtime.backend(self._folder.scheme, self._options)
        checks = [partial(_check_folder, self._index, self._options)]
        listings = self._listings or around(backend, self._folder, may_be_empty=True)
        surveyed(listings, self._commit.check, checks)

    def name_shards(self, shards: Iterable[T], rank: int | None = None) -> dict[str, T]:
        """Gives file names to all the shards of `rank`, or to the next ones of a lone process."""
        prefix, first = ((), len(self._files) + 1) if rank is None else ((rank,), 1)
        name = partial(index_format.shard_name, self._commit.attempt, *prefix)
        named = {name(number): shard for number, shard in enumerate(shards, first)}
        self._files.update(named)
        return named

    def write(
        self,
        shards: Mapping[str, Sequence[OutgoingTensor] | Sequence[OutgoingPiece]],
        chunk_size: int | None = None,
        advance: Callable[[int], None] = lambda nbytes: None,
    ) -> None:
        """Writes shards, by file name, several at once. It may be called again with further ones.

        Without a `chunk_size`, the bytes written so far decide it.
        """
        self._files.update(shards)
        sizes = [sum(item.nbytes for item in shard) for shard in shards.values()]
        total = sum(sizes) + sum(shard.nbytes for shard in self.written)
        checksum = ChunkedXxh3(chunk_size or safetensors.chunk_size_for(total))
        tasks = [
            partial(self._write_shard, file, shard, nbytes, checksum, advance)
            for (file, shard), nbytes in zip(shards.items(), sizes, strict=True)
        ]
        most = most_parallel(max(sizes, default=0), _MOST_PARALLEL_SHARDS)
        self.written += runtime.workers.run_all(tasks, most)

    def adopt(self, shards: Iterable[Sequence[Any]]) -> None:
        """Takes over the `written` shards of another rank, to commit or delete them."""
        for shard in map(WrittenShard._make, shards):
            self._files.add(shard.record["file"])
            self.written.append(shard)

    def commit(self, annotations: Mapping[str, str], types: TensorTypes | None = None) -> None:
        """Publishes the index. `types` is for the shards of ranks, and sets the tensors' order."""
        metadata = self._index_metadata(annotations)
        if self._has_pieces:
            self._commit.run({"metadata": metadata, TENSORS_KEY: self._tensor_table(types or {})})
        else:
            files = {name: s.record["file"] for s in self.written for name in s.contents}
            weight_map = {name: files[name] for name in types} if types else files
            self._commit.run({"metadata": metadata, "weight_map": weight_map})

    def abandon(self) -> None:
        """Deletes this attempt's shards, unless an index may name them."""
        if not self._commit.may_have_landed:
            delete_files(self._folder, sorted(self._files), self._options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.abandon()

    def _index_metadata(self, annotations: Mapping[str, Any]) -> dict[str, Any]:
        return {
            VERSION_KEY: FORMAT_VERSION,
            index_format.ATTEMPT_KEY: self._commit.attempt,
            "total_size": sum(shard.nbytes for shard in self.written),
            index_format.USER_METADATA_KEY: self._metadata,
            **annotations,
            index_format.SHARDS_KEY: [shard.record for shard in self.written],
        }

    def _write_shard(
        self,
        file: str,
        items: Sequence[Any],
        nbytes: int,
        checksum: ChunkedXxh3,
        advance: Callable[[int], None],
    ) -> WrittenShard:
        tensors = [item if type(item) is OutgoingTensor else self._stored(item) for item in items]
        location, metadata = self._folder.child(file), {"format": self._metadata["format"]}
        record, size = safetensors.write_shard(
            location, self._options, tensors, metadata, checksum, advance
        )
        if not self._has_pieces:
            return WrittenShard(record, nbytes, [item.name for item in items])
        pieces, offset, contents = dict(zip(tensors, items, strict=True)), size - nbytes, []
        for tensor in safetensors.in_file_order(tensors):
            piece = pieces[tensor]
            contents.append((piece.name, offset, piece.start, piece.shape))
            offset += tensor.nbytes
        return WrittenShard({**record, "size": size}, nbytes, contents)

    def _stored(self, piece: OutgoingPiece) -> OutgoingTensor:
        """Adds a piece's start to its name, so that no other tool takes it for the whole tensor."""
        suffix = "@" + ",".join(map(str, piece.start)) if self._has_pieces else ""
        return replace(piece.values, name=piece.name + suffix)

    def _tensor_table(self, types: TensorTypes) -> dict[str, Any]:
        tensors: dict[str, Any] = {
            name: {"dtype": dtype, "shape": shape, "pieces": []}
            for name, (dtype, shape) in types.items()
        }
        for number, shard in enumerate(self.written):
            for name, *place in shard.contents:
                tensors[name]["pieces"].append((number, *place))
        return tensors


def write_folder(job: WriteJob) -> None:
    texts = (*job.annotations.values(), *job.metadata.values(), *(t.name for t in job.tensors))
    sizes = [tensor.nbytes for tensor in job.tensors]
    chunks = count_chunks(sizes, job.checksum_chunk) if job.checksum_chunk else 0
    check_index_size(texts, chunks=chunks, url=job.location)
    writer = FolderWriter(job.location, job.storage_options, job.metadata, listings=job.listings)
    with writer:
        writer.begin()
        shards = writer.name_shards(batches(job.tensors, job.max_shard_size))
        writer.write(shards, job.checksum_chunk, job.advance)
        writer.commit(job.annotations)
