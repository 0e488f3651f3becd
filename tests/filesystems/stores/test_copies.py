"""Copies, moves and deletions touch exactly the names that they are given."""

import math
import tracemalloc

import pytest

import tensorquay as tq


def test_a_copy_within_a_store_moves_no_bytes_through_us(store, data):
    store.put("source", data)
    tq.fs.copy(store / "source", store / "folder/target")
    assert store.get("folder/target") == data
    assert store.body_bytes + sum(request.sent_bytes for request in store.requests) < 10_000


def test_a_copy_replaces_its_target(store, data):
    store.put("source", data)
    store.put("target", b"old")
    tq.fs.copy(store / "source", store / "target")
    assert store.get("target") == data


def test_a_server_side_copy_names_the_version_of_its_source(store):
    store.put("source", b"data")
    tq.fs.copy(store / "source", store / "target")
    (copy,) = store.sent(lambda request: request.method in ("PUT", "POST"))
    said = copy.headers | copy.query
    names = "x-amz-copy-source-if-match", "x-ms-source-if-match", "sourceGeneration"
    versions = [said[name].strip('"') for name in names if name in said]
    assert versions == [tq.fs.stat(store / "source").version]


@pytest.mark.parametrize("operation", [tq.fs.copy, tq.fs.rename])
def test_moving_a_file_onto_itself_keeps_it(store, operation):
    store.put("folder/file", b"kept")
    for spelling in "folder/file", "folder//file", "folder/./file":
        operation(store / "folder/file", store / spelling)
    assert (store.keys(), store.get("folder/file")) == (["folder/file"], b"kept")


def test_moving_a_file_onto_itself_under_another_scheme_keeps_it(store):
    store.put("file", b"kept")
    tq.register_fsspec("twin", store.scheme, **store.options)
    tq.fs.rename(store / "file", f"twin://{store.bucket}/file")
    assert (store.keys(), store.get("file")) == (["file"], b"kept")


def test_a_failed_move_loses_neither_side(store):
    store.put("source", b"new")
    store.put("target", b"old")
    store.inject("status", when=lambda request: request.method in ("PUT", "POST"), times=math.inf)
    with pytest.raises(tq.UnavailableError):
        tq.fs.rename(store / "source", store / "target")
    assert (store.get("source"), store.get("target")) == (b"new", b"old")


def test_names_are_never_patterns(store):
    for key in "w1", "w[1]", "w*":
        store.put(key, key.encode())
    tq.fs.copy(store / "w[1]", store / "copied")
    tq.fs.rename(store / "w*", store / "moved")
    tq.fs.remove(store / "w[1]")
    assert (keys := store.keys()) == ["copied", "moved", "w1"]
    assert list(map(store.get, keys)) == [b"w[1]", b"w*", b"w1"]


def test_a_tree_is_deleted_without_its_namesakes(store):
    for key in "run/a", "run/deep/b", "run2/a", "run.txt":
        store.put(key, b"x")
    tq.fs.rmtree(store / "run")
    assert store.keys() == ["run.txt", "run2/a"]


def test_a_copy_streams_from_one_store_to_the_next(s3, gcs, azure, large):
    tq.configure(filesystems={"gs": gcs.options})
    s3.put("first", large)
    tq.fs.copy(f"{s3.url}/first", f"{gcs.url}/file")
    tq.fs.rename(f"{gcs.url}/file", f"{azure.url}/file")
    tq.fs.rename(f"{azure.url}/file", f"{s3.url}/last")
    assert (s3.get("last"), gcs.keys(), azure.keys()) == (large, [], [])


def test_a_copy_between_stores_holds_about_the_buffer_budget(s3, azure):
    """No relay is in the way, because its memory would count."""
    budget, size = 12 << 20, 60 << 20
    tq.configure(io={"max_buffer_bytes": budget})
    s3.put("first", bytes(size))
    assert not tq.fs.exists(f"{s3.url}/last") | tq.fs.exists(f"{azure.url}/file")  # Connects.
    tracemalloc.start()
    try:
        tq.fs.copy(f"{s3.url}/first", f"{azure.url}/file")
        tq.fs.copy(f"{azure.url}/file", f"{s3.url}/last")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * budget
    assert s3.get("last") == bytes(size)
