"""`into=` a torch module, an optimizer, or anything else with `load_state_dict`."""

import copy

import pytest

import tensorquay as tq
from tests.support.requirements import need_module
from tests.support.states import assert_same

torch = need_module("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

URL = "memory://module"


class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.embed, self.norm = nn.Embedding(5, width), nn.BatchNorm1d(width)
        self.head = nn.Linear(width, 5)
        self.head.weight = self.embed.weight
        self.head.bias.requires_grad_(False)
        self.seen = {"ids": torch.arange(0, device="cpu"), "calls": 0}

    def forward(self, ids):
        self.seen = {"ids": torch.cat([self.seen["ids"], ids]), "calls": self.seen["calls"] + 1}
        return self.head(self.norm(self.embed(ids)))

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


class Copying(Net):
    def state_dict(self):
        return {key: copy.deepcopy(value) for key, value in super().state_dict().items()}


def train(model, optimizer, steps=2):
    def loss():
        optimizer.zero_grad()
        (value := model(torch.arange(5)).square().mean()).backward()
        return value

    for _ in range(steps):
        optimizer.step(loss)


def on(device, make):
    with torch.device(device):
        return make()


def same_state(first, second):
    assert_same(dict(first.state_dict()), dict(second.state_dict()))


@pytest.fixture
def model():
    train(model := Net(), torch.optim.SGD(model.parameters(), lr=0.1))
    return model


def write(how, state, folder):
    """`state` with its tie as tensorquay and torch store it, or stored once, or twice."""
    if how == "once":
        state = {key: value for key, value in state.items() if key != "embed.weight"}
    elif "twice" in how:
        state = {key: copy.deepcopy(value) for key, value in state.items()}
    if "torch" in how:
        torch.save(state, folder / "a.pt")
        return folder / "a.pt"
    tq.save(folder, state)
    return folder


@pytest.mark.parametrize("how", ["tied", "torch", "once", "twice", "torch twice"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("kind", [Net, Copying])
def test_a_module_gets_its_parameters_buffers_and_extra_state(tmp_path, model, how, device, kind):
    fresh = on(device, kind)
    parameters = list(fresh.parameters())
    state = tq.load(write(how, model.state_dict(), tmp_path), into=fresh)
    same_state(fresh, model)
    assert fresh.head.weight is fresh.embed.weight
    assert list(map(id, fresh.parameters())) == list(map(id, parameters))
    assert [it.requires_grad for it in parameters] == [True, True, True, False]
    (another := Net()).load_state_dict(state)
    same_state(another, model)


@pytest.mark.parametrize("how", ["twice", "torch twice"])
def test_a_tie_whose_stored_values_differ_is_refused(tmp_path, model, how):
    state = model.state_dict() | {"head.weight": model.head.weight.detach().clone()}
    state["head.weight"][-1, -1] += 1
    with pytest.raises(tq.InvalidArgumentError, match=r"tied to 'embed.weight'.*differ"):
        tq.load(write(how, state, tmp_path), into=Net())


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_module_that_does_not_fit_gets_one_error_and_stays_as_it_was(model, device):
    state = model.state_dict() | {"norm.bias": torch.ones(9), "old": torch.ones(1), "note": "x"}
    state["norm.num_batches_tracked"] = torch.tensor(1.5)
    del state["head.bias"], state["_extra_state"]
    tq.save(URL, {"model": state})
    fresh = on(device, Net)
    with pytest.raises(tq.InvalidArgumentError) as caught:
        tq.load(URL, subtree="model", into=fresh)
    assert caught.value.payload["missing"] == ["_extra_state", "head.bias"]
    assert caught.value.payload["unexpected"] == ["old", "note"]
    assert caught.value.payload["mismatched"] == ["norm.bias", "norm.num_batches_tracked"]
    assert fresh.norm.weight.is_meta or fresh.norm.weight.tolist() == [1] * 4

    with pytest.warns(UserWarning, match="strict=False|stay on the meta") as seen:
        tq.load(URL, into={"model": fresh}, strict=False)
    assert len(seen) == 1 + (device == "meta")
    assert torch.equal(fresh.norm.weight, model.norm.weight)
    assert fresh.norm.bias.is_meta or not fresh.norm.bias.any()


def test_a_module_keeps_its_floating_dtype_unless_it_has_no_tensors_yet(model):
    tq.save(URL, model.state_dict())
    half, meta = Net().bfloat16(), on("meta", Net)
    tq.load(URL, into=half)
    tq.load(URL, into=meta, dtype="bfloat16")
    with pytest.raises(tq.InvalidArgumentError, match="bfloat16"):
        tq.load(URL, into=Net(), dtype="bfloat16")
    for loaded in (half, meta):
        same_state(loaded, model.bfloat16())


def test_buffers_that_stay_on_the_meta_device_are_named():
    tq.save(URL, nn.Linear(2, 2).state_dict())
    fresh = nn.Linear(2, 2, device="meta")
    fresh.register_buffer("mask", torch.ones(2, device="meta"), persistent=False)
    with pytest.warns(UserWarning, match="'mask' stay on the meta device"):
        tq.load(URL, into=fresh)
    with pytest.raises(tq.InvalidArgumentError, match="meta device; pass its module"):
        tq.load(URL, into=nn.Linear(2, 2, device="meta").state_dict())


def test_a_meta_module_computes_the_buffers_that_its_reset_parameters_sets():
    class Rotary(nn.Linear):
        def __init__(self):
            nn.Module.__init__(self)
            self.weight, self.bias = nn.Parameter(torch.empty(2, 2)), None
            for name in ("filled", "replaced", "halved", "random"):
                self.register_buffer(name, torch.ones(3), persistent=False)
            self.reset_parameters()

        def reset_parameters(self):
            super().reset_parameters()
            self.filled.copy_(torch.arange(3))
            self.replaced = torch.full((3,), 7.0)
            self.halved.div_(2)
            self.random.normal_()

    tq.save(URL, (saved := nn.Sequential(Rotary())).state_dict())
    fresh, generator = on("meta", lambda: nn.Sequential(Rotary())), torch.get_rng_state()
    with pytest.warns(UserWarning, match="^'0.halved', '0.random' stay on the meta device"):
        tq.load(URL, into=fresh)
    same_state(fresh, saved)
    assert (fresh[0].filled.tolist(), fresh[0].replaced.tolist()) == ([0, 1, 2], [7] * 3)
    assert torch.equal(torch.get_rng_state(), generator)


def test_an_objects_own_error_says_what_became_of_each_target():
    class Picky(Net):
        def set_extra_state(self, state):
            raise KeyError("vocabulary")

    saved = {name: Net() for name in ("first", "second", "third")}
    tq.save(URL, {name: net.state_dict() for name, net in saved.items()})
    into = {"first": Picky(), "second": Net(), "third": Picky()}
    with pytest.raises(KeyError, match="vocabulary") as caught:
        tq.load(URL, into=into)
    (note,) = caught.value.__notes__
    assert "tensors are filled already" in note
    assert "took their state: 'second'. " in note
    assert note.endswith("'first' (KeyError('vocabulary')); 'third' (KeyError('vocabulary'))")
    same_state(into["second"], saved["second"])
    assert torch.equal(into["third"].embed.weight, saved["third"].embed.weight)


def test_copies_that_the_module_does_not_take_back_are_an_error():
    class OneWay(nn.Linear):
        def state_dict(self):
            return {"w": self.weight.detach().clone(), "b": self.bias.detach()}

    def take_back(module, state, *_):
        state["weight"] = state.pop("w")

    tq.save(URL, (saved := OneWay(2, 2)).state_dict())
    with pytest.raises(tq.InvalidArgumentError, match=r"'w': state_dict\(\) gives a copy"):
        tq.load(URL, into=(fresh := OneWay(2, 2)))
    assert not torch.equal(fresh.bias, saved.bias)
    fresh.register_load_state_dict_pre_hook(lambda *_: None)
    with pytest.raises(tq.FailedPreconditionError, match="'w' stay unfilled"):
        tq.load(URL, into=fresh)
    fresh.register_load_state_dict_pre_hook(take_back)
    tq.load(URL, into=fresh)
    same_state(fresh, saved)


@pytest.mark.parametrize(
    "make",
    [lambda: nn.LazyLinear(2), torch.inference_mode()(lambda: nn.Linear(3, 2))],
    ids=["lazy", "inference"],
)
def test_a_module_may_be_lazy_or_for_inference_only(make):
    tq.save(URL, (saved := nn.Linear(3, 2)).state_dict())
    tq.load(URL, into=(fresh := make()))
    assert torch.equal(fresh.weight, saved.weight)


def test_wrappers_are_filled_with_or_without_their_prefixes(model):
    def wrap(inner):
        return nn.DataParallel(torch.compile(inner, backend="eager"))

    for saved in (model, wrap(model).module, wrap(model)):
        tq.save(URL, saved.state_dict())
        tq.load(URL, into=wrap(fresh := Net()))
        same_state(fresh, model)
    with pytest.raises(tq.InvalidArgumentError, match=r"rename=\{'module._orig_mod.': ''\}"):
        tq.load(URL, into=Net())
    tq.load(URL, into=(fresh := Net()), rename={"module._orig_mod.": ""})
    same_state(fresh, model)


def test_modules_in_a_dict_are_filled_from_dotted_names():
    saved = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)})
    tq.save(URL, dict(saved.state_dict()))
    tq.load(URL, into=(fresh := {"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)}))
    same_state(nn.ModuleDict(fresh), saved)


def test_a_module_may_have_no_state():
    tq.save(URL, {"loss": nn.MSELoss().state_dict(), "step": 1})
    assert tq.load(URL, into={"loss": nn.MSELoss()}) == {"loss": {}, "step": 1}


def trainer(kind, device="cpu", width=4):
    model = on(device, lambda: Net(width))
    optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return {"optimizer": optimizer, "model": model, "schedule": schedule}


def advance(parts):
    train(parts["model"], parts["optimizer"])
    parts["schedule"].step()
    return {name: part.state_dict() for name, part in parts.items()}


@pytest.mark.parametrize("kind", ["AdamW", "SGD", "Adagrad", "Adafactor", "LBFGS"])
@pytest.mark.parametrize(("start", "how"), [("cpu", "tied"), ("meta", "torch"), ("used", "tied")])
def test_training_goes_on_bit_identical(tmp_path, kind, start, how):
    unbroken, resumed = trainer(kind), trainer(kind, start.replace("used", "cpu"))
    if start == "used":
        advance(resumed)
    url = write(how, advance(unbroken) | {"step": 2}, tmp_path)
    assert tq.load(url, into=resumed)["step"] == 2
    assert_same(advance(resumed)["model"], advance(unbroken)["model"])


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_an_optimizer_that_was_saved_by_names_may_have_its_parameters_in_another_order(is_wrapped):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    unbroken, model = trainer("AdamW"), Net()
    state = advance(unbroken)
    state["optimizer"] = get_optimizer_state_dict(unbroken["model"], unbroken["optimizer"])
    tq.save(URL, state)
    if is_wrapped:
        model.embed = checkpoint_wrapper(model.embed)
    optimizer = torch.optim.AdamW(list(model.parameters())[::-1])
    tq.load(URL, into={"optimizer": optimizer, "model": model})
    train(model, optimizer)
    assert_same(dict(model.state_dict()), dict(advance(unbroken)["model"]))


def test_an_optimizers_state_is_never_given_to_other_parameters_or_to_none():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    def build(*groups):
        model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))
        weights = [{"params": [model[at].weight for at in group]} for group in groups]
        return {"model": model, "optimizer": torch.optim.Adam(weights)}

    model, optimizer = build([0, 1], [2]).values()
    state = {"model": model.state_dict(), "optimizer": get_optimizer_state_dict(model, optimizer)}
    tq.save(URL, state)
    with pytest.raises(tq.InvalidArgumentError, match="is not the stored group"):
        tq.load(URL, into=build([0, 2], [1]))
    with pytest.raises(tq.InvalidArgumentError, match=r"no stored group lists 'a.weight'"):
        tq.load(URL, into=build([0, 1], [2]), rename={"optimizer/state/0.": "optimizer/state/a."})


def test_the_state_dict_of_a_fresh_optimizer_takes_what_is_stored():
    tq.save(URL, saved := advance(trainer("AdamW")))
    for option in ("into", "like"):
        fresh = trainer("AdamW")["optimizer"].state_dict()
        assert_same(tq.load(URL, subtree="optimizer", **{option: fresh}), saved["optimizer"])


def test_names_may_choose_a_container_that_into_leaves_out(model):
    tq.save(URL, {"norm": model.norm.state_dict(), "head": model.head.state_dict()})
    for norm in (Net().norm, Net().norm.state_dict()):
        assert torch.equal(
            tq.load(URL, names="*", into={"norm": norm})["head/bias"], model.head.bias
        )


def test_an_optimizer_follows_the_parameters_of_a_recurrent_meta_module():
    def build():
        return {"model": (model := nn.GRU(2, 2)), "optimizer": torch.optim.Adam(model.parameters())}

    def step(parts):
        parts["model"](torch.ones(3, 2))[0].sum().backward()
        parts["optimizer"].step()
        parts["optimizer"].zero_grad()
        return {name: part.state_dict() for name, part in parts.items()}

    unbroken, resumed = build(), on("meta", build)
    tq.save(URL, step(unbroken))
    with pytest.raises(tq.InvalidArgumentError, match="pass the module too"):
        tq.load(URL, into={"optimizer": resumed["optimizer"]})
    tq.load(URL, into=resumed)
    assert_same(step(resumed)["model"], step(unbroken)["model"])


@pytest.mark.parametrize(
    ("optimizer", "problem"),
    [
        (trainer("AdamW", width=3)["optimizer"], r"exp_avg' has the shape \(5, 4\), and not"),
        (trainer("RMSprop")["optimizer"], "another kind of optimizer"),
        (torch.optim.AdamW(nn.Linear(1, 1).parameters()), r"have \[2\] parameters"),
    ],
)
def test_an_optimizer_that_does_not_fit_is_left_as_it_was(optimizer, problem):
    tq.save(URL, advance(trainer("AdamW")))
    into = {"model": Net(), "optimizer": optimizer}
    with pytest.raises(tq.InvalidArgumentError, match=problem):
        tq.load(URL, into=into)
    assert into["model"].seen["calls"] == 0
    with pytest.warns(tq.MismatchWarning, match="1 mismatched: 'optimizer'"):
        assert list(tq.load(URL, into=into, strict=False)) == ["model", "schedule"]
    assert (into["model"].seen["calls"], optimizer.state) == (2, {})


@pytest.mark.parametrize("name", ["optimizer", "schedule"])
@pytest.mark.parametrize("stored", [None, 3, [1], {}])
def test_a_stored_value_that_is_no_state_is_refused(name, stored):
    tq.save(URL, {name: stored})
    with pytest.raises(tq.InvalidArgumentError, match="is not the state of"):
        tq.load(URL, into={name: trainer("SGD")[name]})
