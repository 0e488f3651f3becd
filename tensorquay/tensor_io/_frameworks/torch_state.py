"""torch modules and optimizers as the targets of a load.

Their tensors are filled in place, and then passed to `load_state_dict`. That copies nothing which
is in place already, but it runs the hooks, and reaches what `state_dict` gives only a copy of.
"""

import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._errors import FailedPreconditionError
from tensorquay.tensor_io._frameworks import torch as tensors
from tensorquay.tensor_io._frameworks.stateful import Commit, Targets
from tensorquay.tensor_io._model.dtypes import is_floating
from tensorquay.tensor_io._model.index import Entry
from tensorquay.tensor_io._model.tree import MODULE_VERSIONS, children_of, tensor_refs

_EXTRA_STATE = "_extra_state"
_COMPILED = "_orig_mod"
_MOST_NAMED = 8


def match(
    objects: Sequence[tuple[str, Any]], targets: Targets
) -> tuple[list[Commit], list[tuple[str, Any]]]:
    """Also gives the objects that are neither modules nor optimizers."""
    meta = _MetaTensors(targets)
    # Modules go first, since an optimizer's state follows the device of its parameters.
    modules = [_Module(*it, targets, meta) for it in objects if isinstance(it[1], torch.nn.Module)]
    names = {key: name for module in modules for key, name in module.parameter_names.items()}
    commits: list[Commit] = [module.commit for module in modules]
    others = []
    for name, found in objects:
        if isinstance(found, torch.optim.Optimizer):
            commits.append(_Optimizer(name, found, targets, meta, names).commit)
        elif not isinstance(found, torch.nn.Module):
            others.append((name, found))
    return commits, others


def tie_of(tensor: Any) -> Hashable:
    local = _local(tensor)
    try:
        layout = local.storage_offset(), local.shape, local.stride(), local.dtype
        return local.untyped_storage(), tensor.shape, layout
    except (RuntimeError, ValueError):  # It is sparse, or a lazy module has not made it yet.
        return id(tensor)


def _is_distributed(tensor: Any) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _local(tensor: Any) -> Any:
    return tensor.detach().to_local() if _is_distributed(tensor) else tensor


def _storage(tie: Hashable) -> Hashable:
    return tie[0] if isinstance(tie, tuple) else tie


def _few(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(repr, names[:_MOST_NAMED])) + more


class _MetaTensors:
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
            if device is None and _is_distributed(tensor):
                device = tensor.device_mesh.device_type
            is_cast = dtype is not None and tensor.is_floating_point()
            self.made[tie] = torch.empty_like(
                tensor.detach(),
                device=tensors.resolve_device(device) or "cpu",
                dtype=tensors._to_torch(dtype) if is_cast else None,
            )
        return self.made[tie]

    def assign(self, module: Any, ties: set[Hashable]) -> None:
        """Keeps each parameter's identity if torch can, since an optimizer may hold it."""
        for part in module.modules():
            for name, old in _own_tensors(part, recurse=False):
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


def _own_tensors(module: Any, *, recurse: bool = True) -> list[tuple[str, Any]]:
    options = {"recurse": recurse, "remove_duplicate": False}
    return [*module.named_parameters(**options), *module.named_buffers(**options)]


