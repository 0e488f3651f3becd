"""torch.distributed: a coordinator for `save` and `load`, and storage for its own checkpoints."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from tensorquay.integrations.torch._coordinator import coordinator

if _TYPE_CHECKING:
    from tensorquay.integrations.torch._reader import StorageReader
    from tensorquay.integrations.torch._writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter", "coordinator"]

_MODULES = {"StorageReader": "_reader", "StorageWriter": "_writer"}


def __getattr__(name: str) -> _Any:
    if name in _MODULES:  # torch.distributed.checkpoint takes seconds to import.
        return getattr(_importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
