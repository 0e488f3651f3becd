"""Schemes that the configuration defines: `protocol` and `root`."""

import pickle
import sys
from urllib.parse import urlsplit

import numpy as np
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import tensorquay as tq
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.testing import check_conformance, with_faults
from tests.support.command import run
from tests.support.entry_points import WORKING_PLUGIN, install_plugin
from tests.support.servers.ftp import run_ftp_server
from tests.support.vault import changed, vault
from tests.support.watched import read, write

STATE = {"w": np.arange(6.0)}


def define(scheme="lake", **table):
    tq.configure(filesystems={scheme: table})


@pytest.fixture(params=["file", "memory", "s3", "fsspec"])
def whole(request, tmp_path):
    """Binds `lake://` to a root that does not exist yet, and gives that root's own URL."""
    protocol, top = request.param, str(tmp_path)
    if protocol == "s3":
        top = request.getfixturevalue("s3").bucket
    elif protocol == "fsspec":
        tq.register_fsspec(protocol, MemoryFileSystem)
    define(protocol=protocol, root=f"{top}/team [a]/prod")
    return f"{protocol}://{top}/team [a]/prod"


def test_a_scheme_with_a_root_conforms(whole):
    tq.fs.makedirs("lake://")
    assert [result for result in check_conformance("lake://") if result.outcome == "failed"] == []


def test_everything_speaks_the_schemes_own_urls(whole):
    tq.save("lake://a.safetensors", STATE)
    tq.save("lake://llama", STATE)
    assert tq.load(f"{whole}/llama")["w"].sum() == tq.load("lake://llama", mmap=True)["w"].sum()
    tq.fs.copy("lake://a.safetensors", "lake://b.safetensors")
    tq.fs.rename("lake://b.safetensors", "lake://c.safetensors")
    tq.fs.rename("lake://c.safetensors", f"{whole}/c.safetensors")  # It is one file.
    assert tq.fs.glob("lake://*.safetensors") == ["lake://a.safetensors", "lake://c.safetensors"]
    assert run("mv", "lake://llama", "lake://moved").exit_code == 0
    assert [folder for folder, *_ in tq.fs.walk("lake://")] == ["lake://", "lake://moved"]
    manager = tq.CheckpointManager("lake://run", keep=1)
    manager.save(1, STATE)
    manager.save(2, STATE)
    assert tq.fs.listdir(f"{whole}/run") == ["step-00000002"]
    for operation in (tq.load, tq.fs.stat, tq.fs.listdir, tq.fs.rmtree, tq.fs.remove):
        with pytest.raises(tq.NotFoundError) as caught:
            operation("lake://no/such")
        assert caught.value.url == "lake://no/such"
        assert "prod" not in str(caught.value)


@pytest.mark.parametrize(
    "path", ["..", "../private", "a/../../private", "/../private", r"..\private", "%2e%2E/private"]
)
def test_no_path_leaves_the_root(whole, path):
    outside = f"{whole.removesuffix('prod')}private"
    tq.save("lake://a.npz", STATE)
    write(outside, b"private")
    url = f"lake://{path}"
    for operation in (
        *(read, tq.fs.stat, tq.fs.listdir, tq.fs.rmtree, tq.fs.makedirs),
        lambda url: write(url, b"new"),
        lambda url: tq.fs.copy("lake://a.npz", url),
        lambda url: tq.fs.rename(url, "lake://stolen"),
    ):
        with pytest.raises(tq.InvalidArgumentError, match=r"root cannot hold '\.\.'"):
            operation(url)
    assert read(outside) == b"private"


@pytest.mark.parametrize("path", [".\t./private", "..\n/private", "\r../private"])
def test_nor_one_that_a_url_parser_would_clean_up(tmp_path, path):
    (tmp_path / "prod").mkdir()
    write(tmp_path / "private", b"private")
    with run_ftp_server(tmp_path) as url:
        server = urlsplit(url)
        login = {"username": server.username, "password": server.password}
        define(protocol="ftp", root=f"127.0.0.1:{server.port}/prod", **login)
        assert tq.fs.listdir("lake://") == []
        with pytest.raises(tq.InvalidArgumentError, match="root cannot hold"):
            read(f"lake://{path}")


def test_no_pattern_or_chain_leaves_the_root(whole):
    chains = [] if whole.startswith("file") else ["lake://a::memory://private"]  # Literal there.
    for url in ("lake://../*", r"lake://\.\./*", *chains):
        with pytest.raises(tq.InvalidArgumentError, match="root cannot hold"):
            tq.fs.glob(url)


def test_the_root_itself_can_be_a_checkpoint(whole):
    tq.save("lake://", STATE)
    assert tq.load("lake://")["w"].sum() == tq.load(whole)["w"].sum() == 15


def test_a_root_on_sftp(sftp):
    tq.configure(filesystems={"sftp": sftp.options})
    define(protocol="sftp", root=f"{sftp.url}/prod", **sftp.options)
    tq.save("lake://llama", STATE)
    assert tq.load(f"{sftp.url}/prod/llama")["w"].sum() == 15
    assert tq.fs.glob("lake://*") == ["lake://llama"]


