"""The path of CUDA tensors. The CPU stands in for the device, and a fake for CUDA's runtime."""

import errno
import os
import pickle
import threading
from contextlib import nullcontext

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.filesystems._files.writable import WritableFile
from tensorquay.tensor_io._model.host_memory import pinned_buffers
from tests.support.requirements import need_module
from tests.support.states import assert_same

torch = need_module("torch")
MIB = 1 << 20
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


class Device:
    """Counts what is pinned, and the bytes that each `copy_` moves."""

    def __init__(self):
        self.pinned, self.registrations, self.status = {}, 0, 0
        self.copies, self.before_copy = [], lambda: None

    def cudaHostRegister(self, address, nbytes, flags):
        self.registrations += 1
        if not self.status:
            self.pinned[address] = nbytes
        return self.status

    def cudaHostUnregister(self, address):
        self.pinned.pop(address, None)  # An earlier test's snapshot may be collected only now.
        return 0

    def note(self, target, source):
        self.before_copy()
        ends = target.data_ptr(), source.data_ptr()
        is_pinned = any(0 <= it - at < n for at, n in self.pinned.copy().items() for it in ends)
        self.copies.append((source.nbytes, is_pinned))

    def moved(self):
        """The bytes since the last call: through pinned memory, and through pageable."""
        copies, self.copies = self.copies, []
        return tuple(sum(n for n, it in copies if it == pinned) for pinned in (True, False))


@pytest.fixture
def device(monkeypatch):
    device, copy = Device(), torch.Tensor.copy_
    pinned_buffers.reset()
    monkeypatch.setattr("tensorquay.tensor_io._frameworks.torch._is_on_host", lambda _: False)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: device)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *ends: device.note(*ends) or copy(*ends))
    yield device
    pinned_buffers.reset()


@pytest.fixture(scope="module")
def state():
    """One tensor of three boxes that end inside chunks, and some odd ones."""
    return {
        "large": torch.arange(4_500_000, dtype=torch.int32).reshape(4500, 1000),
        "transposed": torch.randn(300, 500).bfloat16().T,
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(0, 3),
    }


def size_of(state):
    return sum(tensor.nbytes for tensor in state.values())


def assert_equal(loaded, state):
    assert loaded.keys() == state.keys()
    assert all(torch.equal(loaded[name].cpu(), state[name].cpu()) for name in state)


@pytest.mark.parametrize("name", ["folder", "one.safetensors", "one.pt"])
def test_each_byte_moves_once_each_way_through_pinned_memory(tmp_path, device, state, name):
    tq.save(tmp_path / name, state)
    assert device.moved() == (size_of(state), 0)
    loaded = tq.load(tmp_path / name, device="cpu", verify=True)
    assert device.moved() == (size_of(state), 0)
    assert_equal(loaded, state)


def test_one_file_on_a_store_moves_each_byte_once(s3, device, state):
    tq.save(url := f"{s3.url}/one.safetensors", state)
    assert device.moved() == (size_of(state), 0)
    assert_equal(tq.load(url, verify=True), state)


def test_a_file_is_the_same_however_its_header_is_written(tmp_path, device, state, monkeypatch):
    tq.save(tmp_path / "once.safetensors", state)
    device.moved()
    tq.save("memory://appended.safetensors", state)
    assert device.moved() == (2 * size_of(state), 0)

    def refuse(*_):
        raise OSError(errno.ESPIPE, "this mount takes only sequential writes")

    reports = []
    with monkeypatch.context() as patch:
        patch.setattr(os, "lseek", refuse)
        tq.save(tmp_path / "mount.safetensors", state, progress=lambda *it: reports.append(it))
    assert max(reports) == (size_of(state), size_of(state))
    with tq.open("memory://appended.safetensors", "rb") as file:
        content = file.read()
    assert [it.read_bytes() == content for it in tmp_path.iterdir()] == [True, True]


def test_buffers_are_reused_and_follow_the_budget(tmp_path, device, state):
    tq.configure(io={"max_buffer_bytes": 20 * MIB})
    for _ in range(3):
        tq.save(tmp_path, state)
        assert_equal(tq.load(tmp_path, device="cpu"), state)
    assert device.registrations == len(device.pinned)
    assert 0 < sum(device.pinned.values()) <= 20 * MIB
    tq.configure(io={"max_buffer_bytes": MIB})
    assert_equal(tq.load(tmp_path, device="cpu"), state)
    assert not device.pinned


def test_a_buffer_is_not_reused_while_a_view_of_it_lives(device):
    def take():
        return pinned_buffers.take(8, lambda *_: None)

    views = [
        take()[2:],
        take().data[2:],
        np.ndarray(1, "u1", take().data),
        torch.from_numpy(take()),
    ]
    assert not any(np.shares_memory(take(), np.asarray(view)) for view in views)


