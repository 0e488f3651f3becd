import json
import tracemalloc

import numpy as np
import pytest

import tensorquay as tq
from tests.support.states import assert_same, flip_byte, random_array, safetensors_bytes


def tensor(begin, end, shape=None, dtype="U8"):
    shape = [end - begin] if shape is None else shape
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


ONE, OTHER_ONE = json.dumps(tensor(0, 4)), json.dumps(tensor(0, 4, dtype="I8"))
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
CORRUPT = {
    "is empty": b"",
    "no format": b"\x10\x00\x00",
    "truncated": safetensors_bytes({"a": tensor(0, 8)}, bytes(4)),
    "header claims": (1 << 60).to_bytes(8, "little") + b'{"a":1}',
    "header claims 99,000,000": (99_000_000).to_bytes(8, "little") + b"{}",
    "not valid JSON": safetensors_bytes('{"a":'),
    "not valid JSON.*recursion": safetensors_bytes('{"a":' + "[" * 100_000),
    "'b' overlaps": safetensors_bytes({"a": tensor(0, 4), "b": tensor(2, 6)}, bytes(6)),
    "past the end": safetensors_bytes({"a": tensor(0, 1 << 50)}, bytes(4)),
    "offsets -4..0": safetensors_bytes({"a": tensor(-4, 0)}, bytes(4)),
    "offsets 4..0": safetensors_bytes({"a": tensor(4, 0, [4])}, bytes(4)),
    "take 16 bytes": safetensors_bytes({"a": tensor(0, 4, [4], "F32")}, bytes(4)),
    "described twice": safetensors_bytes(f'{{"a":{ONE},"a":{OTHER_ONE}}}', bytes(4)),
    "overflowing shape": safetensors_bytes({"a": tensor(0, 0, [1 << 32, 1 << 32])}),
    "overflowing shape: \\[0": safetensors_bytes({"a": tensor(0, 0, [0, 1 << 70])}),
    "invalid or overflowing": safetensors_bytes({"a": tensor(0, 4, [-2, -2])}, bytes(4)),
    "needs one dtype": safetensors_bytes({"a": {"dtype": "U8"}}),
    "one shape": safetensors_bytes({"a": tensor(0, 4, [[4]])}, bytes(4)),
    "integer data_offsets": safetensors_bytes({"a": tensor(0.0, 4.0, [4])}, bytes(4)),
    "whole bytes": safetensors_bytes({"a": tensor(0, 1, [3], "F4")}, bytes(1)),
    "not a string": safetensors_bytes({"__metadata__": {"tensorquay.version": 1}}),
    "Git LFS pointer": LFS,
    "git lfs pull": b"\xef\xbb\xbf" + LFS.replace(b"\n", b"\r\n"),
    "HTML": b"\n<!DOCTYPE html><html><body>Sign in</body></html>",
    "XML": b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>',
}
OTHER = [
    (
        safetensors_bytes({"a": tensor(0, 1, [1] * 65)}, b"x"),
        tq.InvalidArgumentError,
        "tensor rank",
    ),
    (safetensors_bytes({"a": tensor(0, 1, [1], "F128")}, b"x"), tq.UnimplementedError, "'F128'"),
    (
        safetensors_bytes({"__metadata__": {"tensorquay.version": "3"}}),
        tq.UnimplementedError,
        "version 3",
    ),
    (b'{"architectures": []}', tq.InvalidArgumentError, "no weight_map"),
]
CASES = [(content, tq.DataLossError, cause) for cause, content in CORRUPT.items()] + OTHER


