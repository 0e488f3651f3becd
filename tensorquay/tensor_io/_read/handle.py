"""The lazy handle of one tensor."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorquay._imports import deferred
from tensorquay.plugin_api._errors import InvalidArgumentError, UnimplementedError
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model import stand_ins
from tensorquay.tensor_io._model.index import Array, Entry, Shape
from tensorquay.tensor_io._model.layout import c_strides, overlap
from tensorquay.tensor_io._model.outgoing import OutgoingTensor
from tensorquay.tensor_io._read.casts import Casts
from tensorquay.tensor_io._read.materialize import LoadOptions, materialize
from tensorquay.tensor_io._read.planner import ReadPlan
from tensorquay.tensor_io._read.points import Points
from tensorquay.tensor_io._read.selection import select

if TYPE_CHECKING:
    from tensorquay.tensor_io._read.lookup import index_items, is_array, look_up
    from tensorquay.tensor_io._read.reordering import Reordering
else:
    Reordering = deferred("tensorquay.tensor_io._read.reordering", "Reordering")
    index_items = deferred("tensorquay.tensor_io._read.lookup", "index_items")
    is_array = deferred("tensorquay.tensor_io._read.lookup", "is_array")
    look_up = deferred("tensorquay.tensor_io._read.lookup", "look_up")


class TensorHandle:
    """Reads a tensor, or a slice of it, on demand. Thread-safe; survives `fork` and pickling."""

    def __init__(self, source: Source, name: str, entry: Entry) -> None:
        self._source = source
        self._name = name
        self._entry = entry

    @property
    def name(self) -> str:
        return self._name

    @property
    def shape(self) -> Shape:
        self._entry.require_readable()
        return (self._entry.packing or self._entry).shape

    @property
    def dtype(self) -> np.dtype[Any] | str:
        """A NumPy dtype, or the name of a sub-byte or quantized type, which reads as `uint8`."""
        self._entry.require_readable()
        packing = self._entry.packing
        return packing.name if packing else stand_ins.real_dtype(self._entry.dtype)

    @property
    def _dtype_name(self) -> str:
        """`str(self.dtype)`, which may have to import ml_dtypes."""
        self._entry.require_readable()
        packing = self._entry.packing
        return packing.name if packing else stand_ins.shown(self._entry.dtype)

    @property
    def nbytes(self) -> int:
        self._entry.require_readable()
        return self._entry.nbytes

    def read(self, *, framework: str = "numpy", device: Any = None, dtype: Any = None) -> Any:
        """The whole tensor."""
        options, name = LoadOptions(framework, device, dtype), self._name
        options.check_device_is_usable(["numpy"])
        return materialize(self._source, {name: self._entry}, {name: "numpy"}, options)[name]

    def __getitem__(self, key: Any) -> Any:
        """Indexes as NumPy does, with lists and arrays too, and fetches only what that needs."""
        if self._entry.packing is not None:
            raise UnimplementedError(
                f"tensor {self._name!r} is packed as {self.dtype}, so it cannot be sliced; "
                "read() gives its bytes"
            )
        if any(map(is_array, items := index_items(key))):
            return self._look_up(items)
        result = stand_ins.real(self._read_slice(tuple(items), for_user=True))
        is_scalar = not result.ndim and not any(item is Ellipsis for item in items)
        return result[()] if is_scalar else result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InvalidArgumentError("a tensor handle has no memory to share; it must be read")
        values: Array = self.read()
        if dtype is not None:
            values = (casts := Casts()).cast(self._name, values, np.dtype(dtype))
            casts.warn()
        return values

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a tensor with no axes")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        if self._entry.problem is not None:
            return f"<TensorHandle {self._name!r} unreadable>"
        return f"<TensorHandle {self._name!r} {self._dtype_name} {self.shape}>"

    def _read_slice(self, key: Any, *, bulk: bool = False, for_user: bool = False) -> Array:
        self._entry.require_readable()
        selection = select(self._entry.shape, key)
        touched = partial(overlap, self._entry, ranges=selection.ranges)
        self._source.check_sizes(piece.file for piece in filter(touched, self._entry.pieces))
        empty = stand_ins.empty_to_hand_out if for_user else np.empty
        result = empty(selection.shape, self._entry.dtype)
        plan = ReadPlan(self._source)
        plan.pages.note_allocated(result)
        plan.add(self._entry, selection.in_stored_order(result), selection.ranges)
        plan.run(bulk=bulk)
        return result

    def _look_up(self, items: list[Any]) -> Array:
        (entry := self._entry).require_readable()
        lookup = look_up(entry.shape, items)
        count, ranges = lookup.points.shape[1], lookup.box.ranges
        parts = []
        for piece in entry.pieces if lookup.axes else ():
            numbers, positions, corner = lookup.inside(entry, piece)
            if len(numbers) and overlap(entry, piece, corner):
                parts.append((piece, corner, Points(lookup.axes, numbers, positions)))
        self._source.check_sizes(piece.file for piece, *_ in parts)
        boxes = stand_ins.empty_to_hand_out((count, *map(len, ranges)), entry.dtype)
        plan = ReadPlan(self._source)
        if count and not lookup.axes:  # The only array is a lone True.
            plan.add(entry, boxes[0, ...], ranges)
        for piece, corner, points in parts:
            plan.add_points(entry, piece, corner, points, boxes)
        plan.run()
        return lookup.arrange(stand_ins.real(boxes))

    def _as_outgoing(self, name: str) -> OutgoingTensor:
        (entry := self._entry).require_readable()
        source = partial(self._read_slice, bulk=True)
        tensor = OutgoingTensor(name, entry.dtype, entry.shape, source, entry.packing)
        # A box has as many whole rows as a compressed piece, or the next would decode that again.
        if entry.is_decoded_whole:
            steps = c_strides(entry.shape, entry.dtype.itemsize)
            shapes = {piece.shape or entry.shape for piece in entry.pieces}
            spans = [n * step for it in shapes for n, step in zip(it, steps, strict=True) if n > 1]
            tensor.staging_bytes = max([tensor.staging_bytes, *spans])
        elif len(entry.pieces) == 1 and (strides := entry.pieces[0].strides):
            tensor.source = Reordering(entry, strides, source)
        return tensor
