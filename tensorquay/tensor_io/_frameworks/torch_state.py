"""torch modules and optimizers as the targets of a load.

Their tensors are filled in place, and then passed to `load_state_dict`. That copies nothing which
is in place already, but it runs the hooks, and reaches what `state_dict` gives only a copy of.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch

from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._errors import FailedPreconditionError
from tensorquay.tensor_io._frameworks.stateful import Commit, Targets
from tensorquay.tensor_io._frameworks.torch_meta import MetaTensors, few, own_tensors, tie_of
from tensorquay.tensor_io._frameworks.torch_optimizers import OptimizerTarget
from tensorquay.tensor_io._model.tree import MODULE_VERSIONS

_EXTRA_STATE = "_extra_state"
_COMPILED = "_orig_mod"
_NOT_TAKEN_BACK = (
    "state_dict() gives a copy, which load_state_dict() does not take back; "
    "pass into=dict(module.named_parameters()) with rename="
)


def match(
    objects: Sequence[tuple[str, Any]], targets: Targets
) -> tuple[list[tuple[str, Commit]], list[tuple[str, Any]]]:
    """Also gives the objects that are neither modules nor optimizers."""
    meta = MetaTensors(targets)
    # Modules go first, since an optimizer's state follows the device of its parameters.
    modules = [_Module(*it, targets, meta) for it in objects if isinstance(it[1], torch.nn.Module)]
    names = {key: name for module in modules for key, name in module.parameter_names.items()}
    commits: list[tuple[str, Commit]] = [(module.name, module.commit) for module in modules]
    others = []
    for name, found in objects:
        if isinstance(found, torch.optim.Optimizer):
            commits.append((name, OptimizerTarget(name, found, targets, meta, names).commit))
        elif not isinstance(found, torch.nn.Module):
            others.append((name, found))
    return commits, others


def _storage(tie: Hashable) -> Hashable:
    return tie[0] if isinstance(tie, tuple) else tie


class _Module:
    def __init__(self, name: str, module: Any, targets: Targets, meta: MetaTensors) -> None:
        self.name, self._module, self._meta = name, module, meta
        state = module.state_dict()  # This comes first, since it makes FSDP reshard.
        self._versions = getattr(state, MODULE_VERSIONS, None)
        prefix = f"{name}/" if name else ""
        namings = _namings(module)
        choices = ({key: prefix + naming(key) for key in state} for naming in namings)
        self._names = max(choices, key=lambda names: sum(map(targets.has, names.values())))
        self.parameter_names: dict[int, str] = {}
        own = dict(own_tensors(module))
        by_storage = {_storage(tie_of(tensor)): tensor for tensor in own.values()}
        by_tie = {tie_of(tensor): tensor for tensor in module.parameters()}
        self._in_place: set[str] = set()
        self._meta_ties: dict[str, Hashable] = {}
        has_load_hooks = cache(partial(_has_load_hooks, module))
        targets.claim_container(name)
        for key, tensor in state.items():
            stored_name = self._names[key]
            is_extra = key.rpartition(".")[2] == _EXTRA_STATE
            if is_extra or not isinstance(tensor, torch.Tensor) or _is_lazy(tensor):
                targets.claim(stored_name, "torch")
                continue
            tie = tie_of(tensor)
            viewed = by_storage.get(_storage(tie))
            owner = own.get(key, viewed)
            # Wrappers such as activation checkpointing's name it otherwise in named_parameters.
            self.parameter_names.setdefault(id(own.get(key, by_tie.get(tie))), namings[-1](key))
            if viewed is not None:
                self._in_place.add(key)
            elif owner is not None:  # The copies of a tied tensor are tied too.
                tie = tie_of(owner), tensor.shape
            elif not has_load_hooks():
                targets.refuse(stored_name, _NOT_TAKEN_BACK)
            if tensor.is_meta:
                if owner is None or not owner.is_meta:
                    targets.refuse(stored_name, "it is on the meta device, but is no parameter")
                    continue
                meta.real(owner)
                self._meta_ties[key] = tie_of(owner)
                if tie != tie_of(owner):
                    self._in_place.discard(key)
            targets.add_tensor(stored_name, meta.real(tensor), tie=tie, casts=True)

    def commit(self, loaded: Callable[[str], Any]) -> bool:
        module, state = self._module, OrderedDict[str, Any]()
        for key, name in self._names.items():
            with suppress(KeyError):
                state[key] = loaded(name)
        if self._versions is not None:
            setattr(state, MODULE_VERSIONS, self._versions)
        if self._meta_ties:
            self._meta.compute_buffers(module, set(self._meta_ties.values()))
        self._meta.assign(module, {tie for key, tie in self._meta_ties.items() if key in state})
        takes = inspect.signature(module.load_state_dict).parameters.values()
        is_lenient = any(it.name == "strict" or it.kind is it.VAR_KEYWORD for it in takes)
        with torch.inference_mode(any(map(_is_inference, module.parameters()))):
            result = module.load_state_dict(state, **({"strict": False} if is_lenient else {}))
        ignored = getattr(result, "unexpected_keys", ())
        if lost := [key for key in ignored if key not in self._in_place]:
            raise FailedPreconditionError(
                f"{few(lost)} stay unfilled: {_NOT_TAKEN_BACK}",
                payload={"tensors": lost},
            )
        if self._meta_ties and (left := [key for key, it in own_tensors(module) if it.is_meta]):
            warnings.warn(
                f"{few(left)} stay on the meta device, since they were not loaded. No checkpoint "
                "has the buffers that are not persistent: give them values before using the "
                "module, or build it under accelerate.init_empty_weights()",
                stacklevel=2,
            )
        return bool(state)


def _has_load_hooks(module: Any) -> bool:
    """Without any, `load_state_dict` takes only the names of parameters and buffers."""
    return type(module).load_state_dict is not torch.nn.Module.load_state_dict or any(
        type(part)._load_from_state_dict is not torch.nn.Module._load_from_state_dict
        or getattr(part, "_load_state_dict_pre_hooks", True)  # No public call lists them.
        for part in module.modules()
    )


def _is_lazy(tensor: Any) -> bool:
    return bool(torch.nn.parameter.is_lazy(tensor))


def _is_inference(tensor: Any) -> bool:
    return not _is_lazy(tensor) and bool(tensor.is_inference())


def _namings(module: Any) -> list[Callable[[str], str]]:
    """A key as it is, and then without what DDP, torch.compile or both have put in it."""
    parallel = torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel
    by_ddp, by_compile = set(), set()
    for path, part in module.named_modules(remove_duplicate=False):
        if isinstance(part, parallel):
            by_ddp.add(f"{path}.module".removeprefix("."))
        elif path.rpartition(".")[2] == _COMPILED:
            by_compile.add(path)

    def without(wrappers: frozenset[str]) -> Callable[[str], str]:
        def rename(key: str) -> str:
            parts = key.split(".")
            kept = (it for n, it in enumerate(parts, 1) if ".".join(parts[:n]) not in wrappers)
            return ".".join(kept)

        return rename if wrappers else str

    choices = ((), by_ddp, by_compile, by_ddp | by_compile)
    return list(map(without, dict.fromkeys(map(frozenset, choices))))
