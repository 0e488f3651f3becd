"""`tq.CheckpointWriter`: a checkpoint from tensors that come one at a time."""

import os
from collections.abc import Mapping
from typing import Any

from tensorquay.filesystems._core.lifecycle import AbortedOnError
from tensorquay.filesystems._core.runtime import Options
from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._errors import FailedPreconditionError, InvalidArgumentError
from tensorquay.plugin_api._location import Url
from tensorquay.tensor_io._formats.folder.writer import FolderWriter
from tensorquay.tensor_io._model.annotations import annotations_for
from tensorquay.tensor_io._model.index import FlatTree, TensorRef
from tensorquay.tensor_io._model.limits import TENSOR_COUNT
from tensorquay.tensor_io._model.outgoing import OutgoingTensor
from tensorquay.tensor_io._model.progress import Progress
from tensorquay.tensor_io._model.refusals import refusal
from tensorquay.tensor_io._model.spool import TensorSpool
from tensorquay.tensor_io._state.leaves import is_tensor
from tensorquay.tensor_io._state.split import describe_tensor
from tensorquay.tensor_io._write.background import wait_for_saves_to
from tensorquay.tensor_io._write.target import Target


class CheckpointWriter(AbortedOnError):
    """Writes a flat checkpoint that need not fit in memory. For one thread.

    `close` publishes it; an exception in the `with` block, or `abort`, leaves the old one. At most
    one shard, or the whole of a single file, waits in a temporary file. Options as for `save`.
    """

    _is_open = False

    def __init__(
        self,
        url: Url,
        *,
        metadata: Mapping[str, str] | None = None,
        format: str | None = None,
        max_shard_size: int | str = "5GB",
        checksum_chunk: int | str | None = None,
        storage_options: Options = None,
    ) -> None:
        self._target = target = Target.checked(
            url, metadata, format, max_shard_size, storage_options, checksum_chunk
        )
        wait_for_saves_to(target)
        self._folder: FolderWriter | None = None
        if target.is_folder:
            self._folder = target.folder_writer(has_pieces=False)
            self._folder.begin()
        else:
            target.check_place()
        self._refs: dict[str, TensorRef] = {}
        self._spool = TensorSpool()
        self._sizes: list[int] = []
        self._pid = os.getpid()
        self._is_open, self._failed = True, False

    def add(self, name: str, tensor: Any) -> None:
        """Takes a copy of the values, so the caller may reuse or free `tensor` at once."""
        self._check_usable()
        if not isinstance(name, str):
            raise InvalidArgumentError(f"a tensor's name must be a string, not {name!r}")
        if name in self._refs:
            raise refusal((name,), "a tensor of this name was added before")
        if not is_tensor(tensor):
            raise refusal((name,), f"a {type(tensor).__name__} is not an array or a tensor")
        described = describe_tensor((name,), name, tensor)
        TENSOR_COUNT.check(len(self._refs) + 1)
        self._target.record.check_tensors([described.tensor])
        try:
            self._spool_up(described.tensor)
        except BaseException:
            self.abort()
            self._failed = True
            raise
        self._refs[name] = TensorRef(name, described.kind)

    def close(self) -> None:
        """Publishes the checkpoint."""
        if not self._is_open and not self._failed:
            return
        self._check_usable()
        kinds = {ref.kind for ref in self._refs.values()}
        self._publish(annotations_for(FlatTree(*kinds) if len(kinds) < 2 else self._refs, {}))

    def abort(self) -> None:
        """Discards what was added and not published."""
        was_open, self._is_open, self._failed = self._is_open, False, False
        if was_open and self._pid == os.getpid():
            self._spool.close()
            if self._folder is not None:
                self._folder.abandon()

    def __del__(self) -> None:
        # A finalizer must not wait on storage, so the shards are left for `tensorquay gc`.
        if self._is_open and self._pid == os.getpid():
            self._spool.close()
            message = f"{self._target.location} was dropped without close(), so nothing was saved"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _spool_up(self, tensor: OutgoingTensor) -> None:
        if self._folder and self._spool.nbytes + tensor.nbytes > self._target.max_shard_size:
            self._write_shard(self._folder)
        self._spool.add(tensor)

    def _publish(self, annotations: Mapping[str, str]) -> None:
        try:
            if self._folder is None:
                self._target.write(self._spool.tensors, annotations, Progress())
            else:
                self._write_shard(self._folder)
                self._folder.commit(annotations)
        finally:
            self.abort()

    def _write_shard(self, folder: FolderWriter) -> None:
        if self._spool.tensors:
            self._sizes += [tensor.nbytes for tensor in self._spool.tensors]
            self._target.check_chunks(self._sizes)
            folder.write(folder.name_shards([self._spool.tensors]), self._target.checksum_chunk)
            self._spool.close()
            self._spool = TensorSpool()

    def _check_usable(self) -> None:
        url = str(self._target.location)
        if self._failed:
            raise FailedPreconditionError("an earlier add failed, so nothing was saved", url=url)
        if not self._is_open or self._pid != os.getpid():
            raise InvalidArgumentError("the writer is closed, or another process's", url=url)
