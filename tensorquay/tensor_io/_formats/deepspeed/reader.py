"""Says where each weight of a ZeRO checkpoint lies in the flat partitions of its ranks.

Stages 1 and 2 lay a group's parameters end to end and give each rank a stretch of that. Stage 3
pads each parameter to a multiple of the number of ranks and gives each rank a stretch of each.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tensorquay.plugin_api._errors import DataLossError
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.deepspeed import DEEPSPEED, paths
from tensorquay.tensor_io._formats.deepspeed.flat import Joined, Run, gathered
from tensorquay.tensor_io._formats.deepspeed.ranks import OPTIMIZER, Ranks, mixed, model_marks
from tensorquay.tensor_io._formats.deepspeed.states import StatesFile, find, missing, widened
from tensorquay.tensor_io._formats.parsing import corrupt, listed, warn
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._model.index import CheckpointIndex, Entry, Shape, TensorRef
from tensorquay.tensor_io._model.limits import TENSOR_COUNT, ZERO_PARTS

_GROUPS, _STAGE3_GROUPS = "single_partition_of_fp32_groups", "fp32_flat_groups"
_PADDINGS, _FRAGMENTS = "param_alignment_paddings", "frozen_param_fragments"


def parse(source: Source, folder: Location, names: Sequence[str]) -> CheckpointIndex:
    ranks = Ranks(source, folder, names)
    first = ranks.optimizers[0]
    is_stage3 = find(first.state, OPTIMIZER, _STAGE3_GROUPS) is not None
    model = ranks.open(paths.RANK_MODEL_FILE.format(0) if is_stage3 else paths.MODEL_FILE)
    _require_plain_data_parallelism(model)
    _require_one_save(model, first)
    module = model.named(find(model.state, "module"), "module")
    groups = model.expect(find(model.state, "param_shapes"), list, "param_shapes")
    shapes = [model.shapes(group, "param_shapes") for group in groups]
    frozen = model.shapes(find(model.state, "frozen_param_shapes"), "frozen_param_shapes")
    TENSOR_COUNT.check(count := sum(map(len, (*shapes, frozen))), folder)

    entries = _buffers(model, module)
    if is_stage3:
        ZERO_PARTS.check(count * ranks.count, folder)
        ranks.require(paths.RANK_MODEL_FILE)
        weights = [*_frozen_stage3(ranks, model, frozen), *_trained_stage3(ranks, model, shapes)]
    else:
        held = model.named(find(model.state, _FRAGMENTS), _FRAGMENTS)
        weights = [model.whole(held.get(name), name, shape) for name, shape in frozen.items()]
        weights += _trained(ranks, model, shapes)
    for entry in weights:
        if entries.setdefault(entry.name, entry) is not entry:
            raise corrupt(model.location, f"it lists {listed([entry.name])} twice")
    _add_others(entries, model, module, is_stage3)
    TENSOR_COUNT.check(len(entries), folder)
    source.explain_missing = missing
    values = {key: find(model.state, key) for key in ("global_steps", "ds_version")}
    metadata = {key: str(value) for key, value in values.items() if type(value) in (int, str)}
    return CheckpointIndex(DEEPSPEED.name, entries, metadata)


def _require_plain_data_parallelism(model: StatesFile) -> None:
    """The names of the files tell as much, unless only some of them were copied or can be seen."""
    state, degrees = model.state, find(model.state, "checkpoint_parallel_dimensions")
    layouts = {
        paths.EXPERTS: find(state, "ds_autoep_layers") or find(state, "autoep_layers"),
        paths.PIPELINE: find(degrees, "pp_degree") not in (None, 1)
        or (isinstance(state, dict) and state.get("module", {}) is None),
        paths.TENSOR: (find(degrees, "tp_degree") or find(state, "mp_world_size")) not in (None, 1),
    }
    for layout, is_used in layouts.items():
        if is_used:
            raise paths.refusal(model.location, layout)


def _require_one_save(model: StatesFile, optimizer: StatesFile) -> None:
    versions = [find(file.state, "ds_version") for file in (model, optimizer)]
    if None not in versions and versions[0] != versions[1]:
        names = f"{model.location.name} and {optimizer.location.name}"
        raise mixed(model.location, f"{names} differ in DeepSpeed's version")


def _buffers(model: StatesFile, module: Any) -> dict[str, Entry]:
    names = model.expect(find(model.state, "buffer_names"), list, "buffer_names")
    buffers = {model.expect(name, str, "buffer_names") for name in names}
    return {
        name: widened(name, model.tensor(value, f"buffer {listed([name])}"))
        for name, value in module.items()
        if name in buffers
    }


def _add_others(entries: dict[str, Entry], model: StatesFile, module: Any, is_stage3: bool) -> None:
    """Adds shared parameters, and those that only the module holds, as stage 1's frozen ones."""
    shared = model.named(find(model.state, "shared_params"), "shared_params")
    stored = {k: model.tensor(v, "module") for k, v in module.items() if type(v) is TensorRef}
    if not is_stage3:  # There the module has only empty stand-ins for its parameters.
        firsts = {entry: entries[name] for name, entry in stored.items() if name in entries}
        for name, entry in stored.items():
            if name not in entries and name not in shared:
                entries[name] = firsts.setdefault(entry, replace(entry, name=name))
    for name, first in shared.items():
        if model.expect(first, str, "shared_params") in entries:
            entries[name] = entries[first]
    if absent := [name for name in stored if name not in entries]:
        problem = (
            f"no values were saved for these parameters, so they are left out: {listed(absent)}"
        )
        warn(model.location, problem, is_verified=True)


