"""`tensorquay inspect`."""

from typing import Any

import click

from tensorquay.cli._output import format_count, format_size, json_option, say, say_json, say_table
from tensorquay.cli._tensor_options import (
    dequantize_option,
    exclude_option,
    name_option,
    verify_option,
)
from tensorquay.tensor_io._model.progress import reporting
from tensorquay.tensor_io._tools.summary import summarize

_LONGEST_VALUE = 100
_STATS = ("min", "max", "mean", "std", "nan", "inf")


@click.command()
@click.argument("url")
@name_option
@exclude_option
@click.option(
    "--depth",
    type=click.IntRange(1),
    metavar="N",
    help="Group tensors by the first N parts of their names, which . and / separate.",
)
@click.option(
    "--stats", is_flag=True, help="Read the values: min, max, mean, std, and NaN and Inf counts."
)
@dequantize_option
@verify_option
@json_option
def inspect(
    url: str,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    depth: int | None,
    stats: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """List a checkpoint's tensors and metadata, or a diffusers pipeline's components.

    Without --stats, it reads only the index.
    """
    with reporting(stats, "inspect") as meter:
        progress = meter if stats else None
        report = summarize(url, include, exclude, depth=depth, progress=progress, **options)
    if as_json:
        say_json(report)
        return
    if depth is not None:
        _print_table(report["groups"], ("NAME", "TENSORS", "ELEMENTS", "SIZE", "DTYPES"), stats)
    elif "components" in report and not include:
        header = ("COMPONENT", "CLASS", "TENSORS", "ELEMENTS", "SIZE", "DTYPES")
        _print_table(report["components"], header, stats)
    else:
        _print_table(report["tensors"], ("NAME", "DTYPE", "SHAPE", "SIZE"), stats)
    _print_totals(report)


def _cells(item: dict[str, Any]) -> tuple[Any, ...]:
    if "problem" in item:
        return item["name"], "?", "?", "?"
    size = format_size(item["bytes"])
    if "shape" in item:
        return item["name"], item["dtype"], list(item["shape"]), size
    names = [item[key] for key in ("name", "class") if key in item]
    return *names, f"{item['tensors']:,}", f"{item['elements']:,}", size, ", ".join(item["dtypes"])


def _note(item: dict[str, Any]) -> str:
    if "problem" in item:
        return f"UNREADABLE: {item['problem']}"
    return f"tied to {item['tied_to']}" if item.get("tied_to") is not None else ""


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if type(value) is int else f"{value:.6g}"


def _print_table(items: list[dict[str, Any]], header: tuple[str, ...], has_stats: bool) -> None:
    stats = _STATS if has_stats else ()
    rows = [
        (*_cells(it), *(_number((it["stats"] or {}).get(key)) for key in stats), _note(it))
        for it in items
    ]
    header = (*header, *map(str.upper, stats), "")
    numbers = ("tensors", "elements", "size", *_STATS)
    say_table(rows, header, right={at for at, it in enumerate(header) if it.lower() in numbers})


def _print_totals(report: dict[str, Any]) -> None:
    totals = report["totals"]
    unreadable = sum("problem" in tensor for tensor in report["tensors"])
    note = f" ({unreadable:,} unreadable)" if unreadable else ""
    say()
    say(
        f"{format_count(totals['tensors'], 'tensor')}{note}, "
        f"{format_count(totals['elements'], 'element')}, "
        f"{format_size(totals['bytes'])}; {report['format']}, "
        f"{'with' if report['checksums'] else 'without'} checksums"
    )
    for key, value in report["metadata"].items():
        text = str(value)
        say(f"  {key}: {text[:_LONGEST_VALUE]}{'...' * (len(text) > _LONGEST_VALUE)}")