class _Module:
    def __init__(self, name: str, module: Any, targets: Targets, meta: _MetaTensors) -> None:
        self._module, self._meta = module, meta
        state = module.state_dict()  # This comes first, since it makes FSDP reshard.
        self._versions = getattr(state, MODULE_VERSIONS, None)
        prefix = f"{name}/" if name else ""
        namings = _namings(module)
        choices = ({key: prefix + naming(key) for key in state} for naming in namings)
        self._names = max(choices, key=lambda names: sum(map(targets.has, names.values())))
        self.parameter_names = {id(it): namings[-1](key) for key, it in module.named_parameters()}
        own = dict(_own_tensors(module))
        by_storage = {_storage(tie_of(tensor)): tensor for tensor in own.values()}
        self._in_place: set[str] = set()
        self._meta_ties: dict[str, Hashable] = {}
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
            if viewed is not None:
                self._in_place.add(key)
            elif owner is not None:  # The copies of a tied tensor are tied too.
                tie = tie_of(owner), tensor.shape
            if tensor.is_meta:
                if owner is None or not owner.is_meta:
                    targets.refuse(stored_name, "it is on the meta device, but is no parameter")
                    continue
                meta.real(owner)
                self._meta_ties[key] = tie_of(owner)
                if tie != tie_of(owner):
                    self._in_place.discard(key)
            targets.add_tensor(stored_name, meta.real(tensor), tie=tie, casts=True)

    def commit(self, loaded: Callable[[str], Any]) -> None:
        module, state = self._module, OrderedDict[str, Any]()
        for key, name in self._names.items():
            with suppress(KeyError):
                state[key] = loaded(name)
        if self._versions is not None:
            setattr(state, MODULE_VERSIONS, self._versions)
        self._meta.assign(module, {tie for key, tie in self._meta_ties.items() if key in state})
        takes = inspect.signature(module.load_state_dict).parameters.values()
        is_lenient = any(it.name == "strict" or it.kind is it.VAR_KEYWORD for it in takes)
        with torch.inference_mode(any(map(_is_inference, module.parameters()))):
            result = module.load_state_dict(state, **({"strict": False} if is_lenient else {}))
        ignored = getattr(result, "unexpected_keys", ())
        if lost := [key for key in ignored if key not in self._in_place]:
            raise FailedPreconditionError(
                f"{type(module).__name__}.state_dict() gives copies of {_few(lost)}, and its "
                "load_state_dict() does not take them back, so they are unfilled; "
                "pass into=dict(module.named_parameters()) with rename=",
                payload={"tensors": lost},
            )
        if self._meta_ties and (left := [key for key, it in _own_tensors(module) if it.is_meta]):
            warnings.warn(
                f"{_few(left)} stay on the meta device, since they were not loaded. No checkpoint "
                "has the buffers that are not persistent: give them values before using the module",
                stacklevel=2,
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


class _Optimizer:
    """Pairs parameters with stored ones by name if both sides have names, and else by position."""

    def __init__(
        self,
        name: str,
        optimizer: Any,
        targets: Targets,
        meta: _MetaTensors,
        parameter_names: Mapping[int, str],
    ) -> None:
        self._name, self._optimizer, self._targets, self._meta = name, optimizer, targets, meta
        self._keys: list[list[Any]] = []
        stored = targets.claim(name, "torch", "cpu")  # torch moves each tensor to its place.
        if not targets.has(name):
            return
        parameters = (it for group in optimizer.param_groups for it in group["params"])
        if any(it.is_meta and tie_of(it) not in meta.made for it in parameters):
            targets.refuse(name, "its parameters are on the meta device; pass the module too")
            return
        problems = list(_group_problems(optimizer, stored))
        for at, group in enumerate(() if problems else optimizer.param_groups):
            saved = stored["param_groups"][at]
            names = [parameter_names.get(id(it)) for it in group["params"]]
            self._keys.append(names if set(names) == set(saved["params"]) else saved["params"])
            for parameter, key in zip(group["params"], self._keys[-1], strict=True):
                problems += self._match_state(parameter, stored["state"].get(key))
            for key, setting in group.items():  # A learning rate may be a tensor on a device.
                if isinstance(setting, torch.Tensor) and targets.entry(saved.get(key)):
                    targets.add_tensor(saved[key].name, torch.empty_like(setting), casts=True)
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
            elif entry.shape and _is_distributed(like):
                yield (
                    f"{node.name!r} is not of its parameter's shape, so its sharding is unknown; "
                    "take one step with this optimizer before loading into it"
                )

    def commit(self, loaded: Callable[[str], Any]) -> None:
        replaced = self._meta.replaced
        for group in self._optimizer.param_groups if replaced else ():
            group["params"][:] = [replaced.get(id(it), (it, it))[1] for it in group["params"]]
        try:
            state = loaded(self._name)
        except KeyError:
            return
        groups = zip(state["param_groups"], self._keys, strict=True)
        paired = [{**group, "params": keys} for group, keys in groups]
        self._optimizer.load_state_dict({**state, "param_groups": paired})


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
        yield f"the stored state has no {_few(lacking)}, so another kind of optimizer saved it"


def _is_group(group: Any) -> bool:
    keys = group.get("params") if isinstance(group, dict) else None
    return isinstance(keys, list | tuple) and all(isinstance(key, int | str) for key in keys)


def _is_unlike(optimizer: Any, entry: Entry, parameter: Any) -> bool:
    """Whether a state tensor cannot be this parameter's. Only torch's own optimizers are known."""
    if isinstance(optimizer, torch.optim.Adafactor):  # It keeps sums of rows and of columns.
        sizes = zip(entry.shape, parameter.shape, strict=False)
        return len(entry.shape) != parameter.ndim or any(n not in (1, of) for n, of in sizes)
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    return is_torchs and not isinstance(optimizer, torch.optim.LBFGS)
