"""Files that the safetensors library writes and reads."""

import json

import numpy as np
import pytest

import tensorquay as tq
from tests.support.requirements import need_module
from tests.support.states import (
    assert_same,
    random_array,
    real_dtypes,
    safetensors_bytes,
    split_safetensors,
    torch_bytes,
)

safetensors = need_module("safetensors")
peer = need_module("safetensors.numpy")


@pytest.mark.parametrize(("stored", "dtype"), real_dtypes().items())
def test_the_library_reads_every_dtype_that_we_write(tmp_path, stored, dtype):
    state = {
        "t": random_array((3, 5), dtype).T,
        "s": random_array((), dtype),
        "e": np.ones((0, 2), dtype),
    }
    tq.save(tmp_path / "a.safetensors", state)
    theirs = dict(safetensors.deserialize((tmp_path / "a.safetensors").read_bytes()))
    for name, array in state.items():
        assert (theirs[name]["dtype"], tuple(theirs[name]["shape"])) == (stored, array.shape)
        assert bytes(theirs[name]["data"]) == array.tobytes()


def test_we_read_every_dtype_that_the_library_writes_from_torch(tmp_path):
    torch, writer = need_module("torch"), need_module("safetensors.torch")
    names = [dtype.name for dtype in real_dtypes().values()] + ["float4_e2m1fn_x2"]
    raw = torch.from_numpy(random_array((2, 16), "bool").view(np.uint8))
    state = {name: raw.clone().view(getattr(torch, name)) for name in names}
    writer.save_file(state, tmp_path / "a.safetensors")
    for name, tensor in tq.load(tmp_path / "a.safetensors", framework="torch").items():
        assert_same(tensor, state[name])
    for name, array in tq.load(tmp_path / "a.safetensors").items():
        assert array.tobytes() == torch_bytes(state[name])
    tq.save(tmp_path / "b.safetensors", state)
    for name, tensor in writer.load_file(tmp_path / "b.safetensors").items():
        assert_same(tensor, state[name])


@pytest.mark.parametrize(
    ("stored", "shape", "packed"),
    [
        ("F4", [3, 4], (3, 2)),
        ("F4", [2, 3], (3,)),
        ("F6_E2M3", [2, 4], (2, 3)),
        ("F6_E3M2", [4], (3,)),
    ],
)
def test_sub_byte_tensors_are_listed_read_as_bytes_and_saved_as_they_were(
    tmp_path, stored, shape, packed
):
    data = random_array(packed, "uint8")
    header = {"q": {"dtype": stored, "shape": shape, "data_offsets": [0, data.nbytes]}}
    (tmp_path / "a").write_bytes(safetensors_bytes(header, data.tobytes()))
    with tq.open_checkpoint(tmp_path / "a") as checkpoint:
        handle = checkpoint["q"]
        assert (handle.dtype, handle.shape, handle.nbytes) == (stored, tuple(shape), data.nbytes)
        assert_same(handle.read(), data)
        with pytest.raises(tq.UnimplementedError, match="packed"):
            handle[0]
        tq.save(tmp_path / "b.safetensors", checkpoint)
    [(_, theirs)] = safetensors.deserialize((tmp_path / "b.safetensors").read_bytes())
    assert (theirs["dtype"], theirs["shape"], bytes(theirs["data"])) == (
        stored,
        shape,
        data.tobytes(),
    )


def test_every_tensor_is_aligned_for_its_dtype(tmp_path):
    dtypes = ["uint8", "float64", "bool", "float16", "float32", "complex64"]
    tq.save(tmp_path / "a.safetensors", {name: np.ones(3, name) for name in dtypes})
    content = (tmp_path / "a.safetensors").read_bytes()
    header, data = split_safetensors(content)
    for name in dtypes:
        start = len(content) - len(data) + header[name]["data_offsets"][0]
        assert start % np.dtype(name).itemsize == 0


def test_other_readers_see_a_tied_tensor_under_its_first_name(tmp_path):
    weight = np.arange(4.0)
    tq.save(tmp_path / "a.safetensors", {"first": weight, "second": weight})
    assert list(peer.load_file(tmp_path / "a.safetensors")) == ["first"]


def test_the_library_reads_our_shards_by_the_index(tmp_path):
    state = {f"w{n}": random_array(100, "float32", n) for n in range(5)}
    tq.save(tmp_path, state, max_shard_size=800)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) == 3
    assert index["metadata"]["total_size"] == 2000
    for name, shard in index["weight_map"].items():
        assert_same(peer.load_file(tmp_path / shard)[name], state[name])


def rewrite_keeping_metadata(path, tensors):
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    peer.save_file(tensors, path, metadata)


@pytest.mark.parametrize("name", ["a.safetensors", "folder"])
def test_tensors_rewritten_by_another_tool_load_with_verify_false(tmp_path, name):
    tq.save(tmp_path / name, {"m": {"w": np.ones(4, "float32")}, "step": 1})
    halved = np.full(4, 2, "float16")
    rewrite_keeping_metadata(next(tmp_path.rglob("*.safetensors")), {"m/w": halved})
    with pytest.raises(tq.DataLossError, match="verify=False"):
        tq.load(tmp_path / name)
    assert_same(tq.load(tmp_path / name, verify=False), {"m": {"w": halved}, "step": 1})


def test_tensors_renamed_by_another_tool_come_flat_with_a_warning(tmp_path):
    tq.save(tmp_path / "a.safetensors", {"m": {"w": np.ones(4)}})
    rewrite_keeping_metadata(tmp_path / "a.safetensors", {"renamed": np.ones(4)})
    with pytest.warns(UserWarning, match="flat dict"):
        assert_same(tq.load(tmp_path / "a.safetensors", verify=False), {"renamed": np.ones(4)})


def test_verify_true_refuses_a_file_without_checksums(tmp_path):
    peer.save_file({"a": np.ones(2)}, tmp_path / "a.safetensors", {"by": "peer"})
    with pytest.raises(tq.FailedPreconditionError, match="no checksum"):
        tq.load(tmp_path / "a.safetensors", verify=True)
    with tq.open_checkpoint(tmp_path / "a.safetensors") as checkpoint:
        assert checkpoint.metadata == {"by": "peer"}
        with pytest.raises(tq.FailedPreconditionError, match="no checksum"):
            checkpoint.verify()
