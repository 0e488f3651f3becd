"""Plans a save on rank 0: checks that the ranks agree, and decides which of them writes what."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from tensorquay.plugin_api._errors import InvalidArgumentError
from tensorquay.tensor_io._formats.folder.writer import check_index_size, piece_chunk_size
from tensorquay.tensor_io._model import dtypes, tree_codec
from tensorquay.tensor_io._model.annotations import annotations_for
from tensorquay.tensor_io._model.checksums import count_chunks
from tensorquay.tensor_io._model.index import Shape
from tensorquay.tensor_io._model.limits import TENSOR_COUNT
from tensorquay.tensor_io._model.outgoing import batches
from tensorquay.tensor_io._model.tiling import Box, find_flaw
from tensorquay.tensor_io._model.tree import (
    BUILTIN_VALUES,
    MODULE_VERSIONS,
    Path,
    RankValues,
    leaf_name,
    map_tree,
)
from tensorquay.tensor_io._ranks.coordinator import disagreement

PER_RANK_HINT = "A value that is meant to differ between ranks goes in tq.PerRank(...)"
_FIRST_HINT = 'To store the copy of the lowest rank, pass replicas="first"'

Holders: TypeAlias = list[tuple[int, int]]
"""The ranks that have a box, each with the box's position in that rank's list of pieces."""


@dataclass(slots=True, eq=False)
class _Tensor:
    dtype: str
    shape: Shape
    first_rank: int
    holders: dict[Box, Holders] = field(default_factory=dict)
    ties: set[str | None] = field(default_factory=set)


class PlannedPiece(NamedTuple):
    name: str
    box: Box
    nbytes: int
    holders: Holders


class Assigned(NamedTuple):
    number: int
    nbytes: int


def check_replicas(replicas: object) -> None:
    if not isinstance(replicas, str) or replicas not in ("equal", "first"):
        raise InvalidArgumentError(f'replicas must be "equal" or "first", not {replicas!r:.100}')


class WholeTensors:
    """Joins what each rank has of each tensor, and checks that the boxes make whole tensors."""

    def __init__(self) -> None:
        self.tensors: dict[str, _Tensor] = {}

    def add(self, rank: int, tensors: Iterable[Sequence[Any]]) -> None:
        """Each of `tensors` is a LocalTensor, or the list that JSON makes of one."""
        number = 0
        for name, dtype, sizes, boxes, tied_to, is_per_rank in tensors:
            shape = tuple(sizes)
            if (tensor := self.tensors.get(name)) is None:
                tensor = self.tensors[name] = _Tensor(dtype, shape, rank)
            elif is_per_rank or (tensor.dtype, tensor.shape) != (dtype, shape):
                problem = (
                    f"is {tensor.dtype} {tensor.shape} on rank {tensor.first_rank} "
                    f"but {dtype} {shape} on rank {rank}. {PER_RANK_HINT}"
                )
                if is_per_rank:
                    problem = "is the name of two PerRank values; rename one of them"
                raise disagreement(f"{name!r} {problem}", [tensor.first_rank, rank], name)
            for start, box_sizes in boxes:
                box = Box(tuple(start), tuple(box_sizes))
                tensor.holders.setdefault(box, []).append((rank, number))
                tensor.ties.add(tied_to)
                number += 1

    def checked_types(self) -> dict[str, tuple[str, Shape]]:
        """Gives each tensor's dtype and shape, once its boxes cover it exactly once."""
        TENSOR_COUNT.check(len(self.tensors))
        for name, tensor in self.tensors.items():
            if (flaw := find_flaw(tensor.shape, list(tensor.holders))) is None:
                continue
            element = f"the element {list(flaw.element)}"
            ranks = [tensor.holders[box][0][0] for box in flaw.boxes[:2]]
            problem = f"leave a gap: no rank holds {element}"
            if ranks:
                problem = f"overlap: ranks {ranks[0]} and {ranks[1]} both hold {element}"
            raise disagreement(
                f"the pieces of {name!r}, of shape {tensor.shape}, {problem}. Check each Shard's "
                "offset, and that every rank saves with coordinator=",
                ranks,
                name,
            )
        return {name: (tensor.dtype, tensor.shape) for name, tensor in self.tensors.items()}


