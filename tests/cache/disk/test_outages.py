"""`cache.on_outage = "use-cached"` for files and checkpoints."""

import math
import os
import random
import subprocess
import sys
import time

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.cache._disk import records
from tensorquay.cache._disk.folder import disk_folder
from tensorquay.filesystems._core import reachability
from tensorquay.filesystems._core.runtime import runtime
from tests.support.command import run
from tests.support.requirements import need_module
from tests.support.servers.http_server import Response

DATA = random.Random(0).randbytes(300_000)
STATE = {name: np.full(40_000, number, np.float32) for number, name in enumerate("abc")}


@pytest.fixture(autouse=True)
def disk(tmp_path, monkeypatch):
    settings = {
        "DISK_DIR": str(tmp_path / "disk"),
        "ON_OUTAGE": "use-cached",
        "BLOCK_SIZE": "64KiB",
    }
    for name, value in (settings | {"DISK_MIN_FREE": "0"}).items():
        monkeypatch.setenv(f"TENSORQUAY_CACHE_{name}", value)
    monkeypatch.setenv("TENSORQUAY_IO_RETRIES", "0")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    return tmp_path / "disk"


@pytest.fixture
def file(s3_relay):
    s3_relay.put("folder/file", DATA)
    read(url := f"{s3_relay.url}/folder/file")
    return url


def read(url):
    with tq.open(url, "rb") as file:
        return file.read()


def go_down(relay, kind="reset", **details):
    """It also forgets all that a new process would not know."""
    runtime.__init__()
    relay.reset()
    relay.inject(kind, times=math.inf, **details)


def stale(function, *arguments):
    with pytest.warns(RuntimeWarning, match="using the cached version") as caught:
        result = function(*arguments)
    assert len(caught) == 1
    return result


def assert_equal(loaded, state=STATE):
    assert {k: v.tobytes() for k, v in loaded.items()} == {k: v.tobytes() for k, v in state.items()}


def upload_shards(bucket, state):
    """A folder as transformers writes it, with no checksums to give a mix away."""
    save = need_module("safetensors.numpy").save
    for name, tensor in state.items():
        bucket.put(f"model/{name}.safetensors", save({name: tensor}))
    names = ", ".join(f'"{name}": "{name}.safetensors"' for name in state)
    bucket.put("model/model.safetensors.index.json", f'{{"weight_map": {{{names}}}}}'.encode())
    return f"{bucket.url}/model"


@pytest.mark.parametrize("fault", [{"kind": "reset"}, {"kind": "status", "status": 503}])
def test_a_file_opens_at_its_last_version_and_the_warning_gives_its_age(
    s3_relay, file, disk, fault
):
    for record in disk.glob("*/records/*/*"):
        os.utime(record, (time.time() - 3 * 3600 - 60,) * 2)
    go_down(s3_relay, **fault)
    with pytest.warns(RuntimeWarning, match="folder/file: .* last seen 3 hours ago"):
        assert read(file) == DATA
    with stale(tq.open_random_access, file) as opened:
        assert opened.read(70_000, 10) == DATA[70_000:70_010]
    assert stale(tq.fs.stat, file).size == len(DATA)
    assert stale(tq.fs.exists, file)
    assert not stale(tq.fs.isdir, file)


def test_by_default_an_outage_fails_but_what_was_read_can_serve_later(s3_relay, monkeypatch):
    tq.configure(cache={"on_outage": "fail"})
    url = upload_shards(s3_relay, STATE)
    assert run("cache", "warm", url).exit_code == 0
    s3_relay.inject("reset", times=math.inf)
    with pytest.raises(tq.UnavailableError):
        tq.load(url)
    go_down(s3_relay)
    assert_equal(stale(tq.load, url))


@pytest.mark.parametrize(
    "form", ["ours", "shards", "index", "mirror", "model.safetensors", "a.npz", "a.pt", "tf"]
)
def test_a_checkpoint_of_any_form_loads_after_one_request(s3_relay, tmp_path, form):
    url = f"{s3_relay.url}/saved/{form}"
    if form in ("shards", "index"):
        url = upload_shards(s3_relay, STATE) + "/model.safetensors.index.json" * (form == "index")
    elif form == "mirror":
        tq.sync(upload_shards(s3_relay, STATE), url)
    elif form == "a.pt":
        torch = need_module("torch")
        torch.save({name: torch.from_numpy(it) for name, it in STATE.items()}, tmp_path / form)
        tq.fs.copy(tmp_path / form, url)
    else:
        options = {"ours": {"max_shard_size": 200_000}, "tf": {"format": "tensorflow"}}
        tq.save(url, STATE, **options.get(form, {}))
    expected = tq.load(url)
    go_down(s3_relay)
    assert_equal(stale(tq.load, url), expected)
    assert len(s3_relay.requests) == 1


