"""A change to an incremental run stops, fails or is overtaken at each of its storage operations."""

import contextvars
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

import tensorquay as tq
from tests.support.saves import PATIENCE, Gate, hooked
from tests.tensor_io.ranks.threads import World, shard_of
from tests.tensor_io.run.incremental.model import (
    CHANGES,
    INDEX,
    LOOKS,
    SHARED,
    TINY,
    Model,
    Moment,
    changed,
    death,
    lost_reply,
    lost_request,
    pause,
    succeeds,
    tensor,
)

pytestmark = [pytest.mark.usefixtures("in_order"), pytest.mark.filterwarnings("ignore:.* is saved")]

IS_THOROUGH = "TEST_SEEDS" in os.environ
"""Then every pair of actions is tried, and every operation, down to each append."""
VISIBLE = None if IS_THOROUGH else LOOKS + CHANGES

FIRST = {"frozen": tensor(0), "a": tensor(1)}
SECOND = changed(FIRST, 2, a=3000)
THIRD = changed(SECOND, 3, a=5)


class Scene(Model):
    """Steps 1 and 2, each by a writer that still lives. Only step 1 names the first base of a."""

    def __init__(self, url, first=None):
        """`first` is the action whose writer passes `moment`."""
        super().__init__(url)
        self.moment, is_old = Moment(), first == "build_on_step_1"
        self.old_writer = self.manager(self.moment if is_old else None, keep=3)
        self.writer = self.manager(None if is_old else self.moment, keep=2)
        self.save(self.old_writer, 1, FIRST)
        self.save(self.writer, 2, SECOND)
        self.old_files, self.promised = self.shared(), {}
        """The second has the version of each step whose save has returned."""

    def promise(self, run, step, state):
        version = len(self.versions)
        self.save(run, step, state)
        self.promised[step] = version

    def save_and_free(self, hook=None):
        """Deletes step 1, and frees its base."""
        self.promise(self.writer, 3, THIRD)

    def build_on_step_1(self, hook=None):
        self.promise(self.old_writer, 4, changed(FIRST, 4, a=5))

    def save_again(self, hook=None):
        self.promise(self.writer, 2, changed(FIRST, 5, a=3000))

    def save_plain(self, hook=None):
        self.promise(self.manager(hook, incremental=False), 2, THIRD)

    def rewind(self, hook=None):
        self.manager(hook).rewind(1)

    def collect(self, hook=None):
        """To this `gc`, the files of steps 1 and 2 are old, and all others recent."""

        def aged(call, proceed):
            result = hook(call, proceed) if hook else proceed()
            if call.operation != "get_children":
                return result
            return [
                (name, replace(it, version=None, mtime_ns=1) if name in self.old_files else it)
                for name, it in result
            ]

        self.gc("1h", aged, "aged")


def scenes(url, first, strike, only=None, second=None):
    """Yields a scene for each operation of `first`, after that was run and struck there."""
    for at in itertools.count():
        scene = Scene(f"{url}/{at}", first)
        if "collect" in (first, second):
            tq.fs.rmtree(scene.folder(1))
        scene.moment.arm(at, strike(scene), only)
        scene.is_done = succeeds(partial(getattr(scene, first), scene.moment))
        scene.moment.disarm()
        scene.check()
        yield scene
        if not scene.moment.has_struck:
            assert scene.is_done
            assert at > 2
            return


OUTCOMES = {
    "save_and_free": [{1: 0, 2: 1}, {1: 0, 2: 1, 3: 2}, {2: 1, 3: 2}],
    "save_again": [{1: 0, 2: 1}, {1: 0, 2: 2}],
    "save_plain": [{1: 0, 2: 1}, {1: 0, 2: 2}],
    "rewind": [{1: 0, 2: 1}, {1: 0}],
    "collect": [{2: 1}],
}


