"""What `test_lightning.py` runs, each function in a new process."""

import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import operator
import os
import pickle
import signal
import sys
from pathlib import Path
from typing import NamedTuple, Union

import fsspec
import lightning
import numpy as np
import pytest
import pytorch_lightning
import s3fs
import torch
from fsspec.implementations.memory import MemoryFileSystem
from lightning.fabric.utilities import AttributeDict
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

import tensorquay as tq
from tensorquay.integrations.fsspec import register
from tensorquay.integrations.lightning import CheckpointIO

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
STEPS_PER_EPOCH = 4


class Training:
    """It stores the random state as the docs say, since Lightning does not."""

    def __init__(self, **hyperparameters):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.5), nn.Linear(16, 1))
        self.steps_run, self.kill_at, self.random_states = 0, None, None

    def training_step(self, batch):
        if self.global_step == self.kill_at:
            self.trainer.strategy.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        self.steps_run += 1
        self.log("score", float([3, 1, 2, 4][self.current_epoch]))
        return self.net(batch).square().mean()

    def test_step(self, batch):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def on_save_checkpoint(self, checkpoint):
        states = self.all_gather(torch.get_rng_state()).view(self.trainer.world_size, -1)
        checkpoint["random_states"] = states

    def on_load_checkpoint(self, checkpoint):
        self.random_states = checkpoint["random_states"]

    def on_train_start(self):
        if self.random_states is not None:
            torch.set_rng_state(self.random_states[self.global_rank].clone())


class Model(Training, lightning.LightningModule):
    pass


class OldModel(Training, pytorch_lightning.LightningModule):
    pass


def batches():
    rows = torch.linspace(-1, 1, 32 * STEPS_PER_EPOCH).view(-1, 4)
    return torch.utils.data.DataLoader(rows, batch_size=8, generator=torch.Generator())


def trainer(epochs, *callbacks, package=lightning, **options):
    options = {"logger": False, **options}
    options["plugins"] = options.get("plugins", [CheckpointIO()])
    return package.Trainer(max_epochs=epochs, callbacks=list(callbacks), **QUIET, **options)


def fit(url, epochs, model=None, ckpt_path="last", **options):
    CheckpointIO()
    model, saver = model or Model(), ModelCheckpoint(url, save_last=True)
    trainer(epochs, saver, **options).fit(model, batches(), ckpt_path=ckpt_path)
    return model


def train(url, kill_at=None):
    """The callback is made before the plugin, as most programs have it."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    model = Model(arguments=argparse.Namespace(data=Path("data")), activation=nn.ReLU)
    model.kill_at = kill_at
    saver = ModelCheckpoint(url, save_last=True)
    ddp = DDPStrategy(cluster_environment=LightningEnvironment()) if size > 1 else "auto"
    fitter = trainer(3, saver, devices=size, strategy=ddp, use_distributed_sampler=False)
    fitter.fit(model, batches(), ckpt_path="last")
    return model.steps_run, [value.numpy().tobytes() for value in model.state_dict().values()]


def resume_on_other_schemes(bucket, plugin_folder):
    sys.path.append(plugin_folder)
    import tensorquay_sqlite

    tq.register_filesystem("shelf", tensorquay_sqlite.PLUGIN)
    lake = {"protocol": "s3", "root": f"{bucket}/lake"}
    tq.configure(filesystems={"lake": lake, "shelf": {"database": "shelf.db"}})
    urls = ["lake://run", "shelf://run", "memory:///run", f"s3://{bucket}/a b=[1]/", "local/run"]
    for url in urls:
        assert fit(url, 1).steps_run == STEPS_PER_EPOCH, url
        assert fit(url, 2).steps_run == STEPS_PER_EPOCH, url
        assert tq.fs.listdir(url) == ["epoch=1-step=8.ckpt", "last.ckpt"], url
        root = f"{url.rstrip('/')}/root"
        for epochs in (1, 2):
            plugin, model = CheckpointIO(), Model()
            saver = ModelCheckpoint(save_last=True)
            fitter = trainer(epochs, saver, plugins=[plugin], default_root_dir=root)
            fitter.fit(model, batches(), ckpt_path="last")
            assert model.steps_run == STEPS_PER_EPOCH, url
        logger = lightning.pytorch.loggers.CSVLogger(root, flush_logs_every_n_steps=1)
        trainer(1, logger=logger, log_every_n_steps=1).fit(Model(), batches())
        with tq.open(f"{root}/lightning_logs/version_0/metrics.csv") as file:
            assert len(file.readlines()) == 1 + STEPS_PER_EPOCH, url
    for _ in range(2):  # This is how TensorBoard writes events.
        scope = {"__name__": "tensorboard.io", "fsspec": fsspec}
        exec("with fsspec.open('lake://events', 'ab') as file: file.write(b'a')", scope)
    assert tq.fs.stat("lake://events").size == 2
    register("lake")
    assert fit("lake://run", 3).steps_run == STEPS_PER_EPOCH


def resume_with_older_callbacks(url, options):
    """Only tensorquay has the credentials, and fsspec's own filesystems may not be asked."""
    scheme = url.partition(":")[0]
    tq.configure(filesystems={scheme: options})
    fsspec.register_implementation(scheme, fsspec.AbstractFileSystem, clobber=True)
    fsspec.register_implementation("other", Other)
    places = [(url, None), (None, f"{url}/root"), ("memory://run", None), ("other://run", None)]
    places += [("run", None), (None, Path("root").absolute().as_uri())]
    runs = [(epochs, *place) for place in places for epochs in (1, 2)]
    savers = [ModelCheckpoint(folder, save_last=True) for _, folder, _ in runs]
    for (epochs, folder, root), saver in zip(runs, savers, strict=True):
        model = Model()
        trainer(epochs, saver, default_root_dir=root).fit(model, batches(), ckpt_path="last")
        assert model.steps_run == STEPS_PER_EPOCH, (folder, root)
    assert fit("other://run", 3).steps_run == STEPS_PER_EPOCH


