"""Format version 3, as first released and as docs/stored-format.md gives it.

tests/golden/v3/run is never regenerated. Its steps 0 to 5 had the states of `golden_state`.
"""

import json
import shutil
import struct
from pathlib import Path

import cramjam
import numpy as np
import pytest
import xxhash

import tensorquay as tq
from tensorquay.tensor_io._formats.folder.index import encode_index
from tests.tensor_io.run.incremental.changes import SHARED, bits_of, bytes_read, written_by

GOLDEN = Path(__file__).parents[3] / "golden" / "v3" / "run"
INDEX = "tensorquay.index.json"


def golden_state(step):
    """Every kind of piece: unchanged, patched, with a replaced chunk, renewed, whole and empty."""
    ramp = (np.arange(12_288, dtype=np.uint64) ** 3 % 65_521).astype(np.uint16)
    sparse, rows, busy = ramp[:5000].copy(), ramp.reshape(6, -1).copy(), ramp[:1024].astype("<u4")
    for done in range(1, step + 1):
        sparse[done::97] += done
        rows[done] += 1
        busy[done::9] = busy[done::9] * 2_654_435_761 + done
    return {
        "frozen": np.arange(6, dtype=np.float32).reshape(2, 3),
        "sparse": sparse.view(np.float16),
        "rows": rows,
        "busy": busy,
        "count": np.array(step),
        "empty": np.zeros((0, 2), np.uint8),
    }


def test_the_golden_run_is_read_and_followed():
    run, held = tq.CheckpointManager(GOLDEN), golden_state(2)
    assert (run.steps(), run.metrics(4)) == ([3, 4, 5], {"loss": 0.25})
    for step in run.steps():
        assert bits_of(run.load(step, verify=True)) == bits_of(golden_state(step))
        run.load(step, into=held, since=step - 1)
        assert bits_of(held) == bits_of(golden_state(step))


def test_training_goes_on_in_a_copy_of_it(tmp_path):
    folder = shutil.copytree(GOLDEN, tmp_path / "run")
    run = tq.CheckpointManager(folder, keep=2, incremental=True, checksum_chunk=4096)
    assert bytes_read(lambda: run.save(6, golden_state(5))) > 30_000  # A copy is verified first.
    assert sum(written_by(folder, 6).values()) < 100
    assert bits_of(run.load()) == bits_of(golden_state(5))


def read_by_the_specification(step_folder):
    document = json.loads((step_folder / INDEX).read_text())
    size = document["metadata"]["tensorquay.chunk_size"]
    names = [name for name, *_ in document["metadata"]["tensorquay.shared"]]
    files = [(step_folder.parent / SHARED / name).read_bytes() for name in names]
    tensors, kinds = {}, set()
    for name, tensor in document["tensors"].items():
        ((file, offset, _, shape, digest, checksums, _, applied, patches),) = tensor["pieces"]
        width = int(tensor["dtype"].lstrip("BFIU")) // 8
        data = files[file][offset : offset + width * int(np.prod(shape))]
        chunks = [bytearray(data[at : at + size]) for at in range(0, len(data), size)]
        kinds |= {"renewed"} if applied else set()
        for file, offset, length in patches[applied:]:
            patch, at = files[file][offset : offset + length], 8 * len(chunks)
            for chunk, row in zip(chunks, struct.iter_unpack("<II", patch[:at]), strict=True):
                frame, at = patch[at : at + row[0]], at + row[0]
                assert xxhash.xxh3_64_intdigest(frame) % 2**32 == row[1]
                kinds.add(apply_frame(frame, chunk, width))
        assert checksums == "".join(map(xxhash.xxh3_64_hexdigest, chunks))
        assert digest == xxhash.xxh3_128_hexdigest(b"".join(map(xxhash.xxh3_128_digest, chunks)))
        tensors[name] = b"".join(chunks)
    return tensors, kinds


def apply_frame(frame, chunk, width):
    if len(frame) in (0, len(chunk)):
        chunk[: len(frame)] = frame
        return "replaced" if frame else "unchanged"
    planes, position = bytes(cramjam.zstd.decompress(frame)), -1
    count = len(planes) // (4 + width)
    for row in (planes[number::count] for number in range(count)):
        position += 1 + int.from_bytes(row[:4], "little")
        for byte, xor in enumerate(row[4:]):
            chunk[position * width + byte] ^= xor
    return "sparse"


@pytest.mark.parametrize("is_golden", [True, False])
def test_a_reader_written_from_the_specification_agrees(tmp_path, is_golden):
    run = tq.CheckpointManager(tmp_path, incremental=True, checksum_chunk=4096)
    for step in range(6):
        run.save(step, golden_state(step))
    seen = set()
    for step in (3, 4, 5):
        folder = (GOLDEN if is_golden else tmp_path) / f"step-{step:08}"
        tensors, kinds = read_by_the_specification(folder)
        assert tensors == {name: it.tobytes() for name, it in golden_state(step).items()}
        seen |= kinds
    assert seen == {"renewed", "replaced", "unchanged", "sparse"}


@pytest.mark.parametrize("nbytes", [1, 240, 241, 4096, 4096 + 240, 4096 + 241])
def test_short_and_long_chunks_get_the_usual_checksum(tmp_path, nbytes):
    run = tq.CheckpointManager(tmp_path, incremental=True, checksum_chunk=4096)
    run.save(0, {"x": (values := np.arange(nbytes).astype(np.uint8))})
    assert read_by_the_specification(tmp_path / "step-00000000")[0] == {"x": values.tobytes()}


def sparse_row(document):
    return document["tensors"]["sparse"]["pieces"][0]


@pytest.mark.parametrize(
    "edit",
    [
        lambda it: it["metadata"]["tensorquay.shared"][0].__setitem__(0, "../secret"),
        lambda it: it["metadata"].pop("tensorquay.chunk_size"),
        lambda it: sparse_row(it).__setitem__(1, 1 << 40),
        lambda it: sparse_row(it).__setitem__(7, 99),
        lambda it: sparse_row(it)[8].append([0, 0, 1]),
        lambda it: sparse_row(it)[8].append([-1, 0, 24]),
        lambda it: sparse_row(it)[8].extend(sparse_row(it)[8] * 20),
        lambda it: sparse_row(it).pop(),
    ],
)
def test_an_index_that_breaks_a_rule_is_refused(tmp_path, edit):
    index = shutil.copytree(GOLDEN, tmp_path / "run") / "step-00000005" / INDEX
    edit(document := json.loads(index.read_text()))
    del document["metadata"]["tensorquay.index_checksum"]
    index.write_bytes(encode_index(document))
    with pytest.raises(tq.DataLossError, match=r"the index is invalid|checksums do not fit"):
        tq.open_checkpoint(index.parent)
