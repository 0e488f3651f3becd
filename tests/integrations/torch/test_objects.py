"""Wrapped and sharded modules, and fresh optimizers, as the targets of a load under torchrun."""

import gc
import itertools
import warnings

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


def resume_through_state_dicts(url):
    """Each way gives the optimizer's state, for its own `load_state_dict`."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_optimizer_state_dict

    c = tq.integrations.torch.coordinator()
    ways = (
        lambda model, optimizer: {"into": {"model": model, "optimizer": optimizer}},
        lambda model, optimizer: {"like": {"model": model, "optimizer": optimizer}},
        lambda model, optimizer: {"like": {"model": model, "optimizer": None}},
    )
    if dist.get_world_size() == 2:
        saved = advance(first := build("fsdp", 1))
        tq.save(f"{url}/named", models.state_of(**first), coordinator=c)
        tq.save(f"{url}/pieces", saved, coordinator=c)
        tq.save(f"{url}/whole", tq.load(f"{url}/pieces"), coordinator=c)
    tq.load(f"{url}/pieces", into=(unbroken := build("fsdp", 2)), coordinator=c)
    expected = gathered(advance(unbroken))
    for saved, way in itertools.product(("pieces", "whole"), ways):
        resumed = build("fsdp", 3)
        options = way(*(part.state_dict() for part in resumed.values()))
        for name, state in tq.load(f"{url}/{saved}", coordinator=c, **options).items():
            resumed[name].load_state_dict(state)
        assert gathered(advance(resumed)) == expected, (saved, list(options))

    # An optimizer that has stepped goes back, beside a wrapper that has not initialized its base.
    wrapper = torch.optim.Optimizer.__new__(torch.optim.Optimizer)
    vars(wrapper).update(param_groups=resumed["optimizer"].param_groups, state={0: 0})
    tq.load(f"{url}/pieces", subtree="model", into=resumed["model"], coordinator=c)
    resumed["optimizer"].load_state_dict(tq.load(f"{url}/pieces", subtree="optimizer"))
    assert gathered(advance(resumed)) == expected
    del wrapper

    # An optimizer that is left out is sharded beside a module, and stays whole beside tensors.
    for saved in ("pieces", "named"):
        resumed = build("fsdp", 3)
        with warnings.catch_warnings(action="error"):
            whole = tq.load(f"{url}/{saved}", into={"model": resumed["model"].state_dict()})
        kinds = {type(it["exp_avg"]) for it in whole["optimizer"]["state"].values()}
        assert kinds == {torch.Tensor}
        if saved == "pieces":
            resumed["optimizer"].load_state_dict(whole["optimizer"])
        else:
            options = StateDictOptions(full_state_dict=True)
            set_optimizer_state_dict(*resumed.values(), whole["optimizer"], options=options)
        assert gathered(advance(resumed)["model"]) == expected["model"], saved
    resumed = build("fsdp", 3)
    state = tq.load(f"{url}/pieces", into={"model": resumed["model"]})
    resumed["optimizer"].load_state_dict(state["optimizer"])
    assert gathered(advance(resumed)) == expected

    # Without the model, only the optimizer's own parameters tell whether whole tensors will do.
    plain = build("ddp", 2)["optimizer"]
    loaded = tq.load(f"{url}/pieces", subtree="optimizer", into=plain.state_dict(), coordinator=c)
    assert gathered(loaded) == gathered(tq.load(f"{url}/whole", subtree="optimizer"))
    sharded = build("fsdp", 2)["optimizer"]
    sharded.load_state_dict(tq.load(f"{url}/whole", subtree="optimizer", into=sharded.state_dict()))
    assert {type(it["exp_avg"]) for it in sharded.state.values()} == {models.DTensor}
    sharded.state.clear()
    del plain
    gc.collect()

    # Nothing says how another kind of optimizer wants its state.
    class Custom(torch.optim.AdamW):
        pass

    custom = Custom(resumed["model"].parameters())
    for options in ({"subtree": "optimizer"}, {"into": {"model": resumed["model"].state_dict()}}):
        with pytest.warns(UserWarning, match="will fail at its next step: pass the optimizer"):
            tq.load(f"{url}/pieces", **options)
    del custom
    for saved, option in itertools.product(("pieces", "whole"), ("into", "like")):
        with pytest.raises(tq.InvalidArgumentError, match="pass the optimizer itself"):
            tq.load(f"{url}/{saved}", subtree="optimizer", **{option: sharded.state_dict()})

    # Two parameters of one shape, sharded in two ways: a name tells them apart, a number does not.
    cuts = {"a": [models.Shard(0)], "b": [models.Shard(1)]}
    model = {k: models.distribute_tensor(torch.zeros(6, 6), models.line(), cuts[k]) for k in cuts}
    for keys in (["a", "b"], [0, 1]):
        state = {key: {"sum": torch.ones(6, 6)} for key in keys}
        saved = {"state": state, "param_groups": [{"params": keys}]}
        into = {"model": model, "optimizer": {**saved, "state": {}}}
        weights = {key: torch.ones(6, 6) for key in cuts}
        tq.save(f"{url}/square", {"model": weights, "optimizer": saved}, coordinator=c)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            state = tq.load(f"{url}/square", into=into)["optimizer"]["state"]
        got = [list(getattr(it["sum"], "placements", ())) for it in state.values()]
        assert got == ([[], []] if 0 in keys else list(cuts.values()))
        assert sum("pass the optimizer itself" in str(it.message) for it in seen) == (0 in keys)


def test_a_fresh_model_and_optimizer_go_on_bit_identical(torchrun, tmp_path):
    torchrun(2, resume_in_every_way, tmp_path)


def test_the_state_of_a_fresh_optimizer_is_sharded_or_refused(torchrun, tmp_path):
    for size in (2, 1):
        torchrun(size, resume_through_state_dicts, tmp_path)
