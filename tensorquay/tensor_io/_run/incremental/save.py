"""One rank's side of an incremental save.

Every rank brings its host copy up to date, and offers rank 0 each piece's hash and patch. Rank 0
compares these with the baseline, and tells each rank which bases and patches to write.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

from tensorquay.filesystems._core.runtime import runtime
from tensorquay.plugin_api._tables import FileStat
from tensorquay.tensor_io._formats.folder.writer import check_index_size
from tensorquay.tensor_io._formats.incremental import patches as codec
from tensorquay.tensor_io._formats.incremental.index import CHUNK_SIZE_KEY
from tensorquay.tensor_io._model.checksums import count_chunks
from tensorquay.tensor_io._model.progress import Progress, ProgressOption
from tensorquay.tensor_io._ranks.coordinator import Operation
from tensorquay.tensor_io._ranks.joint_save import JointSave
from tensorquay.tensor_io._ranks.planning import Plan
from tensorquay.tensor_io._run.incremental import choices
from tensorquay.tensor_io._run.incremental.baseline import Baseline, PieceId, find_baseline
from tensorquay.tensor_io._run.incremental.choices import Choice, Layout, Offer
from tensorquay.tensor_io._run.incremental.writer import StepWriter
from tensorquay.tensor_io._run.steps import Run
from tensorquay.tensor_io._state.split import SplitState
from tensorquay.tensor_io._write.host_copy import Change, HostCopy
from tensorquay.tensor_io._write.target import Target

DEFAULT_CHUNK_SIZE = 256 << 10
"""It cannot follow the state's size, since a chain of patches has one chunk size throughout."""
_HASH_DIGITS = 32


@dataclass(eq=False)
class History:
    """What a manager carries from one incremental save to the next."""

    run: Run
    host_copy: HostCopy
    frees_files: bool
    """Without retention no file is ever freed, so storing a piece anew would free nothing."""
    last: Baseline | None = None
    copied_step: int | None = None
    """The step whose save last updated the host copy, if it was committed. Every rank has it."""

    def forget_last(self) -> None:
        self.last = self.copied_step = None

    def baseline_for(self, number: int) -> Baseline | None:
        """This manager's last step is best even beside another writer: the host copy holds it."""
        found = self.last
        if found is None or found.number > number:
            found = find_baseline(self.run, number)
        return found if found and found.chunk_size == self.host_copy.chunk_size else None


