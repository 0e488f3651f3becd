"""Servers and peer libraries that a test needs: a missing one skips it, but fails it in CI."""

import importlib.util
import os
import shutil

import pytest


def missing(what):
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(f"{what} is missing, and CI must have it")
    pytest.skip(f"{what} is not installed", allow_module_level=True)


def need_module(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        return missing(name)


def need_program(name):
    return shutil.which(name) or missing(name)


def tensorflow_python():
    """The interpreter of an environment that has TensorFlow."""
    return os.environ.get("TEST_TENSORFLOW_PYTHON") or missing("TensorFlow")


def deepspeed_environment():
    """For a child that imports DeepSpeed. It is kept apart, or other peers would import it too."""
    folder = os.environ.get("TEST_DEEPSPEED_PATH") or missing("DeepSpeed")
    if importlib.util.find_spec("torch") is None:
        pytest.skip("DeepSpeed needs torch")
    paths = filter(None, (os.environ.get("PYTHONPATH"), folder))
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
