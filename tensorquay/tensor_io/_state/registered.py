"""`tq.register_type`: the only way in which a load comes to call the user's code by a name."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from tensorquay.plugin_api._errors import InvalidArgumentError
from tensorquay.tensor_io._frameworks.values import TYPE_NAMES
from tensorquay.tensor_io._model.names import is_utf8
from tensorquay.tensor_io._model.parts import class_name
from tensorquay.tensor_io._model.tree import BUILTIN_VALUES, CONTAINERS
from tensorquay.tensor_io._state.standard import STANDARD_NAMES

T = TypeVar("T")


class Registration(NamedTuple):
    cls: type
    name: str
    to_state: Callable[[Any], Any]
    from_state: Callable[[Any], Any]


BY_CLASS: dict[type, Registration] = {}
BY_NAME: dict[str, Registration] = {}


def register_type(
    cls: type[T],
    to_state: Callable[[T], Any],
    from_state: Callable[[Any], T],
    name: str | None = None,
) -> None:
    """Lets states hold instances of exactly this class, in this process.

    Args:
        to_state: Gives anything that a state can hold, tensors included, for an instance.
        from_state: Makes an instance from that, once it has been loaded.
        name: What files call the class. By default its module and qualified name. A class that
            is registered under several names loads from all, and is saved under the last.
    """
    if not isinstance(cls, type):
        raise InvalidArgumentError(f"cls must be a class, not an instance of {type(cls).__name__}")
    if any(cls is own for own in BUILTIN_VALUES | CONTAINERS):
        raise InvalidArgumentError(f"a {cls.__name__} is always stored as itself")
    if not (callable(to_state) and callable(from_state)):
        raise InvalidArgumentError("to_state and from_state must be functions")
    name = class_name(cls) if name is None else name
    if type(name) is not str or not name or not is_utf8(name):
        raise InvalidArgumentError(f"name must be text that is not empty, not {name!r}")
    if name in STANDARD_NAMES or name in TYPE_NAMES:
        raise InvalidArgumentError(f"the name {name!r} is tensorquay's own; pass another as name=")
    # A notebook's cell that runs again defines a new class with the old one's name.
    if name in BY_NAME and class_name(BY_NAME[name].cls) != class_name(cls):
        raise InvalidArgumentError(
            f"the name {name!r} is registered for {class_name(BY_NAME[name].cls)}; "
            "pass another as name="
        )
    BY_CLASS[cls] = BY_NAME[name] = Registration(cls, name, to_state, from_state)
