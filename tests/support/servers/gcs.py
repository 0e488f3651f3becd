"""gcp-storage-emulator on loopback, behind a relay that adds the rules that it leaves out."""

import json
import sys
import threading
import uuid
from dataclasses import dataclass
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.support.requirements import need_module
from tests.support.servers.gcs_multipart import MultipartUploads
from tests.support.servers.relay import Relay, Relayed, Reply, run_relay
from tests.support.servers.server_process import run_server

_JSON, _BINARY = {"Content-Type": "application/json"}, {"Content-Type": "application/octet-stream"}


def _open(request):
    return build_opener(ProxyHandler({})).open(request, timeout=60)


def _fetch(url, body=None, headers=_BINARY):
    with _open(Request(url, body, headers)) as reply:
        return reply.read()


@dataclass(frozen=True)
class Bucket:
    bucket: str
    endpoint: str
    emulator: str

    @property
    def url(self):
        return f"gs://{self.bucket}"

    @property
    def options(self):
        return {"endpoint_url": self.endpoint, "token": "anon", "project": "test"}

    def put(self, key, data):
        """`data` cannot be empty."""
        query = f"uploadType=media&name={quote(key, safe='')}"
        _fetch(f"{self.emulator}/upload/storage/v1/b/{self.bucket}/o?{query}", data)

    def get(self, key):
        return _fetch(f"{self._objects}/{quote(key, safe='')}?alt=media")

    def keys(self):
        return sorted(item["name"] for item in json.loads(_fetch(self._objects))["items"])

    @property
    def _objects(self):
        return f"{self.emulator}/storage/v1/b/{self.bucket}/o"


class _StrictRelay(Relay):
    """Adds generations, cancelling and multipart uploads, as we read Google's documentation."""

    def __init__(self, upstream):
        super().__init__(upstream)
        self._one_at_a_time = threading.Lock()
        self.multipart = MultipartUploads(self._publish)

    def serve(self, request, forward):
        query = request.query
        if request.method == "DELETE" and "upload_id" in query:
            return Reply(499)
        with self._one_at_a_time:
            if {"uploads", "uploadId"} & query.keys():
                return self.multipart.serve(request, body=forward.args[-1])
            if wanted := query.get("generation") or query.get("sourceGeneration"):
                bucket, _, key = request.path.partition("/b/")[2].partition("/o/")
                if self._generation(bucket, key.partition("/rewriteTo/b/")[0]) != wanted:
                    return Reply(404)
            # A session's URL keeps the query that started it.
            if query.get("ifGenerationMatch") == "0":
                is_last = not request.headers.get("content-range", "").endswith("/*")
                if is_last and self._generation(request.path.split("/")[-2], query["name"]):
                    return Reply(412)
            return forward()

    def _publish(self, bucket, key, data, metadata):
        objects = f"http://{self.upstream}/upload/storage/v1/b/{bucket}/o"
        description = json.dumps({"name": key, "metadata": metadata}).encode()
        start = Request(f"{objects}?uploadType=resumable", description, _JSON)
        with _open(start) as reply:
            session = reply.headers["Location"]
        whole = {"Content-Range": f"bytes 0-{len(data) - 1}/{len(data)}", **_BINARY}
        _open(Request(session, data, whole, method="PUT")).close()

    def _generation(self, bucket, key):
        url = f"http://{self.upstream}/storage/v1/b/{bucket}/o/{quote(key, safe='')}"
        try:
            return json.loads(_fetch(url))["generation"]
        except HTTPError as error:
            error.close()
            return None


@pytest.fixture(scope="session")
def gcs_server():
    need_module("google.auth")
    need_module("gcp_storage_emulator")

    def command(port, folder):
        address = "--host", "127.0.0.1", "--port", str(port)
        return [sys.executable, "-m", "gcp_storage_emulator", "start", *address, "-q", "-M"]

    with run_server(command) as endpoint:
        yield endpoint


@pytest.fixture
def gcs(gcs_server, monkeypatch):
    """A fresh `Bucket`, with the attributes of its `Relay` too. Pass its `options`."""
    name = f"test-{uuid.uuid4().hex[:12]}"
    _fetch(f"{gcs_server}/wipe")  # Each write costs it time for every object that it holds.
    _fetch(f"{gcs_server}/storage/v1/b", json.dumps({"name": name}).encode(), _JSON)
    with run_relay(gcs_server, _StrictRelay) as relay:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", relay.endpoint)
        yield Relayed(Bucket(name, relay.endpoint, gcs_server), relay)
