"""What the writers of other tools' formats share: their refusals, and our metadata as JSON."""

import json
from collections.abc import Callable
from typing import Any

from tensorquay.plugin_api._errors import InvalidArgumentError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.parsing import corrupt, listed
from tensorquay.tensor_io._formats.record import Format
from tensorquay.tensor_io._model.annotations import annotations_for
from tensorquay.tensor_io._model.index import FRAMEWORKS, FlatTree, TensorRef
from tensorquay.tensor_io._model.limits import INDEX_BYTES, TENSOR_COUNT
from tensorquay.tensor_io._model.outgoing import OutgoingTensor, WriteJob
from tensorquay.tensor_io._model.tree import MAPPINGS, MODULE_VERSIONS, Instance, Path, leaf_name

_Test = Callable[[OutgoingTensor], object]
_ALWAYS_HELD = frozenset((type(None), bool, float, str, bytes, TensorRef))
_LEFT_OUT = object()


def encode_metadata(job: WriteJob) -> bytes:
    """An ASCII JSON object of strings, or nothing if there is nothing to keep."""
    merged = {**job.metadata, **job.annotations}
    text = json.dumps(merged, separators=(",", ":")).encode() if merged else b""
    INDEX_BYTES.check(len(text), job.location)
    return text


def decode_metadata(text: bytes, location: Location) -> dict[str, str]:
    try:
        metadata = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise corrupt(location, "the metadata is not JSON") from error
    if type(metadata) is not dict or not all(type(value) is str for value in metadata.values()):
        raise corrupt(location, "the metadata is not an object of strings")
    return metadata


def refuse_unless(job: WriteJob, holds: _Test, title: str, what: str) -> None:
    if refused := [tensor.name for tensor in job.tensors if not holds(tensor)]:
        raise InvalidArgumentError(
            f"{title} cannot hold the {what} of {listed(refused)}: "
            "change it, leave the tensor out, or save in another format",
            url=str(job.location),
        )


def check_format_holds(job: WriteJob, format: Format) -> None:
    """Refuses what the format's record says it cannot hold. It may drop the tensors' framework."""
    trees = [*map(FlatTree, FRAMEWORKS), *(TensorRef(leaf_name(()), kind) for kind in FRAMEWORKS)]
    is_flat = job.annotations in [annotations_for(tree, {}) for tree in trees]
    for is_held, what in (
        (format.holds_many or len(job.tensors) == 1, "exactly one array"),
        (format.holds_tree or is_flat, "no nesting, tied tensors or other values"),
        (format.holds_metadata or not job.metadata, "no metadata"),
    ):
        if not is_held:
            problem = f"{format.name} holds {what}: save as .npz or .safetensors"
            raise InvalidArgumentError(problem, url=str(job.location))
    refuse_unless(job, format.holds_dtype, format.name, "dtype")


def held_part(tree: Any, format: Format, report: Callable[[Path, str], None]) -> Any:
    """The tree without what the format cannot hold, which is reported by its path and its type.

    An instance leaves its fields behind, and an item of a list leaves None.
    """
    if (holds := format.holds_value) is None:
        return tree

    def is_held(node: Any, path: Path, role: str = "") -> bool:
        if type(node) in _ALWAYS_HELD or (type(node) is int and abs(node) < 1 << 64) or holds(node):
            return True
        default = "an integer this large" if type(node) is int else "what is in this tuple"
        name = getattr(node, "type_name", default)
        report(path, ("what is in this set" if name == "set" else name) + role)
        return False

    def part(node: Any, path: Path) -> Any:
        kind = type(node)
        if kind in (list, tuple):
            items = (part(item, (*path, at)) for at, item in enumerate(node))
            return kind([None if item is _LEFT_OUT else item for item in items])
        if kind not in MAPPINGS:
            if is_held(node, path):
                return node
            return part(node.contents, path) if kind is Instance else _LEFT_OUT
        copy: Any = kind()
        for key, item in node.items():
            has_key, held = is_held(key, (*path, key), " as a key"), part(item, (*path, key))
            if has_key and held is not _LEFT_OUT:
                copy[key] = held
        if hasattr(node, MODULE_VERSIONS):
            versions = part(getattr(node, MODULE_VERSIONS), (*path, MODULE_VERSIONS))
            setattr(copy, MODULE_VERSIONS, None if versions is _LEFT_OUT else versions)
        return copy

    return {} if (held := part(tree, ())) is _LEFT_OUT else held


def check_names(job: WriteJob, title: str) -> None:
    TENSOR_COUNT.check(len(job.tensors), job.location)
    refuse_unless(job, lambda tensor: _is_plain_text(tensor.name), title, "name")


def _is_plain_text(name: str) -> bool:
    return "\0" not in name and name.encode(errors="replace").decode() == name
