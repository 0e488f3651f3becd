"""Reads the pickled `Metadata` of a distributed checkpoint, without building any of its classes."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorquay.plugin_api._errors import Error, UnimplementedError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.folder.index import shard_location
from tensorquay.tensor_io._formats.parsing import corrupt, listed
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._formats.torch.pickle import Call, Global, Unpickler
from tensorquay.tensor_io._formats.torch.rank_parts import fields, sizes
from tensorquay.tensor_io._model.index import Shape
from tensorquay.tensor_io._model.limits import INDEX_BYTES, TENSOR_COUNT, TREE_DEPTH, Limit
from tensorquay.tensor_io._model.tiling import Box

_ADVICE = "load it with torch.distributed.checkpoint, or with the library that wrote it"
_KNOWN_VERSION = "1."


class Item(NamedTuple):
    """The bytes of one value, or of one box of a tensor."""

    file: Location
    offset: int
    nbytes: int
    transforms: tuple[str, ...]


@dataclass(slots=True)
class Described:
    """A tensor, or a plain value if it has no dtype. A value is one box without axes."""

    path: tuple[str | int, ...]
    dtype_name: str | None = None
    shape: Shape = ()
    items: dict[Box, Item] = field(default_factory=dict)


def read_metadata(source: Source, location: Location) -> dict[str, Described]:
    """By torch's flat key."""
    INDEX_BYTES.check(size := source.file(location).size, location)
    stream = io.BytesIO(source.read(location, 0, size))
    # This pickle's protocol numbers an object in one byte, so it holds more than torch.save's.
    root = Unpickler(stream, location, 5 * size, size).load()
    try:
        return _Parser(location, size).parse(root)
    except Error:
        raise
    except (ValueError, TypeError, LookupError) as cause:
        raise corrupt(location, f"the metadata is malformed ({cause!r:.200})") from cause


def _pairs(node: Any) -> Sequence[tuple[Any, Any]]:
    if type(node) is not Call or not node.name.endswith(("dict", "Dict")):
        raise ValueError("a mapping is not a dict")
    return node.pairs


def _exactly(kind: type, value: Any) -> Any:
    if type(value) is not kind or (type(value) is int and value < 0):
        raise ValueError(f"it has an invalid {kind.__name__}")
    return value


class _Parser:
    def __init__(self, location: Location, size: int) -> None:
        self._location = location
        self._files: dict[str, Location] = {}
        # Shared references can make a small pickle stand for very many keys and shards.
        self._limit = Limit("expanded size of the metadata", (1 << 20) + 64 * size)
        self._expanded = 0

    def parse(self, root: Any) -> dict[str, Described]:
        top = fields(root)
        version = top.get("version") or _KNOWN_VERSION
        if not _exactly(str, version).startswith(_KNOWN_VERSION):
            raise self._unknown("version", version)
        keyed = _pairs(top["state_dict_metadata"])
        TENSOR_COUNT.check(len(keyed), self._location)
        paths = {}
        if (planned := top.get("planner_data")) is not None:
            if type(planned) is Call and planned.state is not None:
                raise self._unknown("planner's data", planned.name)
            paths = {_exactly(str, key): path for key, path in _pairs(planned)}
        items = dict(self._item(*pair) for pair in _pairs(top["storage_data"]))
        described = {}
        for key, node in keyed:
            if _exactly(str, key) in described:
                raise ValueError(f"it lists {listed([key])} twice")
            described[key] = self._describe(key, node, self._path(paths.get(key, (key,))), items)
        return described

    def _unknown(self, what: str, name: str) -> Error:
        return UnimplementedError(
            f"this distributed checkpoint has an unknown {what}, {listed([name])}: {_ADVICE}",
            url=str(self._location),
        )

    def _path(self, path: Any) -> tuple[str | int, ...]:
        TREE_DEPTH.check(len(_exactly(tuple, path)), self._location)
        _exactly(str, path[0])
        self._expanded += sum(
            len(key if type(key) is str else str(_exactly(int, key))) for key in path
        )
        self._limit.check(self._expanded, self._location)
        return tuple(path)

    def _item(self, index: Any, info: Any) -> tuple[tuple[str, Shape], Item]:
        if type(info) is Call and not info.name.endswith("._StorageInfo"):
            raise self._unknown("kind of storage", info.name)
        key, place = fields(index), fields(info)
        if (name := _exactly(str, place["relative_path"])) not in self._files:
            self._files[name] = shard_location(self._location, name)
        transforms = tuple(
            _exactly(str, it) for it in (place.get("transform_descriptors") or ())[:8]
        )
        offset, nbytes = _exactly(int, place["offset"]), _exactly(int, place["length"])
        start = () if key.get("offset") is None else sizes(key["offset"])
        item = Item(self._files[name], offset, nbytes, transforms)
        return (_exactly(str, key["fqn"]), start), item

    def _describe(
        self, key: str, node: Any, path: tuple[str | int, ...], items: dict[tuple[str, Shape], Item]
    ) -> Described:
        kind = _exactly(Call, node).name
        if kind.endswith(".BytesStorageMetadata"):
            return Described(path, items={Box((), ()): items[key, ()]})
        if not kind.endswith(".TensorStorageMetadata"):
            raise self._unknown("kind of entry", kind)
        tensor = fields(node)
        state = _exactly(Call, tensor["properties"]).state
        dtype = state[0] if type(state) is tuple else fields(tensor["properties"])["dtype"]
        dtype_name = _exactly(Global, dtype).name.removeprefix("torch.")
        described = Described(path, dtype_name, sizes(tensor["size"]))
        chunks = _exactly(list, tensor["chunks"])
        self._expanded += 16 * len(chunks)
        for chunk in map(fields, chunks):
            box = Box(sizes(chunk["offsets"]), sizes(chunk["sizes"]))
            if not len(box.start) == len(box.shape) == len(described.shape):
                raise ValueError(f"a shard of {listed([key])} has the wrong number of axes")
            # An empty shard may start where another does, and then they have one item.
            if 0 not in box.shape and (item := items.get((key, box.start))):
                described.items[box] = item
        return described
