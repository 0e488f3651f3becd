"""Trains a small FSDP model, saves in the background, and resumes on any number of ranks.

torchrun --nproc-per-node 2 examples/torchrun_checkpoint.py s3://models/run --steps 20
torchrun --nproc-per-node 3 examples/torchrun_checkpoint.py s3://models/run --steps 40

If any rank gets SIGTERM, all ranks commit the step that they are in, and exit.
"""

import argparse
import signal
import sys
import threading

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tensorquay as tq


def say(message):
    if dist.get_rank() == 0:
        print(message, flush=True)


def on_any_rank(is_true):
    flag = torch.tensor(int(is_true))  # With NCCL, put it on this rank's GPU.
    dist.all_reduce(flag, dist.ReduceOp.MAX)
    return bool(flag)


def train(url, last_step, save_every):
    """Returns whether the training reached its last step."""
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 50), torch.nn.GELU(), torch.nn.Linear(50, 16))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    data = torch.Generator().manual_seed(dist.get_rank())

    def state(step):
        weights, moments = model.state_dict(), optimizer.state_dict()
        generator = tq.PerRank(data.get_state())
        return {"model": weights, "optimizer": moments, "data": generator, "step": step}

    run = tq.CheckpointManager(url, keep=2, coordinator=tq.integrations.torch.coordinator())
    done = 0
    if run.latest_step() is not None:
        # Each rank fetches only its own rows.
        saved = run.load(into={"model": model, "optimizer": optimizer})
        done = saved["step"]
        if saved["data"].values is None:
            data.set_state(saved["data"].value)
            say(f"resumed at step {done}")
        else:
            data.manual_seed(done * dist.get_world_size() + dist.get_rank())
            say(f"resumed at step {done}, which {len(saved['data'].values)} ranks saved")

    for step in range(done + 1, last_step + 1):
        batch = torch.randn(32, 16, generator=data)
        loss = torch.nn.functional.mse_loss(model(batch), batch.flip(1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step < last_step and on_any_rank(terminated.is_set()):
            run.save(step, state(step))
            say(f"stopped at step {step}")
            return False
        if step % save_every == 0 or step == last_step:
            run.save_async(step, state(step))
            say(f"step {step}: loss {loss.item():.4f}")
    run.wait()
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("url", help="a folder that every rank can reach")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save-every", type=int, default=10)
    options = parser.parse_args()
    dist.init_process_group("gloo")
    try:
        finished = train(options.url, options.steps, options.save_every)
    finally:
        dist.destroy_process_group()
    sys.exit(0 if finished else 128 + signal.SIGTERM)  # A scheduler restarts only a failed job.


if __name__ == "__main__":
    main()
