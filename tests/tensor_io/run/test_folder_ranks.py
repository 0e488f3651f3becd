"""Folder steps that several ranks write and read."""

import itertools
import os
import threading

import pytest

import tensorquay as tq
from tests.support.folder_steps import cache_home as cache_home
from tests.support.folder_steps import files, save, save_tensors, version_in, versions
from tests.support.mirrors import put, tree
from tests.support.mirrors import quick as quick
from tests.support.saves import PATIENCE, flip_last_byte, hooked, version_of
from tests.support.saves import root as root
from tests.tensor_io.ranks.threads import World, outcomes


def saving(url, by_rank, steps=(1, 1, 1), **options):
    def work(c):
        run = tq.CheckpointManager(url, coordinator=c, **options)
        with run.folder(steps[c.rank], metrics={"rank": c.rank}) as path:
            put(path, by_rank[c.rank])
        return tree(run.snapshot())

    return work


def test_the_step_is_the_union_and_a_shared_file_is_sent_once(root):
    by_rank, sent = [{}, {"a/1": b"1", "same": b"="}, {"a/2": b"2", "same": b"="}], []

    def note(call, proceed):
        if call.operation == "writable_file.close":
            sent.append(call.path.rpartition("/")[2])
        return proceed()

    found = outcomes(3, saving(hooked(root, note), by_rank))
    assert found == [{"a/1": b"1", "a/2": b"2", "same": b"="}] * 3
    assert (sent.count("same"), tq.CheckpointManager(root).metrics(1)) == (1, {"rank": 0})


@pytest.mark.parametrize(
    ("by_rank", "steps", "message"),
    [
        ([{"x": b"1"}, {}, {"x": b"2"}], (1, 1, 1), 'ranks 0 and 2.*replicas="first"'),
        ([{}, {"x": b"1"}, {"x/y": b"2"}], (1, 1, 1), "'x' is a file on rank 1 and a folder"),
        ([{}, {}, {}], (1, 1, 1), "no file was written"),
        ([{"x": b"1"}] * 3, (1, 1, 2), "they must agree"),
    ],
)
def test_a_disagreement_is_an_error_on_every_rank_and_changes_nothing(
    tmp_path, by_rank, steps, message
):
    save(tq.CheckpointManager(tmp_path), 1, 1)
    before = tree(tmp_path, manifests=True)
    for error in outcomes(3, saving(tmp_path, by_rank, steps)):
        with pytest.raises(tq.InvalidArgumentError, match=message):
            raise error
    assert tree(tmp_path, manifests=True) == before


def test_replicas_first_stores_the_lowest_ranks_copy_in_both_kinds_of_step(tmp_path):
    work = saving(tmp_path, [{}, {"x": b"1"}, {"x": b"22"}], replicas="first")
    assert outcomes(3, work) == [{"x": b"1"}] * 3

    def save_own_rank(c):
        run = tq.CheckpointManager(tmp_path, coordinator=c, replicas="first")
        run.save(1, {"rank": c.rank})
        return run.load()

    assert outcomes(2, save_own_rank) == [{"rank": 0}] * 2
    with pytest.raises(tq.InvalidArgumentError, match="replicas"):
        tq.CheckpointManager(tmp_path, replicas="any")


def test_an_exception_in_one_ranks_block_aborts_the_others_and_the_next_save_works(tmp_path):
    def work(c):
        run = tq.CheckpointManager(tmp_path, coordinator=c)
        expected = pytest.raises(ZeroDivisionError if c.rank else tq.AbortedError)
        with expected, run.folder(1) as path:
            put(path, {"x": b"%d" % (1 // (1 - c.rank))})
        save(run, 2, 2)
        return run.steps()

    assert outcomes(2, work) == [[2]] * 2


def test_ranks_whose_storage_is_not_shared_commit_nothing(tmp_path):
    def divert(call, proceed):
        result = proceed()
        if call.operation == "writable_file.close" and call.path.endswith("/theirs"):
            os.remove(call.path)
        return result

    errors = outcomes(2, saving(hooked(tmp_path, divert), [files(1), {"theirs": b"1"}]))
    assert all("same shared storage" in str(error) for error in errors)
    assert (tq.CheckpointManager(tmp_path).steps(), tree(tmp_path)) == ([], {})


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_stalls_at_any_message_leaves_the_old_step_or_the_new(tmp_path, victim):
    halves = [dict(list(files(2).items())[rank::2]) for rank in range(2)]
    seen = set()
    for at in itertools.count():
        save(run := tq.CheckpointManager(url := tmp_path / str(at)), 1, 1)
        count, stalls = itertools.count(), []

        def stall(rank, method, key, *arguments, at=at, count=count, stalls=stalls):
            if rank == victim and method == "set" and f"/0/{rank}/" in key and next(count) == at:
                stalls.append(key)
                world.clock.freeze()

        (world := World(2, stall)).outcomes(saving(url, halves))
        seen.add(version_in(run.snapshot()))
        if not stalls:
            break
    assert seen == {1, 2}


@pytest.mark.parametrize("kind", [save, save_tensors])
def test_rank_0_shows_signs_of_life_during_a_long_copy_of_the_old_step(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("tensorquay.tensor_io._ranks.coordinator._KEEP_ALIVE_SECONDS", 0.001)
    save(run := tq.CheckpointManager(tmp_path), 1, 1)
    pulse, heard = threading.Event(), []

    def listen(rank, method, key, *arguments):
        if (rank, method) == (0, "add") and key.endswith("pulse"):
            pulse.set()

    def copy_slowly(call, proceed):
        if call.operation == "copy_file" and call.path.endswith("latest"):
            pulse.clear()
            heard.append(pulse.wait(PATIENCE))
        return proceed()

    url = hooked(tmp_path, copy_slowly)
    World(2, listen).outcomes(lambda c: kind(tq.CheckpointManager(url, coordinator=c), 1, 2))
    assert (heard, versions(run)) == ([True], {1: 2})


def test_all_ranks_hear_of_damage_and_fall_back_together(tmp_path):
    run = tq.CheckpointManager(tmp_path)
    for step in 1, 2:
        save(run, step, step)
    assert versions(run) == {1: 1, 2: 2}
    flip_last_byte(tmp_path / "step-00000002" / "model-00001-of-00002.safetensors")

    def work(c):
        own = tq.CheckpointManager(tmp_path, coordinator=c)
        for read in own.snapshot, own.load:
            with pytest.raises(tq.DataLossError, match="last good step is 1"):
                read()
        return version_in(own.snapshot(fallback=True)), version_of(own.load(fallback=True))

    with pytest.warns(UserWarning, match="loading step 1 instead"):
        assert outcomes(2, work) == [(1, 1)] * 2
