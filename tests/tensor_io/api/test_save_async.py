import os
import signal
import threading
from concurrent.futures import Future

import ml_dtypes
import numpy as np
import pytest

import tensorquay as tq
from tensorquay.tensor_io._model.outgoing import STAGING_BYTES, OutgoingTensor
from tensorquay.tensor_io._write import background, staging
from tests.support.requirements import need_module
from tests.support.saves import PATIENCE, Gate, hooked, state, version_of


@pytest.fixture
def release_when_waited_for(monkeypatch):
    """Opens a gate only once a later save waits for the held one."""

    def arrange(gate):
        wait = background._Save._wait
        monkeypatch.setattr(background._Save, "_wait", lambda s: (gate.release.set(), wait(s)))

    return arrange


def failing_save(tmp_path):
    """A future that has failed, and that nobody has looked at."""
    gate, done = Gate(error=tq.PermissionDeniedError("no entry")), threading.Event()
    future = tq.save_async(hooked(tmp_path / "failed", gate), state(0))
    future.add_done_callback(lambda _: done.set())
    gate.release.set()
    assert done.wait(PATIENCE)
    return future


@pytest.mark.parametrize("name", ["folder", "w.safetensors", "w.npz"])
def test_changing_the_state_after_the_call_does_not_change_the_checkpoint(tmp_path, name):
    gate = Gate("new_writable_file")
    live, metadata = {"w": np.arange(6.0), "seen": [1]}, {"note": "first"}
    future = tq.save_async(hooked(tmp_path / name, gate), live, metadata=metadata)
    live["w"][:] = -1
    live["seen"].append(2)
    metadata["note"] = "second"
    assert isinstance(future, Future)
    assert not future.done()
    assert not future.cancel()
    gate.release.set()
    assert future.result() is None
    loaded = tq.load(tmp_path / name)
    assert (loaded["w"].tolist(), loaded["seen"]) == ([0, 1, 2, 3, 4, 5], [1])
    with tq.open_checkpoint(tmp_path / name) as checkpoint:
        assert checkpoint.metadata["note"] == "first"


