"""Trees as JSON. A node whose type JSON would lose is a list that starts with that type."""

import base64
import math
import operator
import re
import struct
from collections import Counter, OrderedDict
from collections.abc import Collection
from itertools import repeat
from typing import Any

import numpy as np

from tensorquay.tensor_io._model import dtypes, stand_ins
from tensorquay.tensor_io._model.index import KINDS, FlatTree, TensorRef
from tensorquay.tensor_io._model.limits import EQUAL_HASHES, TREE_DEPTH
from tensorquay.tensor_io._model.parts import class_name
from tensorquay.tensor_io._model.refusals import Refusals
from tensorquay.tensor_io._model.tree import (
    BUILTIN_VALUES,
    MODULE_VERSIONS,
    Instance,
    Path,
    RankValues,
    Value,
)

_CONTAINERS: dict[str, Any] = {
    "list": list,
    "tuple": tuple,
    "dict": dict,
    "ordered_dict": OrderedDict,
    "counter": Counter,
}
_TAGS = {kind: tag for tag, kind in _CONTAINERS.items()}
_LARGEST_JSON_INTEGER = 2**53
_NUMBERS = frozenset((bool, int, float))
_JSON_VALUES = BUILTIN_VALUES - {bytes}
_SURROGATE_PAIR = re.compile(r"[\ud800-\udbff][\udc00-\udfff]")
_SURROGATES = (
    "the text is not valid Unicode, and two of its surrogates would come back as one character; "
    "store text.encode(errors='surrogatepass') instead"
)


def is_plain_value(leaf: Any) -> bool:
    if isinstance(leaf, np.generic):
        return leaf.dtype.name in dtypes.BY_NAME
    return type(leaf) in BUILTIN_VALUES


def check_hashes(keys: Collection[Any]) -> None:
    """Numbers can be chosen to collide, which makes filling a dict or a set quadratic."""
    if len(keys) > EQUAL_HASHES.most:
        EQUAL_HASHES.check(max(Counter(map(hash, keys)).values()))


def _is_first_version_key(key: Any) -> bool:
    return type(key) in (str, int) or isinstance(key, np.integer)


def exact_text(value: Any) -> str:
    """Equal for two stored trees only if their types and their bits are."""
    return repr(value if type(value) is str else Encoder().encode(value))


def encode(node: Any, path: Path = ()) -> Any:
    """Refuses every value that would not load back as it was, and names their paths."""
    encoded = (encoder := Encoder()).encode(node, path)
    encoder.refusals.raise_if_any()
    return encoded


class Encoder:
    def __init__(self, refusals: Refusals | None = None) -> None:
        self.refusals = Refusals() if refusals is None else refusals
        self.version = 1
        """The lowest format version that has every node so far."""

    def encode(self, node: Any, path: Path = (), depth: int = 0) -> Any:
        kind = type(node)
        if kind in BUILTIN_VALUES:
            if kind is str and _has_surrogate_pair(node):
                self.refusals.add(path, _SURROGATES)
            return _encode_builtin(node)
        if kind is TensorRef:  # The garbage collector stops scanning a tuple of strings.
            return "tensor", node.name, node.kind
        if kind in _TAGS:
            return self._container(node, path, depth + 1)
        if kind is FlatTree:
            return ["tensors", node.kind]
        if kind is RankValues:
            return ["per_rank", self.encode(node.values, path, depth)[1]]
        if kind is Value:
            self.version = 2
            return ["value", node.type_name, self.encode(node.data, path, depth + 1)]
        if kind is Instance:
            self.version = 2
            TREE_DEPTH.check(depth + 1)
            parts = (node.contents,) if node.details is None else (node.contents, node.details)
            tag = "container" if node.is_container else "instance"
            return [tag, node.type_name, *(self.encode(it, path, depth + 1) for it in parts)]
        if is_plain_value(node):
            return ["scalar", node.dtype.name, np.asarray(node).tobytes().hex()]
        self.refusals.add(path, f"{class_name(kind)} is not a type that can be stored")
        return None

    def _container(self, node: Any, path: Path, depth: int) -> Any:
        kind, encode = type(node), self.encode
        TREE_DEPTH.check(depth)
        if kind in (list, tuple):
            if _are_json(node, set(map(type, node))):
                return [_TAGS[kind], list(node)]
            return [_TAGS[kind], [encode(item, (*path, at), depth) for at, item in enumerate(node)]]
        if (kinds := set(map(type, node))) <= {str, int} and _are_json(node, kinds):
            keys: Collection[Any] = node
        else:
            keys = [encode(key, (*path, key), depth) for key in node]
            if not all(map(_is_first_version_key, node)):
                self.version = 2
                check_hashes(node)
        values: Collection[Any] = node.values()
        if (kinds := set(map(type, values))) == {TensorRef}:
            values = [("tensor", ref.name, ref.kind) for ref in values]
        elif not _are_json(values, kinds):
            values = [encode(item, (*path, key), depth) for key, item in node.items()]
        items = list(zip(keys, values, strict=True))
        if kind is OrderedDict and hasattr(node, MODULE_VERSIONS):
            versions = encode(getattr(node, MODULE_VERSIONS), (*path, MODULE_VERSIONS), depth)
            return [_TAGS[kind], items, versions]
        return [_TAGS[kind], items]


