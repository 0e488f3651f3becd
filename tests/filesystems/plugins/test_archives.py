import io
import itertools
import pickle
import random
import subprocess
import tarfile
import warnings
import zipfile
import zlib
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorquay as tq
from tensorquay.filesystems._plugins.archive import index
from tensorquay.filesystems._plugins.archive.crc import CrcChecker
from tests.support.reading import read, write
from tests.support.requirements import need_module, need_program
from tests.support.servers.http_server import Response

MIB = 1 << 20


def zipped(files, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stream.getvalue()


def tarred(files, compression=""):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def flipped(content, position):
    return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]


KINDS = {
    "zip": zipped,
    "zip deflate": lambda files: zipped(files, zipfile.ZIP_DEFLATED),
    "zip bzip2": lambda files: zipped(files, zipfile.ZIP_BZIP2),
    "zip lzma": lambda files: zipped(files, zipfile.ZIP_LZMA),
    "tar": tarred,
    **{f"tar {name}": lambda files, name=name: tarred(files, name) for name in ("gz", "bz2", "xz")},
}


@pytest.fixture
def put(tmp_path):
    """Creates or replaces the archive, and gives its path."""

    def put(content):
        write(tmp_path / "archive", content)
        return tmp_path / "archive"

    return put


@pytest.mark.parametrize("kind", KINDS)
def test_threads_read_any_part_of_a_member(put, kind, data):
    tq.configure(cache={"block_size": "16KiB"})
    content = data[:200_000]
    path = put(KINDS[kind]({"first": b"1", "folder/member": content, "empty": b""}))
    ranges = [(offset, 5000) for offset in random.Random(1).sample(range(195_000), 50)]
    with tq.open_random_access(f"{kind[:3]}://folder/member::{path}") as file:
        assert file.read_ranges(ranges) == [content[offset : offset + n] for offset, n in ranges]
        assert pickle.loads(pickle.dumps(file)).read(0, file.size) == content
    assert read(f"{kind[:3]}://empty::{path}") == b""


@pytest.mark.parametrize("kind", ["zip", "zip deflate", "tar gz"])
def test_a_sharded_checkpoint_loads_from_an_archive(put, tmp_path, kind):
    state = {name: np.full(300, ord(name), np.float32) for name in "abc"}
    tq.save(tmp_path / "model", state, max_shard_size=1500)
    files = {f"model/{path.name}": path.read_bytes() for path in (tmp_path / "model").iterdir()}
    np.testing.assert_equal(tq.load(f"{kind[:3]}://model::{put(KINDS[kind](files))}"), state)


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_a_stored_member_of_a_remote_archive_is_read_by_range(http_server, data, kind):
    need_module("aiohttp")
    tq.configure(cache={"block_size": "64KiB"})
    url = http_server.put("archive", KINDS[kind]({"before": data, "member": data}))
    assert read(f"{kind}://member::{url}", 2 * MIB, 9) == data[2 * MIB :][:9]
    assert http_server.body_bytes < MIB // 2
    http_server.reset()
    assert read(f"{kind}://member::{url}", 2 * MIB, 9) == data[2 * MIB :][:9]
    assert http_server.body_bytes == 0


@pytest.mark.parametrize("kind", ["zip deflate", "tar gz"])
def test_reading_backwards_unpacks_only_once(http_server, data, kind):
    need_module("aiohttp")
    tq.configure(cache={"max_bytes": 0})
    url = http_server.put("archive", KINDS[kind]({"member": data}))
    with tq.open_random_access(f"{kind[:3]}://member::{url}") as file:
        for offset in range(len(data) - 9, 0, -100_000):
            assert file.read(offset, 9) == data[offset : offset + 9]
    assert http_server.body_bytes < 1.1 * len(data)
    assert len(http_server.requests) < 20


