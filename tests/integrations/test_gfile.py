import errno
import json
import os
import subprocess
import uuid

import pytest

import tensorquay as tq
from tensorquay.integrations import gfile
from tests.support import gfile_cases
from tests.support.requirements import tensorflow_python
from tests.support.watched import Watched, read, write


def test_it_agrees_with_tensorflow_except_where_documented(tmp_path, monkeypatch):
    # One test, because each test process would import TensorFlow again.
    command = [tensorflow_python(), "-P", gfile_cases.__file__, tmp_path / "tensorflow"]
    theirs = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert theirs.pop("names") == gfile.__all__
    monkeypatch.chdir(tmp_path)
    ours = {case: gfile_cases.run(gfile, case, f"{tmp_path}/{n}") for n, case in enumerate(theirs)}
    assert len(ours) > 100
    assert ours == theirs | gfile_cases.DIFFERENT
    assert [case for case in gfile_cases.DIFFERENT if ours[case] == theirs[case]] == []


@pytest.fixture(params=["memory", "s3"])
def remote(request):
    if request.param == "s3":
        return request.getfixturevalue("s3").url
    return f"memory://{uuid.uuid4().hex}"


def test_a_checkpoint_folder_is_written_renamed_and_found_on_any_scheme(remote, tmp_path):
    gfile.makedirs(gfile.join(remote, "tmp", "sub"))
    for name in ("index", "sub/data"):
        with gfile.GFile(gfile.join(remote, "tmp", name), "w") as file:
            file.write(name)
    gfile.rename(f"{remote}/tmp", f"{remote}/step-1/")
    assert list(gfile.walk(remote)) == [
        (remote, ["step-1"], []),
        (f"{remote}/step-1", ["sub"], ["index"]),
        (f"{remote}/step-1/sub", [], ["data"]),
    ]
    assert gfile.glob(f"{remote}/step-*/i*") == [f"{remote}/step-1/index"]
    gfile.rename(f"{remote}/step-1", tmp_path / "local")
    assert gfile.GFile(tmp_path / "local/sub/data").read() == "sub/data"
    assert gfile.listdir(remote) == []


@pytest.mark.parametrize(
    ("target", "error"),
    [("a/inside", tq.InvalidArgumentError), ("b", tq.FailedPreconditionError)],
)
def test_a_folder_is_not_moved_into_itself_or_mixed_with_another(remote, target, error):
    for name in "ab":
        write(f"{remote}/{name}/file", name.encode())
    with pytest.raises(error):
        gfile.rename(f"{remote}/a", f"{remote}/{target}", overwrite=True)
    assert [read(url) for url in tq.fs.glob(f"{remote}/**/file")] == [b"a", b"b"]


def test_a_folder_moves_between_disks(tmp_path, monkeypatch):
    def across_disks(source, target):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    (tmp_path / "old/empty").mkdir(parents=True)
    write(tmp_path / "old/file", b"data")
    monkeypatch.setattr(os, "rename", across_disks)
    gfile.rename(tmp_path / "old", tmp_path / "new")
    assert (os.listdir(tmp_path), gfile.listdir(tmp_path / "new")) == (["new"], ["empty", "file"])


@pytest.mark.parametrize("failure", [tq.UnavailableError, tq.FailedPreconditionError])
def test_an_outage_or_a_refusal_is_not_taken_for_absence(failure):
    watched = Watched()
    tq.configure(io={"retries": 0})
    for operation in ("stat", "get_children"):
        watched.fail(operation, failure("not now"))
    for question in (gfile.exists, gfile.isdir, gfile.listdir, lambda url: list(gfile.walk(url))):
        with pytest.raises(failure):
            question(watched.url)
