"""A checkpoint of three ranks in format version 1, as first released. It is never regenerated."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from xxhash import xxh3_64_hexdigest

import tensorquay as tq
from tests.support.states import assert_same, split_safetensors
from tests.tensor_io.ranks.threads import INDEX, run, shard_of

GOLDEN = Path(__file__).parents[2] / "golden" / "v1" / "ranks"
ROWS = np.arange(7 * 400, dtype=np.float32).reshape(7, 400)  # Most of its pieces have two chunks.
COLUMNS = np.arange(8).reshape(2, 4).astype(ml_dtypes.bfloat16)


def shared_state(split=lambda whole, axis: whole):
    rows = split(ROWS, 0)
    model = {"rows": rows, "tied": rows, "columns": split(COLUMNS, 1)}
    return {"model": model, "scalar": np.array(True), "empty": np.ones((0, 2), "int16"), "step": 9}


def own_state(rank):
    return {"generator": np.full(rank + 1, rank, np.uint8), "seen": 2**64 + rank}


def test_one_process_loads_it_whole():
    state = tq.load(GOLDEN, verify=True)
    assert_same(state.pop("own").values, tuple(map(own_state, range(3))))
    assert_same(state, shared_state())
    assert state["model"]["tied"] is state["model"]["rows"]
    with tq.open_checkpoint(GOLDEN) as checkpoint:
        checkpoint.verify()
        assert checkpoint.metadata["note"] == "golden"


def test_three_ranks_get_their_own_parts():
    def restore(c):
        into = shared_state(lambda whole, axis: shard_of(np.zeros_like(whole), c, 1 - axis))
        assert_same(tq.load(GOLDEN, into=into, coordinator=c)["own"].value, own_state(c.rank))
        assert_same(into["model"]["rows"].piece, shard_of(ROWS, c, 1).piece)
        assert_same(into["model"]["columns"].piece, shard_of(COLUMNS, c, 0).piece)

    run(3, restore)


def test_it_is_what_the_specification_says():
    index = json.loads((GOLDEN / INDEX).read_text())
    checksum = index["metadata"].pop("tensorquay.index_checksum")
    canonical = json.dumps(index, sort_keys=True, separators=(",", ":"))
    assert xxh3_64_hexdigest(canonical.encode()) == checksum

    rows = np.zeros_like(ROWS)
    for number, shard in enumerate(index["metadata"]["tensorquay.shards"]):
        attempt, step = index["metadata"]["tensorquay.attempt"], shard["chunk_size"]
        assert shard["file"] == f"model-{attempt}-{number:05}-00001.safetensors"
        content = (GOLDEN / shard["file"]).read_bytes()
        header, data = split_safetensors(content)
        position, digests = len(content) - len(data), ""
        assert xxh3_64_hexdigest(content[8:position]) == shard["header_checksum"]
        pieces = [
            (offset, 0 not in shape, name, start, shape)
            for name, tensor in index["tensors"].items()
            for at, offset, start, shape in tensor["pieces"]
            if at == number
        ]
        for offset, _, name, start, shape in sorted(pieces):
            fields = header[f"{name}@{','.join(map(str, start))}"]
            assert (fields["dtype"], fields["shape"]) == (index["tensors"][name]["dtype"], shape)
            assert offset == position
            position += len(values := data[slice(*fields["data_offsets"])])
            for at in range(0, len(values), step):
                digests += xxh3_64_hexdigest(values[at : at + step])
            if name == "model/rows":
                rows[start[0] : start[0] + shape[0]].flat = np.frombuffer(values, "<f4")
        assert (position, digests) == (shard["size"], shard["checksums"])
    assert_same(rows, ROWS)