@pytest.mark.parametrize(("content", "error", "cause"), CASES, ids=[case[2] for case in CASES])
def test_a_bad_file_is_named_with_its_cause_without_a_large_allocation(
    tmp_path, content, error, cause
):
    (path := tmp_path / "model.safetensors").write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(error, match=cause) as caught:
            tq.load(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert str(path) in str(caught.value)
    assert peak < 20_000_000


def test_a_header_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a").open("wb") as file:
        file.write((100_000_001).to_bytes(8, "little") + b"{")
        file.truncate(200_000_000)
    with pytest.raises(tq.InvalidArgumentError, match="limit of 100,000,000"):
        tq.load(tmp_path / "a")
    assert tq.stats().fetched_bytes < 10_000


def test_too_many_tensors_are_refused_on_load(tmp_path):
    (tmp_path / "a").write_bytes(safetensors_bytes(dict.fromkeys(map(str, range(500_001)), 0)))
    with pytest.raises(tq.InvalidArgumentError, match="number of tensors"):
        tq.load(tmp_path / "a")


def test_a_missing_checkpoint_is_not_found(tmp_path):
    for url in (tmp_path / "nothing", tmp_path, "memory://nothing"):
        with pytest.raises(tq.NotFoundError):
            tq.load(url)


def small_state():
    weight = np.arange(3, dtype="float32")
    return {"w": weight, "tied": weight, "more": [np.arange(2, dtype="int8")], "step": 7}


def damaged_versions(content):
    for position, byte in enumerate(content):
        yield content[:position]
        for mask in (0x01, 0x20, 0xFF):
            yield content[:position] + bytes([byte ^ mask]) + content[position + 1 :]


@pytest.mark.parametrize("name", ["a.safetensors", "folder"])
def test_every_flip_and_truncation_gives_a_typed_error_or_the_right_values(name):
    root, state = f"memory://flips-{name}", small_state()
    tq.save(f"{root}/{name}", state, metadata={"k": "v"}, max_shard_size=12)
    refused = total = 0
    for url in [url for url in tq.fs.glob(f"{root}/**") if not tq.fs.isdir(url)]:
        with tq.open(url, "rb") as file:
            original = file.read()
        for content in (*damaged_versions(original), original):
            with tq.open(url, "wb") as file:
                file.write(content)
            total += 1
            try:
                loaded = tq.load(f"{root}/{name}")
            except (tq.DataLossError, tq.InvalidArgumentError, tq.UnimplementedError):
                refused += 1
            else:
                assert_same(loaded, state)
    assert total - 10 < refused < total


@pytest.mark.parametrize("name", ["a.safetensors", "folder"])
def test_a_flipped_bit_is_caught_by_every_read_that_touches_its_chunk(tmp_path, name):
    values = random_array((1024, 1024), "float32")
    tq.save(tmp_path / name, {"w": values})
    flip_byte(path := next(tmp_path.rglob("*.safetensors")), -1)
    with tq.open_checkpoint(tmp_path / name) as checkpoint:
        handle = checkpoint["w"]
        assert_same(handle[:900], values[:900])
        for read in (
            handle.read,
            checkpoint.verify,
            lambda: handle[-1, 0],
            lambda: handle[:, 3],
            lambda: handle.read(dtype="float16"),
            lambda: list(checkpoint.iter_tensors()),
            lambda: tq.load(tmp_path / name, mmap=True, verify=True),
            lambda: tq.load(tmp_path / name, into={"w": np.empty_like(values).T}),
        ):
            with (
                pytest.raises(tq.DataLossError, match=r"'w'.*verify=False") as caught,
                np.errstate(all="ignore"),
            ):
                read()
            assert (caught.value.url, caught.value.payload) == (str(path), {"tensor": "w"})
    assert tq.load(tmp_path / name, verify=False)["w"].tobytes()[:-1] == values.tobytes()[:-1]


def test_bytes_damaged_on_the_way_do_not_stay_in_the_cache():
    tq.save("memory://transit/a.safetensors", {"w": np.arange(1 << 18)})
    with tq.open("memory://transit/a.safetensors", "rb") as file:
        content = file.read()
    served = bytearray(content)
    served[-1] ^= 1

    def read(handle, offset, buffer):
        buffer[:] = served[offset : offset + len(buffer)]
        return len(buffer)

    ops = tq.PluginOps(
        filesystem=tq.FilesystemOps(
            init=lambda context: None, cleanup=id, new_random_access_file=lambda fs, path: None
        ),
        random_access_file=tq.RandomAccessFileOps(
            read=read, stat=lambda handle: tq.FileStat(len(content), version="1"), cleanup=id
        ),
    )
    tq.register_filesystem("noisy", ops)
    with pytest.raises(tq.DataLossError):
        tq.load("noisy://a")
    served[:] = content
    assert_same(tq.load("noisy://a"), {"w": np.arange(1 << 18)})