def test_an_archive_within_an_archive_gets_its_options(http_server):
    need_module("aiohttp")
    inner = zipped({"member": b"abc"}, zipfile.ZIP_DEFLATED)
    url = f"zip://member::tar://inner.zip::{http_server.put('outer', tarred({'inner.zip': inner}))}"
    http_server.route = lambda request: None if "X-Key" in request.headers else Response(403)
    assert read(url, headers={"X-Key": "1"}) == b"abc"
    assert read(url, http={"headers": {"X-Key": "1"}}, s3={"anon": True}) == b"abc"
    with pytest.raises(tq.PermissionDeniedError):
        read(url)


def test_an_outage_under_the_parser_is_not_taken_for_damage(http_server):
    need_module("aiohttp")
    url = http_server.put("archive", zipped({"member": b"abc"}))
    http_server.fail(1000, status=503, method="GET")
    with pytest.raises(tq.UnavailableError, match="503"):
        read(f"zip://member::{url}")


@pytest.mark.parametrize("kind", ["zip", "zip deflate", "tar", "tar gz"])
def test_a_replaced_archive_is_seen_by_the_next_open_only(put, kind):
    url = f"{kind[:3]}://member::{put(KINDS[kind]({'member': b'old'}))}"
    with tq.open_random_access(url) as file:
        put(KINDS[kind]({"member": b"new"}))
        assert read(url) == b"new"
        assert file.read(0, 3) == b"old"


