import shutil
import tempfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorquay as tq
from tests.support.saves import flip_last_byte, hooked
from tests.support.states import assert_same, random_array
from tests.tensor_io.ranks.threads import World, outcomes, run, shard_of, versioned

WEIGHT = random_array((7, 5), np.float32)


@st.composite
def tilings(draw, shape):
    """Up to 5 boxes, from cuts along any axes. Some are empty."""
    boxes = [tuple(slice(0, size) for size in shape)]
    for _ in range(draw(st.integers(0, 4)) if shape else 0):
        box = boxes.pop(draw(st.integers(0, len(boxes) - 1)))
        side = box[axis := draw(st.integers(0, len(shape) - 1))]
        cut = draw(st.integers(side.start, side.stop))
        for part in (slice(side.start, cut), slice(cut, side.stop)):
            boxes.append((*box[:axis], part, *box[axis + 1 :]))
    return boxes


def as_shard(piece, whole, box):
    return tq.Shard(piece, whole.shape, [side.start for side in box])


@settings(max_examples=60)
@given(st.data())
def test_any_tiling_restores_into_any_other(data):
    shape = tuple(data.draw(st.lists(st.sampled_from([1, 2, 7, 40]), max_size=3)))
    dtype = data.draw(st.sampled_from([np.bool_, ml_dtypes.bfloat16, np.float32, np.complex64]))
    whole, order = random_array(shape, dtype), data.draw(st.sampled_from("CF"))
    saved, wanted = data.draw(tilings(shape)), data.draw(tilings(shape))
    saved += saved[: data.draw(st.integers(0, 1))]  # A replica.

    def save(c):
        box = saved[c.rank]
        tq.save(folder, {"w": as_shard(whole[(*box, ...)], whole, box)}, coordinator=c)

    def restore(c):
        box = wanted[c.rank]
        shard = as_shard(np.zeros_like(whole[(*box, ...)], order=order), whole, box)
        assert tq.load(folder, into={"w": shard}, coordinator=c)["w"] is shard
        assert_same(shard.piece, whole[(*box, ...)])

    with tempfile.TemporaryDirectory() as folder:
        run(len(saved), save)
        run(len(wanted), restore)
        assert_same(tq.load(folder), {"w": whole})


@pytest.fixture
def folder(tmp_path):
    def save(c):
        own = {"generator": np.full(c.rank + 1, c.rank), "seen": 10 * c.rank}
        state = {"w": shard_of(WEIGHT, c), "own": tq.PerRank(own), "step": 4}
        tq.save(tmp_path / "ckpt", state, coordinator=c)

    run(3, save)
    return tmp_path / "ckpt"


OWN = [{"generator": np.full(rank + 1, rank), "seen": 10 * rank} for rank in range(3)]


def test_per_rank_values_go_back_to_their_rank(folder):
    loaded = run(3, lambda c: tq.load(folder, coordinator=c)["own"])
    assert_same([own.value for own in loaded], OWN)
    assert [own.values for own in loaded] == [None] * 3


def test_per_rank_tensors_are_filled_in_place(folder):
    def restore(c):
        mine = {"generator": np.full(c.rank + 1, -1)}
        loaded = tq.load(folder, into={"own": tq.PerRank(mine), "w": 0 * WEIGHT}, coordinator=c)
        assert loaded["own"].value["generator"] is mine["generator"]
        return loaded["own"].value

    assert_same(run(3, restore), OWN)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_another_world_size_gets_all_per_rank_values_and_none_by_accident(folder, size):
    def restore(c):
        into = {"own": tq.PerRank({"generator": (mine := np.full(1, -1))}), "w": 0 * WEIGHT}
        own = tq.load(folder, into=into, coordinator=c)["own"]
        assert mine == -1
        return own

    for own in [*run(size, restore), tq.load(folder)["own"]]:
        assert_same(list(own.values), OWN)
        with pytest.raises(tq.FailedPreconditionError, match=r"3 rank\(s\) saved this value"):
            own.value  # noqa: B018


def test_the_values_of_an_earlier_world_cannot_be_saved_as_one_ranks(folder, tmp_path):
    with pytest.raises(tq.InvalidArgumentError, match="earlier run's ranks"):
        tq.save(tmp_path / "again", tq.load(folder))


def test_names_casts_and_mmap_work_on_pieces(folder):
    assert_same(tq.load(folder, names="own/2/*"), {"own/2/generator": OWN[2]["generator"]})
    assert_same(tq.load(folder, mmap=True)["w"], WEIGHT)
    wide = tq.Shard(np.zeros((4, 2)), WEIGHT.shape, (2, 3))
    with np.errstate(invalid="ignore"):
        tq.load(folder, names="w", dtype="float64", into={"w": wide})
        assert_same(wide.piece, WEIGHT[2:6, 3:].astype(np.float64))


