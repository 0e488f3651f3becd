"""Reads what `torch.distributed.checkpoint` writes: `.metadata`, and the files that it names."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count, pairwise

from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._location import Location
from tensorquay.plugin_api._tables import FileStat
from tensorquay.tensor_io._formats import parsing
from tensorquay.tensor_io._formats.folder.index import expect_shards
from tensorquay.tensor_io._formats.parsing import REFUSALS, corrupt, listed
from tensorquay.tensor_io._formats.safetensors import reader as safetensors
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._formats.torch.tensors import blank_entry
from tensorquay.tensor_io._formats.torch_distributed import PYTORCH_DISTRIBUTED, items, values
from tensorquay.tensor_io._formats.torch_distributed.metadata import Described, Item, read_metadata
from tensorquay.tensor_io._model.index import CheckpointIndex, Entry, Piece, TensorRef
from tensorquay.tensor_io._model.limits import element_count
from tensorquay.tensor_io._model.tiling import Box, tiles_exactly
from tensorquay.tensor_io._model.tree import leaf_name

_METADATA = ".metadata"
_RANK_METADATA = re.compile(r"__(\d{1,9})\.metadata")
_DATA = re.compile(r"__(\d{1,9})_\d+\.distcp")
_MOST_OPENED_AT_ONCE = _MOST_COMPARED = 256
_COMPARED_BYTES = 1024

_Listing = Mapping[str, FileStat | None]
_Copies = list[tuple[str, Item, Item]]
"""For each box that is saved again: its name, the item that is read, and the other."""


def probe_folder(source: Source, folder: Location) -> CheckpointIndex | None:
    listing = source.listing_if_allowed(folder)
    if _METADATA in listing or not listing:
        head, location = b"", folder.child(_METADATA)
        with suppress(errors.NotFoundError, errors.FailedPreconditionError):
            head = source.read_start(location, 64)
        is_ours = re.match(PYTORCH_DISTRIBUTED.signature, head, re.DOTALL)
        if is_ours or any(map(_DATA.fullmatch, listing)):
            return _parse(source, [location], listing)
    if any(map(_RANK_METADATA.fullmatch, listing)):
        return _parse(source, _ranks_metadata(folder, listing), listing)
    if any(map(_DATA.fullmatch, listing)):
        raise errors.DataLossError(
            f"this distributed checkpoint has no {_METADATA}: its save has not finished, "
            "or a copy left out that hidden file",
            url=str(folder),
        )
    return None


def parse(source: Source, location: Location) -> CheckpointIndex:
    listing = source.listing_if_allowed(location.parent)
    if _RANK_METADATA.fullmatch(location.name) and location.name in listing:
        return _parse(source, _ranks_metadata(location.parent, listing), listing)
    return _parse(source, [location], listing)


def _ranks_metadata(folder: Location, listing: _Listing) -> list[Location]:
    """With `use_collectives=False`, each rank describes only its own files."""
    matches = (_RANK_METADATA.fullmatch(name) or _DATA.fullmatch(name) for name in listing)
    last = max(int(match[1]) for match in matches if match)
    if (rank := next(n for n in count() if f"__{n}{_METADATA}" not in listing)) <= last:
        raise errors.DataLossError(
            f"the metadata of rank {rank} is missing; the folder is incomplete",
            url=str(folder.child(f"__{rank}{_METADATA}")),
        )
    return [folder.child(f"__{rank}{_METADATA}") for rank in range(last + 1)]


def _parse(source: Source, locations: list[Location], listing: _Listing) -> CheckpointIndex:
    location = locations[0]
    tasks = [partial(read_metadata, source, it) for it in locations]
    described, copies = _joined(source.backend(location).run_all(tasks), location)
    expect_shards(source, location)
    tensors = _Tensors(source, location, described, listing)
    _compare(source, copies, location)
    entries: dict[str, Entry] = {}
    plain: dict[str, Item] = {}
    names: dict[str, str] = {}
    for key, it in described.items():
        name = leaf_name(it.path)
        if name in entries or name in plain:  # A key may have a slash in it.
            name = f"{name}~{len(names)}"
        if name in entries or name in plain:
            raise corrupt(location, f"two values have the name {listed([name])}")
        names[key] = name
        if it.dtype_name is None:
            (plain[name],) = it.items.values()
            continue
        try:
            entries[name] = tensors.entry(key, name, it)
        except REFUSALS as cause:
            entries[name] = parsing.unreadable(name, cause)
    trees = values.read_values(source, plain, entries, location)
    if not any(type(tree) is not TensorRef for tree in trees.values()):
        parsing.require_one_readable(entries)
    leaves = ((described[key].path, trees.get(it, TensorRef(it))) for key, it in names.items())
    tree = values.nested(leaves, location)
    return CheckpointIndex(
        PYTORCH_DISTRIBUTED.name, entries, tree=tree, has_objects=True, was_flattened=True
    )


def _joined(
    ranks: list[dict[str, Described]], location: Location
) -> tuple[dict[str, Described], _Copies]:
    """Of a box or value that several ranks saved, the first is kept, as torch's planner does."""
    joined, copies = ranks[0], []
    for rank, described in enumerate(ranks[1:], 1):
        for key, its in described.items():
            first = joined.setdefault(key, its)
            if (first.path, first.dtype_name, first.shape) != (its.path, its.dtype_name, its.shape):
                raise errors.UnimplementedError(
                    f"rank {rank} saved {listed([key])} with another type or shape than an earlier "
                    "rank, so they are not one state: load it with torch.distributed.checkpoint",
                    url=str(location),
                )
            for box, item in its.items.items():
                if (kept := first.items.setdefault(box, item)) is not item:
                    copies.append((leaf_name(its.path), kept, item))
    return joined, copies


