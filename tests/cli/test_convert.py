import argparse
import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import tensorquay as tq
from tests.support.command import run
from tests.support.requirements import need_module
from tests.support.states import assert_same, flip_byte, random_array, safetensors_bytes
from tests.tensor_io.formats.crafting import SAMPLES


@pytest.fixture
def state(tmp_path):
    weight = np.arange(6, dtype="float32").reshape(2, 3)
    state = {
        "model": {"w": weight, "tied": weight, "ids": np.arange(3)},
        "m": np.ones(2),
        "step": 4,
    }
    tq.save(tmp_path / "source", state, metadata={"k": "v"})
    return state


def test_a_state_survives_every_writable_format_and_s3(tmp_path, state, s3):
    hops = [
        (f"{s3.url}/bundle/ckpt", "--format", "tensorflow"),
        (tmp_path / "b.npz",),
        (f"{s3.url}/folder", "--max-shard-size", "24"),
        (tmp_path / "c.safetensors",),
    ]
    source = tmp_path / "source"
    for target, *flags in hops:
        result = run("convert", source, target, *flags)
        assert (result.exit_code, result.stderr) == (0, "")
        assert run("diff", tmp_path / "source", target).exit_code == 0
        source = target
    assert len(tq.fs.glob(f"{s3.url}/folder/*.safetensors")) == 3
    assert_same(loaded := tq.load(source, verify=True), state)
    assert loaded["model"]["tied"] is loaded["model"]["w"]
    with tq.open_checkpoint(source) as checkpoint:
        assert checkpoint.metadata == {"format": "pt", "k": "v"}


def test_selecting_and_casting_say_what_is_lost(tmp_path, state):
    flags = "-x", "model/tied", "-x", "m", "--dtype", "bfloat16", "--json"
    result = run("convert", tmp_path / "source", tmp_path / "out", *flags)
    assert json.loads(result.stdout)["losses"] == [
        "the result is a flat dict of tensors, without these values: step",
        "1 tensor(s) are rounded from float32 to bfloat16",
    ]
    expected = {
        "model/w": state["model"]["w"].astype(ml_dtypes.bfloat16),
        "model/ids": np.arange(3),
    }
    assert_same(tq.load(tmp_path / "out"), expected)


def test_a_widening_cast_loses_nothing(tmp_path):
    tq.save(tmp_path / "a", {"w": np.ones(2, ml_dtypes.bfloat16)})
    assert run("convert", tmp_path / "a", tmp_path / "b", "--dtype", "float32").stderr == ""


def test_a_cast_to_a_smaller_range_says_where_it_ends(tmp_path):
    tq.save(tmp_path / "a", {"w": np.ones(2, ml_dtypes.bfloat16)})
    result = run("convert", tmp_path / "a", tmp_path / "b", "--dtype", "float16")
    assert "rounded from bfloat16 to float16, in which values beyond 65504" in result.stderr


def test_a_subtree_becomes_a_checkpoint_of_its_own(tmp_path, state):
    assert run("convert", tmp_path / "source", tmp_path / "out", "--subtree", "model").stderr == ""
    assert_same(tq.load(tmp_path / "out"), state["model"])
    assert run("convert", tmp_path / "source", tmp_path / "x", "--subtree", "nope").exit_code == 2


def test_one_tensor_goes_to_npy(tmp_path, state):
    result = run("convert", tmp_path / "source", tmp_path / "m.npy", "-n", "m")
    assert "no metadata, so these keys are left out: k" in result.stderr
    assert_same(np.load(tmp_path / "m.npy"), state["m"])


def test_a_folder_is_resharded_in_place(tmp_path, state):
    assert (
        run("convert", tmp_path / "source", tmp_path / "source", "--max-shard-size", "1").exit_code
        == 0
    )
    assert len(list((tmp_path / "source").glob("*.safetensors"))) == 3
    assert_same(tq.load(tmp_path / "source"), state)


def test_unknown_objects_of_a_torch_file_are_left_out_by_name(tmp_path):
    torch = need_module("torch")
    torch.save(
        {"w": torch.ones(2, 3).T, "args": argparse.Namespace(a=1), "epoch": 2}, tmp_path / "a.pt"
    )
    assert "left out: args" in run("convert", tmp_path / "a.pt", tmp_path / "b.safetensors").stderr
    assert_same(tq.load(tmp_path / "b.safetensors"), {"w": np.ones((3, 2), "float32"), "epoch": 2})


def test_string_tensors_are_left_out_by_name(tmp_path):
    state = {"w": np.ones(2), "graph": np.array(b"text", object)}
    tq.save(tmp_path / "ckpt", state, format="tensorflow")
    assert "left out: graph" in run("convert", tmp_path / "ckpt", tmp_path / "out").stderr
    assert list(tq.load(tmp_path / "out")) == ["w"]
    assert (
        run("convert", tmp_path / "ckpt", tmp_path / "copy", "--format", "tensorflow").stderr == ""
    )
    assert run("diff", tmp_path / "ckpt", tmp_path / "copy").exit_code == 0


