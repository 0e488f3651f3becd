import random
from functools import partial

import pytest

import tensorquay as tq
from tensorquay.filesystems._core import backend
from tensorquay.filesystems._core.retry import RetryPolicy
from tests.support.requirements import need_module
from tests.support.servers.azure import connection_string

MIB = 1 << 20
FIXTURES = {"s3": "s3_relay", "obstore": "s3_relay", "gcs": "gcs", "azure": "azure_relay"}


class Store:
    """A bucket behind a relay, whose options are configured, and the roles of its requests."""

    def __init__(self, kind, relayed):
        self.kind, self._relayed = kind, relayed
        self.scheme = relayed.url.partition(":")[0]
        self.options = relayed.options
        if kind == "obstore":
            need_module("obstore")
            self.options = {**self.options, "engine": "obstore"}
        tq.configure(filesystems={self.scheme: self.options})

    def __getattr__(self, name):
        return getattr(self._relayed, name)

    def __truediv__(self, key):
        return f"{self.url}/{key}"

    def options_at(self, endpoint):
        """Those that reach the same bucket at another endpoint."""
        if self.kind == "azure":
            return {"connection_string": connection_string(endpoint)}
        return {**self.options, "endpoint_url": endpoint}

    def sent(self, role):
        return list(filter(role, self.requests))

    @staticmethod
    def is_read(request):
        return request.method == "GET" and request.range is not None

    @staticmethod
    def is_part(request):
        return (
            "partNumber" in request.query
            or request.query.get("comp") == "block"
            or request.headers.get("content-range", "").endswith("/*")
        )

    @classmethod
    def is_commit(cls, request):
        """The request that makes an object visible."""
        if request.method == "POST":
            return "uploadId" in request.query or request.query.get("uploadType") == "multipart"
        return request.method == "PUT" and not cls.is_part(request)

    def assert_no_upload_is_left(self):
        """Azure has no request that frees staged blocks."""
        if self.scheme == "s3":
            assert self.unfinished_uploads() == []
        elif self.scheme == "gs":
            started = self.sent(lambda request: request.query.get("uploadType") == "resumable")
            methods = [request.method for request in started]
            assert methods.count("POST") == methods.count("DELETE")
            assert self.multipart.unfinished == {}


def _store(request):
    return Store(request.param, request.getfixturevalue(FIXTURES[request.param]))


@pytest.fixture(params=["s3", "gcs", "azure"])
def store(request):
    return _store(request)


@pytest.fixture(params=list(FIXTURES))
def source(request):
    """`store`, and S3 once more with obstore, which differs only in how it reads."""
    return _store(request)


@pytest.fixture(autouse=True)
def delays(monkeypatch):
    """The pauses between attempts, which are recorded instead of waited for."""
    recorded = []
    monkeypatch.setattr(backend, "RetryPolicy", partial(RetryPolicy, sleep=recorded.append))
    return recorded


@pytest.fixture(scope="session")
def data():
    return random.Random(0).randbytes(3 * MIB + 17)


@pytest.fixture(scope="session")
def _three_parts():
    return random.Random(1).randbytes(10 * MIB + 17)


@pytest.fixture
def large(_three_parts):
    """Goes up in three parts, since a small budget asks for the smallest."""
    tq.configure(io={"max_buffer_bytes": 16 * MIB})
    return _three_parts


@pytest.fixture(params=["one request", "parts"])
def content(request):
    return request.getfixturevalue("large") if request.param == "parts" else b"new"
