"""Prints results so that nothing read from storage can control the terminal."""

import json
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def printable(text: str) -> str:
    """`text` on one line, with control and direction characters as visible escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(line: str = "") -> None:
    click.echo(printable(line))


def say_json(value: Any) -> None:
    click.echo(json.dumps(_strict_json(value), indent=2, default=str))


def _strict_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def say_table(
    rows: Iterable[Sequence[object]], header: Sequence[str] = (), *, right: Container[int] = ()
) -> None:
    """Aligned columns. Those whose positions are in `right` are aligned to the right."""
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell.rjust(widths[at]) if at in right else cell.ljust(widths[at])
            for at, cell in enumerate(row)
        )
        click.echo("  ".join(padded).rstrip())


def format_count(count: int, noun: str) -> str:
    """The number with a noun that takes an s in the plural: "1 tensor", "1,200 tensors"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if nbytes < 1024 or unit == "TiB":
            break
        nbytes /= 1024
    return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"


def format_time(nanoseconds: int | None) -> str | None:
    if nanoseconds is None:
        return None
    try:
        return f"{datetime.fromtimestamp(nanoseconds // 10**9, UTC):%Y-%m-%dT%H:%M:%SZ}"
    except (OverflowError, OSError, ValueError):  # Storage can claim any time.
        return None
