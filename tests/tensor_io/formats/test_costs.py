"""What is fetched, imported and held in memory. The large files are holes but for one tensor."""

import io
import shutil
import subprocess
import sys
import tracemalloc
import zipfile
from contextlib import suppress

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.tensor_io._formats.tensorflow import sstable
from tensorquay.tensor_io._formats.tensorflow.bundle import Header, Record
from tensorquay.tensor_io._model.checksums import CRC32C
from tests.support.requirements import need_module
from tests.tensor_io.formats import crafting
from tests.tensor_io.formats.values import assert_all_same, assert_same, counting

MIB = 1 << 20
COUNT, ELEMENTS = 125, MIB
NBYTES = 4 * ELEMENTS
WANTED = 77
ZEROS, VALUES = bytes(NBYTES), counting(ELEMENTS)


class SparseFile(io.FileIO):
    def write(self, data):
        if data is not ZEROS:
            return super().write(data)
        self.truncate(self.seek(NBYTES, io.SEEK_CUR))
        return NBYTES


def contents():
    return enumerate(VALUES.tobytes() if n == WANTED else ZEROS for n in range(COUNT))


def pickled_state(legacy=b""):
    tensors = (
        crafting.pushed(str(n))
        + crafting.tensor((ELEMENTS,), (1,), count=ELEMENTS, key=str(n), legacy=legacy)
        for n in range(COUNT)
    )
    return b"}(" + b"".join(tensors) + b"u"


def npy_header(*shape):
    return crafting.npy(str({"descr": "<f4", "fortran_order": False, "shape": shape}))


def write_npy(file, path):
    file.write(npy_header(COUNT, ELEMENTS))
    for _, data in contents():
        file.write(data)


def write_npz(file, path):
    with zipfile.ZipFile(file, "w") as archive:
        for number, data in contents():
            with archive.open(f"{number}.npy", "w") as member:
                member.write(npy_header(ELEMENTS))
                member.write(data)


def write_torch(file, path):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("x/data.pkl", pickled_state() + b".")
        for number, data in contents():
            archive.writestr(f"x/data/{number}", data)
        archive.writestr("x/byteorder", "little")


def write_legacy(file, path):
    keys = [str(number) for number in range(COUNT)]
    file.write(crafting.torch_legacy(pickled_state(b"N"), b"", keys)[: -8 * COUNT])
    for _, data in contents():
        file.write(ELEMENTS.to_bytes(8, "little"))
        file.write(data)


def write_gguf(file, path):
    file.write(crafting.gguf([(str(n), (ELEMENTS,), 0, n * NBYTES) for n in range(COUNT)]))
    for _, data in contents():
        file.write(data)


def write_tensorflow(file, path):
    rows = {b"": Header(1).encode()}
    for number, data in contents():
        file.write(data)
        record = Record(1, (ELEMENTS,), 0, number * NBYTES, NBYTES, CRC32C.value(data))
        rows[b"%d" % number] = record.encode()
    path.rename(f"{path}.data-00000-of-00001")
    path.with_suffix(".index").write_bytes(sstable.build(rows.items()))


@pytest.mark.parametrize(
    "write", [write_npy, write_npz, write_torch, write_legacy, write_gguf, write_tensorflow]
)
def test_listing_500_mb_is_cheap_and_a_tensor_costs_its_own_bytes(http_server, write):
    need_module("aiohttp")
    path = http_server.root / "model"
    with SparseFile(path, "w") as file:
        write(file, path)
    with tq.open_checkpoint(f"{http_server.url}/model") as checkpoint:
        assert sum(handle.nbytes for handle in checkpoint.values()) == 500 * MIB
        assert 0 < http_server.body_bytes < 5 * MIB
        http_server.reset()
        if write is write_npy:
            assert_same(checkpoint["tensor"][WANTED], VALUES)
        else:
            assert_same(checkpoint[str(WANTED)].read(), VALUES)
        assert http_server.body_bytes <= NBYTES + MIB


