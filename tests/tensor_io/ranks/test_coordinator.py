import random
import threading

import pytest

import tensorquay as tq
from tensorquay.tensor_io._ranks import key_value
from tests.tensor_io.ranks.threads import TIMEOUT, World, outcomes, run


def operation(work):
    """Runs `work(coordinator, number)` as one operation."""

    def main(c):
        number = c.begin()
        try:
            return work(c, number)
        finally:
            c.end(number)

    return main


@pytest.mark.parametrize("size", [0, 1, 999, 5000])
def test_values_of_any_size_reach_every_rank(size, monkeypatch):
    monkeypatch.setattr(key_value, "_MOST_VALUE_BYTES", 1000)
    values = [random.Random(rank).randbytes(size) for rank in range(3)]

    def exchange(c, number):
        assert isinstance(c, tq.Coordinator)
        c.set(number, "key", values[c.rank])
        found = [c.get(number, "key", rank) for rank in range(c.world_size)]
        c.barrier(number)
        return found

    assert run(3, operation(exchange)) == [values] * 3


def test_no_rank_passes_a_barrier_before_all_have_come():
    events = []

    def work(c, number):
        for phase in range(3):
            if c.rank == phase:
                key_value.time.sleep(TIMEOUT / 2)
            events.append(phase)
            c.barrier(number)

    run(3, operation(work))
    assert events == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_operations_do_not_see_each_others_keys_or_failures():
    def work(c):
        first, second = c.begin(), c.begin()
        c.set(first, "key", b"first")
        c.set(second, "key", b"second")
        c.fail(first, OSError("gone"))
        found = c.get(second, "key", 1 - c.rank)
        c.barrier(second)
        c.end(first)
        c.end(second)
        return found

    assert run(2, work) == [b"second"] * 2


def test_the_first_failure_stands_and_holds_no_secret():
    def work(c, number):
        if c.rank == 2:
            c.fail(number, OSError("GET https://host/w?X-Amz-Signature=hunter2 failed"))
            c.fail(number, OSError("later"))
        else:
            c.barrier(number)

    for error in outcomes(3, operation(work))[:2]:
        assert type(error) is tq.AbortedError
        assert (error.payload["rank"], error.payload["code"]) == (2, tq.Code.UNKNOWN)
        assert error.payload["error"].startswith("OSError: GET https://host/w")
        assert "hunter2" not in f"{error} {error.payload}"


def test_a_failure_whose_payload_is_too_large_for_the_store_still_arrives():
    def hook(rank, method, key, *arguments):
        if any(type(value) is bytes and len(value) > 4 << 20 for value in arguments):
            raise RuntimeError("the message is too large")

    def work(c, number):
        if c.rank:
            return c.fail(number, tq.InvalidArgumentError("many", payload={"all": "x" * (5 << 20)}))
        return c.barrier(number)

    error, _ = World(2, hook).outcomes(operation(work))
    assert (type(error), error.payload["error"]) == (tq.AbortedError, "InvalidArgumentError: many")


def test_signs_of_life_hold_off_the_timeout():
    def work(c, number):
        for _ in range(8 if c.rank == 1 else 0):
            key_value.time.sleep(TIMEOUT / 2)
            c.keep_alive(number)
        c.barrier(number)
        return key_value.time.monotonic()

    assert min(run(2, operation(work))) > 4 * TIMEOUT


def test_a_barrier_names_every_missing_rank_at_the_timeout():
    world = World(5)
    found = world.outcomes(lambda c: None if c.rank in (1, 3) else c.barrier(c.begin()))
    for error in found[::2]:
        assert type(error) is tq.DeadlineExceededError
        assert error.payload == {"ranks": [1, 3]}
        assert "ranks 1, 3 gave no sign of life" in str(error)
    assert TIMEOUT <= world.clock.monotonic() < 1.2 * TIMEOUT


def test_a_slow_rank_still_finds_the_keys_of_rank_0_and_deletes_them():
    def work(c, number):
        if c.rank == 0:
            return c.set(number, "key", b"value")
        key_value.time.sleep(3 * TIMEOUT)
        return c.get(number, "key", 0)

    assert run(2, operation(work)) == [None, b"value"]


@pytest.mark.parametrize("absent", [0, 2])
def test_making_a_coordinator_names_a_rank_that_makes_none(absent):
    world = World(3)
    found = world.launch(lambda rank: None if rank == absent else world.connect(rank))
    errors = [(type(e), e.payload) for e in found if e is not None]
    assert errors == [(tq.DeadlineExceededError, {"ranks": [absent]})] * 2
    assert world.store.values == {}


def meet(c):
    operation(lambda c, number: c.barrier(number))(c)


def test_a_restarted_job_ignores_the_keys_of_the_last():
    crashed = World(2)
    crashed.outcomes(lambda c: c.fail(c.begin(), OSError("the last run")))
    world = World(2)
    world.store.values = {**crashed.store.values, "tensorquay/invitation": b"tensorquay/stale"}
    assert world.outcomes(meet) == [None, None]
    assert world.store.values == crashed.store.values


def test_a_rank_that_is_still_joining_ignores_the_next_coordinators_invitation():
    has_said_hello, is_held = threading.Event(), threading.Event()

    def hook(rank, method, key, *arguments):
        if rank == 1 and "/hello/" in key:
            has_said_hello.set()
        if rank == 0 and "/hello/" in key:
            world.clock.wait_until(is_held.is_set)
        if rank == 1 and key.endswith("invitation") and has_said_hello.is_set():  # noqa: SIM102
            if not is_held.is_set():
                is_held.set()
                world.clock.sleep(TIMEOUT / 2)  # Rank 0 replies, and invites again.

    def main(rank):
        for c in [world.connect(rank), world.connect(rank)]:
            meet(c)

    world = World(2, hook)
    assert world.launch(main) == [None, None]
    assert world.store.values == {}


def test_a_lost_store_is_blamed_on_rank_0(tmp_path):
    def hook(rank, method, key, *arguments):
        if key.endswith("/arrived"):
            raise RuntimeError("Connection reset by peer\nframe #0")

    for error in World(2, hook).outcomes(lambda c: tq.save(tmp_path, {}, coordinator=c)):
        assert (type(error), error.payload) == (tq.DeadlineExceededError, {"ranks": [0]})
        assert "frame" not in str(error)


def test_something_else_is_refused_as_a_coordinator(tmp_path):
    for call in (tq.save, tq.save_async):
        with pytest.raises(tq.InvalidArgumentError, match="must be a Coordinator, not int"):
            call(tmp_path, {}, coordinator=0)
    with pytest.raises(tq.InvalidArgumentError, match="must be a Coordinator, not bool"):
        tq.load(tmp_path, coordinator=True)
