"""Trains a small language model, and goes on from its last checkpoint when started again.

    python examples/train_and_resume.py s3://models/run

Kill it at any moment, with `kill -9` if you like, and run the same command. It ends with the same
weights, bit for bit, as a run that was never interrupted. A local folder works as well.
"""

import argparse
import random

import numpy as np
import torch
from torch import nn

import tensorquay as tq

VOCABULARY, WIDTH = 64, 32


def build_model():
    model = nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH),
        nn.Linear(WIDTH, WIDTH),
        nn.GELU(),
        nn.Dropout(0.1),
        nn.LayerNorm(WIDTH),
        nn.Linear(WIDTH, VOCABULARY, bias=False),
    )
    model[-1].weight = model[0].weight  # Tied, and so stored once.
    return model


def next_batch(generator):
    """Tokens and their successors. Python, NumPy and, in dropout, torch all draw random numbers."""
    tokens = torch.from_numpy(generator.integers(VOCABULARY, size=random.randint(48, 64)))
    return tokens, (5 * tokens + 3) % VOCABULARY


def train(url, steps, save_every):
    random.seed(0)
    torch.manual_seed(0)
    generator = np.random.default_rng(0)
    model = build_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    run, done = tq.CheckpointManager(url, keep=3), 0
    if run.latest_step() is not None:
        state = run.load(fallback=True)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        scheduler.load_state_dict(state["scheduler"])
        random.setstate(state["random"]["python"])
        generator.bit_generator.state = state["random"]["numpy"]
        torch.set_rng_state(state["random"]["torch"])
        done = state["step"]
        print(f"resuming after step {done}", flush=True)

    for step in range(done + 1, steps + 1):
        tokens, targets = next_batch(generator)
        loss = nn.functional.cross_entropy(model(tokens), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if step % save_every == 0 or step == steps:
            state = {
                "model": model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "scheduler": scheduler.state_dict(),
                "random": {
                    "python": random.getstate(),
                    "numpy": generator.bit_generator.state,
                    "torch": torch.get_rng_state(),
                },
                "step": step,
            }
            run.save_async(step, state, metrics={"loss": loss})
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
    run.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", help="the run's folder")
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--save-every", type=int, default=500)
    train(**vars(parser.parse_args()))
