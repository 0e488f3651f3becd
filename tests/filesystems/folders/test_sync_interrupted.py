"""Whatever happens to a sync, or runs beside it, nobody reads a mix of two versions."""

import itertools
import os
import shutil
import signal
import threading
from contextlib import suppress

import pytest

import tensorquay as tq
from tensorquay.filesystems._folders import sync_marks
from tests.support.command import run
from tests.support.mirrors import MANIFEST, SHARDS, bodies_moved, manifest_of, model, put, tree
from tests.support.mirrors import quick as quick
from tests.support.saves import (
    INDEX,
    hooked,
    may_change_storage,
    reaches_storage,
    state,
    version_of,
)
from tests.support.saves import root as root

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "error::UserWarning")

_CHANGES = ("writable_file.close", "delete_file", "create_dir", "recursively_create_dir")


def files(version):
    return {**model(version), **model(version, "unet/"), f"only-in-{version}/x": b""}


@pytest.fixture
def sources(tmp_path_factory):
    tq.configure(io={"retries": 0, "max_concurrency": 1})  # This fixes the order of operations.
    return {it: put(tmp_path_factory.mktemp("source"), files(it)) for it in (1, 2, 3)}


class At:
    """A hook that runs `action` before the operation of this number, and with `lasts` after it."""

    def __init__(self, number, action, counts=reaches_storage, lasts=False):
        self._left, self._action, self._counts, self._lasts = number, action, counts, lasts
        self.has_fired = False

    def __call__(self, call, proceed):
        if self._counts(call):
            self._left -= 1
            if self._left == -1 or (self._lasts and self._left < 0):
                self.has_fired = True
                self._action()
        return proceed()


def die():
    raise tq.UnavailableError("the process is dead")


def is_change(call):
    return call.operation in _CHANGES


def closing(suffix):
    return lambda call: call.operation == "writable_file.close" and call.path.endswith(suffix)


def stop_at(suffix, source, mirror):
    with pytest.raises(tq.UnavailableError):
        tq.sync(source, hooked(mirror, At(0, die, closing(suffix), lasts=True)), delete=True)


def opened(url):
    with tq.open_checkpoint(url) as checkpoint:
        return version_of({name: handle[...] for name, handle in checkpoint.items()})


def whole_version(folder):
    found = {name: data for name, data in tree(folder).items() if not name.endswith(".tq-tmp")}
    (version,) = (it for it in (1, 2, 3) if found == files(it))
    return version


def all_readers(mirror, scratch):
    """What each reader gets: a version, or "unfinished"."""

    def synced():
        tq.sync(mirror, scratch / "synced")
        return whole_version(scratch / "synced")

    def snapshot():
        tq.configure(cache={"disk_max_bytes": "1GiB"})  # `verify` has turned the disk tier off.
        return whole_version(tq.snapshot(mirror))

    def by_command(*arguments):
        if (result := run(*arguments)).exit_code:
            assert result.exit_code == 2
            raise tq.FailedPreconditionError(result.stdout + result.stderr)
        return whole_version(scratch / "copied" if arguments[0] == "cp" else mirror)

    def outcome(reader):
        try:
            return reader()
        except tq.FailedPreconditionError as error:
            return "unfinished" if "is unfinished" in str(error) else error

    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    top = [
        lambda: version_of(tq.load(mirror)),
        lambda: opened(f"{mirror}/{INDEX}"),
        lambda: by_command("verify", mirror),
        lambda: by_command("cp", "-r", mirror, scratch / "copied"),
        synced,
        snapshot,
    ]
    (answer,) = {outcome(reader) for reader in top}
    (inner,) = {
        outcome(lambda url=url: opened(f"{mirror}/{url}")) for url in ("unet", f"unet/{INDEX}")
    }
    assert inner == answer or (answer == "unfinished" and inner in (1, 2))
    return answer


def killed_sync(source, mirror, number):
    if (child := os.fork()) == 0:
        try:
            hook = At(number, lambda: os.kill(os.getpid(), signal.SIGKILL), may_change_storage)
            tq.sync(source, hooked(mirror, hook), delete=True)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


