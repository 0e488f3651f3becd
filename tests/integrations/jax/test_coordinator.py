"""`coordinator()` on JAX's own service. Functions that are no tests run in each process."""

import os
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import tensorquay as tq
from tests.support.memory_store import MemoryStore
from tests.support.requirements import need_module
from tests.support.saves import Gate, hooked
from tests.tensor_io.ranks.threads import stored_version, versioned

jax = need_module("jax")
multihost_utils = need_module("jax.experimental.multihost_utils")
integration = tq.integrations.jax


def test_a_lone_process_gets_a_coordinator_of_one_rank(tmp_path):
    c = integration.coordinator()
    assert (isinstance(c, tq.Coordinator), c.rank, c.world_size) == (True, 0, 1)
    url = hooked(tmp_path, gate := Gate(suffix=".safetensors"))
    future = tq.save_async(f"{url}/a", versioned(1, c), coordinator=c)
    assert gate.reached.wait(60)
    with pytest.raises(tq.NotFoundError):  # This operation's end must leave the other's keys.
        tq.load(tmp_path / "b", coordinator=c)
    gate.release.set()
    future.result()
    assert tq.load(tmp_path / "a", coordinator=c)["own"].value.tolist() == [1, 1]


def test_processes_that_a_launcher_started_must_be_joined_first(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.raises(tq.FailedPreconditionError, match=r"4 processes.*distributed.initialize"):
        integration.coordinator()


@pytest.mark.parametrize("timeout", [0, -1, "soon"])
def test_a_wrong_timeout_is_refused(timeout):
    with pytest.raises(tq.InvalidArgumentError, match="timeout"):
        integration.coordinator(timeout=timeout)


@pytest.mark.parametrize("state", [SimpleNamespace(), SimpleNamespace(client=object())])
def test_a_jax_whose_private_parts_have_moved_is_refused(monkeypatch, state):
    jax.devices()
    monkeypatch.setattr(jax._src.distributed, "global_state", state)
    with pytest.raises(tq.UnimplementedError, match="coordination service of JAX"):
        integration.coordinator()


def compare_with_the_store_of_the_thread_tests():
    for has_counters in {False, integration._Store(0)._has_counters}:
        stores, model = [integration._Store(rank) for rank in range(2)], MemoryStore()
        choose = random.Random(0).choice
        for _ in range(200):
            key, value = choose(["a", "a/b", "a/value"]), choose([b"x", b"?", b"\0\xff"])
            method, *arguments = choose(
                [
                    ("set", key, value),
                    ("add", "count", choose(range(9))),
                    ("compare_set", choose([key, "count"]), b"?", b"?"),
                    ("compare_set", key, b"", value),
                    ("delete_key", choose([key, "count"])),
                ]
            )
            (store := choose(stores))._has_counters = has_counters
            found, expected = (getattr(it, method)(*arguments) for it in (store, model))
            assert found == expected or method == "delete_key", (method, arguments)
        for key in list(model.values):
            store.delete_key(key)


def stored_keys():
    multihost_utils.sync_global_devices("before")
    keys = integration._client().key_value_dir_get_bytes("tensorquay")
    multihost_utils.sync_global_devices("after")
    return keys


def keep_the_guarantees(folder):
    if jax.process_index() == 0:
        compare_with_the_store_of_the_thread_tests()
    assert stored_keys() == []
    c = integration.coordinator()
    assert (c.rank, c.world_size) == (jax.process_index(), 2)

    url = hooked(folder, gate := Gate(suffix="-00001-00001.safetensors"))
    future = tq.save_async(f"{url}/async", versioned(1, c), coordinator=c)
    for _ in range(5):  # The save cannot end yet, so its thread polls meanwhile.
        assert (multihost_utils.process_allgather(np.ones(1)).sum(), future.done()) == (2, False)
    multihost_utils.sync_global_devices("released")
    gate.release.set()
    future.result()

    large = random.Random(0).randbytes(9 << 20)  # More than one message of gRPC takes.
    tq.save(f"{folder}/large", tq.PerRank(large[: c.rank * len(large)]), coordinator=c)
    assert tq.load(f"{folder}/large").values == (b"", large)

    for culprit in range(2):
        with pytest.raises(tq.InvalidArgumentError if c.rank == culprit else tq.AbortedError):
            tq.save(f"{folder}/bad", threading.Lock() if c.rank == culprit else 1, coordinator=c)
    assert stored_keys() == []

    impatient = integration.coordinator()
    impatient.timeout = 0.1
    if c.rank == 0:
        with pytest.raises(tq.DeadlineExceededError) as caught:
            tq.save(f"{folder}/lonely", 1, coordinator=impatient)
        assert caught.value.payload == {"ranks": [1]}

    tq.save_async(f"{folder}/at exit", versioned(2, c), coordinator=c)


def test_two_processes_share_large_messages_and_failures_and_leave_no_keys(hosts, tmp_path):
    hosts(2, keep_the_guarantees, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["async", "at exit", "large"]
    assert [stored_version(tmp_path / name) for name in ("async", "at exit")] == [1, 2]


def save_after_shutdown(folder):
    c = integration.coordinator()
    jax.distributed.shutdown()
    with pytest.raises(tq.DeadlineExceededError, match=r"shutdown\(\) was called"):
        tq.save(folder, 1, coordinator=c)


def test_a_coordinator_does_not_outlive_the_service(hosts, tmp_path):
    hosts(2, save_after_shutdown, tmp_path)
    assert os.listdir(tmp_path) == []
