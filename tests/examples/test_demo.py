import subprocess
import sys
from pathlib import Path

import numpy as np

import tensorquay as tq

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


def demo(*arguments):
    return subprocess.run([sys.executable, DEMO, *arguments], capture_output=True, text=True)


def test_the_demo_reads_its_checkpoint_back_through_the_cache():
    lines = [" ".join(line.split()) for line in demo("").stdout.splitlines()]
    assert next(line for line in lines if "read it again" in line).endswith(
        "0 reads 0.0 MB fetched"
    )
    assert "'model/embed' bfloat16 (16384, 512)" in lines


def test_the_demo_reads_a_given_checkpoint(s3):
    tq.save(f"{s3.url}/mine", {"mine": np.arange(3)})
    assert "'mine' starts with [0 1 2]" in demo(f"{s3.url}/mine").stdout
    failed = demo(f"{s3.url}/absent")
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
