"""Lets torch.distributed.checkpoint write a tensorquay checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from tensorquay.filesystems._core.runtime import Options
from tensorquay.integrations.torch._flattening import flat_key, nested
from tensorquay.integrations.torch._reader import is_usable_url
from tensorquay.plugin_api._errors import UnimplementedError
from tensorquay.plugin_api._location import Url
from tensorquay.tensor_io._formats.folder import sharded
from tensorquay.tensor_io._formats.folder.writer import WrittenShard, piece_chunk_size
from tensorquay.tensor_io._formats.record import Format
from tensorquay.tensor_io._model import tree_codec
from tensorquay.tensor_io._model.annotations import annotations_for
from tensorquay.tensor_io._model.outgoing import batches
from tensorquay.tensor_io._model.refusals import Refusals, refusal
from tensorquay.tensor_io._model.tree import Path
from tensorquay.tensor_io._ranks.planning import WholeTensors
from tensorquay.tensor_io._state.clashes import check_leaf_names
from tensorquay.tensor_io._state.leaves import Shard
from tensorquay.tensor_io._state.split import LocalTensor, SplitState
from tensorquay.tensor_io._write.target import Target


class StorageWriter(dcp.StorageWriter):  # type: ignore[misc]
    """Pass it as `storage_writer=`. It writes a folder that `tensorquay.load` reads too.

    Values that are no tensors must be of the types that `tensorquay.save` takes: none is pickled.
    """

    def __init__(
        self,
        url: Url,
        *,
        metadata: Mapping[str, str] | None = None,
        max_shard_size: int | str = "5GB",
        storage_options: Options = None,
    ) -> None:
        self._target_at = partial(
            Target.checked,
            metadata=metadata,
            format=sharded.FORMAT,
            max_shard_size=max_shard_size,
            storage_options=storage_options,
        )
        self._target = self._target_at(url)
        self._rank = 0

    def reset(self, checkpoint_id: Url | None = None) -> None:
        if checkpoint_id is not None:
            self._target = self._target_at(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Url) -> bool:
        return is_usable_url(checkpoint_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise UnimplementedError(
                "with use_collectives=False no rank can commit for all; "
                "tensorquay.save with coordinator= needs no collectives"
            )
        # It only labels the shards. Older torch gives none.
        self._rank = kwargs.get("rank", dist.get_rank() if dist.is_initialized() else 0)

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        self._target.folder_writer(has_pieces=True).begin()
        return plans

    def write_data(self, plan: Any, planner: Any) -> Any:
        report, pieces, refusals = _Report(), [], Refusals()
        for item in plan.items:
            path = _nested_path(item.index.fqn, planner)
            with refusals.collecting():
                split = _split_item(item, path, planner, self._target.record)
                report.leaves[path] = tree_codec.encode(split.tree, path)
            if refusals:
                continue
            tensors, own_pieces = split.describe_tensors()
            report.tensors += tensors
            pieces += own_pieces
        refusals.raise_if_any()
        total = sum(piece.nbytes for piece in pieces)
        # Each rank names its own shards. A name in the plan could come back from torch's plan
        # cache in the next save, and overwrite a shard that is in use.
        with self._target.folder_writer(has_pieces=True) as writer:
            shards = writer.name_shards(batches(pieces, self._target.max_shard_size), self._rank)
            writer.write(shards, piece_chunk_size(total, len(pieces)))
        report.shards = writer.written
        done = Future()
        done.set_result([WriteResult(item.index, total, report) for item in plan.items[:1]])
        return done

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        reports = {rank: found[0].storage_data for rank, found in enumerate(results) if found}
        with self._target.folder_writer(has_pieces=True) as writer:
            writer.adopt(shard for report in reports.values() for shard in report.shards)
            whole = WholeTensors()
            for rank, report in reports.items():
                whole.add(rank, report.tensors)
            types = whole.checked_types()
            writer.commit(annotations_for(_tree(reports, metadata), {}), types)


@dataclass
class _Report:
    """What one rank has written."""

    leaves: dict[Path, Any] = field(default_factory=dict)
    """Each of torch's items as an encoded tree."""
    tensors: list[LocalTensor] = field(default_factory=list)
    shards: list[WrittenShard] = field(default_factory=list)


def _split_item(item: Any, path: Path, planner: Any, format: Format) -> SplitState:
    if (tensor := item.tensor_data) is not None:
        shard = Shard(planner.resolve_data(item), tensor.size, tensor.chunk.offsets)
        return SplitState(shard, path=path, format=format)
    if not hasattr(planner, "lookup_object"):
        raise refusal(path, "this planner gives it only as a pickle; extend DefaultSavePlanner")
    split = SplitState(planner.lookup_object(item.index), path=path, format=format)
    if split.has_pieces:
        raise refusal(path, "torch keeps one rank's copy of it; use tensorquay.save")
    return split


def _nested_path(key: str, planner: Any) -> Path:
    """Where a flat key was in the state. Only the undocumented `mappings` of a planner tells."""
    if hasattr(planner, "mappings"):
        path = tuple(planner.mappings.get(key, ()))
        return path if path and flat_key(path) == key else (key,)  # A subclass may rename keys.
    if isinstance(planner, dcp.DefaultSavePlanner):
        raise UnimplementedError(
            "this torch's DefaultSavePlanner has no `mappings`, so the state's nesting would be "
            "lost; upgrade tensorquay, or use tensorquay.save with coordinator="
        )
    return (key,)


def _tree(reports: Mapping[int, _Report], metadata: Any) -> Any:
    leaves = {path: leaf for report in reports.values() for path, leaf in report.leaves.items()}
    order = metadata.planner_data if isinstance(metadata.planner_data, dict) else ()
    positions = {key: at for at, key in enumerate(order)}
    paths = sorted(leaves, key=lambda path: positions.get(flat_key(path), len(positions)))
    tree = nested({path: tree_codec.decode(leaves[path]) for path in paths})
    check_leaf_names(tree, refusals := Refusals())
    refusals.raise_if_any()
    return tree
