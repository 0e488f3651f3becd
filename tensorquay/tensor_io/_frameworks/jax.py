"""JAX arrays: shared with NumPy on the CPU, and staged in pieces from other devices."""

import math
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache, partial
from types import FunctionType, ModuleType
from typing import Any

import jax
import jax.experimental
import numpy as np

from tensorquay.plugin_api._errors import (
    InvalidArgumentError,
    ResourceExhaustedError,
    UnimplementedError,
)
from tensorquay.tensor_io._frameworks import WEAK_JAX, Described, Division, Placement, Ranges, Teams
from tensorquay.tensor_io._model import dtypes, stand_ins
from tensorquay.tensor_io._model.index import Array, Entry, Shape
from tensorquay.tensor_io._model.outgoing import OutgoingTensor, view_of

TAKES_WHOLE_ARRAYS = True

_ALIGNMENT = 64  # XLA adopts host memory only at this alignment, and copies it otherwise.
_PACKAGES = ("jax", "flax")  # Importable packages, not formats.
# JAX renamed the first in 0.8 and the second in 0.7. Before 0.5 it has no mesh to leave.
_enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64
_set_mesh = getattr(jax, "set_mesh", getattr(jax.sharding, "use_mesh", nullcontext))


class DeviceMemoryError(ResourceExhaustedError, jax.errors.JaxRuntimeError):  # type: ignore[misc]
    """It keeps JAX's class and message, since programs look for those to retry with less."""


def _stage(tensor: Any, box: tuple[slice, ...]) -> Array:
    """Copies from each device in turn: on an explicit mesh, JAX cannot slice across devices."""
    wanted = [range(size)[cut] for size, cut in zip(tensor.shape, box, strict=False)]
    wanted += map(range, tensor.shape[len(box) :])
    staged = np.empty(tuple(map(len, wanted)), tensor.dtype)
    for shard in tensor.addressable_shards:
        source, target = [], []
        for size, cut, want in zip(tensor.shape, shard.index, wanted, strict=True):
            held = range(size)[cut]
            start, stop = max(want.start, held.start), min(want.stop, held.stop)
            source.append(slice(start - held.start, stop - held.start))
            target.append(slice(start - want.start, stop - want.start))
        if shard.replica_id == 0 and all(cut.start < cut.stop for cut in target):
            # The caller may be inside a mesh, where JAX refuses an array of only one device.
            with _transferring(), _set_mesh(jax.sharding.Mesh([shard.device], "device")):
                view_of(staged, target)[...] = np.asarray(shard.data[tuple(source)])
    return stand_ins.hidden(staged)


def _require_values(tensor: Any) -> None:
    if isinstance(tensor, jax.core.Tracer) or tensor.is_deleted():
        raise TypeError("the array is traced or deleted, as by donation, so it has no values")
    _require_reduced(tensor.sharding)


def _require_reduced(sharding: Any) -> None:
    if getattr(getattr(sharding, "spec", None), "unreduced", None):
        raise TypeError("it has unreduced axes, so no device holds its values; reshard it first")


def describe(name: str, tensor: Any) -> Described:
    if not isinstance(tensor.dtype, np.dtype):
        raise TypeError("a typed PRNG key has no elements of its own; use jax.random.key_data(key)")
    _require_values(tensor)
    if not tensor.is_fully_addressable:
        raise TypeError("it has devices of other hosts, so it cannot be a Shard's piece")
    is_shared = [device.platform for device in tensor.devices()] == ["cpu"]
    source = stand_ins.hidden(np.asarray(tensor)) if is_shared else partial(_stage, tensor)
    outgoing = OutgoingTensor(name, stand_ins.hidden_dtype(tensor.dtype), tensor.shape, source)
    return Described(outgoing, "jax", id(tensor) if tensor.size else None)


def division(tensor: Any) -> Division:
    """Each box of this host's devices, once, with no communication."""
    _require_values(tensor)
    shape, boxes = tuple(tensor.shape), dict[Shape, Any]()
    for shard in tensor.addressable_shards:
        boxes.setdefault(tuple(rows.start for rows in _ranges(shard.index, shape)), shard.data)
    if not boxes or not tensor.size:
        with _transferring():
            return Division(shape, jax.device_put(np.empty(0, tensor.dtype)), [])
    return Division(shape, next(iter(boxes.values())), list(boxes.items()))


def destination(tensor: Any) -> Any:
    raise TypeError("JAX arrays cannot be changed in place")


