"""What is particular to S3: its options, its error codes, and its two engines."""

import math

import pytest

import tensorquay as tq
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._plugins.s3 import store as s3_store
from tests.support.requirements import need_module
from tests.support.servers.s3 import KEY, SECRET

MIB = 1 << 20

only_s3 = pytest.mark.parametrize("store", ["s3"], indirect=True)
both_engines = pytest.mark.parametrize("source", ["s3", "obstore"], indirect=True)


def read(url, **options):
    with tq.open(url, "rb", storage_options=options) as file:
        return file.read()


def write(url, data, **options):
    with tq.open_writable(url, storage_options=options) as file:
        file.append(data)


def error_body(code):
    return f"<Error><Code>{code}</Code><Message>Details</Message></Error>".encode()


@both_engines
def test_the_engine_decides_who_fetches_ranges(source):
    source.put("a b/ü+%#?.bin", b"data")
    assert read(source / "a b/ü+%#?.bin") == b"data"
    (request,) = source.sent(source.is_read)
    assert ("Botocore" in request.headers["user-agent"]) == (source.kind == "s3")


@pytest.mark.parametrize("source", ["obstore"], indirect=True)
def test_obstore_takes_over_again_after_an_outage(source, data, delays):
    source.put("file", data)
    source.inject("status", when=source.is_read, headers={"Retry-After": "7"}, times=2)
    with tq.open_random_access(source / "file") as file:
        assert file.read_ranges([(0, 1)]) + file.read_ranges([(3 * MIB, 1)]) == [
            data[:1],
            data[3 * MIB :][:1],
        ]
    by_botocore = ["Botocore" in r.headers["user-agent"] for r in source.sent(source.is_read)]
    assert (by_botocore, delays[-1]) == ([False, True, True, False], 7)


def test_an_unknown_engine_is_refused(s3):
    with pytest.raises(tq.InvalidArgumentError, match="'botocore' or 'obstore'"):
        read(f"{s3.url}/file", engine="rust")


@both_engines
@pytest.mark.parametrize("given", ["environment", "profile", "client_kwargs", "boto3", "aio"])
def test_credentials_come_from_the_usual_places(source, given, monkeypatch, tmp_path):
    options = {"engine": "obstore" if source.kind == "obstore" else "s3fs"}
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    tq.configure(filesystems={"s3": None})
    if given != "environment":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "not-this-one")
    if given == "profile":
        lines = [f"{name} = {value}" for name, value in keys.items()]
        (tmp_path / "credentials").write_text("\n".join(["[work]", *lines]))
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
        options["profile"] = "work"
    elif given == "client_kwargs":
        options["client_kwargs"] = keys
    elif given == "boto3":
        options["session"] = need_module("boto3").Session(**keys)
    elif given == "aio":
        options["session"] = need_module("aiobotocore.session").AioSession()
        options["session"].set_credentials(KEY, SECRET)
    source.put("file", b"data")
    assert read(source / "file", **options) == b"data"
    assert all(f"Credential={KEY}/" in r.headers["authorization"] for r in source.requests)


def test_pasted_keys_lose_their_line_ends(s3):
    s3.put("file", b"data")
    assert read(f"{s3.url}/file", key=f"{KEY}\n", secret=f" {SECRET}\r\n") == b"data"


