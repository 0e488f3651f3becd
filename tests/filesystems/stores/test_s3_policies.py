"""Every operation under the policies that people have. MinIO evaluates them."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.filesystems._core.runtime import runtime
from tests.support import command, folder_steps
from tests.support.requirements import need_module
from tests.support.servers.relay import Reply
from tests.tensor_io.ranks import threads

PAGE = Path(__file__).parents[3] / "docs" / "s3.md"
READING, TRAINING = map(json.loads, re.findall(r"```json\n(.*?)```", PAGE.read_text(), re.DOTALL))
INDEX = "model.safetensors.index.json"
ORPHAN = "model-0123456789abcdef-00001.safetensors"
DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"

both_engines = pytest.mark.parametrize("engine", ["botocore", "obstore"])
# MinIO admits that a key is missing to anyone. S3 does so only to those who may list it.
either_answer = pytest.mark.parametrize("hides_missing", [False, True], ids=["MinIO", "S3"])


def without(*actions, policy=TRAINING):
    statements = [
        {**statement, "Action": kept}
        for statement in policy["Statement"]
        if (kept := [action for action in statement["Action"] if action not in actions])
    ]
    return {**policy, "Statement": statements}


def state(version):
    return {"a": np.full(4, version), "b": np.full(3, version)}


def version_of(loaded):
    (version,) = {*loaded["a"], *loaded["b"]}
    return version


@pytest.fixture
def url(s3):
    return f"{s3.url}/team/run"


@pytest.fixture
def restrict(s3, s3_relay, monkeypatch):
    """Holds every later operation to a policy. `s3` keeps all rights."""

    def restrict(policy, engine="botocore", hides_missing=False):
        def deny(reply):
            if reply.status == 404:
                vars(reply).update(vars(Reply(403, {}, DENIED)))

        need_module(engine)
        for name, value in s3.keys_under(policy).items():
            monkeypatch.setenv(name, value)
        runtime.retire("s3")
        tq.configure(filesystems={"s3": {"engine": engine}})
        s3_relay.reset()
        if hides_missing:
            reads = ("GET", "HEAD")
            s3_relay.inject("reply", when=lambda r: r.method in reads, edit=deny, times=math.inf)

    return restrict


def succeeds(*arguments):
    result = command.run(*arguments)
    assert result.exit_code == 0, result.stderr
    return result.stdout


@both_engines
@either_answer
def test_the_documented_policy_trains_and_resumes(s3, url, restrict, engine, hides_missing):
    restrict(TRAINING, engine, hides_missing)
    run = tq.CheckpointManager(url, keep=2, best_metric="loss")
    assert (run.latest_step(), run.steps(), run.best_step()) == (None, [], None)
    with pytest.raises(tq.NotFoundError):
        run.load()
    for step in range(4):
        (run.save_async if step % 2 else run.save)(step, state(step), metrics={"loss": step})
    run.wait()
    assert (run.steps(), run.best_step(), version_of(run.load())) == ([0, 2, 3], 0, 3)
    assert len(s3.keys()) == 6
    with pytest.raises(tq.NotFoundError):
        run.load(1)


@either_answer
def test_the_documented_policies_serve_folder_steps(s3, url, restrict, hides_missing):
    restrict(TRAINING, hides_missing=hides_missing)
    run = tq.CheckpointManager(url, keep=2)
    for step, version in enumerate([1, 2, 3, 4]):
        folder_steps.save(run, step, version)
    run.save(3, state(6))
    run.rewind(2)
    folder_steps.save(run, 2, 5)
    assert {key.split("/")[2] for key in s3.keys()} == {"step-00000002"}  # noqa: SIM118
    restrict(READING, hides_missing=hides_missing)
    assert folder_steps.versions(run) == {2: 5}
    succeeds("verify", f"{url}/")


@either_answer
def test_without_listing_a_folder_step_is_saved_again_and_found_by_number(
    url, restrict, hides_missing
):
    restrict(without("s3:ListBucket"), hides_missing=hides_missing)
    run = tq.CheckpointManager(url)
    for version in 1, 2:
        folder_steps.save(run, 7, version)
        assert folder_steps.version_in(run.snapshot(7)) == version


def test_without_deleting_an_old_folder_step_stays_a_step(url, restrict):
    restrict(without("s3:DeleteObject"))
    run = tq.CheckpointManager(url, keep=1)
    folder_steps.save(run, 1, 1)
    with pytest.warns(UserWarning, match="could not be deleted.*DeleteObject"):
        folder_steps.save(run, 2, 2)
    with pytest.raises(tq.PermissionDeniedError, match="DeleteObject"):
        folder_steps.save(run, 2, 3)
    assert folder_steps.versions(run) == {1: 1, 2: 2}


@both_engines
def test_the_documented_policy_reads(s3, url, restrict, engine, tmp_path):
    run = tq.CheckpointManager(url)
    run.save(1, state(1))
    tq.save(f"{url}/file.safetensors", state(2))
    stored = s3.keys()
    restrict(READING, engine)
    assert (run.steps(), version_of(run.load())) == ([1], 1)
    assert version_of(tq.load(f"{url}/file.safetensors")) == 2
    assert "step-00000001" in succeeds("ls", url)
    succeeds("verify", f"{url}/step-00000001")
    succeeds("cp", "-r", url, tmp_path / "copy")
    assert version_of(tq.CheckpointManager(tmp_path / "copy").load()) == 1
    for write in (
        lambda: run.save(1, state(3)),
        lambda: tq.save(f"{url}/file.safetensors", state(3)),
        lambda: tq.fs.remove(f"{url}/file.safetensors"),
        lambda: tq.fs.rmtree(url),
    ):
        with pytest.raises(tq.PermissionDeniedError, match=r"PutObject|DeleteObject"):
            write()
    assert s3.keys() == stored


@either_answer
@pytest.mark.parametrize(
    "policy", [TRAINING, without("s3:ListBucket")], ids=["prefix", "no listing"]
)
class TestSaves:
    @both_engines
    def test_a_folder_is_saved_and_replaced(self, s3, url, restrict, policy, hides_missing, engine):
        restrict(policy, engine, hides_missing)
        tq.save(url, state(1), max_shard_size=32)
        tq.save_async(url, state(2)).result()
        assert (version_of(tq.load(url)), len(s3.keys())) == (2, 2)
        succeeds("verify", url)

    @pytest.mark.parametrize("name", ["a.safetensors", "a.npz", "tensorflow"])
    def test_a_file_is_saved_and_replaced(self, url, restrict, policy, hides_missing, name):
        restrict(policy, hides_missing=hides_missing)
        for version in 1, 2:
            tq.save(f"{url}/{name}", state(version), format=None if "." in name else name)
            assert version_of(tq.load(f"{url}/{name}")) == version

    def test_ranks_save_together(self, url, restrict, policy, hides_missing):
        def train(c):
            tq.CheckpointManager(url, coordinator=c).save(7, threads.versioned(7, c))
            return tq.CheckpointManager(url, coordinator=c).load(7)["version"]

        restrict(policy, hides_missing=hides_missing)
        assert threads.run(2, train) == [7, 7]
        assert threads.stored_version(f"{url}/step-00000007") == 7

    def test_files_are_written_moved_and_deleted(
        self, s3, url, restrict, policy, hides_missing, large
    ):
        restrict(policy, hides_missing=hides_missing)
        with tq.open(f"{url}/a", "wb") as file:
            file.write(large)
        tq.fs.copy(f"{url}/a", f"{url}/b")
        tq.fs.rename(f"{url}/b", f"{url}/c")
        tq.fs.remove(f"{url}/a")
        assert (s3.keys(), s3.get("team/run/c")) == (["team/run/c"], large)

    def test_the_command_copies_files_to_new_names(
        self, s3, url, restrict, policy, hides_missing, tmp_path
    ):
        for name in "ab":
            (tmp_path / name).write_text(name)
        restrict(policy, hides_missing=hides_missing)
        succeeds("cp", tmp_path / "a", f"{url}/new")
        succeeds("mv", f"{url}/new", f"{url}/moved")
        succeeds("cp", tmp_path / "b", f"{url}/one/")
        succeeds("cp", tmp_path / "a", tmp_path / "b", f"{url}/both")
        tq.fs.makedirs(f"{url}/empty")
        stored = {key.removeprefix("team/run/"): s3.get(key) for key in s3.keys()}  # noqa: SIM118
        expected = {"moved": b"a", "one/b": b"b", "both/a": b"a", "both/b": b"b", "empty/": b""}
        assert stored == expected

    def test_a_failed_save_leaves_nothing(self, s3, s3_relay, url, restrict, policy, hides_missing):
        restrict(policy, hides_missing=hides_missing)
        tq.configure(io={"max_concurrency": 1})
        s3_relay.inject("status", status=400, method="PUT", when=lambda r: "00001" in r.path)
        with pytest.raises(tq.InvalidArgumentError):
            tq.save(url, state(1), max_shard_size=32)
        assert s3.keys() == []

    def test_a_lost_shard_does_not_replace_a_checkpoint(
        self, s3, s3_relay, url, restrict, policy, hides_missing
    ):
        tq.save(url, state(1))
        restrict(policy, hides_missing=hides_missing)
        s3_relay.inject("status", method="PUT", status=200, headers={"ETag": '"lost"'})
        with pytest.raises((tq.AbortedError, tq.PermissionDeniedError)):
            tq.save(url, state(2))
        assert (version_of(tq.load(url)), len(s3.keys())) == (1, 2)

    def test_other_weights_are_still_found(self, s3, url, restrict, policy, hides_missing):
        tq.save(f"{url}/model.safetensors", state(1))
        restrict(policy, hides_missing=hides_missing)
        with pytest.raises(tq.FailedPreconditionError, match="in the way"):
            tq.save(url, state(2))

    def test_what_lies_outside_is_never_called_missing(self, s3, restrict, policy, hides_missing):
        tq.CheckpointManager(other := f"{s3.url}/team/other").save(1, state(1))
        restrict(policy, hides_missing=hides_missing)
        for spelling in other, f"{other}/":
            run = tq.CheckpointManager(spelling)
            for ask in run.latest_step, run.steps, run.load, lambda run=run: run.load(1):
                with pytest.raises(tq.PermissionDeniedError):
                    ask()
            for ask in tq.load, tq.fs.exists, tq.fs.isdir, tq.fs.listdir:
                with pytest.raises(tq.PermissionDeniedError):
                    ask(spelling)


def test_an_empty_prefix_is_missing_as_a_folder_and_unknown_as_a_file(url, restrict):
    restrict(TRAINING)
    assert (tq.fs.exists(f"{url}/"), tq.fs.isdir(url)) == (False, False)
    with pytest.raises(tq.NotFoundError):
        tq.load(f"{url}/")
    for ask in tq.load, tq.fs.exists:
        with pytest.raises(tq.PermissionDeniedError, match="end the URL with '/'"):
            ask(url)


def test_the_prefix_itself_is_made_filled_and_removed(s3, url, restrict, tmp_path):
    tq.save(tmp_path / "local", state(1))
    restrict(TRAINING)
    succeeds("cp", "-r", f"{tmp_path}/local/.", f"{url}/")
    assert tq.fs.exists(url)
    assert version_of(tq.load(url)) == 1
    succeeds("rm", "-r", url)
    tq.fs.makedirs(url)
    assert s3.keys() == ["team/run/"]


def test_a_tensorflow_checkpoint_is_found_inside_the_prefix(url, restrict):
    restrict(TRAINING)
    tq.save(f"{url}/ckpt-1", state(1), format="tensorflow")
    assert version_of(tq.load(url)) == 1


@either_answer
def test_without_listing_a_run_never_seems_empty(s3, url, restrict, hides_missing):
    tq.save(f"{url}/adapter/adapter_model.safetensors", state(1))
    restrict(without("s3:ListBucket"), hides_missing=hides_missing)
    run = tq.CheckpointManager(url, keep=1)
    for step in 1, 2:
        with pytest.warns(UserWarning, match="could not be deleted.*ListObjectsV2"):
            run.save(step, state(step))
    assert [version_of(run.load(step)) for step in (1, 2)] == [1, 2]
    for ask in run.latest_step, run.steps, run.load, lambda: tq.load(f"{url}/adapter"):
        with pytest.raises(tq.PermissionDeniedError):
            ask()
    assert command.run("gc", url).exit_code != 0


def test_without_listing_no_folder_is_copied_or_removed(s3, url, restrict, tmp_path):
    tq.save(tmp_path / "local", state(1))
    tq.save(f"{url}/folder", state(2))
    stored = s3.keys()
    restrict(without("s3:ListBucket"), hides_missing=True)
    for arguments in ("cp", "-r", tmp_path / "local"), ("rm", "-r"):
        result = command.run(*arguments, f"{url}/folder")
        assert (result.exit_code, "denied" in result.stderr) == (2, True)
    for no_file in "missing", "folder":  # Neither can be told from a file that may not be read.
        tq.fs.remove(f"{url}/{no_file}")
    assert s3.keys() == stored


def test_the_documented_policy_syncs_and_keeps_the_manifest_true(url, restrict, tmp_path):
    tq.save(tmp_path / "local", state(1))
    restrict(TRAINING, hides_missing=True)
    succeeds("sync", tmp_path / "local", url)
    tq.save(url, state(2))
    restrict(READING, hides_missing=True)
    succeeds("verify", url)
    succeeds("sync", url, tmp_path / "mirror")
    assert version_of(tq.load(tmp_path / "mirror")) == 2


@pytest.mark.parametrize("lacking", [(), ("s3:ListBucket",)], ids=["listing", "no listing"])
def test_what_cannot_be_read_is_neither_missing_nor_replaced(s3, url, restrict, lacking):
    run = tq.CheckpointManager(url)
    run.save(1, state(1))
    s3.put(f"team/run/theirs/{INDEX}", b'{"weight_map": {}}')
    before = {key: s3.get(key) for key in s3.keys()}  # noqa: SIM118
    restrict(without("s3:GetObject", *lacking))
    for operation in (
        run.load,
        lambda: tq.load(f"{url}/step-00000001"),
        lambda: run.save(1, state(2)),
        lambda: tq.save(f"{url}/theirs", state(2)),
    ):
        with pytest.raises(tq.PermissionDeniedError):
            operation()
    assert {key: s3.get(key) for key in s3.keys()} == before  # noqa: SIM118
    run.save(2, state(2))
    restrict(READING)
    assert version_of(run.load()) == 2


def test_without_deleting_saves_work_and_warn(url, restrict):
    restrict(without("s3:DeleteObject"))
    run = tq.CheckpointManager(url, keep=1)
    run.save(1, state(1))
    with pytest.warns(UserWarning, match="old shard.*DeleteObject"):
        run.save(1, state(3))
    with pytest.warns(UserWarning, match="could not be deleted.*DeleteObject"):
        run.save(2, state(2))
    assert [version_of(run.load(step)) for step in run.steps()] == [3, 2]
    result = command.run("gc", url, "--older-than", "0", "--delete")
    assert (result.exit_code != 0, "DeleteObject" in result.stdout) == (True, True)


def test_without_deleting_a_copy_over_a_checkpoint_leaves_a_whole_one(url, restrict, tmp_path):
    tq.save(url, state(1))
    tq.save(tmp_path / "new", state(2))
    restrict(without("s3:DeleteObject"))
    succeeds("cp", "-r", f"{tmp_path}/new/.", url)
    assert version_of(tq.load(url)) == 2


@pytest.mark.parametrize("may_abort", [True, False])
def test_a_failed_upload_reports_its_own_error(s3, s3_relay, url, restrict, large, may_abort):
    restrict(TRAINING if may_abort else without("s3:AbortMultipartUpload"))
    s3_relay.inject("status", status=400, when=lambda r: r.query.get("partNumber") == "2")
    with pytest.raises(tq.InvalidArgumentError, match="UploadPart"):
        tq.save(f"{url}/a.safetensors", {"a": np.frombuffer(large, np.uint8)})
    assert (s3.keys(), len(s3.unfinished_uploads())) == ([], 0 if may_abort else 1)


def test_gc_finds_files_with_or_without_the_right_to_list_uploads(s3, url, restrict):
    tq.save(url, state(1))
    stored = s3.keys()
    s3.put(f"team/run/{ORPHAN}", b"left")
    s3.client.create_multipart_upload(Bucket=s3.bucket, Key="team/run/upload")
    restrict(TRAINING)
    result = command.run("gc", url, "--older-than", "0", "--delete")
    assert (result.exit_code, "ListMultipartUploads" in result.stderr) == (0, True)
    assert (s3.keys(), s3.unfinished_uploads()) == (stored, ["team/run/upload"])
    listing = {**TRAINING["Statement"][1], "Action": ["s3:ListBucketMultipartUploads"]}
    del listing["Condition"]
    restrict({**TRAINING, "Statement": [*TRAINING["Statement"], listing]})
    succeeds("gc", url, "--older-than", "0", "--delete")
    assert (s3.keys(), s3.unfinished_uploads()) == (stored, [])
