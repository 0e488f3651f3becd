"""What loads cost, counted at the server."""

import threading

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.tensor_io._read import spans
from tests.support.states import assert_same, random_array


@pytest.fixture(scope="module")
def model():
    sizes = {"embed": 9_000_000, "norm": 384, "dense": 3_000_000, "bias": 384}
    return {name: random_array(size, "float32", size) for name, size in sizes.items()}


@pytest.mark.parametrize("name", ["model.safetensors", "folder"])
def test_a_model_survives_s3(s3, model, name):
    tq.save(f"{s3.url}/{name}", model, max_shard_size="20MB")
    assert_same(tq.load(f"{s3.url}/{name}", verify=True), model)


def test_one_small_tensor_costs_little_and_nothing_the_second_time(s3_relay, model):
    tq.save(url := f"{s3_relay.url}/model.safetensors", model)
    s3_relay.reset()
    assert_same(tq.load(url, names="norm"), {"norm": model["norm"]})
    assert len(s3_relay.requests) <= 4
    assert s3_relay.body_bytes <= 3 << 20
    s3_relay.reset()
    assert_same(tq.load(url, names="norm"), {"norm": model["norm"]})
    assert s3_relay.body_bytes == 0


def test_a_full_load_fetches_each_byte_once_and_leaves_the_cache_alone(s3_relay, model):
    tq.save(url := f"{s3_relay.url}/model.safetensors", model)
    s3_relay.reset()
    tq.load(url)
    assert s3_relay.body_bytes <= tq.fs.stat(url).size
    assert tq.stats().cached_bytes <= 1 << 20


def test_requests_grow_with_bytes_and_not_with_tensors(s3_relay):
    state = {f"t{n}": np.full(1000, n, "int32") for n in range(5000)}
    tq.save(url := f"{s3_relay.url}/many.safetensors", state)
    assert_same(tq.load(url), state)
    assert len(s3_relay.requests) <= 15


@pytest.mark.parametrize(("dtype", "requests"), [(None, range(2, 5)), ("float64", range(8, 12))])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_requests_that_need_no_scratch_memory_are_joined(s3_relay, model, dtype, requests):
    tq.save(url := f"{s3_relay.url}/model.safetensors", model)
    tq.configure(io={"max_concurrency": 2})
    s3_relay.reset()
    expected = {name: array.astype(dtype or "float32") for name, array in model.items()}
    assert_same(tq.load(url, dtype=dtype), expected)
    assert len(s3_relay.requests) in requests


def test_the_longest_request_starts_first(s3, monkeypatch):
    state = {name: np.ones(mib << 20, "uint8") for name, mib in zip("abc", (5, 7, 6), strict=True)}
    tq.save(s3.url, state, max_shard_size="7MiB")
    started, fetch = [], spans._fetch
    monkeypatch.setattr(runtime.workers, "run_all", lambda tasks, *_: [it() for it in tasks])
    monkeypatch.setattr(spans, "_fetch", lambda *it: (started.append(it[1].nbytes), fetch(*it)))
    assert_same(tq.load(s3.url), state)
    assert started == [7 << 20, 6 << 20, 5 << 20]


def test_a_lone_bulk_request_is_made_on_the_callers_thread(s3, monkeypatch):
    """There, Ctrl-C can interrupt any plugin."""
    (run := tq.CheckpointManager(s3.url, incremental=True)).save(0, {"w": np.ones(1 << 16)})
    seen, fetch = [], spans._fetch

    def noting(source, request, progress, bulk):
        seen.append((threading.current_thread(), bulk))
        fetch(source, request, progress, bulk)

    def outrunning_the_caller(job, **_):
        (worker := threading.Thread(target=job)).start()
        worker.join()

    monkeypatch.setattr(spans, "_fetch", noting)
    monkeypatch.setattr(runtime.workers, "submit", outrunning_the_caller)
    run.load()
    assert seen == [(threading.current_thread(), True)]


def test_a_load_from_the_disk_tier_fetches_only_missing_blocks(s3_relay, model, tmp_path):
    tq.save(url := f"{s3_relay.url}/model.safetensors", model)
    tq.configure(cache={"disk_dir": tmp_path})
    tq.load(url)
    for lost in (0, 1):
        if lost:
            next(tmp_path.glob("*/*-20.block")).unlink()
        s3_relay.reset()
        assert_same(tq.load(url), model)
        assert s3_relay.body_bytes == lost << 20


def test_a_file_replaced_under_a_checkpoint_aborts_instead_of_mixing(s3, model):
    tq.save(url := f"{s3.url}/model.safetensors", model)
    with tq.open_checkpoint(url) as checkpoint:
        tq.save(url, {name: np.zeros_like(array) for name, array in model.items()})
        with pytest.raises(tq.AbortedError):
            checkpoint["dense"].read()
