"""Looking for manifests stays on the host or bucket that was named, and costs little."""

import threading
from contextlib import suppress

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.filesystems._core.backend import Backend
from tests.support.command import run
from tests.support.mirrors import MANIFEST, manifest_of, model, put, tree
from tests.support.mirrors import quick as quick
from tests.support.saves import PATIENCE, state
from tests.support.servers.ftp import run_ftp_server

_TOPS = [
    "s3://bucket",
    "s3:///bucket",
    "s3://arn:aws:s3:us-east-1:123456789012:accesspoint/point",
    "gs://bucket",
    "az://container",
    "sftp://ada@127.0.0.1:9",
    "ftp://127.0.0.1:9",
    "http://127.0.0.1:9",
    "hf://org/repo",
    "hf://datasets/org/repo",
]
_OPTIONS = {
    "gs": {"endpoint_url": "http://127.0.0.1:9", "token": "anon"},
    "az": {"connection_string": "BlobEndpoint=http://127.0.0.1:9/a;AccountName=a;AccountKey=a2V5"},
    "hf": {"endpoint": "http://127.0.0.1:9"},
}


@pytest.fixture
def asked(monkeypatch):
    """The paths of all remote operations. None of them runs: each finds nothing."""
    paths, attempt = [], Backend._attempt

    def record(backend, call, function):
        if call.path is None or backend.capabilities.local:
            return attempt(backend, call, function)
        paths.append(call.path)
        if call.operation == "translate_name":
            return call.path
        raise tq.NotFoundError("no such file or directory")

    monkeypatch.setattr(Backend, "_attempt", record)
    return paths


@pytest.mark.parametrize("top", _TOPS)
def test_nothing_is_asked_above_the_host_or_bucket(top, asked, tmp_path):
    scheme, _, path = top.partition("://")
    tq.configure(filesystems={scheme: _OPTIONS.get(scheme, {})})
    put(tmp_path, {"f": b"f"})
    tail = "?signature=x" if scheme == "http" else ""
    for url in (f"{top}{tail}", f"{top}/{tail}", f"{top}/a{tail}", f"{top}/a/w.npz{tail}"):
        for use in (
            tq.load,
            lambda url: tq.save(url, state(1)),
            lambda url: tq.sync(tmp_path, url),
        ):
            with suppress(tq.Error):
                use(url)
        with suppress(tq.Error):
            tq.sync(url, f"{top}/other{tail}")
        for command in (("rm",), ("verify",), ("cp", tmp_path / "f"), ("mv", tmp_path / "f")):
            run(*command, url)
    assert f"{path}/a/{MANIFEST}{tail}" in asked
    assert {it for it in asked if not f"{it.removesuffix(tail)}/".startswith(f"{path}/")} == set()


def test_nothing_is_asked_outside_an_archive(asked):
    for url in ("zip://::s3://bucket/a.zip", "zip://a/b::s3://bucket/a.zip"):
        with suppress(tq.Error):
            tq.load(url)
        run("rm", url)
    assert asked
    assert all(path.endswith("::s3://bucket/a.zip") for path in asked)


def test_a_sync_within_one_sftp_server(sftp):
    put(sftp.root / "a", model(1))
    tq.sync(f"{sftp.url}/a", f"{sftp.url}/b", storage_options=sftp.options)
    tq.save(f"{sftp.url}/b/c/w.npz", state(1), storage_options=sftp.options)
    assert manifest_of(sftp.root / "b")["files"].keys() == {*model(1), "c/w.npz"}
    with pytest.raises(tq.InvalidArgumentError, match="inside or around"):
        tq.sync(f"{sftp.url}/a", f"{sftp.url}/a/b", storage_options=sftp.options)


def test_a_sync_within_one_ftp_server(tmp_path):
    put(tmp_path / "a", {"f": b"f"})
    with run_ftp_server(tmp_path) as url:
        tq.sync(f"{url}/a", f"{url}/b")
    assert tree(tmp_path / "b") == {"f": b"f"}


def test_a_save_keeps_the_manifest_at_the_root_of_a_scheme(s3, tmp_path):
    tq.configure(filesystems={"lake": {"protocol": "s3", "root": f"{s3.bucket}/lake"}})
    tq.sync(put(tmp_path, {"f": b"f"}), "lake://")
    tq.save("lake://w.npz", state(1))
    assert manifest_of("lake://")["files"].keys() == {"f", "w.npz"}


_WRITES = {
    "save a file": lambda url, file: tq.save(f"{url}/w.safetensors", state(1)),
    "save a folder": lambda url, file: tq.save(url, state(1), max_shard_size=64),
    "cp": lambda url, file: run("cp", file, f"{url}/f"),
    "rm": lambda url, file: run("rm", "-f", f"{url}/f"),
}


@pytest.mark.parametrize("depth", [0, 4])
@pytest.mark.parametrize("write", _WRITES)
def test_it_takes_one_request_for_each_folder(s3_relay, tmp_path, write, depth):
    _WRITES[write](s3_relay.url + "/a" * depth, put(tmp_path, {"f": b"f"}) + "/f")
    looks = [it.method for it in s3_relay.requests if MANIFEST in f"{it.path} {it.query}"]
    # The listing of a saved folder answers for that folder.
    assert looks == ["HEAD"] * (depth + (write != "save a folder"))


@pytest.mark.parametrize("name", ["w.safetensors", "folder"])
def test_a_save_looks_while_it_makes_its_own_checks(s3_relay, name):
    def is_a_check(request):  # A folder's is for its shard, at the commit.
        return request.query.get("prefix") == f"{name}/"

    def meet(mine, other):
        def edit(request, body):
            mine.set()
            met.append(other.wait(PATIENCE))

        return edit

    met, looking, checking = [], threading.Event(), threading.Event()
    s3_relay.inject("request", when=lambda it: MANIFEST in it.path, edit=meet(looking, checking))
    s3_relay.inject("request", when=is_a_check, edit=meet(checking, looking))
    tq.save(f"{s3_relay.url}/{name}", state(1))
    assert met == [True, True]


@pytest.mark.parametrize("size", [0, 2])
@pytest.mark.parametrize("name", ["w.safetensors", "w.npz", "w.npy", "w.index", "folder"])
def test_entries_are_taken_out_before_a_file_is_replaced(s3_relay, tmp_path, name, size):
    def save(folder, value):
        values = np.full(size, value)
        options = {"format": "tensorflow"} if name == "w.index" else {}
        tq.save(f"{folder}/{name}", values if name == "w.npy" else {"a": values}, **options)

    save(tmp_path, 1)
    tq.sync(tmp_path, s3_relay.url)
    s3_relay.reset()
    save(s3_relay.url, 2.0)
    changed = [
        it.path.removeprefix(f"/{s3_relay.bucket}/")
        for it in s3_relay.requests
        if it.method in ("PUT", "DELETE")
    ]
    assert tree(tmp_path).keys().isdisjoint(changed[: changed.index(MANIFEST)])
    assert run("verify", s3_relay.url).exit_code == 0
