import gc
import math
import random
from collections import Counter, OrderedDict

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tensorquay as tq
from tests.support.states import assert_same, random_array, real_dtypes

DTYPES = list(real_dtypes().values())
NAMES = ["one.safetensors", "folder"]


@st.composite
def laid_out_arrays(draw):
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5))
    array = random_array(shape, draw(st.sampled_from(DTYPES)), draw(st.integers(0, 99)))
    array = array.transpose(draw(st.permutations(range(array.ndim))))
    return array[(*(slice(None, None, draw(st.sampled_from([1, 2, -1]))) for _ in shape), ...)]


keys = st.text(st.characters(exclude_characters="/0123456789", codec="utf-8")) | st.integers()
leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**130), 2**130),
    st.floats(),
    st.text(),
    st.binary(),
    st.sampled_from(DTYPES).map(lambda dtype: random_array((), dtype)[()]),
    laid_out_arrays(),
)
trees = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.dictionaries(keys, inner, max_size=4),
        st.dictionaries(keys, inner, max_size=4).map(OrderedDict),
    ),
    max_leaves=12,
)


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=150)
@given(state=trees)
def test_any_tree_comes_back_with_its_types(name, state):
    tq.save(f"memory://trees/{name}", state, max_shard_size=64)
    assert_same(tq.load(f"memory://trees/{name}"), state)


@pytest.mark.parametrize("name", NAMES)
def test_what_training_state_holds_comes_back_exactly(tmp_path, name):
    weights = OrderedDict(w=np.ones((2, 3), ml_dtypes.bfloat16))
    weights._metadata = OrderedDict({"": {"version": 1}})
    state = {
        "model": weights,
        "milestones": Counter({30: 1, np.int64(80): 2}),
        "python_rng": random.Random(1).getstate(),
        "numpy_rng": np.random.default_rng(1).bit_generator.state,
        "legacy_rng": np.random.RandomState(1).get_state(),
        "best": [math.inf, -math.inf, math.nan, -0.0, np.float32(0.1), np.complex128(1j)],
        "huge": -(7**9000),
        "odd text": "\ud800 \0 é",
    }
    tq.save(tmp_path / name, state)
    assert_same(tq.load(tmp_path / name), state)


@pytest.mark.parametrize("dtype", [">i2", ">f4", ">u8", ">c8"])
def test_big_endian_arrays_save_their_values(tmp_path, dtype):
    values = np.arange(12).reshape(3, 4).astype(dtype).T
    tq.save(tmp_path / "a.safetensors", {"a": values})
    loaded = tq.load(tmp_path / "a.safetensors")["a"]
    assert loaded.dtype.isnative
    np.testing.assert_array_equal(loaded, values)


@pytest.mark.parametrize("name", NAMES)
def test_a_strided_tensor_larger_than_a_staging_buffer_survives(tmp_path, name):
    state = {"a": random_array((3, 1001, 3001), "int32").transpose(0, 2, 1)}
    tq.save(tmp_path / name, state)
    assert_same(tq.load(tmp_path / name, verify=True), state)


@pytest.mark.parametrize("name", NAMES)
def test_tied_arrays_are_stored_once_and_come_back_tied(tmp_path, name):
    weight = random_array((500, 500), "float32")
    state = {"embed": weight, "other": weight.T, "head": weight[:]}
    tq.save(tmp_path / name, state)
    loaded = tq.load(tmp_path / name)
    assert_same(loaded, state)
    assert loaded["head"] is loaded["embed"]
    assert not np.shares_memory(loaded["other"], loaded["embed"])
    stored = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert stored < 2.1 * weight.nbytes


def test_loaded_arrays_are_writable_and_own_their_memory(tmp_path):
    tq.save(tmp_path / "a.safetensors", {"a": np.arange(5), "b": np.arange(3)})
    for array in tq.load(tmp_path / "a.safetensors").values():
        assert array.flags.owndata
        assert array.flags.writeable


def test_flat_keys_are_the_names_and_nested_paths_join_with_slashes(tmp_path):
    tq.save(tmp_path / "c", {"a.b": np.ones(1), "x": {0: [np.ones(1)]}, "step": 3})
    with tq.open_checkpoint(tmp_path / "c") as checkpoint:
        assert list(checkpoint) == ["a.b", "x/0/0"]


@pytest.mark.parametrize("name", NAMES)
def test_metadata_is_kept_and_our_own_keys_are_hidden(tmp_path, name):
    tq.save(tmp_path / name, {"a": [np.ones(1)]}, metadata={"note": 'é "x"', "total_size": "mine"})
    with tq.open_checkpoint(tmp_path / name) as checkpoint:
        assert checkpoint.metadata == {"format": "pt", "note": 'é "x"', "total_size": "mine"}


