"""Writes safetensors files: single ones that carry their checksums, and the shards of a folder."""

import json
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from functools import partial
from json.encoder import encode_basestring
from typing import Any

from tensorquay.filesystems._core.catalog import STORES
from tensorquay.filesystems._core.runtime import Options, runtime
from tensorquay.filesystems._core.survey import unprobed
from tensorquay.filesystems._files.writable import WritableFile, open_writable
from tensorquay.plugin_api._errors import InvalidArgumentError
from tensorquay.plugin_api._location import LOCAL, Location
from tensorquay.tensor_io._formats.safetensors import reader as layout
from tensorquay.tensor_io._model import dtypes
from tensorquay.tensor_io._model.annotations import FORMAT_VERSION, VERSION_KEY
from tensorquay.tensor_io._model.checksums import ChunkedXxh3
from tensorquay.tensor_io._model.limits import INDEX_BYTES
from tensorquay.tensor_io._model.outgoing import (
    STAGING_BYTES,
    DeviceSource,
    OutgoingTensor,
    WriteJob,
    batches,
)

DEFAULT_METADATA = {"format": "pt"}  # transformers refuses a file without it.

_SMALLEST_CHUNK = 256 << 10
_MOST_CHUNKS = 1 << 20
_DATA_ALIGNMENT = 64
_GATHERED_BYTES = 1 << 20


