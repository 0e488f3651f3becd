"""Objects that take their state through `load_state_dict`, such as modules and optimizers."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol, TypeAlias, cast

import numpy as np

from tensorquay._imports import import_part
from tensorquay.tensor_io._model.index import Entry

Commit: TypeAlias = Callable[[Callable[[str], Any]], bool | None]
"""Hands an object its state once all is read. It is given the loaded value of each name, by a
function that raises KeyError for a name that was left unfilled. It is true if it had any."""

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


class Targets(Protocol):
    """The load, as an object that is being matched with the checkpoint sees it."""

    device: Any
    dtype: np.dtype[Any] | None
    was_flattened: bool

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
    commits: list[tuple[str, Commit]] = []
    if objects and "torch" in sys.modules:
        commits, objects = _torch("state").match(objects, targets)
    commits += [(name, _match_any(name, found, targets)) for name, found in objects]
    return [partial(_commit_all, commits)]


def _commit_all(commits: Sequence[tuple[str, Commit]], loaded: Callable[[str], Any]) -> None:
    """Tries every object, and raises the first error with a note on what became of each.

    An object's own code judges its state only as it takes it, so no earlier check can tell.
    """
    errors: dict[str, Exception] = {}
    restored = []
    for name, commit in commits:
        label = repr(name) if name else "the target"
        try:
            if commit(loaded):
                restored.append(label)
        except Exception as error:
            errors[label] = error
    if errors:
        first = next(iter(errors.values()))
        failures = "; ".join(f"{label} ({error!r:.200})" for label, error in errors.items())
        first.add_note(
            "into= is partly restored. Its existing tensors are filled already, in every target "
            f"that fits. Objects that took their state: {', '.join(restored) or 'none'}. "
            f"Objects that failed to: {failures}"
        )
        raise first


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


def optimizer_kind(targets: Iterable[Any]) -> str:
    """The sort of tensor that an optimizer beside these targets takes."""
    return "torch" if any(map(_is_torchs, targets)) else "numpy"


def are_optimizers_sharded(stored: Any) -> set[bool]:
    """For each fresh optimizer of this process that `stored` fits, whether it has DTensors."""
    if "torch.distributed.tensor" not in sys.modules:
        return set()
    return cast(set[bool], _torch("optimizers").are_sharded(stored))


def shard_on_loading(stored: Any) -> bool:
    """Lets the optimizers of DTensors that `stored` fits take it whole. False if none can."""
    return "torch.distributed.tensor" in sys.modules and _torch("optimizers").add_hooks(stored)


def _match_any(name: str, found: Any, targets: Targets) -> Commit:
    state = found.state_dict()
    is_unsaved = targets.was_flattened and _is_hollow(state) and not targets.has(name)
    stored = None if is_unsaved else targets.claim(name)
    if targets.has(name):
        if isinstance(state, dict) and not _may_be_alike(state, stored):
            targets.mismatch(name, f"what is stored is not the state of a {type(found).__name__}")
        else:
            targets.add_tree(name, state)

    def commit(loaded: Callable[[str], Any]) -> bool:
        try:
            new = loaded(name)
        except KeyError:
            return False
        found.load_state_dict(_unflattened(new, state) if targets.was_flattened else new)
        return True

    return commit


def _unflattened(new: Any, own: Any) -> Any:
    """Gives `new` the integer keys and the empty dicts that the object's `own` state shows.

    With text for keys, a scheduler would pass its milestones without a word.
    """
    if type(new) is list and type(own) is list:
        new[: len(own)] = map(_unflattened, new[: len(own)], own)
    elif type(new) is dict and isinstance(own, dict):
        keys = {str(key): key for key in own}
        if own and all(type(key) is int for key in own):
            keys |= {key: int(key) for key in map(str, new) if _INTEGER.fullmatch(key)}
        items = {key: it for key, it in own.items() if _is_hollow(it)}
        for text, it in new.items():
            key = keys.get(text, text)
            items[key] = _unflattened(it, own.get(key))
        return Counter(items) if type(own) is Counter else items
    return new


def _is_hollow(node: Any) -> bool:
    """Whether it is only dicts, of which flattening leaves nothing."""
    return isinstance(node, dict) and all(map(_is_hollow, node.values()))


def _may_be_alike(state: dict[Any, Any], stored: Any) -> bool:
    """Keys come and go with use and with releases, but a disabled GradScaler saves none."""
    return isinstance(stored, dict) and bool(stored or not state)


def _torch(part: str) -> Any:
    return import_part(f"{__package__}.torch_{part}")
