"""Turns live values into a stored tree, and notes each one that cannot be stored."""

import enum
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from tensorquay.plugin_api._errors import InvalidArgumentError
from tensorquay.tensor_io._model import tree_codec
from tensorquay.tensor_io._model.limits import TREE_DEPTH
from tensorquay.tensor_io._model.parts import Parts, class_name
from tensorquay.tensor_io._model.refusals import Refusals
from tensorquay.tensor_io._model.tree import (
    BUILTIN_VALUES,
    CONTAINERS,
    MODULE_VERSIONS,
    Instance,
    Path,
    Value,
    leaf_name,
)
from tensorquay.tensor_io._state.instances import as_value, take_apart
from tensorquay.tensor_io._state.leaves import PerRank, Shard, is_tensor
from tensorquay.tensor_io._state.registered import BY_CLASS

_ENDLESS = "so the tree depth has no end"
_TENSOR_ATTRIBUTE = (
    "this attribute has a tensor or a state_dict(), but is no field or item of its instance; "
    "make it one, or describe the class with tensorquay.register_type"
)


class TreeMaker:
    """It refuses tensors, which only a subclass can store. None stands for whatever is refused."""

    def __init__(self, outer: "TreeMaker | None" = None) -> None:
        self.refusals = Refusals()
        self.met_tensor = False
        self.left_out: dict[str, None] = {}
        """The attributes that are neither stored nor refused, each as CLASS.NAME."""
        self._ancestors: dict[int, Path] = {} if outer is None else outer._ancestors
        self._is_inner = outer is not None
        # A cycle through an attribute that is left out must not taint the tree around it.
        self._on_cycles: dict[int, Path] = outer._on_cycles if outer and outer._is_inner else {}
        # The types met so far that need no taking apart, which spares their next values the search.
        self._tensor_types: set[type] = set()
        self._stored_types: set[type] = {Value, Instance}
        self._alive: list[Any] = []
        """What was made only for the walk. Freed, its id and its memory would be used again."""

    def walk(self, node: Any, path: Path = ()) -> Any:
        kind = type(node)
        if kind in BUILTIN_VALUES:
            return node
        if kind in (list, tuple) and BUILTIN_VALUES.issuperset(map(type, node)):
            return kind(node)
        if kind in CONTAINERS:
            return self._enter(node, path, None)
        if kind in self._tensor_types:
            return self._on_tensor(path, node)
        if kind in self._stored_types or (tree_codec.is_plain_value(node) and kind not in BY_CLASS):
            self._stored_types.add(kind)
            return node
        try:
            value = as_value(node)
            parts = None if value else take_apart(node)
        except Exception as error:  # The user's to_state and tree_flatten may raise anything.
            is_ours = type(error) in (TypeError, InvalidArgumentError)
            self.refusals.add(path, str(error) if is_ours else f"taking it apart raised {error!r}")
            self.refusals.cause = self.refusals.cause or error
            return None
        if value is not None:
            return self._value(value, path)
        if parts is not None:
            self._alive.append(parts)
            return self._enter(node, path, parts)
        if is_tensor(node) or kind is Shard:
            self._tensor_types.add(kind)
            return self._on_tensor(path, node)
        return self._on_other(path, node)

    def _on_tensor(self, path: Path, leaf: Any) -> Any:
        self.met_tensor = True
        self.refusals.add(path, "a tensor cannot be part of a key, a set or an enum's value")

    def _on_other(self, path: Path, leaf: Any) -> Any:
        if type(leaf) is PerRank:
            self._on_tensor(path, leaf)
        elif isinstance(leaf, type) or inspect.isroutine(leaf):
            what = "class" if isinstance(leaf, type) else "function"
            self.refusals.add(path, f"a {what} is code, which is never stored; store its name")
        elif hasattr(type(leaf), "state_dict"):
            self.met_tensor = True
            problem = f"{class_name(type(leaf))} cannot be stored as it is; save its state_dict()"
            self.refusals.add(path, problem)
        else:
            self.refusals.add(path, f"{class_name(type(leaf))} is not a type that can be stored")

    def _enter(self, node: Any, path: Path, parts: Parts | None) -> Any:
        if (start := self._ancestors.get(id(node))) is not None:
            place = repr(leaf_name(start)) if start else "the state"
            self.refusals.add(path, f"it is a cycle: {place} contains itself, {_ENDLESS}")
            self.refusals.payload |= {"limit": TREE_DEPTH.what, "most": TREE_DEPTH.most}
            self._on_cycles |= self._ancestors
        if id(node) in self._on_cycles:  # Walking every way round would take exponential time.
            if not self.refusals:
                self.refusals.add(path, f"it contains itself, {_ENDLESS}")
            return None
        self._ancestors[id(node)] = path
        try:
            TREE_DEPTH.check(len(self._ancestors))
            return (
                self._container(node, path) if parts is None else self._instance(node, parts, path)
            )
        finally:
            del self._ancestors[id(node)]

    def _container(self, node: Any, path: Path) -> Any:
        kind, walk = type(node), self.walk
        if kind in (list, tuple):
            return kind(
                [
                    item if type(item) in BUILTIN_VALUES else walk(item, (*path, at))
                    for at, item in enumerate(node)
                ]
            )
        pairs = node.items()
        if not BUILTIN_VALUES.issuperset(map(type, node)):
            pairs = zip(self._keys(node, path), node.values(), strict=True)
        items = {
            key: item if type(item) in BUILTIN_VALUES else walk(item, (*path, key))
            for key, item in pairs
        }
        if kind is dict:
            return items
        copy = kind(items)
        if hasattr(node, MODULE_VERSIONS):
            versions = self._unnamed(getattr(node, MODULE_VERSIONS), (*path, MODULE_VERSIONS))
            setattr(copy, MODULE_VERSIONS, versions)
        return copy

    def _keys(self, node: Collection[Any], path: Path) -> list[Any]:
        keys: list[Any] = []
        is_stored = True
        for key in node:
            stored, inner = self._try(key, path)
            if inner.refusals:
                is_stored, stand_in = False, f"<{type(key).__name__} {len(keys)}>"
                stored = str.__str__(key) if isinstance(key, str) else stand_in
                self.refusals.add((*path, stored), f"as a key, {inner.refusals.reasons()[0]}")
            keys.append(stored)
        if is_stored:
            tree_codec.check_hashes(keys)
            if len(set(keys)) < len(keys):
                self.refusals.add(path, "two of its keys would be stored as the same")
        return keys

    def _value(self, value: Value, path: Path) -> Value:
        data = self._unnamed(value.data, path)
        if value.type_name in ("set", "frozenset") and data is not None:
            tree_codec.check_hashes(data)
            is_sortable = set(map(type, data)) in ({int}, {str})
            data = tuple(sorted(data, key=None if is_sortable else tree_codec.exact_text))
        return Value(value.type_name, data)

    def _instance(self, node: Any, parts: Parts, path: Path) -> Instance:
        details = self._unnamed(parts.details, path)
        if isinstance(node, enum.Enum) and parts.details is not None:
            value, inner = self._try(parts.contents, path)
            return Instance(parts.type_name, details if inner.refusals else value, details)
        for name, attribute in parts.attributes.items():
            stored, inner = self._try(attribute, path)
            if inner.met_tensor:
                self.met_tensor = True
                self.refusals.add((*path, name), _TENSOR_ATTRIBUTE)
            elif inner.refusals:  # It is like a static field, which a template brings.
                self.left_out[f"{type(node).__name__}.{name}"] = None
            else:
                details = {**(details or {}), name: stored}
        contents = self.walk(parts.contents, path)
        return Instance(parts.type_name, contents, details, isinstance(node, Mapping | list))

    def _try(self, node: Any, path: Path) -> tuple[Any, "TreeMaker"]:
        stored = (inner := TreeMaker(self)).walk(node, path)
        if not inner.refusals:
            self.left_out |= inner.left_out
        return stored, inner

    def _unnamed(self, node: Any, path: Path) -> Any:
        """For a part that cannot hold tensors."""
        stored, inner = self._try(node, path)
        for reason in inner.refusals.reasons()[:1]:
            self.refusals.add(path, reason)
        self.met_tensor |= inner.met_tensor
        return None if inner.refusals else stored


def stored_form(value: Any) -> Any:
    """Of a key, or any other value without tensors. Raises if it cannot be stored."""
    stored = (maker := TreeMaker()).walk(value)
    maker.refusals.raise_if_any()
    return stored
