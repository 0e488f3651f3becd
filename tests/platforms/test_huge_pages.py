"""A load gives up huge pages only if they are slow, and its tensors are the same either way."""

import itertools
import sys

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.tensor_io._read import huge_pages

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux takes this advice")

HUGE, PLAIN = 14, 15


@pytest.mark.parametrize(
    ("plain_seconds", "huge_seconds", "expected"),
    [(1, 0.2, []), (1, 3, [PLAIN, PLAIN, HUGE, HUGE]), (None, 3, [])],
    ids=["fast", "slow", "refused"],
)
def test_slow_huge_pages_are_given_up_until_the_load_ends(
    tmp_path, monkeypatch, plain_seconds, huge_seconds, expected
):
    values = np.arange(9 << 18, dtype="int32")
    state = {"large": values, "small": values[:99], "other": values[: 5 << 18]}
    tq.save(path := tmp_path / "model.safetensors", state)
    given, advise = [], huge_pages._advise
    monkeypatch.setattr(huge_pages, "_advise", lambda *it: (given.append(it), advise(*it)))
    monkeypatch.setattr(huge_pages, "_plain_seconds", lambda: plain_seconds)
    monkeypatch.setattr(huge_pages, "thread_time", itertools.count(step=huge_seconds).__next__)

    loaded = tq.load(path)

    assert [advice for *_, advice in given if advice in (HUGE, PLAIN)] == expected
    for address, nbytes, _ in given:
        assert any(0 <= address - it.ctypes.data <= it.nbytes - nbytes for it in loaded.values())
    for name, array in loaded.items():
        assert np.array_equal(array, state[name])
        assert array.flags.owndata
        assert array.flags.writeable
