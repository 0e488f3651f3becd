"""Lets torch.distributed.checkpoint read any checkpoint that tensorquay reads."""

import io
from dataclasses import replace
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType
from torch.futures import Future

from tensorquay.filesystems._core.runtime import Options, runtime
from tensorquay.integrations.torch._flattening import flat_key, flattened
from tensorquay.plugin_api._errors import Error, InvalidArgumentError
from tensorquay.plugin_api._location import Url
from tensorquay.tensor_io._frameworks import torch as tensors
from tensorquay.tensor_io._model.index import Entry, FlatTree, TensorRef
from tensorquay.tensor_io._model.tree import Path, opened, tensor_refs
from tensorquay.tensor_io._ranks import restore
from tensorquay.tensor_io._read.casts import Casts
from tensorquay.tensor_io._read.checkpoint import Checkpoint, open_checkpoint
from tensorquay.tensor_io._read.materialize import LoadOptions, materialize
from tensorquay.tensor_io._read.planner import ReadPlan
from tensorquay.tensor_io._state.building import Builder


def is_usable_url(url: Url) -> bool:
    try:
        runtime.registration(runtime.locate(url).scheme)
    except Error:
        return False
    return True


class StorageReader(dcp.StorageReader):  # type: ignore[misc]
    """Pass it as `storage_reader=`. `verify` is as for `tensorquay.load`."""

    def __init__(
        self, url: Url, *, verify: bool | None = None, storage_options: Options = None
    ) -> None:
        self._url = runtime.locate(url).url
        self._verify = verify
        self._storage_options = storage_options
        self._checkpoint: Checkpoint | None = None
        self._leaves: dict[str, Any] = {}
        self._failure: Error | None = None

    def reset(self, checkpoint_id: Url | None = None) -> None:
        self._close()
        if checkpoint_id is not None:
            self._url = runtime.locate(checkpoint_id).url

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Url) -> bool:
        return is_usable_url(checkpoint_id)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        # torch swallows an error here and asks again, for metadata that is this rank's own. A
        # second error would become an AssertionError, so the first is kept for the next call.
        if "rank" in kwargs and self._failure is not None:
            return dcp.Metadata({})
        self._close()
        try:
            return self._open()
        except Error as error:
            self._close()
            self._failure = error
            raise

    def set_up_storage_reader(
        self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        if self._failure is not None:
            raise self._failure

    def prepare_local_plan(self, plan: Any) -> Any:
        return replace(plan, storage_data=restore.index_digest(self._opened()._index))

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        for rank, plan in enumerate(plans):
            if plan.storage_data != plans[0].storage_data:
                raise restore.different_versions(rank, self._url)
        return plans

    def read_data(self, plan: Any, planner: Any) -> Any:
        items = [item for item in plan.items if item.type != LoadItemType.BYTE_IO]
        try:
            targets = [planner.resolve_tensor(item).detach() for item in items]
            self._fill(items, targets)
            for item, target in zip(items, targets, strict=True):
                planner.commit_tensor(item, target)
            self._load_values([it for it in plan.items if it.type == LoadItemType.BYTE_IO], planner)
        finally:
            self._close()
        done = Future()
        done.set_result(None)
        return done

    def _open(self) -> Any:
        self._checkpoint = checkpoint = open_checkpoint(
            self._url, verify=self._verify, storage_options=self._storage_options
        )
        tree, entries = checkpoint._index.tree, checkpoint._index.entries
        if type(tree) is FlatTree:
            tree = {name: TensorRef(name) for name in entries}
        described: dict[str, Any] = {}
        paths: dict[str, Path] = {}
        for path, leaf in flattened(tree):
            if paths.setdefault(key := flat_key(path), path) != path:
                raise InvalidArgumentError(
                    f"torch has the one key {key!r} for {list(paths[key])} and {list(path)}; "
                    "use tensorquay.load",
                    url=self._url,
                )
            self._leaves[key] = leaf
            is_tensor = type(leaf) is TensorRef
            described[key] = _describe(entries[leaf.name]) if is_tensor else BytesStorageMetadata()
        return dcp.Metadata(described, planner_data=paths)

    def _opened(self) -> Checkpoint:
        if self._checkpoint is None:
            self._open()
        assert self._checkpoint is not None
        return self._checkpoint

    def _close(self) -> None:
        if self._checkpoint is not None:
            self._checkpoint.close()
        self._checkpoint, self._leaves, self._failure = None, {}, None

    def _fill(self, items: list[Any], targets: list[Any]) -> None:
        checkpoint, reads, casts = self._opened(), {}, Casts()
        for item, target in zip(items, targets, strict=True):
            name = self._leaves[item.storage_index.fqn].name
            (entry := checkpoint._index.entries[name]).require_readable()
            axes = zip(item.storage_offsets, item.lengths, strict=True)
            ranges = tuple(range(at, at + size) for at, size in axes)
            try:
                have, _, memory = tensors.describe(name, target)
                if memory is not None:  # Tied tensors are filled once; the last key wins.
                    destination = casts.into(name, entry, tensors.destination(target), have.dtype)
                    reads[memory] = entry, destination, ranges
            except TypeError as problem:
                raise InvalidArgumentError(f"cannot fill {name!r}: {problem}") from None
        plan = ReadPlan(checkpoint._source)
        for entry, destination, ranges in reads.values():
            plan.add(entry, destination, ranges)
        plan.skip_other_ranks_rows([target.nbytes for target in targets])
        plan.run(bulk=True)
        casts.warn()

    def _load_values(self, items: list[Any], planner: Any) -> None:
        """A planner takes values only in torch's encoding, so they pass through it in memory."""
        checkpoint, leaves = self._opened(), [self._leaves[it.storage_index.fqn] for it in items]
        if checkpoint._index.has_objects:
            leaves = opened(leaves, with_tensors=True)
        kinds = {ref.name: ref.kind for leaf in leaves for ref in tensor_refs(leaf)}
        inside = materialize(checkpoint._source, checkpoint._index.entries, kinds, LoadOptions())
        # The state cannot serve as a template: torch has put None in place of its instances.
        # An empty one still asks for torch's pickled values, such as dtypes.
        builder = Builder(inside, like=(), url=self._url)
        for item, leaf in zip(items, leaves, strict=True):
            torch.save(builder.build(leaf, (item.storage_index.fqn,)), buffer := io.BytesIO())
            buffer.seek(0)
            planner.load_bytes(item, buffer)
        builder.warn()


def _describe(entry: Entry) -> Any:
    """Describes a tensor to torch as one box, since ReadPlan finds the pieces that a rank needs."""
    entry.require_readable()
    empty = tensors.allocate(replace(entry, shape=(0,)), entry.dtype, None)
    dtype, size = tensors.finish(entry, empty, "torch", None).dtype, torch.Size(entry.shape)
    whole = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return TensorStorageMetadata(TensorProperties(dtype), size, [whole])
