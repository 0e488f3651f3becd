import errno
import itertools
import os
import random
import threading
import zipfile
from functools import partial

import pytest

import tensorquay as tq
from tensorquay.filesystems._core import backend
from tensorquay.filesystems._core.cancellation import cancellable
from tensorquay.filesystems._core.retry import RetryPolicy, single_attempt
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.testing import with_faults
from tests.support.reading import read
from tests.support.requirements import need_module
from tests.support.servers.http_server import Response
from tests.support.servers.server_process import free_port
from tests.support.vault import changed

need_module("aiohttp")

DATA = random.Random(0).randbytes(100_000)


@pytest.fixture
def waits(monkeypatch):
    """The pauses between attempts. They advance the policy's clock, and take no time."""
    waits = []
    policy = partial(RetryPolicy, sleep=waits.append, clock=lambda: sum(waits))
    monkeypatch.setattr(backend, "RetryPolicy", policy)
    return waits


@pytest.fixture
def url(http_server, waits):
    return http_server.put("file", DATA)


def ranges(server):
    return [request.range for request in server.requests if request.method == "GET"]


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, 504])
def test_a_passing_outage_is_survived(http_server, url, status, method):
    http_server.fail(3, status=status, method=None if method == "HEAD" else method)
    assert read(url) == DATA
    assert tq.stats().retries >= 1


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_resets_are_survived(http_server, url, method):
    http_server.fail(4, reset=True, method=method)
    assert read(url) == DATA
    assert tq.stats().retries == 4  # The HTTP client repeats none of them on its own.


def test_pauses_double_with_jitter_up_to_a_ceiling(http_server, url, waits):
    tq.configure(io={"retries": 9, "retry_deadline": "1h"})
    http_server.fail(9, status=503)
    assert read(url) == DATA
    ceilings = [0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 20, 20]
    shares = [wait / ceiling for wait, ceiling in zip(waits, ceilings, strict=True)]
    assert all(0.5 <= share <= 1 for share in shares)
    assert len(set(shares)) == 9


def test_a_lasting_outage_reports_the_error_that_began_it(http_server, url):
    http_server.fail(status=503)
    http_server.fail(100, status=408)
    with pytest.raises(tq.UnavailableError, match="503 Service Unavailable") as caught:
        read(url)
    assert caught.value.payload["attempts"] == len(http_server.requests) == 6
    assert caught.value.url == url


@pytest.mark.parametrize(
    ("headers", "wait"), [({"Retry-After": "7"}, 7), ({"Retry-After": "soon"}, 0.15)]
)
def test_retry_after_sets_the_pause(http_server, url, waits, headers, wait):
    http_server.fail(status=429, headers=headers)
    assert read(url) == DATA
    assert waits == [pytest.approx(wait, abs=0.05)]


def test_retry_after_as_a_date_is_counted_from_the_servers_clock(http_server, url, waits):
    dates = {
        "Date": "Mon, 01 Jan 2001 00:00:00 GMT",
        "Retry-After": "Mon, 01 Jan 2001 00:00:09 GMT",
    }
    http_server.fail(status=503, headers=dates)
    assert read(url) == DATA
    assert waits == [9]


def test_no_pause_runs_past_the_deadline(http_server, url, waits):
    tq.configure(io={"retries": 100, "retry_deadline": "25s"})
    http_server.fail(100, status=503, headers={"Retry-After": "10"})
    with pytest.raises(tq.UnavailableError):
        read(url)
    assert waits == [10, 10]


@pytest.mark.parametrize("framing", ["length", "chunked", "close"])
def test_a_cut_body_resumes_where_it_stopped(http_server, url, framing):
    with tq.open_random_access(url) as file:
        http_server.framing = framing
        http_server.fail(2, cut_after=30_000)
        assert file.read(0, file.size) == DATA
    assert ranges(http_server) == ["bytes=0-99999", "bytes=30000-99999", "bytes=60000-99999"]
    assert http_server.body_bytes == tq.stats().fetched_bytes == len(DATA)


def test_attempts_that_make_progress_are_not_counted(http_server, url):
    tq.configure(io={"retries": 1})
    http_server.fail(100, cut_after=10_000, method="GET")
    assert read(url) == DATA


def test_a_resume_does_not_continue_with_another_version(http_server, url):
    with tq.open_random_access(url) as file:
        http_server.fail(cut_after=30_000)
        http_server.rewrite = lambda request, reply: http_server.put("file", DATA[::-1])
        with pytest.raises(tq.AbortedError):
            file.read(0, file.size)


