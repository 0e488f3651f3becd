"""JAX's value types, its typed keys, and the classes that are registered as its pytree nodes."""

import itertools
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from tensorquay.tensor_io._model.parts import Parts, class_name
from tensorquay.tensor_io._model.tree import Value, key_text
from tensorquay.tensor_io._model.value_types import UnavailableHereError, dtype_named, typed

_SCALAR_TYPE = type(jax.numpy.float32)
_KEY_IMPLS = ("threefry2x32", "rbg", "unsafe_rbg")


def to_value(value: Any) -> Value | None:
    if type(value) is _SCALAR_TYPE:
        return Value("jax.dtype", np.dtype(value).name)
    if type(value) is PartitionSpec:
        if value != PartitionSpec(*value):
            raise TypeError("a PartitionSpec with reduced or unreduced axes cannot be stored")
        return Value("jax.PartitionSpec", tuple(value))
    return None


def take_apart(node: Any) -> Parts | None:
    if isinstance(node, jax.Array | jax.ShapeDtypeStruct):
        return _key_parts(node) if jax.dtypes.issubdtype(node.dtype, jax.dtypes.prng_key) else None
    calls = itertools.count()
    children, structure = jax.tree_util.tree_flatten(node, lambda item: next(calls) > 0)
    if structure.node_data() is None:
        return None
    if any(child is node for child in children):
        raise TypeError("it contains itself")
    found, _ = jax.tree_util.tree_flatten_with_path(node, lambda item: item is not node)
    keys = [_key(path[0]) for path, _ in found]
    contents: Any = dict(zip(keys, children, strict=True))
    is_keyed = any(isinstance(path[0], jax.tree_util.DictKey) for path, _ in found)
    if len(contents) < len(keys) or (keys and not is_keyed and keys == list(range(len(keys)))):
        contents = children

    def make(new: Any, details: Any) -> Any:
        return structure.unflatten(new if type(contents) is list else [new[key] for key in keys])

    return Parts(class_name(type(node)), contents, make, is_fixed=True, has_static_part=True)


def _key(entry: Any) -> Any:
    names = (name for name in ("key", "name", "idx") if hasattr(entry, name))
    return next((getattr(entry, name) for name in names), str(entry))


def _key_parts(key: Any) -> Parts:
    """A typed key is its integers, and the name of the algorithm that uses them."""
    impls = []

    def unwrap(key: Any) -> Any:
        impls.append(jax.random.key_impl(key))
        return jax.random.key_data(key)

    if isinstance(key, jax.ShapeDtypeStruct):
        data = jax.eval_shape(unwrap, jax.ShapeDtypeStruct(key.shape, key.dtype))
        data = jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=key.sharding)
    elif isinstance(key, jax.core.Tracer) or key.is_deleted():
        raise TypeError("the key is traced or deleted, so it has no values")
    else:
        data = unwrap(key)
    impl = impls[0]
    name = repr(impl).split("'")[1]  # Older JAX gives an object, which shows its name only there.

    def make(data: Any, stored: Any) -> Any:
        return jax.random.wrap_key_data(data, impl=impl)

    def check(data: Any, stored: Any) -> str | None:
        return (
            None
            if stored in (None, name)
            else f"it is a {name} key, and the stored one {key_text(stored):.80}"
        )

    return Parts("jax.key", data, make, details=name, check=check, has_static_part=True)


def make(type_name: str, data: Any, details: Any) -> Any:
    if type_name == "jax.PartitionSpec":
        return PartitionSpec(*typed(data, tuple))  # type: ignore[no-untyped-call,unused-ignore]
    if type_name == "jax.dtype":
        name = dtype_named(data).name
        if type(kind := vars(jax.numpy).get(name)) is not _SCALAR_TYPE:
            raise UnavailableHereError(data)
        return kind
    if not isinstance(data, jax.Array | np.ndarray):
        raise ValueError("it holds no array")
    try:
        return jax.random.wrap_key_data(data, impl=typed(details, str))
    except ValueError:
        if details in _KEY_IMPLS:
            raise
        raise UnavailableHereError(data) from None
