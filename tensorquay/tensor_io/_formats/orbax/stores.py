"""Says where the value of a zarr key is stored."""

import json
from collections import defaultdict
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple, Protocol

from tensorquay.filesystems._core.runtime import runtime
from tensorquay.plugin_api._errors import NotFoundError
from tensorquay.plugin_api._location import Location
from tensorquay.plugin_api._tables import FileStat
from tensorquay.tensor_io._formats.folder.index import shard_location
from tensorquay.tensor_io._formats.parsing import corrupt
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.limits import INDEX_BYTES

_FEWEST_LISTED = 4  # For fewer files in a folder, it is as quick to ask about each.


class Stored(NamedTuple):
    file: Location
    offset: int
    nbytes: int
    inline: bytes | None = None
    """The value itself, if it came with the index. `file` then only names that index."""

    def read(self, source: Source) -> bytes:
        if self.inline is not None:
            return self.inline
        INDEX_BYTES.check(self.nbytes, self.file)
        return source.read(self.file, self.offset, self.nbytes)


class Store(Protocol):
    def find(self, keys: Collection[str]) -> list[Stored | None]:
        """None for a key that has no value. A value lies inside its file."""


class Files(NamedTuple):
    """The plain layout, in which each key is the path of a file beside `anchor`."""

    source: Source
    anchor: Location

    def find(self, keys: Collection[str]) -> list[Stored | None]:
        files = [shard_location(self.anchor, key) for key in keys]
        sizes = sizes_of(self.source, files)
        return [Stored(file, 0, sizes[file]) if file in sizes else None for file in files]


def sizes_of(source: Source, files: Collection[Location]) -> dict[Location, int]:
    """Leaves out the files that are missing. `source` checks the others when it opens them."""
    by_folder = defaultdict(list)
    for file in files:
        by_folder[file.parent].append(file)
    stats: dict[Location, FileStat | None] = {}
    for folder, inside in by_folder.items():
        if len(inside) >= _FEWEST_LISTED and (listing := source.listing_if_allowed(folder)):
            stats |= {file: listing.get(file.name) for file in inside}
    unknown = [file for file in files if stats.get(file) is None]
    asked = runtime.workers.run_all([partial(_stat, source, file) for file in unknown])
    stats.update(zip(unknown, asked, strict=True))
    found = {file: stat for file, stat in stats.items() if stat and not stat.is_directory}
    source.expect(found)
    return {file: stat.size for file, stat in found.items()}


def _stat(source: Source, file: Location) -> FileStat | None:
    """Only a failure to open counts as absence, since a missing chunk may stand for zeros."""
    try:
        return source.stat(file) or source.file(file).stat
    except NotFoundError:
        return None


def parse_json(data: bytes, location: Location) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as cause:
        raise corrupt(location, f"the JSON cannot be parsed ({cause})") from cause
