"""Lists the nodes of a stored tree by name, in the form in which `diff` compares them."""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorquay.plugin_api._errors import InvalidArgumentError
from tensorquay.tensor_io._model import tree_codec
from tensorquay.tensor_io._model.index import CheckpointIndex, FlatTree, TensorRef
from tensorquay.tensor_io._model.tree import (
    CONTAINERS,
    MAPPINGS,
    Instance,
    Path,
    Placeholder,
    RankValues,
    Value,
    children_of,
    key_text,
    leaf_name,
    unwrapped,
)
from tensorquay.tensor_io._state.storing import stored_form

ROOT = "(the state)"


class Node(NamedTuple):
    path: Path
    value: Any

    @property
    def key(self) -> str:
        return shown(self.path[-1]) if self.path else ROOT

    @property
    def container(self) -> str | None:
        """The name of its type, with a class's details. None for a tensor or a plain value."""
        value, classes = self.value, []
        while type(value) is Instance:
            details = "" if value.details is None else f"({shown(value.details)})"
            classes.append(value.type_name + details)
            value = value.contents
        if type(value) in (*CONTAINERS, RankValues):
            if not classes or type(value) not in (dict, list):
                classes.append("PerRank" if type(value) is RankValues else type(value).__name__)
        elif type(value) is not TensorRef:
            return None
        return " of ".join(classes) or None

    @property
    def children(self) -> Mapping[Any, Any]:
        value = unwrapped(self.value)
        return children_of(value.values if type(value) is RankValues else value) or {}

    @property
    def has_children(self) -> bool:
        return bool(self.children)


def nodes_by_name(index: CheckpointIndex, other: CheckpointIndex) -> dict[str, Node]:
    """Containers, tensors and values. A tensor that the tree does not show has no node."""
    nodes: dict[str, Node] = {}
    alike: defaultdict[str, list[Node]] = defaultdict(list)

    def add(node: Node) -> None:
        if type(node.value) is Placeholder and type(node.value._stored) is Value:
            node = node._replace(value=node.value._stored)  # As `convert` carries it over.
        path, value = node
        if type(ref := unwrapped(value)) is TensorRef:
            nodes[ref.name] = node
            return
        name = leaf_name(path) if path or node.container is None else ROOT
        if name in index.entries or nodes.setdefault(name, node) is not node:
            alike[name].append(node)
        for key, item in node.children.items():
            add(Node((*path, key), item))

    tree = index.tree
    if type(tree) is FlatTree:  # Most formats cannot say that a state dict was an OrderedDict.
        mapping = OrderedDict if type(other.tree) is OrderedDict else dict
        tree = mapping((name, TensorRef(name)) for name in index.entries)
    if type(tree) is not Placeholder:  # A whole pickled model has no name, only its tensors do.
        add(Node((), tree))
    # A state may have both 1 and "1", or "a/b" and "a" with a "b" in it, in either order.
    for name, group in alike.items():
        is_tensor = name in index.entries
        group += [] if is_tensor else [nodes[name]]
        group.sort(key=lambda node: list(map(shown, node.path)))
        for number, node in enumerate(group, is_tensor):
            numbered = f"{name}~{number}" if number else name
            while number and (numbered in nodes or numbered in index.entries):
                numbered += "~"
            nodes[numbered] = node
    return nodes


def shown(value: Any) -> str:
    """Like `repr`, but for integers of any size, and the same for equal sets."""
    if (kind := type(value)) is Value and value.type_name in ("set", "frozenset"):
        members = children_of(value.data) or {}
        return f"{value.type_name}({{{', '.join(sorted(map(shown, members.values())))}}})"
    if kind in (set, frozenset):
        return shown(Value(kind.__name__, tuple(value)))
    if kind is Value:
        data = shown(value.data)
        return (
            f"{value.type_name}{data}"
            if type(value.data) is tuple
            else f"{value.type_name}({data})"
        )
    if kind is Instance:
        parts = (value.contents,) if value.details is None else (value.details, value.contents)
        return f"{value.type_name}({', '.join(map(shown, parts))})"
    if kind in MAPPINGS:
        return f"{{{', '.join(f'{shown(key)}: {shown(item)}' for key, item in value.items())}}}"
    if kind in CONTAINERS:
        return f"({', '.join(map(shown, value))})"
    return key_text(value) if kind is int else repr(value)


def exact_text(value: Any) -> str:
    """A pickle's sets and complex numbers are live ones, and must equal our stored ones."""
    if tree_codec.is_plain_value(value):
        return tree_codec.exact_text(value)
    try:
        return tree_codec.exact_text(stored_form(value))
    except InvalidArgumentError:
        return shown(value)
