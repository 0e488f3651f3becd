import json

import ml_dtypes
import numpy as np
import pytest

import tensorquay as tq
from tests.support.command import run


@pytest.fixture
def diff(tmp_path):
    def compare(first, second, *flags):
        tq.save(tmp_path / "a.safetensors", first)
        tq.save(tmp_path / "b.npz", second)
        return run("diff", tmp_path / "a.safetensors", tmp_path / "b.npz", *flags)

    return compare


def test_equal_checkpoints_print_nothing(diff):
    state = {"w": np.array([1, np.nan, np.inf]), "empty": np.ones(0), "lr": float("nan")}
    result = diff(state, state)
    assert (result.exit_code, result.stdout) == (0, "")


def test_every_kind_of_difference_is_reported(diff):
    first = {"gone": np.ones(1), "t": np.ones(2), "s": np.ones(2), "v": np.arange(4.0), "step": 1}
    second = {"new": np.ones(1), "t": np.ones(2, "f4"), "s": np.ones(3), "v": np.arange(4.0) ** 2}
    result = diff(first, {**second, "step": 2})
    assert result.exit_code == 1
    assert sorted(result.stdout.splitlines()) == [
        "gone: only in the first",
        "new: only in the second",
        "s: shape (2,) -> (3,)",
        "step: value 1 -> 2",
        "t: dtype float64 -> float32",
        "v: 2 of 4 elements differ, by up to 6",
    ]
    assert json.loads(diff(first, second, "--json", "-n", "v").stdout) == [
        {"name": "v", "kind": "elements", "count": 2, "of": 4, "largest": 6}
    ]


@pytest.mark.parametrize(
    ("first", "second", "flags", "status"),
    [
        (100.0, 101.0, ["--atol", "1"], 0),
        (100.0, 101.0, ["--atol", "0.9"], 1),
        (100.0, 101.0, ["--rtol", "0.01"], 0),
        (100.0, 101.0, ["--rtol", "0.001"], 1),
        (1.0, np.nan, ["--atol", "9"], 1),
        (1.0, np.inf, ["--rtol", "9"], 1),
        (2**62, 2**62 + 1, [], 1),
        (np.uint8(1), np.uint8(2), ["--atol", "1"], 0),
        (np.complex64(1j), np.complex64(2j), [], 1),
        (True, False, [], 1),
        (0.5, np.float16(0.5), ["--ignore-dtype"], 0),
        (0.1, np.float16(0.1), ["--ignore-dtype"], 1),
    ],
)
def test_tolerances(diff, first, second, flags, status):
    assert diff({"a": np.array(first)}, {"a": np.array(second)}, *flags).exit_code == status


def test_a_difference_at_the_end_of_a_tensor_larger_than_the_budget_is_found(diff):
    tq.configure(io={"max_buffer_bytes": "16MiB"})
    changed = np.zeros((3000, 3000), "float32")
    changed[-1, -1] = 0.25
    result = diff({"w": np.zeros_like(changed)}, {"w": changed})
    assert result.stdout == "w: 1 of 9,000,000 elements differ, by up to 0.25\n"


@pytest.mark.parametrize(
    ("first", "second", "dtype", "expected"),
    [
        ([np.nan, 1], [np.nan, 3], ml_dtypes.float8_e4m3b11fnuz, "differ, by up to 2"),
        ([1, -8], [1, 7], ml_dtypes.int4, "differ, by up to 15"),
        ([(np.nan, 1), (0, 1)], [(np.nan, 1), (0, 2)], "f4,i4", "differ"),
        (["a", "b"], ["a", "c"], "U1", "differ"),
    ],
)
def test_dtypes_that_safetensors_lacks_are_compared(tmp_path, first, second, dtype, expected):
    tq.save(tmp_path / "a.npy", np.array(first, dtype))
    tq.save(tmp_path / "b.npy", np.array(second, dtype))
    result = run("diff", tmp_path / "a.npy", tmp_path / "b.npy")
    assert result.stdout == f"tensor: 1 of 2 elements {expected}\n"


def test_trouble_is_status_two(tmp_path):
    assert run("diff", tmp_path / "a", tmp_path / "b").exit_code == 2
