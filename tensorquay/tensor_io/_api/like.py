"""`like=`: makes new values with a template's classes, dtypes, devices and shardings."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np

from tensorquay.tensor_io._api.chosen import ABSENT, Chosen, is_of_another_world
from tensorquay.tensor_io._api.matching import Make, Matcher, Mismatches, misfit
from tensorquay.tensor_io._api.optimizers import shard_optimizers
from tensorquay.tensor_io._api.renaming import items_of
from tensorquay.tensor_io._frameworks import (
    Placement,
    counter_placement,
    framework_for,
    is_dtensor,
    template_framework_of,
)
from tensorquay.tensor_io._frameworks.stateful import is_optimizer_state, is_stateful, tie_of
from tensorquay.tensor_io._model import dtypes, stand_ins
from tensorquay.tensor_io._model.index import Array, Entry, TensorRef
from tensorquay.tensor_io._model.limits import TREE_DEPTH
from tensorquay.tensor_io._model.tree import (
    BUILTIN_VALUES,
    Instance,
    Path,
    RankValues,
    children_of,
    key_text,
    leaf_name,
    tensor_refs,
    unwrapped,
)
from tensorquay.tensor_io._read.materialize import LoadOptions
from tensorquay.tensor_io._state.leaves import PerRank, Shard, placement_of
from tensorquay.tensor_io._state.templates import Template, open_like_pickled, open_template


class Like(Matcher):
    """Walks the template once, before anything is read. It pairs leaves by name."""

    def __init__(self, chosen: Chosen, mismatches: Mismatches, options: LoadOptions) -> None:
        super().__init__(chosen, mismatches, options, "like=")
        self._stored_ties: dict[Any, TensorRef] = {}
        self._absent: list[tuple[str, Any]] = []
        self._targets: dict[str, Placement | None] = {}

    def match(self, template: Any, *, strict: bool) -> Make:
        make = self._visit(template, ())
        for name, tie in self._absent:
            if tie not in self._stored_ties:
                self.miss(name)
        self.expect_only_claimed(self.chosen.leaves())
        shard_optimizers(self, self._targets)
        self.conclude("loaded", strict=strict)
        return make

    def _visit(self, node: Any, path: Path) -> Make:
        TREE_DEPTH.check(len(path))
        name = leaf_name(path) if path else ""
        found = self.find(name)
        stored = ABSENT if found is None else self.chosen.node(found) if path else self.chosen.root
        try:
            if type(node) is PerRank:
                return self._per_rank(node, stored, name, path)
            if template := open_like_pickled(node, stored) or open_template(node):
                if template.is_registered and not _has_tensors(node):
                    template.children = None  # Its from_state gets whatever was stored.
                visit = self._wrapper if template.children is None else self._container
                return visit(node, template, stored, name, path)
            placement = placement_of(node)
        except TypeError as problem:
            self.refuse(name, str(problem))
            self.claim_leaves(name)
            return lambda builder: node
        if placement is not None:
            return self._tensor(node, placement, unwrapped(stored), name)
        if is_stateful(node):
            self.refuse(name, f"a {type(node).__name__} is no template; pass it as into=")
        return self._value(node, stored, name, path)

    def _keep(self, node: Any, name: str, problem: str | None = None) -> Make:
        """Leaves a part of the template as it is, since it is missing or does not fit."""
        if problem is None:
            self.miss(name)
        else:
            self.mismatch(name, problem)
        return lambda builder: node

    def _take(self, stored: Any, name: str, path: Path) -> Make:
        """Loads a stored node as it was saved."""
        self.claim_leaves(name)
        self.wanted.update((ref.name, ref.kind) for ref in tensor_refs(stored))
        return lambda builder: builder.build(stored, path)

    def _value(self, node: Any, stored: Any, name: str, path: Path) -> Make:
        if stored is ABSENT:
            return (lambda builder: None) if node is None else self._keep(node, name)
        # A number may have become a scalar tensor, as the step of Flax's TrainState does.
        inner = unwrapped(stored)
        is_scalar = type(inner) is TensorRef and not self.chosen.entries[inner.name].shape
        if is_scalar and inner is stored:
            entry, kind = self.chosen.entries[inner.name], self.options.kind_for(inner.kind)
            if placement := counter_placement(node, entry, kind):
                self.placements.setdefault(inner.name, placement)
        takes_any = node is None or (type(stored) is Instance and stored.is_pickled)
        if takes_any or is_scalar or isinstance(inner, RankValues) or not tensor_refs(inner):
            return self._take(stored, name, path)
        problem = f"it is a {type(node).__name__}, and the stored one has tensors"
        return self._keep(node, name, problem)

    def _per_rank(self, node: PerRank, stored: Any, name: str, path: Path) -> Make:
        if stored is ABSENT:
            return self._keep(node, name)
        if not isinstance(stored, RankValues):
            return self._keep(node, name, "it is a PerRank, and the stored one is not")
        if node.values is not None or is_of_another_world(stored):
            return self._take(stored, name, path)
        self.claim_leaves(name)
        make = self._visit(node.value, own := (*path, self.chosen.rank))
        self.expect_only_claimed(self.chosen.leaves(leaf_name(own)))
        return lambda builder: PerRank(make(builder))

    def _wrapper(self, node: Any, template: Template, stored: Any, name: str, path: Path) -> Make:
        """For an enum, a typed key, and anything else that stands for one value."""
        is_plain = not _has_tensors(node)
        is_leaf = open_template(template.contents) is None
        if stored is ABSENT and (is_plain or is_leaf):
            return self._keep(node, name)
        if stored is not ABSENT and (problem := template.mismatch(stored)):
            return self._keep(node, name, problem)
        if is_plain:
            make = self._take(unwrapped(stored), name, path)
        else:
            count = len(self._mismatches.problems)
            make = self._visit(template.contents, path)
            if is_leaf and len(self._mismatches.problems) > count:
                return lambda builder: node
        return lambda builder: builder.rebuild(template, make(builder), stored, path)

    def _container(self, node: Any, template: Template, stored: Any, name: str, path: Path) -> Make:
        own = template.children or {}
        children = {} if stored is ABSENT else children_of(stored)
        if children is None:
            if stored is None and template.is_fixed and not own:  # Orbax's form of an EmptyState.
                self.claim_leaves(name)
                return lambda builder: node
            if path and (stored is None or template.type_name is None) and not _has_tensors(node):
                return self._value(node, stored, name, path)
            problem = f"it is a {type(node).__name__}, and the stored one is a single value"
            return self._keep(node, name, problem)
        if is_optimizer_state(node) and not node["state"] and tensor_refs(stored):
            self.fresh_optimizers.append(name)
            return self._take(stored, name, path)
        grows = stored is not ABSENT and _may_grow(node, template, stored, is_root=not path)
        if stored is not ABSENT and not items_of(stored):  # Its values have no names to claim.
            self.claim_leaves(name)
            if not grows and len(children) > len(own):
                return self._keep(node, name, f"the stored one has {len(children)} items")
            if grows and children and _are_builtin(own):
                return lambda builder: builder.rebuild(template, children, stored, path)
        if grows and isinstance(template.contents, list | tuple | Counter):
            own = {key: item for key, item in own.items() if key in children}
        keys = _stored_keys(node, own, children)
        makers = {key: self._visit(item, (*path, keys[key])) for key, item in own.items()}
        texts = set(map(key_text, keys.values()))
        for key, item in children.items() if grows else ():
            if key_text(key) not in texts and not tensor_refs(item):
                makers[key] = self._take(item, leaf_name((*path, key)), (*path, key))
        return lambda builder: builder.rebuild(
            template, {key: make(builder) for key, make in makers.items()}, stored, path
        )

    def _tensor(self, leaf: Any, placement: Placement, stored: Any, name: str) -> Make:
        if self.options.dtype is not None and dtypes.is_floating(placement.dtype):
            placement = placement._replace(dtype=self.options.dtype)
        tie = tie_of(leaf)

        def wrapped(tensor: Any) -> Any:
            return Shard(tensor, leaf.global_shape, leaf.offset) if type(leaf) is Shard else tensor

        if stored is ABSENT:
            self._absent.append((name, tie))
            ties = self._stored_ties
            return lambda builder: builder.build(ties[tie]) if tie in ties else leaf
        self.claim_leaves(name)
        if type(stored) is not TensorRef:
            if placement.shape or (scalar := _as_scalar(stored, placement.dtype)) is None:
                dtype = stand_ins.shown(placement.dtype)
                problem = f"it is {dtype} {placement.shape}, which cannot hold the "
                return self._keep(leaf, name, f"{problem}stored {type(stored).__name__}")
            device = self.options.device if placement.device is None else placement.device
            return lambda builder: wrapped(_made(name, scalar, placement.kind, device))
        (entry := self.chosen.entries[stored.name]).require_readable()
        if placement.shape != entry.shape or not _may_cast(entry.dtype, placement.dtype):
            problem = misfit(placement.dtype, placement.shape, entry.dtype, entry.shape)
            return self._keep(leaf, name, problem)
        if stored.name in self.placements:
            self.refuse(name, f"another tensor is made from {stored.name!r} too")
        self.placements[stored.name], self.wanted[stored.name] = placement, stored.kind
        self._targets[stored.name] = placement if is_dtensor(leaf) else None
        if tie is not None:
            self._stored_ties.setdefault(tie, stored)
        return lambda builder: wrapped(builder.build(stored))


def _are_builtin(children: Mapping[Any, Any]) -> bool:
    return BUILTIN_VALUES.issuperset(map(type, children.values()))


def _has_tensors(node: Any, depth: int = 0) -> bool:
    TREE_DEPTH.check(depth)
    if type(node) in (Shard, PerRank) or template_framework_of(node) is not None:
        return True
    if (template := open_template(node)) is None:
        return False
    children = {0: template.contents} if template.children is None else template.children
    inside = () if _are_builtin(children) else children.values()
    return any(_has_tensors(item, depth + 1) for item in inside)


def _may_grow(node: Any, template: Template, stored: Any, *, is_root: bool) -> bool:
    """Whether a container takes stored plain values that it lacks, as a list of losses does."""
    is_mapping = isinstance(template.contents, dict)
    if template.is_fixed or is_mapping != isinstance(unwrapped(stored), dict):
        return False
    if is_dataclass(node):  # It has a field that is not set yet.
        return template.mismatch(stored) is None
    return not (is_root and is_mapping) and not _has_tensors(node)


def _stored_keys(node: Any, own: Mapping[Any, Any], stored: Mapping[Any, Any]) -> dict[Any, Any]:
    """A named tuple and a plain one are paired by position, as is a dataclass pickled as a list."""
    if (isinstance(node, tuple) or is_dataclass(node)) and len(own) == len(stored):
        numbered = [list(keys) == list(range(len(own))) for keys in (own, stored)]
        if any(numbered) and set(map(key_text, own)).isdisjoint(map(key_text, stored)):
            return dict(zip(own, stored, strict=True))
    return {key: key for key in own}


def _may_cast(stored: np.dtype[Any], dtype: np.dtype[Any]) -> bool:
    if stored == dtype or (dtypes.is_floating(stored) and dtypes.is_floating(dtype)):
        return True
    kinds = {stored.kind, dtype.kind}
    return (kinds <= {"i", "u"} or kinds == {"c"}) and bool(np.can_cast(stored, dtype, "safe"))


def _as_scalar(value: Any, dtype: np.dtype[Any]) -> Array | None:
    """None unless the dtype holds the value. Only a floating number may be rounded."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) not in (bool, int, float, complex):
        return None
    try:
        with np.errstate(all="ignore"):
            scalar = np.array(value, stand_ins.real_dtype(dtype))
    except (OverflowError, TypeError, ValueError):
        return None
    if type(value) is float and dtypes.is_floating(dtype):
        return scalar if np.isfinite(scalar) == np.isfinite(value) else None
    return scalar if scalar.item() == value else None


def _made(name: str, scalar: Array, kind: str, device: Any) -> Any:
    scalar = stand_ins.hidden(scalar)
    framework, entry = framework_for(kind), Entry(name, scalar.dtype, (), ())
    device = framework.resolve_device(device)
    filled = framework.allocate(entry, scalar.dtype, device)
    filled[...] = scalar
    if (boxes := framework.local_boxes(entry, device)) is None:
        return framework.finish(entry, filled, kind, device)
    return framework.join(entry, dict.fromkeys(boxes, filled), kind, device)
