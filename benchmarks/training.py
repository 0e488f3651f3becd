"""The training time that a background save costs: the pause, and the slowdown after it."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.contenders import Work, _tensorquay
from benchmarks.incremental import _source

_BASELINE_SECONDS = 1.5


class Saver(NamedTuple):
    start: Callable
    """Starts a background save, and gives its future."""
    outcome: Callable
    """From that future, what was saved."""


def as_bytes(state):
    """The fingerprint goes through NumPy, which has no bfloat16 and no GPU."""
    import torch

    return {name: tensor.cpu().view(torch.uint8) for name, tensor in state.items()}


def _state(source, device):
    from safetensors.torch import load_file

    return {name: tensor.to(device, copy=True) for name, tensor in load_file(source).items()}


def tensorquay_saver(source, url, device):
    tq, state = _tensorquay(url), _state(source, device)
    return Saver(
        lambda: tq.save_async(url, state), lambda it: it.result() or as_bytes(tq.load(url))
    )


def dcp_saver(source, url, device, staging=None, **options):
    """With `staging`, which has the stager's options that are on, saves reuse one copy."""
    import torch
    import torch.distributed.checkpoint as dcp

    state, options["no_dist"] = _state(source, device), not torch.distributed.is_initialized()
    if staging is not None:
        from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

        off = dict.fromkeys(vars(StagingOptions()), False)
        options["async_stager"] = DefaultStager(StagingOptions(**off | staging))

    def outcome(future):
        future.result()
        loaded = {name: torch.zeros_like(it, device="cpu") for name, it in state.items()}
        dcp.load(loaded, checkpoint_id=url, no_dist=True)
        return as_bytes(loaded)

    return Saver(lambda: dcp.async_save(state, checkpoint_id=url, **options), outcome)


def _training_step():
    """Many small operations from one Python thread, like a trainer that keeps a GPU fed."""
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(24)))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-4), torch.ones(8, 32)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def _time_lost(saver):
    import torch

    step = _training_step()

    def steps_until(is_over):
        count, threads = 0, torch.get_num_threads()
        torch.set_num_threads(1)  # Or torch's idle threads spin on every other core.
        while not is_over():
            step()
            count += 1
        torch.set_num_threads(threads)
        return count

    def usual_step():
        started = time.perf_counter()
        count = steps_until(lambda: time.perf_counter() > started + _BASELINE_SECONDS)
        return (time.perf_counter() - started) / count

    def run():
        started = time.perf_counter()
        future = saver.start()
        return future, time.perf_counter() - started, steps_until(future.done)

    def lost(seconds, result):
        _, pause, steps = result
        return max(
            pause, seconds - steps * (before + usual_step()) / 2
        )  # Noise cannot undo a pause.

    step()
    saver.start().result()
    before = usual_step()
    return Work(run, lambda result: saver.outcome(result[0]), seconds=lost)


def tensorquay_time_lost(source, url):
    return _time_lost(tensorquay_saver(source, url, "cpu"))


def dcp_time_lost(source, url, mode, staging=None):
    import torch.distributed as dist
    from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")  # For its process mode.
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    kind = AsyncCheckpointerType(mode)
    return _time_lost(dcp_saver(source, url, "cpu", staging, async_checkpointer_type=kind))


def time_lost(inputs):
    from benchmarks.cases import OURS, Case, enter, faster

    def dcp(mode, staging=None):
        job = {"source": _source(), "url": inputs.path("training-dcp")}
        return enter("training.dcp_time_lost", mode=mode, staging=staging, **job)

    entrants = {
        OURS: enter("training.tensorquay_time_lost", source=_source(), url=inputs.path("training")),
        "dcp.async_save, thread": dcp("thread"),
        "dcp.async_save, thread, staging reused": dcp("thread", {}),
        "dcp.async_save, process": dcp("process", {"use_shared_memory": True}),
    }
    title = "Training time lost to a background save"
    return Case(title, entrants, [faster("dcp.async_save, thread", 5)])
