import json

import numpy as np
import pytest

import tensorquay as tq
from tests.support.command import run
from tests.support.saves import flip_last_byte, rewrite, shards_in, state
from tests.support.saves import root as root


def statuses(*urls):
    result = run("verify", "--json", *urls)
    return result.exit_code, [entry["status"] for entry in json.loads(result.stdout)]


@pytest.mark.parametrize("name", ["folder", "w.safetensors", "w.npz"])
def test_a_whole_checkpoint_is_ok(root, name):
    tq.save(url := f"{root}/{name}", state(1))
    result = run("verify", url)
    assert (result.exit_code, result.stdout) == (0, f"{url}: ok: 2 tensor(s), 128 B\n")


def test_damage_is_status_1_and_names_the_tensor_and_the_file(root):
    tq.save(url := f"{root}/x", state(1), max_shard_size=64)
    flip_last_byte(shard := shards_in(url)[1])
    result = run("verify", url)
    assert result.exit_code == 1
    assert all(part in result.stdout for part in (f"{url}: DAMAGED", "'b'", shard))
    [entry] = json.loads(run("verify", "--json", url).stdout)
    assert (entry["status"], entry["file"], entry["tensor"]) == ("damaged", shard, "b")


def test_a_cut_or_missing_shard_is_damage(tmp_path):
    for name in ("cut", "missing"):
        tq.save(tmp_path / name, state(1))
    rewrite(shards_in(tmp_path / "cut")[0], lambda content: content[:-1])
    tq.fs.remove(shards_in(tmp_path / "missing")[0])
    assert statuses(tmp_path / "cut", tmp_path / "missing") == (1, ["damaged", "damaged"])


def test_every_url_is_checked_and_what_cannot_be_is_never_called_ok(tmp_path):
    good, bad, plain = tmp_path / "good", tmp_path / "bad.safetensors", tmp_path / "plain.npy"
    tq.save(good, state(1))
    tq.save(bad, state(1))
    flip_last_byte(bad)
    np.save(plain, np.arange(3))
    assert statuses(plain, good) == (2, ["unverified", "ok"])
    assert statuses(tmp_path / "absent", "nowhere://x", good) == (2, ["error", "error", "ok"])
    assert statuses(plain, bad, good) == (1, ["unverified", "damaged", "ok"])


def test_a_run_stands_for_its_steps(root):
    manager = tq.CheckpointManager(url := f"{root}/run")
    for step in (1, 2):
        manager.save(step, state(step))
    assert statuses(url) == (0, ["ok", "ok"])
    flip_last_byte(shards_in(f"{url}/step-00000001")[0])
    result = run("verify", url)
    assert result.exit_code == 1
    assert [line.split(": ")[:2] for line in result.stdout.splitlines()] == [
        [f"{url}/step-00000001", "DAMAGED"],
        [f"{url}/step-00000002", "ok"],
    ]


def test_an_empty_folder_is_an_error(tmp_path):
    assert statuses(tmp_path) == (2, ["error"])


def test_the_storage_is_checked_and_not_a_cached_copy(s3, tmp_path):
    tq.configure(cache={"disk_dir": tmp_path})
    tq.save(url := f"{s3.url}/w.safetensors", state(1))
    tq.load(url)
    tq.flush_caches()  # What stays is the disk tier, as for a new process.
    before = tq.stats().fetched_bytes
    assert statuses(url) == (0, ["ok"])
    assert tq.stats().fetched_bytes - before >= 128
