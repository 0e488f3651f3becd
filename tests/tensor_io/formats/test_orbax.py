import json
import pickle
import shutil
import subprocess
import sys
import tracemalloc

import cramjam
import numpy as np
import pytest

import tensorquay as tq
from tests.support.command import run
from tests.support.requirements import need_module
from tests.tensor_io.formats.crafting import ROOT, SAMPLES
from tests.tensor_io.formats.damage.mutation_orbax import NODE, framed, manifest_for
from tests.tensor_io.formats.makers.make_orbax_samples import WEIGHT, assert_same_tree, small_tree

LAYOUTS = ["plain2", "plain3", "raw", "run/9", "run/9/default", "plain2/_METADATA"]
MIB = 1 << 20


@pytest.fixture
def root(tmp_path):
    return shutil.copytree(SAMPLES / "orbax", tmp_path / "orbax")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def replace_text(file, old, new):
    file.write_text(file.read_text().replace(old, new))


def test_what_orbax_flax_and_tensorstore_write_reads_as_they_read_it(tmp_path):
    for module in ("orbax.checkpoint", "flax", "optax"):
        need_module(module)
    script = "tests.tensor_io.formats.makers.make_orbax_samples"
    subprocess.run([sys.executable, "-m", script, tmp_path, "--peer"], cwd=ROOT, check=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sample_reads_whole_and_by_slices(root, layout):
    assert_same_tree(tq.load(root / layout), small_tree())
    assert_same_tree(tq.load(root / layout, dtype="float64")["w"], WEIGHT.astype("float64"))
    with tq.open_checkpoint(root / layout) as checkpoint:
        assert checkpoint.format == "orbax"
        handle = pickle.loads(pickle.dumps(checkpoint["w"]))
        for key in (np.s_[1:7:2, 5], np.s_[[7, 0], ::-9], np.s_[2:4]):
            assert_same_tree(handle[key], WEIGHT[key])


def test_the_samples_read_from_a_store(s3):
    for path in (SAMPLES / "orbax").rglob("*"):
        if path.is_file():
            s3.put(path.relative_to(SAMPLES).as_posix(), path.read_bytes())
    for layout in LAYOUTS:
        assert_same_tree(tq.load(f"{s3.url}/orbax/{layout}"), small_tree())


def test_the_samples_read_from_a_server_that_lists_nothing(http_server):
    need_module("aiohttp")
    shutil.copytree(SAMPLES / "orbax", http_server.root / "orbax")
    for layout in LAYOUTS:
        assert_same_tree(tq.load(f"{http_server.url}/orbax/{layout}"), small_tree())


def test_a_slice_costs_the_chunks_that_it_touches(http_server):
    need_module("aiohttp")
    folder = shutil.copytree(SAMPLES / "orbax/plain2", http_server.root / "x")
    values = np.random.default_rng(0).random((4, MIB // 2), "float32")
    edit(folder / "w/.zarray", shape=values.shape, chunks=[1, MIB // 2])
    for number, row in enumerate(values):
        (folder / f"w/{number}.0").write_bytes(bytes(cramjam.zstd.compress(row.tobytes(), 1)))
    tq.configure(cache={"max_bytes": 0})
    with tq.open_checkpoint(f"{http_server.url}/x") as checkpoint:
        assert http_server.body_bytes < MIB // 16
        http_server.reset()
        for start in (0, 100):
            assert_same_tree(checkpoint["w"][2, start : start + 9], values[2, start : start + 9])
        assert http_server.body_bytes == (folder / "w/2.0").stat().st_size


def test_a_step_converts_with_its_tree_and_metadata(root, tmp_path):
    with tq.open_checkpoint(root / "run/9") as checkpoint:
        assert checkpoint.metadata == {"note": "x"}
    assert run("convert", root / "run/9", tmp_path / "out").exit_code == 0
    assert_same_tree(tq.load(tmp_path / "out"), small_tree())


def test_a_run_names_its_latest_finished_step(root):
    for name in ("8", "10", "11.orbax-checkpoint-tmp"):
        shutil.copytree(root / "run/9", root / "run" / name)
    uncommit(root / "run/10")
    with pytest.raises(tq.InvalidArgumentError, match="finished is the folder '9'"):
        tq.load(root / "run")


def uncommit(step):
    for marker in list(step.rglob("commit_success.txt")):
        marker.unlink()
    edit(step / "_CHECKPOINT_METADATA", commit_timestamp_nsecs=None)


@pytest.mark.parametrize("item", ["", "default"])
def test_an_unfinished_step_is_refused(root, item):
    temporary = shutil.copytree(root / "run/9", root / "run/10.orbax-checkpoint-tmp")
    uncommit(root / "run/9")
    for step in (temporary, root / "run/9"):
        with pytest.raises(tq.DataLossError, match="unfinished"):
            tq.load(step / item)
        assert_same_tree(tq.load(step / item, verify=False), small_tree())


@pytest.mark.parametrize(
    ("layout", "lost", "message"),
    [
        ("plain2", "w/1.0", "'w/1.0' is missing"),
        ("plain3", "w/zarr.json", "'w/zarr.json' is missing"),
        ("plain2", "_strings.json", "string is missing"),
        ("raw", "manifest.ocdbt", "unfinished"),
        ("raw", "d/*", "missing.*raw/d/|raw/d/.*missing"),
        ("raw", "ocdbt.process_0/d/*", "ocdbt.process_0"),
        ("run/9", "default/_METADATA", "unfinished"),
    ],
)
def test_a_missing_file_is_named(root, layout, lost, message):
    for file in list((root / layout).glob(lost)):
        file.unlink()
    with pytest.raises(tq.DataLossError, match=message):
        tq.load(root / layout)


def test_a_missing_chunk_is_the_fill_value_where_the_writer_leaves_those_out(root):
    expected = WEIGHT.copy()
    expected[2:4] = 0
    for layout, lost in (("plain3", "w/c/1/0"), ("plain2", "w/1.0")):
        (root / layout / lost).unlink()
        edit(root / layout / "_METADATA", store_array_data_equal_to_fill_value=False)
    with pytest.warns(UserWarning, match="read as the fill value.*w/c/1/0"):
        assert_same_tree(tq.load(root / "plain3")["w"], expected)
    with pytest.raises(tq.DataLossError, match=r"'w/1\.0' is missing"):
        tq.load(root / "plain2")  # Its arrays have no fill value, so every chunk was written.


@pytest.mark.parametrize("value_type", ["string", "np.ndarray"])
def test_leaves_that_orbax_stored_under_one_name_are_refused(root, value_type):
    def leaf(*keys):
        path = [{"key": key, "key_type": 2} for key in keys]
        return {"key_metadata": path, "value_metadata": {"value_type": value_type}}

    edit(root / "plain2/_METADATA", tree_metadata={"a": leaf("more.2"), "b": leaf("more", "2")})
    with pytest.raises(tq.DataLossError, match="one over the other"):
        tq.load(root / "plain2")


def test_converting_fetches_each_chunk_of_columns_once(http_server, tmp_path):
    need_module("aiohttp")
    folder = shutil.copytree(SAMPLES / "orbax/plain2", http_server.root / "x")
    values = np.random.default_rng(0).random((12, MIB // 4), "float32")
    edit(folder / "w/.zarray", shape=values.shape, chunks=[12, MIB // 32])
    for number, part in enumerate(np.hsplit(values, 8)):
        (folder / f"w/0.{number}").write_bytes(bytes(cramjam.zstd.compress(part.tobytes(), 1)))
    tq.configure(cache={"max_bytes": 0}, io={"max_buffer_bytes": 16 * MIB})
    tq.convert(f"{http_server.url}/x", tmp_path / "out")
    assert http_server.body_bytes < values.nbytes
    assert_same_tree(tq.load(tmp_path / "out")["w"], values)


def test_a_checkpoint_that_is_replaced_while_open_is_not_mixed(root):
    with tq.open_checkpoint(root / "plain2") as checkpoint:
        (root / "plain2").rename(root / "old")
        shutil.copytree(root / "old", root / "plain2", copy_function=shutil.copy)
        with pytest.raises(tq.AbortedError):
            checkpoint["w"].read()


@pytest.mark.parametrize("nbytes", [719, 721, 64 * MIB])
def test_a_chunk_of_another_size_is_refused_without_inflating_it(root, nbytes):
    (root / "plain2/w/1.0").write_bytes(bytes(cramjam.zstd.compress(bytes(nbytes), 1)))
    tracemalloc.start()
    with pytest.raises(tq.DataLossError, match="chunk of tensor 'w'"):
        tq.load(root / "plain2", names="w")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * MIB


def test_a_shards_index_is_checked(root):
    data = (file := root / "plain3/w/c/0/0").read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(tq.DataLossError, match="checksum"):
        tq.load(root / "plain3")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"compressor": {"id": "blosc"}}, tq.UnimplementedError, "blosc"),
        ({"dtype": "|O"}, tq.UnimplementedError, "dtype"),
        ({"shape": [1 << 20, 90]}, tq.DataLossError, "missing"),
        ({"shape": [1 << 40, 90]}, tq.InvalidArgumentError, "number of zarr chunks"),
        ({"shape": [8, 1 << 40], "chunks": [2, 1 << 40]}, tq.DataLossError, "cannot hold"),
    ],
)
def test_an_odd_array_is_refused_and_the_others_read(root, changes, error, message):
    edit(root / "plain2/w/.zarray", **changes)
    with pytest.raises(error, match=message):
        tq.load(root / "plain2")
    assert list(tq.load(root / "plain2", names="more/0")) == ["more/0"]


def test_no_name_leads_out_of_the_folder(root):
    replace_text(root / "plain2/_METADATA", '"key": "w"', '"key": "../plain3/w"')
    (root / "raw/manifest.ocdbt").write_bytes(manifest_for("../plain2/w/0.0", 100))
    edit(root / "run/9/_CHECKPOINT_METADATA", item_handlers={"../../plain3": ""})
    for layout in ("plain2", "raw", "run/9"):
        with pytest.raises(tq.DataLossError, match="inside"):
            tq.load(root / layout)


def test_a_node_that_is_its_own_child_is_refused(root):
    def node(nbytes):
        return framed(NODE, b"\1\1\1\0n\1\0\0\0\0" + bytes([nbytes]))

    (root / "raw/n").write_bytes(node(nbytes := len(node(0))))
    (root / "raw/manifest.ocdbt").write_bytes(manifest_for("n", nbytes, height=1))
    with pytest.raises(tq.DataLossError, match="two parents"):
        tq.load(root / "raw")


def test_an_item_of_another_kind_is_refused_and_the_others_read(root):
    step = root / "run/9"
    (step / "data").mkdir()
    edit(step / "_CHECKPOINT_METADATA", item_handlers={"default": "", "data": "grain.Handler"})
    with pytest.raises(tq.UnimplementedError, match=r"grain\.Handler"):
        tq.load(step)
    assert_same_tree(tq.load(step, subtree="default"), small_tree())
