"""`like=`: new values in the form of a template."""

import copy
import dataclasses
import enum
import uuid
from collections import Counter, deque
from pathlib import PurePosixPath
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pytest

import tensorquay as tq
from tests.support.requirements import need_module
from tests.support.states import assert_same, random_array
from tests.tensor_io.ranks.threads import outcomes, run, shard_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

A, B = np.full(1, 1, "f4"), np.full(2, 2, "f4")


class Phase(enum.Enum):
    WARM = 1
    DECAY = 2


class Moments(NamedTuple):
    mean: Any
    count: Any


@dataclasses.dataclass(frozen=True)
class State:
    weights: Any
    moments: Any
    phase: Any = Phase.WARM
    best: Any = None


def saved(state):
    tq.save(url := f"memory://{uuid.uuid4().hex}", state)
    return url


def fresh():
    return State({"a": 0 * A}, Moments(0 * B, 0))


def assert_is_trained(state, phase=Phase.DECAY):
    assert (type(state), state.phase) == (State, phase)
    assert_same((state.weights, state.moments), ({"a": A}, Moments(B, 3)))


TRAINED = State({"a": A}, Moments(B, 3), Phase.DECAY)


@pytest.mark.parametrize(
    "stored",
    [
        TRAINED,
        {"weights": {"a": A}, "moments": {"count": 3, "mean": B}, "phase": 2, "best": None},
        {"weights": {"a": A}, "moments": (B, 3), "phase": Phase.DECAY},
        {"weights/a": A, "moments.mean": B, "moments.count": 3, "phase": 2},
    ],
)
def test_the_result_has_the_templates_classes_and_the_template_is_unchanged(stored):
    assert_is_trained(tq.load(saved(stored), like=(template := fresh())))
    assert repr(template) == repr(fresh())


def test_classes_survive_subtree_rename_and_into():
    url = saved({"old": dataclasses.replace(TRAINED, weights={"b": A}), "more": B})
    options = {"subtree": "old", "rename": {"weights/b": "weights/a"}}
    assert_is_trained(tq.load(url, like=fresh(), **options))
    assert_is_trained(tq.load(url, into=(target := fresh()), **options))
    assert_same((target.weights["a"], target.moments.mean), (A, B))
    assert tq.load(url, names="old/phase", like={"old": {"phase": Phase.WARM}}) == {
        "old": {"phase": Phase.DECAY}
    }


@pytest.mark.parametrize(
    ("template", "stored"),
    [
        (0, 1.5),
        (0, np.array(4, "i4")),
        (None, {"w": A}),
        ("", PurePosixPath("a")),
        ([], [1.0, 2.0]),
        ([1, 2, 3], [4]),
        ([], None),
        ({}, {"loss": [1, {"a": 2}]}),
        ({"lr": 0}, {"lr": 1, "initial_lr": 2}),
        (Counter("a"), Counter("bb")),
        (deque(maxlen=3), deque([1, 2], maxlen=3)),
        ([Phase.WARM], [Phase.DECAY, Phase.WARM]),
        ({Phase.WARM: 0}, {Phase.WARM: 1, Phase.DECAY: 2}),
        (SimpleNamespace(a=0), SimpleNamespace(a=1, b=2)),
    ],
)
def test_plain_values_are_replaced_by_the_stored_ones(template, stored):
    before = copy.deepcopy(template)
    assert_same(tq.load(saved({"x": stored, "w": A}), like={"x": template, "w": A})["x"], stored)
    assert template == before


def test_a_lone_tensor_or_value_has_a_template_too():
    assert_same(tq.load(saved(B), like=np.zeros(2, "f2")), B.astype("f2"))
    assert tq.load(saved(TRAINED), subtree="phase", like=Phase.WARM) is Phase.DECAY


@pytest.mark.parametrize(
    ("stored", "dtype", "fits"),
    [
        (np.array(0.1), "f2", True),
        (np.array(7, "i4"), "i8", True),
        (np.array(7, "i8"), "i4", False),
        (np.array(7, "u4"), "i4", False),
        (np.array(7, "i4"), "f8", False),
        (np.array(7.0), "i8", False),
        (np.array(1j, "c8"), "f4", False),
        (7, "i1", True),
        (np.int64(7), "i1", True),
        (0.1, "f4", True),
        (2**31, "i4", False),
        (-1, "u4", False),
        (2**24 + 1, "f4", False),
        (0.5, "i4", False),
        (1e10, "f2", False),
        ("7", "i4", False),
    ],
)
def test_only_floating_values_are_ever_narrowed(stored, dtype, fits):
    url, template = saved({"x": stored}), {"x": np.zeros((), dtype)}
    if fits:
        assert_same(tq.load(url, like=template)["x"], np.array(stored, dtype))
    else:
        with pytest.raises(tq.InvalidArgumentError, match=f"'x': it is {np.dtype(dtype)}"):
            tq.load(url, like=template)


