"""The user's own classes come back through a template or a registration, and else as plain data."""

import enum
from collections import OrderedDict, UserDict, defaultdict, deque
from dataclasses import InitVar, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pytest

import tensorquay as tq
from tests.support.values import Color, Config, Moments, assert_identical, user_values

URL = "memory://c"


@dataclass(frozen=True, slots=True)
class Slotted:
    weight: Any
    steps: int = field(init=False, default=0)


@dataclass
class Derived:
    width: int
    heads: InitVar[int]

    def __post_init__(self, heads):
        self.width *= 2
        self.head_width = self.width // heads
        self.log = print

    @cached_property
    def area(self):
        return self.width**2


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Mode(enum.StrEnum):
    MIN = "min"
    MAX = "max"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Activation(enum.Enum):
    ABS = (abs,)
    ROUND = (round,)


class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class History(list):
    def __init__(self, title, items):
        super().__init__(items)
        self.title = title


class Ordered(OrderedDict):
    pass


class Tally(defaultdict):
    pass


class Window(deque):
    pass


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


class Scaler:
    def __init__(self, scale):
        self.scale = scale


def through(state, like):
    tq.save(URL, {"x": state})
    return tq.load(URL, like={"x": like})["x"]


def test_without_their_classes_instances_are_plain_data_with_one_warning():
    tq.save(URL, user_values())
    with pytest.warns(UserWarning, match="like=.*register_type") as caught:
        state = tq.load(URL)
    (warning,) = caught
    assert all(name in str(warning.message) for name in ("Config", "Color", "Moments", "Options"))
    expected = {
        "config": {"rate": 0.1, "color": "b"},
        "moments": {"count": 3, "mu": {"w": np.arange(2, dtype="float32")}},
        "options": {"depth": 2},
        "by color": {"r": np.ones(1, "int32")},
    }
    assert_identical(state, expected)


