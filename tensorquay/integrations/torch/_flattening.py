"""Between state trees and the flat keys that torch.distributed.checkpoint works with."""

from collections.abc import Iterator, Mapping
from typing import Any

from tensorquay.tensor_io._model.index import TensorRef
from tensorquay.tensor_io._model.tree import Instance, Path, key_text


def flat_key(path: Path) -> str:
    return ".".join(map(str, path))


def flattened(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """torch enters every dict, and a list if a dict or a tensor is in it, but never a tuple."""
    items = _items(node)
    if isinstance(items, Mapping):
        for key, item in items.items():
            yield from flattened(item, (*path, key_text(key)))
    elif type(items) is list and _is_entered(items):
        for at, item in enumerate(items):
            yield from flattened(item, (*path, at))
    else:
        yield path, node


def _items(node: Any) -> Any:
    """torch takes a subclass of a dict or a list for one, and any other instance for a leaf."""
    return node.contents if type(node) is Instance and node.is_container else node


def _is_entered(node: Any) -> bool:
    if type(node := _items(node)) is list:
        return any(map(_is_entered, node))
    return isinstance(node, Mapping | TensorRef)


def nested(leaves: Mapping[Path, Any]) -> dict[str, Any]:
    """In a path, an integer is a position in a list."""
    root: dict[str, Any] = {}
    for path, leaf in leaves.items():
        node: Any = root
        children: list[Any] = [*([] if type(key) is int else {} for key in path[1:]), leaf]
        for key, child in zip(path, children, strict=True):
            if type(node) is list:
                node += [None] * (key + 1 - len(node))
                if node[key] is None:
                    node[key] = child
                node = node[key]
            else:
                node = node.setdefault(key, child)
    return root
