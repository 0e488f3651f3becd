"""examples/torchrun_checkpoint.py."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import tensorquay as tq
from tests.integrations.torch.models import gathered
from tests.support.server_process import free_port

EXAMPLE = Path(__file__).parents[3] / "examples" / "torchrun_checkpoint.py"


def train(url, last_step):
    runpy.run_path(str(EXAMPLE))["train"](url, last_step, save_every=2)


def test_the_example_runs_and_resumes_exactly_or_on_more_ranks(torchrun, s3, loopback):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1"]
    command += ["--master-port", str(free_port()), EXAMPLE, f"{s3.url}/straight"]
    result = subprocess.run(
        [*command, "--steps", "6", "--save-every", "2"],
        env={**os.environ, **loopback},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "step 6: loss" in result.stdout

    torchrun(2, train, f"{s3.url}/resumed", 3)
    torchrun(2, train, f"{s3.url}/resumed", 6)
    runs = [tq.CheckpointManager(f"{s3.url}/{name}") for name in ("straight", "resumed")]
    assert [run.steps() for run in runs] == [[4, 6]] * 2
    straight, resumed = (
        gathered({**s, "data": s["data"].values}) for s in [r.load() for r in runs]
    )
    assert straight == resumed

    torchrun(3, train, f"{s3.url}/resumed", 7)
    state = runs[1].load()
    assert (len(state["data"].values), state["optimizer"]["state"]["0.bias"]["step"]) == (3, 7)
