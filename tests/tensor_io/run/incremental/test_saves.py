"""What an incremental save stores, and that every way of reading it is bit-exact."""

import json
import os
import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorquay as tq
from tensorquay.tensor_io._formats.incremental import patches
from tests.support import command
from tests.support.requirements import need_module
from tests.support.saves import PATIENCE, Gate, hooked
from tests.support.states import real_dtypes
from tests.tensor_io.run.incremental.changes import (
    SHARED,
    bits_of,
    bytes_read,
    copy_of,
    scatter,
    shared_sizes,
    size_of,
    weights,
    written_by,
)


def uploaded(relay, work):
    relay.reset()
    work()
    return sum(request.sent_bytes for request in relay.requests)


@pytest.mark.parametrize("which", [lambda step: 3, lambda step: step % 20], ids=["same", "in turn"])
def test_one_changed_tensor_in_twenty_costs_about_its_size(tmp_path, which):
    state, run = weights(20, (128, 256)), tq.CheckpointManager(tmp_path, keep=3, incremental=True)
    run.save(0, state)
    for step in range(1, 24):
        state[f"w{which(step)}"] = weights(1, (128, 256), seed=step)["w0"]
        run.save(step, state)
        index = tmp_path / f"step-{step:08}" / "tensorquay.index.json"
        added = sum(written_by(tmp_path, step).values()) + index.stat().st_size
        assert added <= 1.2 * size_of(state) / 20
        held = sum(file.stat().st_size for file in tmp_path.glob("*/*"))
        assert held <= 1.3 * size_of(state)
    assert bits_of(run.load()) == bits_of(state)


def test_the_server_receives_only_what_changed_after_a_restart_too(s3_relay):
    state, url = weights(20), s3_relay.url
    tq.CheckpointManager(url, incremental=True).save(0, state)
    run = tq.CheckpointManager(url, keep=2, incremental=True)
    state["w7"] = weights(1, seed=1)["w0"]
    assert uploaded(s3_relay, lambda: run.save(1, state)) <= 1.2 * size_of(state) / 20
    assert s3_relay.body_bytes < size_of(state) / 100  # Nor does it read them back.
    scatter(state, 0.01, seed=2)
    assert uploaded(s3_relay, lambda: run.save_async(2, state).result()) <= 0.025 * size_of(state)
    assert bits_of(tq.load(f"{url}/step-00000002")) == bits_of(state)


@pytest.mark.parametrize(("share", "most_mean"), [(0.01, 0.1), (0.1, 0.55)])
def test_chains_are_bounded_and_new_bases_are_rare(tmp_path, share, most_mean):
    state, run = weights(2), tq.CheckpointManager(tmp_path, keep=3, incremental=True)
    added = []
    for step in range(50):
        scatter(state, share, seed=step)
        run.save(step, state)
        added.append(sum(written_by(tmp_path, step).values()))
        assert bytes_read(run.load) <= 1.5 * size_of(state)
        assert len(shared_sizes(tmp_path)) <= 25
    assert sum(added) <= most_mean * 50 * size_of(state)
    assert bits_of(run.load()) == bits_of(state)


def freezing(state, step):
    """Every tensor is replaced at first. Then they freeze in turns, each between changing ones."""
    fresh = weights(len(state), state["w0"].shape, seed=step + 1)
    state |= {name: it for n, (name, it) in enumerate(fresh.items()) if n % 4 >= step - 2}


def patching_unevenly(state, step):
    """The large patches die young, between small ones that stay."""
    for share, start in ((0.001, 0), (0.1, 1)):
        scatter(dict(list(state.items())[start::2]), share, seed=step)


@pytest.mark.parametrize(
    ("change", "count", "shape", "keep"),
    [
        (freezing, 16, (256, 512), None),  # Its gaps are wide, but within the cache's blocks.
        (freezing, 48, (32, 64), None),
        (freezing, 48, (32, 64), 3),
        (patching_unevenly, 48, (32, 64), None),
    ],
)
def test_a_load_reads_few_bytes_of_replaced_tensors(tmp_path, keep, change, count, shape):
    state = weights(count, shape)
    tq.register_fsspec("cached", "dir", path=str(tmp_path), target_protocol="file")
    run = tq.CheckpointManager("cached://run", keep=keep, incremental=True)
    for step in range(13):
        change(state, step)
        run.save(step, state)
        index = tmp_path / "run" / f"step-{step:08}" / "tensorquay.index.json"
        assert bytes_read(run.load) <= 1.45 * size_of(state) + index.stat().st_size
    assert bits_of(run.load()) == bits_of(state)


