"""A large read gets its pages beforehand, and gives up huge ones only if they are slow."""

import itertools
import mmap
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorquay as tq
from tensorquay.tensor_io._read import pages

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux takes this advice")

MIB = 1 << 20
PLAIN, POPULATE = 15, 23
FAST, SLOW = 1e-4, 1e-2


@pytest.fixture(scope="module")
def state():
    values = np.arange(12 * MIB // 4, dtype="int32")
    return {"large": values, "small": values[:99], "other": values[: 5 * MIB // 4] + 1}


@pytest.fixture(params=["local", "remote"])
def url(request, tmp_path, state):
    folder = tmp_path if request.param == "local" else request.getfixturevalue("s3").url
    tq.save(url := f"{folder}/model.safetensors", state)
    return url


@pytest.fixture
def advice(monkeypatch):
    """The address, length and kind of each piece of advice that the system is given."""
    given, madvise = [], pages._madvise()
    monkeypatch.setattr(pages, "_madvise", lambda: lambda *it: (given.append(it), madvise(*it)))
    return given


def take(monkeypatch, seconds):
    monkeypatch.setattr(pages, "thread_time", itertools.count(step=seconds).__next__)


def advised(advice, kind, arrays):
    """The bytes of each array that got this advice. No other memory may have."""
    totals = dict.fromkeys(arrays, 0)
    for address, nbytes, _ in filter(lambda it: it[2] == kind and it[1], advice):
        (name,) = [
            n for n, a in arrays.items() if 0 <= address - a.ctypes.data <= a.nbytes - nbytes
        ]
        totals[name] += nbytes
    return {name: round(total / MIB) for name, total in totals.items()}


@pytest.mark.parametrize("seconds", [FAST, SLOW])
def test_only_slow_huge_pages_are_given_up(url, state, advice, monkeypatch, seconds):
    take(monkeypatch, seconds)
    loaded = tq.load(url)
    assert advised(advice, POPULATE, loaded) == {"large": 12, "small": 0, "other": 5}
    given_up = {name for name, size in advised(advice, PLAIN, loaded).items() if size}
    assert given_up == ({"large", "other"} if seconds == SLOW else set())
    for name, array in loaded.items():
        assert np.array_equal(array, state[name])
        assert (array.flags.owndata, array.flags.writeable) == (True, True)


def test_the_callers_arrays_are_populated_only_just_before_a_local_read(
    url, state, advice, monkeypatch
):
    take(monkeypatch, SLOW)
    tq.load(url, into=(targets := {name: np.empty_like(it) for name, it in state.items()}))
    assert {kind for *_, kind in advice} == (set() if "://" in url else {POPULATE})
    assert all(np.array_equal(targets[name], state[name]) for name in state)


def test_a_remote_load_populates_what_it_casts_into(s3, advice):
    tq.save(url := f"{s3.url}/model.safetensors", {"w": np.ones(5 * MIB, np.float32)})
    assert advised(advice, POPULATE, tq.load(url, dtype="float16")) == {"w": 10}


def test_one_stall_does_not_outweigh_earlier_gains(advice, monkeypatch):
    clock = itertools.accumulate([0, FAST] * 16 + [0, SLOW] + [0, FAST] * 16)
    monkeypatch.setattr(pages, "thread_time", clock.__next__)
    (known := pages.Pages()).note_allocated(array := np.empty(40 * MIB, np.uint8))
    known.populate(array.data)
    assert {kind for *_, kind in advice} == {POPULATE}


def resident_pages(array):
    with Path("/proc/self/pagemap").open("rb", buffering=0) as table:
        table.seek(array.ctypes.data // mmap.PAGESIZE * 8)
        entries = np.frombuffer(table.read(array.nbytes // mmap.PAGESIZE * 8), np.uint64)
    return int((entries >> np.uint64(63)).sum())


def test_populating_makes_pages_resident_and_changes_no_byte():
    memory = mmap.mmap(-1, MIB, access=mmap.ACCESS_COPY)
    try:
        memory.madvise(POPULATE, 0, mmap.PAGESIZE)
    except OSError:
        pytest.skip("Linux has had this advice since 5.14")
    memory[:5] = b"first"
    array = np.frombuffer(memory, np.uint8)
    assert resident_pages(array) < MIB // mmap.PAGESIZE
    pages.Pages().populate(array.data)
    assert resident_pages(array) == MIB // mmap.PAGESIZE
    assert memory[:] == b"first".ljust(MIB, b"\0")


@pytest.mark.parametrize("madvise", [None, lambda *_: -1], ids=["missing", "refused"])
def test_a_load_needs_no_advice(url, state, monkeypatch, madvise):
    monkeypatch.setattr(pages, "_madvise", lambda: madvise)
    assert all(np.array_equal(array, state[name]) for name, array in tq.load(url).items())
