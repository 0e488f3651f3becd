"""Tells an item's folder from a step's and a run's, and joins the items of a step."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.folder.index import expect_shards, shard_location
from tensorquay.tensor_io._formats.orbax import ORBAX
from tensorquay.tensor_io._formats.orbax.folder import Folder
from tensorquay.tensor_io._formats.parsing import (
    REFUSALS,
    corrupt,
    has_weights,
    named_once,
    require_one_readable,
    unreadable,
)
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.index import RESERVED_PREFIX, CheckpointIndex, Entry, TensorRef
from tensorquay.tensor_io._model.tree import BUILTIN_VALUES, Path, leaf_name, map_tree

_ITEM, _STEP, _COMMITTED = "_METADATA", "_CHECKPOINT_METADATA", "commit_success.txt"
_TEMPORARY = ".orbax-checkpoint-tmp"
_STEP_NAME = re.compile(r"(\w+_)?(\d{1,30})(\.orbax-checkpoint-tmp.*)?")
_JSON_FILES = ("metadata", "metrics", "data.json")
_DEFAULT, _METRICS = "default", "metrics"


def probe_index(
    source: Source, location: Location, document: Mapping[str, Any]
) -> CheckpointIndex | None:
    return probe_path(source, location.parent) if location.name in (_ITEM, _STEP) else None


def probe_path(source: Source, location: Location) -> CheckpointIndex | None:
    folder = Folder(source, location)
    step, item = folder.json(_STEP), folder.json(_ITEM)
    if step is None and item is None and _DEFAULT in folder.names:
        step = {} if folder.has(f"{_DEFAULT}/{_ITEM}") else None
    if step is None and item is None:
        _refuse_run(source, folder)
        return None
    if {type(step), type(item)} - {dict, type(None)}:
        raise corrupt(location, f"{_ITEM} or {_STEP} holds no JSON object")
    if source.verify:
        _require_finished(source, folder, step)
    reader = _Reader(source)
    reader.add_metadata(step or {})
    handlers = (step or {}).get("item_handlers")
    if item is not None or type(handlers) is str:
        tree = reader.item(folder, str(handlers), (), item)
    else:
        tree = reader.step(folder, handlers)
    entries = named_once(reader.entries, location)
    require_one_readable(entries)
    if folder.has(anchor := _ITEM if step is None else _STEP):
        expect_shards(source, location.child(anchor))
    return CheckpointIndex(ORBAX.name, entries, reader.metadata, tree)


class _Reader:
    def __init__(self, source: Source) -> None:
        self._source = source
        self.entries: list[Entry] = []
        self.metadata: dict[str, Any] = {}

    def add_metadata(self, document: Mapping[str, Any]) -> None:
        if type(custom := document.get("custom_metadata")) is dict:
            self.metadata |= {k: v for k, v in custom.items() if not k.startswith(RESERVED_PREFIX)}

    def step(self, folder: Folder, handlers: Any) -> Any:
        """A dict of the items, or the only item if the user did not name it."""
        if type(handlers) is not dict:  # An older Orbax does not list them.
            stats = {name: self._source.stat(folder.location.child(name)) for name in folder.names}
            handlers = {name: "" for name, stat in stats.items() if stat and stat.is_directory}
        if not handlers:
            raise folder.unfinished("it has no items")

        def read(name: str, path: Path) -> Any:
            location = shard_location(folder.location.child(_STEP), name)
            return self.item(Folder(self._source, location), str(handlers[name]), path)

        name, *others = sorted(handlers, key=lambda name: name == _METRICS)
        is_unnamed = name == _DEFAULT or (name in ("state", "pytree") and ".v1." in str(handlers))
        if is_unnamed and others in ([], [_METRICS]):
            if others and (metrics := folder.json(f"{_METRICS}/{_METRICS}")) is not None:
                self.metadata.setdefault(_METRICS, metrics)
            return read(name, ())
        tree = {}
        for name in handlers:
            try:
                tree[name] = read(name, (name,))
            except REFUSALS as cause:  # The other items can still be read with subtree=.
                self.entries.append(unreadable(name, cause))
                tree[name] = TensorRef(name)
        return tree

    def item(self, folder: Folder, handler: str, path: Path, document: Any = None) -> Any:
        from tensorquay.tensor_io._formats.orbax.item import Item  # Any folder may be probed.

        kind = handler.rpartition(".")[2]
        if kind == "JaxRandomKeyCheckpointHandler":
            inner = Folder(self._source, folder.location.child("jax_random_key"))
            return self.item(inner, "ArrayCheckpointHandler", path)
        if type(document := document or folder.json(_ITEM)) is dict:
            is_lone_array = kind == "ArrayCheckpointHandler"
            tree, entries = Item(self._source, folder, document).read(path, is_lone_array)
            self.entries += entries
            self.add_metadata(document)
            return tree
        for name in _JSON_FILES if not kind or kind.startswith("Json") else ():
            if folder.has(name):
                return map_tree(folder.json(name), lambda _, leaf: leaf, path, BUILTIN_VALUES)
        if re.match("PyTree|Standard|Array|Json", kind):
            raise folder.unfinished(f"the item has no {'JSON' if 'Json' in kind else _ITEM} file")
        raise errors.UnimplementedError(
            f"the Orbax item {leaf_name(path or (folder.location.name,))!r:.200} is neither a tree "
            f"nor JSON, and only its handler {handler!r:.200} reads it. Choose another item with "
            "subtree=, or open that item's folder",
            url=str(folder.location),
        )


def _require_finished(source: Source, folder: Folder, step: Any) -> None:
    """Orbax renames a finished folder, or where it cannot rename, marks it as committed."""
    parent = folder.location.parent
    if _TEMPORARY in folder.location.name or (step is None and _TEMPORARY in parent.name):
        raise folder.unfinished("it still has its temporary name (verify=False reads it as it is)")
    if folder.has(_COMMITTED):
        return
    if step is None and parent != folder.location:
        with suppress(errors.InvalidArgumentError):  # Above a bucket or a repository is nothing.
            around = Folder(source, parent, may_list=False)
            step = None if around.has(_COMMITTED) else around.json(_STEP)
    is_begun = type(step) is dict and step.get("init_timestamp_nsecs")
    if is_begun and not step.get("commit_timestamp_nsecs"):
        raise folder.unfinished("it was never committed (verify=False reads it as it is)")


def _refuse_run(source: Source, folder: Folder) -> None:
    steps = [found for name in folder.names if (found := _STEP_NAME.fullmatch(name))]
    if not steps or has_weights(folder.names):
        return
    steps.sort(key=lambda found: (not found[3], int(found[2])), reverse=True)
    for found in steps:
        step = Folder(source, folder.location.child(found[0]))
        if not {_STEP, _ITEM, _DEFAULT} & step.names.keys():
            break
        with suppress(errors.DataLossError):
            _require_finished(source, step, step.json(_STEP) or {})
            raise errors.InvalidArgumentError(
                f"this is a run of Orbax's CheckpointManager; open one of its steps. The latest "
                f"that is finished is the folder {found[0]!r}",
                url=str(folder.location),
            )
        if found is steps[-1]:
            raise folder.unfinished("no step of this run was committed")
