"""StorageReader and StorageWriter under torch.distributed.checkpoint."""

import inspect
import pickle
import threading

import numpy as np
import pytest

import tensorquay as tq
from tests.integrations.torch import models
from tests.integrations.torch.models import dist, gathered, torch, trained
from tests.support import command
from tests.support.requirements import need_module
from tests.support.saves import flip_last_byte, hooked
from tests.tensor_io.ranks.threads import INDEX, files_in

dcp = need_module("torch.distributed.checkpoint")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
StorageReader = tq.integrations.torch.StorageReader
StorageWriter = tq.integrations.torch.StorageWriter


class Trainer:
    """The Stateful wrapper of torch's FSDP recipes."""

    def __init__(self, layout, seed):
        self.model, self.optimizer = trained(layout, seed)

    def state_dict(self):
        return models.state_of(self.model, self.optimizer)

    def load_state_dict(self, state):
        models.set_state(self.model, self.optimizer, state)


def save_every_way(url):
    saved, planner = {}, dcp.DefaultSavePlanner(enable_plan_caching=True)
    for seed, layout in enumerate(models.layouts(), 1):
        state = {"trainer": (trainer := Trainer(layout, seed)), "step": 7}
        dcp.save(state, storage_writer=StorageWriter(f"{url}/{layout}"))
        saved[f"{url}/{layout}"] = gathered(trainer.state_dict())

    writer = StorageWriter(f"{url}/cached plan", max_shard_size=100)
    for _ in range(2):
        models.step(trainer.model, trainer.optimizer)
        dcp.save(state, storage_writer=writer, planner=planner)
    dcp.async_save(state, storage_writer=StorageWriter(f"{url}/async")).result()
    coordinator = tq.integrations.torch.coordinator()
    tq.save(f"{url}/ours", {"trainer": trainer.state_dict(), "step": 7}, coordinator=coordinator)
    names = (f"{url}/{name}" for name in ("cached plan", "async", "ours"))
    return saved | dict.fromkeys(names, gathered(trainer.state_dict()))


def load_and_save_on_grids(urls):
    loaded = []
    for url, layout in zip(urls, models.layouts(), strict=True):
        state = {"trainer": Trainer(layout, seed=9), "step": 0}
        dcp.load(state, storage_reader=StorageReader(url))
        loaded.append((state["step"], gathered(state["trainer"].state_dict())))
        dcp.save(state, storage_writer=StorageWriter(url))
    return loaded


def test_fsdp_state_goes_through_torchs_calls_to_other_ranks_and_to_ours(torchrun, s3):
    saved = torchrun(2, save_every_way, s3.url)[0]
    loaded = torchrun(4, load_and_save_on_grids, list(saved)[::-1])
    assert loaded == [[(7, state) for state in reversed(saved.values())]] * 4
    for url, state in saved.items():
        assert gathered(tq.load(url, verify=True)) == {"trainer": state, "step": 7}


def fail_to_overwrite(folder):
    def hook(call, proceed):
        if call.operation == "writable_file.close" and call.path.endswith(broken):
            raise tq.PermissionDeniedError("refused")
        return proceed()

    old, new = Trainer("rows", 1).state_dict(), Trainer("rows", 2).state_dict()
    dcp.save(old, storage_writer=StorageWriter(folder))
    url, failed = hooked(folder, hook), []
    for broken in ("-00000-00001.safetensors", "-00001-00001.safetensors", INDEX):  # noqa: B007
        with pytest.raises(dcp.CheckpointException) as caught:
            dcp.save(new, storage_writer=StorageWriter(url))
        failed += caught.value.failures
        assert gathered(tq.load(folder, verify=True)) == gathered(old)

    dcp.save(new, storage_writer=StorageWriter(f"{folder}/other"))
    with pytest.raises(dcp.CheckpointException, match="opened different checkpoints"):
        dcp.load(
            new, storage_reader=StorageReader(f"{folder}/other" if dist.get_rank() else folder)
        )
    with pytest.raises(dcp.CheckpointException):
        dcp.save(new, storage_writer=StorageWriter(f"{folder}/{dist.get_rank()}"))
    assert not tq.fs.exists(f"{folder}/0/{INDEX}")
    return failed


def test_a_failure_on_any_rank_leaves_the_old_checkpoint(torchrun, tmp_path):
    assert torchrun(2, fail_to_overwrite, tmp_path) == [[0, 1, 0]] * 2
    assert command.run("gc", tmp_path, "--older-than", "0s", "--delete").exit_code == 0
    assert len(list(tmp_path.glob("*.safetensors"))) == 2
    assert command.run("verify", tmp_path).exit_code == 0


def errors_of(call, *arguments, **options):
    with pytest.raises(dcp.CheckpointException) as caught:
        call(*arguments, **options)
    return [error for error, _ in caught.value.failures.values()]


