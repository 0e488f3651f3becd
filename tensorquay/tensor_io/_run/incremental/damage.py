"""Tells which steps of a run are affected by damage to a shared file."""

from contextlib import suppress

from tensorquay.filesystems._folders.checkpoint_names import SHARED_FILE
from tensorquay.plugin_api import _errors as errors
from tensorquay.tensor_io._read.checkpoint import open_checkpoint
from tensorquay.tensor_io._run.shared_files import SharedFiles
from tensorquay.tensor_io._run.steps import Run, Step


def affected_steps(run: Run, damage: errors.Error) -> list[Step]:
    """Empty unless `damage`, or the error of another rank that it reports, names a shared file."""
    if not (found := SHARED_FILE.findall(str(damage.payload.get("error", damage.url)))):
        return []
    tensor = damage.payload.get("details", damage.payload).get("tensor")

    def is_affected(step: Step) -> bool:
        with suppress(errors.Error):  # The damage is the error to report.
            files = (contents := run.contents(step)) and contents.files
            if isinstance(files, SharedFiles) and found[0] in files.needed:
                return tensor is None or found[0] in _files_of(run, step, tensor)
        return False

    with suppress(errors.Error):
        steps = run.steps()
        return [step for step, it in zip(steps, run.map(is_affected, steps), strict=True) if it]
    return []


def naming(numbers: list[int]) -> str:
    return f"The damaged bytes belong to step(s) {', '.join(map(str, numbers))}"


def _files_of(run: Run, step: Step, tensor: str) -> set[str]:
    with open_checkpoint(step.index_file.url, storage_options=run.storage_options) as checkpoint:
        pieces = checkpoint._index.entries[tensor].pieces if tensor in checkpoint else ()
    return {file.name for piece in pieces for file in piece.files}
