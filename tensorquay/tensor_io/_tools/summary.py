"""What `inspect` shows of a checkpoint or a pipeline: tensors, groups of them, and totals."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

from tensorquay.filesystems._core.runtime import runtime
from tensorquay.plugin_api._location import Url
from tensorquay.tensor_io._model.index import Entry
from tensorquay.tensor_io._model.names import filter_names
from tensorquay.tensor_io._model.progress import Progress
from tensorquay.tensor_io._read.checkpoint import Checkpoint, open_checkpoint
from tensorquay.tensor_io._read.handle import TensorHandle
from tensorquay.tensor_io._tools.model_folder import pipeline_at
from tensorquay.tensor_io._tools.statistics import Statistics, statistics_of

_SEPARATOR = re.compile(r"[./]")


class _Tensor(NamedTuple):
    name: str
    handle: TensorHandle
    tied_to: str | None
    statistics: Statistics | None

    @property
    def dtype(self) -> str:
        return "string" if self.handle._entry.dtype.hasobject else self.handle._dtype_name


def summarize(
    url: Url,
    include: Collection[str],
    exclude: Collection[str],
    *,
    depth: int | None,
    progress: Progress | None,
    **options: Any,
) -> dict[str, Any]:
    """With `progress`, it reads the values too, for their statistics."""
    location = runtime.locate(url)
    pipeline = pipeline_at(location, None)
    classes = pipeline.components() if pipeline else {}
    places = pipeline.component_weights() if pipeline else {"": location}
    with ExitStack() as stack:
        parts = {
            name: stack.enter_context(open_checkpoint(place.url, **options))
            for name, place in places.items()
        }
        labels = [_label(part, name) for part, checkpoint in parts.items() for name in checkpoint]
        chosen = set(filter_names(dict.fromkeys(labels), include, exclude, location))
        by_part = {part: _tensors(part, it, chosen, progress) for part, it in parts.items()}
    tensors, has_stats = [it for part in by_part.values() for it in part], progress is not None
    readable = (it.handle._entry for it in tensors if it.handle._entry.problem is None)
    report = {
        "format": "diffusers pipeline" if pipeline else parts[""].format,
        "checksums": all(entry.is_checksummed for entry in readable),
        "metadata": {} if pipeline else parts[""].metadata,
        "tensors": [_described(tensor, has_stats) for tensor in tensors],
        "totals": _totals(tensors, has_stats),
    }
    if pipeline:
        report["components"] = [
            {"name": name, "class": kind, **_totals(by_part.get(name, []), has_stats)}
            for name, kind in classes.items()
        ]
    if depth is not None:
        groups: dict[str, list[_Tensor]] = {}
        for tensor in tensors:
            groups.setdefault(_start(tensor.name, depth), []).append(tensor)
        report["groups"] = [{"name": name, **_totals(it, has_stats)} for name, it in groups.items()]
    return report


def _label(component: str, name: str) -> str:
    return f"{component}/{name}" if component else name


def _start(name: str, depth: int) -> str:
    cuts = [found.start() for found in _SEPARATOR.finditer(name, 1)]
    return name[: cuts[depth - 1]] if depth <= len(cuts) else name


def _tensors(
    component: str, checkpoint: Checkpoint, chosen: set[str], progress: Progress | None
) -> list[_Tensor]:
    names = [name for name in checkpoint if _label(component, name) in chosen]
    statistics = {} if progress is None else statistics_of(checkpoint, names, progress)
    first_names: dict[Entry, str] = {}
    tensors = []
    for name in names:
        handle, label = checkpoint[name], _label(component, name)
        first = first_names.setdefault(handle._entry, label)
        tied_to = None if first == label else first
        tensors.append(_Tensor(label, handle, tied_to, statistics.get(name)))
    return tensors


def _described(tensor: _Tensor, has_stats: bool) -> dict[str, Any]:
    handle, row = tensor.handle, dict[str, Any](name=tensor.name)
    if (problem := handle._entry.problem) is not None:
        row |= dict.fromkeys(("dtype", "shape", "bytes", "tied_to")) | {"problem": str(problem)}
    else:
        row |= {"dtype": tensor.dtype, "shape": handle.shape, "bytes": handle.nbytes}
        row["tied_to"] = tensor.tied_to
    if has_stats:
        row["stats"] = tensor.statistics and tensor.statistics.as_dict()
    return row


def _totals(tensors: list[_Tensor], has_stats: bool) -> dict[str, Any]:
    """A tied tensor's elements count only under its first name."""
    stored = [it for it in tensors if it.handle._entry.problem is None and it.tied_to is None]
    totals = {
        "tensors": len(tensors),
        "elements": sum(math.prod(tensor.handle.shape) for tensor in stored),
        "bytes": sum(tensor.handle.nbytes for tensor in stored),
        "dtypes": Counter(tensor.dtype for tensor in stored),
    }
    if has_stats:
        return totals | {"stats": _merged(filter(None, (it.statistics for it in tensors)))}
    return totals


def _merged(parts: Iterable[Statistics]) -> dict[str, Any] | None:
    total, distinct = Statistics(), dict.fromkeys(parts)
    for part in distinct:
        total.merge(part)
    return total.as_dict() if distinct else None
