import gzip
import pickle
import tarfile

import pytest

import tensorquay as tq
from tests.tensor_io.formats.crafting import SAMPLES, written, zipped

FILES = {
    "HDF5": ("weights.h5", b"\x89HDF\r\n\x1a\n" + bytes(50)),
    "ONNX": ("model.onnx", b"\x08\x08\x12\x07pytorch\x1a\x052.1.0"),
    "OCDBT": ("manifest.ocdbt", b"\x0c\xdb\x3a\x2a" + bytes(50)),
    "TensorFlow Lite": ("model.tflite", b"\x1c\0\0\0TFL3" + bytes(50)),
    "TensorFlow frozen graph": ("graph.pb", b"\x0a\x20\x0a\x01x\x12\x0bPlaceholder"),
    "GGML": ("model.bin", b"tjgg\3\0\0\0"),
    "plain pickle": ("model.pkl", pickle.dumps({"w": 1})),
    "gzip": ("model.pt.gz", gzip.compress(b"x")),
    "tar": ("model.nemo", tarfile.TarInfo("model.ckpt").tobuf()),
    "Keras (HDF5)": ("model.keras", zipped({"config.json": "{}", "model.weights.h5": ""})),
}


@pytest.mark.parametrize("expected", FILES)
def test_a_file_in_a_format_that_is_not_read_is_named(tmp_path, expected):
    name, data = FILES[expected]
    with pytest.raises(tq.UnimplementedError) as caught:
        tq.load(written(tmp_path / name, data))
    assert f"in the {expected} format" in str(caught.value)


@pytest.mark.parametrize(
    ("marker", "expected"),
    [
        ("manifest.ocdbt", "OCDBT"),
        ("tf_model.h5", "HDF5"),
    ],
)
def test_a_folder_in_a_format_that_is_not_read_is_named(tmp_path, marker, expected):
    (tmp_path / marker).parent.mkdir(exist_ok=True)
    (tmp_path / marker).touch()
    with pytest.raises(tq.UnimplementedError, match=expected):
        tq.load(tmp_path)


def test_a_zip_of_something_else_says_so(tmp_path):
    with pytest.raises(tq.InvalidArgumentError, match="unpack it"):
        tq.load(written(tmp_path / "a.zip", zipped({"model.safetensors": ""})))


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ("torch/views.pt", "pytorch"),
        ("torch/views-legacy.pt", "pytorch"),
        ("numpy/stored.npz", "npz"),
        ("numpy/array.npy", "npy"),
        ("gguf/big.gguf", "gguf"),
    ],
)
def test_the_content_decides_the_format_not_the_name(tmp_path, sample, expected):
    path = written(tmp_path / "model.safetensors", (SAMPLES / sample).read_bytes())
    with tq.open_checkpoint(path) as checkpoint:
        assert checkpoint.format == expected
