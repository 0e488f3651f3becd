"""Has the real libraries write the sample files. From the repository's root:

    python -m tests.tensor_io.formats.makers.make_samples PEER [FOLDER]

PEER is numpy, gguf, torch or tensorflow. FOLDER defaults to the committed samples.
"""

import argparse
import collections
import os
import shutil
import warnings
from pathlib import Path

import numpy as np

from tests.tensor_io.formats import values as v
from tests.tensor_io.formats.values import counting, values


def make_numpy(folder):
    arrays = {name: values(name) for name in v.NUMPY}
    arrays |= {
        "fortran": np.asfortranarray(counting(2, 3, 4)),
        "big_endian": counting(3, 4).astype(">f4"),
        "big_endian_fortran": np.asfortranarray(counting(3, 4).astype(">c8")),
        "mixed_endian": np.array([(1, 2), (3, 4)], "<i2,>i4"),
        "text": np.array(["a", "βγ"]),
        "scalar": np.float64(2.5),
        "empty": np.zeros((0, 3), "i4"),
        "saved_bfloat16": values("bfloat16"),
        "层/0": counting(2),
    }
    np.savez(folder / "stored.npz", **arrays)
    np.savez_compressed(folder / "compressed.npz", **arrays)
    np.save(folder / "array.npy", arrays["big_endian_fortran"])


