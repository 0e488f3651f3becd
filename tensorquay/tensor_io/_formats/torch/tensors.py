"""PyTorch's storages, and the tensors that a pickle describes as views of them."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorquay.plugin_api._errors import Error, UnimplementedError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats import zip as _zip
from tensorquay.tensor_io._formats.parsing import corrupt, extended_dtype, listed
from tensorquay.tensor_io._formats.torch.pickle import DICT, Call, Global, Persistent
from tensorquay.tensor_io._model import stand_ins
from tensorquay.tensor_io._model.checksums import CRC32
from tensorquay.tensor_io._model.dtypes import BY_NAME, DtypeTable
from tensorquay.tensor_io._model.index import Array, Entry, Packing, Piece, Shape
from tensorquay.tensor_io._model.limits import TREE_DEPTH, element_count

STORAGE_DTYPES = {
    "Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16",
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8",
    "Bool": "bool", "ComplexDouble": "complex128", "ComplexFloat": "complex64",
    "QInt8": "int8", "QInt32": "int32", "QUInt8": "uint8", "QUInt4x2": "uint8",
    "QUInt2x4": "uint8", "Untyped": "uint8", "_Untyped": "uint8",
}  # fmt: skip
FLOAT4 = "float4_e2m1fn_x2"
HALF_COMPLEX = ("complex32", "bcomplex32")  # Only newer releases of ml_dtypes have them.
_DTYPES = DtypeTable(
    {name: name for name in (*BY_NAME, *HALF_COMPLEX)}
    | dict.fromkeys(("bits8", "bits1x8", "bits2x4", "bits4x2", FLOAT4), "uint8")
    | {"bits16": "uint16"}
)

_PARAMETERS = {
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch.nn.parameter.Parameter",
}
_SUBCLASSES = {
    f"torch.{module}._rebuild_from_type{version}"
    for module in ("_tensor", "tensor")
    for version in ("", "_v2")
}
_FROM_DEVICES = {
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
    "torch._utils._rebuild_device_tensor_from_numpy",
    "torch._utils._rebuild_xla_tensor",
}
_TENSOR_V1, _TENSOR_V2 = "torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"


class Reference(NamedTuple):
    """What a pickle says of a storage."""

    key: str
    kind: str
    length: int
    window: tuple[int, int] | None
    """The first element and the length of an old storage that is a view of another."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return _DTYPES[STORAGE_DTYPES[self.kind]]

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize


def reference(persistent: Persistent, location: Location) -> Reference | None:
    """Returns None for what is no storage, such as the source that old files keep of a class."""
    match persistent.id:
        case ("storage", Global(name), str(key), _, int(count), *_) if count >= 0:
            kind = name.rpartition(".")[2].removesuffix("Storage")
            if kind not in STORAGE_DTYPES:
                raise UnimplementedError(
                    f"{listed([name])} is not a known kind of storage: load it with torch.load",
                    url=str(location),
                )
            match persistent.id[5:7]:
                case () | (None,):
                    return Reference(key, kind, count, None)
                case ((_, int(first), int(size)),) if 0 <= first <= first + size <= count:
                    return Reference(key, kind, count, (first, size))
    if storage_key(persistent) is not None:
        raise corrupt(location, "the pickle's reference to a storage is malformed")
    return None


def storage_key(persistent: Persistent) -> str | None:
    match persistent.id:
        case ("storage", _, str(key), *_):
            return key
    return None


@dataclass(frozen=True, slots=True)
class Storage:
    """Where the bytes of a storage are. Those of a compressed one are in `member`."""

    offset: int
    nbytes: int
    crc: int | None = None
    swapped: bool = False
    member: _zip.Member | None = None


class View(NamedTuple):
    """A tensor. Equal views are tied. Positions and strides count elements."""

    storage: Storage
    dtype_name: str
    first: int
    shape: Shape
    strides: Shape
    conjugate: bool = False
    negate: bool = False


