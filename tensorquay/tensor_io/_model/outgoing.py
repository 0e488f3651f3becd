"""What every format writer is given."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np

from tensorquay.filesystems._core.survey import Listing
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._model.host_memory import Pin, pinned_buffers
from tensorquay.tensor_io._model.index import Array, Packing, Shape

STAGING_BYTES = 8 << 20


def view_of(array: Array, box: Iterable[slice]) -> Array:
    """A box of an array. Unlike plain indexing, it is a view even of an array with no axes."""
    key: Any = (*box, ...)
    view: Array = array[key]
    return view


def raw_bytes(array: Array) -> memoryview:
    """The memory of a C-contiguous array, whatever its dtype."""
    try:
        return array.data.cast("B")
    except (TypeError, ValueError):  # It is empty, or the buffer protocol lacks its dtype.
        return array.reshape(-1).view(np.uint8).data


@dataclass(slots=True, eq=False)
class DeviceSource:
    """The values of a tensor on a device that copies fastest into pinned memory."""

    dtype: np.dtype[Any]
    shape: Shape
    copy_out: Callable[[tuple[slice, ...], Array], None]
    """Copies a box into a C-contiguous array, and returns when the values are there."""
    pin: Pin

    def __call__(self, box: tuple[slice, ...]) -> Array:
        cut = [len(range(size)[rows]) for size, rows in zip(self.shape, box, strict=False)]
        shape = (*cut, *self.shape[len(box) :])
        memory = pinned_buffers.take(math.prod(shape) * self.dtype.itemsize, self.pin)
        self.copy_out(box, values := memory.view(self.dtype).reshape(shape))
        return values


@dataclass(slots=True, eq=False)
class OutgoingTensor:
    """A tensor to be written, wherever its values are: in memory, on a device or in a file."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape
    source: Array | Callable[[tuple[slice, ...]], Array]
    """The values, or a function that brings a box of them (slices of leading axes) to the host."""
    packing: Packing | None = None
    staging_bytes: int = STAGING_BYTES
    """How much to ask of `source` at a time."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, box: tuple[slice, ...] = ()) -> Array:
        """The values in `box`, all by default, C-contiguous and in native byte order."""
        values = self.source(box) if callable(self.source) else view_of(self.source, box)
        return np.asarray(values, self.dtype, order="C")

    def whole(self, *, any_size: bool = False) -> memoryview | None:
        """The bytes of a tensor that needs no staging, by default a small one, or else None."""
        array = self.source
        if (
            type(array) is np.ndarray
            and 0 < array.nbytes <= (math.inf if any_size else self.staging_bytes)
            and array.dtype == self.dtype
            and array.flags.c_contiguous
        ):
            return raw_bytes(array)
        return None

    def buffers(self) -> Iterable[memoryview]:
        """The bytes in C order, staged in bounded buffers. Can be called more than once."""
        if (data := self.whole()) is not None:
            return (data,)
        parts = boxes(self.shape, self.dtype.itemsize, self.staging_bytes)
        return (raw_bytes(self.read(box)) for box in parts)


def boxes(shape: Shape, itemsize: int, most_bytes: int) -> Iterator[tuple[slice, ...]]:
    """Cuts a tensor, in C order, into boxes of at most `most_bytes` (or one element)."""
    nbytes = math.prod(shape) * itemsize
    if nbytes <= most_bytes or not shape:
        yield from [()] if nbytes else []
    elif rows := most_bytes // (nbytes // shape[0]):
        for row in range(0, shape[0], rows):
            yield (slice(row, min(row + rows, shape[0])),)
    else:
        for row in range(shape[0]):
            for box in boxes(shape[1:], itemsize, most_bytes):
                yield (slice(row, row + 1), *box)


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


S = TypeVar("S", bound=_Sized)


def batches(tensors: Iterable[S], most_bytes: int) -> Iterator[list[S]]:
    """Consecutive tensors that fit in `most_bytes`. A larger tensor is a batch of its own."""
    batch: list[S] = []
    total = 0
    for tensor in tensors:
        nbytes = tensor.nbytes
        if batch and total + nbytes > most_bytes:
            yield batch
            batch, total = [], 0
        batch.append(tensor)
        total += nbytes
    if batch:
        yield batch


@dataclass(kw_only=True, eq=False)
class WriteJob:
    """One checkpoint to write. A writer refuses what it cannot hold before it writes anything."""

    location: Location
    storage_options: Mapping[str, Any] | None = field(repr=False)
    tensors: Sequence[OutgoingTensor]
    metadata: Mapping[str, str]
    """The user's metadata."""
    annotations: Mapping[str, str]
    """Our own keys (version, tree, aliases). Empty for a flat dict of untied NumPy arrays."""
    max_shard_size: int
    checksum_chunk: int | None = None
    listings: Sequence[Listing] = ()
    advance: Callable[[int], None]
    """The writer calls this with each count of tensor bytes that it has written."""
