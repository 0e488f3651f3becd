"""Allocates and finishes the tensors that go to one place, whole or as this process's boxes."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from tensorquay.plugin_api._errors import ResourceExhaustedError
from tensorquay.tensor_io._frameworks import Exchanging, Framework, Ranges
from tensorquay.tensor_io._model.index import Entry
from tensorquay.tensor_io._read.casts import Casts
from tensorquay.tensor_io._read.planner import Destination, ReadPlan

if TYPE_CHECKING:
    from tensorquay.tensor_io._read.mapped import MappedFiles


class _Part(NamedTuple):
    """A tensor of which this process reads only some boxes."""

    result: Entry
    """Has the shape and the dtype of the tensor that is made."""
    boxes: list[Ranges]
    """In the tensor that is made."""
    is_divided: bool
    """Whether other processes hold the rest of that tensor. If not, it is the only box."""


class Group:
    """Tensors of one framework for one device or sharding. With `box`, only that part of each."""

    def __init__(
        self,
        framework: Framework,
        device: Any,
        box: Ranges | None,
        dtype_for: Callable[[Entry], np.dtype[Any]] | None,
    ) -> None:
        self.framework = framework
        self.tensors: dict[str, dict[Entry, Any]] = {}
        """By kind. The caller adds the entries, and `finish` gives them their tensors."""
        self._device, self._box, self._dtype_for = framework.resolve_device(device), box, dtype_for
        self._parts: dict[Entry, _Part] = {}
        self._filled: dict[Entry, Any] = {}
        """For all kinds, so that a parameter and a tensor can share their memory."""

    def entries(self) -> Collection[Entry]:
        first, *others = self.tensors.values()
        return {entry: None for it in (first, *others) for entry in it} if others else first

    def find_boxes(self) -> list[int]:
        """Call it once all entries are added. Gives the stored size of each box that it finds."""
        for entry in () if self._device is None and self._box is None else self.entries():
            shape = entry.shape if self._box is None else tuple(map(len, self._box))
            dtype = entry.dtype if self._dtype_for is None else self._dtype_for(entry)
            result = replace(entry, shape=shape, dtype=dtype)
            if (boxes := self.framework.local_boxes(result, self._device)) is not None:
                self._parts[entry] = _Part(result, boxes, is_divided=True)
            elif self._box is not None:
                self._parts[entry] = _Part(result, [tuple(map(range, shape))], is_divided=False)
        return [_nbytes(entry, box) for entry, part in self._parts.items() for box in part.boxes]

    def nbytes(self, entry: Entry) -> int:
        part = self._parts.get(entry)
        return entry.nbytes if part is None else sum(_nbytes(entry, box) for box in part.boxes)

    def boxes_by_rank(self, entry: Entry, rank: int, size: int) -> list[list[Ranges]] | None:
        """What each of `size` ranks needs of `entry`, if the framework can move it between them."""
        if self._box is None and entry in self._parts and hasattr(self.framework, "all_to_all"):
            return cast(Exchanging, self.framework).boxes_by_rank(entry, self._device, rank, size)
        return None

    def prepare(
        self,
        entries: Iterable[Entry],
        plan: ReadPlan,
        casts: Casts,
        names: dict[Entry, str],
        mapped: "MappedFiles | None",
    ) -> None:
        """Plans to fill new memory. `names` has one for each entry that may be cast."""
        allocate, device, dtype_for = self.framework.allocate, self._device, self._dtype_for
        filled, parts, mapped = self._filled, self._parts, mapped if device is None else None
        try:
            for entry in entries:
                dtype = entry.dtype if dtype_for is None else dtype_for(entry)
                if parts and entry in parts:
                    name = names.get(entry, entry.name)
                    for box, destination in self.allocate_boxes(entry, casts, name).items():
                        plan.pages.note_allocated(destination)
                        plan.add(entry, destination, box)
                elif mapped and (view := mapped.view(entry, dtype, plan)) is not None:
                    filled[entry] = view
                else:
                    filled[entry] = made = allocate(entry, dtype, device)
                    plan.pages.note_allocated(made)
                    plan.add(
                        entry, casts.into(names[entry], entry, made, dtype) if dtype_for else made
                    )
        except MemoryError as cause:
            raise ResourceExhaustedError(
                f"no memory for tensor {entry.name!r}; read slices, or use iter_tensors"
            ) from cause

    def finish(self) -> None:
        """Makes the tensors of the entries that have been prepared, and since then read."""
        finish, device, parts = self.framework.finish, self._device, self._parts
        for kind, tensors in self.tensors.items():
            for entry, filled in self._filled.items():
                if entry not in tensors:
                    continue
                if not parts or (part := parts.get(entry)) is None:
                    tensors[entry] = finish(entry, filled, kind, device)
                elif part.is_divided:
                    tensors[entry] = self.framework.join(part.result, filled, kind, device)
                else:
                    tensors[entry] = finish(part.result, filled[part.boxes[0]], kind, device)
        self._filled.clear()

    def allocate_boxes(self, entry: Entry, casts: Casts, name: str) -> dict[Ranges, Destination]:
        """What to fill before `finish`, for each box of the stored tensor that is needed here."""
        result, boxes, _ = self._parts[entry]
        filled = self._filled[entry] = {}
        destinations = {}
        outer = tuple(map(range, entry.shape)) if self._box is None else self._box
        for box in boxes:
            sized = replace(entry, shape=tuple(map(len, box)))
            filled[box] = made = self.framework.allocate(sized, result.dtype, self._device)
            stored = tuple(rows[it.start : it.stop] for it, rows in zip(box, outer, strict=True))
            destinations[stored] = casts.into(name, entry, made, result.dtype)
        return destinations


def _nbytes(entry: Entry, box: Ranges) -> int:
    return math.prod(map(len, box)) * entry.dtype.itemsize
