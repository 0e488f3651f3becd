"""`into=`: matches existing tensors, modules and optimizers with a checkpoint, to fill them."""

import gc
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from types import FrameType, FunctionType, ModuleType
from typing import Any

from tensorquay.plugin_api._errors import InvalidArgumentError
from tensorquay.tensor_io._api.chosen import Chosen, is_of_another_world, slashed
from tensorquay.tensor_io._api.fills import Fills, MisfitError, Target
from tensorquay.tensor_io._api.matching import Make, Matcher, Mismatches
from tensorquay.tensor_io._api.optimizers import shard_optimizers
from tensorquay.tensor_io._api.overlap import overlaps
from tensorquay.tensor_io._frameworks import Placement, framework_of, is_dtensor
from tensorquay.tensor_io._frameworks.stateful import (
    Commit,
    is_optimizer_state,
    is_stateful,
    match_stateful,
    optimizer_kind,
)
from tensorquay.tensor_io._model.index import Entry, FlatTree, TensorRef
from tensorquay.tensor_io._model.limits import TREE_DEPTH
from tensorquay.tensor_io._model.tree import (
    BUILTIN_VALUES,
    Instance,
    Path,
    leaf_name,
    map_tree,
    tensor_refs,
    unwrapped,
)
from tensorquay.tensor_io._read.handle import TensorHandle
from tensorquay.tensor_io._read.materialize import LoadOptions, warn_of_rank_parts
from tensorquay.tensor_io._state.building import Builder
from tensorquay.tensor_io._state.leaves import PerRank, is_divided, placement_of
from tensorquay.tensor_io._state.storing import stored_form
from tensorquay.tensor_io._state.templates import open_template

# These lead to the whole program, and not to what an object holds.
_NOT_SEARCHED = (type, ModuleType, FunctionType, FrameType, TensorHandle)


