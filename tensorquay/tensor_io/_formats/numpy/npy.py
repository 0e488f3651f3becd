"""Reads and writes NumPy's `.npy` format, alone or as a member of an `.npz` archive."""

import ast
import math
import re
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from tensorquay.filesystems._files.writable import open_writable
from tensorquay.plugin_api._errors import InvalidArgumentError, UnimplementedError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.parsing import (
    corrupt,
    extended_dtype,
    is_extended,
    listed,
    require_nothing_inserted,
    warn,
)
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model import stand_ins
from tensorquay.tensor_io._model.index import Array, CheckpointIndex, Entry, Piece, Shape, TensorRef
from tensorquay.tensor_io._model.limits import Limit, element_count
from tensorquay.tensor_io._model.outgoing import OutgoingTensor, WriteJob
from tensorquay.tensor_io._model.tree import leaf_name

_NAME = leaf_name(())  # The format stores no name, and a file's name may change.
ALIGNMENT = 64
PREAMBLE_BYTES = 12
HEADER_BYTES = Limit("size of an .npy header in bytes", 1 << 16)

MAGIC = b"\x93NUMPY"
# The header is a Python literal, so NumPy passes over a comment that names a dtype it lacks.
_DTYPE_COMMENT = re.compile(r"\} # dtype: (\w+)\s*\Z")
# Python 2 wrote `3L`. Strings are matched too, so that a field named "3L" is left as it is.
_PYTHON2_LONG = re.compile(r"""('(?:\\.|[^'\\])*'?|"(?:\\.|[^"\\])*"?|#.*)|(?<=[0-9])L\b""")
# Only these two extended dtypes can be recognised from what np.save writes for them.
_SAVED_BY_NUMPY = {"<V2": "bfloat16", "<f1": "float8_e5m2"}


class Header(NamedTuple):
    dtype: np.dtype[Any]
    """The dtype as it is stored, in either byte order."""
    shape: Shape
    fortran_order: bool
    size: int
    """The size of the header itself, in bytes."""

    @property
    def data_size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def array(self, data: memoryview, verify: bool = False) -> Array:
        order: Any = "F" if self.fortran_order else "C"
        values: Array = np.ndarray(self.shape, self.dtype, data, order=order)
        return values.astype(_native(self.dtype), order="C", copy=False)

    def entry(self, name: str, piece: Piece) -> Entry:
        return Entry(name, _native(self.dtype), self.shape, (piece,))

    def piece(self, location: Location, offset: int) -> Piece:
        """The stored elements, which follow the header at `offset`."""
        piece = Piece(location, offset + self.size, self.data_size)
        if self.fortran_order and len(self.shape) > 1 and piece.nbytes:
            sizes = (math.prod(self.shape[:axis]) for axis in range(len(self.shape)))
            piece.strides = tuple(size * self.dtype.itemsize for size in sizes)
        piece.swapped = self.dtype != _native(self.dtype)
        return piece

    @property
    def is_plain(self) -> bool:
        """False for records with big-endian fields, which one swap of every field may not fix."""
        return self.dtype.names is None or self.dtype == _native(self.dtype)


def _native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.names is None and dtype.isnative else dtype.newbyteorder("=")


def header_size(start: bytes, name: str, location: Location) -> int:
    """The size of a header, from its first `PREAMBLE_BYTES`."""
    if len(start) < PREAMBLE_BYTES or not start.startswith(MAGIC):
        raise corrupt(location, f"{listed([name])} does not start with an .npy header")
    if start[6] not in (1, 2, 3):
        raise UnimplementedError(
            f".npy version {start[6]} is not one of 1 to 3: try a newer tensorquay",
            url=str(location),
        )
    text_at = 10 if start[6] == 1 else 12
    size = text_at + int.from_bytes(start[8:text_at], "little")
    HEADER_BYTES.check(size, location)
    return size


