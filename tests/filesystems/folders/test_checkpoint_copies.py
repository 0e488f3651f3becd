"""Whatever happens to a copy or a move, a load finds one whole checkpoint or a loud error."""

import itertools
import json
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from fsspec.callbacks import Callback
from safetensors.numpy import save_file

import tensorquay as tq
from tensorquay.filesystems._core.retry import RetryPolicy
from tensorquay.filesystems._folders import checkpoint_names
from tensorquay.integrations import gfile
from tensorquay.integrations.fsspec import FileSystem
from tensorquay.tensor_io._formats import registry
from tensorquay.tensor_io._formats.folder.index import OUR_SHARD
from tests.support.command import run
from tests.support.saves import INDEX, files_under, hooked, reaches_storage, state, version_of
from tests.support.saves import root as root

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

_CHANGES = ("writable_file.close", "delete_file", "rename_file", "copy_file")


@pytest.fixture(autouse=True)
def _quick(monkeypatch, tmp_path):
    monkeypatch.setattr(RetryPolicy, "_delay", staticmethod(lambda *_: 0))
    monkeypatch.chdir(tmp_path)
    tq.configure(io={"retries": 0})


def ours(folder, version):
    tq.save(folder, state(version), max_shard_size=64)
    Path(folder, "config.json").write_text("{}")


def hugging_face(folder, version, pattern="model-0000{}-of-00002.safetensors"):
    os.makedirs(folder, exist_ok=True)
    shards = {"a": pattern.format(1), "b": pattern.format(2)}
    for name, shard in shards.items():
        save_file({name: state(version)[name]}, f"{folder}/{shard}")
    Path(folder, INDEX).write_text(json.dumps({"weight_map": shards}))


def odd_shard_names(folder, version):
    hugging_face(folder, version, "part{}")


def one_file(folder, version):
    os.makedirs(folder, exist_ok=True)
    save_file(state(version), f"{folder}/model.safetensors")
    Path(folder, "config.json").write_text("{}")


def tensorflow(folder, version):
    os.makedirs(folder, exist_ok=True)
    tq.save(f"{folder}/ckpt", state(version), format="tensorflow", max_shard_size=64)
    Path(folder, "checkpoint").write_text('model_checkpoint_path: "ckpt"\n')


def loaded(url):
    """The version that a load gives, or None for an error. Checksums must not be needed."""
    with suppress(tq.Error):
        return version_of(tq.load(url, verify=False))
    return None


def command(*arguments):
    if (result := run(*arguments)).exit_code:
        raise tq.UnknownError(result.stderr)


def cp(source, target):
    command("cp", "-r", f"{source}/.", target)


def cp_files(source, target):
    command("cp", *tq.fs.glob(f"{source}/*"), target)


def fsspec_copy(source, target):
    FileSystem().copy(f"{source}/", target, recursive=True)


def fsspec_put(source, target):
    FileSystem().put(f"{source}/", target, recursive=True)


def fsspec_get(source, target):
    FileSystem().get(f"{source}/", target, recursive=True)


def mv(source, target):
    command("mv", source, target)


def mv_files(source, target):
    tq.fs.makedirs(target)
    command("mv", *tq.fs.glob(f"{source}/*"), target)


def fsspec_mv(source, target):
    FileSystem().mv(f"{source}/", target, recursive=True)


class Died(BaseException):
    pass


class Fault:
    """A hook that strikes at moment number `at`: before an operation, or just after a change."""

    def __init__(self, kind, at, only_changes):
        self.kind, self.at, self.only_changes = kind, at, only_changes
        self.struck, self._count = False, itertools.count()

    def __call__(self, call, proceed):
        if not reaches_storage(call):
            return proceed()
        if self.struck and self.kind in ("death", "outage"):
            self._strike()
        if self.only_changes:  # What is stored is the same between two changes.
            if call.operation not in _CHANGES or next(self._count) != self.at:
                return proceed()
        elif next(self._count) != self.at:
            if call.operation not in _CHANGES or next(self._count) != self.at:
                return proceed()
            with suppress(tq.Error, OSError):
                proceed()
        self.struck = True
        return self._strike()

    def _strike(self):
        if self.kind == "SIGKILL":
            os.kill(os.getpid(), signal.SIGKILL)
        errors = {"death": Died, "ctrl-c": KeyboardInterrupt, "denial": tq.PermissionDeniedError}
        raise errors.get(self.kind, tq.UnavailableError)("injected")


