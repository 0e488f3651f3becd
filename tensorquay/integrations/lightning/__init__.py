"""Lightning: a plugin that keeps its checkpoints on any of our schemes."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

if _TYPE_CHECKING:
    from tensorquay.integrations.lightning._plugin import CheckpointIO

__all__ = ["CheckpointIO"]


def __getattr__(name: str) -> _Any:
    if name == "CheckpointIO":  # Its base class is Lightning's, which takes seconds to import.
        return _importlib.import_module(f"{__name__}._plugin").CheckpointIO
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
