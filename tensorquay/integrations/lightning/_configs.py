"""Rebuilds OmegaConf's configs from their pickles, and lets them call no resolver.

A value such as `${eval:...}` runs a function when it is read. So the objects of a config stay empty
until the whole file has been read, and get their states only once those have been checked.
"""

import dataclasses
import pathlib
import pickle
import re
import sys
import typing
from collections.abc import Callable, Iterable
from typing import Any

_GENERICS: tuple[Any, ...] = (typing.Dict, typing.List, typing.Tuple, typing.Union)  # noqa: UP006
ANNOTATIONS = (*_GENERICS, Any, Ellipsis, pathlib.Path)
"""OmegaConf stores these beside its values."""
_REFERENCE = re.compile(r"\$\{[\w.\[\]-]*\}")
_REFUSED = "${this_value_calls_a_resolver_so_load_the_checkpoint_with_weights_only_False}"


def is_config_class(kind: type) -> bool:
    """Whether it is a container, the node of a value, or their metadata."""
    node = getattr(sys.modules.get("omegaconf"), "Node", ())
    is_data = issubclass(kind, node) or dataclasses.is_dataclass(kind)
    return is_data and kind.__module__.startswith("omegaconf.")


def calls_resolver(values: Iterable[Any]) -> bool:
    """It errs on the safe side: any colon counts after a `${` that is no simple reference."""
    texts = (it for it in values if isinstance(it, str))
    return any(":" in _REFERENCE.sub("", it).partition("${")[2] for it in texts)


def annotation(generic: Any, parts: Any, real_class: Callable[[Any], Any]) -> Any:
    """Makes `generic[parts]`. Text is refused, since OmegaConf would import what it names."""
    parts = tuple(map(real_class, parts if type(parts) is tuple else (parts,)))
    are_types = all(isinstance(it, type) or it is ... or typing.get_origin(it) for it in parts)
    # A union of one class is that class, which the file could then call.
    if are_types and any(generic is it for it in _GENERICS) and typing.get_origin(generic[parts]):
        return generic[parts]
    raise pickle.UnpicklingError("an item needs code to rebuild; load it with weights_only=False")


class PendingConfigs:
    def __init__(self) -> None:
        self._states: dict[int, tuple[Any, type, dict[Any, Any]]] = {}

    def subclass(self, kind: type) -> type:
        """Its instances leave here the state that the unpickler gives them."""

        def hold(instance: Any, state: Any) -> None:
            self._states[id(instance)] = instance, kind, dict(state)

        return type(kind.__name__, (kind,), {"__slots__": (), "__setstate__": hold})

    def finish(
        self, contents: Callable[[Any], Iterable[Any]], real_class: Callable[[Any], Any]
    ) -> None:
        """`contents` walks a value, and `real_class` gives the class behind a stand-in."""
        for _, kind, state in self._states.values():
            for key, value in state.items():
                if not isinstance(key, str) or callable(getattr(kind, key, None)):
                    raise pickle.UnpicklingError(f"this is not the state of a {kind.__name__}")
                if key.endswith("_type"):  # A structured config names its dataclasses and enums.
                    state[key] = real_class(value)
                elif calls_resolver(contents(value)):
                    text = value.replace("${", "$ {") if isinstance(value, str) else ""
                    state[key] = _REFUSED + text  # A config that is logged still shows the call.
        for instance, kind, state in self._states.values():  # Each comes after its metadata.
            object.__setattr__(instance, "__class__", kind)
            getattr(instance, "__setstate__", vars(instance).update)(state)