def test_nested_values_keep_their_types_without_a_pickle(tmp_path):
    def state(n):
        inner = [torch.full((2,), n), {"a": n}, None, [n, n]]
        return {"list": inner, "tuple": (n, torch.tensor(n)), "bytes": bytes(n), "a.b": 2**70 + n}

    dcp.save(state(1), storage_writer=StorageWriter(tmp_path, metadata={"run": "a"}))
    dcp.load(loaded := state(2), storage_reader=StorageReader(tmp_path))
    assert gathered(loaded) == gathered(tq.load(tmp_path)) == gathered(state(1))
    assert tq.open_checkpoint(tmp_path).metadata["run"] == "a"
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors"}


@pytest.mark.parametrize("value", [threading.Event, tq.PerRank(1)], ids=type)
def test_a_value_that_cannot_be_stored_is_refused_by_its_path(tmp_path, value):
    dcp.save({"w": torch.ones(2)}, storage_writer=StorageWriter(tmp_path))
    before, state = files_in(tmp_path), {"w": torch.ones(2), "a": {"b": value}}
    (error,) = errors_of(dcp.save, state, storage_writer=StorageWriter(tmp_path))
    assert (type(error), error.payload) == (tq.InvalidArgumentError, {"path": ["a", "b"]})
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("name", ["w.safetensors", "w.npz", "folder", "w.pt"])
def test_the_reader_takes_any_format_and_casts(tmp_path, name):
    (torch.save if name == "w.pt" else lambda s, url: tq.save(url, s))(
        {"w": torch.arange(6.0).reshape(2, 3), "other": torch.ones(1)}, tmp_path / name
    )
    state = {"w": torch.zeros(3, 2, dtype=torch.bfloat16).T}
    dcp.load(state, storage_reader=StorageReader(tmp_path / name))
    assert state["w"].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_the_reader_raises_our_errors(tmp_path):
    state = {"w": torch.ones(4)}
    (error,) = errors_of(dcp.load, state, storage_reader=StorageReader(tmp_path / "absent"))
    assert type(error) is tq.NotFoundError
    dcp.save(state, storage_writer=StorageWriter(tmp_path))
    flip_last_byte(next(tmp_path.glob("*.safetensors")))
    (error,) = errors_of(dcp.load, state, storage_reader=StorageReader(tmp_path))
    assert type(error) is tq.DataLossError
    dcp.load(state, storage_reader=StorageReader(tmp_path, verify=False))
    assert state["w"][-1] != 1


def test_a_key_that_torch_cannot_tell_apart_is_refused(tmp_path):
    tq.save(tmp_path, {"a": {"b": np.ones(1)}, "a.b": np.zeros(1)})
    with pytest.raises(tq.InvalidArgumentError, match=r"the one key 'a\.b'"):
        StorageReader(tmp_path).read_metadata()


def test_checkpoint_id_moves_one_reader_and_writer(tmp_path):
    writer, reader = StorageWriter(tmp_path), StorageReader(tmp_path)
    for step in (1, 2):
        dcp.save(
            {"w": torch.tensor(step)}, storage_writer=writer, checkpoint_id=tmp_path / f"{step}"
        )
    for step in (1, 2):
        state = {"w": torch.tensor(0)}
        dcp.load(state, storage_reader=reader, checkpoint_id=tmp_path / f"{step}")
        assert state["w"] == step
    assert StorageReader.validate_checkpoint_id("s3://bucket/key")
    assert not StorageWriter.validate_checkpoint_id("no-such-scheme://key")


def test_saving_without_collectives_is_refused(tmp_path):
    if "use_collectives" not in inspect.signature(dcp.save).parameters:
        pytest.skip("this torch always saves with collectives")
    options = {"storage_writer": StorageWriter(tmp_path), "use_collectives": False}
    with pytest.raises(tq.UnimplementedError, match="no rank can commit"):
        dcp.save({"w": torch.ones(1)}, **options)


def test_a_second_load_comes_from_the_disk_cache(s3_relay, tmp_path):
    tq.configure(cache={"disk_dir": tmp_path})
    dcp.save({"w": torch.arange(1e6)}, storage_writer=StorageWriter(s3_relay.url))
    fetched = []
    for _ in range(2):
        s3_relay.reset()
        dcp.load(state := {"w": torch.zeros(10**6)}, storage_reader=StorageReader(s3_relay.url))
        assert torch.equal(state["w"], torch.arange(1e6))
        fetched.append(s3_relay.body_bytes)
    assert fetched[0] >= 4e6 > 10 * fetched[1]


def test_a_writer_and_a_reader_survive_the_pickling_that_a_saving_process_does(tmp_path):
    made = StorageWriter(tmp_path), StorageReader(tmp_path)
    writer, reader = pickle.loads(pickle.dumps(made))
    dcp.save({"w": torch.arange(3)}, storage_writer=writer)
    dcp.load(state := {"w": torch.zeros(3, dtype=torch.int64)}, storage_reader=reader)
    assert state["w"].tolist() == [0, 1, 2]
