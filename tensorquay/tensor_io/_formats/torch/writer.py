"""Writes the zip archive of `torch.save`, with only what `torch.load(weights_only=True)` reads."""

import json
import pickle
import struct
import sys
from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from tensorquay._crc import crc32
from tensorquay.tensor_io._formats import writing
from tensorquay.tensor_io._formats.record import lazy
from tensorquay.tensor_io._formats.torch.pickle import OPERATIONS
from tensorquay.tensor_io._formats.torch.reader import METADATA_MEMBER, NAMES_KEY, PICKLE_CRC_KEY
from tensorquay.tensor_io._formats.torch.tensors import FLOAT4, HALF_COMPLEX, STORAGE_DTYPES
from tensorquay.tensor_io._formats.torch.values import DTYPE_NAMES
from tensorquay.tensor_io._formats.zip_writer import writing_zip
from tensorquay.tensor_io._model import dtypes, stand_ins
from tensorquay.tensor_io._model.annotations import stored_tree
from tensorquay.tensor_io._model.index import FlatTree, TensorRef
from tensorquay.tensor_io._model.layout import c_strides
from tensorquay.tensor_io._model.limits import INDEX_BYTES
from tensorquay.tensor_io._model.outgoing import OutgoingTensor, WriteJob
from tensorquay.tensor_io._model.tree import MODULE_VERSIONS, Instance, Value

_FOLDER = "archive/"
_MOST_INTEGER_BITS = 2039  # The restricted unpickler reads integers of up to 255 bytes.
_DIRECTORY_BYTES_PER_MEMBER = 170
# The first kind of storage for each dtype. Newer dtypes have none, and use an untyped storage.
_STORAGE_KINDS = {dtype: kind for kind, dtype in reversed(STORAGE_DTYPES.items())}
_TEXTS = ("numpy.str", "torch.version")
_CALLED_WITH_TEXT = {
    "torch.device": "torch.device",
    "torch.layout": "torch.serialization._get_layout",
}


_warn_if_passed_over = lazy("rivals", "warn_if_passed_over")  # It imports the list of formats.


def _dtype_name(tensor: OutgoingTensor) -> str | None:
    if tensor.packing is not None:
        is_paired = tensor.shape and tensor.packing.shape == (
            *tensor.shape[:-1],
            2 * tensor.shape[-1],
        )
        return FLOAT4 if is_paired and tensor.packing.name == "F4" else None
    name = stand_ins.name_of(tensor.dtype)
    return name if name in dtypes.BY_NAME or name in HALF_COMPLEX else None


def holds_dtype(tensor: OutgoingTensor) -> bool:
    return _dtype_name(tensor) is not None


def holds_value(node: Any) -> bool:
    """For a leaf, a key or an Instance. A Value may come from a file, and so have any data."""
    match node:
        case int():
            return node.bit_length() <= _MOST_INTEGER_BITS
        case tuple(items) | Value("set", tuple(items)):
            return all(map(holds_value, items))
        case Value("torch.Size", tuple(sizes)):
            return all(type(size) is int and size.bit_length() < 64 for size in sizes)
        case Value("torch.dtype", str(name)):
            return name in DTYPE_NAMES
        case Value("complex", (float(), float())) | Value("bytearray", bytes()):
            return True
        case Value(name, str()):
            return name in _TEXTS or name in _CALLED_WITH_TEXT
    return type(node) not in (Value, Instance)


