import errno
import os
import tracemalloc
from pathlib import Path

import pytest

import tensorquay as tq
from tests.support.watched import read, write


@pytest.fixture
def tree(folder):
    tq.fs.makedirs(f"{folder}/sub/deep")
    for name in ("w1", "w[1]", "sub/a.bin", "sub/deep/b.bin"):
        write(f"{folder}/{name}", name.encode())
    return folder


def test_listings_are_sorted_and_carry_stats(tree):
    assert tq.fs.listdir(tree) == ["sub", "w1", "w[1]"]
    assert tq.fs.scandir(tree)["w[1]"] == tq.fs.stat(f"{tree}/w[1]")
    assert tq.fs.stat(f"{tree}/w[1]").size == 4
    answers = [(tq.fs.exists(f"{tree}/{p}"), tq.fs.isdir(f"{tree}/{p}")) for p in ("sub", "w1/x")]
    assert answers == [(True, True), (False, False)]


def test_a_walk_goes_top_down_and_can_be_pruned(tree):
    seen = []
    for folder, directories, files in tq.fs.walk(tree):
        seen.append((folder, list(directories), files))
        directories[:] = [name for name in directories if name != "deep"]
    assert seen == [(tree, ["sub"], ["w1", "w[1]"]), (f"{tree}/sub", ["deep"], ["a.bin"])]


def test_a_walk_asks_for_nothing_file_by_file(watched):
    write(f"{watched.url}/sub/file", b"")
    assert len(list(tq.fs.walk(watched.url))) == 2
    assert watched.count("stat") == 0


def test_only_glob_treats_characters_specially(tree):
    assert tq.fs.glob(f"{tree}/w[1]") == [f"{tree}/w1"]
    assert tq.fs.glob(f"{tree}/**/*.bin") == [f"{tree}/sub/a.bin", f"{tree}/sub/deep/b.bin"]
    tq.fs.remove(f"{tree}/w[1]")
    assert tq.fs.listdir(tree) == ["sub", "w1"]


def test_the_working_directory_is_no_part_of_a_pattern(tmp_path, monkeypatch):
    (tmp_path / "run[1]").mkdir()
    monkeypatch.chdir(tmp_path / "run[1]")
    write("a::b", b"")
    assert tq.fs.glob("*") == [str(tmp_path / "run[1]" / "a::b")]


def test_directories_are_made_and_removed(tree):
    tq.fs.makedirs(f"{tree}/sub")
    with pytest.raises(tq.AlreadyExistsError):
        tq.fs.mkdir(f"{tree}/sub")
    with pytest.raises(tq.FailedPreconditionError):
        tq.fs.rmdir(f"{tree}/sub")
    tq.fs.rmtree(f"{tree}/sub")
    assert tq.fs.listdir(tree) == ["w1", "w[1]"]


@pytest.mark.parametrize("doomed", ["doomed", "doomed/link", "doomed/link/"])
def test_rmtree_follows_no_symbolic_link(tmp_path, doomed):
    for name in ("kept", "doomed"):
        (tmp_path / name).mkdir()
    kept = write(tmp_path / "kept" / "file", b"kept")
    (tmp_path / "doomed" / "link").symlink_to(tmp_path / "kept")
    tq.fs.rmtree(f"{tmp_path}/{doomed}")
    assert (kept.read_bytes(), os.path.lexists(tmp_path / "doomed/link")) == (b"kept", False)


def test_an_outage_is_not_taken_for_absence(watched):
    tq.configure(io={"retries": 0})
    watched.fail("stat", ConnectionResetError())
    for question in (tq.fs.exists, tq.fs.isdir):
        with pytest.raises(tq.UnavailableError):
            question(watched.url)


def test_a_url_that_pathlib_has_mangled_is_explained():
    with pytest.raises(tq.InvalidArgumentError, match="pathlib"):
        tq.fs.exists(Path("s3://bucket/key"))


@pytest.mark.parametrize("operation", [tq.fs.copy, tq.fs.rename])
class TestTransfers:
    def test_the_target_is_replaced_within_and_between_schemes(self, operation, tree, watched):
        for source, target in [("w1", f"{tree}/w[1]"), ("sub/a.bin", f"{watched.url}/a")]:
            assert read(write(target, b"old")) == b"old"
            operation(f"{tree}/{source}", target)
            assert read(target) == source.encode()
            assert tq.fs.exists(f"{tree}/{source}") == (operation is tq.fs.copy)

    def test_a_file_survives_a_transfer_onto_itself(self, operation, tree):
        operation(f"{tree}/w1", f"{tree}/sub/../w1")
        assert read(f"{tree}/w1") == b"w1"

    def test_two_schemes_that_reach_one_file_lose_nothing(self, operation, tmp_path):
        tq.register_fsspec("disk", "file")
        path = write(tmp_path / "file", b"data")
        (tmp_path / "link").symlink_to("file")
        for source, target in [("file", "file"), ("file", "link"), ("link", "file")]:
            operation(tmp_path / source, f"disk://{tmp_path}/{target}")
            assert read(tmp_path / target) == path.read_bytes() == b"data"

    def test_a_failure_loses_neither_side(self, operation, tmp_path, watched):
        source, target = write(tmp_path / "file", b"new"), write(f"{watched.url}/old", b"old")
        watched.fail("writable_file.close", PermissionError())
        with pytest.raises(tq.PermissionDeniedError):
            operation(source, target)
        assert (read(source), read(target)) == (b"new", b"old")


def test_a_rename_across_disks_copies_and_deletes(tmp_path, monkeypatch):
    source, replace = write(tmp_path / "source", b"data"), os.replace

    def across_disks(old, new):
        if old == str(source):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        replace(old, new)

    monkeypatch.setattr(os, "replace", across_disks)
    tq.fs.rename(source, tmp_path / "target")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"target": b"data"}


def test_a_copy_between_schemes_holds_no_more_than_the_buffer_budget(tmp_path, watched):
    tq.configure(io={"max_buffer_bytes": "16MiB"})
    data = os.urandom(1 << 20) * 64
    source = write(f"{watched.url}/large", data)
    tracemalloc.start()
    try:
        tq.fs.copy(source, tmp_path / "copy")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        tq.fs.remove(source)
    assert peak < 16 << 20
    assert (tmp_path / "copy").read_bytes() == data


def test_a_copy_within_s3_moves_no_bytes_through_us(s3_relay):
    data = os.urandom(1 << 20)
    s3_relay.put("source", data)
    tq.fs.copy(f"{s3_relay.url}/source", f"{s3_relay.url}/target")
    assert s3_relay.get("target") == data
    assert sum(request.sent_bytes + request.body_bytes for request in s3_relay.requests) < 10_000


@pytest.mark.parametrize("operation", [tq.fs.copy, tq.fs.rename])
def test_a_fault_of_the_target_is_not_blamed_on_the_source_alone(tmp_path, operation):
    (tmp_path / "source").write_bytes(b"data")
    with pytest.raises(tq.NotFoundError, match="missing/target"):
        operation(tmp_path / "source", tmp_path / "missing/target")
