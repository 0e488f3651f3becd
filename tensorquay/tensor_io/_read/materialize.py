"""Turns entries into the user's tensors: in a framework, on a device, cast, or mapped."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tensorquay.filesystems._core.runtime import runtime
from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._errors import InvalidArgumentError, ResourceExhaustedError
from tensorquay.tensor_io._formats.parsing import listed
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._frameworks import Placement, Ranges, framework_for
from tensorquay.tensor_io._model import dtypes
from tensorquay.tensor_io._model.index import FRAMEWORKS, Entry
from tensorquay.tensor_io._model.outgoing import batches
from tensorquay.tensor_io._model.progress import Progress
from tensorquay.tensor_io._read.casts import Casts
from tensorquay.tensor_io._read.mapped import MappedFiles
from tensorquay.tensor_io._read.planner import ReadPlan

_DTYPE_NICKNAMES = {
    "half": "float16",
    "fp16": "float16",
    "f16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "f32": "float32",
    "double": "float64",
    "fp64": "float64",
    "f64": "float64",
}


def floating_dtype(dtype: Any) -> np.dtype[Any]:
    """Takes a name, or a dtype of NumPy, torch or JAX."""
    name = str(dtype).strip().lower().removeprefix("torch.")
    resolved = dtypes.BY_NAME.get(_DTYPE_NICKNAMES.get(name, name))
    if resolved is None and not isinstance(dtype, str):
        try:
            resolved = np.dtype(dtype)
        except TypeError:
            resolved = None
    if resolved is None or not dtypes.is_floating(resolved):
        raise InvalidArgumentError(
            f"dtype must be a floating type such as 'float32' or 'bfloat16', not {dtype!r}"
        )
    return resolved


class LoadOptions:
    """The checked `framework`, `device` and `dtype` options."""

    def __init__(self, framework: str | None = None, device: Any = None, dtype: Any = None) -> None:
        if framework not in (None, *FRAMEWORKS):
            raise InvalidArgumentError(f"framework must be one of {FRAMEWORKS}, not {framework!r}")
        self.framework = framework
        self.device = device
        self.dtype = None if dtype is None else floating_dtype(dtype)

    def kind_for(self, saved: str) -> str:
        return (
            saved if self.framework is None or saved.startswith(self.framework) else self.framework
        )

    def dtype_for(self, entry: Entry) -> np.dtype[Any]:
        if self.dtype is not None and dtypes.is_floating(entry.dtype):
            return self.dtype
        return entry.dtype

    def check_device_is_usable(self, saved_kinds: Iterable[str]) -> None:
        if self.device is None or str(self.device) == "cpu":
            return
        if {self.kind_for(kind) for kind in saved_kinds} == {"numpy"}:
            raise InvalidArgumentError(
                f"NumPy arrays cannot go to the device {self.device!r}; "
                "pass framework='torch' or framework='jax' too"
            )


def warn_of_rank_parts(entries: Mapping[str, Entry], names: Iterable[str]) -> None:
    if parts := [name for name in names if entries[name].is_rank_part]:
        warnings.warn(
            f"each of {listed(parts)} is only one rank's part of a DTensor or ShardedTensor; "
            "the other parts are in the other ranks' files",
            stacklevel=4,
        )


class _Group:
    """Tensors of one framework that go to one place, with one dtype, in whatever kinds."""

    def __init__(self, framework: str, device: Any, box: Ranges | None) -> None:
        self.framework = framework_for(framework)
        self.device = self.framework.resolve_device(device)
        self.box = box
        self.dtypes: dict[Entry, np.dtype[Any]] = {}
        self.filled: dict[Entry, Any] = {}
        """One destination for all kinds, so that a parameter and a tensor can share memory."""
        self.parts: dict[Entry, _Part] = {}
        self.tensors: dict[str, dict[Entry, Any]] = {}
        """By kind."""

    def want(self, entry: Entry, dtype: np.dtype[Any], kind: str) -> dict[Entry, Any]:
        """Gives the table in which the tensor will be."""
        self.dtypes[entry] = dtype
        if self.box is not None or self.device is not None:
            shape = entry.shape if self.box is None else tuple(map(len, self.box))
            part = replace(entry, shape=shape, dtype=dtype)
            boxes = self.framework.local_boxes(part, self.device)
            if boxes is not None or self.box is not None:
                self.parts[entry] = _Part(part, boxes)
        table = self.tensors.get(kind) or self.tensors.setdefault(kind, {})
        table[entry] = None
        return table

    def nbytes(self, entry: Entry) -> int:
        part = self.parts.get(entry)
        return entry.nbytes if part is None else sum(part.counts) * entry.dtype.itemsize

    def finish(self, entries: Iterable[Entry]) -> None:
        framework, device, parts = self.framework, self.device, self.parts
        for entry in entries:
            filled, part = self.filled.pop(entry), parts.get(entry)
            for kind, table in self.tensors.items():
                if entry not in table:
                    continue
                if part is None:
                    table[entry] = framework.finish(entry, filled, kind, device)
                elif part.divided is None:
                    table[entry] = framework.finish(part.entry, *filled.values(), kind, device)
                else:
                    table[entry] = framework.join(part.entry, filled, kind, device)


class _Part(NamedTuple):
    """A tensor of which this process reads only some boxes."""

    entry: Entry
    """With the shape and the dtype of the result."""
    divided: list[Ranges] | None
    """The boxes of the result that this process holds, or None if it holds all of it."""

    @property
    def boxes(self) -> list[Ranges]:
        return [tuple(map(range, self.entry.shape))] if self.divided is None else self.divided

    @property
    def counts(self) -> list[int]:
        return [math.prod(map(len, box)) for box in self.boxes]


class _Wanted(NamedTuple):
    group: _Group
    entry: Entry
    nbytes: int


def materialize(
    source: Source,
    entries: Mapping[str, Entry],
    saved_kinds: Mapping[str, str],
    options: LoadOptions,
    *,
    placements: Mapping[str, Placement] | None = None,
    plan: ReadPlan | None = None,
    casts: Casts | None = None,
    mapped: MappedFiles | None = None,
    progress: Progress | None = None,
    bulk: bool = False,
) -> dict[str, Any]:
    """The tensors named in `saved_kinds`. Names of one entry share their memory, if placed alike.

    A name's placement, which must have its entry's shape, takes the place of its saved kind and of
    `options`. Only where it has no device does `options.device` apply. Whatever `plan` already
    holds is read along with the tensors, and `casts` has the casts for that.
    """
    source.check_sizes(piece.file for name in saved_kinds for piece in entries[name].pieces)
    plan, casts, placements = plan or ReadPlan(source), casts or Casts(), placements or {}
    warn_of_rank_parts(entries, saved_kinds)
    groups: dict[tuple[Any, ...], _Group] = {}

    def group_for(kind: str, device: Any = None, box: Any = None, dtype: Any = None) -> _Group:
        key = (framework := kind.partition(".")[0]), device, box, dtype
        if key not in groups:
            groups[key] = _Group(framework, options.device if device is None else device, box)
        return groups[key]

    kinds = {saved: options.kind_for(saved) for saved in set(saved_kinds.values())}
    unplaced: dict[str, _Group] = {}
    cast_names: dict[Entry, str] = {}
    tables = []
    for name, saved in saved_kinds.items():
        entry = entries[name]
        if (placed := placements.get(name)) is not None:
            kind, dtype = placed.kind, placed.dtype
            group = group_for(kind, placed.device, placed.box, dtype)
        else:
            kind, dtype = kinds[saved], entry.dtype
            group = unplaced.get(kind) or unplaced.setdefault(kind, group_for(kind))
            if options.dtype is not None:
                dtype = options.dtype_for(entry)
                casts.note_if_quantized(name, entry)
        if dtype is not entry.dtype:
            cast_names.setdefault(entry, name)
        tables.append(group.want(entry, dtype, kind))

    def allocate(group: _Group, entry: Entry, dtype: np.dtype[Any]) -> Any:
        try:
            return group.framework.allocate(entry, dtype, group.device)
        except MemoryError as cause:
            raise ResourceExhaustedError(
                f"no memory for tensor {entry.name!r}; read slices, or use iter_tensors"
            ) from cause

    def prepare(group: _Group, entry: Entry, plan: ReadPlan) -> Any:
        dtype, name = group.dtypes[entry], cast_names.get(entry, "")
        if (part := group.parts.get(entry)) is None:
            view = mapped.view(entry, dtype, plan) if mapped and group.device is None else None
            if view is not None:
                return view
            made = allocate(group, entry, dtype)
            plan.add(entry, casts.into(name, entry, made, dtype) if cast_names else made)
            return made
        boxes = {}
        for box in part.boxes:
            boxes[box] = made = allocate(group, replace(entry, shape=tuple(map(len, box))), dtype)
            if group.box is not None:
                box = tuple(of[it.start : it.stop] for it, of in zip(box, group.box, strict=True))
            plan.add(entry, casts.into(name, entry, made, dtype), box)
        return boxes

    box_sizes = [
        count * entry.dtype.itemsize
        for group in groups.values()
        for entry, part in group.parts.items()
        for count in part.counts
    ]

    def run(plan: ReadPlan) -> None:
        if box_sizes:
            plan.skip_other_ranks_rows(box_sizes)
        # Bypass the block cache for boxes: its blocks would hold other ranks' rows too.
        plan.run(progress, bulk=bulk or bool(box_sizes))

    at_once = [group for group in groups.values() if not group.framework.TAKES_WHOLE_ARRAYS]
    later = [
        _Wanted(group, entry, group.nbytes(entry))
        for group in groups.values()
        if group.framework.TAKES_WHOLE_ARRAYS
        for entry in group.dtypes
    ]
    for group in at_once:
        group.filled = {entry: prepare(group, entry, plan) for entry in group.dtypes}
    if progress and later:
        progress.expect(sum(it.nbytes(entry) for it in groups.values() for entry in it.dtypes))
    run(plan)
    for group in at_once:
        group.finish(group.dtypes)
    # In the order of the names, so that neighbours in a file stay in one batch and one request.
    order = {entries[name]: at for at, name in enumerate(saved_kinds if later else ())}
    later.sort(key=lambda wanted: order[wanted.entry])
    for batch in batches(later, runtime.settings.io.max_buffer_bytes):
        plan = ReadPlan(source)
        for group, entry, _ in batch:
            group.filled[entry] = prepare(group, entry, plan)
        run(plan)
        for group, entry, _ in batch:
            group.finish([entry])
    casts.warn()
    return {name: table[entries[name]] for name, table in zip(saved_kinds, tables, strict=True)}
