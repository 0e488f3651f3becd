"""Every built-in backend passes the suite, and skips only what it does not declare.

`pytest -rP` shows the counts of each backend, with its skips by reason.
"""

import io
import os
import tarfile
import zipfile
from collections import Counter

import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import tensorquay as tq
from tensorquay.testing import ConformanceTests, Storage, check_conformance
from tests.support.requirements import need_module
from tests.support.servers.ftp import run_ftp_server

pytestmark = pytest.mark.timeout(600)  # One test runs every case, on a machine that may be busy.

UPLOADS = {"get_unfinished_uploads"}
OBJECT_STORE = {"new_appendable_file", "real_directories", "atomic_rename"}
GENERIC = {*OBJECT_STORE, *UPLOADS, "exclusive_create", "durable_versions", "readv"}
READ_ONLY = {
    *("new_writable_file", "new_appendable_file", "copy_file", "rename_file", "atomic_rename"),
    *("create_dir", "recursively_create_dir", "real_directories"),
    *("delete_file", "delete_dir", "delete_recursively", "exclusive_create", *UPLOADS),
}


def assert_conforms(storage, *, lacking):
    """One test runs every case, because each test starts its clients anew."""
    results = list(check_conformance(storage))
    failures = [f"{r.name}: {r.reason}" for r in results if r.outcome == "failed"]
    assert not failures, "\n".join(failures)
    skips = Counter(r.reason for r in results if r.outcome == "skipped")
    print(f"{len(results) - skips.total()} passed, {skips.total()} skipped:", dict(skips))
    assert {reason.split()[-1] for reason in skips} == lacking


class TestLocalFiles(ConformanceTests):
    @pytest.fixture
    def storage(self, tmp_path):
        yield tmp_path
        assert os.listdir(tmp_path) == []


def test_memory_conforms():
    lacking = {"real_directories", "durable_versions", *UPLOADS}
    assert_conforms("memory://conformance", lacking=lacking)


@pytest.mark.parametrize("filesystem", [LocalFileSystem, MemoryFileSystem])
def test_the_generic_adapter_conforms(filesystem, tmp_path):
    tq.register_fsspec("generic", type("Subclass", (filesystem,), {}))
    assert_conforms(f"generic://{tmp_path}", lacking=GENERIC)


def test_ftp_on_the_generic_adapter_conforms(tmp_path):
    with run_ftp_server(tmp_path) as url:
        assert_conforms(url, lacking=GENERIC)


@pytest.mark.long
@pytest.mark.parametrize(("package", "fixture"), [("s3fs", "s3"), ("adlfs", "azure")])
def test_fsspecs_own_stores_conform_on_the_generic_adapter(package, fixture, request):
    need_module(package)
    store = request.getfixturevalue(fixture)
    assert_conforms(Storage(f"fsspec+{store.url}", storage_options=store.options), lacking=GENERIC)
    assert store.keys() == []


def write_zip(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)


def write_tar(path, files):
    with tarfile.open(path, "w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


@pytest.mark.parametrize(("scheme", "write"), [("zip", write_zip), ("tar", write_tar)])
def test_archives_conform(scheme, write, tmp_path):
    archive, files = tmp_path / "archive", {}

    def seed(name, data):
        case = name.split("/")[:2]
        for finished in [other for other in files if other.split("/")[:2] != case]:
            del files[finished]
        files[name] = data
        write(tmp_path / "next", files)
        os.replace(tmp_path / "next", archive)

    write(archive, files)
    assert_conforms(
        Storage(f"{scheme}://::file://{archive}", seed=seed),
        lacking={"durable_versions", *READ_ONLY},
    )


@pytest.mark.parametrize("engine", [None, "obstore"])
def test_s3_conforms(s3, engine):
    options = s3.options
    if engine:
        need_module(engine)
        options = {**options, "engine": engine}
    assert_conforms(Storage(s3.url, storage_options=options), lacking=OBJECT_STORE)
    assert (s3.keys(), s3.unfinished_uploads()) == ([], [])


def test_azure_conforms(azure):
    storage = Storage(azure.url, storage_options=azure.options)
    assert_conforms(storage, lacking=OBJECT_STORE | UPLOADS)


def test_gcs_conforms(gcs):
    assert_conforms(Storage(gcs.url, storage_options=gcs.options), lacking=OBJECT_STORE)


def test_sftp_conforms(sftp):
    assert_conforms(
        Storage(sftp.url, storage_options=sftp.options), lacking={"durable_versions", *UPLOADS}
    )


def test_http_conforms(http_server):
    storage = Storage(http_server.url, storage_options=http_server.options, seed=http_server.root)
    assert_conforms(storage, lacking=READ_ONLY | {"get_children", "get_matching_paths"})


def test_the_hub_conforms(hub):
    assert_conforms(Storage(hub.url, storage_options=hub.options, seed=hub.root), lacking=READ_ONLY)