def unwrap(node: Any, attributes: list[Any], location: Location) -> Any:
    """The plain tensor in a parameter or a subclass. Their own state is added to `attributes`."""
    for _ in range(TREE_DEPTH.most):
        match node:
            case Call(name=name, args=(data, *_)) if name in _PARAMETERS or name in _FROM_DEVICES:
                attributes += [*node.args[3:4], node.state]
                node = data
            case Call(name=name, args=(build, kind, tuple(args), state)) if name in _SUBCLASSES:
                if build == Global("torch._utils._rebuild_wrapper_subclass"):
                    return Call(kind, state=state)
                attributes.append(state)
                node = Call(build, args)
            case Persistent(id=("module", kind, *_)):
                node = kind
            case _:
                return node
    raise corrupt(location, "a parameter is wrapped in itself without end")


def as_components(node: Any) -> Any:
    """Turns a sparse or quantized tensor into a dict of its components."""
    fields: dict[str, Any]
    match node:
        case Call(name="torch._utils._rebuild_sparse_tensor", args=(layout, tuple(data))):
            match layout:
                case Call(args=(str(layout_name),)) if layout_name == "torch.sparse_coo":
                    keys = ["indices", "values", "shape"]
                case Call(args=(str(layout_name),)):
                    keys = ["compressed_indices", "plain_indices", "values", "shape"]
                case _:
                    return node
            fields = {"layout": layout_name, **dict(zip(keys, data, strict=False))}
        case Call(name="torch._utils._rebuild_qtensor", args=(storage, _, _, _, tuple(how), *_)):
            match storage:
                case Persistent(id=(_, Global(kind), *_)) if "x" not in kind:
                    fields = {"int_repr": Call(Global(_TENSOR_V1), node.args[:4])}
                case _:  # Each byte holds several values, which a view cannot address.
                    fields = {"packed": storage, "first": node.args[1], "shape": node.args[2]}
                    fields["strides"] = node.args[3]
            fields.update(zip(("scale", "zero_point", "axis"), how[1:4], strict=False))
        case _:
            return node
    return Call(DICT, pairs=list(fields.items()))


class Views:
    def __init__(self, storages: Mapping[str, Storage | Error], location: Location) -> None:
        self._storages, self._location = storages, location

    def view(self, node: Any, name: str) -> View | None:
        """Returns None if `node` is not a tensor that can be read."""
        flags: tuple[Any, ...] = ()
        match node:
            case Persistent() if found := reference(node, self._location):
                storage, dtype_name = self._storage(node)
                count = found.window[1] if found.window else found.length
                return View(storage, dtype_name, 0, (count,), (1,))
            case Call(name=builder, args=args) if builder in (_TENSOR_V1, _TENSOR_V2):
                storage, dtype_name = self._storage(args[0] if args else None)
                flags = args[6:7]
            case Call(name="torch._utils._rebuild_tensor_v3", args=args) if len(args) > 6:
                storage, flags = self._storage(args[0])[0], args[7:8]
                dtype_name = args[6].name.removeprefix("torch.") if type(args[6]) is Global else ""
                if not _is_known(dtype_name):
                    return None
            case _:
                return None
        match args[1:4]:
            case (int(first), tuple(shape), tuple(strides)) if len(shape) == len(strides):
                element_count(shape, name, self._location)
                if all(type(number) is int and number >= 0 for number in (first, *strides)):
                    return View(storage, dtype_name, first, shape, strides, *_lazy_signs(*flags))
        raise corrupt(self._location, f"tensor {listed([name])} has an invalid offset or strides")

    def _storage(self, node: Any) -> tuple[Storage, str]:
        found = reference(node, self._location) if type(node) is Persistent else None
        if found is None:
            raise corrupt(self._location, "a tensor has no storage")
        storage, itemsize = self._storages[found.key], found.dtype.itemsize
        if isinstance(storage, Error):
            raise copy.copy(storage)
        if found.window and storage.crc is None and storage.member is None:
            first, count = found.window
            if (first + count) * itemsize > storage.nbytes:
                raise corrupt(self._location, "a view of a storage leaves that storage")
            offset = storage.offset + first * itemsize
            storage = replace(storage, offset=offset, nbytes=count * itemsize)
        elif found.window:
            raise corrupt(self._location, "a zip checkpoint cannot have views of storages")
        return storage, STORAGE_DTYPES[found.kind]

    def entry(self, view: View, name: str) -> Entry:
        storage, dtype, shape = view.storage, _DTYPES[view.dtype_name], view.shape
        piece = Piece(self._location, storage.offset, 0)
        if 0 in shape:
            if storage.crc is not None:
                piece.checksum, piece.digests = CRC32, CRC32.digest(b"")
        else:
            # The stride of an axis of one element is arbitrary.
            strides = tuple(
                step * dtype.itemsize * (size > 1)
                for size, step in zip(shape, view.strides, strict=True)
            )
            first = view.first * dtype.itemsize
            last = first + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
            if last + dtype.itemsize > storage.nbytes:
                raise corrupt(self._location, f"tensor {listed([name])} leaves its storage")
            piece = self._piece(view, first, last + dtype.itemsize, strides)
        return Entry(name, dtype, shape, (piece,), _packing(view.dtype_name, shape))

    def _piece(self, view: View, first: int, end: int, strides: Shape) -> Piece:
        storage, itemsize = view.storage, _DTYPES[view.dtype_name].itemsize
        if storage.member or view.conjugate or view.negate:
            stored_size = storage.member.stored_size if storage.member else storage.nbytes
            decode = partial(_decode, view, first, strides)
            piece = Piece(self._location, storage.offset, stored_size, decode=decode)
            piece.unpack = partial(_unpack, self._location, storage)
            piece.unchecked = storage.crc is None
            return piece
        if storage.crc is None:
            piece = Piece(self._location, storage.offset + first, end - first)
        else:
            digests = storage.crc.to_bytes(4)
            piece = Piece(self._location, storage.offset, storage.nbytes, CRC32, digests)
            piece.first = first
        piece.swapped = storage.swapped and itemsize > 1
        if not _is_c_order(view.shape, strides, itemsize):
            piece.strides = strides
        return piece


