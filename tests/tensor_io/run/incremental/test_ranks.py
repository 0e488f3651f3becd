"""Incremental steps that several ranks save, and that another number of ranks reads."""

import numpy as np
import pytest

import tensorquay as tq
from tests.tensor_io.ranks import threads
from tests.tensor_io.run.incremental.changes import bytes_read, scatter, weights, written_by


def states_of(count):
    state = weights(3, (384, 512))
    for step in range(count):
        scatter({name: state[name] for name in ("w0", "w1")}, 0.01, seed=step)
        yield {name: array.copy() for name, array in state.items()}


def divided(whole, coordinator, axis=0):
    return {
        "split": threads.shard_of(whole["w0"], coordinator, axis),
        "copied": whole["w1"].copy(),
        "frozen": threads.shard_of(whole["w2"], coordinator, axis),
    }


@pytest.mark.parametrize("axis", [0, 1])
def test_ranks_write_each_patch_once_and_others_follow(tmp_path, axis):
    states = list(states_of(4))

    def train(coordinator):
        run = tq.CheckpointManager(tmp_path, keep=2, incremental=True, coordinator=coordinator)
        for step, whole in enumerate(states):
            own = tq.PerRank(np.full(3, 10 * step + coordinator.rank))
            run.save(step, divided(whole, coordinator, axis) | {"own": own})

    def follow(coordinator):
        held = divided(states[2], coordinator)
        run = tq.CheckpointManager(tmp_path, coordinator=coordinator)
        run.load(into=held, since=2, names=list(held))
        expected = divided(states[3], coordinator)
        assert held["split"].piece.tobytes() == expected["split"].piece.tobytes()
        assert held["copied"].tobytes() == expected["copied"].tobytes()

    threads.run(3, train)
    assert sum(written_by(tmp_path, 3).values()) < 0.025 * 2 * states[0]["w0"].nbytes
    loaded = tq.load(tmp_path / "step-00000003", verify=True)
    assert [loaded[name].tobytes() for name in ("split", "copied", "frozen")] == [
        array.tobytes() for array in states[3].values()
    ]
    assert [own.tolist() for own in loaded["own"].values] == [[30] * 3, [31] * 3, [32] * 3]
    threads.run(2, follow)
    whole = dict(zip(("split", "copied", "frozen"), states[2].values(), strict=True))
    run = tq.CheckpointManager(tmp_path)
    read = bytes_read(lambda: run.load(into=whole, since=2, names=list(whole)))
    assert read < 0.025 * 3 * whole["split"].nbytes
    assert whole["split"].tobytes() == states[3]["w0"].tobytes()


def test_another_number_of_ranks_goes_on_with_the_run(tmp_path):
    for step, (size, whole) in enumerate(zip((2, 3), states_of(2), strict=True)):

        def save(coordinator, step=step, whole=whole):
            run = tq.CheckpointManager(tmp_path, incremental=True, coordinator=coordinator)
            run.save(step, divided(whole, coordinator))

        threads.run(size, save)
        assert tq.load(tmp_path / f"step-{step:08}")["split"].tobytes() == whole["w0"].tobytes()


def test_the_first_ranks_copy_is_patched_where_replicas_differ(tmp_path):
    def train(coordinator):
        state = weights(1, seed=coordinator.rank)
        options = {"incremental": True, "coordinator": coordinator, "replicas": "first"}
        run = tq.CheckpointManager(tmp_path, **options)
        for step in range(2):
            scatter(state, 0.01, seed=step)
            run.save(step, state)
        return state["w0"].tobytes()

    assert threads.run(2, train)[0] == tq.load(tmp_path / "step-00000001")["w0"].tobytes()
    assert [name[-6:] for name in written_by(tmp_path, 1)] == [".patch"]


@pytest.mark.parametrize("other", [{}, {"incremental": True, "checksum_chunk": "8KiB"}])
def test_ranks_must_agree_on_the_kind_of_save(tmp_path, other):
    def save(coordinator):
        options = other if coordinator.rank else {"incremental": True}
        tq.CheckpointManager(tmp_path, coordinator=coordinator, **options).save(0, weights(1))

    for error in threads.outcomes(2, save):
        assert isinstance(error, tq.InvalidArgumentError)
        assert "the kind of save is 'incremental" in str(error)
    assert list(tmp_path.iterdir()) == []
