"""`io.max_concurrency` and `io.max_buffer_bytes` hold for the process, over all of its stores."""

import multiprocessing
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._plugins.s3 import store as s3_store
from tests.support.cached_origin import PATIENCE, in_thread
from tests.support.servers.relay import Relay
from tests.support.watched import read, run_python, write

MIB = 1 << 20


class InFlight:
    """Counts the requests that all relays are serving at once."""

    def __init__(self):
        self.now = self.peak = 0
        self.lock = threading.Lock()

    def serve(self, serve, *arguments):
        with self.lock:
            self.now += 1
            self.peak = max(self.peak, self.now)
        try:
            time.sleep(0.01)  # A round trip, so that requests overlap wherever they may.
            return serve(*arguments)
        finally:
            with self.lock:
                self.now -= 1


@pytest.fixture
def in_flight(monkeypatch):
    counter = InFlight()
    for kind in (Relay, *Relay.__subclasses__()):

        def counted(*arguments, serve=kind.serve):
            return counter.serve(serve, *arguments)

        monkeypatch.setattr(kind, "serve", counted)
    return counter


def four_backends(s3, azure, gcs_options, gcs_url):
    """Folders on S3 under two sets of options, on Azure and on GCS."""
    tq.register_fsspec("second", "s3", **s3.options)
    tq.configure(filesystems={"gs": gcs_options})
    return [f"{s3.url}/a", f"second://{s3.bucket}/b", f"{azure.url}/c", f"{gcs_url}/d"]


def at_once(*jobs):
    return [future.result(3 * PATIENCE) for future in [in_thread(job) for job in jobs]]


