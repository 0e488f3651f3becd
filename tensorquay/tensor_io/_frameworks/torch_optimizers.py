"""torch optimizers as the targets of a load. Their state is made like their parameters."""

import gc
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from tensorquay.tensor_io._frameworks import torch as tensors
from tensorquay.tensor_io._frameworks.stateful import Targets
from tensorquay.tensor_io._frameworks.torch_meta import MetaTensors, few, is_distributed, tie_of
from tensorquay.tensor_io._model.dtypes import is_floating
from tensorquay.tensor_io._model.index import Entry
from tensorquay.tensor_io._model.tree import children_of, tensor_refs

_hooked: weakref.WeakSet[Any] = weakref.WeakSet()


class OptimizerTarget:
    """Pairs parameters with stored ones by name if both sides have names, and else by position."""

    def __init__(
        self,
        name: str,
        optimizer: Any,
        targets: Targets,
        meta: MetaTensors,
        parameter_names: Mapping[int, str],
    ) -> None:
        self._name, self._optimizer, self._targets, self._meta = name, optimizer, targets, meta
        self._keys: list[list[Any]] = []
        stored = targets.claim(name, "torch", "cpu")  # torch moves each tensor to its place.
        if not targets.has(name):
            return
        if any(it.is_meta and tie_of(it) not in meta.made for it in _parameters(optimizer)):
            targets.refuse(name, "its parameters are on the meta device; pass the module too")
            return
        problems = list(_group_problems(optimizer, stored))
        for at, group in enumerate(() if problems else optimizer.param_groups):
            saved = stored["param_groups"][at]
            names = [parameter_names.get(id(it)) for it in group["params"]]
            is_named = set(names) == set(saved["params"])
            if not is_named and (strays := [it for it in names if it and it in stored["state"]]):
                problems.append(f"its group {at} has {few(strays)} and is not the stored group")
            self._keys.append(names if is_named else saved["params"])
            for parameter, key in zip(group["params"], self._keys[-1], strict=True):
                problems += self._match_state(parameter, stored["state"].get(key))
            for key, setting in group.items():  # A learning rate may be a tensor on a device.
                if isinstance(setting, torch.Tensor) and targets.entry(saved.get(key)):
                    targets.add_tensor(saved[key].name, torch.empty_like(setting), casts=True)
        problems = problems or list(_stray_problems(stored))
        for problem in problems:  # Half of an optimizer's state is of no use.
            targets.mismatch(name, problem)

    def _match_state(self, parameter: Any, stored: Any) -> Iterator[str]:
        optimizer, targets = self._optimizer, self._targets
        held, items = optimizer.state.get(parameter, {}), (children_of(stored) or {}).items()
        for key, node in ((key, ref) for key, item in items for ref in tensor_refs(item)):
            if (entry := targets.entry(node)) is None or key == "step":
                continue
            like = held.get(key)
            if not isinstance(like, torch.Tensor) or like.is_meta:
                like = self._meta.real(parameter)
            is_cast = targets.dtype is not None and is_floating(entry.dtype)
            dtype = tensors._to_torch(targets.dtype if is_cast else entry.dtype)
            if entry.shape == tuple(like.shape):
                if like is not held.get(key) or like.dtype != dtype:
                    like = torch.empty_like(like, dtype=dtype)
                targets.add_tensor(node.name, like, casts=True)
            elif entry.shape and (like is held.get(key) or _is_unlike(optimizer, entry, like)):
                yield f"{node.name!r} has the shape {entry.shape}, and not {tuple(like.shape)}"
            elif entry.shape and is_distributed(like):
                yield (
                    f"{node.name!r} is not of its parameter's shape, so its sharding is unknown; "
                    "take one step with this optimizer before loading into it"
                )

    def commit(self, loaded: Callable[[str], Any]) -> bool:
        replaced = self._meta.replaced
        for group in self._optimizer.param_groups if replaced else ():
            group["params"][:] = [replaced.get(id(it), (it, it))[1] for it in group["params"]]
        try:
            state = loaded(self._name)
        except KeyError:
            return False
        groups = zip(state["param_groups"], self._keys, strict=True)
        paired = [{**group, "params": keys} for group, keys in groups]
        self._optimizer.load_state_dict({**state, "param_groups": paired})
        return True


