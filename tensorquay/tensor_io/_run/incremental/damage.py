"""Tells which steps of a run are affected by damage to a shared file."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from tensorquay.filesystems._folders.checkpoint_names import SHARED_FILE
from tensorquay.plugin_api import _errors as errors
from tensorquay.tensor_io._read.checkpoint import open_checkpoint
from tensorquay.tensor_io._run.shared_files import SharedFiles
from tensorquay.tensor_io._run.steps import Run, Step


def affected_steps(run: Run, problems: Iterable[errors.Error]) -> list[Step]:
    """Only errors that name a shared file count. They may report another rank's error."""
    tensors: defaultdict[str, set[str | None]] = defaultdict(set)  # None stands for all.
    for problem in problems:
        if found := SHARED_FILE.findall(str(problem.payload.get("error", problem.url))):
            tensors[found[0]].add(problem.payload.get("details", problem.payload).get("tensor"))

    def is_affected(step: Step) -> bool:
        with suppress(errors.Error):  # The damage is the error to report.
            files = (contents := run.contents(step)) and contents.files
            if isinstance(files, SharedFiles) and (names := tensors.keys() & files.needed.keys()):
                pairs = {(name, tensor) for name in names for tensor in tensors[name]}
                return any(it is None for _, it in pairs) or not pairs.isdisjoint(_uses(run, step))
        return False

    with suppress(errors.Error):
        steps = run.steps() if tensors else []
        return [step for step, it in zip(steps, run.map(is_affected, steps), strict=True) if it]
    return []


def note_affected(run: Run, problems: Iterable[errors.Error]) -> list[int]:
    """Retention no longer counts these steps, and the next save verifies what it builds on."""
    for step in (steps := affected_steps(run, problems)):
        run.note_damage(step)
    return [step.number for step in steps]


def naming(numbers: list[int]) -> str:
    return f"The damaged bytes belong to step(s) {', '.join(map(str, numbers))}"


def _uses(run: Run, step: Step) -> set[tuple[str, str]]:
    """Each shared file that the step needs, with each tensor that needs it."""
    with open_checkpoint(step.index_file.url, storage_options=run.storage_options) as checkpoint:
        entries = checkpoint._index.entries.items()
    return {
        (file.name, name) for name, it in entries for piece in it.pieces for file in piece.files
    }