@contextmanager
def peak_memory():
    peak = []
    tracemalloc.start()
    try:
        yield peak
        peak.append(tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("limit", [1, 3])
def test_requests_to_all_stores_together_stay_within_the_limit(
    s3_relay, azure_relay, gcs, large, in_flight, limit
):
    folders = four_backends(s3_relay, azure_relay, gcs.options, gcs.url)
    tq.configure(io={"max_concurrency": limit})
    state = {f"w{n}": np.full(1000, n) for n in range(4)}

    def use_files(folder, other):
        write(f"{folder}/deep/file", large)
        tq.fs.copy(f"{folder}/deep/file", f"{other}/copy")
        assert read(f"{other}/copy") == large

    def use_checkpoints(folder):
        tq.save(f"{folder}/model", state, max_shard_size=8000)
        np.testing.assert_equal(tq.load(f"{folder}/model"), state)
        tq.fs.rmtree(f"{folder}/model")

    at_once(
        *(partial(use_files, folder, folders[n - 1]) for n, folder in enumerate(folders)),
        *(partial(use_checkpoints, folder) for folder in folders),
    )
    assert in_flight.peak == limit


def test_buffers_of_all_stores_together_stay_within_the_budget(s3, azure, gcs):
    """No relay is in the way, because its memory would count."""
    folders = four_backends(s3, azure, {**gcs.options, "endpoint_url": gcs.emulator}, gcs.url)
    budget, step = 64 * MIB, bytes(4 * MIB)
    tq.configure(io={"max_buffer_bytes": budget}, cache={"max_bytes": 0})
    for folder in folders:
        read(write(f"{folder}/small", b"connects"))
    s3.put("source", step * 12)

    def upload(folder):
        with tq.open_writable(f"{folder}/file") as file:
            for _ in range(6 if folder.startswith("gs") else 20):
                file.append(step)

    with peak_memory() as peak:
        copy = partial(tq.fs.copy, f"{s3.url}/source", f"{azure.url}/copy")
        at_once(copy, *(partial(upload, folder) for folder in folders))
    assert peak[0] < budget + 12 * MIB  # The clients have small buffers of their own.
    assert (s3.get("b/file"), azure.get("copy")) == (step * 20, step * 12)


@pytest.mark.parametrize("shards", [1, 4])
def test_a_save_and_a_load_by_themselves_use_every_slot(s3_relay, shards):
    """Each waits at the server until as many requests as the limit allows have arrived."""
    together = threading.Barrier(4, timeout=PATIENCE)

    def meet(request, body):
        together.wait()

    tq.configure(io={"max_concurrency": 4})
    state = {f"w{n}": np.full(12 * MIB, n, np.uint8) for n in range(4)}
    s3_relay.inject("request", when=lambda it: "partNumber" in it.query, times=4, edit=meet)
    tq.save(f"{s3_relay.url}/model", state, max_shard_size=48 * MIB // shards)

    def is_large_read(request):
        first, _, last = (request.range or "bytes=0-0").removeprefix("bytes=").partition("-")
        return int(last) - int(first) > 2 * MIB

    s3_relay.inject("request", when=is_large_read, times=4, edit=meet)
    np.testing.assert_equal(tq.load(f"{s3_relay.url}/model"), state)
    assert not together.broken


def test_open_writers_of_small_files_take_little_memory(s3):
    write(f"{s3.url}/first", b"connects")
    with peak_memory() as peak, ExitStack() as files:
        for n in range(20):
            files.enter_context(tq.open_writable(f"{s3.url}/{n}")).append(b"a line")
    assert peak[0] < 5 * MIB


@pytest.mark.parametrize("size_hint", [None, 0, 100, 7 * MIB])
def test_a_buffer_that_grows_keeps_its_bytes(s3, large, size_hint):
    with tq.open_writable(f"{s3.url}/file", size_hint=size_hint) as file:
        for power in range(16):
            file.append(large[3**power // 2 : 3 ** (power + 1) // 2])
    assert s3.get("file") == large


@pytest.mark.parametrize("budget", [64 << 10, 12 * MIB])
def test_one_thread_gets_on_with_more_open_writers_than_the_budget_holds(s3, azure, large, budget):
    tq.configure(io={"max_buffer_bytes": budget, "max_concurrency": 1})
    s3.put("source", large[:MIB])

    def work():
        with ExitStack() as stack:
            urls = [f"{place.url}/{n}" for place in (s3, azure) for n in range(2)]
            files = [stack.enter_context(tq.open_writable(url)) for url in urls]
            for start in range(0, len(large), 4 * MIB):
                for file in files:
                    file.append(large[start : start + 4 * MIB])
                assert read(f"{s3.url}/source") == large[:MIB]
            tq.fs.copy(f"{s3.url}/source", f"{azure.url}/copy")

    at_once(work)
    assert (s3.get("1"), azure.get("1"), azure.get("copy")) == (large, large, large[:MIB])


def test_many_copies_share_the_budget(s3, tmp_path):
    budget = 16 * MIB
    tq.configure(io={"max_buffer_bytes": budget}, cache={"max_bytes": 0})
    s3.put("source", bytes(6 * MIB))
    tq.fs.stat(f"{s3.url}/source")  # Connects.
    with peak_memory() as peak, ThreadPoolExecutor(12) as pool:
        list(pool.map(lambda n: tq.fs.copy(f"{s3.url}/source", tmp_path / str(n)), range(12)))
    assert peak[0] < budget + 4 * MIB


@pytest.mark.parametrize("how", ["in parts on the server", "through us"])
def test_a_copy_within_a_store_needs_only_one_slot(s3_relay, large, in_flight, monkeypatch, how):
    monkeypatch.setattr(s3_store, "LARGEST_SINGLE_COPY", MIB)
    monkeypatch.setattr(s3_store, "COPY_PART", 5 * MIB)
    if how == "through us":
        s3_relay.inject("status", status=501, method="POST")
    tq.configure(io={"max_concurrency": 1})
    s3_relay.put("source", large)
    at_once(partial(tq.fs.copy, f"{s3_relay.url}/source", f"{s3_relay.url}/deep/target"))
    assert (s3_relay.get("deep/target"), in_flight.peak) == (large, 1)
    assert (s3_relay.body_bytes > len(large)) == (how == "through us")


def test_the_limits_can_change_during_uploads(s3, large):
    uploads = [in_thread(write, f"{s3.url}/{n}", large) for n in range(3)]
    while not all(upload.done() for upload in uploads):
        for concurrency, budget in (1, "1KiB"), (8, "64MiB"):
            tq.configure(io={"max_concurrency": concurrency, "max_buffer_bytes": budget})
            time.sleep(0.005)
    assert [read(upload.result()) for upload in uploads] == [large] * 3


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_child_is_not_limited_by_what_its_parent_holds(s3_relay, large):
    tq.configure(io={"max_concurrency": 1, "max_buffer_bytes": 12 * MIB})
    part = s3_relay.inject("stall", when=lambda request: "partNumber" in request.query)
    with tq.open_writable(f"{s3_relay.url}/parent") as file:
        file.append(large[: 6 * MIB])
        assert part.reached.wait(PATIENCE)
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=write, args=(f"{s3_relay.url}/child", large))
        child.start()
        child.join(PATIENCE)
        child.kill()
        part.release.set()
    assert (s3_relay.get("child"), s3_relay.get("parent")) == (large, large[: 6 * MIB])


def test_an_upload_that_is_open_at_exit_is_aborted_with_a_limit_of_one(s3):
    code = """
        import atexit
        tq.configure(io={"max_concurrency": 1, "max_buffer_bytes": "1MiB"})
        dropped = tq.open_writable(sys.argv[1] + "/dropped")
        dropped.append(bytes(11 << 20))

        @atexit.register
        def save():
            with tq.open_writable(sys.argv[1] + "/late") as file:
                file.append(bytes(11 << 20))
    """
    run_python(code, s3.url)
    assert (s3.keys(), s3.unfinished_uploads()) == (["late"], [])


def test_stalled_uploads_do_not_hold_up_reads_and_copies(s3_relay, azure, tmp_path):
    tq.configure(io={"max_buffer_bytes": 64 * MIB})
    tq.save(local := str(tmp_path / "a.safetensors"), {"w": np.ones(1000, "float32")})
    remote = write(f"{azure.url}/small", b"healthy")
    stall = s3_relay.inject("stall", when=lambda request: "partNumber" in request.query, times=99)

    def upload(name):
        with tq.open(f"{s3_relay.url}/{name}", "wb") as file:
            for _ in range(10):
                file.write(bytes(8 * MIB))

    uploads = [in_thread(upload, "first")]
    while runtime.caches.budget._working(True) < 56 * MIB and not uploads[0].done():
        time.sleep(0.001)
    uploads.append(in_thread(upload, "second"))  # It has no part in flight, so it stands in line.
    while not (runtime.caches.budget._waiting or uploads[1].done()):
        time.sleep(0.001)
    try:
        cast, _, data = at_once(
            partial(tq.load, local, dtype="float16"),
            partial(tq.fs.copy, local, tmp_path / "copy"),
            partial(read, remote),
        )
        assert not any(future.done() for future in uploads)
    finally:
        stall.release.set()
    assert (cast["w"].sum(), data) == (1000, b"healthy")
    assert [future.result(3 * PATIENCE) for future in uploads] == [None, None]
