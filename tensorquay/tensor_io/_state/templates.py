"""Opens the containers and instances of a live tree, by the keys under which they are stored."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any

from tensorquay.tensor_io._model.parts import Parts, class_name, find_class
from tensorquay.tensor_io._model.tree import BUILTIN_VALUES, CONTAINERS, MAPPINGS, Instance
from tensorquay.tensor_io._state import registered
from tensorquay.tensor_io._state.instances import as_value, object_parts, take_apart
from tensorquay.tensor_io._state.leaves import PerRank
from tensorquay.tensor_io._state.storing import stored_form

_NO_OBJECTS = (dict, list, tuple, enum.Enum)


class Template:
    """One live container or instance. `Builder.rebuild` makes another like it."""

    def __init__(self, node: Any, parts: Parts | None) -> None:
        self.parts = parts
        self.type_name = None if parts is None else parts.type_name
        """None for a plain dict, list or tuple."""
        self.contents = contents = node if parts is None else parts.contents
        """A plain container of the children, or else the one value that this stands for."""
        self.is_fixed = parts is not None and parts.is_fixed
        """It can only be rebuilt with the keys that it has."""
        self.is_registered = type(node) in registered.BY_CLASS
        self.is_enum = isinstance(node, enum.Enum) and not self.is_registered
        self.children: dict[Any, Any] | None = None
        """By stored key. None if `contents` is one value, which has this one's path."""
        self._live_keys: dict[Any, Any] = {}
        if self.is_enum or type(contents) not in CONTAINERS:
            return
        if type(contents) not in MAPPINGS:
            self.children = dict(enumerate(contents))
        elif BUILTIN_VALUES.issuperset(map(type, contents)):
            self.children = dict(contents)
        else:
            self._live_keys = {stored_form(key): key for key in contents}
            self.children = {key: contents[live] for key, live in self._live_keys.items()}

    def mismatch(self, stored: Any) -> str | None:
        """Why the class refuses this stored node, whatever its children are."""
        if self.parts is None:
            return None
        if type(stored) is Instance:
            return self.parts.check(stored.contents, stored.details)
        return self.parts.check(stored, None)

    def contents_with(self, children: Mapping[Any, Any], make_key: Callable[[Any], Any]) -> Any:
        kind, live = type(self.contents), self._live_keys
        if kind not in MAPPINGS:
            return kind(children.values())
        return kind({live[k] if k in live else make_key(k): v for k, v in children.items()})


def open_template(node: Any) -> Template | None:
    """None for a leaf: a tensor, real or abstract, a plain value, or an object of unknown class."""
    if type(node) in CONTAINERS:
        return Template(node, None)
    if type(node) in BUILTIN_VALUES or _is_value(node):
        return None
    parts = take_apart(node)
    return None if parts is None else Template(node, parts)


def open_like_pickled(node: Any, stored: Any) -> Template | None:
    """A pickle has all the attributes of an object of any class, and not only declared fields."""
    if type(stored) is not Instance or not stored.is_pickled or stored.is_container:
        return None
    if type(stored.contents) is not dict or stored.details is not None:
        return None
    is_of_class = find_class(stored.type_name, {class_name(type(node)): True})
    if not is_of_class or not hasattr(node, "__dict__") or isinstance(node, _NO_OBJECTS):
        return None
    names = set(vars(node))
    if dataclasses.is_dataclass(node):  # Its other attributes need not have been stored.
        names &= {*stored.contents, *(field.name for field in dataclasses.fields(node))}
    return Template(node, object_parts(node, names))


def _is_value(node: Any) -> bool:
    try:
        return as_value(node) is not None
    except (TypeError, ValueError):
        return True


def classes_in(template: Any) -> dict[str, Parts]:
    """One instance of each class in a live tree, by the class's stored name."""
    found: dict[str, Parts] = {}
    pending, seen = [template], {}
    while pending:
        if type(node := pending.pop()) in BUILTIN_VALUES or id(node) in seen:
            continue
        seen[id(node)] = node
        if type(node) in (*CONTAINERS, set, frozenset):
            pending += [*node, *(node.values() if type(node) in MAPPINGS else ())]
        elif type(node) is PerRank:
            pending += node.values or [node.value]
        elif not _is_value(node) and (parts := take_apart(node)):
            if not parts.has_static_part:
                found.setdefault(parts.type_name, parts)
            pending += [parts.contents, *parts.attributes.values()]
    return found
