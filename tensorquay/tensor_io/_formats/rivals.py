"""Refuses a save that would have a rival: a file that a load of its URL would take instead.

The load may be ours, or that of the library whose files are in the folder.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial

from tensorquay.filesystems._core.runtime import Options, runtime
from tensorquay.filesystems._folders.transfer import holds_files
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats import registry
from tensorquay.tensor_io._formats.folder.index import (
    INDEX_NAME,
    PIECES_INDEX_NAME,
    is_our_shard_name,
)
from tensorquay.tensor_io._formats.record import lazy
from tensorquay.tensor_io._formats.source import Source

# Each of these libraries loads a folder from such a file, and never looks for our index.
_LIBRARIES = {
    "adapter_model.safetensors": "peft",
    "adapter_model.bin": "peft",
    "diffusion_pytorch_model.safetensors": "diffusers",
    "diffusion_pytorch_model.safetensors.index.json": "diffusers",
    "diffusion_pytorch_model.bin": "diffusers",
    "diffusion_pytorch_model.bin.index.json": "diffusers",
    "pytorch_lora_weights.safetensors": "diffusers",
    "pytorch_lora_weights.bin": "diffusers",
    "open_clip_model.safetensors": "OpenCLIP",
    "open_clip_pytorch_model.bin": "OpenCLIP",
    "consolidated.safetensors": "mistral-inference",
    "consolidated.safetensors.index.json": "vLLM",
    "model.weights.h5": "Keras",
    "saved_model.pb": "TensorFlow",
    "saved_model.pbtxt": "TensorFlow",
    ".metadata": "torch.distributed.checkpoint",
    "_CHECKPOINT_METADATA": "Orbax",
}
_DIFFUSERS = re.compile(
    r"(diffusion_pytorch_model)(\.[^.]+)?\.(safetensors|bin)(\.index(\.[^.]+)?\.json)?"
)
_PICKLED_WEIGHTS = re.compile(r"(\w+)(\.[^.]+)?\.bin")
# A library that finds both in a folder takes the safetensors file, whose stem is on the right.
_PREFERRED_STEMS = {
    "pytorch_model": "model",
    "adapter_model": "adapter_model",
    "diffusion_pytorch_model": "diffusion_pytorch_model",
    "pytorch_lora_weights": "pytorch_lora_weights",
    "open_clip_pytorch_model": "open_clip_model",
}
_TENSORFLOW_STATE = "checkpoint"
_SENTENCE_MODULE = re.compile(r"[0-9]+_(?!Transformer\Z)[A-Z]\w*")
_CONFIG, _CONFIG_BYTES = "config.json", 1 << 20
# A policy that denies listing answers for a missing file as it does for a forbidden one.
_UNSEEN = (errors.NotFoundError, errors.FailedPreconditionError, errors.PermissionDeniedError)

_is_tensorflow_state = lazy("tensorflow.paths", "is_state_file")
_is_tensorflow_index = lazy("tensorflow.paths", "is_table")


def check_folder(index: Location, storage_options: Options) -> None:
    """For a folder that is about to get this index."""
    folder = index.parent
    if_file = errors.FailedPreconditionError(
        "is a file, and a name without a known suffix is saved as a folder; "
        "end the name in .safetensors, or pass format=",
        url=str(folder),
    )
    with closing(Source(storage_options)) as source:
        at = partial(_refuse_at, source, folder, if_file, own=index.name)
        source.backend(folder).run_all([at, partial(_refuse_prefix, source, folder)])


def check_prefix(prefix: Location, storage_options: Options) -> None:
    """For files whose names start with `prefix`. A load tries a file and a folder there first."""
    with closing(Source(storage_options)) as source:
        _refuse_at(source, prefix, _in_the_way(prefix, "a load"))


def check_file(file: Location, storage_options: Options) -> None:
    """For a single file. Only diffusers takes an index before the file of the same name."""
    if found := _DIFFUSERS.fullmatch(file.name):
        stem, variant = found[1], found[2] or ""
        names = {f"{stem}.safetensors.index{variant}.json", f"{file.name}.index.json"}
        with closing(Source(storage_options)) as source:
            for name in _existing(source, file.parent, sorted(names)):
                raise _in_the_way(file.sibling(name), "diffusers")


def warn_if_passed_over(file: Location, storage_options: Options) -> None:
    """For a PyTorch file. It is not refused, since many folders keep both formats on purpose."""
    found = _PICKLED_WEIGHTS.fullmatch(file.name)
    if found is None or (stem := _PREFERRED_STEMS.get(found[1])) is None:
        return
    variant = found[2] or ""
    names = [f"{stem}{variant}.safetensors", f"{stem}.safetensors.index{variant}.json"]
    names += [PIECES_INDEX_NAME] if file.name == "pytorch_model.bin" else []
    with closing(Source(storage_options)) as source:
        rivals = _existing(source, file.parent, names)
    if rivals:
        warnings.warn(
            f"{file}: a load of this folder will go on taking its weights from {rivals[0]}; "
            "remove that if they are older",
            stacklevel=2,
        )


def _refuse_at(source: Source, at: Location, if_file: errors.Error, own: str | None = None) -> None:
    """`own` names the index that the save replaces."""
    try:
        is_folder = source.backend(at).stat(at.path).is_directory
    except errors.NotFoundError:
        return
    except (errors.PermissionDeniedError, errors.UnimplementedError):
        is_folder = True  # It may be one, and its files may still be seen.
    if not is_folder:
        raise if_file
    _refuse_inside(source, at, own)


def _refuse_prefix(source: Source, folder: Location) -> None:
    """The folder would hide a TensorFlow checkpoint of its name, which TensorFlow goes on using."""
    is_bucket = not holds_files((source.backend(folder), folder.parent))
    index = folder.sibling(f"{folder.name}.index")
    if not is_bucket and _is_file(source, index) and _passes(_is_tensorflow_index, source, index):
        raise _in_the_way(index, "TensorFlow")


def _refuse_inside(source: Source, folder: Location, own: str | None) -> None:
    weights = [name for format in registry.FORMATS for name in format.weights_names]
    names = _names(source, folder, [*weights, *_LIBRARIES, _TENSORFLOW_STATE])
    for name in weights:
        if name in names and name != own and not _gives_way(source, folder.child(name), own):
            raise _in_the_way(folder.child(name), "a load")
    for name in names:
        if library := "diffusers" if _DIFFUSERS.fullmatch(name) else _LIBRARIES.get(name):
            raise _in_the_way(folder.child(name), library)
    state = folder.child(_TENSORFLOW_STATE)
    if _TENSORFLOW_STATE in names and _passes(_is_tensorflow_state, source, state):
        raise _in_the_way(state, "TensorFlow")
    others = [name for name in names if ".safetensors" in name and not is_our_shard_name(name)]
    for name in others if _CONFIG in names else ():
        if name != own and _passes(partial(_selects, name), source, folder.child(_CONFIG)):
            raise _in_the_way(folder.child(name), f"transformers, as {_CONFIG} tells it to,")


def _gives_way(source: Source, weights: Location, own: str | None) -> bool:
    """Transformers and we take a safetensors index before PyTorch's files."""
    if own != INDEX_NAME or not weights.name.startswith("pytorch_model."):
        return False
    # The modules of sentence-transformers, such as 2_Dense, read no index.
    folder = weights.parent
    is_module = _SENTENCE_MODULE.fullmatch(folder.name)
    return not (is_module and _is_file(source, folder.sibling("modules.json")))