def test_a_web_folder_that_cannot_be_listed_loads(http_server):
    tq.save(http_server.root / "model", STATE, max_shard_size=200_000)
    tq.load(url := f"{http_server.url}/model")
    runtime.__init__()
    http_server.fail(100, status=502)
    assert_equal(stale(tq.load, url))


def test_a_silent_server_is_waited_for_once_and_its_return_is_seen(s3_relay, monkeypatch):
    urls = [f"{s3_relay.url}/{number}" for number in range(10)]
    for number, url in enumerate(urls):
        s3_relay.put(str(number), DATA)
        read(url)
    go_down(s3_relay, "stall")
    tq.configure(io={"retries": 5})
    with monkeypatch.context() as patch:
        patch.setattr(reachability, "PATIENCE", 0.2)
        assert stale(read, urls[0]) == DATA
    monkeypatch.setattr(reachability, "PATIENCE", 600)
    assert [stale(read, url) for url in urls] == [DATA] * 10
    assert len(s3_relay.requests) <= 1
    s3_relay.put("3", b"new")
    s3_relay.reset()
    while runtime.backend("s3").reachability.outage:
        time.sleep(0.01)
    assert read(urls[3]) == b"new"


def test_a_new_process_starts_and_ends_while_the_server_hangs(s3_relay):
    tq.load(url := upload_shards(s3_relay, STATE))
    go_down(s3_relay, "stall")
    code = "import sys, tensorquay as tq; print(tq.load(sys.argv[1])['c'][0])"
    environment = os.environ | {"TENSORQUAY_IO_TIMEOUT": "1h", "TENSORQUAY_IO_RETRIES": "5"}
    result = subprocess.run(
        [sys.executable, "-c", code, url], env=environment, capture_output=True, timeout=120
    )
    assert (result.stdout, result.stderr.count(b"Warning")) == (b"2.0\n", 1)


def test_retries_are_not_gone_through_again_for_every_file(s3_relay, file):
    go_down(s3_relay)
    tq.configure(io={"retries": 2})
    for number in range(5):
        stale(read, file)
        with pytest.raises(tq.UnavailableError):
            read(f"{file}-{number}")
    assert len(s3_relay.requests) == 3 + 3 + 4 * 2
    s3_relay.reset()
    s3_relay.put("folder/file", b"new")
    assert read(file) == b"new"


def test_one_dropped_connection_is_no_outage(s3_relay, file):
    tq.configure(io={"retries": 5})
    s3_relay.put("folder/file", b"new")
    s3_relay.inject("reset")
    assert read(file) == b"new"


@pytest.mark.parametrize("policy", ["fail", "use-cached"])
@pytest.mark.parametrize(("status", "error"), [(403, PermissionError), (404, FileNotFoundError)])
@pytest.mark.parametrize("use", [read, tq.fs.stat, tq.load])
def test_a_refusal_never_falls_back_and_ends_the_old_record(s3_relay, policy, status, error, use):
    url = upload_shards(s3_relay, STATE) + "/a.safetensors" * (use is not tq.load)
    use(url)
    go_down(s3_relay, "status", status=status)
    tq.configure(cache={"on_outage": policy})
    with pytest.raises(error):
        use(url)
    go_down(s3_relay)
    with pytest.raises(tq.UnavailableError):
        use(url)


def test_an_old_not_found_is_never_given_as_the_answer(s3_relay):
    url = f"{s3_relay.url}/missing"
    with pytest.raises(tq.NotFoundError):
        tq.load(url)
    assert not tq.fs.exists(url)
    go_down(s3_relay)
    for use in (tq.load, read, tq.fs.stat, tq.fs.exists, tq.fs.isdir):
        with pytest.raises(tq.UnavailableError):
            use(url)


def gone_from_listing(bucket, url):
    bucket.put("folder/other", b"")
    bucket.client.delete_object(Bucket=bucket.bucket, Key="folder/file")
    tq.fs.listdir(url.removesuffix("/file"))


