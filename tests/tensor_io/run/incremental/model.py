"""What an incremental run should hold, and the faults that must not change that."""

import itertools
import json
import threading
from contextlib import suppress

import numpy as np

import tensorquay as tq
from tests.support import command
from tests.support.saves import hooked, reaches_storage

SHARED, INDEX = "tensorquay-shared", "tensorquay.index.json"
TINY = {"checksum_chunk": 4096, "max_shard_size": 8192}
"""A tensor has two chunks, and a base file one tensor."""


class Died(BaseException):
    pass


def tensor(seed):
    return np.random.default_rng(seed).integers(1 << 16, size=3000, dtype=np.uint16)


def changed(state, seed, **counts):
    """A copy in which this many elements of each named tensor differ."""
    rng, state = np.random.default_rng(seed), {name: it.copy() for name, it in state.items()}
    for name, count in counts.items():
        positions = rng.choice(len(state[name]), count, replace=False)
        state[name][positions] ^= rng.integers(1, 1 << 16, size=count, dtype=np.uint16)
    return state


def bits(state):
    return {name: (it.dtype, it.shape, it.tobytes()) for name, it in state.items()}


def read(url):
    with tq.open(url, "rb") as file:
        return file.read()


class Model:
    """Every save has a version, which its step has among its metrics."""

    def __init__(self, url):
        self.url, self.versions = str(url), []
        self.steps = {}
        """The version of each step, as of the last check."""

    def manager(self, hook=None, scheme="hooked", **options):
        url = hooked(self.url, hook, scheme) if hook else self.url
        return tq.CheckpointManager(url, **{"incremental": True, **TINY, **options})

    def metrics_for(self, step, state):
        self.versions.append((step, bits(state)))
        return {"version": len(self.versions) - 1, "loss": len(self.versions) * 7 % 11}

    def save(self, run, step, state):
        run.save(step, state, metrics=self.metrics_for(step, state))

    def folder(self, step):
        return f"{self.url}/step-{step:08}"

    def check(self, *, but=None):
        """Fails unless every listed step is one save of its number, whole. Gives the numbers."""
        run, self.steps = tq.CheckpointManager(self.url), {}
        for step in run.steps():
            self.steps[step] = version = int(run.metrics(step)["version"])
            if version != but:
                assert (step, bits(run.load(step))) == self.versions[version]
        return list(self.steps)

    def shared(self):
        with suppress(tq.NotFoundError):
            return set(tq.fs.listdir(f"{self.url}/{SHARED}"))
        return set()

    def files_of(self, folder):
        """Those that an index names, read without the library's parser."""
        with suppress(tq.NotFoundError):
            metadata = json.loads(read(f"{folder}/{INDEX}"))["metadata"]
            return {name for name, *_ in metadata["tensorquay.shared"]}
        return set()

    def named(self):
        folders = (f"{self.url}/{name}" for name in tq.fs.listdir(self.url) if name != SHARED)
        return set().union(*map(self.files_of, folders))

    def gc(self, age="0", hook=None, scheme="hooked"):
        url = hooked(self.url, hook, scheme) if hook else self.url
        return command.run("gc", url, "--older-than", age, "--delete")

    def check_tidy_after_gc(self):
        assert self.gc().exit_code == 0
        assert self.shared() == self.named()


class Moment:
    """A hook that strikes at the storage operation with a given number, once it is armed."""

    def __init__(self):
        self.has_struck = self.is_dead = False
        self._at, self._lock = None, threading.RLock()

    def arm(self, at, strike, only=None):
        """`strike(moment, proceed)` stands in for the operation. `only` has those that count."""
        self._at, self._strike, self._only, self._count = at, strike, only, itertools.count()
        self.has_struck = False

    def disarm(self):
        self._at = None

    def __call__(self, call, proceed):
        if not reaches_storage(call):
            return proceed()
        with self._lock:  # The process's other threads stand still with this one.
            if self.is_dead:
                raise Died
            counts = self._at is not None and call.operation in (self._only or [call.operation])
            if counts and next(self._count) == self._at:
                self.has_struck = True
                return self._strike(self, proceed)
            return proceed()


LOOKS = ("get_children", "new_random_access_file")
CHANGES = ("writable_file.close", "delete_file", "delete_dir", "copy_file", "rename_file")
"""To others, stopping at any other operation is the same as stopping at the next of these."""


def death(moment, proceed):
    moment.is_dead = True
    raise Died


def lost_request(moment, proceed):
    raise tq.UnavailableError("injected")


def lost_reply(moment, proceed):
    with suppress(tq.Error):
        proceed()
    raise tq.UnknownError("injected")


def pause(meanwhile, then=lambda moment, proceed: proceed()):
    def strike(moment, proceed):
        meanwhile()
        return then(moment, proceed)

    return strike


def succeeds(action):
    with suppress(tq.Error, Died):
        action()
        return True
    return False
