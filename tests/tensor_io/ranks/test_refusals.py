"""What does not make one checkpoint is refused, and the old one stays as it was."""

from argparse import Namespace

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.tensor_io._formats.folder import writer
from tensorquay.tensor_io._model.limits import Limit
from tests.tensor_io.ranks.threads import INDEX, files_in, outcomes, run, shard_of, versioned

ONES = np.ones(4, np.float32)


@pytest.fixture
def folder(tmp_path):
    run(3, lambda c: tq.save(tmp_path / "ckpt", versioned(1, c), coordinator=c))
    before = files_in(tmp_path / "ckpt")
    yield tmp_path / "ckpt"
    assert files_in(tmp_path / "ckpt") == before


def save_each(folder, leaves):
    def save(c):
        tq.save(folder, {"x": leaves[c.rank], "own": tq.PerRank(c.rank)}, coordinator=c)

    return outcomes(len(leaves), save)


def shards(*starts, whole=12):
    return [tq.Shard(ONES, (whole,), (start,)) for start in starts]


def last_differs(usual, odd):
    return [usual, usual, odd]


DISAGREEMENTS = {
    "gap": (shards(0, 4, 9, whole=13), "leave a gap: no rank holds the element [8]", []),
    "gap at the end": (shards(0, 4, 4), "no rank holds the element [8]", []),
    "overlap": (shards(0, 4, 7, whole=11), "ranks 1 and 2 both hold the element [7]", [1, 2]),
    "overlap as large as a gap": (shards(0, 3, 8), "both hold the element [3]", [0, 1]),
    "all empty": ([tq.Shard(ONES[:0], (4,), (0,))] * 3, "no rank holds the element [0]", []),
    "global shape": (
        [*shards(0, 4), *shards(8, whole=16)],
        "is F32 (12,) on rank 0 but F32 (16,) on rank 2",
        [0, 2],
    ),
    "shape": (last_differs(ONES, ONES[:3]), "(4,) on rank 0 but F32 (3,) on rank 2", [0, 2]),
    "dtype": (last_differs(ONES, ONES.view(np.int32)), "but I32 (4,) on rank 2", [0, 2]),
    "replica": (last_differs(ONES, -ONES), "ranks 0 and 2 hold different values", [0, 2]),
    "replica of a box": (
        [*shards(0, 4, whole=8), tq.Shard(-ONES, (8,), (4,))],
        "ranks 1 and 2 hold different values",
        [1, 2],
    ),
    "number": (last_differs(1, 2), "is 1 on rank 0 but 2 on rank 2", [0, 2]),
    "int and float": (last_differs(1, 1.0), "is 1 on rank 0 but 1.0 on rank 2", [0, 2]),
    "int and bool": (last_differs(1, True), "is 1 on rank 0 but True on rank 2", [0, 2]),
    "end of a long string": (last_differs("a" * 999, "a" * 998 + "b"), "tq.PerRank", [0, 2]),
    "missing key": (last_differs({"a": 1}, {}), "'x/a' is 1 on rank 0 but missing", [0, 2]),
    "extra tensor": (last_differs([], [ONES]), "missing on rank 0 but a numpy tensor", [0, 2]),
    "type of key": (last_differs({1: 1}, {"1": 1}), "but missing on rank 2", [0, 2]),
    "key of tuples": (last_differs({(1, (2,)): 1}, {(1, (2,)): 2}), "is 1 on rank 0", [0, 2]),
    "field": (last_differs(Namespace(a=1), Namespace(a=2)), "'x/a' is 1 on rank 0 but 2", [0, 2]),
    "class": (last_differs(Namespace(a=1), {"a": 1}), "Namespace of a dict on rank 0", [0, 2]),
    "container": (last_differs([1], (1,)), "a list on rank 0 but a tuple", [0, 2]),
    "PerRank on some": (last_differs(tq.PerRank(1), 1), "a PerRank on rank 0 but 1", [0, 2]),
}


@pytest.mark.parametrize(("leaves", "words", "ranks"), DISAGREEMENTS.values(), ids=DISAGREEMENTS)
def test_every_rank_raises_a_disagreement_alike(folder, leaves, words, ranks):
    errors = save_each(folder, leaves)
    assert {(type(e), str(e)) for e in errors} == {(tq.InvalidArgumentError, str(errors[0]))}
    assert words in str(errors[0])
    for error in errors:
        assert error.payload["ranks"] == ranks
        assert error.payload["name"].startswith("x")


def test_two_per_rank_values_cannot_share_a_name(folder):
    def save(c):
        first, second = [({"1": ONES}, None), (None, ONES)][c.rank]
        tq.save(folder, {"a": tq.PerRank(first), "a/0": tq.PerRank(second)}, coordinator=c)

    for error in outcomes(2, save):
        assert type(error) is tq.InvalidArgumentError
        assert "'a/0/1' is the name of two PerRank values" in str(error)


