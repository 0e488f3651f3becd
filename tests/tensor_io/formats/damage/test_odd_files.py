"""Other tools' files with a flaw: intact tensors are read, and those in doubt never are."""

import itertools
import json
import pickle
import shutil
import struct
import warnings
from contextlib import suppress

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.tensor_io._formats.tensorflow import sstable
from tensorquay.tensor_io._formats.tensorflow.bundle import Record
from tests.support.command import run
from tests.tensor_io.formats.crafting import SAMPLES, gguf, rows_of, written

INDEX = "model.safetensors.index.json"
DATA = bytes(range(1, 129))
A, B = list(DATA[:4]), list(DATA[4:8])


def tensor(begin, end, dtype="U8", shape=None):
    shape = [end - begin] if shape is None else shape
    return json.dumps({"dtype": dtype, "shape": shape, "data_offsets": [begin, end]})


def safetensors(*fields, size=8, padding=b" "):
    """The tensor `a`, then `fields`, which are JSON text."""
    text = "{" + ",".join([f'"a":{tensor(0, 4)}', *fields]) + "}"
    header = text.encode(errors="surrogateescape") + padding * 8
    header += padding * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + DATA[:size]


def values(url, **options):
    return {name: array.tolist() for name, array in tq.load(url, **options).items()}


def load_with_one_warning(url, match=""):
    with pytest.warns(UserWarning, match=match or ".") as caught:
        loaded = values(url)
    assert len(caught) == 1
    return loaded


def assert_blocks_only(url, blocked, readable, match, error=tq.DataLossError):
    with warnings.catch_warnings(action="ignore"):
        assert values(url, names=readable) == readable
        with pytest.raises(error, match=f"{match}.*names="):
            tq.load(url)
        with tq.open_checkpoint(url) as checkpoint:
            for name in blocked:
                with pytest.raises(error) as caught:
                    checkpoint[name].read()
                assert caught.value.payload["tensor"] == name


