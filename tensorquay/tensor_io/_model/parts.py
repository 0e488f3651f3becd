"""A live container or instance, taken apart."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Parts(NamedTuple):
    type_name: str
    contents: Any
    """A plain dict, list or tuple of its children, or the one value that it stands for."""
    make: Callable[[Any, Any], Any]
    """Makes another like it, from new contents and stored details, which may be None."""
    details: Any = None
    """What is stored beside the contents. It has no tensors, and its items have no names."""
    attributes: Mapping[str, Any] = {}
    """Attributes besides the contents. Those that can be stored become the details."""
    check: Callable[[Any, Any], str | None] = lambda contents, details: None
    """Says why `make` would refuse these stored contents and details."""
    is_fixed: bool = False
    """`make` needs contents with the same keys."""
    has_static_part: bool = False
    """`make` keeps something that is not stored, so it does not stand for its whole class."""


def class_name(kind: type) -> str:
    """A spawned process knows its script as `__mp_main__`, and its parent as `__main__`."""
    module = "__main__" if kind.__module__ == "__mp_main__" else kind.__module__
    return f"{module}.{kind.__qualname__}"


def find_class(name: str, known: Mapping[str, T]) -> T | None:
    """Finds a class by its stored name, or else the only one that may be it under another path.

    A script's class has another module once the script is imported, and a library may move a class
    among its private modules in any release.
    """
    if name in known:
        return known[name]
    found = [item for other, item in known.items() if _may_have_moved(name, other)]
    return found[0] if len(found) == 1 else None


def _may_have_moved(*names: str) -> bool:
    old, new = (name.split(".") for name in names)
    if old[-1] != new[-1] or min(len(old), len(new)) < 2:
        return False
    if (old[0] == "__main__") != (new[0] == "__main__"):
        script, imported = (old, new) if old[0] == "__main__" else (new, old)
        return imported[1 - len(script) :] == script[1:]
    is_private = [any(part.startswith("_") for part in path[1:-1]) for path in (old, new)]
    return old[0] == new[0] and all(is_private)
