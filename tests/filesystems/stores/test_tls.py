import socket
import ssl
import threading
from types import SimpleNamespace

import pytest

import tensorquay as tq
from tensorquay.filesystems._core.cancellation import cancellable
from tensorquay.filesystems._plugins.s3 import sockets
from tests.support.requirements import need_module
from tests.support.servers.relay import Relay, _Handler, run_relay
from tests.support.watched import PATIENCE, read, write

both_engines = pytest.mark.parametrize("source", ["s3", "obstore"], indirect=True)
default_engine = pytest.mark.parametrize("source", ["s3"], indirect=True)


@pytest.fixture
def secure(source, tmp_path):
    """A relay that speaks TLS, with a certificate from `tmp_path / "ca.pem"`."""
    authority, context = need_module("trustme").CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    def start(upstream):
        relay = Relay(upstream)
        relay.socket = context.wrap_socket(relay.socket, server_side=True)
        relay.endpoint = relay.endpoint.replace("http:", "https:")
        return relay

    with run_relay(f"http://{source.upstream}", start) as relay:
        tq.configure(filesystems={source.scheme: source.options_at(relay.endpoint)})
        yield relay


def test_an_unknown_certificate_is_refused_at_once(source, secure):
    with pytest.raises(tq.FailedPreconditionError, match="certificate is not trusted"):
        tq.fs.exists(source / "file")
    assert (secure.requests, tq.stats().retries) == ([], 0)


@both_engines
def test_s3_trusts_the_bundle_in_the_environment(source, secure, large, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    with tq.open_writable(source / "file") as writer:
        writer.append(large)
    with tq.open_random_access(source / "file") as file:
        assert file.read(0, len(large)) == large
    assert (len(list(filter(source.is_read, secure.requests))), tq.stats().retries) == (2, 0)


@pytest.fixture
def trusted(source, secure, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    return secure


@default_engine
def test_the_bundle_is_parsed_once_however_many_connections_there_are(source, trusted, monkeypatch):
    loads, load = [], ssl.SSLContext.load_verify_locations
    monkeypatch.setattr(
        ssl.SSLContext, "load_verify_locations", lambda *given: loads.append(load(*given))
    )
    source.put("file", b"data")
    trusted.inject("cut", when=source.is_read, after=1, times=2)
    assert read(source / "file") == b"data"
    assert (len(loads), tq.stats().retries) == (1, 2)


@default_engine
def test_a_write_goes_on_where_a_full_socket_stopped_it(source, trusted, large, monkeypatch):
    stopped, send, read_body = threading.Event(), ssl.SSLSocket.send, _Handler.read_body

    def send_narrowly(self, *arguments):
        self.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        try:
            return send(self, *arguments)
        except TimeoutError:
            stopped.set()
            raise

    def read_late(handler):
        if "partNumber" in handler.path:
            stopped.wait(PATIENCE)
        return read_body(handler)

    monkeypatch.setattr(ssl.SSLSocket, "send", send_narrowly)
    monkeypatch.setattr(_Handler, "read_body", read_late)
    write(source / "file", large)
    assert source.get("file") == large
    assert (stopped.is_set(), tq.stats().retries) == (True, 0)


@default_engine
def test_a_slow_upload_that_keeps_moving_has_no_time_limit(source, trusted, data, monkeypatch):
    send, moved, pending = ssl.SSLSocket.send, [], []
    clock = SimpleNamespace(monotonic=lambda: 1 + sum(moved))

    def send_32_kib_a_second(self, view, *flags):
        if not self.server_side and len(pending) < len(view) >> 15:
            pending.append(1)
            moved.append(1)
            raise TimeoutError
        pending.clear()
        return send(self, view, *flags)

    monkeypatch.setattr(sockets, "time", clock)
    monkeypatch.setattr(ssl.SSLSocket, "send", send_32_kib_a_second)
    write(source / "file", data)
    assert source.get("file") == data
    assert (sum(moved) > 60, tq.stats().retries) == (True, 0)


@default_engine
def test_a_part_that_is_cut_off_is_sent_again(source, trusted, large, monkeypatch):
    read_body, cuts = _Handler.read_body, iter([True, True])

    def hang_up(handler):
        if "partNumber" in handler.path and next(cuts, False):
            handler.rfile.read(1_000_000)
            raise ConnectionError
        return read_body(handler)

    monkeypatch.setattr(_Handler, "read_body", hang_up)
    write(source / "file", large)
    assert source.get("file") == large
    assert tq.stats().retries == 2


@default_engine
@pytest.mark.parametrize("ending", ["closed", "reset"])
def test_a_cut_body_is_resumed_where_it_ended(source, trusted, data, ending, monkeypatch):
    recv_into = ssl.SSLSocket.recv_into

    def receive(self, *arguments):
        if self.server_side:
            return recv_into(self, *arguments)
        count = recv_into(self, *arguments)
        if not count and ending == "reset":
            raise ConnectionResetError
        return count

    monkeypatch.setattr(ssl.SSLSocket, "recv_into", receive)
    source.put("file", data)
    trusted.inject("cut", when=source.is_read, after=700_001, times=4)
    assert read(source / "file") == data
    ranges = [request.range for request in filter(source.is_read, trusted.requests)]
    assert ranges == [f"bytes={700_001 * turn}-{len(data) - 1}" for turn in range(5)]


@default_engine
def test_a_stalled_body_can_be_cancelled_and_read_again(source, trusted, data):
    source.put("file", data)
    stall = trusted.inject("stall", when=source.is_read, after=1_500_000)
    with tq.open_random_access(source / "file") as file:
        with cancellable(stall.reached), pytest.raises(tq.CancelledError):
            file.read(0, len(data))
        assert file.read(0, len(data)) == data