def test_tensors_among_replaced_ones_stay_while_the_whole_load_is_within_its_bound(tmp_path):
    small, run = weights(8, (32, 64)), tq.CheckpointManager(tmp_path, incremental=True)
    run.save(0, state := small | {"large": weights(1)["w0"]})
    replaced = dict(list(weights(8, (32, 64), seed=1).items())[1::2])
    run.save(1, state | replaced)
    assert sum(written_by(tmp_path, 1).values()) == size_of(replaced)


def test_the_gaps_that_renewed_tensors_leave_count_too(tmp_path):
    state, run = weights(8, (32, 64)), tq.CheckpointManager(tmp_path, incremental=True)
    run.save(0, state)
    state["w3"] = weights(1, (32, 64), seed=1)["w0"]
    state["w4"] = weights(1, (32, 64), seed=2)["w0"]
    for step in range(1, 10):  # These pass the bound first, and then lie dead between the others.
        scatter({name: state[name] for name in ("w1", "w2", "w5", "w6")}, 0.03, seed=step)
        run.save(step, state)
        index = tmp_path / f"step-{step:08}" / "tensorquay.index.json"
        assert bytes_read(run.load) <= 1.45 * size_of(state) + index.stat().st_size


def test_equal_tensors_of_the_smallest_files_size_each_get_a_file(tmp_path):
    tq.CheckpointManager(tmp_path, incremental=True).save(0, weights(300, (64, 256)))
    assert list(shared_sizes(tmp_path).values()) == [32 << 10] * 300


@pytest.mark.parametrize("verify", [False, True])
def test_a_chunk_whose_patches_together_outnumber_its_elements_is_right(tmp_path, verify):
    state, run = weights(1, (2048, 1024)), tq.CheckpointManager(tmp_path, incremental=True)
    for step in range(18):
        scatter({"first chunk": state["w0"][:128]}, 0.15, seed=step)
        run.save(step, state)
    assert sum(name.endswith(".patch") for name in shared_sizes(tmp_path)) == 17
    assert bits_of(run.load(verify=verify)) == bits_of(state)


def test_bases_in_many_small_files_are_renewed_sooner_and_into_one(tmp_path):
    state, run = weights(20, (128, 128)), tq.CheckpointManager(tmp_path, incremental=True)
    for step in range(31):
        scatter(state, 0.01, seed=step)
        run.save(step, state)
    bases = sorted(int(name[:8]) for name in shared_sizes(tmp_path) if name.endswith(".base"))
    assert bases == [0] * 20 + [9, 30]


def test_a_tensor_that_changes_throughout_is_stored_whole_and_can_be_patched_next(tmp_path):
    run = tq.CheckpointManager(tmp_path, incremental=True)
    for step in range(3):
        run.save(step, state := weights(seed=step))
    assert list(written_by(tmp_path, 2).values()) == [size_of(state)]
    scatter(state, 0.01, seed=3)
    state["w0"][10:20] = 1  # Whole rows, as in an embedding.
    run.save(3, state)
    assert [name[-6:] for name in written_by(tmp_path, 3)] == [".patch"]
    assert bits_of(run.load()) == bits_of(state)


def test_dead_bytes_that_a_few_tensors_hold_on_to_are_freed(tmp_path):
    run = tq.CheckpointManager(tmp_path, keep=1, incremental=True)
    run.save(0, weights(10, (16, 64), seed=0))
    state = weights(10, (16, 64), seed=1)
    for step in range(1, 10):  # One more layer is frozen at each step.
        fresh = weights(10, (16, 64), seed=step + 1)
        state |= dict(list(fresh.items())[step:])
        run.save(step, state)
        assert sum(shared_sizes(tmp_path).values()) <= 2 * size_of(state)
    assert bits_of(run.load()) == bits_of(state)


