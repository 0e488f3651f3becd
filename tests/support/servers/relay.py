"""A loopback HTTP relay that records what passes through it, and breaks it on request."""

import http.client
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

_HOP_HEADERS = ("connection", "content-length", "expect", "keep-alive", "transfer-encoding")


@dataclass
class Request:
    method: str
    path: str
    """Decoded, without the query."""
    query: dict
    headers: dict
    """With lower-case names."""
    sent_bytes: int = 0
    status: int | None = None
    body_bytes: int = 0
    """Of the reply."""

    @property
    def range(self):
        return self.headers.get("range") or self.headers.get("x-ms-range")


@dataclass
class Reply:
    status: int
    headers: dict = field(default_factory=dict)
    body: bytes = b""


@dataclass
class Fault:
    kind: str
    method: str | None = None
    when: Callable[[Request], bool] = lambda request: True
    times: float = 1
    after: int | None = None
    status: int = 503
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    edit: Callable | None = None
    reached: threading.Event = field(default_factory=threading.Event)
    release: threading.Event = field(default_factory=threading.Event)


class Relay(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = urlsplit(upstream).netloc
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self._faults = []
        self._lock = threading.Lock()

    @property
    def body_bytes(self):
        return sum(request.body_bytes for request in self.requests)

    def reset(self):
        """Forgets the requests so far, and ends every fault."""
        with self._lock:
            faults, self._faults, self.requests = self._faults, [], []
        for fault in faults:
            fault.release.set()

    def inject(self, kind, **details):
        """Breaks the next `times` requests that have `method` and satisfy `when`.

        status      answers `status`, `headers` and `body` itself
        reset       resets the connection, and forwards nothing
        lost_reply  forwards the request, then resets the connection
        cut         closes the connection `after` so many bytes of the reply's body
        stall       waits for the fault's `release`: before forwarding, or `after` so many bytes
        request     lets `edit(request, body)` change the headers, and return another body
        reply       lets `edit(reply)` change the `Reply`

        The fault's `reached` is set when a request meets it.
        """
        assert kind in ("status", "reset", "lost_reply", "cut", "stall", "request", "reply")
        fault = Fault(kind, **details)
        with self._lock:
            self._faults.append(fault)
        return fault

    def admit(self, request):
        with self._lock:
            self.requests.append(request)
            for fault in self._faults:
                if fault.times > 0 and fault.method in (None, request.method):  # noqa: SIM102
                    if fault.when(request):
                        fault.times -= 1
                        return fault
        return Fault("none")

    def serve(self, request, forward):
        """A subclass may make up for what its upstream lacks."""
        return forward()

    def handle_error(self, request, client_address):
        """Clients hang up at any point."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def relay(self):
        path, _, query = self.path.partition("?")
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.read_body()
        parameters = dict(parse_qsl(query, keep_blank_values=True))
        request = Request(self.command, unquote(path), parameters, headers, len(body))
        fault = self.server.admit(request)
        if fault.kind == "stall" and fault.after is None:
            fault.reached.set()
            fault.release.wait()
        if fault.kind == "request":
            body = fault.edit(request, body) or body
        if fault.kind in ("status", "reset"):
            reply = Reply(fault.status, dict(fault.headers), fault.body)
        else:
            reply = self.server.serve(request, partial(self.forward, request, body))
        if fault.kind == "reply":
            fault.edit(reply)
        if fault.kind in ("reset", "lost_reply"):
            fault.reached.set()
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
            self.close_connection = True
        else:
            self.answer(request, reply, fault)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_PATCH = relay

    def read_body(self):
        if self.headers.get("transfer-encoding", "").lower() != "chunked":
            length = int(self.headers.get("content-length", 0))
            if len(body := self.rfile.read(length)) < length:
                raise ConnectionError("the client hung up")
            return body
        chunks = []
        while size := int(self.rfile.readline().split(b";")[0], 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)

    def forward(self, request, body):
        headers = {key: value for key, value in request.headers.items() if key not in _HOP_HEADERS}
        if body or "content-length" in request.headers:
            headers["content-length"] = str(len(body))
        connection = http.client.HTTPConnection(self.server.upstream, timeout=120)
        try:
            connection.request(self.command, self.path, body or None, headers)
            response = connection.getresponse()
            received = {name.lower(): value for name, value in response.getheaders()}
            return Reply(response.status, received, response.read())
        finally:
            connection.close()

    def answer(self, request, reply, fault):
        is_head = self.command == "HEAD"
        body = b"" if is_head else reply.body
        first = len(body) if fault.after is None else min(fault.after, len(body))
        # Recorded before sending, so that a client never sees a reply that is not yet counted.
        request.status, request.body_bytes = reply.status, first
        self.send_response_only(reply.status)
        for name, value in reply.headers.items():
            if name.lower() not in _HOP_HEADERS:
                self.send_header(name, value)
        length = reply.headers.get("content-length", 0) if is_head else len(body)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body[:first])
        fault.reached.set()
        if fault.kind == "cut":
            self.close_connection = True
        elif first < len(body):
            fault.release.wait()
            request.body_bytes = len(body)
            with suppress(OSError):
                self.wfile.write(body[first:])


@contextmanager
def run_relay(upstream, kind=Relay):
    """A `Relay` in front of the plain HTTP server at `upstream`."""
    with kind(upstream) as relay:
        thread = threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True)
        thread.start()
        try:
            yield relay
        finally:
            relay.reset()
            relay.shutdown()
            thread.join()


class Relayed:
    """A storage fixture's attributes, and those of the relay in front of it."""

    def __init__(self, storage, relay):
        self._parts = storage, relay

    def __getattr__(self, name):
        storage, relay = self._parts
        return getattr(storage if hasattr(storage, name) else relay, name)
