"""Recognises what one rank's `torch.save` holds of a DTensor or a ShardedTensor."""

from typing import Any

from tensorquay.tensor_io._formats.torch.pickle import Call
from tensorquay.tensor_io._model.index import Shape
from tensorquay.tensor_io._model.limits import TENSOR_RANK

_MOST_FIELDS = 32


def rank_parts(node: Any) -> list[Any]:
    """The pickled tensors in `node` that are less than the tensor that it stands for."""
    if type(node) is not Call or not node.name.startswith("torch.distributed."):
        return []
    if node.name.endswith(".DTensor"):
        local = fields(node).get("_local_tensor")
        return [] if _is_whole(local, fields(node).get("_spec")) else [local]
    match node.state:
        case (list(shards), metadata, *_) if node.name.endswith(".ShardedTensor"):
            every = fields(metadata).get("shards_metadata")
            is_whole = type(every) is list and len(every) == len(shards) == 1
            return [] if is_whole else [fields(shard).get("tensor") for shard in shards]
    return []


def _is_whole(local: Any, spec: Any) -> bool:
    """A replica is whole, as is the shard of a lone rank. A partial sum has only the shape."""
    match local, fields(spec).get("tensor_meta"), fields(spec).get("placements"):
        case Call(args=(_, _, tuple(shape), *_)), Call(args=(Call(args=(whole,)), *_)), tuple(how):
            names = (it.name if type(it) is Call else "" for it in how[:_MOST_FIELDS])
            is_shape = all(type(size) is int for size in shape)
            return is_shape and shape == whole and all(map(_places_values, names))
    return False


def _places_values(placement: str) -> bool:
    return placement.endswith(("Replicate", "Shard"))


def fields(node: Any) -> dict[str, Any]:
    """The attributes of a pickled object, whose state is a dict, or one more for its slots."""
    state = node.state if type(node) is Call else None
    return {
        key: value
        for part in (state[:2] if type(state) is tuple else (state,))
        for key, value in (part.pairs[:_MOST_FIELDS] if type(part) is Call else ())
        if type(key) is str
    }


def sizes(node: Any) -> Shape:
    """A pickled `torch.Size`, or a tuple or list like one. Raises ValueError for anything else."""
    if type(node) is Call and node.name == "torch.Size" and len(node.args) == 1:
        node = node.args[0]
    is_short = type(node) in (tuple, list) and len(node) <= TENSOR_RANK.most
    if is_short and all(type(size) is int and 0 <= size < 1 << 59 for size in node):
        return tuple(node)
    raise ValueError("a size or an offset is invalid")
