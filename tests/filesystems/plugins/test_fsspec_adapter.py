import io
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import urlsplit

import numpy as np
import pytest
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.ftp import FTPFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

import tensorquay as tq
from tests.support.reading import read, write
from tests.support.requirements import need_module
from tests.support.servers.ftp import run_ftp_server

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _nothing_lands_in_the_working_folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(working := tmp_path_factory.mktemp("working"))
    yield
    assert list(working.iterdir()) == []


@pytest.fixture
def ftp(tmp_path):
    with run_ftp_server(tmp_path) as url:
        yield url


def private_memory(kind=MemoryFileSystem):
    filesystem = kind(skip_instance_cache=True)
    filesystem.store, filesystem.pseudo_dirs = {}, [""]
    return filesystem


def wrap(inner):
    wrappers = need_module("fsspec.implementations.asyn_wrapper")
    return wrappers.AsyncFileSystemWrapper(inner, asynchronous=False)


@pytest.fixture(params=["memory", "local", "dir", "dir over memory", "asynchronous", "ftp"])
def folder(request, tmp_path):
    """The URL of an empty folder on a real fsspec filesystem."""
    if request.param == "ftp":
        return request.getfixturevalue("ftp") + "/folder"
    if request.param == "dir":
        tq.configure(filesystems={"dir": {"path": str(tmp_path), "target_protocol": "file"}})
        return "dir://folder"
    filesystems = {
        "memory": private_memory(),
        "local": LocalFileSystem,
        "dir over memory": DirFileSystem("/base", private_memory(), skip_instance_cache=True),
    }
    tq.register_fsspec("mine", filesystems.get(request.param) or wrap(LocalFileSystem()))
    return f"mine://{tmp_path}/folder"


def contents(folder):
    return {name: read(f"{folder}/{name}") for name in tq.fs.listdir(folder)}


def test_a_sharded_checkpoint_makes_the_round_trip_twice(folder):
    for shift in (0, 1):
        state = {name: np.full(300, ord(name) + shift, np.float32) for name in "abc"}
        tq.save(f"{folder}/model", state, max_shard_size=1500)
        np.testing.assert_equal(tq.load(f"{folder}/model"), state)
    tq.fs.rmtree(folder)
    assert not tq.fs.exists(folder)


def test_names_are_never_globs(folder):
    for name in ("w1", "w[1]", "w*"):
        write(f"{folder}/{name}", name.encode())
    tq.fs.copy(f"{folder}/w[1]", f"{folder}/copied")
    tq.fs.rename(f"{folder}/w*", f"{folder}/moved")
    tq.fs.remove(f"{folder}/w[1]")
    assert contents(folder) == {"w1": b"w1", "copied": b"w[1]", "moved": b"w*"}


def test_moving_a_file_onto_itself_keeps_it(folder):
    write(f"{folder}/file", b"abc")
    tq.fs.rename(f"{folder}/file", f"{folder}/file/")
    assert contents(folder) == {"file": b"abc"}


def test_an_exception_or_a_dropped_writer_publishes_nothing(folder):
    write(f"{folder}/file", b"old")
    with suppress(KeyError), tq.open(f"{folder}/file", "wb") as file:
        file.write(bytes(6 * MIB))
        file.flush()
        raise KeyError
    with pytest.warns(RuntimeWarning):
        tq.open(f"{folder}/file", "wb").write(b"new")
    assert contents(folder) == {"file": b"old"}


def test_an_upload_that_fails_midway_leaves_the_old_file(folder, monkeypatch):
    write(f"{folder}/file", b"old")

    def put_half(self, source, target, **options):
        self.pipe_file(target, b"ne")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(AbstractFileSystem, "put_file", put_half)
    monkeypatch.setattr(LocalFileSystem, "put_file", put_half)
    with pytest.raises(tq.ResourceExhaustedError):
        write(f"{folder}/file", b"new")
    assert contents(folder) == {"file": b"old"}


def test_what_fsspec_cannot_do_safely_is_refused(folder):
    for mode in ("xb", "ab"):
        with pytest.raises(tq.UnimplementedError):
            tq.open(f"{folder}/file", mode)


def test_a_file_replaced_between_reads_aborts(folder, data):
    write(f"{folder}/file", data)
    with tq.open_random_access(f"{folder}/file") as file:
        file.read(0, 1)
        write(f"{folder}/file", data[::-1])
        with pytest.raises(tq.AbortedError):
            file.read(3 * MIB, 1)
    assert read(f"{folder}/file", 0, 9) == data[::-1][:9]


def test_threads_do_not_share_a_cursor(folder, data):
    tq.configure(cache={"max_bytes": 0})
    write(f"{folder}/file", data[:50_000])
    offsets = range(0, 49_000, 4000)
    with ThreadPoolExecutor(6) as pool:
        parts = list(pool.map(lambda offset: read(f"{folder}/file", offset, 999), offsets))
    assert parts == [data[offset : offset + 999] for offset in offsets]


