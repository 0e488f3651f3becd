"""`tensorquay gc`."""

import time
from typing import Any

import click

from tensorquay import config
from tensorquay.cli._output import format_size, json_option, say, say_json, say_table
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.plugin_api._errors import Error, FailedPreconditionError, InvalidArgumentError
from tensorquay.tensor_io._run.gc import Leftover, find_garbage


@click.command()
@click.argument("url")
@click.option(
    "--older-than",
    default="24h",
    show_default=True,
    metavar="AGE",
    help="Leave whatever arrived more recently. Choose longer than any save takes.",
)
@click.option("--delete", is_flag=True, help="Delete what is found, instead of only listing it.")
@json_option
def gc(url: str, older_than: str, delete: bool, as_json: bool) -> None:
    """Find what interrupted saves left under a folder.

    That is shards and shared files that no index names, unfinished and replaced steps, temporary
    files and unfinished multipart uploads.
    """
    # `parse_duration` reads "24" as seconds and "off" as 0. Either would delete far too much.
    if not (older_than == "0" or (older_than[-1:].isalpha() and any(map(str.isdigit, older_than)))):
        raise InvalidArgumentError(
            f"--older-than needs a unit, as in 24h or 7d, not {older_than!r}"
        )
    now = time.time_ns()
    before = now - int(config.parse_duration(older_than, "--older-than") * 1e9)
    report: dict[str, list[dict[str, Any]]] = {"garbage": [], "recent": [], "problems": []}
    for findings in find_garbage(runtime.locate(url), before, None):
        problems = [findings.problem] if findings.problem else []
        deleted: dict[Leftover, bool] = {}
        try:
            for leftover, is_gone in findings.delete(None) if delete and not problems else ():
                deleted[leftover] = is_gone
        except Error as error:
            problems.append(error)
        report["garbage"] += [
            {**_describe(leftover, now), "deleted": leftover in deleted}
            for leftover in findings.garbage
            if deleted.get(leftover, True)
        ]
        report["recent"] += [_describe(leftover, now) for leftover in findings.recent]
        report["problems"] += [{"folder": str(findings.folder), "error": str(p)} for p in problems]
    if as_json:
        say_json(report)
    else:
        _say_report(report, older_than, delete)
    if report["problems"]:
        raise FailedPreconditionError(f"{len(report['problems'])} folder(s) had to be left alone")


def _describe(leftover: Leftover, now_ns: int) -> dict[str, Any]:
    age = None if leftover.changed_ns is None else (now_ns - leftover.changed_ns) // 10**9
    return {
        "url": str(leftover.location),
        "kind": leftover.kind,
        "size": leftover.size,
        "age_seconds": age,
    }


def _say_report(report: dict[str, list[dict[str, Any]]], older_than: str, delete: bool) -> None:
    garbage = report["garbage"]
    rows = [
        (
            item["kind"],
            "-" if item["size"] is None else format_size(item["size"]),
            f"{item['age_seconds'] / 3600:.1f} h",
            item["url"],
        )
        for item in garbage
    ]
    if rows:
        say_table(rows, ("KIND", "SIZE", "AGE", "URL"), right=(1, 2))
        counted = [item for item in garbage if item["deleted"] or not delete]
        total = f"{len(counted)} item(s), {format_size(sum(item['size'] or 0 for item in counted))}"
        say(f"Deleted {total}." if delete else f"Found {total}. To delete them, pass --delete.")
    else:
        say("Nothing to delete.")
    if report["recent"]:
        say(f"Left {len(report['recent'])} item(s) of saves active within the last {older_than}.")
    for problem in report["problems"]:
        say(f"Left {problem['folder']} alone: {problem['error']}")