@pytest.mark.parametrize(
    "habit", [{"ranges": False}, {"gzip": True}, {"gzip": True, "framing": "close"}], ids=str
)
def test_a_cut_body_from_a_server_without_ranges_starts_again(http_server, url, habit):
    vars(http_server).update(habit)
    http_server.fail(2, cut_after=30_000, method="GET")
    assert read(url) == DATA


@pytest.mark.parametrize(("stall_after", "resumed"), [(-1, 0), (40_000, 40_000)])
def test_a_stall_ends_by_the_timeout_as_it_is_now(http_server, url, stall_after, resumed):
    with tq.open_random_access(url) as file:
        tq.configure(io={"timeout": "0.3s", "retries": 20})
        http_server.fail(stall_after=stall_after)
        assert file.read(0, file.size) == DATA
    assert ranges(http_server)[-1] == f"bytes={resumed}-99999"
    assert tq.stats().retries >= 1


def test_a_server_that_stays_silent_is_reported(http_server, url):
    tq.configure(io={"timeout": "0.05s", "retries": 1})
    http_server.fail(100, stall_after=-1)
    with pytest.raises(tq.DeadlineExceededError, match=r"nothing for 0\.05 s"):
        read(url)


def test_a_server_that_is_down_is_reported(http_server, waits):
    with pytest.raises(tq.UnavailableError, match=r"cannot connect to 127\.0\.0\.1"):
        tq.fs.exists(f"http://127.0.0.1:{free_port()}/file")
    assert len(waits) == 5


@pytest.mark.parametrize(
    ("status", "error"),
    [(401, tq.UnauthenticatedError), (403, tq.PermissionDeniedError), (404, tq.NotFoundError)],
)
def test_denied_and_not_found_are_not_retried(http_server, url, waits, status, error):
    http_server.route = lambda request: Response(status)
    with pytest.raises(error):
        read(url)
    assert [request.method for request in http_server.requests] == ["HEAD", "GET"]
    assert waits == []


def test_retries_can_be_turned_off(http_server, url):
    http_server.fail(2, status=503)
    with single_attempt(), pytest.raises(tq.UnavailableError):
        read(url)
    tq.configure(io={"retries": 0})
    with pytest.raises(tq.UnavailableError):
        read(url)
    assert len(http_server.requests) == 2


@pytest.mark.parametrize(
    "fault", [{"status": 503, "headers": {"Retry-After": 50}}, {"stall_after": -1}]
)
def test_a_caller_that_gives_up_waits_out_neither_a_pause_nor_a_stall(http_server, fault):
    url, given_up = http_server.put("file", DATA), threading.Event()
    http_server.fail(**fault)
    watcher = threading.Timer(0.2, given_up.set)
    watcher.start()
    with cancellable(given_up), pytest.raises(tq.CancelledError):
        read(url)
    assert len(http_server.requests) <= 1


def test_a_file_within_a_file_is_retried_by_one_layer(http_server, waits):
    with zipfile.ZipFile(http_server.root / "a.zip", "w") as archive:
        archive.writestr("member", DATA)
    http_server.fail(100, status=503)
    with pytest.raises(tq.UnavailableError):
        read(f"zip://member::{http_server.url}/a.zip")
    assert len(http_server.requests) == 6


def test_a_delete_whose_answer_was_lost_is_not_reported_missing(waits):
    attempts = itertools.count()

    def delete(fs, path):
        raise FileNotFoundError if next(attempts) else ConnectionResetError

    tables = tq.FilesystemOps(
        init=lambda context: None, cleanup=lambda fs: None, delete_file=delete
    )
    tq.register_filesystem("flaky", tq.PluginOps(filesystem=tables))
    tq.fs.remove("flaky://a")
    with pytest.raises(tq.NotFoundError):
        tq.fs.remove("flaky://a")
    assert len(waits) == 1


def register_flaky(failure, operation, times, **entries):
    """Local files whose `operation` fails so many times. Gives the calls of that operation."""
    calls = []

    def hook(call, proceed):
        if call.operation == operation:
            calls.append(call)
            if len(calls) <= times:
                raise failure()
        return proceed()

    plugin = changed(base=runtime.registration("file").ops, **entries)
    tq.register_filesystem("flaky", with_faults(plugin, hook))
    return calls