@pytest.mark.parametrize("how", ["wrapper", "wrapper by name", "wrapped wrapper", "alias", "dir"])
def test_a_protocol_never_becomes_the_name_of_a_folder(how, tmp_path, monkeypatch):
    if how == "alias":
        monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "mine", LocalFileSystem)
    elif how == "wrapper by name":
        need_module("fsspec.implementations.asyn_wrapper")
        tq.register_fsspec("mine", "asyncwrapper", target_protocol="file", target_options={})
    else:
        inner = {
            "wrapped wrapper": wrap(LocalFileSystem()),
            "dir": DirFileSystem("/", wrap(LocalFileSystem())),
        }
        tq.register_fsspec("mine", wrap(inner.get(how, LocalFileSystem())))
    write(f"mine://{tmp_path}/file", b"abc")
    assert (tmp_path / "file").read_bytes() == b"abc"


def test_a_subclass_with_a_new_protocol_gets_the_paths_of_its_base():
    renamed = type("Renamed", (MemoryFileSystem,), {"protocol": "renamed"})
    tq.register_fsspec("mine", filesystem := private_memory(renamed))
    write("mine://folder/file", b"abc")
    assert list(filesystem.store) == ["/folder/file"]


def test_a_filesystem_whose_paths_are_urls_keeps_them():
    class Web(Minimal):
        _strip_protocol = classmethod(lambda cls, path: path)

        def info(self, path, **options):
            return {"type": "file", "size": 0, "etag": path}

    tq.register_fsspec("mine", Web)
    assert tq.fs.stat("mine://host/file").version == "minimal://host/file"


def test_a_name_that_the_filesystem_would_cut_short_is_refused():
    cuts = classmethod(lambda cls, path: path.removeprefix("minimal://").partition("?")[0])
    tq.register_fsspec("mine", type("Cutting", (Minimal,), {"_strip_protocol": cuts}))
    with pytest.raises(tq.UnimplementedError, match="reach a name"):
        read("mine://a?b")


def test_deleting_a_tree_survives_a_reset():
    tq.register_fsspec("mine", filesystem := private_memory())
    write("mine://folder/file", b"abc")

    def reset_once(path):
        del filesystem.rm_file
        raise ConnectionResetError

    filesystem.rm_file = reset_once
    tq.fs.rmtree("mine://folder")
    assert (tq.fs.exists("mine://folder/file"), tq.stats().retries) == (False, 1)


def test_a_listing_does_not_fix_the_size_of_a_file_that_another_program_replaces(ftp, tmp_path):
    (tmp_path / "file").write_bytes(b"short")
    assert tq.fs.listdir(f"{ftp}/") == ["file"]
    (tmp_path / "file").write_bytes(b"much longer now")
    assert read(f"{ftp}/file") == b"much longer now"


def in_forked_child(function):
    (child := multiprocessing.get_context("fork").Process(target=function)).start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_does_not_use_the_connection_of_a_registered_instance(ftp, tmp_path):
    (tmp_path / "file").write_bytes(b"abc")
    filesystem = FTPFileSystem("127.0.0.1", urlsplit(ftp).port, "ada", "password")
    tq.register_fsspec("mine", filesystem)

    def check():
        filesystem.ftp = None
        assert read("mine:///file") == b"abc"

    in_forked_child(check)
    assert read("mine:///file") == b"abc"


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_keeps_the_files_of_a_memory_instance():
    tq.register_fsspec("mine", private_memory())
    write("mine://file", b"abc")
    in_forked_child(lambda: tq.fs.stat("mine://file"))


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_can_register_an_asynchronous_instance_of_its_parent():
    class Remote(AsyncFileSystem):
        async def _info(self, path, **options):
            return {"type": "file", "size": 3}

    filesystem = Remote()

    def check():
        tq.register_fsspec("mine", filesystem)
        assert tq.fs.stat("mine://file").size == 3

    in_forked_child(check)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (DirFileSystem, "_join"),
        (AbstractFileSystem, "_strip_protocol"),
        (AbstractFileSystem, "_parent"),
        (AbstractFileSystem, "_get_kwargs_from_urls"),
    ],
)
def test_a_private_name_that_fsspec_has_lost_is_an_error(owner, name, monkeypatch):
    options = {"path": "/base", "fs": private_memory()}
    monkeypatch.delattr(owner, name)
    with pytest.raises(tq.Error, match=name):
        write("dir://file", b"abc", **options)


def test_rmtree_follows_no_link(tmp_path):
    tq.register_fsspec("mine", LocalFileSystem)
    for name in ("kept", "tree"):
        (tmp_path / name).mkdir()
    (tmp_path / "kept/file").touch()
    for link in ("link", "tree/link"):
        (tmp_path / link).symlink_to(tmp_path / "kept")
    (tmp_path / "tree/dangling").symlink_to("nowhere")
    tq.fs.rmtree(f"mine://{tmp_path}/link")
    tq.fs.rmtree(f"mine://{tmp_path}/tree")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "kept"]