def resume_whatever_comes_after_the_plugin(url, options):
    """These fail if Lightning stops searching through the private `ModelCheckpoint._fs`."""
    tq.configure(filesystems={"s3": options})
    stock = pickle.dumps(ModelCheckpoint(url, save_last=True))
    plugin = CheckpointIO()
    fsspec.register_implementation("other", Other)
    fsspec.register_implementation("dropbox", Other)  # fsspec knows it, so it must stay free.

    def steps_run(epochs, saver):
        fitter = trainer(epochs, saver, plugins=[plugin])
        fitter.fit(model := Model(), batches(), ckpt_path="last")
        return model.steps_run

    for epochs in (1, 2):
        assert steps_run(epochs, pickle.loads(stock)) == STEPS_PER_EPOCH
        assert steps_run(epochs, ModelCheckpoint("other://run", save_last=True)) == STEPS_PER_EPOCH


class Other(MemoryFileSystem):
    """A protocol that only fsspec has."""

    protocol = "other"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("other://"))


def resume_in_a_spawned_rank(bucket, options):
    sys.modules["s3fs"] = None
    tq.configure(filesystems={"lake": {"protocol": "s3", "root": bucket, **options}})
    fit("lake://run", 1)
    assert options["secret"].encode() not in pickle.dumps(CheckpointIO())
    model, saver = Model(), ModelCheckpoint("lake://run", save_last=True)
    loader = torch.utils.data.DataLoader(batches().dataset, batch_size=8)
    trainer(2, saver, strategy="ddp_spawn").fit(model, loader, ckpt_path="last")
    assert tq.fs.listdir("lake://run") == ["epoch=1-step=8.ckpt", "last.ckpt"]
    stored = Model.load_from_checkpoint("lake://run/last.ckpt")
    assert torch.equal(stored.net[0].weight, model.net[0].weight)


def resume_in_a_forked_rank(url):
    saver = ModelCheckpoint(url, save_last=True)
    fit(url, 1)
    trainer(2, saver, strategy="ddp_fork").fit(Model(), batches(), ckpt_path="last")
    assert tq.fs.listdir(url) == ["epoch=1-step=8.ckpt", "last.ckpt"]


def start_from_another_run(url):
    fit(f"{url}/first", 1)
    fit(f"{url}/second", 3, ckpt_path=f"{url}/first/last.ckpt")


def keep_the_best(url):
    plugin, model = CheckpointIO(), Model()
    saver = ModelCheckpoint(url, "{epoch}-{score:.1f}", "score", save_top_k=2, save_last=True)
    fitter = trainer(3, saver, plugins=[plugin])
    fitter.fit(model, batches())
    assert tq.fs.listdir(url) == ["epoch=1-score=1.0.ckpt", "epoch=2-score=2.0.ckpt", "last.ckpt"]
    fitter.test(model, batches(), ckpt_path="best")
    best = Model.load_from_checkpoint(f"{url}/epoch=1-score=1.0.ckpt")
    assert torch.equal(best.net[0].weight, model.net[0].weight)

    fit(url, 1, ckpt_path=None)
    assert "last-v1.ckpt" in tq.fs.listdir(url)
    assert fit(url, 2).steps_run == STEPS_PER_EPOCH
    assert fit(url, 4, ckpt_path=f"{url}/last.ckpt").steps_run == STEPS_PER_EPOCH


