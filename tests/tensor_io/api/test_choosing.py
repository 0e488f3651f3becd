"""`subtree=`, `rename=`, `strict=False` and plain values in `names=`."""

import pickle
import uuid
from collections import OrderedDict

import numpy as np
import pytest

import tensorquay as tq
from tests.support.requirements import need_module
from tests.support.states import assert_same, random_array
from tests.tensor_io.ranks.threads import run, shard_of

A, B, C = (np.full(n, n, "f4") for n in (1, 2, 3))
OPTIMIZER = {"state": {0: {"m": C}}, "groups": [{"betas": (0.9, 0.99), "params": [0]}], "x": {}}
STATE = {
    "model": OrderedDict({"module.a": A, "module.b": B}),
    "optimizer": OPTIMIZER,
    "losses": [2.5, 1.5],
    "step": 7,
}


def saved(state):
    tq.save(url := f"memory://{uuid.uuid4().hex}", state)
    return url


@pytest.mark.parametrize(
    ("subtree", "expected"),
    [
        ("model", STATE["model"]),
        ("model/", STATE["model"]),
        ("model/module", OrderedDict(a=A, b=B)),
        ("model.module.", OrderedDict(a=A, b=B)),
        ("model/module.a", A),
        ("optimizer", OPTIMIZER),
        ("optimizer/state/0", {"m": C}),
        ("optimizer/groups/0/betas", (0.9, 0.99)),
        ("optimizer/x", {}),
        ("losses/1", 1.5),
        ("step", 7),
        ("", STATE),
    ],
)
def test_a_subtree_is_taken_for_the_whole_state(subtree, expected):
    assert_same(tq.load(saved(STATE), subtree=subtree), expected)


@pytest.mark.parametrize("name", ["a.safetensors", "a.npz", "folder"])
@pytest.mark.parametrize("separator", "./")
def test_a_subtree_of_a_flat_file_is_a_prefix_of_whole_words(tmp_path, name, separator):
    tq.save(url := tmp_path / name, {f"enc{separator}x.w": A, "encoder.w": B, "dec.w": C})
    assert_same(tq.load(url, subtree="enc"), {"x.w": A})
    assert_same(tq.load(url, subtree="enc", rename={"x.": ""}, names="w"), {"w": A})


@pytest.mark.parametrize(
    ("subtree", "there"),
    [
        ("modle", list(STATE)),
        ("mod", list(STATE)),
        ("model/module.c", ["model/module.a", "model/module.b"]),
    ],
)
def test_a_subtree_that_is_not_there_names_what_is(subtree, there):
    with pytest.raises(tq.NotFoundError, match=f"no subtree '{subtree}'.*{there[-1]}") as caught:
        tq.load(saved(STATE), subtree=subtree, strict=False)
    assert caught.value.payload["subtrees"] == there


@pytest.mark.filterwarnings("ignore:.*placeholders")
def test_a_subtree_of_a_torch_file_may_be_a_pickled_module(tmp_path):
    torch = need_module("torch")
    layer = torch.nn.Linear(2, 2)
    lightning = {f"net.{key}": value for key, value in layer.state_dict().items()}
    torch.save({"state_dict": lightning, "whole": layer, "epoch": 3}, url := tmp_path / "a.pt")
    for subtree in ("state_dict/net", "whole"):
        assert_same(tq.load(url, subtree=subtree, framework="torch"), dict(layer.state_dict()))
    assert tq.load(url, names="epoch") == {"epoch": 3}


@pytest.mark.parametrize(
    ("rename", "changes"),
    [
        ({"nothing": "x"}, {}),
        ({"model/module.": "model/"}, {"model": OrderedDict(a=A, b=B)}),
        ({"model/module.": "model/", "model/module.b": None}, {"model": OrderedDict(a=A)}),
        ({"optimizer/": "opt/"}, {"optimizer": None, "opt": OPTIMIZER}),
        ({"optimizer": "old/opt"}, {"optimizer": None, "old": {"opt": OPTIMIZER}}),
        (
            {"losses/": "past/", "step": "t"},
            {"losses": None, "step": None, "past": [2.5, 1.5], "t": 7},
        ),
        (lambda name: None if "opt" in name else name, {"optimizer": None}),
    ],
)
def test_renaming_moves_values_and_keeps_their_containers(rename, changes):
    expected = {key: value for key, value in (STATE | changes).items() if value is not None}
    loaded = tq.load(saved(STATE), rename=rename)
    assert_same(dict(sorted(loaded.items())), dict(sorted(expected.items())))


def test_each_name_is_renamed_once_and_ties_stay():
    url = saved({"a": A, "b": B, "tied": A})
    loaded = tq.load(url, rename={"a": "b", "b": "a", "t": "x/t"})
    assert_same(loaded, {"b": A, "a": B, "x/tied": A})
    assert loaded["b"] is loaded["x/tied"]


@pytest.mark.parametrize(
    ("state", "rename"),
    [
        ({"a": A, "b": B}, {"a": "b"}),
        (STATE, lambda name: "same"),
        (STATE, {"step": "model/module.a"}),
        (STATE, {"step": "model"}),
        (STATE, {"model/": "step/"}),
    ],
)
def test_names_that_clash_are_refused(state, rename):
    with pytest.raises(tq.InvalidArgumentError, match="clash"):
        tq.load(saved(state), rename=rename, strict=False)


