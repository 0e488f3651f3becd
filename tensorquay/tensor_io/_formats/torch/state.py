"""Turns what a PyTorch pickle describes into a finite tree of plain values and named tensors."""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from tensorquay.plugin_api._errors import Error, InvalidArgumentError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.parsing import (
    corrupt,
    listed,
    require_one_readable,
    unreadable,
    warn,
)
from tensorquay.tensor_io._formats.torch.objects import (
    module_members,
    type_name_of,
)
from tensorquay.tensor_io._formats.torch.pickle import Call, Global, Persistent, Refused
from tensorquay.tensor_io._formats.torch.pickled_numpy import as_bytes, as_numpy
from tensorquay.tensor_io._formats.torch.rank_parts import rank_parts
from tensorquay.tensor_io._formats.torch.tensors import (
    Storage,
    View,
    Views,
    as_components,
    unwrap,
)
from tensorquay.tensor_io._formats.torch.values import as_torch_value, as_value
from tensorquay.tensor_io._formats.zip import MOST_DEFLATE_RATIO
from tensorquay.tensor_io._model import stand_ins
from tensorquay.tensor_io._model.index import Array, CheckpointIndex, Entry, Piece, TensorRef
from tensorquay.tensor_io._model.limits import EQUAL_HASHES, TENSOR_COUNT, TREE_DEPTH, Limit
from tensorquay.tensor_io._model.tree import Placeholder, leaf_name

_MAPPINGS: dict[str, type] = {
    "builtins.dict": dict,
    "collections.defaultdict": dict,
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
}
_COLLECTIONS = {"builtins.set": set, "builtins.frozenset": frozenset, "torch.Size": tuple}
_SCALARS = (type(None), bool, int, float)
_LEAVES = frozenset((*_SCALARS, str, bytes, bytearray))
"""These need no path, so a long one above them costs nothing."""
BYTES_PER_NODE = 32
_BYTES_PER_CONTAINER = 96
INVALID = (Error, ValueError, TypeError, OverflowError)


def _copy(array: Array, stored: memoryview, verify: bool) -> Array:
    return array.copy()


def _child(path: str | None, key: Any, separator: str = "/") -> str:
    text = key if type(key) is str else str(key) if type(key) in _SCALARS else "?"
    return text if path is None else path + separator + text


