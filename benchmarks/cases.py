"""What is compared with what, and the targets."""

import os
import shutil
import sys
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from benchmarks import cuda, first_call, incremental, jax_arrays, training
from benchmarks.deepspeed_zero import local_load_zero
from benchmarks.jax_formats import local_load_flax, local_load_orbax
from benchmarks.remote import BUCKET
from benchmarks.slow_link import REPLY_DELAY
from benchmarks.torch_distributed import local_load_distributed, local_load_ranks

OURS, OURS_OBSTORE = "tensorquay", "tensorquay, obstore engine"
_BUDGET = 256 << 20
_FLAT = 32 << 20
"""What memory beyond the result must stay under, whatever the size."""


class Entrant(NamedTuple):
    function: str
    arguments: dict
    python: str = sys.executable
    is_compared: bool = True
    """False where it does another job, so that its result differs."""
    root: str | None = None
    """Where another commit's package is."""


def enter(function, **arguments):
    return Entrant(function, arguments)


class Ratio(NamedTuple):
    """`ours` takes at most `most` times the time of `peer`, plus `allowance` seconds."""

    peer: str
    most: float
    ours: str = OURS
    allowance: float = 0.0


def faster(peer, times):
    return Ratio(peer, 1 / times)


@dataclass
class Case:
    title: str
    entrants: dict
    targets: list
    most_memory: float | None = None
    environment: dict = field(default_factory=dict)
    touched_bytes: int = 1280 << 20
    """More than any entrant will allocate."""
    warms_up: bool = False
    """A first round is run and not counted."""
    most_requests: int | None = None


def _safetensors(**arguments):
    return {
        "safetensors": enter("safetensors_load", **arguments),
        "safetensors, pread": enter("safetensors_load", backend="pread", **arguments),
    }


def local_load(inputs):
    url = inputs.weights()
    entrants = {OURS: enter("tensorquay_load", url=url), **_safetensors(url=url)}
    targets = [faster(peer, 2) for peer in _safetensors()]
    return Case("Local load, warm", entrants, targets, 1.1 * os.path.getsize(url))


def local_cold(inputs):
    cold = {"url": inputs.weights(), "cold": True}
    peers = {**_safetensors(**cold), "Run:ai": enter("runai_load", **cold)}
    entrants = {OURS: enter("tensorquay_load", **cold), **peers}
    return Case("Local load, cold", entrants, [Ratio(peer, 1) for peer in peers])


def local_mmap(inputs):
    entrants = {
        OURS: enter("tensorquay_mmap", url=inputs.weights()),
        "safetensors.torch": enter("safetensors_mmap", url=inputs.weights()),
    }
    return Case("mmap, every page touched", entrants, [Ratio("safetensors.torch", 1.2)])


def _local_saves(inputs, source):
    job = {"source": source, "url": inputs.path("output.safetensors")}
    return {
        OURS: enter("tensorquay_save", **job),
        "safetensors + fsync": enter("safetensors_save", **job),
    }


def local_save(inputs):
    entrants = _local_saves(inputs, inputs.weights())
    return Case("Local durable save", entrants, [Ratio("safetensors + fsync", 1.1)])


def remote_load(inputs, tls):
    url = inputs.uploaded(inputs.weights(), tls)
    entrants = {
        OURS: enter("tensorquay_load", url=url),
        OURS_OBSTORE: enter("tensorquay_load", url=url, engine="obstore"),
        "s3fs + safetensors": enter("s3fs_load", url=url),
        "Run:ai": enter("runai_load", url=url),
        "obstore, bytes only": enter("obstore_load", url=url),
    }
    targets = [
        faster("s3fs + safetensors", 2.5),
        faster("Run:ai", 1.5),
        Ratio("obstore, bytes only", 1.3),
        Ratio("obstore, bytes only", 1.15, OURS_OBSTORE),
    ]
    most_memory = 1.1 * os.path.getsize(inputs.weights()) + _BUDGET
    title = f"Remote load, {'TLS' if tls else 'HTTP'}"
    return Case(title, entrants, targets, most_memory, inputs.remote(tls).environment, 2 << 30)


