"""transformers: a `Trainer` callback that keeps its checkpoints as the steps of a run."""

import json
import math
import os
import re
import shutil
import signal
from contextlib import suppress
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import tensorquay as tq
from tensorquay.filesystems._core.runtime import Options
from tensorquay.filesystems._folders import manifest
from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._errors import missing_extra
from tensorquay.plugin_api._location import Url
from tensorquay.tensor_io._ranks.coordinator import Coordinator, Operation
from tensorquay.tensor_io._run.local_folder import LocalFolder

try:
    import torch
    import torch.distributed as dist
    from transformers import TrainerCallback
except ModuleNotFoundError as cause:
    raise missing_extra(__name__, str(cause.name).partition(".")[0], "transformers") from cause

from tensorquay.integrations.torch import coordinator

__all__ = ["Checkpoints"]

_STATE = "trainer_state.json"
_RANDOM_STATE = re.compile(r"rng_state_(\d+)\.pth")
_BEST = "best_checkpoint"
_LEAST_LINKED_BYTES = 64 << 20
_TIMEOUT = "30m"  # Trainer's own default. The other ranks wait this long while rank 0 writes.


class Checkpoints(TrainerCallback):  # type: ignore[misc]
    """Uploads each of Trainer's checkpoints in the background, as a step under `url`.

    The options are those of `CheckpointManager`. Without `best_metric`, the checkpoint that Trainer
    holds to be the best stays beside the `keep` latest. With Trainer's `enable_jit_checkpoint`,
    SIGTERM on any rank makes all of them commit the step that they are in, and stop.
    """

    def __init__(
        self,
        url: Url,
        *,
        keep: int | None = None,
        keep_every: int | None = None,
        best_metric: str | None = None,
        best_mode: Literal["min", "max"] = "min",
        keep_best: int = 1,
        storage_options: Options = None,
    ) -> None:
        self._new_manager = partial(
            tq.CheckpointManager,
            url,
            keep=keep,
            keep_every=keep_every,
            best_metric=best_metric,
            best_mode=best_mode,
            keep_best=keep_best,
            storage_options=storage_options,
        )
        self._run = self._new_manager()
        self._has_own_best, self._keeps_trainers_best = best_metric is not None, False
        self._group: Any = None
        self._coordinator: Coordinator | None = None
        self._uploading: int | None = None
        self._has_signal = False
        self._is_stopping = False
        """Whether the ranks have agreed that one of them has had SIGTERM."""
        self._resumed: dict[str, Any] = {}
        """The Trainer's state in the step that `latest` has given."""

    def latest(self, *, fallback: bool = False) -> str | None:
        """A verified local copy of the latest step, or None in a new run. Every rank calls it.

        With `fallback`, a damaged step gives way to the last good one, with a warning.
        """
        self._renew_manager()
        try:
            path = self._run.snapshot(fallback=fallback)
        except tq.NotFoundError:
            if self._run.latest_step() is not None:
                raise
            return None
        try:
            self._resumed = json.loads(Path(path, _STATE).read_bytes())
        except FileNotFoundError:
            raise tq.FailedPreconditionError(
                f"the latest step has no {_STATE}, so Trainer did not save it",
                url=str(self._run._run.folder),
            ) from None
        return path

    def on_train_begin(self, args: Any, state: Any, control: Any, **ignored: Any) -> None:
        if state.is_hyper_param_search:
            raise tq.UnimplementedError("the trials of a search would replace each other's steps")
        self._uploading, self._has_signal, self._is_stopping = None, False, False
        if _saves_on_sigterm(args):
            # Trainer's own handler saves in the middle of a step, on one rank, and tells no
            # callback. Trainer restores the program's handler when the training ends.
            signal.signal(signal.SIGTERM, self._note_signal)
        self._keeps_trainers_best = bool(args.metric_for_best_model) and not self._has_own_best
        self._renew_manager()
        with Operation(self._coordinator) as operation:
            if (step := _rank_0s(operation, "step", state.global_step)) != state.global_step:
                raise tq.FailedPreconditionError(
                    f"rank 0 starts at step {step}, and rank {operation.rank} at step "
                    f"{state.global_step}; call latest() on every rank, after making the Trainer"
                )
            operation.barrier()
            if self._resumed.get("global_step") == step:
                state.best_model_checkpoint = self._restore_best(args, operation)

    def on_step_end(self, args: Any, state: Any, control: Any, **ignored: Any) -> None:
        if _saves_on_sigterm(args) and self._on_any_rank(self._has_signal, args.device):
            self._is_stopping = control.should_training_stop = True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **ignored: Any) -> None:
        if self._is_stopping:  # Trainer ends the epoch wherever it stops.
            # An unbroken run would not evaluate here, and "best" would call off the save.
            if state.epoch % 1 or args.save_strategy == "best":
                control.should_evaluate = False
            control.should_save = control.should_evaluate or self._uploading != state.global_step
        if self._uploading == state.global_step and (
            control.should_save or control.should_evaluate or control.should_training_stop
        ):
            self._run.wait()  # Trainer may save this step again, into the files that are linked.

    def on_save(self, args: Any, state: Any, control: Any, **ignored: Any) -> None:
        if state.global_step > state.max_steps:  # Retention could delete the true last step for it.
            message = "the run was finished already, so Trainer's extra step is not uploaded"
            warnings.warn(message, stacklevel=2)
            return
        source, metrics = _checkpoint(args, state.global_step), _metrics(state)
        if self._keeps_trainers_best:
            # The earliest of the steps with the highest number here is Trainer's best itself.
            metrics[_BEST] = _step_of(state.best_model_checkpoint) or math.nan
        self._uploading = state.global_step
        with (
            self._run._folder(state.global_step, metrics, True, within=args.output_dir) as target,
            Operation(self._coordinator) as operation,
        ):
            operation.barrier()  # Every rank has finished writing.
            for name in _own_files(source, operation):
                _hold(source / name, Path(target, name))
                operation.note_progress()
            operation.barrier()  # From here on, rank 0 may delete the folder.
        if self._is_stopping:
            self._run.wait()  # By `on_train_end`, another SIGTERM would kill the process.

    def on_train_end(self, args: Any, state: Any, control: Any, **ignored: Any) -> None:
        self._run.wait()

    def _note_signal(self, number: int, frame: object) -> None:
        self._has_signal = True

    def _on_any_rank(self, is_true: bool, device: Any) -> bool:
        if self._group is None:
            return is_true
        flag = torch.tensor(int(is_true), device=device)
        dist.all_reduce(flag, dist.ReduceOp.MAX)
        return bool(flag)

    def _renew_manager(self) -> None:
        """The process group, and Trainer's arguments, come later than this callback."""
        self._run.wait()
        has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if (group := dist.group.WORLD if has_ranks else None) is not self._group:
            self._coordinator = coordinator(timeout=_TIMEOUT) if has_ranks else None
            self._group = group
        best: Any = {"best_metric": _BEST, "best_mode": "max"} if self._keeps_trainers_best else {}
        self._run = self._new_manager(coordinator=self._coordinator, **best)

    def _restore_best(self, args: Any, operation: Operation) -> str | None:
        """Puts the best checkpoint where an unbroken run would have it, and gives its path."""
        if (step := _step_of(self._resumed.get("best_model_checkpoint"))) is None:
            return None
        path = _checkpoint(args, step)
        if not _rank_0s(operation, "kept", operation.rank == 0 and step in self._run.steps()):
            if path.is_dir():
                return str(path)
            message = f"Trainer's best checkpoint, step {step}, is no longer in the run"
            warnings.warn(message, stacklevel=2)
            return None
        # Ranks may share a disk or not. Whoever still lacks the folder in its turn fetches it.
        turn = 0 if operation.rank == 0 else 1 if args.local_process_index == 0 else 2
        for now in range(3):
            if now == turn:
                self._fetch(step, path, operation)
            operation.barrier()
        return str(path)

    def _fetch(self, step: int, path: Path, operation: Operation) -> None:
        """It syncs, since a snapshot would release the one that Trainer is still reading."""
        run = self._run._run
        folder, options = run.step_folder(step), run.storage_options
        with tq.open(folder.child(_STATE).url, "rb", storage_options=options) as file:
            # Trainer writes this file last. It differs in a folder that another run has left.
            if (path / _STATE).is_file() and (path / _STATE).read_bytes() == file.read():
                return
        staged = LocalFolder(folder.scheme, str(path.parent))
        try:
            tq.sync(
                folder.url,
                staged.path,
                progress=lambda done, total: operation.note_progress(),
                storage_options=options,
            )
            os.remove(Path(staged.path, manifest.NAME))
            shutil.rmtree(path, ignore_errors=True)
            os.rename(staged.path, path)
        finally:
            staged.remove()


