"""States of 16-bit weights, ways to change them, and the sizes of what a run stores."""

import numpy as np

import tensorquay as tq

SHARED = "tensorquay-shared"


def weights(count=4, shape=(256, 512), seed=0):
    """Random bits, so that nothing compresses and NaNs of every payload occur."""
    random = np.random.default_rng(seed)
    bits = random.integers(0, 1 << 16, (count, *shape), np.uint16)
    return {f"w{n}": bits[n].copy().view(np.float16) for n in range(count)}


def scatter(state, share, seed):
    """Gives a share of each tensor's elements other random bits, in place."""
    random = np.random.default_rng(seed)
    for array in state.values():
        bits = array.reshape(-1).view(np.uint16)
        chosen = random.choice(bits.size, round(share * bits.size), replace=False)
        bits[chosen] ^= random.integers(1, 1 << 16, len(chosen), np.uint16)


def copy_of(state):
    return {name: array.copy() for name, array in state.items()}


def bits_of(state):
    return {name: (it.dtype, it.shape, it.tobytes()) for name, it in state.items()}


def size_of(state):
    return sum(array.nbytes for array in state.values())


def shared_sizes(url):
    return {name: stat.size for name, stat in tq.fs.scandir(f"{url}/{SHARED}").items()}


def written_by(url, step):
    """The sizes of the shared files that a step wrote."""
    return {name: n for name, n in shared_sizes(url).items() if name.startswith(f"{step:08}-")}


def bytes_read(work):
    """From the storage, with an empty cache."""
    tq.flush_caches()
    before = tq.stats().fetched_bytes
    work()
    return tq.stats().fetched_bytes - before
