import random

import pytest

import tensorquay as tq
from tests.tensor_io.formats.damage.mutation import make_targets
from tests.tensor_io.formats.values import assert_same

# A changed bit in these can only give an error, or the tensors as they were.
CHECKSUMMED = [
    "dcp-items", "dcp-zstd",
    "zero-partition",
    "npz", "npz-compressed", "torch-zip", "tensorflow-index", "tensorflow-partitions",
    "tensorflow-data", "tensorflow-snappy", "ours-safetensors", "ours-npz", "ours-tensorflow",
    "ours-index", "ours-pt", "orbax-node", "incremental-patch",
]  # fmt: skip
UNPROTECTED = [
    "dcp-metadata", "dcp-safetensors", "pickle-ranks",
    "zero-stage2-optim", "zero-stage2-model", "zero-stage3-optim", "zero-stage3-model",
    "zero-latest",
    "npy", "gguf", "gguf-split", "torch-legacy", "pickle-views", "pickle-nested",
    "pickle-nested-protocol5", "pickle-module", "pickle-parts", "tensorflow-state", "safetensors",
    "gguf-quantized", "index-signed", "index-pieces", "index-pytorch",
    "torch-tar", "pickle-objects", "incremental-index",
    "orbax-step", "orbax-tree", "orbax-zarr2", "orbax-zarr3", "orbax-shard", "orbax-manifest",
    "orbax-node-body", "flax",
]  # fmt: skip
EXTREMES = [b"\0", b"\xff", b"\x7f", b"\x80", b"\xff" * 4, b"\xff" * 8, bytes(8), b"9" * 20, b"-1"]


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    made = make_targets(tmp_path_factory.mktemp("targets"))
    assert sorted(made) == sorted([*CHECKSUMMED, *UNPROTECTED, "tree-nodes"])
    return made


def flipped(data, rng):
    at = rng.randrange(len(data))
    return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]


def mutated(data, rng):
    at, other, extreme = rng.randrange(len(data)), rng.randrange(len(data)), rng.choice(EXTREMES)
    return rng.choice(
        [
            flipped(data, rng),
            flipped(flipped(data, rng), rng),
            data[:at] + rng.randbytes(1) + data[at + 1 :],
            data[:at] + extreme + data[at + len(extreme) :],
            data[:at] + data[other : other + 8] + data[at + 8 :],
            data[:at] + data[at + rng.randrange(1, 9) :],
            data[:at],
        ]
    )


@pytest.mark.parametrize("name", CHECKSUMMED + UNPROTECTED)
def test_a_mutated_file_gives_values_or_a_typed_error(targets, name):
    target, rng = targets[name], random.Random(name)
    assert target.read(target.seed, verify=False)
    count = 50 if name.startswith("dcp-") else 120  # These parse many archives in each read.
    outcomes = [bool(target.read(mutated(target.seed, rng), verify=False)) for _ in range(count)]
    assert not all(outcomes)


def test_a_mutated_tree_gives_values_or_a_typed_error(targets):
    target, rng = targets["tree-nodes"], random.Random(0)
    outcomes = [bool(target.read(mutated(target.seed, rng), verify=None)) for _ in range(300)]
    assert 30 < sum(outcomes) < 270


@pytest.mark.parametrize("name", CHECKSUMMED)
def test_a_flipped_bit_never_gives_wrong_values(targets, name):
    target, rng = targets[name], random.Random(name)
    original = target.read(target.seed, verify=None)
    assert original
    for _ in range(60):
        for key, array in target.read(flipped(target.seed, rng), verify=None).items():
            assert_same(array, original[key])


@pytest.mark.parametrize("name", ["npy", "npz", "torch-zip", "torch-legacy", "tensorflow-index"])
def test_a_file_that_is_cut_short_is_data_loss(targets, name):
    target = targets[name]
    for size in [*range(0, len(target.seed), len(target.seed) // 30), len(target.seed) - 1]:
        target.file.write_bytes(target.seed[:size])
        with pytest.raises(tq.DataLossError):
            tq.open_checkpoint(target.url)
