"""`load(step, into=weights, since=held)`: always right, and cheap if `weights` were held."""

import numpy as np
import pytest

import tensorquay as tq
from tests.support.requirements import need_module
from tests.support.saves import flip_last_byte
from tests.tensor_io.run.incremental.changes import (
    SHARED,
    bits_of,
    bytes_read,
    copy_of,
    scatter,
    size_of,
    weights,
    written_by,
)


def trained(url, count, state=None, **options):
    """Gives the manager, and each step's state."""
    run, state, states = tq.CheckpointManager(url, **options), state or weights(), []
    for step in range(count):
        scatter(state, 0.01, seed=step)
        run.save(step, state)
        states.append(copy_of(state))
    return run, states


def test_a_follower_downloads_only_the_patches_at_a_new_base_too(s3_relay):
    state, url = weights(), s3_relay.url
    run, follower = tq.CheckpointManager(url, keep=2, incremental=True), tq.CheckpointManager(url)
    run.save(0, state)
    held = follower.load()
    arrays = dict(held)
    for step in range(1, 23):
        scatter(state, 0.01, seed=step)
        run.save(step, state)
        tq.flush_caches()
        s3_relay.reset()
        loaded = follower.load(step, into=held, since=step - 1)
        assert s3_relay.body_bytes <= 0.025 * size_of(state)
        assert bits_of(held) == bits_of(state)
        assert all(loaded[name] is arrays[name] for name in state)
    assert any(name.endswith(".base") for name in written_by(url, 21))


def test_a_follower_that_is_behind_needs_no_step_in_between(tmp_path):
    run, states = trained(tmp_path, 24, keep=1, incremental=True)
    for held, most in ((23, 0.005), (22, 0.025), (19, 0.08), (3, 1.1)):
        into = copy_of(states[held])
        read = bytes_read(lambda: run.load(into=into, since=held))  # noqa: B023
        assert read <= most * size_of(into)
        assert bits_of(into) == bits_of(states[23])


@pytest.mark.parametrize(("has", "says"), [(0, 2), (2, 0), (4, 1), (None, 2), (4, 4), (1, 99)])
def test_weights_that_are_not_those_of_the_held_step_still_come_out_right(tmp_path, has, says):
    run, states = trained(tmp_path, 5, incremental=True)
    into = weights(seed=9) if has is None else copy_of(states[has])
    run.load(3, into=into, since=says)
    assert bits_of(into) == bits_of(states[3])


def test_one_wrong_element_costs_its_chunk(tmp_path):
    run, states = trained(tmp_path, 2, weights(2, (2048, 1024)), incremental=True)
    states[0]["w1"].view(np.uint16)[1000, 3] ^= 1
    read = bytes_read(lambda: run.load(into=states[0], since=0))
    assert read <= 0.025 * size_of(states[0]) + (256 << 10)
    assert bits_of(states[0]) == bits_of(states[1])


@pytest.mark.parametrize("harm", [tq.fs.remove, flip_last_byte])
def test_patches_that_are_gone_or_damaged_matter_only_if_the_step_needs_them(tmp_path, harm):
    run, states = trained(tmp_path, 23, weights(1), keep=2, incremental=True)
    for step in (21, 22):
        harm(str(next((tmp_path / SHARED).glob(f"{step:08}-*.patch"))))
    into = copy_of(states[20])
    run.load(21, into=into, since=20)
    assert bits_of(into) == bits_of(states[21])
    with pytest.raises(tq.DataLossError, match=r"00000022-.*\.patch"):
        run.load(22, into=into, since=21)
    assert bits_of(into) == bits_of(states[21])


def test_in_a_plain_run_it_fetches_the_chunks_that_differ(tmp_path):
    run, states = trained(tmp_path, 1, weights(8))
    state = copy_of(states[0])
    state["w3"][5] = 0
    run.save(1, state)
    assert bytes_read(lambda: run.load(into=states[0], since=0)) < size_of(state) / 7
    assert bits_of(states[0]) == bits_of(state)


@pytest.mark.parametrize("is_on_host", [True, False])
def test_a_module_is_updated_in_place_on_any_device(tmp_path, monkeypatch, is_on_host):
    torch = need_module("torch")
    trainer, server = (torch.nn.Linear(1024, 512).bfloat16() for _ in range(2))
    run = tq.CheckpointManager(tmp_path, incremental=True)
    run.save(0, {"model": trainer.state_dict(), "moments": torch.rand(1 << 18)})
    run.load(into=server, subtree="model")
    framework = "tensorquay.tensor_io._frameworks.torch"
    monkeypatch.setattr(f"{framework}._is_on_host", lambda device: is_on_host)
    trainer.weight.data[::7, ::13] += 1
    run.save(1, {"model": trainer.state_dict(), "moments": torch.rand(1 << 18)})
    address = server.weight.data_ptr()
    assert bytes_read(lambda: run.load(into=server, subtree="model", since=0)) < 25_000
    assert torch.equal(server.weight, trainer.weight)
    assert server.weight.data_ptr() == address


@pytest.mark.parametrize("box", [np.s_[100:900], np.s_[:, 100:900], np.s_[7:8]])
def test_a_follower_may_hold_only_a_box(tmp_path, box):
    state = weights(1, (1024, 1024))
    run, states = trained(tmp_path, 2, state, incremental=True, checksum_chunk="16KiB")
    local = states[0]["w0"][box].copy()
    offset = [it.start or 0 for it in np.index_exp[box]] + [0]
    into = {"w0": tq.Shard(local, (1024, 1024), offset[:2])}
    read = bytes_read(lambda: run.load(into=into, since=0))
    assert local.tobytes() == states[1]["w0"][box].tobytes()
    assert isinstance(box, tuple) or read < 0.03 * local.nbytes + 45_000


def test_a_strided_cast_or_big_endian_target_is_filled(tmp_path):
    values = {"w": np.random.default_rng(0).random((512, 512)).astype(np.float16)}
    run = tq.CheckpointManager(tmp_path, incremental=True)
    run.save(0, values)
    strided, cast = np.asfortranarray(values["w"]), values["w"].astype(np.float32)
    values["w"][::9, ::11] = 2
    run.save(1, values)
    assert bytes_read(lambda: run.load(into={"w": strided}, since=0)) < 0.025 * strided.nbytes
    run.load(into={"w": cast}, since=0, dtype="float32")
    assert np.array_equal(strided, values["w"])
    assert np.array_equal(cast, values["w"])
    run.load(into={"w": (swapped := np.zeros((512, 512), ">f2"))}, since=0)
    assert np.array_equal(swapped, values["w"])


def test_progress_ends_at_its_total(tmp_path):
    run, states = trained(tmp_path, 2, incremental=True)
    calls = []
    states[0]["w0"][0] = 0
    run.load(into=states[0], since=0, progress=lambda *counts: calls.append(counts))
    assert calls[-1] == (size_of(states[0]),) * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [({"since": 0}, "since= needs into="), ({"since": "0", "into": {}}, "since must be a whole")],
)
def test_a_wrong_since_is_refused(tmp_path, options, message):
    with pytest.raises(tq.InvalidArgumentError, match=message):
        tq.CheckpointManager(tmp_path).load(**options)
