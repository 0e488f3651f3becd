"""Builds and compares states and safetensors files."""

import json
import struct

import numpy as np

from tensorquay.tensor_io._model import dtypes, stand_ins


def real_dtypes(table=dtypes.BY_SAFETENSORS_NAME):
    return {key: stand_ins.real_dtype(dtype) for key, dtype in table.items()}


def random_array(shape, dtype, seed=0):
    """Any bit pattern, NaNs included."""
    dtype, generator = np.dtype(dtype), np.random.default_rng(seed)
    count = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
    raw = generator.integers(0, 2 if dtype.kind == "b" else 256, count, dtype=np.uint8)
    return raw.view(dtype).reshape(shape)


def assert_same(actual, expected, path="state"):
    """Equal in type, order and every bit."""
    assert type(actual) is type(expected), path
    if isinstance(expected, dict):
        assert [(type(k), k) for k in actual] == [(type(k), k) for k in expected], path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}[{key!r}]")
        assert_same(getattr(actual, "_metadata", None), getattr(expected, "_metadata", None), path)
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for at, (left, right) in enumerate(zip(actual, expected, strict=True)):
            assert_same(left, right, f"{path}[{at}]")
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        assert actual.tobytes() == expected.tobytes(), path
    elif isinstance(expected, float):
        assert struct.pack("d", actual) == struct.pack("d", expected), path
    elif type(expected).__module__.startswith("torch"):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        assert actual.requires_grad == expected.requires_grad, path
        assert torch_bytes(actual) == torch_bytes(expected), path
    else:
        assert actual == expected, path


def torch_bytes(tensor):
    import torch

    flat = tensor.detach().resolve_conj().reshape(-1).clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().tobytes()


def safetensors_bytes(header, data=b""):
    """A file with any header at all: a dict, or its text."""
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return len(text).to_bytes(8, "little") + text + data


def split_safetensors(content):
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def flip_byte(path, position, mask=0x01):
    content = bytearray(path.read_bytes())
    content[position] ^= mask
    path.write_bytes(content)