def replaced_by_copy(bucket, url):
    bucket.put("other", b"new")
    tq.fs.copy(f"{bucket.url}/other", url)


@pytest.mark.parametrize(
    "change",
    [
        lambda bucket, url: tq.fs.remove(url),
        lambda bucket, url: tq.fs.rmtree(url.removesuffix("/file")),
        lambda bucket, url: tq.fs.rename(url, url + "2"),
        lambda bucket, url: tq.open(url, "wb").close(),
        lambda bucket, url: (bucket.put("folder/file", b"new"), tq.fs.stat(url)),
        replaced_by_copy,
        gone_from_listing,
    ],
)
def test_a_version_that_we_know_to_be_gone_is_not_served(s3_relay, file, change):
    change(s3_relay, file)
    go_down(s3_relay)
    with pytest.raises(tq.UnavailableError):
        read(file)


def test_what_is_partly_on_disk_fails_with_the_outage(s3_relay):
    tq.load(url := upload_shards(s3_relay, STATE), names=["a"])
    go_down(s3_relay)
    with pytest.raises(tq.UnavailableError):
        tq.open_checkpoint(url)
    with pytest.raises(tq.UnavailableError):
        tq.open(f"{url}/b.safetensors", "rb")
    assert_equal(stale(tq.load, f"{url}/a.safetensors"), {"a": STATE["a"]})


@pytest.mark.parametrize("is_total", [True, False], ids=["all down", "one shard down"])
def test_shards_of_two_versions_are_never_joined(s3_relay, is_total):
    tq.load(url := upload_shards(s3_relay, STATE))
    upload_shards(s3_relay, {name: tensor + 10 for name, tensor in STATE.items()})
    read(f"{url}/a.safetensors")
    go_down(s3_relay, when=lambda request: is_total or request.path.endswith("c.safetensors"))
    with pytest.raises(tq.UnavailableError):
        tq.load(url)


@pytest.mark.parametrize(("form", "root"), [("ours", False), ("mirror", True)])
@pytest.mark.parametrize("store", ["s3_relay", "azure_relay"])
def test_a_snapshot_and_its_source_both_open(request, monkeypatch, tmp_path, store, root, form):
    relay = request.getfixturevalue(store)
    url = f"{relay.url}/prod/model"
    if form == "ours":
        tq.save(url, STATE, max_shard_size=200_000)
    else:
        tq.sync(upload_shards(relay, STATE), url)
    if root:
        table = f'[filesystems.models]\nprotocol = "{url[:2]}"\nroot = "{relay.bucket}/prod"'
        (tmp_path / "config.toml").write_text(table)
        monkeypatch.setenv("TENSORQUAY_CONFIG", str(tmp_path / "config.toml"))
        url = "models://model"
    runtime.__init__()
    path = tq.snapshot(url)
    go_down(relay)
    assert stale(tq.snapshot, url) == path
    assert_equal(stale(tq.load, url))


def test_the_source_opens_after_a_snapshot_that_had_to_start_again(s3_relay):
    url = upload_shards(s3_relay, {name: tensor + 10 for name, tensor in STATE.items()})
    stall = s3_relay.inject("stall", method="HEAD", when=lambda it: it.path.endswith("/model"))

    def change(request, body):
        stall.reached.wait(60)
        upload_shards(s3_relay, STATE)

    s3_relay.inject("request", when=lambda it: it.path.endswith("a.safetensors"), edit=change)
    tq.snapshot(url)
    go_down(s3_relay)
    assert_equal(stale(tq.load, url))


def test_shards_of_two_snapshots_are_never_joined(s3_relay):
    tq.snapshot(url := upload_shards(s3_relay, STATE))
    go_down(s3_relay)
    assert_equal(stale(tq.load, url))
    runtime.__init__()
    s3_relay.reset()
    upload_shards(s3_relay, {name: tensor + 10 for name, tensor in STATE.items()})
    tq.snapshot(url, include="a.*")
    go_down(s3_relay)
    with pytest.raises(tq.UnavailableError):
        tq.load(url)


