"""Builds a state whose placeholders also have their objects' fields."""

from typing import Any

from tensorquay.tensor_io._formats.parsing import listed
from tensorquay.tensor_io._formats.torch.objects import (
    as_state_dict,
    fields_of,
    has_fields,
    module_members,
    standard_fields,
    type_name_of,
)
from tensorquay.tensor_io._formats.torch.pickle import Call, Persistent
from tensorquay.tensor_io._formats.torch.state import BYTES_PER_NODE, INVALID, StateBuilder
from tensorquay.tensor_io._formats.torch.values import as_torch_value
from tensorquay.tensor_io._model import dtypes
from tensorquay.tensor_io._model.index import CheckpointIndex, Entry
from tensorquay.tensor_io._model.limits import TREE_DEPTH
from tensorquay.tensor_io._model.tree import Instance, Placeholder


class FieldsBuilder(StateBuilder):
    """Reads the fields last, so that they change neither the tensors' names nor what opens.

    Objects refer to each other freely, and one that expands too far only goes without its fields.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._objects: list[tuple[Placeholder, Call, str | None, int]] = []
        self._names: dict[tuple[Entry, str], str] | None = None
        """The name of each tensor at each of its places, once all are listed."""

    def build(self, *args: Any, **options: Any) -> CheckpointIndex:
        index = super().build(*args, **options)
        index.has_objects = bool(self._objects)
        return index

    def _read_fields(self) -> list[str]:
        if not self._objects:
            return []
        self._names = {(entry, _slashed(name)): name for name, entry in self._entries.items()}
        too_large, left = [], 2 * self._nodes.most
        for placeholder, node, path, depth in self._objects:
            # Each may use half of what is left, which bounds the work and starves no neighbour.
            self._nodes, self._node_count = self._nodes._replace(most=left // 2), 0
            try:
                object.__setattr__(placeholder, "_stored", self._convert(node, path, depth, True))
            except INVALID:
                too_large.append(path or placeholder.type_name)
            left -= min(self._node_count, left // 2)
        return [f"the fields of {listed(too_large)} are too many to read"] if too_large else []

    def _object(self, node: Any, path: str | None, depth: int, in_tree: bool) -> Any:
        standard = standard_fields(node) if in_tree else None
        is_open = standard is not None or (in_tree and has_fields(node))
        if self._names is None:
            placeholder = super()._object(node, path, depth, in_tree)
            if standard is not None:  # It is loaded as itself, so it needs no warning.
                self._unknown.pop()
            if is_open:
                self._objects.append((placeholder, node, path, depth))
            return placeholder
        if not is_open:
            return Placeholder(type_name_of(node), _stored=as_torch_value(node))
        TREE_DEPTH.check(depth + 2, self._location)
        self._count(BYTES_PER_NODE * len(node.state.pairs if type(node.state) is Call else ()))
        fields = standard or fields_of(node)
        contents = self._value(fields.contents, path, depth + 1, True)
        details = self._value(fields.details, path, depth + 1, False)
        made = Instance(type_name_of(node), contents, details, fields.is_container, is_pickled=True)
        return made if module_members(node) is None else as_state_dict(made)

    def _add_tensor(self, node: Any, path: str | None, at_top: bool) -> str | None:
        """In an object, one that might fail a load, or is a rank's part, stays a placeholder."""
        if self._names is None or type(node) not in (Call, Persistent):
            return super()._add_tensor(node, path, at_top)
        entry = self._tied.get(node) or self._entry(node, path or "")
        if entry is None or entry not in self._named or entry.problem or entry.is_rank_part:
            return None
        if not dtypes.BY_NAME.key_of(entry.dtype):
            return None
        return self._names.get((entry, _slashed(path or "")), entry.name)


def _slashed(name: str) -> str:
    return name.replace(".", "/")
