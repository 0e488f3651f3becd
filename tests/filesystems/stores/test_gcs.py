"""The requests that we send to Cloud Storage. The emulator checks few of them itself."""

import json
import math
import threading
from datetime import timedelta

import numpy as np
import pytest

import tensorquay as tq
from tests.support.command import run
from tests.support.servers.gcs_multipart import Upload, crc

MIB = 1 << 20

pytestmark = pytest.mark.parametrize("store", ["gcs"], indirect=True)


def write(url, data, **options):
    with tq.open_writable(url, **options) as file:
        file.append(data)


def is_multipart(request):
    return "uploads" in request.query


def ranges(store):
    return [r.headers["content-range"] for r in store.requests if r.method == "PUT"]


def test_a_read_asks_for_the_stored_bytes_of_one_generation(store, data):
    store.put("a b/ü#?", data)
    with tq.open_random_access(store / "a b/ü#?") as file:
        assert file.read(0, 5) == data[:5]
    request = store.requests[-1]
    assert request.path == f"/download/storage/v1/b/{store.bucket}/o/a b/ü#?"
    assert request.query == {"alt": "media", "generation": tq.fs.stat(store / "a b/ü#?").version}
    assert request.headers["accept-encoding"] == "gzip"


def test_a_small_write_is_one_request_with_its_checksum(store):
    bodies = []
    store.inject("request", method="POST", edit=lambda request, body: bodies.append(body))
    write(store / "file", b"data")
    (request,) = store.sent(lambda request: request.method != "GET")
    assert request.query == {"uploadType": "multipart", "name": "file"}
    description = json.loads(bodies[0].split(b"\r\n")[3])
    assert (description["name"], description["crc32c"]) == ("file", crc(b"data"))