@pytest.mark.parametrize("option", ["url", "metadata"])
def test_ranks_must_agree_on_the_place_and_the_metadata(folder, option):
    def save(c):
        odd = {"url": folder / "other", "metadata": {"a": "b"}}
        options = {"url": folder, **({option: odd[option]} if c.rank else {})}
        tq.save(state=versioned(2, c), coordinator=c, **options)

    for error in outcomes(2, save):
        assert type(error) is tq.InvalidArgumentError
        assert f"the {option} is" in str(error)


BAD_LEAVES = {
    "unknown type": (object(), "not a type that can be stored"),
    "unknown type in a PerRank": (tq.PerRank({"a": object()}), "'x/1/a'"),
    "past the end": (tq.Shard(ONES, (4,), (1,)), "does not fit"),
    "negative offset": (tq.Shard(ONES, (8,), (-4,)), "does not fit"),
    "too few axes": (tq.Shard(ONES, (4, 1), (0,)), "does not fit"),
    "offset of floats": (tq.Shard(ONES, (8,), (4.0,)), "an integer for every axis"),
    "bare offset": (tq.Shard(ONES, (8,), 4), "an integer for every axis"),
    "overflowing shape": (tq.Shard(ONES, (1 << 62,), (0,)), "too large"),
    "piece is a list": (tq.Shard([1], (1,), (0,)), "must be a tensor, not list"),
    "strings": (tq.Shard(np.array(["a"]), (1,), (0,)), "safetensors has no dtype"),
    "Shard in a PerRank": (tq.PerRank(shards(0)), "a PerRank cannot hold a Shard"),
    "PerRank in a PerRank": (tq.PerRank(tq.PerRank(1)), "a PerRank cannot hold a PerRank"),
}


@pytest.mark.parametrize(("leaf", "words"), BAD_LEAVES.values(), ids=BAD_LEAVES)
def test_one_ranks_bad_leaf_aborts_the_others(folder, leaf, words):
    first, own, last = save_each(folder, [ONES, leaf, ONES])
    assert type(own) is tq.InvalidArgumentError
    assert words in str(own)
    for error in (first, last):
        assert (type(error), error.payload["rank"]) == (tq.AbortedError, 1)
        assert error.payload["error"] == f"InvalidArgumentError: {own}"


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize(
    "options",
    [{"format": "npz"}, {"max_shard_size": "big"}, {"metadata": {"a": 1}}, {"progress": 3}],
    ids=str,
)
def test_a_bad_option_on_one_rank_leaves_the_ranks_in_step(folder, tmp_path, culprit, options):
    def save(c):
        is_culprit = c.rank == culprit
        with pytest.raises(tq.InvalidArgumentError if is_culprit else tq.AbortedError):
            tq.save(folder, versioned(2, c), coordinator=c, **(options if is_culprit else {}))
        tq.save(tmp_path / "next", {"step": 3}, coordinator=c)

    run(2, save)
    assert tq.load(tmp_path / "next") == {"step": 3}


def test_a_rank_that_forgets_the_coordinator_commits_nothing(folder):
    with pytest.raises(tq.InvalidArgumentError, match="every rank saves with coordinator="):
        tq.save(folder, {"x": shards(0)[0]})


def test_pieces_do_not_go_in_a_single_file(tmp_path):
    with pytest.raises(tq.InvalidArgumentError, match="saved to a folder"):
        tq.save(tmp_path / "w.safetensors", {"x": tq.PerRank(1)})
    assert list(tmp_path.iterdir()) == []


def test_a_folder_with_the_other_index_is_refused(tmp_path):
    tq.save(tmp_path, {"w": ONES})
    before = files_in(tmp_path)
    first, second = save_each(tmp_path, [ONES, ONES])
    assert (type(first), type(second)) == (tq.FailedPreconditionError, tq.AbortedError)
    assert second.payload["code"] is tq.Code.FAILED_PRECONDITION
    assert files_in(tmp_path) == before


def test_an_index_past_the_limit_is_refused_before_any_shard_is_written(tmp_path, monkeypatch):
    def save(name, most):
        def main(c):
            state = {f"w{n}": shard_of(np.ones((8, 4096)), c) for n in range(10)}
            tq.save(tmp_path / name, state, coordinator=c)

        monkeypatch.setattr(writer, "INDEX_BYTES", Limit("size of the index", most))
        return outcomes(4, main)

    assert save("first", 10**9) == [None] * 4
    size = (tmp_path / "first" / INDEX).stat().st_size
    assert save("at the limit", size) == [None] * 4
    for error in save("refused", size * 8 // 10):
        assert "over the limit" in str(error)
    assert not (tmp_path / "refused").exists()
