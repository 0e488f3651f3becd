"""Arrays over several hosts. Functions that are no tests run in each process."""

import json

import ml_dtypes
import numpy as np
import pytest

import tensorquay as tq
from tests.support.requirements import need_module
from tests.support.saves import Gate, hooked
from tests.support.states import assert_same, random_array

jax = need_module("jax")
Mesh, NamedSharding, P = jax.sharding.Mesh, jax.sharding.NamedSharding, jax.sharding.PartitionSpec
coordinator = tq.integrations.jax.coordinator

SPECS = {
    "rows": P(("host", "device")),
    "columns": P(None, ("host", "device")),
    "grid": P("device", "host"),
    "alternate rows": P(("device", "host")),
    "copied between hosts": P("device"),
    "copied within hosts": P("host"),
    "copied": P(),
}
VALUES = {name: random_array((12, 12), np.float32) + n for n, name in enumerate(SPECS)} | {
    "scalar": np.array(7, np.int32),
    "empty": np.zeros((12, 0), np.float32),
    "bfloat16": np.arange(12).astype(ml_dtypes.bfloat16),
}
KEY_DATA = np.arange(24, dtype=np.uint32).reshape(12, 2)


def grid():
    return Mesh(np.array(jax.devices()).reshape(jax.process_count(), -1), ("host", "device"))


def sharding_of(name, specs=SPECS):
    return NamedSharding(grid(), specs.get(name, P() if name == "scalar" else P("host")))


def spread(values, sharding):
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)


def abstract(values, sharding):
    return jax.ShapeDtypeStruct(values.shape, values.dtype, sharding=sharding)


def assert_holds(array, values, sharding):
    assert (array.sharding, array.shape) == (sharding, values.shape)
    for shard in array.addressable_shards:
        assert_same(np.asarray(shard.data), values[(*shard.index, ...)])


def save_every_layout(folder):
    c, state = coordinator(), {name: spread(it, sharding_of(name)) for name, it in VALUES.items()}
    keys = jax.random.wrap_key_data(spread(KEY_DATA, sharding_of("keys")))
    tq.save(f"{folder}/plain", {**state, "tied": state["grid"], "keys": keys}, coordinator=c)

    with pytest.raises(tq.InvalidArgumentError, match=r"'copied'.*jax.coordinator\(\)"):
        tq.save(f"{folder}/alone.safetensors", {"copied": state["copied"]})
    with pytest.raises(tq.InvalidArgumentError, match=r"'rows'.*jax.coordinator\(\)"):
        tq.CheckpointManager(f"{folder}/alone").save_async(1, state)
    with pytest.raises(tq.InvalidArgumentError, match="cannot be changed in place"):
        tq.load(f"{folder}/plain", names=["rows"], into={"rows": state["rows"]})
    drifted = spread(np.full(4, c.rank, np.int32), sharding_of("copied"))
    with pytest.raises(tq.InvalidArgumentError, match='replicas="first"'):
        tq.save_async(f"{folder}/drifted", drifted, coordinator=c).result()
    run = tq.CheckpointManager(f"{folder}/drifted", coordinator=c, replicas="first")
    run.save_async(1, [drifted, jax.random.key(c.rank)], metrics={"rank": c.rank})
    run.wait()

    if jax.__version_info__ >= (0, 10):  # In old JAX every host has a device of every array.
        far = NamedSharding(Mesh(np.array(jax.devices()[2:]), "x"), P("x"))
        array = jax.make_array_from_callback((12, 12), far, VALUES["rows"].__getitem__, np.float32)
        tq.save(f"{folder}/far", array, coordinator=c)
        assert_holds(tq.load(f"{folder}/far", like=array), VALUES["rows"], far)

        mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))
        with jax.set_mesh(mesh):
            row = spread(np.ones(4, np.float32), NamedSharding(mesh, P("x")))
            partial_sums = jax.numpy.dot(row, row, out_sharding=P(unreduced={"x"}))
        with pytest.raises(tq.InvalidArgumentError, match=r"'sums'.*unreduced"):
            tq.save(f"{folder}/unreduced", {"sums": partial_sums}, coordinator=c)
        with pytest.raises(tq.InvalidArgumentError, match=r"'scalar'.*unreduced"):
            tq.load(f"{folder}/plain", like={"scalar": partial_sums})

    url = hooked(folder, gate := Gate("new_writable_file"))
    run = tq.CheckpointManager(f"{url}/run", coordinator=c)
    run.save_async(1, state)
    shardings = {name: array.sharding for name, array in state.items()}
    wipe = jax.jit(
        lambda it: jax.tree.map(jax.numpy.zeros_like, it),
        out_shardings=shardings,
        donate_argnums=0,
        keep_unused=True,
    )
    jax.block_until_ready(wipe(state))
    gate.release.set()
    run.wait()
    assert state["rows"].is_deleted()
    with pytest.raises(tq.InvalidArgumentError, match="deleted"):
        tq.save(f"{folder}/donated", state, coordinator=c)


