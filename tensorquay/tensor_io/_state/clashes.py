"""Refuses a state in which two leaves have one name."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from tensorquay.tensor_io._model.refusals import Refusals
from tensorquay.tensor_io._model.tree import (
    CONTAINERS,
    Instance,
    Path,
    key_text,
    leaf_name,
    map_tree,
)

_INNER_NODES = CONTAINERS | {Instance}


def claim_name(paths: dict[str, Path], path: Path, name: str, refusals: Refusals) -> None:
    if (first := paths.setdefault(name, path)) is not path:
        refusals.add(path, f"{_shown(first)} and {_shown(path)} have this one name")


def check_leaf_names(node: Any, refusals: Refusals, path: Path = ()) -> None:
    """Names only the leaves that could clash, since a state may have millions of plain values."""
    if type(node) not in CONTAINERS:
        if type(node) is Instance:
            check_leaf_names(node.contents, refusals, path)
        return
    is_mapping = isinstance(node, dict)
    if is_mapping and (suspects := _under_ambiguous_keys(node)):
        paths: dict[str, Path] = {}
        map_tree(suspects, lambda at, leaf: claim_name(paths, at, leaf_name(at), refusals), path)
        node = {key: item for key, item in node.items() if key not in suspects}
    if not _INNER_NODES.isdisjoint(map(type, node.values() if is_mapping else node)):
        for key, item in node.items() if is_mapping else enumerate(node):
            check_leaf_names(item, refusals, (*path, key))


def _shown(path: Path) -> str:
    return f"[{', '.join(repr(key) if type(key) is str else key_text(key) for key in path)}]"


def _under_ambiguous_keys(node: Mapping[Any, Any]) -> dict[Any, Any]:
    """The items whose keys read alike, as 1 and "1" do, or lead into another, as "a" and "a/b"."""
    kinds = set(map(type, node))
    if kinds == {int} or (kinds == {str} and "/" not in "".join(node)):
        return {}
    texts = Counter(map(key_text, node))
    ambiguous = {text for text, count in texts.items() if count > 1}
    for text in texts:
        start = text
        while "/" in start:
            if (start := start.rpartition("/")[0]) in texts:
                ambiguous |= {start, text}
    return {key: item for key, item in node.items() if key_text(key) in ambiguous}
