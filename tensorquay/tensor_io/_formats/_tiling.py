"""Whether boxes fill a shape with no gap and no overlap."""

import math
import secrets
from collections import defaultdict
from collections.abc import Iterable

from tensorquay.tensor_io._index import Shape


def tiles_exactly(shape: Shape, boxes: Iterable[tuple[Shape, Shape]]) -> bool:
    """Each box is a start and a shape. It takes linear time, where comparing pairs would not.

    Every coordinate of every axis is moved to a random place, and volumes are measured there. They
    add up for an exact tiling; for any other the chance is at most the rank in 2**64.
    """
    moved: defaultdict[tuple[int, int], int] = defaultdict(lambda: secrets.randbits(64))

    def volume(start: Shape, sizes: Shape) -> int:
        sides = enumerate(zip(start, sizes, strict=True))
        return math.prod(moved[axis, at + size] - moved[axis, at] for axis, (at, size) in sides)

    total = 0
    for start, sizes in boxes:
        sides = zip(start, sizes, shape, strict=True)
        if not all(0 <= at <= at + size <= whole for at, size, whole in sides):
            return False
        total += volume(start, sizes)
    return total == volume((0,) * len(shape), shape)
