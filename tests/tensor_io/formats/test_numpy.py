import io
import struct
import tracemalloc
import zipfile
from collections import OrderedDict

import numpy as np
import pytest

import tensorquay as tq
from tests.tensor_io.formats import values as v
from tests.tensor_io.formats.crafting import SAMPLES, flip, npy, written, zipped
from tests.tensor_io.formats.values import assert_all_same, assert_same, counting, values


def header(descr="'<f4'", shape="(2,)"):
    return f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}"


@pytest.mark.parametrize("name", ["stored.npz", "compressed.npz"])
def test_reads_what_numpy_reads_in_native_order(samples, name):
    path = samples("numpy") / name
    with np.load(path) as archive:
        expected = {key: a.astype(a.dtype.newbyteorder("=")) for key, a in archive.items()}
    expected["saved_bfloat16"] = values("bfloat16")
    loaded = tq.load(path, verify=True)
    assert list(loaded) == list(expected)
    assert_all_same(loaded, expected)
    for dtype in v.NUMPY:
        assert_same(loaded[dtype], values(dtype))


@pytest.mark.parametrize("name", ["stored.npz", "compressed.npz"])
def test_slices_fortran_and_big_endian_members(name):
    with tq.open_checkpoint(SAMPLES / "numpy" / name) as checkpoint:
        assert checkpoint.format == "npz"
        assert_same(checkpoint["fortran"][1, ::2, 1:], counting(2, 3, 4)[1, ::2, 1:])
        assert_same(checkpoint["big_endian"][1:, -1], counting(3, 4)[1:, -1])


def test_npy_loads_as_a_bare_array(samples):
    assert_same(tq.load(samples("numpy") / "array.npy"), counting(3, 4).astype("c8"))


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_reads_every_npy_version(tmp_path, version):
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array(file, counting(2, 3), version)
    assert_same(tq.load(tmp_path / "a.npy"), counting(2, 3))


def test_reads_python_2_shapes(tmp_path):
    path = written(tmp_path / "a.npy", npy(header(shape="(2L, 3L)"), counting(6).tobytes()))
    assert_same(tq.load(path), counting(2, 3))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_reads_headers_that_outgrow_the_first_fetch(tmp_path, save):
    names = [values("uint8", (8,), seed).tobytes().hex() for seed in range(600)]
    array = np.ones(2, [(name, "u1") for name in names])
    save(tmp_path / "a.npz", wide=array, narrow=counting(2))
    assert_all_same(tq.load(tmp_path / "a.npz"), {"wide": array, "narrow": counting(2)})


@pytest.mark.parametrize("state", [counting(2, 3).T, {"w": counting(2, 3).T}])
def test_numpy_reads_our_npy(tmp_path, state):
    tq.save(tmp_path / "a.npy", state)
    assert_same(np.load(tmp_path / "a.npy"), counting(2, 3).T)
    assert_same(tq.load(tmp_path / "a.npy"), counting(2, 3).T)


def test_numpy_reads_our_npz_and_sees_only_the_arrays(tmp_path):
    arrays = {name: values(name) for name in v.PLAIN}
    arrays |= {"层/0": counting(2, 3).T, "empty": counting(0, 2), "scalar": np.array(2.5)}
    tq.save(tmp_path / "a.npz", arrays, metadata={"note": "é"})
    with np.load(tmp_path / "a.npz") as archive:
        assert_all_same(archive, arrays)
    assert zipfile.ZipFile(tmp_path / "a.npz").testzip() is None
    with tq.open_checkpoint(tmp_path / "a.npz", verify=True) as checkpoint:
        assert (checkpoint.metadata, list(checkpoint)) == ({"note": "é"}, list(arrays))
    mapped = tq.load(tmp_path / "a.npz", mmap=True)
    assert_all_same(mapped, arrays)
    assert mapped["complex128"].ctypes.data % 64 == 0