class Minimal(AbstractFileSystem):
    """What a short third-party filesystem has: `info`, and buffered files."""

    protocol, cachable = "minimal", False

    def __init__(self, content=b""):
        super().__init__()
        self.content, self.fetched, self.failure, self.etag = content, [], None, None

    def info(self, path, **options):
        if self.failure:
            raise self.failure
        return {"name": path, "type": "file", "size": len(self.content), "ETag": self.etag}

    def _open(self, path, mode="rb", **options):
        file = AbstractBufferedFile(self, path, mode, **options)
        file.cache.fetcher = self.fetch
        return file

    def fetch(self, start, end):
        self.fetched.append((start, end))
        return self.content[start:end]


def test_fsspec_reads_nothing_ahead_and_is_asked_for_no_empty_range(data):
    tq.register_fsspec("mine", filesystem := Minimal(data))
    assert read("mine://file", 0, 0) == b""
    assert read("mine://file", 3 * MIB, 1500) == data[3 * MIB :][:1500]
    assert read("mine://file", 0, 1500) == data[:1500]
    assert filesystem.fetched == [(3 * MIB, len(data)), (0, MIB)]


@pytest.mark.parametrize(("etag", "fetches"), [(None, 2), ("1", 1)])
def test_blocks_outlive_a_file_only_if_the_backend_names_its_content(etag, fetches):
    tq.register_fsspec("mine", filesystem := Minimal(b"abc"))
    filesystem.etag = etag
    assert read("mine://file") == read("mine://file") == b"abc"
    assert len(filesystem.fetched) == fetches


def test_a_backend_that_ignores_the_range_gives_an_error_and_no_bytes(data):
    tq.register_fsspec("mine", filesystem := Minimal(data))
    filesystem.fetch = lambda start, end: data
    with pytest.raises(tq.DataLossError):
        read("mine://file", MIB, 9)


@pytest.mark.parametrize(
    ("failure", "error"),
    [(PermissionError(), tq.PermissionDeniedError), (ConnectionError(), tq.UnavailableError)],
)
def test_a_denial_or_an_outage_is_never_does_not_exist(failure, error):
    tq.register_fsspec("mine", filesystem := Minimal())
    filesystem.failure = failure
    with pytest.raises(error):
        tq.fs.exists("mine://file")


def test_operations_that_a_class_only_inherits_are_not_declared():
    tq.register_fsspec("mine", Minimal)
    for operation in (tq.open_writable, tq.fs.remove, tq.fs.listdir, tq.fs.mkdir):
        with pytest.raises(tq.UnimplementedError, match="does not support"):
            operation("mine://file")


def test_installed_protocols_need_no_registration(tmp_path):
    (tmp_path / "blob").write_bytes(b"0123456789")
    references = {"folder/part": [str(tmp_path / "blob"), 2, 5]}
    assert read("reference://folder/part", 1, 3, fo=references, remote_protocol="file") == b"345"


def test_a_chained_url_is_read_only(tmp_path):
    (tmp_path / "file").write_bytes(b"abc")
    assert read(f"dir://file::file://{tmp_path}") == b"abc"
    assert tq.fs.listdir(f"dir://::file://{tmp_path}") == ["file"]
    assert read(f"simplecache://::file://{tmp_path}/file") == b"abc"
    for change in (tq.open_writable, tq.fs.remove):
        with pytest.raises(tq.UnimplementedError, match="chained"):
            change(f"dir://file::file://{tmp_path}")


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache"])
def test_a_cache_of_fsspec_serves_no_old_bytes(cache, tmp_path):
    options = {"cache_storage": str(tmp_path / "cache")}
    tq.register_fsspec("mine", cache, target_protocol="file", **options)
    for content in (b"old", b"new"):
        (tmp_path / "file").write_bytes(content)
        assert read(f"mine://{tmp_path}/file") == content
        assert read(f"{cache}://::file://{tmp_path}/file", **options) == content
    with pytest.raises(tq.UnimplementedError, match="decompresses"):
        read(f"mine://{tmp_path}/file", compression="gzip")


def test_an_unknown_scheme_is_told_the_nearest_one():
    with pytest.raises(tq.UnimplementedError, match="did you mean 'https'"):
        read("htps://127.0.0.1/file")


def test_a_protocol_whose_package_is_missing_says_what_to_install(monkeypatch):
    entry = {"class": "absent_package.FileSystem", "err": "Install absent-package"}
    monkeypatch.setitem(sys.modules["fsspec.registry"].known_implementations, "absent", entry)
    with pytest.raises(tq.FailedPreconditionError, match="Install absent-package"):
        read("absent://file")


def test_what_is_not_an_fsspec_filesystem_is_refused():
    with pytest.raises(tq.InvalidArgumentError, match="fsspec"):
        tq.register_fsspec("mine", io.BytesIO())


def test_without_their_packages_the_plugins_load_and_name_their_extras():
    program = """
import sys
sys.modules.update(dict.fromkeys(["aiohttp", "paramiko", "huggingface_hub"]))
import tensorquay as tq
for scheme in ("https", "hf", "sftp"):
    try:
        tq.fs.stat(scheme + "://127.0.0.1/a")
    except tq.FailedPreconditionError as error:
        print(error.payload["extra"])
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert output.stdout.split() == ["http", "hf", "sftp"], output.stderr
