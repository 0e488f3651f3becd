"""`tensorquay tune`: finds the cache settings that suit a recorded workload."""

import sys
from dataclasses import asdict
from itertools import islice

import click
from tqdm import tqdm

from tensorquay.cache._tuning import tuner
from tensorquay.cache._tuning.chunks import ChunkAdvice, advise_chunk
from tensorquay.cache._tuning.trace import Widening, read_trace
from tensorquay.cache._tuning.tuner import Outcome
from tensorquay.cli._output import format_count, format_size, json_option, say, say_json, say_table
from tensorquay.config import load_settings, parse_duration, parse_size
from tensorquay.config._settings import BLOCK_SIZE
from tensorquay.config._values import format_size as exact_size
from tensorquay.plugin_api._errors import InvalidArgumentError

_BAR_WIDTH = 40
_CHART_RANGE = 10  # Bars stop at this many times the best, so that close results still differ.


@click.command(context_settings={"show_default": True})
@click.argument("trace", type=click.Path(exists=True, dir_okay=False))
@click.option("--max-memory", default="4GiB", help="The most RAM that one process may cache.")
@click.option("--max-disk", default="1TiB", help="The largest disk tier to try.")
@click.option("--block-size", "block_sizes", multiple=True, help="Try only this; may be repeated.")
@click.option("--latency", default="30ms", help="The time that a request takes to start.")
@click.option("--bandwidth", default="85MB/s", help="The speed of one connection.")
@click.option("--events", "most", default=100_000, type=click.IntRange(1), help="Replay this many.")
@json_option
def tune(
    trace: str,
    max_memory: str,
    max_disk: str,
    block_sizes: tuple[str, ...],
    latency: str,
    bandwidth: str,
    most: int,
    as_json: bool,
) -> None:
    """Find the cache settings that suit a recorded workload.

    Record TRACE by running the workload with TENSORQUAY_CACHE_TRACE_FILE set.
    """
    settings = load_settings({})
    capacities = tuner.capacities_up_to(parse_size(max_memory, "--max-memory"))
    most_disk = parse_size(max_disk, "--max-disk")
    chosen = [BLOCK_SIZE.parse(size, "--block-size") for size in block_sizes]
    sizes = set(chosen or tuner.BLOCK_SIZES) - {0}  # Running without a cache is always tried.
    delay = parse_duration(latency, "--latency")
    speed = parse_size(bandwidth.strip().lower().removesuffix("/s"), "--bandwidth")
    if not speed:
        raise InvalidArgumentError("--bandwidth must be more than 0")
    widenings: list[Widening] = []
    events = list(islice(read_trace(trace, widenings), min(most + 1, sys.maxsize)))
    complete, events = len(events) <= most, events[:most]
    reads = [event for event in events if event.operation not in ("close", "prefetch")]
    if not reads:
        raise InvalidArgumentError(
            "the trace holds no reads; those of local files are recorded only if they are cached",
            url=trace,
        )
    link = tuner.Link(delay, speed)
    with tqdm(desc="block sizes", total=len(sizes), leave=False, disable=None) as bar:
        outcomes = tuner.explore(events, settings, link, sizes, capacities, bar.update)
    cache = settings.cache
    capacity = cache.max_bytes if cache.block_size else 0
    now = tuner.replay(events, settings, link, cache.block_size, capacity, tuner.disk_cap(settings))
    advice = tuner.best(outcomes, link)
    disks = tuner.explore_disk(events, settings, link, advice, most_disk)
    disk = tuner.best(disks, link)
    asked, files = sum(event.length for event in reads), len({event.file for event in reads})
    chunk = advise_chunk(widenings, asked)
    if as_json:
        summary = {"reads": len(reads), "complete": complete, "toml": _toml(advice)}
        results = {"current": _describe(now), "advice": _describe(advice)}
        others = {
            "outcomes": list(map(_describe, outcomes)),
            "disk": {"advice": _describe(disk), "outcomes": list(map(_describe, disks))},
            "checksum_chunk": chunk and chunk._asdict(),
        }
        say_json(summary | results | others)
        return
    workload = f"{format_count(len(reads), 'read')} of {format_size(asked)}"
    say(f"{workload} from {format_count(files, 'file')}")
    if not complete:
        replayed = "event is" if most == 1 else f"{most:,} events are"
        say(f"Only the first {replayed} replayed; --events raises that.")
    say()
    _say_table(outcomes)
    say()
    say(f"Waiting time at {latency} and {bandwidth} (shorter is better)")
    _say_chart(outcomes, advice)
    say()
    if disk.disk_max_bytes or advice.disk_max_bytes:
        _say_disks(disks, disk, advice.disk_max_bytes)
        say()
    if chunk:
        _say_chunk(chunk)
        say()
    for label, outcome in (("Now", now), ("With the settings below", advice)):
        fetched = format_size(outcome.fetched_bytes)
        requests = format_count(outcome.requests, "request")
        say(f"# {label}: {requests}, {fetched}, {outcome.seconds:.2f} s")
    click.echo(_toml(advice), nl=False)


