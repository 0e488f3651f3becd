"""What saves and loads cost at the server, and that a listing never stands in for a later look."""

import pickle
import threading

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.filesystems._core import survey
from tensorquay.filesystems._plugins.store import lookups
from tensorquay.tensor_io._formats import source
from tensorquay.tensor_io._run import replacement, upkeep
from tests.support import command
from tests.support.mirrors import MANIFEST, put
from tests.support.saves import PATIENCE, state, version_of
from tests.support.states import assert_same
from tests.tensor_io.ranks import threads

SHARED = "tensorquay-shared"


def is_listing(request):
    return "prefix" in request.query


def cost(relay, work):
    """The number of requests other than looks for a manifest, and the number of those."""
    relay.reset()
    work()
    looks = sum(MANIFEST in request.path for request in relay.requests)
    return len(relay.requests) - looks, looks


def weights(step, *, with_scalar=False):
    """Each step changes one more element in a hundred."""
    bits = np.random.default_rng(0).integers(0, 1 << 15, (3, 1 << 16), np.uint16)
    bits[:, ::100] += step
    return dict(zip("abc", bits, strict=True)) | ({"step": np.array(step)} if with_scalar else {})


@pytest.mark.parametrize(
    ("store", "depth"), [("s3", 1), ("s3", 5), ("gcs", 2), ("azure", 2)], indirect=["store"]
)
def test_only_the_looks_for_manifests_grow_with_a_folders_depth(store, depth):
    url, megabyte = store.url + "/a" * depth, {"w": np.zeros(1 << 20, np.uint8)}
    assert cost(store, lambda: tq.save(url, megabyte)) == (4, depth)
    assert cost(store, lambda: tq.load(url)) == (5, 0)
    assert cost(store, lambda: tq.save(url, megabyte)) == (7, depth)
    assert cost(store, lambda: tq.load(url)) == (5, 0)


@pytest.mark.parametrize("store", ["s3", "gcs", "azure"], indirect=True)
def test_the_limit_on_open_files_costs_a_store_no_request(store, monkeypatch):
    tq.configure(cache={"max_bytes": 0})
    tensors = {str(n): np.full(2, n) for n in range(6)}
    tq.save(url := f"{store.url}/model", tensors, max_shard_size=1)
    tq.load(url)
    unlimited = cost(store, lambda: tq.load(url))
    monkeypatch.setattr(source, "_MOST_OPEN_FILES", 2)
    assert cost(store, lambda: assert_same(tq.load(url), tensors)) == unlimited


def test_a_missing_checkpoint_is_soon_known_to_be_missing(s3_relay):
    for name, most in ("gone", 7), ("gone.safetensors", 10):
        s3_relay.reset()
        with pytest.raises(tq.NotFoundError):
            tq.load(f"{s3_relay.url}/a/{name}")
        assert len(s3_relay.requests) <= most


@pytest.mark.parametrize(("depth", "lasting"), [(1, 0), (3, 12)])
def test_a_step_costs_the_same_in_a_long_run(s3_relay, monkeypatch, depth, lasting):
    for step in range(lasting):
        s3_relay.put("a/" * depth + f"step-{step * 100:08}/file", b"x")
    monkeypatch.setattr(upkeep, "PAGE", 10)  # It is less than a run.
    run = tq.CheckpointManager(s3_relay.url + "/a" * depth, keep=3, keep_every=100)
    for step in range(2001, 2005):
        run.save(step, state(step))
    assert cost(s3_relay, lambda: run.save(2005, state(2005))) == (11, depth + 1)
    assert run.steps() == [2003, 2004, 2005]


@pytest.mark.parametrize("store", ["gcs", "azure"], indirect=True)
def test_other_stores_keep_and_free_the_same_files(store):
    run = tq.CheckpointManager(store / "run", keep=1, incremental=True)
    for step in range(3):
        run.save(step, state(step))
    assert (run.steps(), version_of(run.load())) == ([2], 2)
    assert tq.fs.listdir(store / "run") == ["step-00000002", SHARED]
    assert {int(name.partition("-")[0]) for name in tq.fs.listdir(store / f"run/{SHARED}")} == {2}


def test_only_rank_0_pays_for_the_checks(s3_relay):
    def save(c):
        tq.save(f"{s3_relay.url}/a", threads.versioned(1, c), coordinator=c)

    threads.run(3, save)
    assert sorted(it.method for it in s3_relay.requests) == ["GET"] * 2 + ["HEAD"] + ["PUT"] * 4


@pytest.mark.parametrize("incremental", [False, True])
def test_weights_that_a_late_rank_put_in_a_steps_folder_are_noticed(s3, monkeypatch, incremental):
    make_way, has_looked = replacement.make_way_for_tensors, threading.Event()

    def look(*arguments, **options):
        try:
            return make_way(*arguments, **options)
        finally:
            has_looked.set()

    def save(c):
        run = tq.CheckpointManager(s3.url, incremental=incremental, coordinator=c)
        if c.rank == 1:
            assert has_looked.wait(PATIENCE)
            s3.put("step-00000001/model.safetensors", b"other weights")
        with pytest.raises(tq.Error, match="in the way"):
            run.save(1, state(1))

    monkeypatch.setattr(replacement, "make_way_for_tensors", look)
    threads.run(2, save)


