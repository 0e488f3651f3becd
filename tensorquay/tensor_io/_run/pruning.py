"""Deletes surplus steps, with a number of requests that does not grow with the run.

What earlier saves saw only suggests what to keep and what to delete. Each step on either side is
looked at again before anything is deleted, so stale knowledge can only keep a step for longer.
"""

from collections.abc import Mapping
from typing import NamedTuple

from tensorquay.filesystems._core.survey import afresh
from tensorquay.plugin_api._errors import Error
from tensorquay.plugin_api._tables import FileStat
from tensorquay.tensor_io._run import removal
from tensorquay.tensor_io._run.retention import Choice, Retention
from tensorquay.tensor_io._run.steps import OUTAGES, Contents, Run, Step

_REVISITS = 4
"""How many old findings each save renews, since a store's listing shows no change in a folder."""


class _Finding(NamedTuple):
    """What a step's folder held. Without `step`, it is neither counted nor deleted."""

    folder_stat: FileStat | None
    step: tuple[Step, Contents] | None = None
    is_damaged: bool = False


class Outcome(NamedTuple):
    failures: list[Error]
    unreadable: dict[int, Error]


class Pruner:
    def __init__(self, run: Run, retention: Retention) -> None:
        self._run, self._retention = run, retention
        self._findings: dict[int, _Finding] = {}
        """In the order in which they were made."""

    def prune(self, saved: int, folders: Mapping[int, FileStat | None]) -> Outcome:
        """Deletes the steps that are not needed after step `saved`, given the run's listing.

        Later steps, left by a run that was rolled back, are neither deleted nor counted.
        """
        outcome, retention = Outcome([], {}), self._retention
        folders = {
            number: stat
            for number, stat in folders.items()
            # What a symbolic link leads to is not this run's to delete.
            if number <= saved and (stat is None or stat.is_directory)
        }
        self._findings = {
            number: finding
            for number, finding in self._findings.items()
            if number in folders and number != saved and finding.folder_stat == folders[number]
        }
        if retention.keep is None or len(folders) <= retention.keep:
            return outcome
        # A step that `keep_every` keeps anyway matters only for its metric, or while it is recent.
        is_ranked = retention.best_metric is not None
        relevant = {n for n in folders if is_ranked or not retention.is_periodic(n)}
        due = relevant.difference(self._findings)
        due.update([n for n in self._findings if n in relevant][:_REVISITS])
        seen: set[int] = set()
        checked: set[int] = set()
        while (choice := self._choose(saved, folders)) and (choice.surplus or due):
            to_check = choice.kept - checked
            if not (to_see := to_check | ({*due, *choice.surplus} - seen)):
                for number in choice.surplus:
                    found = self._findings.pop(number).step
                    assert found is not None
                    outcome.failures.extend(afresh(removal.delete_step, self._run, *found))
                break
            self._look({n: folders[n] for n in sorted(to_see)}, to_check, outcome)
            seen, checked, due = seen | to_see, checked | to_check, set()
        for number, error in outcome.unreadable.items():
            if isinstance(error, OUTAGES):  # The next save tries again.
                del self._findings[number]
        return outcome

    def likely_surplus(self, saved: int, folders: Mapping[int, object]) -> list[int]:
        """What `prune` will delete, if the run is as it was last seen."""
        earlier = {number: None for number in folders if number <= saved}
        choice = self._choose(saved, earlier) if self._retention.keep else None
        return choice.surplus if choice else []

    def has_seen_metric(self, name: str) -> bool:
        return any(f.step and name in f.step[1].metrics for f in self._findings.values())

    def _choose(self, saved: int, folders: Mapping[int, object]) -> Choice | None:
        """Takes a step for good until a look shows otherwise."""
        good: dict[int, Mapping[str, float]] = {}
        damaged = []
        for number in folders:
            if (finding := self._findings.get(number)) is None:
                good[number] = {}
            elif finding.is_damaged:
                damaged.append(number)
            elif finding.step is not None:
                good[number] = finding.step[1].metrics
        # If someone has removed or broken the new step, the older ones are needed.
        return self._retention.choose(good, damaged) if saved in good else None

    def _look(
        self,
        folders: Mapping[int, FileStat | None],
        to_check: set[int],
        outcome: Outcome,
    ) -> None:
        """Reads the index of each folder afresh, and checks the shards of those in `to_check`."""
        unreadable, uncommitted = outcome.unreadable, []

        def look(number: int) -> _Finding:
            try:
                step = self._run.find_listed(number)
                if step and (contents := self._run.contents(step)):
                    is_damaged = number in to_check and not self._run.is_whole(step, contents)
                    return _Finding(folders[number], (step, contents), is_damaged)
                if step is None:
                    uncommitted.append(number)
            except Error as error:
                unreadable[number] = error
                # Stop at a second step, or every one would wait through the same outage.
                outages = [it for it in unreadable.copy().values() if isinstance(it, OUTAGES)]
                if isinstance(error, OUTAGES) and len(outages) > 1:
                    raise
            return _Finding(folders[number])

        run = self._run
        findings = run.map(lambda n: run.looking_into(run.step_folder(n), look, n), list(folders))
        for number, finding in zip(folders, findings, strict=True):
            self._findings.pop(number, None)
            self._findings[number] = finding
        for number in uncommitted:
            outcome.failures.extend(afresh(removal.resume_deletion, self._run, number))
