"""A blocking save writes a replaced tensor while it is still bringing the host copy up to date."""

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.tensor_io._write import host_copy
from tests.tensor_io.ranks import threads
from tests.tensor_io.run.incremental.changes import bits_of, scatter, size_of, weights, written_by


@pytest.fixture(params=["with helpers", "alone"])
def small_parts(request, monkeypatch):
    """Each tensor has several parts. Alone, none is copied before the writer comes to it."""
    monkeypatch.setattr(host_copy, "_LATE_PART_BYTES", 100_000)
    if request.param == "alone":
        monkeypatch.setattr(host_copy, "thread_count", lambda tensors: 1)
        fill_each = host_copy._fill_each
        monkeypatch.setattr(host_copy, "_fill_each", lambda it: type(it) is list and fill_each(it))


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


@pytest.mark.parametrize("small_parts", ["alone"], indirect=True)
@pytest.mark.usefixtures("small_parts")
def test_a_step_agrees_with_its_checksums_if_a_tensor_changes_while_it_is_written(tmp_path):
    def disturb(done, total):
        if done:
            state["w0"].view(np.uint16)[[0, -1]] = 7

    run = tq.CheckpointManager(tmp_path, incremental=True)
    run.save(0, weights(1, (4096, 1024)))
    run.save(1, state := weights(1, (4096, 1024), seed=1), progress=disturb)
    stored = run.load(verify=True)["w0"].view(np.uint16)
    assert (stored[-1] == 7).all()  # So the write had begun before the copy ended.
    assert not (stored[0] == 7).all()
    run.save(2, state)
    assert bits_of(run.load(verify=True)) == bits_of(state)


@pytest.mark.usefixtures("small_parts")
def test_a_save_that_fails_halfway_leaves_no_half_of_a_copy(tmp_path):
    def fail(done, total):
        if done:
            raise ZeroDivisionError

    run, first = tq.CheckpointManager(tmp_path, incremental=True), weights(2, (2048, 1024))
    run.save(0, first)
    with pytest.raises(ZeroDivisionError):
        run.save(1, weights(2, (2048, 1024), seed=1), progress=fail)
    for step in 1, 2:
        run.save(step, first)
        assert bits_of(run.load(verify=True)) == bits_of(first)
        assert sum(written_by(tmp_path, step).values()) <= 0.025 * (step - 1) * size_of(first)
        scatter(first, 0.01, seed=step)


@pytest.mark.parametrize("is_rewound", [True, False])
def test_a_return_to_an_earlier_step_is_referred_to(tmp_path, is_rewound, recwarn):
    run = tq.CheckpointManager(tmp_path, incremental=True)
    for step in 0, 5:
        run.save(step, weights(seed=step))
    if is_rewound:
        run.rewind(0)
    run.save(step := 6 if is_rewound else 1, weights(seed=0))
    assert written_by(tmp_path, step) == {}


@pytest.mark.parametrize("width", [64, 89, 512, 4096])
@pytest.mark.parametrize("changed", [np.s_[:, 0], np.s_[:, -1], np.s_[:50], np.s_[::16]])
def test_a_few_rows_or_columns_are_not_taken_for_a_whole_tensor(tmp_path, width, changed):
    state, run = weights(1, (1024, width)), tq.CheckpointManager(tmp_path, incremental=True)
    run.save(0, state)
    state["w0"].view(np.uint16)[changed] ^= 1
    run.save(1, state)
    assert sum(written_by(tmp_path, 1).values()) <= 0.25 * size_of(state)


@pytest.mark.usefixtures("small_parts")
def test_a_rank_that_did_not_write_a_replaced_tensor_can_patch_it(tmp_path):
    def train(coordinator):
        run = tq.CheckpointManager(tmp_path, incremental=True, coordinator=coordinator)
        for step in 0, 1:
            run.save(step, state := weights(1, seed=step))
        copy = run._history.host_copy._spare[0]
        assert [it.data.tobytes() for it in copy.values()] == [state["w0"].tobytes()]
        scatter(state, 0.01, seed=2)
        run.save(2, state)
        assert bits_of(run.load(verify=True)) == bits_of(state)

    threads.run(3, train)
    assert sum(written_by(tmp_path, 1).values()) == size_of(weights(1))
    assert sum(written_by(tmp_path, 2).values()) < 0.025 * size_of(weights(1))