@pytest.mark.parametrize("wrapper", [ConnectionError, tq.UnavailableError])
def test_an_error_raised_from_a_final_one_is_final(http_server, url, wrapper):
    def stat(fs, path):
        try:
            return tq.fs.stat(url)
        except tq.UnavailableError as cause:
            raise wrapper("the storage below is down") from cause

    tq.register_filesystem("layered", changed(stat=stat))
    http_server.fail(100, status=503)
    with pytest.raises(tq.UnavailableError, match="below"):
        tq.fs.stat("layered://a")
    assert len(http_server.requests) == 6


def test_a_fallback_after_a_final_error_has_attempts_of_its_own(http_server, url):
    http_server.fail(8, status=503)
    try:
        read(url)
    except tq.UnavailableError:
        assert read(url) == DATA
    assert len(http_server.requests) == 10


def test_a_plugin_s_own_retries_are_not_repeated_and_cover_network_errors(waits):
    attempts = []

    def request():
        attempts.append(None)
        raise OSError(errno.EHOSTUNREACH, "No route to host")

    plugin = changed(init=lambda context: context, stat=lambda fs, path: fs.retry(request))
    tq.register_filesystem("careful", plugin)
    with pytest.raises(tq.UnavailableError, match="No route"):
        tq.fs.stat("careful://a")
    assert len(attempts) == 6


def test_an_operation_that_starts_over_cannot_claim_progress(tmp_path, waits):
    cut = partial(tq.UnavailableError, "cut", payload={"received": 1})
    calls = register_flaky(cut, "stat", 100)
    with pytest.raises(tq.UnavailableError):
        tq.fs.stat(f"flaky://{tmp_path}")
    assert len(calls) == 6


def test_a_rename_made_of_a_copy_retries_its_reads(tmp_path, waits):
    (tmp_path / "source").write_bytes(DATA)
    reads = "random_access_file.read"
    calls = register_flaky(ConnectionResetError, reads, 2, rename_file=None, copy_file=None)
    tq.fs.rename(f"flaky://{tmp_path}/source", f"flaky://{tmp_path}/target")
    assert ((tmp_path / "target").read_bytes(), len(calls)) == (DATA, 3)


def test_deleting_a_tree_waits_out_an_outage_once(tmp_path, waits):
    for name in "abc":
        (tmp_path / name).touch()
    (tmp_path / "sub").mkdir()
    local = runtime.registration("file").ops

    def delete_file(fs, path):
        if os.path.isfile(path):
            raise ConnectionResetError
        local.filesystem.delete_file(fs, path)

    plugin = changed(base=local, delete_recursively=None, delete_file=delete_file)
    tq.register_filesystem("flaky", plugin)
    with pytest.raises(tq.UnavailableError) as caught:
        tq.fs.rmtree(f"flaky://{tmp_path}")
    assert len(waits) == 5
    assert caught.value.payload == {"undeleted_files": 3, "undeleted_dirs": 2}


def test_each_attempt_is_traced(tmp_path, waits):
    register_flaky(ConnectionResetError, "stat", 2)
    events = []
    with tq.trace(events.append):
        tq.fs.stat(f"flaky://{tmp_path}")
    statuses = [event.status for event in events if event.operation == "stat"]
    assert statuses == [tq.Code.UNAVAILABLE, tq.Code.UNAVAILABLE, tq.Code.OK]


@pytest.mark.parametrize(("outlasts", "attempts"), [(True, 23), (False, 3)])
def test_throttled_attempts_need_not_count_but_other_failures_do(outlasts, attempts):
    payloads = itertools.chain([{}], [{"throttled": True}] * 20, itertools.repeat({}))

    def request():
        raise tq.UnavailableError("not now", payload=next(payloads))

    policy = RetryPolicy(
        retries=2, deadline=None, outlasts_throttling=outlasts, sleep=lambda seconds: None
    )
    with pytest.raises(tq.UnavailableError) as caught:
        policy.run(request)
    assert caught.value.payload["attempts"] == attempts


@pytest.mark.parametrize(("outlasts", "attempts"), [(True, 100), (False, 201)])
def test_throttling_ends_even_without_a_deadline(outlasts, attempts):
    def request():
        raise tq.UnavailableError("over the quota", payload={"throttled": True})

    policy = RetryPolicy(
        retries=200, deadline=None, outlasts_throttling=outlasts, sleep=lambda seconds: None
    )
    with pytest.raises(tq.UnavailableError) as caught:
        policy.run(request)
    assert caught.value.payload["attempts"] == attempts
