import subprocess
import sys
from pathlib import Path


def test_the_benchmark_runs_and_the_index_grows_linearly():
    command = [sys.executable, "-m", "benchmarks.ranks", "--ranks", "8", "32", "--tensors", "20"]
    head, _, *rows = subprocess.check_output(command, cwd=Path(__file__).parents[3]).splitlines()
    few, many = (dict(zip(head.split(b" | "), row.split(b" | "), strict=True)) for row in rows)
    assert (few[b"Pieces"], many[b"Pieces"]) == (b"160", b"640")
    assert int(many[b"Index, a piece"].split()[0]) <= int(few[b"Index, a piece"].split()[0])
