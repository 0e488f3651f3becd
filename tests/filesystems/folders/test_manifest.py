"""The manifest as a stored format, as readers heed it, and as our own writers keep it true."""

import itertools
import json
import os
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

import tensorquay as tq
from tensorquay.filesystems._folders import manifest, manifest_check
from tensorquay.filesystems._folders.file_checksum import FileChecksum
from tests.support.command import run
from tests.support.mirrors import MANIFEST, SHARDS, get, manifest_of, model, put, tree
from tests.support.mirrors import quick as quick
from tests.support.saves import (
    INDEX,
    flip_last_byte,
    hooked,
    may_change_storage,
    reaches_storage,
    state,
    version_of,
)
from tests.support.saves import root as root

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GOLDEN = Path(__file__).parents[2] / "golden" / "manifest-v1"


def sealed(document):
    """Follows docs/stored-format.md, and none of our code."""
    document = {key: value for key, value in document.items() if key != "checksum"}
    canonical = json.dumps(document, sort_keys=True, separators=(",", ":")).encode()
    return json.dumps({**document, "checksum": xxhash.xxh3_64_hexdigest(canonical)}).encode()


def is_true(folder):
    """Whether the manifest lists exactly the folder's files, with their sizes and checksums."""
    stated = manifest_of(folder)
    actual = {
        name: (len(content), f"xxh3-128:{xxhash.xxh3_128_hexdigest(content)}")
        for name, content in tree(folder).items()
    }
    listed = {name: (it["size"], it["checksum"]) for name, it in stated["files"].items()}
    return stated["state"] == "complete" and listed == actual


@pytest.fixture
def source(tmp_path_factory):
    return put(tmp_path_factory.mktemp("source"), {**model(1), "docs/é.txt": b"text"})


@pytest.fixture
def mirror(source, root):
    tq.sync(source, f"{root}/m")
    return f"{root}/m"


@pytest.fixture
def local(source, tmp_path):
    tq.sync(source, tmp_path / "m")
    return tmp_path / "m"


