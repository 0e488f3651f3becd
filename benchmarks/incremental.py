"""Incremental runs against plain ones, with a real bfloat16 model."""

import os
import shutil

from benchmarks.contenders import Work, _tensorquay

MODEL = "HuggingFaceTB/SmolLM2-135M"
PLAIN = "a plain run"


def _change(state, share, seed):
    """Gives a share of the elements random bits, which compress worse than a trainer's changes."""
    import numpy as np

    random = np.random.default_rng(seed)
    for array in state.values():
        bits = array.reshape(-1).view("uint16")
        if share == 1:
            bits ^= seed + 1
        else:
            chosen = random.choice(
                bits.size, round(share * bits.size), replace=False, shuffle=False
            )
            bits[chosen] ^= random.integers(1, 1 << 16, len(chosen), "uint16")


def _trained(source, url, incremental, share, steps):
    """A new run after some steps, and the state for its next."""
    tq = _tensorquay(url)
    if "://" not in url:
        shutil.rmtree(url, ignore_errors=True)
    elif tq.fs.exists(url):
        tq.fs.rmtree(url)
    state, run = tq.load(source), tq.CheckpointManager(url, keep=2, incremental=incremental)
    for step in range(steps):
        run.save(step, state)
        _change(state, share, step)
    return tq, run, state


def save_everything(source, url, incremental):
    _, run, state = _trained(source, url, incremental, 1, 3)
    return Work(lambda: run.save(3, state), lambda _: run.load())


def save_and_follow(source, url, incremental):
    tq, run, state = _trained(source, url, incremental, 0.01, 3)
    held = (follower := tq.CheckpointManager(url)).load()

    def work():
        run.save(3, state)
        return follower.load(3, into=held, since=2 if incremental else None)

    return Work(work)


def load(url):
    import ml_dtypes  # noqa: F401 - Its import would add the same to both, and flatter the ratio.

    tq = _tensorquay(url)
    return Work(lambda: tq.load(url))


def _case(title, function, source, url, target, environment=None):
    from benchmarks.cases import OURS, Case, enter

    name = f"incremental.{function}"
    entrants = {
        label: enter(name, source=source, url=url, incremental=label == OURS)
        for label in (OURS, PLAIN)
    }
    return Case(title, entrants, [target], None, environment or {})


def _source():
    from huggingface_hub import hf_hub_download

    return hf_hub_download(MODEL, "model.safetensors")


def everything_changed(inputs, is_remote):
    from benchmarks.cases import Ratio
    from benchmarks.remote import BUCKET

    url = f"s3://{BUCKET}/run" if is_remote else inputs.path("run")
    environment = inputs.remote(False).environment if is_remote else None
    title = f"Incremental save, everything changed, {'remote' if is_remote else 'local'}"
    return _case(title, "save_everything", _source(), url, Ratio(PLAIN, 1.15), environment)


def followed(inputs, is_capped):
    from benchmarks.cases import faster
    from benchmarks.remote import BUCKET

    remote = inputs.remote(False)
    title = f"Save and follow, 1% changed{', 85 MB/s in all' if is_capped else ''}"
    environment = remote.capped_environment if is_capped else remote.environment
    target = faster(PLAIN, 5 if is_capped else 1)
    return _case(title, "save_and_follow", _source(), f"s3://{BUCKET}/run", target, environment)


def cold_load(inputs, last, chain):
    """Of a step just before a new base, which is the slowest to load."""
    import tensorquay as tq
    from benchmarks.cases import OURS, Case, Ratio, enter
    from benchmarks.remote import BUCKET

    remote, state = inputs.remote(False), tq.load(_source())
    urls = {OURS: f"s3://{BUCKET}/chain-{last}", PLAIN: f"s3://{BUCKET}/plain-{last}"}
    run = tq.CheckpointManager(urls[OURS], keep=1, incremental=True, storage_options=remote.login)
    for step in range(last + 1):
        _change(state, 0.01, step)
        run.save(step, state)
    tq.CheckpointManager(urls[PLAIN], storage_options=remote.login).save(step, state)
    entrants = {
        label: enter("incremental.load", url=os.path.join(url, f"step-{step:08}"))
        for label, url in urls.items()
    }
    title = f"Remote load of a step with {chain}"
    return Case(title, entrants, [Ratio(PLAIN, 3)], None, remote.environment)
