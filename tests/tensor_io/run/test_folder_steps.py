"""`run.folder` and `run.snapshot` in one process."""

import json
import math
import os
import shutil
import signal
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.tensor_io._write import background
from tests.support import command
from tests.support.folder_steps import cache_home as cache_home
from tests.support.folder_steps import files, save, save_tensors, version_in, versions
from tests.support.mirrors import MANIFEST, manifest_of, put, tree
from tests.support.mirrors import quick as quick
from tests.support.saves import (
    INDEX,
    PATIENCE,
    Gate,
    files_under,
    flip_last_byte,
    hooked,
    rewrite,
    shards_in,
    state,
    version_of,
)
from tests.support.saves import root as root


def local_copies(cache_home):
    return list(cache_home.glob("*/*/staging/*"))


def test_a_step_holds_any_files_under_their_own_names(root, cache_home):
    run = tq.CheckpointManager(root)
    written = {"empty": b"", "a b/[1]*é%20?.bin": b"odd", "a b/c/.hidden": os.urandom(9 << 20)}
    with run.folder(np.int64(3), metrics={"loss": np.float32(0.5), "gap": math.inf}) as path:
        assert (type(path), os.listdir(path), run.steps()) == (str, [], [])
        put(path, written)
    assert (os.path.exists(path), local_copies(cache_home)) == (False, [])
    assert (run.steps(), run.latest_step()) == ([3], 3)
    assert run.metrics(3) == run.metrics() == {"loss": 0.5, "gap": math.inf}
    assert tree(run.snapshot(), manifests=True) == written == tree(f"{root}/step-00000003")
    assert tree(tq.snapshot(f"{root}/step-00000003")) == written


@pytest.mark.parametrize("scheme", ["memory", "azure", "sftp"])
def test_other_backends_keep_folder_steps_too(request, scheme):
    server = None if scheme == "memory" else request.getfixturevalue(scheme)
    if scheme == "sftp":
        tq.configure(filesystems={scheme: server.options})
    url = f"{server.url}/run" if server else "memory://run"
    run = tq.CheckpointManager(url, keep=1)
    for step, version in (1, 1), (2, 2), (2, 3):
        save(run, step, version)
    assert (versions(run), tq.fs.listdir(url)) == ({2: 3}, ["step-00000002"])


@pytest.mark.parametrize("background", [False, True])
def test_an_exception_in_the_block_publishes_nothing(tmp_path, cache_home, background):
    save(run := tq.CheckpointManager(tmp_path, keep=1), 1, 1)
    for step in 1, 2:
        with pytest.raises(TypeError), run.folder(step, background=background) as path:
            put(path, {**files(2), "last": None})
    run.wait()
    assert (versions(run), os.listdir(tmp_path)) == ({1: 1}, ["step-00000001"])
    assert local_copies(cache_home) == []


@pytest.mark.parametrize(
    ("url", "step", "metrics"), [("run", -1, None), ("run", 1, {"a": "b"}), ("http://x", 1, None)]
)
def test_bad_arguments_are_refused_before_the_block(url, step, metrics):
    with (
        pytest.raises((tq.InvalidArgumentError, tq.UnimplementedError)),
        tq.CheckpointManager(url).folder(step, metrics=metrics),
    ):
        pytest.fail("the block ran")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: (path / "empty").mkdir(), "no file was written"),
        (lambda path: (path / "link").symlink_to(path.parent), "'link' is a link to a folder"),
        (lambda path: (path / "link").symlink_to("gone"), "broken link"),
        (lambda path: os.mkfifo(path / "pipe"), "special file"),
        (lambda path: (path / "\udcff").touch(), "not valid Unicode"),
        (lambda path: (path / "..\\x").touch(), "could lead out"),
    ],
)
def test_what_a_step_cannot_hold_is_refused_and_the_old_step_stays(tmp_path, write, message):
    save(run := tq.CheckpointManager(tmp_path), 1, 1)
    with pytest.raises(tq.Error, match=message), run.folder(1) as path:
        write(Path(path))
    assert (versions(run), os.listdir(tmp_path)) == ({1: 1}, ["step-00000001"])


