"""`replicas="first"`, and what the default says of it."""

import json

import numpy as np
import pytest

import tensorquay as tq
from tests.support.states import assert_same
from tests.tensor_io.ranks.threads import outcomes, run


def drifted(rank):
    """Rank 0 has no part of the second box."""
    return {
        **{f"same{n}": np.full(100, n) for n in range(6)},
        "mean": np.full(50, rank + 1.0),
        "boxes": tq.Shard(np.full(2, rank), (4,), (2 * (rank > 0),)),
        "loss": rank / 2,
        "history": [None] * rank,
    }


def test_the_lowest_holders_copy_is_stored_and_equal_copies_are_still_spread(tmp_path):
    def save(c):
        metadata = {"host": str(c.rank)}
        tq.save(tmp_path, drifted(c.rank), metadata=metadata, coordinator=c, replicas="first")

    run(3, save)
    expected = {**drifted(0), "boxes": np.array([0, 0, 1, 1])}
    assert_same(tq.load(tmp_path, verify=True), expected)
    with tq.open_checkpoint(tmp_path) as checkpoint:
        assert checkpoint.metadata["host"] == "0"
    index = json.loads((tmp_path / "tensorquay.index.json").read_text())
    assert {index["tensors"][f"same{n}"]["pieces"][0][0] for n in range(6)} == {0, 1, 2}


def test_a_tie_is_kept_only_where_both_names_get_the_same_ranks_copy(tmp_path):
    def save(c):
        first = np.full(2, c.rank)
        state = {
            "first": first,
            "tied": first,
            "tied on rank 1": first if c.rank else first + 5,
            "only on rank 1": tq.Shard(first if c.rank else first[:0], (2,), (0,)),
        }
        tq.save(tmp_path, state, coordinator=c, replicas="first")

    run(2, save)
    loaded = tq.load(tmp_path)
    assert [it.tolist() for it in loaded.values()] == [[0, 0], [0, 0], [5, 5], [1, 1]]
    assert loaded["tied"] is loaded["first"]


@pytest.mark.parametrize("name", ["mean", "loss", "history"])
def test_the_default_refuses_before_writing_and_names_the_option(tmp_path, name):
    errors = outcomes(2, lambda c: tq.save(tmp_path / "a", [drifted(c.rank)[name]], coordinator=c))
    for error in errors:
        assert type(error) is tq.InvalidArgumentError
        assert 'replicas="first"' in str(error)
    assert list(tmp_path.iterdir()) == []


MISFITS = {
    "a tensor that rank 0 lacks": (None, np.ones(2), "'x' is a tensor on rank 1 but not on rank 0"),
    "a tensor that rank 1 lacks": (np.ones(2), 1, "'x' is a tensor on rank 0 but not on rank 1"),
    "a PerRank": (tq.PerRank(1), 1, "'x' is a PerRank on rank 0 but not on rank 1"),
    "a shape": (np.ones(2), np.ones(3), "(2,) on rank 0 but F64 (3,) on rank 1"),
}


@pytest.mark.parametrize(("first", "second", "words"), MISFITS.values(), ids=MISFITS)
def test_ranks_must_still_hold_the_same_tensors(tmp_path, first, second, words):
    def save(c):
        tq.save(tmp_path, {"x": (first, second)[c.rank]}, coordinator=c, replicas="first")

    for error in outcomes(2, save):
        assert type(error) is tq.InvalidArgumentError
        assert words in str(error)


@pytest.mark.parametrize("choices", [("first", "equal"), ("equal", "first")])
def test_ranks_must_agree_on_the_option(tmp_path, choices):
    for error in outcomes(
        2, lambda c: tq.save(tmp_path, 1, coordinator=c, replicas=choices[c.rank])
    ):
        assert type(error) is tq.InvalidArgumentError
        assert f"replicas is {choices[0]!r} on rank 0" in str(error)


@pytest.mark.parametrize("save", [tq.save, tq.save_async])
@pytest.mark.parametrize("wrong", ["last", None, True, np.ones(2)], ids=repr)
def test_a_wrong_value_is_refused_and_aborts_the_other_ranks(tmp_path, save, wrong):
    with pytest.raises(tq.InvalidArgumentError, match='"equal" or "first"'):
        save(tmp_path, 1, replicas=wrong)

    def work(c):
        if c.rank:
            save(tmp_path, 1, coordinator=c, replicas=wrong)
        tq.save(tmp_path, 1, coordinator=c)

    assert list(map(type, outcomes(2, work))) == [tq.AbortedError, tq.InvalidArgumentError]