class IncrementalSave(JointSave):
    def __init__(
        self,
        history: History,
        number: int,
        target: Target,
        split: SplitState,
        operation: Operation,
        replicas: str,
    ) -> None:
        self._chunk_size = history.host_copy.chunk_size
        super().__init__(
            replace(target, checksum_chunk=self._chunk_size), split, operation, replicas
        )
        self._history, self._number = history, number
        self._description["kind of save"] = f"incremental, in chunks of {self._chunk_size} bytes"
        self._keys: dict[object, Hashable] = {}
        """For each tensor, what its host copy is kept under. Tied pieces share one."""
        for name, start, values in self._pieces:
            self._keys.setdefault(values, (name, start, values.shape, values.dtype))
        self._unstaged, self.tensors = {self._keys[it]: it for it in self.tensors}, []
        self._changes: dict[Hashable, Change] | None = None
        self._claimed: tuple[Baseline | None, Mapping[str, FileStat]] | None = None
        self._step_writer = StepWriter(history.run, number, target)

    def stage(self, *, is_blocking: bool = False) -> None:
        if self._changes is None:
            history = self._history
            copied, history.copied_step = history.copied_step, None
            # What differs from the copy may equal the baseline, unless the copy is the baseline's.
            may_be_late = is_blocking and copied is not None and copied <= self._number
            with self.operation.staying_alive():
                self._changes = history.host_copy.update(self._unstaged, may_be_late=may_be_late)
            history.host_copy.copy_ahead(self._changes)

    def write(self, progress: ProgressOption = None) -> None:
        committed = None
        try:
            super().write(progress)
            committed = self._number
        finally:
            if self._changes is not None:
                self._history.host_copy.give_back(self._changes, finish=committed is not None)
                self._history.copied_step = committed

    def _run(self, progress: Progress) -> None:
        # A lone process compares during the claim's round trips. Ranks must first agree to save.
        tasks: list[Callable[[], object]] = [partial(self.stage, is_blocking=True), self._claim]
        runtime.workers.run_all(tasks if self.operation.world_size == 1 else tasks[:1])
        offers = [
            Offer("" if it.late_parts else it.copy.hash, it.old_hash, codec.patch_size(it.frames))
            for it in map(self._change_of, range(len(self._pieces)))
        ]
        self._send("offers", offers)
        super()._run(progress)

    def _claim(self) -> tuple[Baseline | None, Mapping[str, FileStat]]:
        """Gives the step to build on, and the shared folder's listing from after the claim."""
        if self._claimed is None:
            self._writer = self._step_writer
            baseline = self._history.baseline_for(self._number)
            self._claimed = baseline, self._step_writer.claim(baseline.files if baseline else ())
        return self._claimed

    def _change_of(self, position: int) -> Change:
        assert self._changes is not None
        return self._changes[self._keys[self._pieces[position].values]]

    def _assign_shards(self, plan: Plan, key: str) -> None:
        ranks, run = range(self.operation.world_size), self._history.run
        offers = [[Offer(*it) for it in self._receive("offers", rank)] for rank in ranks]
        planned = {PieceId(it.name, plan.types[it.name][0], it.box): it for it in plan.pieces}
        chunks = count_chunks([it.nbytes for it in plan.pieces], self._chunk_size)
        hashes = ["0" * _HASH_DIGITS] * len(planned)  # Only their size counts here.
        check_index_size((*plan.types, *hashes), (it.box for it in planned), chunks)
        with self.operation.staying_alive():
            baseline, listing = self._claim()
            old = baseline.pieces if baseline else {}
            chosen = {k: choices.choose(k, it, offers, old.get(k)) for k, it in planned.items()}
            if baseline is not None:
                reused = [k for k, choice in chosen.items() if choice.old is not None]
                sound = baseline.sound_pieces(reused, listing, in_doubt=run.is_in_doubt)
                chosen |= {k: choices.choose(k, planned[k], offers, sound.get(k)) for k in reused}
        self._choices: list[Choice] = list(chosen.values())
        self._sizes = {name: it.size for name, it in baseline.files.items()} if baseline else {}
        for choice in self._choices:
            choices.note_company(
                choice, old.get(choice.key), baseline.attempt if baseline else None
            )
        choices.bound_chains(self._choices, self._sizes)
        if self._history.frees_files:
            choices.bound_waste(self._choices, self._sizes)
        choices.bound_reading(self._choices)
        self._layout = Layout(self._number, self._step_writer.name_file, self.target.max_shard_size)
        for rank, files in enumerate(self._layout.assign(self._choices, len(ranks))):
            self._send(f"{key}/{rank}", {"files": files})

    def _write_shards(self, task: Mapping[str, Any], progress: Progress) -> dict[str, Any]:
        self._writer = self._step_writer
        files = {}
        written: dict[int, Change] = {}
        for name, (size, positions) in task["files"].items():
            written |= (own := {position: self._change_of(position) for position in positions})
            content = Change.patch if name.endswith(".patch") else Change.values
            files[name] = size, chain.from_iterable(map(content, own.values()))
        progress.expect(sum(size for size, _ in files.values()))
        self._step_writer.write_files(files, progress.advance)
        return {
            str(position): (it.copy.hash, it.checksums(self._chunk_size).hex())
            for position, it in written.items()
        }

    def _commit(self, plan: Plan) -> None:
        reports = [self._receive("report", rank) for rank in range(self.operation.world_size)]
        self.operation.keep_alive()
        pieces = {}
        for choice in self._choices:
            checksums = b""
            if writer := self._layout.writers.get(choice):
                choice.hash, text = reports[writer[0]][str(writer[1])]
                checksums = bytes.fromhex(text)
            pieces[choice.key] = choice.piece(self._number, checksums)
        annotations = {**self.annotations, **plan.annotations, CHUNK_SIZE_KEY: self._chunk_size}
        sizes = self._sizes | self._layout.sizes
        run = self._history.run
        last = self._step_writer.commit_step(annotations, plan.types, pieces, sizes)
        self._history.last, run.is_in_doubt = last, False
        run.shared_names[run.step_folder(self._number).name] = frozenset(last.files)
        self._step_writer.withdraw_claim()
