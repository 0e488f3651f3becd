"""Flax runs that are killed and resumed. Functions that are no tests run in each process."""

import contextlib
import io
import os
import runpy
import signal
import sys
from pathlib import Path

import pytest

import tensorquay as tq
from tests.support.requirements import need_module
from tests.support.saves import hooked

jax, optax, nnx = map(need_module, ["jax", "optax", "flax.nnx"])
EXAMPLE = str(Path(__file__).parents[3] / "examples/jax_checkpoint.py")


def signalled(url, number, operation, words):
    """The last process sends itself a signal at a certain call to the storage."""

    def hook(call, proceed):
        is_last = jax.process_index() == jax.process_count() - 1
        if is_last and call.operation == operation and words in call.path:
            os.kill(os.getpid(), number)
        return proceed()

    return hooked(url, hook)


def killed_while_saving_step_6(url):
    return signalled(url, signal.SIGKILL, "writable_file.close", "6/model")


def run_example(url, size, steps, ending=None):
    """Gives the lines that it printed, and its exit status."""
    if ending == "SIGKILL":
        url = killed_while_saving_step_6(url)
    elif ending == "SIGTERM":
        url = signalled(url, signal.SIGTERM, "writable_file.close", "2/model")
    sys.argv = [EXAMPLE, url, "--steps", str(steps), "--save-every", "2"]
    if size > 1:
        sys.argv += ["--join", os.environ["TEST_ADDRESS"], "--host", os.environ["TEST_RANK"]]
        sys.argv += ["--hosts", str(size)]
    with contextlib.redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit) as end:
        runpy.run_path(EXAMPLE, run_name="__main__")
    return output.getvalue().splitlines(), end.value.code


def stored_bytes(url, step):
    tensors = tq.CheckpointManager(url).load(step, names="*", framework="numpy", verify=True)
    return {name: (it.dtype, it.shape, it.tobytes()) for name, it in tensors.items()}


@pytest.mark.parametrize("size", [1, 2])
def test_the_example_is_killed_and_resumes_bit_for_bit(hosts, s3, size):
    whole, broken = f"{s3.url}/whole", f"{s3.url}/broken"
    hosts(size, run_example, whole, size, 8, joined=False)
    hosts(size, run_example, broken, size, 8, "SIGKILL", joined=False, killed=True)
    assert tq.CheckpointManager(broken).steps() == [2, 4]
    resumed = hosts(size, run_example, broken, size, 8, joined=False)
    assert resumed[0] == (["resumed at step 4", "step 6", "step 8"], 0)
    assert stored_bytes(broken, 8) == stored_bytes(whole, 8) != stored_bytes(whole, 6)


def test_sigterm_to_one_host_commits_a_step_on_all_and_fewer_hosts_go_on(hosts, s3):
    (lines, status), other = hosts(2, run_example, s3.url, 2, 10**9, "SIGTERM", joined=False)
    step = tq.CheckpointManager(s3.url).latest_step()
    assert (lines[-1], status, other) == (f"stopped at step {step}", 143, ([], 143))
    resumed = hosts(1, run_example, s3.url, 1, step + 1, joined=False)
    assert resumed == [([f"resumed at step {step}", f"step {step + 1}"], 0)]


def train_nnx(url, is_killed=False):
    def build():
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        model = nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs), nnx.Linear(8, 4, rngs=rngs))
        return model, nnx.Optimizer(model, optax.adamw(0.01), wrt=nnx.Param)

    @nnx.jit
    def advance(model, optimizer, batch):
        optimizer.update(model, nnx.grad(lambda it: optax.l2_loss(it(batch), batch).mean())(model))

    run = tq.CheckpointManager(killed_while_saving_step_6(url) if is_killed else url)
    if done := run.latest_step():
        graph, template = nnx.split(nnx.eval_shape(build))
        model, optimizer = nnx.merge(graph, run.load(like=template))
    else:
        model, optimizer = build()
    for step in range((done or 0) + 1, 9):
        advance(model, optimizer, jax.random.normal(jax.random.key(step), (16, 4)))
        if step % 2 == 0:
            run.save_async(step, nnx.state((model, optimizer)))
    run.wait()
    return done


def test_an_nnx_run_is_killed_and_resumes_bit_for_bit(hosts, s3):
    whole, broken = f"{s3.url}/whole", f"{s3.url}/broken"
    hosts(1, train_nnx, whole, joined=False)
    hosts(1, train_nnx, broken, True, joined=False, killed=True)
    assert hosts(1, train_nnx, broken, joined=False) == [4]
    assert stored_bytes(broken, 8) == stored_bytes(whole, 8) != stored_bytes(whole, 6)
