"""Reads every file of a folder that has a manifest, for `tensorquay verify`."""

from contextlib import suppress
from typing import NamedTuple

from tensorquay.filesystems._folders import manifest
from tensorquay.filesystems._folders.checkpoint_names import is_read_by_a_load
from tensorquay.filesystems._folders.contents import (
    UNLISTABLE,
    Contents,
    SourceFile,
    inside,
    listed_files,
    mismatch,
    survey,
)
from tensorquay.filesystems._folders.selection import Selection
from tensorquay.filesystems._folders.sync_plan import Meter
from tensorquay.filesystems._folders.transfer import Endpoint
from tensorquay.filesystems._folders.trees import each_by_size
from tensorquay.plugin_api._errors import DataLossError


class Findings(NamedTuple):
    files: int
    nbytes: int
    problems: list[DataLossError]
    """One for each file that is missing or differs."""
    unlisted: list[str]
    is_step: bool


def check_mirror(folder: Endpoint, meter: Meter) -> Findings | None:
    """Gives None if the folder has no manifest. Raises if a sync is unfinished, or starts."""
    with suppress(*UNLISTABLE):
        stat = folder[0].find(folder[1].path)
        # A web server answers for a folder as for a file.
        if stat and not stat.is_directory and is_read_by_a_load(folder[1].name):
            return None
    if manifest.read_if_allowed(folder) is None:
        return None
    everything = Selection()
    stats, manifests = survey(folder, everything)
    entries = listed_files(manifests)
    files = {
        n: SourceFile(it, entries[n].checksum if n in entries else None) for n, it in stats.items()
    }
    contents = Contents(folder=folder, files=files, manifests=manifests, selection=everything)

    def check(name: str) -> DataLossError | None:
        if problem := mismatch(entries[name], stats.get(name)):
            return manifest.stale(inside(folder, name)[1], problem)
        try:
            contents.check(name, meter.advance)
        except DataLossError as error:
            return error
        return None

    meter.expect(nbytes := sum(entry.size for entry in entries.values()))
    found = each_by_size(check, sorted(entries), lambda name: entries[name].size)
    contents.require_unchanged()
    steps = {prefix: it for prefix, it in manifests.items() if it.step is not None}
    for prefix, step in steps.items():
        for name in step.withdrawn:
            found.append(manifest.withdrawn_from_step(inside(folder, prefix + name)[1]))
    problems = sorted(filter(None, found), key=lambda error: error.url or "")
    unlisted = sorted(stats.keys() - entries.keys())
    return Findings(len(entries), nbytes, problems, unlisted, "" in steps)
