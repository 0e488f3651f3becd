"""What real training leaves on disk, read back as its own framework reads it."""

import random
import subprocess

import numpy as np

import tensorquay as tq
from tests.support.command import run
from tests.support.requirements import need_module, tensorflow_python
from tests.support.states import assert_same as assert_same_tree
from tests.tensor_io.formats.values import assert_all_same, assert_same, counting


def test_a_torch_run_resumes_from_its_file_and_from_a_conversion(tmp_path):
    torch = need_module("torch")
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3))
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    model(torch.from_numpy(counting(2, 2, 3, 3))).square().sum().backward()
    optimizer.step()
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
        "rng": [torch.get_rng_state(), random.getstate(), np.random.PCG64(0).state],
    }
    torch.save(state, tmp_path / "last.ckpt")
    assert run("convert", tmp_path / "last.ckpt", tmp_path / "copy").stderr == ""
    for name in ("last.ckpt", "copy"):
        assert_same_tree(tq.load(tmp_path / name, framework="torch", verify=True), state)


def test_a_zip64_file_as_torch_lays_it_out_is_read(tmp_path):
    torch = need_module("torch")
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        state = {"large": torch.empty(5, 1 << 28), "after": torch.empty(6)}
    with torch.serialization.skip_data(materialize_fake_tensors=True):  # Leaves holes.
        torch.save(state, path := tmp_path / "large.pt")
    reader = torch._C.PyTorchFileReader(str(path))
    with open(path, "r+b") as file:
        for offset in (
            reader.get_record_offset("data/0") + (5 << 30) - 24,
            reader.get_record_offset("data/1"),
        ):
            file.seek(offset)
            file.write(counting(6).tobytes())
    with tq.open_checkpoint(path, verify=False) as checkpoint:
        assert_same(checkpoint["large"][-1, -6:], counting(6))
        assert_same(checkpoint["after"].read(), counting(6))


KERAS_RUN = """
import keras, numpy as np, tensorflow as tf

layers = [keras.Input((4,)), keras.layers.Dense(3), keras.layers.BatchNormalization()]
model, optimizer = keras.Sequential(layers), keras.optimizers.Adam()
optimizer.apply([tf.ones_like(w) for w in model.trainable_weights], model.trainable_weights)
state = tf.train.Checkpoint(model=model, optimizer=optimizer, rng=tf.random.Generator.from_seed(1))
policy = tf.train.experimental.MaxShardSizePolicy(20)  # Cuts variables across data files.
options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
manager = tf.train.CheckpointManager(state, "rün", 2)
manager.save()
reader = tf.train.load_checkpoint(manager.save(options=options))
names = [name for name in reader.get_variable_to_shape_map() if "VARIABLE_VALUE" in name]
np.savez("expected.npz", **{name: reader.get_tensor(name) for name in names})
"""


def test_a_keras_run_reads_as_tensorflow_reads_it(tmp_path):
    subprocess.run([tensorflow_python(), "-c", KERAS_RUN], cwd=tmp_path, check=True)
    with np.load(tmp_path / "expected.npz") as expected:
        assert len(expected) > 10
        assert_all_same(tq.load(tmp_path / "rün", names="*/VARIABLE_VALUE"), expected)
