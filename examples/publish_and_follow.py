"""A trainer publishes bfloat16 weights at every step, and a follower fetches only what changed.

    python examples/publish_and_follow.py train s3://models/policy
    python examples/publish_and_follow.py follow s3://models/policy    # In another terminal.

As in reinforcement learning, the learning rate is small, so most steps of the float32 weights are
too small to change their bfloat16 copies. A local folder works as well.
"""

import argparse
import time

import torch
from torch import nn

import tensorquay as tq

VOCABULARY, WIDTH = 1024, 512


def build_model():
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.GELU())]
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))


def train(url, steps):
    model = build_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    run = tq.CheckpointManager(url, keep=3, incremental=True)
    for step in range(1, steps + 1):
        tokens = torch.randint(VOCABULARY, (64,))
        loss = nn.functional.cross_entropy(model(tokens), (5 * tokens + 3) % VOCABULARY)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        weights = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
        run.save_async(step, weights, metrics={"loss": loss})
        print(f"step {step}: loss {loss.item():.4f}", flush=True)
    run.wait()


def follow(url, steps):
    model, run, held = build_model().bfloat16(), tq.CheckpointManager(url), None
    size = sum(weight.nbytes for weight in model.parameters())
    while held != steps:
        if (latest := run.latest_step()) in (None, held):
            time.sleep(0.05)
            continue
        before = tq.stats().fetched_bytes
        try:
            run.load(latest, into=model, since=held)
        except (tq.AbortedError, tq.NotFoundError):  # The trainer has already deleted that step.
            continue
        held, share = latest, (tq.stats().fetched_bytes - before) / size
        with torch.no_grad():
            score = model(torch.arange(8)).float().sum().item()
        print(f"step {held}: fetched {share:.1%} of the model, which scores {score}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("role", choices=("train", "follow"))
    parser.add_argument("url", help="the run's folder")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    {"train": train, "follow": follow}[options.role](options.url, options.steps)
