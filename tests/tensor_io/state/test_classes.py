"""The user's own classes come back through a template or a registration, and else as plain data."""

import enum
from collections import OrderedDict, UserDict, defaultdict, deque
from dataclasses import InitVar, dataclass, field, make_dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
import pytest

import tensorquay as tq
from tests.support.values import (
    Access,
    Activation,
    Color,
    Config,
    Moments,
    assert_identical,
    user_values,
)

URL = "memory://c"
T = TypeVar("T")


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


class Noted(Moments):
    pass


@dataclass
class Box(Generic[T]):
    item: T


class Text(str):
    pass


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
        (Window([1, 2, 3], 5), Window([], 2)),
        (Tally(list, a=[1]), Tally(int, a=[0])),
        (Box[int](1), Box[int](0)),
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
    with pytest.warns(UserWarning, match=r"'Derived\.log' cannot be stored.*like="):
        loaded = through(Derived(8, heads=4), like)
    assert (loaded.width, loaded.head_width, loaded.area, loaded.log) == (16, 4, 256, print)
    assert (like.width, like.head_width) == (2, 2)


def test_subclasses_keep_their_attributes():
    loaded = through(AttrDict(rate=0.5), AttrDict(rate=0.0))
    loaded.depth = 2
    assert (type(loaded), loaded.rate, loaded) == (AttrDict, 0.5, {"rate": 0.5, "depth": 2})
    loaded = through(History("loss", [2.5]), History("", [0.0]))
    assert (type(loaded), loaded.title, loaded) == (History, "loss", [2.5])
    (state := Noted(1, 2)).note = "best"
    assert through(state, Noted(0, 0)).note == "best"


@pytest.mark.parametrize(
    "title",
    [[np.ones(1)], History(np.ones(1), []), type("Model", (), {"state_dict": dict})()],
    ids=["tensor", "attribute of an attribute", "module"],
)
def test_weights_in_an_attribute_are_not_dropped(title):
    with pytest.raises(tq.InvalidArgumentError, match=r"'x/title'.*no field or item"):
        tq.save(URL, {"x": History(title, [])})


def test_a_dataclass_that_is_more_than_its_fields_is_refused():
    (tags := make_dataclass("Tags", ["name"], bases=(set,))("a")).add(1)
    with pytest.raises(tq.InvalidArgumentError, match="register_type"):
        tq.save(URL, tags)


def class_at(path):
    module, _, name = path.rpartition(".")
    (kind := make_dataclass(name, ["size"])).__module__ = module
    return kind


@pytest.mark.parametrize(
    ("saved", "supplied"),
    [
        ("__main__.Run", "project.train.Run"),
        ("project.train.Run", "__main__.Run"),
        ("__mp_main__.Run", "__main__.Run"),
        ("library._src.old.Run", "library.parts._new.Run"),
    ],
)
def test_a_class_is_found_when_its_script_is_imported_or_its_library_moves_it(saved, supplied):
    kind = class_at(supplied)
    tq.save(URL, {"history": [class_at(saved)(1)], "last": None})
    assert tq.load(URL, like={"history": [], "last": kind(0)})["history"] == [kind(1)]
    tq.register_type(kind, vars, lambda fields: kind(**fields))
    assert tq.load(URL)["history"] == [kind(1)]


@pytest.mark.parametrize(
    ("saved", "supplied"),
    [
        ("project.a.Run", ["project.b.Run"]),
        ("one._src.Run", ["other._src.Run"]),
        ("__main__.Outer.Run", ["project.Run"]),
        ("__main__.Run", ["project.a.Run", "project.b.Run"]),
    ],
)
def test_a_namesake_is_not_taken_for_the_class(saved, supplied):
    tq.save(URL, class_at(saved)(1))
    for path in supplied:
        tq.register_type(class_at(path), vars, print)
    with pytest.warns(UserWarning, match=saved):
        assert tq.load(URL) == {"size": 1}


def test_a_spawned_process_names_its_script_as_its_parent_does():
    tq.save(URL, class_at("__mp_main__.Run")(1))
    with pytest.warns(UserWarning, match=r"'__main__\.Run'"):
        tq.load(URL)


def test_attributes_that_lead_to_each_other_cost_little():
    nodes = [History("", [at]) for at in range(12)]
    for node in nodes:
        vars(node).update({f"to{at}": other for at, other in enumerate(nodes)})
    with pytest.warns(UserWarning, match=r"History\.to0"):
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
        tq.register_type(Color, lambda color: color.value, Color, name="color")
        assert tq.load(URL) == Config(0.5, Color.BLUE)

    def test_it_is_the_remedy_for_a_subclass_of_str(self):
        state = {Text("w"): np.ones(1), "name": Text("a")}
        with pytest.raises(tq.InvalidArgumentError, match=r"'w'.*'name'.*register_type"):
            tq.save(URL, state)
        tq.register_type(Text, str, Text)
        tq.save(URL, state)
        assert_identical(tq.load(URL), state)
        assert list(tq.load(URL, names="*")) == ["w"]

    def test_it_takes_precedence_for_tensors_and_numbers(self):
        tq.register_type(np.ndarray, np.ndarray.tolist, tuple)
        tq.register_type(np.float32, float, str)
        tq.save(URL, {"w": np.ones(1)})
        assert tq.load(URL) == {"w": (1.0,)}
        tq.save(URL, np.float32(1))
        assert tq.load(URL) == "1.0"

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
