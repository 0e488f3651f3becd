import datetime
import io
import zipfile
from argparse import Namespace
from collections import Counter, OrderedDict
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tensorquay as tq
from tests.support.requirements import need_module
from tests.tensor_io.formats import values as v
from tests.tensor_io.formats.crafting import SAMPLES, flip, pushed, unzipped, written, zipped
from tests.tensor_io.formats.values import assert_all_same, assert_same, counting, values

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:ComplexHalf")
PLAIN = {
    "numbers": [None, True, -1, 300, 2**31, -(2**2038), 1.5, float("inf"), 1j],
    "texts": ("é\udc80", "", b"\0\xff", b"", bytearray(b"a"), bytearray()),
    "empty": [[], (), {}, set(), OrderedDict()],
    "keys": {1: 2, (1, "a"): {3, 4}, None: 0.5, b"k": Counter({30: 1})},
}


GOLDEN = Path(__file__).parents[3] / "golden/v2/state.pt"


def golden_state():
    """What the golden file holds. That file is never regenerated."""
    weight = counting(2, 3)
    model = OrderedDict(w=weight, tied=weight, half=values("bfloat16"), ids=values("uint16"))
    return {"model": model, 1: [np.array(3, "i2")], "loss": np.float32(0.5), "plain": PLAIN}


def torch_loads(path):
    torch = need_module("torch")
    return [torch.load(path, weights_only=True, mmap=mmap) for mmap in (False, True)]


def raw(tensor):
    return bytes(tensor.clone().untyped_storage())


def test_the_golden_file_loads_and_a_save_still_writes_its_members(tmp_path):
    loaded = tq.load(GOLDEN, verify=True)
    assert repr(loaded) == repr(golden_state())
    assert loaded["model"]["w"] is loaded["model"]["tied"]
    with tq.open_checkpoint(GOLDEN) as checkpoint:
        assert checkpoint.metadata == {"note": "x"}
    tq.save(path := tmp_path / "a.pt", golden_state(), metadata={"note": "x"})
    assert unzipped(path) == unzipped(GOLDEN)


def test_many_values_under_a_long_key_come_back(tmp_path):
    state = {"k" * 10_000: {"flags": [True] * 3000, "seen": dict.fromkeys(range(3000), "a")}}
    tq.save(path := tmp_path / "a.pt", state)
    assert tq.load(path) == state


@pytest.mark.parametrize(
    ("name", "twin"),
    [
        ("pytorch_model.bin", "model.safetensors"),
        ("pytorch_model.bin", "model.safetensors.index.json"),
        ("pytorch_model.fp16.bin", "model.fp16.safetensors"),
        ("adapter_model.bin", "adapter_model.safetensors"),
        ("diffusion_pytorch_model.bin", "diffusion_pytorch_model.safetensors"),
    ],
)
def test_a_save_warns_of_a_file_that_a_load_of_the_folder_takes_first(tmp_path, name, twin):
    tq.save(tmp_path / name, {"step": 1})
    (tmp_path / twin).write_bytes(b"{}")
    tq.save(tmp_path / "optimizer.bin", {"step": 2})
    with pytest.warns(UserWarning, match=f"go on taking its weights from {twin}"):
        tq.save(tmp_path / name, {"step": 2})
    assert tq.load(tmp_path / name) == {"step": 2}


def test_torch_reads_every_dtype_and_shape(tmp_path):
    state = {name: values(name) for name in (*v.TORCH, "uint16", "uint64", "float8_e5m2")}
    state |= {"scalar": np.array(3, "i2"), "empty": np.ones((2, 0, 3), "u2")}
    state |= {"transposed": counting(2, 3).T, "big": counting(3).astype(">f4")}
    tq.save(path := tmp_path / "a.pt", state)
    state["big"] = counting(3)
    assert_all_same(tq.load(path, verify=True), state)
    for loaded in torch_loads(path):
        assert list(loaded) == list(state)
        for name, array in state.items():
            tensor = loaded[name]
            assert (str(tensor.dtype), tensor.shape) == (f"torch.{array.dtype}", array.shape)
            assert raw(tensor) == array.tobytes()


def test_torch_reads_a_training_state_with_its_ties_and_values(tmp_path):
    torch = need_module("torch")
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    weight, frozen = model[0].weight, torch.nn.Parameter(torch.ones(1), requires_grad=False)
    own = [torch.bfloat16, torch.Size([2, 3]), torch.device("cuda:1"), torch.sparse_coo]
    state = {"model": model.state_dict(), "tied": [weight, weight], (1, 2): frozen}
    state |= {"plain": PLAIN, "own": own, "loss": np.float32(0.5), "version": torch.__version__}
    tq.save(path := tmp_path / "a.pth", state, metadata={"note": "x"})
    for loaded in (*torch_loads(path), ours := tq.load(path)):
        assert repr([loaded["plain"], loaded["own"]]) == repr([PLAIN, own])
        assert (loaded["loss"], loaded["version"]) == (0.5, torch.__version__)
        assert loaded["model"]._metadata == state["model"]._metadata
        torch.testing.assert_close(loaded["model"], state["model"], rtol=0, atol=0)
        first, second = loaded["tied"]
        assert first is second
        assert first.data_ptr() == loaded["model"]["0.weight"].data_ptr()
        assert (first.requires_grad, loaded[1, 2].requires_grad) == (True, False)
        assert type(first) is type(loaded[1, 2]) is torch.nn.Parameter
    assert type(ours["loss"]) is np.float32