def parse_header(start: bytes, total_size: int, name: str, location: Location) -> Header:
    """Parses the header at the start of a file or member of `total_size` bytes."""
    size = header_size(start, name, location)
    if len(start) < size:
        raise corrupt(location, f"the .npy header of {listed([name])} is incomplete")
    try:
        text = start[10 if start[6] == 1 else 12 : size]
        dtype, shape, fortran_order = _evaluate(text.decode("utf-8" if start[6] == 3 else "latin1"))
    # Python's parser reports deep nesting as a MemoryError.
    except (
        ValueError, TypeError, LookupError, SyntaxError, OverflowError, MemoryError, RecursionError
    ) as error:  # fmt: skip
        raise corrupt(location, f"the .npy header of {listed([name])} is malformed") from error
    if dtype.hasobject:
        raise InvalidArgumentError(
            f"{listed([name])} is an object array, a pickle that could run code. If you trust it, "
            "load it with np.load(allow_pickle=True) and save its parts as plain arrays",
            url=str(location),
        )
    if not dtype.itemsize or dtype.subdtype:
        raise UnimplementedError(
            f"{listed([name])} has the dtype {dtype!s:.200}, which has no elements of its own: "
            "load it with np.load",
            url=str(location),
        )
    element_count(shape, name, location)
    header = Header(dtype, shape, fortran_order, size)
    if (
        size + header.data_size > total_size
        or math.prod(filter(None, shape)) * dtype.itemsize >> 63
    ):
        raise corrupt(
            location,
            f"{listed([name])} has {total_size - size:,} bytes, which do not fit the shape {shape}",
        )
    return header


@lru_cache(maxsize=64)  # A model's layers repeat a few headers.
def _evaluate(text: str) -> tuple[np.dtype[Any], Shape, bool]:
    # Writers in other languages pad with zeros, and write lists and numbers for tuples and bools.
    text = text.rstrip("\0 \t\r\n")
    fields = ast.literal_eval(_PYTHON2_LONG.sub(lambda found: found[1] or "", text))
    descr, shape, fortran_order = fields["descr"], fields["shape"], fields["fortran_order"]
    if len(fields) != 3 or type(shape) not in (tuple, list) or fortran_order not in (False, True):
        raise ValueError("the fields are not those of an .npy header")
    shape, fortran_order = tuple(shape), bool(fortran_order)
    if type(descr) is not str:
        return descr_to_dtype(list(descr)), shape, fortran_order
    comment = _DTYPE_COMMENT.search(text)
    name = comment[1] if comment else _SAVED_BY_NUMPY.get(descr)
    dtype = extended_dtype(name) if name else np.dtype(descr)
    if dtype is None or (comment and descr != _describe(dtype)[0]):
        raise ValueError("the comment is no dtype, or contradicts the description")
    return dtype, shape, fortran_order


def parse(source: Source, location: Location) -> CheckpointIndex:
    start = source.read_start(location, HEADER_BYTES.most)
    size = source.file(location).size
    header = parse_header(start, size, _NAME, location)
    if spare := size - header.size - header.data_size:
        require_nothing_inserted(source, location, size - spare)
        warn(location, f"left out {spare:,} bytes after the array, which may be further arrays")
    if header.is_plain:
        piece = header.piece(location, 0)
    else:
        piece = Piece(location, header.size, header.data_size, decode=header.array, unchecked=True)
    return CheckpointIndex("npy", {_NAME: header.entry(_NAME, piece)}, tree=TensorRef(_NAME))


def _describe(dtype: np.dtype[Any]) -> tuple[Any, str]:
    """The header's description of a dtype, and its comment."""
    if is_extended(dtype):
        return f"|V{dtype.itemsize}", f" # dtype: {stand_ins.name_of(dtype)}"
    return dtype_to_descr(dtype), ""


def encode_header(tensor: OutgoingTensor, location: Location) -> bytes:
    descr, comment = _describe(tensor.dtype)
    shape = tuple(map(int, tensor.shape))
    text = f"{{'descr': {descr!a}, 'fortran_order': False, 'shape': {shape}, }}{comment}"
    text += " " * (-(len(text) + 11) % ALIGNMENT) + "\n"
    HEADER_BYTES.check(10 + len(text), location)
    return MAGIC + b"\x01\x00" + len(text).to_bytes(2, "little") + text.encode()


def holds_dtype(tensor: OutgoingTensor) -> bool:
    return tensor.packing is None and tensor.dtype.itemsize > 0 and not tensor.dtype.hasobject


def write(job: WriteJob) -> None:
    header = encode_header(job.tensors[0], job.location)
    size = len(header) + job.tensors[0].nbytes
    with open_writable(
        job.location.url, size_hint=size, storage_options=job.storage_options
    ) as file:
        file.append(header)
        for buffer in job.tensors[0].buffers():
            file.append(buffer)
            job.advance(len(buffer))
