"""A rank fails, vanishes or stalls at every step of an overwrite."""

import itertools
import shutil
import threading

import pytest

import tensorquay as tq
from tests.support.saves import hooked
from tests.tensor_io.ranks.threads import (
    INDEX,
    TIMEOUT,
    World,
    files_in,
    outcomes,
    run,
    stored_version,
    versioned,
)

SIZE = 3


def saving(url, version):
    return lambda c: tq.save(url, versioned(version, c), coordinator=c)


@pytest.fixture
def folder(tmp_path):
    run(SIZE, saving(tmp_path / "ckpt", 1))
    return tmp_path / "ckpt"


def failing(url, operation, suffix, error):
    def hook(call, proceed):
        if call.operation == operation and call.path.endswith(suffix):
            raise error
        return proceed()

    return hooked(url, hook)


def assert_aborted_by(errors, culprit, kind):
    assert type(errors[culprit]) is kind
    for error in errors[:culprit] + errors[culprit + 1 :]:
        assert type(error) is tq.AbortedError
        assert error.payload["rank"] == culprit
        assert error.payload["error"] == f"{kind.__name__}: {errors[culprit]}"


@pytest.mark.parametrize("culprit", range(SIZE))
@pytest.mark.parametrize(
    "operation", ["new_writable_file", "writable_file.append", "writable_file.close"]
)
def test_a_rank_that_cannot_write_aborts_all_and_leaves_no_file(folder, culprit, operation):
    before, full = files_in(folder), tq.ResourceExhaustedError("the disk is full")
    url = failing(folder, operation, f"-{culprit:05}-00001.safetensors", full)
    errors = outcomes(SIZE, saving(url, 2))
    assert_aborted_by(errors, culprit, tq.ResourceExhaustedError)
    assert errors[culprit - 1].payload["code"] is tq.Code.RESOURCE_EXHAUSTED
    assert files_in(folder) == before


def test_a_refused_commit_aborts_all_and_leaves_no_file(folder):
    before = files_in(folder)
    url = failing(folder, "writable_file.close", INDEX, tq.PermissionDeniedError("no"))
    assert_aborted_by(outcomes(SIZE, saving(url, 2)), 0, tq.PermissionDeniedError)
    assert files_in(folder) == before


def test_an_interrupt_on_one_rank_aborts_the_others(folder):
    before = files_in(folder)

    def save(c):
        def interrupt(done, total):
            if c.rank == 1 and done:
                raise KeyboardInterrupt

        tq.save(folder, versioned(2, c), coordinator=c, progress=interrupt)

    assert_aborted_by(outcomes(SIZE, save), 1, KeyboardInterrupt)
    assert files_in(folder) == before


def test_a_commit_whose_answer_is_lost_succeeds_on_every_rank(folder):
    def hook(call, proceed):
        result = proceed()
        if call.operation == "writable_file.close" and call.path.endswith(INDEX):
            raise tq.UnavailableError("connection reset")
        return result

    run(SIZE, saving(hooked(folder, hook), 2))
    assert stored_version(folder) == 2


def test_ranks_that_do_not_share_their_storage_commit_nothing(folder):
    def hook(call, proceed):
        if call.operation == "stat" and call.path.endswith("-00002-00001.safetensors"):
            raise tq.NotFoundError("it is on another machine")
        return proceed()

    before, errors = files_in(folder), outcomes(SIZE, saving(hooked(folder, hook), 2))
    assert_aborted_by(errors, 0, tq.AbortedError)
    assert "same shared storage" in str(errors[0])
    assert files_in(folder) == before


class Stall:
    """Stops one rank before its nth change to the store, until all the others have ended."""

    def __init__(self, victim, nth):
        self.world, self.key = World(SIZE, self), None
        self.is_armed = False
        self._victim, self._countdown = victim, itertools.count(nth, -1)

    def __call__(self, rank, method, key, *arguments):
        is_change = method == "set" or (method == "add" and not key.endswith("/pulse"))
        if rank == self._victim and self.is_armed and is_change and not next(self._countdown):
            self.key = key
            self.world.clock.freeze()
            self.while_stopped()

    def outcomes(self, work, while_stopped):
        def main(c):
            if c.rank == self._victim:
                self.is_armed = True
            return work(c)

        self.while_stopped = while_stopped
        return self.world.outcomes(main)


@pytest.mark.parametrize("victim", range(SIZE))
def test_a_rank_that_vanishes_at_any_step_is_named_and_mixes_nothing(folder, tmp_path, victim):
    """The others see a stalled rank as dead. Waking up late, it must do no harm either."""
    endings = set()
    for nth in itertools.count():
        copy, stall, seen = shutil.copytree(folder, tmp_path / str(nth)), Stall(victim, nth), []

        def look(copy=copy, stall=stall, seen=seen):
            seen += [stored_version(copy), stall.world.clock.monotonic()]

        found = stall.outcomes(saving(copy, 2), look)
        if stall.key is None:
            break
        (version, seconds), late = seen, found.pop(victim)
        assert seconds < 2.2 * TIMEOUT, stall.key
        if found == [None] * (SIZE - 1):
            assert (version, late) == (2, None), stall.key
        else:
            errors = [(type(error), error.payload) for error in found]
            assert errors == [(tq.DeadlineExceededError, {"ranks": [victim]})] * 2, stall.key
            assert version == 1 or stall.key.endswith("/committed/0"), stall.key
        assert stored_version(copy) >= (2 if late is None else version), stall.key
        assert stall.world.store.values == {}, stall.key
        endings.add((found[0] is None, version))
    assert endings == {(False, 1), (True, 2)} | ({(False, 2)} if victim == 0 else set())


@pytest.mark.parametrize("victim", range(SIZE))
def test_a_rank_that_vanishes_during_a_load_is_named(folder, victim):
    for nth in itertools.count():
        stall = Stall(victim, nth)
        found = stall.outcomes(lambda c: tq.load(folder, coordinator=c)["version"], lambda: None)
        if stall.key is None:
            break
        del found[victim]
        if found != [1, 1] or nth == 0:
            errors = [(type(error), error.payload) for error in found]
            assert errors == [(tq.DeadlineExceededError, {"ranks": [victim]})] * 2, stall.key
    assert found == [1] * SIZE


def test_the_shards_of_a_save_that_timed_out_are_deleted(folder):
    before, stalls = files_in(folder), threading.Lock()

    def hook(rank, method, key, *arguments):
        if (rank, method) == (2, "set") and "/report/" in key and stalls.acquire(blocking=False):
            world.clock.freeze()

    world = World(SIZE, hook)
    assert {type(e) for e in world.outcomes(saving(folder, 2))} == {tq.DeadlineExceededError}
    assert files_in(folder) == before


def test_a_slow_upload_is_no_timeout_while_its_bytes_move(folder):
    world = World(2)

    def save(c):
        def dawdle(done, total):
            if c.rank == 1:
                world.clock.sleep(0.7 * TIMEOUT)

        state = {"own": tq.PerRank([versioned(2, c)["copied"] + n for n in range(6)])}
        tq.save(folder, state, max_shard_size=1, coordinator=c, progress=dawdle)

    assert world.outcomes(save) == [None, None]
    assert world.clock.monotonic() > 4 * TIMEOUT


def test_ranks_that_make_different_calls_time_out(folder):
    before = files_in(folder)
    errors = World(2).outcomes(
        lambda c: tq.load(folder, coordinator=c) if c.rank else saving(folder, 2)(c)
    )
    assert {type(error) for error in errors} == {tq.DeadlineExceededError}
    assert "the same calls in the same order" in str(errors[0])
    assert files_in(folder) == before
