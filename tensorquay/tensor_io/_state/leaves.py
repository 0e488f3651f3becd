"""The leaves of a state that differ from rank to rank: divided tensors, and PerRank."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensorquay.plugin_api._errors import FailedPreconditionError
from tensorquay.tensor_io._frameworks import (
    Division,
    Placement,
    framework_of,
    is_dtensor,
    template_framework_of,
)
from tensorquay.tensor_io._frameworks import spans_hosts as spans_hosts
from tensorquay.tensor_io._model.index import Shape
from tensorquay.tensor_io._read.handle import TensorHandle

_MOST_ELEMENTS = 1 << 59


@dataclass(frozen=True, eq=False)
class Shard:
    """The box of a larger tensor that this rank holds. It may be empty.

    `offset` is the position of the piece's first element in a tensor of `global_shape`.
    """

    piece: Any
    global_shape: Sequence[int]
    offset: Sequence[int]


class PerRank:
    """A value that each rank has its own of, such as the state of a random generator.

    It may be any tree without Shards. Loaded by as many ranks as saved it, `value` is this rank's.
    Under any other world size there is no such thing, and `values` has those of all the old ranks.
    """

    __slots__ = ("_is_own", "_values")

    def __init__(self, value: Any) -> None:
        self._values, self._is_own = (value,), True

    @classmethod
    def _of_all_ranks(cls, values: Sequence[Any]) -> "PerRank":
        made = cls(None)
        made._values, made._is_own = tuple(values), False
        return made

    @property
    def value(self) -> Any:
        if not self._is_own:
            raise FailedPreconditionError(
                f"{len(self._values)} rank(s) saved this value and another number loaded it, or "
                "load was given no coordinator; choose from .values, which has them all"
            )
        return self._values[0]

    @property
    def values(self) -> tuple[Any, ...] | None:
        """By rank, after a load under another world size. Otherwise None."""
        return None if self._is_own else self._values

    def __repr__(self) -> str:
        if self._is_own:
            return f"PerRank({self.value!r})"
        return f"<PerRank with the values of {len(self._values)} rank(s)>"


def is_tensor(leaf: Any) -> bool:
    """Whether `leaf` is a framework's tensor, or the handle of one in an open checkpoint."""
    return framework_of(leaf) is not None or isinstance(leaf, TensorHandle)


def is_divided(leaf: Any) -> bool:
    return type(leaf) is Shard or is_dtensor(leaf) or spans_hosts(leaf)


def placement_of(leaf: Any) -> Placement | None:
    """Takes any leaf of a template, and gives None for one that stands for no tensor.

    Raises TypeError, with the reason, if no tensor can be made like it.
    """
    if type(leaf) is not Shard:
        return framework.placement(leaf) if (framework := template_framework_of(leaf)) else None
    if (piece := placement_of(leaf.piece)) is None:
        raise TypeError(f"a Shard's piece must be a tensor, not {type(leaf.piece).__name__}")
    shape, start = _checked_place(leaf)
    box = tuple(range(at, at + size) for at, size in zip(start, piece.shape, strict=True))
    return piece._replace(shape=shape, box=box)


def division_of(leaf: Any) -> Division:
    """Takes a leaf that `is_divided`. Raises TypeError, with the reason, if it is not valid."""
    if (framework := framework_of(leaf)) is not None:
        return framework.division(leaf)
    piece = leaf.piece
    if not is_tensor(piece):
        raise TypeError(f"a Shard's piece must be a tensor, not {type(piece).__name__}")
    shape, start = _checked_place(leaf)
    return Division(shape, piece, [] if 0 in piece.shape else [(start, piece)])


def _checked_place(leaf: Shard) -> tuple[Shape, Shape]:
    """A Shard's global shape and its offset."""
    try:
        shape = tuple(map(operator.index, leaf.global_shape))
        start = tuple(map(operator.index, leaf.offset))
    except TypeError:
        raise TypeError(
            "a Shard's global_shape and offset must each have an integer for every axis"
        ) from None
    sizes = tuple(leaf.piece.shape)
    is_empty = 0 in sizes  # An empty box may be anywhere: uneven splits put it past the end.
    axes = zip(start, sizes, shape, strict=False)
    if not len(sizes) == len(start) == len(shape) or any(
        min(at, whole) < 0 or (at + size > whole and not is_empty) for at, size, whole in axes
    ):
        raise TypeError(f"a piece of shape {sizes} at {start} does not fit in the shape {shape}")
    if math.prod(filter(None, shape)) >= _MOST_ELEMENTS:
        raise TypeError(f"the shape {shape} is too large for any tensor")
    return shape, start