def make_gguf(folder):
    import gguf

    kinds = gguf.GGMLQuantizationType

    def finish(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    for name, order in [("little", gguf.GGUFEndian.LITTLE), ("big", gguf.GGUFEndian.BIG)]:
        writer = gguf.GGUFWriter(folder / f"{name}.gguf", "llama", endianess=order)
        writer.add_custom_alignment(64)
        for kind in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"):
            getattr(writer, f"add_{kind}")(kind, 7 if kind[0] == "u" else -7)
        writer.add_float32("float32", 0.5)
        writer.add_float64("float64", 0.1)
        writer.add_bool("bool", True)
        writer.add_array("tokens", ["a", "βγ"])
        writer.add_array("nested", [[1, 2], [3]])
        for dtype in v.GGUF:
            writer.add_tensor(dtype, values(dtype))
        if name == "little":
            writer.add_tensor("bfloat16", values("bfloat16").view("u1"), raw_dtype=kinds.BF16)
            for kind, (elements, size) in gguf.GGML_QUANT_SIZES.items():
                if elements > 1:
                    raw = values("uint8", (2, size), kind.name)
                    writer.add_tensor(f"{kind.name} {elements} {size}", raw, raw_dtype=kind)
        finish(writer)

    writer = gguf.GGUFWriter(folder / "split.gguf", "llama", split_max_tensors=1)
    writer.add_tensor("a", counting(2))
    writer.add_tensor("b", counting(3))
    finish(writer)


class Unknown:
    """Refers to itself, as configuration objects do."""

    def __init__(self, tensor):
        self.tensor, self.parent = tensor, self


def make_torch(folder):
    import torch

    def tensor(dtype):
        return torch.from_numpy(values(dtype).view("u1")).view(getattr(torch, dtype))

    def save(name, state, **options):
        torch.save(state, folder / f"{name}.pt", **options)
        torch.save(
            state, folder / f"{name}-legacy.pt", _use_new_zipfile_serialization=False, **options
        )

    save("dtypes", {name: tensor(name) for name in v.TORCH})
    one_byte = ["float4_e2m1fn_x2", *v.TORCH_BITS]
    other = {name: tensor("uint8").view(getattr(torch, name)) for name in one_byte}
    other["bits16"] = tensor("uint16").view(torch.bits16)
    other["complex32"] = tensor("uint32").view(torch.complex32)
    torch.save(other, folder / "rare-dtypes.pt")

    base = torch.from_numpy(counting(4, 6))
    waves = torch.from_numpy(counting(3) * np.complex64(1 + 2j))
    views = {"base": base, "tied": base.detach(), "transposed": base.T, "part": base[1:, 1::2]}
    views |= {"row": base[2], "expanded": base[0, :2].expand(3, 2), "scalar": base[1, 1]}
    views |= {"empty": base[:0], "windows": base[0].unfold(0, 3, 1), "conjugate": waves.conj()}
    views |= {"negated": torch._neg_view(base[0])}
    save("views", views)

    linear = torch.nn.Linear(3, 2)
    linear.weight.data, linear.bias.data = torch.from_numpy(counting(2, 3)), torch.ones(2)
    model = torch.nn.Sequential(collections.OrderedDict(fc=linear))
    state = {
        "model": model.state_dict(),
        "optimizer": {"state": {0: {"step": torch.tensor(3.0)}}, "groups": [{"betas": (0.9, 1)}]},
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "plain": [None, True, 2**100, -1.5, "é", b"\0\xff", b"", 1j, {1, 2}, torch.Size([2, 3])],
        "milestones": collections.Counter({30: 1}),
        "defaults": collections.defaultdict(list, a=[1]),
        "numpy": {
            "array": counting(2, 3),
            "fortran": np.asfortranarray(counting(2, 3).astype(">i2")),
            "permuted": counting(2, 3, 4).transpose(1, 0, 2),
            "bfloat16": values("bfloat16"),
            "scalar": np.float64(0.25),
        },
    }
    save("nested", state)
    save("nested-protocol5", state, pickle_protocol=5)
    save("lightning", {"state_dict": model.state_dict(), "callback": Unknown(torch.ones(3))})
    torch.save(model, folder / "module.pt")
    torch.save(torch.ones(2), folder / "bare.pt")
    with warnings.catch_warnings(action="ignore"):
        quantized = torch.quantize_per_tensor(base[0], 0.5, 1, torch.qint8)
        parts = {"coo": torch.eye(2).to_sparse(), "csr": torch.eye(2).to_sparse_csr()}
        torch.save({**parts, "quantized": quantized}, folder / "parts.pt")
        kinds = {name: getattr(torch, name) for name in v.TORCH_QUANTIZED}
        steps = torch.tensor([0.0, 1, 2, 3])
        quantized = {name: torch.quantize_per_tensor(steps, 1, 0, k) for name, k in kinds.items()}
        torch.save(quantized, folder / "quantized.pt")
    torch.serialization.set_crc32_options(False)
    torch.save({"w": base}, folder / "no-crc.pt")
    torch.serialization.set_crc32_options(True)


def make_tensorflow(folder):
    import tensorflow as tf

    def save(prefix, tensors, slices=None):
        names = [name.partition("@")[0] for name in tensors]
        slices = slices or [""] * len(names)
        tf.raw_ops.SaveV2(
            prefix=prefix, tensor_names=names, shape_and_slices=slices, tensors=[*tensors.values()]
        )

    os.chdir(folder)  # Relative paths keep this machine's out of the files.
    named = {name: tf.constant(values(name)) for name in v.TENSORFLOW}
    for name in v.TENSORFLOW_QUANTIZED:
        named[name] = tf.bitcast(values(name[1:]), getattr(tf, name))
    named |= {"strings": tf.constant(v.STRINGS), "scalar": tf.constant(b"one")}
    named |= {"empty": tf.zeros((0, 3)), "no_strings": tf.zeros((0,), tf.string)}
    save("named", named)

    whole = counting(200, 4)
    save(
        "part0",
        {"grid@0": whole[:130], "words@0": v.STRINGS[:, :1]},
        ["200 4 0,130:-", "2 2 -:0,1"],
    )
    save(
        "part1",
        {"grid@1": whole[130:, :1], "grid@2": whole[130:, 1:], "words@1": v.STRINGS[:, 1:]},
        ["200 4 130,70:0,1", "200 4 130,70:1,3", "2 2 -:1,1"],
    )
    save("part2", {"whole": counting(3)})
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=["part0", "part1", "part2"],
        destination_prefix="partitioned",
        delete_old_dirs=False,
    )

    module = tf.Module()
    module.kernel = tf.Variable(tf.zeros((2, 3)))
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=module), "run", 2)
    manager.save()
    module.kernel.assign(counting(2, 3))
    manager.save()
    tf.saved_model.save(module, "saved_model")
    shutil.rmtree("saved_model/assets")
    tf.train.Checkpoint(model=module, data=iter(tf.data.Dataset.range(3))).write("iterator")
    tf.raw_ops.Save(filename="v1.ckpt", tensor_names=["w"], data=[counting(3)])


MAKERS = {
    "numpy": make_numpy,
    "gguf": make_gguf,
    "torch": make_torch,
    "tensorflow": make_tensorflow,
}


def make(peer, root):
    folder = Path(root).resolve() / peer
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    MAKERS[peer](folder)
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=MAKERS)
    parser.add_argument("folder", nargs="?", default=Path(__file__).parents[1] / "samples")
    arguments = parser.parse_args()
    make(arguments.peer, arguments.folder)