@pytest.mark.skipif(not hasattr(ml_dtypes, "complex32"), reason="this ml_dtypes has no complex32")
def test_dtypes_that_numpy_lacks_carry_over(tmp_path):
    torch = need_module("torch")
    names = [name for name in ("float4_e2m1fn_x2", "complex32") if hasattr(torch, name)]
    with tq.open_checkpoint(SAMPLES / "torch/rare-dtypes.pt") as source:
        tq.save(tmp_path / "a.pt", {name: source[name] for name in names})
        for name, tensor in torch.load(tmp_path / "a.pt", weights_only=True).items():
            assert (tensor.dtype, raw(tensor)) == (
                getattr(torch, name),
                source[name].read().tobytes(),
            )


@pytest.mark.parametrize("name", ["a.pt", "a.PTH", "pytorch_model.bin"])
def test_a_state_comes_back_without_torch(name):
    weight = counting(2, 3)
    state = {"a": {b"w": weight, "tied": weight}, "plain": PLAIN}
    tq.save(url := f"memory://written/{name}", state, metadata={"note": "x"})
    loaded = tq.load(url)
    assert repr(loaded) == repr(state)
    assert loaded["a"][b"w"] is loaded["a"]["tied"]
    with tq.open_checkpoint(url) as checkpoint:
        assert (checkpoint.format, checkpoint.metadata) == ("pytorch", {"note": "x"})
        assert list(checkpoint) == ["a/b'w'", "a/tied"]


@pytest.mark.parametrize("state", [{}, [], 7, counting(2)])
def test_any_root_comes_back(tmp_path, state):
    tq.save(tmp_path / "a.ckpt", state, format="pytorch")
    assert repr(tq.load(tmp_path / "a.ckpt")) == repr(state)


def test_storages_are_aligned_and_have_true_checksums(tmp_path):
    with tq.CheckpointWriter(path := tmp_path / "a.pt") as writer:
        for size in (1, 7, 100):
            writer.add(f"w{size}", np.full(size, size, "u1"))
    assert zipfile.ZipFile(path).testzip() is None
    assert all(array.ctypes.data % 64 == 0 for array in tq.load(path, mmap=True).values())
    sound = path.read_bytes()
    for part in (bytes([100]) * 100, b"w100", b"pickle_crc32"):
        flip(written(path, sound), part)
        with pytest.raises(tq.DataLossError, match="checksum"):
            tq.load(path)


def test_torch_reads_the_zip64_fields_of_large_files(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 100)
        tq.save(path := tmp_path / "a.pt", state := {"a": counting(90), "b": counting(80)})
    assert b"PK\x06\x06" in path.read_bytes()
    assert_all_same(tq.load(path), state)
    for loaded in torch_loads(path):
        assert_same(loaded["b"].numpy(), state["b"])


def test_a_pickle_that_another_tool_has_changed_wins_over_our_tree(tmp_path):
    tq.save(path := tmp_path / "a.pt", {"step": 1})
    members = unzipped(path) | {"archive/data.pkl": b"\x80\x02" + pushed({"step": 2}) + b"."}
    assert tq.load(written(path, zipped(members))) == {"step": 2}


@pytest.mark.parametrize("save", [tq.save, tq.save_async])
def test_one_error_lists_what_weights_only_could_not_read(tmp_path, save):
    state = {"args": Namespace(out=Path("a")), "huge": [2**2040], "days": {datetime.date.min}}
    state |= {"keys": {Path("k"): 1}, "file": io.StringIO(), "text": np.array(["a"]), "fine": 1}
    with pytest.raises(tq.InvalidArgumentError, match="pytorch cannot hold argparse") as caught:
        save(tmp_path / "new/a.pt", state)
    paths = {"/".join(map(str, value["path"])) for value in caught.value.payload["values"]}
    assert paths == {"args", "args/out", "huge/0", "days", "keys/k", "file", "text"}
    assert not list(tmp_path.iterdir())


def test_an_open_checkpoint_is_saved_without_what_weights_only_could_not_read(tmp_path):
    tq.save(tmp_path / "a", {"args": Namespace(lr=0.1, out=Path("a"), w=counting(2))})
    with tq.open_checkpoint(tmp_path / "a") as source, pytest.warns(UserWarning, match="args/out"):
        tq.save(tmp_path / "a.pt", source)
    assert repr(tq.load(tmp_path / "a.pt")) == repr({"args": {"lr": 0.1, "w": counting(2)}})
