"""NumPy, torch and JAX behind one interface. A framework is imported only if it is used."""

import importlib
import os
import sys
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from typing import Any, NamedTuple, Protocol, TypeAlias, cast

import numpy as np

from tensorquay._imports import import_part
from tensorquay.plugin_api._errors import missing_extra
from tensorquay.tensor_io._model.index import FRAMEWORKS, Array, Entry, Shape
from tensorquay.tensor_io._model.outgoing import OutgoingTensor

WEAK_JAX = "jax.weak"
"""The kind of an array whose dtype gives way to others, as a Python number's does. Never stored."""

_WORLD_SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_WEAK_DTYPES = {
    **dict.fromkeys(("int32", "int64"), int),
    **dict.fromkeys(("float32", "float64"), float),
    **dict.fromkeys(("complex64", "complex128"), complex),
}
"""Each dtype that JAX may give a Python number, with that number's type."""

Ranges: TypeAlias = tuple[range, ...]
"""A box of a tensor, as the positions along each axis."""
Teams: TypeAlias = tuple[tuple[int, ...], ...]
"""All ranks, in groups of one size."""


class Placement(NamedTuple):
    """What a template's leaf says of the tensor that is to take its place."""

    shape: Shape
    """That of the whole tensor, to compare with an entry's."""
    dtype: np.dtype[Any]
    kind: str
    device: Hashable = None
    """A device or a sharding, in the framework's terms. None if the leaf leaves it open."""
    box: Ranges | None = None
    """The only part that is wanted, as for a Shard."""


class Division(NamedTuple):
    """A divided tensor's whole shape, and what this rank has of it."""

    shape: Shape
    local: Any
    """A tensor of the right kind and dtype."""
    boxes: list[tuple[Shape, Any]]
    """Each box that has elements: where it starts, and its values as a tensor."""


class Described(NamedTuple):
    """A user's tensor. `memory` is equal for tied tensors, and None for one that ties to none."""

    tensor: OutgoingTensor
    kind: str
    memory: Hashable | None


class Footprint(NamedTuple):
    """Where a destination's elements are, in bytes. `device` is None for the host."""

    device: Hashable
    address: int
    shape: Shape
    strides: Shape
    itemsize: int


class Framework(Protocol):
    """One that never divides a tensor between ranks needs no `division` and no `join`."""

    TAKES_WHOLE_ARRAYS: bool
    """`finish` may copy a filled array to its device, so the host holds one batch at a time."""

    def describe(self, name: str, tensor: Any) -> Described:
        """Raises TypeError, with the reason, for a tensor that cannot be stored."""

    def destination(self, tensor: Any) -> Any:
        """What the planner fills to change `tensor` in place. Raises TypeError if nothing can."""

    def placement(self, leaf: Any) -> Placement:
        """Takes an abstract tensor too. Raises TypeError if no tensor can be made like it."""

    def division(self, tensor: Any) -> Division:
        """Takes a DTensor, or an array that spans hosts. Raises TypeError for a bad one."""

    def resolve_device(self, device: Any) -> Any:
        """The framework's own object for `device`, or None for the host."""

    def allocate(self, entry: Entry, dtype: np.dtype[Any], device: Any) -> Any:
        """A destination for the planner."""

    def finish(self, entry: Entry, filled: Any, kind: str, device: Any) -> Any:
        """A filled destination, or a NumPy array, as the user's sort of tensor."""

    def local_boxes(self, entry: Entry, device: Any) -> list[Ranges] | None:
        """The boxes that this process needs for a tensor on `device`, or None for all of it."""

    def join(self, entry: Entry, filled: Mapping[Ranges, Any], kind: str, device: Any) -> Any:
        """Like `finish`, from a filled destination for each of `local_boxes`."""


class Exchanging(Protocol):
    """What a framework adds if it can move bytes between the ranks of a load."""

    def boxes_by_rank(
        self, entry: Entry, device: Any, rank: int, size: int
    ) -> list[list[Ranges]] | None:
        """Every rank's `local_boxes`. None unless the framework's processes are just the ranks."""

    def all_to_all(
        self, teams: Teams, nbytes: int, agree: Callable[[bytes], bool]
    ) -> Callable[[Array], None] | None:
        """A collective that swaps row `i` of a byte matrix with member `i` of this rank's team.

        It moves about `nbytes` at a time. All ranks get None if it does not work on one of them.
        """


@cache
def framework_for(kind: str) -> Framework:
    name = kind.partition(".")[0]
    try:
        if name in FRAMEWORKS:
            importlib.import_module(name)  # It may need to be imported by the main thread.
        return cast(Framework, import_part(f"{__name__}.{name}"))
    except ModuleNotFoundError as cause:
        purpose = f"making {name} tensors (framework='numpy' gives arrays instead)"
        raise missing_extra(purpose, name, name) from cause


def footprint_of(destination: Any) -> Footprint:
    """Takes what `Framework.destination` gives: an array, or an object that knows its own."""
    if isinstance(array := destination, np.ndarray):
        return Footprint(None, array.ctypes.data, array.shape, array.strides, array.itemsize)
    return cast(Footprint, destination.footprint())


def job_size() -> int:
    """How many ranks this job has, as a framework that is in use says, or else its launcher."""
    torch, jax = sys.modules.get("torch.distributed"), sys.modules.get("jax")
    if torch is not None and torch.is_available() and torch.is_initialized():
        return int(torch.get_world_size())
    # JAX before 0.5 cannot tell, and counting its processes would start its backend.
    if jax is not None and getattr(jax.distributed, "is_initialized", bool)():
        return int(jax.process_count())
    sizes = (os.environ.get(variable, "") for variable in _WORLD_SIZE_VARIABLES)
    return next((int(size) for size in sizes if size.isdecimal()), 1)


def counter_placement(value: Any, entry: Entry, kind: str) -> Placement | None:
    """For a stored scalar that replaces `value` in a template, if that says anything of it.

    jit makes a Python number weakly typed, and a strongly typed one would change the dtypes of what
    is computed from it.
    """
    if kind != "jax" or _WEAK_DTYPES.get(entry.dtype.name) is not type(value):
        return None
    return Placement((), entry.dtype, WEAK_JAX)


def spans_hosts(leaf: Any) -> bool:
    """Whether `leaf` is a JAX array that has devices of other processes."""
    jax: Any = sys.modules.get("jax")
    is_array = isinstance(leaf, getattr(jax, "Array", ())) and not isinstance(leaf, jax.core.Tracer)
    return is_array and not leaf.sharding.is_fully_addressable


def is_dtensor(leaf: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and type(leaf) is module.DTensor


def template_framework_of(leaf: Any) -> Framework | None:
    """Like `framework_of`, but `leaf` may also be an abstract tensor."""
    if isinstance(leaf, getattr(sys.modules.get("jax"), "ShapeDtypeStruct", ())):
        return framework_for("jax")
    return framework_of(leaf)


def framework_of(leaf: Any) -> Framework | None:
    """The framework that `leaf` is a tensor of, if any."""
    if isinstance(leaf, np.ndarray):
        return framework_for("numpy")
    for name, class_name in (("torch", "Tensor"), ("jax", "Array")):
        if isinstance(leaf, getattr(sys.modules.get(name), class_name, ())):
            return framework_for(name)
    return None
