"""Saves a checkpoint and reads it back through the cache from a loopback server.

With a URL or a path as its argument, it reads that checkpoint instead.
"""

import re
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import ml_dtypes
import numpy as np

import tensorquay as tq


@contextmanager
def timed(label):
    before, started = tq.stats(), time.perf_counter()
    yield
    seconds, after = time.perf_counter() - started, tq.stats()
    print(
        f"{label:<28}{seconds * 1000:8.1f} ms{after.requests - before.requests:5} reads"
        f"{(after.fetched_bytes - before.fetched_bytes) / 1e6:9.1f} MB fetched"
    )


@contextmanager
def served(path):
    """The URL of a file on a small HTTP server that knows ranges and versions."""
    content = memoryview(path.read_bytes())

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            start = int(wanted[1]) if wanted else 0
            body = content[start : int(wanted[2]) + 1] if wanted else content
            self.send_response(206 if wanted else 200)
            self.send_header("ETag", '"demo"')
            self.send_header("Accept-Ranges", "bytes")
            self.send_header("Content-Length", str(len(body)))
            if wanted:
                last = start + len(body) - 1
                self.send_header("Content-Range", f"bytes {start}-{last}/{len(content)}")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/{path.name}"
        finally:
            server.shutdown()


def read(url):
    with timed("open"):
        checkpoint = tq.open_checkpoint(url)
    with checkpoint:
        handles = list(checkpoint.values())
        smallest = min(reversed(handles), key=lambda handle: handle.nbytes, default=None)
        if smallest is not None:
            for label in ("read the smallest tensor", "read it again"):
                with timed(label):
                    values = smallest.read()
        with timed("stream every tensor"):
            total = sum(tensor.nbytes for _, tensor in checkpoint.iter_tensors())

    print(f"\n{len(handles)} tensors, {total / 1e6:.1f} MB, {checkpoint.format}")
    for handle in handles[:8]:
        print(f"  {handle.name!r:<44}{handle.dtype!s:<10}{handle.shape}")
    if smallest is not None:
        print(f"\n{smallest.name!r} starts with {values.ravel()[:4]}")
    stats = tq.stats()
    print(
        f"cache: {stats.hits} hits, {stats.misses} misses, {stats.evictions} evictions, "
        f"{stats.cached_bytes / 1e6:.1f} MB held"
    )


def main():
    if len(sys.argv) > 1 and sys.argv[1]:
        read(Path(sys.argv[1]).expanduser() if sys.argv[1].startswith("~") else sys.argv[1])
        return
    normal = np.random.default_rng(0).standard_normal
    model = {"embed": normal((16384, 512), "float32").astype(ml_dtypes.bfloat16)}
    for layer in range(3):
        model[f"layers.{layer}.weight"] = normal((2048, 1024), "float32")
        model[f"layers.{layer}.bias"] = normal(1024, "float32")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "demo.safetensors")
        with timed("save"):
            tq.save(path, {"model": model, "step": 100})
        with served(path) as url:
            read(url)


if __name__ == "__main__":
    try:
        main()
    except tq.Error as error:
        sys.exit(f"error: {error}")
