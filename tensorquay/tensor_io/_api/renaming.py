"""`rename=`: gives the leaves of a stored tree new names, and moves them to match."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeAlias

from tensorquay.plugin_api._errors import InvalidArgumentError
from tensorquay.tensor_io._model.index import TensorRef
from tensorquay.tensor_io._model.limits import TREE_DEPTH
from tensorquay.tensor_io._model.tree import (
    BUILTIN_VALUES,
    MAPPINGS,
    MODULE_VERSIONS,
    Instance,
    Path,
    RankValues,
    key_text,
    leaf_name,
    map_tree,
    unwrapped,
)

NewName: TypeAlias = Callable[[str], str | None]
Rename: TypeAlias = Mapping[str, str | None] | NewName | None


def renamer(rename: Rename) -> NewName | None:
    """Checks the option, and gives it as a function."""
    if rename is None:
        return None
    if isinstance(rename, Mapping):
        if not all(isinstance(k, str) and isinstance(v, str | None) for k, v in rename.items()):
            raise InvalidArgumentError("rename= must map each prefix to a string or None")
        rename = _by_longest_prefix(dict(rename))
    elif not callable(rename):
        raise InvalidArgumentError(
            f"rename= must be a mapping of prefixes or a function, not a {type(rename).__name__}"
        )

    @cache
    def checked(name: str) -> str | None:
        new = rename(name)
        if not isinstance(new, str | None) or (name and new == ""):
            raise InvalidArgumentError(
                f"rename= turns {name!r} into {new!r}; it must give a name, or None to leave it out"
            )
        return new

    return checked


def _by_longest_prefix(prefixes: dict[str, str | None]) -> NewName:
    lengths = sorted(set(map(len, prefixes)), reverse=True)

    def rename(name: str) -> str | None:
        # A list of numbers is one value, and "losses/" must move it as it moves any other list.
        if (new := prefixes.get(f"{name}/", "")) is None or new.endswith("/"):
            return new and new[:-1]
        for length in lengths:
            if name[:length] in prefixes:
                new = prefixes[name[:length]]
                return None if new is None else new + name[length:]
        return name

    return rename


def renamed(names: Mapping[str, Any], new_name: NewName) -> dict[str, str]:
    """Each new name with its old one."""
    olds: dict[str, str] = {}
    clashes = [
        f"{olds[new]!r} and {old!r} both become {new!r}"
        for old in names
        if (new := new_name(old)) is not None and olds.setdefault(new, old) != old
    ]
    refuse_clashes(clashes)
    return olds


def refuse_clashes(clashes: list[str]) -> None:
    if clashes:
        raise InvalidArgumentError(
            "these names clash: " + "; ".join(clashes), payload={"clashes": clashes}
        )


def items_of(node: Any) -> list[tuple[Any, Any]]:
    """What has a name of its own inside a stored node. A list of numbers is one value."""
    if type(node := unwrapped(node)) in MAPPINGS:
        return list(node.items())
    if type(node) in (list, tuple) and not BUILTIN_VALUES.issuperset(map(type, node)):
        return list(enumerate(node))
    return []


def tensor_name(node: Any) -> str | None:
    """That of the tensor that a stored node is, or that is all it wraps, as with a typed key."""
    return node.name if type(node := unwrapped(node)) is TensorRef else None


def relabelled(node: Any, new_name: Callable[[str], str]) -> Any:
    """The same tree, with other names in its references to tensors."""

    def visit(path: Path, leaf: Any) -> Any:
        if type(leaf) is TensorRef:
            return replace(leaf, name=new_name(leaf.name))
        if isinstance(leaf, RankValues):
            return replace(leaf, values=relabelled(leaf.values, new_name))
        return leaf

    return map_tree(node, visit, skip=BUILTIN_VALUES)


@dataclass
class _Branch:
    """A container of the new tree. It takes its type from the stored one that it came from."""

    origin: Any
    items: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """By the key's text: the key, and a leaf or a branch."""

    def built(self) -> Any:
        items = {k: it.built() if type(it) is _Branch else it for k, it in self.items.values()}
        return _refilled(self.origin, items)


def _refilled(origin: Any, items: dict[Any, Any]) -> Any:
    kind = type(origin)
    if kind is Instance:  # With fewer or more fields it is no longer of its class.
        contents = _refilled(origin.contents, items)
        is_whole = type(contents) is type(origin.contents) and len(items) == len(items_of(origin))
        return replace(origin, contents=contents) if is_whole else contents
    if kind in (list, tuple) and items.keys() == set(range(len(items))):
        return kind(items[at] for at in range(len(items)))
    if kind not in MAPPINGS:
        return items
    copy = kind(items)
    if hasattr(origin, MODULE_VERSIONS) and items.keys() <= origin.keys():
        setattr(copy, MODULE_VERSIONS, getattr(origin, MODULE_VERSIONS))
    return copy


def rearranged(tree: Any, new_name: NewName) -> tuple[Any, dict[str, str]]:
    """The tree with each leaf where its new name says, and the old name of each tensor in it."""
    root, olds, clashes = _Branch(None), dict[str, str](), list[str]()
    leaves = list(_leaves(tree, (), ()))
    is_flat = all(len(path) <= 1 for path, *_ in leaves)
    names = [tensor_name(leaf) or leaf_name(at) for at, _, leaf in leaves]
    kept = renamed(dict.fromkeys(names), new_name)
    if len(kept) == len(names) and all(new == old for new, old in kept.items()):
        return tree, {}
    for old, (path, containers, leaf) in zip(names, leaves, strict=True):
        if (new := new_name(old)) is None or not (path or leaf):
            continue

        def relabel(name: str, old: str = old, new: str = new) -> str:
            olds[moved := new + name[len(old) :]] = name
            return moved

        if isinstance(unwrapped(leaf), TensorRef | RankValues):
            leaf = relabelled(leaf, relabel)
        if new != old:
            path, containers = ((new,), containers) if is_flat else _moved(path, containers, new)
            TREE_DEPTH.check(len(path))
        if root.origin is None and containers:
            root.origin = containers[0]
        branch = root
        for key, origin in zip(path[:-1], containers[1:], strict=True):
            branch = branch.items.setdefault(key_text(key), (key, _Branch(origin)))[1]
            if type(branch) is not _Branch:
                break
        if type(branch) is not _Branch or key_text(path[-1]) in branch.items:
            clashes.append(f"{old!r} becomes {new!r}, where another value is")
        else:
            branch.items[key_text(path[-1])] = path[-1], leaf
    refuse_clashes(clashes)
    return root.built(), olds


def _leaves(node: Any, path: Path, containers: Path) -> Iterator[tuple[Path, Path, Any]]:
    if not (items := items_of(node)):
        yield path, containers, node
    for key, item in items:
        yield from _leaves(item, (*path, key), (*containers, node))


def _moved(path: Path, containers: Path, name: str) -> tuple[Path, Path]:
    """The path of a new name, and the stored container for each of its keys.

    It keeps the keys at both ends that still read the same, so that an integer stays one.
    """
    head, tail, rest = 0, len(path), f"/{name}"
    while head < tail - 1 and rest.startswith(f"/{key_text(path[head])}/"):
        rest, head = rest[1 + len(key_text(path[head])) :], head + 1
    while head < tail and rest.endswith(f"/{key_text(path[tail - 1])}"):
        rest, tail = rest[: -1 - len(key_text(path[tail - 1]))], tail - 1
    middle = rest.split("/")[1:]
    origins = [*[None] * len(middle), *containers[head:tail]][tail - head :]
    return (*path[:head], *middle, *path[tail:]), (*containers[:head], *origins, *containers[tail:])