def test_having_no_credentials_says_how_to_give_some(s3_relay, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(tq.UnauthenticatedError, match=r"AWS_PROFILE.*anon=True"):
        read(f"{s3_relay.url}/file")
    assert s3_relay.requests == []


def test_an_error_that_the_caller_is_handling_is_not_taken_for_ours(s3, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    try:
        tq.fs.stat("memory://no/local/copy")
    except tq.NotFoundError:
        with pytest.raises(tq.UnauthenticatedError):
            tq.fs.exists(f"{s3.url}/file")
        with pytest.raises(tq.InvalidArgumentError, match="mistyped"):
            tq.fs.exists(f"{s3.url}/file", storage_options={"profile": "mistyped"})


@both_engines
def test_anonymous_requests_are_not_signed(source):
    statement = '"Effect": "Allow", "Principal": "*", "Action": "s3:*"'
    statement += f', "Resource": "arn:aws:s3:::{source.bucket}/*"'
    policy = f'{{"Version": "2012-10-17", "Statement": [{{{statement}}}]}}'
    source.client.put_bucket_policy(Bucket=source.bucket, Policy=policy)
    source.client.put_object(Bucket=source.bucket, Key="file", Body=b"data", ACL="public-read")
    assert read(source / "file", anon=True) == b"data"
    assert [request.headers.get("authorization") for request in source.requests] == [None, None]


@both_engines
def test_extra_arguments_reach_the_requests_that_take_them(source, content):
    extra = {"ContentType": "text/x-weights", "Metadata": {"owner": "me"}}
    options = {"requester_pays": True, "s3_additional_kwargs": extra}
    write(source / "file", content, **options)
    assert read(source / "file", **options) == content
    stored = source.client.head_object(Bucket=source.bucket, Key="file")
    metadata = {name.lower(): value for name, value in stored["Metadata"].items()}
    assert (stored["ContentType"], metadata["owner"]) == ("text/x-weights", "me")
    assert {request.headers["x-amz-request-payer"] for request in source.requests} == {"requester"}


@only_s3
def test_a_store_without_the_newer_checksums_gets_md5(store, content, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    write(store / "file", content)
    assert store.get("file") == content
    for request in store.sent(lambda request: request.method == "PUT"):
        assert "content-md5" in request.headers
        assert [name for name in request.headers if "checksum" in name] == []


@both_engines
def test_a_store_that_refuses_conditions_is_still_read_at_one_version(source, data):
    source.put("file", data)
    options = {"local_expiry_check": True}
    with tq.open_random_access(source / "file", storage_options=options) as file:
        assert file.read(0, 9) == data[:9]
        source.put("file", data[::-1])
        with pytest.raises(tq.AbortedError):
            file.read(2 * MIB, 9)
    assert [request for request in source.requests if "if-match" in request.headers] == []


@only_s3
def test_a_store_that_wants_equal_parts_gets_them(store, large):
    write(store / "file", large, fixed_upload_size=True, default_block_size=6 * MIB)
    assert {part.query["partNumber"]: part.sent_bytes for part in store.sent(store.is_part)} == {
        "1": 6 * MIB,
        "2": len(large) - 6 * MIB,
    }


@both_engines
def test_an_old_version_can_be_read_but_not_written(source):
    versioning = {"Status": "Enabled"}
    source.client.put_bucket_versioning(Bucket=source.bucket, VersioningConfiguration=versioning)
    old = source.client.put_object(Bucket=source.bucket, Key="file", Body=b"old")["VersionId"]
    source.put("file", b"newer")
    assert read(source / f"file?versionId={old}", version_aware=True) == b"old"
    with pytest.raises(tq.InvalidArgumentError, match="leave out the versionId"):
        write(source / f"file?versionId={old}", b"", version_aware=True)


@both_engines
@pytest.mark.parametrize(
    ("status", "code", "error"),
    [
        (400, "ExpiredToken", tq.UnauthenticatedError),
        (400, "RequestTimeout", tq.UnavailableError),
        (416, "InvalidRange", tq.AbortedError),
    ],
)
def test_a_code_says_more_than_its_status(source, status, code, error):
    source.put("file", b"data")
    source.inject("status", method="GET", status=status, body=error_body(code), times=math.inf)
    with pytest.raises(error):
        read(source / "file")


@only_s3
def test_an_error_inside_a_200_is_not_a_commit(store, large):
    store.inject("status", when=store.is_commit, status=200, body=error_body("InternalError"))
    write(store / "file", large)
    assert (store.get("file"), len(store.sent(store.is_commit))) == (large, 2)


@only_s3
@pytest.mark.parametrize("fails", [False, True])
def test_a_large_copy_goes_in_parts_on_the_server(store, large, monkeypatch, fails):
    monkeypatch.setattr(s3_store, "LARGEST_SINGLE_COPY", MIB)
    monkeypatch.setattr(s3_store, "COPY_PART", 5 * MIB)
    store.client.put_object(Bucket=store.bucket, Key="source", Body=large, ContentType="a/b")
    if fails:
        store.inject("status", status=403, when=lambda r: r.query.get("partNumber") == "2")
        with pytest.raises(tq.PermissionDeniedError):
            tq.fs.copy(store / "source", store / "target")
        assert store.keys() == ["source"]
    else:
        tq.fs.copy(store / "source", store / "target")
        copied = store.client.get_object(Bucket=store.bucket, Key="target")
        assert (copied["Body"].read(), copied["ContentType"]) == (large, "a/b")
        assert [part.sent_bytes for part in store.sent(store.is_part)] == [0, 0, 0]
    store.assert_no_upload_is_left()


def test_unfinished_uploads_are_those_of_one_folder_of_one_bucket(s3, s3_server):
    other = s3_server.new_bucket()
    for bucket, key in (s3, "run/a"), (s3, "run/ab"), (s3, "run2/b"), (other, "run/c"):
        bucket.client.create_multipart_upload(Bucket=bucket.bucket, Key=key)
    backend, folder = runtime.resolve(f"{s3.url}/run", None)
    uploads = backend.call("get_unfinished_uploads", folder.path)
    assert [path for path, _, _ in uploads] == [f"{s3.bucket}/run/a", f"{s3.bucket}/run/ab"]
    for path, upload, _ in uploads:
        backend.call("abort_upload", path, upload)
    assert (s3.unfinished_uploads(), other.unfinished_uploads()) == (["run2/b"], ["run/c"])


def test_a_listing_follows_every_page(s3):
    keys = [f"folder/{number}" for number in range(5)]
    for key in keys:
        s3.put(key, b"")
    store = runtime.backend("s3").fs.store
    assert [key for key, _ in store.scan(s3.bucket, "folder/", recursive=True, page_size=2)] == keys
