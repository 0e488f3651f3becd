"""The cache through the public interface, with requests and bytes counted at a server."""

import os
import subprocess
import sys
import threading
import time
import tracemalloc
from contextlib import ExitStack

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.cache import FetchState
from tests.support.cached_origin import PATIENCE, in_thread, noise
from tests.support.reading import read

KiB, MiB = 1 << 10, 1 << 20

LOAD = """
import sys, tensorquay as tq
tq.fs.stat(sys.argv[1])
print("ready", flush=True)
sys.stdin.read()
state = tq.load(sys.argv[1])
assert [int(state[f"w{k}"].sum()) for k in range(24)] == [k * 250_001 for k in range(24)]
"""


def body_requests(server):
    return sum(request.method == "GET" for request in server.requests)


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "model.safetensors"
    tq.save(path, {f"w{k}": np.full(250_001, k, np.int32) for k in range(24)})
    return path.read_bytes()


def test_four_processes_download_a_model_once_and_a_later_one_nothing(s3_relay, model, tmp_path):
    s3_relay.put("model.safetensors", model)
    url, size = f"{s3_relay.url}/model.safetensors", len(model)

    def load_together(count):
        command = [sys.executable, "-c", LOAD, url]
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        environment = os.environ | {"TENSORQUAY_CACHE_DISK_DIR": str(tmp_path)}
        s3_relay.reset()
        with ExitStack() as stack:
            start = lambda: subprocess.Popen(command, env=environment, **options)  # noqa: E731
            children = [stack.enter_context(start()) for _ in range(count)]
            assert [child.stdout.readline() for child in children] == [b"ready\n"] * count
            for child in children:
                child.stdin.close()
            assert [child.wait() for child in children] == [0] * count
        return s3_relay.body_bytes

    assert size <= load_together(4) <= 1.1 * size
    assert load_together(1) == 0


@pytest.mark.parametrize("shared_handle", [True, False])
def test_ten_interleaved_readers_download_little_more_than_they_read(http_server, shared_handle):
    tq.configure(cache={"block_size": "64KiB", "max_bytes": "16MiB"})
    data, in_step = noise(40 * MiB), threading.Barrier(10)
    url = http_server.put("data", data)

    def consume(file, start):
        for offset in range(start, start + 2 * MiB, 16 * KiB):
            assert file.read(offset, 16 * KiB) == data[offset : offset + 16 * KiB]
            in_step.wait(PATIENCE)

    with ExitStack() as stack:
        files = [stack.enter_context(tq.open_random_access(url)) for _ in range(10)]
        for reader in [
            in_thread(consume, files[0 if shared_handle else k], k * 4 * MiB) for k in range(10)
        ]:
            reader.result(PATIENCE)
    assert 20 * MiB < http_server.body_bytes <= 1.2 * 20 * MiB


def test_reading_ten_times_the_caps_from_many_files_stays_within_them(http_server, tmp_path):
    cap, budget, data = 4 * MiB, MiB, noise(MiB)
    urls = [http_server.put(f"file{number}", data) for number in range(40)]
    tq.configure(
        cache={"block_size": "64K", "max_bytes": cap, "disk_dir": tmp_path, "disk_max_bytes": cap},
        io={"max_buffer_bytes": budget},
    )
    blocks_only = [tracemalloc.Filter(True, "*/tensorquay/cache/*")]
    with ExitStack() as stack:
        files = [stack.enter_context(tq.open_random_access(url)) for url in urls]
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        for offset in range(0, MiB, 32 * KiB):
            for file in files:
                assert file.read(offset, 32 * KiB) == data[offset : offset + 32 * KiB]
            traces = tracemalloc.take_snapshot().filter_traces(blocks_only).traces
            assert sum(trace.size for trace in traces) <= cap + budget
            assert disk_usage(tmp_path) <= cap
    assert min(tq.stats().evictions, tq.stats().disk_evictions) > 500


def disk_usage(folder):
    du = subprocess.run(["du", "-k", *folder.glob("*/*.block")], capture_output=True, text=True)
    return sum(int(line.split()[0]) * KiB for line in du.stdout.splitlines())


def test_prefetched_tensors_are_read_without_a_request(http_server, model):
    with tq.open_checkpoint(http_server.put("model.safetensors", model)) as checkpoint:
        checkpoint.prefetch(["w7", "w2?"])
        states = tq.stats().blocks_by_state
        while states[FetchState.CREATED] or states[FetchState.FETCHING]:
            time.sleep(0.001)
            states = tq.stats().blocks_by_state
        assert http_server.body_bytes < len(model) / 2
        http_server.reset()
        assert [checkpoint[name].read()[-1] for name in ("w7", "w23")] == [7, 23]
    assert http_server.requests == []


def test_stats_agree_with_the_server_overall_and_per_scheme(http_server):
    url = http_server.put("data", noise(3 * MiB))
    for offset in (0, 8, 2 * MiB + 500_000):
        read(url, offset, 8)
    stats = tq.stats("http")
    assert (stats.hits, stats.misses, stats.cached_bytes) == (1, 2, 2 * MiB)
    assert stats.fetched_bytes == http_server.body_bytes == 2 * MiB
    assert stats.blocks_by_state[FetchState.FINISHED] == 2
    assert tq.stats() == stats
    assert (tq.stats("s3").hits, tq.stats("s3").cached_bytes) == (0, 0)
    tq.flush_caches()
    assert tq.stats().cached_bytes == 0


def test_a_replaced_file_is_seen_by_the_next_open_and_never_mixed(http_server, tmp_path):
    tq.configure(cache={"block_size": 1024, "disk_dir": tmp_path})
    url = http_server.put("data", b"a" * 9000)
    with tq.open_random_access(url) as old:
        old.read(0, 8)
        http_server.put("data", b"b" * 9000)
        assert read(url, 0, 9000) == b"b" * 9000
        assert old.read(0, 8) == b"a" * 8
        with pytest.raises(tq.AbortedError):
            old.read(0, 9000)


def test_settings_take_effect_on_a_file_that_is_open(http_server, tmp_path):
    data = noise(2 * MiB)
    with tq.open_random_access(http_server.put("data", data)) as file:

        def cost(**cache):
            tq.configure(cache=cache)
            http_server.reset()
            assert file.read(70_000, 8) == data[70_000:70_008]
            return http_server.body_bytes

        assert cost() == MiB
        assert cost(max_bytes="1GiB") == 0
        assert cost(block_size="64K") == tq.stats().cached_bytes == 64 * KiB
        assert cost(max_staleness=1e-9) == 64 * KiB
        assert cost(max_staleness=None, max_bytes="off") == 8
        assert tq.stats().cached_bytes == 0
        assert cost(max_bytes=None) == 64 * KiB
        assert cost(max_bytes="off", disk_dir=tmp_path) == 64 * KiB
        assert cost() == 0


def test_a_scheme_has_its_own_settings_and_local_files_are_cached_only_on_request(
    http_server, tmp_path
):
    url, local = http_server.put("data", noise(MiB)), tmp_path / "data"
    local.write_bytes(noise(MiB))
    read(local, 0, 8)
    assert tq.stats().cached_bytes == 0
    own = {"http": {"cache": {"block_size": "4K", "max_bytes": "8K"}}}
    tq.configure(filesystems=own | {"file": {"cache": {"block_size": "16K"}}})
    for offset in range(1000, MiB, 128 * KiB):
        assert read(url, offset, 8) == read(local, offset, 8)
    assert (tq.stats("http").cached_bytes, tq.stats("file").cached_bytes) == (8 * KiB, 128 * KiB)
    assert body_requests(http_server) == 8
