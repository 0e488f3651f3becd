import pickle
import sys
import tracemalloc

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.tensor_io._formats import dequantize
from tensorquay.tensor_io._formats.gguf import _QUANTIZED
from tests.support.requirements import need_module
from tests.tensor_io.formats import crafting
from tests.tensor_io.formats.crafting import SAMPLES, written
from tests.tensor_io.formats.values import assert_same

Q8_0 = 8


def quantized(path, shape, kind=Q8_0):
    """Writes random blocks as `w` beside a plain tensor, and gives the blocks."""
    _, elements, nbytes = _QUANTIZED[kind]
    stored = (*shape[:-1], shape[-1] // elements * nbytes)
    blocks = np.random.default_rng(0).integers(0, 60, stored, np.uint8)
    records = [("plain", (16,), 1, 0), ("w", shape, kind, 32)]
    written(path, crafting.gguf(records, data=np.ones(16, "f2").tobytes() + blocks.tobytes()))
    return blocks


def expected(blocks, kind=Q8_0):
    gguf = need_module("gguf")
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType(kind))


@pytest.mark.parametrize("kind", _QUANTIZED)
def test_every_type_equals_the_packages_values_or_blocks_only_itself(tmp_path, kind):
    blocks = quantized(path := tmp_path / "a.gguf", (3, 512), kind)
    try:
        values = expected(blocks, kind)
    except (NotImplementedError, ValueError):
        with pytest.raises(tq.UnimplementedError, match=f"not decode {_QUANTIZED[kind][0]}"):
            tq.load(path, dequantize=True)
    else:
        loaded = tq.load(path, dequantize=True)["w"]
        assert (loaded.shape, loaded.tobytes()) == ((3, 512), values.tobytes())
    assert tq.load(path, names="plain", dequantize=True)["plain"].dtype == np.float16


@pytest.mark.parametrize("shape", [(600_000 * 2,), (700, 1024), (2, 300, 1024), (2, 400_000)])
def test_large_tensors_are_sliced_cast_and_filled(tmp_path, shape):
    values = expected(quantized(path := tmp_path / "a.gguf", shape))
    with tq.open_checkpoint(path, dequantize=True) as checkpoint:
        handle = checkpoint["w"]
        assert (handle.shape, handle.dtype) == (shape, np.float32)
        for key in (np.s_[1::3], np.s_[..., 5:-7], np.s_[[1, 0, -1]]):
            assert np.array_equal(handle[key], values[key])
        assert np.array_equal(pickle.loads(pickle.dumps(handle))[-1], values[-1])
    options = {"names": "w", "dequantize": True}
    assert np.array_equal(tq.load(path, dtype="float16", **options)["w"], values.astype("f2"))
    assert np.array_equal(tq.load(path, mmap=True, **options)["w"], values)
    target = {"w": np.zeros(shape, "f4")}
    assert np.array_equal(tq.load(path, like=target, **options)["w"], values)
    tq.load(path, into=target, **options)
    assert np.array_equal(target["w"], values)


def test_a_tensor_is_saved_from_its_handle_without_holding_all_of_it(tmp_path):
    values = expected(quantized(path := tmp_path / "a.gguf", (4096, 4096)))
    with tq.open_checkpoint(path, dequantize=True) as checkpoint:
        tracemalloc.start()
        try:
            tq.save(tmp_path / "a.npy", checkpoint["w"])
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < values.nbytes * 3 // 4
    assert np.array_equal(np.load(tmp_path / "a.npy"), values)


def test_an_empty_tensor_has_its_logical_shape(tmp_path):
    need_module("gguf")
    quantized(path := tmp_path / "a.gguf", (0, 64))
    assert tq.load(path, dequantize=True)["w"].shape == (0, 64)


def test_big_endian_blocks_are_refused(tmp_path):
    gguf = need_module("gguf")
    writer = gguf.GGUFWriter(path := tmp_path / "a.gguf", "test", endianess=gguf.GGUFEndian.BIG)
    writer.add_tensor("w", np.ones((1, 34), "u1"), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert_same(tq.load(path)["w"], np.ones((1, 34), "u1"))
    with pytest.raises(tq.UnimplementedError, match="little-endian"):
        tq.load(path, dequantize=True)


def test_other_packed_types_are_refused():
    with pytest.raises(tq.UnimplementedError, match="F4 is none of GGUF's types"):
        tq.load(SAMPLES / "torch/rare-dtypes.pt", dequantize=True)


def test_a_missing_package_is_named_only_when_it_is_needed(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    dequantize._block_size.cache_clear()
    quantized(path := tmp_path / "a.gguf", (1, 32))
    with pytest.raises(tq.FailedPreconditionError, match=r"tensorquay\[gguf\]"):
        tq.load(path, dequantize=True)
    run = tq.CheckpointManager(tmp_path / "run")
    run.save(1, {"step": 1})
    assert run.load(dequantize=True) == {"step": 1}
    with pytest.raises(tq.InvalidArgumentError, match="True or False"):
        tq.load(path, dequantize="float16")