def check_fault(url, action, fault, only):
    seen = []
    for scene in scenes(url, action, lambda scene: fault, only):
        seen += [scene.steps] * (scene.steps not in seen)
        assert scene.steps.items() >= scene.promised.items()
        if scene.moment.is_dead:
            scene.check_tidy_after_gc()
        elif (
            scene.moment.has_struck
        ):  # What the failure has left misleads neither this manager nor its retention.
            scene.save(scene.writer, 5, THIRD)
            assert 5 in scene.check()
    assert all(steps in OUTCOMES[action] for steps in seen)
    assert seen == OUTCOMES[action] or fault is not death


@pytest.mark.parametrize("fault", [death, lost_reply, *[lost_request] * IS_THOROUGH])
@pytest.mark.parametrize("action", OUTCOMES)
def test_a_fault_leaves_the_steps_from_before_or_after(tmp_path, action, fault):
    is_rare = action in ("save_again", "save_plain")
    only = CHANGES if (fault is death or is_rare) and not IS_THOROUGH else VISIBLE
    check_fault(tmp_path, action, fault, only)


@pytest.mark.parametrize("fault", [death, *[lost_reply] * IS_THOROUGH])
@pytest.mark.parametrize("action", OUTCOMES)
def test_so_it_does_on_s3(s3, action, fault):
    check_fault(s3.url, action, fault, CHANGES)


PAIRS = [
    ("build_on_step_1", "save_and_free"),
    ("save_and_free", "build_on_step_1"),
    ("collect", "build_on_step_1"),
    ("build_on_step_1", "collect"),
    ("rewind", "save_and_free"),
    ("rewind", "save_plain"),
]
if IS_THOROUGH:
    PAIRS = list(itertools.permutations([*OUTCOMES, "build_on_step_1"], 2))
    PAIRS = [pair for pair in PAIRS if set(pair) != {"rewind", "collect"}]


@pytest.mark.parametrize("then", ["goes on", *["dies"] * IS_THOROUGH])
@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_one_change_in_the_midst_of_another_harms_no_step(tmp_path, first, second, then):
    def overtake(scene):
        if first != "build_on_step_1":
            scene.writer = scene.manager(keep=2)
        else:
            scene.old_writer = scene.manager(keep=3)
        assert succeeds(getattr(scene, second)) or "rewind" in (first, second)
        scene.check()  # This is also what the first one's death would leave.

    def strike(scene):
        return pause(partial(overtake, scene), *[death] * (then == "dies"))

    for scene in scenes(tmp_path, first, strike, VISIBLE, second):
        if "rewind" not in (first, second):
            assert scene.is_done or then == "dies" or {first, second} >= {"save_plain"}
            assert scene.steps.keys() >= scene.promised.keys() - {2}
        # Retention that has chosen its steps does not notice a rewind that takes the later ones.
        assert scene.steps or second == "rewind"
        if IS_THOROUGH:
            scene.check_tidy_after_gc()


def test_a_save_that_begins_amid_a_freeing_and_commits_after_it_is_whole(tmp_path):
    pool = ThreadPoolExecutor(1)
    for at in itertools.count():
        scene, freer = Scene(tmp_path / str(at)), Moment()
        gate, saves = Gate("writable_file.close", f"step-00000004/{INDEX}"), []
        scene.old_writer = scene.manager(gate, "held")
        scene.save(scene.old_writer, 1, FIRST)
        tq.fs.rmtree(scene.folder(1))

        def begin(scene=scene, gate=gate, saves=saves):
            saves.append(pool.submit(scene.build_on_step_1))
            assert gate.reached.wait(PATIENCE)

        freer.arm(at, pause(begin), VISIBLE)
        try:
            scene.collect(freer)
        finally:
            gate.release.set()
        if not saves:
            break
        saves[0].result()
        assert scene.check() == [2, 4]
    pool.shutdown()


