"""Whatever happens to a save, and whenever, a reader finds the old checkpoint or the new one."""

import itertools
import os
import signal
from contextlib import suppress

import pytest

import tensorquay as tq
from tensorquay.filesystems._core.retry import RetryPolicy
from tests.support.command import run
from tests.support.saves import (
    INDEX,
    Folder,
    SingleFile,
    Steps,
    files_under,
    hooked,
    may_change_storage,
    reaches_storage,
)
from tests.support.saves import root as root

pytestmark = [
    pytest.mark.filterwarnings("ignore:.* is saved, but"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]

_CHANGES = ("writable_file.close", "delete_file", "delete_dir", "recursively_create_dir")


@pytest.fixture(autouse=True)
def _no_backoff(monkeypatch):
    monkeypatch.setattr(RetryPolicy, "_delay", staticmethod(lambda *_: 0))


def name_of(parameter):
    return parameter if isinstance(parameter, str) else type(parameter).__name__


LAYOUTS = SingleFile(), Folder(), Steps()
each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=name_of)


class Died(BaseException):
    pass


class Fault:
    """A hook that strikes at moment number `at`: before an operation, or just after a change."""

    def __init__(self, kind):
        self.kind = kind
        self.arm(None)

    def arm(self, at):
        self.at, self.struck, self._count = at, None, itertools.count()

    def __call__(self, call, proceed):
        if not reaches_storage(call):
            return proceed()
        if self.struck and self.kind in ("death", "outage"):  # Nothing more reaches the storage.
            self._strike()
        if self.kind in ("death", "SIGKILL") and not may_change_storage(call):
            return proceed()
        if next(self._count) != self.at:
            if call.operation not in _CHANGES or next(self._count) != self.at:
                return proceed()
            with suppress(tq.Error, OSError):
                proceed()
        self.struck = call
        return self._strike()

    def _strike(self):
        if self.kind == "SIGKILL":
            os.kill(os.getpid(), signal.SIGKILL)
        errors = {"death": Died, "ctrl-c": KeyboardInterrupt, "denial": tq.PermissionDeniedError}
        raise errors.get(self.kind, tq.UnavailableError)("injected")


def check_each_strike(layout, root, save_with_fault):
    """`save_with_fault(at, name)` saves version 2 over 1, and gives (struck, succeeded)."""
    outcomes, name = set(), None
    for at in itertools.count():
        if name is None:
            name = f"case-{at}"
            layout.save(url := f"{root}/{name}", 1)
        struck, succeeded = save_with_fault(at, name)
        found = layout.read(url)
        assert found == 2 if succeeded else found in (1, 2), (at, struck)
        if not struck:
            break
        outcomes.add(found)
        if len(files_under(url)) != layout.files_when_tidy:
            layout.save(url, 3)  # What the fault left is in nobody's way.
            assert run("gc", url, "--older-than", "0", "--delete").exit_code == 0
            assert (layout.read(url), len(files_under(url))) == (3, layout.files_when_tidy)
            name = None
        elif found == 2:
            name = None
    return outcomes


@pytest.mark.parametrize(
    ("root", "kind", "layout"),
    [
        *itertools.product(["local"], ["denial", "blip", "outage", "ctrl-c"], LAYOUTS),
        *itertools.product(["s3"], ["death"], LAYOUTS),  # Locally, a real SIGKILL does that.
        *itertools.product(["s3"], ["denial"], [SingleFile(), Folder()]),
    ],
    indirect=["root"],
    ids=name_of,
)
def test_a_fault_at_any_operation_leaves_the_old_or_the_new(root, layout, kind):
    tq.configure(io={"retries": 1})
    fault = Fault(kind)
    faulty = hooked(root, fault)

    def save(at, name):
        fault.arm(at)
        try:
            layout.save(f"{faulty}/{name}", 2)
        except (tq.Error, Died, KeyboardInterrupt):
            return fault.struck, False
        return fault.struck, True

    assert check_each_strike(layout, root, save) == {1, 2}


@each_layout
def test_sigkill_at_any_operation_leaves_the_old_or_the_new(tmp_path, layout):
    fault = Fault("SIGKILL")
    faulty = hooked(tmp_path, fault)

    def save(at, name):
        if (child := os.fork()) == 0:
            try:
                fault.arm(at)
                layout.save(f"{faulty}/{name}", 2)
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0, status == 0

    assert check_each_strike(layout, str(tmp_path), save) == {1, 2}


@each_layout
def test_an_answer_lost_to_any_s3_change_leaves_the_old_or_the_new(s3_relay, layout):
    def save(at, name):
        count = itertools.count()
        fault = s3_relay.inject(
            "lost_reply", when=lambda r: r.method not in ("GET", "HEAD") and next(count) == at
        )
        try:
            layout.save(f"{s3_relay.url}/{name}", 2)
        except tq.Error:
            return fault.reached.is_set(), False
        finally:
            s3_relay.reset()
        return fault.reached.is_set(), True

    assert 2 in check_each_strike(layout, s3_relay.url, save)


def test_a_commit_whose_answer_is_lost_is_read_back_and_not_sent_again(root):
    commits = []

    def lose_the_answer(call, proceed):
        result = proceed()
        if call.operation == "writable_file.close" and call.path.endswith(INDEX):
            commits.append(call)
            raise tq.UnavailableError("connection reset")
        return result

    Folder().save(f"{root}/x", 1)
    Folder().save(hooked(f"{root}/x", lose_the_answer), 2)
    assert len(commits) == 1
    assert Folder().read(f"{root}/x") == 2
    assert len(files_under(f"{root}/x")) == 3


def test_a_commit_in_doubt_does_not_come_back_over_a_later_writer(root):
    url = f"{root}/x"

    def overtake_and_lose_the_answer(call, proceed):
        result = proceed()
        if call.operation == "writable_file.close" and call.path.endswith(INDEX):
            Folder().save(url, 3)
            raise tq.UnavailableError("connection reset")
        return result

    Folder().save(url, 1)
    with pytest.raises(tq.AbortedError, match="another writer"):
        Folder().save(hooked(url, overtake_and_lose_the_answer), 2)
    assert Folder().read(url) == 3


def test_a_save_whose_shard_was_deleted_meanwhile_does_not_commit(root):
    url, closed = f"{root}/x", []

    def delete_a_shard(call, proceed):
        result = proceed()
        if call.operation == "writable_file.close" and call.path.endswith("-00001.safetensors"):
            closed.append(name := call.path.rpartition("/")[2])
            tq.fs.remove(f"{url}/{name}")
        return result

    Folder().save(url, 1)
    with pytest.raises(tq.AbortedError, match="is missing") as raised:
        Folder().save(hooked(url, delete_a_shard), 2)
    assert closed[0] in str(raised.value)
    assert Folder().read(url) == 1
    assert len(files_under(url)) == 3


@pytest.mark.parametrize("remains", [b"", bytes(4), b'{"metadata":{"tensorquay.index_ch'])
def test_a_save_replaces_an_index_of_ours_that_was_wiped_or_cut(tmp_path, remains):
    Folder().save(tmp_path, 1)
    (tmp_path / INDEX).write_bytes(remains)
    Folder().save(tmp_path, 2)
    assert Folder().read(tmp_path) == 2


def test_a_save_leaves_another_tools_damaged_index_alone(tmp_path):
    (tmp_path / INDEX).write_bytes(b'{"weight_map": {"a": "mod')
    with pytest.raises(tq.FailedPreconditionError):
        Folder().save(tmp_path, 1)
    assert os.listdir(tmp_path) == [INDEX]
