"""The files of one open checkpoint."""

import io
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import IO, TypeVar

from tensorquay.filesystems._core.backend import Backend
from tensorquay.filesystems._core.catalog import STORES
from tensorquay.filesystems._core.runtime import Options, runtime
from tensorquay.filesystems._core.survey import Listing, afresh, surveyed
from tensorquay.filesystems._files.internal import InternalFile, open_internal
from tensorquay.filesystems._files.pinned import is_same_version
from tensorquay.filesystems._files.streams import RawReader
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._location import Location
from tensorquay.plugin_api._tables import FileStat
from tensorquay.tensor_io._formats.unpacked import UnpackedStorages
from tensorquay.tensor_io._model.index import Entry, Piece, PieceKey

T = TypeVar("T")

_MOST_OPEN_FILES = 128  # This is far below the usual limits on descriptors.


@dataclass(slots=True)
class Taken:
    """What has been read of a partition whose CRC is still to be checked."""

    entry: Entry
    piece: Piece
    nbytes: int = 0
    crcs: list[tuple[int, int, int]] = field(default_factory=list)
    """The offset, CRC and length of spans."""


class Source:
    """Opens each file once, so that every read of it sees one version. Thread-safe."""

    def __init__(self, storage_options: Options = None, *, verify: bool = True) -> None:
        self.storage_options = storage_options
        self.verify = verify
        self.verified_pieces: set[PieceKey] = set()
        """Pieces under one CRC that were checked whole, so later reads can take slices."""
        self.partitions: dict[PieceKey, Taken] = {}
        self.is_strict = False
        """No value is handed out before it is checked, even if that costs a whole partition."""
        self.has_patches = False
        self.unpacked = UnpackedStorages()
        self.explain_missing: Callable[[Location], Exception] | None = None
        """Gives the error for a file that the index names but that is not there."""
        self.sizes: dict[Location, int] = {}
        """The file sizes that an index states. Each is checked when its file is opened."""
        self.survey: list[Listing] = []
        """On an object store, these answer for the files that they cover."""
        self._listings: dict[Location, dict[str, FileStat | None]] = {}
        self._denied_listings: set[Location] = set()
        self._expected: dict[Location, FileStat] = {}
        self._files: dict[Location, InternalFile] = {}
        self._recent: OrderedDict[Location, None] = OrderedDict()
        self._parsed: list[tuple[Location, int, int]] = []
        """The file, start and end of each range that a parser read through the cache."""
        self._closed = False

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"survey": []}  # A listing belongs to this process's backend.

    def backend(self, location: Location) -> Backend:
        return runtime.backend(location.scheme, self.storage_options)

    def file(self, location: Location) -> InternalFile:
        if self._closed:
            raise errors.InvalidArgumentError("the checkpoint is closed", url=str(location))
        file = self._files.get(location) or self._open(location)
        if file.backend.registration.protocol in STORES:
            return file  # It holds no descriptor, and opening it again would take a request.
        self._recent.pop(location, None)
        self._recent[location] = None
        if len(self._recent) > _MOST_OPEN_FILES:
            with suppress(KeyError):
                self._files[self._recent.popitem(last=False)[0]].suspend()
        return file

    def read(self, location: Location, offset: int, n: int) -> bytes:
        """Reads a range inside the file, fetching the blocks that it touches and none ahead."""
        buffer = bytearray(n)
        self._read_parsed(location, offset, memoryview(buffer))
        return bytes(buffer)

    def read_start(self, location: Location, most: int) -> bytes:
        return self.read(location, 0, min(self.file(location).size, most))

    def stream(self, location: Location) -> IO[bytes]:
        """A seekable file object that fetches only the blocks that it touches."""
        read = partial(self._read_parsed, location)
        return io.BufferedReader(_BorrowedReader(self.file(location), read))

    def read_scattered(self, location: Location, ranges: Iterable[tuple[int, int]]) -> list[bytes]:
        """Fetches exactly these `(offset, n)` ranges, where a block for each would be too much."""
        file = self.file(location)

        def read(offset: int, n: int) -> bytes:
            if not 0 <= offset <= offset + n <= file.size:
                raise errors.DataLossError(
                    f"the file has {file.size} bytes but refers to {n} at {offset}: "
                    "it is truncated or corrupt",
                    url=str(location),
                )
            buffer = bytearray(n)
            if n:
                file.read_uncached(offset, memoryview(buffer))
            return bytes(buffer)

        reads = [partial(read, offset, n) for offset, n in ranges]
        return file.backend.run_all(reads)

    def distrust_index(self) -> None:
        """Drops from the cache what the index was parsed from, in case it was damaged in transit.

        The blocks that hold only tensors stay.
        """
        ranges, self._parsed = self._parsed, []
        merged: list[tuple[Location, int, int]] = []
        for location, start, end in sorted(ranges):
            block_size = runtime.settings.cache_for(location.scheme).block_size
            if merged and merged[-1][0] == location and start - merged[-1][2] < block_size:
                _, start, earlier_end = merged.pop()
                end = max(end, earlier_end)
            merged.append((location, start, end))
        for location, start, end in merged:
            if (file := self._files.get(location)) is not None:
                file.discard(start, end - start)

    @contextmanager
    def distrusting_on_error(self) -> Iterator[None]:
        """A damaged index can cause nearly any error: a wrong name, size, version or checksum."""
        try:
            yield
        except (*errors.TRANSIENT, errors.CancelledError):
            raise
        except Exception:
            self.distrust_index()
            raise

    def check_sizes(self, files: Iterable[Location]) -> None:
        """Opens files to check the sizes that an index states, before memory is allocated."""
        if self.sizes:
            with self.distrusting_on_error():
                runtime.workers.run_all([partial(self.file, file) for file in set(files)])

    def stat(self, location: Location) -> FileStat | None:
        with suppress(errors.UnimplementedError):
            return self._ask(partial(self.backend(location).find, location.path))
        return None

    def names(self, location: Location) -> list[str]:
        """Lists a folder. The list is empty if it is not a folder or cannot be listed."""
        return list(self.listing(location))

    def listing(self, location: Location) -> dict[str, FileStat | None]:
        """Each folder is listed once, however many formats look into it."""
        if location not in self._listings:
            backend = self.backend(location)
            try:
                children = self._ask(
                    partial(backend.unless_absent, backend.get_children, location.path)
                )
            except errors.UnimplementedError:
                return {}
            except errors.PermissionDeniedError:
                self._denied_listings.add(location)
                raise
            self._listings[location] = dict(children or ())
        return self._listings[location]

    def was_listed_empty(self, location: Location) -> bool:
        """Whether a listing has shown that there is nothing under this path."""
        return self._listings.get(location) == {}

    def listing_if_allowed(self, location: Location) -> dict[str, FileStat | None]:
        """A policy may allow reads but no listing."""
        if location not in self._denied_listings:
            with suppress(errors.PermissionDeniedError):
                return self.listing(location)
        return {}

    def expect(self, stats: dict[Location, FileStat]) -> None:
        """Notes files that are opened later, and whose names a newer save would use again."""
        self._expected |= stats
        self.sizes |= {file: stat.size for file, stat in stats.items()}

    def opened(self) -> list[InternalFile]:
        return list(self._files.values())

    def reset(self) -> None:
        """Closes every file and forgets what an index said, so that opening can start again."""
        self.close()
        vars(self).update(vars(Source(self.storage_options, verify=self.verify)))

    def close(self) -> None:
        self._closed = True
        self.unpacked.clear()
        while self._files:
            self._files.popitem()[1].close()

    def _read_parsed(self, location: Location, offset: int, view: memoryview) -> None:
        if view:
            self._parsed.append((location, offset, offset + len(view)))
            self.file(location).readv(offset, [view], bulk=False)

    def _ask(self, question: Callable[[], T]) -> T:
        return surveyed(self.survey, question) if self.survey else question()

    def _open(self, location: Location) -> InternalFile:
        open_file = partial(open_internal, location.url, storage_options=self.storage_options)
        try:
            try:
                opened = self._ask(open_file)
            except errors.NotFoundError:
                if not (self.survey and self.explain_missing):
                    raise
                opened = afresh(open_file)  # The index that names it may be newer than a listing.
        except errors.NotFoundError as cause:
            if self.explain_missing is None:
                raise
            raise self.explain_missing(location) from cause
        seen = self._expected.get(location)
        if seen and self.explain_missing and not is_same_version(seen, opened.stat):
            # A listing may describe a version otherwise, so the index has to have changed too.
            try:
                if isinstance(error := self.explain_missing(location), errors.AbortedError):
                    raise error
            except BaseException:
                opened.close()
                raise
        if (size := opened.size) != (expected := self.sizes.get(location, size)):
            opened.close()
            raise errors.DataLossError(
                f"the shard has {size} bytes, and its index says {expected}: "
                "it is truncated or corrupt",
                url=str(location),
            )
        file = self._files.setdefault(location, opened)
        if file is not opened:
            opened.close()
        return file


class _BorrowedReader(RawReader):
    """Leaves the file open when it is closed, because the `Source` owns it."""

    def __init__(self, file: InternalFile, read: Callable[[int, memoryview], None]) -> None:
        super().__init__(file)
        self._read = read

    def close(self) -> None:
        io.RawIOBase.close(self)

    def _fill(self, view: memoryview) -> None:
        self._read(self._position, view)
