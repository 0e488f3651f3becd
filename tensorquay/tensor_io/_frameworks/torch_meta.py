"""Finds which torch tensors are tied, and makes real ones for those on the meta device."""

import copy
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from operator import methodcaller
from typing import Any

import torch

from tensorquay.tensor_io._frameworks import torch as tensors
from tensorquay.tensor_io._frameworks.stateful import Targets

_MOST_NAMED = 8


def tie_of(tensor: Any) -> Hashable:
    local = _local(tensor)
    try:
        layout = local.storage_offset(), local.shape, local.stride(), local.dtype
        return local.untyped_storage(), tensor.shape, layout
    except (RuntimeError, ValueError):  # It is sparse, or a lazy module has not made it yet.
        return id(tensor)


def is_distributed(tensor: Any) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _local(tensor: Any) -> Any:
    return tensor.detach().to_local() if is_distributed(tensor) else tensor


def few(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(repr, names[:_MOST_NAMED])) + more


def own_tensors(module: Any, *, recurse: bool = True) -> list[tuple[str, Any]]:
    options = {"recurse": recurse, "remove_duplicate": False}
    return [*module.named_parameters(**options), *module.named_buffers(**options)]


class MetaTensors:
    """Makes a tensor for each one on the meta device. Modules get them only once all is read."""

    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        self.made: dict[Hashable, Any] = {}
        self.replaced: dict[int, tuple[Any, Any]] = {}
        """By id, each tensor that could not be changed in place, and what took its place."""

    def real(self, tensor: Any) -> Any:
        if not tensor.is_meta:
            return tensor
        if (tie := tie_of(tensor)) not in self.made:
            device, dtype = self._targets.device, self._targets.dtype
            if device is None and is_distributed(tensor):
                device = tensor.device_mesh.device_type
            is_cast = dtype is not None and tensor.is_floating_point()
            self.made[tie] = torch.empty_like(
                tensor.detach(),
                device=tensors.resolve_device(device) or "cpu",
                dtype=tensors._to_torch(dtype) if is_cast else None,
            )
        return self.made[tie]

    def compute_buffers(self, module: Any, saved: set[Hashable], initialize: Any = None) -> None:
        """Has a module compute the buffers that no checkpoint holds, such as rotary frequencies.

        Call it before `assign`, while a copy of the module costs nothing.
        """
        models = sys.modules.get("transformers.modeling_utils")
        if isinstance(module, getattr(models, "PreTrainedModel", ())):
            initialize = getattr(module, "_init_weights", None)  # from_pretrained calls this too.
        buffers = module.named_buffers(recurse=False, remove_duplicate=False)
        unsaved = {name: it for name, it in buffers if it.is_meta and tie_of(it) not in saved}
        if unsaved and all(it.is_meta for _, it in own_tensors(module)):
            device = tensors.resolve_device(self._targets.device) or "cpu"
            for way in filter(None, (methodcaller("reset_parameters"), initialize)):
                # A buffer is computed if it comes out the same whatever it held before.
                with torch.random.fork_rng(devices=()):
                    first = _initialized(module, way, unsaved, device, 0)
                    second = _initialized(module, way, unsaved, device, 1)
                for name in first.keys() & second.keys():
                    if torch.equal(first[name], second[name]):
                        setattr(module, name, first[name])
                        del unsaved[name]
        for child in module.children():
            self.compute_buffers(child, saved, initialize)

    def assign(self, module: Any, ties: set[Hashable]) -> None:
        """Keeps each parameter's identity if torch can, since an optimizer may hold it."""
        for part in module.modules():
            for name, old in own_tensors(part, recurse=False):
                if not old.is_meta or (tie := tie_of(old)) not in ties:
                    continue
                if id(old) not in self.replaced:
                    new = self.made[tie].detach().requires_grad_(old.requires_grad)
                    if isinstance(old, torch.nn.Parameter):
                        new = torch.nn.Parameter(new, old.requires_grad)
                    vars(new).update(vars(old))
                    with suppress(RuntimeError):  # An RNN, for one, has weak references to it.
                        torch.utils.swap_tensors(old, new)
                        continue
                    self.replaced[id(old)] = old, new
                setattr(part, name, self.replaced[id(old)][1])


def _initialized(
    module: Any,
    initialize: Callable[[Any], Any],
    buffers: Mapping[str, Any],
    device: Any,
    fill: int,
) -> dict[str, Any]:
    """What `initialize` makes of real buffers, in a copy of a module that is on the meta device."""
    try:
        trial = copy.deepcopy(module)
        for name, buffer in buffers.items():
            setattr(trial, name, torch.full_like(buffer, fill, device=device))
        with torch.no_grad(), torch.device(device):
            initialize(trial)
        return {name: it for name in buffers if not (it := getattr(trial, name)).is_meta}
    except Exception:  # It has no such method, or one that is for something else.
        return {}
