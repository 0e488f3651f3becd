"""What a load does beyond reading: agrees on one version, and gives out the PerRank values."""

from typing import Any

from xxhash import xxh3_64

from tensorquay.plugin_api._errors import AbortedError
from tensorquay.tensor_io._formats import registry
from tensorquay.tensor_io._formats.folder.index import is_our_shard_name
from tensorquay.tensor_io._model import tree_codec
from tensorquay.tensor_io._model.index import CheckpointIndex
from tensorquay.tensor_io._model.stand_ins import shown
from tensorquay.tensor_io._model.tree import (
    BUILTIN_VALUES,
    OwnRankValue,
    Path,
    RankValues,
    map_tree,
)
from tensorquay.tensor_io._ranks.coordinator import Operation


def require_one_version(operation: Operation, index: CheckpointIndex, url: object) -> None:
    """A save that lands while the ranks open the index would give each a different model."""
    if operation.world_size == 1:
        return
    version = index_digest(index)
    if operation.rank == 0:
        operation.set("version", version)
    elif operation.get("version", 0) != version:
        raise different_versions(operation.rank, url)
    operation.barrier()


def different_versions(rank: int, url: object) -> AbortedError:
    return AbortedError(
        f"ranks 0 and {rank} opened different checkpoints: it was replaced while they were "
        "opening it, or their URLs differ; load it again",
        url=str(url),
    )


def index_digest(index: CheckpointIndex) -> bytes:
    """A digest that is equal for copies of one checkpoint, wherever they are stored."""
    running, files = xxh3_64(), set()
    for name, entry in index.entries.items():
        running.update(repr((name, shown(entry.dtype), entry.shape)).encode())
        for piece in entry.pieces:
            running.update(piece.digests)
            files.add(piece.file)

    running.update(ascii(tree_codec.Encoder().encode(index.tree)).encode())
    running.update(" ".join(sorted(filter(is_our_shard_name, (f.name for f in files)))).encode())
    return running.digest()


class RankView:
    """A stored tree as one rank sees it."""

    def __init__(self, index: CheckpointIndex, operation: Operation) -> None:
        self.rank, self._world_size = operation.rank, operation.world_size
        self.has_own_values = False
        self.tree = index.tree
        if registry.named(index.format).holds_per_rank:
            self.tree = map_tree(index.tree, self._select_value, skip=BUILTIN_VALUES)

    def _select_value(self, path: Path, leaf: Any) -> Any:
        if type(leaf) is RankValues and len(leaf.values) == self._world_size:
            self.has_own_values = True
            return OwnRankValue((leaf.values[self.rank],))
        return leaf
