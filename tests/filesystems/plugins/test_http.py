import gzip
import os
import zlib

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.filesystems._files.internal import open_internal
from tests.support.reading import read
from tests.support.requirements import need_module
from tests.support.servers.http_server import Response

need_module("aiohttp")

MIB = 1 << 20


def gets(server):
    return [request for request in server.requests if request.method == "GET"]


def test_a_small_read_fetches_one_block_and_nothing_the_second_time(http_server, data):
    url = http_server.put("file", data)
    assert read(url, 2 * MIB + 5, 1500) == data[2 * MIB + 5 :][:1500]
    assert [request.range for request in http_server.requests] == [None, "bytes=2097152-3145727"]
    http_server.reset()
    assert read(url, 2 * MIB + 5, 1500) == data[2 * MIB + 5 :][:1500]
    assert http_server.body_bytes == 0


def test_several_buffers_are_filled_by_one_request(http_server, data):
    tq.configure(cache={"max_bytes": 0})
    buffers = [memoryview(bytearray(size)) for size in (3, 0, 700_000, 11)]
    with open_internal(http_server.put("file", data)) as file:
        file.readv(9, buffers, bulk=True)
    assert b"".join(buffers) == data[9:700_023]
    assert len(gets(http_server)) == 1


def test_a_sharded_checkpoint_loads_and_its_shards_keep_the_query(http_server):
    state = {name: np.full(300, ord(name), np.float32) for name in "abc"}
    tq.save(http_server.root / "model", state, max_shard_size=1500)
    loaded = tq.load(f"{http_server.url}/model/model.safetensors.index.json?sig=a%2Fb")
    np.testing.assert_equal(loaded, state)
    assert all(request.path.endswith("?sig=a%2Fb") for request in http_server.requests)


@pytest.mark.parametrize("folder_status", [None, 404])
def test_a_checkpoint_loads_by_its_folder(http_server, folder_status):
    http_server.folder_status = folder_status
    tq.save(http_server.root / "model", {"w": np.arange(3)})
    assert tq.load(f"{http_server.url}/model")["w"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("/a%2fb/%7Ec?X-Sig=a%2Bb%3d&x=1+2&y", "/a%2fb/%7Ec?X-Sig=a%2Bb%3d&x=1+2&y"),
        ("//a/./b/../c;v=1", "//a/./b/../c;v=1"),
        ("/w[1]*.bin?q=[a]|b#part", "/w[1]*.bin?q=[a]|b"),
        ("/my model/é.bin?n=a b", "/my%20model/%C3%A9.bin?n=a%20b"),
        ("/half%20done now", "/half%20done%20now"),
    ],
)
def test_the_url_is_sent_as_it_was_typed(http_server, typed, sent):
    http_server.route = lambda request: Response(200, body=b"abc")
    assert read(http_server.url + typed) == b"abc"
    assert {request.path for request in http_server.requests} == {sent}


def test_files_that_differ_only_by_query_do_not_share_blocks(http_server, tmp_path):
    tq.configure(cache={"disk_dir": tmp_path})
    http_server.route = lambda request: Response(200, {"ETag": '"1"'}, request.path.encode())
    assert [read(f"{http_server.url}/get?id={n}") for n in (1, 2)] == [b"/get?id=1", b"/get?id=2"]


@pytest.mark.parametrize("head_status", [400, 403, 404, 405, 500, 501])
def test_a_server_that_refuses_head_is_asked_it_once(http_server, data, head_status):
    http_server.head_status = head_status
    url = http_server.put("file", data)
    assert tq.fs.stat(url).size == len(data)
    assert read(url, 7, 9) == data[7:16]
    assert [request.method for request in http_server.requests].count("HEAD") == 1
    assert http_server.body_bytes <= MIB + 2


def test_a_head_reply_that_claims_no_bytes_is_not_believed(http_server):
    http_server.route = lambda request: Response(200) if request.method == "HEAD" else None
    assert read(http_server.put("file", b"abc")) == b"abc"


