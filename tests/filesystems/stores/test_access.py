"""Options, credentials and the packages that each store needs."""

import math
import sys
import traceback

import pytest

import tensorquay as tq
from tests.support.requirements import need_module
from tests.support.servers import azure, s3
from tests.support.servers.relay import run_relay

GOOGLE_TOKEN = "a-token-for-tests-only"


def told(error):
    return "".join(traceback.format_exception(error)) + repr(error) + repr(error.payload)


def test_two_endpoints_share_neither_a_client_nor_cached_blocks(source):
    def read(options):
        with tq.open(source / "file", "rb", storage_options=options) as file:
            return file.read()

    def other_bytes(reply):
        reply.body = b"there"

    source.put("file", b"here!")
    with run_relay(f"http://{source.upstream}") as other:
        other.inject("reply", when=source.is_read, edit=other_bytes, times=math.inf)
        options = source.options_at(other.endpoint)
        assert [read(given) for given in (None, options) * 2] == [b"here!", b"there"] * 2


@pytest.mark.parametrize("store", ["s3", "azure"], indirect=True)
def test_a_wrong_key_is_refused_beside_a_right_one(store):
    if store.kind == "azure":
        secret = "d3Jvbmcga2V5IGZvciB0ZXN0cw=="
        wrong = {"connection_string": azure.connection_string(store.endpoint, secret)}
    elif store.is_minio:
        wrong = {"secret": (secret := "wrong-secret-key")}
    else:
        pytest.skip("moto checks no signature")
    store.put("file", b"private")
    with tq.open_random_access(store / "file") as file:
        assert file.read(0, 7) == b"private"
        with pytest.raises(PermissionError) as caught:
            tq.open_random_access(store / "file", storage_options=wrong)
    assert tq.fs.exists(store / "file")
    assert secret not in told(caught.value)
    assert tq.stats().retries == 0


@pytest.mark.parametrize("status", [400, 401, 403, 500, None], ids=lambda s: str(s or "reset"))
def test_no_error_repeats_a_credential_though_the_server_does(source, status):
    secrets = [s3.SECRET, azure.KEY, GOOGLE_TOKEN, "session-token-for-tests", "sas-signature"]
    options = {
        "s3": {"token": secrets[3]},
        "gs": {"token": GOOGLE_TOKEN},
        "az": {
            "connection_string": f"BlobEndpoint={source.endpoint}/{azure.ACCOUNT};"
            f"SharedAccessSignature=sv=2021-08-06&sig={secrets[4]}"
        },
    }[source.scheme]
    quoted = {"s3": secrets[3], "gs": GOOGLE_TOKEN, "az": secrets[4]}[source.scheme]
    body = f"<Error><Code>Bad</Code><Message>{quoted}</Message></Error>"
    if source.kind == "gcs":
        body = f'{{"error": {{"message": "{quoted}", "errors": [{{"reason": "bad"}}]}}}}'
    fault = {"kind": "status", "status": status, "body": body.encode()} if status else {}
    source.inject(**(fault or {"kind": "reset"}), times=math.inf)
    tq.configure(io={"retries": 0})
    for operation in tq.fs.stat, tq.fs.listdir, lambda *a, **k: tq.open(*a, "wb", **k).close():
        with pytest.raises(tq.Error) as caught:
            operation(source / "file", storage_options=options)
        assert [secret for secret in secrets if secret in told(caught.value)] == []
    assert quoted in repr(source.requests[-1])


def test_a_mistyped_option_is_named_with_the_one_meant(store):
    right = next(iter(store.options))
    with pytest.raises(tq.InvalidArgumentError, match=f"did you mean '{right}'"):
        tq.fs.exists(store / "file", storage_options={right[:-1]: "x"})


def test_options_for_fsspecs_own_caches_are_taken(store):
    options = {"use_listings_cache": True, "skip_instance_cache": True}
    assert not tq.fs.exists(store / "file", storage_options=options)


@pytest.mark.parametrize(
    ("url", "options", "module", "extra"),
    [
        ("s3://bucket/key", {}, "botocore.exceptions", "s3"),
        ("s3://bucket/key", {"engine": "obstore"}, "obstore.store", "obstore"),
        (
            "gs://bucket/key",
            {"endpoint_url": "http://127.0.0.1:9", "token": "anon"},
            "google.auth",
            "gcs",
        ),
        (
            "az://bucket/key",
            {"connection_string": azure.connection_string("http://127.0.0.1:9")},
            "azure.storage.blob",
            "azure",
        ),
    ],
)
def test_a_missing_package_names_its_extra(monkeypatch, url, options, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(tq.FailedPreconditionError, match=rf"tensorquay\[{extra}\]"):
        tq.fs.exists(url, storage_options=options)


def test_an_fsspec_instance_is_served_by_our_plugin_with_its_options(store):
    store.put("file", b"data")
    instance = need_module("fsspec").filesystem(
        store.scheme, skip_instance_cache=True, **store.options
    )
    tq.register_fsspec("mine", instance)
    assert tq.fs.stat(f"mine://{store.bucket}/file") == tq.fs.stat(store / "file")


def test_credentials_that_are_denied_beyond_one_file_can_write_it(store):
    def is_elsewhere(request):
        return request.method in ("GET", "HEAD") and not request.path.endswith("/file")

    store.inject("status", status=403, when=is_elsewhere, times=math.inf)
    with tq.open(store / "a/b/file", "wb") as file:
        file.write(b"data")
    assert store.get("a/b/file") == b"data"
    assert store.sent(is_elsewhere)
