"""Files of format version 2, never regenerated. tests/support/values.py spells out the values."""

from collections import defaultdict, deque
from decimal import Decimal
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.tensor_io._frameworks.values import TYPE_NAMES
from tensorquay.tensor_io._model.value_types import value_types
from tensorquay.tensor_io._state.standard import STANDARD_NAMES
from tests.support.states import split_safetensors
from tests.support.values import (
    Access,
    Activation,
    Color,
    Config,
    Titled,
    assert_identical,
    rare_values,
    standard_values,
    user_values,
)

GOLDEN = Path(__file__).parents[2] / "golden" / "v2"


@pytest.mark.parametrize("name", ["values.safetensors", "values.npz", "values"])
def test_the_values_load(name):
    assert_identical(tq.load(GOLDEN / name, verify=True), standard_values())


def test_the_classes_load():
    like = user_values() | {"config": Config(0.0, Color.RED)}
    assert_identical(tq.load(GOLDEN / "classes.safetensors", like=like), user_values())


def test_the_rarer_nodes_load():
    like = rare_values() | {"made": defaultdict(lambda: 7), "activation": Activation.ABS}
    like |= {"titled": Titled([], ""), "no flag": Access.READ}
    tq.register_type(Decimal, str, Decimal, name="amount")
    state = tq.load(GOLDEN / "rare.safetensors", subtree="typed", like=like)
    assert (state["made"]["new"], state["titled"].title) == (7, "loss")
    state["made"] = like["made"]
    assert_identical(state, rare_values() | {"made": like["made"]})
    state = tq.load(GOLDEN / "rare.safetensors", subtree="foreign", framework="numpy")
    assert state == [PureWindowsPath("C:/a"), "channels_last"]


def test_every_type_is_specified_and_has_a_golden_example():
    specification = (GOLDEN.parents[2] / "docs" / "stored-format.md").read_text()
    golden = b"".join(path.read_bytes() for path in GOLDEN.glob("*.safetensors"))
    for name in (*value_types(), *STANDARD_NAMES, *TYPE_NAMES):
        assert f"`{name}`" in specification
        assert f'\\"{name}\\",'.encode() in golden, name


def test_the_values_of_ranks_load():
    with pytest.warns(UserWarning, match="Config"):
        state = tq.load(GOLDEN / "ranks", verify=True)
    assert state["config"] == {"rate": 0.1, "color": "b"}
    expected = [deque([np.full(2, rank, "int8")], 4) for rank in (0, 1)]
    assert_identical(list(state["own"].values), expected)


@pytest.mark.parametrize(("name", "state"), [("values", standard_values), ("classes", user_values)])
def test_a_save_still_writes_these_nodes(tmp_path, name, state):
    tq.save(tmp_path / f"{name}.safetensors", state())
    new, old = (
        split_safetensors((folder / f"{name}.safetensors").read_bytes())[0]["__metadata__"]
        for folder in (tmp_path, GOLDEN)
    )
    assert new["tensorquay.tree"] == old["tensorquay.tree"]