@pytest.mark.parametrize("dtype", ["bfloat16", *v.FLOAT8])
def test_extended_dtypes_come_back_and_numpy_sees_their_bytes(tmp_path, dtype):
    tq.save(tmp_path / "a.npz", {"w": values(dtype)})
    tq.save(tmp_path / "a.npy", values(dtype))
    assert_same(tq.load(tmp_path / "a.npz")["w"], values(dtype))
    assert_same(tq.load(tmp_path / "a.npy"), values(dtype))
    assert np.load(tmp_path / "a.npy").tobytes() == values(dtype).tobytes()


@pytest.mark.parametrize("note", ["short", "long " * 20_000])
def test_npz_keeps_trees_ties_and_metadata(tmp_path, note):
    weight = counting(2)
    tq.save(
        tmp_path / "a.npz", {"m": OrderedDict(a=weight, b=weight), 1: (2,)}, metadata={"n": note}
    )
    state = tq.load(tmp_path / "a.npz")
    assert (type(state["m"]), state[1]) == (OrderedDict, (2,))
    assert_all_same(state["m"], {"a": weight, "b": weight})
    with tq.open_checkpoint(tmp_path / "a.npz") as checkpoint:
        assert (checkpoint.metadata, list(checkpoint)) == ({"n": note}, ["m/a", "m/b"])
    assert_same(np.load(tmp_path / "a.npz")["m/a"], weight)
    flip(tmp_path / "a.npz", note[:5].encode())
    with pytest.raises(tq.DataLossError, match="CRC32"):
        tq.open_checkpoint(tmp_path / "a.npz")


def test_an_empty_npz_is_an_empty_dict(tmp_path):
    tq.save(tmp_path / "a.npz", {})
    assert tq.load(tmp_path / "a.npz") == dict(np.load(tmp_path / "a.npz")) == {}


@pytest.mark.parametrize(
    ("name", "state", "metadata"),
    [
        ("a.npy", {"a": counting(1), "b": counting(2)}, None),
        ("a.npy", {"a": counting(1), "step": 3}, None),
        ("a.npy", counting(1), {"note": "x"}),
        ("a.npy", {}, None),
        ("a.npz", {"a\0b": counting(1)}, None),
        ("a.npz", {"a" * 70_000: counting(1)}, None),
        ("a.npz", {"a": v.STRINGS}, None),
    ],
)
def test_what_cannot_be_held_is_refused_before_writing(tmp_path, name, state, metadata):
    with pytest.raises(tq.InvalidArgumentError):
        tq.save(tmp_path / name, state, metadata=metadata)
    assert not list(tmp_path.iterdir())


def test_a_failed_npz_write_keeps_its_own_error_and_the_old_file(tmp_path, monkeypatch):
    tq.save(tmp_path / "a.npz", {"w": counting(2)})
    append = tq.WritableFile.append

    def append_until_full(file, data):
        if file.tell() > 100:
            file.abort()
            raise tq.ResourceExhaustedError("full")
        append(file, data)

    monkeypatch.setattr(tq.WritableFile, "append", append_until_full)
    with pytest.raises(tq.ResourceExhaustedError):
        tq.save(tmp_path / "a.npz", {"w": counting(200)})
    assert_same(tq.load(tmp_path / "a.npz")["w"], counting(2))


@pytest.mark.parametrize("part", [counting(50).tobytes()[40:], b"<f4"])
def test_a_flipped_bit_in_a_member_or_its_header_is_caught(tmp_path, part):
    np.savez(tmp_path / "a.npz", w=counting(50))
    flip(tmp_path / "a.npz", part)
    with pytest.raises(tq.DataLossError, match="checksum"):
        tq.load(tmp_path / "a.npz")
    assert tq.load(tmp_path / "a.npz", verify=False)["w"].shape == (50,)


def test_object_arrays_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}], object))
    np.savez(tmp_path / "a.npz", w=np.zeros(1, [("field", object)]))
    for name in ("a.npy", "a.npz"):
        with pytest.raises(tq.InvalidArgumentError, match="object array"):
            tq.load(tmp_path / name)