@pytest.fixture(scope="module")
def saved(hosts, tmp_path_factory):
    hosts(2, save_every_layout, folder := tmp_path_factory.mktemp("saved"))
    return folder


def test_every_layout_is_stored_once_by_both_hosts(saved):
    loaded = tq.load(saved / "plain", names=[*VALUES, "tied"], framework="numpy", verify=True)
    assert_same(loaded, {**VALUES, "tied": VALUES["grid"]})
    assert loaded["tied"] is loaded["grid"]
    shards = [file.read_bytes() for file in (saved / "plain").glob("*.safetensors")]
    stored = [len(shard) - 8 - int.from_bytes(shard[:8], "little") for shard in shards]
    assert sum(stored) == sum(values.nbytes for values in VALUES.values()) + KEY_DATA.nbytes
    assert len(stored) == 2
    assert min(stored) > 0.4 * sum(stored)
    index = json.loads((saved / "plain/tensorquay.index.json").read_text())
    assert [len(index["tensors"][name]["pieces"]) for name in SPECS] == [4, 4, 4, 4, 2, 2, 1]


def test_a_background_save_keeps_the_values_of_buffers_that_are_then_donated(saved):
    assert_same(tq.CheckpointManager(saved / "run").load(framework="numpy"), VALUES)


def test_refused_saves_leave_nothing_and_the_first_replica_is_rank_0s(saved):
    assert {path.name for path in saved.iterdir()} - {"far"} == {"plain", "drifted", "run"}
    run = tq.CheckpointManager(saved / "drifted")
    assert [it.tolist() for it in run.load(framework="numpy")] == [[0] * 4, [0, 0]]
    assert run.metrics(1) == {"rank": 0}


def restore_in_other_layouts(folder):
    c, names = coordinator(), list(SPECS)
    for shift in range(len(names)):
        specs = {name: SPECS[names[at - shift]] for at, name in enumerate(names)}
        like = {name: abstract(it, sharding_of(name, specs)) for name, it in VALUES.items()}
        loaded = tq.CheckpointManager(f"{folder}/run", coordinator=c).load(like=like)
        for name, values in VALUES.items():
            assert_holds(loaded[name], values, like[name].sharding)

    # Devices that were given one piece of memory must not each add to it.
    add = jax.jit(lambda it: it + 1, donate_argnums=0)
    copied = tq.load(f"{folder}/plain", names=["rows"], device=sharding_of("copied"))["rows"]
    assert_holds(add(copied), VALUES["rows"] + 1, sharding_of("copied"))

    like = {name: spread(values, sharding_of(name)) for name, values in VALUES.items()}
    like["tied"] = abstract(VALUES["grid"].astype(ml_dtypes.bfloat16), sharding_of("rows"))
    like["scalar"] = jax.numpy.asarray(0)
    like["keys"] = jax.ShapeDtypeStruct(
        (12,), jax.random.key(0).dtype, sharding=sharding_of("keys")
    )
    with jax.transfer_guard("disallow"):
        loaded = tq.load(f"{folder}/plain", like=like, coordinator=c)
    assert_holds(loaded["grid"], VALUES["grid"], sharding_of("grid"))
    assert_holds(loaded["tied"], VALUES["grid"].astype(ml_dtypes.bfloat16), sharding_of("rows"))
    assert (loaded["scalar"].committed, loaded["scalar"].weak_type) == (False, True)
    assert loaded["keys"].sharding.is_equivalent_to(sharding_of("keys"), 1)
    for shard in jax.random.key_data(loaded["keys"]).addressable_shards:
        assert_same(np.asarray(shard.data), KEY_DATA[shard.index])


