"""Casts values as they are read, and warns of the tensors whose values did not survive."""

from typing import Any

import numpy as np

from tensorquay.plugin_api import _warnings as warnings
from tensorquay.tensor_io._formats.parsing import listed
from tensorquay.tensor_io._model import dtypes, stand_ins
from tensorquay.tensor_io._model.index import Array, Entry
from tensorquay.tensor_io._read.planner import Destination

_MOST_NAMED = 20
# A tensor that torch has quantized is listed as its components, and one of these has its values.
_QUANTIZED_COMPONENTS = ("int_repr", "packed")


class Casts:
    """The casts of one call. Workers note what happens, and the caller's thread reports it."""

    def __init__(self) -> None:
        self._overflowed: dict[str, np.dtype[Any]] = {}
        self._passed_over: list[str] = []

    def into(
        self, name: str, entry: Entry, destination: Destination, dtype: np.dtype[Any]
    ) -> Destination:
        """What the planner should fill in place of `destination`, whose elements are `dtype`."""
        is_plain = not stand_ins.is_stand_in(entry.dtype)
        if dtype == entry.dtype or (is_plain and _holds_every_value(dtype, entry.dtype)):
            return destination
        return _CheckedDestination(self, name, destination, dtype)

    def cast(self, name: str, values: Array, dtype: np.dtype[Any]) -> Array:
        if values.dtype == dtype:
            return values
        with np.errstate(all="ignore"):  # NumPy warns for only some types, and names no tensor.
            cast = stand_ins.cast(values, dtype)
        self.check(name, values, cast)
        return cast

    def check(self, name: str, values: Array, cast: Array) -> None:
        if name not in self._overflowed and _has_overflowed(values, cast):
            self._overflowed[name] = cast.dtype

    def note_if_quantized(self, name: str, entry: Entry) -> None:
        """For each tensor of a call that was given a dtype."""
        is_component = entry.dtype.kind in "iu" and name.split("/")[-1] in _QUANTIZED_COMPONENTS
        if entry.packing is not None or is_component:
            self._passed_over.append(name)

    def take_losses(self) -> list[str]:
        """Describes what has been noted since the last call."""
        losses = []
        for dtype in dict.fromkeys(self._overflowed.values()):
            names = sorted(name for name, cast in self._overflowed.items() if cast == dtype)
            losses.append(
                f"values of {listed(names, _MOST_NAMED)} overflow {stand_ins.shown(dtype)}, "
                "so they are lost; choose a dtype with a wider range for these tensors"
            )
        if self._passed_over:
            losses.append(
                "the dtype does not apply to quantized tensors, so these stay as they are stored: "
                + listed(self._passed_over, _MOST_NAMED)
            )
        self._overflowed, self._passed_over = {}, []
        return losses

    def warn(self) -> None:
        for loss in self.take_losses():
            warnings.warn(loss, RuntimeWarning, stacklevel=4)


class _CheckedDestination:
    def __init__(
        self, casts: Casts, name: str, destination: Destination, dtype: np.dtype[Any]
    ) -> None:
        self._casts, self._name, self._destination, self._dtype = casts, name, destination, dtype

    def __setitem__(self, box: Any, values: Array) -> None:
        if isinstance(self._destination, np.ndarray):  # The host's memory needs no staged copy.
            with np.errstate(all="ignore"):
                stand_ins.assign(self._destination[box], values)
            self._casts.check(self._name, values, self._destination[box])
        else:
            self._destination[box] = self._casts.cast(self._name, values, self._dtype)


def _holds_every_value(dtype: np.dtype[Any], stored: np.dtype[Any]) -> bool:
    return dtype.kind == "f" and dtype.itemsize >= 4 and stored.itemsize < dtype.itemsize


def _has_overflowed(values: Array, cast: Array) -> bool:
    """Whether a value left the range. Rounding does not count, nor does what was NaN before."""
    if not values.size or not all(dtypes.BY_NAME.key_of(it.dtype) for it in (values, cast)):
        return False
    if _holds_every_value(cast.dtype, values.dtype) and dtypes.is_floating(values.dtype):
        return False
    with np.errstate(all="ignore"):
        if cast.dtype.kind in "iu":
            limits, real = np.iinfo(cast.dtype), stand_ins.real(values).real
            return not limits.min - 1 < real.min().item() <= real.max().item() < limits.max + 1
        if stand_ins.is_finite(cast):
            return False
        values, cast = stand_ins.real(values), stand_ins.real(cast)
        # A type without infinities makes NaN of them.
        lost = (np.isinf(cast) & np.isfinite(values)) | (np.isnan(cast) & ~np.isnan(values))
        return bool(lost.any())
