"""HTTP, the Hub, Google Cloud Storage and Azure share one aiohttp layer, so they behave alike."""

import asyncio
import base64
import math
import ssl
import time
from functools import partial
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

import tensorquay as tq
from tensorquay.filesystems._core import backend
from tensorquay.filesystems._core.retry import RetryPolicy
from tests.support.reading import everything_shown_by, read
from tests.support.requirements import need_module
from tests.support.servers.azure import ACCOUNT, connection_string
from tests.support.servers.relay import Relay, _Handler, run_relay
from tests.support.watched import PATIENCE, run_python

aiohttp = need_module("aiohttp")

DATA = bytes(range(200)) * 4  # The Hub serves a file this small itself, with no redirect.
DATE = "Mon, 01 Jan 2001 00:00:00 GMT"


@pytest.fixture(autouse=True)
def _no_proxy_or_authority(monkeypatch):
    for name in "http_proxy", "https_proxy", "no_proxy", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE":
        monkeypatch.delenv(name.lower(), raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture
def pauses(monkeypatch):
    pauses = []
    monkeypatch.setattr(backend, "RetryPolicy", partial(RetryPolicy, sleep=pauses.append))
    return pauses


class Server:
    """One file that holds `DATA`, behind `relay`."""

    def __init__(self, kind, storage, relay):
        self.kind, self.storage, self.relay = kind, storage, relay

    def read(self, endpoint=None, **options):
        endpoint = endpoint or self.relay.endpoint
        if self.kind == "http_server":
            return read(f"{endpoint}/file", **options)
        if self.kind == "hub":
            options = {**self.storage.options, "endpoint": endpoint, **options}
        elif self.kind == "gcs":
            options = {**self.storage.options, "endpoint_url": endpoint, **options}
        else:
            options = {"connection_string": connection_string(endpoint), **options}
        return read(f"{self.storage.url}/file", **options)


@pytest.fixture(params=["http_server", "hub", "gcs", "azure"])
def server(request, monkeypatch):
    storage = request.getfixturevalue(request.param)
    if request.param == "hub":
        (storage.root / "file").write_bytes(DATA)
        upstream = storage.api.url
    else:
        storage.put("file", DATA)
        upstream = storage.url if request.param == "http_server" else storage.endpoint
    monkeypatch.delenv("no_proxy", raising=False)
    with run_relay(upstream) as relay:
        yield Server(request.param, storage, relay)


class _ProxyHandler(_Handler):
    do_CONNECT = _Handler.relay

    def forward(self, request, body):
        self.path = urlsplit(self.path)._replace(scheme="", netloc="").geturl()
        return super().forward(request, body)


@pytest.fixture
def proxy(server):
    with run_relay(server.relay.endpoint) as proxy:
        proxy.RequestHandlerClass = _ProxyHandler
        yield proxy


@pytest.fixture
def secure(server, tmp_path):
    """A relay that speaks TLS, with a certificate from `tmp_path / "ca.pem"`."""
    authority, context = need_module("trustme").CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    def start(upstream):
        relay = Relay(upstream)
        relay.socket = context.wrap_socket(relay.socket, server_side=True)
        relay.endpoint = relay.endpoint.replace("http:", "https:")
        return relay

    with run_relay(server.relay.endpoint, start) as relay:
        yield relay


@pytest.fixture
def _east_of_greenwich():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "EAST-9")
        time.tzset()
        yield
    time.tzset()


def is_read(request):
    return request.range is not None


@pytest.mark.usefixtures("_east_of_greenwich")
@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("7", 7),
        ("1.5", 1.5),
        ("Mon, 01 Jan 2001 00:00:09 GMT", 9),
        ("Mon Jan  1 00:00:09 2001", 9),
        ("Sun, 31 Dec 2000 00:00:00 GMT", 0),
        ("-3", 0),
        ("soon", 0),
    ],
)
def test_retry_after_is_seconds_or_a_date_on_the_servers_clock(server, pauses, value, seconds):
    for when in (lambda request: not is_read(request)), is_read:
        server.relay.inject("status", when=when, headers={"Date": DATE, "Retry-After": value})
    assert server.read() == DATA
    assert pauses == [seconds, seconds]


def state_range(server, stated):
    def edit(reply):
        reply.status, reply.headers["content-range"] = 206, stated

    server.relay.inject("reply", when=is_read, edit=edit, times=math.inf)


@pytest.mark.parametrize("stated", ["bytes 0-799/*", "Bytes 0-799/800", "bytes=00-799/800"])
def test_the_right_content_range_is_taken_in_any_spelling(server, stated):
    state_range(server, stated)
    assert server.read() == DATA


@pytest.mark.parametrize("stated", ["bytes 1-800/*", "bytes 0-798/800", "items 0-799/800", ""])
def test_another_content_range_is_data_loss(server, stated):
    state_range(server, stated)
    with pytest.raises(tq.DataLossError, match="handles ranges wrongly"):
        server.read()


@pytest.mark.parametrize("no_proxy", ["", "127.0.0.1", "127.0.0.1:{port}", "127.0.0.1:1"])
def test_the_environments_proxy_is_used_unless_no_proxy_names_the_server(
    server, proxy, monkeypatch, no_proxy
):
    monkeypatch.setenv("http_proxy", proxy.endpoint.replace("//", "//ada:pass@"))
    monkeypatch.setenv("no_proxy", no_proxy.format(port=server.relay.server_port))
    assert server.read() == DATA
    logins = [request.headers["proxy-authorization"] for request in proxy.requests]
    expected = 2 if no_proxy in ("", "127.0.0.1:1") else 0
    assert logins == ["Basic " + base64.b64encode(b"ada:pass").decode()] * expected


