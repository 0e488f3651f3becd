import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.requirements import need_module

ROOT = Path(__file__).parents[3]
MOST_SECONDS = 200


@pytest.fixture(scope="session")
def hosts(tmp_path_factory):
    """`hosts(size, function, *arguments)` gives what the function returned in each process.

    Each has `devices` CPU devices, and `jax.distributed` has joined them on loopback, unless
    `joined` is false. With `killed`, the last process must die of SIGKILL.
    """
    need_module("jax")
    modules = "flax.nnx", "flax.training.train_state", "optax"
    command = [sys.executable, "-m", "tests.integrations.jax.launcher", *modules]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    compiling = {  # Compiling is most of what these tests cost.
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path_factory.mktemp("compiled")),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def launch(size, function, *arguments, devices=2, joined=True, killed=False):
        folder = tmp_path_factory.mktemp("hosts")
        module = Path(function.__code__.co_filename).relative_to(ROOT).with_suffix("")
        environment = {k: v for k, v in os.environ.items() if "_proxy" not in k.lower()}
        environment["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={devices}"
        job = {
            "size": size,
            "joined": joined,
            "module": ".".join(module.parts),
            "function": function.__name__,
            "arguments": arguments,
            "folder": folder,
            "seconds": MOST_SECONDS,
            "environment": environment,
        }
        print(json.dumps(job, default=str), file=launcher.stdin, flush=True)
        codes = json.loads(launcher.stdout.readline())
        is_expected = codes[-1] == -signal.SIGKILL if killed else not any(codes)
        assert is_expected, (folder / "log").read_text()
        files = [] if killed else [folder / str(rank) for rank in range(size)]
        return [pickle.loads(file.read_bytes()) for file in files]

    environment = {**os.environ, **compiling, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as launcher:
        yield launch
