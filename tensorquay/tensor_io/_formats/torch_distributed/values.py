"""The plain values of a distributed checkpoint, and the nesting that torch flattened."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.parsing import REFUSALS, corrupt, listed, unreadable
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._formats.torch_distributed import items
from tensorquay.tensor_io._formats.torch_distributed.metadata import Item
from tensorquay.tensor_io._model.index import Array, Entry, Piece, TensorRef
from tensorquay.tensor_io._model.limits import INDEX_BYTES, Limit
from tensorquay.tensor_io._model.tree import Instance, Placeholder, map_tree

_WIDEST_GAP = 4096
_LIST_GAPS = Limit("number of unsaved items in lists", 1 << 20)
_VALUE_BYTES = Limit("size of the plain values in bytes", 10 * INDEX_BYTES.most)
_ABSENT: Any = object()


def read_values(
    source: Source, wanted: Mapping[str, Item], entries: dict[str, Entry], location: Location
) -> dict[str, Any]:
    """The tree of each value. Tensors inside one, such as a tuple's, are added to `entries`."""
    _VALUE_BYTES.check(stored_bytes := sum(item.nbytes for item in wanted.values()), location)
    # Each pickle has a limit of its own, which thousands of them must not multiply.
    expanded = Limit("expanded size of the plain values", INDEX_BYTES.most + 16 * stored_bytes)
    fetched, trees, total = _fetch(source, wanted.values(), location), {}, 0
    for name, item in wanted.items():
        try:
            most = min(items.most_unpacked(item), INDEX_BYTES.most)
            data = items.unpacked(item, fetched[item], most)
            index = items.parse_whole(source, item, data)
        except REFUSALS as cause:
            entries[name], trees[name] = unreadable(name, cause), TensorRef(name)
            continue
        total += len(data) + _weight(index.tree) + sum(it.nbytes for it in index.entries.values())
        expanded.check(total, location)
        is_lone = type(index.tree) is TensorRef
        names = {inner: name if is_lone else f"{name}/{inner}" for inner in index.entries}
        for inner, outer in names.items():
            if outer in entries or (outer in wanted and not is_lone):
                raise corrupt(location, f"two values have the name {listed([outer])}")
            entries[outer] = _held(outer, index.entries[inner], data, source.verify)
        trees[name] = map_tree(index.tree, partial(_renamed, names)) if names else index.tree
    return trees


def _fetch(source: Source, wanted: Iterable[Item], location: Location) -> dict[Item, memoryview]:
    """torch puts the values of a file side by side, so that one request gets them all."""
    runs: list[list[Item]] = []
    by_file = defaultdict[Location, list[Item]](list)
    for item in wanted:
        by_file[item.file].append(item)
    for in_file in by_file.values():
        end = None
        for item in sorted(in_file, key=lambda item: item.offset):
            if end is None or not 0 <= item.offset - end <= _WIDEST_GAP:
                runs.append([])
            runs[-1].append(item)
            end = item.offset + item.nbytes

    def read(run: list[Item]) -> dict[Item, memoryview]:
        start, end = run[0].offset, run[-1].offset + run[-1].nbytes
        data = memoryview(source.read(run[0].file, start, end - start))
        return {item: data[item.offset - start :][: item.nbytes] for item in run}

    parts = source.backend(location).run_all([partial(read, run) for run in runs])
    return {item: data for part in parts for item, data in part.items()}


def _weight(node: Any) -> int:
    """About the bytes of memory that a tree takes."""
    if type(node) is Placeholder:
        return 64 + _weight(node._stored)
    if type(node) is Instance:
        return 64 + _weight(node.contents) + _weight(node.details)
    if isinstance(node, dict):
        return 64 + sum(map(_weight, node)) + sum(map(_weight, node.values()))
    if isinstance(node, list | tuple | set | frozenset):
        return 64 + sum(map(_weight, node))
    return 16 + (len(node) if isinstance(node, str | bytes | bytearray) else 0)


def _renamed(names: Mapping[str, str], path: Any, leaf: Any) -> Any:
    if type(leaf) is Placeholder:
        return replace(leaf, _stored=map_tree(leaf._stored, partial(_renamed, names)))
    return TensorRef(names[leaf.name]) if type(leaf) is TensorRef else leaf


def _held(name: str, entry: Entry, data: memoryview, verify: bool) -> Entry:
    """Keeps a tensor that was fetched with its value."""
    try:
        array = items.elements(entry, data, verify).copy()
    except REFUSALS as cause:
        return unreadable(name, entry.problem or cause)
    piece = Piece(entry.pieces[0].file, 0, 0, decode=partial(_given, array))
    piece.unchecked = not entry.is_checksummed
    return replace(entry, name=name, pieces=(piece,))


def _given(array: Array, stored: memoryview, verify: bool) -> Array:
    return array


def nested(leaves: Iterable[tuple[tuple[str | int, ...], Any]], location: Location) -> Any:
    """In a path, an integer is a position in a list. torch saves nothing of an empty dict."""
    root: dict[str, Any] = {}
    made: dict[int, Any] = {id(root): root}
    gaps = 0
    for path, leaf in leaves:
        node: Any = root
        for depth, key in enumerate(path, 1):
            if isinstance(key, int) and key >= len(node):
                _LIST_GAPS.check(gaps := gaps + key - len(node), location)
                node += [_ABSENT] * (key + 1 - len(node))
            child = node[key] if isinstance(key, int) else node.get(key, _ABSENT)
            kind = None if depth == len(path) else list if type(path[depth]) is int else dict
            if child is _ABSENT:
                child = node[key] = kind() if kind else leaf
                if kind:
                    made[id(child)] = child
            elif type(child) is not kind or id(child) not in made:
                raise corrupt(location, f"two values have the place {list(path[:depth])!r:.200}")
            node = child
    for node in made.values():
        if type(node) is list:
            node[:] = [None if item is _ABSENT else item for item in node]
        else:
            _restore_optimizer(node)
    return root


def _restore_optimizer(node: dict[str, Any]) -> None:
    """An optimizer needs its "state" even if empty, and ignores keys there that became text."""
    groups, state = node.get("param_groups"), node.get("state", {})
    if type(groups) is not list or type(state) is not dict or not groups:
        return
    lists = [it.get("params") if type(it) is dict else None for it in groups]
    if all(type(it) is list for it in lists):
        keys = (key for it in lists for key in it or ())
        numbers = {str(key): key for key in keys if type(key) is int and abs(key) < 1 << 60}
        node["state"] = {numbers.get(key, key): it for key, it in state.items()}