def placement(leaf: Any) -> Placement:
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError("the array is traced, so it is on no device")
    # An array that is on a device only by default must stay free to join arrays on others.
    sharding = leaf.sharding if getattr(leaf, "committed", True) else None
    _require_reduced(sharding)
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        sharding = _on_current_mesh(sharding)
    if sharding is not None:
        try:
            sharding.shard_shape(leaf.shape)
        except (ValueError, AssertionError, IndexError):
            raise TypeError(f"its shape {leaf.shape} cannot be divided by {sharding}") from None
    if not isinstance(leaf.dtype, np.dtype):
        raise TypeError(f"no stored tensor is {leaf.dtype}")
    kind = WEAK_JAX if leaf.weak_type else "jax"
    return Placement(tuple(leaf.shape), stand_ins.hidden_dtype(leaf.dtype), kind, sharding)


def _on_current_mesh(sharding: Any) -> Any:
    """`eval_shape` gives shardings whose mesh has the names and sizes of axes, but no devices."""
    mesh = getattr(jax.sharding, "get_mesh", lambda: None)()
    if mesh is not None and not mesh.empty and mesh.shape_tuple == sharding.mesh.shape_tuple:
        return jax.sharding.NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind)
    if any(sharding.spec):
        raise TypeError(
            f"its sharding is over {sharding.mesh}, which has no devices; load inside "
            "`with jax.set_mesh(mesh)`, or give it a sharding over a real mesh"
        )
    return None


def resolve_device(device: Any) -> Any:
    if device is None or isinstance(device, jax.Device | jax.sharding.Sharding):
        return device
    platform, _, number = str(device).partition(":")
    try:
        return jax.devices(platform)[int(number or 0)]
    except (RuntimeError, ValueError, IndexError) as cause:
        raise InvalidArgumentError(f"JAX cannot use the device {device!r}: {cause}") from cause


def allocate(entry: Entry, dtype: np.dtype[Any], device: Any) -> Array:
    name = stand_ins.name_of(dtype)
    # JAX names the 6-bit floats, but cannot make arrays of them.
    is_narrow = name in dtypes.NARROW and not name.startswith("float6")
    if not (name in dtypes.BY_NAME or is_narrow) or not hasattr(jax.numpy, name):
        raise UnimplementedError(
            f"JAX {jax.__version__} has no dtype for tensor {entry.name!r} ({name}); "
            "use framework='numpy'"
        )
    return _aligned(entry.shape, dtype)


def _aligned(shape: Shape, dtype: np.dtype[Any]) -> Array:
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory.data, -memory.ctypes.data % _ALIGNMENT)


def finish(entry: Entry, filled: Array, kind: str, device: Any) -> Any:
    values = stand_ins.real(filled)
    with _placing(entry, device):
        return _as_kind(jax.device_put(values, device, may_alias=True).block_until_ready(), kind)


def local_boxes(entry: Entry, device: Any) -> list[Ranges] | None:
    if not isinstance(device, jax.sharding.Sharding) or device.is_fully_addressable:
        return None
    with _placing(entry, device):
        indices = device.addressable_devices_indices_map(entry.shape).values()
    # Devices that divide the same rows would each fetch those rows, if their boxes stayed apart.
    return _merged({_ranges(index, entry.shape) for index in indices}, len(entry.shape))


def boxes_by_rank(entry: Entry, device: Any, rank: int, size: int) -> list[list[Ranges]] | None:
    is_own = all(it.process_index == rank for it in device.addressable_devices)
    if not is_own or (rank, size) != (jax.process_index(), jax.process_count()):
        return None
    boxes: list[set[Ranges]] = [set() for _ in range(size)]
    for it, index in device.devices_indices_map(entry.shape).items():
        boxes[it.process_index].add(_ranges(index, entry.shape))
    # Sort them, since a set's order may differ between processes.
    return [sorted(_merged(own, len(entry.shape)), key=repr) for own in boxes]


