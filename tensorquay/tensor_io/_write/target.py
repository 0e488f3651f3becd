"""Where and how a checkpoint is to be written: the checked options of a save."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tensorquay import config
from tensorquay.filesystems._core.runtime import Options, runtime
from tensorquay.filesystems._core.survey import Listing
from tensorquay.filesystems._folders.manifest_upkeep import keeping_manifests
from tensorquay.plugin_api._errors import InvalidArgumentError, UnimplementedError
from tensorquay.plugin_api._location import Location, Url
from tensorquay.tensor_io._formats import registry
from tensorquay.tensor_io._formats.folder.commit import make_folder
from tensorquay.tensor_io._formats.folder.writer import FolderWriter
from tensorquay.tensor_io._formats.record import Format
from tensorquay.tensor_io._formats.writing import check_format_holds
from tensorquay.tensor_io._model.checksums import CHUNK_SIZES, count_chunks
from tensorquay.tensor_io._model.index import RESERVED_PREFIX
from tensorquay.tensor_io._model.names import is_utf8
from tensorquay.tensor_io._model.outgoing import OutgoingTensor, WriteJob
from tensorquay.tensor_io._model.progress import Progress


@dataclass(frozen=True, kw_only=True)
class Target:
    location: Location
    format: str
    metadata: Mapping[str, str]
    max_shard_size: int
    storage_options: Options = field(repr=False)
    checksum_chunk: int | None = None
    listings: list[Listing] = field(default_factory=list, repr=False)
    """Of the folder, for the writer's first check. A manager adds them after the writer is made."""

    @classmethod
    def checked(
        cls,
        url: Url,
        metadata: Mapping[str, str] | None,
        format: str | None,
        max_shard_size: int | str,
        storage_options: Options,
        checksum_chunk: int | str | None = None,
    ) -> "Target":
        location = runtime.locate(url)
        shard_bytes = config.parse_size(max_shard_size, "max_shard_size")
        if shard_bytes < 1:
            raise InvalidArgumentError("max_shard_size must be at least one byte")
        backend = runtime.backend(location.scheme, storage_options)
        if not backend.supports("new_writable_file"):
            raise UnimplementedError(
                f"the '{location.scheme}' scheme is read-only: it has no new_writable_file",
                url=str(location),
            )
        target = cls(
            location=location,
            format=_choose_format(location, format),
            metadata=_checked_metadata({} if metadata is None else metadata),
            max_shard_size=shard_bytes,
            storage_options=storage_options and dict(storage_options),
            checksum_chunk=checked_chunk(checksum_chunk),
        )
        if target.checksum_chunk and not target.record.has_chunks:
            raise InvalidArgumentError(
                f"{target.format} has no checksum chunks; leave checksum_chunk out, "
                "or save to a .safetensors file or to a folder",
                url=str(location),
            )
        return target

    @property
    def record(self) -> Format:
        return registry.named(self.format)

    @property
    def is_folder(self) -> bool:
        """Whether this is our own folder of shards, which can be streamed to or saved by ranks."""
        return self.record is registry.SHARDED

    def folder_writer(self, has_pieces: bool) -> FolderWriter:
        return FolderWriter(
            self.location, self.storage_options, self.metadata, has_pieces, self.listings
        )

    def check_place(self) -> None:
        """Refuses a URL that other weights would hide. A folder's writer does so as it begins."""
        self.record.check_place(self.location, self.storage_options)

    def check_chunks(self, sizes: Iterable[int]) -> None:
        """Refuses tensors of these sizes if the header or index cannot list their checksums."""
        if self.checksum_chunk:
            count_chunks(list(sizes), self.checksum_chunk, self.location)

    def write(
        self, tensors: Sequence[OutgoingTensor], annotations: Mapping[str, str], progress: Progress
    ) -> None:
        self.check_chunks(tensor.nbytes for tensor in tensors)
        progress.expect(sum(tensor.nbytes for tensor in tensors))
        job = WriteJob(
            location=self.location,
            storage_options=self.storage_options,
            tensors=tensors,
            metadata=self.metadata,
            annotations=annotations,
            max_shard_size=self.max_shard_size,
            checksum_chunk=self.checksum_chunk,
            listings=self.listings,
            advance=progress.advance,
        )
        assert self.record.write is not None
        if self.is_folder:
            self.record.write(job)
            return
        check_format_holds(job, self.record)
        self.check_place()
        make_folder(self.location.parent, self.storage_options)
        backend = runtime.backend(self.location.scheme, self.storage_options)
        stem = self.location.sibling(self.location.name.removesuffix(".index"))  # Or a prefix.
        # A writer reports its first bytes before it publishes anything.
        deferred = any(tensor.nbytes for tensor in tensors)
        with keeping_manifests([(backend, stem)], with_suffixes=True, deferred=deferred) as begin:

            def advance(nbytes: int) -> None:
                begin()
                progress.advance(nbytes)

            self.record.write(replace(job, advance=advance))


def checked_chunk(checksum_chunk: int | str | None) -> int | None:
    if checksum_chunk is None:
        return None
    if (size := config.parse_size(checksum_chunk, "checksum_chunk")) not in CHUNK_SIZES:
        raise InvalidArgumentError(
            f"checksum_chunk must be from 4KiB to 1GiB, not {checksum_chunk!r}"
        )
    return size


def _choose_format(location: Location, format: Any) -> str:
    name = "" if location.split_tail()[0].endswith("/") else location.name.lower()
    if format is not None:
        chosen = str(format).lower()
    elif name.endswith(".index.json"):
        raise InvalidArgumentError("name the folder to save into, not its index", url=str(location))
    else:
        by_suffix = (f.name for f in registry.FORMATS if name.endswith(f.suffixes))
        chosen = next(by_suffix, registry.SHARDED.name)
    if chosen in (names := registry.writable_names()):
        return chosen
    if any(f.name == chosen and f.suffixes for f in registry.FORMATS):
        raise InvalidArgumentError(
            f"tensorquay reads {chosen} files but does not write them; "
            "save to a .safetensors file or to a folder",
            url=str(location),
        )
    raise InvalidArgumentError(f"format must be one of {', '.join(names)}, not {format!r}")


def _checked_metadata(metadata: Any) -> dict[str, str]:
    if not isinstance(metadata, Mapping):
        raise InvalidArgumentError(f"metadata must be a dict, not {type(metadata).__name__}")
    for key, value in metadata.items():
        if not all(isinstance(text, str) and is_utf8(text) for text in (key, value)):
            raise InvalidArgumentError(
                f"metadata maps strings to strings, and {key!r} does not; "
                "convert it, or put the value in the state"
            )
        if key.startswith(RESERVED_PREFIX):
            raise InvalidArgumentError(f"metadata keys that start with {RESERVED_PREFIX} are ours")
    return dict(metadata)
