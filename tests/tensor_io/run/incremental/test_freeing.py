"""Which shared files retention and `gc` delete, when nothing fails."""

import json
import shutil

import pytest

import tensorquay as tq
from tests.support import command
from tests.tensor_io.run.incremental.model import SHARED, Model, changed, tensor

pytestmark = pytest.mark.filterwarnings("ignore:.* is saved")


def test_a_step_that_is_given_a_lower_number_keeps_its_files(tmp_path):
    run = (model := Model(tmp_path)).manager(keep=1, keep_every=10)
    for step in (10, 11, 12):
        model.save(run, step, {"a": tensor(step)})
    shutil.rmtree(model.folder(10))
    shutil.move(model.folder(12), model.folder(10))
    model.save(run, 13, {"a": tensor(13)})
    assert run.load(10)["a"].tolist() == tensor(12).tolist()


def test_no_step_builds_on_the_files_of_a_higher_one(tmp_path):
    (model := Model(tmp_path)).save(model.manager(), 9, {"a": tensor(0)})
    shutil.move(model.folder(9), model.folder(1))
    model.save(model.manager(), 2, {"a": tensor(0)})
    assert [name[:8] for name in model.files_of(model.folder(2))] == ["00000002"]


@pytest.mark.parametrize("kind", ["incremental", "plain", "folder"])
def test_replacing_a_step_frees_its_files_without_retention_too(tmp_path, kind):
    (model := Model(tmp_path)).save(model.manager(), 1, {"a": tensor(0)})
    run = model.manager(incremental=kind == "incremental")
    if kind == "folder":
        with run.folder(1) as path:
            tq.save(f"{path}/model.safetensors", {"a": tensor(1)})
    else:
        run.save(1, {"a": tensor(1)})
    assert model.shared() == model.named()


def test_gc_lists_before_it_deletes_and_leaves_what_is_recent_or_not_ours(tmp_path):
    run = (model := Model(tmp_path / "run")).manager()
    for step in (1, 2):
        model.save(run, step, {"a": tensor(step)})
    (unneeded,) = model.files_of(model.folder(1))
    shutil.rmtree(model.folder(1))
    (tmp_path / "run" / SHARED / "notes.txt").write_text("mine")
    before = model.shared()
    report = json.loads(command.run("gc", tmp_path, "--older-than", "0", "--json").stdout)
    assert [(it["kind"], it["url"].rpartition("/")[2]) for it in report["garbage"]] == [
        ("shared", unneeded)
    ]
    assert "Left 1 item" in model.gc("1h").stdout
    assert model.shared() == before
    model.gc()
    assert model.shared() == before - {unneeded}


@pytest.mark.parametrize("place", ["run/tensorquay-shared", "run/tensorquay-shared/", ".", "link"])
def test_gc_finds_the_steps_however_the_shared_folder_is_named(tmp_path, monkeypatch, place):
    run = (model := Model(tmp_path / "run")).manager()
    for step in (1, 2):
        model.save(run, step, changed({"a": tensor(0)}, step, a=3))
    (tmp_path / "link").symlink_to(tmp_path / "run" / SHARED)
    monkeypatch.chdir(tmp_path / "run" / SHARED if place == "." else tmp_path)
    assert command.run("gc", place, "--older-than", "0", "--delete").exit_code == 0
    assert model.check() == [1, 2]


def test_a_run_that_borrows_anothers_shared_folder_neither_adds_to_it_nor_frees_it(tmp_path):
    run = (model := Model(tmp_path / "run")).manager()
    for step in (1, 2):
        model.save(run, step, {"a": tensor(step)})
    shutil.copytree(model.folder(1), (fork := Model(tmp_path / "fork")).folder(1))
    (tmp_path / "fork" / SHARED).symlink_to(tmp_path / "run" / SHARED)
    with pytest.raises(tq.FailedPreconditionError, match="symbolic link"):
        fork.save(fork.manager(keep=1), 2, {"a": tensor(1)})
    fork.save(fork.manager(keep=1, incremental=False), 2, {"a": tensor(1)})
    command.run("gc", tmp_path / "fork" / SHARED, "--older-than", "0", "--delete")
    assert model.check() == [1, 2]


@pytest.mark.filterwarnings("error")
def test_a_run_may_start_from_a_link_to_anothers_step(tmp_path):
    (model := Model(tmp_path / "run")).save(model.manager(), 1, {"a": tensor(1)})
    (tmp_path / "fork").mkdir()
    (tmp_path / "fork/step-00000001").symlink_to(model.folder(1))
    run = (fork := Model(tmp_path / "fork")).manager(keep=1)
    run.save(2, run.load())
    assert model.check() == [1]
    shutil.rmtree(model.url)
    assert (run.load(2)["a"].tolist(), fork.shared()) == (tensor(1).tolist(), fork.named())


def test_gc_removes_the_copy_of_a_step_that_was_replaced_and_then_its_files(tmp_path):
    run = (model := Model(tmp_path / "run")).manager()
    model.save(run, 1, {"a": tensor(1)})
    shutil.copytree(tmp_path / "run", tmp_path / "before")
    model.save(run, 1, {"a": tensor(2)})
    shutil.move(tmp_path / "before/step-00000001", f"{model.folder(1)}.old")
    shutil.copytree(tmp_path / "before", tmp_path / "run", dirs_exist_ok=True)
    model.check_tidy_after_gc()
    assert (model.check(), len(model.shared())) == ([1], 1)


def test_a_save_in_a_long_run_lists_only_its_own_files_and_the_notes(s3_relay, monkeypatch):
    monkeypatch.setattr("tensorquay.tensor_io._run.incremental.notes.PAGE", 4)
    run, shared = (model := Model(f"{s3_relay.url}/run")).manager(), f"run/{SHARED}/"
    for step in range(8):
        model.save(run, step, {"frozen": tensor(0), "tuned": tensor(step + 1)})
    frozen = min(model.shared())

    def saved(step):
        """The steps whose files the new one names."""
        s3_relay.reset()
        model.save(run, step, {"frozen": tensor(0), "tuned": tensor(step + 1)})
        assert shared not in [request.query.get("prefix") for request in s3_relay.requests]
        index = json.loads(s3_relay.get(f"run/step-{step:08}/tensorquay.index.json"))
        return [int(name[:8]) for name, *_ in index["metadata"]["tensorquay.shared"]]

    assert saved(8) == [0, 8]
    assert s3_relay.body_bytes < 10_000  # Nothing was read back to be verified.
    s3_relay.put(f"{shared}note-{'0' * 16}.condemned", json.dumps([frozen]).encode())
    assert saved(9) == [9, 9]
    assert model.check() == list(range(10))
