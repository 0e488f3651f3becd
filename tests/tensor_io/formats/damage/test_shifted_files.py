"""Damage that looks like a harmless slip does not give other values than were saved."""

import io
import warnings
import zipfile

import numpy as np
import pytest

import tensorquay as tq
from tests.support.requirements import need_module
from tests.tensor_io.formats.crafting import gguf, unzipped, written, zipped

VALUES = np.random.default_rng(0).integers(-128, 128, 6000, "int8")


def content(kind, values=VALUES):
    stream = io.BytesIO()
    if kind == "safetensors":
        return need_module("safetensors.numpy").save({"w": values})
    if kind == "gguf":
        return gguf([("w", values.shape, 24, 0)], data=values.tobytes() + bytes(-len(values) % 32))
    if kind == "npy":
        np.save(stream, values)
    elif kind == "npz":
        np.savez(stream, w=values)
    else:
        torch = need_module("torch")
        torch.save({"w": torch.tensor(values)}, stream, _use_new_zipfile_serialization=kind == "pt")
    return stream.getvalue()


@pytest.mark.parametrize("kind", ["safetensors", "gguf", "npy", "legacy", "npz", "pt"])
def test_a_download_that_was_resumed_from_its_start_is_refused(tmp_path, kind):
    whole = content(kind)
    with pytest.raises(tq.DataLossError, match=r"starts again at byte 3,000|3,000 bytes come"):
        tq.open_checkpoint(written(tmp_path / "m", whole[:3000] + whole))


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
@pytest.mark.parametrize("lost", [1, 100, 2048, 2049, 2060])
def test_bytes_lost_in_the_middle_do_not_shift_the_tensors_that_still_fit(tmp_path, kind, lost):
    parts = dict(zip("abc", np.split(np.resize(VALUES, 3 * 2048), 3), strict=True))
    if kind == "safetensors":
        whole = need_module("safetensors.numpy").save(parts)
    else:
        records = [(name, (2048,), 24, 2048 * i) for i, name in enumerate(parts)]
        whole = gguf(records, data=b"".join(parts.values()))
    path = written(tmp_path / "m", whole[:-6000] + whole[-6000 + lost :])
    with pytest.raises(tq.DataLossError, match="truncated"):
        tq.load(path, names="a")


@pytest.mark.parametrize("kind", ["safetensors", "gguf", "npy"])
def test_a_transfer_in_text_mode_is_refused(tmp_path, kind):
    damaged = content(kind, np.tile(VALUES, 4)).replace(b"\n", b"\r\n")
    with pytest.raises(tq.DataLossError, match="text mode"):
        tq.open_checkpoint(written(tmp_path / "m", damaged))


@pytest.mark.parametrize("kind", ["safetensors", "gguf", "npy", "legacy"])
@pytest.mark.parametrize("is_doubled", [False, True])
def test_bytes_after_intact_tensors_are_a_warning(tmp_path, kind, is_doubled):
    whole = content(kind)
    path = written(tmp_path / "m", whole + (whole if is_doubled else b"some words\r\n" * 9))
    with pytest.warns(UserWarning, match="bytes"):
        (loaded,) = tq.load(path, names="*").values()
    assert np.array_equal(loaded, VALUES)


@pytest.mark.parametrize("kind", ["npz", "pt"])
def test_bytes_before_an_archive_are_named(tmp_path, kind):
    for before in (content(kind, VALUES[::-1].copy()), b"#!/bin/sh\n"):
        with pytest.raises(tq.DataLossError, match=f"{len(before):,} bytes come before"):
            tq.open_checkpoint(written(tmp_path / "m", before + content(kind)))


def test_an_archive_whose_offsets_count_what_is_before_it_opens(tmp_path):
    with (tmp_path / "m").open("wb") as file:
        file.write(b"#!/bin/sh\n")
        np.savez(file, w=VALUES)
    assert np.array_equal(tq.load(tmp_path / "m")["w"], VALUES)


@pytest.mark.parametrize(
    ("method", "name"), [(zipfile.ZIP_BZIP2, "bzip2"), (zipfile.ZIP_LZMA, "LZMA")]
)
def test_an_unread_compression_is_named(tmp_path, method, name):
    with pytest.raises(tq.UnimplementedError, match=f"{name}.*repack"):
        tq.load(written(tmp_path / "m", zipped({"w.npy": content("npy")}, method)))


def test_a_torch_archive_with_two_meanings_gives_neither(tmp_path):
    members = unzipped(path := written(tmp_path / "m", content("pt")))
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(path, "a") as archive:
        archive.writestr("archive/data/0", bytes(len(VALUES)))
    with pytest.raises(tq.DataLossError, match="several members"):
        tq.load(path)
    written(path, zipped(members | {f"other-{name}": data for name, data in members.items()}))
    with pytest.raises(tq.InvalidArgumentError, match="several checkpoints"):
        tq.load(path)


def test_a_shape_that_damage_has_emptied_is_refused(tmp_path):
    with pytest.raises(tq.DataLossError, match="more bytes than its shape"):
        tq.load(written(tmp_path / "m", content("npz", VALUES[:2]).replace(b"(2,)", b"(0,)")))


def test_a_damaged_tag_does_not_drop_the_values_in_our_npz(tmp_path):
    tq.save(path := tmp_path / "m.npz", {"w": VALUES, "step": 3})
    written(path, path.read_bytes().replace(b"tensorquay.metadata ", b"tensorquay.metadatA "))
    with pytest.raises(tq.DataLossError, match="metadata"):
        tq.load(path)
