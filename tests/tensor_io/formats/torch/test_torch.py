import json
import pickle
import shutil
import struct
import sys
import warnings
import zipfile
from collections import Counter, OrderedDict

import numpy as np
import pytest

import tensorquay as tq
from tests.support.requirements import need_module
from tests.tensor_io.formats import values as v
from tests.tensor_io.formats.crafting import (
    SAMPLES,
    call,
    flip,
    pushed,
    tensor,
    torch_legacy,
    torch_zip,
    unzipped,
    written,
    zipped,
)
from tests.tensor_io.formats.values import assert_all_same, assert_same, counting, values

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
layouts = pytest.mark.parametrize("layout", [".pt", "-legacy.pt"])

BASE = counting(4, 6)
VIEWS = {
    "base": BASE,
    "tied": BASE,
    "transposed": BASE.T,
    "part": BASE[1:, 1::2],
    "row": BASE[2],
    "expanded": np.broadcast_to(BASE[0, :2], (3, 2)),
    "scalar": BASE[1, 1, ...],
    "empty": BASE[:0],
    "windows": np.lib.stride_tricks.sliding_window_view(BASE[0], 3),
    "conjugate": (counting(3) * np.complex64(1 + 2j)).conj(),
    "negated": -BASE[0],
}
MODEL = {"fc.weight": counting(2, 3), "fc.bias": np.ones(2, "f4")}


@layouts
def test_reads_every_dtype_bit_for_bit(samples, layout):
    loaded = tq.load(samples("torch") / f"dtypes{layout}")
    assert list(loaded) == v.TORCH
    assert_all_same(loaded, {name: values(name) for name in v.TORCH})


def test_reads_the_bytes_of_dtypes_that_numpy_lacks(samples):
    with tq.open_checkpoint(samples("torch") / "rare-dtypes.pt") as checkpoint:
        float4 = checkpoint["float4_e2m1fn_x2"]
        assert (checkpoint.format, float4.dtype, float4.shape) == ("pytorch", "F4", (3, 10))
        assert_same(float4.read(), values("uint8"))
        for name in v.TORCH_BITS:
            assert_same(checkpoint[name].read(), values("uint8"))
        assert_same(checkpoint["bits16"].read(), values("uint16"))
        assert checkpoint["complex32"].read().tobytes() == values("uint32").tobytes()


@layouts
@pytest.mark.parametrize("options", [{}, {"verify": False}, {"mmap": True}], ids=str)
def test_reads_strided_and_shared_storages(samples, layout, options):
    loaded = tq.load(samples("torch") / f"views{layout}", **options)
    assert_all_same(loaded, VIEWS)
    assert np.shares_memory(loaded["base"], loaded["tied"])


@layouts
def test_slices_views_from_another_process_too(layout):
    with tq.open_checkpoint(SAMPLES / f"torch/views{layout}") as checkpoint:
        for name in ("transposed", "part", "expanded", "windows", "conjugate"):
            assert_same(pickle.loads(pickle.dumps(checkpoint[name]))[1::2], VIEWS[name][1::2])


@layouts
@pytest.mark.parametrize("name", ["nested", "nested-protocol5"])
def test_nested_state_keeps_its_types(samples, layout, name):
    state = tq.load(samples("torch") / f"{name}{layout}")
    assert type(state["model"]) is OrderedDict
    assert state["model"]._metadata == {"": {"version": 1}, "fc": {"version": 1}}
    assert_all_same(state["model"], MODEL)
    assert state["optimizer"] == {"state": {0: {"step": 3.0}}, "groups": [{"betas": (0.9, 1)}]}
    assert_same(state["parameter"], np.ones(2, "f4"))
    plain = [None, True, 2**100, -1.5, "é", b"\0\xff", b"", 1j, {1, 2}, (2, 3)]
    assert repr(state["plain"]) == repr(plain)
    assert (type(state["milestones"]), state["milestones"]) == (Counter, {30: 1})
    assert state["defaults"] == {"a": [1]}
    expected = {
        "array": counting(2, 3),
        "fortran": counting(2, 3).astype("i2"),
        "permuted": counting(2, 3, 4).transpose(1, 0, 2),
        "bfloat16": values("bfloat16"),
        "scalar": np.float64(0.25),
    }
    assert_all_same(state["numpy"], expected)
    names = ["optimizer/state/0/step", "numpy/array"]
    assert list(tq.load(samples("torch") / f"{name}{layout}", names=names)) in (names, names[::-1])


