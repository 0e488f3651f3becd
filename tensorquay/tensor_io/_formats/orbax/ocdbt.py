"""Reads the keys of tensorstore's OCDBT database: a manifest, and the B+tree that it points to.

Orbax merges its processes' databases into one tree, whose values stay in `ocdbt.process_N/`.
"""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from tensorquay._crc import crc32c
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.plugin_api._errors import DataLossError, Error, NotFoundError, UnimplementedError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats import zstd
from tensorquay.tensor_io._formats.folder.index import shard_location
from tensorquay.tensor_io._formats.orbax.stores import Stored, sizes_of
from tensorquay.tensor_io._formats.parsing import corrupt
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._formats.tensorflow.protobuf import read_varint
from tensorquay.tensor_io._model.limits import BTREE_BYTES, CHUNK_COUNT, INDEX_BYTES

MANIFEST = "manifest.ocdbt"
_MANIFEST_MAGIC, _NODE_MAGIC = b"\x0c\xdb\x3a\x2a", b"\x0c\xdb\x20\xde"
_HEADER_BYTES, _CRC_BYTES, _UUID_BYTES = 14, 4, 16
_USUAL_RATIO = 64


class _DataFile(NamedTuple):
    location: Location
    base: bytes
    """The paths in a node that is read from this file start with this."""


class _Node(NamedTuple):
    file: _DataFile
    offset: int
    nbytes: int
    prefix: bytes
    """What all the keys below it start with."""


class _Fields:
    """The body of a manifest or a node, which is stored by columns."""

    def __init__(self, data: bytes) -> None:
        self.data, self._at = data, 0

    def take(self, nbytes: int) -> bytes:
        start, self._at = self._at, self._at + nbytes
        if self._at > len(self.data):
            raise ValueError("a length runs past its end")
        return self.data[start : self._at]

    def number(self) -> int:
        value, self._at = read_varint(self.data, self._at)
        return value

    def numbers(self, count: int) -> list[int]:
        if count > min(len(self.data) - self._at, CHUNK_COUNT.most):
            raise ValueError("a count is too large")
        return [self.number() for _ in range(count)]


