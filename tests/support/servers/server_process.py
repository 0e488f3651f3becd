"""Runs a server program on a free loopback port."""

import http.client
import os
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

_STARTUP_SECONDS = 120


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _is_ready(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        with suppress(OSError, http.client.HTTPException):
            connection.request("GET", path)
            return connection.getresponse().status < 500
        return False
    finally:
        connection.close()


@contextmanager
def run_server(command, *, ready_path="/", environment=None):
    """Runs `command(port, folder)` in a folder of its own, and gives its URL once it answers."""
    parent = os.environ.get("TEST_SERVER_FOLDER")
    with tempfile.TemporaryDirectory(prefix="test-server-", dir=parent) as folder:
        log = Path(folder, "log")
        for _ in range(3):  # Another process may take the port first.
            port, deadline = free_port(), time.monotonic() + _STARTUP_SECONDS
            with log.open("wb") as output:
                process = subprocess.Popen(
                    command(port, folder),
                    cwd=folder,
                    env={**os.environ, **(environment or {})},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                )
            try:
                while process.poll() is None and time.monotonic() < deadline:
                    if _is_ready(port, ready_path):
                        yield f"http://127.0.0.1:{port}"
                        return
                    time.sleep(0.05)
            finally:
                process.kill()
                process.wait()
        raise RuntimeError(f"the server did not start:\n{log.read_text()[-2000:]}")
