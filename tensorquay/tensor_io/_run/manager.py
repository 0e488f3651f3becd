"""`tq.CheckpointManager`: the numbered checkpoints of one training run."""

import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Literal, SupportsFloat

from tensorquay import config
from tensorquay.filesystems._core.runtime import Options, runtime
from tensorquay.filesystems._folders.manifest_upkeep import searching_once
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._location import Url
from tensorquay.tensor_io._api.load import Held, load
from tensorquay.tensor_io._api.renaming import Rename
from tensorquay.tensor_io._api.save import (
    Prepared,
    check_progress,
    prepare_save,
    start_in_background,
    target_for,
)
from tensorquay.tensor_io._formats.folder import sharded
from tensorquay.tensor_io._frameworks import job_size
from tensorquay.tensor_io._model.annotations import compact_json
from tensorquay.tensor_io._model.index import METRICS_KEY
from tensorquay.tensor_io._model.names import Names
from tensorquay.tensor_io._model.progress import ProgressOption
from tensorquay.tensor_io._ranks.coordinator import Coordinator, Operation, failing_together
from tensorquay.tensor_io._ranks.joint_save import JointSave
from tensorquay.tensor_io._ranks.planning import check_replicas
from tensorquay.tensor_io._run import replacement, rewinding
from tensorquay.tensor_io._run.folder_save import FolderSave
from tensorquay.tensor_io._run.incremental.save import DEFAULT_CHUNK_SIZE, History, IncrementalSave
from tensorquay.tensor_io._run.local_folder import LocalFolder
from tensorquay.tensor_io._run.resuming import Resumer, no_such_step
from tensorquay.tensor_io._run.retention import Retention, whole_number
from tensorquay.tensor_io._run.step_readers import load_step, snapshot_step
from tensorquay.tensor_io._run.steps import OUTAGES, Contents, Run, Step, checked_metrics
from tensorquay.tensor_io._run.upkeep import Upkeep
from tensorquay.tensor_io._write.background import SaveQueue, finish_saves_under
from tensorquay.tensor_io._write.host_copy import HostCopy
from tensorquay.tensor_io._write.target import Target, checked_chunk

_MOST_LOOKS = 5


