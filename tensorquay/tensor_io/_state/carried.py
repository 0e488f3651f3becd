"""What of an open checkpoint carries over into a new one, for `save` and `convert` alike."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._errors import InvalidArgumentError
from tensorquay.tensor_io._formats.folder.sharded import without_total_size
from tensorquay.tensor_io._formats.record import Format
from tensorquay.tensor_io._formats.safetensors.writer import DEFAULT_METADATA
from tensorquay.tensor_io._formats.writing import held_part
from tensorquay.tensor_io._model import tree_codec
from tensorquay.tensor_io._model.index import FlatTree, TensorRef
from tensorquay.tensor_io._model.names import is_utf8
from tensorquay.tensor_io._model.tree import (
    BUILTIN_VALUES,
    MAPPINGS,
    MODULE_VERSIONS,
    Instance,
    Path,
    Placeholder,
    Value,
    children_of,
    leaf_name,
    map_tree,
)
from tensorquay.tensor_io._read.checkpoint import Checkpoint
from tensorquay.tensor_io._state.storing import stored_form

_MOST_NAMED = 8
_LEFT_OUT = object()


class Carried:
    """Each method adds to `losses` what it leaves behind. Only names under `prefix` count."""

    def __init__(self, source: Checkpoint, prefix: str = "", format: Format | None = None) -> None:
        self.losses: list[str] = []
        self._source, self._prefix, self._format = source, prefix, format

    def note_loss(self, what: str, names: Iterable[str]) -> None:
        if names := list(names):
            self.losses.append(f"{what}: {first_few(names)}")

    def warn(self) -> None:
        for loss in self.losses:
            warnings.warn(f"{self._source._location}: {loss}", stacklevel=4)

    def require_whole(self, names: Collection[str]) -> None:
        """Refuses tensors that cannot be read, or that are only one rank's part of a tensor."""
        entries = self._source._index.entries
        for name in names:
            entries[name].require_readable()
        if parts := [name for name in names if entries[name].is_rank_part]:
            raise InvalidArgumentError(
                f"this file has only one rank's part of a DTensor or ShardedTensor, in "
                f"{first_few(parts)}; save a full state dict instead, or save from every rank "
                "with tensorquay.save(coordinator=), or leave these tensors out",
                url=str(self._source._location),
                payload={"tensors": parts},
            )

    def note_flattening(self, tree: Any) -> None:
        values = [name for name in _plain_values(tree) if name.startswith(self._prefix)]
        self.note_loss("the result is a flat dict of tensors, without these values", values)
        classes = dict.fromkeys(_classes(tree, (), self._prefix))
        self.note_loss("the result is a flat dict of tensors, without these classes", classes)

    def tree(self) -> Any:
        """The tree without what cannot be stored in one process's checkpoint."""
        dropped: list[str] = []

        def clean(node: Any, path: Path) -> Any:
            kind = type(node)
            if kind in (TensorRef, Value) or tree_codec.is_plain_value(node):
                return node
            if kind is Placeholder and type(node._stored) is Value:
                return node._stored
            if kind is Instance:
                contents = clean(node.contents, path)
                return contents if contents is _LEFT_OUT else replace(node, contents=contents)
            if kind in (list, tuple):
                if BUILTIN_VALUES.issuperset(map(type, node)):
                    return node
                items = (clean(item, (*path, at)) for at, item in enumerate(node))
                return kind([None if item is _LEFT_OUT else item for item in items])
            if kind in MAPPINGS:
                return clean_mapping(node, path)
            with suppress(InvalidArgumentError):  # A pickle's sets and the like are live ones.
                return stored_form(node)
            name = node.type_name if kind is Placeholder else kind.__name__
            dropped.append(f"{leaf_name(path) if path else 'the outermost object'} ({name})")
            return _LEFT_OUT

        def clean_mapping(node: Any, path: Path) -> Any:
            copy = type(node)()
            for key, item in node.items():
                try:
                    stored = stored_form(key)
                except InvalidArgumentError:
                    dropped.append(f"{leaf_name((*path, key))} (a {type(key).__name__} key)")
                    continue
                if (item := clean(item, (*path, key))) is not _LEFT_OUT:
                    copy[stored] = item
            if hasattr(node, MODULE_VERSIONS):
                versions = clean(getattr(node, MODULE_VERSIONS), (*path, MODULE_VERSIONS))
                if versions is not _LEFT_OUT:
                    setattr(copy, MODULE_VERSIONS, versions)
            return copy

        cleaned = clean(self._source._index.tree, ())
        in_subtree = [name for name in dropped if name.startswith(self._prefix)]
        self.note_loss("these values cannot be stored, and are left out", in_subtree)
        return {} if cleaned is _LEFT_OUT else self._held(cleaned)

    def _held(self, tree: Any) -> Any:
        if self._format is None:
            return tree
        lost: list[str] = []
        tree = held_part(
            tree, self._format, lambda at, what: lost.append(f"{leaf_name(at)} ({what})")
        )
        self.note_loss(
            f"{self._format.name} cannot hold these safely, so values are left out and "
            "instances become plain data",
            (name for name in lost if name.startswith(self._prefix)),
        )
        return tree

    def whole_tree(self) -> Any:
        """A tree that has every tensor under its own name: the stored one, or else a flat dict."""
        self.require_whole(self._source)
        if type(self._source._index.tree) is not FlatTree:
            kept, placed = self.tree(), set()

            def note(path: Path, leaf: Any) -> None:
                if type(leaf) is TensorRef and leaf.name == leaf_name(path):
                    placed.add(leaf.name)

            map_tree(kept, note, skip=BUILTIN_VALUES)
            if len(placed) == len(self._source):
                return kept
            self.note_flattening(kept)
        kinds = self._source._saved_kinds(None)
        return {name: TensorRef(name, kind) for name, kind in kinds.items()}

    def metadata(self, format: Format) -> dict[str, str]:
        # Leave out the default metadata, which the writers that need it add themselves.
        items = without_total_size(self._source._index).items()
        metadata = {k: v for k, v in items if (k, str(v)) not in DEFAULT_METADATA.items()}
        if not format.holds_metadata:
            self.note_loss(f"{format.name} holds no metadata, so these keys are left out", metadata)
            return {}
        invalid = [ascii(key) for key in metadata if not is_utf8(key)]
        self.note_loss("these metadata keys are not valid Unicode, and are left out", invalid)
        metadata = {key: value for key, value in metadata.items() if is_utf8(key)}
        encoded = [k for k, v in metadata.items() if not (isinstance(v, str) and is_utf8(v))]
        self.note_loss("this metadata is kept as JSON text, without its types", encoded)
        return metadata | {key: json.dumps(metadata[key]) for key in encoded}


def first_few(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _classes(node: Any, path: Path, prefix: str) -> Iterator[str]:
    if type(node) is Instance:
        if leaf_name(path).startswith(prefix):
            yield node.type_name
        yield from _classes(node.contents, path, prefix)
    elif type(node) not in BUILTIN_VALUES:
        for key, item in (children_of(node) or {}).items():
            yield from _classes(item, (*path, key), prefix)


def _plain_values(tree: Any) -> Mapping[str, Any]:
    """Returns the leaves that are not tensors, by name."""
    values: dict[str, Any] = {}

    def collect(path: Path, leaf: Any) -> None:
        if type(leaf) is not TensorRef:
            values[leaf_name(path)] = leaf

    map_tree(tree, collect)
    return values
