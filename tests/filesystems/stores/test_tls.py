import ssl

import pytest

import tensorquay as tq
from tests.support.relay import Relay, run_relay
from tests.support.requirements import need_module

both_engines = pytest.mark.parametrize("source", ["s3", "obstore"], indirect=True)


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
