"""Runs torchrun's agent once for each line of its input, forking the ranks.

They then need not import torch, which takes seconds.
"""

import importlib
import json
import os
import pickle
import signal
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint
import torch.distributed.checkpoint.state_dict
import torch.distributed.fsdp
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from tests.support.servers.server_process import free_port


def run_rank(job):
    """Leaves what the function returned, or its traceback, in a file named after the rank."""
    torch.set_num_threads(1)
    function = getattr(importlib.import_module(job["module"]), job["function"])
    outcome = Path(job["folder"], os.environ["RANK"])
    try:
        dist.init_process_group("gloo")
        outcome.write_bytes(pickle.dumps(function(*job["arguments"])))
    except BaseException:
        traceback.print_exc()
        raise
    if job["killed"] is not None:  # The agent collects no result once a rank has died.
        os._exit(0)


def run_agent(job):
    os.setpgid(0, 0)
    os.environ.clear()
    os.environ.update(job["environment"])
    log = os.open(Path(job["folder"], "log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    signal.signal(signal.SIGALRM, lambda *_: os.killpg(0, signal.SIGKILL))
    signal.alarm(job["seconds"])
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=job["size"],
        run_id="test",
        rdzv_backend="static",
        rdzv_endpoint=f"127.0.0.1:{free_port()}",
        rdzv_configs={"rank": 0},
        local_addr="127.0.0.1",
        max_restarts=0,
        start_method="fork",
    )
    elastic_launch(config, run_rank)(job)


def main():
    for name in ("botocore.session", "tensorquay.integrations.torch._writer", "torch._dynamo"):
        importlib.import_module(name)
    for line in sys.stdin:
        if (agent := os.fork()) == 0:
            try:
                run_agent(json.loads(line))
                os._exit(0)
            finally:
                os._exit(1)
        print(os.waitstatus_to_exitcode(os.waitpid(agent, 0)[1]), flush=True)


if __name__ == "__main__":
    main()