def link_the_last():
    for epochs in (2, 3):
        model, saver = Model(), ModelCheckpoint("run", save_last="link")
        trainer(epochs, saver).fit(model, batches(), ckpt_path="last")
    assert model.steps_run == STEPS_PER_EPOCH
    assert os.readlink("run/last.ckpt") == "epoch=2-step=12.ckpt"
    CheckpointIO().remove_checkpoint("run/last.ckpt")
    assert "epoch=2-step=12.ckpt" in os.listdir("run")


class Color(enum.Enum):
    RED = "red"


class Span(NamedTuple):
    start: int
    stop: int


@dataclasses.dataclass(frozen=True)
class Config:
    @dataclasses.dataclass(slots=True)
    class Inner:
        color: Color

    width: int
    inner: Inner

    def __post_init__(self):
        Path("constructed").touch()


class Options(dict):
    def __setstate__(self, state):
        Path("restored").touch()


def data_values():
    return {
        "arguments": argparse.Namespace(rate=np.float64(0.1), folder=Path("/data")),
        "config": Config(3, Config.Inner(Color.RED)),
        "nested": AttributeDict(span=Span(1, 2), day=datetime.date(2020, 1, 2)),
        "containers": [collections.deque([1], 3), collections.defaultdict(list, a=[1])],
        "integer": 7**999,
        "others": [frozenset({1}), torch.bfloat16, torch.__version__, range(3)],
        "numpy": [np.dtype(">i2"), np.datetime64("2020-01-02"), np.str_("a")],
    }


class Zone(datetime.tzinfo):
    def utcoffset(self, time):
        return datetime.timedelta(hours=1)


class Layers(list):
    pass


def awkward_values():
    """torch's restricted unpickler cannot even skip these."""
    layers, loop, inner = Layers([1]), ([],), AttributeDict()
    layers.note, inner.outer = "text", inner
    loop[0].append(loop)
    return {
        "functions": [os.getcwd, os.getenv, sys.exit],
        "nested_integer": argparse.Namespace(seed=-(7**999)),
        "time": datetime.datetime(2020, 1, 2, tzinfo=Zone()),
        "layers": layers,
        "cycles": [loop, inner],
    }


class Scale:
    def __init__(self):
        self.factors = torch.ones(2)

    def __setstate__(self, state):
        Path("scaled").touch()
        self.first = float(state["factors"][0])


def save_hyperparameters(url):
    with torch.serialization.safe_globals([Scale]):
        plugin = CheckpointIO()
        plugin.save_checkpoint({"hyper_parameters": {"scale": Scale()}}, "a.ckpt")
        assert not os.path.exists("scaled")
        assert plugin.load_checkpoint("a.ckpt")["hyper_parameters"]["scale"].first == 1
    options = Options(a=1)
    options.note = "text"
    code = {"kind": nn.ReLU, "function": functools.partial(torch.add, 1), "options": options}
    code["objects"] = np.array([1, None])
    code |= awkward_values()
    fit(f"{url}/data", 1, Model(**data_values(), array=np.arange(4).reshape(2, 2).T))
    fit(f"{url}/code", 1, Model(**data_values(), **code, module=nn.Linear(2, 2)))


def load_hyperparameters(url):
    plugin, allowed = CheckpointIO(), torch.serialization.get_safe_globals()
    loaded = dict(Model.load_from_checkpoint(f"{url}/data/last.ckpt").hparams)
    with pytest.raises(pickle.UnpicklingError, match="weights_only"):
        Model.load_from_checkpoint(f"{url}/code/last.ckpt")
    skipped = plugin.load_checkpoint(f"{url}/code/last.ckpt")["hyper_parameters"]
    assert skipped["kind"].type_name == "torch.nn.modules.activation.ReLU"
    assert fit(f"{url}/on", 2, ckpt_path=f"{url}/code/last.ckpt").steps_run == STEPS_PER_EPOCH
    assert {"constructed", "restored"}.isdisjoint(os.listdir())
    assert set(torch.serialization.get_safe_globals()) == set(allowed)
    assert loaded.pop("array").tolist() == [[0, 2], [1, 3]]
    assert repr(loaded) == repr(data_values())
    assert loaded == data_values()
    trusted = Model.load_from_checkpoint(f"{url}/code/last.ckpt", weights_only=False)
    assert trusted.hparams.kind is nn.ReLU
    for name in awkward_values().keys() - {"cycles"}:
        assert trusted.hparams[name] == awkward_values()[name]
    loop, inner = trusted.hparams.cycles
    assert (loop[0][0] is loop, inner.outer is inner) == (True, True)
    with fsspec.open(f"{url}/data/last.ckpt") as file:
        stock = torch.load(file, weights_only=False)
    assert {name: stock["hyper_parameters"][name] for name in loaded} == loaded


