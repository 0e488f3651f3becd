"""Has Orbax and Flax write samples from four devices, and says what each must read as.

    python -m tests.tensor_io.formats.makers.make_orbax_samples tests/tensor_io/formats/samples

With --peer, it also writes more layouts, and compares our reading with theirs.
"""

import asyncio
import json
import os
import shutil
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import tensorquay as tq

WEIGHT = np.arange(8 * 90, dtype="float32").reshape(8, 90) * np.float32(1.1)
CUBE = np.arange(3 * 4 * 5, dtype="int16").reshape(3, 4, 5)


def small_tree():
    return {"w": WEIGHT, "more": [np.arange(3).astype(ml_dtypes.bfloat16), 7, "text", None, {}]}


def flax_tree():
    values = {"step": 300, "rate": -0.5, "z": 1j, "one": np.float16(1), "none": None, "b": b"x"}
    return {"params": {"cube": CUBE, "half": np.arange(3).astype(ml_dtypes.bfloat16)}, **values}


def assert_same_tree(got, expected):
    if isinstance(expected, dict):
        assert got.keys() == expected.keys()
        got, expected = [got[key] for key in expected], list(expected.values())
    if isinstance(expected, list | tuple):
        assert type(got) is type(expected)
        for pair in zip(got, expected, strict=True):
            assert_same_tree(*pair)
    elif hasattr(expected, "dtype"):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if str(got.dtype).startswith("key<"):
            assert (got == expected).all()
        else:
            assert np.asarray(got).tobytes() == np.asarray(expected).tobytes()
    else:
        assert (type(got), got) == (type(expected), expected)


def on_devices(array, *axes):
    import jax

    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
    return jax.device_put(array, jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes)))


def save(folder, tree, *, ocdbt, zarr3, compressed=True, **arguments):
    import orbax.checkpoint as ocp

    options = {"use_ocdbt": ocdbt, "use_zarr3": zarr3, "use_compression": compressed}
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options))
    checkpointer.save(folder, args=ocp.args.PyTreeSave(tree, **arguments))
    return checkpointer


def write_samples(root):
    import orbax.checkpoint as ocp
    from flax import serialization

    for peer in ("orbax", "flax"):
        shutil.rmtree(root / peer, ignore_errors=True)
        (root / peer).mkdir(parents=True)
    tree = small_tree() | {"w": on_devices(WEIGHT, "x")}
    save(root / "orbax/plain2", tree, ocdbt=False, zarr3=False)
    save(root / "orbax/plain3", tree, ocdbt=False, zarr3=True)
    save(root / "orbax/raw", small_tree(), ocdbt=True, zarr3=True, compressed=False)
    with ocp.CheckpointManager(root / "orbax/run") as run:
        run.save(9, args=ocp.args.PyTreeSave(tree), custom_metadata={"note": "x"})
    for marker in root.rglob("commit_success.txt"):  # Its text is the path on the writing machine.
        marker.write_text("")
    serialization.MAX_CHUNK_SIZE = 46  # The cuts fall inside rows.
    (root / "flax/flax_model.msgpack").write_bytes(serialization.to_bytes(flax_tree()))


def check_layouts(root):
    import jax
    import orbax.checkpoint as ocp

    names = ("bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "bool", "complex64", "uint8")
    tree = {
        "both": on_devices(WEIGHT, "x", "y"),
        "zeros": on_devices(np.zeros((4, 4), "float32"), None, "y"),
        "dtypes": {name: jax.numpy.arange(-2, 3).astype(name) for name in names},
        "a.b/c": (np.arange(3.0), jax.numpy.ones(()), 2.5, True, (), []),
        "key": jax.random.key(1, impl="rbg"),
        "scope/": np.arange(2),
    }
    for number in range(8):
        options = {"ocdbt": number & 1 > 0, "zarr3": number & 2 > 0, "compressed": number & 4 > 0}
        chunked = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=400), tree)
        checkpointer = save(folder := root / f"layout{number}", tree, save_args=chunked, **options)
        assert_same_tree(tq.load(folder), checkpointer.restore(folder))
        with tq.open_checkpoint(folder) as checkpoint:
            assert_same_tree(checkpoint["both"][1::3, 40:50], WEIGHT[1::3, 40:50])
    narrow = tq.load(folder, subtree="dtypes", framework="jax")
    assert isinstance(narrow["int4"], jax.Array)
    assert_same_tree(narrow, tree["dtypes"])


