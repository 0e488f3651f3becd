"""The frameworks' own values that are no tensors: dtypes, sizes, devices, keys and pytree nodes."""

import importlib
import sys
from collections.abc import Iterator
from typing import Any, Protocol, cast

from tensorquay._imports import import_part
from tensorquay.tensor_io._model.parts import Parts
from tensorquay.tensor_io._model.tree import Value

_FRAMEWORKS = ("torch", "jax")
TYPE_NAMES = frozenset(
    (
        *("torch.dtype", "torch.Size", "torch.device", "torch.version", "torch.layout"),
        *("torch.memory_format", "jax.dtype", "jax.PartitionSpec", "jax.key"),
    )
)
"""Each starts with its framework. Without that, the stored data stands in for the value."""


class FrameworkValues(Protocol):
    def to_value(self, value: Any) -> Value | None:
        """None for what is not one of this framework's value types."""

    def take_apart(self, node: Any) -> Parts | None:
        """None for what is not one of this framework's containers."""

    def make(self, type_name: str, data: Any, details: Any) -> Any:
        """Raises UnavailableHereError for what this release of the framework lacks."""


def values_of(framework: str) -> FrameworkValues:
    importlib.import_module(framework)  # It may need to be imported by the main thread.
    return cast(FrameworkValues, import_part(f"{__package__}.{framework}_values"))


def in_use() -> Iterator[FrameworkValues]:
    """A framework that nobody has imported has no values in the program."""
    return (values_of(name) for name in _FRAMEWORKS if sys.modules.get(name) is not None)