def chunk_size_for(total_bytes: int, smallest: int = 0) -> int:
    """Small chunks make slices cheap; they grow only to keep the index small."""
    return max(smallest or _SMALLEST_CHUNK, 1 << (total_bytes // _MOST_CHUNKS).bit_length())


def dtype_name(tensor: OutgoingTensor) -> str:
    if tensor.packing is None and (name := dtypes.BY_SAFETENSORS_NAME.key_of(tensor.dtype)):
        return name
    if tensor.packing is not None and tensor.packing.name in dtypes.PACKED_BITS:
        return tensor.packing.name
    stored = tensor.dtype if tensor.packing is None else tensor.packing.name
    raise InvalidArgumentError(
        f"cannot save {tensor.name!r}: safetensors has no dtype {stored}; cast it, or use .npz"
    )


def check_storable(tensors: Iterable[OutgoingTensor]) -> None:
    for tensor in tensors:
        dtype_name(tensor)
        if tensor.name == layout.METADATA:
            raise InvalidArgumentError(
                f"cannot save {tensor.name!r}: safetensors reserves the name"
            )


def in_file_order(tensors: Sequence[OutgoingTensor]) -> list[OutgoingTensor]:
    """Widest elements first: the format allows no padding, and this aligns every tensor."""
    return sorted(tensors, key=lambda tensor: -tensor.dtype.itemsize)


def encode_header(tensors: Sequence[OutgoingTensor], metadata: Mapping[str, str]) -> bytes:
    to_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode
    fields = dict.fromkeys([tensor.name for tensor in tensors], "")
    types: dict[Any, tuple[str, int]] = {}  # Models have few distinct ones: encode each once.
    end = 0
    for tensor in in_file_order(tensors):
        if (known := types.get(key := (tensor.dtype, tensor.shape, tensor.packing))) is None:
            shape = tensor.shape if tensor.packing is None else tensor.packing.shape
            encoded = f'"dtype":"{dtype_name(tensor)}","shape":{to_json(shape)}'
            known = types[key] = encoded, tensor.nbytes
        begin, end = end, end + known[1]
        name = encode_basestring(tensor.name)
        fields[tensor.name] = f',{name}:{{{known[0]},"data_offsets":[{begin},{end}]}}'
    header = f'{{"{layout.METADATA}":{to_json(metadata)}{"".join(fields.values())}}}'.encode()
    header += b" " * (-(8 + len(header)) % _DATA_ALIGNMENT)
    INDEX_BYTES.check(len(header))
    return header


def write_file(job: WriteJob) -> None:
    total = sum(tensor.nbytes for tensor in job.tensors)
    checksum = ChunkedXxh3(job.checksum_chunk or chunk_size_for(total))
    ordered = in_file_order(job.tensors)

    def header_with(digests: bytes | bytearray) -> bytes:
        metadata = {
            layout.HEADER_CHECKSUM_KEY: "0" * 16,
            VERSION_KEY: FORMAT_VERSION,
            layout.CHUNK_SIZE_KEY: str(checksum.chunk_size),
            layout.CHECKSUMS_KEY: digests.hex(),
            **job.annotations,
            **DEFAULT_METADATA,
            **job.metadata,
        }
        signed = encode_header(job.tensors, metadata)[layout.SIGNED_FROM :]
        return layout.SIGNED_START + layout.text_checksum(signed).encode() + signed

    write, advance = partial(_write, job.location, job.storage_options), job.advance
    backend, digests = runtime.backend(job.location.scheme, job.storage_options), bytearray()
    may_go_back = job.location.scheme == LOCAL or backend.registration.protocol in STORES
    if may_go_back and any(callable(it.source) for it in ordered):
        # Fetch each value only once, and fill in the header's checksums afterwards.
        blank = header_with(bytes(sum(checksum.digest_size(it.nbytes) for it in ordered)))
        hashed = _hashed(ordered, checksum, digests)
        if write(blank, ordered, hashed, advance, lambda: header_with(digests)):
            return
    if digests:  # The storage refused only at the end, when all progress had been reported.
        header, advance = header_with(digests), lambda nbytes: None
    else:
        header = header_with(_digests_in_parallel(ordered, checksum))
    write(header, ordered, (buffer for it in ordered for buffer in it.buffers()), advance)


def write_shard(
    location: Location,
    storage_options: Options,
    tensors: Sequence[OutgoingTensor],
    metadata: Mapping[str, str],
    checksum: ChunkedXxh3,
    advance: Callable[[int], None],
) -> tuple[dict[str, Any], int]:
    """Hashes and writes in one pass. Gives the shard's record for the index, and its size."""
    header, ordered = encode_header(tensors, metadata), in_file_order(tensors)
    buffers = _hashed(ordered, checksum, digests := bytearray())
    write = partial(_write, open_file=lambda url, **it: unprobed(open_writable, url, **it))
    size = write(location, storage_options, header, ordered, buffers, advance)
    record = {
        "file": location.name,
        "header_checksum": layout.text_checksum(header),
        "chunk_size": checksum.chunk_size,
        "checksums": digests.hex(),
    }
    return record, size


def _hashed(
    tensors: Sequence[OutgoingTensor], checksum: ChunkedXxh3, digests: bytearray
) -> Iterator[memoryview]:
    for tensor in tensors:
        if (data := tensor.whole()) is None:
            yield from checksum.passing(tensor.buffers(), digests)
        else:
            digests += checksum.digest(data)
            yield data


def _digests_in_parallel(tensors: Sequence[OutgoingTensor], checksum: ChunkedXxh3) -> bytes:
    def digest(batch: Sequence[OutgoingTensor]) -> bytearray:
        digests = bytearray()
        for _ in _hashed(batch, checksum, digests):
            pass
        return digests

    tasks = [partial(digest, batch) for batch in batches(tensors, STAGING_BYTES)]
    affordable = runtime.settings.io.max_buffer_bytes // (2 * STAGING_BYTES)
    return b"".join(runtime.workers.run_all(tasks, max(1, min(os.cpu_count() or 1, affordable))))


def _write(
    location: Location,
    storage_options: Options,
    header: bytes,
    tensors: Sequence[OutgoingTensor],
    buffers: Iterator[memoryview],
    advance: Callable[[int], None],
    final_header: Callable[[], bytes] | None = None,
    open_file: Callable[..., WritableFile] = open_writable,
) -> int:
    """Gives the file's size. It is 0, and nothing is published, if `final_header` was refused."""
    size = 8 + len(header) + sum(tensor.nbytes for tensor in tensors)
    length = len(header).to_bytes(8, "little")
    with open_file(location.url, size_hint=size, storage_options=storage_options) as file:
        start = file._overwriting(8 + len(header)) if final_header else None
        if final_header and start is None:
            file.abort()
            return 0
        file.append(length + header)
        ahead = any(type(tensor.source) is DeviceSource for tensor in tensors)
        append_gathered(file, buffers, advance, ahead=ahead)
        if final_header and start and not start.overwrite_start(length + final_header()):
            file.abort()
            return 0
    return size


def append_gathered(
    file: WritableFile,
    buffers: Iterator[memoryview],
    advance: Callable[[int], None],
    *,
    ahead: bool = False,
) -> None:
    """With `ahead`, a worker makes the next buffer while this thread writes one."""
    with closing(_one_ahead(_gathered(buffers)) if ahead else _gathered(buffers)) as parts:
        for data in parts:
            file.append(data)
            advance(len(data))


def _gathered(buffers: Iterator[memoryview]) -> Generator[memoryview, None, None]:
    """Joins small tensors, so that the calls to the plugin grow with bytes and not tensors."""
    gathered = bytearray()
    for buffer in buffers:
        if gathered and len(gathered) + len(buffer) > _GATHERED_BYTES:
            yield memoryview(gathered)
            gathered = bytearray()
        if len(buffer) > _GATHERED_BYTES // 2 and not gathered:
            yield buffer
        else:
            gathered += buffer
    if gathered:
        yield memoryview(gathered)


def _one_ahead(buffers: Iterator[memoryview]) -> Generator[memoryview, None, None]:
    """Advances `buffers` on a worker, or here if no worker has started by the time it is due."""

    def make(coming: Future[memoryview | None]) -> None:
        if coming.set_running_or_notify_cancel():
            try:
                coming.set_result(next(buffers, None))
            except BaseException as error:
                coming.set_exception(error)

    data = next(buffers, None)
    while data is not None:
        coming: Future[memoryview | None] = Future()
        try:
            runtime.workers.submit(partial(make, coming), urgent=True)
            yield data
        finally:
            if not coming.cancel():
                wait([coming])  # Even a failed save returns only once the device has finished.
        data = next(buffers, None) if coming.cancelled() else coming.result()
