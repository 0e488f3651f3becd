import re
import signal
import subprocess
import sys
from pathlib import Path

import tensorquay as tq
from tests.support.requirements import need_module
from tests.support.states import assert_same

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_and_resume.py"

# Runs the example, prints a hash of every update's gradients and weights, and dies when told.
WATCHER = """
import hashlib, itertools, os, runpy, signal, sys
from torch.optim.optimizer import register_optimizer_step_post_hook

updates, last_update, sys.argv = itertools.count(1), int(sys.argv[1]), sys.argv[2:]

def watch(optimizer, *_):
    weights = optimizer.param_groups[0]["params"]
    tensors = [*weights, *(weight.grad for weight in weights)]
    bits = b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)
    print("update", hashlib.sha256(bits).hexdigest(), flush=True)
    if next(updates) == last_update:
        os.kill(os.getpid(), signal.SIGKILL)

register_optimizer_step_post_hook(watch)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def train(url, killed_at=0):
    """Gives the step that it resumed after, and the hash of each update."""
    example = [EXAMPLE, url, "--steps", "60", "--save-every", "10"]
    command = [sys.executable, "-c", WATCHER, str(killed_at), *example]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == (-signal.SIGKILL if killed_at else 0), result.stderr
    resumed = re.match(r"resuming after step (\d+)", result.stdout)
    return int(resumed[1]) if resumed else 0, re.findall(r"update (\w+)", result.stdout)


def test_a_killed_run_resumes_from_s3_with_the_gradients_and_weights_of_an_unbroken_one(
    s3, tmp_path, monkeypatch
):
    need_module("torch")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    _, unbroken = train(tmp_path)
    assert len(set(unbroken)) == 60

    url = f"{s3.url}/run"
    assert train(url, killed_at=31) == (0, unbroken[:31])
    resumed_after, updates = train(url)
    assert resumed_after in (20, 30)  # The kill comes as step 30 is saved in the background.
    assert updates == unbroken[resumed_after:]
    assert_same(tq.CheckpointManager(url).load(), tq.CheckpointManager(tmp_path).load(60))
