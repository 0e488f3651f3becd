"""`inspect --depth`, `inspect --stats`, `verify --finite` and `diff --top`."""

import json
import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import tensorquay as tq
from tests.support.command import run
from tests.support.states import flip_byte, safetensors_bytes


def answer(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


def stats_of(tmp_path, values):
    tq.save(tmp_path / "a.npz", {"w": values})
    return answer("inspect", tmp_path / "a.npz", "--stats")["tensors"][0]["stats"]


def test_depth_groups_names_at_dots_and_slashes(tmp_path):
    tied = np.ones(4, "float32")
    layers = {f"layers.{n}.{part}": np.full(2, n, "float16") for n in range(2) for part in "qk"}
    tq.save(tmp_path, {"model": {"embed": tied, **layers}, "head": tied})
    groups = answer("inspect", tmp_path, "--depth", 2, "--stats")["groups"]
    assert [(it["name"], it["tensors"], it["bytes"], it["stats"]["mean"]) for it in groups] == [
        ("model/embed", 1, 16, 1),
        ("model/layers", 4, 16, 0.5),
        ("head", 1, 0, 1),
    ]
    assert run("inspect", tmp_path, "--depth", 1).stdout.splitlines()[:2] == [
        "NAME   TENSORS  ELEMENTS  SIZE  DTYPES",
        "model        5        12  32 B  float32, float16",
    ]


@pytest.mark.parametrize(
    ("dtype", "centre", "spread"),
    [
        (ml_dtypes.bfloat16, 100, 1),
        (ml_dtypes.bfloat16, 0, 1e37),
        (ml_dtypes.float8_e4m3fn, 8, 1),
        ("float16", 60000, 100),
        ("float64", 1e9, 1),
        ("int8", 0, 20),
    ],
)
def test_stats_are_as_exact_as_float64(tmp_path, dtype, centre, spread):
    values = np.sort(np.random.default_rng(0).normal(centre, spread, 300_000)).astype(dtype)
    exact = values.astype("float64")
    expected = {"min": exact.min(), "max": exact.max(), "mean": exact.mean(), "std": exact.std()}
    assert stats_of(tmp_path, values) == pytest.approx({**expected, "nan": 0, "inf": 0}, rel=1e-7)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1.7e308, -1.7e308], (-1.7e308, 1.7e308, 0, 1.7e308, 0, 0)),
        ([1e-300, -1e-300], (-1e-300, 1e-300, 0, 1e-300, 0, 0)),
        ([1, 3, math.nan, math.inf, -math.inf], (1, 3, 2, 1, 1, 2)),
        ([2**63 - 1], (2**63 - 1, 2**63 - 1, 2.0**63, 0, 0, 0)),
        ([math.nan], (None, None, None, None, 1, 0)),
        ([], (None, None, None, None, 0, 0)),
        ([3 + 4j], (5, 5, 5, 0, 0, 0)),
        (True, (1, 1, 1, 0, 0, 0)),
    ],
)
def test_stats_at_the_edges(tmp_path, values, expected):
    assert tuple(stats_of(tmp_path, np.array(values)).values()) == expected


def test_quantized_values_are_never_taken_for_numbers(tmp_path):
    header = {"q": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}
    (tmp_path / "a").write_bytes(safetensors_bytes(header, b"x"))
    assert run("inspect", tmp_path / "a", "--stats").stdout.splitlines()[1].count("-") == 6
    assert answer("verify", tmp_path / "a", "--finite")[0]["status"] == "unverified"


def test_values_are_read_in_bounded_memory(tmp_path):
    tq.configure(io={"max_buffer_bytes": "16MiB"})
    tq.save(tmp_path, {"w": np.ones(12 << 20, "float32")})
    tracemalloc.start()
    try:
        assert run("inspect", tmp_path, "--stats").exit_code == 0
        assert run("verify", tmp_path, "--finite").exit_code == 0
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


def test_finite_names_the_steps_and_tensors_that_diverged(tmp_path):
    manager = tq.CheckpointManager(tmp_path / "run")
    for step, values in enumerate(([1, 2, 3], [math.nan, math.inf, math.nan])):
        manager.save(step, {"w": np.array(values, ml_dtypes.bfloat16), "ids": np.arange(2)})
    assert run("verify", tmp_path / "run").exit_code == 0
    good, bad = answer("verify", tmp_path / "run", "--finite")
    assert (good["status"], bad["tensors"]) == ("ok", [{"name": "w", "nan": 2, "inf": 1}])
    tq.sync(tmp_path / "run", tmp_path / "mirror")
    result = run("verify", tmp_path / "mirror", "--finite")
    assert result.exit_code == 1
    assert "NOT FINITE: 1 tensor(s): w (2 NaN, 1 Inf)" in result.stdout


def test_finite_needs_no_checksums_but_checks_those_there_are(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(2))
    result = run("verify", tmp_path / "a.npy", "--finite")
    assert (result.exit_code, result.stdout.endswith("it has no checksums\n")) == (0, True)
    tq.save(tmp_path / "b.safetensors", {"ids": np.arange(2)})
    flip_byte(tmp_path / "b.safetensors", -1)
    assert answer("verify", tmp_path / "b.safetensors", "--finite")[0]["status"] == "damaged"


def test_top_ranks_by_relative_change(tmp_path):
    before = {"large": [1e300, 1e300], "small": [3.0, 4.0], "zero": [0.0], "nan": [1.0]}
    after = {"large": [1.01e300, 1.01e300], "small": [3.0, 5.0], "zero": [1.0], "nan": [math.nan]}
    for name, state in (("a", before), ("b", {**after, "new": [1.0]})):
        tq.save(tmp_path / name, {key: np.array(values) for key, values in state.items()})
    sides = tmp_path / "a", tmp_path / "b"
    assert [(it.name, it.details.get("relative")) for it in tq.diff(*sides, top=9)] == [
        ("new", None),
        ("zero", math.inf),
        ("nan", pytest.approx(math.nan, nan_ok=True)),
        ("small", pytest.approx(0.2)),
        ("large", pytest.approx(0.01)),
    ]
    result = run("diff", *sides, "--top", 1, "-n", "*l*")
    assert result.exit_code == 1
    assert result.stdout == "small: 1 of 2 elements differ, by up to 1; relative change 0.2\n"
    assert tq.diff(*sides, names="small", atol=1) == []


@pytest.mark.parametrize("option", [{"top": 0}, {"atol": -1}, {"rtol": math.nan}, {"atol": "1"}])
def test_diff_checks_its_options_first(option):
    with pytest.raises(tq.InvalidArgumentError, match=next(iter(option))):
        tq.diff("a", "b", **option)
