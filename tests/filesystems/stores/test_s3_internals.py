"""The inner parts of botocore that S3 uses: each is there, and S3 works without the private."""

import io
import json
from types import SimpleNamespace

import pytest

import tensorquay as tq
from tensorquay.filesystems._core.cancellation import cancellable
from tensorquay.filesystems._core.runtime import runtime
from tests.support.requirements import need_module
from tests.support.servers.relay import Relay, _Handler
from tests.support.watched import read, write

need_module("botocore")

MIB = 1 << 20

default_engine = pytest.mark.parametrize("source", ["s3"], indirect=True)
obstore_engine = pytest.mark.parametrize("source", ["obstore"], indirect=True)


def after_init(monkeypatch, kind, change):
    init = kind.__init__

    def changed(self, *arguments, **options):
        init(self, *arguments, **options)
        change(self)

    monkeypatch.setattr(kind, "__init__", changed)


def only(thing, *names, **others):
    return SimpleNamespace(**{name: getattr(thing, name) for name in names}, **others)


def read_ahead(body):
    """As if a layer of botocore had already taken the first bytes from the socket."""
    first = io.BytesIO(body.read(7))
    return only(body, "close", "_raw_stream", read=lambda n: first.read(n) or body.read(n))


POOLS = {
    "no pool classes": lambda session: delattr(session, "_pool_classes_by_scheme"),
    "pool classes in a list": lambda session: setattr(session, "_pool_classes_by_scheme", []),
    "pool factories": lambda session: setattr(session, "_pool_classes_by_scheme", {"http": len}),
}
STREAMS = {
    "no raw stream": lambda body: only(body, "read", "close"),
    "no response": lambda body: only(body, "read", "close", _raw_stream=object()),
    "a response of another type": lambda body: only(
        body, "read", "close", _raw_stream=only(body._raw_stream, "release_conn", _fp=io.BytesIO())
    ),
    "a stream that reads ahead": read_ahead,
}


def hide_from_us(monkeypatch, *parts):
    """botocore itself goes on working, as it would after a change of its own."""
    from botocore.client import BaseClient
    from botocore.httpsession import URLLib3Session

    make_call = BaseClient._make_api_call

    def call(client, operation, parameters):
        reply = make_call(client, operation, parameters)
        for part in STREAMS.keys() & parts if "Range" in parameters else ():
            reply["Body"] = STREAMS[part](reply["Body"])
        return reply

    monkeypatch.setattr(BaseClient, "_make_api_call", call)
    for part in POOLS.keys() & parts:
        after_init(monkeypatch, URLLib3Session, POOLS[part])


BOTH = ("no pool classes", "no raw stream")
each_way = pytest.mark.parametrize(
    "parts", [(), ("no pool classes",), ("no raw stream",), BOTH], ids=str
)


@pytest.fixture
def public_reads(monkeypatch):
    from botocore.response import StreamingBody

    calls, real = [], StreamingBody.read
    monkeypatch.setattr(StreamingBody, "read", lambda *given: calls.append(1) or real(*given))
    return calls


def send_bodies_in_chunks(monkeypatch):
    answer = _Handler.answer

    def in_chunks(handler, request, reply, fault):
        if request.range is None:
            return answer(handler, request, reply, fault)
        handler.send_response_only(reply.status)
        for name in ("etag", "last-modified", "content-range"):
            handler.send_header(name, reply.headers[name])
        handler.send_header("Transfer-Encoding", "chunked")
        handler.end_headers()
        for chunk in reply.body[:1], reply.body[1:], b"":
            handler.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        return None

    monkeypatch.setattr(_Handler, "answer", in_chunks)


@default_engine
@pytest.mark.parametrize("chunked", [False, True])
def test_bodies_are_read_without_a_copy_on_one_connection(
    source, data, public_reads, chunked, monkeypatch
):
    source.put("file", data)
    if chunked:
        send_bodies_in_chunks(monkeypatch)
    accepted, verify = [], Relay.verify_request
    monkeypatch.setattr(Relay, "verify_request", lambda *it: accepted.append(1) or verify(*it))
    with tq.open_random_access(source / "file") as file:
        for offset in (2 * MIB, 0):
            assert file.read(offset, 9) == data[offset : offset + 9]
    assert (public_reads, len(accepted)) == ([], 1)


@default_engine
def test_an_open_connection_follows_a_new_timeout(source, data):
    source.put("file", data)
    tq.configure(io={"timeout": "1h"})
    with tq.open_random_access(source / "file") as file:
        tq.configure(io={"timeout": "0.2s", "retries": 0})
        source.inject("stall", when=source.is_read, after=0)
        with pytest.raises(tq.DeadlineExceededError):
            file.read(0, 9)


@default_engine
@pytest.mark.parametrize("part", [*POOLS, *STREAMS])
def test_bytes_are_right_without_a_private_part(source, large, part, public_reads, monkeypatch):
    hide_from_us(monkeypatch, part)
    write(source / "file", large)
    assert read(source / "file") == large
    assert tq.stats().retries == 0
    assert bool(public_reads) == (part in STREAMS)


@default_engine
def test_a_chunked_body_is_read_by_the_public_route(source, data, monkeypatch):
    hide_from_us(monkeypatch, *BOTH)
    send_bodies_in_chunks(monkeypatch)
    source.put("file", data)
    assert read(source / "file") == data