class StateBuilder:
    """Limits its work, since shared references can make a small pickle stand for a huge tree."""

    def __init__(
        self,
        storages: Mapping[str, Storage | Error],
        location: Location,
        pickle_size: int,
        file_size: int,
        *,
        pickle_has_crc: bool,
    ) -> None:
        self._pickle_has_crc = pickle_has_crc
        self._views, self._location = Views(storages, location), location
        self._nodes = Limit("expanded size of the pickle in values", (1 << 19) + 2 * pickle_size)
        self._tensor_bytes = Limit(
            "expanded size of the tensors in bytes", (1 << 28) + MOST_DEFLATE_RATIO * file_size
        )
        self._node_count = self._byte_count = 0
        self._entries: dict[str, Entry] = {}
        self._tied: dict[View | Call | Persistent, Entry] = {}
        self._named: set[Entry] = set()
        self._reserved: set[str] = set()
        self._clashes: Counter[str] = Counter()
        self._ancestors: set[int] = set()
        self._hidden: list[tuple[Any, str | None]] = []
        self._unknown: list[str] = []
        self._skipped: list[str] = []
        self._first_problem: Error | None = None

    def build(
        self,
        root: Any,
        slips: list[str],
        *,
        is_verified: bool = False,
        is_quiet: bool = False,
    ) -> CheckpointIndex:
        """`slips` are the container's, which join the one warning. `is_quiet` keeps only them."""
        if type(root) is Call and root.name in _MAPPINGS:
            self._reserved = {key for key, _ in root.pairs if type(key) is str}
        tree = self._value(root, None, 0, True)
        visible = len(self._entries)
        self._list_hidden()
        require_one_readable(self._entries, self._first_problem)
        notes = self._notes(len(self._entries) - visible) + self._read_fields()
        if notes := slips + ([] if is_quiet else notes):
            warn(self._location, ". ".join(notes), is_verified=is_verified and not slips)
        return CheckpointIndex("pytorch", self._entries, tree=tree)

    def _read_fields(self) -> list[str]:
        """A subclass may go on once all tensors are listed, and give notes for the warning."""
        return []

    def _notes(self, hidden: int) -> list[str]:
        notes = []
        if self._unknown:
            notes.append(
                "no code from a file is run, so these became placeholders: " + listed(self._unknown)
            )
        if self._first_problem is not None:
            notes.append(
                f"these values became placeholders: {listed(self._skipped)} "
                f"({self._first_problem.args[0]})"
            )
        if hidden:
            notes.append(
                f"{hidden:,} tensor{' is' if hidden == 1 else 's are'} inside other objects: "
                "use open_checkpoint, or load(names='*')"
            )
        return notes

    def _count(self, nbytes: int = 0) -> None:
        self._node_count += 1 + nbytes // BYTES_PER_NODE
        self._nodes.check(self._node_count, self._location)

    def _typed(self, error: Exception) -> Error:
        """The problem of one value. The limits on the whole file are raised again instead."""
        self._count()
        TENSOR_COUNT.check(len(self._entries), self._location)
        if isinstance(error, Error):
            return error
        return corrupt(self._location, f"a pickled value is invalid ({error!r:.200})")

    def _value(self, node: Any, path: str | None, depth: int, in_tree: bool) -> Any:
        """A value that cannot be built, such as a cycle, becomes a placeholder."""
        try:
            return self._convert(node, path, depth, in_tree)
        except INVALID as error:
            problem = self._typed(error)
        self._count(10 * _BYTES_PER_CONTAINER)  # An error takes as long as many values.
        self._first_problem = self._first_problem or problem
        self._skipped.append(path or "")
        if id(node) not in self._ancestors:
            self._hidden.append((node, path))
        return Placeholder(type_name_of(node))

    def _convert(self, node: Any, path: str | None, depth: int, in_tree: bool) -> Any:
        """Tensors that are not `in_tree`, such as keys, have no path and become placeholders."""
        if type(node) in _LEAVES:
            self._count(0 if type(node) in _SCALARS else len(node))
            return node
        self._count(len(path or ""))
        if id(node) in self._ancestors:
            raise InvalidArgumentError(
                f"the pickle is cyclic: {listed([path or ''])} contains itself",
                url=str(self._location),
            )
        self._ancestors.add(id(node))
        try:
            return self._convert_compound(self._plain(node, path), path, depth, in_tree)
        finally:
            self._ancestors.remove(id(node))

    def _plain(self, node: Any, path: str | None) -> Any:
        attributes: list[Any] = []
        node = as_components(unwrap(node, attributes, self._location))
        self._count(len(attributes) * BYTES_PER_NODE)
        self._hidden += [(state, path) for state in attributes if type(state) in (Call, tuple)]
        return node

    def _convert_compound(self, node: Any, path: str | None, depth: int, in_tree: bool) -> Any:
        if type(node) is not tuple:  # Tuples are small, and long lists often repeat one.
            self._count(_BYTES_PER_CONTAINER - BYTES_PER_NODE)
        if type(node) in (list, tuple):
            TREE_DEPTH.check(depth + 1, self._location)
            convert = self._value if in_tree else self._convert
            return type(node)(
                [
                    convert(it, "" if type(it) in _LEAVES else _child(path, at), depth + 1, in_tree)
                    for at, it in enumerate(node)
                ]
            )
        if type(node) is Call and node.name in _MAPPINGS:
            return self._mapping(node, path, depth, in_tree)
        if in_tree and (name := self._add_tensor(node, path, depth == 1)) is not None:
            return TensorRef(name)
        match node:
            case Call(name=name, args=() | (list() | tuple(),)) if name in _COLLECTIONS:
                items = [*(node.args[0] if node.args else ()), *node.items]
                return _COLLECTIONS[name](self._keys(items, path, depth, name != "torch.Size"))
            case Call(name="builtins.complex", args=(float(real), float(imaginary))):
                return complex(real, imaginary)
            case Call(name="builtins.bytearray", args=args) if len(args) < 2:
                if (data := as_bytes(args[0] if args else b"", self._count)) is not None:
                    return bytearray(data)
            case Call():
                if (data := as_bytes(node, self._count)) is not None:
                    return data
                if isinstance(value := as_numpy(node, self._location, self._count), np.generic):
                    return value
            case Refused():
                raise node.problem.with_traceback(None)
            case Global() | Persistent():
                pass
            case _:
                return node
        if type(node) is not Persistent and (known := as_value(node, self._count)) is not None:
            return known
        return self._object(node, path, depth, in_tree)

    def _object(self, node: Any, path: str | None, depth: int, in_tree: bool) -> Any:
        self._unknown.append(type_name_of(node))
        self._hidden.append((node, path))
        return Placeholder(type_name_of(node), _stored=as_torch_value(node))

    def _keys(self, nodes: list[Any], path: str | None, depth: int, hashed: bool) -> list[Any]:
        TREE_DEPTH.check(depth + 1, self._location)
        keys = [self._convert(node, path, depth + 1, False) for node in nodes]
        # Numbers can be chosen to collide, which makes filling a dict quadratic.
        hashes = Counter(hash(key) for key in keys if hashed and type(key) is not str)
        EQUAL_HASHES.check(max(hashes.values(), default=0), self._location)
        return keys

    def _mapping(self, node: Call, path: str | None, depth: int, in_tree: bool) -> Any:
        pairs = node.pairs
        match node.args:
            case (Call(name="builtins.dict", pairs=initial),):
                pairs = [*initial, *pairs]
            case (list(initial),):
                pairs = [*((key, value) for key, value in initial), *pairs]
        mapping = _MAPPINGS[node.name]()
        keys = self._keys([key for key, _ in pairs], path, depth, True)
        for key, (_, value) in zip(keys, pairs, strict=True):
            above = "" if path and type(value) in _LEAVES else path
            child = _child(above, key.item() if isinstance(key, np.number | np.str_) else key)
            if path is None and type(key) is not str:
                child = self._free_name(child, at_top=False)
            mapping[key] = self._value(value, child, depth + 1, in_tree)
        if type(mapping) is OrderedDict and type(node.state) is Call:
            # `load_state_dict` finds the version of each module here.
            for key, value in node.state.pairs[:1]:
                if key == "_metadata":
                    vars(mapping)[key] = self._value(value, path, depth + 1, False)
        return mapping

    def _add_tensor(self, node: Any, path: str | None, at_top: bool) -> str | None:
        """Lists `node` if it is a tensor or an array, and gives the name that it got."""
        name = leaf_name(()) if path is None else path
        if type(node) not in (Call, Persistent):
            return None
        try:
            entry = self._tied.get(node) or self._entry(node, name)
        except INVALID as error:
            entry = self._tied[node] = unreadable(name, self._typed(error))
        if entry is None:
            return None
        name = self._free_name(name, at_top)
        if entry not in self._named:
            self._named.add(entry)
            entry.name = name
        self._entries[name] = entry
        TENSOR_COUNT.check(len(self._entries), self._location)
        return name

    def _entry(self, node: Call | Persistent, name: str) -> Entry | None:
        view = self._views.view(node, name)
        if view is None:
            array = as_numpy(node, self._location, self._count) if type(node) is Call else None
            if not isinstance(array, np.ndarray):
                return None
            entry = self._inline(array, name)
        elif view in self._tied:
            return self._tied[view]
        else:
            entry = self._views.entry(view, name)
        self._tensor_bytes.check(self._byte_count + entry.nbytes, self._location)
        self._byte_count += entry.nbytes
        self._tied[view or node] = entry
        return entry

    def _inline(self, array: Array, name: str) -> Entry:
        """Describes an array inside the pickle, which was read and checked along with it."""
        array = stand_ins.hidden(array)
        piece = Piece(self._location, 0, 0, decode=partial(_copy, array))
        piece.unchecked = not self._pickle_has_crc
        return Entry(name, array.dtype, array.shape, (piece,))

    def _free_name(self, path: str, at_top: bool) -> str:
        """The keys of the top dict keep their names; other paths that clash get `~2`, `~3`..."""
        name = path
        while name in self._entries or (name in self._reserved and not (at_top and name == path)):
            self._clashes[path] += 1
            name = f"{path}~{self._clashes[path] + 1}"
        return name

    def _list_hidden(self) -> None:
        """Lists the tensors inside placeholders. Objects may be cyclic, so each is visited once."""
        seen: dict[int, Any] = {}
        parts: set[int] = set()
        for root, root_path in self._hidden:  # `_plain` adds to this list during the loop.
            pending = [(root, root_path, False)]
            while pending:
                found, path, in_module = pending.pop()
                self._count(len(path or ""))
                if id(found) in seen:
                    continue
                node = self._plain(found, path)
                if (name := self._add_tensor(node, path, False)) is None:
                    parts.update(map(id, rank_parts(node)))
                    seen[id(found)] = found
                    pending += reversed(list(self._contents(node, path, in_module)))
                elif id(found) in parts:
                    self._entries[name].is_rank_part = True

    def _contents(
        self, node: Any, path: str | None, in_module: bool
    ) -> Iterator[tuple[Any, str | None, bool]]:
        keyed: list[tuple[Any, Any]] = []
        if type(node) is Call and type(node.state) is Call:
            self._count(len(node.state.pairs) * BYTES_PER_NODE)
        members = module_members(node)
        if members is not None:
            keyed = members
        elif type(node) in (list, tuple):
            keyed = list(enumerate(node))
        elif type(node) is Call:
            keyed = [*node.pairs, *enumerate(node.items), *enumerate(node.args)]
            yield node.state, path, False
        separator = "." if in_module and members is not None else "/"
        self._count(len(keyed) * BYTES_PER_NODE)
        for key, value in keyed:
            if type(value) in (Call, Persistent, list, tuple):
                child = _child(path, key, separator)
                self._count(len(child))
                yield value, child, members is not None
