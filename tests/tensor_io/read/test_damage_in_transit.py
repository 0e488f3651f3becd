"""A bit that is damaged on the way does not stay in the cache once anything has noticed it."""

import random
import warnings

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.filesystems._core.runtime import runtime
from tests.support.requirements import need_module
from tests.tensor_io.formats.damage.mutation import make_targets

TARGETS = [
    "npy", "npz", "npz-compressed", "gguf", "gguf-split", "torch-zip", "torch-legacy",
    "tensorflow-index", "tensorflow-data", "tensorflow-state", "ours-safetensors", "ours-npz",
    "ours-tensorflow", "ours-index", "index-pieces", "index-pytorch", "safetensors",
]  # fmt: skip


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    return make_targets(tmp_path_factory.mktemp("targets"))


def outcome(url):
    """The tensors or None, and the warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            tensors = {name: repr(t.tolist()) for name, t in tq.load(url, names="*").items()}
        except tq.Error:
            tensors = None
    return tensors, [str(w.message) for w in caught if w.category is UserWarning]


def flip_in_transit(relay, name, position, bit):
    def edit(reply):
        headers = {key.lower(): value for key, value in reply.headers.items()}
        start = int(headers.get("content-range", "bytes 0-").split()[1].partition("-")[0])
        if 0 <= position - start < len(body := bytearray(reply.body)):
            body[position - start] ^= 1 << bit
            reply.body = bytes(body)

    def is_for_file(request):
        return request.path.endswith(f"/{name}")

    relay.inject("reply", method="GET", when=is_for_file, times=float("inf"), edit=edit)


def upload(file, url):
    with tq.open(url, "wb") as remote:
        remote.write(file.read_bytes())


@pytest.mark.parametrize("name", TARGETS)
def test_the_load_after_a_noticed_flip_is_right(s3_relay, targets, tmp_path, name):
    target = targets[name]
    folder, rng = target.file.parent, random.Random(name)
    with tq.open_checkpoint(target.url) as checkpoint:
        checkpoint.prefetch()  # This opens every file of it.
        for name in [file.name for file in checkpoint._source._files]:
            upload(folder / name, f"{s3_relay.url}/m/{name}")
    url = f"{s3_relay.url}/m" + ("" if target.url == folder else f"/{target.url.name}")
    good, size, noticed = outcome(url), len(target.seed), 0
    assert good[0]
    backend, flipped = runtime.resolve(f"{s3_relay.url}/m/{target.file.name}", None)
    for position in (1, 26, size - 60, rng.randrange(size)):
        tq.configure(cache={"disk_dir": tmp_path / f"{position}"})
        runtime.forget(backend, flipped.path)
        flip_in_transit(s3_relay, target.file.name, position, rng.randrange(8))
        damaged = outcome(url)
        s3_relay.reset()
        if damaged[0] is None or damaged[1] != good[1]:
            noticed += 1
            assert outcome(url) == good, position
    assert noticed


@pytest.mark.parametrize("disk", [False, True])
def test_a_failure_far_from_the_index_drops_the_index_and_no_other_tensor(s3_relay, tmp_path, disk):
    state = {name: np.full(3 << 18, ord(name), "uint8") for name in "abc"}
    np.savez(path := tmp_path / "m.npz", **state)
    content = path.read_bytes()
    upload(path, url := f"{s3_relay.url}/m.npz")
    tq.configure(cache={"block_size": "64KiB", "disk_dir": tmp_path / "cache" if disk else None})
    flip_in_transit(s3_relay, "m.npz", content.index(b"PK\x01\x02") + 16, 0)  # The CRC of `a`.
    with tq.open_checkpoint(url) as checkpoint:
        checkpoint["b"].read()
        with pytest.raises(tq.DataLossError):
            checkpoint["a"].read()
    s3_relay.reset()
    assert np.array_equal(tq.load(url, names="a")["a"], state["a"])
    s3_relay.reset()
    tq.load(url, names="b")
    assert s3_relay.body_bytes < 1 << 17


def test_a_flip_that_only_a_decoder_notices_is_dropped(s3_relay, tmp_path):
    noise = np.random.default_rng(0).integers(0, 16, 1 << 20, "uint8")
    np.savez_compressed(path := tmp_path / "m.npz", a=noise)
    upload(path, url := f"{s3_relay.url}/m.npz")
    tq.configure(cache={"block_size": "64KiB", "disk_dir": tmp_path / "cache"})
    flip_in_transit(s3_relay, "m.npz", path.stat().st_size // 2, 3)
    with pytest.raises(tq.DataLossError):
        tq.load(url)
    s3_relay.reset()
    assert np.array_equal(tq.load(url)["a"], noise)


@pytest.mark.parametrize(
    "use",
    [
        lambda url: tq.load(url, names="w"),
        lambda url: tq.load(url, into={"w": np.empty((4, 6), "float32")}),
        lambda url: tq.open_checkpoint(url)["w"],
    ],
)
def test_a_name_that_was_damaged_without_a_checksum_is_dropped_when_it_is_missed(
    s3_relay, targets, tmp_path, use
):
    upload(targets["safetensors"].file, url := f"{s3_relay.url}/m")
    tq.configure(cache={"disk_dir": tmp_path})
    flip_in_transit(s3_relay, "m", 10, 0)
    with pytest.raises(tq.Error, match="'w'"):
        use(url)
    s3_relay.reset()
    use(url)


def test_a_placeholder_in_a_verified_pickle_leaves_the_index_cached(s3_relay, tmp_path):
    torch = need_module("torch")
    torch.save({"w": torch.ones(100_000), "dtype": torch.float16}, tmp_path / "a.pt")
    with tq.open(url := f"{s3_relay.url}/a.pt", "wb") as file:
        file.write((tmp_path / "a.pt").read_bytes())
    for _ in range(2):
        before = tq.stats().fetched_bytes
        with pytest.warns(UserWarning, match="placeholders"):
            tq.load(url)
    assert tq.stats().fetched_bytes - before < 1000
