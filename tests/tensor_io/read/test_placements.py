"""Tensors that are made like the leaves of a template, in one process."""

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.tensor_io._read.materialize import LoadOptions, materialize
from tensorquay.tensor_io._state.leaves import placement_of
from tests.support.requirements import need_module

VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.fixture
def made_like(tmp_path):
    def load(*leaves):
        names = [str(number) for number in range(len(leaves))]
        tq.save(tmp_path / "a", dict.fromkeys(names, VALUES))
        placements = dict(zip(names, map(placement_of, leaves), strict=True))
        with tq.open_checkpoint(tmp_path / "a") as it:
            kinds = dict.fromkeys(names, "numpy")
            made = materialize(
                it._source, it._index.entries, kinds, LoadOptions(), placements=placements
            )
        return list(made.values())

    return load


def test_tied_tensors_share_memory_only_if_they_are_placed_alike(made_like):
    first, second, half, box = made_like(
        np.empty((4, 6), "f4"),
        np.empty((4, 6), "f4"),
        np.empty((4, 6), "f2"),
        tq.Shard(np.empty((2, 3), "f4"), (4, 6), (1, 2)),
    )
    assert first is second
    np.testing.assert_array_equal(first, VALUES, strict=True)
    np.testing.assert_array_equal(half, VALUES.astype("f2"), strict=True)
    np.testing.assert_array_equal(box, VALUES[1:3, 2:5], strict=True)


def test_a_plain_value_has_no_placement():
    assert [placement_of(leaf) for leaf in (0, None, "a", np.float32(1))] == [None] * 4


def test_torch_leaves_give_their_kind_and_meta_ones_the_host(made_like):
    torch = need_module("torch")
    meta = torch.empty(4, 6, device="meta", dtype=torch.bfloat16)
    made = made_like(meta, torch.nn.Parameter(meta), torch.nn.Parameter(meta.float(), False))
    assert [(type(it).__name__, it.requires_grad, it.dtype) for it in made] == [
        ("Tensor", False, torch.bfloat16),
        ("Parameter", True, torch.bfloat16),
        ("Parameter", False, torch.float32),
    ]
    assert all(it.tolist() == VALUES.tolist() for it in made)
    with pytest.raises(TypeError, match="only dense"):
        placement_of(torch.eye(2).to_sparse())


def test_jax_leaves_stay_uncommitted_or_weakly_typed(made_like):
    jax = need_module("jax")
    free, weak = jax.numpy.zeros((4, 6)), jax.numpy.full((4, 6), 0.0)
    placed = jax.device_put(free, jax.devices()[0])
    made = made_like(free, placed, weak, jax.eval_shape(lambda: weak))
    assert [it.committed for it in made] == [False, True, False, False]
    assert all(it.tolist() == VALUES.tolist() for it in made)
    scale = jax.jit(lambda it: it * jax.numpy.ones((), "bfloat16"))
    assert [scale(it).dtype.name for it in made] == ["float32", "float32", "bfloat16", "bfloat16"]
    jax.jit(lambda it: it + 1, donate_argnums=0)(made[0]).block_until_ready()
    assert made[2].tolist() == VALUES.tolist()  # They were made from the same host memory.


def test_python_numbers_give_weak_arrays_on_the_device_that_is_asked_for(tmp_path):
    jax = need_module("jax")
    fresh = [1, 0.5, 1j]
    trained = jax.jit(lambda state: [it * 2 for it in state])(fresh)
    tq.save(tmp_path, trained)
    for like in (fresh, trained):
        loaded = tq.load(tmp_path, like=like, device=jax.devices()[0])
        assert [it.item() for it in loaded] == [2, 1, 2j]
        assert all(it.weak_type and it.committed for it in loaded)


def test_a_typed_key_cannot_be_a_shards_piece(tmp_path):
    jax = need_module("jax")
    keys = jax.random.split(jax.random.key(0), 3)
    tq.save(tmp_path, keys)
    with pytest.raises(tq.InvalidArgumentError, match="no stored tensor is key"):
        tq.load(tmp_path, like=tq.Shard(keys, (3, 2), (0, 0)))