class TestTheFormat:
    def test_a_golden_mirror_opens(self, tmp_path):
        assert version_of(tq.load(GOLDEN / "complete")) == 1
        assert run("verify", GOLDEN / "complete").exit_code == 0
        report = tq.sync(GOLDEN / "complete", tmp_path)
        assert report.copied == sorted([*model(1), "docs/notes.txt"])
        assert report.revision == manifest_of(GOLDEN / "complete")["revision"]

    def test_a_golden_unfinished_mirror_is_refused_and_can_be_finished(self, tmp_path):
        folder = shutil.copytree(GOLDEN / "unfinished", tmp_path / "m")
        with pytest.raises(tq.FailedPreconditionError, match="unfinished"):
            tq.load(folder)
        assert tq.sync(GOLDEN / "complete", folder).copied == ["config.json", SHARDS["a"]]
        assert version_of(tq.load(folder)) == 1

    def test_what_a_sync_writes_follows_the_specification(self, source, local):
        stated = manifest_of(local)
        assert is_true(local)
        assert (stated["version"], stated["source"]) == (1, source)
        assert json.loads(sealed(stated)) == stated

    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
    def test_an_editor_and_unknown_keys_do_no_harm(self, local, encoding):
        document = json.loads(sealed({**manifest_of(local), "later": [1]}))
        text = json.dumps(document, indent=2, sort_keys=True, ensure_ascii=False)
        (local / MANIFEST).write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert run("verify", local).exit_code == 0

    @pytest.mark.parametrize(
        "name",
        [
            "../x",
            "/x",
            "a/../../x",
            "a//b",
            "./a",
            "a/",
            "",
            "..\\x",
            "C:\\x",
            "\\x",
            "a\0",
            "x" * 5000,
        ],
        ids=lambda name: ascii(name[:12]),
    )
    @pytest.mark.parametrize("where", ["files", "pending", "withdrawn"])
    def test_a_path_that_leaves_the_folder_is_refused(self, local, tmp_path, name, where):
        document = manifest_of(local)
        if where == "files":
            document["files"][name] = document["files"]["config.json"]
        else:
            document |= {"state": "unfinished", where: [name]}
        (local / MANIFEST).write_bytes(sealed(document))
        with pytest.raises(tq.DataLossError, match="not a path inside the folder"):
            tq.sync(local, tmp_path / "new")
        assert os.listdir(tmp_path) == ["m"]

    def test_a_source_file_that_no_manifest_may_name_is_refused_first(self, source, tmp_path):
        Path(source, "..\\x").touch()
        with pytest.raises(tq.InvalidArgumentError, match="could lead out"):
            tq.sync(source, tmp_path)
        assert not os.listdir(tmp_path)

    @pytest.mark.parametrize("mtime", [5, -5])
    def test_a_stamp_stays_the_same_when_a_disk_is_mounted_again(self, mtime):
        def stamp(device):
            return manifest.stamp_of(tq.FileStat(3, mtime, version=f"{device}-7-3-{mtime}-9"))

        assert stamp(1) == stamp(2) == xxhash.xxh3_64_hexdigest(f'["7-3-{mtime}-9"]'.encode())

    def test_a_newer_version_is_refused_and_never_overwritten(self, source, local):
        (local / MANIFEST).write_text('{"version": 2}')
        for attempt in (lambda: tq.load(local), lambda: tq.sync(source, local)):
            with pytest.raises(tq.UnimplementedError, match="upgrade"):
                attempt()

    def test_limits_are_checked_before_the_work(self, source, local, tmp_path, monkeypatch):
        os.truncate(local / MANIFEST, manifest.MOST_BYTES + 1)
        with pytest.raises(tq.InvalidArgumentError, match="at most"):
            tq.load(local)
        monkeypatch.setattr(manifest, "MOST_FILES", 4)
        with pytest.raises(tq.InvalidArgumentError, match="at most 4 files"):
            tq.sync(source, tmp_path / "new")
        assert not (tmp_path / "new").exists()

    def test_every_cut_and_every_changed_byte_is_damage_that_a_sync_mends(self, source, local):
        whole = (local / MANIFEST).read_bytes()
        for at in range(0, len(whole), 3):
            for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
                (local / MANIFEST).write_bytes(damaged)
                with pytest.raises(tq.DataLossError, match="manifest is damaged"):
                    tq.load(local)
        assert run("verify", local).exit_code == 1
        assert tq.sync(source, local).copied == []
        assert is_true(local)

    @given(
        st.sampled_from(
            ["version", "state", "attempt", "source", "place", "pending", "withdrawn", "files"]
        ),
        st.recursive(
            st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
            lambda inner: (
                st.lists(inner, max_size=2)
                | st.dictionaries(st.sampled_from(["a", "size", "checksum", "stamp"]), inner)
            ),
        ),
    )
    def test_any_value_in_any_field_gives_a_manifest_or_a_typed_error(self, key, value):
        content = sealed({**manifest_of(GOLDEN / "unfinished"), key: value})
        with suppress(tq.DataLossError, tq.UnimplementedError):
            found = manifest.decode(content, "url")
            assert manifest.decode(manifest.encode(found), "url") == found


_TAMPERINGS = {
    "same size": flip_last_byte,
    "new weights": lambda url: put(url.rpartition("/")[0], {SHARDS["a"]: model(2)[SHARDS["a"]]}),
    "deleted": tq.fs.remove,
    "grown": lambda url: put(url.rpartition("/")[0], {SHARDS["a"]: get(url) + bytes(8)}),
}