@layouts
def test_an_unknown_object_is_a_placeholder_and_its_neighbours_are_read(samples, layout):
    path = samples("torch") / f"lightning{layout}"
    with pytest.warns(UserWarning, match="placeholders: '__main__.Unknown'"):
        state, hidden = tq.load(path), tq.load(path, names="callback/*")
    assert state["callback"].type_name == "__main__.Unknown"
    assert_all_same(state["state_dict"], MODEL)
    assert_all_same(hidden, {"callback/tensor": np.ones(3, "f4")})


def test_a_pickled_module_lists_its_tensors_as_its_state_dict_would(samples):
    with pytest.warns(UserWarning, match="2 tensors are inside other objects"):
        assert_all_same(tq.load(samples("torch") / "module.pt", names="*"), MODEL)


def test_torchscript_and_legacy_modules_list_their_tensors(tmp_path):
    torch = need_module("torch")
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(3, 2)), torch.nn.BatchNorm1d(2))
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(model.eval(), torch.ones(1, 3)).save(str(tmp_path / "script.pt"))
    torch.save(model, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    expected = {name: value.numpy() for name, value in model.state_dict().items()}
    for name in ("script.pt", "legacy.pt"):
        with pytest.warns(UserWarning, match="Sequential"):
            assert_all_same(tq.load(tmp_path / name, names="*"), expected)


def test_a_bare_tensor_stays_bare(samples):
    assert_same(tq.load(samples("torch") / "bare.pt"), np.ones(2, "f4"))


def test_sparse_and_quantized_tensors_come_as_their_parts(samples):
    state = tq.load(samples("torch") / "parts.pt")
    plain = {k: {p: np.asarray(x).tolist() for p, x in parts.items()} for k, parts in state.items()}
    common = {"values": [1, 1], "shape": [2, 2]}
    assert plain == {
        "coo": {"layout": "torch.sparse_coo", "indices": [[0, 1], [0, 1]], **common},
        "csr": {
            "layout": "torch.sparse_csr",
            "compressed_indices": [0, 1, 2],
            "plain_indices": [0, 1],
            **common,
        },
        "quantized": {"int_repr": [1, 3, 5, 7, 9, 11], "scale": 0.5, "zero_point": 1},
    }


def test_every_quantized_dtype_gives_its_integers(samples):
    state = tq.load(samples("torch") / "quantized.pt")
    for name in ("qint8", "quint8", "qint32"):
        assert_same(state[name]["int_repr"], np.arange(4, dtype=name[1:]))
    assert state["quint4x2"]["packed"].tolist() == [0x10, 0x32]
    assert state["quint2x4"]["packed"].tolist() == [0b11100100]


def test_files_without_checksums_load_but_cannot_be_verified(samples):
    for name in ("no-crc.pt", "dtypes-legacy.pt"):
        with pytest.raises(tq.FailedPreconditionError, match="no checksum"):
            tq.load(samples("torch") / name, verify=True)
    assert_same(tq.load(samples("torch") / "no-crc.pt")["w"], BASE)


@pytest.mark.parametrize(
    ("part", "name"),
    [(BASE[3].tobytes(), "base"), (BASE[3].tobytes(), "row"), (BASE[3].tobytes(), "negated"),
     (b"windows", "base")],
)  # fmt: skip
def test_a_flipped_bit_in_a_storage_or_the_pickle_is_caught(tmp_path, part, name):
    path = written(tmp_path / "a.pt", (SAMPLES / "torch/views.pt").read_bytes())
    flip(path, part)
    with pytest.raises(tq.DataLossError, match="checksum"):
        tq.load(path, names=name)


def test_an_archive_that_was_zipped_again_with_compression_is_read(tmp_path):
    archive = zipped(unzipped(SAMPLES / "torch/views.pt"), zipfile.ZIP_DEFLATED)
    assert_all_same(tq.load(written(tmp_path / "a.ckpt", archive), verify=True), VIEWS)


def test_zip64_offsets_past_4_gib_are_followed(tmp_path):
    members = unzipped(SAMPLES / "torch/views.pt")
    with open(tmp_path / "a.pth", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        for number, (name, data) in enumerate(members.items()):
            archive.writestr(name, data)
            if number == 0:
                archive.start_dir = file.seek(5 << 30)  # A hole, which takes no room on disk.
    assert_all_same(tq.load(tmp_path / "a.pth", verify=True), VIEWS)


def test_big_endian_storages_are_swapped(tmp_path):
    data = torch_zip(tensor((2, 2), (1, 2)), counting(4).astype(">f4").tobytes(), byteorder=b"big")
    assert_same(tq.load(written(tmp_path / "a.pt", data)), counting(2, 2).T)


def test_python_2_strings_and_views_of_storages_are_read(tmp_path):
    view = tensor((2,), (1,), legacy=pushed(("view", 1, 3)))
    pairs = b"](](U\x02\xc3\xa9" + view + b"ee"
    data = torch_legacy(call("collections.OrderedDict", pairs), counting(4).tobytes())
    assert_all_same(tq.load(written(tmp_path / "a.pth", data)), {"é": counting(4)[1:3]})


def test_top_level_keys_keep_their_names_when_paths_clash(tmp_path):
    a, b, c, d = (tensor((), (), first=first) for first in range(4))
    state = b"}(" + pushed("a") + b"}" + pushed("b") + a + b"s" + pushed("a/b") + b
    state += pushed(0) + c + pushed("0") + d + b"u"
    path = written(tmp_path / "a.pt", torch_zip(state, counting(4).tobytes()))
    assert tq.load(path) == {"a": {"b": 0}, "a/b": 1, 0: 2, "0": 3}
    assert tq.load(path, names="*") == {"a/b~2": 0, "a/b": 1, "0~2": 2, "0": 3}


def test_folders_with_pytorch_model_bin_or_its_index_are_read(tmp_path):
    expected = {name: values(name) for name in v.TORCH}
    shutil.copy(SAMPLES / "torch/dtypes.pt", tmp_path / "pytorch_model.bin")
    assert_all_same(tq.load(tmp_path), expected)

    first, second = (f"pytorch_model-0000{number}-of-00002.bin" for number in (1, 2))
    (tmp_path / "pytorch_model.bin").rename(tmp_path / first)
    shutil.copy(SAMPLES / "torch/views-legacy.pt", tmp_path / second)
    weight_map = dict.fromkeys(expected, first) | dict.fromkeys(VIEWS, second)
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": weight_map}))
    for url in (tmp_path, index):
        assert_all_same(tq.load(url), expected | VIEWS)


@pytest.mark.parametrize("container", [torch_zip, lambda ops: torch_legacy(ops, keys=())])
def test_nothing_is_imported_or_called(tmp_path, monkeypatch, container):
    (tmp_path / "planted.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    calls = call("os.mkdir", pushed(str(tmp_path / "made"))) + call("planted.run")
    with pytest.warns(UserWarning, match="'os.mkdir', 'planted.run'"):
        state = tq.load(written(tmp_path / "a.pt", container(b"(" + calls + b"l")))
    assert [item.type_name for item in state] == ["os.mkdir", "planted.run"]
    assert "planted" not in sys.modules
    assert not (tmp_path / "made").exists()


COLLIDING = b"".join(pushed(n * sys.hash_info.modulus) + b"N" for n in range(1000))
LONG_TEXT = pushed("x" * 100_000)
HOSTILE = {
    "cyclic list": (b"]2a", tq.InvalidArgumentError, "cyclic"),
    "cyclic dict": (b"}q\0K\0h\0s", tq.InvalidArgumentError, "cyclic"),
    "deep": (b"N" + b"\x85" * 101, tq.InvalidArgumentError, "depth"),
    "deep key": (b"}N" + b"\x85" * 100_000 + b"Ns", tq.InvalidArgumentError, "depth"),
    "doubling": (b"N" + b"2\x86" * 60, tq.InvalidArgumentError, "expanded size"),
    "repeated text": (b"(" + LONG_TEXT + b"2" * 9999 + b"l", tq.InvalidArgumentError, "expanded"),
    "colliding keys": (b"}(" + COLLIDING + b"u", tq.InvalidArgumentError, "one hash"),
    "huge integer": (pushed(1 << 5000), tq.InvalidArgumentError, "bits"),
    "huge bytes": (b"\x8e" + struct.pack("<Q", 1 << 60), tq.DataLossError, "malformed"),
    "huge bytearray": (b"\x96" + struct.pack("<Q", 1 << 40), tq.DataLossError, "malformed"),
    "unhashable key": (b"}]Ns", tq.DataLossError, "unhashable"),
    "empty stack": (b"R", tq.DataLossError, "malformed"),
    "long stride": (tensor((2,), (4,)), tq.DataLossError, "leaves its storage"),
    "late start": (tensor((2,), (1,), first=3), tq.DataLossError, "leaves its storage"),
    "negative stride": (tensor((2,), (-1,), first=1), tq.DataLossError, "strides"),
    "wrong rank": (tensor((2, 2), (1,)), tq.DataLossError, "strides"),
    "high rank": (tensor((1,) * 65, (1,) * 65), tq.InvalidArgumentError, "rank"),
    "broadcast bomb": (tensor((1 << 40,), (0,)), tq.InvalidArgumentError, "expanded size"),
    "wrong count": (tensor((2,), (1,), count=1 << 40), tq.DataLossError, "wrong size"),
    "no storage": (tensor((2,), (1,), key="1"), tq.DataLossError, "missing"),
}


@pytest.mark.parametrize("case", HOSTILE)
def test_hostile_pickles_are_typed_errors(tmp_path, case):
    operations, error, message = HOSTILE[case]
    with pytest.raises(error, match=message):
        tq.open_checkpoint(written(tmp_path / "a.pt", torch_zip(operations)))


def test_a_far_memo_index_allocates_nothing(tmp_path):
    assert tq.load(written(tmp_path / "a.pt", torch_zip(b"K\7r\xff\xff\xff\xff"))) == 7


def test_a_compressed_pickle_bomb_is_refused_unread(tmp_path):
    data = torch_zip(b"]" * 20_000_000, compression=zipfile.ZIP_DEFLATED)
    with pytest.raises(tq.InvalidArgumentError, match="inflated size"):
        tq.open_checkpoint(written(tmp_path / "a.pt", data))


@pytest.mark.parametrize("kind", ["array", "conjugate"])
def test_a_legacy_file_of_decoded_tensors_does_not_pass_for_checksummed(tmp_path, kind):
    torch = need_module("torch")
    state = {"w": np.ones(2) if kind == "array" else torch.ones(2, dtype=torch.complex64).conj()}
    torch.save(state, tmp_path / "zip.pt")
    assert tq.load(tmp_path / "zip.pt", verify=True)["w"].tolist() == [1, 1]
    torch.save(state, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(tq.FailedPreconditionError, match="no checksum"):
        tq.load(tmp_path / "legacy.pt", verify=True)
