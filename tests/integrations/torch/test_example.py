"""examples/torchrun_checkpoint.py."""

import itertools
import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import tensorquay as tq
from tests.integrations.torch.models import gathered

EXAMPLE = Path(__file__).parents[3] / "examples" / "torchrun_checkpoint.py"


def train(url, last_step):
    """Gives the script's exit status. The launcher has made the process group."""
    import torch.distributed as dist

    sys.argv[1:] = [url, "--steps", str(last_step), "--save-every", "2"]
    with (
        mock.patch.object(dist, "init_process_group"),
        mock.patch.object(dist, "destroy_process_group"),
        pytest.raises(SystemExit) as caught,
    ):
        runpy.run_path(str(EXAMPLE))["main"]()
    return caught.value.code


def train_until_rank_1_is_terminated(url, at_step):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps = itertools.count(1)

    def after_step(*_):
        if next(steps) == at_step and os.environ["RANK"] == "1":
            signal.raise_signal(signal.SIGTERM)

    register_optimizer_step_post_hook(after_step)
    return train(url, 100)


def start_torchrun(loopback, url, last_step):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    command += ["--rdzv-conf", "is_host=1", "--local-addr", "127.0.0.1", EXAMPLE, url]
    return subprocess.Popen(
        [*command, "--steps", str(last_step), "--save-every", "2"],
        env={**os.environ, **loopback, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "200"},
        stdout=subprocess.PIPE,
        text=True,
    )


def latest_state(url):
    state = tq.CheckpointManager(url).load()
    return gathered({**state, "data": state["data"].values})


def test_the_example_runs_and_resumes_exactly_or_on_more_ranks(torchrun, s3):
    straight, resumed = f"{s3.url}/straight", f"{s3.url}/resumed"
    assert torchrun(2, train, straight, 6) == [0, 0]
    assert torchrun(2, train_until_rank_1_is_terminated, resumed, 3) == [143, 143]
    assert tq.CheckpointManager(resumed).steps() == [2, 3]
    assert torchrun(2, train, resumed, 6) == [0, 0]
    assert [tq.CheckpointManager(url).steps() for url in (straight, resumed)] == [[4, 6]] * 2
    assert latest_state(straight) == latest_state(resumed)

    assert torchrun(3, train, resumed, 7) == [0, 0, 0]
    state = tq.CheckpointManager(resumed).load()
    assert (len(state["data"].values), state["optimizer"]["state"][0]["step"]) == (3, 7)


def test_terminating_torchrun_commits_the_step_in_progress(torchrun, s3, loopback):
    with start_torchrun(loopback, s3.url, 10**9) as job:
        first_line = job.stdout.readline()
        job.terminate()
        output = job.stdout.read()
    assert first_line.startswith("step 2: loss")
    assert job.returncode != 0
    (stopped_at,) = re.findall(r"stopped at step (\d+)", output)
    assert tq.CheckpointManager(s3.url).load()["step"] == int(stopped_at)
