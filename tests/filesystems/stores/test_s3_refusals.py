"""What S3 and its imitators refuse: the errors, and what is done about them."""

import math
import sys
import threading
import time
import traceback
from email.utils import formatdate
from functools import partial

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.filesystems._core import backend
from tensorquay.filesystems._core.retry import RetryPolicy
from tests.support import command
from tests.support.servers.relay import Relay, Reply, run_relay
from tests.support.servers.s3 import KEY, SECRET, run_moto

only_s3 = pytest.mark.parametrize("store", ["s3"], indirect=True)
both_engines = pytest.mark.parametrize("source", ["s3", "obstore"], indirect=True)
STATE = {"a": np.arange(4)}


def body(code, message="Details"):
    return f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


def refuse(store, status, code, message="Details", **details):
    store.inject("status", status=status, body=body(code, message), times=math.inf, **details)


def read(url, **options):
    with tq.open(url, "rb", storage_options=options) as file:
        return file.read()


def write(url, data, **options):
    with tq.open_writable(url, storage_options=options) as file:
        file.append(data)


@only_s3
def test_an_error_keeps_the_reason_and_names_the_request(store, content):
    reason = (
        "User: arn:aws:sts::123456789012:assumed-role/trainer/job is not authorized to perform: "
        "kms:GenerateDataKey on resource: arn:aws:kms:us-east-1:123456789012:key/1234abcd"
    )
    refuse(store, 403, "AccessDenied", reason, when=lambda r: r.method in ("PUT", "POST"))
    with pytest.raises(tq.PermissionDeniedError) as caught:
        write(store / "file", content)
    request = "PutObject" if content == b"new" else "CreateMultipartUpload"
    assert f"{request} with: {reason} (HTTP 403 AccessDenied)" in str(caught.value)
    assert caught.value.payload["request"] == request


@both_engines
def test_a_reason_is_kept_without_the_keys_that_it_quotes(source, monkeypatch):
    def quote(reply):
        signed = source.requests[-1].headers["authorization"]
        hidden.append(signed.rpartition("=")[2])
        reason = f"needs kms:Decrypt; got {signed} from {KEY}, {SECRET} and {token}"
        vars(reply).update(vars(Reply(403, {}, body("AccessDenied", reason))))

    source.put("file", b"data")
    monkeypatch.setenv("AWS_SESSION_TOKEN", token := "session/token+for=tests")
    source.inject("status", method="HEAD", status=200, headers=stat_headers(), times=math.inf)
    source.inject("reply", when=source.is_read, edit=quote)
    hidden = [KEY, SECRET, token]
    use_the_environment(source)
    with pytest.raises(tq.PermissionDeniedError, match="GetObject with: needs kms:D") as caught:
        read(source / "file")
    told = "".join(traceback.format_exception(caught.value)) + repr(caught.value.payload)
    assert [secret for secret in hidden if secret in told] == []


def stat_headers():
    return {"ETag": '"tag"', "Last-Modified": formatdate(0, usegmt=True), "content-length": "4"}


def use_the_environment(source):
    tq.configure(filesystems={"s3": None})
    tq.configure(filesystems={"s3": {"engine": source.options.get("engine", "botocore")}})


@only_s3
def test_clock_skew_is_called_that(store):
    date = formatdate(time.time() + 3 * 3600, usegmt=True)
    refuse(store, 403, "RequestTimeTooSkewed", headers={"Date": date})
    with pytest.raises(tq.UnauthenticatedError, match=r"clock skew.* 1(80|79) minutes"):
        tq.load(store / "folder")


@only_s3
@pytest.mark.parametrize(
    "answer",
    [
        (400, "InvalidArgument", "Unsupported header 'x-amz-checksum-crc32c' received"),
        (501, "NotImplemented", "A header you provided implies functionality that is missing"),
    ],
)
def test_refused_checksums_name_the_setting(store, content, answer):
    refuse(store, *answer, when=lambda request: "x-amz-checksum" in str(request.headers))
    with pytest.raises(tq.Error, match="AWS_REQUEST_CHECKSUM_CALCULATION=when_required"):
        write(store / "file", content)


@both_engines
def test_a_refused_if_match_names_the_setting(source):
    source.put("file", b"data")
    refuse(source, 501, "NotImplemented", when=lambda request: "if-match" in request.headers)
    with pytest.raises(tq.UnimplementedError, match="local_expiry_check=True"):
        read(source / "file")
    assert read(source / "file", local_expiry_check=True) == b"data"