@pytest.mark.parametrize("name", ["w.safetensors", "w.npz", "folder"])
def test_shards_are_filled_from_a_checkpoint_that_one_process_saved(tmp_path, name):
    tq.save(tmp_path / name, {"w": WEIGHT})

    def restore(c):
        into = {"w": shard_of(np.zeros_like(WEIGHT), c, axis=1)}
        return tq.load(tmp_path / name, into=into, coordinator=c)["w"].piece

    assert_same(np.hstack(run(4, restore)), WEIGHT)


def test_a_mismatch_on_one_rank_fills_nothing_on_any(folder):
    pieces = [np.zeros((1, 5), np.float32) for _ in range(2)]

    def restore(c):
        shard = tq.Shard(pieces[c.rank], (7 + c.rank, 5), (0, 0))
        tq.load(folder, into={"w": shard}, coordinator=c)

    other, own = outcomes(2, restore)
    assert (type(own), type(other)) == (tq.InvalidArgumentError, tq.AbortedError)
    assert own.payload["mismatches"] == [
        "'w': it is float32 (8, 5), and the stored one float32 (7, 5)"
    ]
    assert not np.any(pieces)


def test_tied_shards_at_different_offsets_are_refused(tmp_path):
    tq.save(tmp_path, {"a": WEIGHT, "b": WEIGHT})
    piece = np.zeros((2, 5), np.float32)
    into = {"a": tq.Shard(piece, (7, 5), (0, 0)), "b": tq.Shard(piece, (7, 5), (2, 0))}
    with pytest.raises(tq.InvalidArgumentError, match="tied to 'a'"):
        tq.load(tmp_path, into=into)


def test_damage_that_one_rank_meets_fails_the_load_on_all(folder):
    flip_last_byte(max(folder.glob("*.safetensors")))

    def restore(c):
        tq.load(folder, into={"w": shard_of(np.zeros_like(WEIGHT), c)}, coordinator=c)

    *others, own = outcomes(3, restore)
    assert (type(own), own.payload) == (tq.DataLossError, {"tensor": "w"})
    for error in others:
        assert type(error) is tq.AbortedError
        assert (error.payload["code"], error.payload["details"]) == (own.code, own.payload)


@pytest.mark.parametrize("state", [{"w": WEIGHT}, {}], ids=["same tensors", "no tensors"])
@pytest.mark.parametrize("name", ["ckpt", "ckpt.safetensors"])
def test_ranks_that_opened_different_versions_abort(tmp_path, name, state):
    tq.save(tmp_path / name, {**state, "step": 1})

    def restore(c):
        if c.rank == 1:
            world.clock.wait_until(lambda: "/version/" in " ".join(world.store.values.copy()))
            tq.save(tmp_path / name, {**state, "step": 2})
        tq.load(tmp_path / name, coordinator=c)

    world = World(2)
    for error in world.outcomes(restore):
        assert type(error) is tq.AbortedError
        assert "opened different checkpoints" in str(error)


def test_each_rank_may_load_its_own_copy(tmp_path):
    run(2, lambda c: tq.save(tmp_path / "0", versioned(5, c), coordinator=c))
    shutil.copytree(tmp_path / "0", tmp_path / "1")
    assert run(2, lambda c: tq.load(tmp_path / str(c.rank), coordinator=c)["version"]) == [5, 5]


@pytest.mark.parametrize("size", [2, 3, 8])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_rank_reads_only_the_pieces_that_overlap(tmp_path, size, axis):
    state = {f"w{n}": random_array((256, 256), np.float32, n) for n in range(6)}

    def split(arrays, c):
        return {name: shard_of(array, c, axis) for name, array in arrays.items()}

    run(8 if axis else 2, lambda c: tq.save(tmp_path, split(state, c), coordinator=c))
    reads = []

    def count(call, proceed):
        if ".read" in call.operation and call.path.endswith(".safetensors"):
            reads.append(call.length)
        return proceed()

    url, zeros = hooked(tmp_path, count), {name: np.zeros_like(w) for name, w in state.items()}
    loaded = run(size, lambda c: tq.load(url, into=split(zeros, c), coordinator=c))
    joined = {name: np.concatenate([part[name].piece for part in loaded], axis) for name in state}
    assert_same(joined, state)
    # By columns, a piece that two ranks share is read by both: 2 of the 8 here.
    most = 1.25 if (size, axis) == (3, 1) else 1.05
    assert 1 <= sum(reads) / sum(w.nbytes for w in state.values()) <= most
