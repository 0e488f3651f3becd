"""Writes shards as Hugging Face's libraries name them: `NAME-00001-of-00003`, and an index.

Unlike our own shards' names, these are the same in every save. So they never replace a
checkpoint, which would be a mix of two until the last had arrived.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._files.writable import open_writable
from tensorquay.filesystems._folders.manifest_upkeep import keeping_manifests
from tensorquay.plugin_api._errors import FailedPreconditionError
from tensorquay.tensor_io._formats.folder.commit import delete_files
from tensorquay.tensor_io._model.outgoing import OutgoingTensor
from tensorquay.tensor_io._tools.model_folder import ModelFolder
from tensorquay.tensor_io._write.target import Target
from tensorquay.tensor_io._write.writer import CheckpointWriter


def open_writer(target: Target, metadata: Mapping[str, str]) -> CheckpointWriter:
    return CheckpointWriter(
        target.location.url,
        metadata=metadata,
        format=target.format,
        max_shard_size=target.max_shard_size,
        checksum_chunk=target.checksum_chunk,
        storage_options=target.storage_options,
    )


def require_vacant(whole: Target) -> None:
    """`whole` is the single file that the shards stand for."""
    folder, name = ModelFolder(whole.location.parent, whole.storage_options), whole.location.name
    for rival in filter(folder.has, (name, f"{name}.index.json")):
        raise FailedPreconditionError(
            f"{rival} is in the way: numbered shards cannot replace it safely, so nothing was "
            "saved; remove it, or choose another place",
            url=str(folder.location),
        )


def write_numbered(
    whole: Target,
    tensors: Iterator[OutgoingTensor],
    counts: Sequence[int],
    metadata: Mapping[str, str],
    before_commit: Callable[[], None],
) -> None:
    """`counts` says how many of the tensors go into each shard."""
    file, options = whole.location, whole.storage_options
    stem, weight_map, size = file.name.removesuffix(".safetensors"), dict[str, str](), 0
    try:
        for number, count in enumerate(counts, 1):
            name = f"{stem}-{number:05}-of-{len(counts):05}.safetensors"
            with open_writer(replace(whole, location=file.sibling(name)), metadata) as writer:
                # The last shard takes the rest, since a source has checks after its last tensor.
                for tensor in islice(tensors, count if number < len(counts) else None):
                    writer._spool_up(tensor)
                    weight_map[tensor.name], size = name, size + tensor.nbytes
        before_commit()
    except BaseException:
        delete_files(file.parent, set(weight_map.values()), options)
        raise
    index = file.sibling(f"{file.name}.index.json")
    document = {"metadata": {"total_size": size}, "weight_map": weight_map}
    with (
        keeping_manifests([(runtime.backend(index.scheme, options), index)]),
        open_writable(index.url, storage_options=options) as output,
    ):
        output.append(json.dumps(document, indent=2).encode() + b"\n")
