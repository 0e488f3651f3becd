"""Local loads of torch's sharded checkpoints, against torch's own readers."""

import os
import warnings


def local_load_distributed(inputs):
    import torch.distributed.checkpoint as dcp

    import tensorquay as tq
    from benchmarks.cases import OURS, Case, Ratio, enter

    if not os.path.exists(url := inputs.path("torch-distributed")):
        with warnings.catch_warnings(action="ignore"):  # It warns that there is one process.
            dcp.save(tq.load(inputs.weights(), framework="torch"), checkpoint_id=url, no_dist=True)
    entrants = {OURS: enter("tensorquay_load", url=url), "dcp.load": enter("dcp_load", url=url)}
    return Case("Local load, torch's distributed checkpoint", entrants, [Ratio("dcp.load", 1)])


def _write_ranks(folder, weights):
    """One process plays both ranks in turn, since cutting a tensor needs no collective."""
    import torch
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    os.makedirs(folder)
    for rank in range(2):
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=2)
        mesh, state = init_device_mesh("cpu", (2,)), {}
        for name, it in weights.items():
            local = it.tensor_split(2)[rank].clone()
            state[name] = DTensor.from_local(
                local, mesh, [Shard(0)], shape=it.shape, stride=it.stride()
            )
        torch.save(state, f"{folder}/rank{rank}.pt")
        torch.distributed.destroy_process_group()


def local_load_ranks(inputs):
    import tensorquay as tq
    from benchmarks.cases import OURS, Case, Ratio, enter

    if not os.path.exists(url := inputs.path("torch-ranks")):
        _write_ranks(url, tq.load(inputs.weights(), framework="torch"))
    peer = "torch.load, torch.cat"
    entrants = {OURS: enter("tensorquay_load", url=url), peer: enter("ranks_load", url=url)}
    return Case("Local load, a file of DTensors for each rank", entrants, [Ratio(peer, 1)])
