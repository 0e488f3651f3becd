"""Joins the states that ranks saved apart into one, in which each DTensor is whole."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import mul
from typing import Any, NamedTuple

from tensorquay.plugin_api._errors import DataLossError, UnimplementedError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats import parsing
from tensorquay.tensor_io._formats.parsing import REFUSALS, corrupt, listed
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._formats.torch.pickle import DICT, Call
from tensorquay.tensor_io._formats.torch.reader import Pickled, unpickle_archive
from tensorquay.tensor_io._formats.torch.tensors import View, Views, blank_entry, unwrap
from tensorquay.tensor_io._formats.torch_distributed import PYTORCH_RANKS, placements
from tensorquay.tensor_io._formats.zip import MOST_DEFLATE_RATIO, Archive
from tensorquay.tensor_io._model.index import CheckpointIndex, Entry, Piece, Shape, TensorRef
from tensorquay.tensor_io._model.limits import TENSOR_COUNT, TREE_DEPTH, Limit, element_count
from tensorquay.tensor_io._model.tiling import Box, tiles_exactly
from tensorquay.tensor_io._model.tree import leaf_name, map_tree

_MAPPINGS: dict[str, type] = {"builtins.dict": dict, "collections.OrderedDict": OrderedDict}
_SCALARS = (type(None), bool, int, float, str, bytes)
_MARKS = (b"\nDTensor\n", b"\x07DTensor", b"\nShardedTensor\n", b"\x0dShardedTensor")
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)


def holds_parts(source: Source, location: Location) -> bool:
    """Looks for the names of the classes, which costs far less than reading the pickle."""
    if source.read_start(location, 2) != b"PK":
        return False
    archive = Archive(source, location)
    pickles = [it for name, it in archive.members.items() if name.endswith("/data.pkl")][:1]
    text = archive.read_header(pickles[0], verify=False) if pickles else b""
    return any(mark in text for mark in _MARKS)


class _Rank(NamedTuple):
    location: Location
    pickled: Pickled
    views: Views


def assemble(
    source: Source, locations: Sequence[Location], require_ranks: Callable[[int], None]
) -> CheckpointIndex:
    def read(location: Location) -> _Rank:
        if (pickled := unpickle_archive(Archive(source, location))) is None:
            raise corrupt(location, "this rank's file is not what torch.save writes")
        return _Rank(location, pickled, Views(pickled.storages, location))

    ranks = source.backend(locations[0]).run_all([partial(read, it) for it in locations])
    return _Assembly(ranks, sum(source.file(it).size for it in locations), require_ranks).index()


@dataclass(frozen=True, slots=True)
class _Ordinary:
    """Stands in the tree for what is not distributed, and is taken from one rank."""

    name: str


class _Assembly:
    def __init__(self, ranks: list[_Rank], size: int, require: Callable[[int], None]) -> None:
        self._ranks, self._require_ranks = ranks, require
        self._folder = ranks[0].location.parent
        # Shared references can make a small pickle stand for a huge state.
        self._work = Limit("expanded size of the pickles", (1 << 19) + min(size, 1 << 26))
        self._bytes = Limit("expanded size of the tensors", (1 << 28) + MOST_DEFLATE_RATIO * size)
        self._work_done = self._byte_count = 0
        self._entries: dict[str, Entry] = {}
        self._tied: dict[Any, Entry] = {}
        self._ordinary = defaultdict[int, dict[str, Any]](dict)
        self._names: set[str] = set()
        self._differing: list[str] = []

    def index(self) -> CheckpointIndex:
        tree = self._join({at: rank.pickled.root for at, rank in enumerate(self._ranks)}, ())
        built: dict[str, Any] = {}
        for rank, nodes in self._ordinary.items():
            index = self._ranks[rank].pickled.build(Call(DICT, pairs=list(nodes.items())))
            if type(index.tree) is not dict or index.entries.keys() & self._entries.keys():
                raise corrupt(self._ranks[rank].location, "its values cannot be told apart")
            built |= index.tree
            self._entries |= index.entries
        TENSOR_COUNT.check(len(self._entries), self._folder)
        parsing.require_one_readable(self._entries)
        if self._differing:
            message = f"the ranks' copies of {listed(self._differing)} differ; the first is read"
            parsing.warn(self._folder, message, is_verified=True)
        tree = map_tree(tree, lambda _, it: built[it.name] if type(it) is _Ordinary else it)
        return CheckpointIndex(PYTORCH_RANKS.name, self._entries, tree=tree, has_objects=True)

    def _count(self, work: int) -> None:
        self._work_done += work
        self._work.check(self._work_done, self._folder)

    def _join(self, nodes: dict[int, Any], path: tuple[Any, ...]) -> Any:
        """`nodes` has what each rank holds at this path. Stages of a pipeline differ in keys."""
        self._count(len(nodes))
        TREE_DEPTH.check(len(path), self._folder)
        nodes = {at: unwrap(it, [], self._ranks[at].location) for at, it in nodes.items()}
        first = next(iter(nodes.values()))
        if all(map(_is_plain_mapping, nodes.values())):
            keyed = defaultdict[Any, dict[int, Any]](dict)
            for rank, node in nodes.items():
                self._count(len(node.pairs))
                for key, value in node.pairs:
                    keyed[key][rank] = value
            joined = ((key, self._join(its, (*path, key))) for key, its in keyed.items())
            return _MAPPINGS[first.name](joined)
        is_sequence = all(type(it) in (list, tuple) for it in nodes.values())
        if is_sequence and len(set(map(len, nodes.values()))) == 1:
            columns = (
                dict(zip(nodes, it, strict=True)) for it in zip(*nodes.values(), strict=True)
            )
            return type(first)(self._join(its, (*path, at)) for at, its in enumerate(columns))
        name = leaf_name(path)
        self._count(len(name) // 32)
        if type(first) in _SCALARS and all(type(it) in _SCALARS for it in nodes.values()):
            if any(repr(it) != repr(first) for it in nodes.values() if it != first):  # For NaN.
                self._differing.append(name)
            return first
        if name in self._names:  # A key may have a slash in it.
            name = f"{name}~{len(self._names)}"
        if name in self._names:
            raise corrupt(self._folder, f"two values have the name {listed([name])}")
        self._names.add(name)
        if any(map(placements.is_distributed, nodes.values())):
            self._entries[name] = self._distributed(name, nodes)
        elif problem := self._compare(name, nodes):
            self._entries[name] = parsing.unreadable(name, self._unknown(problem))
        else:
            self._ordinary[next(iter(nodes))][name] = first
            return _Ordinary(name)
        return TensorRef(name)

    def _unknown(self, problem: str) -> UnimplementedError:
        return UnimplementedError(f"{problem}: load each file with torch", url=str(self._folder))

    def _compare(self, name: str, nodes: dict[int, Any]) -> str | None:
        """Says why the ranks' ordinary values cannot be copies of one, and notes if they differ."""
        try:
            views = [self._ranks[rank].views.view(node, name) for rank, node in nodes.items()]
        except REFUSALS:
            return None  # The rank that is read reports its own faults.
        if len({view and (view.dtype_name, view.shape) for view in views}) > 1:
            return "its type or shape differs among the ranks, and nothing says how to join them"
        lengths = {len(it) for it in nodes.values() if type(it) in (list, tuple)}
        if len(lengths) > 1 or any(a and b and _differ(a, b) for a in views[:1] for b in views):
            self._differing.append(name)
        return None

    def _distributed(self, name: str, nodes: dict[int, Any]) -> Entry:
        try:
            if not all(map(placements.is_distributed, nodes.values())):
                raise placements.UnknownLayoutError("it is distributed only on some ranks")
            parts = {rank: placements.rank_part(node) for rank, node in nodes.items()}
        except placements.UnknownLayoutError as cause:
            return parsing.unreadable(name, self._unknown(str(cause)))
        except _MALFORMED as cause:
            problem = f"its mesh or placements are in an unknown form ({cause!r:.200})"
            return parsing.unreadable(name, self._unknown(problem))
        self._require_ranks(max(part.least_ranks for part in parts.values()))
        try:
            entry = self._entry(name, parts)
        except REFUSALS as cause:
            self._count(0)
            return parsing.unreadable(name, cause)
        self._bytes.check(self._byte_count, self._folder)
        return entry

    def _entry(self, name: str, parts: dict[int, placements.RankPart]) -> Entry:
        shape = next(iter(parts.values())).shape
        element_count(shape, name, self._folder)
        boxes: dict[Box, tuple[int, View]] = {}
        at_coordinate: dict[Shape, View] = {}
        dtype_names = set()
        for rank, part in parts.items():
            location, _, views = self._ranks[rank]
            for local in part.locals:
                view = views.view(unwrap(local.tensor, [], location), name)
                if view is None:
                    raise self._unknown("its local tensor is not a plain one")
                if not (part.shape == shape and view.shape == local.shape):
                    if 0 in view.shape and 0 in local.shape and part.shape == shape:
                        continue  # torch does not keep the other sizes of an empty shard.
                    raise self._unknown(f"the shard of rank {rank} does not fit its placements")
                if len(view.shape) != len(shape):
                    raise corrupt(location, "a shard has the wrong number of axes")
                dtype_names.add(view.dtype_name)
                place = part.coordinate
                if place is not None and _differ(view, at_coordinate.setdefault(place, view)):
                    raise self._unknown(
                        f"{listed([location.name])} has other values for it than an earlier rank: "
                        "that file is left from another save, or several meshes use this name"
                    )
                self._count(len(found := local.boxes()))
                for start, box in found:
                    first = view.first + sum(map(mul, start, view.strides))
                    own = view._replace(first=first, shape=box.shape)
                    if _differ(own, boxes.setdefault(box, (rank, own))[1]):
                        self._differing.append(name)
        entry = blank_entry(name, dtype_names.pop(), shape) if len(dtype_names) == 1 else None
        if entry is None or not (0 in shape or tiles_exactly(shape, list(boxes))):
            raise DataLossError(
                "the ranks' shards do not cover it exactly once, in one dtype: "
                "a rank's file is missing, or is from another job",
                url=str(self._folder),
            )
        if (key := (shape, *boxes.items())) not in self._tied or not boxes:
            entry.pieces = tuple(self._piece(name, box, *it) for box, it in boxes.items())
            self._byte_count += entry.nbytes
            self._tied[key] = entry
        return self._tied[key]

    def _piece(self, name: str, box: Box, rank: int, view: View) -> Piece:
        (piece,) = self._ranks[rank].views.entry(view, name).pieces
        piece.start, piece.shape = box
        return piece


def _is_plain_mapping(node: Any) -> bool:
    return (
        type(node) is Call
        and node.name in _MAPPINGS
        and not node.args
        and all(
            type(key) is str or (type(key) is int and abs(key) < 1 << 60) for key, _ in node.pairs
        )
    )


def _differ(one: View, other: View) -> bool:
    """Tells by the CRCs of the storages, where those hold only these tensors."""
    a, b = one.storage, other.storage
    if None in (a.crc, b.crc) or one[1:] != other[1:] or a.nbytes != b.nbytes:
        return False
    entry = blank_entry("", one.dtype_name, one.shape)
    return a.crc != b.crc and entry is not None and a.nbytes == entry.nbytes
