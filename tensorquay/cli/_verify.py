"""`tensorquay verify`."""

from collections.abc import Iterator
from typing import Any

import click

from tensorquay.cli._output import format_size, json_option, say, say_json
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._folders.checkpoint_names import is_read_by_a_load
from tensorquay.filesystems._folders.mirror_check import Findings, check_mirror
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._redaction import redact_url
from tensorquay.tensor_io._formats.folder.index import PIECES_INDEX_NAME
from tensorquay.tensor_io._formats.parsing import listed
from tensorquay.tensor_io._model.progress import reporting
from tensorquay.tensor_io._read.checkpoint import Checkpoint, open_checkpoint
from tensorquay.tensor_io._run.incremental.damage import affected_steps, naming
from tensorquay.tensor_io._run.steps import Run
from tensorquay.tensor_io._state.carried import first_few
from tensorquay.tensor_io._tools.model_folder import pipeline_at
from tensorquay.tensor_io._tools.statistics import count_not_finite

_WORDS = {
    "ok": "ok",
    "damaged": "DAMAGED",
    "not_finite": "NOT FINITE",
    "unverified": "NOT VERIFIED",
    "error": "ERROR",
}
_FAILURES = {"damaged", "not_finite"}


@click.command()
@click.argument("urls", metavar="URL...", nargs=-1, required=True)
@click.option("--finite", is_flag=True, help="Also look for NaN and Inf in every tensor.")
@json_option
def verify(urls: tuple[str, ...], finite: bool, as_json: bool) -> None:
    """Read checkpoints whole, and compare them with their checksums.

    The URL of a training run stands for all of its steps, and that of a diffusers pipeline for its
    components. In a folder with a manifest, as `sync` writes, every file is checked.
    The exit status is 1 if one is damaged or not finite, else 2 if one cannot be read, or has no
    checksums and --finite is not given.
    """
    before = {"cache": {"disk_max_bytes": runtime.settings.cache.disk_max_bytes}}
    click.get_current_context().call_on_close(lambda: runtime.configure(before))
    runtime.configure({"cache": {"disk_max_bytes": 0}})  # A cached copy could hide damage.
    results = []
    for result in (result for url in urls for result in _verify(url, finite)):
        results.append(result)
        if not as_json:
            say(f"{result['url']}: {_WORDS[result['status']]}: {result['message']}")
    if as_json:
        say_json(results)
    statuses = {result["status"] for result in results}
    if statuses != {"ok"}:
        click.get_current_context().exit(1 if statuses & _FAILURES else 2)


def _verify(url: str, finite: bool) -> Iterator[dict[str, Any]]:
    """A manifest shows that files are as they were copied, and our checksums as they were saved."""
    try:
        with reporting(True, "verify") as meter:
            findings = check_mirror(runtime.resolve(url, None), meter)
    except errors.Error as error:
        yield {"url": redact_url(url), **_describe(error, url)}
        return
    if findings is None:
        yield from _results(url, finite)
        return
    problems = [{"url": redact_url(url), **_describe(it, url)} for it in findings.problems]
    # A step's checksums are from when it was saved, so only its values are left to look at.
    if not problems and (finite or not findings.is_step):
        wanted = _FAILURES | ({"error", "unverified"} if finite else set())
        problems = [it for it in _results(url, finite, in_mirror=True) if it["status"] in wanted]
    yield from problems or [{"url": redact_url(url), **_summary(findings, finite)}]


def _summary(findings: Findings, finite: bool) -> dict[str, Any]:
    message = f"{findings.files} file(s), {format_size(findings.nbytes)}, as its manifest says"
    message += "; all values are finite" if finite else ""
    if findings.unlisted:
        message += f"; it does not list {listed(findings.unlisted)}"
    is_open = not findings.is_step and any(
        is_read_by_a_load(name.rpartition("/")[2]) for name in findings.unlisted
    )
    return {"status": "unverified" if is_open else "ok", "message": message}


