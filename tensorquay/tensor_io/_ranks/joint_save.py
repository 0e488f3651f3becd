"""One rank's side of a save that all ranks make together.

Each rank sends rank 0 a description of what it holds, and hashes of what others hold too. It is
then told what to write, writes it, and reports. Rank 0 commits only once it has every report. So
the index names either the old shards or all the new ones, at whatever point a rank dies.
"""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

from xxhash import xxh3_64

from tensorquay.filesystems._core.runtime import runtime
from tensorquay.plugin_api._errors import InvalidArgumentError
from tensorquay.tensor_io._formats.folder.writer import FolderWriter, OutgoingPiece
from tensorquay.tensor_io._model import tree_codec
from tensorquay.tensor_io._model.annotations import compact_json
from tensorquay.tensor_io._model.outgoing import STAGING_BYTES, batches
from tensorquay.tensor_io._model.progress import Progress, ProgressOption
from tensorquay.tensor_io._ranks.coordinator import Operation
from tensorquay.tensor_io._ranks.planning import Plan
from tensorquay.tensor_io._state.split import SplitState
from tensorquay.tensor_io._write.target import Target

_MOST_HASHING_THREADS = 4


class JointSave:
    """A save that passed this rank's checks. Only `tensors` still refers to the user's memory."""

    def __init__(
        self, target: Target, split: SplitState, operation: Operation, replicas: str
    ) -> None:
        if not target.is_folder:
            raise InvalidArgumentError(
                "several ranks, Shards, DTensors and PerRank values are saved to a folder, not as "
                f"{target.format}; `tensorquay convert` makes one file of it afterwards",
                url=str(target.location),
            )
        self.target, self.operation, self._tree = target, operation, split.tree
        self.annotations: Mapping[str, str] = {}
        """Further keys for the index. Only rank 0's are stored."""
        described, self._pieces = split.describe_tensors()
        self._description = {
            "url": str(target.location).rstrip("/"),
            "replicas": replicas,
            "kind of save": "plain",
            "metadata": target.metadata,
            "tree": compact_json(tree_codec.encode(split.tree)),
            "per_rank_trees": split.per_rank_trees,
            "has_pieces": split.has_pieces,
            "tensors": described,
        }
        self.tensors = list(dict.fromkeys(piece.values for piece in self._pieces))
        self._writer: FolderWriter | None = None
        """Set while this rank must delete shards if the save fails."""

    def stage(self) -> None:
        """Does nothing: the queue of background saves copies `tensors`."""

    def write(self, progress: ProgressOption = None) -> None:
        """Returns once the checkpoint is committed, or else raises on every rank."""
        with self.operation as operation:
            try:
                with operation.reporting(progress, "save") as reporter:
                    self._run(reporter)
            except BaseException as error:
                # Tell the others first, so that a rank that finishes a shard later deletes it.
                operation.fail(error)
                if self._writer is not None:
                    self._writer.abandon()
                raise

    def abandon(self, error: BaseException) -> None:
        """Tells the other ranks why this one gives up. It may replace `write`, or follow it."""
        self.operation.end(error)

    def _run(self, progress: Progress) -> None:
        operation = self.operation
        self._send("description", self._description)
        operation.barrier()
        plan = self._plan() if operation.rank == 0 else None
        task = self._receive(f"task/{operation.rank}", 0)
        if "compared" in task:
            task = self._compare_copies(task["compared"], plan)
        report = self._write_shards(task, progress)
        operation.keep_alive()
        if plan is None:  # Reported shards may get committed, so only rank 0 may delete them.
            self._writer = None
        self._send("report", report)
        operation.barrier()
        if plan is None:
            operation.get("committed", 0)
        else:
            self._commit(plan)
            operation.set("committed", b"")

    def _plan(self) -> Plan:
        ranks = range(self.operation.world_size)
        descriptions = (self._receive("description", rank) for rank in ranks)
        plan = Plan(
            descriptions, self._tree, self.target.max_shard_size, self.target.checksum_chunk
        )
        if any(plan.compared):
            for rank in ranks:
                self._send(f"task/{rank}", {"compared": plan.compared[rank]})
        else:
            self._assign_shards(plan, "task")
        return plan

    def _compare_copies(self, numbers: Sequence[int], plan: Plan | None) -> Any:
        """Gives this rank's next task, since who may write a piece depends on the comparison."""
        operation = self.operation
        self._send("digests", self._digests(numbers))
        operation.barrier()
        if plan is not None:
            plan.compare_copies([self._receive("digests", r) for r in range(operation.world_size)])
            self._assign_shards(plan, "next_task")
        return self._receive(f"next_task/{operation.rank}", 0)

    def _assign_shards(self, plan: Plan, key: str) -> None:
        self._writer = writer = self.target.folder_writer(plan.has_pieces)
        writer.begin()
        for rank, shards in enumerate(plan.shards()):
            task = {
                "shards": writer.name_shards(shards, rank),
                "chunk_size": plan.chunk_size,
                "has_pieces": plan.has_pieces,
            }
            self._send(f"{key}/{rank}", task)

    def _write_shards(self, task: Mapping[str, Any], progress: Progress) -> dict[str, Any]:
        self._writer = writer = self._writer or self.target.folder_writer(task["has_pieces"])
        shards = {file: [self._pieces[n] for n in ns] for file, ns in task["shards"].items()}
        progress.expect(sum(piece.nbytes for piece in chain(*shards.values())))
        writer.write(shards, task["chunk_size"], progress.advance)
        return {"shards": writer.written}

    def _digests(self, numbers: Sequence[int]) -> list[str]:
        """Hashes the pieces that other ranks have too, so that rank 0 can compare the copies."""

        def digest(batch: Sequence[OutgoingPiece]) -> list[str]:
            digests = []
            for piece in batch:
                running = xxh3_64()
                for buffer in piece.values.buffers():
                    running.update(buffer)
                    self.operation.note_progress()
                digests.append(running.hexdigest())
            return digests

        pieces = (self._pieces[number] for number in numbers)
        tasks = [partial(digest, batch) for batch in batches(pieces, STAGING_BYTES)]
        return list(chain.from_iterable(runtime.workers.run_all(tasks, _MOST_HASHING_THREADS)))

    def _commit(self, plan: Plan) -> None:
        assert self._writer is not None
        reports = [self._receive("report", rank) for rank in range(self.operation.world_size)]
        self.operation.keep_alive()
        self._writer.adopt(shard for report in reports[1:] for shard in report["shards"])
        self._writer.commit({**self.annotations, **plan.annotations}, plan.types)

    def _send(self, key: str, message: Any) -> None:
        self.operation.set(key, compact_json(message).encode())

    def _receive(self, key: str, rank: int) -> Any:
        if self.operation.rank == 0:  # The other ranks must not time out while rank 0 reads.
            self.operation.note_progress()
        return json.loads(self.operation.get(key, rank))
