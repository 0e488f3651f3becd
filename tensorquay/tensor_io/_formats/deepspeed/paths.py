"""Finds the files of one save, and refuses the layouts that their names give away."""

import re
from collections.abc import Sequence
from contextlib import suppress

from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.folder.index import shard_location
from tensorquay.tensor_io._formats.parsing import listed
from tensorquay.tensor_io._formats.record import lazy
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.index import CheckpointIndex

MODEL_FILE = "mp_rank_00_model_states.pt"
RANK_MODEL_FILE = "zero_pp_rank_{}_" + MODEL_FILE
OPTIMIZER_FILE = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
PREFIXES = ("", "bf16_", "fp16_")
EXPERTS, PIPELINE, TENSOR = "MoE experts", "pipeline parallelism", "tensor parallelism"
_UNIVERSAL = "the universal layout"

_LATEST, _LONGEST_TAG = "latest", 1024
_STATES = re.compile(r"(.*_)?mp_rank_\d+_(model|optim)_states\.pt")
_BESIDE_LATEST = re.compile(r"zero_to_fp32\.py|global_step\d+")
_REFUSED = {
    EXPERTS: r"(expp_rank|(layer_\d+_)?expert)_\d+_mp_rank_.*\.pt",
    PIPELINE: r"layer_\d+-model.*\.pt",
    TENSOR: r"(.*_)?mp_rank_0*[1-9]\d*_(model|optim)_states\.pt",
    _UNIVERSAL: "zero",
    "NVMe offload": "offloaded_tensors",
}
_ABSENT = (errors.NotFoundError, errors.FailedPreconditionError, errors.PermissionDeniedError)

_parse = lazy("deepspeed.reader", "parse")


def refusal(location: Location, layout: str) -> errors.UnimplementedError:
    return errors.UnimplementedError(
        f"this DeepSpeed checkpoint uses {layout}, which tensorquay does not consolidate: "
        "load it with DeepSpeed and save the model's weights from there",
        url=str(location),
        payload={"layout": layout},
    )


def can_list(source: Source, folder: Location) -> bool:
    return source.backend(folder).ops.filesystem.get_children is not None


def probe_path(source: Source, folder: Location) -> CheckpointIndex | None:
    """Only for backends without listings: elsewhere, any other weights in the folder go first."""
    if can_list(source, folder):
        return None
    return probe_names(source, folder, _names(source, folder, _LATEST), "*")


def probe_names(
    source: Source, folder: Location, names: Sequence[str], pattern: str
) -> CheckpointIndex | None:
    """Takes the folder of a tag, or the one above it."""
    if pattern != "*":
        return None
    if not any(map(_STATES.fullmatch, names)):
        if (tag := _follow_latest(source, folder, names)) is None:
            return None
        folder, names = tag
    for layout, mark in _REFUSED.items():
        is_marked = any(re.fullmatch(mark, name) for name in names)
        # A conversion to the universal layout may have been put beside the ranks' files.
        if is_marked and not (layout == _UNIVERSAL and _has_optimizer(names)):
            raise refusal(folder, layout)
    index: CheckpointIndex = _parse(source, folder, names)
    return index


def _has_optimizer(names: Sequence[str]) -> bool:
    return any(name.endswith("_optim_states.pt") for name in names)


def _names(source: Source, folder: Location, *others: str) -> list[str]:
    """Lists a folder. On a backend without listings, it asks for the first rank's files."""
    if can_list(source, folder):
        return source.names(folder)
    found = []
    for name in (*others, *(prefix + OPTIMIZER_FILE.format(0) for prefix in PREFIXES)):
        with suppress(*_ABSENT):
            if name == _LATEST or source.read_start(folder.child(name), 2) in (b"PK", b"\x80\x02"):
                source.file(folder.child(name))
                found.append(name)
    return found


def _follow_latest(
    source: Source, folder: Location, names: Sequence[str]
) -> tuple[Location, list[str]] | None:
    """Other tools write a `latest` too, so a bad one is an error only beside DeepSpeed's names."""
    marks = sorted(filter(_BESIDE_LATEST.fullmatch, names))
    latest, text = folder.child(_LATEST), None
    if _LATEST in names:
        with suppress(errors.FailedPreconditionError, errors.NotFoundError):  # It is a folder.
            text = source.read_start(latest, _LONGEST_TAG).decode(errors="replace").strip()
    if text is None:
        if "latest_universal" in names:
            raise refusal(folder, _UNIVERSAL)
        return None
    if 0 < len(text.encode()) < 256 and text.isprintable():
        with suppress(errors.DataLossError):
            tag = shard_location(latest, text.rstrip("/"))
            if any(map(_STATES.fullmatch, inside := _names(source, tag))):
                return tag, inside
    if marks or _BESIDE_LATEST.fullmatch(text):
        # A training script would take a NotFoundError for "start from scratch".
        raise errors.DataLossError(
            f"it names the tag {listed([text])}, and no such folder beside it holds a DeepSpeed "
            "checkpoint; open the folder of a tag instead",
            url=str(latest),
        )
    return None
