import subprocess
import sys
from contextlib import suppress

import ml_dtypes
import numpy as np
import pytest

import tensorquay as tq
from tests.support.requirements import need_module
from tests.support.states import assert_same, random_array, real_dtypes, torch_bytes

ARRAYS = {dtype.name: random_array((2, 3), dtype) for dtype in real_dtypes().values()}


@pytest.fixture
def torch():
    return need_module("torch")


@pytest.fixture
def jax():
    return need_module("jax")


def test_torch_takes_and_gives_every_dtype(tmp_path, torch):
    tq.save(tmp_path / "a", ARRAYS)
    tensors = tq.load(tmp_path / "a", framework="torch")
    for name, tensor in tensors.items():
        assert (tensor.dtype, torch_bytes(tensor)) == (getattr(torch, name), ARRAYS[name].tobytes())
    tq.save(tmp_path / "b", tensors)
    assert_same(tq.load(tmp_path / "b"), tensors)
    assert_same(tq.load(tmp_path / "b", framework="numpy"), ARRAYS)


def test_jax_takes_and_gives_every_dtype_without_narrowing(tmp_path, jax):
    tq.save(tmp_path / "a", arrays := dict(ARRAYS))
    if not hasattr(jax.numpy, "float8_e8m0fnu"):
        with pytest.raises(tq.UnimplementedError, match=f"JAX {jax.__version__} has no dtype"):
            tq.load(tmp_path / "a", framework="jax")
        del arrays["float8_e8m0fnu"]
        tq.save(tmp_path / "a", arrays)
    tq.save(tmp_path / "b", tq.load(tmp_path / "a", framework="jax", device="cpu"))
    loaded = tq.load(tmp_path / "b")
    assert all(isinstance(array, jax.Array) for array in loaded.values())
    assert_same({name: np.asarray(array) for name, array in loaded.items()}, arrays)


def test_a_model_its_optimizer_and_its_scheduler_come_back_exactly(tmp_path, torch):
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)
    )
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])
    model(torch.randn(3, 4)).sum().backward()
    optimizer.step()
    scheduler.step()
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
        "rng": torch.get_rng_state(),
        "parameters": [model[0].bias, torch.nn.Parameter(torch.ones(1), requires_grad=False)],
        "views": [torch.ones(3, 4, dtype=torch.bfloat16).tril().T, torch.tensor([1j]).conj()],
        "numpy": np.arange(2),
    }
    tq.save(tmp_path, state)
    loaded = tq.load(tmp_path)
    assert_same(loaded, state)
    assert loaded["model"]["2.weight"] is loaded["model"]["0.weight"]
    assert loaded["parameters"][0].data_ptr() == loaded["model"]["0.bias"].data_ptr()
    optimizer.load_state_dict(loaded["optimizer"])
    torch.set_rng_state(loaded["rng"])


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_the_cpu_path_makes_no_extra_copy(tmp_path, monkeypatch, framework):
    from tensorquay.tensor_io._frameworks import framework_for

    need_module(framework)
    bridge, allocated = framework_for(framework), []
    allocate = bridge.allocate
    monkeypatch.setattr(
        bridge, "allocate", lambda *a: allocated.append(allocate(*a)) or allocated[-1]
    )
    tq.save(tmp_path, {"w": np.ones(1000, ml_dtypes.bfloat16)})
    tensor = tq.load(tmp_path, framework=framework)["w"]
    assert bridge.describe("w", tensor).tensor.read().ctypes.data == allocated[0].ctypes.data


def test_into_fills_parameters_in_place(tmp_path, torch):
    saved, fresh = (torch.nn.Linear(3, 2, dtype=torch.bfloat16) for _ in range(2))
    tq.save(tmp_path, saved.state_dict())
    tq.load(tmp_path, into=dict(fresh.named_parameters()))
    assert_same(fresh.state_dict(), saved.state_dict())


def test_tensors_that_have_no_plain_values_are_refused(tmp_path, torch, jax):
    for tensor in (torch.eye(2).to_sparse(), torch.empty(2, device="meta")):
        with pytest.raises(tq.InvalidArgumentError, match="cannot save 'a/0'"):
            tq.save(tmp_path, {"a": [tensor]})
    tq.save(tmp_path, {"a": np.ones(1, "float32")})
    with pytest.raises(tq.InvalidArgumentError, match="in place"):
        tq.load(tmp_path, into={"a": jax.numpy.ones(1)})


@pytest.fixture(params=["simulated", "cuda"])
def device(request, torch, monkeypatch):
    """A real GPU, or the CPU made to take the path that devices take."""
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("there is no CUDA device")
        return "cuda"
    monkeypatch.setattr("tensorquay.tensor_io._frameworks.torch._is_on_host", lambda device: False)
    return "cpu"


