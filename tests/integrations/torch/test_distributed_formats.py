"""What real ranks write with torch's own savers, read without it."""

import argparse
import os
import shutil
import subprocess
import sys
import tracemalloc
import warnings

import pytest

import tensorquay as tq
from tests.integrations.torch import models
from tests.integrations.torch.models import dist, gathered, torch
from tests.support import command
from tests.support.requirements import need_module
from tests.tensor_io.formats.makers import make_distributed_samples as samples

dcp = need_module("torch.distributed.checkpoint")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
MIB = 1 << 20


def loaded(url, **options):
    return gathered(tq.load(url, framework="torch", **options))


def with_text_keys(node):
    return {str(k): with_text_keys(v) for k, v in node.items()} if type(node) is dict else node


def save_every_layout(folder):
    from torch.distributed._shard import sharded_tensor, sharding_spec
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    def save_own(name, state):
        os.makedirs(f"{folder}/{name}", exist_ok=True)
        torch.save(state, f"{folder}/{name}/model_world_size_4_rank_{rank}.pt")

    rank, expected = dist.get_rank(), {}
    for layout in models.layouts():
        state = models.state_of(*models.trained(layout, seed=1))
        save_own(f"{layout}-ranks", state)
        expected[f"{layout}-ranks"] = expected[layout] = gathered(state)
        writer = dcp.FileSystemWriter(f"{folder}/{layout}", thread_count=2, sync_files=False)
        dcp.save(state, storage_writer=writer)

    other = models.state_of(*models.trained("columns", seed=2))
    dcp.load(other, storage_reader=tq.integrations.torch.StorageReader(f"{folder}/hsdp"))
    assert gathered(other) == expected["hsdp"]

    whole, grid = torch.arange(48.0).reshape(8, 6), models.grid()
    stage = f"stage{grid.get_local_rank('dp')}"
    ranks = [f"rank:{n}/cpu" for n in range(4)]
    with warnings.catch_warnings(action="ignore"):
        sharded = sharded_tensor.zeros(sharding_spec.ChunkShardingSpec(0, ranks), 8, 6)
    sharded.local_tensor().copy_(whole.chunk(4)[rank])
    odd = {
        stage: distribute_tensor(whole, grid["tp"], [Shard(1)]),
        "twice": distribute_tensor(whole, grid, [Shard(0), Shard(0)]),
        "scalar": distribute_tensor(torch.tensor(3.0), grid, [Replicate(), Replicate()]),
        "sharded": sharded,
        "partial": DTensor.from_local(whole, models.line(), [Partial()]),
        "experts": DTensor.from_local(whole + rank, grid["tp"], [Shard(0)]),
        "by hand": whole[:rank],
    }
    if torch.__version__ >= "2.8":
        from torch.distributed.tensor.placement_types import _StridedShard

        local = whole.reshape(2, 4, 6)[:, rank].clone()
        odd["strided"] = DTensor.from_local(
            local, models.line(), [_StridedShard(0, split_factor=2)]
        )
    save_own("odd", odd)
    return expected


