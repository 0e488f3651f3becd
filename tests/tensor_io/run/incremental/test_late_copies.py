"""A blocking save writes a replaced tensor while it is still bringing the host copy up to date."""

from itertools import groupby

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.tensor_io._formats.incremental import patches
from tensorquay.tensor_io._write import host_copy
from tests.support.saves import Gate, hooked
from tests.tensor_io.ranks import threads
from tests.tensor_io.run.incremental.changes import bits_of, scatter, size_of, weights, written_by


@pytest.fixture(params=["with helpers", "alone"])
def small_parts(request, monkeypatch):
    """Each tensor has several parts. Alone, none is copied before the writer comes to it."""
    monkeypatch.setattr(host_copy, "_LATE_PART_BYTES", 100_000)
    if request.param == "alone":
        request.getfixturevalue("alone")


@pytest.fixture
def alone(monkeypatch):
    monkeypatch.setattr(host_copy.HostCopy, "copy_ahead", lambda self, changes: None)


def held_copies(run):
    return run._history.host_copy._spare[0].values()


def before_each_hash(monkeypatch, action):
    """`action` runs after a chunk has been copied, and before it has its digest."""
    digest = host_copy.xxh3_128_digest
    monkeypatch.setattr(host_copy, "xxh3_128_digest", lambda data: (action(), digest(data))[1])


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("chunk", [None, 4096, 5001])
@pytest.mark.parametrize("shape", [(256, 512), ((1 << 17) + 3,), (300_001,)])
def test_a_replaced_tensor_can_be_referred_to_and_patched(tmp_path, chunk, shape):
    run = tq.CheckpointManager(tmp_path, incremental=True, checksum_chunk=chunk)
    for step in 0, 1:
        run.save(step, state := weights(3, shape, seed=step))
    assert bits_of(run.load(verify=True)) == bits_of(state)
    tq.CheckpointManager(tmp_path, incremental=True, checksum_chunk=chunk).save(2, state)
    assert written_by(tmp_path, 2) == {}
    scatter(state, 0.01, seed=3)
    run.save(3, state)
    assert sum(written_by(tmp_path, 3).values()) < 0.06 * size_of(state)
    assert bits_of(run.load(verify=True)) == bits_of(state)


@pytest.mark.usefixtures("alone")
def test_the_first_bytes_are_written_before_the_last_are_copied(tmp_path, monkeypatch):
    run, events = tq.CheckpointManager(tmp_path, incremental=True), []
    run.save(0, weights(1, (4096, 1024)))
    before_each_hash(monkeypatch, lambda: events.append("copy"))
    state = weights(1, (4096, 1024), seed=1)
    run.save(1, state, progress=lambda done, total: done and events.append("write"))
    assert [event for event, _ in groupby(events)] == ["copy", "write"] * 2


@pytest.mark.usefixtures("alone")
def test_a_background_save_has_copied_everything_when_it_returns(tmp_path):
    gate, has_saved = Gate(suffix=".claim"), False
    hook = hooked(tmp_path, lambda call, go: gate(call, go) if has_saved else go())
    run = tq.CheckpointManager(hook, incremental=True)
    run.save(0, weights())
    has_saved = True
    future = run.save_async(1, state := weights(seed=1))
    scatter(state, 0.5, seed=2)
    gate.release.set()
    future.result()
    assert bits_of(run.load()) == bits_of(weights(seed=1))


@pytest.mark.usefixtures("small_parts")
def test_a_step_agrees_with_its_checksums_if_a_tensor_changes_meanwhile(tmp_path, monkeypatch):
    run, state = tq.CheckpointManager(tmp_path, incremental=True), weights(1, (1024, 512), seed=1)
    run.save(0, weights(1, (1024, 512)))
    bits = state["w0"].view(np.uint16)
    with monkeypatch.context() as patch:
        before_each_hash(patch, lambda: np.add(bits, 1, out=bits))
        run.save(1, state)
    assert bits_of(run.load(verify=True)) != bits_of(state)
    run.save(2, state)
    assert bits_of(run.load(verify=True)) == bits_of(state)


