import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorquay as tq
from tests.support.command import run, start
from tests.support.requirements import need_module

EXAMPLE = Path(__file__).parents[2] / "examples" / "sqlite-plugin"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    need_module("hatchling")
    target = tmp_path_factory.mktemp("site")
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-cache-dir"
    subprocess.run([*pip, *offline, "--target", target, EXAMPLE], check=True)
    return target


def test_the_installed_package_passes_the_suite_where_pytest_cannot_be_imported(
    installed, tmp_path
):
    (tmp_path / "pytest.py").write_text("raise ImportError('pytest is not installed')")
    environment = {**os.environ, "PYTHONPATH": f"{installed}{os.pathsep}{tmp_path}"}
    arguments = "plugins", "check", "sqlite://", "-o", f"database={tmp_path}/files.db", "--json"
    with start(*arguments, env=environment, stdout=subprocess.PIPE) as process:
        report = json.load(process.stdout)
    assert [case for case in report["cases"] if case["outcome"] == "failed"] == []
    assert process.returncode == 0
    assert {case["reason"] for case in report["cases"] if case["outcome"] == "skipped"} == {
        "has no new_appendable_file",
        "has no readv",
        "has no get_unfinished_uploads",
    }


def test_the_installed_package_is_listed_and_stores_checkpoints(installed, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(installed)
    listed = {plugin["scheme"]: plugin for plugin in json.loads(run("plugins", "--json").stdout)}
    assert (listed["sqlite"]["source"], listed["sqlite"]["problem"]) == ("package", None)
    tq.configure(filesystems={"sqlite": {"database": str(tmp_path / "files.db")}})
    weights = np.arange(200_000, dtype=np.float32)
    tq.save("sqlite://runs/first", {"w": weights})
    np.testing.assert_array_equal(tq.load("sqlite://runs/first")["w"], weights)
