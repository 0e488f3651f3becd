"""Has DeepSpeed train and save small models on CPU ranks, and keeps what its own reader gives.

    python -m tests.tensor_io.formats.makers.make_zero_samples FOLDER CASE...

DeepSpeed must be on PYTHONPATH. Each case becomes FOLDER/CASE and FOLDER/CASE.npz, and those in
`COMMITTED` are in samples/deepspeed. The ranks are forked, so that the libraries are imported once.
"""

import multiprocessing
import os
import sys
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.support.servers.server_process import free_port


class Case(NamedTuple):
    stage: int
    ranks: int = 2
    precision: str | None = None
    is_transformer: bool = False


CASES = {
    "stage1": Case(1),
    "stage2-bf16": Case(2, precision="bf16"),
    "stage3-bf16": Case(3, precision="bf16"),
    "stage1-bf16": Case(1, 3, "bf16"),
    "stage2": Case(2, 3),
    "stage3": Case(3, 3),
    "llama": Case(3, is_transformer=True),
}
COMMITTED = ("stage1", "stage2-bf16", "stage3-bf16")


def import_deepspeed():
    os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1", GLOO_SOCKET_IFNAME="lo")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
    return deepspeed


def odd_model():
    """It has uneven sizes, parameters smaller than the world, frozen and tied ones, and buffers."""
    import torch

    class Odd(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.tensor(1.5))
            self.cube = torch.nn.Parameter(torch.randn(3, 3, 5))
            self.embed = torch.nn.Embedding(7, 5)
            self.frozen = torch.nn.Linear(5, 5).requires_grad_(False)
            self.head = torch.nn.Linear(5, 7)
            self.head.weight = self.embed.weight
            self.register_buffer("mean", torch.randn(2, 5).T)
            self.register_buffer("count", torch.tensor(3))

        def forward(self, ids):
            hidden = self.frozen(self.embed(ids)) * self.scale + self.cube.sum((0, 1))
            return self.head(hidden).float().square().mean()

    return Odd()


def llama():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=51,
        hidden_size=16,
        intermediate_size=23,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def as_array(tensor):
    import torch

    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.detach().numpy()


def train(folder, name, rank):
    import torch
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    case = CASES[name]
    torch.manual_seed(0)
    model = llama() if case.is_transformer else odd_model()
    frozen = {k: v.detach().clone() for k, v in model.named_parameters() if not v.requires_grad}
    trained = [it for it in model.parameters() if it.requires_grad]
    groups = [{"params": [it for it in trained if (it.ndim > 1) == big]} for big in (True, False)]
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {
            "stage": case.stage,
            "sub_group_size": 10,
            "reduce_bucket_size": 1000,
            "allgather_bucket_size": 1000,
            "round_robin_gradients": case.ranks > 2,
        },
        **({case.precision: {"enabled": True}} if case.precision else {}),
    }
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    engine = import_deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]
    ids = torch.tensor([[1, 2 + rank, 6]])
    engine.backward(engine(ids, labels=ids).loss if case.is_transformer else engine(ids))
    engine.step()
    engine.save_checkpoint(folder / name)
    if rank:
        return
    for script in (folder / name).glob("*.py"):
        script.unlink()
    weights = get_fp32_state_dict_from_zero_checkpoint(folder / name)
    if case.is_transformer:
        model.config.save_pretrained(folder / name)
        (whole := llama()).load_state_dict(weights)
        weights = {**weights, "logits": whole.eval()(ids).logits}
    if case.stage == 1:  # DeepSpeed's reader leaves these out.
        assert not frozen.keys() & weights.keys()
        weights |= {k: v.to(model.frozen.weight.dtype) for k, v in frozen.items()}
    np.savez(folder / f"{name}.npz", **{k: as_array(v) for k, v in weights.items()})


def run_rank(folder, names, rank, size, port):
    import torch

    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(size))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), LOCAL_SIZE=str(size))
    torch.set_num_threads(1)
    import_deepspeed().init_distributed("gloo", auto_mpi_discovery=False)
    for name in names:
        train(folder, name, rank)


def run_ranks(function, size, *arguments):
    """Calls `function(*arguments, rank, size, port)` in forked processes."""
    context, port = multiprocessing.get_context("fork"), free_port()
    jobs = [(*arguments, rank, size, port) for rank in range(size)]
    ranks = [context.Process(target=function, args=job, daemon=True) for job in jobs]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(300)
        assert rank.exitcode == 0


def main(folder, *names):
    import_deepspeed()
    if any(CASES[name].is_transformer for name in names):
        from transformers import LlamaForCausalLM  # noqa: F401
    for size in sorted({CASES[name].ranks for name in names}):
        run_ranks(run_rank, size, Path(folder), [it for it in names if CASES[it].ranks == size])


if __name__ == "__main__":
    main(*sys.argv[1:])
