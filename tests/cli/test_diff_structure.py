from collections import OrderedDict

import click
import numpy as np
import pytest
import torch

import tensorquay as tq
from tests.support.command import run

W = np.ones(2, "f4")


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"a": {"b": ()}}, {"a": {}}, "a/b: only in the first"),
        ({"a": []}, {"a": {}}, "a: container list -> dict"),
        ({"a": [W]}, {"a": (W,)}, "a: container list -> tuple"),
        ({"a": []}, {"a": None}, "a: container list -> none"),
        ([1], {0: 1}, "(the state): container list -> dict"),
        ({"a": {1: {"x": 2}}}, {"a": {"1": {"x": 2}}}, "a/1: key 1 -> '1'"),
        ({0: W}, {"0": W}, "0: key 0 -> '0'"),
        ({"a/b": W}, {"a": {"b": W}}, "a/b: key 'a/b' -> 'b'"),
        ({1: 1, "1": [2], "1~1": 5}, {1: 1, "1": [2], "1~1": 6}, "1~1: value 5 -> 6"),
        ({"a": tq.PerRank([1])}, {"a": tq.PerRank([2])}, "a/0/0: value 1 -> 2"),
        ({"a": [-(16**5000)]}, {"a": [1]}, f"a/0: value -0x1{'0' * 76} -> 1"),
    ],
    ids=range(11),
)
def test_a_difference_of_structure_is_named(tmp_path, first, second, expected):
    tq.save(tmp_path / "a", first)
    tq.save(tmp_path / "b", second)
    result = run("diff", tmp_path / "a", tmp_path / "b")
    assert (result.exit_code, result.stdout) == (1, expected + "\n")
    assert run("diff", tmp_path / "a", tmp_path / "a").exit_code == 0


def test_a_state_dict_agrees_with_a_flat_file_of_its_tensors(tmp_path):
    torch.save(OrderedDict(w=torch.ones(2), v=torch.ones(2)), tmp_path / "a.pt")
    np.savez(tmp_path / "b.npz", v=W, w=W)
    assert run("diff", tmp_path / "a.pt", tmp_path / "b.npz").exit_code == 0


@pytest.mark.parametrize(
    "error",
    [ValueError("odd"), RecursionError("odd"), click.ClickException("odd"), EOFError("odd")],
)
def test_an_unforeseen_error_is_one_line_and_no_answer(monkeypatch, error):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr("tensorquay.tensor_io._tools.compare.open_checkpoint", fail)
    result = run("diff", "a", "b")
    assert (result.exit_code, result.stderr.count("\n"), "odd" in result.stderr) == (2, 1, True)


@pytest.mark.parametrize(
    "state",
    [
        {"z": 1, "a": {"b": W}, "a/b": {}},
        {"a": {"b": {"x": W}}, "a/b": {"y": W}},
        {1: {"x": 1}, "1": {"y": 2}},
    ],
)
def test_the_order_of_keys_that_read_alike_is_no_difference(tmp_path, state):
    tq.save(tmp_path / "a", state)
    tq.save(tmp_path / "b", dict(reversed(state.items())))
    result = run("diff", tmp_path / "a", tmp_path / "b")
    assert (result.exit_code, result.stdout) == (0, "")