@pytest.mark.parametrize("had_manifest", [True, False])
def test_a_sync_killed_at_each_operation_leaves_no_mix(sources, tmp_path, had_manifest):
    mirror, seen = tmp_path / "m", []
    for number in itertools.count():
        tq.sync(sources[1], mirror, delete=True)
        if not had_manifest:
            os.remove(mirror / MANIFEST)
        was_killed = killed_sync(sources[2], mirror, number)
        if os.path.exists(mirror / MANIFEST):
            seen.append(all_readers(mirror, tmp_path / "scratch"))
        else:
            seen.append(version_of(tq.load(mirror)))
        arrived = {name for name, content in tree(mirror).items() if files(2).get(name) == content}
        assert set(tq.sync(sources[2], mirror, delete=True).skipped) == arrived
        assert tree(mirror, manifests=True).keys() == {*files(2), MANIFEST}
        assert whole_version(mirror) == 2
        if not was_killed:
            break
        shutil.rmtree(mirror)
    assert [answer for answer, _ in itertools.groupby(seen)] == [1, "unfinished", 2]


def test_a_sync_to_s3_that_stops_at_each_change_leaves_no_mix(sources, s3, tmp_path):
    mirror, seen = f"{s3.url}/m", []
    for number in itertools.count():
        tq.sync(sources[1], mirror, delete=True)
        hook = At(number, die, is_change, lasts=True)
        with suppress(tq.UnavailableError):
            tq.sync(sources[2], hooked(mirror, hook), delete=True)
        seen.append(all_readers(mirror, tmp_path / "scratch"))
        tq.sync(sources[2], mirror, delete=True)
        assert tree(mirror, manifests=True).keys() == {*files(2), MANIFEST}
        if not hook.has_fired:
            break
    assert [answer for answer, _ in itertools.groupby(seen)] == [1, "unfinished", 2]


def test_a_first_sync_that_stops_is_not_taken_for_an_empty_folder(sources, root):
    stop_at(SHARDS["b"], sources[1], f"{root}/m")
    for url in ("m", "m/unet", f"m/{INDEX}", "m/model.safetensors"):
        with pytest.raises(tq.FailedPreconditionError, match="unfinished"):
            tq.load(f"{root}/{url}")


def test_a_run_whose_first_sync_stopped_does_not_start_from_scratch(tmp_path):
    tq.CheckpointManager(tmp_path / "run").save(1, state(1))
    stop_at(INDEX, tmp_path / "run", tmp_path / "m")
    with pytest.raises(tq.FailedPreconditionError, match="unfinished"):
        tq.CheckpointManager(tmp_path / "m").latest_step()


def load_folder(url, scratch):
    return version_of(tq.load(url))


def copy_folder(url, scratch):
    if run("cp", "-r", url, scratch).exit_code:
        raise tq.AbortedError("the copy failed")
    return version_of(tq.load(scratch)) if url.endswith("unet") else whole_version(scratch)


def sync_folder(url, scratch):
    tq.sync(url, scratch, delete=True)
    return version_of(tq.load(scratch)) if url.endswith("unet") else whole_version(scratch)


@pytest.mark.parametrize("start", ["mirror", "plain folder", "subfolder"])
@pytest.mark.parametrize("finishes", [True, False])
@pytest.mark.parametrize(
    "read",
    [load_folder, lambda url, _: opened(f"{url}/{INDEX}"), copy_folder, sync_folder],
    ids=["load", "open the index", "cp", "sync"],
)
def test_a_reader_that_a_sync_overtakes_gets_no_mix(sources, tmp_path, read, finishes, start):
    def overtake():
        if finishes:
            tq.sync(sources[2], mirror, delete=True)
        else:
            below = "unet/" if start == "subfolder" else "m/"
            stop_at(below + SHARDS["b"], sources[2], mirror)

    def in_another_thread():  # The reader may be in the middle of a batch of requests.
        thread = threading.Thread(target=overtake)
        thread.start()
        thread.join()

    def looks(call):
        return call.operation in ("new_random_access_file", "get_children", "stat")

    mirror, seen = tmp_path / "m", set()
    for number in itertools.count():
        shutil.rmtree(tmp_path)
        put(mirror, files(1)) if start == "plain folder" else tq.sync(sources[1], mirror)
        hook = At(number, in_another_thread, looks)
        url = hooked(mirror, hook, "reading") + ("/unet" if start == "subfolder" else "")
        with suppress(tq.AbortedError, tq.FailedPreconditionError):
            seen.add(read(url, tmp_path / "scratch"))
        if not hook.has_fired:
            break
    assert seen == ({1, 2} if finishes else {1})