def test_a_cast_that_overflows_warns():
    with pytest.warns(RuntimeWarning, match="'x' overflow float16"):
        tq.load(saved({"x": np.array([1e10])}), like={"x": np.zeros(1, "f2")})


def test_one_error_lists_all_that_does_not_fit_and_without_strict_the_template_fills_in():
    shared = {"fits": A, "wide": B, "phase": 9, "tensor": B, "box": A, "pair": [1, 2, 3]}
    url = saved(shared | {"old": A, "note": "x", "layers": [A, A]})
    template = {"fits": 0 * A, "wide": 0 * A, "phase": Phase.WARM, "tensor": 0, "box": {"w": A}}
    template |= {"pair": Moments(0, 0), "new": 0 * B, "epoch": 0, "layers": [0 * A]}
    with pytest.raises(tq.InvalidArgumentError, match="like= does not match") as caught:
        tq.load(url, like=template)
    with pytest.warns(tq.MismatchWarning) as seen:
        loaded = tq.load(url, like=template, strict=False)
    for report in (caught.value.payload, *(vars(it.message) for it in seen)):
        assert sorted(report["missing"]) == ["epoch", "new"]
        assert report["unexpected"] == ["old", "note", "layers/1"]
        assert report["mismatched"] == ["wide", "phase", "tensor", "box", "pair"]
    assert_same(loaded, template | {"fits": A, "layers": [A]})


def test_a_template_that_holds_itself_is_refused():
    (template := [A]).append(template)
    with pytest.raises(tq.InvalidArgumentError, match="depth"):
        tq.load(saved([A]), like=template)


def test_shards_and_per_rank_values_come_back_on_each_rank(tmp_path):
    whole = random_array((6, 2), "f4")

    def state(c, weight, own):
        return {"w": shard_of(weight, c), "own": tq.PerRank(Moments(own, c.rank))}

    def restore(c):
        loaded = tq.load(tmp_path, like=state(c, np.zeros_like(whole), 0 * A), coordinator=c)
        assert_same(loaded["w"].piece, shard_of(whole, c).piece)
        return loaded["own"].values or loaded["own"].value

    run(2, lambda c: tq.save(tmp_path, state(c, whole, A + c.rank), coordinator=c))
    expected = (Moments(A, 0), Moments(A + 1, 1))
    assert_same(tuple(run(2, restore)), expected)
    assert_same(run(3, restore), [expected] * 3)
    for error in outcomes(2, lambda c: tq.load(tmp_path, like=state(c, whole.T, B), coordinator=c)):
        assert (type(error), len(error.payload["mismatches"])) == (tq.InvalidArgumentError, 2)


def test_meta_tensors_are_templates_and_their_ties_may_be_stored_once():
    torch = need_module("torch")
    model = torch.nn.Sequential(*(torch.nn.Linear(1, 2, False, "meta") for _ in range(2)))
    model[1].weight = model[0].weight
    url = saved({"1.weight": B[:, None]})
    loaded = tq.load(url, like=model.state_dict(), dtype="bfloat16")
    assert loaded["0.weight"] is loaded["1.weight"]
    assert_same(loaded["0.weight"], torch.full((2, 1), 2, dtype=torch.bfloat16))
    with pytest.raises(tq.InvalidArgumentError, match="pass it as into="):
        tq.load(url, like=model)


def test_a_train_state_has_its_step_as_a_number_or_as_an_array():
    jax, optax = need_module("jax"), need_module("optax")
    flax = need_module("flax.training.train_state")
    tx = optax.adam(0.1)

    def create():
        return flax.TrainState.create(apply_fn=abs, params={"w": jax.numpy.ones(2)}, tx=tx)

    trained = jax.jit(lambda state: state.apply_gradients(grads=state.params))(create())
    for state in (create(), trained):
        for template in (create(), trained, jax.eval_shape(create)):
            loaded = tq.load(saved(state), like=template)
            assert jax.tree.structure(loaded) == jax.tree.structure(state)
            assert jax.tree.all(jax.tree.map(np.array_equal, loaded, state))
    assert tq.load(saved(trained), like=create()).step.weak_type == trained.step.weak_type
    key = jax.random.key(3)
    url = saved({"a": {"key": key}})
    assert tq.load(url, subtree="a", rename={"key": "k"}, like={"k": jax.random.key(0)})["k"] == key
    assert tq.load(url, subtree="a/key") == key
    abstract = jax.eval_shape(lambda: {"key": jax.random.split(key), "new": key})
    with pytest.warns(tq.MismatchWarning, match="missing: 'new'.*mismatched: 'key'"):
        assert tq.load(url, subtree="a", like=abstract, strict=False) == abstract
