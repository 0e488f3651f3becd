"""Finds Flax's files, and turns what they hold into a tree and its entries."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.flax import FLAX
from tensorquay.tensor_io._formats.flax.msgpack import Extension, Parser, StoredArray
from tensorquay.tensor_io._formats.folder import sharded
from tensorquay.tensor_io._formats.folder.index import read_index
from tensorquay.tensor_io._formats.parsing import (
    REFUSALS,
    corrupt,
    extended_dtype,
    has_weights,
    listed,
    named_once,
    require_one_readable,
    unreadable,
)
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model import dtypes
from tensorquay.tensor_io._model.index import CheckpointIndex, Entry, Piece, Shape, TensorRef
from tensorquay.tensor_io._model.limits import TREE_DEPTH, element_count
from tensorquay.tensor_io._model.stand_ins import real_dtype, shown
from tensorquay.tensor_io._model.tree import BUILTIN_VALUES, Path, Value, leaf_name
from tensorquay.tensor_io._model.value_types import dtype_text

_SUFFIX = ".msgpack"
_WEIGHTS = ("flax_model.msgpack", "flax_model.msgpack.index.json", "diffusion_flax_model.msgpack")
_STEP = re.compile(r"checkpoint_(\d{1,30})")
_MAP_OF_NAMES = re.compile(rb"([\x81-\x8f]|\xde..|\xdf....)[\xa0-\xbf\xd9\xda]", re.DOTALL)
_CHUNKED = "__msgpack_chunked_array__"
_ELSEWHERE = ("//GDAPlaceholder:", "PLACEHOLDER://")


def probe_file(source: Source, location: Location, head: bytes) -> CheckpointIndex | None:
    """msgpack has no signature, so a file with another name must parse and hold an array."""
    is_map = _MAP_OF_NAMES.match(head) is not None
    is_named = location.name.endswith(_SUFFIX) and b"\x80" <= head[:1] < b"\xe0"
    if is_named or (is_map and _STEP.fullmatch(location.name)):
        return _parse(source, location)
    with suppress(*REFUSALS):
        if is_map and (index := _parse(source, location)).entries:
            return index
    return None


def probe_index(
    source: Source, location: Location, document: Mapping[str, Any]
) -> CheckpointIndex | None:
    """transformers names each array by its path, and stores nested parts of the tree."""
    files = document.get("weight_map")
    if type(files) is not dict or not str(next(iter(files.values()), "")).endswith(_SUFFIX):
        return None
    index = sharded.parse(source, location, document, _parse)
    index.tree = {}
    for name in index.entries:
        *parents, key = name.split("/")
        TREE_DEPTH.check(len(parents) + 1, location)
        node = index.tree
        for parent in parents:
            node = node.setdefault(parent, {}) if type(node) is dict else node
        if type(node) is not dict or key in node:
            raise corrupt(location, f"the path of {name!r:.200} is also a part of another")
        node[key] = TensorRef(name)
    return index


def probe_path(source: Source, location: Location) -> CheckpointIndex | None:
    """A folder that also has weights in another format stands for those."""
    names = source.listing_if_allowed(location)
    if has_weights(names):
        return None
    for name in (name for name in _WEIGHTS if name in names or not names):
        file = location.child(name)
        try:
            head = source.read_start(file, 16)
        except (errors.NotFoundError, errors.FailedPreconditionError, errors.PermissionDeniedError):
            if names:
                raise
            continue
        if head.startswith(b"{"):
            return probe_index(source, file, read_index(source, file, lenient=True))
        if _MAP_OF_NAMES.match(head):
            return _parse(source, file)
    steps = sorted(filter(_STEP.fullmatch, names), key=lambda name: -int(name.partition("_")[2]))
    if not steps or (stat := source.stat(file := location.child(steps[0]))) is None:
        return None
    if stat.is_directory or not _MAP_OF_NAMES.match(source.read_start(file, 16)):
        return None
    if len(steps) > 1:
        problem = f"this is a run of Flax; open one of its files. Latest first: {listed(steps)}"
        raise errors.InvalidArgumentError(problem, url=str(location))
    return _parse(source, file)


def _parse(source: Source, location: Location) -> CheckpointIndex:
    found: list[Entry] = []

    def visit(node: Any, path: Path) -> Any:
        kind = type(node)
        if kind is dict and _CHUNKED not in node:
            return {key: visit(item, (*path, key)) for key, item in node.items()}
        if kind is list:
            return [visit(item, (*path, at)) for at, item in enumerate(node)]
        is_elsewhere = kind is str and node.startswith(_ELSEWHERE)
        if kind is Value or (kind in BUILTIN_VALUES and not is_elsewhere):
            return node
        name = leaf_name(path)
        try:
            entry = _entry(name, node, location)
        except REFUSALS as cause:
            entry = unreadable(name, cause)
        if kind is StoredArray and node.is_scalar and not entry.shape:
            data = source.read(location, node.offset, node.nbytes)
            return Value("numpy.scalar", (dtype_text(real_dtype(entry.dtype)), data))
        found.append(entry)
        return TensorRef(name)

    tree = visit(Parser(source, location).document(), ())
    entries = named_once(found, location)
    require_one_readable(entries)
    return CheckpointIndex(FLAX.name, entries, tree=tree)


def _entry(name: str, node: Any, location: Location) -> Entry:
    if type(node) is dict:
        return _joined(name, node, location)
    if type(node) is not StoredArray:
        problem = "it is stored outside this file, by tensorstore; restore it with Flax or Orbax"
        if type(node) is Extension:
            problem = f"it has the msgpack extension type {node.code}, which is not Flax's"
        raise errors.UnimplementedError(problem, url=str(location))
    dtype = dtypes.BY_NAME.get(node.dtype)
    if dtype is None and (dtype := extended_dtype(node.dtype)) is None:
        raise errors.UnimplementedError(f"it has the dtype {node.dtype!r:.80}", url=str(location))
    if element_count(node.shape, name, location) * dtype.itemsize != node.nbytes:
        problem = f"{node.nbytes:,} bytes are not a {shown(dtype)} array of {node.shape}"
        raise corrupt(location, problem)
    return Entry(name, dtype, tuple(node.shape), (Piece(location, node.offset, node.nbytes),))


def _joined(name: str, node: Any, location: Location) -> Entry:
    """Flax flattens an array of over 1 GiB, and cuts it at any element."""
    try:
        sizes, stored = (
            [node[field][str(at)] for at in range(len(node[field]))]
            for field in ("shape", "chunks")
        )
    except (KeyError, TypeError) as cause:
        raise corrupt(location, "a chunked array lacks its shape or a chunk") from cause
    count, shape = element_count(sizes, name, location), tuple(sizes)
    parts = [_entry(name, part, location) for part in stored if type(part) is StoredArray]
    kinds: set[np.dtype[Any]] = {part.dtype for part in parts}
    if len(kinds) != 1 or not shape or sum(math.prod(part.shape) for part in parts) != count:
        raise corrupt(location, "the chunks of an array do not make up its shape")
    dtype, pieces, done = kinds.pop(), [], 0
    for part in parts:
        offset, end = part.pieces[0].offset, done + math.prod(part.shape)
        for start, box in _boxes(shape, done, end):
            nbytes = math.prod(box) * dtype.itemsize
            pieces.append(Piece(location, offset, nbytes, start=start, shape=box))
            offset += nbytes
        done = end
    return Entry(name, dtype, shape, tuple(pieces))


def _boxes(shape: Shape, begin: int, end: int) -> Iterator[tuple[Shape, Shape]]:
    """The starts and shapes of the boxes that make up a run of elements in C order."""
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while begin < end:
        start = tuple(begin // step % size for step, size in zip(steps, shape, strict=True))
        axis = next(at for at, step in enumerate(steps) if not begin % step and step <= end - begin)
        rows = min((end - begin) // steps[axis], shape[axis] - start[axis])
        yield start, (*(1,) * axis, rows, *shape[axis + 1 :])
        begin += rows * steps[axis]