def test_weights_that_the_target_cannot_hold_are_refused(tmp_path):
    header = {"q": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}
    (tmp_path / "a").write_bytes(safetensors_bytes(header, b"x"))
    result = run("convert", tmp_path / "a", tmp_path / "b.npz")
    assert result.exit_code == 2
    assert "q (F4)" in result.stderr
    assert not (tmp_path / "b.npz").exists()


@pytest.mark.parametrize(
    ("format", "message"), [("tensorflow", "scale (float8_e8m0fnu)"), ("npy", "one array, not 2")]
)
def test_a_refusal_comes_before_any_tensor_is_read(tmp_path, format, message):
    source = tmp_path / "a.safetensors"
    tq.save(source, {"w": np.ones(2), "scale": np.ones(2, ml_dtypes.float8_e8m0fnu)})
    flip_byte(source, -1)  # Reading would find this first.
    assert message in run("convert", source, tmp_path / "b", "--format", format).stderr


def test_a_cast_makes_a_dtype_that_the_target_lacks_fit(tmp_path):
    tq.save(tmp_path / "a", {"scale": np.ones(2, ml_dtypes.float8_e8m0fnu)})
    run("convert", tmp_path / "a", tmp_path / "b", "--format", "tensorflow", "--dtype", "float32")
    assert_same(tq.load(tmp_path / "b"), {"scale": np.ones(2, "float32")})


def test_numpy_text_is_left_out_by_name_where_it_does_not_fit(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.ones(2), labels=np.array(["cat", "dog"]))
    assert "left out: labels" in run("convert", tmp_path / "a.npz", tmp_path / "out").stderr
    assert list(tq.load(tmp_path / "out")) == ["w"]
    assert run("convert", tmp_path / "a.npz", tmp_path / "b.npz").stderr == ""


def test_a_pickled_model_converts_to_its_tensors(tmp_path):
    source = SAMPLES / "torch/module.pt"
    result = run("convert", source, tmp_path / "out")
    assert "the outermost object (torch.nn.modules.container.Sequential)" in result.stderr
    assert list(tq.load(tmp_path / "out")) == ["fc.weight", "fc.bias"]
    assert run("diff", source, tmp_path / "out").exit_code == 0


def test_what_lies_outside_the_subtree_is_no_loss(tmp_path):
    source = SAMPLES / "torch/lightning.pt"
    result = run("convert", source, tmp_path / "out", "--subtree", "state_dict", "--json")
    assert json.loads(result.stdout)["losses"] == []
    assert list(tq.load(tmp_path / "out")) == ["fc.weight", "fc.bias"]


def test_names_that_torch_saw_and_other_tools_will_not_are_reported(tmp_path):
    result = run("convert", SAMPLES / "torch/views.pt", tmp_path / "out")
    assert result.stderr.endswith("other tools will not see: tied\n")


def test_a_damaged_source_publishes_nothing(tmp_path, state):
    flip_byte(next((tmp_path / "source").glob("*.safetensors")), -1)
    assert run("convert", tmp_path / "source", tmp_path / "b.safetensors").exit_code == 2
    assert not (tmp_path / "b.safetensors").exists()


@pytest.mark.parametrize("target", ["b.safetensors", "folder", "b.npz"])
def test_a_tensor_larger_than_the_budget_converts_in_bounded_memory(tmp_path, target):
    tq.configure(io={"max_buffer_bytes": "32MiB"})
    tq.save(tmp_path / "a.npz", {"w": random_array((4000, 8000), "int32")})
    tracemalloc.start()
    try:
        assert run("convert", tmp_path / "a.npz", tmp_path / target).exit_code == 0
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (32 + 16) << 20  # The budget and two staged boxes, for a tensor of 122 MiB.
    assert run("diff", tmp_path / "a.npz", tmp_path / target).exit_code == 0


def test_a_step_converted_in_place_keeps_its_metrics(tmp_path):
    manager = tq.CheckpointManager(tmp_path, keep=1, best_metric="loss")
    manager.save(1, {"w": np.ones(2)}, metrics={"loss": 0.1})
    step = tmp_path / "step-00000001"
    assert run("convert", step, step, "--dtype", "float32").exit_code == 0
    manager.save(2, {"w": np.ones(2)}, metrics={"loss": 0.9})
    assert (manager.steps(), manager.best_step()) == ([1, 2], 1)


@pytest.mark.parametrize("numbers", [("8", "9", "10"), ("1-of-2", "2-of-2")])
def test_a_glob_without_a_target_does_not_overwrite_its_last_match(tmp_path, numbers):
    shards = [tmp_path / f"part-{number}.safetensors" for number in numbers]
    for shard in shards:
        tq.save(shard, {shard.stem: np.ones(2)})
    assert "add a target" in run("convert", *shards).stderr
    assert list(tq.load(shards[-1])) == [shards[-1].stem]
    for _ in range(2):
        assert run("convert", *shards, tmp_path / "all.safetensors").exit_code == 0