def _compare(source: Source, copies: _Copies, location: Location) -> None:
    """Warns unless the copies are seen to be equal. An item ends with the CRCs of its contents."""

    def end(item: Item) -> bytes | None:
        nbytes = min(item.nbytes, _COMPARED_BYTES)
        (data,) = source.read_scattered(item.file, [(item.offset + item.nbytes - nbytes, nbytes)])
        return data if item.transforms or data[-22:].startswith(b"PK\x05\x06") else None

    compared = list({item for _, *pair in copies[:_MOST_COMPARED] for item in pair})
    fetched = source.backend(location).run_all([partial(end, item) for item in compared])
    ends = dict(zip(compared, fetched, strict=True))
    if names := [name for name, a, b in copies if not ends.get(a) or ends[a] != ends.get(b)]:
        problem = f"the ranks' copies of {listed(names)} differ or were not compared"
        parsing.warn(location, f"{problem}; the first is read", is_verified=True)


class _Tensors:
    """Makes the entries, having checked that every item lies in its file."""

    def __init__(
        self, source: Source, location: Location, keyed: dict[str, Described], listing: _Listing
    ) -> None:
        self._source, self._location = source, location
        by_file = defaultdict[Location, list[Item]](list)
        bare: dict[Location, Item] = {}
        for it in keyed.values():
            for box, item in it.items.items():
                if self._is_bare(it, box, item):
                    bare[item.file] = item
                else:
                    by_file[item.file].append(item)
        self._sizes = self._file_sizes(list({**by_file, **bare}), listing)
        for file, in_file in by_file.items():
            spans = sorted((item.offset, item.offset + item.nbytes) for item in in_file)
            if any(end > start for (_, end), (start, _) in pairwise(spans)):
                raise corrupt(location, f"items of {listed([file.name])} overlap")
            if spans[-1][1] > self._sizes[file]:
                problem = f"it has {self._sizes[file]:,} bytes, and should have {spans[-1][1]:,}"
                raise corrupt(file, problem)
        tasks = [partial(self._read_safetensors, item) for item in bare.values()]
        self._bare = dict(zip(bare, source.backend(location).run_all(tasks), strict=True))

    def _is_bare(self, it: Described, box: Box, item: Item) -> bool:
        """With the safetensors serialization, an item's length is only that of its elements."""
        if it.dtype_name is None or item.transforms:
            return False
        entry = blank_entry("", it.dtype_name, ())
        return entry is not None and item.nbytes == math.prod(box.shape) * entry.dtype.itemsize

    def _file_sizes(self, files: list[Location], listing: _Listing) -> dict[Location, int]:
        """Opening a file pins its version, which matters since torch saves over the same names."""
        source, folder, sizes = self._source, self._location.parent, {}
        if len(files) > _MOST_OPENED_AT_ONCE:
            stats = ((it, listing.get(it.name)) for it in files if it.parent == folder)
            sizes = {file: stat.size for file, stat in stats if stat and stat.size}
            source.sizes.update(sizes)
        tasks = [partial(source.file, file) for file in files if file not in sizes]
        opened = source.backend(folder).run_all(tasks)
        others = [file for file in files if file not in sizes]
        return sizes | {file: it.size for file, it in zip(others, opened, strict=True)}

    def _read_safetensors(self, item: Item) -> tuple[int, dict[str, Entry]]:
        """The tensors of a file are then one safetensors file, which follows its values."""
        rest = item._replace(nbytes=max(0, self._sizes[item.file] - item.offset))
        excerpt = items.Excerpt(self._source, rest).as_source()
        return item.offset, safetensors.read_header(excerpt, item.file).entries

    def entry(self, key: str, name: str, it: Described) -> Entry:
        element_count(it.shape, name, self._location)
        if (entry := blank_entry(name, it.dtype_name or "", it.shape)) is None:
            raise errors.UnimplementedError(
                f"its dtype is {listed([it.dtype_name or ''])}: load it with torch",
                url=str(self._location),
            )
        if 0 in it.shape and not it.items:
            return entry
        if not tiles_exactly(it.shape, list(it.items)):
            raise errors.DataLossError(
                "its shards do not cover it exactly once, as when a rank's files are missing",
                url=str(self._location),
            )
        entry.pieces = tuple(self._piece(key, entry, it, *pair) for pair in it.items.items())
        return entry

    def _piece(self, key: str, entry: Entry, it: Described, box: Box, item: Item) -> Piece:
        nbytes = math.prod(box.shape) * entry.dtype.itemsize
        if nbytes > items.most_unpacked(item):
            raise corrupt(self._location, "a shard is larger than its item")
        if not self._is_bare(it, box, item):
            return items.StoredBox(self._source, item, entry.name, entry.dtype, box, nbytes).piece()
        offset, stored = self._bare[item.file]
        found = stored.pop(key, None)
        if not found or found.problem or (found.dtype, found.shape) != (entry.dtype, box.shape):
            raise corrupt(item.file, "the file does not hold the shard that the metadata describes")
        (piece,) = found.pieces
        return replace(piece, offset=offset + piece.offset, start=box.start, shape=box.shape)
