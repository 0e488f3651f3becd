"""Runs with folder steps as the source and the target of `sync` and `cp`."""

import shutil
from pathlib import Path

import pytest

import tensorquay as tq
from tests.support import command
from tests.support.folder_steps import cache_home as cache_home
from tests.support.folder_steps import files, save, save_tensors, versions
from tests.support.mirrors import manifest_of, put
from tests.support.mirrors import quick as quick
from tests.support.saves import root as root
from tests.support.saves import version_of

GOLDEN = Path(__file__).parents[2] / "golden" / "folder-steps-v1"


def is_verified(url):
    return command.run("verify", url).exit_code == 0


def test_a_sync_takes_the_steps_and_leaves_unfinished_ones_out(root):
    tq.sync(GOLDEN, url := f"{root}/mirror")
    assert versions(tq.CheckpointManager(url)) == {1: 1, 2: 2, 3: 3}
    assert sorted(tq.fs.listdir(url))[:3] == ["step-00000001", "step-00000002", "step-00000003.old"]
    assert (tq.sync(GOLDEN, url).copied, is_verified(url)) == ([], True)


def test_a_copy_takes_the_steps_and_reports_unfinished_ones(tmp_path):
    result = command.run("cp", "-r", GOLDEN, url := tmp_path / "copy")
    assert (result.exit_code, result.stderr.count("this step is unfinished")) == (2, 2)
    assert versions(tq.CheckpointManager(url)) == {1: 1, 2: 2, 3: 3}


def test_a_save_into_a_mirror_on_a_store_is_listed_in_its_manifest(s3, tmp_path):
    save(tq.CheckpointManager(tmp_path), 1, 1)
    tq.sync(tmp_path, s3.url)
    save(tq.CheckpointManager(s3.url, keep=1), 2, 2)
    assert set(manifest_of(s3.url)["files"]) == {f"step-00000002/{name}" for name in files(2)}


def test_training_goes_on_in_a_mirror_and_keeps_it_true(tmp_path, tmp_path_factory):
    tq.sync(GOLDEN, root := tmp_path)
    run = tq.CheckpointManager(root, keep=2)
    for step, kind in (3, save), (4, save), (4, save_tensors), (5, save):
        kind(run, step, step)
        assert is_verified(root)
    tq.sync(root, copy := tmp_path_factory.mktemp("copy"))
    assert versions(run) == versions(tq.CheckpointManager(copy)) == {4: 4, 5: 5}


@pytest.mark.parametrize("delete", [False, True])
def test_a_mirror_follows_a_step_that_is_saved_again(tmp_path, delete):
    run = tq.CheckpointManager(tmp_path / "run")
    for version in 1, 2:
        save(run, 1, version)
        tq.sync(tmp_path / "run", tmp_path / "mirror", delete=delete)
        assert versions(tq.CheckpointManager(tmp_path / "mirror")) == {1: version}


def test_a_sync_into_a_run_leaves_its_own_steps_as_they_are(tmp_path):
    save(tq.CheckpointManager(tmp_path / "other"), 9, 9)
    url = shutil.copytree(GOLDEN, tmp_path / "run")
    for _ in range(2):
        tq.sync(tmp_path / "other", url)
        assert versions(tq.CheckpointManager(url)) == {1: 1, 2: 2, 3: 3, 9: 9}
    tq.sync(tmp_path / "other", url, delete=True)
    assert sorted(path.name for path in url.iterdir())[:-1] == ["step-00000009"]


@pytest.mark.parametrize("then", ["sync", save, save_tensors])
def test_a_part_of_a_step_is_no_step_though_it_has_an_index(tmp_path, then):
    save(run := tq.CheckpointManager(tmp_path / "run"), 1, 1)
    tq.sync(tmp_path / "run", url := tmp_path / "mirror", exclude="*.pkl")
    assert command.run("gc", url, "--older-than", "0", "--delete").exit_code == 0
    mirror = tq.CheckpointManager(url)
    assert (mirror.steps(), is_verified(url)) == ([], True)
    assert version_of(tq.load(url / "step-00000001")) == 1
    tq.sync(url, tmp_path / "run")
    assert versions(run) == {1: 1}
    tq.sync(tmp_path / "run", url) if then == "sync" else then(mirror, 1, 1)
    assert versions(mirror) == {1: 1}


@pytest.mark.parametrize("slash", ["", "/"])
def test_a_sync_of_other_files_into_a_step_is_refused(tmp_path, slash):
    save(run := tq.CheckpointManager(tmp_path / "run"), 1, 1)
    put(tmp_path / "more", {"step-00000001/notes.txt": b"mine"})
    for below in "", "/step-00000001":
        with pytest.raises(tq.FailedPreconditionError, match="would be none after the sync"):
            tq.sync(f"{tmp_path}/more{below}", f"{tmp_path}/run{below}{slash}")
    assert versions(run) == {1: 1}


def test_a_mirror_on_a_web_server_gives_its_folder_steps(http_server, tmp_path):
    tq.sync(GOLDEN, http_server.root / "run")
    tq.sync(f"{http_server.url}/run", tmp_path)
    assert versions(tq.CheckpointManager(tmp_path)) == {1: 1, 2: 2, 3: 3}
