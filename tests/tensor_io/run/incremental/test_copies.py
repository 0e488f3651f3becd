"""Copies of one incremental step, which stand alone, and of whole runs, which stay incremental."""

import json
import math
import os
import pickle
import shutil
import tarfile

import numpy as np
import pytest
from safetensors.numpy import load_file

import tensorquay as tq
from tensorquay.integrations import gfile
from tests.support import command
from tests.support.folder_steps import cache_home as cache_home
from tests.support.mirrors import bodies_moved, get, manifest_of, put, tree
from tests.support.mirrors import quick as quick
from tests.support.saves import INDEX, flip_last_byte, hooked
from tests.support.saves import root as root
from tests.tensor_io.ranks.threads import outcomes

SHARED, STEP_INDEX = "tensorquay-shared", "tensorquay.index.json"
NOTES = {f"{SHARED}/note-{'0' * 16}.claim": b"[]", f"{SHARED}/note-{'1' * 16}.condemned": b"[]"}


def state(number):
    """From step to step, `frozen` is referred to, `sparse` is patched and `dense` is stored."""
    frozen = np.random.default_rng(0).random((70, 33), np.float32)
    sparse = np.random.default_rng(1).integers(0, 1 << 15, 20_001, np.uint16)
    sparse[: number * 500 : 500] = 7
    dense = np.random.default_rng(number).random(300)
    odd = {"flags": np.ones(3, bool), "empty": np.zeros((0, 2)), "scalar": np.array(number)}
    return {"model": {"frozen": frozen, "tied": frozen, "sparse": sparse}, "dense": dense} | odd


def train(url, steps=(1, 2, 3), **options):
    run = tq.CheckpointManager(url, incremental=True, checksum_chunk="4KiB", **options)
    for number in steps:
        run.save(number, state(number), metrics={"loss": number}, metadata={"by": "me"})
    return run


def step(url, number=3):
    return f"{url}/step-{number:08}"


def succeeds(*arguments):
    result = command.run(*arguments)
    assert result.exit_code == 0, result.stderr + result.stdout
    return result.stdout


def assert_is(url, number=3):
    np.testing.assert_equal(tq.load(url, verify=True), state(number))


def assert_stands_alone(url, number=3):
    assert_is(url, number)
    assert STEP_INDEX not in tq.fs.listdir(url)
    assert json.loads(get(f"{url}/{INDEX}"))["metadata"]["tensorquay.version"] == "1"
    with tq.open_checkpoint(url) as copy:
        assert copy.metadata["by"] == "me"
    succeeds("verify", url)


def assert_is_incremental(url, steps=(1, 2, 3)):
    assert tq.CheckpointManager(url).steps() == list(steps)
    for number in steps:
        assert_is(step(url, number), number)
        assert tq.fs.listdir(step(url, number)) == [STEP_INDEX]
    assert not NOTES.keys() & tree(url).keys()
    succeeds("verify", url)


def fsspec_of():
    return pytest.importorskip("tensorquay.integrations.fsspec").FileSystem()


MOVES = {
    "mv": lambda source, target: succeeds("mv", source, target),
    "gfile": gfile.rename,
    "fsspec mv": lambda source, target: fsspec_of().mv(source, target, recursive=True),
}
COPIES = {
    "cp": lambda source, target: succeeds("cp", "-r", source, target),
    "sync": tq.sync,
    "fsspec copy": lambda source, target: fsspec_of().copy(source, target, recursive=True),
    **MOVES,
}


@pytest.mark.parametrize("how", COPIES)
def test_the_copy_of_a_step_stands_alone(how, tmp_path):
    train(run := tmp_path / "run")
    put(step(run), mine := {"config.json": b"{}", "logs/a.txt": b"a"})
    COPIES[how](step(run), copy := step(put(tmp_path / "other", {"note": b""})))
    assert os.path.exists(step(run)) == (how not in MOVES)
    assert_is(step(run, 2), 2)
    shutil.rmtree(run)
    assert_stands_alone(copy)
    assert mine.items() <= tree(copy).items()
    assert tq.CheckpointManager(tmp_path / "other").metrics(3) == {"loss": 3}
    (shard,) = tq.fs.glob(f"{copy}/*.safetensors")
    np.testing.assert_equal(load_file(shard)["model/sparse"], state(3)["model"]["sparse"])
    model = tq.load(copy)["model"]
    assert model["tied"] is model["frozen"]