class Plan:
    """Takes the ranks' descriptions, in order, and raises if they do not make one checkpoint."""

    def __init__(
        self,
        descriptions: Iterable[Mapping[str, Any]],
        tree: Any,
        max_shard_size: int,
        checksum_chunk: int | None = None,
    ) -> None:
        self.has_pieces = False
        whole, per_rank_trees = WholeTensors(), []
        for rank, description in enumerate(descriptions):
            if rank == 0:
                first = description
            check_agreement(first, description, rank)
            whole.add(rank, description["tensors"])
            self.has_pieces |= description["has_pieces"]
            per_rank_trees.append(description["per_rank_trees"])

        self._takes_first, self._max_shard_size = first["replicas"] == "first", max_shard_size
        self.types = whole.checked_types()
        aliases, pieces = {}, []
        for name, tensor in whole.tensors.items():
            tied_to = tensor.ties.pop() if len(tensor.ties) == 1 else None
            if tied_to is not None and self._stores_same_copy(tensor, whole.tensors[tied_to]):
                aliases[name] = tied_to
                del self.types[name]
                continue
            bits = bits_of(tensor.dtype)
            for box, holders in tensor.holders.items():
                pieces.append(PlannedPiece(name, box, math.prod(box.shape) * bits // 8, holders))
        self.annotations = annotations_for(_with_rank_values(tree, per_rank_trees), aliases)
        sizes = [piece.nbytes for piece in pieces]
        self.chunk_size = checksum_chunk or piece_chunk_size(sum(sizes), len(self.types))
        check_index_size(
            (*self.annotations.values(), *self.types),
            (box for name in self.types if self.has_pieces for box in whole.tensors[name].holders),
            chunks=count_chunks(sizes, self.chunk_size),
        )

        self.pieces = pieces
        self._copied = [piece for piece in pieces if len(piece.holders) > 1]
        self.compared: list[list[int]] = [[] for _ in per_rank_trees]
        """For each rank, the numbers of the pieces that other ranks have too."""
        for piece in self._copied:
            for rank, number in piece.holders:
                self.compared[rank].append(number)

    def _stores_same_copy(self, tensor: _Tensor, tied_to: _Tensor) -> bool:
        """Not if a lower rank has only `tied_to`, with values that may differ."""
        return not self._takes_first or all(
            holders[0][0] == tied_to.holders[box][0][0] for box, holders in tensor.holders.items()
        )

    def compare_copies(self, digests: Sequence[Sequence[str]]) -> None:
        """Leaves a piece to the ranks whose copy equals the lowest rank's, or refuses the others.

        `digests` has a digest for each number in `compared`.
        """
        remaining = [iter(of_rank) for of_rank in digests]
        for piece in self._copied:
            found = {holder: next(remaining[holder[0]]) for holder in piece.holders}
            first = piece.holders[0]
            others = [rank for (rank, _), digest in found.items() if digest != found[first]]
            if others and not self._takes_first:
                raise disagreement(
                    f"ranks {first[0]} and {others[0]} hold different values for the same elements "
                    f"of {piece.name!r}, and only one copy is stored. {_FIRST_HINT}, which suits "
                    f"BatchNorm's statistics. {PER_RANK_HINT}, and a rank's part of a larger "
                    "tensor in tq.Shard(...)",
                    [first[0], others[0]],
                    piece.name,
                )
            piece.holders[:] = [it for it, digest in found.items() if digest == found[first]]

    def shards(self) -> list[list[list[int]]]:
        """For each rank, the numbers of the pieces in each shard that it writes."""
        return [
            [[it.number for it in shard] for shard in batches(sorted(own), self._max_shard_size)]
            for own in spread(self.pieces, len(self.compared))
        ]


def bits_of(dtype: str) -> int:
    return dtypes.PACKED_BITS.get(dtype) or 8 * dtypes.BY_SAFETENSORS_NAME[dtype].itemsize


def spread(pieces: Sequence[PlannedPiece], world_size: int) -> list[list[Assigned]]:
    """Gives each piece to its least loaded holder: those with one holder first, then by size."""
    loads = [0] * world_size
    assigned: list[list[Assigned]] = [[] for _ in loads]
    copied = [piece for piece in pieces if len(piece.holders) > 1]
    copied.sort(key=attrgetter("nbytes"), reverse=True)
    for piece in [*(piece for piece in pieces if len(piece.holders) == 1), *copied]:
        rank, number = min(piece.holders, key=lambda holder: loads[holder[0]])
        loads[rank] += piece.nbytes
        assigned[rank].append(Assigned(number, piece.nbytes))
    return assigned


def _with_rank_values(tree: Any, per_rank_trees: Sequence[Mapping[str, Any]]) -> Any:
    def fill(path: Path, leaf: Any) -> Any:
        if type(leaf) is not RankValues:
            return leaf
        return RankValues(tuple(tree_codec.decode(own[leaf_name(path)]) for own in per_rank_trees))

    return map_tree(tree, fill, skip=BUILTIN_VALUES)


def check_agreement(first: Mapping[str, Any], other: Mapping[str, Any], rank: int) -> None:
    """Compares the description of `rank` with that of rank 0."""
    takes_first = first["replicas"] == "first"
    for option in ("url", "replicas", "kind of save", *([] if takes_first else ["metadata"])):
        if first.get(option) != other.get(option):
            raise disagreement(
                f"the {option} is {first[option]!r:.200} on rank 0 "
                f"but {other[option]!r:.200} on rank {rank}; it must be the same",
                [0, rank],
            )
    if first["tree"] == other["tree"]:
        return
    unmatched = _written(first) ^ _written(other)
    if not takes_first:
        _compare_trees(first["tree"], other["tree"], rank, "" if unmatched else f". {_FIRST_HINT}")
    if unmatched:  # Rank 0's tree is stored, so it must name what the other ranks write.
        what, name = min(unmatched)
        ranks = [0, rank] if (what, name) in _written(first) else [rank, 0]
        problem = f"{name!r} is {what} on rank {ranks[0]} but not on rank {ranks[1]}"
        raise disagreement(f"{problem}. {PER_RANK_HINT}", [0, rank], name)


def _compare_trees(first: str, other: str, rank: int, hint: str) -> None:
    ours, theirs = (dict(_nodes(json.loads(tree), ())) for tree in (first, other))
    for path in {**ours, **theirs}:  # The order of a dict's keys may differ.
        left, right = ours.get(path, "missing"), theirs.get(path, "missing")
        if left != right:
            name = leaf_name(path) if path else None
            raise disagreement(
                f"{'the state' if name is None else repr(name)} is {left:.100} on rank 0 "
                f"but {right:.100} on rank {rank}. {PER_RANK_HINT}{hint}",
                [0, rank],
                name,
            )


def _written(description: Mapping[str, Any]) -> set[tuple[str, str]]:
    """The leaves of which a rank may have to write a part, each as its sort and its name."""
    tensors = description["tensors"]
    shared = {("a tensor", name) for name, *_, is_per_rank in tensors if not is_per_rank}
    return shared | {("a PerRank", name) for name in description["per_rank_trees"]}


def _nodes(node: Any, path: Path) -> Iterator[tuple[Path, str]]:
    """Every node of an encoded tree, with a description. Equal nodes have equal descriptions."""
    match node:
        case ["list" | "tuple" as tag, items]:
            yield path, f"a {tag}"
            for at, item in enumerate(items):
                yield from _nodes(item, (*path, at))
        case ["dict" | "ordered_dict" | "counter" as tag, items, *metadata]:
            yield path, f"a {tag}"
            for key, item in items:
                yield from _nodes(item, (*path, tree_codec.decode(key)))
            for item in metadata:
                yield from _nodes(item, (*path, (MODULE_VERSIONS,)))
        case ["instance" | "container", name, contents, *details]:
            inside = _nodes(contents, path)
            yield path, f"a {name} of {' and '.join([next(inside)[1], *map(repr, details)])}"
            yield from inside
        case ["tensor", _, kind]:
            yield path, f"a {kind} tensor"
        case ["per_rank", _]:
            yield path, "a PerRank"
        case _:
            yield path, repr(node)
