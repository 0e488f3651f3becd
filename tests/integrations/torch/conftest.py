import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.requirements import need_module

ROOT = Path(__file__).parents[3]
MOST_SECONDS = 200


@pytest.fixture(scope="session")
def loopback():
    return {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


@pytest.fixture(scope="session")
def torchrun(tmp_path_factory, loopback):
    """`torchrun(size, function, *arguments)` gives what the function returned on each rank.

    It runs in real processes, with a gloo process group on loopback. `killed` is a rank that
    must die, and whose result is None.
    """
    need_module("torch")
    command = [sys.executable, "-m", "tests.integrations.torch.launcher"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def launch(size, function, *arguments, killed=None):
        folder = tmp_path_factory.mktemp("ranks")
        module = Path(function.__code__.co_filename).relative_to(ROOT).with_suffix("")
        job = {
            "size": size,
            "module": ".".join(module.parts),
            "function": function.__name__,
            "arguments": arguments,
            "folder": folder,
            "killed": killed,
            "seconds": MOST_SECONDS,
            "environment": {**os.environ, **loopback, "TMPDIR": folder},
        }
        print(json.dumps(job, default=str), file=launcher.stdin, flush=True)
        status = int(launcher.stdout.readline())
        files = [folder / str(rank) for rank in range(size)]
        dead = [rank for rank, file in enumerate(files) if not file.exists()]
        expected = (0, []) if killed is None else (1, [killed])
        assert (status, dead) == expected, (folder / "log").read_text()
        return [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]

    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as launcher:
        yield launch