@default_engine
@each_way
def test_a_cut_body_is_noticed_and_resumed(source, data, parts, monkeypatch):
    hide_from_us(monkeypatch, *parts)
    source.put("file", data)
    source.inject("cut", when=source.is_read, after=700_001, times=2)
    assert read(source / "file") == data
    assert [request.range for request in source.sent(source.is_read)] == [
        f"bytes={700_001 * attempt}-{len(data) - 1}" for attempt in range(3)
    ]


@default_engine
@each_way
def test_a_silent_server_times_out(source, data, parts, monkeypatch):
    hide_from_us(monkeypatch, *parts)
    source.put("file", data)
    tq.configure(io={"timeout": "1s", "retries": 0})
    source.inject("stall", when=source.is_read, after=300_000)
    with pytest.raises(tq.DeadlineExceededError):
        read(source / "file")
    config = runtime.backend("s3").fs.store.client.boto.meta.config
    assert (config.connect_timeout, config.read_timeout) == (1, 1)


@default_engine
def test_a_stalled_read_by_the_public_route_can_be_cancelled(source, data, monkeypatch):
    hide_from_us(monkeypatch, "no raw stream")
    source.put("file", data)
    stall = source.inject("stall", when=source.is_read, after=1_500_000)
    with tq.open_random_access(source / "file") as file:
        with cancellable(stall.reached), pytest.raises(tq.CancelledError):
            file.read(0, len(data))
        assert file.read(0, len(data)) == data


def test_a_boto3_session_that_hides_botocores_is_refused(s3):
    session = need_module("boto3").Session()
    del session._session
    with pytest.raises(tq.InvalidArgumentError, match="botocore"):
        tq.fs.exists(f"{s3.url}/file", storage_options={"session": session})


@obstore_engine
def test_obstore_signs_for_the_region_that_botocore_was_redirected_to(source):
    source.put("file", b"data")
    source.inject("status", method="HEAD", status=301, headers={"x-amz-bucket-region": "eu-west-3"})
    assert read(source / "file") == b"data"
    (request,) = source.sent(source.is_read)
    assert "Botocore" not in request.headers["user-agent"]
    assert "/eu-west-3/s3/" in request.headers["authorization"]


@obstore_engine
@pytest.mark.parametrize("part", ["signer", "parameters"])
def test_botocore_reads_when_obstore_cannot_learn_its_settings(source, data, part):
    source.put("file", data)
    boto = runtime.backend("s3").fs.store.client.boto
    if part == "signer":
        boto._request_signer = only(boto._request_signer, "sign", "handler")
    else:
        boto.meta.events.register_first(
            "before-sign.s3.HeadObject",
            lambda request, **others: request.context.pop("input_params"),
        )
    assert read(source / "file") == data
    assert all("Botocore" in request.headers["user-agent"] for request in source.requests)


def test_our_loader_of_api_descriptions_agrees_with_botocores_and_prefers_the_users_files(tmp_path):
    loaders, exceptions = need_module("botocore.loaders"), need_module("botocore.exceptions")
    from tensorquay.filesystems._plugins.s3.models import shared_loader

    (folder := tmp_path / "sts" / "2099-01-01").mkdir(parents=True)
    (folder / "service-2.json").write_text(json.dumps({"mine": True}))
    ours, theirs = shared_loader(str(tmp_path)), loaders.create_loader(str(tmp_path))
    assert ours.search_paths == theirs.search_paths
    assert ours.load_service_model("sts", "service-2") == {"mine": True}
    for kind in ("service-2", "endpoint-rule-set-1"):  # Other tests' clients change those of S3.
        assert ours.load_service_model("sqs", kind) == theirs.load_service_model("sqs", kind)
    with pytest.raises(exceptions.UnknownServiceError, match="sts"):
        ours.load_service_model("absent", "service-2")


@pytest.mark.parametrize(
    "text",
    [
        *("2026-03-01T12:34:56.789Z", "2026-03-01T12:34:56Z", "2026-03-01T12:34:56.123456789Z"),
        *("Sun, 01 Mar 2026 12:34:56 GMT", "Sun, 1 Mar 2026 12:34:56 GMT", "20260301T123456Z"),
        *("Sunday, 01-Mar-26 12:34:56 GMT", "2026-03-01 12:34:56 GMT", "1 March 2026 12:34:56Z"),
        *("2026-03-01T12:34:56+02:00", "1772368496", 1772368496.5),
        *("Sun, 01 Mar 2026 01:34:56 PM GMT", "Sun, 01 Mar 2026 12:34:56 +0200"),
    ],
)
def test_times_are_read_as_botocore_reads_them(text):
    from botocore.utils import parse_timestamp

    from tensorquay.filesystems._plugins.s3.client import _parse_time

    assert _parse_time(text) == parse_timestamp(text)


def test_the_usual_times_do_not_need_botocores_slow_parser(s3, monkeypatch):
    s3.put("a/file", b"x")
    monkeypatch.setattr("botocore.utils._parse_timestamp_with_tzinfo", None)
    assert tq.fs.scandir(f"{s3.url}/a")["file"].mtime_ns == tq.fs.stat(f"{s3.url}/a/file").mtime_ns
