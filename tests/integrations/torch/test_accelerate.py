"""accelerate's two lines, killed amid an upload to S3 and resumed on an empty disk."""

import os
import signal
from importlib.util import find_spec

import pytest

import tensorquay as tq
from tests.integrations.torch.models import torch
from tests.support.requirements import missing
from tests.support.saves import hooked

if find_spec("accelerate") is None:
    missing("accelerate")


def train(url, disk, stages):
    """Each stage is a new job. Gives the step that it starts from, and its last values."""
    from accelerate import Accelerator

    os.environ["XDG_CACHE_HOME"] = f"{disk}/{os.environ['RANK']}"
    accelerator = Accelerator(cpu=True)
    rank, size = accelerator.process_index, accelerator.num_processes
    coordinator = tq.integrations.torch.coordinator() if size > 1 else None

    def die(call, proceed):
        result = proceed()
        is_last = call.operation == "writable_file.close" and f"states_{size - 1}" in call.path
        if is_last and "step-00000006" in call.path:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    def job(stage):
        accelerator.free_memory()
        # A resumed job must not depend on its seed.
        torch.manual_seed(rank + 100 * (stage == "resumed"))
        layers = torch.nn.Linear(8, 16), torch.nn.Dropout(), torch.nn.Linear(16, 1)
        model = torch.nn.Sequential(*layers)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        place = {"unbroken": f"{url}-unbroken", "killed": hooked(url, die), "resumed": url}[stage]
        run = tq.CheckpointManager(place, keep=2, coordinator=coordinator)
        if done := run.latest_step() or 0:
            accelerator.load_state(run.snapshot())
        for step in range(done + 1, 9):
            accelerator.backward(model(torch.randn(4, 8)).square().mean())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if step % 2 == 0:
                with run.folder(step, background=stage == "resumed") as path:
                    accelerator.save_state(path)
        run.wait()
        return done, [it.tolist() for it in (*model.parameters(), torch.rand(1))]

    if "killed" in stages:  # torchrun tells the survivor, which then stops waiting.
        signal.signal(signal.SIGTERM, lambda *_: setattr(coordinator, "timeout", 0.3))
    try:
        return [job(stage) for stage in stages]
    except tq.DeadlineExceededError as error:
        return error


@pytest.mark.parametrize("size", [1, 2])
def test_a_killed_run_resumes_bit_for_bit(torchrun, s3, tmp_path, size):
    url = f"{s3.url}/run"
    torchrun(size, train, url, tmp_path / "old", ["killed"], killed=size - 1)
    assert tq.CheckpointManager(url).steps() == [2, 4]
    assert any("step-00000006/random_states" in key for key in s3.keys())  # noqa: SIM118
    results = torchrun(size, train, url, tmp_path / "empty", ["resumed", "unbroken"])
    for resumed, unbroken in results:
        assert (resumed[0], unbroken[0]) == (4, 0)
        assert resumed[1] == unbroken[1]
    assert tq.fs.listdir(url) == ["step-00000006", "step-00000008"]
    assert f"random_states_{size - 1}.pkl" in tq.fs.listdir(f"{url}/step-00000008")
