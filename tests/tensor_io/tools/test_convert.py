"""`tq.convert`: several sources, new names and kept dtypes."""

import numpy as np
import pytest

import tensorquay as tq
from tests.support.command import run
from tests.support.states import assert_same
from tests.tensor_io.formats.test_dequantize import expected, quantized

A, B = np.arange(3, dtype="float32"), np.ones(2, "float32")


def saved(tmp_path, *states):
    for number, state in enumerate(states):
        tq.save(tmp_path / str(number), state)
    return [tmp_path / str(number) for number in range(len(states))]


def test_sources_are_joined_with_their_trees(tmp_path):
    sources = saved(tmp_path, {"m": {"a": A}, "step": 1}, {"m": {"b": B}, "step": 1}, {"c": B})
    report = tq.convert(sources, tmp_path / "out.safetensors")
    assert (report.tensors, report.bytes_read, report.losses) == (3, 28, ())
    assert_same(tq.load(report.url), {"m": {"a": A, "b": B}, "step": 1, "c": B})


@pytest.mark.parametrize(
    ("states", "rename", "message"),
    [
        (({"a": A}, {"a": A}), None, "'a' is in both .*0 and .*1"),
        (({"a": A}, {"b": B}), {"b": "a"}, "'a' is in both"),
        (({"a": A, "b": B},), {"b": "a"}, "'a' and 'b' both become 'a'"),
        (({"a": A, "step": 1}, {"b": B, "step": 2}), None, "'step' differs"),
        (({"a": A}, {"a": {"b": B}}), None, "'a' differs"),
    ],
)
def test_a_clash_is_an_error_and_nothing_is_written(tmp_path, states, rename, message):
    with pytest.raises(tq.InvalidArgumentError, match=message):
        tq.convert(saved(tmp_path, *states), tmp_path / "out", rename=rename)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "options",
    [
        {"rename": {"model/": "net/", "opt/": None}},
        {"rename": str.upper},
        {"subtree": "model", "rename": {"module.": ""}},
        {"subtree": "model.module", "names": "a"},
    ],
)
def test_names_are_those_that_load_gives(tmp_path, options):
    state = {"model": {"module.a": A, "module.b": B}, "opt": {"m": B + 1}, "step": 2}
    tq.convert(sources := saved(tmp_path, state), tmp_path / "out", **options)
    assert_same(tq.load(tmp_path / "out"), tq.load(sources[0], **options))


def test_the_command_joins_renames_and_keeps_dtypes(tmp_path):
    sources = saved(tmp_path, {"module.w": A, "module.norm": B, "tied": B}, {"head": A})
    flags = "--rename", "module.=", "--dtype", "float16", "--keep-dtype", "norm"
    result = run("convert", *sources, tmp_path / "out", *flags)
    assert "2 tensor(s) are rounded" in result.stderr
    half = A.astype("float16")
    assert_same(tq.load(tmp_path / "out"), {"w": half, "norm": B, "tied": B, "head": half})
    assert run("convert", *sources, tmp_path / "x", "--rename", "module.").exit_code == 2
    assert (
        "no tensor matches 'nrom'"
        in run("convert", *sources, tmp_path / "x", *flags[:5], "nrom").stderr
    )


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_quantized_tensors_become_floats_only_on_request(tmp_path, dtype):
    values = expected(quantized(source := tmp_path / "a.gguf", (3, 64)))
    arguments = [
        "convert",
        source,
        target := tmp_path / "b",
        *(["--dtype", dtype] if dtype else []),
    ]
    refusal = run(*arguments)
    assert (refusal.exit_code, "--dequantize" in refusal.stderr) == (2, True)
    assert not target.exists()
    assert run(*arguments, "--dequantize").exit_code == 0
    wanted = {"plain": np.ones(16, dtype or "float16"), "w": values.astype(dtype or "float32")}
    assert_same(tq.load(target), wanted)
    assert run("diff", source, target, "--dequantize").exit_code == (1 if dtype else 0)


def test_losses_are_warnings_too(tmp_path):
    sources = saved(tmp_path, {"w": A * 1e9})
    with pytest.warns(UserWarning, match="rounded|overflow") as caught:
        report = tq.convert(sources, tmp_path / "out", dtype="float16")
    assert len(report.losses) == 2
    assert report.losses == tuple(str(warning.message) for warning in caught)