def test_of_two_syncs_at_once_the_later_wins_or_the_folder_stays_unfinished(sources, tmp_path):
    mirror, seen = tmp_path / "m", set()
    for number in itertools.count():
        tq.sync(sources[1], mirror, delete=True)
        hook = At(number, lambda: tq.sync(sources[3], mirror, delete=True), is_change)
        with suppress(tq.AbortedError):
            tq.sync(sources[2], hooked(mirror, hook), delete=True)
        with suppress(tq.FailedPreconditionError, tq.DataLossError):
            seen.add(version_of(tq.load(mirror)))
        with suppress(tq.FailedPreconditionError, tq.DataLossError):
            seen.add(version_of(tq.load(mirror / "unet")))
        if run("verify", mirror).exit_code == 0:
            assert whole_version(mirror) in (2, 3)
        if not hook.has_fired:
            break
    assert 2 in seen


def test_a_sync_that_another_has_overtaken_stops_and_changes_nothing(sources, tmp_path):
    def is_a_shard(call):
        return call.operation == "new_writable_file" and call.path.endswith(SHARDS["b"])

    hook = At(0, lambda: tq.sync(sources[3], tmp_path, delete=True), is_a_shard)
    with pytest.raises(tq.AbortedError, match="another sync"):
        tq.sync(sources[2], hooked(tmp_path, hook))
    assert version_of(tq.load(tmp_path)) == whole_version(tmp_path) == 3


@pytest.mark.parametrize("side", ["source", "target"])
def test_a_folder_that_changes_during_the_sync_is_synced_again(sources, tmp_path, side):
    changed = sources[1] if side == "source" else tmp_path
    hook = At(0, lambda: put(changed, model(2)), closing(f"{tmp_path.name}/{SHARDS['b']}"))
    tq.sync(sources[1], hooked(tmp_path, hook))
    assert tree(tmp_path) == tree(sources[1])
    assert version_of(tq.load(tmp_path)) == (2 if side == "source" else 1)


def test_a_source_that_never_rests_is_named_and_can_be_excluded(sources, tmp_path):
    def log():
        with open(f"{sources[1]}/train.log", "a") as file:
            file.write("more\n")

    log()
    busy = hooked(tmp_path, At(0, log, closing("train.log"), lasts=True))
    with pytest.raises(tq.AbortedError, match=r"train\.log: it kept changing"):
        tq.sync(sources[1], busy)
    with pytest.raises(tq.FailedPreconditionError, match="unfinished"):
        tq.load(tmp_path)
    with pytest.warns(UserWarning, match=r"train\.log"):
        assert tq.sync(sources[1], busy, exclude="*.log").copied == []
    assert version_of(tq.load(tmp_path)) == 1


def test_a_narrower_rerun_cannot_declare_a_mix_finished(sources, tmp_path):
    tq.sync(sources[1], tmp_path)
    stop_at(SHARDS["b"], sources[2], tmp_path)
    with pytest.raises(tq.FailedPreconditionError, match="which this one leaves out"):
        tq.sync(sources[2], tmp_path, include="*.json")
    assert manifest_of(tmp_path)["state"] == "unfinished"


def test_a_failure_before_the_first_change_leaves_the_mirror_in_service(sources, root):
    def deny(call, proceed):
        if call.operation.startswith("random_access_file.read"):
            raise tq.PermissionDeniedError("gated")
        return proceed()

    tq.sync(sources[1], mirror := f"{root}/m")
    before = tree(mirror, manifests=True)
    larger = put(f"{root}/larger", {"unet/config.json": b"another size"})
    with pytest.raises(tq.PermissionDeniedError):
        tq.sync(hooked(larger, deny), mirror)
    assert tree(mirror, manifests=True) == before


@pytest.mark.parametrize("how", ["Ctrl-C", "kill"])
def test_a_rerun_does_not_read_what_was_noted_as_arrived(sources, tmp_path, monkeypatch, how):
    def interrupt():
        raise KeyboardInterrupt

    large = {name: bytes(1 << 16) for name in "abc"}
    source = put(tmp_path / "source", large)
    if how == "kill":
        monkeypatch.setattr(sync_marks, "_BYTES_BETWEEN_NOTES", 1)
    hook = At(0, die if how == "kill" else interrupt, closing("/c"))
    with pytest.raises((KeyboardInterrupt, tq.UnavailableError)):
        tq.sync(source, hooked(tmp_path / "m", hook))
    events = []
    with tq.trace(events.append):
        assert tq.sync(source, tmp_path / "m").copied == ["c"]
    assert bodies_moved(events) == {f"{source}/c", f"{tmp_path}/m/c"}
