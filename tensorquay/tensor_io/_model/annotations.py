"""Our metadata keys that every format shares: the version, the tree and the aliases."""

import json
from collections.abc import Mapping
from typing import Any

from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._errors import DataLossError, Error, UnimplementedError
from tensorquay.tensor_io._model import tree_codec
from tensorquay.tensor_io._model.index import (
    METRICS_KEY,
    RESERVED_PREFIX,
    CheckpointIndex,
    FlatTree,
)
from tensorquay.tensor_io._model.limits import INDEX_BYTES, TENSOR_COUNT
from tensorquay.tensor_io._model.tree import tensor_refs

FORMAT_VERSION = "1"
"""What a checkpoint is written as, unless its tree has nodes that only the newest version has."""
_NEWEST_VERSION = "2"
INCREMENTAL_VERSION = "3"
"""Only the index of an incremental step has it, and lists its files under `SHARED_KEY`."""
SHARED_KEY = "tensorquay.shared"
VERSION_KEY = "tensorquay.version"
_TREE_KEY = "tensorquay.tree"
_ALIASES_KEY = "tensorquay.aliases"

REWRITE_HINT = (
    "The file is damaged, or another tool rewrote its tensors and kept our metadata; "
    "in that case pass verify=False"
)


def compact_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def annotations_for(tree: Any, aliases: Mapping[str, str]) -> dict[str, str]:
    annotations, encoder = {}, tree_codec.Encoder()
    if tree != FlatTree():
        annotations[_TREE_KEY] = compact_json(encoder.encode(tree))
        encoder.refusals.raise_if_any()
        INDEX_BYTES.check(len(annotations[_TREE_KEY]))  # Before any tensor is written.
    if aliases:
        annotations[_ALIASES_KEY] = compact_json(aliases)
    return {VERSION_KEY: str(encoder.version), **annotations} if annotations else {}


def stored_tree(annotations: Mapping[str, str]) -> tuple[Any, dict[str, str]]:
    """The tree and the aliases that `annotations_for` was given."""
    text = annotations.get(_TREE_KEY)
    tree = FlatTree() if text is None else tree_codec.decode(json.loads(text))
    return tree, json.loads(annotations.get(_ALIASES_KEY, "{}"))


def is_ours(metadata: Mapping[str, Any]) -> bool:
    return any(key.startswith(RESERVED_PREFIX) for key in metadata)


def check_version(metadata: Mapping[str, Any], url: object) -> None:
    """Call this before any other check, since a newer version may store its checksums otherwise."""
    version = metadata.get(VERSION_KEY)
    newest = INCREMENTAL_VERSION if SHARED_KEY in metadata else _NEWEST_VERSION
    known = "0", FORMAT_VERSION, _NEWEST_VERSION, newest
    if isinstance(version, str) and version.isdecimal() and version not in known:
        raise UnimplementedError(
            f"it has format version {version:.20}, and this release reads up to version "
            f"{newest}; upgrade tensorquay",
            url=str(url),
            payload={"version": version},
        )


def apply_annotations(index: CheckpointIndex, url: object, *, verify: bool) -> None:
    """Moves the tree and the aliases out of `index.metadata`, and drops our other keys from it."""
    stored = index.metadata
    if not is_ours(stored):
        return
    check_version(stored, url)
    index.metrics = stored.get(METRICS_KEY)
    index.metadata = {k: v for k, v in stored.items() if not k.startswith(RESERVED_PREFIX)}
    try:
        aliases = json.loads(stored.get(_ALIASES_KEY, "{}"))
        entries = {
            **{alias: index.entries[name] for alias, name in aliases.items()},
            **index.entries,
        }
        tree = index.tree
        if _TREE_KEY in stored:
            tree = tree_codec.decode(json.loads(stored[_TREE_KEY]))
        if type(tree) is not FlatTree:
            names = [ref.name for ref in tensor_refs(tree)]
            if len(names) != len(entries) or set(names) != entries.keys():
                raise ValueError("it names other tensors than the file holds")
            entries = {name: entries[name] for name in names}
    except Error:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as cause:
        problem = f"the stored tree cannot be used ({cause})"
        if verify:
            raise DataLossError(f"{problem}. {REWRITE_HINT}", url=str(url)) from cause
        warnings.warn(f"{url}: {problem}, so its tensors come as a flat dict", stacklevel=2)
        return
    TENSOR_COUNT.check(len(entries), url)
    index.entries, index.tree = entries, tree
