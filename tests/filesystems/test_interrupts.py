"""Ctrl-C at each moment when a lock changes hands leaves the next call working."""

import faulthandler
import gc
import sys
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

import tensorquay as tq
from tests.support.requirements import need_module
from tests.support.servers.s3 import KEY, SECRET

STATE = {"a": np.arange(300), "b": np.arange(300) + 1}
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_EXITS = (threading.Condition.__exit__.__code__, type(contextmanager(iter)([])).__exit__.__code__)


def _place(frame, event, function):
    """Python looks for signals as a function starts, and after a call into C."""
    is_taken = event == "c_return" and isinstance(getattr(function, "__self__", None), _LOCKS)
    is_left = event == "call" and frame.f_code in _EXITS
    if not (is_taken or is_left):
        return None
    stack = []
    while frame is not None:
        stack.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    if not any(code.co_name == "__del__" or "importlib" in code.co_filename for code, _ in stack):
        return tuple(stack[:2])
    return None


@contextmanager
def interrupt_at_a_new_place(seen):
    def profile(frame, event, function):
        if (place := _place(frame, event, function)) and place not in seen:
            seen.add(place)
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def interrupt_everywhere(work, check):
    """`check` runs on another thread too, which cannot enter what this one has left locked."""
    seen, kept, checked = set(), [], []
    work()
    while len(kept) == len(seen):
        try:
            with interrupt_at_a_new_place(seen):
                work()
            break
        except KeyboardInterrupt as interrupt:
            kept.append(interrupt)  # As a notebook does, which keeps its frames alive.
        other = threading.Thread(target=lambda: checked.append(check()), daemon=True)
        other.start()
        other.join(20)
        if len(checked) != len(kept):
            faulthandler.dump_traceback()
            raise AssertionError("the next call hangs or fails") from kept[-1]
        check()
    assert len(kept) == len(seen) > 5
    kept.clear()
    gc.collect()


@pytest.mark.filterwarnings("ignore:.*dropped without close")
@pytest.mark.parametrize("operation", ["load", "save"])
@pytest.mark.parametrize("backend", ["s3", "sftp"])
def test_the_next_call_works(request, backend, operation):
    place = request.getfixturevalue(backend)
    options = {**place.options, **({"max_connections": 1} if backend == "sftp" else {})}
    tq.configure(filesystems={backend: options})
    tq.save(stored := f"{place.url}/stored", STATE, max_shard_size=2400)

    def work():
        tq.flush_caches()
        tq.load(stored) if operation == "load" else tq.save(f"{place.url}/a.safetensors", STATE)

    interrupt_everywhere(work, lambda: tq.fs.listdir(stored))
    work()
    assert (tq.load(stored)["b"] == STATE["b"]).all()


def test_expiring_credentials_can_still_be_refreshed(s3):
    credentials = need_module("botocore.credentials")

    def fetch():
        expiry = (datetime.now(UTC) + timedelta(minutes=1)).isoformat()
        return {"access_key": KEY, "secret_key": SECRET, "token": None, "expiry_time": expiry}

    class Provider:
        def load(self):
            return credentials.RefreshableCredentials.create_from_metadata(fetch(), fetch, "test")

        METHOD = "test"

    session = need_module("botocore.session").Session()
    session.register_component("credential_provider", credentials.CredentialResolver([Provider()]))
    tq.configure(filesystems={"s3": {"session": session}})
    interrupt_everywhere(*[lambda: tq.fs.listdir(s3.url)] * 2)
