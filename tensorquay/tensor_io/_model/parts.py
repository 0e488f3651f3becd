"""A live container or instance, taken apart."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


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
    return f"{kind.__module__}.{kind.__qualname__}"
