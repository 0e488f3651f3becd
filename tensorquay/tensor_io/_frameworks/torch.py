"""torch tensors: shared with NumPy on the CPU, and moved in pieces to and from other devices."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.utils import dlpack

from tensorquay.plugin_api._errors import InvalidArgumentError, UnimplementedError
from tensorquay.tensor_io._frameworks import (
    Described,
    Footprint,
    Placement,
    Ranges,
    dtensor,
    is_dtensor,
)
from tensorquay.tensor_io._frameworks import numpy as arrays
from tensorquay.tensor_io._frameworks.torch_devices import pin, using, wait_for
from tensorquay.tensor_io._model import dtypes, stand_ins
from tensorquay.tensor_io._model.host_memory import Pin, pinned_buffers
from tensorquay.tensor_io._model.index import Array, Entry, Packing
from tensorquay.tensor_io._model.outgoing import DeviceSource, OutgoingTensor

TAKES_WHOLE_ARRAYS = False
division = dtensor.division

_FLOAT4_PAIR = getattr(torch, "float4_e2m1fn_x2", None)
_TO_NUMPY = dtypes.DtypeTable(
    {getattr(torch, name): name for name in dtypes.BY_NAME if hasattr(torch, name)}
    | ({} if _FLOAT4_PAIR is None else {_FLOAT4_PAIR: "uint8"})
)
_to_torch = _TO_NUMPY.key_of


@cache
def _carrier(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A dtype of the same size that torch and NumPy can hand to each other."""
    is_numpys = dtype.type.__module__ == "numpy" and not stand_ins.is_stand_in(dtype)
    return dtype if is_numpys else np.dtype(f"int{8 * dtype.itemsize}")


def _as_array(tensor: Any) -> Array:
    dtype = _TO_NUMPY[tensor.dtype]
    carrier = _to_torch(_carrier(dtype))
    carried = tensor if carrier == tensor.dtype else tensor.view(carrier)
    # After `numpy()` a storage can never be resized, so we call it on an alias of the user's.
    array: Array = dlpack.from_dlpack(dlpack.to_dlpack(carried)).numpy()
    return array if array.dtype == dtype else array.view(dtype)


def _as_tensor(array: Array) -> Any:
    if (carrier := _carrier(array.dtype)) == array.dtype:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(carrier)).view(_to_torch(array.dtype))


def _is_on_host(device: Any) -> bool:
    return bool(device.type == "cpu")


def _pin_for(device: Any) -> Pin | None:
    """None unless memory can be pinned for the device. In tests, the CPU stands in for CUDA."""
    is_cuda = device.type in ("cpu", "cuda") and not _is_on_host(device)
    return partial(pin, device) if is_cuda else None


def _copy_out(tensor: Any, box: tuple[slice, ...], out: Array) -> None:
    with using(tensor.device):
        _as_tensor(out).view(tensor.dtype).copy_(tensor[(*box, ...)].resolve_conj().resolve_neg())


def _stage(tensor: Any, box: tuple[slice, ...]) -> Array:
    with using(tensor.device):
        return _as_array(tensor[(*box, ...)].cpu().resolve_conj().resolve_neg())


def _kind_of(tensor: Any) -> str:
    if not isinstance(tensor, torch.nn.Parameter):
        return "torch"
    return "torch.parameter" if tensor.requires_grad else "torch.frozen_parameter"


def _as_kind(tensor: Any, kind: str) -> Any:
    if kind == "torch":
        return tensor
    can_learn = tensor.is_floating_point() or tensor.is_complex()
    return torch.nn.Parameter(tensor, requires_grad=can_learn and kind == "torch.parameter")


def describe(name: str, tensor: Any) -> Described:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise TypeError(f"the tensor subclass {type(tensor).__name__} cannot be stored")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise TypeError("only dense tensors with data can be stored, not sparse, nested or meta")
    if tensor.dtype not in _TO_NUMPY or (tensor.dtype == _FLOAT4_PAIR and not tensor.dim()):
        raise TypeError(f"{tensor.dtype} cannot be stored")
    kind, tensor, shape = _kind_of(tensor), tensor.detach(), tuple(tensor.shape)
    lazy = tensor.is_conj(), tensor.is_neg()
    wait_for(tensor.device)
    address = tensor.data_ptr()  # 0 for every empty tensor, and for all on XLA and lazy devices.
    if not address and tensor.numel() and _is_on_host(tensor.device):
        raise TypeError("its storage has been freed, so it has no values")
    source: Any = partial(_stage, tensor)
    if _is_on_host(tensor.device) and not any(lazy):
        source = _as_array(tensor)
    elif pins := _pin_for(tensor.device):
        source = DeviceSource(_TO_NUMPY[tensor.dtype], shape, partial(_copy_out, tensor), pins)
    packing = Packing("F4", (*shape[:-1], 2 * shape[-1])) if tensor.dtype == _FLOAT4_PAIR else None
    outgoing = OutgoingTensor(name, _TO_NUMPY[tensor.dtype], shape, source, packing)
    memory = tensor.device, address, shape, tensor.stride(), tensor.dtype, lazy
    return Described(outgoing, kind, memory if address and tensor.numel() else None)