def test_device_tensors_move_in_bounded_pieces_both_ways(tmp_path, torch, device, monkeypatch):
    from tensorquay.tensor_io._frameworks import torch as bridge

    sizes, as_array, as_tensor = [], bridge._as_array, bridge._as_tensor
    monkeypatch.setattr(bridge, "_as_array", lambda t: sizes.append(t.nbytes) or as_array(t))
    monkeypatch.setattr(bridge, "_as_tensor", lambda a: sizes.append(a.nbytes) or as_tensor(a))
    state = {
        "w": torch.randn(3000, 4000).bfloat16().T,
        "s": torch.tensor(2.5),
        "i": torch.arange(3),
    }
    tq.save(tmp_path, {name: tensor.to(device) for name, tensor in state.items()})
    loaded = tq.load(tmp_path, device=device)
    into = {name: torch.zeros_like(tensor) for name, tensor in loaded.items()}
    tq.load(tmp_path, into=into)
    for result in (loaded, into):
        assert {tensor.device.type for tensor in result.values()} == {device}
        assert_same({name: tensor.cpu() for name, tensor in result.items()}, state)
    assert 4 << 20 < max(sizes) <= 8 << 20
    assert_same(tq.load(tmp_path, device=device, dtype="float32")["w"].cpu(), state["w"].float())


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_an_unknown_device_is_a_typed_error(tmp_path, framework):
    need_module(framework)
    tq.save(tmp_path, {"a": np.ones(1)})
    with pytest.raises(tq.InvalidArgumentError, match="abacus"):
        tq.load(tmp_path, framework=framework, device="abacus")


def test_a_full_jax_device_is_our_error_and_jaxs(tmp_path, jax, monkeypatch):
    def fail(*arguments, **options):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes.")

    tq.save(tmp_path, {"a": np.ones(1)})
    monkeypatch.setattr(jax, "device_put", fail)
    with pytest.raises(jax.errors.JaxRuntimeError, match="Out of memory") as caught:
        tq.load(tmp_path, framework="jax")
    assert isinstance(caught.value, tq.ResourceExhaustedError)


def test_no_framework_is_imported_unless_used_and_a_missing_one_is_explained(tmp_path):
    program = """
import sys, numpy as np, tensorquay as tq
tq.save(sys.argv[1], {"a": [np.ones(1)]})
tq.load(sys.argv[1])
assert not {"torch", "jax"} & set(sys.modules)
sys.modules["torch"] = None
try:
    tq.load(sys.argv[1], framework="torch")
except tq.FailedPreconditionError as error:
    print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert "tensorquay[torch]" in output


def test_saved_and_filled_tensors_can_still_be_resized(tmp_path, torch):
    """Quantization observers resize their buffers, and offloading frees storages."""
    for dtype in (torch.float32, torch.bfloat16):
        saved, filled = torch.ones(2, dtype=dtype), torch.empty(2, dtype=dtype)
        tq.save(tmp_path, {"w": saved})
        tq.load(tmp_path, into={"w": filled})
        assert [tensor.resize_(100)[:2].tolist() for tensor in (saved, filled)] == [[1, 1]] * 2


def test_a_tensor_whose_storage_was_freed_is_refused(tmp_path, torch):
    tq.save(tmp_path, {"w": (freed := torch.ones(3)).clone()})
    freed.untyped_storage().resize_(0)
    with pytest.raises(tq.InvalidArgumentError, match="freed"):
        tq.save(tmp_path, {"w": freed})
    with pytest.raises(tq.InvalidArgumentError, match="freed"):
        tq.load(tmp_path, into={"w": freed})


def test_device_tensors_without_an_address_are_not_taken_for_tied(tmp_path, torch):
    backend = need_module("torch._lazy.ts_backend")  # As on XLA, each `data_ptr()` is 0.
    with suppress(RuntimeError):  # Another test has started it.
        backend.init()
    tq.save(tmp_path, {name: torch.zeros(2).to("lazy") + n for n, name in enumerate("ab")})
    assert_same(tq.load(tmp_path), {"a": torch.zeros(2), "b": torch.ones(2)})


def test_jax_arrays_sharded_over_a_mesh_save_their_values(tmp_path, jax):
    program = """
import os, sys, jax, numpy as np, pytest, tensorquay as tq
from jax.sharding import NamedSharding, PartitionSpec as P
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
url, values = sys.argv[1], np.arange(2200 * 1000, dtype="int32").reshape(2200, 1000)
if hasattr(jax.sharding, "AxisType"):
    mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types=(jax.sharding.AxisType.Explicit,) * 2)
    inside = jax.set_mesh if hasattr(jax, "set_mesh") else jax.sharding.use_mesh
else:
    mesh, inside = jax.make_mesh((2, 2), ("x", "y")), lambda mesh: mesh
state = [jax.device_put(values, NamedSharding(mesh, P(*axes))) for axes in ("x", "yx", "")]
state.append(jax.device_put(np.int32(7), NamedSharding(mesh, P())))
with inside(mesh):
    tq.save(url, state)
assert all(map(np.array_equal, tq.load(url), [values] * 3 + [7]))
with pytest.raises(tq.InvalidArgumentError, match="tensor '3'"):
    tq.load(url, device=state[0].sharding)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
