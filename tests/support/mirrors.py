"""Model folders as other tools write them, and ways to look into a mirror."""

import json

import pytest
from safetensors.numpy import save

import tensorquay as tq
from tensorquay.filesystems._core.retry import RetryPolicy
from tests.support.saves import INDEX, state

MANIFEST = "tensorquay.manifest.json"
SHARDS = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}


def model(version, prefix=""):
    """The files of a sharded model. Each has the same size in every version below 10."""
    files = {shard: save({name: state(version)[name]}) for name, shard in SHARDS.items()}
    files[INDEX] = json.dumps({"weight_map": SHARDS}).encode()
    files["config.json"] = b'{"version": %d}' % version
    return {prefix + name: content for name, content in files.items()}


def put(folder, files):
    for name, content in files.items():
        tq.fs.makedirs(f"{folder}/{name}".rpartition("/")[0])
        with tq.open(f"{folder}/{name}", "wb") as file:
            file.write(content)
    return str(folder)


def get(url):
    with tq.open(url, "rb") as file:
        return file.read()


def tree(folder, *, manifests=False):
    top = str(folder).rstrip("/")
    return {
        f"{below}/{name}".removeprefix(f"{top}/"): get(f"{below}/{name}")
        for below, _, names in tq.fs.walk(top)
        for name in names
        if manifests or name != MANIFEST
    }


def manifest_of(folder):
    return json.loads(get(f"{folder}/{MANIFEST}"))


def bodies_moved(events):
    """The paths other than manifests that were read or written, from a list of trace events."""
    moves = ("random_access_file.read", "writable_file.append", "copy_file")
    paths = {event.path for event in events if event.operation.startswith(moves)}
    return {path for path in paths if not path.endswith(MANIFEST)}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """A test module imports it."""
    monkeypatch.setattr(RetryPolicy, "_delay", staticmethod(lambda *_: 0))
    tq.configure(io={"retries": 0})