def check_train_state(root):
    import jax
    import optax
    import orbax.checkpoint as ocp
    from flax import nnx, serialization
    from flax.training.train_state import TrainState

    params = {"dense": {"kernel": on_devices(WEIGHT, "x", "y")}}
    blank = TrainState.create(apply_fn=None, params=params, tx=optax.adamw(0.1))
    state = jax.tree.map(lambda leaf: leaf + 1, blank)
    model = nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    items = ocp.args.Composite(
        state=ocp.args.StandardSave(state),
        model=ocp.args.StandardSave(model),
        config=ocp.args.JsonSave({"layers": [1, 2]}),
        order=ocp.args.ArraySave(CUBE),
        key=ocp.args.JaxRandomKeySave(key := jax.random.key(3)),
    )
    with ocp.CheckpointManager(root / "items") as run:
        run.save(1, args=items)
    ocp.v1.save(root / "v1", state)
    (root / "checkpoint_1").write_bytes(serialization.to_bytes(state))
    step = root / "items/1"
    for expected, got in (
        (state, tq.load(step, like=blank, subtree="state")),
        (state, tq.load(step / "state", like=blank)),
        (state, tq.load(root / "v1", like=blank)),
        (state, tq.load(root / "checkpoint_1", like=blank)),
        (model, tq.load(step / "model", like=model)),
        (key, tq.load(step, like=jax.random.key(0), subtree="key")),
    ):
        assert jax.tree.structure(got) == jax.tree.structure(expected)
        assert_same_tree(jax.tree.leaves(got), jax.tree.leaves(expected))
    kernel = tq.load(step / "state", like=blank).params["dense"]["kernel"]
    assert kernel.sharding == params["dense"]["kernel"].sharding
    whole = tq.load(step)
    assert_same_tree([whole["config"], whole["order"]], [{"layers": [1, 2]}, CUBE])


def check_tensorstore(root):
    """Layouts that Orbax writes only at scale or in older releases, in a tree of several levels."""
    import tensorstore as ts

    big, crc = {"name": "bytes", "configuration": {"endian": "big"}}, {"name": "crc32c"}
    inner = {"chunk_shape": [3, 20], "codecs": [big, {"name": "gzip"}, crc]}

    def shards(**options):
        grid = {"name": "regular", "configuration": {"chunk_shape": [6, 40]}}
        codec = {"name": "sharding_indexed", "configuration": inner | options}
        return {"chunk_grid": grid, "codecs": [codec], "fill_value": "NaN", "data_type": "float32"}

    layouts = {
        "zarr": [
            {"chunks": [3, 7], "compressor": {"id": "zstd"}, "fill_value": 2.5, "dtype": "<f4"},
            {"chunks": [3, 70], "compressor": None, "order": "F", "dtype": ">f4"},
            {"chunks": [5, 50], "compressor": {"id": "gzip"}, "order": "F"},
            {"chunks": [5, 50], "compressor": None, "dimension_separator": "/"},
        ],
        "zarr3": [shards(), shards(index_location="start", codecs=[big])],
    }
    config = {"max_decoded_node_bytes": 300, "max_inline_value_bytes": 100}
    for driver, metadatas in layouts.items():
        store = {"driver": "ocdbt", "base": f"file://{root / driver}/", "config": config}
        expected, tree = {}, {}
        for number, metadata in enumerate(metadatas):
            name = f"array{number}"
            if driver == "zarr":
                metadata = {"dtype": "<f4", "fill_value": 0} | metadata
            spec = {"driver": driver, "kvstore": store, "path": name, "metadata": metadata}
            array = ts.open(spec, create=True, dtype="float32", shape=WEIGHT.shape).result()
            array[:, 55:] = WEIGHT[:, 55:]  # The chunks before these are never written.
            expected[name] = array.read().result()
            keys, value = [{"key": name, "key_type": 2}], {"value_type": "np.ndarray"}
            tree[name] = {"key_metadata": keys, "value_metadata": value}
        document = {"tree_metadata": tree, "use_zarr3": driver == "zarr3"}
        (root / driver / "_METADATA").write_text(json.dumps(document))
        assert_same_tree(tq.load(root / driver), expected)
        with tq.open_checkpoint(root / driver) as checkpoint:
            for name, values in expected.items():
                assert_same_tree(checkpoint[name][[7, 0], 30::7], values[[7, 0], 30::7])
    manifest = ts.ocdbt.dump(ts.KvStore.open(f"file://{root}/zarr/").result()).result()
    assert manifest["versions"][-1]["root_height"] > 1


def check_processes(root):
    """Two databases, as two hosts write them, which Orbax then merges."""
    import tensorstore as ts
    from etils import epath
    from orbax.checkpoint._src.serialization import ocdbt_utils, tensorstore_utils

    (folder := root / "hosts").mkdir()
    for rank in range(2):
        store = {"driver": "ocdbt", "base": f"file://{folder}/ocdbt.process_{rank}/"}
        spec = {"driver": "zarr", "kvstore": store, "path": "w"}
        spec["metadata"] = {"chunks": [4, 90], "compressor": None}
        array = ts.open(spec, create=True, dtype="float32", shape=WEIGHT.shape).result()
        array[4 * rank : 4 * rank + 4] = WEIGHT[4 * rank : 4 * rank + 4]
    document = json.loads((root / "orbax/run/9/default/_METADATA").read_text())
    document["tree_metadata"] = {"w": document["tree_metadata"]["('w',)"]}
    (folder / "_METADATA").write_text(json.dumps(document))
    merge = ocdbt_utils.merge_ocdbt_per_process_files
    asyncio.run(merge(epath.Path(folder), tensorstore_utils.get_ts_context(), use_zarr3=False))
    assert_same_tree(tq.load(folder), {"w": WEIGHT})


if __name__ == "__main__":
    os.environ |= {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
    write_samples(target := Path(sys.argv[1]).resolve())
    if "--peer" in sys.argv:
        for check in (check_layouts, check_train_state, check_tensorstore, check_processes):
            check(target)
