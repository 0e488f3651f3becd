"""Reads one item: a folder with a tree in `_METADATA`, and an array for each leaf."""

import copy
import re
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from tensorquay.filesystems._core.runtime import runtime
from tensorquay.plugin_api._errors import DataLossError, Error, UnimplementedError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.orbax import ocdbt
from tensorquay.tensor_io._formats.orbax.folder import Folder
from tensorquay.tensor_io._formats.orbax.stores import Files, Store, Stored
from tensorquay.tensor_io._formats.orbax.zarr import MALFORMED, Arrays
from tensorquay.tensor_io._formats.parsing import REFUSALS, corrupt, listed, unreadable, warn
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model import stand_ins
from tensorquay.tensor_io._model.index import Entry, TensorRef
from tensorquay.tensor_io._model.limits import TENSOR_COUNT, TREE_DEPTH
from tensorquay.tensor_io._model.tree import Instance, Path, Value, leaf_name, map_tree
from tensorquay.tensor_io._model.value_types import typed

METADATA = "_METADATA"
_STRINGS, _KEY_IMPLS = "_strings.json", "array_metadatas/process_0"
_SEQUENCE, _MAPPING = 1, 2
_EMPTY: dict[str, Any] = {"Dict": {}, "List": [], "Tuple": (), "None": None, "NamedTuple": None}
_ARRAYS = ("jax.Array", "np.ndarray", "scalar")


class _Leaf(NamedTuple):
    key: str
    """Its path with dots, under which its value is stored."""
    value_type: str
    is_aggregated: bool


class _Branch(dict[Any, Any]):
    """A container that is being filled. A sequence has integers for keys."""


