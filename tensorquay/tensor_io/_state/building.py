"""Turns a stored tree and its loaded tensors into the user's values."""

import sys
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._errors import DataLossError, InvalidArgumentError
from tensorquay.tensor_io._formats.parsing import listed
from tensorquay.tensor_io._frameworks import values as framework_values
from tensorquay.tensor_io._model.index import TensorRef
from tensorquay.tensor_io._model.parts import Parts, class_name, find_class
from tensorquay.tensor_io._model.tree import (
    BUILTIN_VALUES,
    CONTAINERS,
    MAPPINGS,
    MODULE_VERSIONS,
    Instance,
    OwnRankValue,
    Path,
    Placeholder,
    RankValues,
    Value,
    leaf_name,
)
from tensorquay.tensor_io._model.tree_codec import check_hashes
from tensorquay.tensor_io._model.value_types import UnavailableHereError, value_types
from tensorquay.tensor_io._state import registered, standard
from tensorquay.tensor_io._state.leaves import PerRank
from tensorquay.tensor_io._state.registered import Registration
from tensorquay.tensor_io._state.templates import Template, classes_in

_MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RuntimeError)


class Builder:
    """Use one for a whole load, and call `warn` at its end.

    Args:
        framework: The option of `load`. Values of any other framework come as plain data.
        like: A template. A class that is anywhere in it is supplied for the whole tree.
    """

    def __init__(
        self,
        tensors: Mapping[str, Any],
        *,
        framework: str | None = None,
        like: Any = None,
        url: object = None,
    ) -> None:
        self._tensors, self._framework, self._like = tensors, framework, like
        self._url = None if url is None else str(url)
        self._found: dict[str, Parts | Registration | None] = {}
        self._unsupplied: dict[str, None] = {}
        self._without_factory: dict[str, None] = {}
        self._unavailable: dict[str, None] = {}

    def build(self, node: Any, path: Path = (), *, is_key: bool = False) -> Any:
        """`path` is only for errors."""
        kind = type(node)
        if kind is TensorRef:
            return self._tensors[node.name]
        if kind in (list, tuple):
            if BUILTIN_VALUES.issuperset(map(type, node)):
                return kind(node)
            return kind([self.build(it, (*path, at), is_key=is_key) for at, it in enumerate(node)])
        if kind in MAPPINGS:
            return self._mapping(node, path, is_key)
        if kind is Value:
            return self._value(node, path)
        if kind is Instance:
            return self._instance(node, path, is_key)
        if kind is Placeholder and type(node._stored) is Value and self._wants(node._stored):
            return self._value(node._stored, path)
        if isinstance(node, RankValues):
            values = [self.build(value, path) for value in node.values]
            return PerRank(values[0]) if kind is OwnRankValue else PerRank._of_all_ranks(values)
        return node

    def rebuild(self, template: Template, new: Any, stored: Any = None, path: Path = ()) -> Any:
        """Makes an object like the template, in place of the node `stored`.

        `new` is a dict by stored keys if the template has children, and otherwise its contents.
        """
        contents = new
        if template.children is not None:
            contents = template.contents_with(new, partial(self.build, path=path, is_key=True))
        inner = stored.contents if type(stored) is Instance else stored
        if type(contents) is type(inner) and hasattr(inner, MODULE_VERSIONS):
            setattr(contents, MODULE_VERSIONS, self.build(getattr(inner, MODULE_VERSIONS), path))
        if template.parts is None:
            return contents
        details = self.build(stored.details, path) if type(stored) is Instance else None
        return self._call(template.parts.type_name, path, template.parts.make, contents, details)

    def warn(self) -> None:
        notes = []
        if self._unsupplied:
            notes.append(
                f"instances of {listed(self._unsupplied, 10)} come as plain data, since no class "
                "is imported for a file; pass like=, or call tensorquay.register_type"
            )
        if self._without_factory:
            notes.append(
                f"a defaultdict whose factory was a function comes as a dict, at "
                f"{listed(self._without_factory, 10)}; pass like= with the defaultdict in it"
            )
        if self._unavailable:
            notes.append(
                f"values of {listed(self._unavailable, 10)} come as plain data, since this "
                "installation cannot make them"
            )
        if notes:
            warnings.warn((f"{self._url}: " if self._url else "") + "; ".join(notes), stacklevel=2)

    def _wants(self, value: Value) -> bool:
        """A pickled value of a framework is made only for a caller that uses that framework."""
        framework = value.type_name.partition(".")[0]
        if self._framework is None:
            return self._like is not None and sys.modules.get(framework) is not None
        return self._framework == framework

    def _mapping(self, node: Any, path: Path, is_key: bool) -> Any:
        keys, build = node, self.build
        if not BUILTIN_VALUES.issuperset(map(type, node)):
            keys = [build(key, path, is_key=True) for key in node]
            self._require_distinct(keys, path)
        values = node.values()
        if not BUILTIN_VALUES.issuperset(map(type, values)):
            values = [build(item, (*path, key), is_key=is_key) for key, item in node.items()]
        made = type(node)(dict(zip(keys, values, strict=True)))
        if hasattr(node, MODULE_VERSIONS):
            setattr(made, MODULE_VERSIONS, build(getattr(node, MODULE_VERSIONS), path))
        return made

    def _require_distinct(self, keys: Any, path: Path) -> None:
        try:
            check_hashes(keys)
            is_distinct = len(set(keys)) == len(keys)
        except TypeError as cause:
            raise self._malformed("key", path, cause) from cause
        if not is_distinct:
            raise InvalidArgumentError(
                f"two keys or members of {_place(path)} are equal without their classes; "
                "pass like=, or call tensorquay.register_type",
                url=self._url,
            )

    def _value(self, node: Value, path: Path) -> Any:
        is_set = node.type_name in ("set", "frozenset")
        data = self.build(node.data, path, is_key=is_set)
        if node.type_name in framework_values.TYPE_NAMES:
            return self._of_framework(node.type_name, path, data, None)
        if is_set and type(data) is tuple:
            self._require_distinct(data, path)
        return self._make(
            node.type_name, path, lambda: value_types()[node.type_name].from_data(data)
        )

    def _instance(self, node: Instance, path: Path, is_key: bool) -> Any:
        name, contents = node.type_name, self.build(node.contents, path, is_key=is_key)
        if node.is_pickled:
            return self._pickled(node, contents, path)
        if name in framework_values.TYPE_NAMES:
            return self._of_framework(name, path, contents, node.details)
        if name in standard.MAKERS:
            details = self.build(node.details, path)
            return self._make(name, path, partial(standard.MAKERS[name], contents, details))
        if name not in self._found:
            self._found[name] = find_class(name, self._supplied)
        if type(found := self._found[name]) is Registration:
            return self._call(name, path, found.from_state, contents)
        if type(found) is Parts and _fits(found, node):
            return self._call(name, path, found.make, contents, self.build(node.details, path))
        self._unsupplied[name] = None
        return _hashable(contents) if is_key else contents

    def _pickled(self, node: Instance, contents: Any, path: Path) -> Any:
        """A registration is not used here: its `from_state` expects what `to_state` gives."""
        name, details = node.type_name, self.build(node.details, path)
        if name in standard.PICKLED_MAKERS and type(contents) in CONTAINERS:
            return self._make(name, path, partial(standard.PICKLED_MAKERS[name], contents, details))
        if name not in self._found:
            self._found[name] = find_class(name, self._supplied)
        if type(found := self._found[name]) is Parts and _fits(found, node):
            return self._call(name, path, found.make, contents, details)
        return Placeholder._with_fields(name, contents, details)

    @cached_property
    def _supplied(self) -> dict[str, Parts | Registration]:
        by_class = {class_name(cls): known for cls, known in registered.BY_CLASS.items()}
        return {**classes_in(self._like), **by_class, **registered.BY_NAME}

    def _of_framework(self, name: str, path: Path, data: Any, details: Any) -> Any:
        framework = name.partition(".")[0]
        if self._framework not in (None, framework):
            return data
        try:
            make = framework_values.values_of(framework).make
        except ImportError:
            self._unavailable[name] = None
            return data
        return self._make(name, path, partial(make, name, data, details))

    def _make(self, name: str, path: Path, make: Callable[[], Any]) -> Any:
        """For the types that we know."""
        try:
            return make()
        except UnavailableHereError as error:
            if name in standard.MAKERS:
                self._without_factory[leaf_name(path) if path else "(the state)"] = None
            else:
                self._unavailable[name] = None
            return error.plain
        except _MALFORMED as cause:
            raise self._malformed(name, path, cause) from cause

    def _malformed(self, what: str, path: Path, cause: Exception) -> DataLossError:
        problem = f"the stored {what:.80} at {_place(path)} is invalid ({_described(cause)})"
        return DataLossError(problem, url=self._url)

    def _call(self, name: str, path: Path, make: Callable[..., Any], *arguments: Any) -> Any:
        """For the user's classes."""
        try:
            return make(*arguments)
        except Exception as cause:
            raise InvalidArgumentError(
                f"cannot make a {name} of what is stored at {_place(path)}: {_described(cause)}",
                url=self._url,
            ) from cause


def _described(error: Exception) -> str:
    try:
        return f"{error!r:.300}"
    except ValueError:  # It quotes an integer of more digits than Python will write.
        return type(error).__name__


def _place(path: Path) -> str:
    return repr(leaf_name(path)) if path else "the top of the state"


def _fits(parts: Parts, node: Instance) -> bool:
    kind = type(parts.contents)
    if kind in CONTAINERS and parts.details is None and type(node.contents) is not kind:
        return False
    if parts.is_fixed and set(node.contents) != set(parts.contents):
        return False
    return parts.check(node.contents, node.details) is None


def _hashable(plain: Any) -> Any:
    """A key's fields come as a tuple, since a dict cannot be a key."""
    if type(plain) in CONTAINERS:
        return tuple(map(_hashable, plain.values() if type(plain) in MAPPINGS else plain))
    return plain
