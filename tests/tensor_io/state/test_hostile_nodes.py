"""A tree that no save wrote gives plain data or a typed error, and never runs or imports code."""

import random
import sys
import warnings
from contextlib import suppress

import pytest

import tensorquay as tq
from tensorquay.tensor_io._model.value_types import value_types
from tensorquay.tensor_io._state.standard import STANDARD_NAMES
from tests.support import command
from tests.support.values import Color, Config, Options

COLLIDING = [["int", f"{at * (2**61 - 1):x}"] for at in range(1000)]
HUGE = ["int", "f" * 100_000]
TYPED = tq.DataLossError, tq.InvalidArgumentError
TENSOR = ["tensor", "w", "numpy"]


def value(name, *data):
    return ["value", name, data[0] if len(data) == 1 else ["tuple", list(data)]]


def nested(wrap, depth):
    return 1 if depth == 0 else wrap(nested(wrap, depth - 1))


@pytest.mark.parametrize(
    "tree",
    [
        ["value", "set"],
        ["instance", 1, 1],
        ["instance", "a", 1, 2, 3],
        ["instance", "a", ["tensors", "numpy"]],
        ["instance", "a", 1, TENSOR],
        value("set", TENSOR, 1),
        value("os.system", "true"),
        value("type", "eval"),
        value("set", ["list", []], 1),
        value("range", 0, 1, 0),
        value("fractions.Fraction", 1, 0),
        value("fractions.Fraction", "1e999999999"),
        value("decimal.Decimal", "x"),
        value("bytearray", 10**12),
        value("datetime.timedelta", 10**12, 0, 0),
        value("zoneinfo.ZoneInfo", "../../../etc/passwd"),
        value("zoneinfo.ZoneInfo", "this.antigravity/x"),
        value("numpy.dtype", "(99999999,)i4,i4"),
        value("numpy.scalar", "|O", ["bytes", "AAAAAAAAAAA="]),
        value("numpy.scalar", "<U1", ["bytes", "/////w=="]),
        ["instance", "collections.deque", ["list", [1, 2]], 1],
        ["instance", "collections.defaultdict", ["dict", []], "os.system"],
        ["instance", "argparse.Namespace", ["list", []]],
        ["dict", [[["list", []], 1]]],
        ["dict", [[1, 1], [True, 2]]],
        ["dict", [[value("set", 1, 2), 1]]],
        ["dict", [[["per_rank", [1]], 1]]],
    ],
    ids=lambda tree: str(tree)[:60],
)
def test_a_malformed_node_is_data_loss(load_tree, tree):
    with pytest.raises(tq.DataLossError):
        load_tree(tree)


@pytest.mark.parametrize(
    "tree",
    [
        nested(lambda inner: ["instance", "a", inner], 101),
        nested(lambda inner: ["instance", "a", 1, inner], 101),
        nested(lambda inner: ["value", "set", inner], 102),
        value("set", *COLLIDING),
        ["dict", [[["tuple", [key]], 1] for key in COLLIDING]],
        ["dict", [[value("fractions.Fraction", key, 1), 1] for key in COLLIDING]],
        value("fractions.Fraction", HUGE, HUGE),
        value("range", 0, HUGE, HUGE),
    ],
    ids=range(8),
)
def test_a_costly_node_is_past_a_limit(load_tree, tree):
    with pytest.raises(tq.Error, match="over the limit"):
        load_tree(tree)


@pytest.mark.parametrize("name", ["this.Zen", "os.system", "tests.support.values.Config"])
def test_a_class_is_never_looked_up_by_its_name(load_tree, name):
    with pytest.warns(UserWarning, match="plain data"):
        assert load_tree(["instance", name, ["dict", [["rate", "true"]]]]) == {"rate": "true"}
    assert "this" not in sys.modules


def test_any_data_under_any_name_gives_values_or_a_typed_error(load_tree):
    rng = random.Random(0)
    like = [Config(0.1, Color.RED), Options()]
    names = [*value_types(), *STANDARD_NAMES, "a"]
    names += [f"tests.support.values.{name}" for name in ("Config", "Color", "Options")]
    leaves = [None, True, -1, 2**53, 0.5, "", "UTC", "<M8", "list", ["bytes", ""], HUGE]
    leaves += [["float", "7ff8000000000000"], ["scalar", "int8", "01"], "2024-01-02"]

    def node(depth):
        if depth == 0 or rng.random() < 0.3:
            return rng.choice(leaves)
        items = [node(depth - 1) for _ in range(rng.randint(1, 3))]
        return rng.choice(
            [
                ["value", rng.choice(names), rng.choice([items[0], ["tuple", items]])],
                [rng.choice(["instance", "container"]), rng.choice(names), *items[:2]],
                ["dict", [[items[0], items[-1]]]],
                [rng.choice(["list", "tuple"]), items],
            ]
        )

    loaded = 0
    for _ in range(400):
        tree = node(3)
        for options in ({}, {"like": like}):
            with warnings.catch_warnings(action="ignore"), suppress(*TYPED):
                load_tree(tree, **options)
                loaded += 1
        result = command.run("diff", load_tree.folder, load_tree.folder)
        assert result.exit_code == 0 or "stored tree" in result.stderr, (tree, result.stderr)
    assert 100 < loaded < 700
