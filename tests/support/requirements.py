"""Servers and peer libraries that a test needs: a missing one skips it, but fails it in CI."""

import importlib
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
