"""DTensors under torchrun. Functions that are no tests run on each rank."""

import subprocess
import sys

import numpy as np
import pytest

import tensorquay as tq
from tests.integrations.torch import models
from tests.integrations.torch.models import dist, gathered, state_of, torch, trained


def save_in_every_layout(url):
    coordinator, saved = tq.integrations.torch.coordinator(), {}
    for seed, layout in enumerate(models.layouts(), 1):
        state = state_of(*trained(layout, seed))
        tq.save(f"{url}/{layout}", state, coordinator=coordinator)
        saved[f"{url}/{layout}"] = gathered(state)
    return saved


def restore_in_every_layout(urls):
    coordinator, restored = tq.integrations.torch.coordinator(), {}
    for layout in models.layouts():
        for url in urls:
            model, optimizer = trained(layout, seed=9)
            state = tq.load(url, into=state_of(model, optimizer), coordinator=coordinator)
            models.set_state(model, optimizer, state)
            restored[layout, url] = gathered(state_of(model, optimizer))
    return restored


@pytest.mark.parametrize(("savers", "loaders"), [(2, [1, 3, 4]), (4, [3])])
def test_a_model_and_its_optimizer_restore_bit_equal_on_other_ranks(torchrun, s3, savers, loaders):
    saved = torchrun(savers, save_in_every_layout, s3.url)[0]
    assert len(saved) == len(models.layouts(savers))
    for url, state in saved.items():
        assert gathered(tq.load(url)) == state
    for size in loaders:
        expected = {(layout, url): saved[url] for layout in models.layouts(size) for url in saved}
        assert torchrun(size, restore_in_every_layout, list(saved)) == [expected] * size


LARGE_SHAPES = [(8191, 1024), *[(1000, 1531), (1531, 1000), (1000,), (1531,)] * 14]


def rows_of(number, fill):
    """This rank's rows of a large tensor, whose every element tells its place."""
    from torch.distributed.tensor import Shard, empty

    size, shape = dist.get_world_size(), LARGE_SHAPES[number]
    tensor = empty(shape, dtype=torch.int32, device_mesh=models.line(), placements=[Shard(0)])
    local = tensor.to_local().view(-1)
    first = number + dist.get_rank() * -(-shape[0] // size) * int(np.prod(shape[1:]))
    expected = torch.arange(first, first + len(local), dtype=torch.int32)
    local.copy_(expected if fill else -1)
    return tensor, expected


def save_large(url):
    state = {f"w{n}": rows_of(n, fill=True)[0] for n in range(len(LARGE_SHAPES))}
    tq.save(url, state, coordinator=tq.integrations.torch.coordinator())


def restore_large(url, through_torch):
    made = {f"w{n}": rows_of(n, fill=False) for n in range(len(LARGE_SHAPES))}
    state = {name: tensor for name, (tensor, _) in made.items()}
    if through_torch:
        reader = tq.integrations.torch.StorageReader(url)
        torch.distributed.checkpoint.load(state, storage_reader=reader)
    else:
        tq.load(url, into=state, coordinator=tq.integrations.torch.coordinator())
    return all(torch.equal(t.to_local().view(-1), expected) for t, expected in made.values())


def test_restoring_200_mb_by_rows_downloads_little_more_over_all_ranks(torchrun, s3_relay):
    size = 4 * sum(int(np.prod(shape)) for shape in LARGE_SHAPES)
    assert size > 200e6
    torchrun(2, save_large, s3_relay.url)
    for ranks, through_torch in [(3, False), (4, True)]:
        s3_relay.reset()
        assert torchrun(ranks, restore_large, s3_relay.url, through_torch) == [True] * ranks
        print(f"{ranks} ranks fetched {s3_relay.body_bytes / size:.4f} of {size} bytes")
        assert 1 <= s3_relay.body_bytes / size <= 1.2


def save_odd_dtensors(url):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    coordinator, line = tq.integrations.torch.coordinator(), models.line()
    whole = torch.arange(8.0).reshape(2, 4)

    def split(tensor, *placements, mesh=line):
        return distribute_tensor(tensor, mesh, placements, src_data_rank=None)

    state = {
        "fewer rows than ranks": split(whole, Shard(0)),
        "on some ranks": split(whole, Shard(1), mesh=DeviceMesh("cpu", [2, 0])),
        "transposed": split(whole.T.contiguous(), Shard(0)).T,
        "in flight": split(whole, Shard(1)).redistribute(placements=[Replicate()], async_op=True),
        "scalar": split(whole[1, 1], Replicate()),
        "empty": split(whole[:0], Shard(0)),
    }
    state["tied"] = state["fewer rows than ranks"]
    tq.save(url, state, coordinator=coordinator)
    into = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    tq.load(url, into=into, coordinator=coordinator)
    assert all(torch.equal(into[name].to_local(), state[name].to_local()) for name in state)

    uneven = DTensor.from_local(whole[: 1 + dist.get_rank() // 2], line, [Shard(0)])
    with pytest.raises(tq.InvalidArgumentError, match="on rank 0 but"):
        tq.save(url, {"w": uneven}, coordinator=coordinator)
    with pytest.raises(tq.InvalidArgumentError, match="redistribute it"):
        tq.save(url, {"w": DTensor.from_local(whole, line, [Partial()])}, coordinator=coordinator)


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import numpy as np, tensorquay as tq
piece = np.zeros((2, 2), np.float32)
tq.load(sys.argv[1], names="tied", into={"tied": tq.Shard(piece, (2, 4), (0, 1))})
print(piece.tolist(), tq.load(sys.argv[1], framework="numpy")["scalar"])
try:
    tq.load(sys.argv[1])
except tq.Error as error:
    print(error)
"""


def test_odd_dtensors_save_as_they_are_and_load_without_torch(torchrun, tmp_path):
    torchrun(3, save_odd_dtensors, tmp_path)
    whole = torch.arange(8.0).reshape(2, 4)
    expected = dict.fromkeys(tq.load(tmp_path), whole) | {"scalar": whole[1, 1], "empty": whole[:0]}
    assert gathered(tq.load(tmp_path)) == gathered(expected)

    command = [sys.executable, "-c", WITHOUT_TORCH, tmp_path]
    values, advice = subprocess.check_output(command, text=True).splitlines()
    assert values == "[[1.0, 2.0], [5.0, 6.0]] 5.0"
    assert "numpy" in advice
