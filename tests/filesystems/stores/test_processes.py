"""Open files across `fork` and pickling."""

import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor

import pytest

import tensorquay as tq

MIB = 1 << 20

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")


def run_in_fork(check):
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


def test_both_sides_read_on_after_a_fork_in_the_middle_of_a_fetch(store, data):
    def child():
        assert file.read(0, 9) == data[:9]
        with tq.open_writable(store / "from the child") as writer:
            writer.append(b"hello")

    store.put("file", data)
    with tq.open_random_access(store / "file") as file:
        stall, results = store.inject("stall", when=store.is_read, after=1000), []
        fetch = threading.Thread(target=lambda: results.append(file.read(0, MIB)))
        fetch.start()
        assert stall.reached.wait(120)
        run_in_fork(child)
        stall.release.set()
        fetch.join()
        assert results == [data[:MIB]]
        assert file.read(3 * MIB, 9) == data[3 * MIB :][:9]
    assert (store.get("from the child"), tq.stats().retries) == (b"hello", 0)


def test_a_child_does_not_read_a_newer_version(store, data):
    def child():
        with pytest.raises(tq.AbortedError):
            file.read(0, 9)

    store.put("file", data)
    with tq.open_random_access(store / "file") as file:
        store.put("file", data[::-1])
        run_in_fork(child)


def test_a_child_leaves_the_parents_upload_alone(store, large):
    with tq.open_writable(store / "file") as file:
        file.append(large)
        run_in_fork(file.abort)
    assert store.get("file") == large


def test_a_pickled_reader_keeps_its_options_and_its_version(source, data):
    source.put("file", data)
    with tq.open_random_access(source / "file") as file:
        pickled = pickle.dumps(file)
    tq.configure(filesystems={source.scheme: None})
    assert pickle.loads(pickled).read(5, 9) == data[5:14]
    source.put("file", data[::-1])
    with pytest.raises(tq.AbortedError):
        pickle.loads(pickled).read(2 * MIB, 9)


@pytest.mark.parametrize("source", ["obstore"], indirect=True)
def test_obstore_refuses_a_forked_child_and_serves_the_parent_on(source, data):
    def child():
        for operation in lambda: file.read(2 * MIB, 9), lambda: tq.fs.stat(source / "file"):
            with pytest.raises(tq.FailedPreconditionError, match=r"forked process.*spawn"):
                operation()
        with tq.open(source / "file", "rb", storage_options={"engine": "s3fs"}) as usual:
            assert usual.read() == data

    source.put("file", data)
    with tq.open_random_access(source / "file") as file:
        assert file.read(0, 9) == data[:9]
        run_in_fork(child)
        assert file.read(2 * MIB, 9) == data[2 * MIB :][:9]


@pytest.mark.parametrize("source", ["obstore"], indirect=True)
def test_obstore_works_in_a_spawned_child(source, data):
    source.put("file", data)
    context = multiprocessing.get_context("spawn")
    with tq.open_random_access(source / "file") as file, ProcessPoolExecutor(1, context) as child:
        assert child.submit(file.read, 5, 9).result() == data[5:14]
    (read,) = source.sent(source.is_read)
    assert "Botocore" not in read.headers["user-agent"]
