"""Adapters for other libraries. Each module is loaded on first use."""

import importlib as _importlib
from types import ModuleType as _ModuleType
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from tensorquay.integrations import fsspec as fsspec
    from tensorquay.integrations import gfile as gfile
    from tensorquay.integrations import jax as jax
    from tensorquay.integrations import torch as torch

_MODULES = ("fsspec", "gfile", "jax", "lightning", "torch", "transformers")


def __getattr__(name: str) -> _ModuleType:
    if name in _MODULES:
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
