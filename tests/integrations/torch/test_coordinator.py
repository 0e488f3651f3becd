"""`coordinator()` on torch's own stores. Functions that are no tests run on each rank."""

import os
import signal
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorquay as tq
from tests.integrations.torch.models import dist, torch
from tests.support.memory_store import MemoryStore
from tests.support.saves import Gate, hooked
from tests.support.servers.server_process import free_port
from tests.tensor_io.ranks.threads import stored_version, versioned

coordinator = tq.integrations.torch.coordinator
KEYS, VALUES = st.sampled_from("ab"), st.sampled_from([b"x", b"?", b"\0\xff"])
CALLS = st.one_of(
    st.tuples(st.just("set"), KEYS, VALUES),
    st.tuples(st.just("add"), st.just("count"), st.integers(0, 9)),
    st.tuples(st.just("compare_set"), KEYS | st.just("count"), st.just(b"?"), st.just(b"?")),
    st.tuples(st.just("compare_set"), KEYS, st.just(b""), VALUES),
    st.tuples(st.just("delete_key"), KEYS | st.just("count")),
)


@pytest.fixture(scope="module")
def tcp_store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True)


@settings(max_examples=30)
@given(calls=st.lists(CALLS, min_size=5))
def test_the_store_of_the_thread_tests_answers_as_torchs_does(tcp_store, calls):
    theirs, ours = dist.PrefixStore(os.urandom(8).hex(), tcp_store), MemoryStore()
    for method, *arguments in calls:
        assert getattr(ours, method)(*arguments) == getattr(theirs, method)(*arguments)


def test_it_needs_a_process_group_and_a_timeout():
    with pytest.raises(tq.FailedPreconditionError, match="init_process_group"):
        coordinator(timeout=timedelta(minutes=1))
    for timeout in (0, -1, "soon"):
        with pytest.raises(tq.InvalidArgumentError, match="timeout"):
            coordinator(timeout=timeout)


def save_beside_collectives(folder):
    store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()

    def count_keys():
        dist.barrier()
        count = store.num_keys()
        dist.barrier()
        return count

    before, c = count_keys(), coordinator()
    url = hooked(folder, gate := Gate(suffix="-00001-00001.safetensors"))
    future = tq.save_async(f"{url}/async", versioned(1, c), coordinator=c)
    for _ in range(20):  # The save cannot end yet, so its thread polls meanwhile.
        dist.all_reduce(total := torch.ones(1))
        assert (total, future.done()) == (3, False)
    dist.barrier()
    gate.release.set()
    future.result()

    # More than the store takes in one value.
    tq.save(f"{folder}/large", tq.PerRank(os.urandom(9 << 20 if rank == 1 else 1)), coordinator=c)
    with pytest.raises(tq.InvalidArgumentError if rank == 2 else tq.AbortedError, match="object"):
        tq.save(f"{folder}/async", object() if rank == 2 else 1, coordinator=c)
    assert count_keys() == before

    pair = dist.new_group([1, 2])
    if rank == 0:
        with pytest.raises(tq.InvalidArgumentError, match="not in the group"):
            coordinator(pair)
        with pytest.raises(tq.InvalidArgumentError, match="must be a ProcessGroup"):
            coordinator("world")
    else:
        tq.save(f"{folder}/pair", tq.PerRank(rank), coordinator=coordinator(pair))


def test_it_works_beside_collectives_and_leaves_no_keys(torchrun, tmp_path):
    torchrun(3, save_beside_collectives, tmp_path)
    assert stored_version(tmp_path / "async") == 1
    assert list(map(len, tq.load(tmp_path / "large").values)) == [1, 9 << 20, 1]
    assert tq.load(tmp_path / "pair").values == (1, 2)


def start_again(address):
    """Without torchrun's store, as under `mp.spawn`."""
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    del os.environ["TORCHELASTIC_USE_AGENT_STORE"]
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2)
    return coordinator()


def save_on_a_file_store(folder):
    c = start_again(f"file://{folder}/store")
    for version in (1, 2):
        tq.save(f"{folder}/ckpt", versioned(version, c), coordinator=c)
    c = coordinator()
    return tq.load(f"{folder}/ckpt", coordinator=c)["own"].value.tolist()


def test_it_works_on_a_file_store(torchrun, tmp_path):
    assert torchrun(2, save_on_a_file_store, tmp_path) == [[2, 2]] * 2


def lose_the_store(folder, port):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    c = start_again(f"tcp://127.0.0.1:{port}")

    def die(done, total):
        if c.rank == 0 and done:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(tq.DeadlineExceededError) as caught:
        tq.save(folder, versioned(1, c), coordinator=c, progress=die)
    return caught.value.payload


def test_rank_0_is_named_when_the_store_dies_with_it(torchrun, tmp_path):
    assert torchrun(2, lose_the_store, tmp_path, free_port(), killed=0) == [None, {"ranks": [0]}]
