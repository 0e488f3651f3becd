"""Walks a user's state, and takes it apart into its tensors and a tree that refers to them."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._errors import InvalidArgumentError
from tensorquay.tensor_io._formats.folder.writer import OutgoingPiece
from tensorquay.tensor_io._formats.parsing import listed
from tensorquay.tensor_io._formats.record import Format
from tensorquay.tensor_io._formats.safetensors.writer import check_storable, dtype_name
from tensorquay.tensor_io._formats.writing import held_part
from tensorquay.tensor_io._frameworks import Described, framework_of, spans_hosts
from tensorquay.tensor_io._model import tree_codec
from tensorquay.tensor_io._model.index import FlatTree, Shape, TensorRef
from tensorquay.tensor_io._model.limits import TENSOR_COUNT, TENSOR_RANK
from tensorquay.tensor_io._model.names import is_utf8
from tensorquay.tensor_io._model.outgoing import OutgoingTensor
from tensorquay.tensor_io._model.refusals import refusal
from tensorquay.tensor_io._model.stand_ins import shown
from tensorquay.tensor_io._model.tree import BUILTIN_VALUES, Path, RankValues, leaf_name, map_tree
from tensorquay.tensor_io._read.checkpoint import Checkpoint
from tensorquay.tensor_io._state.carried import Carried
from tensorquay.tensor_io._state.clashes import check_leaf_names, claim_name
from tensorquay.tensor_io._state.leaves import PerRank, division_of, is_divided
from tensorquay.tensor_io._state.registered import BY_CLASS
from tensorquay.tensor_io._state.storing import TreeMaker


class LocalTensor(NamedTuple):
    """One rank's description of a tensor, for the rank that plans the save."""

    name: str
    dtype: str
    shape: Shape
    boxes: list[tuple[Shape, Shape]]
    """The start and the shape of each box that this rank has."""
    tied_to: str | None
    is_per_rank: bool


