"""`cp`, `mv` and `rm`."""

import os
from collections.abc import Sequence
from contextlib import suppress

import click

import tensorquay as tq
from tensorquay.cli._failures import Failures
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._folders import trees
from tensorquay.filesystems._folders.checkpoint_names import is_read_by_a_load
from tensorquay.filesystems._folders.manifest_upkeep import keeping_manifests
from tensorquay.filesystems._folders.transfer import File
from tensorquay.plugin_api._location import LOCAL, Location
from tensorquay.tensor_io._model.progress import reporting
from tensorquay.tensor_io._run.incremental.plain import open_step

_NOT_NAMES = ("", ".", "..")

_sources = click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
_recursive = click.option("-r", "-R", "--recursive", is_flag=True, help="Take whole folders.")


@click.command()
@_sources
@click.argument("target")
@_recursive
def cp(sources: Sequence[str], target: str, recursive: bool) -> None:
    """Copy files between any two schemes.

    If TARGET is a folder, the sources go into it. A checkpoint's index goes after its data.
    """
    _transfer(sources, target, moving=False, recursive=recursive)


@click.command()
@_sources
@click.argument("target")
def mv(sources: Sequence[str], target: str) -> None:
    """Move files and folders between any two schemes.

    If TARGET is a folder, the sources go into it. Nothing is deleted until all has arrived.
    """
    _transfer(sources, target, moving=True, recursive=True)


@click.command()
@click.argument("urls", metavar="URL...", nargs=-1, required=True)
@_recursive
@click.option("-f", "--force", is_flag=True, help="Ignore what does not exist.")
def rm(urls: Sequence[str], recursive: bool, force: bool) -> None:
    """Delete files. A link is deleted, never what it points to."""
    failures = Failures()
    for url in urls:
        with failures.reported(), suppress(*[tq.NotFoundError] * force):
            location = runtime.locate(url)
            _require_own_name(location, "delete")
            try:
                with (
                    keeping_manifests([runtime.resolve(url, None)], deleting=True),
                    suppress(*[tq.NotFoundError] * force),
                ):
                    (tq.fs.rmtree if recursive else tq.fs.remove)(url)
            except tq.FailedPreconditionError:
                if not recursive and tq.fs.isdir(url):
                    raise _refusal("is a folder; pass -r to delete it", location) from None
                raise
    failures.exit_if_any()


def _transfer(sources: Sequence[str], target_url: str, *, moving: bool, recursive: bool) -> None:
    backend, target = runtime.resolve(target_url, None)
    found, denial = None, None
    try:
        found = backend.find(target.path)
    except tq.PermissionDeniedError as error:  # Without the right to list, S3 denies a new name.
        if backend.capabilities.real_directories:
            raise
        denial = error
    is_folder = found is not None and found.is_directory
    # An object store needs no folder to be made first, so the command line can imply one.
    may_be_implied = found is None and not backend.capabilities.real_directories
    if len(sources) > 1 and not (is_folder or may_be_implied):
        raise _refusal("must be a folder, because there are several sources", target)
    failures = Failures()
    transfer = trees.Transfer(moving=moving, open_step=open_step, guard=failures.reported)
    taken: set[Location] = set()
    for url in sources:
        failed_before, source = failures.count, None
        with failures.reported():
            source = runtime.locate(url)
            stat = _stat_to_move(source) if moving else tq.fs.stat(url)
            slash = target.split_tail()[0].endswith("/") and not stat.is_directory
            if slash and not (is_folder or may_be_implied):
                raise _refusal("is not a folder", target)
            into = is_folder or slash or len(sources) > 1
            place = _inside(target, source, stat) if into else target
            if stat.is_directory and not recursive:
                raise _refusal("is a folder; pass -r to copy it", source)
            if stat.is_directory and denial:
                raise denial  # Where a folder goes depends on what is there.
            if not stat.is_directory and trees.is_within(place, source):
                raise _refusal(f"is the same file ({place})", source)
            if place in taken and (moving or not stat.is_directory):
                raise _refusal(f"an earlier source goes to {place} already", source)
            taken.add(place)
            ends = (runtime.backend(source.scheme), source), (backend, place)
            if stat.is_directory:
                transfer.add_folder(*ends)
            else:
                transfer.files.append(File(*ends, stat.size))
        # An index among the other sources may name this one.
        if failures.count > failed_before and source and is_read_by_a_load(source.name):
            transfer.left_out.append((backend, target.child(source.name)))
    with reporting(True, "moving" if moving else "copying") as progress:
        transfer.run(progress.advance, parallel=True, expect=progress.expect)
    failures.exit_if_any()


def _stat_to_move(source: Location) -> tq.FileStat:
    _require_own_name(source, "move")
    if source.scheme == LOCAL and os.path.islink(source.path) and not os.path.exists(source.path):
        return tq.FileStat()  # A link that leads nowhere can still be moved.
    return tq.fs.stat(source.url)


def _refusal(message: str, location: Location) -> tq.Error:
    return tq.FailedPreconditionError(message, url=str(location))


def _require_own_name(location: Location, verb: str) -> None:
    if location.name in _NOT_NAMES:
        raise _refusal(f"will not {verb} a root, '.' or '..'; give the folder's name", location)


def _inside(folder: Location, source: Location, stat: tq.FileStat) -> Location:
    name = source.name
    if stat.is_directory and name in _NOT_NAMES:
        return folder  # `cp -r folder/. target` copies the contents.
    if name in _NOT_NAMES or "/" in name or "\0" in name:  # A web URL's name is percent-decoded.
        raise _refusal("has no name that a file can take; name the target file", source)
    return folder.child(name)
