"""Files of format version 1, as first released. They are never regenerated."""

import json
import math
from collections import Counter, OrderedDict
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from xxhash import xxh3_64_hexdigest

import tensorquay as tq
from tests.support.requirements import need_module
from tests.support.states import assert_same, split_safetensors

GOLDEN = Path(__file__).parent.parent / "golden" / "v1"


def golden_state():
    embed = np.arange(12, dtype="float32").reshape(3, 4)
    model = OrderedDict(embed=embed, head=embed, half=np.array([1.5, -2], ml_dtypes.bfloat16))
    model._metadata = OrderedDict({"": {"version": 1}})
    return {
        "model": model,
        "arrays": (np.array(True), np.ones((0, 2), "int16"), np.array([3], "uint64")),
        "counts": Counter({7: 1, "é": 2}),
        "values": [None, True, -3, 2**100, 0.1, math.inf, math.nan, "text", b"\0\xff", np.int8(-1)],
    }


@pytest.mark.parametrize("name", ["state.safetensors", "state", "state.npz", "tensorflow/state"])
def test_a_state_opens_whole(name):
    state = tq.load(GOLDEN / name, verify=True)
    assert_same(state, golden_state())
    assert state["model"]["head"] is state["model"]["embed"]
    with tq.open_checkpoint(GOLDEN / name) as checkpoint:
        assert checkpoint.metadata["note"] == "golden"


def test_a_tensor_of_several_chunks_opens_and_slices():
    with tq.open_checkpoint(GOLDEN / "flat.safetensors", verify=True) as checkpoint:
        assert_same(checkpoint["ramp"].read(), np.arange(270_000).astype("uint8"))
        assert checkpoint["ramp"][-1] == 269_999 % 256


def test_each_kind_of_tensor_comes_back():
    torch, jax = need_module("torch"), need_module("jax")
    *tensors, array = tq.load(GOLDEN / "kinds.safetensors", verify=True)
    parameters = [torch.nn.Parameter(torch.ones(1), requires_grad=g) for g in (True, False)]
    assert_same(tensors, [torch.ones(1), *parameters])
    assert isinstance(array, jax.Array)
    assert_same(tq.load(GOLDEN / "flat-torch.safetensors"), {"w": torch.ones(1)})


def test_what_is_written_today_follows_the_specification(tmp_path):
    """Checked as the docs say, without our reader."""
    state = {"small": np.ones(3, "int8"), "large": np.arange(40_000)}
    stored = state["large"].tobytes()
    chunks = stored[: 1 << 18], stored[1 << 18 :], state["small"].tobytes()
    checksums = "".join(map(xxh3_64_hexdigest, chunks))

    tq.save(tmp_path / "a.safetensors", state)
    content = (tmp_path / "a.safetensors").read_bytes()
    header, data = split_safetensors(content)
    start, signed = b'{"__metadata__":{"tensorquay.header_checksum":"', content[8 : -len(data)]
    assert signed.startswith(start + xxh3_64_hexdigest(signed[len(start) + 16 :]).encode())
    assert header["__metadata__"]["tensorquay.checksums"] == checksums

    tq.save(tmp_path / "b", state)
    index = json.loads((tmp_path / "b" / "model.safetensors.index.json").read_text())
    claimed = index["metadata"].pop("tensorquay.index_checksum")
    canonical = json.dumps(index, sort_keys=True, separators=(",", ":"))
    assert claimed == xxh3_64_hexdigest(canonical.encode())
    [record] = index["metadata"]["tensorquay.shards"]
    shard = (tmp_path / "b" / record["file"]).read_bytes()
    assert record["header_checksum"] == xxh3_64_hexdigest(shard[8 : -len(data)])
    assert (record["chunk_size"], record["checksums"]) == (1 << 18, checksums)