class Into(Matcher):
    """Collects the targets, then checks and plans them all, and at last hands out the state."""

    def __init__(
        self, chosen: Chosen, mismatches: Mismatches, options: LoadOptions, was_flattened: bool
    ) -> None:
        super().__init__(chosen, mismatches, options, "into=")
        self.device, self.dtype, self.was_flattened = options.device, options.dtype, was_flattened
        self.given: dict[str, Any] = {}
        """The tensors that are filled, by their stored names."""
        self.divided: dict[str, Any] = {}
        """Those of them of which this rank has a part."""
        self._targets: dict[str, tuple[Any, Hashable, bool]] = {}
        self._commits: list[Commit] = []
        self._objects: list[tuple[str, Any]] = []
        self._containers: list[str] = []
        self._tied: dict[str, Any] = {}
        """The targets that the file lacks, but that are filled through a tie."""

    @property
    def has_objects(self) -> bool:
        return bool(self._objects)

    def match(self, into: Any, fills: Fills, *, strict: bool) -> Make:
        self.add_tree("", into)
        in_trees = list(self._targets)
        self._commits = match_stateful(list(self._objects), self)
        if self.was_flattened and self.fresh_optimizers:
            self._type_optimizers()
        self._plan(fills)
        for name, other in overlaps(fills.footprints):
            shared = "its elements share memory" if name == other else f"it overlaps {other!r}"
            self.refuse(name, f"{shared}, so one value would overwrite another")
        self.expect_only_claimed(self._beside(in_trees))
        for name in self._containers:
            self.expect_only_claimed(self._inside(name))
        sharded = {name: placement_of(it) for name, it in self.divided.items() if is_dtensor(it)}
        targets = dict.fromkeys(self.given) | sharded
        shard_optimizers(self, targets, only_if_given=not self.has_objects)
        self.conclude("filled", strict=strict)
        if self.divided:
            fills.plan.skip_other_ranks_rows(fills.box_sizes)
        warn_of_rank_parts(self.chosen.entries, self.given)
        kept = self.chosen.without(self.left_out)
        self.wanted = {name: kind for name, kind in kept.kinds.items() if name not in self.given}
        return partial(self._finish, kept)

    def _type_optimizers(self) -> None:
        """A fresh optimizer has no tensors to fill, and cannot take its state as NumPy arrays."""
        nodes = map(self.chosen.node, filter(None, map(self.find, self.fresh_optimizers)))
        kind = optimizer_kind(tensor for tensor, _, _ in self._targets.values())
        typed = {ref: replace(ref, kind=kind) for node in nodes for ref in tensor_refs(node)}
        tree = map_tree(
            self.chosen.tree, lambda _, it: typed.get(it, it) if type(it) is TensorRef else it
        )
        self.chosen = replace(self.chosen, tree=tree)

    def _finish(self, kept: Chosen, builder: Builder) -> Any:
        unfit = set(self._mismatches.mismatched)

        def loaded(name: str) -> Any:
            if (found := self.find(name)) in self.given:
                return self.given[found]
            if found is None or name in unfit or self.left_out & set(self.chosen.leaves(found)):
                raise KeyError(name)
            return builder.build(self.chosen.node(found), (found,))

        for commit in self._commits:
            commit(loaded)
        if type(kept.tree) is FlatTree and not self.wanted:  # The quick way.
            state = {name: self.given[name] for name in kept.kinds}
        else:
            state = builder.build(kept.root)
        for name, tensor in self._tied.items():
            _insert(state, name, tensor)
        return state

    def claim(self, name: str, framework: str | None = None, device: Any = None) -> Any:
        if (found := self.find(name)) is None:
            self.miss(name)
            return None
        self.claim_leaves(found)
        node = unwrapped(self.chosen.node(found))
        for ref in tensor_refs(node) if framework else ():
            # Another tool's file does not say which framework its tensors are of.
            kind = ref.kind if framework in self._saved_frameworks else str(framework)
            entry = self.chosen.entries[ref.name]
            self.placements[ref.name] = Placement(entry.shape, entry.dtype, kind, device)
        return node

    @cached_property
    def _saved_frameworks(self) -> set[str]:
        return {kind.partition(".")[0] for kind in set(self.chosen.kinds.values())}

    def claim_container(self, name: str) -> None:
        self._containers.append(name)

    def entry(self, node: Any) -> Entry | None:
        return self.chosen.entries[node.name] if type(node) is TensorRef else None

    def add_tensor(
        self, name: str, tensor: Any, *, tie: Hashable = None, casts: bool = False
    ) -> None:
        if name in self._targets:
            self.refuse(name, "two tensors have this name")
        self._targets[name] = tensor, tie, casts

    def add_tree(self, name: str, tree: Any) -> None:
        self._walk(tree, (name,) if name else ())

    def _walk(self, node: Any, path: Path) -> None:
        if framework_of(node) is not None or is_divided(node):
            self.add_tensor(leaf_name(path), node)
            return
        name, kind = leaf_name(path) if path else "", type(node).__name__
        if type(node) is PerRank:
            if node.values is None and not is_of_another_world(self.chosen.node(name)):
                self._walk(node.value, (*path, self.chosen.rank))
        elif (children := self._children(node, name)) is not None:
            TREE_DEPTH.check(len(path) + 1)
            if is_optimizer_state(node) and not node["state"]:
                self.fresh_optimizers.append(name)
            for key, item in children:
                if type(item) not in BUILTIN_VALUES:
                    self._walk(item, (*path, key))
        elif is_stateful(node):
            self._objects.append((name, node))
        elif hasattr(node, "state_dict"):
            self.refuse(name, f"a {kind} cannot be filled; pass its state_dict()")
        elif not path:
            self.refuse(name, f"a {kind} cannot be filled; use like= to make a new one")
        elif _holds_tensors(node):
            self.refuse(
                name,
                f"the tensors inside a {kind} cannot be filled; pass them in a dict or a list, "
                "or use like=",
            )

    def _children(self, node: Any, name: str) -> Iterable[tuple[Any, Any]] | None:
        if type(node) in (list, tuple):
            return () if BUILTIN_VALUES.issuperset(map(type, node)) else enumerate(node)
        # Enter even the containers that `save` refuses, or their tensors would stay unfilled.
        if isinstance(node, Mapping):
            return ((_stored_key(key), item) for key, item in node.items())
        if is_stateful(node):
            return None
        # An object is entered if one was saved. A registered type may give copies of its tensors.
        template = open_template(node) if type(self.chosen.node(name)) is Instance else None
        if template is not None and template.children is not None and not template.is_registered:
            return template.children.items()
        return enumerate(node) if isinstance(node, list | tuple) else None

    def _plan(self, fills: Fills) -> None:
        found = {name: self.find(name) for name in self._targets}
        self.claimed.update(it for it in found.values() if it is not None)
        ties = self._stored_ties(found) if None in found.values() else set()
        tied: dict[str, Target] = {}
        for name, (tensor, tie, casts) in self._targets.items():
            try:
                target = Target(name, tensor, tie, casts)
                if (stored := found[name]) is not None:
                    self._plan_one(name, stored, target, fills)
                elif target.tie in ties:
                    tied[name] = target
                else:
                    self.miss(name)
            except MisfitError as problem:
                self.mismatch(name, str(problem))
            except TypeError as problem:
                self.refuse(name, str(problem))
        for name, target in tied.items():
            if (first := fills.filled(target.tie)) is not None:
                self._tied[name] = first if target.casts else target.tensor

    def _stored_ties(self, found: Mapping[str, str | None]) -> set[Hashable]:
        """A target that the file lacks is filled all the same if its tie is one of these."""
        ties = set()
        for name, target in self._targets.items():
            with suppress(TypeError):
                ties.add(None if found[name] is None else Target(name, *target).tie)
        return ties - {None}

    def _plan_one(self, name: str, found: str, target: Target, fills: Fills) -> None:
        if found in self.left_out:
            return
        if found not in self.chosen.kinds:
            raise MisfitError("it is a tensor, and the stored one is not")
        if found in self.given:
            raise TypeError(f"another tensor is filled from {found!r} too")
        self.given[found] = fills.add(name, target, self.chosen.entries[found])
        if target.is_divided:
            self.divided[found] = target.tensor

    def _beside(self, names: Iterable[str]) -> Iterable[str]:
        """The tensors of the containers in `into=`. A container left out whole is loaded anew."""
        if type(self.chosen.tree) is FlatTree and not self.chosen.was_nested:
            return self.chosen.kinds
        containers = {name.rpartition("/")[0] for name in names}
        return (name for name in self.chosen.kinds if name.rpartition("/")[0] in containers)

    def _inside(self, name: str) -> Iterable[str]:
        if (found := self.find(name)) is not None:
            return () if self.chosen.node(found) == {} else self.chosen.leaves(found)
        prefix = f"{slashed(name)}/"
        return (leaf for leaf in self.chosen.leaves() if slashed(leaf).startswith(prefix))


def _stored_key(key: Any) -> Any:
    try:
        return key if type(key) in BUILTIN_VALUES else stored_form(key)
    except InvalidArgumentError:  # No stored key is like it, though one may read the same.
        return str(key)


def _insert(state: Any, name: str, value: Any) -> None:
    """Adds a name to the innermost dict that it leads to."""
    while isinstance(state, dict):
        head, separator, rest = name.partition("/")
        if not separator or head not in state:
            state[name] = value
            return
        state, name = state[head], rest


def _holds_tensors(leaf: Any) -> bool:
    """Asks the garbage collector, which sees attributes, slots and items, and runs no code."""
    pending, seen = [leaf], set()
    while pending:
        found = pending.pop()
        if type(found) in BUILTIN_VALUES or id(found) in seen:
            continue
        if issubclass(type(found), _NOT_SEARCHED) or _is_numpy_generator(found):
            continue
        if framework_of(found) is not None:
            return True
        seen.add(id(found))
        pending += gc.get_referents(found)
    return False


def _is_numpy_generator(found: Any) -> bool:
    """It keeps its seed in an array, which nobody means to fill."""
    return str(type(found).__module__).startswith("numpy.random.")