@pytest.mark.parametrize("then", [tq.fs.listdir, tq.load, str])
@pytest.mark.parametrize("ask", [tq.fs.exists, tq.fs.isdir])
def test_a_folder_that_was_there_is_there_until_it_is_known_to_be_gone(s3_relay, ask, then):
    url = upload_shards(s3_relay, STATE)
    assert ask(url)
    then(url)
    go_down(s3_relay)
    assert stale(ask, url)
    s3_relay.reset()
    keys = s3_relay.keys()
    for key in keys:
        s3_relay.client.delete_object(Bucket=s3_relay.bucket, Key=key)
    runtime.__init__()
    assert not ask(url)
    go_down(s3_relay)
    for question in (tq.fs.exists, tq.fs.isdir):
        with pytest.raises(tq.UnavailableError):
            question(url)


def test_a_mistake_during_an_outage_does_not_cost_the_cached_copy(s3_relay):
    tq.load(url := upload_shards(s3_relay, STATE))
    go_down(s3_relay)
    with stale(tq.open_checkpoint, url) as checkpoint, pytest.raises(tq.NotFoundError):
        checkpoint["typo"]
    tq.flush_caches()
    assert_equal(stale(tq.load, url))


def test_nothing_that_writes_or_chooses_a_step_takes_an_old_answer(s3_relay, tmp_path):
    manager = tq.CheckpointManager(url := f"{s3_relay.url}/run")
    manager.save(1, STATE)
    manager.load()
    step = f"{url}/step-00000001"
    tq.load(step)
    tq.sync(step, tmp_path / "copy")
    go_down(s3_relay)
    for action in (
        manager.latest_step,
        manager.load,
        lambda: tq.save(step, STATE),
        lambda: tq.fs.listdir(step),
        lambda: tq.sync(step, tmp_path / "copy", delete=True),
    ):
        with pytest.raises(tq.UnavailableError):
            action()
    assert run("gc", url).exit_code == 2
    assert_equal(stale(tq.load, step))


def test_hub_offline_serves_what_is_cached(hub, monkeypatch):
    tq.configure(cache={"on_outage": "fail"})
    tq.save(hub.root, STATE, max_shard_size=200_000)
    (hub.root / "config.json").write_bytes(b"{}")
    tq.load(hub.url)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.api.reset()
    for _ in range(2):
        assert_equal(stale(tq.load, hub.url))
        for use in (read, tq.load):
            with pytest.raises(tq.FailedPreconditionError, match="HF_HUB_OFFLINE"):
                use(f"{hub.url}/config.json")
    assert hub.api.requests == []


def test_hub_offline_loads_what_only_a_snapshot_has_fetched(hub, monkeypatch):
    tq.save(hub.root, STATE, max_shard_size=200_000)
    path = tq.snapshot(hub.url)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.api.reset()
    assert stale(tq.snapshot, hub.url) == path
    assert_equal(stale(tq.load, hub.url))
    assert hub.api.requests == []


def test_hub_offline_loads_the_last_snapshot_after_a_newer_one_failed(hub, monkeypatch):
    tq.save(hub.root, STATE, max_shard_size=200_000)
    path = tq.snapshot(hub.url)
    tq.save(hub.root, {"new": STATE["a"]})
    tq.configure(io={"max_concurrency": 1})
    hub.storage.route = lambda request: Response(503)
    assert stale(tq.snapshot, hub.url) == path
    runtime.__init__()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert_equal(stale(tq.load, hub.url))


def test_records_are_private_hold_no_url_and_go_with_clear(http_server, disk):
    read(http_server.put("private-name", DATA) + "?Signature=secret-value")
    (found,) = disk.glob("*/records/*/*")
    assert (found.stat().st_mode & 0o077, found.parent.stat().st_mode & 0o077) == (0, 0)
    assert not any(word in found.read_bytes() for word in (b"secret", b"private", b"127.0"))
    run("cache", "clear")
    assert not found.exists()


@pytest.mark.parametrize("damage", [lambda it: it[:-3], lambda it: it.replace(b"300", b"100")])
def test_a_damaged_record_is_a_miss(s3_relay, file, disk, damage):
    (record,) = disk.glob("*/records/*/*")
    record.write_bytes(damage(record.read_bytes()))
    go_down(s3_relay)
    with pytest.raises(tq.UnavailableError):
        tq.fs.stat(file)


def test_records_are_bounded_in_number_and_size(disk):
    group = records.Records(disk_folder(str(disk)), "group")
    for number in range(600):
        group.put(number, value=number)
    assert len(list(disk.glob("*/records/*/*"))) <= 256
    assert (group.get(0), group.get(599).value) == (None, 599)
    group.put(599, value="x" * (1 << 20))
    assert group.get(599) is None
