"""Files of format version 2, never regenerated. tests/support/values.py spells out the values."""

from collections import deque
from pathlib import Path

import numpy as np
import pytest

import tensorquay as tq
from tests.support.states import split_safetensors
from tests.support.values import Color, Config, assert_identical, standard_values, user_values

GOLDEN = Path(__file__).parents[2] / "golden" / "v2"


@pytest.mark.parametrize("name", ["values.safetensors", "values.npz", "values"])
def test_the_values_load(name):
    assert_identical(tq.load(GOLDEN / name, verify=True), standard_values())


def test_the_classes_load():
    like = user_values() | {"config": Config(0.0, Color.RED)}
    assert_identical(tq.load(GOLDEN / "classes.safetensors", like=like), user_values())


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
