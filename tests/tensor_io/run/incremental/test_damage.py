"""Damage in an incremental run is reported in full, not built on, and costs no good step."""

import json
import os
import re
import shutil
from dataclasses import replace

import pytest

import tensorquay as tq
from tests.support import command
from tests.support.saves import flip_last_byte, hooked, rewrite
from tests.tensor_io.ranks import threads
from tests.tensor_io.run.incremental.model import INDEX, SHARED, TINY, Model, bits, changed, tensor

STATES = [{"frozen": tensor(0), "a": tensor(1)}]
for _seed in range(1, 6):
    STATES.append(changed(STATES[-1], _seed, a=5))


def cut_short(url):
    rewrite(url, lambda content: content[:-1])


def flip_in_place(path):
    """It keeps the file's times, as far as a program can."""
    before = os.stat(path)
    with open(path, "r+b") as file:
        last = file.read()[-1]
        file.seek(-1, os.SEEK_END)
        file.write(bytes([last ^ 1]))
    os.utime(path, ns=(times := (before.st_atime_ns, before.st_mtime_ns)))
    while os.stat(path).st_ctime_ns == before.st_ctime_ns:  # The kernel's clock is coarse.
        os.utime(path, ns=times)


def without_versions(call, proceed):
    """A storage on which a change to a shared file leaves no trace."""

    def blank(stat):
        return stat and replace(stat, version=None, mtime_ns=None)

    if call.operation == "get_children" and SHARED in call.path:
        return [(name, blank(stat)) for name, stat in proceed()]
    return blank(proceed()) if call.operation == "stat" and SHARED in call.path else proceed()


HARMS = [tq.fs.remove, cut_short, flip_last_byte, flip_in_place]
AFFECTED = {"00000001-*-1.base": [1, 2, 3], "00000001-*-2.base": [1, 2, 3], "00000002-*": [2, 3]}


def three_steps(url, **options):
    run = (model := Model(url)).manager(**options)
    for step in (1, 2, 3):
        model.save(run, step, STATES[step])
    return model, run


def shared_file(model, pattern):
    (url,) = tq.fs.glob(f"{model.url}/{SHARED}/{pattern}")
    return url


def naming(steps):
    return re.escape(f"step(s) {', '.join(map(str, steps))}") + "(?!,)"


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("file", AFFECTED)
def test_a_load_and_verify_name_every_affected_step(tmp_path, file, harm):
    model, run = three_steps(tmp_path)
    harm(shared_file(model, file))
    with pytest.raises(tq.DataLossError, match=naming(AFFECTED[file])) as caught:
        run.load(2)
    assert caught.value.payload["affected_steps"] == AFFECTED[file]
    assert caught.value.payload["last_good_step"] == (None if 1 in AFFECTED[file] else 1)
    (result,) = json.loads(command.run("verify", model.folder(2), "--json").stdout)
    assert result["affected_steps"] == AFFECTED[file]
    results = json.loads(command.run("verify", tmp_path, "--json").stdout)
    assert [n for n, it in enumerate(results, 1) if it["status"] == "damaged"] == AFFECTED[file]


@pytest.mark.parametrize("is_restarted", [False, True])
@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("file", AFFECTED)
def test_the_next_save_names_them_and_does_not_build_on_it(tmp_path, file, harm, is_restarted):
    model, run = three_steps(tmp_path)
    harm(url := shared_file(model, file))
    run = model.manager() if is_restarted else run
    with pytest.warns(UserWarning, match=naming(AFFECTED[file])):
        model.save(run, 4, STATES[3 if is_restarted else 4])
    assert (4, bits(run.load())) == model.versions[-1]
    assert os.path.basename(url) not in model.files_of(model.folder(4))


