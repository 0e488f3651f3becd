"""What becomes of a background save at exit and at a fork."""

import os
import subprocess
import sys
import textwrap
import threading

import pytest

import tensorquay as tq
from tests.support.saves import PATIENCE, state, version_of

_PRELUDE = """
import atexit, multiprocessing, os, signal, sys, threading
import tensorquay as tq
from tensorquay.tensor_io._write import background as _background
from tests.support.saves import Gate, hooked, state

url, gate = sys.argv[1], Gate("stat")
wait = _background._Save._wait

def hold_until_exit():
    _background._Save._wait = lambda save: (gate.release.set(), wait(save))
"""


def run_program(tmp_path, url, body, before_import=""):
    program = tmp_path / "program.py"
    program.write_text(before_import + _PRELUDE + textwrap.dedent(body))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-W", "ignore::DeprecationWarning", program, str(url)]
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )


@pytest.mark.parametrize("storage", ["local", "s3"])
def test_a_save_finishes_before_the_interpreter_exits(request, tmp_path, monkeypatch, storage):
    url = tmp_path / "x"
    if storage == "s3":
        s3 = request.getfixturevalue("s3")
        url = f"{s3.url}/x"
        # A name is looked up on a thread pool.
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint.replace("127.0.0.1", "localhost"))
    body = """
        tq.save_async(hooked(url, gate), state(1), max_shard_size=64)
        hold_until_exit()
    """
    result = run_program(tmp_path, url, body)
    assert (result.returncode, result.stderr) == (0, "")
    assert version_of(tq.load(url)) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only there does a child lack pinned pages")
def test_a_forked_child_exits_cleanly_after_reusing_the_address_of_pinned_memory(tmp_path):
    body = """
        from tensorquay.tensor_io._model.host_memory import allocate
        held = [allocate(64 << 20)]
        held[0].pin(lambda *_: None)
        if not (child := os.fork()):
            sys.kept = [[n] for n in range(300_000)]
            sys.exit()
        print(os.waitpid(child, 0)[1])
    """
    assert run_program(tmp_path, "", body).stdout == "0\n"


def test_a_plugin_can_still_use_a_thread_pool_while_the_program_exits(tmp_path):
    body = """
        def on_a_pool(call, proceed):
            if call.operation in ("init", "cleanup"):
                return proceed()
            from concurrent.futures import ThreadPoolExecutor
            with ThreadPoolExecutor(1) as pool:
                return gate(call, lambda: pool.submit(proceed).result())

        tq.save_async(hooked(url, on_a_pool), state(1))
        hold_until_exit()
        raise SystemExit(3)
    """
    result = run_program(tmp_path, tmp_path / "x", body)
    assert (result.returncode, result.stderr) == (3, "")
    assert version_of(tq.load(tmp_path / "x")) == 1


def test_this_python_has_the_private_hook_that_finishes_saves_at_exit():
    assert callable(threading._register_atexit)


def test_without_that_hook_a_save_ends_before_the_call_returns(tmp_path):
    remove_hook = "import concurrent.futures.thread, threading; del threading._register_atexit"
    body = """
        assert tq.save_async(url, state(1)).done()
        gate = Gate(error=tq.PermissionDeniedError("no entry"))
        gate.release.set()
        try:
            tq.save_async(hooked(url, gate), state(2))
        except tq.PermissionDeniedError:
            print("raised")
    """
    result = run_program(tmp_path, tmp_path / "x", body, remove_hook)
    assert (result.returncode, result.stdout, result.stderr) == (0, "raised\n", "")
    assert version_of(tq.load(tmp_path / "x")) == 1


def test_a_save_begun_by_an_exit_handler_finishes(tmp_path):
    result = run_program(tmp_path, tmp_path / "x", "atexit.register(tq.save_async, url, state(1))")
    assert (result.returncode, result.stderr) == (0, "")
    assert version_of(tq.load(tmp_path / "x")) == 1


def test_an_unseen_error_is_printed_once_at_exit_and_fails_the_program(tmp_path):
    body = """
        log = open(url + ".log", "w")
        log.write("still in a buffer")
        atexit.register(print, "handler ran", flush=True)
        gate = Gate(error=tq.PermissionDeniedError("no " + "entry"))
        tq.save_async(hooked(url, gate), state(1))
        hold_until_exit()
    """
    result = run_program(tmp_path, tmp_path / "x", body)
    assert (result.returncode, result.stdout) == (120, "handler ran\n")
    assert result.stderr.count("no entry") == 1
    assert "the background save to" in result.stderr
    assert (tmp_path / "x.log").read_text() == "still in a buffer"


def test_an_error_that_an_exit_handler_takes_is_not_printed(tmp_path):
    body = """
        gate = Gate(error=tq.PermissionDeniedError("no entry"))
        future = tq.save_async(hooked(url, gate), state(1))
        atexit.register(lambda: print(future.exception().code.name))
        hold_until_exit()
    """
    result = run_program(tmp_path, tmp_path / "x", body)
    assert (result.returncode, result.stdout, result.stderr) == (0, "PERMISSION_DENIED\n", "")


def test_ctrl_c_at_exit_gives_the_save_up_and_keeps_the_old_checkpoint(tmp_path):
    tq.save(tmp_path / "x", state(1))
    body = """
        def interrupt(save):
            _background._Save._wait = wait
            signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        gate.release = _background._process._given_up
        tq.save_async(hooked(url, gate), state(2))
        gate.reached.wait()
        _background._Save._wait = interrupt
    """
    result = run_program(tmp_path, tmp_path / "x", body)
    assert result.returncode == 120
    assert "cancelled" in result.stderr
    assert version_of(tq.load(tmp_path / "x")) == 1
    assert len(os.listdir(tmp_path / "x")) == 2


def test_a_forked_child_neither_waits_for_nor_finishes_its_parents_save(tmp_path):
    body = """
        future = tq.save_async(hooked(url, gate), state(1))
        gate.reached.wait()
        if (child := os.fork()) == 0:
            print(future.exception().code.name)
            tq.save_async(url + "-child", state(2))
            sys.exit()
        print(os.waitpid(child, 0)[1], os.path.exists(url))
        gate.release.set()
    """
    result = run_program(tmp_path, tmp_path / "x", body)
    assert (result.stdout, result.stderr) == ("FAILED_PRECONDITION\n0 False\n", "")
    assert [version_of(tq.load(tmp_path / name)) for name in ("x", "x-child")] == [1, 2]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_multiprocessing_child_finishes_its_saves_and_reports_failures(tmp_path, method):
    body = f"""
        def work():
            tq.CheckpointManager(__file__ + "/in a file").save_async(1, state(1))
            tq.save_async(hooked(url, gate), state(1))
            hold_until_exit()

        if __name__ == "__main__":
            multiprocessing.get_context({method!r}).Process(target=work).start()
    """
    result = run_program(tmp_path, tmp_path / "x", body)
    assert result.stderr.count("the background save to") == 1
    assert version_of(tq.load(tmp_path / "x")) == 1
