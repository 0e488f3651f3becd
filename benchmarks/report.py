"""The results as a Markdown table and a chart."""

import re
from statistics import median

from benchmarks.cases import OURS

TABLE_HEAD = (
    "| Work | Contender | Median | Range | Peak memory | Against tensorquay's target |\n"
    "|---|---|--:|--:|--:|---|"
)


def _duration(seconds, like=None):
    scale = like or seconds
    factor, unit = (1e6, "µs") if scale < 1e-3 else (1e3, "ms") if scale < 1 else (1, "s")
    value = seconds * factor
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}", unit


def _median(runs, field="seconds"):
    return median(run[field] for run in runs)


def _verdict(target, results):
    ours, peer = _median(results[target.ours]), _median(results[target.peer])
    outcome = "met" if ours <= target.most * peer + target.allowance else "**missed**"
    who = "" if target.ours == OURS else f"{target.ours.removeprefix(f'{OURS}, ')}: "
    if target.most < 1:
        return f"{who}{peer / ours:.2f}x as fast (≥ {1 / target.most:g}): {outcome}"
    plus = f" + {target.allowance * 1000:g} ms" if target.allowance else ""
    return f"{who}{ours / peer:.2f}x the time (≤ {target.most:g}{plus}): {outcome}"


def _requests(runs, most):
    count = max(run["requests"] for run in runs)
    text = f"{count} request{'s' * (count != 1)}"
    return f"{text} (≤ {most}): {'met' if count <= most else '**missed**'}" if most else text


def table_rows(case, results):
    for position, (label, runs) in enumerate(results.items()):
        middle, memory = _median(runs), max(run["memory"] for run in runs)
        notes = [_verdict(target, results) for target in case.targets if target.peer == label]
        if label == OURS and case.most_memory:
            outcome = "met" if memory <= case.most_memory else "**missed**"
            notes.append(f"memory ≤ {case.most_memory / 1e6:,.0f} MB: {outcome}")
        if case.most_requests:
            notes.append(_requests(runs, case.most_requests if label == OURS else None))
        elif label == OURS and not case.targets:
            notes.append(f"{_median(runs, 'requests'):.0f} reads")
        low, high = (_duration(f(run["seconds"] for run in runs), middle)[0] for f in (min, max))
        cells = (
            "" if position else case.title,
            label,
            " ".join(_duration(middle)),
            f"{low}-{high}",
            f"{memory / 1e6:,.0f} MB",
            "; ".join(notes),
        )
        yield f"| {' | '.join(cells)} |"


def draw_chart(measured, path):
    """Each peer's time over ours, on a log scale, so that right of 1 means that we are faster."""
    import matplotlib

    matplotlib.use("agg")
    import matplotlib.pyplot as plt

    bars = {
        f"{case.title}: {label}": _median(runs) / _median(results[OURS])
        for case, results in measured
        for label, runs in results.items()
        if not re.search("tensorquay|incremental", case.entrants[label].function) and label != OURS
    }
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tensorquay", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8.5, 0.26 * len(bars) + 0.9), layout="constrained")
    colours = ["#2a78b5" if ratio >= 1 else "#d1782c" for ratio in bars.values()]
    drawn = axes.barh(list(bars), [ratio - 1 for ratio in bars.values()], left=1, color=colours)
    axes.bar_label(drawn, [f"{ratio:.2f}" for ratio in bars.values()], padding=3)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlim(min(1, *bars.values()) / 1.4, max(1, *bars.values()) * 1.4)
    axes.set_ylim(len(bars) - 0.4, -0.6)
    axes.set_xlabel("Peer's median time / tensorquay's (above 1, tensorquay is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
