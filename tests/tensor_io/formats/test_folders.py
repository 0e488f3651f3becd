"""Which file of a folder is opened, and indexes as editors and other tools save them."""

import json
import shutil

import pytest

import tensorquay as tq
from tests.tensor_io.formats.crafting import SAMPLES
from tests.tensor_io.formats.values import assert_all_same, counting

WEIGHTS = {"w": counting(4, 6)}
INDEX = json.dumps({"metadata": {"note": "é"}, "weight_map": {"w": "part.bin"}}, indent=2)


def put(folder, *names):
    for name in names:
        shutil.copy(SAMPLES / "torch/no-crc.pt", folder / name)


@pytest.mark.parametrize("name", ["adapter_model.bin", "diffusion_pytorch_model.bin"])
def test_a_model_under_its_librarys_own_name_is_found(tmp_path, name):
    put(tmp_path, name, "training_args.bin", "optimizer.pt")
    assert_all_same(tq.load(tmp_path), WEIGHTS)


def test_an_index_under_its_librarys_own_name_is_found(tmp_path):
    put(tmp_path, "part.bin")
    (tmp_path / "diffusion_pytorch_model.bin.index.json").write_text(INDEX)
    assert_all_same(tq.load(tmp_path), WEIGHTS)


def test_other_files_are_suggested_and_never_taken_for_the_weights(tmp_path):
    put(tmp_path, "optimizer.pt")
    with pytest.raises(tq.NotFoundError, match=r"name it: 'optimizer\.pt'"):
        tq.load(tmp_path)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_an_index_that_was_saved_on_windows_is_read(tmp_path, encoding):
    put(tmp_path, "part.bin")
    (tmp_path / "pytorch_model.bin.index.json").write_text(f"\n{INDEX}\n", encoding, newline="\r\n")
    assert_all_same(tq.load(tmp_path), WEIGHTS)


@pytest.mark.parametrize("text", [f"// edited\n{INDEX}", '```json\n{"weight_map": {}}\n```'])
def test_an_index_that_is_not_json_says_where(tmp_path, text):
    (tmp_path / "model.safetensors.index.json").write_text(text)
    with pytest.raises(tq.DataLossError, match=r"not valid JSON.*line 1 column 1"):
        tq.load(tmp_path)


def test_a_variant_of_the_weights_goes_before_flaxs_file(tmp_path):
    tq.save(tmp_path / "diffusion_pytorch_model.fp16.bin", {"a": counting(3)})
    shutil.copy(SAMPLES / "flax/flax_model.msgpack", tmp_path / "diffusion_flax_model.msgpack")
    assert list(tq.load(tmp_path)) == ["a"]