def _are_json(items: Collection[Any], kinds: set[type]) -> bool:
    """A quick test for items that need no encoding. It may say no to some that need none."""
    if kinds <= _NUMBERS:  # NaN fails the comparison too.
        return all(map(operator.le, map(abs, items), repeat(_LARGEST_JSON_INTEGER)))
    return kinds == {str} and not _has_surrogate_pair("".join(items))


def _has_surrogate_pair(text: str) -> bool:
    """JSON keeps a lone surrogate, but reads two that could be a pair as one character."""
    return not text.isascii() and _SURROGATE_PAIR.search(text) is not None


def _encode_builtin(value: Any) -> Any:
    """Tags with tuples, which the garbage collector soon stops scanning."""
    if type(value) is int and abs(value) > _LARGEST_JSON_INTEGER:
        return "int", format(value, "x")
    if type(value) is float and not math.isfinite(value):
        return "float", struct.pack(">d", value).hex()
    if type(value) is bytes:
        return "bytes", base64.b64encode(value).decode()
    return value


def decode(node: Any, depth: int = 0, *, has_names: bool = True) -> Any:
    """Raises ValueError for a node that `encode` cannot have written.

    Keys, a Value's data and an Instance's details have no names, and so cannot hold tensors.
    """
    if type(node) in _JSON_VALUES:
        return node
    match node:
        case [str(tag), list(items)] if tag in _CONTAINERS:
            return _decode_container(_CONTAINERS[tag], items, depth + 1, has_names)
        case ["tensor", str(name), str(kind)] if kind in KINDS and has_names:
            return TensorRef(name, kind)
        case ["tensors", str(kind)] if kind in KINDS and depth == 0:
            return FlatTree(kind)
        case ["int", str(digits)]:
            return int(digits, 16)
        case ["float", str(digits)] if len(bits := bytes.fromhex(digits)) == 8:
            return struct.unpack(">d", bits)[0]
        case ["bytes", str(text)]:
            return base64.b64decode(text, validate=True)
        case ["scalar", str(name), str(digits)] if name in dtypes.BY_NAME:
            dtype = stand_ins.real_dtype(dtypes.BY_NAME[name])
            return np.frombuffer(bytes.fromhex(digits), dtype).reshape(())[()]
        case ["per_rank", list(items)] if items and has_names:
            return RankValues(_decode_container(tuple, items, depth + 1, has_names))
        case ["ordered_dict", list(items), metadata]:
            ordered = _decode_container(OrderedDict, items, depth + 1, has_names)
            setattr(ordered, MODULE_VERSIONS, decode(metadata, depth + 1, has_names=False))
            return ordered
        case ["value", str(name), data]:
            TREE_DEPTH.check(depth)
            return Value(name, decode(data, depth + 1, has_names=False))
        case ["instance" | "container" as tag, str(name), contents, *rest] if len(rest) < 2:
            TREE_DEPTH.check(depth + 1)
            details = decode(rest[0], depth + 1, has_names=False) if rest else None
            contents = decode(contents, depth + 1, has_names=has_names)
            return Instance(name, contents, details, tag == "container")
    raise ValueError(f"unknown node {node!r:.80}")


def _decode_container(kind: Any, items: list[Any], depth: int, has_names: bool) -> Any:
    TREE_DEPTH.check(depth)
    if kind in (list, tuple):
        if _JSON_VALUES.issuperset(map(type, items)):
            return kind(items)
        return kind([decode(item, depth, has_names=has_names) for item in items])
    keys, values = [], []
    for item in items:
        if type(item) not in (list, tuple) or len(item) != 2:
            raise ValueError(f"{item!r:.80} is not a key and a value")
        key, value = item
        keys.append(key if type(key) is str else decode(key, depth, has_names=False))
        values.append(decode(value, depth, has_names=has_names))
    try:
        if not {str, int}.issuperset(map(type, keys)) and not all(map(_is_first_version_key, keys)):
            check_hashes(keys)
        mapping = dict(zip(keys, values, strict=True))
    except TypeError as cause:
        raise ValueError(f"a key is of the wrong type ({cause})") from None
    if len(mapping) < len(keys):
        raise ValueError("a key is repeated")
    return mapping if kind is dict else kind(mapping)
