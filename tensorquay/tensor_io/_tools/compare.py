"""`tq.diff`: finds what differs between two checkpoints, in bounded memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorquay.filesystems._core.runtime import Options, runtime
from tensorquay.plugin_api import _warnings as warnings
from tensorquay.plugin_api._errors import InvalidArgumentError
from tensorquay.plugin_api._location import LOCAL, Url
from tensorquay.tensor_io._formats.parsing import listed
from tensorquay.tensor_io._model.index import Array
from tensorquay.tensor_io._model.names import Names, choose_names
from tensorquay.tensor_io._model.outgoing import OutgoingTensor, boxes, raw_bytes
from tensorquay.tensor_io._model.progress import Progress, ProgressOption, reporting
from tensorquay.tensor_io._model.stand_ins import real
from tensorquay.tensor_io._model.tree import Placeholder
from tensorquay.tensor_io._read.checkpoint import Checkpoint, open_checkpoint
from tensorquay.tensor_io._tools.statistics import ELEMENTS_AT_ONCE, Norm, is_numeric
from tensorquay.tensor_io._tools.structure import Node, exact_text, nodes_by_name, shown

_ONLY = ("only_first", "only_second")


class Difference(NamedTuple):
    """`kind` is only_first, only_second, dtype, shape, elements, value, container or key."""

    name: str
    kind: str
    details: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """Elements agree if `|a - b| <= absolute + relative * |b|`, or if both are NaN."""

    absolute: float = 0.0
    relative: float = 0.0
    any_dtype: bool = False
    is_ranked: bool = False
    """Whether relative changes are wanted, which cost a pass over equal elements too."""


def diff(
    first: Url,
    second: Url,
    *,
    names: Names = None,
    exclude: Names = None,
    atol: float = 0,
    rtol: float = 0,
    ignore_dtype: bool = False,
    top: int | None = None,
    dequantize: bool = False,
    verify: bool | None = None,
    progress: ProgressOption = None,
    storage_options: Options = None,
) -> list[Difference]:
    """Compares two checkpoints in any formats, in bounded memory. The list is empty if they agree.

    Elements agree if `|a - b| <= atol + rtol * |b|`, or if both are NaN.

    Args:
        names: Names or glob patterns of what to compare. By default, everything.
        ignore_dtype: Compares the values of tensors whatever their dtypes.
        top: Of the tensors whose elements differ, gives only this many, by falling relative change:
            the norm of `second - first` over that of `first`. Other differences come before them.
        storage_options: For each side that is not local.
    """
    for name, value in (("atol", atol), ("rtol", rtol)):
        if not (isinstance(value, int | float | np.floating | np.integer) and value >= 0):
            raise InvalidArgumentError(f"{name} must be a number of at least 0, not {value!r}")
    if top is not None and (type(top) is not int or top < 1):
        raise InvalidArgumentError(f"top must be a whole number of at least 1, not {top!r}")
    tolerance = Tolerance(
        absolute=atol, relative=rtol, any_dtype=ignore_dtype, is_ranked=top is not None
    )

    def opened(url: Url) -> Checkpoint:
        options = None if runtime.locate(url).scheme == LOCAL else storage_options
        return open_checkpoint(url, verify=verify, dequantize=dequantize, storage_options=options)

    with opened(first) as left, opened(second) as right, reporting(progress, "diff") as meter:
        found = list(_differences(left, right, tolerance, names, exclude, meter))
    if top is None:
        return found
    changed = sorted((it for it in found if it.kind == "elements"), key=_rank, reverse=True)
    return [it for it in found if it.kind != "elements"] + changed[:top]


def _rank(difference: Difference) -> float:
    """A new NaN is the largest change of all. What has no numbers comes last."""
    relative: float | None = difference.details["relative"]
    return -1 if relative is None else math.inf if math.isnan(relative) else relative


def _differences(
    first: Checkpoint,
    second: Checkpoint,
    tolerance: Tolerance,
    include: Names,
    exclude: Names,
    progress: Progress,
) -> Iterator[Difference]:
    sides = first, second
    nodes = nodes_by_name(first._index, second._index), nodes_by_name(second._index, first._index)
    # A container that has items is named only if it differs itself, since its items are named.
    every = dict.fromkeys([*first, *second])
    for name in {**nodes[0], **nodes[1]}:
        pair = [side[name] for side in nodes if name in side]
        if not all(node.has_children for node in pair) or _restructured(name, pair):
            every[name] = None
    comparable, opaque = [], []
    wanted = set(choose_names(every, include, first._location))
    wanted -= set(choose_names(every, () if exclude is None else exclude, first._location))
    for name in filter(wanted.__contains__, every):
        for checkpoint in sides:
            if name in checkpoint:
                checkpoint._index.entries[name].require_readable()
        pair = [side[name] for side in nodes if name in side]
        yield from _restructured(name, pair)
        if name in first and name in second:
            left, right = first[name], second[name]
            is_packed = left._entry.packing or right._entry.packing
            is_retyped = left._dtype_name != right._dtype_name
            if is_retyped and (is_packed or not tolerance.any_dtype):
                yield _changed(name, "dtype", left._dtype_name, right._dtype_name)
            if left.shape != right.shape:
                yield _changed(name, "shape", left.shape, right.shape)
            elif not (is_retyped and is_packed):
                comparable.append(name)
        elif len(pair) < 2 or name in first or name in second:
            for kind, checkpoint, side in zip(_ONLY, sides, nodes, strict=True):
                if name in checkpoint or name in side:
                    yield Difference(name, kind, {})
        elif not any(node.container for node in pair):
            if exact_text(pair[0].value) != exact_text(pair[1].value):
                yield _changed(name, "value", *(f"{shown(node.value):.80}" for node in pair))
            elif type(pair[0].value) is Placeholder:
                opaque.append(name)
    if opaque:
        problem = f"only the classes and tensors of these objects are compared: {listed(opaque)}"
        warnings.warn(problem, stacklevel=2)

    progress.expect(sum(first[name].nbytes for name in comparable))
    for ours, theirs in zip(first._outgoing(comparable), second._outgoing(comparable), strict=True):
        if details := _compare_elements(ours, theirs, tolerance):
            yield Difference(ours.name, "elements", details)
        progress.advance(ours.nbytes)


def _changed(name: str, kind: str, first: Any, second: Any) -> Difference:
    return Difference(name, kind, {"first": first, "second": second})


def _restructured(name: str, pair: list[Node]) -> list[Difference]:
    """How two nodes of one name differ, apart from what they hold."""
    if len(pair) < 2:
        return []
    found, (first, second) = [], pair
    if first.key != second.key:
        found.append(_changed(name, "key", f"{first.key:.80}", f"{second.key:.80}"))
    if first.container != second.container:
        found.append(_changed(name, "container", *(node.container or "none" for node in pair)))
    return found


def _compare_elements(
    first: OutgoingTensor, second: OutgoingTensor, tolerance: Tolerance
) -> dict[str, Any] | None:
    count, total, largest = 0, 0, None
    has_numbers = not first.packing and is_numeric(first.dtype) and is_numeric(second.dtype)
    base, change = Norm(), Norm()
    itemsize = max(first.dtype.itemsize, second.dtype.itemsize, 1)
    for box in boxes(first.shape, itemsize, max(first.staging_bytes, second.staging_bytes)):
        left, right = first.read(box).reshape(-1), second.read(box).reshape(-1)
        total += left.size
        for at in range(0, left.size, ELEMENTS_AT_ONCE):
            sides = left[at : at + ELEMENTS_AT_ONCE], right[at : at + ELEMENTS_AT_ONCE]
            if has_numbers and tolerance.is_ranked:
                base.add(sides[0], only_finite=True)
            if _have_same_bits(*sides):
                continue
            sides = real(sides[0]), real(sides[1])
            if not has_numbers:
                count += _count_unequal(*sides)
                continue
            gaps, is_allowed = _gaps(*sides, tolerance)
            if tolerance.is_ranked:
                change.add(gaps)
            if (gaps := gaps[~is_allowed]).size:
                count += gaps.size
                largest = float(np.max(gaps, initial=largest or 0))
    details: dict[str, Any] = {"count": count, "of": total, "largest": largest}
    if tolerance.is_ranked:
        details["relative"] = change.over(base) if has_numbers else None
    return details if count else None


def _have_same_bits(left: Array, right: Array) -> bool:
    if left.dtype != right.dtype or left.dtype.hasobject:
        return False
    return np.array_equal(raw_bytes(left), raw_bytes(right))


def _count_unequal(left: Array, right: Array) -> int:
    if left.dtype == right.dtype and not left.dtype.hasobject:
        # Compare the bytes, or a record that holds a NaN would differ from itself.
        left, right = (side.view(f"V{side.itemsize}") for side in (left, right))
        return int(np.count_nonzero(left != right))
    return sum(a != b for a, b in zip(left.tolist(), right.tolist(), strict=True))


def _gaps(left: Array, right: Array, tolerance: Tolerance) -> tuple[Array, Array]:
    """The absolute differences of the unequal elements, and which are within the tolerance."""
    kinds = {left.dtype.kind, right.dtype.kind}
    is_complex = any("complex" in side.dtype.name for side in (left, right))
    exact: Any = np.complex128 if is_complex else np.float64
    if any(side.dtype.kind in "iu" and side.itemsize == 8 for side in (left, right)):
        exact = object if kinds <= set("biu") else exact  # float64 would blur large integers.
    with np.errstate(all="ignore"):
        left, right = left.astype(exact), right.astype(exact)
        unequal = (left != right) & ((left == left) | (right == right))
        left, right = left[unequal], right[unequal]
        gaps: Array = np.abs(left - right).astype(np.float64)
        allowed = tolerance.absolute + tolerance.relative * np.abs(right).astype(np.float64)
        return gaps, (gaps <= allowed) & np.isfinite(gaps)