def are_sharded(stored: Any) -> set[bool]:
    """A fresh state dict says nothing of its parameters, so this looks for whose it may be."""
    return {any(map(is_distributed, _parameters(it))) for it in _fitting(stored) if not it.state}


def add_hooks(stored: Any) -> bool:
    sharded = [it for it in _fitting(stored) if any(map(is_distributed, _parameters(it)))]
    for optimizer in filter(_is_elementwise, sharded):
        if optimizer not in _hooked:
            optimizer.register_load_state_dict_pre_hook(_with_sharded_state)
            _hooked.add(optimizer)
    return bool(sharded) and all(map(_is_elementwise, sharded))


def _with_sharded_state(optimizer: Any, given: Any) -> Any:
    """Cuts this rank's part out of each whole tensor, with no communication."""
    from torch.distributed.tensor import distribute_tensor

    def cut(value: Any, parameter: Any) -> Any:
        is_whole = isinstance(value, torch.Tensor) and not is_distributed(value)
        if not (is_whole and value.ndim and value.shape == parameter.shape):
            return value
        mesh, placements = parameter.device_mesh, parameter.placements
        # The part may be a view, which would keep the whole tensor alive.
        return distribute_tensor(value, mesh, placements, src_data_rank=None).clone()

    state = dict(given["state"])
    keys = (key for group in given["param_groups"] for key in group["params"])
    for key, parameter in zip(keys, _parameters(optimizer), strict=False):
        if key in state and is_distributed(parameter):
            state[key] = {name: cut(value, parameter) for name, value in state[key].items()}
    return {**given, "state": state}


def _fitting(stored: Any) -> list[Any]:
    """The optimizers of this process that could take `stored`."""
    if not torch.distributed.is_initialized():
        return []
    optimizers = (it for it in gc.get_objects() if issubclass(type(it), torch.optim.Optimizer))
    # A wrapper lacks these, since it does not call `Optimizer.__init__`.
    own = (it for it in optimizers if {"param_groups", "defaults"} <= vars(it).keys())
    return [it for it in own if not any(_group_problems(it, stored))]


def _parameters(optimizer: Any) -> Iterator[Any]:
    return (it for group in optimizer.param_groups for it in group["params"])


def _group_problems(optimizer: Any, stored: Any) -> Iterator[str]:
    match stored:
        case {"state": dict(), "param_groups": [*groups]} if all(map(_is_group, groups)):
            have, saved = (
                [len(g["params"]) for g in it] for it in (optimizer.param_groups, groups)
            )
        case _:
            yield "what is stored is not the state of an optimizer"
            return
    if have != saved:
        yield f"its groups have {have} parameters, and the stored ones {saved}"
    # New releases of torch add switches, and give them defaults when they load an old state.
    settings = [key for key, it in optimizer.defaults.items() if type(it) in (int, float, tuple)]
    if lacking := [key for key in settings if any(key not in group for group in groups)]:
        yield f"the stored state has no {few(lacking)}, so another kind of optimizer saved it"


def _stray_problems(stored: Any) -> Iterator[str]:
    """torch would put aside a state whose key is in no group, and start its parameter afresh."""
    listed, state = {it for g in stored["param_groups"] for it in g["params"]}, stored["state"]
    strays = [key for key, it in state.items() if key not in listed and children_of(it)]
    if strays and listed - state.keys():
        yield f"no stored group lists {few(strays)}; rename= must leave these keys as they are"


def _is_group(group: Any) -> bool:
    keys = group.get("params") if isinstance(group, dict) else None
    return isinstance(keys, list | tuple) and all(isinstance(key, int | str) for key in keys)


def _is_unlike(optimizer: Any, entry: Entry, parameter: Any) -> bool:
    """Whether a state tensor cannot be this parameter's. Only torch's own optimizers are known."""
    if isinstance(optimizer, torch.optim.Adafactor):  # It keeps sums of rows and of columns.
        sizes = zip(entry.shape, parameter.shape, strict=False)
        return len(entry.shape) != parameter.ndim or any(n not in (1, of) for n, of in sizes)
    return _is_elementwise(optimizer)


def _is_elementwise(optimizer: Any) -> bool:
    """Whether each state tensor is known to be a scalar, or else made like its parameter."""
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    return is_torchs and not isinstance(optimizer, torch.optim.LBFGS | torch.optim.Adafactor)