def test_a_copy_of_a_snapshot_becomes_a_step_and_is_cleaned_up(tmp_path, cache_home):
    save(run := tq.CheckpointManager(tmp_path), 1, 1)
    with run.folder(2) as path:
        shutil.copytree(run.snapshot(), path, dirs_exist_ok=True)
    assert (version_in(run.snapshot(2)), local_copies(cache_home)) == (1, [])


def test_retention_and_the_commands_take_both_kinds_alike(tmp_path):
    run = tq.CheckpointManager(tmp_path, keep=2, keep_every=4, best_metric="version")
    for step, version in enumerate([1, 5, 6, 7, 8, 9, 2], start=1):
        (save if step % 2 else save_tensors)(run, step, version)
    assert (versions(run), run.best_step()) == ({1: 1, 4: 7, 6: 9, 7: 2}, 1)
    assert len(tq.fs.listdir(tmp_path)) == 4
    listed = json.loads(command.run("steps", tmp_path, "--json").stdout)
    assert [it["metrics"]["version"] for it in listed] == [1, 7, 9, 2]
    assert listed[0]["size"] == sum(map(len, files(1).values()))
    assert all(it["saved"] for it in listed)
    verified = json.loads(command.run("verify", tmp_path, "--json").stdout)
    assert [it["status"] for it in verified] == ["ok"] * 4
    assert "Nothing to delete" in command.run("gc", tmp_path, "--older-than", "0").stdout


def test_files_that_the_user_adds_to_a_step_are_no_part_of_it_and_stay(tmp_path):
    save(run := tq.CheckpointManager(tmp_path, keep=1), 1, 1)
    put(tmp_path / "step-00000001", {"notes.txt": b"mine"})
    save(run, 1, 2)
    assert versions(run) == {1: 2}
    save(run, 2, 3)
    assert (run.steps(), tree(tmp_path / "step-00000001")) == ([2], {"notes.txt": b"mine"})


def test_another_tools_step_is_not_replaced(tmp_path):
    put(tmp_path, theirs := {f"step-00000001/{n}": it for n, it in files(1).items()})
    with pytest.raises(tq.FailedPreconditionError, match="remove it"):
        save(tq.CheckpointManager(tmp_path), 1, 2)
    assert tree(tmp_path, manifests=True) == theirs


def test_gc_and_verify_take_a_steps_files_as_they_are(tmp_path):
    shard = "model-0123456789abcdef-00001.safetensors"
    written = {shard: b"?", f"sub/{shard}": b"?", INDEX: b"?", "model.safetensors": b"?"}
    with (run := tq.CheckpointManager(tmp_path)).folder(1) as path:
        put(path, written)
    (leftover := tmp_path / "step-00000001" / ".a.0123456789abcdef.tq-tmp").touch()
    assert command.run("gc", tmp_path, "--older-than", "0", "--delete").exit_code == 0
    assert not leftover.exists()
    assert command.run("verify", tmp_path).exit_code == 0
    assert tree(run.snapshot()) == written


def test_load_takes_a_checkpoint_among_the_files_or_else_names_snapshot(tmp_path):
    run = tq.CheckpointManager(tmp_path)
    with run.folder(1) as path:
        tq.save(path, {"epoch": 3})
    with run.folder(2) as path:
        put(path, {"notes.txt": b"no tensors"})
    assert run.load(1) == {"epoch": 3}
    for fallback in False, True:
        with pytest.raises(tq.FailedPreconditionError, match=r"snapshot\(2\)"):
            run.load(fallback=fallback)


def test_a_tensor_steps_snapshot_is_verified_and_has_no_orphans(root):
    save_tensors(run := tq.CheckpointManager(root), 1, 1)
    save_tensors(run, 2, 2)
    put(f"{root}/step-00000001", {"model-0123456789abcdef-00001.safetensors": b"orphan"})
    assert (version_of(tq.load(path := run.snapshot(1))), len(tree(path))) == (1, 2)
    flip_last_byte(shard := shards_in(f"{root}/step-00000002")[0])
    with pytest.raises(tq.DataLossError, match="last good step is 1") as raised:
        run.snapshot()
    assert shard in str(raised.value)


