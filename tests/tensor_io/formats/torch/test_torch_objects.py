import collections
import copy
import dataclasses
import datetime as dt
import enum
import pickle
import zoneinfo
from argparse import Namespace
from types import SimpleNamespace

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.tensor_io._formats.torch.objects import standard_fields
from tensorquay.tensor_io._formats.torch.pickle import Call, Global
from tests.support.requirements import need_module
from tests.tensor_io.formats.crafting import SAMPLES, call, pushed, tensor, torch_zip, written
from tests.tensor_io.formats.values import assert_all_same, assert_same, counting, pickled_values

pytestmark = pytest.mark.filterwarnings("ignore:.*placeholders")
Pair = collections.namedtuple("Pair", "first second")


class Mode(enum.Enum):
    FAST = "fast"
    SLOW = "slow"


@dataclasses.dataclass
class Config:
    rate: float = 0.0
    pair: Pair = Pair(0, 0)  # noqa: RUF009
    weights: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(3, "f4"))

    def __post_init__(self):
        self.twice = 2 * self.rate


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    width: int = 0


class Plain:
    def __init__(self, **fields):
        vars(self).update(fields)


class Table(dict):
    pass


def pickled(path, state, protocol=2):
    return written(path, torch_zip(pickle.dumps(state, protocol)[2:-1]))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("protocol", [2, 5])
def test_value_types_come_back_as_themselves_and_carry_over(tmp_path, protocol):
    state = {"values": pickled_values(), "simple": SimpleNamespace(a=1)}
    path = pickled(tmp_path / "a.pt", state, protocol)
    tq.save(tmp_path / "loaded", tq.load(path))
    for url in (path, tmp_path / "loaded"):
        assert repr((loaded := tq.load(url))["values"]) == repr(state["values"])
        assert loaded == state
    with tq.open_checkpoint(path) as checkpoint, pytest.warns(UserWarning, match="left out"):
        tq.save(tmp_path / "carried", checkpoint)
    assert tq.load(tmp_path / "carried") == {"values": state["values"][:-4] + [None] * 4}


def test_a_time_keeps_its_fold_and_its_zone(tmp_path):
    zones = [zoneinfo.ZoneInfo(key) for key in zoneinfo.available_timezones() & {"Europe/Paris"}]
    state = [dt.datetime(2020, 10, 25, 2, fold=1, tzinfo=zone) for zone in (None, *zones)]
    state.append(dt.time(2, fold=1))
    assert repr(tq.load(pickled(tmp_path / "a.pt", state, 4))) == repr(state)


def test_a_zone_that_this_machine_does_not_list_is_not_searched_for(tmp_path, monkeypatch):
    zone = b"c__builtin__\ngetattr\nczoneinfo\nZoneInfo\n" + pushed("_unpickle") + b"\x86R"
    path = written(tmp_path / "a.pt", torch_zip(zone + pushed("No/Where") + b"K\1\x86R"))
    tq.load(path)  # Lists the value types while ZoneInfo is still itself.
    monkeypatch.setattr(zoneinfo, "ZoneInfo", pytest.fail)
    assert list(tq.load(path)) == ["No/Where", 1]


def test_a_shared_zone_cannot_multiply_a_long_name(tmp_path):
    zones = [dt.timezone(dt.timedelta(0), "x" * size) for size in (99, 100)]
    short, long = tq.load(pickled(tmp_path / "a.pt", zones))
    assert (repr(short), long.type_name) == (repr(zones[0]), "datetime.timezone")


@pytest.mark.parametrize("args", [(), ((), 3)])
def test_a_deque_is_not_copied_for_each_place_that_refers_to_it(args):
    node = Call(Global("collections.deque"), args, items=[1, 2])
    assert standard_fields(node).contents is node.items


def test_torchs_values_equal_their_converted_selves(tmp_path):
    path = written(tmp_path / "a.pt", torch_zip(b"]" + call("torch.device", pushed("cpu")) + b"a"))
    tq.convert(path, tmp_path / "b.safetensors")
    assert not tq.diff(path, tmp_path / "b.safetensors")


@pytest.mark.filterwarnings("ignore:.*inside other objects")
def test_a_namespace_is_one_and_still_has_a_type_name(tmp_path):
    path = pickled(tmp_path / "a.pt", {"args": Namespace(lr=0.1, w=counting(2))})
    args = tq.load(path)["args"]
    assert isinstance(args, Namespace)
    assert (args.type_name, args.lr, list(vars(args))) == ("argparse.Namespace", 0.1, ["lr", "w"])
    assert type(pickle.loads(pickle.dumps(args))) is Namespace
    assert_same(args.w, counting(2))