def all_to_all(
    teams: Teams, nbytes: int, agree: Callable[[bytes], bool]
) -> Callable[[Array], None] | None:
    """Transposes senders and receivers. One shape serves for all tensors, so it compiles once."""
    size, count, spec = len(teams[0]), jax.local_device_count(), jax.sharding.PartitionSpec
    width = -(-nbytes // (size * count * _ALIGNMENT)) * _ALIGNMENT
    shape = (len(teams), size, count, size, width)
    # Each device's part of it is contiguous and aligned, so a CPU takes it without a copy.
    own = _aligned((1, 1, *shape[2:]), np.dtype(np.uint8))
    own[...] = 0  # The padding travels too.

    def swap(slots: Array) -> None:
        for at in range(0, slots.shape[1], count * width):
            parts = [slots[:, at + n * width : at + (n + 1) * width] for n in range(count)]
            for staged, part in zip(own[0, 0], parts, strict=True):
                staged[:, : part.shape[1]] = part
            with _transferring(), _set_mesh(mesh):
                sent = jax.make_array_from_process_local_data(by_sender, own, shape)
                for shard in transpose(sent).block_until_ready().addressable_shards:
                    part = parts[shard.index[2].start or 0]
                    part[...] = np.asarray(shard.data)[0, :, 0, 0, : part.shape[1]]

    if not agree(b"" if _has_other_users() else b"alone"):
        return None
    # Hosts may have unequal numbers of devices, or no collectives, or none that reach the others.
    transpose: Any = None
    with suppress(RuntimeError, ValueError):
        devices = np.array([[jax.local_devices(rank) for rank in team] for team in teams])
        mesh = jax.sharding.Mesh(devices, ("team", "member", "device"))
        by_sender = jax.sharding.NamedSharding(mesh, spec("team", "member", "device"))
        by_receiver = jax.sharding.NamedSharding(mesh, spec("team", None, "device", "member"))
        transpose = _compiled_copy(shape, by_sender, by_receiver)
    if not agree(b"compiled" if transpose else b""):
        return None
    outcome = b""
    with suppress(RuntimeError, ValueError):
        swap(np.zeros((size, 1), np.uint8))
        outcome = b"works"
    return swap if agree(outcome) else None


@lru_cache(16)
def _compiled_copy(shape: Shape, source: Any, target: Any) -> Any:
    with _transferring(), _set_mesh(source.mesh):
        abstract = jax.ShapeDtypeStruct(shape, np.uint8, sharding=source)
        return jax.jit(lambda it: it, out_shardings=target).lower(abstract).compile()


def _has_other_users() -> bool:
    """Whether another thread of the program is in code that imports JAX or Flax.

    Hosts could start its collectives and ours in different orders, and then wait for ever.
    """
    ours = {it.ident for it in threading.enumerate() if it.name.startswith("tensorquay-")}
    names = set()
    for ident, top in sys._current_frames().items():
        if ident != threading.get_ident() and ident not in ours:
            for frame, _ in traceback.walk_stack(top):
                values = list(frame.f_globals.values())
                names |= {it.__name__ for it in values if type(it) is ModuleType}
                names |= {it.__module__ for it in values if type(it) is FunctionType}
    return any(str(name).partition(".")[0] in _PACKAGES for name in names)


def join(entry: Entry, filled: Mapping[Ranges, Array], kind: str, device: Any) -> Any:
    def values_at(index: tuple[slice, ...]) -> Array:
        wanted = _ranges(index, entry.shape)
        for box, values in filled.items():
            axes = list(zip(wanted, box, strict=True))
            if all(held.start <= it.start and it.stop <= held.stop for it, held in axes):
                cuts = (slice(it.start - held.start, it.stop - held.start) for it, held in axes)
                return stand_ins.real(view_of(values, cuts))
        raise AssertionError(index)

    # Only recent JAX has this argument, and only it lets a process hold no part of an array.
    dtype = {} if filled else {"dtype": stand_ins.real_dtype(entry.dtype)}
    with _placing(entry, device):  # `device_put` would compare values with the other processes.
        array = jax.make_array_from_callback(entry.shape, device, values_at, **dtype)
    return _as_kind(array.block_until_ready(), kind)


def _ranges(index: tuple[slice, ...], shape: Shape) -> Ranges:
    return tuple(range(size)[cut] for size, cut in zip(shape, index, strict=True))


def _merged(boxes: Iterable[Ranges], axes: int) -> list[Ranges]:
    """Joins the boxes that lie side by side."""
    for axis in reversed(range(axes)):
        lines: dict[Ranges, list[range]] = {}
        for box in sorted(boxes, key=lambda box: box[axis].start):
            line = lines.setdefault(box[:axis] + box[axis + 1 :], [])
            joins = line and line[-1].stop == box[axis].start
            line.append(range(line.pop().start, box[axis].stop) if joins else box[axis])
        boxes = [(*rest[:axis], it, *rest[axis:]) for rest, line in lines.items() for it in line]
    return list(boxes)


def _as_kind(array: Any, kind: str) -> Any:
    if kind != WEAK_JAX:
        return array
    # Use the private constructor, since every public way computes, on all hosts at once.
    parts = [shard.data for shard in array.addressable_shards]
    return type(array)(array.aval.update(weak_type=True), array.sharding, parts, array.committed)


@contextmanager
def _transferring() -> Iterator[None]:
    """Otherwise JAX would narrow 64-bit values without a word, and a guard would refuse a copy."""
    try:
        with _enable_x64(True), jax.transfer_guard("allow"):
            yield
    except (RuntimeError, ValueError) as cause:
        if str(cause).startswith("RESOURCE_EXHAUSTED"):
            raise DeviceMemoryError(str(cause)) from cause
        raise


@contextmanager
def _placing(entry: Entry, device: Any) -> Iterator[None]:
    try:
        with _transferring():
            yield
    except (ValueError, AssertionError, IndexError) as cause:
        raise InvalidArgumentError(
            f"JAX cannot put tensor {entry.name!r} of shape {entry.shape} on {device}; "
            "choose the tensors that fit it with names=, or give each its own with like="
        ) from cause
