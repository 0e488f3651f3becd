"""`with_files=`: lays a conversion's result out as transformers, peft or diffusers loads it."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from tensorquay import fs
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._files.writable import open_writable
from tensorquay.filesystems._folders.manifest_upkeep import keeping_manifests
from tensorquay.plugin_api._errors import DataLossError, InvalidArgumentError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.folder.commit import make_folder
from tensorquay.tensor_io._formats.safetensors.reader import FORMAT as SAFETENSORS
from tensorquay.tensor_io._model.stand_ins import name_of
from tensorquay.tensor_io._state.carried import first_few
from tensorquay.tensor_io._tools import model_folder as names
from tensorquay.tensor_io._tools.conversion import Conversion
from tensorquay.tensor_io._tools.inputs import Input
from tensorquay.tensor_io._tools.model_folder import ModelFolder
from tensorquay.tensor_io._write.target import Target

_DTYPE_KEYS = ("dtype", "torch_dtype")
_MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")
_TRAINING_STATE = re.compile(
    r"(?:model|app|state)/|(?:module|_orig_mod|state_dict|optim|optimizer|opt_state)[./]"
)
# A live peft model has the adapter's name in its keys, and peft's files do not.
_ADAPTER_NAME = re.compile(r"(\.lora_\w+)\.default(?=\.|\Z)")


class LibraryLayout:
    """One folder of the result: the files of `folder`, and the weights of `inputs` if any.

    Only transformers by itself gets our own shards. diffusers looks for another index, and fetches
    a component's shards from the Hub by the usual names.
    """

    def __init__(
        self,
        folder: ModelFolder,
        inputs: Sequence[Input],
        target: Target,
        dtype: np.dtype[Any] | None,
        *,
        is_one_file: bool,
        is_component: bool,
    ) -> None:
        self._folder, self._target, self._is_component = folder, target, is_component
        self._config: dict[str, Any] | None = None
        """The new config.json, if it differs from the source's."""
        self.files, unknown, secrets = folder.side_files()
        if names.PIPELINE_INDEX in folder.files:
            self.files.append(names.PIPELINE_INDEX)
        self.losses: list[str] = []
        self._note("these files are of no known kind, and stay", unknown)
        self._note("these files are named like secrets, and stay", secrets)
        self.conversion = self._plan(inputs, dtype, is_one_file) if inputs else None
        weights = [self.conversion.target.location.name] if self.conversion else []
        self._note(
            "the target already has these files, which may be loaded with the result; "
            "remove them if they are another model's",
            ModelFolder(target.location, target.storage_options).leftovers(self.files + weights),
        )

    def _note(self, what: str, files: list[str]) -> None:
        if files:
            self.losses.append(f"{what}: {first_few(files)}")

    def _plan(
        self, inputs: Sequence[Input], dtype: np.dtype[Any] | None, is_one_file: bool
    ) -> Conversion:
        folder, target = self._folder, self._target
        config = folder.read_json(names.CONFIG, dict) if names.CONFIG in folder.files else {}
        opened = {file.location for it in inputs for file in it.checkpoint._source.opened()}
        weights = self._weights_name(config, inputs, opened)
        if weights != names.PEFT_WEIGHTS and names.ADAPTER_CONFIG in self.files:
            self.files.remove(names.ADAPTER_CONFIG)  # transformers would look for its weights.
        for source in inputs:
            self._use_library_names(source, is_adapter=weights == names.PEFT_WEIGHTS)
        if is_one_file or self._is_component or weights != names.TRANSFORMERS_WEIGHTS:
            target = replace(target, location=target.location.child(weights), format=SAFETENSORS)

        def is_tied(name: str) -> bool:
            return name == "lm_head.weight" and config.get("tie_word_embeddings") is True

        conversion = Conversion(inputs, target, dtype, library_ties=is_tied)
        if not conversion.count:
            problem = "none of its tensors is chosen, so the result would not load"
            raise InvalidArgumentError(problem, url=str(inputs[0].checkpoint._location))
        self.losses += conversion.losses
        if not (target.is_folder or is_one_file or weights == names.PEFT_WEIGHTS):
            conversion.number_shards()

        new = {key: value for key, value in config.items() if key != "transformers_weights"}
        # The config already suits the weights that its library loads from this folder.
        are_its_own = any(folder.location.child(it) in opened for it in names.LIBRARY_WEIGHTS)
        commonest = max(conversion.floats, key=conversion.floats.__getitem__, default=None)
        if dtype is not None and dtype in conversion.floats:
            new = self._with_dtype(new, name_of(dtype))
            if "model_type" in new and name_of(dtype) in _MODEL_DTYPES:
                new |= {} if any(map(new.get, _DTYPE_KEYS)) else {"dtype": name_of(dtype)}
        elif commonest is not None and not are_its_own:
            new = self._with_dtype(new, name_of(commonest))
        self._config = None if new == config else new
        return conversion

    def _weights_name(
        self, config: dict[str, Any], inputs: Sequence[Input], opened: set[Location]
    ) -> str:
        if names.ADAPTER_CONFIG in self._folder.files and (
            not config
            or any(file.name.startswith("adapter_model.") for file in opened)
            or any(".lora_" in name for source in inputs for name in source.names.values())
        ):
            return names.PEFT_WEIGHTS
        is_diffusers = "_diffusers_version" in config or "_class_name" in config
        return names.DIFFUSERS_WEIGHTS if is_diffusers else names.TRANSFORMERS_WEIGHTS

    def _use_library_names(self, source: Input, *, is_adapter: bool) -> None:
        tops = (_TRAINING_STATE.match(name) for name in source.names.values())
        if not source.prefix and (found := list(dict.fromkeys(top[0] for top in tops if top))):
            self.losses.append(
                f"the names start with {first_few(found)}, as those of a training state do; "
                "if the model's own names do not, use --subtree or --rename"
            )
        for old, new in source.names.items():
            dotted = new.replace("/", ".")
            source.names[old] = _ADAPTER_NAME.sub(r"\1", dotted) if is_adapter else dotted

    def _with_dtype(self, config: dict[str, Any], dtype: str) -> Any:
        if dtype in _MODEL_DTYPES:
            try:
                return _retyped(config, dtype)
            except RecursionError:
                file = self._folder.location.child(names.CONFIG)
                raise DataLossError("it is nested too deeply", url=str(file)) from None
        if config:
            self.losses.append(f"no model is built in {dtype}, so {names.CONFIG} keeps its dtype")
        return config

    def copy_files(self) -> None:
        options = self._target.storage_options
        backend = runtime.backend(self._target.location.scheme, options)
        files = {path: _below(self._target.location, path) for path in self.files}
        for folder in {file.parent for file in files.values()}:
            make_folder(folder, options)
        with keeping_manifests([(backend, file) for file in files.values()]):
            runtime.workers.run_all([partial(self._copy, *item) for item in files.items()])

    def _copy(self, path: str, file: Location) -> None:
        options, origin = self._target.storage_options, _below(self._folder.location, path)
        if path == names.CONFIG and self._config is not None:
            with open_writable(file.url, storage_options=options) as writer:
                writer.append(json.dumps(self._config, indent=2).encode() + b"\n")
        elif origin != file:
            theirs = self._folder.storage_options
            fs.copy(origin.url, file.url, storage_options=theirs, target_options=options or {})


def _below(folder: Location, path: str) -> Location:
    return reduce(Location.child, path.split("/"), folder)


def _retyped(config: Any, dtype: str) -> Any:
    """Nested configs have a dtype each. That of a quantization is not the weights'."""
    if isinstance(config, list):
        return [_retyped(item, dtype) for item in config]
    if not isinstance(config, dict):
        return config
    new = {k: v if k == "quantization_config" else _retyped(v, dtype) for k, v in config.items()}
    for key in _DTYPE_KEYS:
        if str(new.get(key)).removeprefix("torch.") in _MODEL_DTYPES:
            new[key] = dtype
    return new
