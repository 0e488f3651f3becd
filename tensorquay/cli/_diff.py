"""`tensorquay diff`."""

import click

from tensorquay.cli._output import format_count, json_option, say, say_json
from tensorquay.cli._tensor_options import (
    dequantize_option,
    exclude_option,
    name_option,
    verify_option,
)
from tensorquay.tensor_io._tools import compare


@click.command()
@click.argument("first")
@click.argument("second")
@name_option
@exclude_option
@click.option("--atol", type=click.FloatRange(0), default=0, help="Allowed absolute difference.")
@click.option(
    "--rtol", type=click.FloatRange(0), default=0, help="Allowed share of SECOND's value."
)
@click.option("--ignore-dtype", is_flag=True, help="Compare values only, whatever their dtypes.")
@click.option(
    "--top",
    type=click.IntRange(1),
    metavar="N",
    help="Of the changed tensors, only the N with the largest relative change.",
)
@dequantize_option
@verify_option
@json_option
def diff(
    first: str,
    second: str,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    atol: float,
    rtol: float,
    ignore_dtype: bool,
    top: int | None,
    dequantize: bool,
    verify: bool | None,
    as_json: bool,
) -> None:
    """Compare two checkpoints, in any formats.

    Exits with 0 if they agree, 1 if they differ, and 2 on trouble. Metadata is not compared.
    """
    found = compare.diff(
        first,
        second,
        names=include or None,
        exclude=exclude,
        atol=atol,
        rtol=rtol,
        ignore_dtype=ignore_dtype,
        top=top,
        dequantize=dequantize,
        verify=verify,
        progress=True,
    )
    if as_json:
        say_json([{"name": name, "kind": kind, **details} for name, kind, details in found])
    else:
        for difference in found:
            say(f"{difference.name}: {_describe(difference)}")
    click.get_current_context().exit(1 if found else 0)


def _describe(difference: compare.Difference) -> str:
    _, kind, details = difference
    if kind.startswith("only_"):
        return f"only in the {kind.removeprefix('only_')}"
    if kind != "elements":
        return f"{kind} {details['first']} -> {details['second']}"
    largest = "" if details["largest"] is None else f", by up to {details['largest']:.6g}"
    relative = details.get("relative")
    change = "" if relative is None else f"; relative change {relative:.3g}"
    share = f"{details['count']:,} of {format_count(details['of'], 'element')}"
    return f"{share} {'differs' if details['of'] == 1 else 'differ'}{largest}{change}"