@both_engines
@pytest.mark.parametrize("method", ["HEAD", None], ids=["whole objects", "ranges too"])
def test_weak_etags_name_the_setting(source, method):
    def weaken(reply):
        if "etag" in reply.headers:
            reply.headers["etag"] = f"W/{reply.headers['etag']}"

    source.put("file", b"data")
    source.inject("reply", method=method, edit=weaken, times=math.inf)
    with pytest.raises(tq.FailedPreconditionError, match=r"weak ETag.*local_expiry_check=True"):
        read(source / "file")
    options = {"local_expiry_check": True}
    tq.fs.copy(source / "file", source / "copy", storage_options=options)
    assert read(source / "copy", **options) == b"data"
    with tq.open_random_access(source / "copy", storage_options=options) as file:
        source.put("copy", b"next")
        tq.flush_caches()
        with pytest.raises(tq.AbortedError):
            file.read(0, 4)


@only_s3
@pytest.mark.parametrize("code", ["SecondLevelDomainForbidden", "PathStyleDomainForbidden"])
def test_a_store_that_wants_virtual_hosts_names_the_setting(store, code):
    refuse(store, 403, code)
    for operation in tq.load, partial(tq.save, state=STATE), tq.fs.listdir:
        with pytest.raises(tq.FailedPreconditionError, match="'addressing_style': 'virtual'"):
            operation(store / "folder")


@pytest.fixture(params=["environment", "file"])
def set_keys(request, source, monkeypatch, tmp_path):
    def set_keys(key, secret):
        if request.param == "environment":
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
        else:
            lines = "[default]", f"aws_access_key_id={key}", f"aws_secret_access_key={secret}"
            (tmp_path / "credentials").write_text("\n".join(lines))

    if not source.is_minio:
        pytest.skip("moto checks no signature")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    use_the_environment(source)
    return set_keys


@both_engines
def test_keys_that_are_supplied_or_corrected_are_picked_up(source, set_keys):
    run = tq.CheckpointManager(source / "run")
    for keys in None, ("mistyped", SECRET), (KEY, "mistyped"):
        if keys:
            set_keys(*keys)
        with pytest.raises(tq.UnauthenticatedError):
            run.save(1, STATE)
    set_keys(KEY, SECRET)
    run.save(1, STATE)
    assert list(run.load()["a"]) == [0, 1, 2, 3]


@both_engines
@pytest.mark.parametrize("answer", [(400, "ExpiredToken"), (403, "InvalidAccessKeyId")])
@pytest.mark.parametrize("next_is", ["read", "write", "stat"])
def test_open_files_go_on_with_renewed_keys(source, set_keys, answer, next_is):
    def is_old(request):
        return "Credential=old-key/" in request.headers["authorization"]

    source.put("file", b"data")
    real = source.client.head_object(Bucket=source.bucket, Key="file")["ETag"]
    set_keys("old-key", "old-secret")
    source.inject("status", method="HEAD", status=200, headers={**stat_headers(), "ETag": real})
    source.inject("status", status=403, when=lambda r: "list-type" in r.query)  # A writer's check.
    refuse(source, *answer, when=is_old)
    with tq.open_random_access(source / "file") as reader:
        with tq.open_writable(source / "new") as writer:
            set_keys(KEY, SECRET)
            if next_is == "read":
                assert reader.read(0, 4) == b"data"
            elif next_is == "stat":
                assert tq.fs.stat(source / "file").size == 4
            writer.append(b"written")
        assert source.get("new") == b"written"


@only_s3
def test_keys_in_the_options_are_never_swapped_for_the_environments(store):
    refuse(store, 403, "InvalidAccessKeyId", when=lambda r: KEY not in r.headers["authorization"])
    with pytest.raises(tq.UnauthenticatedError):
        tq.fs.listdir(store.url, storage_options={"key": "another-key"})
    assert len(store.requests) == 1


class Clock(threading.local):
    """Each thread's time, which passes only in the pauses between attempts."""

    now = 0.0

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch, delays):
    clock = Clock()
    policy = partial(RetryPolicy, sleep=clock.sleep, clock=lambda: clock.now)
    monkeypatch.setattr(backend, "RetryPolicy", policy)
    return clock


@only_s3
@pytest.mark.parametrize(
    "when",
    [
        lambda request: True,
        lambda request: request.method == "PUT",
        lambda request: request.method == "PUT" and request.path.endswith(".json"),
    ],
    ids=["everything", "shards", "the index"],
)
def test_a_save_outlasts_throttling(store, clock, when):
    tq.configure(io={"max_concurrency": 1})
    store.inject("status", body=body("SlowDown"), when=when, times=9)
    tq.save(store / "folder", STATE)
    assert list(tq.load(store / "folder")["a"]) == [0, 1, 2, 3]


