import errno
import os
import pickle
import signal
import stat
import threading

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.filesystems._core.cancellation import cancellable, check_cancelled
from tests.support.watched import read, run_python, write


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk():
    """These tests keep the real `os.fsync`."""


@pytest.fixture
def url(folder):
    return write(f"{folder}/file", b"old")


def assert_untouched(url):
    assert read(url) == b"old"
    assert tq.fs.listdir(os.path.dirname(url)) == ["file"]


def test_only_close_publishes(url):
    with tq.open_writable(url) as file:
        data = bytearray(b"new")
        file.append(data)
        data[:] = b"xxx"
        file.append(np.array([0x4141], np.uint16))
        file.flush()
        file.sync()
        assert (file.tell(), read(url)) == (5, b"old")
    assert read(url) == b"newAA"
    file.close()
    with pytest.raises(tq.InvalidArgumentError, match="closed"):
        file.append(b"late")


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_leaves_the_old_file(url, error):
    with pytest.raises(error), tq.open_writable(url) as file:  # noqa: PT012
        file.append(b"half")
        raise error
    assert_untouched(url)


def test_close_after_abort_publishes_nothing(url):
    with tq.open_writable(url) as file:
        file.append(b"half")
        file.abort()
    assert_untouched(url)


def test_a_writer_that_ctrl_c_left_half_made_is_dropped_quietly(recwarn):
    tq.WritableFile.__new__(tq.WritableFile).__del__()
    assert not recwarn


def test_a_dropped_writer_warns_and_leaves_the_old_file(url):
    with pytest.warns(RuntimeWarning, match="without close"):
        tq.open_writable(url).append(b"half")
    assert_untouched(url)


