"""Wrapped and sharded modules, and fresh optimizers, as the targets of a load under torchrun."""

import pytest

import tensorquay as tq
from tests.integrations.torch import models
from tests.integrations.torch.models import dist, gathered, torch


def build(layout, seed):
    torch.manual_seed(seed)
    with torch.device("meta" if "meta" in layout else "cpu"):
        layers = torch.nn.Embedding(7, 3), torch.nn.Linear(3, 3), torch.nn.Linear(3, 7)
        model = torch.nn.Sequential(*layers, torch.nn.Linear(7, 1))
    model[2].weight = model[0].weight
    if "fsdp" in layout:
        for part in (model[1], model):
            models.fully_shard(part, mesh=models.line())
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.1 / seed)}


def advance(parts):
    for _ in range(2):
        parts["model"](torch.arange(6) + dist.get_rank()).square().mean().backward()
        parts["optimizer"].step()
        parts["optimizer"].zero_grad()
    return {name: part.state_dict() for name, part in parts.items()}


def resume_in_every_way(url):
    c = tq.integrations.torch.coordinator()
    for layout, targets in (("fsdp", ["fsdp", "meta fsdp"]), ("ddp", ["ddp"])):
        unbroken = build(layout, 1)
        tq.save(f"{url}/{layout}/numbered", advance(unbroken), coordinator=c)
        tq.save(f"{url}/{layout}/named", models.state_of(**unbroken), coordinator=c)
        expected = gathered(advance(unbroken)["model"])
        for target in targets:
            for keys in ("numbered", "named"):
                tq.load(f"{url}/{layout}/{keys}", into=(resumed := build(target, 2)), coordinator=c)
                assert gathered(advance(resumed)["model"]) == expected, (target, keys)

    for saved, target in (("ddp", "fsdp"), ("fsdp", "ddp")):
        tq.load(f"{url}/{saved}/named", into=(resumed := build(target, 2)), coordinator=c)
        stored = tq.load(f"{url}/{saved}/named", subtree="optimizer/state", coordinator=c)
        assert gathered(models.state_of(**resumed)["optimizer"]["state"]) == gathered(stored)

    template = build("meta fsdp", 2)["model"].state_dict()
    weights = tq.load(f"{url}/ddp/named", subtree="model", like=template, coordinator=c)
    assert [it.placements for it in weights.values()] == [it.placements for it in template.values()]
    assert gathered(weights) == gathered(tq.load(f"{url}/ddp/named", subtree="model"))

    fresh = {name: part.state_dict() for name, part in build("fsdp", 2).items()}
    before = gathered(fresh)
    for saved, into in (
        ("fsdp", fresh),
        ("fsdp", {"optimizer": fresh["optimizer"]}),
        ("ddp", fresh),
    ):
        with pytest.raises(tq.InvalidArgumentError, match="pass the optimizer itself"):
            tq.load(f"{url}/{saved}/named", into=into, strict=False, coordinator=c)
    with pytest.raises(tq.InvalidArgumentError, match="pass the optimizer itself"):
        tq.load(f"{url}/fsdp/numbered", subtree="optimizer", into=fresh["optimizer"])
    return gathered(fresh) == before


def test_a_fresh_model_and_optimizer_go_on_bit_identical(torchrun, tmp_path):
    assert torchrun(2, resume_in_every_way, tmp_path) == [True, True]
