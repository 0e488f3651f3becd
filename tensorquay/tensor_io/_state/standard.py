"""The standard library's containers that come back as themselves, besides dicts and sequences."""

import sys
from collections import defaultdict, deque
from collections.abc import Callable
from functools import cache, partial
from types import MappingProxyType, SimpleNamespace
from typing import Any

from tensorquay.tensor_io._model.parts import Parts
from tensorquay.tensor_io._model.tree import MAPPINGS
from tensorquay.tensor_io._model.value_types import UnavailableHereError, value_type_of

_NAMESPACE = "argparse.Namespace"
_OWN_FACTORY = "function"


def _namespace(kind: type, contents: Any, details: Any) -> Any:
    vars(made := kind()).update(_mapping(contents))
    return made


def _argparse_namespace(contents: Any, details: Any) -> Any:
    import argparse

    return _namespace(argparse.Namespace, contents, details)


def _mapping(contents: Any) -> Any:
    if type(contents) not in MAPPINGS:
        raise ValueError(f"it holds a {type(contents).__name__} in place of a dict")
    return contents


def fill_deque(made: deque[Any], contents: Any, maxlen: Any) -> deque[Any]:
    if type(contents) is not list or (maxlen is not None and len(contents) > maxlen):
        raise ValueError("it holds no list, or more items than its maxlen")
    deque.__init__(made, contents, maxlen)
    return made


def _defaultdict(contents: Any, factory: Any) -> defaultdict[Any, Any]:
    if factory == _OWN_FACTORY:
        raise UnavailableHereError(_mapping(contents))
    return defaultdict(factory, _mapping(contents))


MAKERS: dict[str, Callable[[Any, Any], Any]] = {
    _NAMESPACE: _argparse_namespace,
    "types.SimpleNamespace": partial(_namespace, SimpleNamespace),
    "types.MappingProxyType": lambda contents, details: MappingProxyType(_mapping(contents)),
    "collections.deque": lambda contents, maxlen: fill_deque(deque(), contents, maxlen),
    "collections.defaultdict": _defaultdict,
}
STANDARD_NAMES = frozenset(MAKERS)


@cache
def _with_type_name(name: str) -> type:
    """A namespace from a pickle also has a placeholder's `type_name`, which programs rely on."""
    plain = type(MAKERS[name]({}, None))
    members = {"type_name": name, "__reduce__": lambda self: (plain, (), vars(self))}
    return type(plain.__name__, (plain,), members | {"__module__": __name__})


def _pickled_namespace(name: str, contents: Any, details: Any) -> Any:
    return _namespace(_with_type_name(name), contents, details)


PICKLED_MAKERS: dict[str, Callable[[Any, Any], Any]] = {
    _NAMESPACE: partial(_pickled_namespace, _NAMESPACE),
    "types.SimpleNamespace": partial(_pickled_namespace, "types.SimpleNamespace"),
    "collections.deque": MAKERS["collections.deque"],
}


def namespace_classes() -> tuple[type, ...]:
    return SimpleNamespace, getattr(sys.modules.get("argparse"), "Namespace", SimpleNamespace)


def take_apart(node: Any) -> Parts | None:
    kind: Any = type(node)
    if kind.__module__ == __name__:  # It is from `_with_type_name`.
        kind = kind.__base__
    if kind in namespace_classes():
        name = "types.SimpleNamespace" if kind is SimpleNamespace else _NAMESPACE
        return Parts(name, dict(vars(node)), MAKERS[name])
    if kind is MappingProxyType:
        return Parts("types.MappingProxyType", dict(node), MAKERS["types.MappingProxyType"])
    if kind is deque:

        def make(items: Any, maxlen: Any) -> deque[Any]:
            if maxlen is None and node.maxlen is not None and len(items) <= node.maxlen:
                maxlen = node.maxlen
            return fill_deque(deque(), items, maxlen)

        return Parts("collections.deque", list(node), make, node.maxlen)
    if kind is defaultdict:
        factory = node.default_factory
        return Parts(
            "collections.defaultdict",
            dict(node),
            lambda items, stored: defaultdict(factory, items),
            factory if _is_stored(factory) else _OWN_FACTORY,
            has_static_part=True,
        )
    return None


def _is_stored(factory: Any) -> bool:
    try:
        found = value_type_of(factory)
        return factory is None or (found is not None and bool(found[1].to_data(factory)))
    except TypeError:
        return False