@pytest.mark.parametrize(
    ("state", "like"),
    [
        (Config(0.5, Color.BLUE), Config(0.0, Color.RED)),
        (Moments(3, np.ones(2)), Moments(0, np.zeros(2))),
        (Level.HIGH, Level.LOW),
        (Mode.MAX, Mode.MIN),
        (Access.READ | Access.WRITE, Access.READ),
        (Access(0), Access.READ),
        (Activation.ROUND, Activation.ABS),
        (Ordered(b=1, a=np.ones(1)), Ordered(b=0, a=np.zeros(1))),
        (Tally(int, a=1), Tally(int, a=0)),
        (UserDict(a=np.ones(1)), UserDict(a=np.zeros(1))),
        (Window([1, 2], 3), Window([0, 0], 3)),
        (Pair(1, np.ones(1)), Pair(0, np.zeros(1))),
        ({Color.RED: np.ones(1)}, {Color.RED: np.zeros(1)}),
        ({Moments(1, 2): 3}, {Moments(1, 2): 0}),
        ({Color.BLUE}, {Color.RED}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_template_supplies_the_class(state, like):
    assert_identical(through(state, like), state)


def test_a_frozen_dataclass_with_slots_gets_every_field():
    object.__setattr__(state := Slotted(np.ones(2)), "steps", 5)
    assert_identical(through(state, Slotted(np.zeros(2))), state)


def test_post_init_does_not_run_again_and_nothing_derived_is_stale():
    like = Derived(1, heads=1)
    assert like.area == 4
    loaded = through(Derived(8, heads=4), like)
    assert (loaded.width, loaded.head_width, loaded.area, loaded.log) == (16, 4, 256, print)
    assert (like.width, like.head_width) == (2, 2)


def test_subclasses_keep_their_attributes():
    loaded = through(AttrDict(rate=0.5), AttrDict(rate=0.0))
    loaded.depth = 2
    assert (type(loaded), loaded.rate, loaded) == (AttrDict, 0.5, {"rate": 0.5, "depth": 2})
    loaded = through(History("loss", [2.5]), History("", [0.0]))
    assert (type(loaded), loaded.title, loaded) == (History, "loss", [2.5])


def test_a_tensor_in_an_attribute_is_not_dropped():
    with pytest.raises(tq.InvalidArgumentError, match=r"'x/title'.*no field or item"):
        tq.save(URL, {"x": History([np.ones(1)], [])})


def test_attributes_that_lead_to_each_other_cost_little():
    nodes = [History("", [at]) for at in range(12)]
    for node in nodes:
        vars(node).update({f"to{at}": other for at, other in enumerate(nodes)})
    tq.save(URL, nodes)
    with pytest.warns(UserWarning, match="History"):
        assert tq.load(URL) == [[at] for at in range(12)]


def test_an_enum_is_found_by_name_and_then_by_value():
    renumbered, renamed = enum.Enum("Level", "HIGH LOW"), enum.Enum("Level", "SMALL LARGE")
    assert through(Level.HIGH, renumbered.LOW) is renumbered.HIGH
    assert through(Level.HIGH, renamed.SMALL) is renamed.LARGE
    with pytest.raises(tq.InvalidArgumentError, match="no member 'HIGH'"):
        through(Level.HIGH, Color.RED)


def test_keys_are_never_merged_for_want_of_their_classes():
    tq.save(URL, {Color.RED: 1, "r": 2})
    with pytest.raises(tq.InvalidArgumentError, match="equal without their classes"):
        tq.load(URL)


class TestRegisterType:
    def test_any_class_round_trips_with_its_tensors(self):
        tq.register_type(Scaler, vars, lambda state: Scaler(**state))
        tq.save(URL, {"s": [Scaler(np.ones(2))]})
        assert_identical(tq.load(URL)["s"][0].scale, np.ones(2))
        assert list(tq.load(URL, names="*")) == ["s/0/scale"]

    def test_tensors_that_to_state_makes_are_not_taken_for_tied(self):
        tq.register_type(Scaler, lambda it: np.full(4, it.scale), lambda it: Scaler(int(it[0])))
        tq.save(URL, [Scaler(at) for at in range(20)])
        assert [it.scale for it in tq.load(URL)] == list(range(20))

    def test_it_can_follow_the_save(self):
        tq.save(URL, Config(0.5, Color.BLUE))
        tq.register_type(Config, vars, lambda fields: Config(**fields))
        tq.register_type(Color, lambda color: color.value, Color)
        assert tq.load(URL) == Config(0.5, Color.BLUE)

    def test_a_name_outlives_the_class(self):
        tq.register_type(Scaler, vars, lambda state: Scaler(**state), name="scaler")
        tq.save(URL, Scaler(2))
        tq.register_type(Scaler, vars, lambda state: Scaler(-state["scale"]), name="scaler")
        assert tq.load(URL).scale == -2
        with pytest.raises(tq.InvalidArgumentError, match="is registered for"):
            tq.register_type(Config, vars, dict, name="scaler")

    def test_a_failure_of_either_function_names_the_place(self):
        tq.register_type(Scaler, lambda it: 1 / it.scale, lambda state: state["missing"])
        with pytest.raises(tq.InvalidArgumentError, match=r"'a'.*ZeroDivisionError") as caught:
            tq.save(URL, {"a": Scaler(0)})
        assert type(caught.value.__cause__) is ZeroDivisionError
        tq.save(URL, {"a": Scaler(1)})
        with pytest.raises(tq.InvalidArgumentError, match=r"Scaler.*'a'.*TypeError"):
            tq.load(URL)

    def test_a_to_state_without_end_is_refused(self):
        tq.register_type(Scaler, lambda it: Scaler(it.scale), Scaler)
        with pytest.raises(tq.InvalidArgumentError, match="tree depth"):
            tq.save(URL, Scaler(1))

    @pytest.mark.parametrize(
        "arguments",
        [
            (Scaler(1), vars, Scaler),
            (dict, vars, Scaler),
            (Scaler, None, Scaler),
            (Scaler, vars, Scaler, ""),
            (Scaler, vars, Scaler, "jax.key"),
            (Scaler, vars, Scaler, "collections.deque"),
        ],
    )
    def test_a_bad_registration_is_refused(self, arguments):
        with pytest.raises(tq.InvalidArgumentError):
            tq.register_type(*arguments)
