"""Reads PyTorch's first format: a tar archive of the members `storages`, `tensors` and `pickle`."""

import io
import re
import struct
import tarfile
from typing import Any

from tensorquay.plugin_api._errors import Error
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.parsing import corrupt, listed
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._formats.torch.fields import FieldsBuilder
from tensorquay.tensor_io._formats.torch.pickle import Call, Global, Persistent, Unpickler
from tensorquay.tensor_io._formats.torch.tensors import Reference, Storage, reference
from tensorquay.tensor_io._model.index import CheckpointIndex
from tensorquay.tensor_io._model.limits import INDEX_BYTES, TENSOR_COUNT, TENSOR_RANK

_MEMBERS = ("storages", "tensors", "pickle")
_MOST_HEADERS = 16
_BLOCK = 512
_PAX_SIZE = re.compile(rb"(?:^|\n)[0-9]+ size=([0-9]{1,19})\n")
_REBUILD = Global("torch._utils._rebuild_tensor")


def probe_file(source: Source, location: Location, head: bytes) -> CheckpointIndex | None:
    if head[257:262] != b"ustar" or (members := _members(source, location)) is None:
        return None
    try:
        return _Reader(source, location).read(*(members[name] for name in _MEMBERS))
    except Error:
        raise
    except (ValueError, TypeError, KeyError, struct.error) as error:
        raise corrupt(
            location, f"a list of storages or tensors is malformed ({error!r:.200})"
        ) from error


def _members(source: Source, location: Location) -> dict[str, range] | None:
    """Where each member's bytes are. `tarfile` would allocate the sizes that headers state."""
    file_size, at, long_size = source.file(location).size, 0, None
    members: dict[str, range] = {}
    for _ in range(_MOST_HEADERS):
        (block,) = source.read_scattered(location, [(at, min(2 * _BLOCK, file_size - at))])
        try:
            header = tarfile.TarInfo.frombuf(block[:_BLOCK], "utf-8", "replace")
        except tarfile.HeaderError:
            break
        size, long_size = header.size if long_size is None else long_size, None
        at += _BLOCK
        if not 0 <= size <= file_size - at:
            break
        if header.type == tarfile.XHDTYPE and (found := _PAX_SIZE.search(block[_BLOCK:][:size])):
            long_size = int(found[1])
        elif header.type in (tarfile.REGTYPE, tarfile.AREGTYPE):
            members[header.name] = range(at, at + size)
        at = min(at + size + -size % _BLOCK, file_size)
    if not (missing := [name for name in _MEMBERS if name not in members]):
        return members
    if "sys_info" in members and members.keys() <= {"sys_info", *_MEMBERS}:
        raise corrupt(location, f"this PyTorch tar file lacks all or part of {listed(missing)}")
    return None


class _Reader:
    def __init__(self, source: Source, location: Location) -> None:
        self._source, self._location = source, location
        self._storages: dict[str, Storage] = {}
        self._references: dict[int, tuple[Global, Reference]] = {}
        self._objects: dict[int, Call | Persistent] = {}

    def read(self, storages: range, tensors: range, pickled: range) -> CheckpointIndex:
        self._read_storages(storages)
        self._read_tensors(self._stream(tensors))
        size = len(pickled)
        unpickler = Unpickler(self._stream(pickled), self._location, size, size, self._resolve)
        root, file_size = unpickler.load(), self._source.file(self._location).size
        builder = FieldsBuilder(
            self._storages, self._location, size, file_size, pickle_has_crc=False
        )
        return builder.build(root, [])

    def _stream(self, place: range) -> io.BytesIO:
        INDEX_BYTES.check(len(place), self._location)
        return io.BytesIO(
            self._source.read_scattered(self._location, [(place.start, len(place))])[0]
        )

    def _unpickle(self, stream: io.BytesIO, size: int = _BLOCK) -> Any:
        return Unpickler(stream, self._location, size, size).load()

    def _count(self, stream: io.BytesIO) -> range:
        if type(count := self._unpickle(stream)) is not int or count < 0:
            raise ValueError("a count is no whole number")
        TENSOR_COUNT.check(count, self._location)
        return range(count)

    def _read_storages(self, rest: range) -> None:
        """Each has a small pickle, its count of elements and its bytes. A list of views follows."""
        count = self._count(stream := self._stream(rest[:_BLOCK]))
        rest = rest[stream.tell() :]
        for _ in count:
            key, _device, kind = self._unpickle(stream := self._stream(rest[:_BLOCK]))
            (length,) = struct.unpack("<q", stream.read(8))
            rest = rest[stream.tell() :]
            rest = rest[self._add_storage(key, kind, length, rest) :]
        views = self._unpickle(self._stream(rest), len(rest))
        TENSOR_COUNT.check(len(views), self._location)
        for key, root_key, first, length in views:
            kind, root = self._references[_number(root_key)]
            stored = self._storages[root.key]
            place = range(stored.offset, stored.offset + stored.nbytes)
            self._add_storage(key, kind, length, place[_number(first) * root.dtype.itemsize :])

    def _add_storage(self, key: Any, kind: Any, length: Any, room: range) -> int:
        """Places a storage at the start of `room`, and gives its size in bytes."""
        node = Persistent(("storage", kind, str(_number(key)), "cpu", _number(length)))
        found = reference(node, self._location)
        if found is None or found.nbytes > len(room) or key in self._objects:
            raise ValueError(f"storage {key} is repeated, or does not fit")
        self._storages[found.key] = Storage(room.start, found.nbytes)
        self._references[key], self._objects[key] = (kind, found), node
        return found.nbytes

    def _read_tensors(self, stream: io.BytesIO) -> None:
        for _ in self._count(stream):
            key, storage_key, _kind = self._unpickle(stream)
            (rank,) = struct.unpack("<I4x", stream.read(8))
            TENSOR_RANK.check(rank, self._location)
            numbers = struct.unpack(f"<{2 * rank + 1}q", stream.read(8 * (2 * rank + 1)))
            storage = self._objects.get(storage_key) if type(storage_key) is int else None
            layout = numbers[-1], numbers[:rank], numbers[rank:-1]
            self._objects[_number(key)] = Call(_REBUILD, (storage, *layout))
        if stream.read(1):
            raise ValueError("bytes follow the last tensor")

    def _resolve(self, key: Any) -> Call | Persistent:
        """A tuple holds a module's class and its source, and any other key a number."""
        if type(key) is tuple:
            return Persistent(("module", *key[:1]))
        return self._objects[_number(int(key) if type(key) is str else key)]


def _number(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 64:
        raise ValueError("a key or a size is no whole number")
    return value