def succeeds(work, kind):
    if kind != "SIGKILL":
        with suppress(tq.Error, Died, KeyboardInterrupt):
            work()
            return True
        return False
    if (child := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status == 0


def place(folder, url):
    if "://" not in url:
        shutil.copytree(folder, url)
    else:
        for name in os.listdir(folder):
            tq.fs.copy(f"{folder}/{name}", f"{url}/{name}")


def each_strike(root, send, layout, kind, *, over_old=False, within=False):
    """Gives what the source and the target load after a fault at each moment in turn."""
    layout("1", 1), layout("2", 2)
    for at in itertools.count():
        source, target = f"{root if within else os.getcwd()}/source-{at}", f"{root}/target-{at}"
        place("2", source)
        if over_old:
            place("1", target)
        fault = Fault(kind, at, only_changes="://" in root or kind in ("SIGKILL", "blip"))
        old = source if send is fsspec_put else hooked(source, fault)
        new = target if send is fsspec_get else hooked(target, fault, "hooked" if within else "far")
        done = succeeds(lambda old=old, new=new: send(old, new), kind)
        found = loaded(source), loaded(target)
        assert found[1] == 2 or not done, at
        yield found
        if done and not fault.struck:
            return


def name_of(parameter):
    return getattr(parameter, "__name__", str(parameter))


LAYOUTS = ours, one_file, hugging_face, tensorflow
COPIES = cp, cp_files, fsspec_copy, fsspec_put, fsspec_get


@pytest.mark.parametrize(
    ("root", "send", "layout", "kind"),
    [
        *itertools.product(["local"], [cp], LAYOUTS, ["denial", "SIGKILL"]),
        *itertools.product(["local"], [cp], [hugging_face], ["outage", "ctrl-c"]),
        *itertools.product(
            ["local"], [cp_files, fsspec_copy, fsspec_put], [hugging_face], ["blip"]
        ),
        ("local", fsspec_get, hugging_face, "outage"),
        ("local", cp, odd_shard_names, "SIGKILL"),
        ("s3", cp, ours, "death"),
        *itertools.product(["s3"], [cp], [hugging_face], ["death", "denial"]),
    ],
    indirect=["root"],
    ids=name_of,
)
def test_a_fault_at_any_operation_of_a_copy_leaves_no_mix(root, send, layout, kind):
    sources, targets = zip(*each_strike(root, send, layout, kind, over_old=True), strict=True)
    # Only where files of the same names are exchanged, and nothing can undo that, is neither whole.
    may_be_neither = layout not in (ours, one_file) and kind in ("SIGKILL", "death", "outage")
    may_be_neither &= send is not fsspec_get  # Its faults are all at the source.
    assert set(sources) == {2}
    assert set(targets) == ({1, 2, None} if may_be_neither else {1, 2})


@pytest.mark.parametrize(
    ("root", "move", "layout", "kind", "within"),
    [
        *itertools.product(["local"], [mv, gfile.rename], [ours], ["denial", "SIGKILL"], [0, 1]),
        *itertools.product(["local"], [mv_files, fsspec_mv], [tensorflow], ["SIGKILL"], [1]),
        ("local", mv, hugging_face, "ctrl-c", 0),
        ("s3", mv, ours, "death", 0),
        ("s3", mv, tensorflow, "denial", 1),
        ("s3", gfile.rename, ours, "death", 1),
    ],
    indirect=["root"],
    ids=name_of,
)
def test_a_fault_at_any_operation_of_a_move_leaves_one_side_whole(root, move, layout, kind, within):
    outcomes = list(each_strike(root, move, layout, kind, within=within))
    assert set(outcomes) == {(2, None), (2, 2), (None, 2)}
    assert outcomes[-1] == (None, 2)


IN_ORDER = [
    ["z.safetensors", "tensorquay.index.json"],
    ["z.bin", "model.safetensors.index.fp16.json"],
    ["z.data-00000-of-00001", "z.index", "checkpoint"],
    ["variables/z.data-00000-of-00001", "variables/z.index", "saved_model.pb"],
    ["__0_0.distcp", ".metadata"],
    ["state/d/0", "state/_METADATA", "_CHECKPOINT_METADATA"],
    ["step5/z.pt", "latest"],
]


@pytest.mark.parametrize("names", IN_ORDER, ids=lambda names: names[-1])
def test_what_names_a_file_arrives_after_it_and_is_deleted_before_it(names, tmp_path):
    for name in names:
        Path("source", name).parent.mkdir(parents=True, exist_ok=True)
        Path("source", name).write_text(name)
    seen = []

    def note(call, proceed):
        if call.operation in _CHANGES:
            seen.append(os.path.relpath(call.path))
        return proceed()

    mv(hooked(tmp_path / "source", note), hooked(tmp_path / "target", note, "far"))
    assert seen == [f"target/{n}" for n in names] + [f"source/{n}" for n in reversed(names)]


def refusing(url, part):
    def refuse(call, proceed):
        if call.operation == "writable_file.close" and part in call.path:
            raise PermissionError
        return proceed()

    return hooked(os.path.abspath(url), refuse)


def test_a_step_that_fails_holds_back_only_its_own_index_and_no_step_is_deleted():
    manager = tq.CheckpointManager("run")
    for step in (1, 2, 3):
        manager.save(step, state(step))
    with pytest.raises(tq.Error, match="index was not sent"):
        mv("run", refusing("moved", "00000002/model-"))
    assert (manager.steps(), tq.CheckpointManager("moved").steps()) == ([1, 2, 3], [1, 3])


def test_a_link_to_the_latest_step_keeps_no_step_from_arriving():
    tq.CheckpointManager("run").save(1, state(1))
    os.symlink("step-00000001", "run/latest")
    with pytest.raises(tq.Error, match="latest"):
        cp("run", "copy")
    assert tq.CheckpointManager("copy").steps() == [1]


def test_a_named_shard_that_is_missing_holds_back_the_index():
    hugging_face("old", 1), hugging_face("new", 2)
    files = tq.fs.glob("new/*")
    os.remove(files[0])
    with pytest.raises(tq.Error, match="index was not sent"):
        command("cp", *files, "old")
    with pytest.raises(tq.AbortedError, match="index was not sent"):
        FileSystem().copy(
            files, [os.path.abspath(f"old/{Path(f).name}") for f in files], on_error="ignore"
        )
    assert (loaded("old"), len(files_under("old"))) == (1, 3)


@pytest.mark.parametrize("layout", [ours, hugging_face, tensorflow], ids=name_of)
@pytest.mark.parametrize("send", [cp, cp_files, mv_files, fsspec_put], ids=name_of)
def test_a_source_that_lacks_a_shard_replaces_no_whole_checkpoint(layout, send):
    layout("old", 1), layout("new", 2)
    os.remove(shard := min(Path("new").glob("*-0000*")))
    with pytest.raises(tq.Error, match=shard.name):
        send(os.path.abspath("new"), os.path.abspath("old"))
    assert loaded("old") == 1
    os.mkdir("other")
    for _ in range(1 if send is mv_files else 2):  # With nothing to lose, it is sent as it is.
        send(os.path.abspath("new"), os.path.abspath("other"))


def test_a_data_file_left_by_a_failed_tensorflow_save_does_not_stop_a_copy():
    tensorflow("old", 1), tensorflow("new", 2)
    Path("new/ckpt.data-00000-of-00003").touch()
    cp("new", "old")
    assert loaded("old") == 2


def test_a_folder_with_only_a_tensorflow_index_replaces_no_whole_checkpoint():
    tensorflow("old", 1), tensorflow("new", 2)
    for file in Path("new").glob("*.data-*"):
        file.unlink()
    with pytest.raises(tq.Error, match="not among the files"):
        cp("new", "old")
    assert loaded("old") == 1


@pytest.mark.parametrize("layout", [ours, hugging_face, tensorflow], ids=name_of)
@pytest.mark.parametrize(("verb", "first"), [("cp", 1), ("cp", 2), ("mv", 2)])
def test_shards_may_be_sent_ahead_by_a_command_of_their_own(layout, verb, first):
    layout("old", 1), layout("new", 2)
    command(verb, *(ahead := tq.fs.glob("new/*-0000*")[:first]), "old")
    command(verb, *(file for file in tq.fs.glob("new/*") if file not in ahead), "old")
    assert loaded("old") == 2


@pytest.mark.parametrize("layout", [ours, hugging_face], ids=name_of)
@pytest.mark.parametrize("send", [cp, fsspec_mv], ids=name_of)
def test_a_source_that_is_saved_over_at_any_moment_is_neither_mixed_nor_lost(layout, send):
    tq.configure(io={"max_concurrency": 1})
    for at in itertools.count():
        source, target = os.path.abspath(f"source-{at}"), os.path.abspath(f"target-{at}")
        layout(source, 2), layout(target, 1)
        count, saved = itertools.count(), []

        def save(call, proceed, at=at, source=source, target=target, count=count, saved=saved):
            # No storage can make the last look at a file and its deletion one step.
            is_moment = reaches_storage(call) and not call.operation.startswith("delete")
            result = proceed()
            if is_moment and os.path.exists(f"{source}/{INDEX}") and next(count) == at:
                if not (loaded(target) == 2 and call.path.endswith(INDEX)):
                    layout(source, 3)
                saved.append(loaded(source))
            return result

        done = succeeds(lambda s=source, t=target: send(hooked(s, save), t), None)
        assert loaded(target) in ((2, 3) if done else (1, 2, 3)), at
        if not saved:
            break
        assert saved[0] in (loaded(source), loaded(target)), at
    assert at > 10


def test_a_file_replaced_during_a_move_within_a_store_stays(s3):
    def replace(call, proceed):
        result = proceed()
        if call.operation == "copy_file":
            s3.put("a", b"newer")
        return result

    s3.put("a", b"older")
    url = hooked(s3.url, replace)
    tq.fs.rename(f"{url}/a", f"{url}/b")
    assert (s3.get("a"), s3.get("b")) == (b"newer", b"older")


@pytest.mark.parametrize("send", [*COPIES, mv_files, fsspec_mv], ids=name_of)
@pytest.mark.parametrize(
    ("layout", "older"),
    [
        (ours, "model.safetensors"),
        (one_file, "adapter_model.safetensors"),
        (hugging_face, "diffusion_pytorch_model.bin"),
        (tensorflow, INDEX),
        (tensorflow, "saved_model.pb"),
    ],
    ids=name_of,
)
def test_weights_that_would_hide_the_copy_are_named_and_nothing_is_sent(send, layout, older):
    layout("new", 2)
    os.mkdir("old")
    Path("old", older).write_text("older")
    with pytest.raises(tq.Error, match=f"holds a {older}"):
        send(os.path.abspath("new"), os.path.abspath("old"))
    assert (os.listdir("old"), loaded("new")) == ([older], 2)


@pytest.mark.parametrize("older", ["ckpt", "ckpt/model.safetensors", f"ckpt/{INDEX}"])
def test_what_would_hide_a_copied_tensorflow_prefix_is_named(older):
    tensorflow("new", 2)
    Path("old", older).parent.mkdir(parents=True)
    Path("old", older).write_text("older")
    with pytest.raises(tq.Error, match=f"holds a {older},"):
        cp("new", "old")
    assert os.listdir("old") == ["ckpt"]


@pytest.mark.parametrize(("layout", "name"), [(hugging_face, ""), (tensorflow, "ckpt")])
@pytest.mark.parametrize("fails", [False, True])
def test_a_checkpoint_whose_files_are_exchanged_never_seems_absent(layout, name, fails, tmp_path):
    def load(call, proceed):
        if reaches_storage(call):
            with suppress(tq.DataLossError):
                tq.load(f"old/{name}")
        if fails and call.operation == "writable_file.close" and call.path.endswith(index):
            raise PermissionError
        return proceed()

    layout("old", 1), layout("new", 2)
    index, before = f"{name}.index" if name else INDEX, files_under("old")
    assert succeeds(lambda: cp("new", hooked(tmp_path / "old", load)), None) != fails
    assert (loaded("old"), files_under("old")) == (1 if fails else 2, before)


def test_weights_that_the_copy_hides_are_in_nobodys_way():
    hugging_face("old", 1), one_file("new", 2)
    cp("new", "old")
    assert loaded("old") == 2


def test_the_names_agree_with_those_that_a_load_looks_for():
    names = [name for format in registry.FORMATS for name in format.weights_names]
    for first, second in itertools.combinations(names, 2):
        assert checkpoint_names.in_the_way([second], [first], whole=False) == first
    assert checkpoint_names.OUR_SHARD.pattern == OUR_SHARD.pattern


@pytest.mark.parametrize("layout", [ours, tensorflow], ids=name_of)
def test_a_checkpoint_that_is_copied_again_loads_all_the_while(layout, tmp_path):
    def load(call, proceed):
        assert not reaches_storage(call) or loaded("backup") == 2
        return proceed()

    layout("new", 2)
    cp("new", "backup")
    cp("new", hooked(tmp_path / "backup", load))


def test_the_optimizers_state_is_replaced_with_the_weights_or_not_at_all():
    for folder, version in (("old", 1), ("new", 2)):
        ours(folder, version)
        Path(folder, "optimizer.pt").write_text(folder)
    with pytest.raises(tq.Error, match="permission denied"):
        cp("new", refusing("old", INDEX))
    assert (loaded("old"), Path("old/optimizer.pt").read_text()) == (1, "old")


def test_a_copy_leaves_no_temporary_file(root):
    hugging_face("1", 1), hugging_face("2", 2)
    for source in "12":
        cp(source, f"{root}/backup")
    assert (loaded(f"{root}/backup"), files_under(f"{root}/backup")) == (2, files_under("2"))


def test_a_copy_onto_itself_by_another_scheme_changes_nothing(tmp_path):
    hugging_face("model", 1)
    before = tq.fs.scandir("model")
    cp("model", hooked(tmp_path / "model", lambda call, proceed: proceed()))
    assert tq.fs.scandir("model") == before


def test_files_that_move_on_one_disk_take_no_room_and_keep_their_modes():
    ours("old", 1)
    os.link("old/config.json", "old/twin.json")
    os.chmod(f"old/{INDEX}", 0o600)
    inodes = {file.name: file.stat().st_ino for file in Path("old").glob("*.safetensors")}
    mv_files("old", "new")
    assert {name: os.stat(f"new/{name}").st_ino for name in inodes} == inodes
    assert (os.listdir("old"), os.stat(f"new/{INDEX}").st_mode & 0o777) == ([], 0o600)


@pytest.mark.parametrize("options", [{}, {"mode": "create"}])
def test_fsspec_counts_each_path_that_it_puts(options, tmp_path):
    ours("new", 2)
    callback = Callback()
    FileSystem().put("new", f"{tmp_path}/put", recursive=True, callback=callback, **options)
    assert (callback.size, callback.value, loaded("put")) == (5, 5, 2)


def test_the_old_checkpoint_is_put_back_on_a_disk_that_stays_full(tmp_path):
    def fill(call, proceed):
        if reaches_storage(call):
            with suppress(tq.DataLossError):  # It must not seem absent meanwhile.
                tq.load("old")
        if call.operation == "writable_file.close" and (full or call.path.endswith(INDEX)):
            full.append(call)
            raise tq.ResourceExhaustedError("no space")
        return proceed()

    hugging_face("old", 1), hugging_face("new", 2)
    full, before = [], files_under("old")
    with pytest.raises(tq.Error, match="no space"):
        cp("new", hooked(tmp_path / "old", fill))
    assert (loaded("old"), files_under("old")) == (1, before)