@pytest.mark.parametrize("size", [1, 3])
def test_any_layout_restores_as_any_other_on_another_number_of_hosts(hosts, saved, size):
    hosts(size, restore_in_other_layouts, saved, joined=size > 1)


LARGE = np.arange(1536 * 768, dtype=np.float32).reshape(1536, 768)
ROWS, COLUMNS = SPECS["rows"], SPECS["columns"]


def save_and_restore_large(url):
    tq.configure(io={"max_buffer_bytes": "4MiB"})
    counts = []

    def restore(folder, c=None, /, **specs):
        like = {name: abstract(LARGE, sharding_of(name, specs)) for name in specs}
        loaded = tq.load(
            f"{url}/{folder}", like=like, coordinator=c, progress=lambda *it: counts.append(it)
        )
        for name, array in loaded.items():
            assert_holds(array, LARGE, like[name].sharding)
        return loaded

    c = coordinator()
    restore("uncoordinated", a=COLUMNS)
    restore("whole as columns", c, a=COLUMNS, b=SPECS["grid"], c=P(None, "host"))
    assert counts[-1] == (LARGE.nbytes, LARGE.nbytes)
    # The devices of one host divide the same rows, or hold copies of them.
    state = restore("whole as rows", a=ROWS, b=P("host", "device"), c=P("host"))
    assert counts[-1] == (LARGE.nbytes, LARGE.nbytes)
    state |= {"a": spread(LARGE, sharding_of("columns")), "c": spread(LARGE, sharding_of("copied"))}
    tq.save(f"{url}/as saved", state, coordinator=c)
    restore("as saved", a=COLUMNS, b=P("host", "device"), c=ROWS)
    tq.save(f"{url}/rows as columns", {"a": spread(LARGE, sharding_of("rows"))}, coordinator=c)
    restore("rows as columns", c, a=COLUMNS)


def test_each_byte_is_sent_once_and_each_host_fetches_only_its_part(hosts, s3_relay):
    folders = {"whole as rows": "abc", "whole as columns": "abc", "uncoordinated": "a"}
    for folder, names in folders.items():
        state = {name: tq.Shard(LARGE.copy(), LARGE.shape, (0, 0)) for name in names}
        tq.save(f"{s3_relay.url}/{folder}", state)
    s3_relay.reset()
    hosts(3, save_and_restore_large, s3_relay.url)

    def fetched(folder):
        return sum(it.body_bytes for it in s3_relay.requests if f"/{folder}/" in it.path)

    times = {
        "sent": sum(request.sent_bytes for request in s3_relay.requests) / (4 * LARGE.nbytes),
        "as saved": fetched("as saved") / (3 * LARGE.nbytes),
        "whole as rows": fetched("whole as rows") / (3 * LARGE.nbytes),
        "whole as columns": fetched("whole as columns") / (3 * LARGE.nbytes),
        "rows as columns": fetched("rows as columns") / LARGE.nbytes,
        "uncoordinated": fetched("uncoordinated") / LARGE.nbytes,
    }
    print(times)
    assert 3 <= times.pop("uncoordinated") < 3.2
    assert all(1 <= it < 1.01 for it in times.values())


def restore_from_eval_shape(folder):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))
    tq.save(folder, {"w": VALUES["rows"], "step": VALUES["scalar"]})

    def make():
        return {"w": jax.numpy.zeros((12, 12), out_sharding=P("x")), "step": jax.numpy.asarray(0)}

    with jax.set_mesh(mesh):
        like = jax.eval_shape(make)
        loaded = tq.load(folder, like=like)
    assert_holds(loaded["w"], VALUES["rows"], NamedSharding(mesh, P("x", None)))
    assert (loaded["step"].tolist(), loaded["step"].weak_type) == (7, True)
    with pytest.raises(tq.InvalidArgumentError, match=r"'w'.*jax.set_mesh"):
        tq.load(folder, like=like)
    uneven = {"w": abstract(np.zeros(3, "f4"), NamedSharding(mesh, P("x")))}
    tq.save(folder, {"w": np.zeros(3, "f4")})
    with pytest.raises(tq.InvalidArgumentError, match=r"'w'.*cannot be divided"):
        tq.load(folder, like=uneven)


@pytest.mark.skipif(not hasattr(jax, "set_mesh"), reason="this JAX has no current mesh")
def test_an_abstract_mesh_stands_for_the_current_one(hosts, tmp_path):
    hosts(1, restore_from_eval_shape, tmp_path, joined=False)
