"""Read and write tensor checkpoints on any storage.

The names in `__all__` here, and in `fs`, `aio`, `cache`, `testing` and the modules of
`integrations`, are the public interface. Everything else is private.
"""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from tensorquay import _imports

with _imports.holding_off_forks():
    from tensorquay import _moved as _moved
    from tensorquay import fs
    from tensorquay.filesystems._core.caches import Stats
    from tensorquay.filesystems._core.control import (
        configure,
        flush_caches,
        register_filesystem,
        register_fsspec,
        schemes,
        stats,
        trace,
        unregister_filesystem,
    )
    from tensorquay.filesystems._core.tracing import TraceEvent
    from tensorquay.filesystems._files.random_access import RandomAccessFile, open_random_access
    from tensorquay.filesystems._files.streams import open
    from tensorquay.filesystems._files.writable import WritableFile, open_appendable, open_writable
    from tensorquay.plugin_api._errors import (
        AbortedError,
        AlreadyExistsError,
        CancelledError,
        Code,
        DataLossError,
        DeadlineExceededError,
        Error,
        FailedPreconditionError,
        InternalError,
        InvalidArgumentError,
        NotFoundError,
        OutOfRangeError,
        PermissionDeniedError,
        ResourceExhaustedError,
        UnauthenticatedError,
        UnavailableError,
        UnimplementedError,
        UnknownError,
    )
    from tensorquay.plugin_api._tables import (
        Capabilities,
        FileStat,
        FilesystemOps,
        PluginContext,
        PluginOps,
        RandomAccessFileOps,
        ReadOnlyMemoryRegionOps,
        WritableFileOps,
        WriteOptions,
    )
    from tensorquay.tensor_io._api.load import load
    from tensorquay.tensor_io._api.matching import MismatchWarning
    from tensorquay.tensor_io._ranks.coordinator import Coordinator
    from tensorquay.tensor_io._read.checkpoint import Checkpoint, open_checkpoint
    from tensorquay.tensor_io._read.handle import TensorHandle
    from tensorquay.tensor_io._state.leaves import PerRank, Shard

if _TYPE_CHECKING:
    from tensorquay import aio as aio
    from tensorquay import integrations as integrations
    from tensorquay.filesystems._files.region import ReadOnlyMemoryRegion, open_region
    from tensorquay.filesystems._folders.sync import SyncReport
    from tensorquay.tensor_io._api.save import save, save_async
    from tensorquay.tensor_io._run.manager import CheckpointManager
    from tensorquay.tensor_io._state.registered import register_type
    from tensorquay.tensor_io._tools.compare import Difference, diff
    from tensorquay.tensor_io._tools.convert import ConvertReport, convert
    from tensorquay.tensor_io._tools.sync import snapshot, sync
    from tensorquay.tensor_io._write.writer import CheckpointWriter

__version__ = "0.1.0"

__all__ = [
    "AbortedError",
    "AlreadyExistsError",
    "CancelledError",
    "Capabilities",
    "Checkpoint",
    "CheckpointManager",
    "CheckpointWriter",
    "Code",
    "ConvertReport",
    "Coordinator",
    "DataLossError",
    "DeadlineExceededError",
    "Difference",
    "Error",
    "FailedPreconditionError",
    "FileStat",
    "FilesystemOps",
    "InternalError",
    "InvalidArgumentError",
    "MismatchWarning",
    "NotFoundError",
    "OutOfRangeError",
    "PerRank",
    "PermissionDeniedError",
    "PluginContext",
    "PluginOps",
    "RandomAccessFile",
    "RandomAccessFileOps",
    "ReadOnlyMemoryRegion",
    "ReadOnlyMemoryRegionOps",
    "ResourceExhaustedError",
    "Shard",
    "Stats",
    "SyncReport",
    "TensorHandle",
    "TraceEvent",
    "UnauthenticatedError",
    "UnavailableError",
    "UnimplementedError",
    "UnknownError",
    "WritableFile",
    "WritableFileOps",
    "WriteOptions",
    "configure",
    "convert",
    "diff",
    "flush_caches",
    "fs",
    "load",
    "open",
    "open_appendable",
    "open_checkpoint",
    "open_random_access",
    "open_region",
    "open_writable",
    "register_filesystem",
    "register_fsspec",
    "register_type",
    "save",
    "save_async",
    "schemes",
    "snapshot",
    "stats",
    "sync",
    "trace",
    "unregister_filesystem",
]


# The import loads what a plain `load` needs. These names' modules are loaded on first use.
_LATE = {
    "CheckpointManager": "tensor_io._run.manager",
    "CheckpointWriter": "tensor_io._write.writer",
    "ConvertReport": "tensor_io._tools.convert",
    "Difference": "tensor_io._tools.compare",
    "ReadOnlyMemoryRegion": "filesystems._files.region",
    "SyncReport": "filesystems._folders.sync",
    "convert": "tensor_io._tools.convert",
    "diff": "tensor_io._tools.compare",
    "open_region": "filesystems._files.region",
    "register_type": "tensor_io._state.registered",
    "save": "tensor_io._api.save",
    "save_async": "tensor_io._api.save",
    "snapshot": "tensor_io._tools.sync",
    "sync": "tensor_io._tools.sync",
}


def __getattr__(name: str) -> _Any:
    if name in ("aio", "integrations"):
        return _importlib.import_module(f"{__name__}.{name}")
    if name in _LATE:
        module = _imports.import_part(f"{__name__}.{_LATE[name]}")
        return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_LATE})