def test_a_missing_step_is_not_found(tmp_path):
    run = tq.CheckpointManager(tmp_path)
    for ask in run.snapshot, run.metrics:
        with pytest.raises(tq.NotFoundError, match="no step has been saved"):
            ask()
    run.save(1, state(1))
    assert run.metrics(1) == {}
    for ask in run.snapshot, run.metrics:
        with pytest.raises(tq.NotFoundError, match=r"no step 2; the latest steps are \[1\]"):
            ask(2)


DAMAGE = {
    "flipped": lambda step: flip_last_byte(f"{step}/config.json"),
    "cut": lambda step: rewrite(f"{step}/rng/2.pkl", lambda content: content[:-1]),
    "missing": lambda step: tq.fs.remove(f"{step}/{INDEX}"),
    "manifest": lambda step: rewrite(f"{step}/{MANIFEST}", lambda content: content[:-9]),
}


@pytest.mark.parametrize(
    ("root", "damage"), [*(("local", it) for it in DAMAGE), ("s3", "flipped")], indirect=["root"]
)
def test_a_damaged_step_is_reported_as_load_reports_one(root, damage):
    run = tq.CheckpointManager(root)
    save(run, 1, 1)
    save(run, 2, 2)
    DAMAGE[damage](f"{root}/step-00000002")
    for read in [run.snapshot] + [run.load] * (damage != "flipped"):
        with pytest.raises(tq.DataLossError, match="step 2 is damaged") as raised:
            read()
        assert raised.value.payload["last_good_step"] == 1
    with pytest.warns(UserWarning, match="loading step 1 instead"):
        assert version_in(run.snapshot(fallback=True)) == 1
    verified = json.loads(command.run("verify", root, "--json").stdout)
    assert [it["status"] for it in verified] == ["ok", "damaged"]
    save(run, 2, 3)
    assert versions(run) == {1: 1, 2: 3}


@pytest.mark.parametrize("damage", ["cut", "missing"])
def test_a_damaged_step_is_neither_recent_nor_best(tmp_path, damage):
    run = tq.CheckpointManager(tmp_path, keep=2, best_metric="version")
    save(run, 1, 5)
    save(run, 2, 2)
    DAMAGE[damage](tmp_path / "step-00000002")
    save(run, 3, 4)
    assert (run.steps(), run.best_step()) == ([1, 2, 3], 3)
    save(run, 4, 6)
    assert sorted(os.listdir(tmp_path)) == ["step-00000003", "step-00000004"]


def test_a_snapshot_that_a_save_overtakes_is_never_a_mix(tmp_path):
    save(trainer := tq.CheckpointManager(tmp_path), 1, 1)
    pending = [lambda: save(trainer, 1, 2)]

    def overtake(call, proceed):
        if pending and str(call.path).endswith("config.json"):
            pending.pop()()
        return proceed()

    assert version_in(tq.CheckpointManager(hooked(tmp_path, overtake)).snapshot()) == 2


def test_the_best_step_is_found_while_it_is_saved_again(tmp_path):
    save(trainer := tq.CheckpointManager(tmp_path), 1, 1)
    pending = [lambda: save(trainer, 1, 2)]

    def overtake(call, proceed):
        if pending and call.operation == "get_children" and call.path.endswith("step-00000001"):
            pending.pop()()
        return proceed()

    run = tq.CheckpointManager(hooked(tmp_path, overtake), best_metric="version")
    assert (run.best_step(), pending) == (1, [])


def test_a_process_holds_its_last_three_snapshots_of_a_run(tmp_path):
    paths = []
    for step in range(1, 5):
        save(run := tq.CheckpointManager(tmp_path), step, step)
        paths.append(run.snapshot())
    command.run("cache", "clear")
    assert (os.path.exists(paths[0]), list(map(version_in, paths[1:]))) == (False, [2, 3, 4])


def test_old_snapshots_make_room_and_the_loss_of_the_previous_one_is_a_warning(tmp_path):
    def snapshot(step, mebibytes):
        with (run := tq.CheckpointManager(tmp_path)).folder(step) as path:
            put(path, {"weights": bytes([step]) * (mebibytes << 20)})
        return run.snapshot()

    tq.configure(cache={"disk_max_bytes": "3MiB", "disk_min_free": 0})
    paths = [snapshot(step, 1) for step in range(3)]
    assert list(map(os.path.exists, paths)) == [False, True, True]
    with pytest.warns(RuntimeWarning, match="previous snapshot was evicted"):
        assert tree(snapshot(3, 2)) == {"weights": b"\3" * (2 << 20)}


