import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.filesystems._core import backend
from tensorquay.filesystems._core.retry import RetryPolicy
from tensorquay.filesystems._core.runtime import runtime
from tests.support.command import run
from tests.support.reading import everything_shown_by, read, write
from tests.support.requirements import need_module
from tests.support.servers.http_server import Response

need_module("aiohttp")

MIB = 1 << 20


@pytest.fixture
def url(hub):
    tq.configure(filesystems={"hf": hub.options})
    return hub.url


@pytest.fixture
def pauses(monkeypatch):
    pauses = []
    monkeypatch.setattr(backend, "RetryPolicy", partial(RetryPolicy, sleep=pauses.append))
    return pauses


@pytest.fixture(params=["hf", "http"])
def stored(request, hub, url, data, pauses):
    """An open file in the Hub's storage, with no cache and no request counted yet."""
    tq.configure(cache={"max_bytes": 0})
    (hub.root / "big").write_bytes(data)
    folder = url if request.param == "hf" else f"{hub.api.url}/owner/model/resolve/main"
    with tq.open_random_access(f"{folder}/big") as file:
        hub.api.reset()
        yield file


def resolves(hub):
    return [(request.method, request.range) for request in hub.api.requests]


def read_ranges(file, data, threads=1):
    offsets = range(0, 8000, 1000)
    with ThreadPoolExecutor(threads) as pool:
        found = list(pool.map(lambda offset: file.read(offset, 10), offsets))
    assert found == [data[offset : offset + 10] for offset in offsets]


@pytest.mark.parametrize("fault", [{"status": 503}, {"status": 429}, {"reset": True}], ids=str)
def test_a_passing_fault_of_the_storage_costs_no_resolve_call(hub, stored, data, fault):
    hub.storage.fail(**fault)
    read_ranges(stored, data)
    assert resolves(hub) == []


def test_storage_that_keeps_failing_is_resolved_again_without_a_range(hub, stored, data):
    hub.storage.fail(2, status=503)
    read_ranges(stored, data)
    assert resolves(hub) == [("HEAD", None)]


@pytest.mark.parametrize("head_status", [None, 403], ids=["HEAD allowed", "signed for GET"])
def test_an_expired_link_is_renewed_once_for_all_threads(hub, stored, data, head_status):
    together = threading.Barrier(4)

    def refuse_together(request, response):
        if "first-signature" in request.path:
            together.wait(60)

    hub.signature, hub.storage.rewrite = "second-signature", refuse_together
    hub.storage.head_status = head_status
    read_ranges(stored, data, threads=4)
    assert (resolves(hub), tq.stats().retries) == ([("HEAD", None)], 0)


def test_a_renewal_that_meets_the_rate_limit_waits_and_stays_bare(hub, stored, data, pauses):
    hub.signature = "second-signature"
    hub.api.fail(status=429, headers={"RateLimit": '"resolvers";r=0;t=30'})
    read_ranges(stored, data)
    assert (resolves(hub), pauses) == ([("HEAD", None)] * 2, [31])


def test_a_link_that_is_signed_for_head_alone_is_replaced_by_a_get(hub, stored, data):
    def sign_the_method(request, response):
        response.headers["Location"] += f"&Method={request.method}"

    def check(request):
        return None if request.path.endswith(f"Method={request.method}") else Response(403)

    hub.api.rewrite, hub.storage.route = sign_the_method, check
    read_ranges(stored, data)
    assert [method for method, _ in resolves(hub)] == ["HEAD", "GET"]


@pytest.mark.parametrize("operation", [tq.fs.listdir, lambda url: read(f"{url}/file")])
@pytest.mark.parametrize(
    ("limit", "pause"),
    [('"api";r=0;t=55', 56), ('"pages";r=9;t=99, "api"; r=0; t=7', 8), ('"api";r=10;t=55', 0)],
)
def test_the_rate_limit_header_sets_the_pause(hub, url, pauses, operation, limit, pause):
    (hub.root / "file").write_bytes(b"abc")
    hub.api.fail(status=429, headers={"RateLimit": limit})
    assert operation(url)
    assert list(map(int, pauses)) == [pause]


