"""Where the local tensor of a pickled DTensor, or each shard of a ShardedTensor, belongs."""

import math
from itertools import product
from typing import Any, NamedTuple

from tensorquay.tensor_io._formats.parsing import listed
from tensorquay.tensor_io._formats.torch.pickle import Call
from tensorquay.tensor_io._formats.torch.rank_parts import fields, sizes
from tensorquay.tensor_io._model.index import Shape
from tensorquay.tensor_io._model.tiling import Box

_MOST_RUNS = 4096

_Runs = list[range]
"""The positions along one axis of the whole tensor that a local tensor holds, in its order."""


class UnknownLayoutError(Exception):
    """A layout that may be sound, but that is not understood. Malformed ones raise ValueError."""


class Local(NamedTuple):
    tensor: Any
    axes: list[_Runs]

    @property
    def shape(self) -> Shape:
        return tuple(sum(map(len, runs)) for runs in self.axes)

    def boxes(self) -> list[tuple[Shape, Box]]:
        """Each box of the whole tensor, after where it starts in the local one."""
        placed: list[list[tuple[int, range]]] = []
        for runs in self.axes:
            placed.append([])
            at = 0
            for run in runs:
                placed[-1].append((at, run))
                at += len(run)
        return [
            (
                tuple(at for at, _ in sides),
                Box(tuple(run.start for _, run in sides), tuple(len(run) for _, run in sides)),
            )
            for sides in product(*placed)
        ]


class RankPart(NamedTuple):
    shape: Shape
    locals: list[Local]
    coordinate: Shape | None = None
    least_ranks: int = 1
    """The job had at least this many ranks."""


def is_distributed(node: Any) -> bool:
    return (
        type(node) is Call
        and node.name.startswith("torch.distributed.")
        and node.name.endswith((".DTensor", ".ShardedTensor"))
    )


def rank_part(node: Call) -> RankPart:
    return _dtensor(node) if node.name.endswith(".DTensor") else _sharded_tensor(node)


def _sharded_tensor(node: Call) -> RankPart:
    shards, metadata, *rest = node.state
    if len(shards) > _MOST_RUNS:
        raise UnknownLayoutError("it has thousands of shards on one rank")
    found = []
    for shard in map(fields, shards):
        place = fields(shard["metadata"])
        sides = zip(sizes(place["shard_offsets"]), sizes(place["shard_sizes"]), strict=True)
        found.append(Local(shard["tensor"], [[range(at, at + n)] if n else [] for at, n in sides]))
    (ranks,) = sizes((fields(rest[0] if rest else None).get("global_world_size", 1),))
    return RankPart(sizes(fields(metadata)["size"]), found, None, ranks)


def _dtensor(node: Call) -> RankPart:
    own = fields(node)
    spec = fields(own["_spec"])
    shape, mesh = sizes(spec["tensor_meta"].args[0]), fields(spec["mesh"])
    mesh_shape = _mesh_shape(mesh)
    ranks = mesh.get("_flatten_rank_map") or mesh.get("_flatten_mesh_list") or (0,)
    least_ranks = max(math.prod(mesh_shape), 1 + sizes(ranks[-1:])[0])
    if mesh["_coordinate_on_dim"] is None:  # This rank is outside the mesh.
        return RankPart(shape, [], None, least_ranks)
    coordinate = sizes(mesh["_coordinate_on_dim"])
    if not spec.get("use_strided_shard_as_shard_order"):
        for entry in (spec.get("shard_order") or ())[: len(shape)]:
            if list(order := sizes(entry.args[1])) != sorted(order):
                raise UnknownLayoutError("its shard_order is not that of its mesh")
    axes = [[range(size)] if size else [] for size in shape]
    for placement, count, at in zip(spec["placements"], mesh_shape, coordinate, strict=True):
        kind = placement.name.rpartition(".")[2] if placement.name.startswith("torch.") else ""
        if at >= count:
            raise ValueError("a coordinate lies outside the mesh")
        if kind in ("Shard", "_StridedShard"):
            how = fields(placement)
            axis, factor = how["dim"], sizes((how.get("split_factor", 1),))[0]
            if not 0 < factor * math.prod(len(runs) or 1 for runs in axes) <= _MOST_RUNS:
                raise UnknownLayoutError(f"its split_factor is {factor}")
            parts = (_chunk(axes[axis], factor, number) for number in range(factor))
            axes[axis] = [run for part in parts for run in _chunk(part, count, at)]
        elif kind != "Replicate":
            raise UnknownLayoutError(f"it has the placement {listed([placement.name])}")
    return RankPart(shape, [Local(own["_local_tensor"], axes)], coordinate, least_ranks)


def _mesh_shape(mesh: dict[str, Any]) -> Shape:
    """A mesh was once a tensor of ranks. Now it has a layout, whose form has changed too."""
    if "_layout" not in mesh:
        return sizes((mesh.get("mesh") or mesh["_mesh"]).args[2])
    layout = fields(mesh["_layout"])
    axes = (
        [fields(it)["shape"] for it in layout["axes"][:64]] if "axes" in layout else layout["shape"]
    )
    return tuple(math.prod(sizes(it if type(it) is tuple else (it,))) for it in axes[:64])


def _chunk(runs: _Runs, count: int, number: int) -> _Runs:
    """Cuts as `torch.chunk` does: into equal parts, rounded up, so the last are short or empty."""
    step = -(-sum(map(len, runs)) // count)
    start, chunk = step * number, []
    for run in runs:
        if part := run[max(start, 0) : max(start + step, 0)]:
            chunk.append(part)
        start -= len(run)
    return chunk