GOOD_B = f'"b":{tensor(4, 8)}'
SLIPS = {
    "follow the last": (safetensors(GOOD_B, size=50), B),
    "holes": (safetensors(f'"b":{tensor(8, 12)}', size=12), list(DATA[8:12])),
    "share their bytes": (safetensors(f'"b":{tensor(0, 4)}', size=4), A),
    "out of place": (safetensors(f'"b":{tensor(99, 99)}', size=4), []),
    "header has a duplicate": (safetensors(GOOD_B, GOOD_B), B),
    "not a string": (safetensors(GOOD_B, '"__metadata__":{"n":1,"o":{"p":[null]}}'), B),
    "not a JSON object": (safetensors(GOOD_B, '"__metadata__":[1]'), B),
    "metadata has a duplicate": (safetensors(GOOD_B, '"__metadata__":{"k":"1","k":"2"}'), B),
    "not UTF-8": (safetensors(GOOD_B, '"__metadata__":{"by":"Zo\udceb"}'), B),
    "control characters": (safetensors(GOOD_B, '"__metadata__":{"k":"1\n2"}', padding=b"\0"), B),
    "not a tensor": (safetensors(GOOD_B, '"format":"pt"', '"metadata":{"k":"v"}'), B),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_in_a_safetensors_file_is_one_warning(tmp_path, slip):
    content, b = SLIPS[slip]
    assert load_with_one_warning(written(tmp_path / "m", content), slip) == {"a": A, "b": b}


@pytest.mark.parametrize("slip", SLIPS)
def test_the_same_slip_refuses_a_shard_of_ours(tmp_path, slip):
    path = written(tmp_path / "model-0123456789abcdef-00001.safetensors", SLIPS[slip][0])
    with pytest.raises(tq.DataLossError, match=slip):
        tq.open_checkpoint(path, verify=False)


@pytest.mark.filterwarnings("ignore")
def test_metadata_that_is_not_text_keeps_its_values_and_converts(tmp_path):
    with tq.open_checkpoint(written(tmp_path / "m", SLIPS["not a string"][0])) as checkpoint:
        assert checkpoint.metadata == {"n": 1, "o": {"p": [None]}}
    assert run("convert", tmp_path / "m", tmp_path / "n.safetensors").exit_code == 0


ODD = {
    "ends past": ([f'"b":{tensor(400, 404)}'], 8),
    "take 16 bytes": ([f'"b":{tensor(4, 8, "F32")}'], 8),
    "needs one dtype": (['"b":{"dtype":"U8"}'], 8),
    "invalid or overflowing": ([f'"b":{tensor(4, 8, shape=[-4])}'], 8),
    "described twice": ([GOOD_B, f'"b":{tensor(4, 8, "I8")}'], 8),
    "overlaps": ([GOOD_B, f'"c":{tensor(6, 10)}'], 10),
    "in doubt": ([GOOD_B, f'"c":{tensor(4, 8)}'], 12),  # The hole shows that this is no tie.
    "another overlaps": ([GOOD_B, f'"c":{tensor(6, 10, "F128")}'], 10),
}


@pytest.mark.parametrize("flaw", ODD)
def test_an_odd_safetensors_entry_blocks_only_itself(tmp_path, flaw):
    fields, size = ODD[flaw]
    path = written(tmp_path / "m", safetensors(*fields, size=size))
    assert_blocks_only(path, ["b"], {"a": A}, flaw)


@pytest.mark.parametrize("padding", [b" ", b"\0"])
@pytest.mark.parametrize("change", [-4, -1, 1, 4])
def test_a_wrong_header_length_never_shifts_the_tensors(tmp_path, padding, change):
    content = safetensors(GOOD_B, padding=padding)
    length = int.from_bytes(content[:8], "little") + change
    path = written(
        tmp_path / "m", length.to_bytes(8, "little") + content[8:-8] + bytes(4) + b"abcd"
    )
    with pytest.raises(tq.DataLossError):
        tq.open_checkpoint(path)


@pytest.mark.parametrize("name", ["m.safetensors", "folder"])
@pytest.mark.parametrize("verify", [None, False])
@pytest.mark.parametrize("damage", [lambda data: data + b"x", lambda data: data[:-1]])
def test_our_files_are_refused_whole(tmp_path, name, verify, damage):
    tq.save(tmp_path / name, {"a": np.ones(2), "b": np.ones(2)})
    path = next(tmp_path.rglob("*.safetensors"))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(tq.DataLossError):
        tq.open_checkpoint(tmp_path / name, verify=verify)


def test_no_flip_in_our_header_makes_it_another_tools(tmp_path):
    tq.save(path := tmp_path / "m.safetensors", {"a": np.ones(1)})
    content = path.read_bytes()
    for at in range(len(content) - 8):
        written(path, content[:at] + bytes([content[at] ^ 2]) + content[at + 1 :])
        with pytest.raises(tq.Error):
            tq.open_checkpoint(path)


@pytest.fixture
def odd(tmp_path):
    return written(tmp_path / "m", safetensors(f'"b":{tensor(4, 8, "F128")}'))


def test_an_unreadable_tensor_never_passes_for_an_empty_one(odd):
    with tq.open_checkpoint(odd) as checkpoint:
        handle = pickle.loads(pickle.dumps(checkpoint["b"]))
        assert (list(checkpoint), repr(handle)) == (["a", "b"], "<TensorHandle 'b' unreadable>")
        for use in (
            lambda: handle.shape,
            lambda: handle.dtype,
            lambda: handle.nbytes,
            lambda: len(handle),
            lambda: handle[1, 2],
            lambda: np.asarray(handle),
            checkpoint.verify,
            checkpoint.prefetch,
            checkpoint.iter_tensors,
            lambda: tq.load(odd, mmap=True),
            lambda: tq.load(odd, names="*"),
            lambda: tq.load(odd, into={"a": np.empty(4, "u1"), "b": np.empty(4)}),
            lambda: tq.save(odd.with_name("copy"), {"b": handle}),
        ):
            with pytest.raises(tq.UnimplementedError, match="F128"):
                use()
        checkpoint.prefetch("a")
        assert [name for name, _ in checkpoint.iter_tensors("a")] == ["a"]


def test_commands_name_an_unreadable_tensor_and_can_leave_it_out(odd):
    lines = run("inspect", odd).stdout.splitlines()
    assert lines[2].split()[:5] == ["b", "?", "?", "?", "UNREADABLE:"]
    assert "2 tensors (1 unreadable), 4 elements" in lines[4]
    report = json.loads(run("inspect", odd, "--json").stdout)
    assert "F128" in report["tensors"][1]["problem"]
    assert report["totals"]["dtypes"] == {"uint8": 1}
    copy = odd.with_name("copy.npz")
    for command in (("verify", odd), ("diff", odd, odd), ("convert", odd, copy)):
        result = run(*command)
        assert result.exit_code == 2
        assert "F128" in result.output
    assert not copy.exists()
    assert run("convert", odd, copy, "--exclude", "b").exit_code == 0


def folder(path, weight_map, index=INDEX, extra='"metadata":{}'):
    """Shard `1` holds a and b, `2` holds a and c, and `3` is a Git LFS pointer."""
    written(path / "1", safetensors(GOOD_B))
    written(path / "2", safetensors(f'"c":{tensor(4, 8)}')[:-8] + bytes(4) + DATA[4:8])
    written(path / "3", b"version https://git-lfs.github.com/spec/v1")
    written(path / index, f'{{{extra},"weight_map":{{{weight_map}}}}}'.encode("latin-1"))
    return path


@pytest.mark.parametrize(
    ("weight_map", "extra", "expected"),
    [
        ('"a":"1"', '"metadata":{}', {"a": A, "b": B}),
        ('"a":"1","b":"2","c":"1"', '"metadata":{}', {"a": A, "b": B, "c": B}),
        ('"a":"2","b":"1","c":"2"', '"metadata":{}', {"a": [0] * 4, "b": B, "c": B}),
        ('"a":"1","b":"1","a":"1"', '"metadata":{}', {"a": A, "b": B}),
        ('"a":"1","b":"1"', '"metadata":"none"', {"a": A, "b": B}),
        ('"a":"1","b":"1"', '"metadata":{"by":"Zoë","n":1,"n":2}', {"a": A, "b": B}),
    ],
)
def test_slips_in_an_index_are_one_warning(tmp_path, weight_map, extra, expected):
    assert load_with_one_warning(folder(tmp_path, weight_map, extra=extra)) == expected


@pytest.mark.parametrize(
    ("entries", "name", "match"),
    [
        ('"x":"1"', "x", "not in this shard"),
        ('"x":"4"', "x", "shard is missing"),
        ('"x":"3"', "x", "Git LFS"),
        ('"x":"../1"', "x", "inside the index's folder"),
        ('"x":["1"]', "x", "inside the index's folder"),
        ('"a":"1","a":"2"', "a", "different shards"),
        ('"a":"4"', "a", "shard is missing"),
        ('"c":"2"', "a", "several shards"),
    ],
)
def test_an_odd_index_entry_blocks_only_itself(tmp_path, entries, name, match):
    assert_blocks_only(folder(tmp_path, f'"b":"1",{entries}'), [name], {"b": B}, match)


@pytest.mark.parametrize("verify", [None, False])
def test_our_folder_is_refused_whole_without_a_shard(tmp_path, verify):
    tq.save(tmp_path, {"a": np.ones(2), "b": np.ones(2)}, max_shard_size=16)
    next(tmp_path.glob("*.safetensors")).unlink()
    with pytest.raises(tq.DataLossError, match="shard is missing"):
        tq.open_checkpoint(tmp_path, verify=verify)


@pytest.mark.parametrize(
    "index",
    [
        "model.safetensors.index.bf16.json",
        "diffusion_pytorch_model.safetensors.fp16.index.json",
        "pytorch_model.bin.index.fp16.json",
    ],
)
def test_a_variant_opens_only_if_the_folder_has_nothing_plainer(tmp_path, index):
    assert values(folder(tmp_path, '"a":"1","b":"1"', index)) == {"a": A, "b": B}
    shutil.copy(SAMPLES / "torch/no-crc.pt", tmp_path / "adapter_model.bin")
    assert list(tq.load(tmp_path)) == ["w"]


@pytest.mark.parametrize("name", ["pytorch_model.fp16.bin", "model-00001-of-00001.safetensors"])
def test_a_lone_variant_or_only_shard_stands_for_its_folder(tmp_path, name):
    written(tmp_path / name, safetensors(GOOD_B))
    assert values(tmp_path) == {"a": A, "b": B}


def test_several_variants_are_listed(tmp_path):
    for variant in ("bf16", "fp16"):
        folder(tmp_path, '"a":"1"', f"model.safetensors.index.{variant}.json")
    with pytest.raises(tq.InvalidArgumentError, match=r"bf16.*fp16"):
        tq.load(tmp_path)


INT8, GGUF_A = 24, ("a", (4,), 24, 0)


@pytest.mark.parametrize(
    ("content", "b"),
    [
        (gguf([GGUF_A, ("b", (4,), INT8, 4)], data=DATA[:8]), B),
        (gguf([GGUF_A, ("b", (4,), INT8, 0)], data=DATA[:32]), A),
        (gguf([GGUF_A, *[("b", (1,), INT8, 32)] * 2], data=DATA[:64]), [33]),
        (gguf([GGUF_A, ("b", (1,), INT8, 32)], [("k", 0, b"x")] * 2, DATA[:64]), [33]),
    ],
    ids=["packed", "tied", "repeated tensor", "repeated key"],
)
def test_a_slip_in_a_gguf_file_is_one_warning(tmp_path, content, b):
    assert load_with_one_warning(written(tmp_path / "m", content)) == {"a": A, "b": b}


@pytest.mark.parametrize(
    ("records", "match"),
    [
        ([("b", (200,), INT8, 0)], "past the end"),
        ([("b", (4,), INT8, 1 << 60)], "past the end"),
        ([("b", (4,), 200, 1 << 60), ("c", (200,), INT8, 4096)], "past the end"),
        ([("b", (4,), INT8, 40)], "misaligned"),
        ([("b", (31,), 2, 32)], "whole Q4_0"),
        ([("b", (1 << 40, 1 << 40), INT8, 32)], "overflowing"),
        ([("b", (4,), INT8, 32), ("b", (4,), INT8, 64)], "repeated"),
        ([("b", (40,), INT8, 32), ("c", (4,), INT8, 64)], "next one"),
    ],
)
def test_an_odd_gguf_record_blocks_only_itself(tmp_path, records, match):
    path = written(tmp_path / "m", gguf([GGUF_A, *records], data=DATA))
    assert_blocks_only(path, [record[0] for record in records], {"a": A}, match)


@pytest.mark.parametrize("data", [DATA[:96], bytes(64) + DATA[:32]])
def test_a_gguf_header_without_its_padding_never_shifts_the_tensors(tmp_path, data):
    header = gguf([("a", (64,), INT8, 0), ("b", (32,), INT8, 64)])
    end = header.rindex(struct.pack("<IQ", INT8, 64)) + 12
    with pytest.raises(tq.DataLossError, match="not padded"):
        tq.open_checkpoint(written(tmp_path / "m", header[:end] + data))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("names", ["abc", ["a", "b" * 16, "c" * 6]])
def test_no_flip_in_a_gguf_header_shifts_the_tensors_that_stay_readable(tmp_path, names):
    records = [(name, (16,), INT8, 32 * n) for n, name in enumerate(names)]
    data = b"".join(DATA[at : at + 16] + bytes(16) for at in (0, 16, 32))
    content = gguf(records, [("general.alignment", 4, struct.pack("<I", 32))], data)
    for at, bit in itertools.product(range(len(content) - len(data)), range(8)):
        written(tmp_path / "m", content[:at] + bytes([content[at] ^ 1 << bit]) + content[at + 1 :])
        with suppress(tq.Error), tq.open_checkpoint(tmp_path / "m") as checkpoint:
            if (checkpoint["a"].shape, checkpoint["a"].dtype) == ((16,), "int8"):
                assert checkpoint["a"].read().tobytes() == DATA[:16], (at, bit)


def test_a_missing_gguf_part_blocks_only_its_tensors(tmp_path):
    first = shutil.copy(SAMPLES / "gguf/split-00001-of-00002.gguf", tmp_path)
    with pytest.warns(UserWarning, match="00002.*not listed"):
        readable = values(first, names="a")
    assert_blocks_only(first, ["split-00002-of-00002.gguf"], readable, "missing")


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (lambda row: row[:-1], "malformed"),
        (lambda row: Record.decode(row)._replace(size=3).encode(), "its shape"),
        (lambda row: Record.decode(row)._replace(offset=1 << 30).encode(), "does not fit in"),
        (lambda row: Record.decode(row)._replace(shard=7).encode(), "does not count"),
    ],
)
def test_an_odd_tensorflow_record_blocks_itself_or_all_of_our_bundle(tmp_path, change, match):
    theirs = shutil.copytree(SAMPLES / "tensorflow", tmp_path / "copy") / "named.index"
    readable = values(theirs, names="uint8")
    ours = tmp_path / "ours.index"
    tq.save(ours, tq.load(theirs, names="*int8"), format="tensorflow")
    for index in (theirs, ours):
        rows = rows_of(index)
        written(index, sstable.build({**rows, b"int8": change(rows[b"int8"])}.items()))
    assert_blocks_only(theirs, ["int8"], readable, match)
    with pytest.raises(tq.DataLossError, match=match):
        tq.open_checkpoint(ours)


def test_a_missing_tensorflow_data_file_blocks_only_its_tensors(tmp_path):
    index = shutil.copytree(SAMPLES / "tensorflow", tmp_path / "copy") / "partitioned.index"
    readable, kept = values(index, names="whole"), Record.decode(rows_of(index)[b"whole"]).shard
    for file in index.parent.glob("partitioned.data-*"):
        if f"data-{kept:05}" not in file.name:
            file.unlink()
    assert_blocks_only(index, ["grid"], readable, "missing")