def test_close_refuses_a_file_whose_write_failed(watched):
    url = write(f"{watched.url}/file", b"old")
    file = tq.open_writable(url)
    watched.fail("writable_file.append", OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(tq.ResourceExhaustedError):
        file.append(b"half")
    with pytest.raises(tq.FailedPreconditionError, match="earlier write failed"):
        file.close()
    assert_untouched(url)
    assert watched.count("writable_file.cleanup") == 2


def test_a_cancelled_writer_still_cleans_up(watched):
    cleaned, stop = [], threading.Event()
    file = tq.open_writable(f"{watched.url}/file")
    watched.hooks["writable_file.cleanup"] = lambda call, proceed: cleaned.append(check_cancelled())
    stop.set()
    with cancellable(stop), pytest.raises(tq.CancelledError):
        file.close()
    assert cleaned == [None]
    assert not tq.fs.exists(f"{watched.url}/file")


def test_of_two_exclusive_writers_the_first_to_close_wins(folder):
    first, second = (tq.open_writable(f"{folder}/file", exclusive=True) for _ in range(2))
    first.append(b"lost")
    second.append(b"old")
    second.close()
    with pytest.raises(tq.AlreadyExistsError):
        first.close()
    assert_untouched(f"{folder}/file")


def test_appending_keeps_what_is_there(url):
    with tq.open_appendable(url) as file:
        assert file.tell() == 3
        file.append(b"er")
        assert file.tell() == 5
    assert read(url) == b"older"


def test_a_writer_cannot_be_pickled(url):
    with tq.open_writable(url) as file, pytest.raises(tq.InvalidArgumentError):
        pickle.dumps(file)


def test_a_killed_writer_leaves_the_old_file(tmp_path):
    path = write(tmp_path / "file", b"old")
    code = """
        file = tq.open_writable(sys.argv[1])
        file.append(b"half")
        file.sync()
        os.kill(os.getpid(), 9)
    """
    assert run_python(code, path, check=False).returncode == -signal.SIGKILL
    assert path.read_bytes() == b"old"


def test_a_full_disk_is_reported_and_leaves_the_old_file(tmp_path, tmp_path_factory):
    path = write(tmp_path / "file", b"old")
    big = write(tmp_path_factory.mktemp("source") / "big", bytes(5000))
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        path, big = sys.argv[1:]

        def through(opener, method, data):
            with opener as file:
                getattr(file, method)(data)

        for attempt in (
            lambda: through(tq.open_writable(path), "append", bytes(5000)),
            lambda: through(tq.open(path, "wb"), "write", bytes(5000)),
            lambda: through(tq.open(path, "w"), "write", "a" * 5000),
            lambda: through(tq.open(path, "w"), "write", "a" * 500_000),
            lambda: tq.fs.copy(big, path),
        ):
            try:
                attempt()
            except tq.Error as error:
                print(error.code.name)
    """
    result = run_python(code, path, big)
    assert (result.stdout.split(), result.stderr) == (["RESOURCE_EXHAUSTED"] * 5, "")
    assert_untouched(str(path))


def test_at_exit_open_writers_are_discarded_and_appended_text_is_kept(s3, tmp_path):
    code = """
        os.chdir(sys.argv[2])
        upload, local, log = tq.open(sys.argv[1], "wb"), tq.open("file", "w"), tq.open("log", "a")
        upload.write(bytes(40 << 20))
        local.write("half")
        log.write("kept")
    """
    result = run_python(code, f"{s3.url}/file", tmp_path)
    assert result.stderr.count("without close") == 2
    assert (s3.keys(), s3.unfinished_uploads()) == ([], [])
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"log": "kept"}


def test_data_is_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    steps, fsync, replace = [], os.fsync, os.replace

    def recording_fsync(fd):
        status = os.fstat(fd)
        steps.append("sync folder" if stat.S_ISDIR(status.st_mode) else f"sync {status.st_size}")
        fsync(fd)

    monkeypatch.setattr(os, "fsync", recording_fsync)
    monkeypatch.setattr(os, "replace", lambda *paths: (steps.append("rename"), replace(*paths)))
    write(tmp_path / "file", b"12345")
    assert steps == ["sync 5", "rename", "sync folder"]


def test_a_failed_sync_leaves_the_old_file(tmp_path, monkeypatch):
    def full(fd):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = write(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(tq.ResourceExhaustedError):
        write(path, b"new")
    assert_untouched(str(path))


def test_new_files_follow_the_umask_and_old_ones_keep_their_permissions(tmp_path):
    path = tmp_path / "file"
    before = os.umask(0o027)
    try:
        assert stat.S_IMODE(write(path, b"1").stat().st_mode) == 0o640
        path.chmod(0o764)
        assert stat.S_IMODE(write(path, b"2").stat().st_mode) == 0o764
    finally:
        os.umask(before)


def test_a_private_file_is_never_exposed_while_it_is_rewritten(tmp_path):
    write(tmp_path / "file", b"old").chmod(0o600)
    with tq.open_writable(tmp_path / "file"):
        assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [0o600] * 2


def test_a_read_only_file_is_not_replaced():
    code = """
        import tempfile
        tq.fs.exists(".")  # Loads the plugin while its code can be read.
        if os.getuid() == 0:  # Root may write to any file.
            os.setuid(65534)
        with tempfile.NamedTemporaryFile() as file:
            os.chmod(file.name, 0o444)
            try:
                tq.open_writable(file.name)
            except tq.PermissionDeniedError as error:
                print(error)
    """
    assert "the file is read-only" in run_python(code).stdout


@pytest.mark.parametrize("exists", [True, False])
def test_writes_go_through_a_symbolic_link(tmp_path, exists):
    (tmp_path / "elsewhere").mkdir()
    real, link = tmp_path / "elsewhere" / "real", tmp_path / "link"
    link.symlink_to("elsewhere/real")
    if exists:
        real.write_bytes(b"old")
    write(link, b"new")
    assert (link.is_symlink(), real.read_bytes()) == (True, b"new")


def test_the_longest_name_can_be_written(tmp_path):
    assert write(tmp_path / ("é" * 127), b"data").read_bytes() == b"data"


def test_a_relative_path_is_fixed_when_the_file_is_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tq.open_writable("file"):
        monkeypatch.chdir("/")
    assert os.listdir(tmp_path) == ["file"]
