import json
import shutil

import numpy as np
import pytest

import tensorquay as tq
from tests.support.requirements import need_module
from tests.tensor_io.formats.crafting import SAMPLES, written
from tests.tensor_io.formats.makers.make_orbax_samples import CUBE, assert_same_tree, flax_tree

SAMPLE = SAMPLES / "flax/flax_model.msgpack"
MIB = 1 << 20


def packed(value):
    """Enough of msgpack for dicts, strings and vectors."""
    if type(value) is str:
        return b"\xd9" + bytes([len(value)]) + value.encode()
    if type(value) is dict:
        items = (packed(key) + packed(item) for key, item in value.items())
        return b"\xde" + len(value).to_bytes(2) + b"".join(items)
    head = b"\x93\x91\xce" + len(value).to_bytes(4) + packed(value.dtype.name)
    body = head + b"\xc6" + value.nbytes.to_bytes(4) + value.tobytes()
    return b"\xc9" + len(body).to_bytes(4) + b"\1" + body


@pytest.mark.parametrize("name", ["flax_model.msgpack", "checkpoint_12", "weights"])
def test_the_sample_reads_under_any_name(tmp_path, name):
    assert_same_tree(tq.load(shutil.copy(SAMPLE, tmp_path / name)), flax_tree())
    if name != "weights":
        assert_same_tree(tq.load(tmp_path), flax_tree())


def test_a_chunked_array_reads_by_slices():
    with tq.open_checkpoint(SAMPLE) as checkpoint:
        assert checkpoint.format == "flax"
        for key in (np.s_[1], np.s_[:, ::2, 1:4], np.s_[[2, 1], 0]):
            assert_same_tree(checkpoint["params/cube"][key], CUBE[key])


def test_shards_give_one_nested_tree(tmp_path):
    a, b, files = np.arange(3.0), np.ones(2, "int8"), {}
    for number, (key, value) in enumerate({"a": a, "b": b}.items(), 1):
        files[f"layer/{key}"] = name = f"flax_model-{number:05}-of-00002.msgpack"
        written(tmp_path / name, packed({"layer": {key: value}}))
    (tmp_path / "flax_model.msgpack.index.json").write_text(json.dumps({"weight_map": files}))
    assert_same_tree(tq.load(tmp_path), {"layer": {"a": a, "b": b}})
    (tmp_path / name).unlink()
    with pytest.raises(tq.DataLossError, match=name):
        tq.load(tmp_path)


def test_a_folder_stands_for_its_other_weights_first(tmp_path):
    shutil.copy(SAMPLE, tmp_path)
    tq.save(tmp_path / "other.safetensors", {"x": CUBE})
    assert list(tq.load(tmp_path)) == ["x"]


def test_a_run_lists_its_files(tmp_path):
    for step in (9, 10):
        shutil.copy(SAMPLE, tmp_path / f"checkpoint_{step}")
    with pytest.raises(tq.InvalidArgumentError, match="first: 'checkpoint_10'"):
        tq.load(tmp_path)


def test_listing_is_cheap_and_a_tensor_costs_its_own_bytes(http_server):
    need_module("aiohttp")
    tree = {str(number): np.full(2 * MIB, number, "uint8") for number in range(12)}
    written(http_server.root / "flax_model.msgpack", packed(tree))
    with tq.open_checkpoint(f"{http_server.url}/") as checkpoint:
        assert http_server.body_bytes < 2 * MIB
        http_server.reset()
        assert_same_tree(checkpoint["7"].read(), tree["7"])
        assert http_server.body_bytes <= 3 * MIB


def test_small_arrays_after_a_large_one_cost_no_requests_of_their_own(http_server):
    need_module("aiohttp")
    sizes = [2 * MIB, 4096, 4096, 4096] * 8
    tree = {str(number): np.zeros(nbytes, "uint8") for number, nbytes in enumerate(sizes)}
    written(http_server.root / "x.msgpack", packed(tree))
    with tq.open_checkpoint(f"{http_server.url}/x.msgpack") as checkpoint:
        assert len(checkpoint) == len(sizes)
        assert len(http_server.requests) < len(sizes) // 2


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (SAMPLE.read_bytes()[:-1], tq.DataLossError, "runs to byte"),
        (SAMPLE.read_bytes() * 2, tq.DataLossError, "follow the end"),
        (b"\x81\xa1a\xdd\xff\xff\xff\xff", tq.DataLossError, "runs to byte"),
        (b"\x81\xa1a" * 5000, tq.InvalidArgumentError, "depth"),
        (b"\x82\xa1a\1\xa1a\2", tq.DataLossError, "repeated"),
        (b"\x81\xa1a\xd4\x09\0", tq.UnimplementedError, "extension type 9"),
        (packed({"a": "//GDAPlaceholder:a"}), tq.UnimplementedError, "outside this file"),
        (packed({"a/b": CUBE[0, 0], "a": {"b": CUBE[0, 1]}}), tq.InvalidArgumentError, "slash"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused(tmp_path, data, error, message):
    with pytest.raises(error, match=message):
        tq.load(written(tmp_path / "x.msgpack", data))