def blank_entry(name: str, dtype_name: str, shape: Shape) -> Entry | None:
    """An entry that has yet to get its pieces, or None if torch's dtype cannot be read."""
    if not _is_known(dtype_name):
        return None
    return Entry(name, _DTYPES[dtype_name], shape, (), _packing(dtype_name, shape))


def _is_known(dtype_name: str) -> bool:
    is_missing = dtype_name in HALF_COMPLEX and extended_dtype(dtype_name) is None
    return not is_missing and dtype_name in _DTYPES


def _packing(dtype_name: str, shape: Shape) -> Packing | None:
    if dtype_name != FLOAT4:
        return None
    return Packing("F4", (*shape[:-1], 2 * math.prod(shape[-1:])))


def _lazy_signs(metadata: Any = None) -> tuple[bool, bool]:
    """PyTorch stores `x.conj()` as `x` and a flag, and likewise some negations."""
    pairs = metadata.pairs[:8] if type(metadata) is Call else []
    flags = [key for key, value in pairs if value is True]
    return "conj" in flags, "neg" in flags


def _is_c_order(shape: Shape, strides: Shape, step: int) -> bool:
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != step:
            return False
        step *= size
    return True


def _unpack(location: Location, storage: Storage, stored: memoryview, verify: bool) -> memoryview:
    if storage.member:
        return _zip.unpack(location, storage.member, stored, verify and storage.crc is not None)
    if verify and storage.crc not in (None, CRC32.value(stored)):
        raise corrupt(location, "a storage fails its CRC32 checksum")
    return memoryview(bytes(stored))  # The stored bytes are part of a larger request's memory.


def _decode(view: View, first: int, strides: Shape, data: memoryview, verify: bool) -> Array:
    values: Array = np.ndarray(view.shape, _DTYPES[view.dtype_name], data, first, strides)
    if not (view.storage.swapped or view.conjugate or view.negate):
        return values
    values = values.copy()
    if view.storage.swapped:
        values.byteswap(inplace=True)
    if view.conjugate and values.dtype.kind == "c":
        np.conjugate(values, out=values)
    if view.negate and values.dtype.kind != "b":
        np.negative(numbers := stand_ins.real(values), out=numbers)
    return values
