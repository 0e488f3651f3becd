"""Steps of both kinds that tell their versions apart."""

import os
import re

import pytest

from tests.support.mirrors import model, put, tree
from tests.support.saves import state, version_of

_OF_A_TENSOR_STEP = re.compile(r"model-[0-9a-f]{16}-.*|.*\.index\.json")


def files(version):
    """A sharded model with its index, a pointer, and a file whose name no other version has."""
    return {**model(version), "latest": b"%d" % version, f"rng/{version}.pkl": b"seed"}


def save(run, step, version, **options):
    with run.folder(step, metrics={"version": version}, **options) as path:
        put(path, files(version))


def save_tensors(run, step, version):
    run.save(step, state(version), metrics={"version": version})


def version_in(path):
    """Fails unless the folder holds exactly one version's files."""
    found = tree(path, manifests=True)
    version = int(found["latest"])
    assert found == files(version)
    return version


def versions(run):
    """Of each listed step. Fails unless all of it is of the version that its metrics name."""
    found = {}
    for step in run.steps():
        found[step] = version_of(run.load(step))
        assert run.metrics(step) == {"version": found[step]}
        names = os.listdir(path := run.snapshot(step))
        if not all(map(_OF_A_TENSOR_STEP.fullmatch, names)):
            assert version_in(path) == found[step]
    return found


@pytest.fixture(autouse=True)
def cache_home(tmp_path_factory, monkeypatch):
    """A cache folder for one test. A test module imports it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(home := tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr("tensorquay.cache._disk.snapshot._CLOCK_TICK", 0)
    return home
