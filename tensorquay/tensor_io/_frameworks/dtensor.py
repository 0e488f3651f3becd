"""Finds where the local elements of a DTensor lie in the whole tensor, without communicating."""

import itertools
import sys
from typing import Any, NamedTuple

from tensorquay.tensor_io._frameworks import Division, Ranges
from tensorquay.tensor_io._model.index import Shape

Rows = list[range]
"""The positions along one axis that a rank holds, in the order in which it holds them."""


class Distribution(NamedTuple):
    """How a DTensor is divided, and the device that holds this rank's part."""

    mesh: Any
    placements: tuple[Any, ...]
    device: Any


def division(tensor: Any) -> Division:
    """The boxes are views of the local tensor. A strided placement may give more than one."""
    local, shape = tensor.detach().to_local(), tuple(tensor.shape)
    if hasattr(local, "wait"):  # It is the result of a collective that may still be running.
        local = local.wait()
    if (axes := held_rows(shape, tensor.device_mesh, tensor.placements)) is None:
        return Division(shape, local, [])
    expected = local_shape(axes)
    if 0 in expected and not local.numel():
        return Division(shape, local, [])
    if tuple(local.shape) != expected:
        raise TypeError(
            f"its local shape is {tuple(local.shape)}, but its placements mean {expected}; "
            "give from_local the true shape, or use a Shard"
        )
    boxes = [(tuple(rows.start for rows in box), local[at]) for box, at in places(axes).items()]
    return Division(shape, local, boxes)


def held_rows(shape: Shape, mesh: Any, placements: Any) -> list[Rows] | None:
    """What this rank holds along each axis, or None if it is outside the mesh."""
    if (coordinate := mesh.get_coordinate()) is None:
        return None
    axes = [[range(size)] for size in shape]
    for mesh_axis, placement in enumerate(placements):
        if (groups := _group_count(placement)) is None:
            continue
        ranges, ranks, rank = axes[placement.dim], mesh.size(mesh_axis), coordinate[mesh_axis]
        shares = (_share(_share(ranges, groups, group), ranks, rank) for group in range(groups))
        axes[placement.dim] = _joined([rows for share in shares for rows in share])
    return axes


def local_shape(axes: list[Rows]) -> Shape:
    return tuple(sum(map(len, ranges)) for ranges in axes)


def places(axes: list[Rows]) -> dict[Ranges, tuple[Any, ...]]:
    """Each box that this rank holds, with its index in the local tensor."""
    return {
        tuple(rows for rows, _ in box): (*(where for _, where in box), ...)
        for box in itertools.product(*map(_placed, axes))
    }


def _group_count(placement: Any) -> int | None:
    """A placement cuts an axis into this many groups, and each rank has a share of every group.

    Gives None for a replica. A placement that is not known exactly is refused, never guessed at.
    """
    public = sys.modules["torch.distributed.tensor"]
    if type(placement) is public.Replicate:
        return None
    # The comparison would fail if torch gave Shard a stride, or any other field.
    if type(placement) is public.Shard and placement == public.Shard(placement.dim):
        return 1
    # FSDP over tensor parallelism makes this private class, and no public call describes it.
    if type(placement).__name__ == "_StridedShard" and hasattr(placement, "split_factor"):
        return int(placement.split_factor)
    problem = f"tensorquay does not know the rows of this torch's {type(placement).__name__}"
    if placement.is_partial():
        problem = f"under the placement {placement!r} no rank holds the tensor's values"
    raise TypeError(f"{problem}; redistribute it to Shard or Replicate first")


def _share(ranges: Rows, count: int, which: int) -> Rows:
    """Divides as `torch.chunk` does: sizes are rounded up, so the last may be short or empty."""
    size = -(-sum(map(len, ranges)) // count)
    begin, end, taken = which * size, (which + 1) * size, []
    for rows in ranges:
        taken.append(rows[max(begin, 0) : max(end, 0)])
        begin, end = begin - len(rows), end - len(rows)
    return taken


def _joined(ranges: Rows) -> Rows:
    joined: Rows = []
    for rows in filter(None, ranges):
        if joined and joined[-1].stop == rows.start:
            joined[-1] = range(joined[-1].start, rows.stop)
        else:
            joined.append(rows)
    return joined


def _placed(ranges: Rows) -> list[tuple[range, slice]]:
    """Each range of the whole tensor, with its slice of the local one."""
    ends = itertools.accumulate(map(len, ranges))
    return [(it, slice(end - len(it), end)) for it, end in zip(ranges, ends, strict=True)]
