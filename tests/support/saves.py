"""Small states that tell their versions apart, and ways to hold a save or damage its files."""

import threading

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.testing import with_faults

INDEX = "model.safetensors.index.json"
PATIENCE = 60

_BOOKKEEPING = ("init", "cleanup", "translate_name", "random_access_file.cleanup")
_READS = (
    *("new_random_access_file", "random_access_file.read", "random_access_file.readv"),
    *("random_access_file.stat", "stat", "path_exists", "paths_exist", "is_directory"),
    *("get_file_size", "get_children", "get_matching_paths", "identity"),
)


def state(version):
    """Two tensors of 64 bytes, so `max_shard_size=64` gives two shards."""
    return {name: np.full(8, version, np.int64) for name in ("a", "b")}


def version_of(loaded):
    """Fails unless every value is of one version."""
    assert list(loaded) == ["a", "b"]
    (version,) = set(np.concatenate(list(loaded.values())).tolist())
    return version


class SingleFile:
    files_when_tidy = 1

    def save(self, url, version):
        tq.save(f"{url}/w.safetensors", state(version))

    def read(self, url):
        return version_of(tq.load(f"{url}/w.safetensors", verify=True))


class Folder:
    files_when_tidy = 3

    def save(self, url, version):
        tq.save(url, state(version), max_shard_size=64)

    def read(self, url):
        return version_of(tq.load(url, verify=True))


class Steps:
    files_when_tidy = 3

    def save(self, url, version):
        tq.CheckpointManager(url, keep=1, max_shard_size=64).save(version, state(version))

    def read(self, url):
        manager = tq.CheckpointManager(url)
        steps = manager.steps()
        assert [version_of(manager.load(step, verify=True)) for step in steps] == steps
        return steps[-1]


def reaches_storage(call):
    return call.operation not in _BOOKKEEPING


def may_change_storage(call):
    """A process that dies at a read leaves what it would leave by dying at the next of these."""
    return reaches_storage(call) and call.operation not in _READS


def hooked(url, hook, scheme="hooked"):
    """The same place, through a scheme whose operations pass `hook`."""
    inner, _, path = str(url).rpartition("://")
    tq.register_filesystem(scheme, with_faults(inner or "file", hook), replace=True)
    return f"{scheme}://{path}"


class Gate:
    """A hook that holds the first call of an operation until `release` is set."""

    def __init__(self, operation="writable_file.close", suffix="", error=None):
        self.operation, self.suffix, self.error = operation, suffix, error
        self.reached, self.release = threading.Event(), threading.Event()
        self._first = threading.Lock()

    def __call__(self, call, proceed):
        is_match = call.operation == self.operation and call.path.endswith(self.suffix)
        if is_match and self._first.acquire(blocking=False):
            self.reached.set()
            assert self.release.wait(PATIENCE)
            if self.error is not None:
                raise self.error
        return proceed()


@pytest.fixture(params=["local", "s3"])
def root(request, tmp_path):
    """An empty folder on each storage. A test module imports it."""
    return str(tmp_path) if request.param == "local" else request.getfixturevalue("s3").url


def files_under(url):
    return [name for _, _, names in tq.fs.walk(url) for name in names]


def shards_in(folder):
    return sorted(tq.fs.glob(f"{folder}/*.safetensors"))


def rewrite(url, edit):
    with tq.open(url, "rb") as file:
        content = file.read()
    with tq.open(url, "wb") as file:
        file.write(edit(content))


def flip_last_byte(url):
    rewrite(url, lambda content: content[:-1] + bytes([content[-1] ^ 1]))
