"""A damaged step is never loaded, never taken for an empty run, and never costs a good one."""

import json

import numpy as np
import pytest

import tensorquay as tq
from tests.support.requirements import need_module
from tests.support.saves import (
    INDEX,
    flip_last_byte,
    hooked,
    rewrite,
    shards_in,
    state,
    version_of,
)
from tests.support.saves import root as root

DAMAGE = {
    "flipped bit": lambda step: flip_last_byte(shards_in(step)[-1]),
    "cut shard": lambda step: rewrite(shards_in(step)[0], lambda content: content[:-9]),
    "missing shard": lambda step: tq.fs.remove(shards_in(step)[0]),
    "cut index": lambda step: rewrite(f"{step}/{INDEX}", lambda content: content[:100]),
    "empty index": lambda step: rewrite(f"{step}/{INDEX}", lambda content: b""),
    "zeroed index": lambda step: rewrite(f"{step}/{INDEX}", lambda content: bytes(len(content))),
}
each_damage = pytest.mark.parametrize("kind", DAMAGE)


def damaged_run(root, steps, damaged, kind="flipped bit", **options):
    run = tq.CheckpointManager(root, max_shard_size=64, **options)
    for step in steps:
        run.save(step, state(step), metrics={"loss": step})
    for step in damaged:
        DAMAGE[kind](f"{root}/step-{step:08}")
    return run


@each_damage
def test_a_damaged_newest_step_names_the_last_good_one_and_fallback_loads_that(root, kind):
    run = damaged_run(root, [1, 2, 3, 4], [3, 4], kind)
    with pytest.raises(tq.DataLossError, match=r"step 4 is damaged.*last good step is 2") as raised:
        run.load()
    assert (raised.value.payload["step"], raised.value.payload["last_good_step"]) == (4, 2)
    into = state(0)
    with pytest.warns(UserWarning, match="step 4 is damaged.*loading step 2"):
        run.load(fallback=True, into=into)
    assert version_of(into) == 2
    assert run.steps() == [1, 2, 3, 4]


@each_damage
def test_with_no_good_step_even_fallback_is_an_error(tmp_path, kind):
    with pytest.raises(tq.DataLossError, match="no good step") as raised:
        damaged_run(tmp_path, [1, 2], [1, 2], kind).load(fallback=True)
    assert raised.value.payload["last_good_step"] is None


def test_a_chosen_step_falls_back_to_an_earlier_one(tmp_path):
    with pytest.warns(UserWarning, match="loading step 1"):
        assert version_of(damaged_run(tmp_path, [1, 2, 3], [2]).load(2, fallback=True)) == 1


def test_no_flip_in_the_newest_index_or_shard_hides_the_last_good_step():
    run = tq.CheckpointManager(root := "memory://flipped-run")
    for step in (1, 2):
        run.save(step, state(step))
    for url in tq.fs.glob(f"{root}/step-00000002/*"):
        for at in range(tq.fs.stat(url).size):

            def flip(content, at=at):
                return content[:at] + bytes([content[at] ^ 0x10]) + content[at + 1 :]

            rewrite(url, flip)
            with pytest.raises(tq.DataLossError, match="last good step is 1"):
                run.load()
            rewrite(url, flip)
    assert version_of(run.load()) == 2


def test_an_outage_is_not_damage_so_fallback_does_not_go_back(tmp_path):
    def deny(call, proceed):
        if call.operation == "new_random_access_file" and "00002/model-" in call.path:
            raise tq.PermissionDeniedError("no entry")
        return proceed()

    damaged_run(tmp_path, [1, 2], [])
    with pytest.raises(tq.PermissionDeniedError):
        tq.CheckpointManager(hooked(tmp_path, deny)).load(fallback=True)


def test_a_step_from_another_tool_can_be_fallen_back_to_and_is_never_deleted(tmp_path):
    (first := tmp_path / "step-00000001").mkdir()
    need_module("safetensors.numpy").save_file(state(1), first / "w.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys("ab", "w.safetensors")}
    (first / INDEX).write_text(json.dumps(index))
    run = damaged_run(tmp_path, [2, 3], [3], keep=1)
    with pytest.warns(UserWarning, match="loading step 1"):
        assert version_of(run.load(fallback=True)) == 1


@each_damage
def test_training_goes_on_over_a_damaged_step(root, kind):
    run = damaged_run(root, [1, 2], [2], kind, keep=2)
    run.save(2, state(2))
    assert version_of(run.load()) == 2


@each_damage
def test_a_step_found_damaged_takes_no_good_steps_place(tmp_path, kind):
    run = damaged_run(tmp_path, [1, 2], [2], kind, keep=2)
    with pytest.warns(UserWarning, match="loading step 1"):
        run.load(fallback=True)
    run.save(3, state(3))
    assert [version_of(run.load(step)) for step in (1, 3)] == [1, 3]


def test_a_best_step_that_lacks_a_shard_takes_no_good_steps_place(tmp_path):
    damaged_run(tmp_path, [1, 2, 3], [1], "missing shard")
    run = tq.CheckpointManager(tmp_path, keep=1, best_metric="loss")
    run.save(4, state(4), metrics={"loss": 4})
    assert (run.steps(), run.best_step()) == ([2, 4], 2)


def test_old_steps_stay_if_the_new_one_is_removed_as_soon_as_it_is_committed(tmp_path):
    def remove_a_shard(call, proceed):
        result = proceed()
        if call.operation == "writable_file.close" and call.path.endswith(INDEX):
            DAMAGE["missing shard"](tmp_path / "step-00000003")
        return result

    damaged_run(tmp_path, [1, 2], [])
    tq.CheckpointManager(hooked(tmp_path, remove_a_shard), keep=1).save(3, state(3))
    assert tq.CheckpointManager(tmp_path).steps() == [1, 2, 3]


def test_a_fallback_loads_the_same_names_even_from_an_iterator(tmp_path):
    run = damaged_run(tmp_path, [1, 2], [2])
    with pytest.warns(UserWarning, match="loading step 1"):
        assert list(run.load(fallback=True, names=iter(["*"]))) == list(run.load(1, names="*"))


def test_a_target_that_the_good_step_lacks_keeps_nothing_of_the_damaged_one(tmp_path):
    run = tq.CheckpointManager(tmp_path)
    run.save(1, {"old": np.full(4, 1)})
    run.save(2, {"old": np.full(4, 2), "new": np.full(4, 2)})
    flip_last_byte(shards_in(tmp_path / "step-00000002")[-1])
    into = {"old": np.full(4, 0), "new": np.full(4, 0)}
    with pytest.warns(UserWarning, match="loading step 1"), pytest.warns(tq.MismatchWarning):
        run.load(fallback=True, into=into, strict=False)
    assert (into["old"].tolist(), into["new"].tolist()) == ([1] * 4, [0] * 4)
    run.load(fallback=True, into=into, strict=False, verify=False)
    assert into["old"][0] == into["new"][0] == 2