@pytest.mark.parametrize("how", ["cp", "sync", "mv"])
def test_a_step_is_copied_from_a_store_and_within_it(how, s3, tmp_path):
    train(run := f"{s3.url}/run")
    for number, target in (2, f"{s3.url}/copy"), (3, f"{tmp_path}/copy"):
        COPIES[how](step(run, number), target)
        assert_stands_alone(target, number)


@pytest.mark.parametrize("how", COPIES)
def test_the_copy_of_a_run_stays_incremental_and_has_no_claims(how, tmp_path):
    train(run := tmp_path / "above" / "run")
    put(run, NOTES)
    sent = []

    def note(call, proceed):
        if call.operation == "writable_file.close" and not call.path.endswith("manifest.json"):
            sent.append(call.path.endswith(STEP_INDEX))
        return proceed()

    COPIES[how](str(run.parent), hooked(tmp_path / "copy", note))
    assert_is_incremental(tmp_path / "copy" / "run")
    assert (sent, sent.count(True)) == (sorted(sent), 3)
    assert run.exists() == (how not in MOVES)


@pytest.mark.parametrize("verb", [("cp", "-r"), ("mv",)])
def test_steps_and_the_shared_folder_named_one_by_one_stay_incremental(verb, tmp_path):
    train(run := tmp_path / "run")
    (copy := tmp_path / "copy").mkdir()
    succeeds(*verb, *sorted(run.iterdir(), reverse=True), copy)
    assert_is_incremental(copy)


def test_a_move_within_the_run_or_back_into_it_only_moves_the_index(root):
    train(run := f"{root}/run")
    succeeds("mv", step(run), f"{run}/best")
    put(f"{root}/stray", tree(f"{run}/best"))
    assert_is(f"{run}/best")
    succeeds("mv", f"{root}/stray", step(run))
    assert_is_incremental(run)


def test_a_repeated_sync_reads_and_sends_no_tensors(root):
    train(run := f"{root}/run")
    planned = tq.sync(step(run), copy := f"{root}/copy", dry_run=True)
    assert not tq.fs.exists(copy)
    seen = []
    assert tq.sync(step(run), copy, progress=lambda *counts: seen.append(counts)) == planned
    assert seen[-1] == (planned.copied_bytes,) * 2 == (sum(map(len, tree(copy).values())),) * 2
    events = []
    with tq.trace(events.append):
        assert tq.sync(step(run), copy, delete=True).skipped == planned.copied
    assert not [path for path in bodies_moved(events) if SHARED in path]
    assert len(tq.sync(step(run, 2), copy, delete=True).deleted) == 1
    assert_stands_alone(copy, 2)


def test_patterns_choose_among_the_files_of_the_copy(tmp_path):
    train(run := tmp_path / "run")
    put(step(run), {"config.json": b"{}"})
    (shard,) = tq.sync(step(run), tmp_path / "a", include="*.safetensors").copied
    assert tq.sync(step(run), tmp_path / "b", exclude="*.json").copied == [shard]
    assert os.listdir(tq.snapshot(step(run), include="config.json")) == ["config.json"]


@pytest.mark.parametrize("how", ["cp", "sync"])
def test_a_step_replaces_that_of_another_run(how, tmp_path):
    train(run := tmp_path / "run", steps=[1, 2])
    other = train(tmp_path / "other")
    COPIES[how](f"{step(run, 2)}/.", step(tmp_path / "other"))
    COPIES[how](step(tmp_path / "other"), tmp_path / "again")
    shutil.rmtree(run)
    np.testing.assert_equal(other.load(3), state(2))
    assert_is(tmp_path / "again", 2)


def test_small_windows_and_several_shards_give_the_same_values(tmp_path, monkeypatch):
    train(run := tmp_path / "run")
    monkeypatch.setattr("tensorquay.tensor_io._run.incremental.plain._SHARD_BYTES", 10_000)
    monkeypatch.setattr("tensorquay.filesystems._folders.transfer.REQUEST_BYTES", 1_001)
    assert len(tq.sync(step(run), tmp_path / "copy").copied) == 4
    assert_stands_alone(tmp_path / "copy")


