"""Whenever a change to a run with folder steps stops, every listed step is whole."""

import itertools
import os
import shutil
import signal
from contextlib import suppress

import pytest

import tensorquay as tq
from tests.support import command
from tests.support.folder_steps import cache_home as cache_home
from tests.support.folder_steps import save, save_tensors, versions
from tests.support.mirrors import quick as quick
from tests.support.mirrors import tree
from tests.support.saves import hooked, reaches_storage

pytestmark = [
    pytest.mark.filterwarnings("ignore:.* is saved"),
    pytest.mark.filterwarnings("ignore:.*could not be updated"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]

CHANGES = ("writable_file.close", "delete_file", "copy_file", "rename_file")


class Died(BaseException):
    pass


class Fault:
    """Strikes just before or just after a change, at moment number `at`."""

    def __init__(self, kind, at):
        self.kind, self.at, self.has_struck, self._count = kind, at, False, itertools.count()

    def __call__(self, call, proceed):
        if self.has_struck and self.kind == "death" and reaches_storage(call):
            raise Died
        if call.operation not in CHANGES:
            return proceed()
        if self.kind == "SIGKILL" or next(self._count) != self.at:
            if next(self._count) != self.at:
                return proceed()
            if self.kind != "SIGKILL":  # The next moment is as good as just after this one.
                with suppress(tq.Error):
                    proceed()
        self.has_struck = True
        if self.kind == "SIGKILL":
            os.kill(os.getpid(), signal.SIGKILL)
        raise Died if self.kind == "death" else tq.UnknownError("injected")


def is_struck(kind, at, url, change):
    faulty = hooked(url, fault := Fault(kind, at))
    if kind != "SIGKILL":
        with suppress(tq.Error, Died):
            change(faulty)
        return fault.has_struck
    if (child := os.fork()) == 0:
        try:
            change(faulty)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def collect(url):
    """Afterwards the run holds its steps' files and no others, but for a copy that equals one."""
    assert command.run("gc", url, "--older-than", "0", "--delete").exit_code == 0
    run = tq.CheckpointManager(url)
    needed = sum(len(tree(run.snapshot(step))) for step in run.steps())
    step, copy = url / "step-00000001", url / "step-00000001.old"
    if step.exists() and copy.exists() and tree(step) == tree(copy):
        needed += len(tree(copy))
    assert len(tree(url)) == needed


CASES = {
    "next step": (save, 2, save, [{1: 1}, {1: 1, 2: 2}, {2: 2}]),
    "folder over folder": (save, 1, save, [{1: 1}, {1: 2}]),
    "folder over tensors": (save_tensors, 1, save, [{1: 1}, {1: 2}]),
    "tensors over folder": (save, 1, save_tensors, [{1: 1}, {1: 2}]),
}


@pytest.mark.parametrize(
    ("kind", "case"),
    [
        *itertools.product(["SIGKILL"], CASES),
        ("error", "next step"),
    ],
)
def test_a_save_that_stops_leaves_the_old_step_or_the_new(tmp_path, kind, case):
    first, step, second, expected = CASES[case]
    first(tq.CheckpointManager(tmp_path / "before"), 1, 1)
    seen = []
    for at in itertools.count():
        url = shutil.copytree(tmp_path / "before", tmp_path / str(at))
        struck = is_struck(
            kind, at, url, lambda url: second(tq.CheckpointManager(url, keep=1), step, 2)
        )
        run = tq.CheckpointManager(url, keep=1)
        seen.append(versions(run))
        if at % 3 == 0:
            collect(url)
            assert versions(run) == seen[-1]
        else:
            (save, save_tensors)[at % 2](run, step, 3)  # What is left is in nobody's way.
            collect(url)
            assert versions(run) == {step: 3}
        if not struck:
            break
    assert [found for found, _ in itertools.groupby(seen)] == expected


@pytest.mark.parametrize("first", [save, save_tensors])
def test_gc_amid_a_replacement_may_stop_it_but_costs_no_step(tmp_path, monkeypatch, first):
    monkeypatch.setattr("tensorquay.filesystems._folders.trees._SMALL_FILES_AT_ONCE", 1)
    first(tq.CheckpointManager(tmp_path / "before"), 1, 1)
    for at in itertools.count():
        url = shutil.copytree(tmp_path / "before", tmp_path / str(at))
        changes = itertools.count()

        def collect_twice(call, proceed, at=at, url=url, changes=changes):
            result = proceed()
            is_write = call.operation in ("writable_file.close", "copy_file")
            if is_write and next(changes) in (at, at + 2):
                command.run("gc", url, "--older-than", "0", "--delete")
            return result

        version = 1
        with suppress(tq.AbortedError):
            save(tq.CheckpointManager(hooked(url, collect_twice)), 1, 2)
            version = 2
        collect(url)
        assert versions(tq.CheckpointManager(url)) == {1: version}
        if next(changes) <= at:
            break
    assert version == 2


def test_deaths_in_a_row_on_a_store_never_lose_the_step(s3):
    """Each attempt starts from what the last has left, and gets a little further."""
    tq.configure(io={"max_concurrency": 1})
    save(run := tq.CheckpointManager(s3.url), 1, 1)
    last = 1
    for at in itertools.count(step=11):
        version = last % 8 + 1
        struck = is_struck(
            "death", at, s3.url, lambda url, it=version: save(tq.CheckpointManager(url), 1, it)
        )
        found = versions(run)
        assert found in ({1: last}, {1: version})
        last = found[1]
        if not struck:
            break
    assert (last, tq.fs.listdir(s3.url)) == (version, ["step-00000001"])


def test_the_next_save_finishes_a_deletion_but_spares_an_upload(tmp_path):
    def die_at(operation, suffix):
        def hook(call, proceed):
            if call.operation == operation and call.path.endswith(suffix):
                raise tq.UnavailableError("the storage is gone")
            return proceed()

        return tq.CheckpointManager(hooked(tmp_path, hook), keep=1)

    save(run := tq.CheckpointManager(tmp_path, keep=1), 1, 1)
    save(die_at("delete_file", "config.json"), 2, 2)
    with pytest.raises(tq.UnavailableError):
        save(die_at("writable_file.close", "latest"), 3, 3)
    with pytest.raises(tq.FailedPreconditionError, match="step is unfinished"):
        tq.load(tmp_path / "step-00000003")
    assert (run.steps(), len(os.listdir(tmp_path))) == ([2], 3)
    save(run, 4, 4)
    assert sorted(os.listdir(tmp_path)) == ["step-00000003", "step-00000004"]
    assert "Left 1 item" in command.run("gc", tmp_path, "--delete").stdout
    assert "unfinished" in command.run("gc", tmp_path, "--older-than", "0", "--delete").stdout
    assert os.listdir(tmp_path) == ["step-00000004"]


def test_a_rewind_that_is_killed_leaves_an_earlier_run(tmp_path):
    run = tq.CheckpointManager(tmp_path / "before")
    for step, kind in enumerate([save, save_tensors, save], start=1):
        kind(run, step, step)
    seen = []
    for at in itertools.count():
        url = shutil.copytree(tmp_path / "before", tmp_path / str(at))
        struck = is_struck("SIGKILL", at, url, lambda url: tq.CheckpointManager(url).rewind(1))
        seen.append(list(versions(tq.CheckpointManager(url))))
        collect(url)
        if not struck:
            break
    assert [steps for steps, _ in itertools.groupby(seen)] == [[1, 2, 3], [1, 2], [1]]


def copy(source, target):
    assert command.run("cp", "-r", f"{source}/.", target).exit_code == 0


@pytest.mark.parametrize("replaces", [False, True], ids=["new", "replacing"])
@pytest.mark.parametrize(
    "how", [copy, lambda *ends: tq.sync(*ends, delete=True)], ids=["cp", "sync"]
)
def test_a_copy_that_is_killed_shows_no_part_of_a_step(tmp_path, how, replaces):
    save(tq.CheckpointManager(source := tmp_path / "source"), 1, 2)
    (tmp_path / "before").mkdir()
    if replaces:
        save(tq.CheckpointManager(tmp_path / "before"), 1, 1)
    for at in itertools.count():
        url = shutil.copytree(tmp_path / "before", tmp_path / str(at))
        struck = is_struck("SIGKILL", at, url, lambda url: how(source, url))
        run = tq.CheckpointManager(url)
        # Neither tool keeps a step in service while it replaces it, but both say so.
        with suppress(tq.FailedPreconditionError, *[tq.DataLossError] * replaces):
            assert versions(run) in ({}, {1: 1}, {1: 2})
        how(source, url)
        assert versions(run) == {1: 2}
        if not struck:
            break