def _saves_on_sigterm(args: Any) -> bool:
    return getattr(args, "enable_jit_checkpoint", False)  # transformers 4 has no such option.


def _checkpoint(args: Any, step: int) -> Path:
    return Path(args.output_dir, f"checkpoint-{step}")


def _step_of(checkpoint: str | None) -> int | None:
    match = re.search(r"checkpoint-(\d+)$", checkpoint or "")
    return int(match[1]) if match else None


def _metrics(state: Any) -> dict[str, Any]:
    """Only what was logged at this very step: an older score is not this checkpoint's."""
    metrics: dict[str, Any] = {}
    for entry in reversed(state.log_history):
        if entry.get("step") != state.global_step:
            break
        metrics = {name: it for name, it in entry.items() if isinstance(it, Real)} | metrics
    metrics.pop("step", None)
    return metrics


def _rank_0s(operation: Operation, key: str, value: Any) -> Any:
    if operation.rank == 0:
        operation.set(key, json.dumps(value).encode())
    return json.loads(operation.get(key, 0))


def _own_files(folder: Path, operation: Operation) -> list[str]:
    """Each rank takes its random state, and whatever else it has that rank 0 has not."""
    names = []
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        owner = _RANDOM_STATE.fullmatch(name)
        if path.is_file() and (not owner or int(owner[1]) == operation.rank):
            names.append(name)
    if operation.rank == 0 and _STATE not in names:
        raise tq.FailedPreconditionError(
            "Trainer's new checkpoint is gone. Its rotation may delete the lowest numbers first, "
            "so remove the checkpoints of other runs from output_dir",
            url=str(folder),
        )
    taken = set(_rank_0s(operation, "files", names))
    return [name for name in names if operation.rank == 0 or name not in taken]


def _hold(source: Path, target: Path) -> None:
    """A hard link outlives rotation at no cost. Small files are copied, as callbacks edit them."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.stat().st_size >= _LEAST_LINKED_BYTES:
        with suppress(OSError):
            return os.link(source.resolve(), target)
    shutil.copyfile(source, target)
    return None
