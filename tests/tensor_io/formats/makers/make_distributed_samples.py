r"""Writes the samples of torch's distributed formats, from two ranks.

    torchrun --standalone --nproc-per-node 2 \
        -m tests.tensor_io.formats.makers.make_distributed_samples FOLDER

A sample with a version in its name holds the same state, as that release of torch wrote it.
"""

import os
import sys

import numpy as np


def state(whole=np.asarray, rows=np.asarray, columns=np.asarray):
    """What every sample holds. Each function turns an array into a tensor with that layout."""
    values = np.arange(15, dtype="float32").reshape(5, 3)
    return {
        "model": {"w": rows(values), "v": columns(-values), "one": rows(np.array([7]))},
        "groups": [{"lr": 0.5, "pair": (whole(np.array([1, 2], "int8")), "text")}],
    }


def write(folder):
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint._extension import ZStandard
    from torch.distributed.checkpoint.filesystem import SerializationFormat
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (2,))

    def along(axis):
        return lambda array: distribute_tensor(torch.from_numpy(array), mesh, [Shard(axis)])

    saved = state(torch.from_numpy, along(0), along(1))
    os.makedirs(f"{folder}/ranks", exist_ok=True)
    os.chdir(folder)  # torch records the path.
    torch.save(saved, f"ranks/rank{dist.get_rank()}.pt")
    for name, options in {
        "plain": {},
        "zstd": {"_extensions": [ZStandard()]},
        "safetensors": {"serialization_format": SerializationFormat.SAFETENSORS},
    }.items():
        dcp.save(saved, storage_writer=dcp.FileSystemWriter(name, **options))
    dcp.save(saved, checkpoint_id="uncoordinated", use_collectives=False)
    dist.barrier()


if __name__ == "__main__":
    import torch.distributed

    torch.distributed.init_process_group("gloo")
    write(sys.argv[1])
