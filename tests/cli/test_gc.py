import json
import os
import re
import shutil
import time
from types import SimpleNamespace

import pytest

import tensorquay as tq
from tests.support.command import run
from tests.support.saves import INDEX, PATIENCE, Gate, files_under, hooked, state, version_of
from tests.support.saves import root as root

ORPHAN = "model-0123456789abcdef-00001.safetensors"
TEMPORARY = ".w.safetensors.0123456789abcdef.tq-tmp"
HOUR_NS = 3600 * 10**9


def leave(folder, *names):
    tq.fs.makedirs(folder)
    for name in names:
        with tq.open(f"{folder}/{name}", "wb") as file:
            file.write(b"12345")


@pytest.fixture
def set_age(monkeypatch):
    """No call can set a ctime back, so this moves the clock a week on, and an mtime with it."""
    later = time.time_ns() + 7 * 24 * HOUR_NS
    monkeypatch.setattr("tensorquay.cli._gc.time", SimpleNamespace(time_ns=lambda: later))
    return lambda path, hours: os.utime(path, ns=(0, later - hours * HOUR_NS))


def report(url, *options):
    """The names found, by heading."""
    found = json.loads(run("gc", url, "--json", *options).stdout)
    return {
        heading: sorted(item.get("url", item.get("folder")).rpartition("/")[2] for item in items)
        for heading, items in found.items()
        if items
    }


def delete_all(url):
    return run("gc", url, "--older-than", "0", "--delete")


def test_it_only_reports_unless_told_to_delete(root):
    tq.CheckpointManager(f"{root}/run").save(1, state(1))
    kept = files_under(root)
    leave(f"{root}/run/step-00000001", ORPHAN)
    leave(f"{root}/run/step-00000002", ORPHAN, TEMPORARY)
    listed = run("gc", root, "--older-than", "0")
    assert listed.exit_code == 0
    assert listed.stdout.endswith("Found 3 item(s), 15 B. To delete them, pass --delete.\n")
    assert f"{root}/run/step-00000002/{TEMPORARY}" in listed.stdout
    assert len(files_under(root)) == len(kept) + 3
    assert delete_all(root).stdout.endswith("Deleted 3 item(s), 15 B.\n")
    assert files_under(root) == kept
    assert version_of(tq.CheckpointManager(f"{root}/run").load()) == 1
    assert delete_all(root).stdout == "Nothing to delete.\n"


def test_it_goes_by_age_and_a_day_is_the_default(tmp_path, set_age):
    leave(tmp_path, ORPHAN, TEMPORARY)
    set_age(tmp_path / ORPHAN, hours=25)
    set_age(tmp_path / TEMPORARY, hours=23)
    assert report(tmp_path, "--older-than", "2d") == {"recent": [TEMPORARY, ORPHAN]}
    assert report(tmp_path, "--older-than", "90m") == {"garbage": [TEMPORARY, ORPHAN]}
    assert report(tmp_path, "--delete") == {"garbage": [ORPHAN], "recent": [TEMPORARY]}
    assert os.listdir(tmp_path) == [TEMPORARY]


@pytest.mark.parametrize("age", ["24", "off", "", "-1h", "soon", "3 moons"])
def test_an_age_that_could_be_misread_is_refused(tmp_path, age, set_age):
    leave(tmp_path, ORPHAN)
    set_age(tmp_path / ORPHAN, hours=25)
    result = run("gc", tmp_path, "--delete", "--older-than", age)
    assert (result.exit_code, os.listdir(tmp_path)) == (2, [ORPHAN])
    assert "--older-than" in result.stderr


def test_the_old_shards_of_a_save_that_is_still_writing_stay(tmp_path, set_age):
    tq.configure(io={"max_concurrency": 1})
    gate = Gate(suffix="00002.safetensors")
    save = tq.save_async(hooked(tmp_path, gate), state(1), max_shard_size=64)
    assert gate.reached.wait(PATIENCE)
    [first] = tmp_path.glob("*00001.safetensors")
    [second] = tmp_path.glob(".*.tq-tmp")
    set_age(first, hours=25)
    set_age(second, hours=0)
    found = report(tmp_path, "--delete")
    gate.release.set()
    assert list(found) == ["recent"]
    save.result()
    assert version_of(tq.load(tmp_path)) == 1


def test_a_save_that_commits_after_the_folder_was_listed_keeps_its_shards(tmp_path):
    gate = Gate("new_writable_file", suffix=INDEX)
    save = tq.save_async(hooked(tmp_path, gate, "writer"), state(1))
    assert gate.reached.wait(PATIENCE)

    def commit_after_listing(call, proceed):
        result = proceed()
        if call.operation == "get_children":
            result = list(result)
            gate.release.set()
            save.result()
        return result

    assert delete_all(hooked(tmp_path, commit_after_listing)).stdout == "Nothing to delete.\n"
    assert version_of(tq.load(tmp_path)) == 1