@pytest.mark.parametrize("how", ["cp", "sync", "mv"])
@pytest.mark.parametrize("suffix", ["base", "patch"])
def test_damaged_shared_bytes_publish_nothing(how, suffix, tmp_path):
    train(run := tmp_path / "run")
    for file in (run / SHARED).glob(f"*.{suffix}"):
        flip_last_byte(file)
    result = command.run(how, *["-r"] * (how == "cp"), step(run), copy := tmp_path / "copy")
    assert (result.exit_code > 0, "checksum" in result.stderr) == (True, True)
    assert (tree(copy), os.listdir(step(run))) == ({}, [STEP_INDEX])


def test_a_step_without_its_run_says_what_is_missing(tmp_path):
    train(run := tmp_path / "run")
    stray = shutil.copytree(step(run), tmp_path / "elsewhere" / "stray")
    for read in tq.load, tq.snapshot, lambda url: tq.sync(url, tmp_path / "copy"):
        with pytest.raises(tq.DataLossError, match=f"incremental run.*{SHARED}"):
            read(stray)
    assert "incremental run" in command.run("cp", "-r", stray, tmp_path / "copy").stderr


def test_snapshots_of_a_step_stand_alone_and_of_a_run_do_not(root):
    manager = train(root)
    put(root, NOTES)
    assert_stands_alone(path := tq.snapshot(step(root)))
    assert manager.snapshot() == succeeds("snapshot", step(root)).strip() == path
    assert_is_incremental(tq.snapshot(root))


def test_a_snapshot_falls_back_from_a_damaged_step(tmp_path):
    manager = train(tmp_path)
    flip_last_byte(next((tmp_path / SHARED).glob("00000003-*.patch")))
    with pytest.raises(tq.DataLossError):
        manager.snapshot()
    with pytest.warns(Warning, match="step 3"):
        assert_stands_alone(manager.snapshot(fallback=True), 2)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_the_step_of_several_ranks_keeps_its_pieces_and_own_values(is_sharded, tmp_path):
    whole = np.arange(24_000, dtype=np.int32).reshape(4, -1)

    def work(c):
        run = tq.CheckpointManager(tmp_path / "run", incremental=True, coordinator=c)
        mine = whole[:, c.rank * 3000 :][:, :3000].copy()
        shard = tq.Shard(mine, whole.shape, (0, c.rank * 3000))
        for number in 1, 2:
            mine[0, 0] = -number
            own = tq.PerRank({"seed": np.full(2, c.rank)})
            run.save(number, {"w": shard if is_sharded else whole, "own": own})
        return tq.load(path := run.snapshot(), coordinator=c)["own"], path

    found = outcomes(2, work)
    assert [own.value["seed"].tolist() for own, _ in found] == [[0, 0], [1, 1]]
    assert tq.diff(found[0][1], step(tmp_path / "run", 2)) == []
    shutil.rmtree(tmp_path / "run")
    succeeds("verify", found[0][1])


def test_a_repeated_sync_of_a_run_sends_what_is_new_and_deletes_indexes_first(tmp_path):
    manager, deleted = train(run := tmp_path / "run", keep=3), []

    def note(call, proceed):
        if call.operation == "delete_file" and not call.path.endswith("manifest.json"):
            deleted.append(call.path.endswith(STEP_INDEX))
        return proceed()

    tq.sync(run, mirror := hooked(tmp_path / "mirror", note))
    manager.save(4, state(4))
    report = tq.sync(run, mirror, delete=True)
    assert all("00000004" in name for name in report.copied)
    assert deleted == [True, False]
    assert_is_incremental(tmp_path / "mirror", (2, 3, 4))


@pytest.mark.parametrize(
    "chosen", [{"include": "step-00000003"}, {"exclude": SHARED}, {"exclude": "*00000002*"}]
)
def test_a_step_that_is_chosen_without_its_shared_files_stands_alone(chosen, tmp_path):
    train(run := tmp_path / "run")
    tq.sync(run, mirror := tmp_path / "mirror", **chosen)
    assert_stands_alone(step(mirror))
    succeeds("verify", mirror)


def test_a_sync_keeps_the_shared_files_of_a_step_that_it_leaves_alone(tmp_path):
    manager = train(run := tmp_path / "run", keep=3)
    tq.sync(run, mirror := tmp_path / "mirror")
    manager.save(4, state(4))
    assert tq.sync(run, mirror, delete=True, exclude="step-00000001").deleted == []
    assert_is_incremental(mirror, (1, 2, 3, 4))


