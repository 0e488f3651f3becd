"""Statistics of tensors, streamed in bounded memory.

Sums are taken in float64 over values scaled by a power of two, so that no square overflows.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorquay.tensor_io._formats.parsing import is_extended
from tensorquay.tensor_io._model.index import Array, Entry
from tensorquay.tensor_io._model.outgoing import boxes
from tensorquay.tensor_io._model.progress import Progress
from tensorquay.tensor_io._model.stand_ins import cast, is_finite, real
from tensorquay.tensor_io._read.checkpoint import Checkpoint

ELEMENTS_AT_ONCE = 1 << 18
_FLOAT64 = np.dtype(np.float64)


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or is_extended(dtype)


def _has_numbers(entry: Entry) -> bool:
    return entry.problem is None and entry.packing is None and is_numeric(entry.dtype)


def _reals(values: Array) -> Array:
    """A complex number counts as its magnitude."""
    with np.errstate(all="ignore"):
        is_complex = "complex" in values.dtype.name
        return np.abs(values.astype(np.complex128)) if is_complex else cast(values, _FLOAT64)


def _scale_for(largest: float) -> float:
    return math.ldexp(1, math.frexp(largest)[1] - 1) if largest else 0.0


class Norm:
    """The Euclidean norm of all that was added."""

    def __init__(self) -> None:
        self._scale = self._squares = 0.0

    def add(self, values: Array, *, only_finite: bool = False) -> None:
        values = _reals(values)
        values = values[np.isfinite(values)] if only_finite else values
        if not math.isfinite(largest := float(np.abs(values).max(initial=0))):
            self._scale, self._squares = self._scale or 1.0, self._squares + largest
        elif largest:
            scale = max(self._scale, _scale_for(largest))
            if math.isfinite(self._squares):
                self._squares *= (self._scale / scale) ** 2
                self._squares += float(np.square(values / scale).sum())
            self._scale = scale

    def over(self, other: "Norm") -> float:
        if not math.isfinite(self._squares):
            return self._squares
        if not other._squares:
            return math.inf if self._squares else 0.0
        return self._scale / other._scale * math.sqrt(self._squares / other._squares)


class Statistics:
    """The minimum, maximum, mean and standard deviation are those of the finite values."""

    def __init__(self) -> None:
        self.nan = self.inf = self._count = 0
        self._min: Any = None
        self._max: Any = None
        self._scale = self._mean = self._squares = 0.0
        """The mean and the sum of squared deviations are in units of the scale."""

    def add(self, stored: Array) -> None:
        values = _reals(stored)
        if not (finite := np.isfinite(values)).all():
            nan, values = int(np.isnan(values).sum()), values[finite]
            self.nan, self.inf = self.nan + nan, self.inf + stored.size - values.size - nan
        if not values.size:
            return
        part, is_whole = Statistics(), stored.dtype.kind in "biu"
        # The extremes of integers stay exact, which float64 would not be.
        part._min, part._max = (
            (int(stored.min()), int(stored.max()))
            if is_whole
            else (float(values.min()), float(values.max()))
        )
        part._count, part._scale = values.size, _scale_for(max(-part._min, part._max))
        values /= part._scale or 1
        part._mean = float(values.mean())
        values -= part._mean
        part._squares = float(np.square(values, out=values).sum())
        self.merge(part)

    def merge(self, other: "Statistics") -> None:
        self.nan, self.inf = self.nan + other.nan, self.inf + other.inf
        if not other._count:
            return
        self._min = min(self._min, other._min) if self._count else other._min
        self._max = max(self._max, other._max) if self._count else other._max
        count, scale = self._count + other._count, max(self._scale, other._scale)
        ours, theirs = self._scale / (scale or 1), other._scale / (scale or 1)
        gap = other._mean * theirs - self._mean * ours
        self._squares = self._squares * ours**2 + other._squares * theirs**2
        self._squares += gap**2 * (self._count * other._count / count)
        self._mean = self._mean * ours + gap * (other._count / count)
        self._count, self._scale = count, scale

    def as_dict(self) -> dict[str, Any]:
        count, scale = self._count, self._scale
        return {
            "min": self._min,
            "max": self._max,
            "mean": self._mean * scale if count else None,
            "std": math.sqrt(self._squares / count) * scale if count else None,
            "nan": self.nan,
            "inf": self.inf,
        }


def _parts(
    checkpoint: Checkpoint, names: Sequence[str], progress: Progress
) -> Iterator[tuple[str, Array]]:
    progress.expect(sum(checkpoint[name].nbytes for name in names))
    for tensor in checkpoint._outgoing(names):
        for box in boxes(tensor.shape, tensor.dtype.itemsize, tensor.staging_bytes):
            values = tensor.read(box).reshape(-1)
            for at in range(0, values.size, ELEMENTS_AT_ONCE):
                yield tensor.name, values[at : at + ELEMENTS_AT_ONCE]
            progress.advance(values.nbytes)


def statistics_of(
    checkpoint: Checkpoint, names: Sequence[str], progress: Progress
) -> dict[str, Statistics]:
    """For those of `names` that hold numbers. A tied tensor is read once."""
    entries = checkpoint._index.entries
    read = {entries[name]: name for name in names if _has_numbers(entries[name])}
    found = {entry: Statistics() for entry in read}
    for name, values in _parts(checkpoint, list(read.values()), progress):
        found[entries[name]].add(values)
    return {name: found[entries[name]] for name in names if entries[name] in found}


def count_not_finite(checkpoint: Checkpoint, progress: Progress) -> dict[str, dict[str, int]]:
    """The counts of NaN and Inf in each tensor that has any. The one pass checks checksums too."""
    checkpoint._require_readable(checkpoint)
    if checkpoint._index.check_containers is not None:
        with checkpoint._source.distrusting_on_error():
            checkpoint._index.check_containers()
    first_names: dict[Entry, str] = {}
    for name, entry in checkpoint._index.entries.items():
        first_names.setdefault(entry, name)
    found: dict[str, dict[str, int]] = {}
    for name, values in _parts(checkpoint, list(first_names.values()), progress):
        if not is_numeric(values.dtype) or values.dtype.kind in "biu":
            continue
        with np.errstate(all="ignore"):
            if not is_finite(values):
                bad = values.size - int(np.count_nonzero(np.isfinite(values := real(values))))
                counts = found.setdefault(name, {"nan": 0, "inf": 0})
                counts["nan"] += (nan := int(np.count_nonzero(np.isnan(values))))
                counts["inf"] += bad - nan
    return found
