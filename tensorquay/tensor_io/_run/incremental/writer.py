"""Writes the files of an incremental step: its claim, its shared files, and then its index."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._core.survey import unprobed
from tensorquay.filesystems._files.writable import open_writable
from tensorquay.filesystems._folders.manifest import stamp_of
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._location import Location
from tensorquay.plugin_api._tables import FileStat
from tensorquay.tensor_io._formats.folder.commit import delete_files, make_folder
from tensorquay.tensor_io._formats.folder.pieces import TENSORS_KEY
from tensorquay.tensor_io._formats.folder.writer import FolderWriter, TensorTypes, most_parallel
from tensorquay.tensor_io._formats.incremental.index import SharedFile, piece_row
from tensorquay.tensor_io._formats.safetensors.writer import append_gathered
from tensorquay.tensor_io._model.annotations import INCREMENTAL_VERSION, SHARED_KEY, VERSION_KEY
from tensorquay.tensor_io._model.index import Piece
from tensorquay.tensor_io._run.incremental import notes
from tensorquay.tensor_io._run.incremental.baseline import Baseline, PieceId
from tensorquay.tensor_io._run.steps import Run
from tensorquay.tensor_io._write.target import Target


class StepWriter(FolderWriter):
    def __init__(self, run: Run, number: int, target: Target) -> None:
        folder, options = run.step_folder(number), run.storage_options
        super().__init__(
            folder, options, target.metadata, has_pieces=True, listings=target.listings
        )
        self._run, self._number = run, number
        self._file_numbers = itertools.count(1)
        self._claims: list[str] = []
        self._claimed: Mapping[str, FileStat] = {}

    def claim(self, names: Collection[str]) -> Mapping[str, FileStat]:
        """Also checks the step's folder. Gives the shared folder's listing from after the claim."""

        def claim_and_list() -> None:
            make_folder(self._run.shared, self._options)
            self._claims = [notes.name_of(self._commit.attempt, notes.CLAIM)]
            notes.write_note(self._run, self._claims[0], names)
            self._claimed = notes.find_shared(self._run, names)

        self._run.map(lambda task: task(), [self.begin, claim_and_list])
        return self._claimed

    def name_file(self, rank: int, suffix: str) -> Location:
        number = next(self._file_numbers)
        self._files.add(
            name := f"{self._number:08}-{self._commit.attempt}-{rank}-{number}.{suffix}"
        )
        return self._run.shared.child(name)

    def write_files(
        self, files: Mapping[str, tuple[int, Iterator[memoryview]]], advance: Callable[[int], None]
    ) -> None:
        """Takes each file's size and bytes."""

        def write(name: str, size: int) -> None:
            url = self._run.shared.child(name).url
            file = unprobed(open_writable, url, size_hint=size, storage_options=self._options)
            with file:
                append_gathered(file, files[name][1], advance)

        self._files.update(files)
        sizes = {name: size for name, (size, _) in files.items()}
        tasks = [partial(write, *it) for it in sorted(sizes.items(), key=lambda it: -it[1])]
        typical = sum(size * size for size in sizes.values()) // max(sum(sizes.values()), 1)
        runtime.workers.run_all(tasks, most_parallel(typical, runtime.settings.io.max_concurrency))

    def commit_step(
        self,
        annotations: Mapping[str, Any],
        types: TensorTypes,
        pieces: Mapping[PieceId, Piece],
        sizes: Mapping[str, int],
    ) -> Baseline:
        """`sizes` has that of every file that a piece may name. Gives what was committed."""
        needed = {file for piece in pieces.values() for file in piece.files}
        chains = (piece.chain for piece in pieces.values() if piece.chain)
        named = sorted(needed.union(patch.file for chain in chains for patch in chain.patches))
        files: list[SharedFile] = []

        def check_files() -> None:
            listing = notes.find_shared(self._run, [file.name for file in named])
            for file in named:
                if (stat := listing.get(name := file.name)) is None or stat.size != sizes[name]:
                    raise errors.AbortedError(
                        "this file is missing or cut short, so the save was not committed. If "
                        "`tensorquay gc` deleted it, give that a longer --older-than; with several "
                        "ranks, all must write to the same shared storage",
                        url=str(file),
                    )
                # An older file keeps the stamp that it was judged by, so a change since is noticed.
                stamp = stamp_of(self._claimed.get(name, stat))
                files.append(SharedFile(name, stat.size, stamp, file in needed))

        tensors, numbers = self._tensor_table(types), {file: at for at, file in enumerate(named)}
        for key, piece in pieces.items():
            tensors[key.name]["pieces"].append(piece_row(piece, numbers))
        metadata = self._index_metadata(annotations)
        metadata["total_size"] = sum(piece.nbytes for piece in pieces.values())
        metadata |= {VERSION_KEY: INCREMENTAL_VERSION, SHARED_KEY: files}
        document = {"metadata": metadata, TENSORS_KEY: tensors}
        added = [file for file in named if file.name in self._files]
        self._commit.run_elsewhere(document, check_files, added)
        return Baseline(self._run, self._number, metadata, pieces)

    def withdraw_claim(self) -> None:
        """A claim that cannot be deleted only keeps files until `gc`."""
        delete_files(self._run.shared, self._claims, self._options)

    def abandon(self) -> None:
        if not self._commit.may_have_landed:
            delete_files(self._run.shared, sorted(self._files), self._options)
            self.withdraw_claim()
