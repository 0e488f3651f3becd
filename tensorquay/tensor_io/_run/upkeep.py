"""What follows a committed save: retention, and warnings of slips that would cost a step."""

from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from tensorquay.filesystems._core.survey import PAGE, Listing, surveyed
from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._errors import Error
from tensorquay.plugin_api._tables import FileStat
from tensorquay.tensor_io._run.incremental import freeing, notes
from tensorquay.tensor_io._run.pruning import Outcome, Pruner
from tensorquay.tensor_io._run.replacement import drop_old_copy
from tensorquay.tensor_io._run.retention import Retention
from tensorquay.tensor_io._run.steps import Run

T = TypeVar("T")

_SEARCHED_FOR_METRIC = 10


class Upkeep:
    """Of several ranks, only rank 0 does this, since only its metrics are stored."""

    def __init__(self, run: Run, retention: Retention) -> None:
        self._run, self._retention, self._pruner = run, retention, Pruner(run, retention)
        self._previous: int | None = None
        self._oldest_recent: int | None = None
        """The next save will delete this step."""
        self._lists_recent = retention.keep is not None
        """False once the recent steps have not fitted one listing, or that was refused."""
        self._settled: set[Hashable] = set()
        """The subjects that need no further warning."""

    def after_save(self, saved: int, metrics: Collection[str], *, has_replaced: bool) -> None:
        """`has_replaced` says that an incremental step of this number may have been there."""
        drop_old_copy(self._run, saved)
        previous, self._previous = self._previous, saved
        if self._retention.best_metric in (None, *metrics):
            self._settled.add("metric")
        # A first save without any metrics is usual: nothing has been evaluated yet.
        doubts_metric = "metric" not in self._settled and (bool(metrics) or previous is not None)
        doubts_order = "order" not in self._settled and (previous is None or saved < previous)
        if self._retention.keep is None and not (doubts_metric or doubts_order or has_replaced):
            return
        try:
            folders, listings = self._list(saved)
            drop_old_copy(self._run, saved)  # The listing may show one that a killed save has left.
            frees = self._retention.keep is not None or has_replaced
            has_shared = self._run.shared.name in self._run.children
            prune = self._prune_and_free if frees and has_shared else self._pruner.prune
            failures, unreadable = surveyed(listings, prune, saved, folders)
        except Error as error:
            folders, failures, unreadable = {}, [error], {}
        if failures and self._retention.keep is not None:
            warnings.warn(
                f"step {saved} is saved, but old steps could not be deleted ({failures[0]}); "
                "the next save tries again, and `tensorquay gc` removes what it leaves",
                stacklevel=4,
            )
        for number, problem in unreadable.items():
            self._warn_once(
                number,
                f"step {saved} is saved, but step {number} cannot be read ({problem}); "
                "until it can, it is not deleted and does not count towards keep",
            )
        if "order" not in self._settled and (latest := self._latest_above(saved, list(folders))):
            self._warn_once(
                "order",
                f"step {saved} is saved below the latest step, {latest}, which load() still "
                f"gives; remove the later steps from {self._run.folder} with rewind({saved}) if "
                "you have given them up, or save a new run in a folder of its own",
            )
        if doubts_metric and not self._has_metric(list(folders)):
            self._warn_once(
                "metric",
                f"best_metric is {self._retention.best_metric!r}, but no save has supplied it, so "
                f"no step is kept as the best. Step {saved} has the metrics {list(metrics)}; "
                "correct best_metric, or add it to metrics=",
            )
        if doubts_metric:
            self._settled.add("metric")

    def _list(self, saved: int) -> tuple[dict[int, FileStat | None], list[Listing]]:
        """Lists the run, and at the same time the files that retention is likely to ask about."""
        run, keep = self._run, self._retention.keep
        oldest = self._oldest_recent if self._lists_recent else None
        listings = [] if oldest is None else [run.listing_from(oldest, PAGE)]
        if run.shared.name in run.children:
            listings.append(Listing(*run.at(run.shared), inside=True, most=None))
        folders = run.map(lambda ask: ask(), [run.folders, *(it.fetch for it in listings)])[0]
        if oldest is not None and listings[0].keys is None:
            self._lists_recent = False
        self._oldest_recent = min([n for n in folders if n <= saved][-(keep or 1) :], default=0)
        return folders, listings

    def _prune_and_free(self, saved: int, folders: dict[int, FileStat | None]) -> Outcome:
        """Condemns the files of surplus steps while those are deleted, which spares round trips."""
        run = self._run
        failures: list[Error] = []

        def unless_failed(work: Callable[..., T], *arguments: Any) -> T | None:
            try:
                return None if failures else work(*arguments)
            except Error as error:  # Steps are deleted even if their files cannot be.
                failures.append(error)
                return None

        going = [run.step_folder(it).name for it in self._pruner.likely_surplus(saved, folders)]
        listing = unless_failed(notes.list_shared, run) or {}
        suspects = unless_failed(freeing.unneeded, run, listing, going)
        prune = partial(self._pruner.prune, saved, folders)
        condemn = partial(unless_failed, freeing.condemn, run, suspects)
        outcome, condemned = run.map(lambda task: task(), [prune, condemn])
        freed = unless_failed(freeing.carry_out, run, condemned) or ()
        rest = {name: stat for name, stat in listing.items() if name not in freed}
        unless_failed(freeing.free_unneeded, run, rest)
        return Outcome([*outcome.failures, *failures], outcome.unreadable)

    def _latest_above(self, saved: int, numbers: list[int]) -> int | None:
        later = [number for number in reversed(numbers) if number > saved]
        with suppress(Error):  # The save has succeeded, and only a warning is at stake.
            return next((number for number in later if self._run.find(number)), None)
        return None

    def _has_metric(self, numbers: list[int]) -> bool:
        """Whether a save from before this manager supplied `best_metric`."""
        name = str(self._retention.best_metric)

        def has_it(number: int) -> bool:
            with suppress(Error):
                if (step := self._run.find(number)) and (contents := self._run.contents(step)):
                    return name in contents.metrics
            return False

        newest = numbers[-_SEARCHED_FOR_METRIC:]
        return self._pruner.has_seen_metric(name) or any(self._run.map(has_it, newest))

    def _warn_once(self, subject: Hashable, message: str) -> None:
        if subject not in self._settled:
            self._settled.add(subject)
            warnings.warn(message, stacklevel=5)
