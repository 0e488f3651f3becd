"""What the seeded mutation tests and the fuzzer share: a target for each parser, and the rule.

The rule is that whatever a file holds, reading it gives values or one of our typed errors.
"""

import json
import pickle
import shutil
import warnings
from argparse import Namespace
from collections import UserDict
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

import cramjam

import tensorquay as tq
from tensorquay.tensor_io._formats.folder.index import encode_index
from tensorquay.tensor_io._formats.tensorflow.protobuf import varint
from tests.support.values import standard_values, user_values
from tests.tensor_io.formats.crafting import (
    SAMPLES,
    compress_index,
    torch_tar,
    torch_zip,
    unzipped,
    written,
    zipped,
)
from tests.tensor_io.formats.damage.mutation_orbax import orbax_targets
from tests.tensor_io.formats.values import counting, pickled_values, values

GOLDEN = Path(__file__).parents[3] / "golden"
_MOST_READ_BYTES = 1 << 24
_EXPECTED = (tq.DataLossError, tq.InvalidArgumentError, tq.UnimplementedError, tq.NotFoundError)


class Target(NamedTuple):
    file: Path
    """What is mutated."""
    url: Path
    """What is opened."""
    seed: bytes
    wrap: Callable[[bytes], bytes] = bytes
    """Puts mutated bytes in a sound container, so that they get past it."""

    def read(self, data, verify):
        """The tensors that could be read when the file holds `data`."""
        written(self.file, self.wrap(data))
        tensors = {}
        with (
            warnings.catch_warnings(action="ignore"),
            suppress(*_EXPECTED),
            tq.open_checkpoint(self.url, verify=verify) as checkpoint,
        ):
            readable = {}
            for name, handle in checkpoint.items():
                with suppress(*_EXPECTED):
                    readable[name] = handle.nbytes
            if sum(readable.values()) <= _MOST_READ_BYTES:
                tensors = tq.load(self.url, names=readable, verify=verify)
                for handle in [checkpoint[name] for name in readable][:4]:
                    handle[(slice(1, None, 2),) * len(handle.shape)]
                tq.load(self.url, verify=verify)
        return tensors


def _as_literals(block):
    """Valid Snappy, if not small, with a copy at the end where the block allows one."""
    repeats = block.endswith(bytes(2))
    body = block[:-1] if repeats else block
    parts = [body[at : at + 60] for at in range(0, len(body), 60)]
    stored = varint(len(block)) + b"".join(bytes([len(part) - 1 << 2]) + part for part in parts)
    stored += b"\x02\x01\x00" * repeats
    assert bytes(cramjam.snappy.decompress_raw(stored)) == block
    return stored


def _signed(index):
    """Gives one of our indexes a true checksum again, if it is still JSON of the right kind."""
    try:
        return encode_index(json.loads(index))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return index


