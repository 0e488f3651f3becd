import json

import ml_dtypes
import numpy as np

import tensorquay as tq
from tests.support.command import run


def save_sample(url):
    weight = np.ones((512, 4), ml_dtypes.bfloat16)
    state = {"embed": weight, "head": weight, "layer": {"bias": np.ones(3, "int64")}}
    tq.save(url, state, metadata={"note": "hello"})


def test_it_lists_tensors_totals_and_metadata(tmp_path):
    save_sample(tmp_path)
    lines = [" ".join(line.split()) for line in run("inspect", tmp_path).stdout.splitlines()]
    assert lines == [
        "NAME DTYPE SHAPE SIZE",
        "embed bfloat16 [512, 4] 4.0 KiB",
        "head bfloat16 [512, 4] 4.0 KiB tied to embed",
        "layer/bias int64 [3] 24 B",
        "",
        "3 tensors, 2,051 elements, 4.0 KiB; safetensors-sharded, with checksums",
        "format: pt",
        "note: hello",
    ]


def test_filters_and_json(s3):
    save_sample(url := f"{s3.url}/a.safetensors")
    report = json.loads(
        run("inspect", url, "-n", "*e*", "-x", "embed", "-x", "head", "--json").stdout
    )
    assert report["tensors"] == [
        {"name": "layer/bias", "dtype": "int64", "shape": [3], "bytes": 24, "tied_to": None}
    ]
    assert report["totals"] == {"tensors": 1, "elements": 3, "bytes": 24, "dtypes": {"int64": 1}}


def test_names_and_metadata_cannot_steer_the_terminal(tmp_path):
    tq.save(tmp_path, {"\x1b[2Ja\nb": np.ones(1)}, metadata={"\x1b]0;": "\x07"})
    output = run("inspect", tmp_path).stdout
    assert "\\x1b[2Ja\\nb" in output
    assert "\\x1b]0;: \\x07" in output


def test_a_bad_file_is_one_line_and_a_failure(tmp_path):
    (tmp_path / "a").write_text("<html>")
    result = run("inspect", tmp_path / "a")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "HTML" in result.stderr
