"""Redirects, credentials, proxies and TLS."""

import base64
import ssl

import fsspec
import pytest

import tensorquay as tq
from tests.support.reading import everything_shown_by, read
from tests.support.requirements import need_module
from tests.support.servers.http_server import HttpServer, Response

aiohttp = need_module("aiohttp")

MIB = 1 << 20
BASIC = "Basic " + base64.b64encode(b"ada:p@ss").decode()


@pytest.fixture
def other(tmp_path):
    with HttpServer(tmp_path / "other") as server:
        yield server


@pytest.fixture
def secure(tmp_path, monkeypatch):
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    authority, context = need_module("trustme").CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with HttpServer(tmp_path / "secure", tls=context) as server:
        server.authority = str(tmp_path / "ca.pem")
        yield server


def redirect(location, status=302):
    return lambda request: Response(status, {"Location": location})


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_is_followed_once_for_all_reads(http_server, other, data, status):
    http_server.route = redirect(other.put("file", data) + "?Signature=a%2fb", status)
    with tq.open_random_access(f"{http_server.url}/link") as file:
        assert file.read_ranges([(0, 5), (3 * MIB, 5)]) == [data[:5], data[3 * MIB :][:5]]
    assert len(http_server.requests) == 1
    assert {request.path for request in other.requests} == {"/file?Signature=a%2fb"}


def test_an_expired_target_is_looked_up_again(http_server, other, data):
    target = other.put("file", data)
    http_server.route = redirect(f"{target}?Signature=1")
    with tq.open_random_access(f"{http_server.url}/link") as file:
        version = tq.fs.stat(f"{http_server.url}/link").version
        http_server.route = redirect(f"{target}?Signature=2")
        other.route = lambda request: Response(403) if request.path.endswith("1") else None
        assert file.read(3 * MIB, 5) == data[3 * MIB :][:5]
    assert tq.fs.stat(f"{http_server.url}/link").version == version


def test_a_link_that_moves_to_a_file_with_the_same_etag_gives_the_new_file(http_server, other):
    other.route = lambda request: Response(200, {"ETag": '"1"'}, request.path.encode())
    for name in ("/v1/model", "/v2/model"):
        http_server.route = redirect(other.url + name)
        assert read(f"{http_server.url}/latest") == name.encode()


@pytest.mark.parametrize("location", ["/loop", "file:///nowhere", "http://[bad"])
def test_a_redirect_that_leads_to_no_web_page_is_an_error(http_server, location):
    http_server.route = redirect(location)
    with pytest.raises(tq.FailedPreconditionError, match="redirect"):
        read(f"{http_server.url}/loop")


CREDENTIALS = {
    "headers": ({"headers": {"x-api-key": "hunter2\n"}}, "X-Api-Key", "hunter2"),
    "client headers": (
        {"client_kwargs": {"headers": {"Authorization": "T"}}},
        "Authorization",
        "T",
    ),
    "auth": ({"auth": ("ada", "p@ss")}, "Authorization", BASIC),
    "client auth": ({"client_kwargs": {"auth": ["ada", "p@ss", "latin1"]}}, "Authorization", BASIC),
    "cookies": ({"cookies": {"session": "s3"}}, "Cookie", "session=s3"),
    "login in the URL": ({}, "Authorization", BASIC),
}


@pytest.mark.parametrize("kind", CREDENTIALS)
def test_credentials_follow_a_redirect_within_their_server_only(http_server, other, kind):
    options, header, value = CREDENTIALS[kind]
    hops = {"/first": "second", "/second": other.put("file", b"abc")}
    http_server.route = lambda request: Response(302, {"Location": hops[request.path]})
    origin = http_server.url if options else http_server.url.replace("//", "//ada:p%40ss@")
    assert read(f"{origin}/first", **options) == b"abc"
    assert [request.headers[header] for request in http_server.requests] == [value, value]
    assert not [request for request in other.requests if header in request.headers]


def test_an_fsspec_instance_is_served_by_our_plugin_with_its_options(secure):
    web = fsspec.filesystem("https", headers={"X-Key": "1"}, block_size=0, ssl=secure.authority)
    tq.register_fsspec("web", web)
    assert read(secure.put("file", b"abc").replace("https", "web")) == b"abc"
    assert {"X-Key", "If-Match"} <= secure.requests[-1].headers.keys()


@pytest.mark.parametrize(
    "fault",
    [{"status": 403}, {"status": 503}, {"reset": True}, {"cut_after": 0}, {"status": 1000}],
    ids=str,
)
def test_no_error_shows_a_secret(http_server, other, fault):
    http_server.route = redirect(other.put("file", b"abc") + "?Policy=SECRET1")
    other.fail(100, **fault)
    url = http_server.url.replace("//", "//ada:SECRET2@") + "/my file?Expires=1&k=a SECRET3"
    with pytest.raises(tq.Error) as caught:
        read(url, headers={"X-Key": "SECRET4"})
    assert "127.0.0.1" in str(caught.value)
    assert "SECRET" not in everything_shown_by(caught.value)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"header": {}}, "did you mean 'headers'"),
        ({"auth": "token"}, "user, password"),
        ({"headers": {"A": "b\nc"}}, "control character"),
        ({"client_kwargs": {"nonsense": 1}}, "client_kwargs"),
    ],
)
def test_a_bad_option_is_named(http_server, options, advice):
    with pytest.raises(tq.InvalidArgumentError, match=advice):
        read(http_server.url + "/file", **options)


def test_the_proxy_in_the_environment_is_used_unless_no_proxy_says(http_server, other, monkeypatch):
    url = http_server.put("file", b"direct")
    other.put("file", b"proxied")
    monkeypatch.setenv("http_proxy", other.url)
    assert read(url, headers={"N": "1"}) == b"direct"
    monkeypatch.setenv("no_proxy", "")
    assert read(url, proxy_auth=("ada", "p@ss")) == b"proxied"
    assert other.requests[0].path == url
    assert other.requests[0].headers["Proxy-Authorization"] == BASIC
    assert read(url, client_kwargs={"trust_env": False}) == b"direct"


def test_an_unknown_certificate_is_refused_at_once(secure):
    with pytest.raises(tq.FailedPreconditionError, match="SSL_CERT_FILE"):
        read(secure.put("file", b"abc"))
    assert tq.stats().retries == 0


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_an_authority_named_in_the_environment_is_trusted(secure, monkeypatch, variable):
    monkeypatch.setenv(variable, secure.authority)
    assert read(secure.put("file", b"abc")) == b"abc"


def test_the_ssl_option_takes_a_context_or_false(secure):
    url = secure.put("file", b"abc")
    assert read(url, ssl=ssl.create_default_context(cafile=secure.authority)) == b"abc"
    assert read(url, ssl=False) == b"abc"


def test_a_redirect_from_https_to_http_is_refused(secure, http_server):
    secure.route = redirect(http_server.put("file", b"abc"))
    with pytest.raises(tq.FailedPreconditionError, match="plain HTTP"):
        read(f"{secure.url}/file", ssl=secure.authority)
    assert not http_server.requests
