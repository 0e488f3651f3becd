"""torch's and JAX's value types, typed keys, and the training states of Flax and optax."""

import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tensorquay as tq
from tests.support import command
from tests.support.requirements import need_module
from tests.support.values import Color, Config, Options, assert_identical

URL = "memory://c"
GOLDEN = Path(__file__).parents[2] / "golden" / "v2" / "frameworks.safetensors"


@pytest.fixture
def torch():
    return need_module("torch")


@pytest.fixture
def jax():
    return need_module("jax")


def names_in(url):
    with tq.open_checkpoint(url) as checkpoint:
        return list(checkpoint)


def assert_same_pytree(jax, actual, expected):
    def bits(leaf):
        is_key = jax.dtypes.issubdtype(jax.numpy.asarray(leaf).dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes()

    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert [*map(bits, jax.tree.leaves(actual))] == [*map(bits, jax.tree.leaves(expected))]


def test_torch_values_come_back_as_themselves(torch):
    state = [torch.bfloat16, torch.qint8, torch.Size([]), torch.device("cpu"), torch.__version__]
    state += [torch.strided, torch.channels_last, {torch.float16: {torch.device("cuda", 1)}}]
    tq.save(URL, state)
    assert_identical(tq.load(URL), state)


def test_the_result_of_a_torch_function_is_a_tuple_of_its_class(torch):
    tq.save(URL, best := torch.arange(4.0).view(2, 2).max(0))
    assert_identical(tq.load(URL, like=torch.zeros(2, 2).max(0)), best)


def test_a_torch_name_in_a_file_is_only_ever_a_constant(torch, load_tree):
    with pytest.warns(UserWarning, match="cannot make"):
        assert load_tree(["value", "torch.dtype", "load"]) == "load"
    with pytest.raises(tq.DataLossError):
        load_tree(["value", "torch.Size", "2"])


def test_a_pickle_s_values_are_converted_and_compared(torch, tmp_path):
    state = {"w": torch.ones(1), "seen": {1, "a"}, "z": 1j, "by": {(1, 2): 3, None: bytearray(1)}}
    torch.save(state, tmp_path / "a.pt")
    assert command.run("convert", tmp_path / "a.pt", tmp_path / "b").stderr == ""
    assert_identical(tq.load(tmp_path / "b", framework="torch"), state)
    assert command.run("diff", tmp_path / "a.pt", tmp_path / "b").exit_code == 0


def test_a_model_output_keeps_its_items_and_attributes(torch):
    output = need_module("transformers.modeling_outputs").CausalLMOutput
    tq.save(URL, output(logits=torch.ones(2)))
    loaded = tq.load(URL, like=output(logits=torch.zeros(2)))
    assert (type(loaded), names_in(URL), loaded.loss) == (output, ["logits"], None)
    assert loaded.logits is loaded["logits"] is loaded[0]
    assert loaded.logits.tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("saved_by", ["torch", "tensorquay"])
def test_torch_s_checkpoint_module_carries_the_values(torch, tmp_path, saved_by):
    dcp = need_module("torch.distributed.checkpoint")
    storage = need_module("tensorquay.integrations.torch")

    tq.register_type(Config, vars, lambda fields: Config(**fields))
    tq.register_type(Color, lambda color: color.value, Color)

    def state(fill, color):
        return {
            "args": SimpleNamespace(out=Path(str(fill)), w=torch.full((2,), fill)),
            "config": Config(fill, color),
            "groups": defaultdict(list, w=torch.full((2,), fill)),
            "options": Options(size=torch.Size([fill])),
        }

    if saved_by == "torch":
        dcp.save(state(1, Color.BLUE), storage_writer=storage.StorageWriter(tmp_path))
    else:
        tq.save(tmp_path, state(1, Color.BLUE))
    dcp.load(loaded := state(0, Color.RED), storage_reader=storage.StorageReader(tmp_path))
    assert_identical(loaded, state(1, Color.BLUE))
    with pytest.raises(BaseException, match=r"2 values. 'a', 'b'"):
        dcp.save({"a": print, "b": len}, storage_writer=storage.StorageWriter(tmp_path / "bad"))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_typed_keys_come_back_as_keys(jax, impl):
    key = jax.random.key(7, impl=impl)
    state = {"key": key, "many": jax.random.split(key, (2, 3)), "none": jax.random.split(key, 0)}
    tq.save(URL, state)
    for loaded in (tq.load(URL), tq.load(URL, like=jax.eval_shape(lambda: state))):
        assert_same_pytree(jax, loaded, state)
        assert [(it.dtype, it.shape) for it in map(loaded.get, state)] == [
            (it.dtype, it.shape) for it in state.values()
        ]
    assert names_in(URL) == list(state)


def test_many_keys_are_not_taken_for_tied(jax):
    tq.save(URL, keys := [jax.random.key(seed) for seed in range(20)])
    assert_same_pytree(jax, tq.load(URL), keys)


def test_a_key_of_another_algorithm_does_not_fit(jax):
    tq.save(URL, jax.random.key(0, impl="rbg"))
    with pytest.raises(tq.InvalidArgumentError, match="unsafe_rbg key"):
        tq.load(URL, like=jax.random.key(0, impl="unsafe_rbg"))


def test_a_sharded_key_is_restored_under_its_sharding(jax):
    program = """
import jax, numpy as np, tensorquay as tq
mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
keys = jax.device_put(jax.random.split(jax.random.key(0), 4), sharding)
tq.save("memory://c", {"keys": keys})
for like in keys, jax.ShapeDtypeStruct(keys.shape, keys.dtype, sharding=sharding):
    loaded = tq.load("memory://c", like={"keys": like})["keys"]
    assert (loaded == keys).all() and loaded.sharding.is_equivalent_to(sharding, 1)
"""
    environment = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def test_a_pytree_node_without_keys_is_stored_by_position(jax):
    @jax.tree_util.register_pytree_node_class
    class Box:
        def __init__(self, label, *items):
            self.label, self.items = label, items

        def tree_flatten(self):
            return self.items, self.label

        @classmethod
        def tree_unflatten(cls, label, items):
            return cls(label, *items)

    tq.save(URL, {"box": Box("old", np.ones(1), None)})
    box = tq.load(URL, like={"box": Box("new", np.zeros(1), None)})["box"]
    assert (names_in(URL), box.label, box.items) == (["box/0"], "new", (1, None))
    box.items = (box,)
    with pytest.raises(tq.InvalidArgumentError, match="contains itself"):
        tq.save(URL, box)


def test_a_train_state_is_saved_as_it_is(jax):
    optax, freeze = need_module("optax"), need_module("flax.core").freeze
    train_state = need_module("flax.training.train_state").TrainState
    adam = optax.inject_hyperparams(optax.adam)(learning_rate=0.1)
    masked = optax.masked(adam, freeze({"Dense_0": {"kernel": True, "bias": False}}))
    tx = optax.MultiSteps(optax.chain(optax.clip(1.0), masked), 2)

    def create():
        layer = {"kernel": jax.numpy.ones((2, 2)), "bias": jax.numpy.ones(2)}
        return train_state.create(apply_fn=print, params=freeze({"Dense_0": layer}), tx=tx)

    state = jax.tree.map(lambda leaf: jax.numpy.add(leaf, 1), create())
    tq.save(URL, state)
    assert_same_pytree(jax, tq.load(URL, like=jax.eval_shape(create)), state)
    moment = "opt_state/inner_opt_state/1/inner_state/inner_state/0/mu/Dense_0/kernel"
    assert {"params/Dense_0/kernel", moment} <= set(names_in(URL))
    with pytest.warns(UserWarning, match="plain data") as caught:
        assert list(tq.load(URL)) == ["step", "params", "opt_state"]
    assert len(caught) == 1


def test_nnx_states_and_modules_are_saved_as_they_are(jax):
    nnx, optax = need_module("flax.nnx"), need_module("optax")

    def create(seed):
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
        return {"model": nnx.state(model), "optimizer": nnx.state(optimizer), "module": model}

    tq.save(URL, state := create(1))
    assert_same_pytree(jax, tq.load(URL, like=create(2)), state)
    assert "model/layers/0/kernel/value" in names_in(URL)


def test_the_golden_values_load(torch, jax):
    expected = {
        "torch": [torch.bfloat16, torch.Size([2, 3]), torch.device("cuda", 1), torch.strided],
        "version": torch.torch_version.TorchVersion("2.7.0+cpu"),
        "jax": [jax.numpy.bfloat16, jax.sharding.PartitionSpec("x", None, ("y", "z"))],
        "key": jax.random.key(7),
    }
    assert_identical(tq.load(GOLDEN), expected)


def test_the_tools_and_a_numpy_load_need_no_framework(tmp_path):
    program = """
import sys, warnings, tensorquay as tq
from tests.support import command
golden, copy = sys.argv[1:]
for arguments in ["inspect", golden], ["convert", golden, copy], ["diff", golden, copy]:
    assert command.run(*arguments).exit_code == 0
warnings.simplefilter("error")
state = tq.load(copy, framework="numpy")
assert not {"torch", "jax"} & set(sys.modules)
assert state.pop("key").tolist() == [0, 7]
assert state == {
    "torch": ["bfloat16", (2, 3), "cuda:1", "strided"],
    "version": "2.7.0+cpu",
    "jax": ["bfloat16", ("x", None, ("y", "z"))],
}
"""
    subprocess.run([sys.executable, "-c", program, GOLDEN, tmp_path / "copy"], check=True)


def test_a_value_of_a_missing_framework_is_plain_data(monkeypatch, load_tree):
    monkeypatch.setitem(sys.modules, "tensorquay.tensor_io._frameworks.torch_values", None)
    with pytest.warns(UserWarning, match="'torch.dtype'.*this installation"):
        assert load_tree(["value", "torch.dtype", "float16"]) == "float16"
