"""`tensorquay steps`."""

from typing import Any

import click

from tensorquay import fs
from tensorquay.cli._output import format_size, format_time, json_option, say, say_json, say_table
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.plugin_api._errors import Error
from tensorquay.tensor_io._run.shared_files import SharedFiles
from tensorquay.tensor_io._run.steps import OUTAGES, Run, Step


@click.command()
@click.argument("url")
@json_option
def steps(url: str, as_json: bool) -> None:
    """List the committed steps of a training run."""
    run = Run(runtime.locate(url), None)
    found = run.map(lambda step: _describe(run, step), run.steps())
    if not found:
        fs.stat(url)  # A mistyped URL is an error, and not an empty run.
    if as_json:
        say_json(found)
    elif found:
        sizes = ("size", "added") if "added" in found[0] else ("size",)
        heading = "STEP", "SAVED", *map(str.upper, sizes), "METRICS"
        say_table((_row(step, sizes) for step in found), heading, right=(0, 2, len(sizes) + 1))
    else:
        say("No step has been saved here.")


def _describe(run: Run, step: Step) -> dict[str, Any]:
    contents, problem = None, {}
    try:
        contents = run.contents(step)
    except OUTAGES:
        raise
    except Error as error:
        problem = {"error": str(error.args[0])}
    size = added = contents.nbytes if contents else None
    if contents and isinstance(contents.files, SharedFiles):
        added = contents.files.added + step.index_stat.size
    return {
        "step": step.number,
        "url": str(step.folder),
        "saved": format_time(step.index_stat.mtime_ns),
        "size": size,
        **({"added": added} if run.shared.name in run.children else {}),
        "metrics": contents.metrics if contents else None,
        **problem,
    }


def _row(step: dict[str, Any], sizes: tuple[str, ...]) -> tuple[object, ...]:
    metrics = "(its index is damaged, or another tool's)"
    if "error" in step:
        metrics = f"(it cannot be read: {step['error']})"
    elif step["metrics"] is not None:
        metrics = " ".join(f"{name}={value:g}" for name, value in step["metrics"].items())
    shown = (format_size(step[key]) if isinstance(step[key], int) else "-" for key in sizes)
    return step["step"], step["saved"] or "-", *shown, metrics
