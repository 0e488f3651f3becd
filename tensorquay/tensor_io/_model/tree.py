"""Walks stored trees: dicts, lists, tuples and Instances, with anything else as a leaf."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from tensorquay.tensor_io._model.index import TensorRef
from tensorquay.tensor_io._model.limits import TREE_DEPTH

Path: TypeAlias = tuple[Any, ...]

MAPPINGS = (dict, OrderedDict, Counter)
CONTAINERS = frozenset((*MAPPINGS, list, tuple))
BUILTIN_VALUES = frozenset((type(None), bool, int, float, str, bytes))
MODULE_VERSIONS = "_metadata"
"""The private attribute of a state dict in which torch keeps the versions of its modules."""
_LONE_TENSOR = "tensor"
_MOST_DECIMAL_BITS = 14_284  # These make 4,300 digits.


@dataclass(frozen=True)
class RankValues:
    """Stands for a PerRank in a stored tree. It is a leaf, though it holds a tree for each rank."""

    values: tuple[Any, ...]


class OwnRankValue(RankValues):
    """Holds the value of the loading rank alone."""


@dataclass(frozen=True, slots=True)
class Value:
    """A leaf of a type that JSON lacks, such as a path. `data` is a tree without tensors."""

    type_name: str
    data: Any

    def __hash__(self) -> int:
        return hash(key_text(self))


@dataclass(frozen=True, slots=True)
class Instance:
    """An object of a named class. `contents` is a tree, which has the object's own path.

    `details` is a tree without tensors, such as a deque's maxlen.
    """

    type_name: str
    contents: Any
    details: Any = None
    is_container: bool = False
    """The object is itself a mapping or a list, so its children are items and not fields."""
    is_pickled: bool = field(default=False, compare=False)
    """It is from a pickle, so without its class it comes as a Placeholder. This is not stored."""

    def __hash__(self) -> int:
        return hash(key_text(self))


@dataclass(frozen=True, eq=False, slots=True)
class Placeholder:
    """Stands where a file had an object that could only be made by running code.

    A loaded one gives the object's fields as attributes, as items, and through `vars`.
    """

    type_name: str
    _contents: Any = field(default=(), repr=False)
    _attributes: dict[Any, Any] = field(default_factory=dict, repr=False)
    _stored: Any = field(default=None, repr=False)
    """In an index: the Instance or Value that a load makes it from."""

    def __getattr__(self, name: str) -> Any:
        if name in ("_contents", "_attributes", "_stored"):  # Older pickles of one lack these.
            return {"_contents": (), "_attributes": {}}.get(name)
        if name == "__dict__":
            return self._attributes
        if name.startswith("__") or name == "type_name" or name not in self._attributes:
            raise AttributeError(f"this placeholder has no field {name!r}")
        return self._attributes[name]

    def __getitem__(self, key: Any) -> Any:
        is_item = type(self._contents) in (list, tuple) and type(key) is not str
        return (self._contents if is_item else self._attributes)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._contents if type(self._contents) in (list, tuple) else self._attributes)

    @classmethod
    def _with_fields(cls, type_name: str, contents: Any, details: Any) -> "Placeholder":
        attributes = dict(details) if type(details) in MAPPINGS else {}
        if type(contents) not in (list, tuple):
            attributes |= contents if type(contents) in MAPPINGS else {"value": contents}
        return cls(type_name, contents, attributes)


def key_text(key: Any) -> str:
    """How a stored key reads in a name."""
    if type(key) is str:
        return key
    kind = type(key)
    if kind is int:  # Python refuses to write an integer of thousands of digits in decimal.
        return hex(key) if key.bit_length() > _MOST_DECIMAL_BITS else str(key)
    if kind is Value:
        return key_text(key.data)
    if kind is Instance:  # An enum's member reads as its name.
        return key.details if type(key.details) is str else key_text(key.contents)
    if kind in CONTAINERS:
        items = key.values() if kind in MAPPINGS else key
        texts = [repr(item) if type(item) is str else key_text(item) for item in items]
        return f"({', '.join(texts)}{',' * (len(texts) == 1)})"
    return repr(key) if kind is bytes else str(key)


def leaf_name(path: Path) -> str:
    try:
        return "/".join(path) if path else _LONE_TENSOR
    except TypeError:
        return "/".join(map(key_text, path))


def map_tree(
    node: Any,
    visit: Callable[[Path, Any], Any],
    path: Path = (),
    skip: frozenset[type] = frozenset(),
) -> Any:
    """A copy of a tree with the same containers, and `visit(path, leaf)` for each leaf.

    Items whose type is in `skip` are kept without a visit, which makes long lists of them cheap.
    """
    kind = type(node)
    if kind is Instance:
        if type(node.contents) in skip:
            return node
        return replace(node, contents=map_tree(node.contents, visit, path, skip))
    if kind not in CONTAINERS:
        return visit(path, node)
    TREE_DEPTH.check(len(path) + 1)
    if kind in (list, tuple):
        if skip.issuperset(map(type, node)):
            return kind(node)
        return kind(
            [
                item if type(item) in skip else map_tree(item, visit, (*path, at), skip)
                for at, item in enumerate(node)
            ]
        )
    copy = kind(
        {
            key: item if type(item) in skip else map_tree(item, visit, (*path, key), skip)
            for key, item in node.items()
        }
    )
    if hasattr(node, MODULE_VERSIONS):
        setattr(copy, MODULE_VERSIONS, getattr(node, MODULE_VERSIONS))
    return copy


def opened(tree: Any, *, with_tensors: bool) -> Any:
    """The tree with the fields of its placeholders: of all, or of those that hold no tensors."""

    def visit(path: Path, leaf: Any) -> Any:
        has_fields = type(leaf) is Placeholder and type(leaf._stored) is Instance
        return (
            leaf._stored if has_fields and (with_tensors or not tensor_refs(leaf._stored)) else leaf
        )

    return map_tree(tree, visit, skip=BUILTIN_VALUES)


def unwrapped(node: Any) -> Any:
    """A stored node without the classes around it."""
    while type(node) is Instance:
        node = node.contents
    return node


def children_of(node: Any) -> Mapping[Any, Any] | None:
    """The children of a stored container or Instance by key, or None for a leaf."""
    if type(node := unwrapped(node)) not in CONTAINERS:
        return None
    return node if type(node) in MAPPINGS else dict(enumerate(node))


def tensor_refs(tree: Any) -> list[TensorRef]:
    found: list[TensorRef] = []

    def collect(path: Path, leaf: Any) -> None:
        if type(leaf) is TensorRef:
            found.append(leaf)
        elif isinstance(leaf, RankValues):
            map_tree(leaf.values, collect, path, BUILTIN_VALUES)

    map_tree(tree, collect, skip=BUILTIN_VALUES)
    return found
