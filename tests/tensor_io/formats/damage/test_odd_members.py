"""In PyTorch and NumPy files, one odd part blocks only itself, and a harmless slip only warns."""

import io
import pickle
import struct
import warnings
import zipfile

import numpy as np
import pytest

import tensorquay as tq
from tests.support.requirements import need_module
from tests.tensor_io.formats.crafting import (
    call,
    npy,
    pushed,
    tensor,
    torch_legacy,
    torch_zip,
    unzipped,
    written,
    zipped,
)
from tests.tensor_io.formats.values import assert_all_same, assert_same, counting

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
GOOD = counting(4)


def saved(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def with_field(archive, name, at, layout, value):
    """The archive with one field of a member's directory record changed."""
    changed = bytearray(archive)
    struct.pack_into(layout, changed, archive.rindex(name.encode()) - 46 + at, value)
    return changed


def assert_blocks_only_itself(path, error, cause):
    assert_same(tq.load(path, names="good")["good"], GOOD)
    with tq.open_checkpoint(path) as checkpoint:
        assert sorted(checkpoint) == ["good", "odd"]
        odd = pickle.loads(pickle.dumps(checkpoint["odd"]))
        assert "unreadable" in repr(odd)
        for read in (
            lambda: tq.load(path),
            lambda: tq.load(path, mmap=True),
            lambda: list(checkpoint.iter_tensors()),
            lambda: odd.shape,
            lambda: odd.dtype,
            lambda: odd[0, 0],
            odd.read,
        ):
            with pytest.raises(error, match=cause) as caught:
                read()
            assert caught.value.payload["tensor"] == "odd"


def load_with_one_warning(path, match):
    with pytest.warns(UserWarning, match=match) as caught:
        state = tq.load(path)
    assert len(caught) == 1
    return state


ZIP_FAULTS = {
    "encrypted": (8, "<H", 1, tq.UnimplementedError),
    "method 93": (10, "<H", 93, tq.UnimplementedError),
    "cannot hold": (24, "<I", 9999, tq.DataLossError),
    "overlaps": (42, "<I", 1 << 30, tq.DataLossError),
}


@pytest.mark.parametrize("cause", ZIP_FAULTS)
@pytest.mark.parametrize("member", ["odd.npy", "archive/data/1"])
def test_an_odd_zip_member_blocks_only_itself(tmp_path, member, cause):
    archive = zipped({"odd.npy": saved(GOOD), "good.npy": saved(GOOD)})
    if member != "odd.npy":
        archive = beside_good(tensor((4,), (1,), key="1"), **{"data/1": bytes(16)})
    *field, error = ZIP_FAULTS[cause]
    path = written(tmp_path / "a", with_field(archive, member, *field))
    assert_blocks_only_itself(path, error, cause)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize(
    ("content", "error", "cause"),
    [
        (saved(np.array([{}], object)), tq.InvalidArgumentError, "object array"),
        (saved(np.zeros(2, "V0")), tq.UnimplementedError, "no elements"),
        (saved(GOOD)[:-1], tq.DataLossError, "do not fit"),
        (saved(GOOD).replace(b"<f4", b"<z4"), tq.DataLossError, "malformed"),
        (saved(GOOD).replace(b"Y\1", b"Y\7"), tq.UnimplementedError, "version 7"),
        (b"", tq.DataLossError, "does not start"),
    ],
    ids=range(6),
)
def test_an_odd_array_blocks_only_itself(tmp_path, content, error, cause, compression):
    archive = zipped({"odd.npy": content, "good.npy": saved(GOOD)}, compression)
    assert_blocks_only_itself(written(tmp_path / "a.npz", archive), error, cause)


def test_all_the_slips_of_an_npz_make_one_warning(tmp_path):
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(tmp_path / "a", "w") as archive:
        archive.writestr("twice.npy", saved(-GOOD))
        archive.writestr("twice.npy", saved(GOOD))
        archive.writestr("padded.npy", saved(GOOD) + bytes(5))
        archive.writestr("bare", saved(GOOD))
        archive.writestr("README", "words", zipfile.ZIP_BZIP2)
        archive.comment = b"PK\5\6" + bytes(18) + b"PK\5\6" + b"\xff" * 30
    data = bytearray((tmp_path / "a").read_bytes()[:-3])
    struct.pack_into("<H", data, data.index(b"PK\5\6") + 10, 1)
    notes = "comment.*more members.*'twice.npy'.*'padded'.*'README'"
    state = load_with_one_warning(written(tmp_path / "a", data), notes)
    assert_all_same(state, dict.fromkeys(["twice", "padded", "bare"], GOOD))


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize("name", [b"w1.npy", b"w0.npx", b"w0/npy"])
def test_a_damaged_name_in_the_directory_does_not_drop_an_array(tmp_path, name, ours):
    path, state = tmp_path / "a.npz", {"w0": GOOD, "w1": -GOOD}
    tq.save(path, state) if ours else np.savez(path, **state)
    written(path, name.join(path.read_bytes().rsplit(b"w0.npy", 1)))
    with pytest.raises(tq.DataLossError, match="bad header"):
        (tq.open_checkpoint if ours else tq.load)(path)


def test_a_text_member_beside_the_arrays_is_only_left_out(tmp_path):
    archive = zipped({"good.npy": saved(GOOD), "README": b"some words " * 100})
    state = load_with_one_warning(written(tmp_path / "a.npz", archive), "not arrays: 'README'")
    assert list(state) == ["good"]


def test_our_own_npz_stays_strict(tmp_path):
    tq.save(path := tmp_path / "a.npz", {"good": GOOD, "odd": counting(3), "step": 1})
    data = path.read_bytes()
    for damaged in (
        data[:-1],
        data[: data.rindex(b"tensorquay.metadata ")],
        data.replace(b"(3,)", b"(2,)"),
        with_field(data, "odd.npy", 8, "<H", 1),
    ):
        with pytest.raises((tq.DataLossError, tq.UnimplementedError)):
            tq.open_checkpoint(written(path, damaged))


@pytest.mark.parametrize(
    "header",
    [
        '{"descr": "<f4", "fortran_order": False, "shape":(4L,)}',
        "{'descr': '<f4', 'fortran_order': 0, 'shape': [4]}",
        "{'descr': '<f4', 'fortran_order': False, 'shape': (4,)}\n\0\0\0",
    ],
)
def test_headers_from_other_writers_are_read(tmp_path, header):
    assert_same(tq.load(written(tmp_path / "a.npy", npy(header, GOOD.tobytes()))), GOOD)


def test_python_2_records_keep_their_field_names(tmp_path):
    header = "{'descr': [(u'2L', '<f4', (2L,))], 'fortran_order': False, 'shape': (2L,)}"
    loaded = tq.load(written(tmp_path / "a.npy", npy(header, GOOD.tobytes())))
    assert loaded["2L"].tolist() == [[0, 1], [2, 3]]


def test_a_second_array_in_an_npy_file_is_not_dropped_silently(tmp_path):
    path = written(tmp_path / "a.npy", saved(GOOD) * 2)
    assert_same(load_with_one_warning(path, "further arrays"), GOOD)


def pair(odd, legacy=b""):
    return b"}(" + pushed("good") + tensor((4,), (1,), legacy=legacy) + pushed("odd") + odd + b"u"


def beside_good(odd, **members):
    return torch_zip(pair(odd), GOOD.tobytes(), **members)


ODD_TENSORS = {
    "missing": (tensor((4,), (1,), key="2"), tq.DataLossError),
    "wrong size": (tensor((4,), (1,), key="1"), tq.DataLossError),
    "leaves its storage": (tensor((5,), (1,)), tq.DataLossError),
    "strides": (tensor((2,), (-1,), first=1), tq.DataLossError),
    "rank": (tensor((1,) * 65, (1,) * 65), tq.InvalidArgumentError),
    "expanded size": (tensor((1 << 40,), (0,)), tq.InvalidArgumentError),
    "NewStorage": (tensor((1,), (1,), key="1").replace(b"Float", b"New"), tq.UnimplementedError),
    "no storage": (call("torch._utils._rebuild_tensor_v2", b"N"), tq.DataLossError),
    "do not fit": (pushed(np.ones(7, "u1")).replace(b"K\7\x85", b"K\6\x85"), tq.DataLossError),
}


@pytest.mark.parametrize("cause", ODD_TENSORS)
def test_an_odd_tensor_blocks_only_itself(tmp_path, cause):
    odd, error = ODD_TENSORS[cause]
    path = written(tmp_path / "a.pt", beside_good(odd, **{"data/1": bytes(12)}))
    assert_blocks_only_itself(path, error, cause)


def test_a_legacy_storage_of_an_unknown_kind_blocks_what_follows_it(tmp_path):
    odd = tensor((1,), (1,), key="1", legacy=b"N").replace(b"Float", b"New")
    path = written(tmp_path / "a.pt", torch_legacy(pair(odd, b"N"), GOOD.tobytes(), "01"))
    assert_blocks_only_itself(path, tq.UnimplementedError, "NewStorage")
    written(path, torch_legacy(pair(odd, b"N"), GOOD.tobytes(), "10"))
    with pytest.raises(tq.UnimplementedError, match="follows one of an unknown kind"):
        tq.load(path, names="good")


@pytest.mark.parametrize("is_zip", [True, False])
def test_values_that_cannot_be_built_leave_their_neighbours(tmp_path, is_zip):
    torch = need_module("torch")
    good = deep = torch.from_numpy(GOOD)
    for _ in range(120):
        deep = [deep]
    state = {"good": good, "deep": deep, "huge": 1 << 5000, "loop": [good]}
    state["loop"].append(state["loop"])
    state["self"] = state
    torch.save(state, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    loaded = load_with_one_warning(tmp_path / "a.pt", "'huge', 'loop/1', 'self'")
    assert_all_same({0: loaded["good"], 1: loaded["loop"][0]}, {0: GOOD, 1: GOOD})
    odd = loaded["huge"], loaded["loop"][1], loaded["self"]
    assert [it.type_name for it in odd] == ["builtins.int", "builtins.list", "builtins.dict"]
    with pytest.warns(UserWarning, match="1 tensor is inside"):
        assert len(tq.load(tmp_path / "a.pt", names="deep/*")) == 1


@pytest.mark.parametrize("odd", [b"}]Ns", pushed("elsewhere") + b"Q"])
def test_odd_keys_and_references_become_placeholders(tmp_path, odd):
    state = load_with_one_warning(written(tmp_path / "a.pt", beside_good(odd)), "placeholders")
    assert_same(state["good"], GOOD)


@pytest.mark.parametrize("folder", ["", "a/", "outer/a/"])
def test_an_archive_zipped_again_with_a_padded_storage_is_read(tmp_path, folder):
    torch = need_module("torch")
    torch.save({"good": torch.from_numpy(GOOD)}, tmp_path / "a.pt")
    members = {folder + name[2:]: data for name, data in unzipped(tmp_path / "a.pt").items()}
    members[folder + "data/0"] += bytes(4)
    path = written(tmp_path / "b.pt", zipped(members) + b"trailing")
    assert_all_same(load_with_one_warning(path, "spare bytes"), {"good": GOOD})
