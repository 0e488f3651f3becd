"""Tells from their names which files make up a checkpoint, and which of them name the others."""

import re
from collections import Counter
from collections.abc import Collection

from tensorquay.plugin_api._location import Location

JSON_INDEX = re.compile(r".+\.index(\.[^.]+)?\.json", re.DOTALL)
BUNDLE_INDEX = re.compile(r".+\.index", re.DOTALL)
BUNDLE_DATA = re.compile(r"(.+)\.data-\d+-of-\d+", re.DOTALL)
# No two saves share such a name.
OUR_SHARD = re.compile(r"model-[0-9a-f]{16}(-[0-9]{5,})+\.safetensors")
# A run has such a folder for each step. The suffix is for a copy of a step that is being replaced.
STEP_FOLDER = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})(\.old)?")
# The steps of an incremental run keep their tensors in this folder beside them. A file's name has
# the step, attempt and rank that wrote it, and a number. The first release's `gc` knows none of it.
SHARED_FOLDER = "tensorquay-shared"
SHARED_FILE = re.compile(r"[0-9]{8,200}-[0-9a-f]{16}-[0-9]+-[0-9]+\.(?:base|patch)")
# A claim or a condemnation speaks for a process that works on this very folder, so no copy has it.
SHARED_NOTE = re.compile(rf"(?s:.*/)?{SHARED_FOLDER}/note-[0-9a-f]{{16}}\.(?:claim|condemned)")
STEP_INDEX = "tensorquay.index.json"

MANIFEST = "tensorquay.manifest.json"
# Each of these may name any file in or below its folder. They are listed in the order of writing.
FOLDER_INDEXES = (
    *(".metadata", "manifest.ocdbt", "_METADATA", "_CHECKPOINT_METADATA", "commit_success.txt"),
    *("saved_model.pb", "saved_model.pbtxt", "model_index.json", MANIFEST),
)
# These say which checkpoint of several is the latest, for TensorFlow, DeepSpeed and Megatron.
POINTERS = ("checkpoint", "latest", "latest_checkpointed_iteration.txt")
_LATE = (*FOLDER_INDEXES, *POINTERS)

_TENSOR_FILE = re.compile(
    r".*(\.(safetensors|bin|pt|pth|ckpt|distcp|h5|msgpack|gguf|np[yz])|-\d+-of-\d+(\.\w+)?)",
    re.DOTALL,
)
# What a load of a folder looks for, in order: in tensorquay and transformers, peft, and diffusers.
_LOOKUPS = (
    (
        *("model.safetensors", "model.safetensors.index.json", "tensorquay.index.json"),
        *("pytorch_model.bin", "pytorch_model.bin.index.json"),
        *("saved_model.pb", "saved_model.pbtxt", "checkpoint"),
    ),
    ("adapter_model.safetensors", "adapter_model.bin"),
    tuple(
        f"diffusion_pytorch_model.{suffix}"
        for suffix in ("safetensors.index.json", "safetensors", "bin.index.json", "bin")
    ),
)
_WEIGHTS_NAMES = frozenset(name for lookup in _LOOKUPS for name in lookup)


def is_index(name: str) -> bool:
    return name in _LATE or bool(JSON_INDEX.fullmatch(name) or BUNDLE_INDEX.fullmatch(name))


def marks_checkpoint(name: str) -> bool:
    """Whether a folder with a file of this name is a checkpoint."""
    return name in _WEIGHTS_NAMES or is_index(name)


def superseded_shards(names: Collection[str], written: Collection[str]) -> set[str]:
    """Our shards among these paths whose folder has received another index and its shards."""
    paths = [name.rpartition("/") for name in written]
    folders = {folder for folder, _, last in paths if JSON_INDEX.fullmatch(last)}
    folders &= {folder for folder, _, last in paths if _TENSOR_FILE.fullmatch(last)}
    candidates = ((name, *name.rpartition("/")) for name in names)
    return {name for name, at, _, last in candidates if at in folders and OUR_SHARD.fullmatch(last)}


def is_read_by_a_load(name: str) -> bool:
    """False for a log or a note, which may change without making a copy of the folder wrong."""
    return is_index(name) or bool(_TENSOR_FILE.fullmatch(name) or SHARED_FILE.fullmatch(name))


def is_written_once(name: str) -> bool:
    """Whether a file that has this name at both ends of a copy holds the same bytes."""
    return bool(OUR_SHARD.fullmatch(name) or SHARED_FILE.fullmatch(name))


def sending_order(file: Location) -> tuple[int, int, int]:
    """Sorts each file after all that it may name."""
    name = file.name
    if not is_index(name):
        return int(name in _WEIGHTS_NAMES), 0, 0
    return 2, -file.split_tail()[0].count("/"), _LATE.index(name) if name in _LATE else -1


def bundle_data(present: Collection[str]) -> dict[str, set[str]]:
    """The data files that each TensorFlow index needs, by the count in the names of those present.

    Failed saves may have left files of other counts, so the most complete set is taken.
    """
    found = (re.fullmatch(r"(.+)\.data-\d{5}-of-(\d{5})", name, re.DOTALL) for name in present)
    sets = Counter((match[1], int(match[2])) for match in found if match)
    counts = dict(sorted(sets, key=lambda it: (sets[it] - it[1], it)))  # The last of a stem wins.
    return {
        f"{stem}.index": {f"{stem}.data-{number:05}-of-{count:05}" for number in range(count)}
        for stem, count in counts.items()
    }


def first_weights(present: Collection[str]) -> str | None:
    """A file that makes a load take a folder before the TensorFlow prefix of the same name."""
    return next((name for name in _LOOKUPS[0] if name in present), None)


def in_the_way(arriving: Collection[str], present: Collection[str], *, whole: bool) -> str | None:
    """A file of a folder that a load would still take after `arriving` was put beside it.

    `whole` says that all of the source folder arrives, so that a load of the target is meant to
    give even a TensorFlow checkpoint that no `checkpoint` file names.
    """
    new_bundle = any(BUNDLE_INDEX.fullmatch(name) and name not in present for name in arriving)
    if _WEIGHTS_NAMES.isdisjoint(arriving) and not (whole and new_bundle):
        return None
    for lookup in _LOOKUPS:
        first = next((name for name in lookup if name in arriving or name in present), None)
        if first is not None and first not in arriving:
            return first
    return None
