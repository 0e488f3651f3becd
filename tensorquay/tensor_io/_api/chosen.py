"""The part of a checkpoint that a load takes: `subtree=`, then `rename=`, then `names=`."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tensorquay.plugin_api._errors import InvalidArgumentError
from tensorquay.tensor_io._api.renaming import (
    NewName,
    items_of,
    rearranged,
    relabelled,
    renamed,
    tensor_name,
)
from tensorquay.tensor_io._formats.parsing import listed
from tensorquay.tensor_io._model.index import Entry, FlatTree, TensorRef
from tensorquay.tensor_io._model.names import Names, NoSuchTensorError, choose_names
from tensorquay.tensor_io._model.tree import (
    Placeholder,
    RankValues,
    key_text,
    leaf_name,
    opened,
    tensor_refs,
    unwrapped,
)

_MOST_NAMED = 20
ABSENT: Any = object()


def slashed(name: str) -> str:
    """Other tools join with dots where we nest, so a name may be looked for in this form."""
    return name.replace(".", "/")


def is_of_another_world(node: Any) -> bool:
    """Whether a stored node is a PerRank that another number of ranks saved."""
    return type(node) is RankValues


def check_subtree(subtree: object) -> None:
    if not isinstance(subtree, str | None):
        raise InvalidArgumentError(
            f"subtree= must be a name such as 'model' or 'state/model', not {subtree!r:.100}"
        )


@dataclass(frozen=True)
class Chosen:
    """A stored state as one rank sees it, under the names that the caller knows it by."""

    tree: Any
    entries: Mapping[str, Entry]
    """These include the tensors that `names=` leaves out, and those that the tree lacks."""
    saved_kinds: Mapping[str, str]
    """The sort of object that was saved under a name. A FlatTree has exactly these names."""
    rank: int
    url: object
    was_nested: bool = False
    """Whether `names=` has flattened a tree."""

    @cached_property
    def kinds(self) -> Mapping[str, str]:
        """The tensors to load. Those that the tree lacks, as in an unknown class, are skipped."""
        if type(self.tree) is FlatTree:
            return self.saved_kinds
        return {ref.name: ref.kind for ref in tensor_refs(self.tree)}

    @cached_property
    def root(self) -> Any:
        """The tree, spelled out even if it is flat."""
        if type(self.tree) is not FlatTree:
            return self.tree
        return {name: TensorRef(name, kind) for name, kind in self.saved_kinds.items()}

    @cached_property
    def _nodes(self) -> dict[str, Any]:
        nodes: dict[str, Any] = {}
        pending = [("", self.root)]
        for prefix, node in pending:
            is_own = isinstance(node, RankValues) and not is_of_another_world(node)
            for key, item in [(self.rank, node.values[0])] if is_own else items_of(node):
                nodes.setdefault(name := prefix + key_text(key), item)
                pending.append((f"{name}/", item))
        return nodes or {leaf_name(()): self.root}

    def node(self, name: str) -> Any:
        """What is stored under a name, or ABSENT."""
        node = ABSENT if type(self.tree) is FlatTree else self._nodes.get(name, ABSENT)
        if name in self.kinds and tensor_name(node) != name:
            return TensorRef(name, self.kinds[name])
        if node is not ABSENT or (type(self.tree) is FlatTree and name):
            return node
        parent, _, key = name.rpartition("/")
        values = unwrapped(self._nodes.get(parent) if parent else self.root)
        is_position = key.isascii() and key.isdecimal() and len(key) < 20 and key == str(int(key))
        if type(values) in (list, tuple) and is_position and int(key) < len(values):
            return values[int(key)]
        return ABSENT if name else self.root

    def has_own_values(self) -> bool:
        nodes = self._nodes.values() if type(self.tree) is not FlatTree else ()
        found = (node for node in (self.tree, *nodes) if isinstance(node, RankValues))
        return not all(map(is_of_another_world, found))

    def names(self) -> Collection[str]:
        """Those of containers too."""
        return self.saved_kinds if type(self.tree) is FlatTree else self._nodes

    def leaves(self, name: str = "") -> Iterator[str]:
        """The names of the tensors and plain values at or under a name."""
        pending = [(name, self.node(name) if name else self.root)]
        while pending:
            at, node = pending.pop()
            items = items_of(node)
            pending += [((at and f"{at}/") + key_text(key), item) for key, item in items[::-1]]
            if (tensor := tensor_name(node)) is not None:
                yield tensor
            elif not items and at:
                yield at

    def under(self, subtree: str) -> "Chosen":
        name = subtree.removesuffix("/")
        node = ABSENT if name.endswith(".") else self.node(name)
        if not name:
            return self
        if (tensor := tensor_name(node)) is not None:
            lone = leaf_name(())
            return self._with(relabelled(node, lambda old: lone), {lone: tensor})
        prefix = f"{name}/" if node is not ABSENT else f"{slashed(name).removesuffix('/')}/"

        def inside(old: str) -> str | None:
            is_inside = (old if node is not ABSENT else slashed(old)).startswith(prefix)
            return old[len(prefix) :] if is_inside else None

        if node is ABSENT:
            part = self.renamed(inside)
        else:
            tree = relabelled(node, lambda old: old.removeprefix(prefix))
            olds = renamed(self.entries, inside)
            olds |= {ref.name: ref.name for ref in tensor_refs(node) if not inside(ref.name)}
            part = self._with(tree, olds)
        is_empty = node is ABSENT and not next(part.leaves(), None)
        if is_empty and not part.entries:
            raise self.no_subtree(subtree)
        if part.entries and (is_empty or type(node) is Placeholder):  # A pickled module, say.
            return replace(part, tree=FlatTree())
        return part

    def with_fields(self, subtree: str | None, *, with_tensors: bool, like: Any) -> "Chosen":
        """Opens pickled objects, then takes `subtree`.

        One that is chosen itself stands for its tensors, unless the template is an object too.
        """
        if subtree is None and not with_tensors and type(self.tree) is Placeholder and self.entries:
            return replace(self, tree=FlatTree())
        if subtree is not None and (like is None or isinstance(like, Mapping)):
            with suppress(NoSuchTensorError):
                if type((part := self.under(subtree)).tree) is FlatTree:
                    return part
        whole = replace(self, tree=opened(self.tree, with_tensors=with_tensors))
        return whole if subtree is None else whole.under(subtree)

    def renamed(self, new_name: NewName) -> "Chosen":
        if type(self.tree) is FlatTree:
            return self._with(self.tree, renamed(self.saved_kinds, new_name))
        tree, olds = rearranged(self.tree, new_name)
        return self._with(tree, renamed(self.entries, new_name) | olds)

    def without(self, leaves: Collection[str]) -> "Chosen":
        """A PerRank goes whole if any of its tensors does."""

        def kept(name: str) -> str | None:
            node = self.node(name)
            inside = tensor_refs(node) if isinstance(node, RankValues) else ()
            return None if name in leaves or any(ref.name in leaves for ref in inside) else name

        return self.renamed(kept) if leaves else self

    def named(self, names: Names, missing: list[str] | None) -> "Chosen":
        """A flat dict. Given `missing`, a name that matches nothing goes there, and is no error."""
        values: dict[str, Any] = {}

        def is_value(name: str) -> bool:
            node = self.node(name) if name else ABSENT
            if node is not ABSENT and tensor_refs(node):
                raise NoSuchTensorError(
                    f"{name!r} holds tensors; choose it with subtree={name!r}, "
                    f"or its tensors with names={f'{name}/*'!r}",
                    url=str(self.url),
                )
            if node is ABSENT and missing is not None:
                missing.append(name)
            values[name] = node
            return node is not ABSENT or missing is not None

        chosen = choose_names(self.entries, names, self.url, is_value)
        kinds = {name: self.saved_kinds[name] for name in chosen if name not in values}
        flat = replace(self, saved_kinds=kinds, was_nested=type(self.tree) is not FlatTree)
        if not values:
            return replace(flat, tree=FlatTree())
        nodes = {name: TensorRef(name, kind) for name, kind in kinds.items()} | values
        tree = {name: nodes[name] for name in chosen if nodes[name] is not ABSENT}
        return replace(flat, tree=tree)

    def _with(self, tree: Any, olds: Mapping[str, str]) -> "Chosen":
        entries = {new: self.entries[old] for new, old in olds.items()}
        kinds = {new: self.saved_kinds.get(old, "numpy") for new, old in olds.items()}
        return replace(self, tree=tree, entries=entries, saved_kinds=kinds)

    def no_subtree(self, subtree: str) -> NoSuchTensorError:
        """Names what there is at the deepest level that exists."""
        names, prefix = [*self.leaves(), *self.entries], ""
        for part in slashed(subtree).split("/"):
            if not (deeper := [it for it in names if slashed(it).startswith(f"{prefix}{part}/")]):
                break
            names, prefix = deeper, f"{prefix}{part}/"
        there = _up_to_separator(names, len(prefix))
        return NoSuchTensorError(
            f"it has no subtree {subtree!r}; it has {listed(there, _MOST_NAMED) or 'nothing'}",
            url=str(self.url),
            payload={"subtrees": there},
        )


def _up_to_separator(names: Iterable[str], start: int) -> list[str]:
    return list(dict.fromkeys(it[: f"{slashed(it)}/".index("/", start)] for it in names))