def remote_save(inputs, tls):
    job = {"source": inputs.weights(), "url": f"s3://{BUCKET}/output.safetensors"}
    entrants = {
        OURS: enter("tensorquay_save", **job),
        OURS_OBSTORE: enter("tensorquay_save", engine="obstore", **job),
        "s3fs + safetensors": enter("s3fs_save", **job),
        "obstore, bytes only": enter("obstore_save", **job),
    }
    targets = [faster("s3fs + safetensors", 2), Ratio("obstore, bytes only", 1.15, OURS_OBSTORE)]
    title = f"Remote save, {'TLS' if tls else 'HTTP'}"
    return Case(title, entrants, targets, _BUDGET, inputs.remote(tls).environment, 2 << 30)


def remote_second_load(inputs):
    url = inputs.uploaded(inputs.weights(), False)
    entrants = {
        OURS: enter("tensorquay_load", url=url, disk_dir=inputs.path("disk-tier")),
        "our local load": enter("tensorquay_load", url=inputs.weights()),
    }
    targets = [Ratio("our local load", 1.5, allowance=REPLY_DELAY)]
    environment = inputs.remote(False).environment
    return Case(
        "Second remote load, disk tier", entrants, targets, None, environment, warms_up=True
    )


def remote_snapshot(inputs):
    import tensorquay as tq

    os.mkdir(source := inputs.path("snapshot-source"))
    shutil.copyfile(inputs.weights(), f"{source}/model.safetensors")
    remote, url = inputs.remote(False), f"s3://{BUCKET}/mirror"
    tq.sync(source, url, storage_options=remote.login)
    shutil.rmtree(source)
    entrants = {
        OURS: enter("tensorquay_snapshot", url=url, disk_dir=inputs.path("snapshots")),
        "our load": enter("tensorquay_load", url=url),
    }
    return Case("Cold snapshot", entrants, [Ratio("our load", 1.3)], None, remote.environment)


def _file_reads(inputs, title, job, peer, library, target):
    url = inputs.uploaded(inputs.weights(), False)
    entrants = {OURS: enter(f"tensorquay_{job}", url=url), peer: enter(f"{library}_{job}", url=url)}
    return Case(title, entrants, [faster(peer, target)], None, inputs.remote(False).environment)


def remote_cache_hit(inputs):
    return _file_reads(inputs, "4 KiB cache hit", "cache_hits", "fsspec blockcache", "fsspec", 1)


def remote_sequential(inputs):
    return _file_reads(
        inputs, "Sequential 64 KiB reads, remote", "sequential", "s3fs.open", "s3fs", 3
    )


def local_tensorflow(inputs):
    if not (python := os.environ.get("TEST_TENSORFLOW_PYTHON")):
        return "TEST_TENSORFLOW_PYTHON does not name an interpreter that has TensorFlow"
    job, peer = {"url": inputs.tensorflow()}, "tf.train.load_checkpoint"
    entrants = {
        OURS: enter("tensorquay_load", **job),
        peer: Entrant("tensorflow_load", job, python),
    }
    return Case("TensorFlow checkpoint", entrants, [faster(peer, 1.5)])


def local_async_pause(inputs):
    source = inputs.weights()
    entrants = {
        OURS: enter("tensorquay_async_pause", source=source, url=inputs.path("async")),
        "one copy": enter("one_copy", source=source),
        "dcp.async_save": enter("dcp_async_pause", source=source, url=inputs.path("dcp")),
    }
    return Case("save_async pause", entrants, [Ratio("one copy", 1.2), Ratio("dcp.async_save", 1)])


def local_small_load(inputs):
    url = inputs.small_tensors(20_000)
    entrants = {OURS: enter("tensorquay_load", url=url), **_safetensors(url=url)}
    return Case("20,000 small tensors, load", entrants, [Ratio(p, 1.5) for p in _safetensors()])


def local_small_save(inputs):
    entrants = _local_saves(inputs, inputs.small_tensors(20_000))
    return Case("20,000 small tensors, save", entrants, [Ratio("safetensors + fsync", 1.5)])