@dataclasses.dataclass
class Schema:
    color: Color = Color.RED
    folder: Path = Path("/data")
    size: int | str = 1
    colors: list[list[Color]] = dataclasses.field(default_factory=lambda: [[Color.RED]])


class Configured(Model):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config, logger=False)


def load_configs():
    from omegaconf import OmegaConf, errors

    OmegaConf.register_new_resolver("touch", lambda name: Path(name).touch())
    model = {"width": "${data.width}", "url": "${data.host}:80", "sizes": [1, {2: None}]}
    data = {"width": 3, "host": "a", "log": "${touch:ran}", "unset": "???"}
    root = OmegaConf.create({"model": model, "data": data})
    OmegaConf.set_struct(root, True)
    values = {"part": root.model, "root": root, "typed": OmegaConf.structured(Schema)}
    saver = ModelCheckpoint("stock", save_last=True)
    trainer(1, saver, plugins=[]).fit(Model(**values), batches())
    fit("ours", 1, Model(**values))
    for folder in ("stock", "ours"):
        loaded = Model.load_from_checkpoint(f"{folder}/last.ckpt").hparams
        assert (loaded.part.width, loaded.part.url, loaded.part) == (3, "a:80", root.model)
        assert OmegaConf.is_struct(loaded.part)
        assert OmegaConf.is_missing(loaded.root.data, "unset")
        assert OmegaConf.to_object(loaded.typed) == Schema()
        with pytest.raises(errors.InterpolationKeyError, match="weights_only_False"):
            loaded.root.data.get("log", "default")
        assert "{touch:ran}" in OmegaConf.to_container(loaded.root)["data"]["log"]
        assert fit(folder, 2, Model(**values)).steps_run == STEPS_PER_EPOCH

    fit("whole", 1, Configured(root.model))
    assert Configured.load_from_checkpoint("whole/last.ckpt").hparams.width == 3
    assert fit("whole", 2, Configured(root.model)).steps_run == STEPS_PER_EPOCH
    checkpoint = torch.load("whole/last.ckpt", weights_only=False)
    torch.save(checkpoint | {"hyper_parameters": {"a": ["${touch:ran}"]}}, "a.ckpt")
    with pytest.raises(TypeError, match="weights_only=False"):
        Configured.load_from_checkpoint("a.ckpt")
    assert not os.path.exists("ran")
    Model.load_from_checkpoint("ours/last.ckpt", weights_only=False).hparams.root.data.get("log")
    assert os.path.exists("ran")


class Calls:
    def __init__(self, function, *arguments, state=None):
        self.call = function, arguments, state

    def __reduce__(self):
        return self.call


def refuse_code():
    plugin = CheckpointIO()
    calls = [Calls(exec, "open('ran', 'w')"), Calls(Path.touch, Path("ran")), Calls(Config, 1, 2)]
    pointers = (3, "<", None, ("a",), {"a": (np.dtype("f8"), 0)}, 8, 1, 63)
    calls += [Calls(np.dtype, "f8", False, True, state=pointers), Calls(np.dtype, "O")]
    calls += [Calls(operator.getitem, Union, Config), Calls(operator.getitem, Union, (int, "a.B"))]
    for call in calls:
        torch.save({"callbacks": [call], "hyper_parameters": {"a": call}}, "a.ckpt")
        with pytest.raises((tq.FailedPreconditionError, TypeError)):
            plugin.load_checkpoint("a.ckpt")
        with pytest.raises((pickle.UnpicklingError, TypeError)):
            Model.load_from_checkpoint("a.ckpt")
    assert {"ran", "constructed"}.isdisjoint(os.listdir())
    torch.save(
        {"callbacks": Calls(np.dtype, "f8", state=(3, "<", *[None] * 3, 8, 1, 63))}, "a.ckpt"
    )
    with pytest.raises(pickle.UnpicklingError, match="weights_only"):
        plugin.load_checkpoint("a.ckpt")
    torch.save({"callbacks": calls[0]}, "a.ckpt")
    with pytest.raises(tq.FailedPreconditionError, match=r"builtins\.exec.*weights_only=False"):
        plugin.load_checkpoint("a.ckpt")
    plugin.load_checkpoint("a.ckpt", weights_only=False)
    assert os.path.exists("ran")