@pytest.mark.parametrize(
    "options",
    [
        {"rename": "a"},
        {"rename": {"a": 1}},
        {"rename": len},
        {"rename": {"step": ""}},
        {"subtree": 0},
        {"strict": "no"},
        {"like": {}, "into": {}},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(tq.InvalidArgumentError, match=next(iter(options))):
        tq.load(saved(STATE), **options)


def test_plain_values_are_chosen_by_their_exact_names():
    names = ["step", "model/*a", "losses", "optimizer/groups/0/betas/1"]
    expected = {"step": 7, "model/module.a": A, "losses": [2.5, 1.5], names[3]: 0.99}
    assert_same(tq.load(url := saved(STATE), names=names), expected)
    assert list(tq.load(url, names="*")) == [
        "model/module.a",
        "model/module.b",
        "optimizer/state/0/m",
    ]
    for name, hint in (("ste*", "no tensor"), ("losses/2", "no tensor"), ("model", "subtree=")):
        with pytest.raises(tq.NotFoundError, match=hint):
            tq.load(url, names=name)


def test_without_strict_a_name_may_match_nothing():
    with pytest.warns(tq.MismatchWarning, match="1 missing: 'epoch'"):
        assert tq.load(saved(STATE), names=["epoch", "step"], strict=False) == {"step": 7}


def test_without_strict_what_fits_is_filled_and_one_warning_has_the_rest():
    url = saved({"model": {"fits": A, "wider": B, "old": C, "ints": A + 1}, "step": 7})
    model = {"fits": 0 * A, "wider": 0 * C, "new": 0 * A, "ints": np.zeros(1, int)}
    with pytest.warns(tq.MismatchWarning, match="model/new.*model/old.*model/wider") as seen:
        loaded = tq.load(url, into={"model": model}, strict=False)
    (warning,) = (pickle.loads(pickle.dumps(it.message)) for it in seen)
    assert (warning.missing, warning.unexpected) == (["model/new"], ["model/old"])
    assert warning.mismatched == ["model/wider", "model/ints"]
    assert seen[0].filename == __file__
    assert_same(loaded, {"model": {"fits": A}, "step": 7})
    assert [it.sum() for it in model.values()] == [1, 0, 0, 0]


def test_a_long_report_is_cut_in_its_text_only():
    url = saved({f"stored.{n}": np.ones(1) for n in range(500)} | {"both": np.ones(2)})
    into = {f"wanted.{n}": np.ones(1) for n in range(500)} | {"both": np.ones(1)}
    with pytest.raises(tq.InvalidArgumentError, match="1,001 in all") as caught:
        tq.load(url, into=into)
    with pytest.warns(match="500 missing.*500 unexpected.*1 mismatched: 'both'") as seen:
        tq.load(url, into=into, strict=False)
    assert len(seen[0].message.unexpected) == len(caught.value.payload["missing"]) == 500


def test_a_target_that_nothing_could_fill_is_refused_even_without_strict():
    with pytest.raises(tq.InvalidArgumentError, match="read-only"):
        tq.load(saved({"w": B}), into={"w": np.broadcast_to(A, 2)}, strict=False)


@pytest.mark.parametrize(
    ("into", "hint"),
    [
        ({"module.a": A}, "subtree='model'"),
        ({"model": {"a": A}}, "rename={'model/module.': 'model/'}"),
        ({"x.model/module.a": A}, "rename={'': 'x.'}"),
    ],
)
def test_the_error_names_the_option_that_would_help(into, hint):
    with pytest.raises(tq.InvalidArgumentError) as caught:
        tq.load(saved(STATE), into=into)
    assert hint in str(caught.value)


@pytest.mark.filterwarnings("ignore::tensorquay.MismatchWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"subtree": "small"},
        {"rename": {"large": None}},
        {"names": "step"},
        {"into": {"small": {"w": 0 * A}, "large": {"w": 0 * A}}, "strict": False},
        {"into": {"small": {"w": 0 * A}, "large": {"v": 0 * A}}, "strict": False},
    ],
)
def test_what_is_left_out_is_not_fetched(tmp_path, options):
    tq.save(tmp_path, {"small": {"w": A}, "large": {"w": random_array(1 << 20, "f4")}, "step": 1})
    tq.load(tmp_path, **options)
    assert tq.stats().fetched_bytes < 1 << 20


def test_ranks_choose_from_pieces_and_from_their_own_values(tmp_path):
    whole = random_array((4, 2), "f4")

    def save(c):
        old = {"w": shard_of(whole, c), "rng": tq.PerRank({"key": A + c.rank})}
        tq.save(tmp_path, {"old": old, "seed": tq.PerRank(c.rank)}, coordinator=c)

    def restore(c):
        into = {"v": shard_of(np.zeros_like(whole), c), "own": tq.PerRank({"key": 0 * A})}
        rename = {"w": "v", "rng": "own"}
        tq.load(tmp_path, subtree="old", rename=rename, into=into, coordinator=c)
        assert_same(into["v"].piece, shard_of(whole, c).piece)
        assert_same(into["own"].value, {"key": A + c.rank})
        return tq.load(tmp_path, names="seed", coordinator=c)["seed"].value

    run(2, save)
    assert run(2, restore) == [0, 1]


def test_a_per_rank_value_that_does_not_fit_is_left_out_whole():
    url = saved({"own": tq.PerRank({"a": A, "b": B}), "step": 7})
    with pytest.warns(tq.MismatchWarning, match="own/0/b"):
        loaded = tq.load(url, into={"own": tq.PerRank({"a": 0 * A, "b": 0 * A})}, strict=False)
    assert loaded == {"step": 7}