def remote_small_load(inputs):
    url = inputs.uploaded(inputs.small_tensors(20_000), False)
    entrants = {
        OURS: enter("tensorquay_load", url=url),
        "s3fs + safetensors": enter("s3fs_load", url=url),
    }
    environment = inputs.remote(False).environment
    return Case("20,000 small tensors, remote load", entrants, [], environment=environment)


def _tenfold(title, large, small, size, environment=None):
    entrants = {
        OURS: enter("tensorquay_load", url=large),
        "a tenth of it": Entrant("tensorquay_load", {"url": small}, is_compared=False),
    }
    targets = [Ratio("a tenth of it", 11)]
    return Case(title, entrants, targets, size + _FLAT, environment or {}, size + (1 << 30))


def local_tenfold_size(inputs):
    large = inputs.weights(10)
    return _tenfold("10x size, local load", large, inputs.weights(), os.path.getsize(large))


def local_tenfold_count(inputs):
    large, small = inputs.small_tensors(200_000), inputs.small_tensors(20_000)
    return _tenfold("10x count, local load", large, small, os.path.getsize(large))


def remote_tenfold_size(inputs):
    urls = [inputs.uploaded(path, False) for path in (inputs.weights(10), inputs.weights())]
    size, environment = os.path.getsize(inputs.weights(10)), inputs.remote(False).environment
    return _tenfold("10x size, remote load", *urls, size, environment)


def local_import(inputs):
    entrants = {
        OURS: enter("import_modules", names=["tensorquay"]),
        "numpy + fsspec": enter("import_modules", names=["numpy", "fsspec"]),
    }
    return Case("Import", entrants, [Ratio("numpy + fsspec", 1.3)])


CASES = {
    "first-local-load": partial(first_call.local_load, with_import=False),
    "first-local-load-with-imports": partial(first_call.local_load, with_import=True),
    "first-remote-load": first_call.remote_load,
    "first-local-load-idle": first_call.idle_load,
    "first-remote-folder-save": first_call.small_save,
    "first-remote-folder-load": first_call.small_load,
    "first-remote-step": first_call.manager_step,
    "first-local-inspect": first_call.inspect,
    "local-load": local_load,
    "local-load-pytorch-distributed": local_load_distributed,
    "local-load-pytorch-ranks": local_load_ranks,
    "local-load-deepspeed-zero2": partial(local_load_zero, stage=2),
    "local-load-deepspeed-zero3": partial(local_load_zero, stage=3),
    "local-cold": local_cold,
    "local-mmap": local_mmap,
    "local-save": local_save,
    "remote-load-http": partial(remote_load, tls=False),
    "remote-load-tls": partial(remote_load, tls=True),
    "remote-save-http": partial(remote_save, tls=False),
    "remote-save-tls": partial(remote_save, tls=True),
    "remote-second-load": remote_second_load,
    "remote-snapshot": remote_snapshot,
    "remote-cache-hit": remote_cache_hit,
    "remote-sequential": remote_sequential,
    "local-tensorflow": local_tensorflow,
    "local-load-orbax": local_load_orbax,
    "local-load-flax": local_load_flax,
    "local-jax-save": partial(jax_arrays.beside_orbax, job="save"),
    "local-jax-load": partial(jax_arrays.beside_orbax, job="load"),
    "local-async-pause": local_async_pause,
    "local-async-time-lost": training.time_lost,
    "cuda-load": cuda.load,
    "cuda-async-pause": cuda.async_pause,
    "local-incremental-everything": partial(incremental.everything_changed, is_remote=False),
    "remote-incremental-everything": partial(incremental.everything_changed, is_remote=True),
    "remote-incremental-follow": partial(incremental.followed, is_capped=False),
    "remote-incremental-follow-capped": partial(incremental.followed, is_capped=True),
    "remote-incremental-load-first": partial(
        incremental.cold_load, last=8, chain="8 patches on the first base"
    ),
    "remote-incremental-load": partial(
        incremental.cold_load, last=29, chain="20 patches on a later base"
    ),
    "local-small-load": local_small_load,
    "local-small-save": local_small_save,
    "remote-small-load": remote_small_load,
    "local-import": local_import,
    "local-tenfold-count": local_tenfold_count,
    "local-tenfold-size": local_tenfold_size,
    "remote-tenfold-size": remote_tenfold_size,
}