def nested(depth):
    return np.ones(1) if depth == 0 else [nested(depth - 1)]


def cyclic():
    state = {}
    state["self"] = state
    return state


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"a": {"b": [object()]}}, "'a/b/0'.*builtins.object"),
        ({"a": {object(): 2}}, "as a key, builtins.object"),
        ({"a/b": np.ones(1), "a": {"b": np.ones(1)}}, "'a/b'.*one name"),
        ({1: np.ones(1), "1": np.ones(1)}, "one name"),
        ({"a": np.ones(1, np.complex128)}, "'a'.*complex128"),
        ({"a": np.array(["text"])}, "'a'.*<U4"),
        ({"a": np.array([None])}, "'a'.*object"),
        ({"a": np.ma.masked_array([1], [True])}, "'a'.*MaskedArray"),
        ({"__metadata__": np.ones(1)}, "reserves"),
        ({"\ud800": np.ones(1)}, "Unicode"),
        (nested(101), "tree depth"),
        (cyclic(), "tree depth"),
    ],
)
def test_a_bad_state_is_refused_before_anything_is_written(tmp_path, name, state, message):
    with pytest.raises(tq.InvalidArgumentError, match=message):
        tq.save(tmp_path / "new" / name, state)
    assert list(tmp_path.iterdir()) == []


def test_the_deepest_allowed_tree_survives(tmp_path):
    tq.save(tmp_path / "c", nested(100))
    assert_same(tq.load(tmp_path / "c"), nested(100))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.gguf", {}, "does not write"),
        ("model.safetensors.index.json", {}, "name the folder"),
        ("a", {"format": "hdf5"}, "format must be one of"),
        ("a", {"metadata": {"step": 3}}, "strings to strings"),
        ("a", {"metadata": {"tensorquay.tree": "x"}}, "ours"),
        ("a", {"max_shard_size": "lots"}, "max_shard_size"),
        ("a", {"max_shard_size": 0}, "max_shard_size"),
        ("a", {"progress": "yes"}, "progress"),
    ],
)
def test_bad_options_are_refused(tmp_path, name, options, message):
    with pytest.raises(tq.InvalidArgumentError, match=message):
        tq.save(tmp_path / name, {"a": np.ones(1)}, **options)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "format", "found"),
    [
        ("a.safetensors", None, "safetensors"),
        ("a.SafeTensors", None, "safetensors"),
        ("a.ckpt", None, "safetensors-sharded"),
        ("a.npz", None, "npz"),
        ("a.pt", "safetensors", "safetensors"),
        ("a.npz", "safetensors-sharded", "safetensors-sharded"),
    ],
)
def test_save_goes_by_format_then_suffix_and_load_by_content(tmp_path, name, format, found):
    url = tmp_path / "new" / "parents" / name
    tq.save(url, {"a": np.arange(3)}, format=format)
    with tq.open_checkpoint(url) as checkpoint:
        assert checkpoint.format == found
        assert checkpoint["a"].read().tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", [*NAMES, "a.npy"])
def test_a_bare_array_is_a_state(tmp_path, name):
    tq.save(tmp_path / name, np.arange(4))
    assert_same(tq.load(tmp_path / name), np.arange(4))


@pytest.mark.parametrize("name", NAMES)
def test_progress_rises_to_the_total(tmp_path, name):
    state = {str(n): random_array(3_000_000, "uint8", n) for n in range(6)}
    for run in (
        lambda **o: tq.save(tmp_path / name, state, **o),
        lambda **o: tq.load(tmp_path / name, **o),
    ):
        calls = []
        run(progress=lambda done, total, calls=calls: calls.append((done, total)))
        assert len(calls) > 1
        assert calls == sorted(calls)
        assert calls[-1] == (18_000_000, 18_000_000)
        run(progress=True)


def test_many_tensors_leave_the_cycle_collector_alone(tmp_path, monkeypatch):
    for switch in ("enable", "disable", "freeze", "set_threshold"):
        monkeypatch.setattr(gc, switch, lambda *_: pytest.fail("the collector is the program's"))
    state = {f"w{n}": np.full(2, n) for n in range(5000)}
    tq.save(tmp_path / "a.safetensors", state)
    assert_same(tq.load(tmp_path / "a.safetensors"), state)
    with pytest.raises(tq.InvalidArgumentError, match="odd"):
        tq.save(tmp_path / "a.safetensors", {**state, "odd": np.ma.ones(1)})
