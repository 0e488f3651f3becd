"""The order in which a large local load reads."""

import os

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.filesystems._core.runtime import runtime
from tensorquay.tensor_io._read import planner
from tests.support.states import assert_same


@pytest.mark.parametrize("megabytes", [17, 20, 23])
def test_threads_begin_far_apart_and_each_byte_is_read_once(tmp_path, monkeypatch, megabytes):
    state = {f"w{n:02}": np.full(1 << 20, n, np.uint8) for n in range(megabytes)}
    tq.save(url := tmp_path / "model.safetensors", state)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(planner, "REQUEST_BYTES", 1 << 20)
    monkeypatch.setattr(runtime.workers, "run_all", lambda tasks, most=None: [t() for t in tasks])
    events = []
    with tq.trace(events.append):
        assert_same(tq.load(url), state)
    offsets = [it.offset for it in events if it.length == 1 << 20][-megabytes:]
    order = [(offset - min(offsets)) >> 20 for offset in offsets]
    assert sorted(order) == list(range(megabytes))
    assert min(np.diff(order[:4])) >= megabytes // 4
    assert order[4] == order[0] + 1
