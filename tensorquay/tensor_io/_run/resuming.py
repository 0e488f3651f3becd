"""Chooses the step that all ranks read, and falls back from one that is damaged."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._tables import FileStat
from tensorquay.tensor_io._formats.folder.index import OUR_SHARD
from tensorquay.tensor_io._ranks.coordinator import Coordinator, Operation, failing_together
from tensorquay.tensor_io._run.incremental.damage import naming, note_affected
from tensorquay.tensor_io._run.step_readers import PASSING, problem_with
from tensorquay.tensor_io._run.steps import Run, Step

T = TypeVar("T")

_MOST_READS = 5
_LASTING_CODES = set(errors.Code) - {kind.code for kind in PASSING}


class _Choice(NamedTuple):
    """Tells another rank which step is meant."""

    number: int
    folder: str
    file: str
    attempt: str | None


def no_such_step(run: Run, wanted: int | None) -> errors.NotFoundError:
    known = [step.number for step in run.steps()]
    problem = "no step has been saved here" if wanted is None else f"it has no step {wanted}"
    listed = f"; the latest steps are {known[-10:]}" if known else ""
    return errors.NotFoundError(problem + listed, url=str(run.folder))


def _cause_of(error: errors.Error) -> object:
    """The code of an error, or of the error of another rank that it reports.

    It is None for an exception that is not ours, since that rank has left the load by now.
    """
    if not isinstance(error, errors.AbortedError):
        return error.code
    code, text = error.payload.get("code"), str(error.payload.get("error"))
    is_foreign = code == errors.Code.UNKNOWN and not text.startswith(errors.UnknownError.__name__)
    return None if is_foreign else code


class Resumer:
    """`read` is a call that all ranks make together, and that fails on all if it fails on one."""

    def __init__(self, run: Run, coordinator: Coordinator | None) -> None:
        self._run, self._coordinator = run, coordinator

    def read(self, wanted: int | None, read: Callable[[Step], T], fallback: bool) -> T:
        for _ in range(_MOST_READS - 1 if wanted is None and self._coordinator is None else 0):
            with suppress(errors.AbortedError):  # A trainer may delete the step while we read it.
                return self._read(wanted, read, fallback)
        return self._read(wanted, read, fallback)

    def require_undamaged(self, step: Step) -> None:
        """Rank 0 reads the whole step. Problems other than damage are left to the load."""

        def check(operation: Operation) -> None:
            problem = problem_with(self._run, step, operation, in_full=True)
            if isinstance(problem, errors.DataLossError):
                raise problem

        self._decide(check)

    def _read(self, wanted: int | None, read: Callable[[Step], T], fallback: bool) -> T:
        run = self._run
        step = self._choose(lambda _: run.latest() if wanted is None else run.find(wanted))
        if step is None:
            raise no_such_step(run, wanted)
        number = step.number
        with failing_together(self._coordinator):
            if wanted not in (None, number):
                raise errors.InvalidArgumentError(
                    f"this rank asks for step {wanted}, and rank 0 for step {number}; "
                    "they must agree"
                )
        try:
            return read(step)
        except errors.Error as error:
            code = _cause_of(error)
            is_damaged = code == errors.Code.DATA_LOSS
            if not is_damaged and not (
                fallback
                and code in _LASTING_CODES
                and self._decide(partial(self._is_unreadable, number, code))
            ):
                raise
            damage = error
        good = self._choose(partial(self._last_good_before, number, is_damaged))
        problem = f"step {number} {'is damaged' if is_damaged else 'cannot be read'} ({damage})"
        affected = self._decide(partial(self._note_affected, damage)) if is_damaged else []
        problem += f". {naming(affected)}" if affected else ""
        if good is not None and fallback:
            warnings.warn(f"{problem}; loading step {good.number} instead", stacklevel=3)
            return read(good)
        if not is_damaged:
            raise damage
        advice = "There is no good step before it"
        if good is not None:
            advice = f"The last good step is {good.number}: load that, or pass fallback=True"
        payload = {**damage.payload, "step": number, "last_good_step": good and good.number}
        payload |= {"affected_steps": affected} if affected else {}
        message = f"{problem}. {advice}"
        raise errors.DataLossError(message, url=str(run.folder), payload=payload) from damage

    def _note_affected(self, damage: errors.Error, operation: Operation) -> list[int]:
        with operation.staying_alive():
            return note_affected(self._run, [damage])

    def _decide(self, decide: Callable[[Operation], Any]) -> Any:
        """Calls `decide` on rank 0, and returns its answer on every rank."""
        with Operation(self._coordinator) as operation:
            if operation.rank == 0:
                operation.set("decision", json.dumps(decide(operation)).encode())
            return json.loads(operation.get("decision", 0))

    def _choose(self, choose: Callable[[Operation], Step | None]) -> Step | None:
        """Gives rank 0's choice on every rank. A manifest may be large, so each reads its own."""
        own: list[Step] = []

        def describe(operation: Operation) -> _Choice | None:
            if (step := choose(operation)) is None:
                return None
            own.append(step)
            return _Choice(step.number, step.folder.name, step.index_file.name, step.attempt)

        if (answer := self._decide(describe)) is None or own:
            return next(iter(own), None)
        number, folder, index, attempt = _Choice(*answer)
        file = self._run.folder.child(folder).child(index)
        step = Step(number, file, FileStat())
        if not step.is_folder_step:
            return step
        # The read raises any problem, and so tells the other ranks.
        try:
            found = self._run.find_in(step.folder, number)
            if found and (found.index_file, found.attempt) == (file, attempt):
                return found
            raise errors.AbortedError(
                f"step {number} is not as rank 0 has found it: it was deleted or saved again, or "
                "the ranks do not share this storage",
                url=str(file),
            )
        except errors.Error as error:
            return Step(number, file, FileStat(), problem=error)

    def _is_unreadable(self, number: int, code: object, operation: Operation) -> bool:
        """Whether a load's error lies with the step, and not with the caller's arguments."""
        if (step := self._run.find(number)) is None:
            return False
        # A disk's own errors have no better code, and may show only when the tensors are read.
        problem = problem_with(self._run, step, operation, in_full=code == errors.Code.UNKNOWN)
        if isinstance(problem, errors.PermissionDeniedError) and OUR_SHARD.search(str(problem.url)):
            return False  # The step is open to us, so it is our access that needs mending.
        return problem is not None and problem.code == code

    def _last_good_before(self, failed: int, is_damaged: bool, operation: Operation) -> Step | None:
        for step in reversed(self._run.steps()):
            if step.number == failed and is_damaged:
                self._run.note_damage(step)
            elif step.number < failed:
                if (problem := problem_with(self._run, step, operation, in_full=True)) is None:
                    return step
                if isinstance(problem, errors.DataLossError):
                    self._run.note_damage(step)
        return None