@pytest.mark.parametrize(("with_scalar", "saving", "following"), [(False, 14, 5), (True, 21, 6)])
def test_an_incremental_step_and_its_follower(s3_relay, with_scalar, saving, following):
    url = f"{s3_relay.url}/run"
    run, follower = tq.CheckpointManager(url, keep=3, incremental=True), tq.CheckpointManager(url)
    for step in range(4):
        run.save(step, weights(step, with_scalar=with_scalar))
    held, new = follower.load(), weights(4, with_scalar=with_scalar)
    assert cost(s3_relay, lambda: run.save(4, new)) == (saving, 3)
    for suffix, methods in (".patch", ["PUT"]), (".base", ["PUT", "DELETE"] * with_scalar):
        assert [
            it.method for it in s3_relay.requests if suffix in f"{it.path} {it.query}"
        ] == methods
    assert cost(s3_relay, lambda: follower.load(4, into=held, since=3)) == (following, 0)
    assert all(np.array_equal(held[name], new[name]) for name in new)


def test_the_checks_of_an_incremental_commit_go_together(s3_relay):
    def is_a_check(request):
        has_uploaded = any(it.path.endswith(".base") for it in s3_relay.requests)
        return has_uploaded and request.method in ("GET", "HEAD")

    def meet(request, body):
        together.wait(PATIENCE)

    together = threading.Barrier(5)  # Two listings, and three looks for a manifest.
    s3_relay.inject("request", when=is_a_check, edit=meet, times=together.parties)
    tq.CheckpointManager(f"{s3_relay.url}/run", incremental=True).save(1, weights(1))
    assert not together.broken


def test_a_listing_opens_the_shared_files_and_checks_their_sizes(s3_relay):
    run = tq.CheckpointManager(s3_relay.url, incremental=True, max_shard_size=1 << 17)
    run.save(1, weights(1))
    run.load()
    assert [it for it in s3_relay.requests if it.method == "HEAD" and ".base" in it.path] == []
    with tq.open_checkpoint(f"{s3_relay.url}/step-00000001") as checkpoint:
        assert np.array_equal(pickle.loads(pickle.dumps(checkpoint))["a"][:], weights(1)["a"])
    *_, base = bases = [key for key in s3_relay.keys() if SHARED in key]  # noqa: SIM118
    assert len(bases) == 3
    s3_relay.put(base, s3_relay.get(base) + b"!")
    with pytest.raises(tq.DataLossError, match="its index says"):
        run.load()


def test_a_manifest_that_appears_above_a_run_gets_the_next_steps(s3, tmp_path):
    run = tq.CheckpointManager(f"{s3.url}/a/run", keep=1, incremental=True)
    run.save(1, state(1))
    tq.sync(put(tmp_path, {"f": b"f"}), s3.url)
    for step in 2, 3:
        run.save(step, state(step))
    assert all(key.encode() in s3.get(MANIFEST) for key in {*s3.keys()} - {MANIFEST})
    assert command.run("verify", s3.url).exit_code == 0


def test_a_step_that_is_saved_again_after_the_listing_is_not_deleted(s3, s3_relay):
    def save_again(request, body):
        tq.save(f"{s3.url}/step-00000001", state(7), storage_options=s3.options)

    run = tq.CheckpointManager(s3_relay.url, keep=2)
    for step in 0, 1, 2:
        run.save(step, state(step))
    s3_relay.inject("request", method="GET", when=lambda it: "3/model-" in it.path, edit=save_again)
    run.save(3, state(3))
    assert version_of(run.load(1)) == 7


def test_a_load_starts_again_if_the_folder_is_replaced_after_its_listing(s3, s3_relay):
    def save_again(reply):
        tq.save(url, state(3), storage_options=s3.options)

    for version in 1, 2:
        tq.save(url := f"{s3.url}/a", state(version))
    s3_relay.inject("reply", when=is_listing, edit=save_again)
    assert version_of(tq.load(url)) == 3


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"<ETag>&#34;", b"<ETag>&#34;0"), (b".safetensors</Key>", b".other</Key>")],
    ids=["other versions", "lagging"],
)
def test_a_store_whose_listings_differ_from_its_objects_is_served(s3_relay, old, new):
    def edit(reply):
        reply.body = reply.body.replace(old, new)

    s3_relay.inject("reply", when=is_listing, edit=edit, times=100)
    for version in 1, 2:
        tq.save(f"{s3_relay.url}/a", state(version))
        with tq.open_checkpoint(f"{s3_relay.url}/a") as checkpoint:
            assert checkpoint["a"][0] == version
    assert len(s3_relay.keys()) == 2


