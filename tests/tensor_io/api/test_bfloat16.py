"""bfloat16 and float8 have stand-ins inside, which no caller may notice."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import tensorquay as tq
from tests.support.states import assert_same

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
EVERY = np.arange(1 << 16, dtype="u2")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("stored", "wanted"),
    [
        *((BFLOAT16, wanted) for wanted in ("float16", "float32", "float64")),
        *((stored, BFLOAT16) for stored in ("float16", "float32")),
    ],
)
def test_casts_round_as_those_of_ml_dtypes(stored, wanted):
    lower = np.array([[0], [1], [0x7FFF], [0x8000], [0x8001], [0xFFFF]], "u4")
    values = (EVERY.astype("u4") << 16 | lower if stored == "float32" else EVERY).view(stored)
    tq.save("memory://x.safetensors", {"x": values})
    found, expected = tq.load("memory://x.safetensors", dtype=wanted)["x"], values.astype(wanted)
    assert (found.dtype, found.tobytes()) == (expected.dtype, expected.tobytes())


@pytest.mark.parametrize("dtype", [BFLOAT16, np.dtype(ml_dtypes.float8_e5m2)])
def test_every_way_to_numpy_gives_the_real_type(tmp_path, dtype):
    values, url = np.arange(6).reshape(2, 3).astype(dtype), tmp_path / "x.safetensors"
    tq.save(url, {"x": values})
    with tq.open_checkpoint(url) as checkpoint:
        handle = pickle.loads(pickle.dumps(checkpoint["x"]))
        assert (handle.dtype, repr(handle)) == (dtype, f"<TensorHandle 'x' {dtype} (2, 3)>")
        owners = [tq.load(url)["x"], handle.read(), handle[:], np.asarray(handle)]
        assert all(array.flags.owndata for array in owners)
        for array in (*owners, handle[[0, 1]], tq.load(url, mmap=True)["x"]):
            assert_same(array, values)
        assert_same(handle[1, 2], values[1, 2])
    assert_same(tq.load(url, into={"x": np.zeros_like(values)})["x"], values)
    assert_same(tq.load(url, like={"x": np.zeros((2, 3), "f4")})["x"], values.astype("f4"))


def test_messages_name_the_real_type():
    tq.save(url := "memory://x.safetensors", {"x": np.array([1e5], BFLOAT16)})
    with pytest.raises(tq.InvalidArgumentError, match=r"uint16 \(1,\), .* one bfloat16 \(1,\)"):
        tq.load(url, into={"x": np.zeros(1, "u2")})
    with pytest.warns(RuntimeWarning, match="overflow float8_e4m3fn, so"):
        tq.load(url, dtype="float8_e4m3fn")