class TestAStaleManifest:
    @pytest.mark.parametrize("how", _TAMPERINGS)
    def test_every_reader_names_the_file(self, mirror, tmp_path, how):
        tq.sync(mirror, tmp_path / "earlier")
        _TAMPERINGS[how](shard := f"{mirror}/{SHARDS['a']}")
        for read in (
            lambda: tq.load(mirror),
            lambda: tq.load(f"{mirror}/{INDEX}"),
            lambda: tq.sync(mirror, tmp_path / "new"),
            lambda: tq.sync(mirror, tmp_path / "earlier"),
        ):
            with pytest.raises(tq.DataLossError, match=SHARDS["a"]):
                read()
        assert version_of(tq.load(tmp_path / "earlier")) == 1
        result = run("verify", "--json", mirror)
        assert result.exit_code == 1
        (found,) = json.loads(result.stdout)
        assert (found["status"], found["file"]) == ("damaged", shard)
        assert "stale" in found["message"]

    def test_a_copy_by_another_tool_that_stopped_half_way_is_named(self, source, local, tmp_path):
        copy = shutil.copytree(local, tmp_path / "copy")
        assert version_of(tq.load(copy)) == 1
        tq.sync(put(source, model(2)), local)
        shutil.copy(local / SHARDS["a"], copy)
        with pytest.raises(tq.DataLossError, match=SHARDS["a"]):
            tq.load(copy)

    def test_deleting_it_or_not_verifying_accepts_the_folder(self, local):
        put(local, model(2))
        assert version_of(tq.load(local, verify=False)) == 2
        os.remove(local / MANIFEST)
        assert version_of(tq.load(local)) == 2

    def test_a_file_that_a_load_does_not_read_matters_only_to_verify(self, local):
        put(local, {"config.json": b"{}", "docs/é.txt": b"Text"})
        assert version_of(tq.load(local)) == 1
        assert run("verify", local).stdout.count("DAMAGED") == 2

    def test_files_that_it_does_not_list_are_named(self, local):
        put(local, {"notes": b""})
        result = run("verify", local)
        assert (result.exit_code, result.stdout.count("does not list 'notes'")) == (0, 1)
        put(local, {"model.safetensors": model(2)[SHARDS["a"]]})
        assert run("verify", local).exit_code == 2
        with pytest.warns(UserWarning, match=r"model\.safetensors is not listed"):
            tq.load(local)

    def test_verify_finds_what_was_damaged_before_the_sync(self, tmp_path):
        tq.save(tmp_path / "s", state(1))
        flip_last_byte(*tq.fs.glob(f"{tmp_path}/s/*.safetensors"))
        tq.sync(tmp_path / "s", tmp_path / "m")
        assert run("verify", tmp_path / "m").exit_code == 1


def streamed(url):
    with tq.CheckpointWriter(url) as writer:
        writer.add("a", np.zeros(2))


def command(*arguments):
    result = run(*arguments)
    assert (result.exit_code, result.stderr) == (0, "")


def twice(url, **options):
    for version in (1, 2):
        tq.save(url, state(version), max_shard_size=64 * version, **options)


def die_while_saving(url, value, folder, *, published):
    """The save stops once it has withdrawn its files, or also has put the new ones in place."""

    def die(call, proceed):
        withdrawn = manifest_of(folder).get("withdrawn", ())
        now = tree(folder)
        if withdrawn and (not published or any(now.get(n) != old[n] for n in withdrawn)):
            raise tq.UnavailableError("the process is dead")
        return proceed()

    old = tree(folder)
    with suppress(tq.UnavailableError), warnings.catch_warnings(action="ignore"):
        tq.save(hooked(str(url), die), value)
    assert manifest_of(folder)["withdrawn"]


_CHANGES = {
    "save": lambda m, _: tq.save(m, state(2), max_shard_size=64),
    "save in the background": lambda m, _: tq.save_async(m, state(2)).result(),
    "stream": lambda m, _: streamed(m),
    "save a file": lambda m, _: twice(f"{m}/w.npz"),
    "save below": lambda m, _: twice(f"{m}/a/b"),
    "save for TensorFlow": lambda m, _: twice(f"{m}/tf/ckpt.index", format="tensorflow"),
    "train": lambda m, _: [tq.CheckpointManager(m, keep=1).save(it, state(it)) for it in (1, 2)],
    "convert": lambda m, other: command("convert", other, m),
    "cp a file": lambda m, other: command("cp", f"{other}/config.json", m),
    "cp a folder": lambda m, other: command("cp", "-r", other, m),
    "mv in": lambda m, other: command("mv", other, m),
    "mv within": lambda m, _: command("mv", f"{m}/docs", f"{m}/texts"),
    "mv out": lambda m, other: command("mv", f"{m}/config.json", other),
    "rm": lambda m, _: command("rm", "-r", f"{m}/docs", f"{m}/config.json"),
}


class Death:
    """A hook that fails the change of this number, and every operation after it."""

    def __init__(self, number, error):
        self._number, self._error, self._changes = number, error, itertools.count()
        self.has_struck = False

    def __call__(self, call, proceed):
        if may_change_storage(call) and next(self._changes) == self._number:
            self.has_struck = True
        if self.has_struck and reaches_storage(call):
            raise self._error("the process is dead")
        return proceed()


