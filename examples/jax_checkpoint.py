"""Trains a small sharded Flax model, saves in the background, and resumes on any number of hosts.

python examples/jax_checkpoint.py s3://models/run --steps 20
python examples/jax_checkpoint.py s3://models/run --steps 40 --hosts 2 --host 0 --join ADDRESS:PORT

Each host runs the second line, with its own number. If one of them gets SIGTERM, all commit the
same step, and exit.
"""

import argparse
import signal
import sys

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training import train_state
from jax.experimental.multihost_utils import reached_preemption_sync_point
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import tensorquay as tq


class Model(nn.Module):
    @nn.compact
    def __call__(self, batch):
        hidden = nn.gelu(nn.Dense(48)(batch))
        return nn.Dense(24)(nn.Dropout(0.1, deterministic=False)(hidden))


class TrainState(train_state.TrainState):
    key: jax.Array


MODEL, OPTIMIZER = Model(), optax.adamw(optax.cosine_decay_schedule(0.01, 1000))


def new_state():
    first, key = jax.random.split(jax.random.key(0))
    params = MODEL.init(first, np.zeros((1, 24), np.float32))["params"]
    return TrainState.create(apply_fn=MODEL.apply, params=params, tx=OPTIMIZER, key=key)


def train_step(state):
    key, data, dropout = jax.random.split(state.key, 3)
    batch = jax.random.normal(data, (32, 24))

    def loss(params):
        guess = state.apply_fn({"params": params}, batch, rngs={"dropout": dropout})
        return optax.l2_loss(guess, batch[:, ::-1]).mean()

    return state.apply_gradients(grads=jax.grad(loss)(state.params), key=key)


def say(message):
    if jax.process_index() == 0:
        print(message, flush=True)


def train(url, last_step, save_every):
    """Returns whether the training reached its last step."""
    mesh = Mesh(np.array(jax.devices()), "rows")

    def placed(leaf):
        sharding = NamedSharding(mesh, PartitionSpec("rows") if leaf.ndim == 2 else PartitionSpec())
        return jax.ShapeDtypeStruct(
            leaf.shape, leaf.dtype, sharding=sharding, weak_type=leaf.weak_type
        )

    template = jax.tree.map(placed, jax.eval_shape(new_state))
    shardings = jax.tree.map(lambda leaf: leaf.sharding, template)
    advance = jax.jit(train_step, out_shardings=shardings, donate_argnums=0)

    run = tq.CheckpointManager(url, keep=2, coordinator=tq.integrations.jax.coordinator())
    if run.latest_step() is None:
        state = jax.jit(new_state, out_shardings=shardings)()
    else:
        state = run.load(like=template)  # Each host fetches only its own rows.
        say(f"resumed at step {state.step}")

    for step in range(int(state.step) + 1, last_step + 1):
        state = advance(state)
        if step < last_step and reached_preemption_sync_point(step):
            run.save(step, state)
            say(f"stopped at step {step}")
            return False
        if step % save_every == 0 or step == last_step:
            run.save_async(step, state)  # It copies the state, so the next step may donate it.
            say(f"step {step}")
    run.wait()
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("url", help="a folder that every host can reach")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--join", help="an address of host 0, with a free port")
    parser.add_argument("--hosts", type=int, default=1)
    parser.add_argument("--host", type=int, default=0)
    options = parser.parse_args()
    if options.join:  # On TPUs and under Slurm, initialize() needs no arguments.
        jax.distributed.initialize(
            options.join,
            options.hosts,
            options.host,
            coordinator_bind_address=options.join,
            cluster_detection_method="deactivate",
        )
    finished = train(options.url, options.steps, options.save_every)
    sys.exit(0 if finished else 128 + signal.SIGTERM)  # A scheduler restarts only a failed job.


if __name__ == "__main__":
    main()
