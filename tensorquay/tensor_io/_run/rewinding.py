"""Gives up the steps above one, which is verified before anything is deleted."""

from tensorquay.plugin_api import _errors as errors
from tensorquay.tensor_io._formats.folder.commit import read_committed
from tensorquay.tensor_io._ranks.coordinator import Operation, disagreement
from tensorquay.tensor_io._run import removal
from tensorquay.tensor_io._run.incremental.damage import naming, note_affected
from tensorquay.tensor_io._run.incremental.freeing import free_unneeded
from tensorquay.tensor_io._run.incremental.notes import list_shared
from tensorquay.tensor_io._run.resuming import no_such_step
from tensorquay.tensor_io._run.step_readers import problem_with
from tensorquay.tensor_io._run.steps import OUTAGES, Run


def rewind(run: Run, number: int, operation: Operation) -> None:
    """Every rank calls it, and rank 0 deletes once all have come and agree."""
    operation.set("step", str(number).encode())
    operation.barrier()
    if operation.rank == 0:
        for rank in range(operation.world_size):
            if (other := int(operation.get("step", rank))) != number:
                problem = f"rank 0 rewinds to step {number}, and rank {rank} to {other}"
                raise disagreement(f"{problem}; they must agree", [0, rank])
        operation.set("done", b"yes" if _rewind(run, number, operation) else b"no")
    if operation.get("done", 0) == b"no":
        operation.end()  # Every rank raises this error itself.
        raise no_such_step(run, number)


def _rewind(run: Run, number: int, operation: Operation) -> bool:
    if (step := run.find(number)) is None:
        return False
    if problem := problem_with(run, step, operation, in_full=True):
        with operation.staying_alive():
            affected = note_affected(run, [problem])
        raise _refusal(problem, f"step {number} is not whole", affected)
    later = {n: stat for n, stat in reversed(run.folders().items()) if n > number}
    for step in run.find_all(list(later)):
        try:
            if (stat := later[step.number]) is not None and not stat.is_directory:
                problem = errors.FailedPreconditionError("it is a link", url=str(step.folder))
                raise problem
            if step.problem is not None and not isinstance(step.problem, errors.DataLossError):
                raise step.problem
            if not step.is_folder_step:
                read_committed(step.index_file, run.storage_options)  # It refuses another tool's.
        except OUTAGES:
            raise
        except errors.Error as error:
            raise _refusal(error, f"step {step.number} has to be removed by hand") from error
    if later and run.find(number) is None:
        problem = errors.AbortedError("another writer is at work in the run", url=str(run.folder))
        raise _refusal(problem, f"step {number} was removed as it was verified")
    for higher in later:  # The highest goes first, so that a kill leaves an earlier run.
        operation.keep_alive()  # It raises if a rank has failed.
        with operation.staying_alive():
            if higher in run.old_copies:
                removal.clear(run, run.old_copy(higher), higher)
            removal.clear(run, run.step_folder(higher), higher)
    if run.shared.name in run.children:
        run.shared_names.clear()  # A rewind is rare, so it can afford to read every index.
        with operation.staying_alive():
            free_unneeded(run, list_shared(run))
    return True


def _refusal(cause: errors.Error, reason: str, affected: list[int] | None = None) -> errors.Error:
    message, payload = f"{reason}, so nothing was deleted: {cause.args[0]}", dict(cause.payload)
    if affected:
        message, payload["affected_steps"] = f"{message}. {naming(affected)}", affected
    return type(cause)(message, url=cause.url, payload=payload)
