"""What errors say of a refusal by HTTP, the Hub, Google Cloud Storage or Azure."""

import json
import math

import pytest

import tensorquay as tq
from tests.support.reading import everything_shown_by, read, write
from tests.support.requirements import need_module
from tests.support.servers.azure import ACCOUNT
from tests.support.servers.http_server import Response

need_module("aiohttp")

AZURE_DETAIL = (
    "\ufeff<?xml version='1.0'?><Error><Code>AuthenticationFailed</Code><Message>Failed.\n"
    "RequestId:1</Message><AuthenticationErrorDetail>{}</AuthenticationErrorDetail></Error>"
)


@pytest.fixture(autouse=True)
def _one_attempt():
    tq.configure(io={"retries": 0})


def failure_of(operation, *arguments, **options):
    with pytest.raises(tq.Error) as caught:
        operation(*arguments, **options)
    assert "SECRET" not in everything_shown_by(caught.value)
    return caught.value


@pytest.mark.parametrize(
    "body",
    [
        "{}",
        "<Error><Code>AccessDenied</Code><Message>{}</Message></Error>",
        '{{"error": "{}"}}',
        '{{"error": {{"message": "{}"}}}}',
    ],
)
def test_a_web_servers_reason_is_kept_without_what_we_sent(http_server, body):
    said = "expired: query/SECRET query%2FSECRET header-SECRET cookie-SECRET login-SECRET"
    http_server.route = lambda request: Response(403, {}, body.format(said).encode())
    options = {"headers": {"X-Mine": "header-SECRET"}, "cookies": {"id": "cookie-SECRET"}}
    url = f"{http_server.url}/file?t=query%2FSECRET"
    error = failure_of(read, url, auth=("me", "login-SECRET"), **options)
    assert str(error).endswith("it says: expired: *** *** *** *** ***")


@pytest.mark.parametrize(
    "body",
    [b"<html>Forbidden</html>", b"\x1b[2J", b"\xff\xfe", b"x" * 99_999, b'{"error": 1}'],
    ids=["page", "escape", "binary", "long", "other JSON"],
)
def test_a_body_that_is_no_reason_is_left_out(http_server, body):
    http_server.route = lambda request: Response(403, {}, body)
    assert str(failure_of(read, f"{http_server.url}/file")).endswith("has not expired")


def test_googles_reason_is_kept_without_the_token(gcs):
    said = {"message": "token-SECRET does not have storage.objects.create access"}
    gcs.inject("status", status=403, body=json.dumps({"error": said}).encode(), times=math.inf)
    for operation, *data in [read], [write, b"x"]:
        options = {**gcs.options, "token": "token-SECRET"}
        error = failure_of(operation, f"{gcs.url}/file", *data, **options)
        assert "*** does not have storage.objects.create access" in str(error)


def test_azures_reason_is_kept_without_the_signature(azure_relay):
    body = AZURE_DETAIL.format("Signature a/SECRET= not valid in the time frame").encode()
    headers = {"x-ms-error-code": "AuthenticationFailed", "Content-Type": "application/xml"}
    azure_relay.inject("status", status=403, headers=headers, body=body, times=math.inf)
    options = {"account_name": ACCOUNT, "account_host": f"{azure_relay.endpoint}/{ACCOUNT}"}
    options["sas_token"] = "sv=2021-08-06&sig=a%2FSECRET%3D"
    for error in (
        failure_of(tq.fs.listdir, azure_relay.url, storage_options=options),
        failure_of(write, f"{azure_relay.url}/file", b"x", **options),
    ):
        assert "Failed. Signature *** not valid in the time frame" in str(error)


@pytest.mark.parametrize(
    ("service", "reply", "is_throttled"),
    [
        ("gcs", {"status": 429}, True),
        ("gcs", {"status": 503, "body": b"<Error><Code>SlowDown</Code></Error>"}, True),
        ("gcs", {"status": 503}, False),
        ("azure_relay", {"status": 429}, True),
        ("azure_relay", {"status": 503, "headers": {"x-ms-error-code": "ServerBusy"}}, True),
        ("azure_relay", {"status": 500, "headers": {"x-ms-error-code": "InternalError"}}, False),
        ("azure_relay", {"status": 500, "headers": {"x-ms-error-code": "OperationTimedOut"}}, True),
        ("http_server", {"status": 429}, True),
        ("http_server", {"status": 503, "headers": {"Retry-After": "1"}}, True),
        ("http_server", {"status": 503}, False),
    ],
)
def test_throttling_is_told_from_an_outage(request, service, reply, is_throttled):
    server = request.getfixturevalue(service)
    if service == "http_server":
        server.fail(**reply)
    else:
        server.inject("status", **reply)
    error = failure_of(read, f"{server.url}/file", **server.options)
    assert isinstance(error, tq.UnavailableError)
    assert error.payload.get("throttled", False) == is_throttled
