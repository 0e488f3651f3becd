import json
from collections import Counter, OrderedDict

import ml_dtypes
import numpy as np
import pytest

import tensorquay as tq
from tests.support.requirements import need_module
from tests.support.states import assert_same, random_array
from tests.tensor_io.ranks.threads import (
    INDEX,
    World,
    run,
    shard_of,
    stored_version,
    versioned,
)

WEIGHT = random_array((7, 5), np.float32)


def index_of(folder):
    return json.loads((folder / INDEX).read_text())


def test_one_process_gets_back_the_whole_tree(tmp_path):
    half = random_array((3, 8), ml_dtypes.bfloat16)

    def state(split):
        model = OrderedDict(w=split(WEIGHT, 0), h=split(half, 1), scalar=np.array(2.5))
        model._metadata = {"": {"version": 1}}
        plain = [2**100, float("nan"), b"\0", None, np.int8(3), Counter(a=1)]
        return {"model": model, 7: (split(np.zeros((0, 3)), 1), np.zeros(0)), "plain": plain}

    def save(c):
        split = state(lambda whole, axis: shard_of(whole, c, axis))
        tq.save(tmp_path, split, metadata={"run": "a"}, coordinator=c)

    run(3, save)
    assert_same(tq.load(tmp_path, verify=True), state(lambda whole, axis: whole))
    with tq.open_checkpoint(tmp_path) as checkpoint:
        checkpoint.verify()
        assert checkpoint.format == "tensorquay-pieces"
        assert checkpoint.metadata == {"format": "pt", "run": "a"}
        assert_same(checkpoint["model/w"][1:7:2, ::-2], WEIGHT[1:7:2, ::-2])


@pytest.mark.parametrize("state", [{}, {"step": 1}, WEIGHT, [WEIGHT, {}]], ids=type)
def test_any_root_can_be_saved_together(tmp_path, state):
    run(2, lambda c: tq.save(tmp_path, state, coordinator=c))
    for loaded in run(3, lambda c: tq.load(tmp_path, coordinator=c)):
        assert_same(loaded, state)


def test_replicated_tensors_are_written_once_and_spread_over_the_ranks(tmp_path):
    state = {f"w{n}": random_array(1000, np.uint8, n) for n in range(12)}
    written = [0] * 4

    def save(c):
        def note(done, total):
            written[c.rank] = done

        tq.save(tmp_path, state, coordinator=c, progress=note)

    run(4, save)
    assert written == [3000] * 4
    # With no Shard in it, it is a folder that other tools read.
    weight_map = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    load_file = need_module("safetensors.numpy").load_file
    assert_same(
        {name: load_file(tmp_path / file)[name] for name, file in weight_map.items()}, state
    )
    assert_same(tq.load(tmp_path), state)


def test_a_box_that_several_ranks_hold_is_written_once(tmp_path):
    def save(c):
        row = 4 * (c.rank % 2)
        tq.save(tmp_path, {"w": tq.Shard(WEIGHT[row : row + 4], (7, 5), (row, 0))}, coordinator=c)

    run(4, save)
    assert index_of(tmp_path)["metadata"]["total_size"] == WEIGHT.nbytes
    assert_same(tq.load(tmp_path), {"w": WEIGHT})


def test_shards_are_safetensors_files_in_which_no_piece_has_the_whole_tensors_name(tmp_path):
    run(2, lambda c: tq.save(tmp_path, {"w": shard_of(WEIGHT, c)}, coordinator=c))
    load_file = need_module("safetensors.numpy").load_file
    found = [load_file(path) for path in sorted(tmp_path.glob("*.safetensors"))]
    assert_same(found, [{"w@0,0": WEIGHT[:4]}, {"w@4,0": WEIGHT[4:]}])


def test_a_rank_writes_several_shards_past_the_size_limit(tmp_path):
    def save(c):
        state = {name: shard_of(WEIGHT, c) for name in "abc"}
        tq.save(tmp_path, state, max_shard_size=100, coordinator=c)

    run(2, save)
    assert len(list(tmp_path.glob("*.safetensors"))) == 6
    assert_same(tq.load(tmp_path), dict.fromkeys("abc", WEIGHT))


def test_tied_shards_are_stored_once_and_come_back_tied(tmp_path):
    def save(c):
        shard = shard_of(WEIGHT, c, axis=1)  # The last rank's is empty.
        tq.save(tmp_path, {"embed": shard, "head": shard}, coordinator=c)

    run(4, save)
    assert list(index_of(tmp_path)["tensors"]) == ["embed"]
    loaded = tq.load(tmp_path)
    assert loaded["embed"] is loaded["head"]
    assert_same(loaded["head"], WEIGHT)


def test_tensors_that_are_tied_on_one_rank_only_are_stored_apart(tmp_path):
    def save(c):
        a = shard_of(WEIGHT, c)
        tq.save(tmp_path, {"a": a, "b": shard_of(-WEIGHT, c) if c.rank else a}, coordinator=c)

    run(2, save)
    assert_same(tq.load(tmp_path), {"a": WEIGHT, "b": np.vstack([WEIGHT[:4], -WEIGHT[4:]])})


def test_the_order_of_keys_may_differ_and_that_of_rank_0_is_kept(tmp_path):
    def save(c):
        shard = shard_of(WEIGHT, c)
        items = [("a", shard), ("b", shard), ("c", np.arange(3)), ("step", 1)]
        tq.save(tmp_path, dict(items[::-1] if c.rank else items), coordinator=c)

    run(2, save)
    assert_same(tq.load(tmp_path), {"a": WEIGHT, "b": WEIGHT, "c": np.arange(3), "step": 1})


def test_one_process_saves_shards_without_a_coordinator(tmp_path):
    state = {"w": tq.Shard(WEIGHT, WEIGHT.shape, (0, 0)), "seed": tq.PerRank(5)}
    tq.save(tmp_path / "now", state)
    tq.save_async(tmp_path / "later", state).result()
    for name in ("now", "later"):
        loaded = tq.load(tmp_path / name)
        assert_same((loaded["w"], loaded["seed"].value), (WEIGHT, 5))


def test_an_overwrite_by_fewer_ranks_removes_the_old_shards_and_nothing_else(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    run(3, lambda c: tq.save(tmp_path, versioned(1, c), coordinator=c))
    run(2, lambda c: tq.save(tmp_path, versioned(2, c), coordinator=c))
    assert stored_version(tmp_path) == 2
    shards = {shard["file"] for shard in index_of(tmp_path)["metadata"]["tensorquay.shards"]}
    assert {path.name for path in tmp_path.iterdir()} == {*shards, INDEX, "config.json"}


def test_only_metadata_crosses_the_coordinator(tmp_path):
    whole, sent = random_array((64, 1 << 14), np.float32), []
    world = World(2, lambda rank, method, key, *values: method == "set" and sent.extend(values))

    def save(c):
        state = {"w": shard_of(whole, c), "copied": whole, "own": tq.PerRank(whole[c.rank])}
        tq.save(tmp_path, state, coordinator=c)

    assert world.outcomes(save) == [None, None]
    assert 0 < sum(map(len, sent)) < whole.nbytes / 200
