"""`tq.save` and `tq.save_async`."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

from tensorquay.filesystems._core.runtime import Options
from tensorquay.plugin_api._errors import InvalidArgumentError
from tensorquay.plugin_api._location import Url
from tensorquay.tensor_io._formats.parsing import listed
from tensorquay.tensor_io._model.annotations import annotations_for
from tensorquay.tensor_io._model.outgoing import OutgoingTensor
from tensorquay.tensor_io._model.progress import ProgressOption, reporting
from tensorquay.tensor_io._ranks.coordinator import Coordinator, Operation, failing_together
from tensorquay.tensor_io._ranks.joint_save import JointSave
from tensorquay.tensor_io._ranks.planning import check_replicas
from tensorquay.tensor_io._ranks.uncoordinated import warn_of_lone_per_rank
from tensorquay.tensor_io._read.checkpoint import Checkpoint
from tensorquay.tensor_io._state.carried import Carried
from tensorquay.tensor_io._state.split import SplitState
from tensorquay.tensor_io._write.background import SaveQueue, default_queue
from tensorquay.tensor_io._write.target import Target


@dataclass(eq=False)
class PreparedSave:
    """A save that has passed its checks. Only `tensors` still refers to the user's memory."""

    target: Target
    tensors: list[OutgoingTensor]
    annotations: Mapping[str, str]

    def stage(self) -> None:
        """Does nothing: the queue of background saves copies `tensors`."""

    def write(self, progress: ProgressOption = None) -> None:
        with reporting(progress, "save") as reporter:
            self.target.write(self.tensors, self.annotations, reporter)

    def abandon(self, error: BaseException) -> None:
        """Does nothing: unlike a JointSave, this save has no other ranks to tell."""


Prepared: TypeAlias = PreparedSave | JointSave


def prepare_save(
    target: Target,
    state: Any,
    coordinator: Coordinator | None = None,
    replicas: str = "equal",
    joint: Callable[[Target, SplitState, Operation, str], JointSave] | None = None,
) -> Prepared:
    """Makes this process's own checks, and waits for no other rank.

    `joint` makes another kind of JointSave, which even a lone process then uses.
    """
    operation = Operation(coordinator)
    try:
        check_replicas(replicas)
        is_alone = coordinator is None and joint is None
        split = SplitState(state, operation.rank, saves_alone=is_alone, format=target.record)
        if coordinator is None and split.across_hosts:
            raise InvalidArgumentError(
                f"other hosts have devices of {listed(split.across_hosts)}; save on every host, "
                "with coordinator=tensorquay.integrations.jax.coordinator(). One host can save "
                "jax.device_get(state), if every array is fully replicated",
                url=str(target.location),
            )
        if coordinator is None and split.per_rank_trees:
            warn_of_lone_per_rank(target.location)
        if not is_alone or split.has_pieces:
            return (joint or JointSave)(target, split, operation, replicas)
    except BaseException as error:
        operation.end(error)
        raise
    annotations = annotations_for(split.tree, split.aliases)
    tensors = list(split.tensors.values())
    target.check_chunks(tensor.nbytes for tensor in tensors)
    return PreparedSave(target, tensors, annotations)


def target_for(
    url: Url,
    state: Any,
    metadata: Mapping[str, str] | None,
    format: str | None,
    max_shard_size: int | str,
    storage_options: Options,
    checksum_chunk: int | str | None,
) -> Target:
    """An open checkpoint that is saved whole brings its metadata, unless other is given."""
    target = Target.checked(url, metadata, format, max_shard_size, storage_options, checksum_chunk)
    if metadata is not None or type(state) is not Checkpoint:
        return target
    metadata = (carried := Carried(state)).metadata(target.record)
    carried.warn()
    return replace(target, metadata=metadata)


def save(
    url: Url,
    state: Any,
    *,
    metadata: Mapping[str, str] | None = None,
    format: str | None = None,
    max_shard_size: int | str = "5GB",
    checksum_chunk: int | str | None = None,
    coordinator: Coordinator | None = None,
    replicas: str = "equal",
    progress: ProgressOption = None,
    storage_options: Options = None,
) -> None:
    """Writes a state, whole or not at all, with checksums.

    Args:
        url: A name that ends in .safetensors, .pt, .pth, .bin, .npz or .npy is one file. Any other
            is a folder of safetensors shards with an index. Parent folders are created.
        state: A tree of containers, dataclasses and the like, with tensors and plain values as
            leaves. It must not change until the call returns. An open checkpoint stands for the
            state that it holds.
        metadata: Strings to store beside the tensors.
        format: "safetensors", "safetensors-sharded", "pytorch", "npz", "npy" or "tensorflow",
            whatever the name ends in.
        max_shard_size: Of a folder's shards. A larger tensor gets a shard of its own.
        checksum_chunk: The bytes under each checksum, from 4KiB to 1GiB. A read fetches whole
            chunks, so small ones suit a table whose rows are looked up.
        coordinator: Joins the ranks in one save, which every rank must call.
        replicas: Where several ranks hold the same tensor or plain value, "equal" refuses copies
            that differ, and "first" stores that of the lowest rank.
        progress: True for a bar on a terminal, or a function of the bytes done and in all.
    """
    with failing_together(coordinator):
        target = target_for(
            url, state, metadata, format, max_shard_size, storage_options, checksum_chunk
        )
    prepared = prepare_save(target, state, coordinator, replicas)
    try:
        with default_queue.in_turn(target, coordinator):
            prepared.write(progress)
    except BaseException as error:
        prepared.abandon(error)
        raise


def save_async(
    url: Url,
    state: Any,
    *,
    metadata: Mapping[str, str] | None = None,
    format: str | None = None,
    max_shard_size: int | str = "5GB",
    checksum_chunk: int | str | None = None,
    coordinator: Coordinator | None = None,
    replicas: str = "equal",
    progress: ProgressOption = None,
    storage_options: Options = None,
) -> Future[None]:
    """Like `save`, but returns once the state is copied, and writes the copy in the background.

    It first waits for the previous background save. The program does not exit before the save has
    ended. If nobody takes a failure from the future, the next save raises it after doing its own
    work, or else it is printed at exit.
    """
    with failing_together(coordinator):
        check_progress(progress)
        target = target_for(
            url, state, metadata, format, max_shard_size, storage_options, checksum_chunk
        )
    prepared = prepare_save(target, state, coordinator, replicas)
    return start_in_background(
        default_queue, prepared, coordinator, partial(prepared.write, progress)
    )


def start_in_background(
    queue: SaveQueue, prepared: Prepared, coordinator: Coordinator | None, write: Callable[[], None]
) -> Future[None]:
    try:
        future = queue.start(prepared.target, coordinator, prepared.tensors, write, prepared.stage)
    except BaseException as error:
        prepared.abandon(error)
        raise
    queue.raise_unseen("The save that reports it has been started.", but=future)
    return future


def check_progress(progress: ProgressOption) -> None:
    """Refuses a wrong `progress` before the save starts, without drawing a bar."""
    with reporting(None if progress is True else progress, "save"):
        pass