class TestOurOwnWrites:
    @pytest.fixture
    def mirror(self, root, tmp_path_factory):
        source = put(tmp_path_factory.mktemp("ours"), {"config.json": b"{}", "docs/a": b"a"})
        tq.save(source, state(1))
        tq.sync(source, f"{root}/m")
        return f"{root}/m"

    @pytest.mark.parametrize("change", _CHANGES)
    def test_the_manifest_stays_true(self, mirror, source, change):
        before = tree(mirror)
        _CHANGES[change](mirror, source)
        assert tree(mirror) != before
        assert is_true(mirror)
        assert "source" not in manifest_of(mirror)
        assert run("verify", mirror).exit_code == 0

    def test_gc_keeps_it_true(self, mirror, tmp_path):
        tq.save(tmp_path / "other", state(2))
        tq.sync(tmp_path / "other", mirror)
        command("gc", mirror, "--older-than", "0", "--delete")
        assert len(tq.fs.glob(f"{mirror}/*.safetensors")) == 1
        assert is_true(mirror)

    @pytest.mark.parametrize("verb", ["cp", "mv"])
    def test_a_mirror_can_be_copied_or_moved_whole(self, mirror, tmp_path, verb):
        command(*{"cp": ("cp", "-r"), "mv": ("mv",)}[verb], mirror, tmp_path / "new")
        assert is_true(tmp_path / "new")
        assert version_of(tq.load(tmp_path / "new")) == 1

    def test_a_mirror_can_be_copied_over_another(self, source, root, tmp_path):
        tq.sync(source, f"{root}/old")
        tq.sync(put(source, model(2)), tmp_path / "new")
        command("cp", "-r", f"{tmp_path}/new/.", f"{root}/old")
        assert is_true(f"{root}/old")
        assert version_of(tq.load(f"{root}/old")) == 2

    def test_saves_from_several_threads_are_all_listed(self, mirror):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda it: tq.save(f"{mirror}/{it}.safetensors", state(it)), range(8)))
        assert is_true(mirror)

    @pytest.mark.parametrize("name", ["", "/w.npy"])
    def test_a_save_that_dies_leaves_nothing_false_in_it(self, tmp_path, name):
        def value(version):
            return np.full(2, version) if name else state(version)

        tq.save(f"{tmp_path}/s{name}", value(1))
        for number in itertools.count():
            tq.sync(tmp_path / "s", tmp_path / "m", delete=True)
            death = Death(number, tq.UnavailableError)
            with suppress(tq.UnavailableError), warnings.catch_warnings(action="ignore"):
                tq.save(hooked(f"{tmp_path}/m{name}", death), value(2))
            assert run("verify", tmp_path / "m").exit_code != 1
            tq.sync(tmp_path / "m", tmp_path / "copy", delete=True)
            if not death.has_struck:
                break
        assert tree(tmp_path / "copy") != tree(tmp_path / "s")

    @pytest.mark.parametrize("name", ["", "/w.npy"])
    @pytest.mark.parametrize("error", [tq.UnavailableError, tq.InternalError])
    def test_nor_does_it_hide_files_from_a_reader_who_cannot_list(
        self, http_server, tmp_path_factory, name, error
    ):
        source, copy = (tmp_path_factory.mktemp(it) for it in ("source", "copy"))
        served, url, refusals = http_server.root / "m", f"{http_server.url}/m", 0
        tq.save(f"{source}{name}", np.ones(2) if name else state(1))
        put(source, {"config.json": b"{}"})
        for number in itertools.count():
            shutil.rmtree(served, ignore_errors=True)
            tq.sync(source, served)
            death = Death(number, error)
            with suppress(error), warnings.catch_warnings(action="ignore"):
                tq.save(hooked(f"{served}{name}", death), np.zeros(3) if name else state(2))
            try:
                tq.sync(url, copy, delete=True)
            except tq.FailedPreconditionError as refusal:
                refusals += "is unfinished" in str(refusal)
            else:
                assert len(tq.load(f"{copy}{name}"))
            if not death.has_struck:
                break
            tq.sync(source, served)
            assert "withdrawn" not in manifest_of(served)
        assert refusals
        assert tree(copy) == tree(served) != tree(source)

    def test_a_save_lets_readers_in_again_after_one_that_died(self, http_server, tmp_path):
        served = http_server.root / "m"
        tq.save(tmp_path / "s", state(1))
        tq.sync(tmp_path / "s", served)
        die_while_saving(served, state(2), served, published=True)
        tq.save(served, state(3))
        tq.sync(f"{http_server.url}/m", tmp_path / "copy")
        assert version_of(tq.load(tmp_path / "copy")) == 3

    @pytest.mark.parametrize("name", ["w.npy", "sub"])
    @pytest.mark.parametrize("published", [False, True])
    @pytest.mark.parametrize("options", [{}, {"include": "config.json", "delete": True}])
    def test_a_sync_does_not_hide_withdrawn_files_that_it_leaves(
        self, http_server, tmp_path, name, published, options
    ):
        served, url = http_server.root / "m", f"{http_server.url}/m"
        old, new = (state(it) if name == "sub" else np.full(2, it) for it in (1, 2))
        tq.sync(source := put(tmp_path / "s", {"config.json": b"{}"}), served)
        tq.save(served / name, old)
        die_while_saving(served / name, new, served, published=published)
        tq.sync(put(source, {"config.json": b"{ }"}), served, **options)
        with pytest.raises(tq.FailedPreconditionError, match="is unfinished"):
            tq.sync(url, tmp_path / "copy")
        tq.sync(source, served, delete=True)
        tq.sync(url, tmp_path / "copy")

    def test_a_sync_of_a_newer_checkpoint_lets_readers_in_again(self, http_server, tmp_path):
        served = http_server.root / "m"
        tq.save(tmp_path / "s", state(1))
        tq.sync(tmp_path / "s", served)
        die_while_saving(served, state(2), served, published=False)
        tq.save(tmp_path / "s", state(3))
        tq.sync(tmp_path / "s", served)
        tq.sync(f"{http_server.url}/m", tmp_path / "copy")
        assert version_of(tq.load(tmp_path / "copy")) == 3

    def test_a_save_that_fails_keeps_what_another_has_listed_meanwhile(self, tmp_path):
        def overtake(call, proceed):
            if "withdrawn" in manifest_of(mirror) and not overtaken and MANIFEST not in call.path:
                overtaken.append(call)
                tq.save(mirror / "w.npy", np.zeros(3))
                raise tq.InternalError("this save fails")
            return proceed()

        mirror, overtaken = tmp_path / "m", []
        tq.save(tmp_path / "s" / "w.npy", np.ones(2))
        tq.sync(tmp_path / "s", mirror)
        with pytest.raises(tq.InternalError):
            tq.save(hooked(f"{mirror}/w.npy", overtake), np.ones(4))
        assert "withdrawn" not in manifest_of(mirror)
        assert is_true(mirror)

    def test_rm_f_finishes_a_deletion_that_died(self, local):
        document = manifest_of(local)
        del document["files"]["config.json"]
        (local / MANIFEST).write_bytes(sealed(document | {"withdrawn": ["config.json"]}))
        (local / "config.json").unlink()
        command("rm", "-f", local / "config.json")
        assert "withdrawn" not in manifest_of(local)

    def test_a_save_that_is_overtaken_lists_the_newer_file(self, tmp_path, monkeypatch):
        def read_and_be_overtaken(checksum):
            monkeypatch.setattr(FileChecksum, "read", read)
            result = read(checksum)
            tq.save(mirror / "w.npy", np.zeros(3))
            return result

        mirror, read = tmp_path / "m", FileChecksum.read
        tq.save(tmp_path / "s" / "w.npy", np.ones(2))
        tq.sync(tmp_path / "s", mirror)
        monkeypatch.setattr(FileChecksum, "read", read_and_be_overtaken)
        tq.save(mirror / "w.npy", np.ones(4))
        assert len(tq.load(mirror / "w.npy")) == 3
        assert is_true(mirror)

    def test_a_folder_whose_sync_is_unfinished_takes_no_save(self, tmp_path):
        shutil.copy(GOLDEN / "unfinished" / MANIFEST, tmp_path)
        for url in (tmp_path, tmp_path / "w.npz"):
            with pytest.raises(tq.FailedPreconditionError, match="unfinished"):
                tq.save(url, state(1))
        assert os.listdir(tmp_path) == [MANIFEST]


