"""A web server on loopback that serves a folder, logs what it is asked, and misbehaves on demand.

Set an attribute of `HttpServer` for a lasting habit. Call `fail` for a passing fault.
"""

import gzip
import os
import re
import socket
import struct
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import formatdate, parsedate_to_datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest


@dataclass
class Request:
    method: str
    path: str
    """As it was sent, with its query."""
    range: str | None
    headers: dict


@dataclass
class Response:
    status: int
    headers: dict = field(default_factory=dict)
    body: bytes = b""


@dataclass
class Fault:
    status: int | None = None
    """Answer with this status and `headers`."""
    headers: dict = field(default_factory=dict)
    reset: bool = False
    """Reset the connection without an answer."""
    cut_after: int | None = None
    """Close the connection after this many bytes of the body."""
    stall_after: int | None = None
    """Fall silent after this many bytes of the body, or before the headers if it is negative."""
    method: str | None = None


class HttpServer:
    def __init__(self, root, tls=None):
        root.mkdir(parents=True, exist_ok=True)
        self.root, self.options = root, {}
        self.requests, self.body_bytes = [], 0
        self.head_status = None  # Refuse HEAD with this status.
        self.ranges = True
        self.conditions = True  # Honour If-Match and If-Unmodified-Since.
        self.etag = "strong"  # Or "weak", or None.
        self.last_modified = True
        self.framing = "length"  # Or "chunked", or "close".
        self.gzip = False
        self.folder_status = None  # Answer for a folder with this status, not an index page.
        self.route = lambda request: None  # May give a `Response` in place of the file.
        self.rewrite = lambda request, response: None  # May change a response before it is sent.
        self._faults, self._lock, self._stopped = deque(), threading.Lock(), threading.Event()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.owner = self
        if tls is not None:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def put(self, name, data):
        """Creates or replaces a file, and gives its URL."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        (staged := path.with_name(".staged")).write_bytes(data)
        staged.replace(path)
        return f"{self.url}/{name}"

    def fail(self, times=1, **fault):
        """Applies a `Fault` to the next requests."""
        self._faults.extend([Fault(**fault)] * times)

    def reset(self):
        """Forgets the requests, the count of bytes and the faults that are left."""
        with self._lock:
            self.requests.clear()
            self._faults.clear()
            self.body_bytes = 0

    def close(self):
        self._stopped.set()
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def respond(self, request):
        if request.method == "HEAD" and self.head_status:
            return Response(self.head_status)
        if (routed := self.route(request)) is not None:
            return routed
        name = urlsplit(request.path).path
        path = self.root / unquote(name).lstrip("/")
        if ".." in path.parts or not os.path.exists(path):
            return Response(404)
        if not path.is_dir():
            return self.serve_file(request, path)
        if self.folder_status:
            return Response(self.folder_status)
        if not name.endswith("/"):
            return Response(301, {"Location": request.path.replace(name, name + "/", 1)})
        return Response(200, {"Content-Type": "text/html"}, b"<html>Index</html>")

    def serve_file(self, request, path):
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            headers = self._validators(status)
            if self.conditions and not _conditions_hold(request.headers, headers):
                return Response(412)
            size = status.st_size
            span = re.fullmatch(r"bytes=(\d+)-(\d*)", request.range or "")
            if self.gzip:
                body = gzip.compress(file.read(), 1, mtime=0)
                return Response(200, headers | {"Content-Encoding": "gzip"}, body)
            if self.ranges:
                headers["Accept-Ranges"] = "bytes"
            if request.method == "HEAD":
                return Response(200, headers | {"Content-Length": size})
            if not (span and self.ranges):
                return Response(200, headers, file.read())
            first, last = int(span[1]), min(int(span[2] or size), size - 1)
            if first >= size:
                return Response(416, {"Content-Range": f"bytes */{size}"})
            headers["Content-Range"] = f"bytes {first}-{last}/{size}"
            return Response(206, headers, os.pread(file.fileno(), last + 1 - first, first))

    def _validators(self, status):
        headers = {}
        if self.etag:
            etag = f'"{status.st_ino:x}-{status.st_ctime_ns:x}-{status.st_size:x}"'
            headers["ETag"] = etag if self.etag == "strong" else f"W/{etag}"
        if self.last_modified:
            headers["Last-Modified"] = formatdate(status.st_mtime, usegmt=True)
        return headers

    def _admit(self, request):
        with self._lock:
            self.requests.append(request)
            if self._faults and self._faults[0].method in (None, request.method):
                return self._faults.popleft()
        return Fault()


def _conditions_hold(asked, validators):
    if "If-Match" in asked:
        return asked["If-Match"] == validators.get("ETag")
    if "If-Unmodified-Since" in asked and "Last-Modified" in validators:
        limit = parsedate_to_datetime(asked["If-Unmodified-Since"])
        return parsedate_to_datetime(validators["Last-Modified"]) <= limit
    return True


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    block_on_close = False


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):  # The client hung up.
            super().handle()

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        owner = self.server.owner
        headers = {name.title(): value for name, value in self.headers.items()}
        target = self.requestline.split(" ")[1]  # `self.path` has been tidied.
        request = Request(self.command, target, headers.get("Range"), headers)
        fault = owner._admit(request)
        if fault.reset:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()
        elif fault.stall_after is None or fault.stall_after >= 0:
            response = Response(fault.status, {**fault.headers}) if fault.status else None
            response = response or owner.respond(request)
            owner.rewrite(request, response)
            self._send(owner, response, fault.cut_after, fault.stall_after)
        if fault.stall_after is not None:
            owner._stopped.wait()
        if fault.reset or (fault.cut_after, fault.stall_after) != (None, None):
            self.close_connection = True

    do_HEAD = do_GET

    def _send(self, owner, response, *limits):
        headers = {"Date": formatdate(usegmt=True), "Content-Length": len(response.body)}
        headers |= response.headers
        if owner.framing != "length":
            del headers["Content-Length"]
            is_chunked = owner.framing == "chunked"
            headers |= {"Transfer-Encoding": "chunked"} if is_chunked else {"Connection": "close"}
        self.send_response_only(response.status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        limit = next((limit for limit in limits if limit is not None), None)
        body = memoryview(response.body)[:limit]
        for at in range(0, len(body), 1 << 18):
            chunk = body[at : at + (1 << 18)]
            with owner._lock:
                owner.body_bytes += len(chunk)
            if owner.framing == "chunked":
                chunk = b"%x\r\n%b\r\n" % (len(chunk), chunk)
            self.wfile.write(chunk)
        if owner.framing == "chunked" and limit is None:
            self.wfile.write(b"0\r\n\r\n")


@pytest.fixture
def http_server(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HttpServer(tmp_path_factory.mktemp("www")) as server:
        yield server