@pytest.mark.parametrize("how", ["cp", "sync"])
def test_a_run_that_moves_on_during_the_copy_gives_only_whole_steps(how, tmp_path):
    manager, later = train(run := tmp_path / "run", keep=3), [5, 4]
    tq.configure(io={"max_concurrency": 1})

    def move_on(call, proceed):
        while call.operation == "new_writable_file" and SHARED in call.path and later:
            manager.save(number := later.pop(), state(number))
        return proceed()

    copy = tmp_path / "copy"
    result = command.run(how, *["-r"] * (how == "cp"), run, hooked(copy, move_on))
    assert (result.exit_code == 0) == (how == "sync")
    steps = tq.CheckpointManager(copy).steps()
    assert 3 in steps
    for number in steps:
        assert_is(step(copy, number), number)


def test_no_index_is_sent_whose_shared_file_failed(tmp_path):
    train(run := tmp_path / "run")

    def deny(call, proceed):
        if call.operation == "new_writable_file" and "/00000002-" in call.path:
            raise tq.PermissionDeniedError("no")
        return proceed()

    assert command.run("cp", "-r", run, hooked(tmp_path / "copy", deny)).exit_code == 2
    assert_is_incremental(tmp_path / "copy", [1])


def test_training_goes_on_in_a_mirror_and_keeps_it_true(root, tmp_path_factory):
    train(run := tmp_path_factory.mktemp("run"))
    tq.sync(run, root)
    train(root, [4, 5], keep=2)
    assert manifest_of(root)["files"].keys() == tree(root).keys()
    assert_is_incremental(root, (4, 5))


@pytest.mark.parametrize("name", ["folder", "w.safetensors", "w.npz", "w.pt"])
def test_convert_gives_what_it_gives_for_a_plain_step(name, tmp_path):
    train(run := tmp_path / "run")
    tq.CheckpointManager(plain := tmp_path / "plain").save(3, state(3), metrics={"loss": 3})
    for source in run, plain:
        tq.convert(step(source), source / name)
    assert tq.diff(run / name, plain / name) == tq.diff(step(run), step(plain)) == []


def test_a_step_is_read_from_archives_and_links_and_through_handles(tmp_path):
    train(run := tmp_path / "run")
    shutil.make_archive(str(run), "zip", run)
    with tarfile.open(tmp_path / "run.tar", "w") as archive:
        archive.add(run, ".")
    (link := tmp_path / "latest").symlink_to(step(run))
    for at, url in enumerate(
        [*(f"{it}://step-00000003::{run}.{it}" for it in ("zip", "tar")), link]
    ):
        assert_is(url)
        succeeds("cp", "-r", url, tmp_path / str(at))
        assert_stands_alone(tmp_path / str(at))
    with tq.open_checkpoint(step(run)) as opened:
        handle = pickle.loads(pickle.dumps(opened["model/sparse"]))
        np.testing.assert_equal(handle[400:1100], state(3)["model"]["sparse"][400:1100])
        tq.save(tmp_path / "saved", opened)
    assert tq.diff(tmp_path / "saved", link) == []
    assert "tensorquay-incremental, with checksums" in succeeds("inspect", "--stats", link)


def test_a_warmed_step_and_a_snapshot_serve_through_an_outage(s3_relay, tmp_path):
    train(s3_relay.url)
    cache = {"disk_dir": str(tmp_path), "disk_min_free": 0, "on_outage": "use-cached"}
    tq.configure(cache=cache)
    succeeds("cache", "warm", step(s3_relay.url, 2))
    path = tq.snapshot(step(s3_relay.url, 1))
    # This caches the rest of the last step's bases, but not its patch.
    tq.load(url := step(s3_relay.url), names=["dense", "scalar"])
    s3_relay.inject("reset", times=math.inf)
    with pytest.warns(RuntimeWarning, match="using the cached version"):
        assert_is(step(s3_relay.url, 2), 2)
    with pytest.warns(RuntimeWarning, match="using the cached version"):
        assert tq.snapshot(step(s3_relay.url, 1)) == path
    with pytest.raises(tq.UnavailableError):
        tq.open_checkpoint(url)


def test_a_mirror_of_a_run_is_read_and_synced_over_http(http_server, tmp_path):
    train(tmp_path / "run")
    tq.sync(tmp_path / "run", http_server.root / "run")
    assert_is(step(url := f"{http_server.url}/run"))
    tq.sync(url, tmp_path / "whole")
    assert_is_incremental(tmp_path / "whole")
    tq.sync(url, tmp_path / "one", include="step-00000003")
    assert_stands_alone(step(tmp_path / "one"))
