import importlib.util
import json
import os
import pickle
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.support.requirements import missing

ROOT = Path(__file__).parents[3]
SETTINGS = {
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


@pytest.fixture(scope="session")
def launch(tmp_path_factory):
    """Calls a function of a module in this folder, in new processes that have empty disks.

    It gives the result, or with `ranks` a list of them. With `killed`, every rank must die.
    """

    def run(module, function, *, ranks=1, killed=False, **arguments):
        folder = tmp_path_factory.mktemp("job")
        job = {"module": module, "function": function, "arguments": arguments, "ranks": ranks}
        job |= {"folder": folder, "environment": {**os.environ, **SETTINGS}}
        print(json.dumps(job, default=str), file=launcher.stdin, flush=True)
        statuses = json.loads(launcher.stdout.readline())
        assert statuses == [-signal.SIGKILL * killed] * ranks, (folder / "log").read_text()
        if killed:
            return None
        results = [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(ranks)]
        return results if ranks > 1 else results[0]

    command = [sys.executable, "-m", "tests.integrations.trainers.launcher"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env={**os.environ, **SETTINGS}, **pipes) as launcher:
        yield run


def _jobs(request, module, *peers):
    for name in ("torch", *peers):
        if importlib.util.find_spec(name) is None:  # Only the launcher pays for importing them.
            missing(name)
    return partial(request.getfixturevalue("launch"), module)


@pytest.fixture
def lightning(request):
    return _jobs(request, "lightning_jobs", "lightning", "s3fs")


@pytest.fixture
def transformers(request):
    return _jobs(request, "transformers_jobs", "transformers", "accelerate", "peft")