@pytest.mark.usefixtures("alone")
def test_a_save_that_is_interrupted_leaves_no_half_of_a_copy(tmp_path, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    run, state = tq.CheckpointManager(tmp_path, incremental=True), weights(1, (1024, 512))
    run.save(0, state)
    with monkeypatch.context() as patch:
        before_each_hash(patch, interrupt)
        with pytest.raises(KeyboardInterrupt):
            run.save(1, weights(1, (1024, 512), seed=1))
    run.save(1, state)
    assert written_by(tmp_path, 1) == {}
    state["w0"].view(np.uint16)[-1, -1] ^= 1
    run.save(2, state)
    assert sum(written_by(tmp_path, 2).values()) < 1000
    assert [it.data.tobytes() for it in held_copies(run)] == [state["w0"].tobytes()]
    assert bits_of(run.load(verify=True)) == bits_of(state)


def test_no_worker_reads_the_tensors_after_a_save_has_failed(tmp_path, monkeypatch):
    gate = Gate("new_writable_file", ".base", tq.PermissionDeniedError("no"))
    queued, copied = [], []
    hook = hooked(tmp_path, lambda call, go: gate(call, go) if queued else go())
    run = tq.CheckpointManager(hook, incremental=True)
    run.save(0, weights())
    gate.release.set()
    monkeypatch.setattr(host_copy.HostCopy, "copy_ahead", lambda self, it: queued.append(it))
    with pytest.raises(tq.PermissionDeniedError):
        run.save(1, weights(seed=1))
    before_each_hash(monkeypatch, lambda: copied.append(None))
    host_copy._fill_each(parts := host_copy._late_parts(queued[0]))
    assert (len(parts), copied) == (4, [])


@pytest.mark.parametrize("is_rewound", [True, False])
def test_a_return_to_an_earlier_step_is_referred_to(tmp_path, is_rewound, recwarn):
    run = tq.CheckpointManager(tmp_path, incremental=True)
    for step in 0, 5:
        run.save(step, weights(seed=step))
    if is_rewound:
        run.rewind(0)
    run.save(step := 6 if is_rewound else 1, weights(seed=0))
    assert written_by(tmp_path, step) == {}


@pytest.mark.parametrize("shape", [(1024, 64), (1024, 89), (1024, 512), (144, 4096), (2584, 512)])
@pytest.mark.parametrize("changed", [np.s_[:, :2], np.s_[:, -5:], np.s_[:10], np.s_[::16]])
def test_a_few_rows_or_columns_are_not_taken_for_a_whole_tensor(tmp_path, shape, changed):
    state, run = weights(1, shape), tq.CheckpointManager(tmp_path, incremental=True)
    run.save(0, state)
    state["w0"].view(np.uint16)[changed] ^= 1
    run.save(1, state)
    assert sum(written_by(tmp_path, 1).values()) <= 0.25 * size_of(state)


def test_a_fifth_of_the_rows_is_still_a_patch(tmp_path):
    state, run = weights(1, (5120, 512)), tq.CheckpointManager(tmp_path, incremental=True)
    run.save(0, state)
    state["w0"].view(np.uint16)[:1024] ^= 1
    run.save(1, state)
    assert sum(written_by(tmp_path, 1).values()) <= 0.21 * size_of(state)


def test_no_count_of_rows_keeps_the_sample_to_an_eighth_of_the_columns():
    for rows in range(1, 20_000):
        columns = patches._sampled_places(rows * 1024) % 1024
        assert np.bincount(columns // 128).max() < 0.4 * len(columns)


@pytest.mark.usefixtures("small_parts")
def test_a_rank_that_did_not_write_a_replaced_tensor_can_patch_it(tmp_path):
    def train(coordinator):
        run = tq.CheckpointManager(tmp_path, incremental=True, coordinator=coordinator)
        for step in 0, 1:
            run.save(step, state := weights(1, seed=step))
        assert [it.data.tobytes() for it in held_copies(run)] == [state["w0"].tobytes()]
        scatter(state, 0.01, seed=2)
        run.save(2, state)
        assert bits_of(run.load(verify=True)) == bits_of(state)

    threads.run(3, train)
    assert sum(written_by(tmp_path, 1).values()) == size_of(weights(1))
    assert sum(written_by(tmp_path, 2).values()) < 0.025 * size_of(weights(1))