class _DeviceDestination:
    """Takes each box as it arrives, so the host holds only the planner's scratch memory."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        wait_for(tensor.device)
        if pins := _pin_for(tensor.device):
            pinned_buffers.serve(self, pins)

    def footprint(self) -> Footprint:
        tensor, itemsize = self.tensor, self.tensor.element_size()
        strides = tuple(step * itemsize for step in tensor.stride())
        return Footprint(tensor.device, tensor.data_ptr(), tuple(tensor.shape), strides, itemsize)

    def __getitem__(self, box: Any) -> Array:
        return _stage(self.tensor, box[:-1]).copy()  # The box ends in an ellipsis.

    def __setitem__(self, box: Any, values: Array) -> None:
        dtype = _TO_NUMPY[self.tensor.dtype]
        staged = _as_tensor(np.require(values, dtype, ["C", "A", "W"]))
        with using(self.tensor.device), torch.inference_mode(self.tensor.is_inference()):
            target = self.tensor[box].copy_(staged.view(self.tensor.dtype))
            if not target.is_contiguous():  # A kernel that torch does not wait for scatters these.
                wait_for(target.device)


def destination(tensor: Any) -> Any:
    if tensor.is_conj() or tensor.is_neg():
        raise TypeError("it is a conjugate or negative view")
    if not tensor.is_inference():  # Autograd must notice this in-place change.
        torch.autograd.graph.increment_version(tensor)
    if _is_on_host(tensor.device):
        return arrays.destination(_as_array(tensor.detach()))
    return _DeviceDestination(tensor.detach())


def placement(leaf: Any) -> Placement:
    is_plain = type(leaf) in (torch.Tensor, torch.nn.Parameter)
    if not is_plain and not is_dtensor(leaf):
        raise TypeError(f"the tensor subclass {type(leaf).__name__} cannot be made")
    if leaf.layout != torch.strided or leaf.is_nested:
        raise TypeError("only dense tensors can be made, not sparse or nested ones")
    if leaf.dtype not in _TO_NUMPY:
        raise TypeError(f"no stored tensor is {leaf.dtype}")
    shape, device = tuple(leaf.shape), None if leaf.is_meta else leaf.device
    if not is_plain:
        mesh, placements = leaf.device_mesh, tuple(leaf.placements)
        dtensor.held_rows(shape, mesh, placements)  # This refuses unknown placements.
        device = dtensor.Distribution(mesh, placements, device or mesh.device_type)
    return Placement(shape, _TO_NUMPY[leaf.dtype], _kind_of(leaf), device)


def resolve_device(device: Any) -> Any:
    if device is None:
        return None
    if isinstance(device, dtensor.Distribution):
        return device._replace(device=resolve_device(device.device))
    try:
        resolved = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as cause:
        reason = str(cause).partition("\n")[0][:200]
        raise InvalidArgumentError(f"torch cannot use the device {device!r}: {reason}") from cause
    return None if _is_on_host(resolved) else resolved


def allocate(entry: Entry, dtype: np.dtype[Any], device: Any) -> Any:
    if _to_torch(dtype) is None:
        raise UnimplementedError(
            f"torch has no dtype for tensor {entry.name!r} ({stand_ins.shown(dtype)}); "
            "use framework='numpy'"
        )
    if isinstance(device, dtensor.Distribution):
        device = device.device
    if device is None:
        return np.empty(entry.shape, dtype)
    with using(device):
        return _DeviceDestination(torch.empty(entry.shape, dtype=_to_torch(dtype), device=device))


def finish(entry: Entry, filled: Any, kind: str, device: Any) -> Any:
    tensor = filled.tensor if isinstance(filled, _DeviceDestination) else _as_tensor(filled)
    packing = entry.packing
    if packing and packing.name == "F4" and _FLOAT4_PAIR and packing.shape[-1] % 2 == 0:
        tensor = tensor.view(_FLOAT4_PAIR)
    return _as_kind(tensor, kind)


def local_boxes(entry: Entry, device: Any) -> list[Ranges] | None:
    if not isinstance(device, dtensor.Distribution):
        return None
    axes = dtensor.held_rows(entry.shape, device.mesh, device.placements)
    return [] if axes is None else list(dtensor.places(axes))


def join(entry: Entry, filled: Mapping[Ranges, Any], kind: str, device: Any) -> Any:
    mesh, placements, where = device
    axes = dtensor.held_rows(entry.shape, mesh, placements)
    parts = {box: finish(entry, values, "torch", where) for box, values in filled.items()}
    if len(parts) == 1:
        (local,) = parts.values()
    else:
        shape = (0,) if axes is None else dtensor.local_shape(axes)
        with using(where := where or torch.device("cpu")):
            local = torch.empty(shape, dtype=_to_torch(entry.dtype), device=where)
            for box, part in parts.items():
                local[dtensor.places(axes or [])[box]] = part
            wait_for(where)
    whole = torch.empty(entry.shape, device="meta")
    tensor = torch.distributed.tensor.DTensor.from_local(
        local, mesh, placements, run_check=False, shape=whole.shape, stride=whole.stride()
    )
    return _as_kind(tensor, kind)