def test_gc_aborts_the_uploads_under_the_root_only(s3):
    for key in ("prod/run/shard", "run/shard"):
        s3.client.create_multipart_upload(Bucket=s3.bucket, Key=key)
    define(protocol="s3", root=f"{s3.url}/prod/")
    result = run("gc", "lake://run", "--older-than", "0", "--delete")
    assert "shard" in result.stdout
    assert "prod" not in result.stdout
    assert s3.unfinished_uploads() == ["run/shard"]


def test_the_disk_tier_keeps_roots_apart(s3, tmp_path):
    tq.configure(cache={"disk_dir": tmp_path})
    for root, disk_hits in (("a", 0), ("b", 0), ("a", 1)):
        if not disk_hits:
            s3.put(f"{root}/file", root.encode())
        define(protocol="s3", root=f"{s3.bucket}/{root}")
        tq.flush_caches()
        assert (read("lake://file"), tq.stats("lake").disk_hits) == (root.encode(), disk_hits)


def test_a_pickled_file_keeps_its_root(tmp_path):
    write(tmp_path / "file", b"data")
    define(protocol="file", root=tmp_path)
    with tq.open_random_access("lake://file") as file:
        pickled = pickle.dumps(file)
    runtime.__init__()
    with pickle.loads(pickled) as file:
        assert file.read(0, 4) == b"data"


def test_a_web_folder_as_the_root(http_server):
    url = http_server.put("a.bin", b"data")
    define(protocol="http", root=url.removesuffix("a.bin"))
    assert read("lake://a.bin") == b"data"


def test_a_relative_root_starts_at_the_files_folder(config_file, tmp_path):
    config_file('[filesystems.lake]\nprotocol = "file"\nroot = "data"')
    tq.save("lake://a.npz", STATE)
    assert (tmp_path / "data" / "a.npz").is_file()
    assert str(tmp_path / "data") in run("config").output


def test_a_protocol_can_be_an_installed_plugin(tmp_path, monkeypatch):
    install_plugin(tmp_path, monkeypatch, "vault", WORKING_PLUGIN)
    define(protocol="vault")
    assert tq.fs.stat("lake://a").size == 7
    (row,) = (line for line in run("plugins").stdout.splitlines() if line.startswith("lake"))
    assert row.endswith("ready")


def test_a_protocol_can_be_another_configured_scheme():
    tq.register_filesystem("vault", changed(init=lambda context: {context.options["at"]: b"x"}))
    define("team", protocol="vault", root="/team", at="/team/prod/a")
    define(protocol="team", root="prod")
    assert read("lake://a") == b"x"
    assert not tq.fs.exists("lake://b")
    define("team", protocol="lake")
    with pytest.raises(tq.InvalidArgumentError, match="lake -> team -> lake"):
        read("lake://a")


def test_a_plugins_own_root_option_is_still_its_own():
    tq.register_filesystem("vault", changed(init=lambda it: {"a": it.options["root"].encode()}))
    define("vault", root="own")
    define(protocol="vault", plugin_root="passed on")
    assert (read("vault://a"), read("lake://a")) == (b"own", b"passed on")
    assert tq.open("lake://a", storage_options={"root": "given"}).read() == "given"


def test_so_is_that_of_an_fsspec_filesystem():
    class Own(MemoryFileSystem):
        def __init__(self, root, **options):
            super().__init__()
            self.pipe_file("/own-root", root.encode())

    tq.register_fsspec("own", Own)
    define(protocol="own", root="its own")
    assert read("lake://own-root") == b"its own"


def test_a_filesystem_that_may_hide_a_root_among_its_keywords_gets_it(monkeypatch, tmp_path):
    class Vague(DirFileSystem):
        def __init__(self, **options):
            super().__init__(options.get("root", str(tmp_path)), LocalFileSystem())

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "vague", Vague)
    (folder := tmp_path / "prod").mkdir()
    write(folder / "a", b"data")
    define(protocol="vague", root=str(folder))
    with pytest.warns(UserWarning, match=r'protocol = "fsspec\+vague".*plugin_root'):
        assert read("lake://a") == b"data"
    define("own", protocol="vague", plugin_root=str(folder))
    define("bound", protocol="fsspec+vague", root="vague://prod")
    define("dirs", protocol="dir", path=str(tmp_path), target_protocol="file", root="prod")
    assert read("own://a") == read("bound://a") == read("dirs://a") == b"data"


def test_a_plugins_own_glob_is_given_the_root():
    patterns = []
    matching = lambda fs, pattern: patterns.append(pattern) or ["top[1]/a"]  # noqa: E731
    tq.register_filesystem("vault", changed(base=vault(), get_matching_paths=matching))
    define(protocol="vault", root="top[1]")
    assert (tq.fs.glob("lake://*"), patterns) == (["lake://a"], [r"top\[1]/*"])


def test_faults_keep_the_root(s3):
    s3.put("prod/a", b"data")
    define(protocol="s3", root=f"{s3.bucket}/prod")
    tq.register_filesystem("lake", with_faults("lake", lambda call, proceed: proceed()))
    assert read("lake://a") == b"data"


@pytest.mark.parametrize("root", ["", 7, "gs://bucket", "ada:hunter2@host/data"])
def test_a_bad_root_is_refused(root, config_file):
    config_file(f"[filesystems.lake]\nprotocol = 'memory'\nroot = {root!r}")
    with pytest.raises(tq.InvalidArgumentError, match=r"filesystems\.lake\.root") as caught:
        tq.fs.exists("lake://a")
    assert "hunter2" not in str(caught.value) + run("config").output