def test_a_save_survives_a_freer_that_began_before_it_and_ends_in_its_midst(tmp_path):
    """The freer has found the file unclaimed, and its deletions arrive at any later moment."""
    late = []

    def delay(call, proceed):
        return late.append(call.path) if call.operation == "delete_file" else proceed()

    def arrive():
        while late:
            Path(late.pop(0)).unlink(missing_ok=True)

    for at in itertools.count():
        scene = Scene(tmp_path / str(at), "build_on_step_1")
        tq.fs.rmtree(scene.folder(1))
        scene.gc("0", delay, "freer")
        assert [Path(it).suffix for it in late] == [".base", ".condemned"]
        scene.moment.arm(at, pause(arrive), VISIBLE)
        scene.build_on_step_1()
        arrive()
        assert scene.check() == [2, 4]
        if not scene.moment.has_struck:
            break


def test_an_index_that_arrives_after_its_save_has_failed_is_whole(tmp_path):
    scene = Scene(tmp_path)
    index, in_transit = tmp_path / "step-00000004/tensorquay.index.json", tmp_path / "in transit"

    def delay(call, proceed):
        result = proceed()
        if call.operation == "writable_file.close" and call.path == str(index):
            index.rename(in_transit)
            raise tq.DeadlineExceededError("no reply")
        return result

    scene.old_writer = scene.manager(delay, "slow")
    scene.save(scene.old_writer, 1, FIRST)
    with pytest.raises(tq.DeadlineExceededError):
        scene.build_on_step_1()
    scene.save_and_free()
    scene.gc("1h")
    in_transit.rename(index)
    assert scene.check() == [2, 3, 4]


def test_gc_leaves_the_claim_of_a_long_save_that_is_still_writing(tmp_path, monkeypatch):
    scene = Scene(tmp_path)

    def collect(call, proceed):
        if call.operation == "new_writable_file" and "step-00000004" in call.path:
            (patch,) = (tmp_path / SHARED).glob("00000004-*")
            os.utime(patch, ns=(later := time.time_ns() + 10**13,) * 2)
            tq.fs.rmtree(scene.folder(1))
            with monkeypatch.context() as clock:
                clock.setattr(time, "time_ns", lambda: later)
                assert scene.gc("1h").exit_code == 0
        return proceed()

    scene.old_writer = scene.manager(collect)
    scene.save(scene.old_writer, 1, FIRST)
    scene.build_on_step_1()
    assert scene.check() == [2, 4]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_leaves_the_steps_from_before_or_after(tmp_path, victim):
    seen, states = [], [FIRST, changed(FIRST, 1, frozen=4, a=3000)]
    for at in itertools.count():
        model, moment = Model(tmp_path / str(at)), Moment()
        metrics = [model.metrics_for(*it) for it in enumerate(states)]

        dying = contextvars.ContextVar("dying", default=False)  # Worker threads inherit it.

        def hook(call, proceed, moment=moment, dying=dying):
            return moment(call, proceed) if dying.get() else proceed()

        url = hooked(model.url, hook)

        def train(c, url=url, moment=moment, dying=dying, metrics=metrics, at=at):
            run = tq.CheckpointManager(url, keep=1, incremental=True, coordinator=c, **TINY)
            dying.set(c.rank == victim)
            for step, state in enumerate(states):
                if step and c.rank == victim:
                    moment.arm(at, death, None if IS_THOROUGH else CHANGES)
                shards = {name: shard_of(it, c) for name, it in state.items()}
                run.save(step, shards, metrics=metrics[step])

        def fall_silent(rank, *call, moment=moment):
            if rank == victim and moment.is_dead:
                death(moment, None)

        survivor = World(2, fall_silent).outcomes(train)[1 - victim]
        seen.append(model.check())
        assert 1 in model.steps if survivor is None else isinstance(survivor, tq.Error)
        model.check_tidy_after_gc()
        if not moment.has_struck:
            break
    assert [steps for steps, _ in itertools.groupby(seen)] == [[0], *[[0, 1]] * (1 - victim), [1]]