def objects():
    return {
        "config": Config(0.5, Pair(1, 2), counting(3)),
        "plain": Plain(depth=2, inner=Plain(mode=Mode.SLOW)),
        "frozen": Frozen(8),
        "table": Table(a=1),
    }


@pytest.mark.parametrize("protocol", [2, 5])
def test_the_fields_of_any_object_are_readable(tmp_path, protocol):
    state = tq.load(path := pickled(tmp_path / "a.pt", objects(), protocol))
    config = pickle.loads(pickle.dumps(copy.deepcopy(state["config"])))
    assert config.type_name == f"{__name__}.Config"
    assert (config.rate, config["rate"], list(vars(config))) == (0.5, 0.5, list(vars(Config())))
    assert (list(config.pair), config.pair[1], state["table"]["a"]) == ([1, 2], 2, 1)
    assert_same(config.weights, counting(3))
    assert not hasattr(config, "absent")
    assert tq.load(path, names="plain/depth") == {"plain/depth": 2}
    assert tq.load(path, subtree="plain").depth == 2
    assert_all_same(tq.load(path, subtree="config"), {"weights": counting(3)})
    assert tq.load(path, like=state)["config"].rate == 0.5
    moved = tq.load(path, rename={"config": "settings"})
    assert_same(moved["settings"].weights, counting(3))


def test_a_template_restores_the_classes(tmp_path):
    path = pickled(tmp_path / "a.pt", objects())
    plain = Plain(depth=0, inner=Plain(mode=Mode.FAST))
    like = {"config": Config(), "plain": plain, "frozen": Frozen(), "table": Table()}
    state = tq.load(path, like=like)
    assert list(map(type, state.values())) == [Config, Plain, Frozen, Table]
    assert (state["plain"].inner.mode, plain.inner.mode) == (Mode.SLOW, Mode.FAST)
    assert (state["frozen"], state["table"]) == (Frozen(8), {"a": 1})
    for config in (state["config"], tq.load(path, subtree="config", like=Config())):
        assert (repr(config), config.twice) == (repr(objects()["config"]), 1.0)


def test_a_pickled_module_has_its_tensors_and_settings():
    module = tq.load(path := SAMPLES / "torch/module.pt")
    assert (module.training, module.fc.in_features) == (True, 3)
    assert_same(module.fc.weight, counting(2, 3))
    like = {"fc.weight": np.zeros((2, 3), "f4"), "fc.bias": np.zeros(2, "f4")}
    assert_same(tq.load(path, like=like)["fc.weight"], counting(2, 3))
    tq.load(path, into=like)
    assert_same(like["fc.weight"], counting(2, 3))


def test_torchs_values_are_made_only_for_those_who_ask_for_torch(tmp_path):
    torch = need_module("torch")
    state = [torch.bfloat16, torch.device("cuda", 1), torch.strided]
    torch.save(state, path := tmp_path / "a.pt")
    assert tq.load(path)[0].type_name == "torch.bfloat16"
    assert tq.load(path, framework="torch") == state


def test_a_cycle_ends_in_a_placeholder(tmp_path):
    parent = Plain(size=1)
    parent.child = Plain(parent=parent, size=2)
    loaded = tq.load(pickled(tmp_path / "a.pt", parent))
    assert (loaded.child.size, vars(loaded.child.parent)) == (2, {})


def test_an_object_that_expands_too_far_only_loses_its_own_fields(tmp_path):
    bomb = "x" * 100_000
    for _ in range(30):
        bomb = Plain(left=bomb, right=bomb)
    path = pickled(tmp_path / "a.pt", {"bomb": bomb, "fine": Plain(size=1)})
    with pytest.warns(UserWarning, match="fields of 'bomb' are too many"):
        state = tq.load(path)
    assert (vars(state["bomb"]), state["fine"].size) == ({}, 1)


def test_an_unreadable_tensor_in_an_object_does_not_fail_the_load(tmp_path):
    operations = call("a.B", tensor((4,), (1,)), tensor((9,), (1,)))
    good, bad = tq.load(written(tmp_path / "a.pt", torch_zip(operations)))
    assert (good.shape, bad.type_name) == ((4,), "torch._utils._rebuild_tensor_v2")


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("datetime.date", b"\xff" * 4),
        ("datetime.datetime", b"short"),
        ("pathlib.PosixPath", 3),
        ("decimal.Decimal", "x"),
        ("fractions.Fraction", "1e999999999"),
        ("argparse.Namespace", 1),
    ],
)
def test_a_malformed_value_is_a_placeholder(tmp_path, name, argument):
    path = written(tmp_path / "a.pt", torch_zip(call(name, pushed(argument))))
    assert tq.load(path).type_name == name
