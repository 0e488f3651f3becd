"""Runs the contenders in turns, each in a fresh process, and checks that their results agree."""

import argparse
import compileall
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmarks import report
from benchmarks.cases import CASES, OURS, Ratio
from benchmarks.inputs import Inputs

ROOT = Path(__file__).parent.parent


def measure(entrant, environment, touched_bytes):
    command = [entrant.python, "-m", "benchmarks.measure", entrant.function]
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "TENSORQUAY_"))}
    finished = subprocess.run(
        [*command, json.dumps(entrant.arguments), str(touched_bytes)],
        cwd=entrant.root or ROOT,
        env={**inherited, "TENSORQUAY_CONFIG": os.devnull, **environment},
        capture_output=True,
        text=True,
        timeout=900,
    )
    if status := finished.returncode:
        sys.exit(f"{entrant.function} failed with status {status}:\n{finished.stderr[-3000:]}")
    return json.loads(finished.stdout.splitlines()[-1])


def run_case(case, options, inputs):
    results = {label: [] for label in case.entrants}
    for turn in range(0 if case.warms_up else 1, 1 + options.rounds):
        labels = list(case.entrants)  # Each gets a turn at following each kind of neighbour.
        for label in random.Random(turn).sample(labels, len(labels)):
            inputs.drop_outputs()
            run = measure(
                case.entrants[label], case.environment, case.touched_bytes * options.touch_memory
            )
            results[label] += [run] if turn else []
    compared = [runs for label, runs in results.items() if case.entrants[label].is_compared]
    if len({run["fingerprint"] for runs in compared for run in runs}) != 1:
        sys.exit(f"{case.title}: the contenders' results differ")
    return results


def check_out(commit, folder):
    """That commit's package, beside today's benchmark."""
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, "tensorquay"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    (folder / "benchmarks").symlink_to(ROOT / "benchmarks")
    compileall.compile_dir(folder / "tensorquay", quiet=1)
    return str(folder)


def against(case, commit, root):
    ours = case.entrants[OURS]
    entrants = {OURS: ours, commit: ours._replace(root=root)}
    return replace(case, entrants=entrants, targets=[Ratio(commit, 1)])


def update_docs(table, measured):
    page = ROOT / "docs" / "performance.md"
    between_marks = re.compile(r"(<!-- results -->\n).*(<!-- /results -->)", re.DOTALL)
    page.write_text(
        between_marks.sub(lambda found: f"{found[1]}{table}\n{found[2]}", page.read_text())
    )
    report.draw_chart(measured, page.with_suffix(".svg"))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help=f"of: {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", default="openai-community/gpt2", help="a Hugging Face name")
    parser.add_argument("--against", metavar="COMMIT", help="compare with it, in place of peers")
    parser.add_argument("--update-docs", action="store_true", help="rewrite the table and chart")
    parser.add_argument(
        "--touch-memory",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="touch and free some memory just before each timing",
    )
    options = parser.parse_args()
    if options.update_docs and (options.only or options.against):
        parser.error("--update-docs rewrites the whole table, so it takes no --only or --against")
    compileall.compile_dir(ROOT / "tensorquay", quiet=1)  # As pip did for the peers.

    lines, measured = [report.TABLE_HEAD], []
    print(report.TABLE_HEAD)
    with ExitStack() as cleanup:
        folder = Path(tempfile.mkdtemp(prefix="tensorquay-bench-"))
        cleanup.callback(shutil.rmtree, folder)
        inputs = Inputs(folder, options.model, cleanup)
        earlier = options.against and check_out(options.against, folder / "earlier")
        for name in filter(re.compile(options.only).search, CASES):
            if isinstance(case := CASES[name](inputs), str):
                print(f"{name} is skipped: {case}", file=sys.stderr)
                continue
            if earlier:
                case = against(case, options.against, earlier)
            measured.append((case, run_case(case, options, inputs)))
            lines += (rows := list(report.table_rows(*measured[-1])))
            print(*rows, sep="\n", flush=True)
    runs = [run for _, results in measured for each in results.values() for run in each]
    if runs:
        stolen = sum(run["stolen"] for run in runs) / sum(run["wall"] for run in runs)
        print(f"The host took {stolen / os.cpu_count():.0%} of the processors' time.")
    if options.update_docs:
        update_docs("\n".join(lines), measured)


if __name__ == "__main__":
    main()