def test_the_parts_of_one_shard_are_in_flight_together(store):
    together = threading.Barrier(3)

    def wait_for_the_others(request, body):
        together.wait(60)

    store.inject("request", when=store.is_part, edit=wait_for_the_others, times=3)
    state = {"weight": np.arange(17 * MIB // 8)}
    tq.save(store / "model", state)
    assert (together.broken, tq.stats().retries) == (False, 0)
    np.testing.assert_equal(tq.load(store / "model"), state)


def test_a_large_write_carries_checksums_and_stores_no_other_object(store, large):
    write(store / "a b/ü#?&+%41", large)
    parts = sorted(store.sent(store.is_part), key=lambda request: request.query["partNumber"])
    sent = [request.headers["x-goog-hash"] for request in (*parts, *store.sent(store.is_commit))]
    pieces = large[: 5 * MIB], large[5 * MIB : 10 * MIB], large[10 * MIB :], large
    assert sent == [f"crc32c={crc(piece)}" for piece in pieces]
    assert (store.keys(), store.get("a b/ü#?&+%41")) == (["a b/ü#?&+%41"], large)
    assert not store.sent(lambda request: request.method == "DELETE")


def test_a_part_that_is_damaged_on_the_way_is_sent_again(store, large):
    store.inject("request", when=store.is_part, edit=lambda request, body: b"?" + body[1:])
    write(store / "file", large)
    assert (store.get("file"), tq.stats().retries) == (large, 1)


def test_a_multipart_upload_whose_last_reply_is_lost_is_known_for_ours(store, large):
    with tq.open_writable(store / "file") as file:
        file.append(large)
        store.inject("lost_reply", when=store.is_commit)
        store.inject("status", method="GET")
    assert [request.status for request in store.sent(store.is_commit)] == [None, 404]
    assert store.get("file") == large


def test_a_multipart_upload_that_was_ended_publishes_nothing(store, large):
    store.inject(
        "request", when=store.is_commit, edit=lambda *_: store.multipart.unfinished.clear()
    )
    with pytest.raises(tq.AbortedError, match="write the file again"):
        write(store / "file", large)
    assert store.keys() == []


@pytest.mark.parametrize("status", [400, 403, 404, 405, 501])
def test_where_multipart_uploads_are_refused_a_resumable_one_is_made(store, large, status):
    store.inject("status", when=is_multipart, status=status)
    write(store / "file", large)
    assert (store.get("file"), len(ranges(store)), tq.stats().retries) == (large, 3, 0)


def test_the_emulator_by_itself_still_takes_large_writes_and_gc(store, large):
    tq.configure(filesystems={"gs": {**store.options, "endpoint_url": store.emulator}})
    write(store / "run/file", large)
    assert run("gc", store / "run").exit_code == 0
    assert (store.get("run/file"), tq.stats().retries) == (large, 0)


def test_minio_takes_our_multipart_upload(store, s3, large):
    """Google's protocol is that of S3, so MinIO checks it independently of our own stand-in."""
    if not s3.is_minio:
        pytest.skip("needs MinIO")
    everything = {"Action": "s3:*", "Resource": f"arn:aws:s3:::{s3.bucket}/*"}
    policy = {
        "Version": "2012-10-17",
        "Statement": [{"Effect": "Allow", "Principal": "*", **everything}],
    }
    s3.client.put_bucket_policy(Bucket=s3.bucket, Policy=json.dumps(policy))
    options = {"endpoint_url": s3.endpoint}
    write(f"gs://{s3.bucket}/a b/ü", large, storage_options=options)
    with tq.open_writable(f"gs://{s3.bucket}/dropped", storage_options=options) as file:
        file.append(large)
        file.abort()
    assert (s3.keys(), s3.get("a b/ü"), s3.unfinished_uploads()) == (["a b/ü"], large, [])


def test_gc_ends_the_old_uploads_below_its_folder(store):
    uploads, store.multipart.page_size = store.multipart.unfinished, 1
    for name, key in {"1": "run/a", "2": "run/a", "3": "run/b/ü &", "outside": "run2/a"}.items():
        uploads[name] = Upload(key, {})
        uploads[name].started -= timedelta(days=30)
    uploads["recent"] = Upload("run/c", {})
    assert run("gc", "--delete", store / "run").exit_code == 0
    assert sorted(uploads) == ["outside", "recent"]


def test_gc_goes_on_without_the_right_to_list_uploads(store):
    store.put("run/file", b"x")
    store.inject("status", when=is_multipart, status=403, times=math.inf)
    result = run("gc", store / "run")
    assert result.exit_code == 0
    assert "storage.multipartUploads.list" in result.stderr


def test_gc_goes_on_where_the_server_lists_objects_for_uploads(store):
    store.put("run/file", b"x")
    objects = b"<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>"
    store.inject("status", when=is_multipart, status=200, body=objects, times=math.inf)
    assert run("gc", store / "run").exit_code == 0


def test_a_large_exclusive_write_is_resumable_and_ends_with_the_checksum_of_all_of_it(store, large):
    write(store / "file", large, exclusive=True)
    (start,) = store.sent(lambda request: request.method == "POST")
    assert start.query == {"uploadType": "resumable", "name": "file", "ifGenerationMatch": "0"}
    assert ranges(store) == [
        f"bytes 0-{5 * MIB - 1}/*",
        f"bytes {5 * MIB}-{10 * MIB - 1}/*",
        f"bytes {10 * MIB}-{len(large) - 1}/{len(large)}",
    ]
    assert store.requests[-1].headers["x-goog-hash"] == f"crc32c={crc(large)}"


def test_what_the_server_did_not_keep_of_a_part_is_sent_again(store, large):
    def keep_one_mebibyte(request, body):
        request.headers["content-range"] = f"bytes 0-{MIB - 1}/*"
        return body[:MIB]

    store.inject("request", when=store.is_part, edit=keep_one_mebibyte)
    write(store / "file", large, exclusive=True)
    assert ranges(store)[1] == f"bytes {MIB}-{5 * MIB - 1}/*"
    assert store.get("file") == large
    assert store.requests[-1].headers["x-goog-hash"] == f"crc32c={crc(large)}"


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        ({"status": 308, "headers": {"Range": f"bytes=0-{99 * MIB}"}}, tq.DataLossError),
        ({"status": 200, "body": b"{}"}, tq.DataLossError),
        ({"status": 410}, tq.AbortedError),
    ],
    ids=["more than was sent", "finished early", "expired"],
)
def test_a_session_that_goes_astray_publishes_nothing(store, large, reply, error):
    store.inject("status", when=store.is_part, **reply)
    with pytest.raises(error):
        write(store / "file", large, exclusive=True)
    assert store.keys() == []


def test_a_copy_goes_on_until_the_server_is_done(store):
    store.put("source", b"data")
    unfinished = json.dumps({"done": False, "rewriteToken": "next"}).encode()
    store.inject("status", method="POST", status=200, body=unfinished)
    tq.fs.rename(store / "source", store / "target")
    posts = store.sent(lambda request: request.method == "POST")
    assert [request.query.get("rewriteToken") for request in posts] == [None, "next"]
    assert (store.keys(), store.get("target")) == (["target"], b"data")


def test_a_listing_follows_every_page(store):
    store.put("folder/b", b"x")
    first = {"prefixes": ["folder/a/"], "nextPageToken": "more"}
    store.inject("status", status=200, body=json.dumps(first).encode())
    assert tq.fs.listdir(store / "folder") == ["a", "b"]
    assert [request.query.get("pageToken") for request in store.requests] == [None, "more"]


def test_a_rate_limit_is_retried_though_its_status_is_that_of_a_denial(store):
    refusal = {"error": {"message": "slow", "errors": [{"reason": "rateLimitExceeded"}]}}
    store.inject("status", status=403, body=json.dumps(refusal).encode())
    assert not tq.fs.exists(store / "file")
    assert tq.stats().retries == 1


@pytest.mark.parametrize(("payer", "project"), [(True, "test"), ("another", "another")])
def test_the_requester_pays_for_every_request(store, content, payer, project):
    write(store / "file", content, storage_options={"requester_pays": payer})
    named = {r.query.get("userProject") or r.headers["x-goog-user-project"] for r in store.requests}
    assert named == {project}
