"""`tensorquay convert`."""

import re
from typing import Any

import click

import tensorquay
from tensorquay.cli._output import format_count, format_size, json_option, say, say_json
from tensorquay.cli._tensor_options import (
    dequantize_option,
    exclude_option,
    name_option,
    verify_option,
)
from tensorquay.tensor_io._formats.registry import writable_names


def _prefixes(context: object, option: object, pairs: tuple[str, ...]) -> dict[str, str] | None:
    prefixes: dict[str, str] = {}
    for pair in pairs:
        old, equals, new = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"{pair!r} is not OLD=NEW; 'OLD=' removes a prefix")
        if prefixes.setdefault(old, new) != new:
            raise click.BadParameter(f"the prefix {old!r} is given two new names")
    return prefixes or None


def _refuse_forgotten_target(sources: tuple[str, ...], target: str) -> None:
    """`convert shard-*` would take its last shard for the target, and overwrite it."""
    unnumbered = {re.sub(r"\d+", "0", name) for name in (*sources, target)}
    # With one source, `convert step-1 step-2` and a conversion in place are meant as written.
    is_glob = len(sources) > 1 or (target not in sources and re.search(r"\d-of-\d", target))
    if is_glob and len(unnumbered) == 1 and tensorquay.fs.exists(target):
        raise tensorquay.AlreadyExistsError(
            "the target is numbered like the sources, so it may be the last of them; "
            "add a target, or remove this one first",
            url=target,
        )


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.argument("target")
@click.option(
    "--format",
    type=click.Choice(writable_names(), case_sensitive=False),
    help="Of TARGET. By default its suffix decides, and no known suffix means a folder of shards.",
)
@name_option
@exclude_option
@click.option("--subtree", metavar="PATH", help="Only tensors under PATH/, named without it.")
@click.option(
    "--rename",
    multiple=True,
    metavar="OLD=NEW",
    callback=_prefixes,
    help="Replace this prefix of names; the longest one wins. Repeatable.",
)
@click.option("--dtype", help="Cast floating tensors to this type, such as bfloat16.")
@click.option(
    "--keep-dtype", multiple=True, metavar="PATTERN", help="Do not cast these. Repeatable."
)
@dequantize_option
@click.option(
    "--with-files",
    is_flag=True,
    help="Make a folder that transformers, peft or diffusers loads, with config and tokenizer.",
)
@click.option("--files-from", metavar="URL", help="As --with-files, with this folder's files.")
@click.option("--max-shard-size", default="5GB", show_default=True, metavar="SIZE")
@click.option(
    "--checksum-chunk", metavar="SIZE", help="Bytes under each checksum; 4KiB suits rows."
)
@verify_option
@json_option
def convert(
    sources: tuple[str, ...],
    target: str,
    include: tuple[str, ...],
    with_files: bool,
    files_from: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Copy a checkpoint, or join several, to any URL and format, in bounded memory.

    Whatever does not carry over is reported before the copy starts, and overflows after it.
    """
    _refuse_forgotten_target(sources, target)
    report = tensorquay.convert(
        sources,
        target,
        names=include or None,
        with_files=with_files if files_from is None else files_from,
        progress=True,
        **options,
    )
    if as_json:
        fields = ("url", "format", "tensors", "losses", *(["files"] if report.files else []))
        say_json({field: getattr(report, field) for field in fields})
    else:
        read = format_size(report.bytes_read)
        files = f", with {format_count(len(report.files), 'other file')}" if report.files else ""
        say(
            f"wrote {format_count(report.tensors, 'tensor')} ({read} read) to {report.url} "
            f"as {report.format}{files}"
        )
