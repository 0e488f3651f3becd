"""Builds files by hand, for the layouts and the faults that no peer will write."""

import io
import pickle
import struct
import tarfile
import zipfile
from pathlib import Path
from unittest import mock

from tensorquay.tensor_io._formats.tensorflow import sstable
from tensorquay.tensor_io._formats.tensorflow.protobuf import varint
from tensorquay.tensor_io._model.checksums import CRC32C

ROOT = Path(__file__).parents[3]
SAMPLES = Path(__file__).with_name("samples")


def zipped(members, compression=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, compression)
    return stream.getvalue()


def unzipped(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def written(path, data):
    """Does not empty the file first, since ext4 would then wait for the disk when it is closed."""
    with open(path, "r+b" if path.exists() else "wb") as file:
        file.write(data)
        file.truncate()
    return path


def flip(path, part):
    """Changes one bit of the first place where a file has `part`."""
    data = bytearray(path.read_bytes())
    data[data.index(part)] ^= 1
    path.write_bytes(data)


def npy(header, data=b""):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode() + data


def pushed(value):
    """The pickle operations that push a plain value."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, 2)
    pickler.fast = True  # No memo, so that fragments can be joined.
    pickler.dump(value)
    return stream.getvalue()[2:-1]


def call(name, *arguments):
    module, _, function = name.rpartition(".")
    return f"c{module}\n{function}\n(".encode() + b"".join(arguments) + b"tR"


def tensor(shape, strides, *, first=0, count=4, key="0", legacy=b""):
    """A float32 view of a storage of `count` elements."""
    storage = b"(" + pushed("storage") + b"ctorch\nFloatStorage\n"
    storage += pushed(key) + pushed("cpu") + pushed(count) + legacy + b"tQ"
    arguments = map(pushed, (first, shape, strides, False, None))
    return call("torch._utils._rebuild_tensor_v2", storage, *arguments)


def torch_zip(operations, storage=bytes(16), compression=zipfile.ZIP_STORED, **members):
    members = {"data.pkl": b"\x80\x02" + operations + b".", "data/0": storage, **members}
    return zipped({f"archive/{name}": data for name, data in members.items()}, compression)


def torch_legacy(operations, storage=bytes(16), keys=("0",)):
    pickles = [pushed(0x1950A86A20F9469CFC6C), pushed(1001), b"}", operations, pushed(list(keys))]
    header = b"".join(b"\x80\x02" + part + b"." for part in pickles)
    return header + (struct.pack("<Q", len(storage) // 4) + storage) * len(keys)


def gguf(tensors=(), values=(), data=b"", *, version=3, counts=None):
    """`tensors` are (name, shape, type, offset) and `values` are (key, type, encoded value)."""
    size = "I" if version == 1 else "Q"

    def string(text):
        return struct.pack(f"<{size}", len(text)) + text.encode()

    header = struct.pack(f"<4sI2{size}", b"GGUF", version, *(counts or (len(tensors), len(values))))
    for key, kind, value in values:
        header += string(key) + struct.pack("<I", kind) + value
    for name, shape, kind, offset in tensors:
        layout = f"<I{len(shape)}{size}IQ"
        header += string(name) + struct.pack(layout, len(shape), *shape[::-1], kind, offset)
    return header + bytes(-len(header) % 32) + data


def rows_of(index):
    return dict(sstable.Reader(index.read_bytes(), index, True).rows())


def compress_index(index, compress):
    """Rewrites an index with each of its blocks compressed."""

    def append_block(table, rows, plain=sstable._append_block):
        block = bytearray()
        plain(block, rows)
        stored = compress(bytes(block[:-5]))
        handle = varint(len(table)) + varint(len(stored))
        table += stored + b"\1" + sstable.mask(CRC32C.value(stored + b"\1")).to_bytes(4, "little")
        return handle

    rows = rows_of(index)
    with mock.patch.object(sstable, "_append_block", append_block):
        index.write_bytes(sstable.build(rows.items()))


def torch_tar(values):
    """PyTorch's first format. It has six float32 `values`, a view of them, and tensors."""

    def whole(*parts):
        return b"\x80\x02" + b"".join(parts) + b"."

    def record(key, storage, shape, strides, first):
        numbers = struct.pack(f"<i4x{2 * len(shape) + 1}q", len(shape), *shape, *strides, first)
        return whole(b"(", pushed(key), pushed(storage), b"ctorch\nFloatTensor\nt") + numbers

    storages = whole(pushed(1)) + whole(b"(", pushed(10), pushed("cpu"), b"ctorch\nFloatStorage\nt")
    storages += struct.pack("<q", 6) + values.tobytes() + whole(pushed([(11, 10, 2, 4)]))
    tensors = whole(pushed(3)) + record(20, 10, (2, 3), (3, 1), 0)
    tensors += record(21, 10, (3, 2), (1, 3), 0) + record(22, 11, (2,), (2,), 1)
    keys = {"w": "20", "tied": "20", "transposed": "21", "part": "22"}
    items = (pushed(name) + pushed(key) + b"Q" for name, key in keys.items())
    members = {
        "sys_info": whole(pushed({"protocol_version": 1000, "little_endian": True})),
        "pickle": whole(b"}(", *items, pushed("epoch"), pushed(3), b"u"),
        "tensors": tensors,
        "storages": storages,
    }
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 0.5  # The fraction needs a PAX header.
            archive.addfile(member, io.BytesIO(data))
    return stream.getvalue()