@both_engines
@pytest.mark.parametrize(
    "fault",
    [
        {"body": body("SlowDown")},
        {"body": body("SlowDown"), "method": "GET"},
        {"status": 429},
        {"headers": {"Retry-After": "0"}},
        {"method": "HEAD", "headers": {"x-amz-request-id": "1"}},
    ],
    ids=["SlowDown", "of ranges", "429", "Retry-After", "of HEAD"],
)
def test_throttling_ends_at_the_deadline_or_at_retries_that_are_set(source, clock, fault):
    def attempts():
        with pytest.raises(tq.UnavailableError) as caught:
            read(source / "file")
        return caught.value.payload["attempts"]

    source.put("file", b"data")
    source.inject("status", **fault, times=math.inf)
    assert 12 <= attempts() <= 19  # Pauses of 0.1 to 20 s fill the 120 s.
    tq.configure(io={"retries": 5})
    assert attempts() == 6


@pytest.fixture(scope="module")
def moto():
    """Unlike MinIO, and like S3, it lists the keys below an object."""
    with run_moto() as server:
        yield server


def test_an_empty_object_does_not_hide_the_folder_of_its_name(moto):
    bucket = moto.new_bucket()
    tq.configure(filesystems={"s3": bucket.options})
    run = tq.CheckpointManager(url := f"{bucket.url}/run", keep=2)
    run.save(1, STATE)
    for key in "run", "run/step-00000001", "empty":
        bucket.put(key, b"")
    assert (tq.fs.isdir(url), tq.fs.stat(url).is_directory) == (True, True)
    assert list(tq.load(f"{url}/step-00000001")["a"]) == [0, 1, 2, 3]
    for step in 1, 2, 3:
        run.save(step, STATE)
    assert run.steps() == [2, 3]
    assert command.run("cp", "-r", url, f"{bucket.url}/copy").exit_code == 0
    assert tq.CheckpointManager(f"{bucket.url}/copy").steps() == [2, 3]
    for folder in "run", "copy":
        tq.fs.rmtree(f"{bucket.url}/{folder}")
    assert (bucket.keys(), read(f"{bucket.url}/empty")) == (["empty"], b"")


def test_a_load_looks_below_an_empty_object_though_no_listing_does(s3):
    tq.save(f"{s3.url}/folder", STATE)
    s3.put("folder", b"")
    s3.put("empty", b"")
    assert list(tq.load(f"{s3.url}/folder")["a"]) == [0, 1, 2, 3]
    with pytest.raises(tq.DataLossError, match="is empty"):
        tq.load(f"{s3.url}/empty")


class DirectoryBucket(Relay):
    """Lists uploads as S3 Express does, by the API reference of ListMultipartUploads."""

    def serve(self, request, forward):
        if request.method != "GET" or "uploads" not in request.query:
            return forward()
        prefix = request.query.get("prefix", "")
        if prefix[-1:] not in ("", "/") or "upload-id-marker" in request.query:
            return Reply(400, {}, body("InvalidRequest", "The prefix must end in a delimiter"))
        found = [(key, upload) for key, upload in self.uploads if key.startswith(prefix)]
        page = int(request.query.get("key-marker", 0))
        items = "".join(
            f"<Upload><Key>{key}</Key><UploadId>{upload}</UploadId>"
            "<Initiated>2020-01-01T00:00:00Z</Initiated></Upload>"
            for key, upload in found[page : page + 1]
        )
        more = f"<IsTruncated>{str(page + 1 < len(found)).lower()}</IsTruncated>"
        result = f"{more}<NextKeyMarker>{page + 1}</NextKeyMarker>{items}"
        return Reply(200, {}, f"<Result>{result}</Result>".encode())


@pytest.mark.parametrize(("folder", "left"), [("/run", ["other/c"]), ("", [])])
def test_gc_ends_the_uploads_of_a_directory_bucket(s3, monkeypatch, folder, left):
    start = partial(s3.client.create_multipart_upload, Bucket=s3.bucket)
    with run_relay(s3.endpoint, DirectoryBucket) as relay:
        relay.uploads = [(key, start(Key=key)["UploadId"]) for key in ("run/b", "other/c", "run/a")]
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.endpoint)
        assert command.run("gc", s3.url + folder, "--delete").exit_code == 0
    assert s3.unfinished_uploads() == left


@pytest.mark.parametrize("engine", [None, "botocore", "s3fs"])
def test_the_default_engine_needs_neither_s3fs_nor_aiobotocore(s3, monkeypatch, engine):
    for module in "s3fs", "aiobotocore":
        monkeypatch.setitem(sys.modules, module, None)
    tq.save(f"{s3.url}/folder", STATE, storage_options={"engine": engine})
    assert list(tq.load(f"{s3.url}/folder", storage_options={"engine": engine})["a"]) == [
        0,
        1,
        2,
        3,
    ]


@only_s3
def test_refused_keys_are_reported_before_anything_is_written(store):
    refuse(store, 403, "InvalidAccessKeyId")
    with pytest.raises(tq.UnauthenticatedError):
        tq.open_writable(store / "file")