class _Pickler:
    """Python's own pickler cannot name torch's classes without importing them."""

    def __init__(self, job: WriteJob, aliases: dict[str, str]) -> None:
        self.operations: list[bytes] = [pickle.PROTO + b"\2"]
        self.names: list[str] = []
        """Those of the tensors, in the order of the pickle."""
        self._add, self._aliases = self.operations.append, aliases
        self._tensors = {it.name: (str(key), it) for key, it in enumerate(job.tensors)}
        self._memo: dict[Any, bytes] = {}
        self._count = 0

    def push(self, node: Any) -> None:
        add, kind = self._add, type(node)
        if kind is str:
            text = node.encode(errors="surrogatepass")
            add(pickle.BINUNICODE + struct.pack("<I", len(text)) + text)
        elif kind is float:
            add(pickle.BINFLOAT + struct.pack(">d", node))
        elif kind in (int, bool) or node is None:
            add(pickle.dumps(node, 2)[2:-1])
        elif kind is _Name:
            self._name(node)
        elif kind is tuple:
            self._marked(node, pickle.TUPLE)
            self._number()
        elif kind is list:
            add(pickle.EMPTY_LIST)
            self._number()
            self._marked(node, pickle.APPENDS)
        elif kind is TensorRef:
            self.names.append(node.name)
            self._tensor(replace(node, name=self._aliases.get(node.name, node.name)))
        elif kind is bytes:
            self._call("_codecs.encode", node.decode("latin1"), "latin1")
        elif kind is Value:
            self._value(node.type_name, node.data)
        elif isinstance(node, np.generic):
            self.push(node.item())
        else:
            self._mapping(node)

    def _number(self, key: Any = None) -> None:
        """Numbers each object as torch does, which the reader's limit on objects counts on."""
        number = struct.pack("<I", self._count)
        self._add(pickle.LONG_BINPUT + number)
        self._memo[key], self._count = pickle.LONG_BINGET + number, self._count + 1

    def _marked(self, items: Iterable[Any], operation: bytes) -> None:
        self._add(pickle.MARK)
        for item in items:
            self.push(item)
        self._add(operation)

    def _name(self, name: str) -> None:
        if name in self._memo:
            self._add(self._memo[name])
            return
        module, _, attribute = name.rpartition(".")
        self._add(pickle.GLOBAL + f"{module}\n{attribute}\n".encode())
        self._number(name)

    def _call(self, name: str, *arguments: Any) -> None:
        self._name(name)
        self.push(arguments)
        self._add(pickle.REDUCE)
        self._number()

    def _mapping(self, node: Any) -> None:
        if type(node) is Counter:
            self._call("collections.Counter", dict(node))
            return
        if type(node) is OrderedDict:
            self._call("collections.OrderedDict")
        else:
            self._add(pickle.EMPTY_DICT)
            self._number()
        if node:
            self._marked((part for pair in node.items() for part in pair), pickle.SETITEMS)
        if hasattr(node, MODULE_VERSIONS):
            self.push({MODULE_VERSIONS: getattr(node, MODULE_VERSIONS)})
            self._add(pickle.BUILD)

    def _value(self, name: str, data: Any) -> None:
        match name:
            case "set":
                self._call("builtins.set", list(data))
            case "complex":
                self._call("builtins.complex", *data)
            case "bytearray":
                self._call("builtins.bytearray", data)
            case "torch.Size":
                self._call(name, data)
            case "torch.dtype":
                self._name(f"torch.{data}")
            case _ if name in _TEXTS:
                self.push(data)
            case _:
                self._call(_CALLED_WITH_TEXT[name], f"torch.{data}" if "layout" in name else data)

    def _tensor(self, ref: TensorRef) -> None:
        """Tied tensors are one object, or if only one is a parameter, views of one storage."""
        if ref in self._memo:
            self._add(self._memo[ref])
            return
        key, tensor = self._tensors[ref.name]
        if ref.kind.endswith("parameter"):
            self._name("torch._utils._rebuild_parameter")
            self._add(pickle.MARK)
            self._tensor(replace(ref, kind="torch"))
            can_learn = dtypes.is_floating(tensor.dtype) or tensor.dtype.kind == "c"
            rest: list[Any] = [can_learn and "frozen" not in ref.kind, OrderedDict()]
        else:
            dtype = _dtype_name(tensor)
            kind = _STORAGE_KINDS.get(dtype or "")
            self._name(f"torch._utils._rebuild_tensor_v{2 if kind else 3}")
            self._add(pickle.MARK)
            storage = _Name(f"torch.{kind}Storage" if kind else "torch.storage.UntypedStorage")
            count = tensor.nbytes // (tensor.dtype.itemsize if kind else 1)
            self.push(("storage", storage, key, "cpu", count))
            self._add(pickle.BINPERSID)
            strides = c_strides(tuple(size or 1 for size in tensor.shape), 1)
            rest = [0, tensor.shape, strides, False, OrderedDict()]
            rest += [] if kind else [_Name(f"torch.{dtype}")]
        for item in rest:
            self.push(item)
        self._add(pickle.TUPLE)
        self._add(pickle.REDUCE)
        self._number(ref)


class _Name(str):
    """A class or a constant, by its dotted name."""


def write(job: WriteJob) -> None:
    tree, aliases = stored_tree(job.annotations)
    if is_flat := type(tree) is FlatTree:
        tree = {
            name: TensorRef(name, tree.kind)
            for name in (*(it.name for it in job.tensors), *aliases)
        }
    pickler = _Pickler(job, aliases)
    pickler.push(tree)
    OPERATIONS.check(len(pickler.operations), job.location)
    pickled = b"".join(pickler.operations) + pickle.STOP
    INDEX_BYTES.check(len(pickled), job.location)
    INDEX_BYTES.check(_DIRECTORY_BYTES_PER_MEMBER * len(job.tensors), job.location)
    ours = {PICKLE_CRC_KEY: f"{crc32(pickled):08x}"}
    if not is_flat:
        ours[NAMES_KEY] = json.dumps(pickler.names, separators=(",", ":"))
    metadata = writing.encode_metadata(replace(job, annotations={**job.annotations, **ours}))
    del pickler
    _warn_if_passed_over(job.location, job.storage_options)
    with writing_zip(job) as writer:
        writer.add(_FOLDER + "data.pkl", pickled)
        writer.add(_FOLDER + METADATA_MEMBER, metadata)
        writer.add(_FOLDER + "byteorder", sys.byteorder.encode())
        for key, tensor in enumerate(job.tensors):
            writer.add(f"{_FOLDER}data/{key}", b"", tensor.buffers())
        writer.add(_FOLDER + "version", b"3\n")