def _selects(name: str, source: Source, config: Location) -> bool:
    text = source.read_start(config, _CONFIG_BYTES).decode(errors="replace")
    pattern = rf'"transformers_weights"\s*:\s*{re.escape(json.dumps(name))}'
    return re.search(pattern, text) is not None


def _names(source: Source, folder: Location, known: Sequence[str]) -> list[str]:
    """Lists a folder. Where that is not allowed, it asks for each of the `known` names."""
    backend = source.backend(folder)
    try:
        children = backend.unless_absent(backend.get_children, folder.path)
    except (errors.PermissionDeniedError, errors.UnimplementedError):
        return _existing(source, folder, known)
    return sorted(name for name, _ in children or ())


def _existing(source: Source, folder: Location, names: Sequence[str]) -> list[str]:
    probes = [partial(_is_file, source, folder.child(name)) for name in names]
    answers = source.backend(folder).run_all(probes)
    return [name for name, exists in zip(names, answers, strict=True) if exists]


def _is_file(source: Source, location: Location) -> bool:
    with suppress(*_UNSEEN):
        return (stat := source.stat(location)) is not None and not stat.is_directory
    return False


def _passes(test: Callable[[Source, Location], bool], source: Source, file: Location) -> bool:
    """Tests the content of a file whose name alone proves nothing, past the cache."""
    runtime.forget(source.backend(file), file.path)
    with suppress(*_UNSEEN):
        return test(source, file)
    return False


def _in_the_way(rival: Location, loader: str) -> errors.FailedPreconditionError:
    remedy = "remove it, or choose another place"
    if rival.name in _LIBRARIES and rival.name.endswith(".safetensors"):
        remedy = f"save to that file itself, {remedy}"
    return errors.FailedPreconditionError(
        f"{rival.name} is in the way: {loader} would go on taking the old weights from it, so "
        f"nothing was saved; {remedy}",
        url=str(rival),
    )