def test_only_a_limit_that_was_chosen_refuses_a_large_step(tmp_path, monkeypatch):
    save(run := tq.CheckpointManager(tmp_path), 1, 1)
    tq.configure(cache={"disk_max_bytes": "16KiB", "block_size": "4KiB"})
    with pytest.raises(tq.ResourceExhaustedError, match="disk_max_bytes"):
        run.snapshot()
    monkeypatch.setattr("tensorquay.config._settings.CacheSettings.disk_max_bytes", 16 << 10)
    save(other := tq.CheckpointManager(tmp_path / "other"), 1, 3)
    save(run, 2, 2)
    assert list(map(version_in, [run.snapshot(1), run.snapshot(2), other.snapshot()])) == [1, 2, 3]


def test_load_takes_the_options_of_tq_load(tmp_path):
    run = tq.CheckpointManager(tmp_path)
    run.save(1, {"model": {"module.w": np.ones(2), "extra": np.ones(1)}, "step": 1})
    template = {"w": np.zeros(2, np.float32)}
    with pytest.warns(UserWarning, match="extra"):
        loaded = run.load(like=template, subtree="model", rename={"module.": ""}, strict=False)
    assert (loaded["w"].tolist(), loaded["w"].dtype) == ([1, 1], np.float32)


class TestInTheBackground:
    def test_the_block_ends_before_the_upload_and_reads_wait_for_it(self, tmp_path, cache_home):
        run = tq.CheckpointManager(hooked(tmp_path, gate := Gate(suffix=INDEX)))
        save(run, 1, 1, background=True)
        assert gate.reached.wait(PATIENCE)
        assert run.steps() == []
        gate.release.set()
        assert (version_in(run.snapshot()), local_copies(cache_home)) == (1, [])

    @pytest.mark.parametrize("then", ["wait", "save", "folder", "background"])
    def test_a_failed_upload_reaches_the_loop_once(self, tmp_path, cache_home, then):
        gate = Gate(suffix=INDEX, error=tq.ResourceExhaustedError("the disk is full"))
        gate.release.set()
        save(run := tq.CheckpointManager(hooked(tmp_path, gate)), 1, 1, background=True)
        with pytest.raises(tq.ResourceExhaustedError, match="the disk is full"):
            {
                "wait": run.wait,
                "save": lambda: save_tensors(run, 2, 2),
                "folder": lambda: save(run, 2, 2),
                "background": lambda: save(run, 2, 2, background=True),
            }[then]()
        run.wait()
        assert versions(run) == ({} if then == "wait" else {2: 2})
        assert (tq.fs.exists(tmp_path / "step-00000001"), local_copies(cache_home)) == (False, [])

    @pytest.mark.parametrize("change", ["deleted", "rewritten"])
    def test_a_linked_file_may_be_deleted_but_not_rewritten(self, tmp_path, change):
        (original := tmp_path / "weights").write_bytes(b"first")
        run = tq.CheckpointManager(hooked(tmp_path / "run", gate := Gate(suffix=MANIFEST)))
        with run._folder(1, None, True, within=str(tmp_path)) as path:
            os.link(original, f"{path}/weights")
        assert gate.reached.wait(PATIENCE)
        original.unlink() if change == "deleted" else original.write_bytes(b"the second")
        gate.release.set()
        if change == "rewritten":
            with pytest.raises(tq.AbortedError, match="changed or deleted after the block"):
                run.wait()
            assert files_under(tmp_path / "run") == []
        else:
            assert tree(run.snapshot()) == {"weights": b"first"}
            assert os.listdir(tmp_path) == ["run"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_next_folder_removes_what_a_kill_has_left_but_none_in_use(tmp_path, cache_home):
    run = tq.CheckpointManager(tmp_path)
    if (child := os.fork()) == 0:
        try:
            with run.folder(1) as path:
                put(path, files(1))
                os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    os.waitpid(child, 0)
    (left,) = local_copies(cache_home)
    with run.folder(2) as path:
        put(path, files(2))
        save(run, 1, 1)
    assert (left.exists(), version_in(run.snapshot(2))) == (False, 2)


def test_without_a_cache_folder_steps_go_through_the_temporary_one(tmp_path, monkeypatch):
    def place():
        with (run := tq.CheckpointManager(tmp_path / "run")).folder(1) as path:
            put(path, files(1))
        return Path(os.path.commonpath([path, run.snapshot()]))

    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    assert place().is_relative_to(tmp_path / "temporary")
    tq.configure(cache={"disk_dir": str(tmp_path / "big")})
    assert place().is_relative_to(tmp_path / "big")


def test_a_second_writer_of_a_step_stops_the_first(tmp_path):
    pending = [lambda: save(tq.CheckpointManager(tmp_path), 1, 2)]

    def overtake(call, proceed):
        result = proceed()
        if pending and call.operation == "writable_file.close" and call.path.endswith("latest"):
            pending.pop()()
        return result

    with pytest.raises(tq.AbortedError, match="another writer"):
        save(tq.CheckpointManager(hooked(tmp_path, overtake)), 1, 1)
    assert versions(tq.CheckpointManager(tmp_path)) == {1: 2}


def test_without_a_coordinator_only_rank_0_may_save(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="no coordinator="):  # Nothing tells which rank this is.
        save(run := tq.CheckpointManager(tmp_path), 1, 1)
    monkeypatch.setenv("RANK", "0")
    save(run, 1, 2)
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(tq.InvalidArgumentError, match="no coordinator="):
        save(run, 1, 3)
    assert versions(run) == {1: 2}


class TestAWriterThatOutlivesTheBlock:
    @pytest.mark.parametrize("name", ["config.json", "late.bin"])
    def test_a_file_that_it_writes_during_the_upload_stops_the_commit(self, tmp_path, name):
        def write_late(call, proceed):
            if call.operation == "writable_file.close" and call.path.endswith("latest"):
                Path(path, name).write_bytes(b"late")
            return proceed()

        save(run := tq.CheckpointManager(tmp_path), 1, 1)
        with (
            pytest.raises(tq.AbortedError, match=f"'{name}' was written"),
            tq.CheckpointManager(hooked(tmp_path, write_late), keep=1).folder(2) as path,
        ):
            put(path, files(2))
        assert versions(run) == {1: 1}

    def test_an_open_file_of_ours_stops_it_too(self, tmp_path):
        run = tq.CheckpointManager(tmp_path)
        with pytest.raises(tq.AbortedError, match="close every file"), run.folder(1) as path:
            file = tq.open(f"{path}/weights", "wb")
        file.abort()
        assert run.steps() == []

    @pytest.mark.parametrize("error", [None, tq.ResourceExhaustedError("the disk is full")])
    def test_a_background_save_of_ours_is_waited_for(self, tmp_path, monkeypatch, error):
        gate, wait = Gate(error=error), background._Save.exception
        monkeypatch.setattr(
            background._Save, "exception", lambda it: gate.release.set() or wait(it)
        )
        run = tq.CheckpointManager(tmp_path)
        with pytest.raises(type(error)) if error else nullcontext(), run.folder(1) as path:
            put(path, {"notes.txt": b"first"})
            tq.save_async(hooked(path, gate), state(1))
        assert run.steps() == [] if error else version_of(run.load()) == 1


def test_the_golden_run_is_read_and_is_what_is_written_today(tmp_path):
    golden = Path(__file__).parents[2] / "golden" / "folder-steps-v1"
    run = tq.CheckpointManager(shutil.copytree(golden, tmp_path / "run"))
    # Step 3 was killed as it was saved again, and step 4 as it was saved for the first time.
    assert versions(run) == {1: 1, 2: 2, 3: 3}
    save(run, 5, 2)
    old, new = (manifest_of(tmp_path / "run" / f"step-0000000{n}") for n in (2, 5))
    for document in old, new:
        del document["attempt"], document["place"], document["checksum"]
        for entry in document["files"].values():
            del entry["stamp"]
    assert old == new
