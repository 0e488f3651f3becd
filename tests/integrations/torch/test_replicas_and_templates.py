"""DDP's replicas, and DTensors as templates. Functions that are no tests run on each rank."""

import pytest

import tensorquay as tq
from tests.integrations.torch import models
from tests.integrations.torch.models import DTensor, dist, torch
from tests.support.states import assert_same


def save_ddp_with_batch_norm(folder):
    c = tq.integrations.torch.coordinator()
    torch.manual_seed(c.rank)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    (loss := wrapped(torch.randn(8, 4)).pow(3).mean()).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    with pytest.raises(tq.InvalidArgumentError, match=r"'1.running_mean'.*replicas=\"first\""):
        tq.save(f"{folder}/refused", model.state_dict(), coordinator=c)
    state = {"model": model.state_dict(), "loss": loss.item()}
    tq.save(f"{folder}/now", state, coordinator=c, replicas="first")
    tq.save_async(f"{folder}/later", state, coordinator=c, replicas="first").result()
    tq.CheckpointManager(f"{folder}/run", coordinator=c, replicas="first").save(1, state)
    return state


def test_ddp_with_batch_norm_stores_rank_0s_statistics(torchrun, tmp_path):
    first, second = torchrun(2, save_ddp_with_batch_norm, tmp_path)
    assert not torch.equal(first["model"]["1.running_mean"], second["model"]["1.running_mean"])
    assert {path.name for path in tmp_path.iterdir()} == {"now", "later", "run"}
    assert_same(tq.CheckpointManager(tmp_path / "run").load(), first)
    for name in ("now", "later"):
        assert_same(tq.load(tmp_path / name, verify=True), first)


def load_like_dtensors(folder):
    c = tq.integrations.torch.coordinator()
    for layout in ("columns", "fsdp+tp"):
        saved = dict(models.trained(layout, 1)[0].named_parameters())
        tq.save(f"{folder}/{layout}", saved, coordinator=c)
        like = dict(models.trained(layout, 2)[0].named_parameters())
        like["0.bias"] = torch.empty_like(like["0.bias"].detach(), device="meta")
        for name, made in tq.load(f"{folder}/{layout}", like=like, coordinator=c).items():
            assert (type(made), made.placements) == (DTensor, like[name].placements)
            assert isinstance(made, torch.nn.Parameter) == made.requires_grad == (name != "0.bias")
            assert torch.equal(made.to_local(), saved[name].to_local())
            assert torch.equal(made.full_tensor(), saved[name].full_tensor())
    return dist.get_rank()


def test_a_dtensor_in_a_template_gives_a_new_one_with_its_placements(torchrun, tmp_path):
    assert torchrun(4, load_like_dtensors, tmp_path) == [0, 1, 2, 3]