def test_a_relative_path_means_the_archive_in_the_working_directory(tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        write("my [1].zip", zipped({"member": name}))
        assert read("zip://member::my [1].zip") == read("zip://member", fo="my [1].zip")
        assert read("zip://member::my [1].zip") == name.encode()


@pytest.mark.parametrize("kind", ["zip", "zip deflate", "tar gz"])
def test_a_damaged_member_is_never_read_whole(put, data, kind):
    url = f"{kind[:3]}://member::{put(flipped(KINDS[kind]({'member': data}), 5000))}"
    for _ in range(2):  # The second time, some of its blocks are in the cache.
        with pytest.raises(tq.DataLossError, match="CRC"):
            read(url)


def test_opening_compressed_members_does_not_parse_the_directory_again(put, monkeypatch):
    path = put(KINDS["zip deflate"]({"a": b"1", "b": b"2"}))
    assert read(f"zip://a::{path}") == b"1"
    monkeypatch.delattr(zipfile, "ZipFile")
    assert read(f"zip://b::{path}") == b"2"


@pytest.mark.parametrize("stand_in", [{}, {"ZipExtFile": lambda: None}], ids=["gone", "changed"])
def test_members_are_read_and_checked_without_the_undocumented_class(
    put, data, stand_in, monkeypatch
):
    public = {name: getattr(zipfile, name) for name in zipfile.__all__}
    monkeypatch.setattr(index, "zipfile", SimpleNamespace(**public, **stand_in))
    whole = KINDS["zip deflate"]({"first": b"1", "member": data})
    assert read(f"zip://member::{put(whole)}") == data
    with pytest.raises(tq.DataLossError, match="CRC"):
        read(f"zip://member::{put(flipped(whole, 5000))}")


def test_a_tarfile_that_does_not_say_where_it_stopped_is_an_error(put, monkeypatch):
    path, members = put(tarred({"member": b"abc"})), tarfile.TarFile.__iter__

    def forgetful(archive):
        yield from members(archive)
        del archive.offset

    monkeypatch.setattr(tarfile.TarFile, "__iter__", forgetful)
    with pytest.raises(tq.Error, match="offset"):
        read(f"tar://member::{path}")


def test_a_sparse_member_is_refused(put):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("member")
        member.size, member.pax_headers = 1, {"GNU.sparse.map": "9,1", "GNU.sparse.size": "10"}
        archive.addfile(member, io.BytesIO(b"x"))
    with pytest.raises(tq.UnimplementedError, match="sparse"):
        read(f"tar://member::{put(stream.getvalue())}")


def test_a_damaged_stored_member_is_caught_across_files_and_out_of_order(put, data):
    url = f"zip://member::{put(flipped(zipped({'member': data}), 5000))}"
    for block in (3, 0, 2):
        read(url, block * MIB, 1)
    for _ in range(2):
        with pytest.raises(tq.DataLossError, match="CRC"):
            read(url)


@given(
    st.binary(min_size=1, max_size=300), st.lists(st.integers(0, 300), max_size=12), st.randoms()
)
def test_the_crc_checker_agrees_with_zlib_for_reads_in_any_order(content, cuts, generator):
    edges = sorted({0, len(content), *(cut % len(content) for cut in cuts)})
    ranges = [(start, end + generator.randrange(9)) for start, end in itertools.pairwise(edges)]
    generator.shuffle(ranges)

    def replay(crc):
        checker = CrcChecker(len(content), crc)
        for start, end in ranges:
            checker.record(start, [memoryview(content)[start:end]])
        return checker

    assert replay(zlib.crc32(content)).is_verified
    with pytest.raises(tq.DataLossError):
        replay(zlib.crc32(content) ^ 1)


@pytest.mark.parametrize(
    "kind", ["zip", "zip deflate", "zip bzip2", "zip lzma", "tar gz", "tar xz"]
)
def test_any_damage_gives_the_right_bytes_or_a_typed_error(kind):
    content = bytes(range(40)) * 2
    whole = KINDS[kind]({"member": content})
    for position in range(len(whole)):
        for damaged in (flipped(whole, position), whole[: position + 1]):
            write("memory://damaged", damaged)
            with suppress(tq.DataLossError, tq.NotFoundError, tq.UnimplementedError):
                assert read(f"{kind[:3]}://member::memory://damaged") == content


@pytest.mark.parametrize(
    "damage",
    [lambda whole: whole[:700], lambda whole: flipped(whole, 1536), lambda whole: b"<html>"],
)
def test_a_damaged_tar_is_not_taken_for_a_shorter_one(put, damage):
    path = put(damage(tarred({"first": bytes(600), "second": b"abc"})))
    with pytest.raises(tq.DataLossError):
        tq.fs.exists(f"tar://second::{path}")


def test_names_are_tidied_and_none_leads_out(put):
    names = ["./a/b", "/c", "a//d", "../out", "e/../../out", "empty/"]
    path = put(zipped(dict.fromkeys(names, b"")))
    assert [entry[1:] for entry in tq.fs.walk(f"zip://::{path}")] == [
        (["a", "empty"], ["c"]),
        ([], ["b", "d"]),
        ([], []),
    ]


def test_a_utf8_name_without_its_flag_is_understood(put):
    path = put(zipped({"caf..": b"abc"}).replace(b"caf..", "café".encode()))
    assert read(f"zip://café::{path}") == b"abc"


def test_the_later_of_two_members_with_one_name_stands(tmp_path):
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(tmp_path / "a", "w") as archive:
        archive.writestr("member", b"old")
        archive.writestr("member", b"new")
    assert read(f"zip://member::{tmp_path}/a") == b"new"


def test_links_in_a_tar_lead_to_its_members_only(tmp_path):
    (tree := tmp_path / "tree/snapshot").mkdir(parents=True)
    (tree.parent / "blob").write_bytes(b"abc")
    (tmp_path / "outside").write_bytes(b"private")
    (tree / "soft").symlink_to("../blob")
    (tree / "hard").hardlink_to(tree.parent / "blob")
    (tree / "out").symlink_to(tmp_path / "outside")
    subprocess.run([need_program("tar"), "czf", tmp_path / "a", "-C", tree.parent, "."], check=True)
    for name in ("blob", "snapshot/soft", "snapshot/hard"):
        assert read(f"tar://{name}::{tmp_path}/a") == b"abc"
    with pytest.raises(tq.UnimplementedError, match="link"):
        read(f"tar://snapshot/out::{tmp_path}/a")


def test_an_archive_cannot_be_changed(put):
    path = put(before := zipped({"member": b"abc"}))
    for change in (lambda url: write(url, b"new"), tq.fs.remove):
        with pytest.raises(tq.UnimplementedError):
            change(f"zip://member::{path}")
    assert path.read_bytes() == before


def test_a_url_without_its_archive_is_explained():
    with pytest.raises(tq.InvalidArgumentError, match="zip://member::"):
        read("zip://model.zip")