class Item:
    def __init__(self, source: Source, folder: Folder, document: Any) -> None:
        self._source, self._folder, self._document = source, folder, document
        self._index = folder.location.child(METADATA)

    def read(self, path: Path, is_lone_array: bool) -> tuple[Any, list[Entry]]:
        """The tree, for the place `path` in a step, and the entries that it names."""
        try:
            outline = _outline(self._document["tree_metadata"], self._index)
            outline = outline["checkpoint"] if is_lone_array else outline
            impls = self._key_impls()
        except Error:
            raise
        except MALFORMED as cause:
            raise corrupt(self._index, f"the tree is malformed ({cause!r:.200})") from cause
        leaves: dict[Path, _Leaf] = {}
        map_tree(outline, leaves.__setitem__, path)
        stored = [leaf for leaf in leaves.values() if leaf.value_type in _ARRAYS]
        strings = [leaf.key for leaf in leaves.values() if leaf.value_type == "string"]
        folders = [leaf.key.removesuffix("/") for leaf in stored]
        if any(len(set(keys)) < len(keys) for keys in (folders, strings)):
            problem = "two leaves have one name when their keys are joined with dots, so Orbax "
            raise DataLossError(f"{problem}wrote one over the other", url=str(self._index))
        arrays = self._arrays() if stored else None
        tasks = [partial(self._value, arrays, leaf_name(at), leaf) for at, leaf in leaves.items()]
        is_database = self._folder.has(ocdbt.MANIFEST)
        most = 1 if is_database else None  # Its tree is in memory by now.
        values = dict(zip(leaves, runtime.workers.run_all(tasks, most), strict=True))
        if arrays and arrays.absent and not is_database:  # A database cannot lose a key unnoticed.
            warn(
                self._index.parent,
                "these chunks have no file and read as the fill value, as in Orbax; its older "
                "releases leave out chunks of zeros, but an incomplete copy looks the same: "
                + listed(sorted(arrays.absent)),
            )

        def place(at: Path, leaf: _Leaf) -> Any:
            if type(value := values[at]) is not Entry:
                return value
            ref = TensorRef(value.name)
            return Instance("jax.key", ref, impls[leaf.key]) if leaf.key in impls else ref

        entries = [value for value in values.values() if type(value) is Entry]
        return map_tree(outline, place, path), entries

    def _arrays(self) -> Arrays:
        document, folder = self._document, self._folder
        store: Store = Files(self._source, self._index)
        if folder.has(ocdbt.MANIFEST):
            store = ocdbt.Database(self._source, folder.location.child(ocdbt.MANIFEST))
        elif document.get("use_ocdbt") or any(name.startswith("ocdbt.") for name in folder.names):
            raise folder.unfinished(f"it has no {ocdbt.MANIFEST} that joins its processes' data")
        is_zarr3 = bool(document.get("use_zarr3"))
        is_complete = document.get("store_array_data_equal_to_fill_value", False) is not False
        return Arrays(self._source, store, self._index, is_zarr3=is_zarr3, is_complete=is_complete)

    def _key_impls(self) -> dict[str, str]:
        """The algorithm of each typed key. Every process lists every array."""
        impls = {}
        for record in (self._folder.json(_KEY_IMPLS) or {}).get("array_metadatas", ()):
            array = record["array_metadata"]
            if impl := (array.get("ext_metadata") or {}).get("random_key_impl"):
                impls[array["param_name"]] = re.findall(r"\w+", impl)[-1]  # Older JAX quotes it.
        return impls

    @cached_property
    def _strings(self) -> Any:
        return self._folder.json(_STRINGS)

    def _value(self, arrays: Arrays | None, name: str, leaf: _Leaf) -> Any:
        """An entry, or a plain value."""
        if leaf.value_type in _EMPTY:
            return copy.copy(_EMPTY[leaf.value_type])
        try:
            if leaf.is_aggregated:
                problem = "an old Orbax put it in the msgpack file `checkpoint`; open that file"
                raise UnimplementedError(problem, url=str(self._index))
            if leaf.value_type == "string":
                text = self._strings.get(leaf.key) if type(self._strings) is dict else None
                if type(text) is not str:
                    raise corrupt(self._folder.location.child(_STRINGS), "its string is missing")
                return text
            if arrays is None or leaf.value_type not in _ARRAYS:
                problem = f"only its own Orbax handler reads a {leaf.value_type!r:.100}"
                raise UnimplementedError(problem, url=str(self._index))
            entry = arrays.entry(name, leaf.key)
            return self._scalar(entry) if leaf.value_type == "scalar" and not entry.shape else entry
        except REFUSALS as cause:
            return unreadable(name, cause)

    def _scalar(self, entry: Entry) -> Any:
        (piece,), verify = entry.pieces, self._source.verify
        data = memoryview(Stored(piece.file, piece.offset, piece.nbytes).read(self._source))
        data = piece.unpack(data, verify) if piece.unpack else data
        array = piece.decode(data, verify) if piece.decode else np.frombuffer(data, entry.dtype)
        value = stand_ins.real(array.byteswap() if piece.swapped else array).item()
        return Value("complex", (value.real, value.imag)) if type(value) is complex else value


def _outline(records: Any, index: Location) -> Any:
    """Nests the flat list of leaves."""
    TENSOR_COUNT.check(len(records), index)
    top = _Branch()
    for record in records.values():
        TREE_DEPTH.check(len(record["key_metadata"]), index)
        branch, key, texts = top, "", []
        for part in record["key_metadata"]:
            if type(branch := branch.setdefault(key, _Branch())) is not _Branch:
                raise ValueError("a leaf has children")
            texts.append(typed(part["key"], str))
            key = {_SEQUENCE: int, _MAPPING: str}[part["key_type"]](texts[-1])
        if key in branch:
            raise ValueError("a leaf is listed twice")
        value = record["value_metadata"]
        value_type, is_skipped = typed(value["value_type"], str), value.get("skip_deserialize")
        branch[key] = _Leaf(".".join(texts), value_type, bool(is_skipped))
    return _finished(top.get("", _Branch()))


def _finished(node: Any) -> Any:
    if type(node) is not _Branch:
        return node
    if any(type(key) is int for key in node):
        return [_finished(node[at]) for at in range(len(node))]
    return {key: _finished(child) for key, child in node.items()}
