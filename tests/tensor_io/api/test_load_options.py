import ml_dtypes
import numpy as np
import pytest

import tensorquay as tq
from tests.support.states import assert_same, random_array, real_dtypes


@pytest.fixture
def state():
    return {
        "model": {"w": np.arange(6, dtype="float32").reshape(2, 3), "ids": np.arange(4)},
        "optimizer": {"m": np.full(3, 0.5)},
        "w[1]": np.ones(1, "float16"),
        "w1": np.zeros(1, "float16"),
        "step": 5,
    }


@pytest.fixture(params=["a.safetensors", "folder"])
def url(request, tmp_path, state):
    tq.save(tmp_path / request.param, state, max_shard_size=32)
    return tmp_path / request.param


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("model/w", ["model/w"]),
        (["optimizer/*", "*/ids", "model/ids"], ["optimizer/m", "model/ids"]),
        ("w[1]", ["w[1]"]),
        ("w[0-9]", ["w1"]),
        ([], []),
    ],
)
def test_names_are_exact_or_patterns_and_give_a_flat_dict(url, names, expected):
    assert list(tq.load(url, names=names)) == expected


def test_a_name_that_matches_nothing_is_an_error(url):
    with pytest.raises(tq.NotFoundError, match="'modle/w'; did you mean 'model/w'"):
        tq.load(url, names=["model/ids", "modle/w"])


@pytest.mark.parametrize("dtype", ["bfloat16", "BF16", ml_dtypes.bfloat16, "torch.bfloat16"])
def test_dtype_casts_floating_tensors_only(url, state, dtype):
    loaded = tq.load(url, dtype=dtype)
    assert_same(loaded["model"]["w"], state["model"]["w"].astype(ml_dtypes.bfloat16))
    assert_same(loaded["w[1]"], np.ones(1, ml_dtypes.bfloat16))
    assert_same(loaded["model"]["ids"], state["model"]["ids"])


def test_every_floating_dtype_casts_to_every_other(tmp_path):
    from tensorquay.tensor_io._model.dtypes import BY_NAME

    floating = [dtype for name, dtype in real_dtypes(BY_NAME).items() if "float" in name]
    tq.save(tmp_path, {dtype.name: np.array([0.5, 2]).astype(dtype) for dtype in floating})
    for dtype in floating:
        for array in tq.load(tmp_path, dtype=dtype).values():
            assert_same(array, np.array([0.5, 2]).astype(dtype))


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "int8"},
        {"dtype": "floaty"},
        {"framework": "pt"},
        {"device": "cuda"},
        {"names": [3]},
        {"verify": "no"},
        {"mmap": True, "into": {}},
    ],
)
def test_bad_options_are_refused(url, options):
    with pytest.raises(tq.InvalidArgumentError):
        tq.load(url, **options)


def test_into_fills_in_place_and_returns_the_full_tree(url, state):
    weight, ids = np.zeros((3, 2), "float32").T, np.zeros(4, "int64")
    loaded = tq.load(url, into={"model": {"w": weight, "ids": ids}, "step": 0})
    assert_same(loaded, state)
    assert loaded["model"]["w"] is weight
    assert loaded["model"]["ids"] is ids


def test_into_takes_names_and_a_cast(url):
    weight = np.zeros((2, 3), "float16")
    tq.load(url, names="model/w", dtype="float16", into={"model/w": weight})
    assert weight[1, 2] == 5


def test_into_lists_every_mismatch_before_filling_anything(url):
    good, frozen = np.zeros(1, "float16"), np.zeros(1, "float16")
    frozen.flags.writeable = False
    into = {
        "w[1]": good,
        "w1": frozen,
        "model": {"w": np.zeros((3, 2), "float32"), "extra": np.zeros(1)},
        "optimizer": {"m": np.zeros(3, "float32")},
    }
    with pytest.raises(tq.InvalidArgumentError) as caught:
        tq.load(url, into=into)
    named = [problem.split("'")[1] for problem in caught.value.payload["mismatches"]]
    assert named == ["w1", "model/w", "model/extra", "optimizer/m", "model/ids"]
    assert good[0] == 0


def test_into_follows_the_ties_of_both_sides(tmp_path):
    weight = np.arange(3.0)
    tq.save(tmp_path / "tied", {"a": weight, "b": weight})
    apart = {"a": np.zeros(3), "b": np.zeros(3)}
    tq.load(tmp_path / "tied", into=apart)
    assert_same(apart, {"a": weight, "b": weight})

    tq.save(tmp_path / "apart", {"a": weight, "b": weight + 1})
    with pytest.raises(tq.InvalidArgumentError, match="tied to 'a'"):
        tq.load(tmp_path / "apart", into=dict.fromkeys("ab", np.zeros(3)))


def test_mapped_arrays_are_lazy_outlive_the_file_and_never_change_it(tmp_path):
    state = {"w": random_array(1 << 20, "int32"), "empty": np.ones(0)}
    tq.save(path := tmp_path / "a.safetensors", state)
    loaded = tq.load(path, mmap=True)
    assert tq.stats().fetched_bytes < 10_000
    loaded["w"][0] += 1
    assert_same(tq.load(path), state)
    path.unlink()
    assert_same(loaded["w"][1:], state["w"][1:])


def test_mmap_reads_what_cannot_be_mapped(url, state):
    assert tq.load(url, mmap=True, dtype="float64")["model"]["w"].dtype == np.float64
    tq.save("memory://unmappable", state)
    assert_same(tq.load("memory://unmappable", mmap=True), state)


def test_a_checkpoint_replaced_just_before_it_is_mapped_aborts(url, state, monkeypatch):
    def replace_and_open(*arguments, **options):
        tq.save(url, state)
        return tq.open_region(*arguments, **options)

    monkeypatch.setattr("tensorquay.tensor_io._read.mapped.open_region", replace_and_open)
    with pytest.raises(tq.AbortedError):
        tq.load(url, mmap=True)