def test_nor_does_it_on_s3_where_the_cache_has_the_good_bytes(s3):
    model, run = three_steps(s3.url)
    run.load()
    key = shared_file(model, "00000002-*").removeprefix(f"{s3.url}/")
    place = {"Bucket": s3.url.removeprefix("s3://"), "Key": key}
    content = s3.client.get_object(**place)["Body"].read()
    s3.client.put_object(**place, Body=content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.warns(UserWarning, match=naming([2, 3])):
        model.save(run, 4, STATES[4])
    assert os.path.basename(key) not in model.files_of(model.folder(4))


@pytest.mark.filterwarnings("ignore:.*damaged")
@pytest.mark.parametrize("is_read", [False, True])
def test_nor_do_ranks_whichever_of_them_meets_it(tmp_path, is_read):
    def work(c):
        run = tq.CheckpointManager(url, incremental=True, coordinator=c, **TINY)
        shards = [{k: threads.shard_of(v, c) for k, v in state.items()} for state in STATES]
        for step in (1, 2, 3):
            run.save(step, shards[step])
        if c.rank == 0:
            flip_last_byte(shared_file(model, "00000002-*-1-*.patch"))
        if is_read:
            with pytest.raises(tq.DataLossError, match=naming([2, 3])):
                run.load(into=shards[0])
        run.save(4, shards[4])

    model, url = Model(tmp_path), hooked(tmp_path, without_versions) if is_read else tmp_path
    threads.run(2, work)
    assert bits(model.manager().load(4)) == bits(STATES[4])


@pytest.mark.filterwarnings("ignore:.*damaged")
@pytest.mark.parametrize("finder", ["load", "fallback", "follower", "snapshot", "rewind"])
def test_damage_without_a_trace_is_not_built_on_once_the_manager_has_met_it(tmp_path, finder):
    model, run = three_steps(tmp_path, hook=without_versions)
    flip_last_byte(shared_file(model, "00000002-*"))
    if finder == "fallback":
        assert bits(run.load(fallback=True)) == bits(STATES[1])
    else:
        options = {"into": changed(STATES[1], 0), "since": 1} if finder == "follower" else {}
        with pytest.raises(tq.DataLossError, match=naming([2, 3])):
            getattr(run, "load" if options else finder)(3, **options)
    model.save(run, 4, STATES[4])
    assert bits(run.load()) == bits(STATES[4])


@pytest.mark.filterwarnings("ignore:.*damaged")
def test_damage_is_remembered_past_a_save_that_has_no_use_for_the_file(tmp_path):
    model, run = three_steps(tmp_path, hook=without_versions)
    flip_last_byte(shared_file(model, "00000002-*"))
    run.load(fallback=True)
    model.save(run, 4, STATES[4])
    model.save(run, 3, STATES[3])
    assert bits(run.load(3)) == bits(STATES[3])


def test_damage_to_several_tensors_of_a_file_names_the_steps_of_each(tmp_path):
    run = (model := Model(tmp_path)).manager(max_shard_size="1GB")
    for step in range(3):
        model.save(run, step, {name: tensor(ord(name)) for name in "ab"})
    model.save(model.manager(), 3, {"a": tensor(ord("a"))})
    rewrite(shared_file(model, "*.base"), lambda content: bytes(len(content)))
    with pytest.warns(UserWarning, match=naming([0, 1, 2, 3])):
        model.save(run, 4, {name: tensor(ord(name)) for name in "ab"})


@pytest.mark.filterwarnings("ignore:.*damaged")
@pytest.mark.parametrize("harm", HARMS)
def test_damaged_steps_do_not_push_out_the_last_good_one(tmp_path, harm):
    model, _ = three_steps(tmp_path)
    harm(shared_file(model, "00000002-*"))
    model.save(run := model.manager(keep=2), 4, STATES[3])
    assert bits(run.load(1)) == bits(STATES[1])
    model.save(run, 5, STATES[5])
    assert model.check() == [4, 5]
    assert model.shared() == model.named()


INDEX_HARMS = {
    "cut short": lambda text: text[:-20],
    "zeros": lambda text: bytes(len(text)),
    "another file's name": lambda text: text.replace(b"00000001-", b"00000000-"),
    "newer": lambda text: text.replace(b'version":"3"', b'version":"4"'),
}


@pytest.mark.filterwarnings("ignore:.* is saved")
@pytest.mark.parametrize("folder", ["step-00000003", "best"])
@pytest.mark.parametrize("harm", INDEX_HARMS)
def test_an_index_that_cannot_be_read_keeps_its_files_and_says_so(tmp_path, harm, folder):
    model, _ = three_steps(tmp_path)
    index = (tmp_path / "step-00000003").rename(tmp_path / folder) / INDEX
    index.write_bytes(INDEX_HARMS[harm](good := index.read_bytes()))
    run = model.manager(keep=1)
    for step in (4, 5):
        with pytest.warns(UserWarning, match=f"{folder}.*shared files"):
            model.save(run, step, {"new": tensor(step)})
    with pytest.warns(UserWarning, match=f"{folder}.*shared files"):
        tq.CheckpointManager(tmp_path).rewind(5)
    assert folder in model.gc().stderr
    assert any(it.startswith("00000004-") for it in model.shared()) == (folder == "best")
    index.write_bytes(good)
    assert bits(tq.load(index)) == bits(STATES[3])
    shutil.rmtree(index.parent)
    model.save(run, 6, STATES[0])
    assert model.shared() == model.named()


@pytest.mark.parametrize("harm", INDEX_HARMS)
def test_a_save_after_such_an_index_builds_on_the_step_before(tmp_path, harm):
    model, _ = three_steps(tmp_path)
    rewrite(f"{model.folder(3)}/{INDEX}", INDEX_HARMS[harm])
    model.save(run := model.manager(), 4, STATES[2])
    assert bits(run.load()) == bits(STATES[2])
    assert model.files_of(model.folder(4)) == model.files_of(model.folder(2))


BAD_NOTES = [b"", b'["00000001-', b"{}", b'"text"', b"[1]", b'["00000001-?"]', b"\xff", b"[" * 9999]


@pytest.mark.parametrize("text", BAD_NOTES, ids=range(len(BAD_NOTES)))
@pytest.mark.parametrize("kind", ["claim", "condemned"])
def test_a_damaged_note_is_taken_to_name_every_file_until_gc(tmp_path, kind, text):
    model, run = three_steps(tmp_path, keep=1)
    before = model.shared()
    (tmp_path / SHARED / f"note-{'0' * 16}.{kind}").write_bytes(text)
    model.save(run, 4, {**STATES[4], "frozen": tensor(9)})
    assert before <= model.shared() if kind == "claim" else before.isdisjoint(model.named())
    model.check_tidy_after_gc()
    assert model.check() == [4]
