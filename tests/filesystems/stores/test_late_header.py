"""One safetensors file goes to a store in one pass, with the parts of its header sent last."""

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.filesystems._core.runtime import runtime
from tests.filesystems.stores.test_gcs import is_multipart

MIB = 1 << 20


def source_file(tmp_path, nbytes, metadata=None):
    values = np.random.default_rng(0).integers(0, 256, nbytes, np.uint8)
    tq.save(path := tmp_path / "source.safetensors", {"w": values}, metadata=metadata)
    return path


def passes_to_save(store, path):
    """Saves the open checkpoint, whose values are fetched on demand as a device's are."""
    tq.configure(cache={"max_bytes": 0})
    with tq.open_checkpoint(path) as checkpoint:
        before, reports = tq.stats("file").fetched_bytes, []
        tq.save(store / "one.safetensors", checkpoint, progress=lambda *it: reports.append(it))
        nbytes = checkpoint["w"].nbytes
    assert store.get("one.safetensors") == path.read_bytes()
    assert max(reports) == (nbytes, nbytes)
    assert runtime.caches.budget.used == 0
    return round((tq.stats("file").fetched_bytes - before) / nbytes)


@pytest.mark.parametrize(
    ("nbytes", "header_bytes"),
    [(4 * MIB, 0), (17 * MIB, 0), (9 * MIB, 9 * MIB), (4 * MIB, 9 * MIB)],
    ids=["one request", "parts", "a header of two parts", "a header in the last part"],
)
def test_each_value_is_fetched_and_sent_once(store, tmp_path, nbytes, header_bytes):
    path = source_file(tmp_path, nbytes, {"notes": "x" * header_bytes})
    assert passes_to_save(store, path) == 1
    assert sum(it.sent_bytes for it in store.requests) < path.stat().st_size + (1 << 16)


def test_a_header_that_could_be_sent_without_a_copy_is_held_too(s3_relay, tmp_path):
    tq.configure(io={"max_concurrency": 1})
    path = source_file(tmp_path, MIB, {"notes": "x" * 17 * MIB})
    with tq.open_checkpoint(path) as checkpoint:
        tq.save(f"{s3_relay.url}/one.safetensors", checkpoint)
    assert s3_relay.get("one.safetensors") == path.read_bytes()


def test_all_writers_together_hold_back_at_most_a_quarter_of_the_budget(s3):
    tq.configure(io={"max_buffer_bytes": 100 * MIB})
    files = [tq.open_writable(f"{s3.url}/{n}", size_hint=20 * MIB) for n in range(5)]
    assert [file._overwriting(100) is not None for file in files] == [True] * 3 + [False] * 2
    for file in files:
        file.abort()
    assert (runtime.caches.budget.used, s3.unfinished_uploads()) == (0, [])


def test_a_small_budget_holds_no_part_back(store, tmp_path):
    tq.configure(io={"max_buffer_bytes": 16 * MIB})
    assert passes_to_save(store, source_file(tmp_path, 11 * MIB)) == 2


@pytest.mark.parametrize("store", ["gcs"], indirect=True)
def test_an_upload_that_must_be_in_order_is_sent_once(store, tmp_path):
    store.inject("status", when=is_multipart, status=403, times=2)
    assert passes_to_save(store, source_file(tmp_path, 11 * MIB)) == 2
    assert sum(it.sent_bytes for it in store.requests) < 12 * MIB


def test_a_source_that_fails_late_leaves_the_old_file(store, tmp_path):
    store.put("one.safetensors", b"old")
    path = source_file(tmp_path, 25 * MIB)
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    with tq.open_checkpoint(path) as checkpoint, pytest.raises(tq.DataLossError):
        tq.save(store / "one.safetensors", checkpoint)
    assert (store.get("one.safetensors"), runtime.caches.budget.used) == (b"old", 0)
    store.assert_no_upload_is_left()


def test_a_refused_first_part_publishes_nothing(s3_relay, tmp_path):
    s3_relay.inject("status", when=lambda it: it.query.get("partNumber") == "1", status=403)
    with pytest.raises(tq.PermissionDeniedError):
        tq.convert(source_file(tmp_path, 9 * MIB), f"{s3_relay.url}/one.safetensors")
    assert (s3_relay.keys(), s3_relay.unfinished_uploads()) == ([], [])
    assert runtime.caches.budget.used == 0