@pytest.mark.parametrize("head_status", [None, 405])
def test_an_empty_file_reads_as_empty(http_server, head_status):
    http_server.head_status = head_status
    assert read(http_server.put("empty", b"")) == b""


HABITS = {
    "no ranges": {"ranges": False},
    "no length": {"ranges": False, "framing": "chunked"},
    "ends by closing": {"ranges": False, "framing": "close"},
    "compresses": {"gzip": True},
    "compresses without a length": {"gzip": True, "framing": "chunked", "etag": None},
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_server_without_ranges_sends_the_body_once(http_server, data, habit):
    tq.configure(cache={"block_size": "64KiB"})
    vars(http_server).update(HABITS[habit])
    offsets = range(len(data) - 100, 0, -150_000)
    with tq.open_random_access(http_server.put("file", data)) as file:
        assert file.size == len(data)
        parts = file.read_ranges([(offset, 100) for offset in offsets])
    assert parts == [data[offset : offset + 100] for offset in offsets]
    assert len(gets(http_server)) == 1


def test_ranges_work_without_a_content_length(http_server, data):
    http_server.framing = "chunked"
    assert read(http_server.put("file", data), 5, 5) == data[5:10]
    assert http_server.body_bytes <= MIB + 1


def raw_deflate(content):
    return zlib.compress(content, wbits=-15)


def gzip_in_two_members(content):
    return gzip.compress(content[:10]) + gzip.compress(content[10:])


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("gzip", gzip_in_two_members),
        ("deflate", zlib.compress),
        ("deflate", raw_deflate),
        ("utf-8", bytes),
    ],
)
def test_an_encoded_body_gives_the_bytes_of_the_file(http_server, name, encode):
    content = b"start" + bytes(3 * MIB - 5)
    body = encode(content)
    http_server.route = lambda request: Response(200, {"Content-Encoding": name}, body)
    assert tq.fs.stat(f"{http_server.url}/file").size == len(content)
    assert read(f"{http_server.url}/file") == content


def test_a_range_of_the_compressed_form_is_not_taken_for_the_file(http_server, data):
    url = http_server.put("file", gzip.compress(data, 1))
    http_server.rewrite = lambda request, reply: reply.headers.update({"Content-Encoding": "gzip"})
    assert read(url, MIB, 10) == data[MIB:][:10]


def test_a_server_that_compresses_only_its_get_replies_is_read(http_server, data):
    with tq.open_random_access(http_server.put("file", data)) as file:
        http_server.gzip = True
        assert file.read(MIB, 10) == data[MIB:][:10]


@pytest.mark.parametrize(
    ("name", "body", "error"),
    [
        ("gzip", gzip.compress(b"abc" * 99)[:-8] + bytes(8), tq.DataLossError),
        ("gzip", gzip.compress(b"abc" * 99)[:-9], tq.UnavailableError),
        ("br", b"anything", tq.UnimplementedError),
    ],
    ids=["bad checksum", "cut", "unknown encoding"],
)
def test_a_body_that_does_not_decode_is_an_error(http_server, name, body, error):
    http_server.route = lambda request: Response(200, {"Content-Encoding": name}, body)
    with pytest.raises(error):
        read(f"{http_server.url}/file")


def shift(reply):
    reply.headers["Content-Range"] = "bytes 1-1048576/3500001"


def shorten(reply):
    reply.headers["Content-Range"], reply.body = "bytes 0-9/3500001", reply.body[:10]


def shorten_silently(reply):
    reply.body = reply.body[:-1]


def lengthen(reply):
    reply.body += b"x"


def drop_the_range(reply):
    del reply.headers["Content-Range"]