def test_a_rate_limit_past_the_deadline_is_explained_at_once(hub, url, pauses):
    headers = {"RateLimit": '"api";r=0;t=280', "X-Error-Message": "Too many from your IP"}
    hub.api.fail(status=429, headers=headers)
    advice = r"281 s.*io\.retry_deadline.*Too many from your IP.*HF_TOKEN"
    with pytest.raises(tq.UnavailableError, match=advice) as caught:
        tq.fs.listdir(url)
    assert (caught.value.payload["throttled"], pauses) == (True, [])


@pytest.mark.parametrize("spelling", ["/.", "/./", "@main/.", "//.", "/folder/.."])
def test_dots_in_a_path_mean_what_they_do_in_other_folders(hub, url, spelling):
    state = {"weight": np.arange(300)}
    tq.save(hub.root, state)
    (hub.root / "folder").mkdir()
    (hub.root / "folder/file").write_bytes(b"abc")
    assert tq.fs.listdir(url + spelling) == tq.fs.listdir(hub.root)
    assert read(f"{url}{spelling}/folder/./file") == b"abc"
    np.testing.assert_equal(tq.load(url + spelling), state)


def test_a_final_dot_copies_the_contents_of_a_repository(hub, url, tmp_path):
    (hub.root / "file").write_bytes(b"abc")
    assert run("cp", "-r", f"{url}/.", tmp_path).exit_code == 0
    assert (tmp_path / "file").read_bytes() == b"abc"


def test_a_sharded_checkpoint_loads_by_its_repository(hub, url):
    state = {name: np.full(300, ord(name), np.float32) for name in "abc"}
    tq.save(hub.root, state, max_shard_size=1500)
    np.testing.assert_equal(tq.load(url), state)


def test_a_small_read_costs_two_requests_and_no_bytes_the_second_time(hub, url, data):
    (hub.root / "big").write_bytes(data)
    assert read(f"{url}/big", MIB, 9) == data[MIB:][:9]
    assert (len(hub.api.requests), len(hub.storage.requests)) == (1, 1)
    assert read(f"{url}/big", MIB, 9) == data[MIB:][:9]
    assert hub.storage.body_bytes == MIB


@pytest.mark.parametrize("size", [10, 5000], ids=["in git", "in storage"])
def test_an_open_file_stays_at_its_commit_when_the_branch_moves_and_links_expire(hub, url, size):
    (hub.root / "file").write_bytes(b"a" * size)
    with tq.open_random_access(f"{url}/file") as file:
        (hub.root / "file").write_bytes(b"b" * size)
        hub.signature = "second-signature"
        assert file.read(0, size) == b"a" * size
    assert read(f"{url}/file") == b"b" * size


@pytest.mark.parametrize(
    ("revision", "spelled"),
    [
        ("v1.0", "v1.0"),
        ("refs/pr/7", "refs/pr/7"),
        ("refs/convert/parquet", "refs/convert/parquet"),
        ("team/branch", "team%2Fbranch"),
        (None, None),
    ],
)
def test_a_revision_is_named_after_an_at_sign(hub, url, revision, spelled):
    (hub.root / "a@b").write_bytes(b"old")
    commit = hub.commit(revision)
    (hub.root / "a@b").write_bytes(b"new")
    assert read(f"{url}@{spelled or commit}/a@b") == b"old"
    assert read(f"{url}/a@b", revision=revision or commit) == b"old"
    assert tq.fs.glob(f"{url}@{spelled or commit}/*") == [f"{url}@{spelled or commit}/a@b"]
    assert read(f"{url}/a@b") == b"new"


@pytest.mark.parametrize("kind", ["models", "datasets", "spaces"])
def test_each_kind_of_repository_is_read_and_listed(hub, url, kind):
    hub.kind = kind
    (hub.root / "file").write_bytes(b"abc")
    assert tq.fs.listdir(f"hf://{kind}/owner/model") == ["file"]
    assert read(f"hf://{kind}/owner/model/file") == b"abc"


def test_a_renamed_repository_is_followed(hub, url):
    (hub.root / "file").write_bytes(bytes(5000))
    assert tq.fs.listdir("hf://owner/former-name") == ["file"]
    assert read("hf://owner/former-name/file") == bytes(5000)


def test_a_listing_of_several_pages_is_whole(hub, url):
    hub.page_size, names = 2, [f"file {number}" for number in range(5)]
    (hub.root / "folder").mkdir()
    for name in names:
        (hub.root / "folder" / name).write_bytes(b"abc")
    assert list(tq.fs.walk(url)) == [(url, ["folder"], []), (f"{url}/folder", [], names)]


