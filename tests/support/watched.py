"""A scheme whose plugin calls a test can see, hold up and break."""

import subprocess
import sys
import textwrap
import threading
import uuid
from dataclasses import replace

import tensorquay as tq
from tensorquay.testing import with_faults

PATIENCE = 30
"""Seconds to wait for an event before a test gives up."""


class Gate:
    """A hook that holds each call until `open` is set."""

    def __init__(self):
        self.reached, self.open = threading.Event(), threading.Event()

    def __call__(self, call, proceed):
        self.reached.set()
        assert self.open.wait(PATIENCE)
        return proceed()


class Watched:
    """The memory plugin as if it were remote: cached, and reopened after a fork."""

    def __init__(self, scheme="watched"):
        self.calls = []
        self.hooks = {}
        self.open_handles = []
        self.url = f"{scheme}://{uuid.uuid4().hex}"
        ops = with_faults("memory", self._hook)
        tq.register_filesystem(
            scheme, replace(ops, capabilities=replace(ops.capabilities, local=False))
        )

    def count(self, operation):
        return sum(call.operation == operation for call in self.calls)

    def hold(self, operation):
        gate = self.hooks[operation] = Gate()
        return gate

    def fail(self, operation, error):
        def hook(call, proceed):
            raise error

        self.hooks[operation] = hook

    def _hook(self, call, proceed):
        call = call._replace(operation=call.operation.replace("readv", "read"))
        self.calls.append(call)
        hook = self.hooks.get(call.operation)
        result = hook(call, proceed) if hook else proceed()
        if call.operation.startswith("new_"):
            self.open_handles.append(call.path)
        elif call.operation.endswith(".cleanup"):
            self.open_handles.remove(call.path)
        return result


def write(url, data):
    with tq.open_writable(url) as file:
        file.append(data)
    return url


def read(url):
    with tq.open_random_access(url) as file:
        return file.read(0, file.size)


def run_python(code, *arguments, check=True):
    """Runs `code` in a new interpreter that has imported `os`, `sys` and `tq`."""
    script = "import os, sys\nimport tensorquay as tq\n" + textwrap.dedent(code)
    command = [sys.executable, "-c", script, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert not check or result.returncode == 0, result.stderr
    return result