def test_it_writes_the_same_bytes_as_save_for_every_layout(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_HOST_BOX_BYTES", 40)
    base = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
    tensors = {
        "odd": np.arange(3, dtype=np.uint8),
        "plain": base,
        "tied": base,
        "transposed": base.T,
        "strided": base[::-1, ::2],
        "swapped": base.astype(">f8"),
        "bfloat16": base.astype(ml_dtypes.bfloat16),
        "scalar": np.array(7),
        "empty": np.zeros((0, 3)),
    }
    for number, tree in enumerate([tensors, {}, {"empty": tensors["empty"]}, {"step": 3}]):
        now, later = (tmp_path / f"{when}{number}.safetensors" for when in ("now", "later"))
        tq.save(now, tree)
        tq.save_async(later, tree).result()
        assert later.read_bytes() == now.read_bytes()


def test_torch_tensors_are_snapshotted_and_stay_tied(tmp_path):
    torch = need_module("torch")
    weight, gate = torch.nn.Parameter(torch.ones(3, 2, dtype=torch.bfloat16)), Gate("stat")
    future = tq.save_async(hooked(tmp_path, gate), {"in": weight, "out": weight})
    weight.data.zero_()
    gate.release.set()
    future.result()
    loaded = tq.load(tmp_path)
    assert loaded["in"] is loaded["out"]
    assert torch.equal(loaded["in"], torch.ones(3, 2, dtype=torch.bfloat16))


def test_a_tensor_that_is_not_in_host_memory_is_fetched_in_bounded_boxes():
    values, fetched = np.arange(3 << 20).reshape(2, -1), []

    def fetch(box):
        fetched.append(values[box].nbytes)
        return values[box].copy()

    tensor = OutgoingTensor("w", values.dtype, values.shape, fetch)
    staging.snapshot([tensor], None)
    assert np.array_equal(tensor.source, values)
    assert sum(fetched) == values.nbytes
    assert max(fetched) <= STAGING_BYTES


def test_staging_memory_is_allocated_again_only_for_a_larger_state(tmp_path, monkeypatch):
    sizes, allocate = [], staging.allocate
    monkeypatch.setattr(staging, "allocate", lambda n: sizes.append(n) or allocate(n))
    run = tq.CheckpointManager(tmp_path)
    for step, size in enumerate([1024, 1024, 64, 1024, 2048, 1024]):
        run.save_async(step, {"w": np.full(size, step, np.uint8)})
    run.wait()
    assert sizes == [1024, 2048]
    assert [set(run.load(step)["w"].tolist()) for step in range(6)] == [{n} for n in range(6)]


@pytest.mark.parametrize(
    ("tree", "options"),
    [
        ({"w": object()}, {}),
        (state(0), {"format": "parquet"}),
        (state(0), {"metadata": {"step": 3}}),
        (state(0), {"max_shard_size": "big"}),
        (state(0), {"progress": "yes"}),
        (state(0), {"coordinator": 0}),
    ],
)
def test_a_bad_state_or_option_raises_at_once(tmp_path, tree, options):
    with pytest.raises(tq.InvalidArgumentError):
        tq.save_async(tmp_path / "x", tree, **options)
    assert os.listdir(tmp_path) == []


def test_progress_is_reported(tmp_path):
    calls = []
    tq.save_async(tmp_path, state(1), progress=lambda *call: calls.append(call)).result()
    assert calls[-1] == (128, 128)


def test_a_save_waits_for_the_previous_one_so_none_pile_up(tmp_path, release_when_waited_for):
    gate = Gate()
    first = tq.save_async(hooked(tmp_path / "1", gate), state(1))
    release_when_waited_for(gate)
    second = tq.save_async(tmp_path / "2", state(2))
    assert first.done()
    second.result()
    assert [version_of(tq.load(tmp_path / name)) for name in "12"] == [1, 2]


def _by_writer(run, tree):
    with tq.CheckpointWriter(run / "step-00000001") as writer:
        for name, tensor in tree.items():
            writer.add(name, tensor)


@pytest.mark.parametrize(
    "save_later",
    [
        lambda run, tree: tq.save(run / "step-00000001", tree),
        lambda run, tree: tq.save(f"{run}/../{run.name}/step-00000001/", tree),
        lambda run, tree: tq.CheckpointManager(run).save(1, tree),
        lambda run, tree: tq.CheckpointManager(run).save_async(1, tree).result(),
        _by_writer,
    ],
    ids=["save", "another spelling", "manager", "manager in the background", "writer"],
)
def test_a_later_save_to_the_same_place_is_not_overtaken(
    tmp_path, release_when_waited_for, save_later
):
    gate, folder = Gate(), tmp_path / "step-00000001"
    earlier = tq.save_async(hooked(folder, gate), state(1))
    release_when_waited_for(gate)
    save_later(tmp_path, state(2))
    gate.release.set()
    earlier.result()
    assert version_of(tq.load(folder)) == 2


def test_a_slow_background_save_does_not_hold_up_saves_elsewhere(tmp_path):
    gate = Gate()
    slow = tq.save_async(hooked(tmp_path / "slow", gate), state(1))
    tq.save(tmp_path / "quick", state(2))
    tq.CheckpointManager(tmp_path / "run").save_async(3, state(3)).result()
    assert not slow.done()
    gate.release.set()
    slow.result()
    assert version_of(tq.load(tmp_path / "slow")) == 1


def test_a_callback_may_start_the_next_save(tmp_path):
    gate, chained = Gate(), Future()
    first = tq.save_async(hooked(tmp_path, gate), state(1))
    first.add_done_callback(lambda _: chained.set_result(tq.save_async(tmp_path, state(2))))
    gate.release.set()
    chained.result(PATIENCE).result()
    assert version_of(tq.load(tmp_path)) == 2


def test_an_error_taken_from_the_future_is_not_raised_again(tmp_path):
    with pytest.raises(tq.PermissionDeniedError, match="no entry"):
        failing_save(tmp_path).result()
    assert isinstance(failing_save(tmp_path).exception(), tq.PermissionDeniedError)
    tq.save(tmp_path / "next", state(1))
    tq.save_async(tmp_path / "next", state(2)).result()


@pytest.mark.parametrize("save", [tq.save, tq.save_async])
def test_an_unseen_error_is_raised_once_by_the_next_save_which_still_happens(tmp_path, save):
    failing_save(tmp_path)
    with pytest.raises(tq.PermissionDeniedError, match="no entry") as raised:
        save(tmp_path / "next", state(1))
    assert "background save" in raised.value.__notes__[0]
    tq.save_async(tmp_path / "last", state(2)).result()
    assert version_of(tq.load(tmp_path / "next")) == 1


def test_a_signal_handler_may_save_while_a_snapshot_is_being_taken(tmp_path, monkeypatch):
    run, copy = tq.CheckpointManager(tmp_path), staging._copy
    run.save_async(0, state(0)).result()

    def interrupted_copy(batch):
        monkeypatch.setattr(staging, "_copy", copy)
        copy(batch)
        signal.raise_signal(signal.SIGUSR1)

    monkeypatch.setattr(staging, "_copy", interrupted_copy)
    previous = signal.signal(signal.SIGUSR1, lambda *_: run.save_async(2, state(2)))
    try:
        run.save_async(1, state(1)).result()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert [version_of(run.load(step)) for step in run.steps()] == [0, 1, 2]


def test_string_arrays_are_snapshotted_apart_from_the_reused_memory(tmp_path):
    tq.save_async(tmp_path / "numbers", {"a": np.full(100, 7)}).result()
    words = np.array([b"a", b"bc"], object)
    future = tq.save_async(tmp_path / "words", {"words": words}, format="tensorflow")
    words[0] = b"changed"
    future.result()
    assert tq.load(tmp_path / "words")["words"].tolist() == [b"a", b"bc"]


def test_ctrl_c_just_before_the_thread_starts_holds_up_no_later_save(tmp_path, monkeypatch):
    def interrupt(process):
        raise KeyboardInterrupt

    monkeypatch.setattr(background._Process, "_hook_exit", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tq.save_async(tmp_path, state(1))
    assert not background._process.unsettled
    tq.save(tmp_path, state(2))
    assert version_of(tq.load(tmp_path)) == 2