@settings(max_examples=40)
@given(
    dtype=st.sampled_from(sorted(real_dtypes())),
    shape=st.sampled_from([(), (0, 3), (7,), (9000,), (70, 131), (3, 50, 61)]),
    chunk=st.sampled_from([None, 4096, 4097, 5002]),
    shares=st.lists(st.sampled_from([0, 0.0005, 0.02, 1]), min_size=2, max_size=5),
    is_transposed=st.booleans(),
)
def test_any_tensor_comes_back_bit_for_bit(
    tmp_path_factory, dtype, shape, chunk, shares, is_transposed
):
    folder, random = tmp_path_factory.mktemp("run"), np.random.default_rng(0)
    run = tq.CheckpointManager(folder, incremental=True, checksum_chunk=chunk)
    stored = np.zeros(shape, real_dtypes()[dtype])
    memory, array = stored.reshape(-1).view(np.uint8), stored.T if is_transposed else stored
    held, saved = {"x": np.zeros_like(array)}, []
    for step, share in enumerate(shares):
        chosen = random.random(memory.size) < share
        memory[chosen] = random.integers(2 if dtype == "BOOL" else 256, size=chosen.sum())
        run.save(step, {"x": array})
        saved.append(array.copy())
        run.load(into=held, since=max(step - 1, 0))
        assert bits_of(held) == bits_of({"x": array})
    for step, expected in enumerate(saved):
        for verify in (True, False):
            with tq.open_checkpoint(folder / f"step-{step:08}", verify=verify) as checkpoint:
                keys = [..., *[slice(1, None, 3), (..., -1), [-1, 0]] * (array.size > 1)]
                for key in keys:
                    assert checkpoint["x"][key].tobytes() == expected[key].tobytes()
        assert bits_of(run.load(step, mmap=True)) == bits_of({"x": expected})


def test_a_slice_fetches_only_its_own_chunks_and_their_frames(tmp_path):
    state, run = weights(1, (4096, 1024)), tq.CheckpointManager(tmp_path, incremental=True)
    for step in range(6):
        scatter(state, 0.02, seed=step)
        run.save(step, state)
    with tq.open_checkpoint(tmp_path / "step-00000005") as checkpoint:
        rows = []
        assert bytes_read(lambda: rows.append(checkpoint["w0"][300:310])) < 1.2 * (256 << 10)
    assert rows[0].tobytes() == state["w0"][300:310].tobytes()


def test_a_load_larger_than_the_budget_takes_its_patches_in_turns(tmp_path):
    state, run = weights(2, (4096, 1024)), tq.CheckpointManager(tmp_path, incremental=True)
    run.save(0, state)
    held = copy_of(state)
    for step in (1, 2, 3):
        scatter(state, 0.07, seed=step)
        run.save(step, state)
    tq.configure(io={"max_buffer_bytes": "4MiB"})
    assert bits_of(run.load()) == bits_of(run.load(into=held, since=0)) == bits_of(state)


def test_trees_ties_metadata_and_metrics_are_kept(tmp_path):
    torch = need_module("torch")
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(2))).bfloat16()
    model[1].weight = model[0].weight
    run = tq.CheckpointManager(tmp_path, incremental=True, best_metric="loss")
    for step in range(3):
        model[0].weight.data[step, 0] += 1
        state = {"model": model.state_dict(), "seen": {step}}
        run.save(step, state, metrics={"loss": abs(step - 1)}, metadata={"note": "x"})
    loaded = run.load()
    assert (loaded["seen"], run.best_step()) == ({2}, 1)
    assert torch.equal(loaded["model"]["1.weight"], model[0].weight)
    assert loaded["model"]["1.weight"].data_ptr() == loaded["model"]["0.weight"].data_ptr()
    with tq.open_checkpoint(tmp_path / "step-00000002") as checkpoint:
        assert (checkpoint.format, checkpoint.metadata["note"]) == ("tensorquay-incremental", "x")


def test_a_state_without_tensors_is_a_step(tmp_path):
    run = tq.CheckpointManager(tmp_path, keep=1, incremental=True)
    run.save(0, weights())
    run.save(1, {"done": True})
    assert (run.load(), shared_sizes(tmp_path)) == ({"done": True}, {})


def test_a_background_save_has_the_values_from_before_and_shares_the_one_copy(tmp_path):
    state, gate = weights(), Gate(suffix=".patch")
    run = tq.CheckpointManager(hooked(tmp_path, gate), incremental=True)
    run.save_async(0, state)
    scatter(state, 0.01, seed=1)
    before, future = copy_of(state), run.save_async(1, state)
    assert gate.reached.wait(PATIENCE)
    scatter(state, 0.01, seed=2)
    gate.release.set()
    future.result()
    run.save(2, state)
    assert [bits_of(run.load(step)) for step in (1, 2)] == [bits_of(before), bits_of(state)]
    assert sum(written_by(tmp_path, 2).values()) < 0.025 * size_of(state)
    assert sum(len(memory.pages) for memory in run._queue._spare) <= 1


