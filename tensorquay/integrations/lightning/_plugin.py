"""Writes Lightning's own format, since `load_from_checkpoint` calls `torch.load` by itself."""

import copy
import importlib
import importlib.util
import pickle
import posixpath
import sys
from contextlib import suppress
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch

import tensorquay as tq
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.integrations.lightning._allowlist import Allowlist
from tensorquay.integrations.lightning._filesystems import (
    Remote,
    is_remote,
    serve_lightning,
    url_of,
)
from tensorquay.integrations.lightning._reading import checked_if_archive
from tensorquay.integrations.lightning._writing import resumable, save
from tensorquay.plugin_api._errors import missing_extra
from tensorquay.tensor_io._model.tree import Placeholder

# `pytorch_lightning` has a copy of the base class, and accepts no other.
_FABRICS = ("lightning.fabric", "lightning_fabric")
_HYPERPARAMETERS = (
    *("hyper_parameters", "hparams_type"),
    *("datamodule_hyper_parameters", "datamodule_hparams_type"),
)


def _bases() -> list[Any]:
    names = [name for name in _FABRICS if name in sys.modules]
    names = names or [it for it in _FABRICS if importlib.util.find_spec(it.partition(".")[0])][:1]
    if not names:
        raise missing_extra("CheckpointIO", "lightning", "lightning")
    return [importlib.import_module(f"{name}.plugins").CheckpointIO for name in names]


_Base: Any = _bases()[0]


class CheckpointIO(_Base):  # type: ignore[misc]
    """Saves each checkpoint whole or not at all, and checks it when it is loaded.

    Making one also gives our schemes to the calls that Lightning makes to fsspec in this process,
    and to each `ModelCheckpoint`, whether it is older or newer.
    """

    def __init__(self) -> None:
        for base in _bases():
            base.register(CheckpointIO)
        serve_lightning()
        self._inherited: set[str] = set()
        self._own_folders: set[str] = set()

    def __getstate__(self) -> tuple[dict[str, Any], bytes]:
        """Spawned ranks get what `configure` has set. No other pickle may hold its secrets."""
        settings = b""
        if get_spawning_popen() is not None:
            with suppress(pickle.PicklingError, AttributeError, TypeError):
                settings = pickle.dumps(runtime._overrides)
        return self.__dict__, settings

    def __setstate__(self, state: tuple[dict[str, Any], bytes]) -> None:
        attributes, settings = state
        if settings:
            runtime.configure(pickle.loads(settings))
        CheckpointIO.__init__(self)
        self.__dict__.update(attributes)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        self._own_folders.add(posixpath.dirname(str(path)))
        if isinstance(checkpoint, dict):
            checkpoint = copy.copy(checkpoint)
            for key in checkpoint.keys() & _HYPERPARAMETERS:
                checkpoint[key] = resumable(checkpoint[key])
        with Remote(**storage_options or {}).open(url_of(path), "wb") as file:
            save(checkpoint, file)

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        url, allowlist = url_of(path), Allowlist(skips_code=weights_only is not False)
        with checked_if_archive(tq.open(url, "rb"), url, allowlist) as file:
            checkpoint: dict[str, Any] = torch.load(
                file, map_location or "cpu", weights_only=weights_only, mmap=False
            )
        for key in _HYPERPARAMETERS if isinstance(checkpoint, dict) else ():
            if key in checkpoint:  # A resumed module has its own, and Lightning ignores these.
                checkpoint[key] = _with_placeholders(checkpoint[key], allowlist)
        if name := allowlist.unbuilt_in(checkpoint):
            raise tq.FailedPreconditionError(
                f"this checkpoint holds {name}, which only code can rebuild. If you trust the "
                "file, pass weights_only=False, or use torch.serialization.add_safe_globals",
                url=url,
            )
        self._inherited.update(_best_paths(checkpoint))
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        # A run that starts from another run's checkpoint rotates that run's best file away.
        # Lightning prevents this on a local disk only.
        is_foreign = self._own_folders and posixpath.dirname(str(path)) not in self._own_folders
        if is_foreign and path in self._inherited and is_remote(path):
            return
        with suppress(tq.NotFoundError):
            tq.fs.rmtree(url_of(path))  # Sharded strategies write a folder.


def _best_paths(checkpoint: Any) -> list[str]:
    callbacks = checkpoint.get("callbacks") if isinstance(checkpoint, dict) else None
    states = callbacks.values() if isinstance(callbacks, dict) else ()
    return [str(state.get("best_model_path")) for state in states if isinstance(state, dict)]


def _with_placeholders(values: Any, allowlist: Allowlist) -> Any:
    def replaced(value: Any) -> Any:
        return Placeholder(name) if (name := allowlist.unbuilt_in(value)) else value

    if type(values) is dict:
        return {key: replaced(value) for key, value in values.items()}
    return replaced(values)
