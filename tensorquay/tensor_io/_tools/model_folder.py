"""A model's folder as its library sees it: config, other small files, weights and components."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from typing import Any

from tensorquay._text import decode_text
from tensorquay.filesystems._core.runtime import Options
from tensorquay.filesystems._folders.checkpoint_names import is_read_by_a_load
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.limits import INDEX_BYTES

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
PIPELINE_INDEX, _MODULES = "model_index.json", "modules.json"
_CONFIGS = (CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX, _MODULES, "params.json")
_TEMPLATES = "additional_chat_templates"

TRANSFORMERS_WEIGHTS = "model.safetensors"
PEFT_WEIGHTS = "adapter_model.safetensors"
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"
LIBRARY_WEIGHTS = (
    *(TRANSFORMERS_WEIGHTS, f"{TRANSFORMERS_WEIGHTS}.index.json"),
    *(f"{DIFFUSERS_WEIGHTS}.index.json", DIFFUSERS_WEIGHTS, PEFT_WEIGHTS),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin"),
    *("diffusion_pytorch_model.bin.index.json", "diffusion_pytorch_model.bin"),
)
"""In the order in which the libraries look for them."""

# Only known kinds of file come along, so that weights in a format unknown to us never do.
_SIDE_FILE = re.compile(
    r".+\.(json|txt|md|jinja2?|py|ya?ml|model(\.v\w+)?|tiktoken|spm|bpe|codes|vocab|tokenizer)"
    r"|(licen[cs]e|notice|copying|readme)[^.]*",
    re.IGNORECASE,
)
_TRAINING_FILE = re.compile(
    r"(.*/)?[._].*|trainer_state\.json|zero_to_\w+\.py|events\.out\..*|.*\.(pkl|log|ot)"
)
# A source may be a working folder, and a result is often published.
_SECRET_FILE = re.compile(
    r"secret|credential|passw|service.?account|(api|access|private).?key"
    r"|(^|hf|hub|auth|access|api|github)[._-]?token\.",
    re.IGNORECASE,
)
_USUAL_FILES = (
    *_CONFIGS,
    *("generation_config.json", "scheduler_config.json", "chat_template.jinja"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.json"),
)
_UNSEEN = (errors.NotFoundError, errors.FailedPreconditionError, errors.PermissionDeniedError)


class ModelFolder:
    def __init__(self, location: Location, storage_options: Options) -> None:
        self.location, self.storage_options = location, storage_options
        self._children: dict[str, ModelFolder] = {}

    def child(self, name: str) -> "ModelFolder":
        """The same object each time, so that the subfolder is listed once."""
        folder = ModelFolder(self.location.child(name), self.storage_options)
        return self._children.setdefault(name, folder)

    @cached_property
    def _listing(self) -> dict[str, bool]:
        """Whether each name is a folder. Where listing is impossible, the usual names are tried."""
        if listing := Source(self.storage_options).listing_if_allowed(self.location):
            return {name: bool(stat and stat.is_directory) for name, stat in listing.items()}
        return dict.fromkeys(self._present((*_USUAL_FILES, *LIBRARY_WEIGHTS)), False)

    def _present(self, names: Sequence[str]) -> list[str]:
        backend = Source(self.storage_options).backend(self.location)
        found = backend.run_all([partial(self.has, name) for name in names])
        return [name for name, exists in zip(names, found, strict=True) if exists]

    def leftovers(self, written: Collection[str]) -> list[str]:
        """The files here that a library would read together with the `written` ones."""
        names = [name for name in _USUAL_FILES if name not in written]
        if TRANSFORMERS_WEIGHTS in written:  # Some loaders prefer the index to the one file.
            names.append(f"{TRANSFORMERS_WEIGHTS}.index.json")
        return self._present(names)

    @cached_property
    def files(self) -> list[str]:
        return sorted(name for name, is_folder in self._listing.items() if not is_folder)

    def has(self, name: str) -> bool:
        """Asks for one file, which is cheaper than a listing."""
        with suppress(*_UNSEEN):
            stat = Source(self.storage_options).stat(self.location.child(name))
            return stat is not None and not stat.is_directory
        return False

    @property
    def has_config(self) -> bool:
        return any(name in self.files for name in _CONFIGS)

    @property
    def weights(self) -> Location | None:
        """What its library would load. Variants such as fp16 count only if they are alone."""
        for name in LIBRARY_WEIGHTS:
            if name in self.files:
                return self.location.child(name)
        return self.location if any(map(is_read_by_a_load, self.files)) else None

    def side_files(self) -> tuple[list[str], list[str], list[str]]:
        """The paths to copy, those that are of no known kind, and those named like secrets."""
        paths = [*self.files]
        if _TEMPLATES in self._listing:
            paths += [f"{_TEMPLATES}/{name}" for name in self.child(_TEMPLATES).files]
        paths = [it for it in paths if not (is_read_by_a_load(it) or _TRAINING_FILE.fullmatch(it))]
        unknown = [path for path in paths if not _SIDE_FILE.fullmatch(path)]
        known = list(filter(_SIDE_FILE.fullmatch, paths))
        secrets = list(filter(_SECRET_FILE.search, known))
        return [path for path in known if not _SECRET_FILE.search(path)], unknown, secrets

    def components(self) -> dict[str, str]:
        """The subfolders of a diffusers pipeline or a sentence-transformers model, with classes."""
        found = {}
        if PIPELINE_INDEX in self.files:
            for name, kind in self.read_json(PIPELINE_INDEX, dict).items():
                if isinstance(kind, list) and len(kind) > 1 and kind[1] and name[:1] != "_":
                    found[name] = str(kind[1])
        elif _MODULES in self.files:
            for module in self.read_json(_MODULES, list):
                if isinstance(module, dict) and module.get("path"):
                    found[str(module["path"])] = str(module.get("type"))
        if outside := [name for name in found if not re.fullmatch(r"\w[\w.\- ]*", name)]:
            raise errors.DataLossError(
                f"the component {outside[0]!r:.200} is not a folder inside the model's",
                url=str(self.location),
            )
        return found

    def component_weights(self) -> dict[str, Location]:
        folders = {name: self.child(name) for name in self.components()}
        for folder in folders.values() if PIPELINE_INDEX in self.files else ():
            if not folder.files:
                problem = f"this component is missing, though {PIPELINE_INDEX} names it"
                raise errors.DataLossError(problem, url=str(folder.location))
        return {name: it.weights for name, it in folders.items() if it.weights is not None}

    def read_json(self, name: str, kind: type) -> Any:
        file = self.location.child(name)
        with closing(Source(self.storage_options)) as source:
            INDEX_BYTES.check(size := source.file(file).size, file)
            data = source.read(file, 0, size)
        try:
            value = json.loads(decode_text(data, "strict"))
        except (ValueError, RecursionError) as cause:
            raise errors.DataLossError(f"it is not valid JSON ({cause})", url=str(file)) from cause
        if not isinstance(value, kind):
            raise errors.DataLossError(f"it does not hold a {kind.__name__}", url=str(file))
        return value


def pipeline_at(location: Location, storage_options: Options) -> ModelFolder | None:
    """The diffusers pipeline that a URL names, by its folder or by its index."""
    if location.name == PIPELINE_INDEX:
        location = location.parent
    elif is_read_by_a_load(location.name):
        return None
    folder = ModelFolder(location, storage_options)
    with suppress(*errors.TRANSIENT):  # In an outage, a cached checkpoint can still be opened.
        return folder if folder.has(PIPELINE_INDEX) else None
    return None


def folder_around(checkpoint: Location, storage_options: Options) -> ModelFolder | None:
    """The folder that has a checkpoint's config, if any does."""
    folder = ModelFolder(checkpoint, storage_options)
    if ModelFolder(checkpoint.parent, storage_options).has(checkpoint.name) or not folder.files:
        folder = ModelFolder(checkpoint.parent, storage_options)  # It is a file, or a prefix.
    if folder.has_config:
        return folder
    # DeepSpeed and Trainer put the ranks' files one level down. Any other parent is unrelated.
    above = ModelFolder(folder.location.parent, storage_options)
    is_trainers = above.has("latest") or above.has("trainer_state.json")
    return above if is_trainers and above.has_config else None