class TestWhatALoadAsks:
    @staticmethod
    def requests(url):
        events = []
        with tq.trace(events.append):
            tq.load(url)
        listings = sum(event.operation == "get_children" for event in events)
        opened = [it.path for it in events if it.operation == "new_random_access_file"]
        assert not any(MANIFEST in (event.path or "") for event in events)
        return listings, len(opened) - len(set(opened))

    def test_without_a_manifest_it_asks_for_none(self, s3):
        put(folder := f"{s3.url}/m", model(1))
        tq.save(f"{s3.url}/ours", state(1))
        assert self.requests(folder) == self.requests(f"{s3.url}/ours") == (1, 0)
        assert self.requests(f"{folder}/{INDEX}") == (1, 0)
        assert self.requests(f"{folder}/{SHARDS['a']}") == (0, 0)
        assert self.requests(f"{s3.url}/ours/{INDEX}") == (0, 0)

    def test_a_mirror_is_not_read_twice(self, mirror, monkeypatch):
        monkeypatch.delattr(manifest_check, "FileChecksum")
        for url in (mirror, f"{mirror}/", f"{mirror}/{INDEX}"):
            assert version_of(tq.load(url)) == 1

    def test_a_large_copy_is_not_read_twice_and_says_so(self, source, local, tmp_path, monkeypatch):
        copy = shutil.copytree(local, tmp_path / "copy")
        monkeypatch.setattr(manifest_check, "_MOST_BYTES_OF_A_COPY", 100)
        monkeypatch.delattr(manifest_check, "FileChecksum")
        with pytest.warns(UserWarning, match="only sizes were compared"):
            assert version_of(tq.load(copy)) == 1
        assert version_of(tq.load(copy, verify=False)) == 1
        assert tq.sync(source, copy).copied == []
        assert version_of(tq.load(copy)) == 1

    def test_a_web_server_that_answers_every_path_with_a_page(self, http_server):
        put(http_server.root, {**model(1), MANIFEST: b"<html>Not found</html>"})
        assert version_of(tq.load(f"{http_server.url}/{INDEX}")) == 1