def test_a_tensor_that_another_thread_changes_during_a_save_harms_no_step(tmp_path, monkeypatch):
    state, run = weights(1), tq.CheckpointManager(tmp_path, incremental=True)
    encode_frame = patches.encode_frame

    def disturbed(old, new):
        frame = encode_frame(old, new)
        state["w0"].view(np.uint16)[0, 0] ^= 1
        return frame

    for step, encode in enumerate([encode_frame, disturbed, encode_frame]):
        monkeypatch.setattr(patches, "encode_frame", encode)
        scatter(state, 0.01, seed=step)
        run.save(step, state)
        assert bits_of(run.load()) == bits_of(state)


def test_the_save_after_a_failed_one_is_right(tmp_path):
    state, gate = weights(), Gate(suffix=".patch", error=tq.PermissionDeniedError("no"))
    gate.release.set()
    run = tq.CheckpointManager(hooked(tmp_path, gate), incremental=True)
    run.save(0, state)
    before = shared_sizes(tmp_path)
    scatter(state, 0.01, seed=1)
    with pytest.raises(tq.PermissionDeniedError):
        run.save(1, state)
    assert (run.steps(), shared_sizes(tmp_path)) == ([0], before)
    scatter(state, 0.01, seed=2)
    run.save(2, state)
    assert bits_of(run.load()) == bits_of(state)


def test_a_manager_that_is_pickled_or_forked_leaves_its_host_copy_behind(tmp_path):
    state, run = weights(1, (1024, 1024)), tq.CheckpointManager(tmp_path, incremental=True)
    run.save(0, state)
    pickled = pickle.dumps(run)
    assert len(pickled) < size_of(state) / 10
    scatter(state, 0.01, seed=1)
    if not (child := os.fork()):
        try:
            run.save(1, state)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    pickle.loads(pickled).save(2, state)
    assert bits_of(run.load(1)) == bits_of(run.load(2)) == bits_of(state)


@pytest.mark.parametrize("first", [False, True])
def test_a_step_is_replaced_by_one_of_the_other_kind(tmp_path, first):
    tq.CheckpointManager(tmp_path, incremental=first).save(5, weights(seed=1))
    run = tq.CheckpointManager(tmp_path, incremental=not first)
    run.save(5, state := weights(seed=2))
    assert bits_of(run.load()) == bits_of(state)
    assert sum(file.stat().st_size for file in tmp_path.glob("*/*")) < 1.01 * size_of(state)


def test_another_chunk_size_starts_new_chains(tmp_path):
    tq.CheckpointManager(tmp_path, incremental=True).save(0, state := weights())
    run = tq.CheckpointManager(tmp_path, incremental=True, checksum_chunk="8KiB")
    run.save(1, state)
    assert bits_of(run.load(verify=True)) == bits_of(state)


def test_a_step_without_its_run_says_what_is_missing(tmp_path):
    tq.CheckpointManager(tmp_path / "run", incremental=True).save(1, state := weights())
    step = tmp_path / "run" / "step-00000001"
    assert [file.name for file in step.iterdir()] == ["tensorquay.index.json"]
    with pytest.raises(tq.DataLossError, match=rf"{SHARED}/00000001-.*copy the whole run"):
        tq.load(shutil.copytree(step, tmp_path / "alone"))
    (tmp_path / "link").symlink_to(step)
    assert bits_of(tq.load(tmp_path / "link")) == bits_of(state)


def test_steps_shows_what_each_added(tmp_path):
    state, run = weights(), tq.CheckpointManager(tmp_path, incremental=True)
    tq.CheckpointManager(tmp_path).save(0, state)
    for step, share in ((1, 0), (2, 0.01), (3, 0)):
        scatter(state, share, seed=step)
        run.save(step, state)
    steps = json.loads(command.run("steps", tmp_path, "--json").stdout)
    assert [step["size"] for step in steps] == [size_of(state)] * 4
    assert [round(step["added"] / step["size"], 2) for step in steps] == [1, 1, 0.02, 0]
    assert command.run("steps", tmp_path).stdout.split()[:4] == ["STEP", "SAVED", "SIZE", "ADDED"]


def test_incremental_must_be_a_boolean(tmp_path):
    with pytest.raises(tq.InvalidArgumentError, match="incremental must be True or False"):
        tq.CheckpointManager(tmp_path, incremental="false")