@pytest.mark.parametrize("options", [{}, {"revision": "main"}])
def test_a_folder_is_pinned_to_one_commit_with_the_hash_of_each_file(hub, url, options):
    (hub.root / "top/deep").mkdir(parents=True)
    (hub.root / "outside").write_bytes(b"x")
    (hub.root / "top/small").write_bytes(b"abc")
    (hub.root / "top/deep/large").write_bytes(bytes(5000))
    commit, hub.page_size = hub.commit(), 2
    started, location = runtime.resolve(f"{url}/top", options)
    folder = started.fs.pin(location.path)
    assert (folder.commit, len(hub.api.requests)) == (commit, 3)
    assert folder.files == {
        "deep/large": (5000, "sha256", hashlib.sha256(bytes(5000)).hexdigest()),
        "small": (3, "git-sha1", "f2ba8f84ab5c1bce84a7b441cb1959cfc7093b7f"),
    }
    (hub.root / "top/small").write_bytes(b"new")
    assert read(f"hf://{folder.path}/small", **options) == b"abc"


def test_a_mirror_that_names_no_commit_is_pinned_by_its_etag(hub, url):
    hub.api.rewrite = lambda request, reply: reply.headers.pop("X-Repo-Commit", None)
    (hub.root / "file").write_bytes(b"old")
    with tq.open_random_access(f"{url}/file") as file:
        (hub.root / "file").write_bytes(b"new")
        with pytest.raises(tq.AbortedError):
            file.read(0, 3)


@pytest.mark.parametrize("source", ["option", "environment", "login", "instance"])
def test_the_token_reaches_the_hub_and_not_its_storage(hub, monkeypatch, tmp_path, source):
    library = need_module("huggingface_hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "token"))
    hub.token, url, options = "hf_secret", hub.url, {}
    (hub.root / "file").write_bytes(bytes(5000))
    if source == "option":
        options["token"] = "hf_secret\n"
    elif source == "environment":
        monkeypatch.setenv("HF_TOKEN", hub.token)
    elif source == "login":
        (tmp_path / "token").write_text(hub.token)
    else:
        tq.register_fsspec("mine", library.HfFileSystem(endpoint=hub.api.url, token=hub.token))
        url = url.replace("hf", "mine")
    assert read(f"{url}/file", **options) == bytes(5000)
    assert [request.headers.get("Authorization") for request in hub.storage.requests] == [None]


def test_token_false_sends_none(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    tq.fs.listdir(hub.url, storage_options={"token": False})
    assert "Authorization" not in hub.api.requests[0].headers


@pytest.mark.parametrize(
    ("gated", "error", "advice"),
    [(False, tq.UnauthenticatedError, "private"), (True, tq.PermissionDeniedError, "gated")],
)
def test_a_closed_repository_is_explained_and_not_called_missing(hub, url, gated, error, advice):
    hub.token, hub.gated = "hf_right", gated
    with pytest.raises(error, match=f"{advice}.*HF_TOKEN") as caught:
        tq.fs.exists(f"{url}/file", storage_options={"token": "hf_SECRET"})
    assert "SECRET" not in everything_shown_by(caught.value)


@pytest.mark.parametrize(
    ("path", "error", "advice"),
    [
        ("gpt2", tq.InvalidArgumentError, "OWNER/NAME"),
        ("datasets/name", tq.InvalidArgumentError, "OWNER/NAME"),
        ("owner/model/../other", tq.InvalidArgumentError, "OWNER/NAME"),
        ("owner/model/a/../..", tq.InvalidArgumentError, "OWNER/NAME"),
        ("owner/../file", tq.InvalidArgumentError, "OWNER/NAME"),
        ("buckets/owner/name/file", tq.UnimplementedError, "buckets"),
        ("owner/model@nope/file", tq.NotFoundError, "no branch, tag or commit 'nope'"),
    ],
)
def test_a_wrong_url_is_explained(url, path, error, advice):
    with pytest.raises(error, match=advice):
        read(f"hf://{path}")


def test_offline_mode_sends_nothing(hub, url, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(tq.FailedPreconditionError, match="HF_HUB_OFFLINE"):
        read(f"{url}/file")
    assert not hub.api.requests


def test_the_hub_cannot_be_written_to(url):
    with pytest.raises(tq.UnimplementedError):
        write(f"{url}/file", b"abc")