def test_files_that_we_did_not_name_and_linked_folders_stay(tmp_path):
    names = ["model-00001-of-00002.safetensors", "model.safetensors", ".x.tmp", f"{ORPHAN}.bak"]
    leave(top := tmp_path / "top", *names, "search.index.json")
    leave(tmp_path / "elsewhere", ORPHAN)
    (top / "link").symlink_to(tmp_path / "elsewhere")
    result = delete_all(top)
    assert (result.exit_code, result.stdout) == (0, "Nothing to delete.\n")
    assert (len(os.listdir(top)), os.listdir(tmp_path / "elsewhere")) == (6, [ORPHAN])


def test_shards_that_any_index_names_stay(tmp_path):
    tq.save(tmp_path / "renamed", state(1))
    shutil.move(tmp_path / "renamed" / INDEX, tmp_path / "renamed" / f"{INDEX}.bak")
    tq.save(tmp_path / "pieces", {"w": tq.Shard(state(1)["a"], (8,), (0,))})
    leave(tmp_path / "foreign" / "below", ORPHAN)
    index = {"metadata": {}, "weight_map": {"w": f"below/{ORPHAN}"}}
    (tmp_path / "foreign" / INDEX).write_text(json.dumps(index))
    result = delete_all(tmp_path)
    assert (result.exit_code, result.stdout) == (0, "Nothing to delete.\n")


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: "{}",
        lambda text: text.replace("-00001.", "-00002."),
        lambda text: re.sub('version": ?"1"', 'version":"3"', text),
    ],
    ids=["empty", "names nothing", "names another shard", "newer"],
)
def test_a_folder_whose_index_cannot_be_trusted_is_left_alone(tmp_path, damage):
    tq.save(broken := tmp_path / "broken", state(1))
    (broken / INDEX).write_text(damage((broken / INDEX).read_text()))
    leave(tmp_path / "other", ORPHAN)
    result = delete_all(tmp_path)
    assert result.exit_code == 2
    assert f"Left {broken} alone" in result.stdout
    assert (len(os.listdir(broken)), os.listdir(tmp_path / "other")) == (2, [])


@pytest.mark.parametrize("scheme", ["file", "local", "alias", "wrapped"])
def test_a_file_that_kept_its_old_time_is_as_young_as_its_arrival(tmp_path, scheme):
    tq.configure(filesystems={"alias": {"protocol": "file"}})
    hooked(tmp_path, lambda call, proceed: proceed(), "wrapped")
    leave(tmp_path, ORPHAN, TEMPORARY)
    for name in (ORPHAN, TEMPORARY):
        os.utime(tmp_path / name, (0, 86400))
    assert report(f"{scheme}://{tmp_path}", "--delete") == {"recent": [TEMPORARY, ORPHAN]}


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 70)])
@pytest.mark.parametrize("value", [state(1)["a"], tq.Shard(state(1)["a"], (8,), (0,))])
def test_unnamed_shards_stay_beside_an_index_whose_own_are_not_whole(tmp_path, value, damage):
    tq.save(tmp_path, {"w": value})
    damage(*tmp_path.glob("*.safetensors"))
    leave(tmp_path, ORPHAN)
    result = delete_all(tmp_path)
    assert (result.exit_code, ORPHAN in os.listdir(tmp_path)) == (2, True)
    assert "only good copy" in result.stdout


def test_a_refused_deletion_is_not_reported_as_done(tmp_path):
    leave(tmp_path, ORPHAN)
    gate = Gate("delete_file", error=tq.PermissionDeniedError("no entry"))
    gate.release.set()
    result = delete_all(hooked(tmp_path, gate))
    assert (result.exit_code, os.listdir(tmp_path)) == (2, [ORPHAN])
    assert all(part in result.stdout for part in ("Deleted 0 item(s)", "no entry"))


def test_unfinished_uploads_under_the_folder_are_aborted_by_age(s3):
    for key in (inside := f"run/step-00000001/{ORPHAN}", outside := f"run2/{ORPHAN}"):
        s3.client.create_multipart_upload(Bucket=s3.bucket, Key=key)
    if s3.is_minio:  # moto dates every upload in 2010.
        assert report(f"{s3.url}/run", "--delete") == {"recent": [ORPHAN]}
    assert report(f"{s3.url}/run", "--older-than", "0") == {"garbage": [ORPHAN]}
    assert sorted(s3.unfinished_uploads()) == [inside, outside]
    assert delete_all(f"{s3.url}/run").stdout.splitlines()[1].startswith("upload")
    assert s3.unfinished_uploads() == [outside]


def test_a_mistyped_url_is_an_error(root):
    result = run("gc", f"{root}/absent")
    assert (result.exit_code, result.stdout) == (2, "")
