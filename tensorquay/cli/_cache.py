"""`tensorquay cache`: looks at, fills and empties the disk tier."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import click

from tensorquay import fs
from tensorquay.cli._cache_stats import OFF, folders, stats
from tensorquay.cli._output import format_size, say
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._files.internal import open_internal
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.detect import open_index
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.progress import reporting

_WINDOW = 128 << 20  # The most that `warm` reads in one call.


@click.group()
def cache() -> None:
    """Look at, fill and empty the disk cache."""


cache.add_command(stats)


@cache.command()
def clear() -> None:
    """Delete every cached block, and the snapshots not in use. Other files stay."""
    if not (found := folders()):
        say(OFF)
    for folder in found:
        before = sum(block.cost for block in folder.stored_blocks())
        before += sum(snapshot.cost for snapshot in folder.snapshots.stored())
        folder.clear()
        kept = sum(snapshot.cost for snapshot in folder.snapshots.stored())
        note = f"; {format_size(kept)} of snapshots are in use and stay" if kept else ""
        say(f"{folder.path}: freed {format_size(max(0, before - kept))}{note}")


@cache.command()
@click.argument("urls", metavar="URL...", nargs=-1, required=True)
def warm(urls: tuple[str, ...]) -> None:
    """Download files, folders or checkpoints into the disk cache."""
    locations = list(map(runtime.locate, urls))
    for location in locations:
        settings = runtime.settings.cache_for(location.scheme)
        if not (settings.disk_dir and settings.disk_max_bytes and settings.block_size):
            raise errors.FailedPreconditionError(OFF, url=str(location))
    fetched_before = runtime.traffic.totals(None)["fetched_bytes"]
    files = list(dict.fromkeys(file for location in locations for file in _files(location)))
    total = _total_that_fits(files)
    runtime.caches.flush()  # A block that is read from RAM could meanwhile leave the disk.
    with reporting(True, "warm") as progress, _admitting_all():
        progress.expect(total)
        for file in files:
            _read_whole(file, progress.advance)
    fetched = runtime.traffic.totals(None)["fetched_bytes"] - fetched_before
    if (kept := sum(_sizes(file)[1] for file in files)) < total:
        raise errors.ResourceExhaustedError(
            f"only {format_size(kept)} of {format_size(total)} stayed in the disk cache; "
            "raise cache.disk_max_bytes, and check that the folder is writable and has room "
            "beyond cache.disk_min_free"
        )
    say(f"{len(files)} file(s), {format_size(total)} cached; downloaded {format_size(fetched)}")


@contextmanager
def _admitting_all() -> Iterator[None]:
    """Files that were evicted before would otherwise be taken for a loop, and go first again."""
    found = folders()
    for folder in found:
        folder.admits_all = True
    try:
        yield
    finally:
        for folder in found:
            folder.admits_all = False


def _total_that_fits(files: list[Location]) -> int:
    needed: Counter[tuple[str | None, int]] = Counter()
    for file in files:
        settings = runtime.settings.cache_for(file.scheme)
        needed[settings.disk_dir, settings.disk_max_bytes] += _sizes(file)[0]
    for (disk_dir, cap), nbytes in needed.items():
        if nbytes > cap:
            raise errors.ResourceExhaustedError(
                f"{format_size(nbytes)} cannot fit in a disk cache of {format_size(cap)}; "
                "raise cache.disk_max_bytes",
                url=disk_dir,
            )
    return needed.total()


def _files(location: Location) -> Iterator[Location]:
    """A folder's files or a file, and all that a checkpoint at `location` is read from."""
    listed: list[Location] = []
    with suppress(errors.NotFoundError, errors.UnimplementedError):
        if not fs.stat(location.url).is_directory:
            listed = [location]
        else:
            for folder, _, names in fs.walk(location.url):
                listed += map(runtime.locate(folder).child, names)
    yield from listed
    try:
        # `open_checkpoint` would drop from the cache what it read of a file that is no checkpoint.
        with closing(Source()) as source:
            entries = open_index(source, location).entries.values()
            yield from list(source._files)
            yield from (file for it in entries for piece in it.pieces for file in piece.files)
    except errors.Error:
        if not listed:
            raise


def _sizes(location: Location) -> tuple[int, int]:
    """The size of a file, and how much of it the disk tier holds."""
    with closing(open_internal(location.url)) as file:
        on_disk = file.bytes_on_disk()
        if on_disk is None:
            raise errors.FailedPreconditionError(
                "this file cannot use the disk cache: it is local and its scheme has no cache "
                "table, or its backend gives it no durable version",
                url=str(location),
            )
        return file.size, on_disk


def _read_whole(location: Location, advance: Callable[[int], object]) -> None:
    """Reads what is already cached too, which replaces any damaged block."""
    with closing(open_internal(location.url)) as file:
        window = memoryview(bytearray(min(file.size, _WINDOW, runtime.caches.budget.limit)))
        for offset in range(0, file.size, len(window) or 1):
            advance(file.readinto(offset, window[: file.size - offset]))
