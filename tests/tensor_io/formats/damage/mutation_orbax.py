"""The mutation targets for Orbax and Flax."""

import json
import shutil

import cramjam

from tensorquay._crc import crc32c
from tensorquay.tensor_io._formats.tensorflow.protobuf import varint
from tests.tensor_io.formats.crafting import SAMPLES

MANIFEST, NODE = b"\x0c\xdb\x3a\x2a", b"\x0c\xdb\x20\xde"
_NODE_BYTES = 8192
_SAMPLE_KEYS = 6


def framed(magic, body):
    """An uncompressed OCDBT manifest or node."""
    data = magic + (len(body) + 18).to_bytes(8, "little") + bytes(2) + body
    return data + crc32c(data).to_bytes(4, "little")


def body_of(file):
    data = file.read_bytes()
    return bytes(cramjam.zstd.decompress(data[14:-4])) if data[13] else data[14:-4]


def manifest_for(path, nbytes, keys=_SAMPLE_KEYS, height=0):
    files = b"\1" + varint(len(path)) + b"\0" + path.encode()
    version = b"\1\1" + bytes([height, 0, 0]) + varint(nbytes) + varint(keys)
    return framed(MANIFEST, bytes(21) + files + version)


def _padded_node(body):
    return framed(NODE, body.ljust(_NODE_BYTES, b"\0")[:_NODE_BYTES])


def orbax_targets(folder):
    """By name: the file to mutate, the URL to open, the seed, and what wraps a mutated seed."""

    def target(name, sample, file):
        root = shutil.copytree(SAMPLES / sample, folder / name)
        for tree in root.rglob("_METADATA"):  # With one leaf, no sound array hides a fault.
            document = json.loads(tree.read_text())
            leaves = list(document["tree_metadata"].items())[: 5 if file == tree.name else 1]
            tree.write_text(json.dumps(document | {"tree_metadata": dict(leaves)}))
        path = next(root.glob(file))
        return path, root, path.read_bytes(), bytes

    files = {
        "orbax-step": ("orbax/run/9", "_CHECKPOINT_METADATA"),
        "orbax-tree": ("orbax/plain2", "_METADATA"),
        "orbax-zarr2": ("orbax/plain2", "more.0/.zarray"),
        "orbax-zarr3": ("orbax/plain3", "more.0/zarr.json"),
        "orbax-shard": ("orbax/plain3", "more.0/c/0"),
        "orbax-manifest": ("orbax/raw", "manifest.ocdbt"),
        "orbax-node": ("orbax/raw", "d/*"),
        "orbax-node-body": ("orbax/raw", "d/*"),
        "flax": ("flax", "flax_model.msgpack"),
    }
    targets = {name: target(name, *where) for name, where in files.items()}
    file, root, *_ = targets["orbax-manifest"]
    targets["orbax-manifest"] = file, root, body_of(file), lambda body: framed(MANIFEST, body)
    file, root, *_ = targets["orbax-node-body"]
    (root / "manifest.ocdbt").write_bytes(manifest_for(f"d/{file.name}", len(_padded_node(b""))))
    targets["orbax-node-body"] = file, root, body_of(file), _padded_node
    return targets