@pytest.mark.parametrize("server", ["gcs"], indirect=True)
def test_session_kwargs_outrank_the_environments_proxy(server, proxy, monkeypatch):
    with run_relay(server.relay.endpoint) as unused:
        monkeypatch.setenv("http_proxy", unused.endpoint)
        assert server.read(session_kwargs={"trust_env": False}) == DATA
        assert server.read(session_kwargs={"proxy": proxy.endpoint}) == DATA
    assert (len(unused.requests), len(proxy.requests)) == (0, 2)


def test_a_proxy_that_refuses_a_tunnel_is_reported_without_its_password(server, proxy, monkeypatch):
    monkeypatch.setenv("https_proxy", proxy.endpoint.replace("//", "//ada:SECRET@"))
    proxy.inject("status", status=403, times=math.inf)
    with pytest.raises(tq.PermissionDeniedError, match="the proxy answered 403") as caught:
        server.read(server.relay.endpoint.replace("http:", "https:"))
    assert {request.method for request in proxy.requests} == {"CONNECT"}
    assert "SECRET" not in everything_shown_by(caught.value)


def test_no_password_from_netrc_is_sent(server, proxy, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login ada password pass")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", proxy.endpoint)
    assert server.read() == DATA
    assert len(proxy.requests) == 2
    assert "Basic" not in repr(proxy.requests)


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_an_authority_in_the_environment_is_trusted(
    server, secure, monkeypatch, tmp_path, variable
):
    monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
    assert server.read(secure.endpoint) == DATA


def test_a_request_on_a_dropped_connection_is_not_sent_again_unseen(server):
    """Left alone, aiohttp repeats a GET when the server drops a connection that was kept alive."""
    tq.configure(io={"retries": 0})
    server.relay.inject("reset", when=is_read)
    with pytest.raises(tq.UnavailableError):
        server.read()
    assert [is_read(request) for request in server.relay.requests] == [False, True]


def test_bytes_that_arrived_before_a_cut_are_kept(http_server):
    """This fails if aiohttp's private `StreamReader._buffer` changes."""
    from yarl import URL

    from tensorquay.filesystems._plugins.net.session import Reply, Session

    async def request_and_wait_for_the_cut():
        response = await session.request("GET", URL(http_server.put("file", DATA)), {})
        while response.content.exception() is None:
            await asyncio.sleep(0)
        return response

    session = Session(SimpleNamespace(timeout=PATIENCE), {})
    http_server.fail(cut_after=300)
    with Reply(session, request_and_wait_for_the_cut) as reply:
        assert reply.read_some() == DATA[:300]
        with pytest.raises(tq.UnavailableError):
            reply.read_some()
    session.close()


@pytest.mark.parametrize("server", ["azure"], indirect=True)
def test_an_azure_sdk_without_its_private_pipeline_is_named(server, monkeypatch):
    container_client = need_module("azure.storage.blob.aio").ContainerClient
    get_blob_client = container_client.get_blob_client

    def without_pipeline(*arguments):
        blob = get_blob_client(*arguments)
        del blob._pipeline
        return blob

    monkeypatch.setattr(container_client, "get_blob_client", without_pipeline)
    with pytest.raises(tq.FailedPreconditionError, match="version of azure-storage-blob"):
        server.read()


@pytest.mark.parametrize("server", ["azure"], indirect=True)
def test_a_location_mode_that_has_no_host_is_refused(server):
    options = {"account_name": ACCOUNT, "account_host": server.relay.endpoint, "anon": True}
    with pytest.raises(tq.InvalidArgumentError, match="location mode"):
        read(f"{server.storage.url}/file", location_mode="tertiary", **options)


@pytest.mark.parametrize("server", ["gcs", "azure"], indirect=True)
def test_an_endpoint_that_is_no_url_is_refused(server):
    with pytest.raises(tq.InvalidArgumentError):
        server.read("http://127.0.0.1:port")


@pytest.mark.parametrize("server", ["azure"], indirect=True)
def test_an_account_key_that_is_not_base64_is_refused(server):
    with pytest.raises(tq.UnauthenticatedError):
        server.read(connection_string=connection_string(server.relay.endpoint, key="a"))


@pytest.mark.parametrize("server", ["gcs", "azure"], indirect=True)
def test_neither_gcsfs_nor_adlfs_is_needed(server):
    run_python(f"""
import sys
sys.modules["gcsfs"] = sys.modules["adlfs"] = None
import tensorquay as tq
assert tq.fs.exists("{server.storage.url}/file", storage_options={server.storage.options})
""")


def test_without_aiohttp_replies_are_importable_and_the_extras_are_named(hub):
    run_python(f"""
import sys
sys.modules["aiohttp"] = None
import pytest, tensorquay as tq, tensorquay.filesystems._plugins.net.replies
for url, extra in ("{hub.api.url}/a", "http"), ("{hub.url}/a", "hf"):
    with pytest.raises(tq.FailedPreconditionError, match=rf"tensorquay\\[{{extra}}\\]"):
        tq.fs.exists(url, storage_options={hub.options} if extra == "hf" else None)
""")


def test_a_backend_that_is_collected_on_the_event_loop_closes_its_session(server):
    """The collector runs on any thread, and the loop's own cannot wait for the session to close."""
    url = f"{server.storage.url}/file"
    result = run_python(f"""
import gc
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.filesystems._plugins.net import event_loop

async def collect():
    gc.collect()

gc.disable()
backend, location = runtime.resolve("{url}", {getattr(server.storage, "options", None)})
assert backend.stat(location.path).size
backend.cycle, scheme = backend, backend.scheme
del backend
runtime.retire(scheme)
event_loop.run(collect())
""")
    assert "Unclosed" not in result.stderr
