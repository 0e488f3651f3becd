"""What a fresh process imports, and that importing late is safe."""

import os
import signal
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import tensorquay as tq
from tests.support.requirements import need_module
from tests.support.watched import run_python

MOST_MODULES = 175
NOT_FOR_A_LOAD = (
    *("ml_dtypes", "asyncio", "click", "botocore", "fsspec", "tensorquay.aio", "tensorquay.cli"),
    *("zlib_ng", "tensorquay.tensor_io._read.patching"),
    *(f"tensorquay.filesystems._folders.{name}" for name in ("sync", "snapshots", "trees")),
    *(f"tensorquay.tensor_io._{name}" for name in ("run", "tools", "write", "api.save")),
    *(f"tensorquay.tensor_io._{name}" for name in ("api.into", "api.like", "ranks.joint_save")),
    *(f"tensorquay.tensor_io._formats.{name}.writer" for name in ("folder", "safetensors")),
)
HALF_IMPORTED = """
import signal, threading, numpy as np
state, is_half_imported, may_finish = {"w": np.ones(2)}, threading.Event(), threading.Event()

class Pause:
    def find_spec(self, name, *others):
        if name.endswith("._write.staging") and not is_half_imported.is_set():
            is_half_imported.set()
            meanwhile()
            may_finish.wait()

sys.meta_path.insert(0, Pause())
"""


@pytest.fixture
def url(tmp_path):
    state = {"w": np.ones((2, 2), ml_dtypes.bfloat16), "b": np.ones(2, "float32")}
    tq.save(tmp_path / "x.safetensors", state | {"e": np.ones(2, ml_dtypes.float8_e4m3fn)})
    return tmp_path / "x.safetensors"


def test_a_plain_load_imports_little(url):
    code = """
        assert set(tq.__all__) <= set(dir(tq))
        tq.load(sys.argv[1], names=["b"])
        print(*sys.modules)
    """
    modules = run_python(code, url).stdout.split()
    assert [name for name in modules if name.startswith(NOT_FOR_A_LOAD)] == []
    assert sum(name.startswith("tensorquay") for name in modules) <= MOST_MODULES


def test_importing_leaves_the_garbage_collector_alone():
    code = "import gc; del gc.collect, gc.disable, gc.freeze, gc.set_threshold\n"
    subprocess.run([sys.executable, "-c", code + "from tensorquay import *"], check=True)


def test_commands_that_do_not_cast_need_no_ml_dtypes(url):
    code = """
        from tensorquay.cli import _tensorquay
        sys.modules["ml_dtypes"], url = None, sys.argv[1]

        def run(*arguments):
            assert not _tensorquay.main(arguments, standalone_mode=False), arguments

        run("inspect", url)
        assert not [name for name in sys.modules if "io._run" in name or "io._write" in name]
        run("verify", url)
        run("cp", url, f"{url}.copy")
        for suffix in ("pt", "npz", "folder"):
            run("convert", url, f"{url}.{suffix}")
            run("diff", url, f"{url}.{suffix}")
    """
    assert "bfloat16" in run_python(code, url).stdout


def test_torch_tensors_need_no_ml_dtypes(tmp_path):
    need_module("torch")
    code = """
        import torch
        sys.modules["ml_dtypes"] = None
        os.chdir(sys.argv[1])
        w = torch.arange(6.0).reshape(2, 3).bfloat16()
        state = {"w": w.T, "e": w.to(torch.float8_e5m2)}

        def check(found, wanted=state):
            for name, tensor in wanted.items():
                assert found[name].dtype == tensor.dtype
                assert found[name].float().equal(tensor.float())

        for url in ("x.safetensors", "x.pt", "x.npz", "folder"):
            tq.save_async(url, state).result()
            check(tq.load(url, framework="torch"))
            check(tq.load(url, into={k: torch.empty_like(v) for k, v in state.items()}))
        check(tq.load("x.safetensors", mmap=True))
        check(tq.load("folder", like={k: v.to("meta") for k, v in state.items()}))
        row = tq.Shard(torch.empty_like(w.T[:1]), (3, 2), (1, 0))
        assert tq.load("folder", names=["w"], into={"w": row})["w"].piece.equal(w.T[1:2])
        check(tq.load("folder", names=["w"], dtype=torch.float32), {"w": w.T.float()})
        tq.save("wide.safetensors", {"w": w.float()})
        check(tq.load("wide.safetensors", dtype=torch.bfloat16), {"w": w})
        run = tq.CheckpointManager("run", incremental=True)
        for step in range(2):
            w[0, 0] = step
            run.save(step, state)
        check(run.load())
    """
    run_python(code, tmp_path)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="it needs POSIX signals")
def test_a_signal_handler_can_save_while_the_first_save_is_importing():
    code = """
def meanwhile():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
    while not may_finish.wait(0.05):  # A signal that comes just before a wait does not end it.
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

def on_signal(*arguments):
    if not may_finish.is_set():
        may_finish.set()
        tq.save("memory://last", state)

signal.signal(signal.SIGTERM, on_signal)
tq.save("memory://first", state)
print(*tq.load("memory://last"), *tq.load("memory://first"))
"""
    assert run_python(HALF_IMPORTED + code).stdout == "w w\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_a_child_that_is_forked_while_a_thread_is_importing_can_save():
    code = """
meanwhile = lambda: None
threading.Thread(target=lambda: tq.save).start()
is_half_imported.wait()
os.register_at_fork(before=may_finish.set)
if not (child := os.fork()):
    signal.alarm(60)
    tq.save("memory://x", state)
    os._exit(0)
print(os.waitpid(child, 0)[1])
"""
    assert run_python(HALF_IMPORTED + code).stdout == "0\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
@pytest.mark.parametrize("module", ["ml_dtypes._finfo", "platformdirs.api"])
def test_a_child_that_is_forked_while_a_thread_imports_a_library_can_load(url, module):
    code = """
os.environ.pop("TENSORQUAY_CONFIG", None)
meanwhile = lambda: None
threading.Thread(target=tq.load, args=sys.argv[1:]).start()
is_half_imported.wait()
os.register_at_fork(before=may_finish.set)
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(str(tq.load(sys.argv[1])["w"].dtype) != "bfloat16")
print(os.waitpid(child, 0)[1])
"""
    paused = HALF_IMPORTED.replace("._write.staging", module)
    assert run_python(paused + code, url).stdout == "0\n"


def test_an_exit_handler_can_be_the_first_to_save(tmp_path):
    code = """
        import atexit, signal
        signal.signal(signal.SIGTERM, print)
        atexit.register(lambda: tq.CheckpointManager(sys.argv[1]).save_async(1, {"step": 1}))
    """
    assert run_python(code, tmp_path).stderr == ""
    assert tq.CheckpointManager(tmp_path).load() == {"step": 1}
