import struct

import pytest

import tensorquay as tq
from tests.support.requirements import need_module
from tests.tensor_io.formats.crafting import torch_tar, written
from tests.tensor_io.formats.values import assert_all_same, assert_same, counting

BASE = counting(2, 3)
FILE = torch_tar(BASE)
TENSORS = {"w": BASE, "tied": BASE, "transposed": BASE.T, "part": BASE[1, ::2]}


def test_reads_views_ties_and_values(tmp_path):
    state = tq.load(path := written(tmp_path / "old.pth", FILE))
    assert state.pop("epoch") == 3
    assert_all_same(state, TENSORS)
    assert state["w"] is state["tied"]
    with tq.open_checkpoint(path) as checkpoint:
        assert checkpoint.format == "pytorch"
        assert_same(checkpoint["transposed"][1:], BASE.T[1:])


@pytest.mark.filterwarnings("ignore")
def test_torch_reads_the_crafted_file_alike(tmp_path):
    state = need_module("torch").load(written(tmp_path / "old.pth", FILE), weights_only=False)
    assert state.pop("epoch") == 3
    assert_all_same({name: it.contiguous().numpy() for name, it in state.items()}, TENSORS)


@pytest.mark.parametrize(
    "data",
    [
        FILE[: FILE.index(BASE.tobytes()) + 4],
        FILE.replace(struct.pack("<q", 6), struct.pack("<q", 1 << 40)),
        FILE.replace(b"K\x0bK\nK\x02K\x04", b"K\x0bK\nK\x02K\x05"),
        FILE.replace(b"\x0022Q", b"\x0099Q"),
    ],
    ids=["cut", "huge storage", "view outside", "unknown tensor"],
)
def test_damage_is_refused(tmp_path, data):
    with pytest.raises(tq.DataLossError):
        tq.load(written(tmp_path / "old.pth", data))
