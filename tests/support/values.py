"""States that need format version 2. The golden files hold these, so only add new functions."""

import datetime as dt
import enum
from argparse import Namespace
from collections import defaultdict, deque
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import ml_dtypes
import numpy as np


class Color(enum.Enum):
    RED = "r"
    BLUE = "b"


class Moments(NamedTuple):
    count: int
    mu: Any


@dataclass(frozen=True)
class Config:
    rate: float
    color: Color


class Options(dict):
    pass


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Activation(enum.Enum):
    ABS = (abs,)
    ROUND = (round,)


class Titled(list):
    def __init__(self, items, title):
        super().__init__(items)
        self.title = title


class Span(tuple):
    pass


def standard_values():
    india = dt.timezone(dt.timedelta(hours=5, minutes=30), "IST")
    return {
        "args": Namespace(rate=0.1, weight=np.arange(3.0), out=PosixPath("/runs/a")),
        "simple": SimpleNamespace(inner=SimpleNamespace(bias=np.ones(2, "int8"))),
        "proxy": MappingProxyType({"a": 1}),
        "recent": deque([1.5, np.zeros(2, "float16")], maxlen=5),
        "queue": deque(),
        "groups": defaultdict(list, a=[np.ones(1, "uint8")]),
        "no factory": defaultdict(None, a=1),
        "sets": [{3, 1, 2}, frozenset({"a"}), set(), {(1, "a"), None, frozenset({0.5})}],
        "numbers": [complex(-0.0, float("inf")), Decimal("1.50"), Fraction(-2, 3)],
        "builtins": [range(1, 9, 2), slice(None, -1), ..., bytearray(b"\0a"), float],
        "id": UUID(int=7),
        "paths": [PurePosixPath("a/b"), PureWindowsPath("C:/a")],
        "day": dt.date(2024, 2, 29),
        "naive": dt.datetime(2024, 1, 2, 3, 4, 5, 6),
        "aware": [dt.datetime(2024, 1, 2, tzinfo=dt.UTC), dt.time(1, 2, tzinfo=india)],
        "second 2:30": dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
        "zones": [india, ZoneInfo("Asia/Tokyo")],
        "wait": dt.timedelta(days=-1, microseconds=1),
        "dtypes": [np.dtype("float32"), np.dtype(">i2"), np.dtype(ml_dtypes.bfloat16), np.float32],
        "scalars": [np.str_("é"), np.datetime64("2024-01-02"), np.timedelta64(3, "ms")],
        "keys": {0.5: np.ones(1), True: 1, None: 2, (1, "a"): np.ones(2), b"k": 3, np.float64: 4},
    }


def user_values():
    return {
        "config": Config(0.1, Color.BLUE),
        "moments": Moments(3, {"w": np.arange(2, dtype="float32")}),
        "options": Options(depth=2),
        "by color": {Color.RED: np.ones(1, "int32")},
    }


def rare_values():
    """The golden file has `amount` as a registered class of that name."""
    return {
        "made": defaultdict(lambda: 7, a=1),
        "titled": Titled([2.5], "loss"),
        "span": Span((1, np.ones(1))),
        "flags": Access.READ | Access.WRITE,
        "no flag": Access(0),
        "activation": Activation.ROUND,
        "amount": Decimal("1.50"),
        "keys": {np.str_("cat"): np.ones(1), frozenset("ab"): np.ones(2), Moments(1, 2): 3},
    }


def assert_identical(actual, expected):
    """For these values, `repr` shows every type, order, zone and fold, and `==` is not enough."""
    assert _spelled(actual) == _spelled(expected)


def _spelled(value):
    if type(value) in (set, frozenset):
        return type(value), sorted(map(repr, value))
    if type(value) is dict:
        return dict, [(type(key), repr(key), _spelled(item)) for key, item in value.items()]
    if type(value) is list:
        return list, list(map(_spelled, value))
    return type(value), repr(value)