class Database:
    """The newest version of a database. Its whole tree is read at once, a level at a time."""

    def __init__(self, source: Source, manifest: Location) -> None:
        self._source, self._manifest = source, manifest
        self._values: dict[bytes, Stored] = {}
        self._files: dict[bytes, Location] = {}
        self._decoded_bytes = 0
        try:
            self._read_tree()
        except Error:
            raise
        except (ValueError, IndexError) as cause:
            raise corrupt(manifest, f"the OCDBT database is malformed ({cause})") from cause
        files = {value.file for value in self._values.values() if value.inline is None}
        self._sizes = sizes_of(source, files)

    def find(self, keys: Collection[str]) -> list[Stored | None]:
        found = [self._values.get(key.encode(errors="surrogatepass")) for key in keys]
        for value in found:
            if value is not None and value.inline is None:
                self._require_inside(value, self._sizes.get(value.file))
        return found

    def _require_inside(self, value: Stored, size: int | None) -> None:
        if size is None:
            problem = f"this file is missing, though {MANIFEST} names it; the folder is incomplete"
            raise DataLossError(problem, url=str(value.file))
        if (end := value.offset + value.nbytes) > size:
            raise corrupt(value.file, f"a value runs to byte {end:,} of {size:,}")

    def _read_tree(self) -> None:
        manifest = Stored(self._manifest, 0, self._source.file(self._manifest).size)
        body = self._body(self._manifest, manifest.read(self._source), _MANIFEST_MAGIC)
        root, height, key_count = self._newest_version(body)
        level, seen = [root] if key_count else [], set()
        while level:
            for node in level:  # A node that is reached twice could make the work exponential.
                if (place := (node.file.location, node.offset)) in seen:
                    raise ValueError("a node has two parents")
                seen.add(place)
            self._count(sum(node.nbytes for node in level))
            stored = runtime.workers.run_all([partial(self._fetch, node) for node in level])
            level = [
                child
                for node, data in zip(level, stored, strict=True)
                for child in self._read_node(node, data, height)
            ]
            height -= 1
        if len(self._values) != key_count:
            raise ValueError(f"it has {len(self._values):,} keys, and should have {key_count:,}")

    def _newest_version(self, body: _Fields) -> tuple[_Node, int, int]:
        """Its root, the height of that, and its number of keys."""
        body.take(_UUID_BYTES)
        if body.number():
            problem = "an OCDBT database with numbered manifests cannot be read"
            raise UnimplementedError(problem, url=str(self._manifest))
        body.numbers(2)  # The writer's limits on inline values and on nodes.
        body.take(1)  # The arity of the tree of versions.
        body.take(4 if body.number() else 0)  # The level of compression.
        files = self._data_files(body, b"")
        body.numbers(count := body.number())  # The generations.
        heights = body.take(count)
        file, offset, nbytes, key_count = (body.numbers(count)[-1] for _ in range(4))
        return _Node(files[file], offset, nbytes, b""), heights[-1], key_count

    def _fetch(self, node: _Node) -> bytes:
        stored = Stored(node.file.location, node.offset, node.nbytes)
        try:
            size = self._source.file(stored.file).size
        except NotFoundError:
            size = None
        self._require_inside(stored, size)
        return stored.read(self._source)

    def _body(self, file: Location, data: bytes, magic: bytes) -> _Fields:
        is_whole = int.from_bytes(data[4:12], "little") == len(data) >= _HEADER_BYTES + _CRC_BYTES
        if not (is_whole and data.startswith(magic)):
            raise corrupt(file, "an OCDBT manifest or node has the wrong start or length")
        data, crc = data[:-_CRC_BYTES], int.from_bytes(data[-_CRC_BYTES:], "little")
        if self._source.verify and crc32c(data) != crc:
            raise corrupt(file, "an OCDBT manifest or node does not match its checksum")
        (version, compression), data = data[12:_HEADER_BYTES], data[_HEADER_BYTES:]
        if version or compression > 1:
            problem = f"OCDBT version {version} with compression {compression} cannot be read"
            raise UnimplementedError(problem, url=str(file))
        if compression:
            try:
                usual = min(_USUAL_RATIO * len(data), INDEX_BYTES.most)
                data = bytes(zstd.decompress(file, data, usual))
            except DataLossError:
                data = bytes(zstd.decompress(file, data, INDEX_BYTES.most))
            self._count(len(data))
        return _Fields(data)

    def _read_node(self, node: _Node, data: bytes, height: int) -> list[_Node]:
        """Gives the children of an inner node, and keeps the values of a leaf."""
        body = self._body(node.file.location, data, _NODE_MAGIC)
        if body.take(1)[0] != height:
            raise ValueError("a node is at the wrong height")
        files, count = self._data_files(body, node.file.base), body.number()
        keys, inherited = self._names(body, count, node.prefix, has_lengths=height > 0)
        if height:
            places = zip(keys, inherited, *(body.numbers(count) for _ in range(3)), strict=True)
            return [_Node(files[file], at, n, key[:end]) for key, end, file, at, n in places]
        CHUNK_COUNT.check(len(self._values) + count, self._manifest)
        sizes, kinds = body.numbers(count), body.numbers(count)
        if max(kinds, default=0) > 1:
            raise ValueError("a value is of an unknown kind")
        numbers, offsets = (iter(body.numbers(sum(kinds))) for _ in range(2))
        for key, nbytes, is_indirect in zip(keys, sizes, kinds, strict=True):
            if is_indirect:
                self._values[key] = Stored(files[next(numbers)].location, next(offsets), nbytes)
            else:
                self._values[key] = Stored(self._manifest, 0, nbytes, body.take(nbytes))
        return []

    def _data_files(self, body: _Fields, base: bytes) -> list[_DataFile]:
        paths, base_lengths = self._names(body, body.number(), base, has_lengths=True)
        for path in paths:
            if path not in self._files:  # The version without keys has an empty path.
                self._files[path] = shard_location(self._manifest, path.decode() or MANIFEST)
        pairs = zip(paths, base_lengths, strict=True)
        return [_DataFile(self._files[path], path[:length]) for path, length in pairs]

    def _names(
        self, body: _Fields, count: int, prefix: bytes, *, has_lengths: bool
    ) -> tuple[list[bytes], list[int]]:
        """Keys or paths, each of which is stored as what it adds to the one before it.

        The lengths, if there are any, say how much of each name the nodes below it inherit.
        """
        shared = [0, *body.numbers(count - 1)][:count]
        added = body.numbers(count)
        lengths = body.numbers(count if has_lengths else 0)
        self._count(sum(shared) + count * len(prefix))
        names, name = [], b""
        for kept, nbytes in zip(shared, added, strict=True):
            if kept > len(name):
                raise ValueError("a name shares more than the one before it has")
            name = name[:kept] + body.take(nbytes)
            names.append(prefix + name)
        return names, [len(prefix) + length for length in lengths]

    def _count(self, nbytes: int) -> None:
        self._decoded_bytes += nbytes
        BTREE_BYTES.check(self._decoded_bytes, self._manifest)
