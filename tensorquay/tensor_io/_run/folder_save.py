"""One rank's side of saving a folder step.

Each rank tells rank 0 which files it has, and the checksums of those that others have too. Rank 0
makes way and marks the folder unfinished. The ranks upload and report, and rank 0 completes the
manifest. Until the mark, nothing in the storage has changed.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from tensorquay.filesystems._core.cancellation import run_cleanup
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._files.internal import InternalFile
from tensorquay.filesystems._files.pinned import PinnedFile
from tensorquay.filesystems._folders import manifest, transfer
from tensorquay.filesystems._folders.checkpoint_names import OUR_SHARD
from tensorquay.filesystems._folders.contents import inside, mismatch
from tensorquay.filesystems._folders.file_checksum import FileChecksum
from tensorquay.filesystems._folders.manifest import Entry, Manifest, folders_above, stamp_of
from tensorquay.filesystems._folders.manifest_upkeep import keeping_manifests
from tensorquay.filesystems._folders.trees import each_by_size, in_sending_order
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._copying import copy_windows
from tensorquay.plugin_api._location import LOCAL, Location
from tensorquay.tensor_io._formats.parsing import listed
from tensorquay.tensor_io._ranks.coordinator import Operation, disagreement
from tensorquay.tensor_io._run import replacement, step_files
from tensorquay.tensor_io._run.local_folder import LocalFolder, still_written
from tensorquay.tensor_io._run.steps import Run


class FolderSave:
    def __init__(
        self,
        run: Run,
        number: int,
        local: LocalFolder,
        metrics: Mapping[str, float | str],
        replicas: str,
        operation: Operation,
    ) -> None:
        self._run, self._number, self._local, self._files = run, number, local, local.files()
        self._metrics, self._replicas, self._operation = metrics, replicas, operation
        self._folder = run.at(run.step_folder(number))
        self._ranks = range(operation.world_size)
        self._mark: Manifest | None = None
        """Set while rank 0 may delete the files if the save fails."""
        manifest.check_room(self._files, self._folder[1])

    def write(self) -> None:
        """Returns once the step is committed, or else raises on every rank."""
        with self._operation as operation, ExitStack() as stack:
            try:
                self._write(stack)
            except BaseException as error:
                operation.fail(error)
                if not isinstance(error, errors.TRANSIENT):
                    run_cleanup(self._abandon)
                raise

    def _write(self, stack: ExitStack) -> None:
        operation, is_leader = self._operation, self._operation.rank == 0
        self._send("files", {"url": str(self._folder[1]), "names": sorted(self._files)})
        operation.barrier()
        holders = self._assign() if is_leader else {}
        task = self._receive(f"task/{operation.rank}", 0)
        self._send("copies", dict(each_by_size(self._checksum, task["compared"], self._size)))
        operation.barrier()
        if is_leader:
            self._require_equal_copies(holders)
            with operation.staying_alive():
                replacement.make_way(self._run, self._number)
            stack.enter_context(keeping_manifests([self._folder], are_folders=True))
            replacement.refuse_other_checkpoints(self._run, self._number)
            self._mark = step_files.mark(self._folder, holders)
            step_files.make_folders(self._folder, holders)
            operation.set("marked", b"")
        operation.get("marked", 0)
        report: dict[str, tuple[int, str]] = {}
        for names in in_sending_order(task["sent"], self._folder[1].child):
            report.update(each_by_size(self._upload, names, self._size))
        # A library's own background save may have gone on writing after the block.
        for name, file in sorted(self._local.files().items() ^ self._files.items()):
            raise still_written(name, file.path)
        operation.keep_alive()
        self._send("report", report)
        operation.barrier()
        if is_leader:
            self._commit()
            operation.set("committed", b"")
        operation.get("committed", 0)

    def _assign(self) -> dict[str, list[int]]:
        """Gives the ranks that have each name. The lowest of them uploads it."""
        holders, url = defaultdict(list), str(self._folder[1])
        for rank in self._ranks:
            message = self._receive("files", rank)
            if message["url"] != url:
                problem = f"rank 0 saves {url}, and rank {rank} {message['url']}; they must agree"
                raise disagreement(problem, [0, rank])
            for name in message["names"]:
                holders[name].append(rank)
        if not holders:  # Retention would delete a real step to make room for it.
            raise disagreement(f"no file was written for step {self._number}", list(self._ranks))
        for name, ranks in holders.items():
            for folder in (prefix[:-1] for prefix in folders_above(name)):
                if folder in holders:
                    both = [holders[folder][0], ranks[0]]
                    problem = f"{folder!r} is a file on rank {both[0]} and a folder on {both[1]}"
                    raise disagreement(problem, both, folder)
        manifest.check_room(holders, self._folder[1])
        tasks: list[dict[str, list[str]]] = [{"sent": [], "compared": []} for _ in self._ranks]
        for name, ranks in holders.items():
            tasks[ranks[0]]["sent"].append(name)
            for rank in ranks if len(ranks) > 1 and self._replicas == "equal" else ():
                tasks[rank]["compared"].append(name)
        for rank, task in enumerate(tasks):
            self._send(f"task/{rank}", task)
        return dict(holders)

    def _require_equal_copies(self, holders: Mapping[str, Sequence[int]]) -> None:
        copies = [self._receive("copies", rank) for rank in self._ranks]
        differing = {
            name: [ranks[0], rank]
            for name, ranks in sorted(holders.items())
            for rank in reversed(ranks)
            if copies[rank].get(name) != copies[ranks[0]].get(name)
        }
        for name, ranks in differing.items():
            raise disagreement(
                f"ranks wrote different bytes under one name: {listed(list(differing))}, the first "
                f"on ranks {ranks[0]} and {ranks[1]}. Put the rank in the name, or give the "
                'manager replicas="first" to store the lowest rank\'s copy',
                ranks,
                name,
            )

    def _checksum(self, name: str) -> tuple[str, str]:
        with self._open(name) as file:
            return name, FileChecksum(file).read(self._note_progress)

    def _upload(self, name: str) -> tuple[str, tuple[int, str]]:
        self._note_progress(0)
        with self._open(name) as file:
            checksum = FileChecksum(file)
            try:
                with transfer.open_sized(inside(self._folder, name), file.size) as writer:
                    copy_windows(checksum.windows(), writer, self._note_progress)
            except errors.NotFoundError as cause:  # The folder was there when it was marked.
                raise self._overtaken() from cause
        return name, (file.size, checksum.finish())

    def _open(self, name: str) -> InternalFile:
        path, size, mtime_ns = self._files[name]
        with suppress(errors.NotFoundError):
            file = InternalFile(PinnedFile.open(runtime.backend(LOCAL), Location(LOCAL, path)))
            if (file.size, file.stat.mtime_ns) == (size, mtime_ns):
                return file
            file.close()
        raise still_written(name, path)

    def _commit(self) -> None:
        assert self._mark is not None
        reports = (self._receive("report", rank) for rank in self._ranks)
        entries = {name: Entry(*it) for report in reports for name, it in report.items()}
        present = step_files.list_files(self._folder, entries)
        self._operation.keep_alive()
        if manifest.read(self._folder) != self._mark:
            raise self._overtaken()
        for name, entry in entries.items():
            if mismatch(entry, present.get(name)):
                raise errors.AbortedError(
                    f"{name!r} was uploaded but is missing or changed, so the step was not "
                    "committed; with several ranks, all must write to the same shared storage",
                    url=str(self._folder[1]),
                )
        complete = replace(
            self._mark,
            files={n: it._replace(stamp=stamp_of(present[n])) for n, it in entries.items()},
            pending=None,
            place=manifest.place_of(self._folder),
            step={"metrics": dict(self._metrics)},
        )
        self._mark = None  # A write that seems to fail may still land.
        manifest.write(self._folder, complete)

    def _overtaken(self) -> errors.AbortedError:
        return errors.AbortedError(
            "another writer has begun to save this step, or `tensorquay gc` has deleted it, so it "
            "was not committed. The ranks of one job need shared storage, and a coordinator=",
            url=str(self._folder[1]),
        )

    def _abandon(self) -> None:
        with suppress(errors.Error):
            if self._mark is None or (now := manifest.read(self._folder)) not in (None, self._mark):
                return
            present = step_files.list_files(self._folder, names := step_files.owned_by(self._mark))
            if now is None:  # Without the mark, an index that came later would look like a step.
                if any(map(OUR_SHARD.fullmatch, present.keys() - names)):
                    return  # It was not `gc` that removed it, but another writer's tensor step.
                step_files.mark(self._folder, names)
            if len(self._ranks) == 1:
                step_files.discard(self._folder, names)
            else:  # The mark stays, since another rank's file may still arrive.
                step_files.delete_files(self._folder, names & present.keys())

    def _size(self, name: str) -> int:
        return self._files[name].size

    def _note_progress(self, nbytes: int) -> None:
        self._operation.note_progress()

    def _send(self, key: str, message: Any) -> None:
        self._operation.set(key, json.dumps(message).encode())

    def _receive(self, key: str, rank: int) -> Any:
        if self._operation.rank == 0:  # The other ranks must not time out while rank 0 reads.
            self._operation.note_progress()
        return json.loads(self._operation.get(key, rank))
