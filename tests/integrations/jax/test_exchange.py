"""Hosts that divide the same rows. Functions that are no tests run in each process."""

import os
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tensorquay as tq
from tests.integrations.jax.test_arrays import (
    COLUMNS,
    NamedSharding,
    P,
    abstract,
    assert_holds,
    coordinator,
    grid,
    jax,
    spread,
)


def any_bits(shape, dtype):
    """Random bytes, so NaNs with every payload are among the values."""
    nbytes = np.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(nbytes).bytes(nbytes), dtype).reshape(shape)


CASES = {
    "float32": (any_bits((1001, 512), np.float32), COLUMNS),  # More than a round and a batch.
    "bfloat16": (any_bits((301, 256), ml_dtypes.bfloat16), P(None, "host")),
    "float8": (any_bits((302, 512), ml_dtypes.float8_e4m3fn), P("device", "host")),
    "bool": (any_bits((301, 512), np.uint8) > 127, P(None, ("device", "host"))),
    "float64": (any_bits((1, 151, 128), np.float64), P(None, None, "host")),
    "complex64": (any_bits((3, 50, 128), np.complex64), P(None, "device", "host")),
}
VALUES = {name: values for name, (values, _) in CASES.items()}


@pytest.fixture
def run(tmp_path):
    run = tq.CheckpointManager(tmp_path, checksum_chunk="4KiB")
    for step in (1, 2):
        run.save(step, VALUES)
    return tmp_path


def restore(run, names=tuple(CASES), **options):
    """Gives how many times the stored bytes this host has fetched."""
    like = {name: abstract(VALUES[name], NamedSharding(grid(), CASES[name][1])) for name in names}
    counts = []
    loaded = run.load(names=names, like=like, progress=lambda *it: counts.append(it), **options)
    for name in names:
        assert_holds(loaded[name], VALUES[name], like[name].sharding)
    return round(counts[-1][0] / sum(VALUES[name].nbytes for name in names), 1)


def restore_together_and_apart(folder):
    tq.configure(io={"max_buffer_bytes": "2MiB"})
    run = tq.CheckpointManager(folder, coordinator=(c := coordinator()))
    mesh = getattr(jax, "set_mesh", nullcontext)(grid())
    with mesh, jax.transfer_guard("disallow"):
        assert restore(run) == 0.5

    narrow = abstract(np.zeros((1001, 512), np.float16), NamedSharding(grid(), COLUMNS))
    with pytest.warns(RuntimeWarning, match="overflow"):
        cast = run.load(names=["float32"], like={"float32": narrow})["float32"]
    with np.errstate(all="ignore"):
        assert_holds(cast, VALUES["float32"].astype(np.float16), narrow.sharding)

    # Each of these would hang, or mix tensors up, if it entered the collective.
    assert restore(run, ["bool", "bfloat16"][c.rank :]) >= 1
    with ThreadPoolExecutor() as pool:
        assert (pool.submit(restore, run).result() if c.rank else restore(run)) >= 1
    with ThreadPoolExecutor() as pool:
        started, done = threading.Event(), threading.Event()
        if c.rank:  # It could be a training loop, with collectives of its own.
            pool.submit(lambda: (started.set(), done.wait()))
            started.wait()
        try:
            assert restore(run) >= 1
        finally:
            done.set()
    if c.rank:
        assert restore(tq.CheckpointManager(folder)) >= 1
        run.load(framework="numpy")
    else:
        assert restore(run) >= 1

    if c.rank:  # Only this host reads the last row, and the other one needs half of it.
        (file,) = max(Path(folder).iterdir()).glob("*.safetensors")
        with file.open("r+b") as stored:
            stored.seek(stored.read().index(VALUES["float32"][-1].tobytes()))
            stored.write(b"damage")
    with pytest.raises(tq.DataLossError, match="last good step is 1"):
        restore(run)
    with pytest.warns(UserWarning, match="loading step 1 instead"):
        assert restore(run, fallback=True) == 0.5


def test_hosts_share_the_reading_only_when_all_can_and_fail_together(hosts, run):
    hosts(2, restore_together_and_apart, run)


def restore_a_large_patched_array(folder):
    values = any_bits((2050, 2048), np.uint32).copy()
    run = tq.CheckpointManager(
        folder, incremental=True, checksum_chunk="16KiB", coordinator=coordinator()
    )
    for step in (1, 2):
        values[::7, step] += 1
        run.save(step, {"a": spread(values, NamedSharding(grid(), P("host")))})
    assert list(Path(folder).rglob("*.patch"))
    tq.configure(io={"max_buffer_bytes": "2MiB"})
    like, counts = {"a": abstract(values, NamedSharding(grid(), P(None, "host")))}, []
    run.load(like=like)  # It compiles.
    tracemalloc.start()
    loaded = run.load(like=like, progress=lambda done, _: counts.append(done))
    peak = tracemalloc.get_traced_memory()[1]
    assert_holds(loaded["a"], values, like["a"].sharding)
    return counts[-1] / values.nbytes, peak - values.nbytes // 2


def test_a_large_array_of_an_incremental_step_is_exchanged_within_the_budget(hosts, tmp_path):
    for fetched, extra_memory in hosts(2, restore_a_large_patched_array, tmp_path, devices=1):
        assert fetched == pytest.approx(0.5, abs=0.02)
        assert extra_memory < 6 << 20


def restore_without_collectives(folder):
    jax.config.update(
        "jax_cpu_collectives_implementation", None if hasattr(jax, "set_mesh") else "none"
    )
    address, rank = os.environ["TEST_ADDRESS"], int(os.environ["TEST_RANK"])
    jax.distributed.initialize(address, 2, rank, [0], coordinator_bind_address=address)
    return restore(tq.CheckpointManager(folder, coordinator=coordinator()))


def test_hosts_without_collectives_each_fetch_their_rows(hosts, run):
    assert min(hosts(2, restore_without_collectives, run, joined=False)) >= 1