@pytest.fixture(scope="module")
def saved(torchrun, tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    return folder, torchrun(4, save_every_layout, folder)[0]


@pytest.mark.parametrize("suffix", ["", "-ranks"])
@pytest.mark.parametrize("layout", models.layouts(4))
def test_a_model_and_its_optimizer_are_bit_equal_to_torchs_own(saved, layout, suffix):
    folder, expected = saved
    assert loaded(folder / (layout + suffix)) == expected[layout + suffix]


def test_stages_are_joined_and_what_cannot_be_is_refused(saved):
    whole = torch.arange(48.0).reshape(8, 6)
    refused = {"partial": "Partial", "experts": "several meshes use", "by hand": "shape differs"}
    with tq.open_checkpoint(saved[0] / "odd") as checkpoint:
        assert {"stage0", "stage1", "twice", "sharded"} < set(checkpoint)
        for name, handle in checkpoint.items():
            if name in refused:
                with pytest.raises(tq.UnimplementedError, match=refused[name]):
                    handle.read()
            else:
                assert handle.read().tolist() == (3 if name == "scalar" else whole.tolist())


def write_samples(folder):
    samples.write(folder)


def test_the_samples_are_what_this_torch_writes(torchrun, tmp_path):
    need_module("zstandard")
    if torch.__version__ < "2.9":
        pytest.skip("this torch cannot save without collectives")
    torchrun(2, write_samples, tmp_path)
    assert [repr(tq.load(it)) for it in tmp_path.iterdir()] == [repr(samples.state())] * 5


@pytest.mark.parametrize("rows", [3, 600])
def test_items_with_any_strides_and_dtype_are_read_whole_and_in_parts(tmp_path, rows):
    values = torch.rand(rows, 256)
    state = {
        "transposed": values.T,
        "view": values[1:, ::2],
        "channels last": values.reshape(1, 4, -1, 8).to(memory_format=torch.channels_last),
        "expanded": values[:1].expand(3, -1),
        "conjugate": torch.complex(values, values).conj(),
        "empty": values[:0],
        **{str(it): values.to(it) for it in (torch.bfloat16, torch.float8_e4m3fn, torch.bool)},
    }
    writer = dcp.FileSystemWriter(tmp_path, single_file_per_rank=False, sync_files=False)
    dcp.save(state, storage_writer=writer, no_dist=True)
    state["conjugate"] = state["conjugate"].resolve_conj()
    assert loaded(tmp_path) == gathered(state)
    with tq.open_checkpoint(tmp_path) as checkpoint:
        for handle in checkpoint.values():
            for key in (slice(None, None, 2), [-1, 0][: len(handle)]):
                assert handle[key].tobytes() == handle.read()[key].tobytes()


def test_requests_do_not_grow_with_the_items_and_a_slice_costs_its_bytes(s3_relay, tmp_path):
    state = {f"small{n}": torch.full((4,), n) for n in range(300)}
    state |= {f"value{n}": n for n in range(300)} | {"large": torch.rand(64, MIB // 16)}
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    tq.sync(tmp_path, s3_relay.url)
    tq.configure(cache={"max_bytes": 0})
    s3_relay.reset()
    assert loaded(s3_relay.url) == gathered(state)
    assert len(s3_relay.requests) < 50
    with tq.open_checkpoint(s3_relay.url, verify=False) as checkpoint:
        s3_relay.reset()
        assert checkpoint["small7"].read().tolist() == [7] * 4
        assert s3_relay.body_bytes < 2000
        assert checkpoint["large"][9].tobytes() == state["large"][9].numpy().tobytes()
        assert s3_relay.body_bytes < MIB // 4 + 80_000


def test_converting_stays_within_the_budget_and_verifies_large_items(tmp_path):
    state = {str(n): torch.full((12 * MIB // 4,), float(n + 1)) for n in range(3)}
    dcp.save(state, checkpoint_id=(source := tmp_path / "source"), no_dist=True)
    tq.configure(io={"max_buffer_bytes": 8 * MIB})
    tracemalloc.start()
    try:
        assert command.run("convert", source, tmp_path / "copy").exit_code == 0
        assert tracemalloc.get_traced_memory()[1] < (8 + 12) * MIB
    finally:
        tracemalloc.stop()
    assert loaded(tmp_path / "copy") == gathered(state)
    with open(source / "__0_0.distcp", "r+b") as file:
        file.seek(MIB)
        file.write(b"changed")
    with pytest.raises(tq.DataLossError, match="checksum"):
        tq.load(source)


def save_model(weights, folder):
    from torch.distributed.tensor import Shard, distribute_tensor

    model = {
        k: distribute_tensor(v, models.line(), [Shard(0)]) for k, v in tq.load(weights).items()
    }
    dcp.save({"model": model, "step": 5}, checkpoint_id=folder)


def test_one_command_without_torch_makes_a_model_of_a_remote_checkpoint(torchrun, s3, tmp_path):
    transformers = need_module("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 23, "vocab_size": 37}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    original, step = transformers.LlamaForCausalLM(config).eval(), tmp_path / "step"
    tq.save(tmp_path / "weights", original.state_dict())
    torchrun(2, save_model, tmp_path / "weights", step)
    config.save_pretrained(step)
    tq.sync(step, s3.url)
    shutil.rmtree(step)

    program = "import sys; sys.modules['torch'] = None; from tensorquay.cli import main; main()"
    arguments = ["convert", s3.url, tmp_path / "model", "--subtree", "model", "--with-files"]
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)
    assert sorted(os.listdir(tmp_path / "model"))[0] == "config.json"
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "model", local_files_only=True)
    tokens = torch.tensor([[1, 5, 36]])
    assert torch.equal(model(tokens).logits, original(tokens).logits)


class Trainer:
    def __init__(self, make_optimizer, milestone):
        self.model = torch.nn.Linear(2, 2)
        self.optimizer = make_optimizer(self.model.parameters(), lr=0.5)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [milestone])
        self.notes = {}

    def step(self):
        self.optimizer.zero_grad()
        self.model(torch.ones(2)).square().sum().backward()
        self.optimizer.step()
        self.scheduler.step()

    def parts(self):
        return {"model": self.model, "optim": self.optimizer, "scheduler": self.scheduler}

    def state_dict(self):
        return {key: it.state_dict() for key, it in self.parts().items()} | {"notes": self.notes}

    def load_state_dict(self, state):
        self.notes = state["notes"]
        for key, it in self.parts().items():
            it.load_state_dict(state[key])


@pytest.mark.parametrize("optimizer", ["Adam", "SGD"])
@pytest.mark.parametrize("as_parts", [False, True])
def test_training_resumes_though_torch_flattened_keys_and_empty_dicts(
    tmp_path, optimizer, as_parts
):
    first, second = (Trainer(getattr(torch.optim, optimizer), at) for at in (2, 9))
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    first.step()
    dcp.save({"app": first, "scaler": scaler}, checkpoint_id=tmp_path, no_dist=True)
    tq.load(tmp_path, into={"app": second.parts() if as_parts else second, "scaler": scaler})
    for trainer in (first, second) * 2:
        trainer.step()
    assert second.scheduler.get_last_lr() == [0.05]
    assert gathered(second.model.state_dict()) == gathered(first.model.state_dict())


@pytest.mark.filterwarnings("ignore:.*became placeholders")
def test_the_storage_reader_gives_values_as_torchs_own_does(tmp_path):
    state = {"arguments": argparse.Namespace(lr=0.5), "dtype": torch.bfloat16}
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    other = dict.fromkeys(state)
    dcp.load(other, storage_reader=tq.integrations.torch.StorageReader(tmp_path), no_dist=True)
    assert other == state
