"""Readahead, prefetch, bulk reads and scan resistance, with background work under control."""

import gc
import random
import threading

import pytest

import tensorquay as tq
from tensorquay.cache import FetchState
from tests.support.cached_origin import BLOCK, PATIENCE, Gate, Origin, Rig, in_thread, read_bulk


def fail_from(first_block):
    def before(offset, n):
        if offset + n > first_block * BLOCK:
            raise tq.UnavailableError("down")

    return before


def test_the_window_grows_to_its_cap_and_collapses_at_a_seek():
    rig, origin = Rig(max_readahead=32 * BLOCK), Origin(400)
    file, windows = rig.open(origin), []
    for index in range(60):
        rig.scan(file, origin, index, index + 1)
        windows.append(origin.fetched // BLOCK - index - 1)
    assert 0 == windows[0] < windows[2] < windows[8] < max(windows) == 32
    assert rig.stats().misses == 2
    origin.requests.clear()
    rig.scan(file, origin, 300, 301)
    assert origin.requests == [(300 * BLOCK, BLOCK)]


def test_the_window_is_several_requests_that_can_run_at_once():
    rig, origin = Rig(), Origin(400)
    file = rig.open(origin)
    for index in range(20):
        file.read(index * BLOCK, BLOCK)
    assert len(rig.jobs) >= 8


def test_random_reads_fetch_almost_nothing_ahead():
    rig, origin = Rig(2048), Origin(2000)
    file, offsets = rig.open(origin), random.Random(1).sample(range(0, 2000 * BLOCK, 64), 500)
    for offset in offsets:
        file.read(offset, 64)
        rig.run_jobs()
    assert origin.fetched <= 1.02 * BLOCK * len({offset // BLOCK for offset in offsets})


@pytest.mark.parametrize("length", [3, 12, 40, 90])
@pytest.mark.parametrize("capacity", [32, 1024])
def test_streams_interleaved_on_one_file_waste_little_when_they_stop(length, capacity):
    rig, origin = Rig(capacity), Origin(2000)
    file = rig.open(origin)
    for offset in range(0, length * BLOCK, 1024):
        for start in range(0, 2000 * BLOCK, 200 * BLOCK):
            file.read(start + offset, 1024)
            rig.run_jobs()
    assert origin.fetched <= (1.2 * 10 * length + 6) * BLOCK
    if (length, capacity) == (90, 1024):
        assert rig.stats().misses < 100


def test_readahead_that_is_left_unread_does_not_hold_the_cache_for_ever():
    rig, idle, busy = Rig(64), Origin(200, "idle"), Origin(400, "busy")
    idle_file = rig.open(idle)
    rig.scan(idle_file, idle, 0, 40)
    rig.scan(rig.open(busy), busy)
    assert busy.fetched == len(busy.data)
    assert max(n for _, n in busy.requests) > BLOCK
    rig.scan(idle_file, idle, 40)
    assert idle.fetched <= 1.2 * len(idle.data)


def test_a_prefetch_returns_at_once_and_a_read_does_not_wait_for_a_queued_one():
    rig, origin = Rig(), Origin(20)
    file = rig.open(origin)
    file.prefetch([(BLOCK, 4 * BLOCK)])
    assert rig.stats().blocks_by_state[FetchState.CREATED] == 4
    assert file.read(2 * BLOCK, 9) == origin.data[2 * BLOCK :][:9]
    rig.run_jobs()
    assert origin.requests == [(2 * BLOCK, BLOCK), (BLOCK, BLOCK), (3 * BLOCK, 2 * BLOCK)]


def test_stalled_prefetches_leave_workers_and_memory_for_a_read():
    release, started = threading.Event(), threading.Semaphore(0)
    rig = Rig(1024, io={"max_concurrency": 4, "max_buffer_bytes": 8 * BLOCK}, submit=in_thread)
    slow, urgent = Origin(200, "slow"), Origin(4, "urgent")
    slow.before = lambda offset, n: (started.release(), release.wait(PATIENCE))
    slow_file = rig.open(slow)
    slow_file.prefetch([(index * BLOCK, 1) for index in range(0, 200, 2)])
    assert all(started.acquire(timeout=PATIENCE) for _ in range(2))
    assert in_thread(rig.open(urgent).read, 0, 4 * BLOCK).result(PATIENCE) == urgent.data
    assert len(slow.requests) == 2
    assert rig.caches.budget.used == 2 * BLOCK
    slow_file.close()
    release.set()


def test_an_error_of_readahead_surfaces_only_when_its_block_is_read():
    rig, origin = Rig(), Origin(40)
    origin.before = fail_from(10)
    file = rig.open(origin)
    rig.scan(file, origin, 0, 10)
    assert rig.stats().blocks_by_state[FetchState.ERROR] > 0
    with pytest.raises(tq.UnavailableError):
        file.read(10 * BLOCK, 1)
    origin.before = fail_from(40)
    rig.scan(file, origin, 10)


def test_a_reader_of_a_failed_prefetch_fetches_for_itself():
    rig, origin = Rig(submit=in_thread), Origin(4)
    origin.before = gate = Gate()
    file = rig.open(origin)
    file.prefetch([(0, BLOCK)])
    gate.await_fetch()
    reading = in_thread(file.read, 0, 8)
    gate.open(tq.UnavailableError("down"))
    assert reading.result(PATIENCE) == origin.data[:8]


def test_prefetching_more_than_fits_fetches_only_the_start():
    rig, origin = Rig(64), Origin(640)
    file = rig.open(origin)
    for index in range(0, 640, 4):
        file.prefetch([(index * BLOCK, 4 * BLOCK)])
        rig.run_jobs()
    assert origin.fetched == 56 * BLOCK
    assert read_bulk(file, 0, len(origin.data)) == origin.data
    assert origin.fetched == len(origin.data)


def test_closing_a_file_cancels_what_is_only_planned():
    rig, origin = Rig(), Origin(20)
    file = rig.open(origin)
    file.prefetch([(0, 20 * BLOCK)])
    file.close()
    assert sum(rig.stats().blocks_by_state.values()) == 0
    rig.run_jobs()
    assert origin.requests == []


SCANS = {
    "small reads": lambda file, at: [file.read(at + part, 512) for part in range(0, BLOCK, 512)],
    "a peek at each record": lambda file, at: (file.read(at, 16), file.read(at, BLOCK)),
    "backwards": lambda file, at: [file.read(640 * BLOCK - at - k, 2048) for k in (2048, BLOCK)],
    "bulk": lambda file, at: read_bulk(file, at, BLOCK),
}


@pytest.mark.parametrize("scan", SCANS.values(), ids=SCANS)
def test_one_pass_over_a_huge_file_leaves_the_working_set(scan):
    rig, hot, huge = Rig(64), Origin(44, "hot"), Origin(640, "huge")
    hot_file, huge_file = rig.open(hot), rig.open(huge)
    for _ in range(2):
        rig.scan(hot_file, hot)
    for offset in range(0, len(huge.data), BLOCK):
        scan(huge_file, offset)
        rig.run_jobs()
    rig.scan(hot_file, hot)
    assert (hot.fetched, huge.fetched) == (len(hot.data), len(huge.data))


def test_passes_over_a_file_much_larger_than_the_cache_leave_the_working_set():
    rig, hot, huge = Rig(64), Origin(44, "hot"), Origin(200, "huge")
    for origin in (hot, hot, huge, huge, huge, hot):
        rig.scan(rig.open(origin), origin)
    assert hot.fetched == len(hot.data)


def test_a_new_working_set_displaces_an_old_one():
    rig, old, new = Rig(64, max_readahead=0), Origin(48, "old"), Origin(40, "new")
    old_file, new_file = rig.open(old), rig.open(new)
    for _ in range(2):
        rig.scan(old_file, old)
    for _ in range(4):
        rig.scan(new_file, new)
    new.requests.clear()
    rig.scan(new_file, new)
    assert new.requests == []


def test_a_bulk_read_uses_cached_blocks_and_adds_none():
    rig, origin = Rig(), Origin(10, extra=5)
    file = rig.open(origin)
    file.read(4 * BLOCK, 1)
    assert read_bulk(file, 7, 3, 0, 5 * BLOCK, 5 * BLOCK - 5) == origin.data[7:]
    assert origin.requests[1:] == [(7, 4 * BLOCK - 7), (5 * BLOCK, 5 * BLOCK + 5)]
    assert rig.stats().cached_bytes == BLOCK


@pytest.mark.parametrize("closed", [True, False])
def test_a_file_without_a_version_is_cached_for_its_handle_only(closed):
    rig, origin = Rig(), Origin(2, version=None)
    files = [rig.open(origin), rig.open(origin)]
    assert {file.read(0, 8) for file in files * 2} == {origin.data[:8]}
    assert len(origin.requests) == 2
    if closed:
        for file in files:
            file.close()
    else:
        files.clear()
        gc.collect()
    assert rig.stats().cached_bytes == 0


def test_a_file_that_is_forgotten_while_the_pool_is_busy_is_not_served_again():
    rig, origin = Rig(), Origin(1)
    file = rig.open(origin)
    file.read(0, 8)
    with file._reader._pool.lock:
        rig.caches.forget("storage", origin.path)
    file.read(0, 8)
    assert len(origin.requests) == 2


def test_tiny_files_count_for_the_memory_that_their_records_take():
    rig = Rig(4)
    for number in range(100):
        rig.open(Origin(0, str(number), extra=1)).read(0, 1)
    assert rig.stats().blocks_by_state[FetchState.FINISHED] == 16
