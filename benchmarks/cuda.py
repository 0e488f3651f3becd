"""Loads to a GPU and background saves from it. They need only torch, safetensors and a disk."""

import os
from importlib.util import find_spec

from benchmarks.contenders import Work, _set_page_cache, _tensorquay
from benchmarks.training import as_bytes, dcp_saver, tensorquay_saver

_LAYERS, _WIDTH = 20, 2048  # With the embeddings, 2.1 GB of bfloat16.


def _weights(inputs):
    """Random bits in the shapes of a transformer, written by us so that they have checksums."""
    import torch

    import tensorquay as tq

    if not os.path.exists(path := inputs.path("cuda.safetensors")):
        layer = {"norm": (_WIDTH,), "qkv": (3 * _WIDTH, _WIDTH), "out": (_WIDTH, _WIDTH)}
        layer |= {"up": (4 * _WIDTH, _WIDTH), "down": (_WIDTH, 4 * _WIDTH)}
        shapes = {f"{n}.{name}": it for n in range(_LAYERS) for name, it in layer.items()}
        with tq.CheckpointWriter(path) as writer:
            for name, shape in {"embeddings": (32_000, _WIDTH), **shapes}.items():
                bits = torch.randint(1 << 14, shape, dtype=torch.int16)
                writer.add(name, bits.view(torch.bfloat16))
    return path


def _finished(device, function):
    """Starts the device's context now, and makes `function` wait for the device."""
    import torch

    def wait():
        torch.get_device_module(device).synchronize()

    def run():
        result = function()
        wait()
        return result

    torch.ones(1).to(device)
    wait()
    return run


def tensorquay_load(url, device):
    tq = _tensorquay(url)
    _set_page_cache(url)
    return Work(_finished(device, lambda: tq.load(url, device=device)), as_bytes)


def safetensors_load(url, device):
    from safetensors.torch import load_file

    _set_page_cache(url)
    return Work(_finished(device, lambda: load_file(url, device=device)), as_bytes)


def _pause(device, saver):
    saver.start().result()
    return Work(_finished(device, saver.start), saver.outcome)


def tensorquay_pause(source, url, device):
    return _pause(device, tensorquay_saver(source, url, device))


def dcp_pause(source, url, device):
    is_gpu = device != "cpu"
    staging = {"use_pinned_memory": is_gpu, "use_non_blocking_copy": is_gpu}
    return _pause(device, dcp_saver(source, url, device, staging))


def _reason_to_skip(device):
    if not all(map(find_spec, ("torch", "safetensors"))):
        return "it needs torch and safetensors"
    import torch

    return None if device == "cpu" or torch.cuda.is_available() else "torch finds no CUDA device"


def load(inputs, device="cuda"):
    from benchmarks.cases import OURS, Case, enter, faster

    if reason := _reason_to_skip(device):
        return reason
    job = {"url": _weights(inputs), "device": device}
    entrants = {
        OURS: enter("cuda.tensorquay_load", **job),
        "safetensors": enter("cuda.safetensors_load", **job),
    }
    return Case("Local load to a GPU", entrants, [faster("safetensors", 2)])


def async_pause(inputs, device="cuda"):
    from benchmarks.cases import OURS, Case, Ratio, enter

    if reason := _reason_to_skip(device):
        return reason
    from torch.distributed.checkpoint import staging

    if not hasattr(staging, "DefaultStager"):
        return "this torch has no DefaultStager for pinned staging"
    job, peer = {"source": _weights(inputs), "device": device}, "dcp.async_save, pinned"
    entrants = {
        OURS: enter("cuda.tensorquay_pause", url=inputs.path("cuda-async"), **job),
        peer: enter("cuda.dcp_pause", url=inputs.path("cuda-dcp"), **job),
    }
    return Case("save_async pause, from a GPU", entrants, [Ratio(peer, 1)])