def _results(
    url: str, finite: bool, *, in_mirror: bool = False, in_run: bool = False
) -> Iterator[dict[str, Any]]:
    """Yields the result for a checkpoint, or else one for each component or step in it."""
    try:
        pipeline = pipeline_at(runtime.locate(url), None)
        if pipeline is not None and (components := pipeline.component_weights()):
            for weights in components.values():
                yield from _results(weights.url, finite)
        else:
            yield {"url": redact_url(url), **_check(url, finite)}
    except errors.Error as error:
        steps, problem = [], error
        if isinstance(error, errors.NotFoundError):
            try:
                steps = Run(runtime.locate(url), None).steps()
            except (errors.UnimplementedError, errors.FailedPreconditionError):
                pass  # It is no folder that can be listed, so it is no run.
            except errors.Error as failure:
                problem = failure
        for step in steps:
            if not step.is_folder_step:
                yield from _results(step.folder.url, finite, in_run=True)
            elif step.problem is not None:
                yield {"url": redact_url(step.folder.url), **_describe(step.problem, url)}
            elif finite or not in_mirror:
                yield from _verify(step.folder.url, finite)
        if not steps:
            result = {"url": redact_url(url), **_describe(problem, url)}
            yield result if in_run else _with_affected_steps(result, problem, url)


def _with_affected_steps(result: dict[str, Any], error: errors.Error, url: str) -> dict[str, Any]:
    """For a step that was named alone. In a run, every step has a result of its own."""
    if result["status"] != "damaged":
        return result
    step = runtime.locate(url)
    run = Run((step.parent if step.name == PIECES_INDEX_NAME else step).parent, None)
    if numbers := [it.number for it in affected_steps(run, [error])]:
        result |= {"message": f"{result['message']}. {naming(numbers)}", "affected_steps": numbers}
    return result


def _check(url: str, finite: bool) -> dict[str, Any]:
    with open_checkpoint(url) as checkpoint:
        if finite:
            return _check_values(checkpoint)
        checkpoint.verify(progress=True)
        return {"status": "ok", "message": _contents(checkpoint)}


def _contents(checkpoint: Checkpoint) -> str:
    size = format_size(sum(handle.nbytes for handle in checkpoint.values()))
    return f"{len(checkpoint)} tensor(s), {size}"


def _check_values(checkpoint: Checkpoint) -> dict[str, Any]:
    with reporting(True, "verify") as meter:
        found = count_not_finite(checkpoint, meter)
    if found:
        counts = [f"{name} ({it['nan']:,} NaN, {it['inf']:,} Inf)" for name, it in found.items()]
        message = f"{len(found):,} tensor(s): {first_few(counts)}"
        tensors = [{"name": name, **it} for name, it in found.items()]
        return {"status": "not_finite", "message": message, "tensors": tensors}
    entries = checkpoint._index.entries
    if packed := [name for name, entry in entries.items() if entry.packing is not None]:
        message = (
            f"the values of these quantized tensors were not checked: {listed(packed)}; "
            "for GGUF, `inspect --stats --dequantize` counts NaN and Inf"
        )
        return {"status": "unverified", "message": message}
    note = "" if all(it.is_checksummed for it in entries.values()) else "; it has no checksums"
    return {"status": "ok", "message": f"{_contents(checkpoint)}, all finite{note}"}


def _describe(error: errors.Error, url: str) -> dict[str, Any]:
    tensor, message = error.payload.get("tensor"), str(error).removeprefix(f"{redact_url(url)}: ")
    if isinstance(error, errors.DataLossError):
        return {"status": "damaged", "message": message, "file": error.url, "tensor": tensor}
    if isinstance(error, errors.FailedPreconditionError) and tensor is not None:
        message = "it has no checksums, so only its index and its sizes were checked"
        return {"status": "unverified", "message": message}
    return {"status": "error", "message": message}