class SplitState(TreeMaker):
    """One rank's state, taken apart to be saved. `saves_alone` allows the tree to be a FlatTree.

    One error lists all that cannot be stored, with the tensors that `format` cannot hold.
    """

    def __init__(
        self,
        state: Any,
        rank: int = 0,
        path: Path = (),
        *,
        saves_alone: bool = False,
        format: Format | None = None,
    ) -> None:
        super().__init__()
        self._rank, self._format = rank, format
        self.tensors: dict[str, OutgoingTensor] = {}
        """The values that this rank has. Tied tensors are here under their first name only."""
        self.aliases: dict[str, str] = {}
        """Each further name of a tied tensor, with its first."""
        self.per_rank_trees: dict[str, Any] = {}
        """This rank's value of each PerRank, encoded. `tree` has an empty RankValues for it."""
        self.has_pieces = False
        """Whether there is a Shard, a DTensor or a PerRank, which need an index of pieces."""
        self.across_hosts: list[str] = []
        """The names of the arrays that only a coordinator can save."""
        self._paths: dict[str, Path] = {}
        self._first_names: dict[Hashable, str] = {}
        self._divided: dict[str, tuple[Shape, list[OutgoingPiece]]] = {}
        self._is_per_rank: dict[str, bool] = {}  # For every tensor, in the state's order.
        self._in_per_rank = False
        self.tree: Any = self._split_flat(state) if saves_alone else None
        if self.tree is None:
            self.tree = self.walk(state, path)
            check_leaf_names(self.tree, self.refusals, path)
        if format is not None:
            self._check_format(format)
        if self.refusals:  # Add the texts that are refused only when they are encoded.
            tree_codec.Encoder(self.refusals).encode(self.tree, path)
            raise self.refusals.error()
        if self.left_out:
            warnings.warn(
                f"the attributes {listed(self.left_out, 10)} cannot be stored, so a load will "
                "take them from like=; to keep them, call tensorquay.register_type",
                stacklevel=2,
            )
        if saves_alone and not self.aliases and not self.has_pieces:
            self.tree = _flat_if_possible(self.tree)

    def describe_tensors(self) -> tuple[list[LocalTensor], list[OutgoingPiece]]:
        """Also gives a piece for each of their boxes, in order. Tied ones share their values."""
        described, all_pieces = [], []
        for name, is_per_rank in self._is_per_rank.items():
            tied_to = self.aliases.get(name)
            values = self.tensors[first := name if tied_to is None else tied_to]
            shape = (values.packing or values).shape
            shape, pieces = self._divided.get(first) or (shape, [_whole(values, shape)])
            if tied_to is not None:
                values = replace(values, name=name)
                pieces = [piece._replace(name=name) for piece in pieces]
            check_storable([values])
            dtype, boxes = dtype_name(values), [(piece.start, piece.shape) for piece in pieces]
            described.append(LocalTensor(name, dtype, shape, boxes, tied_to, is_per_rank))
            all_pieces += pieces
        return described, all_pieces

    def _split_flat(self, state: Any) -> FlatTree | None:
        """The quick way for a plain dict of untied tensors of one kind. None for any other."""
        if type(state) is not dict or set(map(type, state)) != {str} or not is_utf8("".join(state)):
            return None
        framework = framework_of(first := next(iter(state.values())))
        if framework is None or type(first) in BY_CLASS or len(set(map(type, state.values()))) != 1:
            return None
        TENSOR_COUNT.check(len(state))
        tensors, kinds, hashes = {}, set(), set()
        try:
            for tensor, kind, memory in map(framework.describe, state, state.values()):
                tensors[tensor.name] = tensor
                kinds.add(kind)
                # The garbage collector would scan a kept tuple. Equal hashes only cost the walk.
                hashes.add(hash(memory))
        except TypeError:
            return None
        TENSOR_RANK.check(max(len(tensor.shape) for tensor in tensors.values()))
        if len(kinds) != 1 or len(hashes) != len(state):
            return None
        self.tensors = tensors
        return FlatTree(*kinds)

    def _check_format(self, format: Format) -> None:
        def refuse(path: Path, what: str) -> None:
            advice = "make it plain data, or save as .safetensors"
            self.refusals.add(path, f"{format.name} cannot hold {what} safely; {advice}")

        held_part(self.tree, format, refuse)
        tensors = list(self.tensors.values())
        with suppress(InvalidArgumentError):  # Nearly always all of them fit.
            format.check_tensors(tensors)
            if all(map(format.holds_dtype, tensors)):
                return
        for tensor in tensors:
            path = self._paths.get(tensor.name, (tensor.name,))
            try:
                format.check_tensors([tensor])
            except InvalidArgumentError as error:
                self.refusals.add(
                    path, error.args[0].removeprefix(f"cannot save {tensor.name!r}: ")
                )
                continue
            if not format.holds_dtype(tensor):
                dtype = shown(tensor.dtype)
                problem = f"{format.name} cannot hold the dtype of {tensor.name!r}, {dtype}"
                self.refusals.add(path, f"{problem}; cast it, or save in another format")

    def _on_other(self, path: Path, leaf: Any) -> Any:
        if type(leaf) is PerRank:
            return self._on_per_rank(path, leaf_name(path), leaf, (*path, self._rank))
        if type(leaf) is Checkpoint:
            return self._split_checkpoint(path, leaf)
        return super()._on_other(path, leaf)

    def _split_checkpoint(self, path: Path, checkpoint: Checkpoint) -> Any:
        """An open checkpoint stands for the state that it holds."""

        def split(path: Path, leaf: Any) -> Any:
            if type(leaf) is not TensorRef:
                return leaf
            ref = self._on_tensor(path, checkpoint[leaf.name])
            return ref and replace(ref, kind=leaf.kind)

        carried = Carried(checkpoint, format=self._format)
        tree = map_tree(carried.whole_tree(), split, path, BUILTIN_VALUES)
        carried.warn()
        return tree

    def _on_tensor(self, path: Path, leaf: Any) -> TensorRef | None:
        claim_name(self._paths, path, name := leaf_name(path), self.refusals)
        is_whole = type(leaf) is np.ndarray or not is_divided(leaf)
        describe = describe_tensor if is_whole else self._describe_divided
        try:
            tensor, kind, memory = describe(path, name, leaf)
        except InvalidArgumentError as error:
            self.refusals.add_error(error)
            return None
        if memory is not None and self._in_per_rank:  # It is not tied to a tensor that ranks share.
            memory = memory, PerRank
        if memory is None or (first := self._first_names.setdefault(memory, name)) == name:
            self.tensors[name] = tensor
        else:
            self.aliases[name] = first
        self._is_per_rank[name] = self._in_per_rank
        TENSOR_COUNT.check(len(self._is_per_rank))
        return TensorRef(name, kind)

    def _on_per_rank(self, path: Path, name: str, leaf: PerRank, value_path: Path) -> RankValues:
        claim_name(self._paths, path, name, self.refusals)
        self.has_pieces = True
        if self._in_per_rank:
            self.refusals.add(path, "a PerRank cannot hold a PerRank")
        elif leaf.values is not None:
            self.refusals.add(
                path,
                "it has the values of an earlier run's ranks, and none of this rank's; "
                "put PerRank(one of its .values) in its place",
            )
        else:
            self._in_per_rank = True
            check_leaf_names(value := self.walk(leaf.value, value_path), self.refusals, value_path)
            self.per_rank_trees[name] = tree_codec.Encoder(self.refusals).encode(value, value_path)
            self._in_per_rank = False
        return RankValues(())

    def _describe_divided(self, path: Path, name: str, leaf: Any) -> Described:
        """Records the pieces of a Shard or a DTensor, and describes its local tensor."""
        if self._in_per_rank:
            raise refusal(path, f"a PerRank cannot hold a {type(leaf).__name__}")
        self.has_pieces = True
        if spans_hosts(leaf):
            self.across_hosts.append(name)
        try:
            shape, local, views = division_of(leaf)
        except TypeError as problem:
            raise refusal(path, str(problem)) from None
        values, kind, memory = describe_tensor(path, name, local)
        if values.packing is not None:
            raise refusal(path, "a tensor of a packed type cannot be saved in pieces")
        pieces = []
        for start, view in views:
            box = values if view is local else describe_tensor(path, name, view).tensor
            pieces.append(OutgoingPiece(name, start, box))
        if 0 in shape:  # Every tensor has a piece, even one without elements.
            empty = OutgoingTensor(name, values.dtype, shape, np.empty(shape, values.dtype))
            pieces = [_whole(empty, shape)]
        self._divided[name] = shape, pieces
        if not pieces:
            memory = None
        elif memory is not None and values.shape != shape:  # Tied ones must have the same boxes.
            memory = memory, shape, *((piece.start, piece.shape) for piece in pieces)
        return Described(values, kind, memory)


def _whole(values: OutgoingTensor, shape: Shape) -> OutgoingPiece:
    return OutgoingPiece(values.name, (0,) * len(shape), values)


def _flat_if_possible(tree: Any) -> Any:
    """A plain dict of untied tensors of one kind is stored as a FlatTree."""
    is_flat = type(tree) is dict and all(
        type(key) is str and type(leaf) is TensorRef for key, leaf in tree.items()
    )
    if is_flat and len(kinds := {ref.kind for ref in tree.values()}) <= 1:
        return FlatTree(*kinds)
    return tree


def describe_tensor(path: Path, name: str, leaf: Any) -> Described:
    """Takes a leaf that passes `is_tensor`."""
    if framework := framework_of(leaf):
        try:
            described = framework.describe(name, leaf)
        except TypeError as problem:
            raise refusal(path, str(problem)) from None
    else:
        described = Described(leaf._as_outgoing(name), "numpy", leaf._entry)
    if not is_utf8(name):
        raise refusal(path, "its name is not valid Unicode")
    TENSOR_RANK.check(len(described.tensor.shape))
    return described