def _partitions(file: StatesFile, key: str) -> list[Entry]:
    values = file.expect(find(file.state, OPTIMIZER, key), list, "the fp32 partitions")
    partitions = [file.partition(value, "fp32 partitions") for value in values]
    if sum(entry.nbytes for entry in partitions) > file.size:
        raise corrupt(file.location, "the fp32 partitions overlap")
    return partitions


def _misfit(file: StatesFile, model: StatesFile) -> DataLossError:
    return DataLossError(
        f"the partitions do not fit the shapes in {model.location.name}: "
        "the files are of different saves, or damaged",
        url=str(file.location),
    )


def _of_one_dtype(partitions: Sequence[Entry], file: StatesFile) -> Entry:
    if len({entry.dtype for entry in partitions}) != 1:
        raise mixed(file.location, "the partitions differ in dtype")
    return partitions[0]


def _trained(ranks: Ranks, model: StatesFile, groups: list[dict[str, Shape]]) -> Iterator[Entry]:
    first, held = ranks.optimizers[0], [_partitions(it, _GROUPS) for it in ranks.optimizers]
    for file, partitions in zip(ranks.optimizers, held, strict=True):
        if len(partitions) != len(groups):
            raise _misfit(file, model)
    paddings = find(first.state, OPTIMIZER, _PADDINGS)
    if paddings is None:
        paddings = [[0] * len(shapes) for shapes in groups]
    if len(first.expect(paddings, list, _PADDINGS)) != len(groups):
        raise _misfit(first, model)
    for shapes, pads, *partitions in zip(groups, paddings, *held, strict=True):
        if not all(type(pad) is int and pad >= 0 for pad in first.expect(pads, list, _PADDINGS)):
            raise corrupt(first.location, "a parameter's padding is invalid")
        if len(pads) != len(shapes):
            raise _misfit(first, model)
        like, flat, at = _of_one_dtype(partitions, first), Joined(partitions), 0
        for (name, shape), pad in zip(shapes.items(), pads, strict=True):
            if at + (count := math.prod(shape)) > flat.size:
                raise _misfit(first, model)
            yield gathered(name, like, shape, flat.runs(at, count))
            at += count + pad
        # A group is padded to twice the number of ranks, and some of that padding may be saved.
        if -at // (2 * ranks.count) != -flat.size // (2 * ranks.count):
            raise _misfit(first, model)


def _stretches(flats: Sequence[Joined], at: int, count: int) -> Iterator[Run]:
    """The runs of a stage 3 parameter, without the padding that the last ranks have."""
    each = -(-count // len(flats))
    for flat in flats:
        yield from flat.runs(at, taken := min(each, count))
        count -= taken


def _trained_stage3(
    ranks: Ranks, model: StatesFile, groups: list[dict[str, Shape]]
) -> Iterator[Entry]:
    """The partitions are those of sub-groups, which follow the order of the parameters."""
    shapes = [pair for group in groups for pair in group.items()]
    sizes = [-(-math.prod(shape) // ranks.count) for _, shape in shapes]
    held = [_partitions(file, _STAGE3_GROUPS) for file in ranks.optimizers]
    flats, at = list(map(Joined, held)), 0
    for file, flat, partitions in zip(ranks.optimizers, flats, held, strict=True):
        if flat.size != sum(sizes) or not partitions:
            raise _misfit(file, model)
    like = _of_one_dtype([entry for partitions in held for entry in partitions], model)
    for (name, shape), size in zip(shapes, sizes, strict=True):
        yield gathered(name, like, shape, _stretches(flats, at, math.prod(shape)))
        at += size


def _frozen_stage3(ranks: Ranks, model: StatesFile, shapes: dict[str, Shape]) -> Iterator[Entry]:
    files = ranks.of_every_rank(paths.RANK_MODEL_FILE, model, model_marks) if shapes else []
    unclaimed = sum(file.size for file in files)
    for name, shape in shapes.items():
        count, what = math.prod(shape), f"fragments of {listed([name])}"
        fragments = [file.partition(find(file.state, _FRAGMENTS, name), what) for file in files]
        for file, fragment in zip(files, fragments, strict=True):
            if math.prod(fragment.shape) != -(-count // ranks.count):
                raise _misfit(file, model)
            if (unclaimed := unclaimed - fragment.nbytes) < 0:
                raise corrupt(file.location, "the fragments of frozen parameters overlap")
        like = _of_one_dtype(fragments, model)
        yield gathered(name, like, shape, Joined(fragments).runs(0, count))
