"""Shards the stored state of an optimizer for which a load has no targets.

A fresh optimizer has no tensors to fill. Under FSDP2 it takes whole ones, and then cannot step.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from tensorquay.plugin_api import _warnings as warnings
from tensorquay.tensor_io._api.matching import Matcher
from tensorquay.tensor_io._frameworks import Placement, framework_for
from tensorquay.tensor_io._frameworks.stateful import (
    are_optimizers_sharded,
    is_optimizer_state,
    shard_on_loading,
)
from tensorquay.tensor_io._model.index import Entry
from tensorquay.tensor_io._model.tree import tensor_refs

_REMEDY = "pass the optimizer itself in into="


def shard_optimizers(
    load: Matcher, targets: Mapping[str, Placement | None], *, only_if_given: bool = False
) -> None:
    """Takes each target by its stored name, with its placement if it is a DTensor.

    A state tensor was saved in the shape and the pieces of its parameter. So it is placed as the
    targets that were saved so, if they agree. With `only_if_given`, an optimizer that the targets
    leave out stays whole, which programs that use torch's `full_state_dict=True` rely on.
    An optimizer that exists already then gets a hook, to shard what its `load_state_dict` is given.
    """
    if not (load.fresh_optimizers or any(targets.values()) or is_optimizer_state(load.chosen.tree)):
        return
    chosen, options = load.chosen, load.options
    by_layout: dict[Hashable, set[Placement | None]] = defaultdict(set)
    for name, placement in targets.items():
        for key in (None, name.rpartition("/")[2]):  # get_state_dict keys the state by name.
            by_layout[key, _layout(chosen.entries[name])].add(placement)
    settled = targets, load.placements, load.left_out
    for name, stored in _stored_optimizers(load):
        choices: dict[str, set[Placement | None]] = {}
        for key, ref in ((k, it) for k, v in stored["state"].items() for it in tensor_refs(v)):
            entry = chosen.entries[ref.name]
            if entry.shape and not any(ref.name in it for it in settled):
                layout = _layout(entry)
                choices[ref.name] = by_layout.get((key, layout)) or by_layout[None, layout]
        is_given = name in map(load.find, load.fresh_optimizers)
        agree = all(len({it and it.device for it in found}) == 1 for found in choices.values())
        if agree and (is_given or not only_if_given or not any(map(any, choices.values()))):
            for tensor, (placement, *_) in choices.items():
                kind = options.kind_for(chosen.kinds[tensor])
                if placement and framework_for(kind) is framework_for(placement.kind):
                    dtype = options.dtype_for(chosen.entries[tensor])
                    load.placements[tensor] = placement._replace(dtype=dtype, kind=kind)
            continue
        sharded = are_optimizers_sharded(stored)
        if sharded == {True} and is_given:
            problem = "this optimizer has taken no step, so nothing says how to shard its state"
            load.refuse(name, f"{problem}; {_REMEDY}")
        elif not shard_on_loading(stored) and any(sharded or map(any, choices.values())):
            warnings.warn(
                f"{chosen.url}: the state of {repr(name) if name else 'the optimizer'} is loaded "
                "whole. An optimizer of DTensors that takes it through load_state_dict will fail "
                f"at its next step: {_REMEDY}, or give this state to torch's "
                "set_optimizer_state_dict with full_state_dict=True",
                stacklevel=2,
            )


def _stored_optimizers(load: Matcher) -> Iterator[tuple[str, Any]]:
    for name in load.chosen.names():
        parent, _, key = name.rpartition("/")
        if key == "param_groups" and is_optimizer_state(stored := load.chosen.node(parent)):
            yield parent, stored


def _layout(entry: Entry) -> Hashable:
    return entry.shape, frozenset((piece.start, piece.shape) for piece in entry.pieces)
