"""Takes any container or instance apart, and makes another like it.

As with pickle, an instance is made without its `__init__` and `__post_init__`, which have already
had their effect on the stored fields.
"""

import dataclasses
import enum
import operator
from collections import OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Collection
from functools import cached_property, reduce
from typing import Any

from tensorquay.tensor_io._frameworks import values as framework_values
from tensorquay.tensor_io._model.parts import Parts, class_name
from tensorquay.tensor_io._model.tree import Value, key_text
from tensorquay.tensor_io._model.value_types import value_type_of
from tensorquay.tensor_io._state import registered, standard


def as_value(leaf: Any) -> Value | None:
    """For a value type that comes back as itself. Raises TypeError if this one would not."""
    if type(leaf) in registered.BY_CLASS:
        return None
    if found := value_type_of(leaf):
        return Value(found[0], found[1].to_data(leaf))
    values = (framework.to_value(leaf) for framework in framework_values.in_use())
    return next(filter(None, values), None)


def take_apart(node: Any) -> Parts | None:
    """Takes what is no plain container, and no value by `as_value`. None for a leaf."""
    kind = type(node)
    if known := registered.BY_CLASS.get(kind):
        return Parts(known.name, known.to_state(node), lambda state, _: known.from_state(state))
    if isinstance(node, enum.Enum):
        return _enum_parts(node)
    if isinstance(node, tuple) and hasattr(kind, "_fields"):
        return _named_tuple_parts(node)
    if parts := standard.take_apart(node):
        return parts
    for framework in framework_values.in_use():
        if parts := framework.take_apart(node):
            return parts
    if parts := _subclass_parts(node):
        return parts
    # A dataclass that extends a set or a tensor is more than its fields.
    return _dataclass_parts(node) if _is_dataclass(node) and _base_of(kind) is object else None


def _is_dataclass(node: Any) -> bool:
    """Our own dataclasses, such as Shard and Placeholder, are leaves."""
    is_ours = type(node).__module__.startswith("tensorquay.tensor_io.")
    return dataclasses.is_dataclass(type(node)) and not is_ours


def _enum_parts(member: enum.Enum) -> Parts:
    """The name finds a member that has been renumbered, and the value one that has been renamed."""
    kind = type(member)

    def make(value: Any, name: Any) -> enum.Enum:
        names = name.split("|") if isinstance(member, enum.Flag) and type(name) is str else [name]
        if all(type(name) is str and name in kind.__members__ for name in names):
            return reduce(operator.or_, (kind[name] for name in names))
        return kind(value)

    def check(value: Any, name: Any) -> str | None:
        try:
            make(value, name)
        except (ValueError, TypeError):
            return f"{kind.__name__} has no member {key_text(name or value)!r:.80}"
        return None

    return Parts(class_name(kind), member.value, make, member.name, check=check)


def _named_tuple_parts(node: Any) -> Parts:
    names = type(node)._fields
    parts = _instance_parts(node, dict(zip(names, node, strict=True)), (), lambda made, new: None)
    return parts._replace(
        make=lambda fields, details: parts.make([fields[name] for name in names], details),
        is_fixed=True,
    )


def _dataclass_parts(node: Any) -> Parts:
    names = [field.name for field in dataclasses.fields(node)]
    fields = {name: getattr(node, name) for name in names if hasattr(node, name)}

    def fill(made: Any, fields: Any) -> None:
        for name, value in fields.items():
            object.__setattr__(made, name, value)

    def check(stored: Any, details: Any) -> str | None:
        unknown = [key for key in stored if key not in names] if isinstance(stored, dict) else []
        if not unknown:
            return None
        return f"{type(node).__name__} has no field {key_text(unknown[0])!r:.80}"

    # A field with init=False may be set in the stored instance, and not yet in a template.
    parts = _instance_parts(node, fields, names, fill)
    return parts._replace(check=check, is_fixed=len(fields) == len(names))


def object_parts(node: Any, names: Collection[str]) -> Parts:
    """For an object whose fields are the attributes of these names."""
    fields = {name: value for name, value in vars(node).items() if name in names}
    return _instance_parts(node, fields, names, lambda it, new: it.__dict__.update(new))


def _subclass_parts(node: Any) -> Parts | None:
    """For subclasses of the standard containers."""
    if isinstance(node, standard.namespace_classes()):
        return object_parts(node, vars(node))
    if isinstance(node, UserDict | UserList):
        data = dict(node.data) if isinstance(node, UserDict) else list(node.data)
        return _instance_parts(node, data, ["data"], lambda it, new: it.__dict__.update(data=new))
    if isinstance(node, dict):
        base: Any = OrderedDict if isinstance(node, OrderedDict) else dict
        items, own = dict(base.items(node)), getattr(node, "__dict__", {})
        mirrors = [key for key in own if key in items and own[key] is items[key]]

        def fill(made: Any, new: Any, default_factory: Any = None) -> None:
            for key, item in new.items():
                base.__setitem__(made, key, item)
            if own is node:
                object.__setattr__(made, "__dict__", made)
            elif mirrors or _is_dataclass(node):  # As in a ModelOutput, items are attributes too.
                vars(made).update({key: new[key] for key in new if type(key) is str})
            if isinstance(node, defaultdict):
                made.default_factory = default_factory

        built_in = ["default_factory"] if isinstance(node, defaultdict) else []
        return _instance_parts(node, items, mirrors, fill, built_in)
    if isinstance(node, list):
        return _instance_parts(node, list(node), (), list.extend)
    if isinstance(node, deque):
        return _instance_parts(node, list(node), (), standard.fill_deque, ["maxlen"])
    if isinstance(node, tuple):
        return _instance_parts(node, tuple(node), (), lambda made, new: None)
    return None


def _instance_parts(
    node: Any,
    contents: Any,
    taken: Collection[str],
    fill: Callable[..., object],
    built_in: Collection[str] = (),
) -> Parts:
    """`taken` are the attributes that `contents` has, and `fill` puts contents in a new one.

    `built_in` are the attributes of a built-in base class, which `fill` gets after the contents.
    """
    kind, state = type(node), object.__getstate__(node)
    in_dict, in_slots = state if type(state) is tuple else (state, {})
    attributes = {
        name: value
        for name, value in {**(in_dict or {}), **in_slots}.items()
        if name not in taken
        and name != "__orig_class__"  # It is only the annotation, as in Box[int](1).
        and not isinstance(getattr(kind, name, None), cached_property)
    } | {name: getattr(node, name) for name in built_in}

    def make(new: Any, stored: Any) -> Any:
        made = _blank(kind, new)
        values = attributes | (stored if type(stored) is dict else {})
        settings = [values.pop(name) for name in built_in]
        for name, value in values.items():
            if name in in_slots:
                object.__setattr__(made, name, value)
            elif hasattr(made, "__dict__"):
                vars(made)[name] = value
        fill(made, new, *settings)
        return made

    return Parts(class_name(kind), contents, make, attributes=attributes)


def _blank(kind: Any, contents: Any) -> Any:
    """Calls the `__new__` of the nearest built-in class, since the user's may need arguments."""
    base = _base_of(kind)
    return base.__new__(kind, contents) if issubclass(kind, tuple) else base.__new__(kind)


def _base_of(kind: type) -> Any:
    return next(base for base in kind.__mro__ if type(vars(base).get("__new__")) is type(len))