def load_old_files():
    model = Model(arguments=argparse.Namespace(a=1), nested=AttributeDict(a=1), array=np.ones(2))
    trainer(1, ModelCheckpoint("old", save_last=True), plugins=[]).fit(model, batches())
    assert fit("old", 2).steps_run == STEPS_PER_EPOCH
    torch.save({"a": torch.ones(2)}, "legacy.ckpt", _use_new_zipfile_serialization=False)
    assert CheckpointIO().load_checkpoint("legacy.ckpt")["a"].tolist() == [1, 1]


def load_damaged(url):
    weights = fit(url, 1).net[0].weight.detach().numpy().tobytes()
    with tq.open(f"{url}/last.ckpt", "rb") as file:
        sound = file.read()
    for damaged in (
        sound.replace(weights, weights[::-1]),
        sound.replace(b"global_step", b"global_stop"),
        sound[:-40],
    ):
        for path in (f"{url}/last.ckpt", "local.ckpt"):
            with tq.open(path, "wb") as file:
                file.write(damaged)
            with pytest.raises(tq.DataLossError, match="damaged"):
                Model.load_from_checkpoint(path, weights_only=False)
        with pytest.raises(tq.DataLossError, match=r"last\.ckpt"):
            fit(url, 2)


def load_small_tensors():
    """torch's reads of headers and of the directory have the lengths of some of these."""
    plugin = CheckpointIO()
    for size in (*range(64), 4096):
        plugin.save_checkpoint({"a": torch.ones(size, dtype=torch.uint8), "b": torch.ones(3)}, "a")
        for device in ("cpu", "meta"):
            assert len(plugin.load_checkpoint("a", device)["a"]) == size


def error_of(job, **arguments):
    tq.configure(io={"retries": 0})
    with pytest.raises(tq.Error) as caught:
        globals()[job](**arguments)
    return caught.value


def save_large(url, value):
    CheckpointIO().save_checkpoint({"a": torch.full((6 << 20,), float(value))}, url)


def load_large(url):
    return CheckpointIO().load_checkpoint(url)["a"].unique().tolist()


def use_other_front_ends(url):
    fit(f"{url}/async", 1, plugins=[AsyncCheckpointIO(CheckpointIO())])
    assert fit(f"{url}/async", 2).steps_run == STEPS_PER_EPOCH

    for epochs in (1, 2):
        model = OldModel()
        saver = pytorch_lightning.callbacks.ModelCheckpoint(f"{url}/old", save_last=True)
        trainer(epochs, saver, package=pytorch_lightning).fit(model, batches(), ckpt_path="last")
        assert model.steps_run == STEPS_PER_EPOCH

    fabric = lightning.Fabric(accelerator="cpu", plugins=[CheckpointIO()])
    saved, restored = nn.Linear(2, 2), nn.Linear(2, 2)
    fabric.save(f"{url}/fabric.ckpt", {"model": saved, "color": Color.RED})
    assert fabric.load(f"{url}/fabric.ckpt", {"model": restored}) == {"color": Color.RED}
    assert torch.equal(saved.weight, restored.weight)


def pickle_the_plugin():
    return pickle.dumps(CheckpointIO())


def use_fsspec_beside(url, plugin):
    assert type(ModelCheckpoint(url)._fs) is s3fs.S3FileSystem
    pickle.loads(bytes.fromhex(plugin))  # This is how a spawned rank gets it.
    assert type(lightning.fabric.utilities.cloud_io.get_filesystem(url)) is not s3fs.S3FileSystem
    if (child := os.fork()) == 0:
        os._exit("gcsfs" in sys.modules)
    assert os.waitpid(child, 0)[1] == 0
    assert type(fsspec.filesystem("s3")) is s3fs.S3FileSystem
    assert type(fsspec.filesystem("file")) is fsspec.implementations.local.LocalFileSystem

    entry = fsspec.get_filesystem_class("s3")
    assert pickle.loads(pickle.dumps(entry)) is entry
    assert issubclass(s3fs.S3FileSystem, entry)

    class Derived(entry):
        pass

    assert isinstance(Derived(), s3fs.S3FileSystem)
    assert type(Derived()) is Derived
    with fsspec.open("memory://a", "wb") as file:
        file.write(b"text")
    assert fsspec.filesystem("memory").cat("a") == b"text"
    assert not tq.fs.exists("memory://a")
    with tq.open(f"fsspec+{url}/a", "w") as file:
        file.write("text")
    assert tq.fs.listdir(url) == ["a"]
