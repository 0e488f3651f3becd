"""Turns entries into the user's tensors: in a framework, on a device, cast, or mapped."""

from collections.abc import Iterable, Mapping
from operator import getitem
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensorquay._imports import deferred
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._errors import InvalidArgumentError
from tensorquay.tensor_io._formats.parsing import listed
from tensorquay.tensor_io._formats.source import Source
from tensorquay.tensor_io._frameworks import Placement, framework_for
from tensorquay.tensor_io._model import dtypes, stand_ins
from tensorquay.tensor_io._model.index import FRAMEWORKS, Entry
from tensorquay.tensor_io._model.outgoing import batches
from tensorquay.tensor_io._model.progress import Progress
from tensorquay.tensor_io._read.casts import Casts
from tensorquay.tensor_io._read.groups import Group
from tensorquay.tensor_io._read.planner import ReadPlan

if TYPE_CHECKING:
    from tensorquay.tensor_io._read.exchange import Exchange, Ranks
    from tensorquay.tensor_io._read.mapped import MappedFiles
else:
    Exchange = deferred("tensorquay.tensor_io._read.exchange", "Exchange")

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
            resolved = stand_ins.hidden_dtype(np.dtype(dtype))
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


class _Wanted(NamedTuple):
    group: Group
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
    mapped: "MappedFiles | None" = None,
    progress: Progress | None = None,
    ranks: "Ranks | None" = None,
    bulk: bool = False,
) -> dict[str, Any]:
    """The tensors named in `saved_kinds`. Names of one entry share their memory, if placed alike.

    A name's placement, which must have its entry's shape, takes the place of its saved kind and of
    `options`. Only where it has no device does `options.device` apply. Whatever `plan` already
    holds is read along with the tensors, and `casts` has the casts for that. With `ranks`, all of
    them make this call, and may share the reading.
    """
    source.check_sizes(f for name in saved_kinds for it in entries[name].pieces for f in it.files)
    plan, casts, placements = plan or ReadPlan(source), casts or Casts(), placements or {}
    warn_of_rank_parts(entries, saved_kinds)
    groups: dict[tuple[Any, ...], Group] = {}

    def table_for(kind: str, device: Any, box: Any, dtype: Any) -> dict[Entry, Any]:
        key = (framework := framework_for(kind)), device, box, dtype
        if key not in groups:
            cast = None if options.dtype is None else options.dtype_for
            device = options.device if device is None else device
            groups[key] = Group(framework, device, box, cast if dtype is None else lambda _: dtype)
        return groups[key].tensors.setdefault(kind, {})

    unplaced = saved_kinds.values()
    if placements:
        unplaced = {name: it for name, it in saved_kinds.items() if name not in placements}.values()
    by_kind = {kind: table_for(options.kind_for(kind), None, None, None) for kind in set(unplaced)}
    placed = {
        name: table_for(it.kind, it.device, it.box, it.dtype)
        for name, it in placements.items()
        if name in saved_kinds
    }
    tables = [placed[name] if name in placed else by_kind[it] for name, it in saved_kinds.items()]
    wanted = [entries[name] for name in saved_kinds]
    for table, entry in zip(tables, wanted, strict=True):
        table[entry] = None
    cast_names: dict[Entry, str] = {}
    for name in saved_kinds if placed or options.dtype is not None else ():
        cast_names.setdefault(entries[name], name)
        if options.dtype is not None and name not in placed:
            casts.note_if_quantized(name, entries[name])
    box_sizes = [size for group in groups.values() for size in group.find_boxes()]

    def read(plan: ReadPlan, batch: list[tuple[Group, Iterable[Entry]]]) -> None:
        for group, its_entries in batch:
            group.prepare(its_entries, plan, casts, cast_names, mapped)
        if box_sizes:
            plan.skip_other_ranks_rows(box_sizes)
        # Bypass the block cache for boxes: its blocks would hold other ranks' rows too.
        plan.run(progress, bulk=bulk or bool(box_sizes))
        for group in dict(batch):
            group.finish()

    at_once = [group for group in groups.values() if not group.framework.TAKES_WHOLE_ARRAYS]
    later = [
        _Wanted(group, entry, group.nbytes(entry))
        for group in groups.values()
        if group.framework.TAKES_WHOLE_ARRAYS
        for entry in group.entries()
    ]
    if later:  # In the order of the names, neighbours in a file share a batch and a request.
        order = {entry: at for at, entry in enumerate(wanted)}
        later.sort(key=lambda it: order[it.entry])
    exchange = ranks and Exchange(ranks, ((it.group, it.entry) for it in later))
    if progress and later:
        total = sum(it.nbytes(entry) for it in groups.values() for entry in it.entries())
        progress.expect(total - (exchange.spared_bytes() if exchange else 0))
    if exchange:
        shared = {(it.group, it.entry) for it in exchange.tensors}
        later = [it for it in later if (it.group, it.entry) not in shared]
    read(plan, [(group, group.entries()) for group in at_once])
    for batch in batches(later, runtime.settings.io.max_buffer_bytes):
        read(ReadPlan(source), [(it.group, [it.entry]) for it in batch])
    if exchange:
        exchange.run(source, progress, casts, cast_names)
    casts.warn()
    return dict(zip(saved_kinds, map(getitem, tables, wanted), strict=True))