def test_other_members_are_left_out_with_a_warning(tmp_path):
    members = {"w.npy": npy(header(), bytes(8)), "README": b"x", "__MACOSX/._w.npy": b"", "d/": b""}
    with pytest.warns(UserWarning, match=r"not arrays: 'README'$"):
        assert list(tq.load(written(tmp_path / "a.npz", zipped(members)))) == ["w"]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (header(shape="(3,)"), tq.DataLossError),
        (header(shape="(-1,)"), tq.DataLossError),
        (header(shape=f"({2**40}, {2**40})"), tq.DataLossError),
        (header("'S1000000000'", f"(0, {2**50})"), tq.DataLossError),
        (header(shape="(" * 5000), tq.DataLossError),
        (header(shape="-" * 20_000 + "1"), tq.DataLossError),
        (header("__import__('os')"), tq.DataLossError),
        (header() + " # dtype: bfloat16", tq.DataLossError),
        (header(shape=str((1,) * 65)), tq.InvalidArgumentError),
        (header("'|V0'"), tq.UnimplementedError),
    ],
    ids=range(10),
)
def test_hostile_headers_are_typed_errors(tmp_path, text, error):
    with pytest.raises(error):
        tq.open_checkpoint(written(tmp_path / "a.npy", npy(text, bytes(8))))


def declaring(archive, size):
    """The archive, with its only member's inflated size changed in the directory."""
    at = archive.rindex(b"PK\x01\x02") + 24
    return archive[:at] + struct.pack("<I", size) + archive[at + 4 :]


def test_a_member_that_inflates_past_its_size_is_stopped_early(tmp_path):
    member = npy(header(), bytes(8))
    bomb = zipped({"w.npy": member + bytes(50 << 20)}, zipfile.ZIP_DEFLATED)
    with tq.open_checkpoint(written(tmp_path / "a.npz", declaring(bomb, len(member)))) as opened:
        tracemalloc.start()
        with pytest.raises(tq.DataLossError, match="inflates to more"):
            opened["w"].read()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 8 << 20


def test_a_size_that_deflate_cannot_reach_is_refused_unread(tmp_path):
    member = npy(header(shape="(1000000000,)"))
    archive = declaring(zipped({"w.npy": member}, zipfile.ZIP_DEFLATED), len(member) + 4 * 10**9)
    with pytest.raises(tq.DataLossError, match="cannot hold"):
        tq.open_checkpoint(written(tmp_path / "a.npz", archive))


def test_honest_zeros_are_no_bomb(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", w=np.zeros(20 << 20, "u1"))
    assert_same(tq.load(tmp_path / "a.npz")["w"], np.zeros(20 << 20, "u1"))


def test_overlapping_members_are_refused(tmp_path):
    archive = bytearray(zipped(dict.fromkeys(["a.npy", "b.npy"], npy(header(), bytes(8)))))
    struct.pack_into("<I", archive, archive.rindex(b"PK\x01\x02") + 42, 0)
    with pytest.raises(tq.DataLossError, match="overlaps"):
        tq.open_checkpoint(written(tmp_path / "a.npz", archive))


def test_other_compression_methods_are_named(tmp_path):
    archive = zipped({"w.npy": npy(header(), bytes(8))}, zipfile.ZIP_BZIP2)
    with pytest.raises(tq.UnimplementedError, match="method 12"):
        tq.open_checkpoint(written(tmp_path / "a.npz", archive))


def test_too_many_members_are_refused_before_the_directory_is_read(tmp_path):
    count, stream = 600_000, io.BytesIO()
    stream.write(b"PK\x03\x04".ljust(46 * count, b"\0"))
    stream.write(struct.pack("<4s28xQQQ", b"PK\x06\x06", count, 46 * count, 0))
    stream.write(struct.pack("<4s4xQ4x4s18x", b"PK\x06\x07", 46 * count, b"PK\x05\x06"))
    with pytest.raises(tq.InvalidArgumentError, match="number of tensors"):
        tq.open_checkpoint(written(tmp_path / "a.npz", stream.getvalue()))


def test_an_npy_file_of_swapped_records_does_not_pass_for_checksummed(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(2, [("a", ">i4"), ("b", "<i4")]))
    with pytest.raises(tq.FailedPreconditionError, match="no checksum"):
        tq.load(tmp_path / "a.npy", verify=True)