def test_the_next_box_is_copied_while_one_is_written(tmp_path, device, state, monkeypatch):
    copied, append, overlaps = threading.Semaphore(0), WritableFile.append, []

    def slow_append(file, data):
        if len(data) > MIB and not overlaps:
            overlaps.append(copied.acquire(timeout=60) and copied.acquire(timeout=60))
        append(file, data)

    device.before_copy = copied.release
    monkeypatch.setattr(WritableFile, "append", slow_append)
    tq.save(tmp_path, {"large": state["large"]})
    assert overlaps == [True]


def test_a_snapshot_is_pinned_once_and_copied_into_directly(tmp_path, device, state):
    run = tq.CheckpointManager(tmp_path)
    for step in range(2):
        run.save_async(step, state).result()
        assert device.moved() == (size_of(state), 0)
    assert device.registrations == 1
    assert_equal(run.load(), state)


def test_an_incremental_save_moves_each_byte_once(tmp_path, device, state):
    run = tq.CheckpointManager(tmp_path, incremental=True)
    for step in range(2):
        state = {**state, "scalar": torch.tensor(float(step))}
        run.save(step, state)
        assert device.moved() == (size_of(state), 0)
    assert_equal(run.load(), state)


def test_memory_that_cannot_be_pinned_is_used_as_it_is(tmp_path, device, state):
    device.status = 2
    tq.CheckpointManager(tmp_path).save_async(0, state).result()
    assert_equal(tq.CheckpointManager(tmp_path).load(device="cpu"), state)
    assert device.moved() == (0, 2 * size_of(state))


@pytest.mark.parametrize(
    "cause",
    [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("MPS backend out of memory")],
)
def test_a_full_device_is_our_error_and_torchs(tmp_path, device, state, monkeypatch, cause):
    url, empty = tmp_path / "one.safetensors", torch.empty
    tq.save(url, old := {"a": torch.ones(3)})

    def fail():
        raise cause

    device.before_copy = lambda: len(device.copies) > 2 and fail()
    with pytest.raises(tq.ResourceExhaustedError, match="out of memory"):
        tq.save(url, state)
    assert list(tmp_path.iterdir()) == [url]
    device.moved()
    assert_same(tq.load(url), old)
    monkeypatch.setattr(torch, "empty", lambda size, **it: fail() if size else empty(size, **it))
    with pytest.raises(torch.OutOfMemoryError) as caught:
        tq.load(url, device="cpu")
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), tq.ResourceExhaustedError)
    assert caught.value.args == cause.args


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_leaves_the_parents_pinned_memory_alone(tmp_path, device, state):
    run = tq.CheckpointManager(tmp_path)
    run.save_async(0, state).result()
    held, pinned = run.load(device="cpu"), dict(device.pinned)
    if not (child := os.fork()):
        try:
            cast = run.load(framework="numpy", dtype="float64")  # A cast needs scratch memory.
            os._exit(int(cast["scalar"] != 2.5 or device.pinned != pinned))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert_equal(held, state)


@needs_gpu
def test_cuda_pins_the_buffers(tmp_path, state):
    from tensorquay.tensor_io._frameworks.torch import describe

    assert torch.from_numpy(describe("a", state["scalar"].cuda()).tensor.read()).is_pinned()


@needs_gpu
@pytest.mark.parametrize("name", ["folder", "one.safetensors"])
def test_cuda_has_finished_when_a_call_returns(tmp_path, state, name):
    with torch.cuda.stream(torch.cuda.Stream()):
        on_gpu = {key: tensor.cuda() for key, tensor in state.items()}
        saving = tq.save_async(tmp_path / name, on_gpu)
        into = {key: tensor.zero_() for key, tensor in on_gpu.items()}
        into["conjugate"] = into["conjugate"].resolve_conj()
        saving.result()
        tq.load(tmp_path / name, into=into)
        assert torch.cuda.default_stream().query()
        assert_equal(into, state)


@needs_gpu
def test_cuda_goes_on_after_a_failure_to_pin():
    from tensorquay.tensor_io._frameworks.torch_devices import pin

    assert pin(torch.device("cuda", 0), 0, 0) is None
    assert torch.ones(2, device="cuda").sum() == 2


@needs_gpu
def test_cuda_out_of_memory_is_typed(tmp_path):
    tq.save(tmp_path, {"a": torch.zeros(64 * MIB, dtype=torch.uint8)})
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        with pytest.raises(tq.ResourceExhaustedError):
            tq.load(tmp_path, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