class TestBucketPolicies:
    @pytest.fixture(autouse=True)
    def _with_retries(self, quick):
        """After a denial, MinIO may close the connection under the next request."""
        tq.configure(io={"retries": 5})

    @staticmethod
    def options(s3, *statements):
        if not s3.is_minio:
            pytest.skip("only MinIO evaluates policies")
        import boto3

        everything = {"Effect": "Allow", "Action": "s3:*", "Resource": "arn:aws:s3:::*"}
        denials = [
            {"Effect": "Deny", "Action": action, "Resource": f"arn:aws:s3:::{s3.bucket}{key}"}
            for action, key in statements
        ]
        policy = json.dumps({"Version": "2012-10-17", "Statement": [everything, *denials]})
        keys = boto3.client("sts", endpoint_url=s3.endpoint).assume_role(
            RoleArn="arn:aws:iam::000000000000:role/any", RoleSessionName="test", Policy=policy
        )["Credentials"]
        names = {"key": "AccessKeyId", "secret": "SecretAccessKey", "token": "SessionToken"}
        return {"storage_options": s3.options | {name: keys[it] for name, it in names.items()}}

    def test_without_listing_loads_and_syncs_work_and_heed_the_manifest(self, s3, source, tmp_path):
        options = self.options(s3, ("s3:ListBucket", ""))
        put(f"{s3.url}/plain", model(1))
        tq.sync(source, mirror := f"{s3.url}/m", **options)
        for url in (f"{s3.url}/plain", f"{s3.url}/plain/{INDEX}", mirror):
            assert version_of(tq.load(url, **options)) == 1
        assert tq.sync(source, mirror, **options).copied == []
        tq.sync(mirror, tmp_path, **options)
        assert tree(tmp_path) == tree(source)
        with pytest.raises(tq.PermissionDeniedError):
            tq.sync(source, mirror, delete=True, **options)
        s3.put(f"m/{MANIFEST}", get(GOLDEN / "unfinished" / MANIFEST))
        with pytest.raises(tq.FailedPreconditionError, match="unfinished"):
            tq.load(mirror, **options)

    def test_a_denied_manifest_does_not_stop_a_load(self, s3, source):
        options = self.options(s3, ("s3:GetObject", f"/*/{MANIFEST}"))
        put(folder := f"{s3.url}/m", model(1))
        assert version_of(tq.load(folder, **options)) == 1
        tq.save(f"{s3.url}/ours", state(1), **options)
        tq.sync(source, folder)
        with pytest.warns(UserWarning, match="may not be read"):
            assert version_of(tq.load(folder, **options)) == 1

    def test_a_sync_needs_no_right_to_delete(self, s3, source):
        tq.sync(source, f"{s3.url}/m", **self.options(s3, ("s3:DeleteObject", "/*")))
        assert is_true(f"{s3.url}/m")
        assert is_true(f"{s3.url}/m/docs")