def make_targets(folder):
    """Each target's files are apart from every other's."""
    targets = {}

    def add(name, file, url=None, wrap=bytes):
        targets[name] = Target(file, url or file, file.read_bytes(), wrap)

    def copied(name, source):
        return shutil.copytree(SAMPLES / source, folder / name)

    numpy, gguf, torch = (copied(peer, peer) for peer in ("numpy", "gguf", "torch"))
    add("npy", numpy / "array.npy")
    add("npz", numpy / "stored.npz")
    add("npz-compressed", numpy / "compressed.npz")
    add("gguf", gguf / "big.gguf")
    add("gguf-split", gguf / "split-00001-of-00002.gguf")
    add("gguf-quantized", gguf / "little.gguf")
    add("torch-zip", torch / "views.pt")
    add("torch-legacy", torch / "nested-legacy.pt")
    add("torch-tar", written(torch / "first.pth", torch_tar(counting(2, 3))))
    for name in ("views", "nested", "nested-protocol5", "module", "parts"):
        members, file = unzipped(torch / f"{name}.pt"), torch / f"{name}.bin"
        key = f"{name}/data.pkl"
        targets[f"pickle-{name}"] = Target(
            file, file, members[key], lambda data, m=members, k=key: zipped({**m, k: data})
        )

    for name, file in {
        "metadata": "plain/.metadata",
        "items": "plain/__1_0.distcp",
        "zstd": "zstd/__1_0.distcp",
        "safetensors": "safetensors/__1_0.distcp",
    }.items():
        path = copied(f"dcp-{name}", "torch-distributed") / file
        add(f"dcp-{name}", path, path.parent)
    ranks = copied("ranks", "torch-distributed/ranks")
    held, key = unzipped(ranks / "rank1.pt"), "rank1/data.pkl"
    targets["pickle-ranks"] = Target(
        ranks / "rank1.pt", ranks, held[key], lambda data, k=key: zipped({**held, k: data})
    )
    for case, pattern in product(("stage2", "stage3"), ("optim", "model")):
        zero = copied(name := f"zero-{case}-{pattern}", f"deepspeed/{case}-bf16")
        members = unzipped(file := min(zero.glob(f"*/*_{pattern}_states.pt")))
        key = next(key for key in members if key.endswith("/data.pkl"))
        targets[name] = Target(
            file, zero, members[key], lambda data, m=members, k=key: zipped({**m, k: data})
        )
    zero = copied("zero", "deepspeed/stage1")
    add("zero-partition", max(zero.glob("*/*_optim_states.pt")), zero)
    add("zero-latest", copied("zero-latest", "deepspeed/stage1") / "latest", folder / "zero-latest")

    objects = Namespace(a=UserDict(b=counting(2)))
    seed, file = pickle.dumps([objects, pickled_values()], 2)[2:-1], torch / "objects.bin"
    targets["pickle-objects"] = Target(file, file, seed, torch_zip)

    bundles = copied("tensorflow", "tensorflow")
    add("tensorflow-index", bundles / "named.index")
    add("tensorflow-partitions", bundles / "partitioned.index")
    add("tensorflow-state", bundles / "run/checkpoint", bundles / "run")
    bundles = copied("tensorflow-more", "tensorflow")
    add("tensorflow-data", bundles / "named.data-00000-of-00001", bundles / "named")
    compress_index(bundles / "partitioned.index", _as_literals)
    add("tensorflow-snappy", bundles / "partitioned.index")

    weight = counting(4, 6)
    state = {"a": weight, "tied": weight, "more": [values("bfloat16"), (1, None, b"x", 0.5)]}
    for name in ("ours.safetensors", "ours.npz", "ours.pt"):
        tq.save(folder / name, state, metadata={"note": "x"})
        add(name.replace(".", "-"), folder / name)
    tq.save(folder / "bundle", state, format="tensorflow")
    add("ours-tensorflow", folder / "bundle.index")
    tq.save(folder / "sharded", state, max_shard_size=100)
    add("ours-index", folder / "sharded/model.safetensors.index.json", folder / "sharded")
    signed = shutil.copytree(folder / "sharded", folder / "signed")
    add("index-signed", signed / "model.safetensors.index.json", signed, _signed)
    pieces = folder / "pieces"
    tq.save(pieces, {"w": tq.Shard(weight, (4, 6), (0, 0)), "rng": tq.PerRank([counting(2), 1])})
    add("index-pieces", pieces / "tensorquay.index.json", pieces, _signed)
    for name, pattern in (("index", "step-00000005/*"), ("patch", "*/00000005-*.patch")):
        run = shutil.copytree(GOLDEN / "v3" / "run", folder / f"incremental-{name}")
        wrap = _signed if name == "index" else bytes
        add(f"incremental-{name}", min(run.glob(pattern)), run / "step-00000005", wrap)
    tq.save(nodes := folder / "nodes", {"values": standard_values(), "classes": user_values()})
    document = json.loads((file := nodes / "model.safetensors.index.json").read_text())
    metadata = {k: v for k, v in document["metadata"].items() if k != "tensorquay.index_checksum"}

    def with_tree(tree):
        changed = metadata | {"tensorquay.tree": tree.decode(errors="replace")}
        return encode_index(document | {"metadata": changed})

    targets["tree-nodes"] = Target(file, nodes, metadata["tensorquay.tree"].encode(), with_tree)
    index = copied("torch-sharded", "torch") / "pytorch_model.bin.index.json"
    weight_map = {"base": "views.pt", "w": "no-crc.pt", "int8": "dtypes-legacy.pt"}
    index.write_text(json.dumps({"metadata": {"total_size": 207}, "weight_map": weight_map}))
    add("index-pytorch", index, index.parent)
    header = b'{"w":{"dtype":"F32","shape":[4,6],"data_offsets":[0,96]},"__metadata__":{"a":"b"}}'
    (folder / "plain").write_bytes(len(header).to_bytes(8, "little") + header + weight.tobytes())
    add("safetensors", folder / "plain")
    targets |= {name: Target(*it) for name, it in orbax_targets(folder).items()}
    return targets