def _describe(outcome: Outcome) -> dict[str, object]:
    return asdict(outcome) | {"hit_rate": outcome.hit_rate}


def _labels(outcome: Outcome) -> tuple[str, str]:
    block_size = exact_size(outcome.block_size) if outcome.max_bytes else "-"
    return block_size, exact_size(outcome.max_bytes)


def _say_table(outcomes: list[Outcome]) -> None:
    rows = [
        (
            *_labels(it),
            f"{it.hit_rate:.1%}",
            f"{it.requests:,}",
            format_size(it.fetched_bytes),
            f"{it.seconds:.2f} s",
        )
        for it in outcomes
    ]
    header = ("BLOCK", "CAPACITY", "HIT RATE", "REQUESTS", "FETCHED", "WAITING")
    say_table(rows, header, right=range(len(header)))


def _say_disks(outcomes: list[Outcome], advice: Outcome, cap_now: int) -> None:
    rows = [
        (
            exact_size(it.disk_max_bytes),
            f"{it.requests:,}",
            format_size(it.fetched_bytes),
            f"{it.seconds:.2f} s",
            "<- advised" * (it is advice),
        )
        for it in outcomes
    ]
    say_table(rows, ("DISK", "REQUESTS", "FETCHED", "WAITING", ""), right=range(4))
    cap = f'cache.disk_max_bytes to "{exact_size(advice.disk_max_bytes)}" or more'
    if not advice.disk_max_bytes:
        say("The disk tier saves little within this trace, though it may across runs.")
    elif not cap_now:
        say(f"A disk tier would help: set cache.disk_dir, and {cap}.")
    elif cap_now < advice.disk_max_bytes:
        say(f"A larger disk tier would help: set {cap}.")
    else:
        say("The disk tier is large enough.")


def _say_chunk(chunk: ChunkAdvice) -> None:
    size = exact_size(chunk.advised_chunk_size)
    say(
        f"The checksum chunk is what costs: in chunks of {exact_size(chunk.chunk_size)}, "
        f"{format_size(chunk.wanted_bytes)} of tensors took {format_size(chunk.read_bytes)}."
    )
    say(f'Save with checksum_chunk="{size}", or run `tensorquay convert --checksum-chunk {size}`.')
    say(f'Then set cache.block_size to "{size}", and record the trace again.')


def _say_chart(outcomes: list[Outcome], advice: Outcome) -> None:
    longest = min(max(it.seconds for it in outcomes), _CHART_RANGE * advice.seconds) or 1
    rows = []
    for outcome in outcomes:
        width = max(1, round(_BAR_WIDTH * outcome.seconds / longest))
        bar = "#" * min(width, _BAR_WIDTH) + ">" * (width > _BAR_WIDTH)
        rows.append((*_labels(outcome), bar + "  <- advised" * (outcome is advice)))
    say_table(rows, right=(0, 1))


def _toml(outcome: Outcome) -> str:
    block_size = f'block_size = "{exact_size(outcome.block_size)}"\n' * bool(outcome.max_bytes)
    return f'[cache]\n{block_size}max_bytes = "{exact_size(outcome.max_bytes)}"\n'