class CheckpointManager:
    """Saves each step as a folder under `url`, and deletes those no longer wanted.

    Args:
        keep: How many recent steps stay. By default nothing is ever deleted.
        keep_every: Steps that are multiples of this stay too.
        best_metric: The name, in a save's `metrics`, by which steps are ranked.
        best_mode: Whether the lowest or the highest value is the best.
        keep_best: How many of the best steps stay too.
        incremental: Stores only what has changed since the last step, in a folder that the steps
            share. It keeps one host copy of the state.
        coordinator: Makes this one rank's manager. Every rank then calls each save and load.
        replicas: Whether what several ranks hold under one name must be equal, or the first
            rank's copy is stored.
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
        max_shard_size: int | str = "5GB",
        checksum_chunk: int | str | None = None,
        incremental: bool = False,
        coordinator: Coordinator | None = None,
        replicas: Literal["equal", "first"] = "equal",
        storage_options: Options = None,
    ) -> None:
        self._retention = Retention(
            keep=keep,
            keep_every=keep_every,
            best_metric=best_metric,
            best_mode=best_mode,
            keep_best=keep_best,
        )
        self._run = Run(runtime.locate(url), storage_options and dict(storage_options))
        self._max_shard_size = config.parse_size(max_shard_size, "max_shard_size")
        self._checksum_chunk = checked_chunk(checksum_chunk)
        self._coordinator = coordinator
        self._queue = SaveQueue()
        self._upkeep = Upkeep(self._run, self._retention)
        self._resumer = Resumer(self._run, coordinator)
        check_replicas(replicas)
        self._replicas = replicas
        if not isinstance(incremental, bool):
            problem = f"incremental must be True or False, not {incremental!r:.100}"
            raise errors.InvalidArgumentError(problem)
        copy = HostCopy(self._checksum_chunk or DEFAULT_CHUNK_SIZE)
        self._history = History(self._run, copy, keep is not None) if incremental else None

    def save(
        self,
        step: int,
        state: Any,
        *,
        metrics: Mapping[str, SupportsFloat] | None = None,
        metadata: Mapping[str, str] | None = None,
        progress: ProgressOption = None,
    ) -> None:
        """Commits a step, replacing any of that number, and then deletes the surplus ones."""
        prepared, write = self._prepare(step, state, metrics, metadata, progress)
        try:
            self._queue.drain()
            with self._queue.in_turn(prepared.target, self._coordinator):
                write()
        except BaseException as error:
            prepared.abandon(error)
            raise

    def save_async(
        self,
        step: int,
        state: Any,
        *,
        metrics: Mapping[str, SupportsFloat] | None = None,
        metadata: Mapping[str, str] | None = None,
        progress: ProgressOption = None,
    ) -> Future[None]:
        """Like `save`, but returns once the state is copied. See `tensorquay.save_async`."""
        prepared, write = self._prepare(step, state, metrics, metadata, progress)
        return start_in_background(self._queue, prepared, self._coordinator, write)

    def folder(
        self,
        step: int,
        *,
        metrics: Mapping[str, SupportsFloat] | None = None,
        background: bool = False,
    ) -> AbstractContextManager[str]:
        """Gives an empty local folder. When the block ends, its files are committed as a step.

        An exception in the block publishes nothing. With `background`, the upload is a background
        save, as that of `save_async` is. Of several ranks, each gets a folder of its own, and the
        step holds the files of all.
        """
        if self._coordinator is None and job_size() > 1 and os.environ.get("RANK") != "0":
            problem = (
                f"this job has {job_size()} ranks, but the manager has no coordinator=, so each "
                "rank's folder would replace the others'. Pass one on every rank, such as "
                "tensorquay.integrations.torch.coordinator(), or save on rank 0 only"
            )
            if "RANK" in os.environ:
                raise errors.InvalidArgumentError(problem, url=str(self._run.folder))
            warnings.warn(f"{self._run.folder}: {problem}", stacklevel=2)  # It may be rank 0.
        return self._folder(step, metrics, background)

    def wait(self) -> None:
        """Waits for this manager's background save, and raises a failure that nobody has seen."""
        self._queue.wait()

    def steps(self) -> list[int]:
        """The committed steps, in ascending order."""
        return [step.number for step in self._run.steps()]

    def latest_step(self) -> int | None:
        """The highest committed step, or None if there is none yet."""
        step = self._run.latest()
        return None if step is None else step.number

    def best_step(self) -> int | None:
        """The whole step with the best `best_metric`, or None if none has that metric."""
        if self._retention.best_metric is None:
            raise errors.InvalidArgumentError(
                "best_step needs a manager that was given best_metric"
            )
        steps, problems = {step.number: step for step in self._run.steps()}, []

        def read(step: Step, *, if_whole: bool = False) -> Contents | None:
            try:
                contents = self._run.contents(step)
                if contents and (not if_whole or self._run.is_whole(step, contents)):
                    return contents
                if (now := self._run.find(step.number)) and not step.is_still(now):
                    return read(now, if_whole=if_whole)  # It is being saved again.
            except OUTAGES:
                raise
            except errors.Error as error:
                problems.append(error)
            return None

        found = zip(steps, self._run.map(read, list(steps.values())), strict=True)
        for number in self._retention.ranked({n: it.metrics for n, it in found if it}):
            if read(steps[number], if_whole=True):
                return number
        if problems and len(problems) == len(steps):  # The fault is not one step's.
            raise problems[0]
        return None

    def metrics(self, step: int | None = None) -> dict[str, float]:
        """The metrics that were saved with a step, the latest by default."""
        wanted = None if step is None else whole_number("step", step, 0)
        self._queue.drain()
        for _ in range(_MOST_LOOKS):
            if (found := self._run.latest() if wanted is None else self._run.find(wanted)) is None:
                raise no_such_step(self._run, wanted)
            if (contents := self._run.contents(found)) is not None:
                return dict(contents.metrics)
            if found.is_still(self._run.find(found.number)):
                break
        assert found is not None
        raise errors.DataLossError(
            f"step {found.number} has no metrics to read: its index is damaged, or another tool's",
            url=str(found.index_file),
        )

    def rewind(self, step: int) -> None:
        """Deletes the steps above `step`, so that `load()` gives that one.

        It first verifies `step`, and deletes nothing if that is missing or damaged.
        """
        with Operation(self._coordinator) as operation:
            number = whole_number("step", step, 0)
            self._queue.drain()
            rewinding.rewind(self._run, number, operation)
        if self._history is not None:
            self._history.forget_last()

    def load(
        self,
        step: int | None = None,
        *,
        fallback: bool = False,
        subtree: str | None = None,
        rename: Rename = None,
        names: Names = None,
        framework: str | None = None,
        device: Any = None,
        dtype: Any = None,
        dequantize: bool = False,
        into: Any = None,
        since: int | None = None,
        like: Any = None,
        strict: bool = True,
        mmap: bool = False,
        verify: bool | None = None,
        progress: ProgressOption = None,
    ) -> Any:
        """The state of a step, the latest by default. Other options are as for `tensorquay.load`.

        A damaged step is a DataLossError that names the last good one before it. With `fallback`,
        that one is loaded instead, with a warning, as it is for a step that cannot be read.

        `since` is the step that `into` holds. Only what differs from it is then fetched, and the
        result is right even if `into` held something else.
        """
        with failing_together(self._coordinator):
            wanted = None if step is None else whole_number("step", step, 0)
            if since is not None and into is None:
                raise errors.InvalidArgumentError("since= needs into=, which holds that step")
            if since is not None:
                into = Held(into, whole_number("since", since, 0))
        read = partial(
            load,
            subtree=subtree,
            rename=rename,
            names=list(names) if isinstance(names, Iterator) else names,  # It may be read again.
            framework=framework,
            device=device,
            dtype=dtype,
            dequantize=dequantize,
            into=into,
            like=like,
            strict=strict,
            mmap=mmap,
            verify=verify,
            coordinator=self._coordinator,
            progress=progress,
            storage_options=self._run.storage_options,
        )
        self._queue.drain()

        def read_step(step: Step) -> Any:
            # An earlier step may lack a target, which would then keep this one's damaged bytes.
            if fallback and into is not None and not strict and verify is not False:
                self._resumer.require_undamaged(step)
            return load_step(self._run, self._coordinator, read, step)

        return self._resumer.read(wanted, read_step, fallback)

    def snapshot(self, step: int | None = None, *, fallback: bool = False) -> str:
        """The path of a verified, read-only local copy of a step, the latest by default.

        This process holds its last three snapshots of a run, so that they are not evicted. A
        damaged step and `fallback` are as for `load`.
        """
        with failing_together(self._coordinator):
            wanted = None if step is None else whole_number("step", step, 0)
        self._queue.drain()
        read_step = partial(snapshot_step, self._run, self._coordinator)
        return self._resumer.read(wanted, read_step, fallback)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_history" not in state:  # An earlier release pickled it, with other private parts.
            self._run, self._history = Run(self._run.folder, self._run.storage_options), None
            self._upkeep = Upkeep(self._run, self._retention)
            self._resumer = Resumer(self._run, self._coordinator)

    def __repr__(self) -> str:
        return f"<CheckpointManager {str(self._run.folder)!r}>"

    def _prepare(
        self, step: Any, state: Any, metrics: Any, metadata: Any, progress: ProgressOption
    ) -> tuple[Prepared, Callable[[], None]]:
        with failing_together(self._coordinator):
            number = whole_number("step", step, 0)
            checked = {} if metrics is None else checked_metrics(metrics)
            check_progress(progress)
            url, options = self._run.step_folder(number).url, self._run.storage_options
            target = target_for(
                url,
                state,
                metadata,
                sharded.FORMAT,
                self._max_shard_size,
                options,
                self._checksum_chunk,
            )
        joint = partial(IncrementalSave, self._history, number) if self._history else None
        prepared = prepare_save(target, state, self._coordinator, self._replicas, joint)
        operation = prepared.operation if isinstance(prepared, JointSave) else None
        if metrics is not None:
            prepared.annotations = {**prepared.annotations, METRICS_KEY: compact_json(checked)}

        def write() -> None:
            try:
                has_replaced = self._is_rank_0 and replacement.make_way_for_tensors(
                    self._run, number, target, operation, incremental=joint is not None
                )
            except BaseException as error:
                prepared.abandon(error)
                raise
            searching_once(partial(write_and_tidy, has_replaced))

        def write_and_tidy(has_replaced: bool) -> None:
            self._run.shared_names.pop(self._run.step_folder(number).name, None)
            prepared.write(progress)
            if self._is_rank_0:
                self._upkeep.after_save(number, checked, has_replaced=has_replaced)

        return prepared, write

    @contextmanager
    def _folder(
        self, step: Any, metrics: Any, background: bool, *, within: str | None = None
    ) -> Iterator[str]:
        """`within` puts the folder on another's disk, so that it can take hard links."""
        with ExitStack() as stack:
            operation = stack.enter_context(Operation(self._coordinator))
            number = whole_number("step", step, 0)
            checked = {} if metrics is None else checked_metrics(metrics)
            url, options = self._run.step_folder(number).url, self._run.storage_options
            target = Target.checked(url, None, sharded.FORMAT, self._max_shard_size, options)
            local = LocalFolder(self._run.folder.scheme, within)
            stack.callback(local.remove)
            yield local.path
            finish_saves_under(local.path)
            save = FolderSave(self._run, number, local, checked, self._replicas, operation)

            def write() -> None:
                try:
                    save.write()
                finally:
                    local.remove()
                if self._is_rank_0:
                    has_replaced = number in self._run.old_copies
                    self._upkeep.after_save(number, checked, has_replaced=has_replaced)

            if not background:
                self._queue.drain()
                with self._queue.in_turn(target, self._coordinator):
                    write()
                return
            future = self._queue.start(target, self._coordinator, [], write)
            stack.pop_all()  # The upload now ends the operation and removes the folder.
        self._queue.raise_unseen("The save that reports it has been started.", but=future)

    @property
    def _is_rank_0(self) -> bool:
        return self._coordinator is None or self._coordinator.rank == 0