@pytest.mark.parametrize(
    ("damage", "framing"),
    [
        *((damage, "length") for damage in (shift, shorten, shorten_silently, drop_the_range)),
        *((lengthen, framing) for framing in ("length", "chunked")),
    ],
)
def test_a_wrong_partial_reply_is_an_error(http_server, data, damage, framing):
    with tq.open_random_access(http_server.put("file", data)) as file:
        http_server.rewrite, http_server.framing = lambda request, reply: damage(reply), framing
        with pytest.raises(tq.DataLossError):
            file.read(0, 10)


@pytest.mark.parametrize("conditions", [True, False], ids=["honoured", "ignored"])
@pytest.mark.parametrize(
    ("etag", "last_modified"), [("strong", False), ("weak", False), (None, True)]
)
def test_a_file_replaced_between_reads_aborts(http_server, data, etag, last_modified, conditions):
    vars(http_server).update(etag=etag, last_modified=last_modified, conditions=conditions)
    url = http_server.put("file", data)
    os.utime(http_server.root / "file", (1e9, 1e9))
    with tq.open_random_access(url) as file:
        file.read(0, 1)
        http_server.put("file", data[::-1])
        with pytest.raises(tq.AbortedError, match="open it again"):
            file.read(3 * MIB, 1)
    assert read(url, 0, 9) == data[::-1][:9]


def test_a_read_is_conditional_on_the_etag(http_server):
    url = http_server.put("file", b"abc")
    read(url)
    assert gets(http_server)[0].headers["If-Match"] == tq.fs.stat(url).version


@pytest.mark.parametrize("new_size", [None, 10, 3_500_002], ids=["deleted", "shrunk", "grown"])
def test_without_validators_a_change_of_size_aborts(http_server, data, new_size):
    http_server.etag, http_server.last_modified = None, False
    with tq.open_random_access(http_server.put("file", data)) as file:
        http_server.put("file", bytes(new_size or 0))
        if new_size is None:
            (http_server.root / "file").unlink()
        with pytest.raises(tq.AbortedError):
            file.read(2 * MIB, 1)


@pytest.mark.parametrize("etag", ["weak", None])
def test_only_a_strong_etag_lets_blocks_outlive_their_file(http_server, tmp_path, etag):
    tq.configure(cache={"disk_dir": tmp_path})
    http_server.etag = etag
    for content in (b"old", b"new"):
        url = http_server.put("file", content)
        os.utime(http_server.root / "file", (1, 1))
        assert tq.fs.stat(url) == tq.FileStat(3, 10**9, version=None)
        assert read(url) == content
    assert not [
        path for path in tmp_path.rglob("*") if path.is_file() and b"old" in path.read_bytes()
    ]


def test_a_download_that_starts_again_with_other_bytes_aborts(http_server, data):
    vars(http_server).update(etag=None, last_modified=False, ranges=False)
    url = http_server.put("file", data)
    http_server.fail(method="GET", cut_after=MIB // 2)
    http_server.rewrite = lambda request, reply: (
        gets(http_server) and http_server.put("file", data[::-1])
    )
    with pytest.raises(tq.AbortedError):
        read(url, 0, 10)


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (401, tq.UnauthenticatedError),
        (403, tq.PermissionDeniedError),
        (429, tq.UnavailableError),
        (503, tq.UnavailableError),
    ],
)
def test_a_denial_or_an_outage_is_never_does_not_exist(http_server, status, error):
    tq.configure(io={"retries": 1})  # Otherwise throttling is retried for two minutes.
    http_server.route = lambda request: Response(status)
    with pytest.raises(error, match=str(status)):
        tq.fs.exists(f"{http_server.url}/file")


def test_a_missing_file_does_not_exist(http_server):
    assert not tq.fs.exists(f"{http_server.url}/file")
    with pytest.raises(tq.NotFoundError, match="404"):
        read(f"{http_server.url}/file")


@pytest.mark.parametrize(
    "url", ["http://", "http:///a", "http://127.0.0.1:port/a", "http://[::1/a"]
)
def test_a_malformed_url_is_refused(url):
    with pytest.raises(tq.InvalidArgumentError, match="host and port"):
        read(url)