@pytest.mark.parametrize("verify", [None, False])
@pytest.mark.parametrize("format", ["npz", "tensorflow"])
def test_only_the_first_verified_slice_costs_the_whole_tensor(http_server, format, verify):
    need_module("aiohttp")
    tq.configure(cache={"max_bytes": 0})
    tq.save(http_server.root / "x", {"w": np.broadcast_to(VALUES, (4, ELEMENTS))}, format=format)
    with tq.open_checkpoint(f"{http_server.url}/x", verify=verify) as checkpoint:
        costs = []
        for row in (1, 3):
            http_server.reset()
            assert_same(checkpoint["w"][row], VALUES)
            costs.append(http_server.body_bytes // NBYTES)
    assert costs == [5 if verify is None else 1, 1]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_sample_reads_the_same_from_s3(s3):
    urls = ["numpy/compressed.npz", "torch/nested.pt", "torch/views-legacy.pt", "tensorflow/run"]
    urls += ["gguf/split-00001-of-00002.gguf", "tensorflow/partitioned", "tensorflow/saved_model"]
    for path in crafting.SAMPLES.rglob("*"):
        if path.is_file():
            s3.put(path.relative_to(crafting.SAMPLES).as_posix(), path.read_bytes())
    for url in urls:
        expected = tq.load(crafting.SAMPLES / url, names="*")
        assert_all_same(tq.load(f"{s3.url}/{url}", names="*"), expected)


@pytest.mark.parametrize("format", ["npy", "npz", "tensorflow"])
def test_saves_twice_to_s3_and_reads_the_second(s3, format):
    for step in range(2):
        tq.save(f"{s3.url}/x", counting(2, 3) + step, format=format)
    assert_same(tq.load(f"{s3.url}/x"), counting(2, 3) + 1)


@pytest.mark.parametrize("format", ["npy", "npz", "tensorflow"])
def test_writers_stream_in_bounded_memory(tmp_path, format):
    rows = np.broadcast_to(VALUES, (24, ELEMENTS))  # 96 MiB, were it ever made whole.
    tracemalloc.start()
    tq.save(tmp_path / "x", rows, format=format)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 * MIB
    with tq.open_checkpoint(tmp_path / "x") as checkpoint:
        assert_same(checkpoint["tensor"][23], VALUES)
    shutil.rmtree(tmp_path)


WITHOUT_FRAMEWORKS = """
import sys
sys.modules.update(dict.fromkeys(["torch", "tensorflow", "gguf", "jax", "google.protobuf"]))
import numpy as np, tensorquay as tq
from tensorquay.cli import _tensorquay

def run(*arguments):
    assert not _tensorquay.main(arguments, standalone_mode=False), arguments

out, samples = sys.argv[1:]
for format in ("npy", "npz", "tensorflow"):
    tq.save(f"{out}/{format}", np.ones(2, "float32"), format=format)
    assert tq.load(f"{out}/{format}").sum() == 2
for url in ("torch/views.pt", "torch/views-legacy.pt", "tensorflow/run", "gguf/big.gguf"):
    run("inspect", f"{samples}/{url}")
    run("convert", f"{samples}/{url}", f"{out}/{url}", "--format", "tensorflow")
    run("diff", f"{samples}/{url}", f"{out}/{url}")
assert "ml_dtypes" not in sys.modules

for url in ("torch/nested.pt", "torch/dtypes-legacy.pt", "tensorflow/named", "gguf/little.gguf"):
    assert tq.load(f"{samples}/{url}")
"""


def test_no_framework_is_needed_and_ml_dtypes_only_for_its_dtypes(tmp_path):
    command = [sys.executable, "-c", WITHOUT_FRAMEWORKS, tmp_path, crafting.SAMPLES]
    subprocess.run(command, cwd=crafting.ROOT, check=True)


@pytest.mark.parametrize("name", ["adapter", "missing"])
def test_the_formats_share_one_listing_and_ask_for_no_file_that_it_lacks(s3_relay, name):
    tq.save(f"{s3_relay.url}/adapter/adapter_model.safetensors", {"a": counting(3)})
    s3_relay.reset()
    with suppress(tq.NotFoundError):
        tq.open_checkpoint(f"{s3_relay.url}/{name}").close()
    queries = [it.query for it in s3_relay.requests if "prefix" in it.query]
    prefixes = [it["prefix"] for it in queries if it.get("max-keys") not in ("1", "2")]
    assert sum(prefix.rstrip("/") == name for prefix in prefixes) == 1
    marks = ("metadata", "msgpack", "latest")
    assert not [it.path for it in s3_relay.requests if it.path.lower().endswith(marks)]
