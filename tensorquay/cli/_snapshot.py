"""`tensorquay snapshot`: prints the path of a local copy of a folder."""

import os

import click

from tensorquay.filesystems._folders.selection import Selection
from tensorquay.filesystems._folders.snapshots.api import take
from tensorquay.tensor_io._model.progress import reporting
from tensorquay.tensor_io._run.incremental.plain import open_step

_LEASE_SECONDS = 3600  # The command exits, and the server that it serves has yet to load.


@click.command()
@click.argument("url")
@click.option("--include", multiple=True, metavar="GLOB", help="Take only files that match.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Leave out files that match.")
def snapshot(url: str, include: tuple[str, ...], exclude: tuple[str, ...]) -> None:
    """Print the path of a verified, read-only local copy of a folder."""
    with reporting(True, "snapshot") as progress:
        selection = Selection(include, exclude)
        path = take(url, selection, open_step, lease=_LEASE_SECONDS, progress=progress)
    click.echo(os.fsencode(path))
