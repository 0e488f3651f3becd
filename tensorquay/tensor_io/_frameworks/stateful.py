"""Objects that take their state through `load_state_dict`, such as modules and optimizers."""

import importlib
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeAlias, cast

import numpy as np

from tensorquay.tensor_io._model.index import Entry

Commit: TypeAlias = Callable[[Callable[[str], Any]], None]
"""Hands an object its state once all is read. It is given the loaded value of each name, by a
function that raises KeyError for a name that was left unfilled."""


class Targets(Protocol):
    """The load, as an object that is being matched with the checkpoint sees it."""

    device: Any
    dtype: np.dtype[Any] | None

    def has(self, name: str) -> bool:
        """Whether anything is stored under `name`."""

    def claim(self, name: str, framework: str | None = None, device: Any = None) -> Any:
        """Asks for the value under `name`, and gives its stored node, or None if it is missing.

        With `framework`, its tensors come as they were saved, or in that one if the file is silent.
        """

    def claim_container(self, name: str) -> None:
        """Makes whatever is stored under `name`, and is not asked for, unexpected."""

    def entry(self, node: Any) -> Entry | None:
        """The tensor that a stored node stands for, if any."""

    def add_tensor(
        self, name: str, tensor: Any, *, tie: Hashable = None, casts: bool = False
    ) -> None:
        """Asks for `tensor` to be filled. With `casts` it may have another floating dtype."""

    def add_tree(self, name: str, tree: Any) -> None:
        """Asks for every tensor in `tree` to be filled."""

    def mismatch(self, name: str, reason: str) -> None:
        """Leaves `name` unfilled, with all that is under it."""

    def refuse(self, name: str, reason: str) -> None:
        """Fails the load, even with `strict=False`."""


def is_stateful(leaf: Any) -> bool:
    methods = (getattr(leaf, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(leaf, type) and all(map(callable, methods))


def match_stateful(objects: Sequence[tuple[str, Any]], targets: Targets) -> list[Commit]:
    """Takes each object with its name, which is empty for the whole state."""
    commits: list[Commit] = []
    if objects and "torch" in sys.modules:
        commits, objects = _torch("state").match(objects, targets)
    return commits + [_match_any(name, found, targets) for name, found in objects]


def _is_torchs(tensor: Any) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_meta(tensor: Any) -> bool:
    return _is_torchs(tensor) and bool(tensor.is_meta)


def tie_of(tensor: Any) -> Hashable:
    """Equal for tied tensors that have no address to compare: abstract ones, and empty parts."""
    return cast(Hashable, _torch("meta").tie_of(tensor)) if _is_torchs(tensor) else None


def is_optimizer_state(node: Any) -> bool:
    """Whether `node` is the state dict of an optimizer. Its "state" is empty before any step."""
    is_optimizers = isinstance(node, dict) and node.keys() >= {"state", "param_groups"}
    return is_optimizers and isinstance(node["state"], dict)


def are_optimizers_sharded(stored: Any) -> set[bool]:
    """For each fresh optimizer of this process that `stored` fits, whether it has DTensors."""
    if "torch.distributed.tensor" not in sys.modules:
        return set()
    return cast(set[bool], _torch("optimizers").are_sharded(stored))


def _match_any(name: str, found: Any, targets: Targets) -> Commit:
    stored, state = targets.claim(name), found.state_dict()
    if targets.has(name):
        if isinstance(state, dict) and not _may_be_alike(state, stored):
            targets.mismatch(name, f"what is stored is not the state of a {type(found).__name__}")
        else:
            targets.add_tree(name, state)

    def commit(loaded: Callable[[str], Any]) -> None:
        try:
            state = loaded(name)
        except KeyError:
            return
        found.load_state_dict(state)

    return commit


def _may_be_alike(state: dict[Any, Any], stored: Any) -> bool:
    """Keys come and go with use and with releases, but a disabled GradScaler saves none."""
    return isinstance(stored, dict) and bool(stored or not state)


def _torch(part: str) -> Any:
    return importlib.import_module(f"{__package__}.torch_{part}")