def freeze_listings(relay):
    """Each listing gets the answer that it had the first time, as on a store whose listings lag."""

    def serve(request, forward):
        if not is_listing(request):
            return forward()
        return answers.setdefault(str(request.query), forward())

    answers = {}
    relay._parts[1].serve = serve


@pytest.mark.parametrize("file", ["", "/model.safetensors"])
def test_a_lagging_listing_neither_hides_a_save_nor_revives_a_cached_one(s3, s3_relay, file):
    def load():
        return version_of(tq.load(url))

    url = f"{s3.url}/a"
    freeze_listings(s3_relay)
    with pytest.raises(tq.NotFoundError):
        load()
    tq.save(url + file, state(1), storage_options=s3.options)
    assert load() == 1
    freeze_listings(s3_relay)
    assert (load(), load()) == (1, 1)
    tq.save(url + file, state(2), storage_options=s3.options)
    assert load() == 2


def test_a_step_whose_index_is_not_listed_yet_is_found(s3_relay):
    def hide_the_index(reply):
        reply.body = reply.body.replace(b".index.json</Key>", b".other</Key>")

    tq.CheckpointManager(s3_relay.url).save(1, state(1))
    s3_relay.inject("reply", when=is_listing, edit=hide_the_index, times=100)
    run = tq.CheckpointManager(s3_relay.url)
    assert (run.latest_step(), run.steps(), version_of(run.load())) == (1, [1], 1)


@pytest.mark.parametrize("unrelated", ["a-data", "a2", "a/logs"])
def test_few_unrelated_keys_are_listed(s3_relay, unrelated):
    def count(reply):
        listed.append(reply.body.count(f"<Key>{unrelated}/".encode()))

    for number in range(survey.FEW + 2):
        s3_relay.put(f"{unrelated}/{number}", b"x")
    s3_relay.inject("reply", when=is_listing, edit=count, times=100)
    listed = []
    tq.save(f"{s3_relay.url}/a", state(1))
    assert version_of(tq.load(f"{s3_relay.url}/a")) == 1
    assert sum(listed) <= 2 * survey.FEW


def test_a_listing_of_recent_steps_that_was_too_long_is_not_repeated(azure_relay, monkeypatch):
    """Azure cannot start one at a given key."""
    monkeypatch.setattr(upkeep, "PAGE", 2)
    options = azure_relay.options
    run = tq.CheckpointManager(azure_relay.url, keep=1, keep_every=2, storage_options=options)
    for step in range(4):
        run.save(step, state(step))
    assert [it.query.get("prefix") for it in azure_relay.requests].count("step-") == 1
    assert run.steps() == [0, 2, 3]


def test_a_long_run_is_listed_whole_instead_of_step_by_step(s3_relay, monkeypatch):
    monkeypatch.setattr(lookups, "PAGE", 20)
    for step in range(40):
        s3_relay.put(f"step-{step:08}/model.safetensors.index.json", b"{}")
    assert tq.CheckpointManager(s3_relay.url).steps() == list(range(40))
    assert sum(map(is_listing, s3_relay.requests)) <= 4


def test_a_folder_among_more_keys_than_a_listing_holds_is_guarded(s3, monkeypatch):
    monkeypatch.setattr(survey, "FEW", 2)
    for key in "a-1/x", "a-2/x", "a/model.safetensors", "b-1/x", "b-2/x":
        s3.put(key, b"x")
    with pytest.raises(tq.FailedPreconditionError, match="in the way"):
        tq.save(f"{s3.url}/a", state(1))
    tq.save(f"{s3.url}/b", state(1))
    assert version_of(tq.load(f"{s3.url}/b")) == 1


def test_what_a_marker_above_hides_from_listings_is_still_found(s3):
    tq.CheckpointManager(f"{s3.url}/run").save(1, state(1))
    s3.put("run", b"")
    assert version_of(tq.load(f"{s3.url}/run/step-00000001")) == 1
    assert version_of(tq.CheckpointManager(f"{s3.url}/run").load(1)) == 1


@pytest.mark.parametrize("content", [b"", b"x"])
def test_no_step_is_saved_in_a_run_that_is_a_file(s3, content):
    s3.put("run", content)
    with pytest.raises(tq.FailedPreconditionError, match="is a file"):
        tq.CheckpointManager(f"{s3.url}/run").save(1, state(1))
    with pytest.raises(tq.FailedPreconditionError):
        tq.load(f"{s3.url}/run/step-00000001")


def test_a_progress_callback_sees_the_usual_files_api(s3):
    def progress(done, total):
        with pytest.raises(tq.NotFoundError):
            tq.fs.remove(f"{s3.url}/missing")
        calls.append(done)

    calls = []
    tq.CheckpointManager(s3.url, keep=1).save(1, state(1), progress=progress)
    assert calls
