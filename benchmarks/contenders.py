"""The ways to do each job. Each function sets up, untimed, and returns the `Work` to time.

Imports are local, so that a process loads only the library that it measures.
"""

import glob
import importlib
import os
import random
from collections.abc import Callable
from typing import NamedTuple

_PART = 8 << 20
_PARALLEL = 32


class Work(NamedTuple):
    run: Callable
    outcome: Callable = lambda result: result
    """From the result of `run`, the tensors or bytes that all contenders must agree on."""
    repeats: int = 1
    seconds: Callable = lambda seconds, result: seconds
    """From the time that `run` took and its result, the time to report."""
    requests: Callable | None = None
    """Gives the count of requests that `run` has sent."""


def _tensorquay(url, engine=None, **cache):
    import tensorquay as tq

    tq.configure(cache=cache, filesystems={"s3": {"engine": engine}} if engine else None)
    if "://" in url:  # Every contender that can has its client made beforehand.
        tq.fs.exists(f"{url}.absent")
    return tq


def _s3fs(url):
    import s3fs

    pool = {"max_pool_connections": _PARALLEL}
    filesystem = s3fs.S3FileSystem(max_concurrency=_PARALLEL, config_kwargs=pool)
    filesystem.exists(f"{url}.absent")
    return filesystem


def _obstore(url):
    from obstore.store import S3Store

    bucket, key = url.removeprefix("s3://").split("/", 1)
    store = S3Store(bucket, client_options={"allow_http": True})
    store.list_with_delimiter(f"{key}.absent")
    return store, key


def _read_back(url):
    from safetensors.numpy import load, load_file

    return load(_s3fs(url).cat_file(url)) if "://" in url else load_file(url)


def _set_page_cache(url, cold=False):
    """Takes local files out of the page cache, or brings back whatever the kernel has dropped."""
    paths = glob.glob(f"{url}*") + glob.glob(f"{url}/**", recursive=True)
    for path in filter(os.path.isfile, paths):
        with open(path, "rb", buffering=0) as file:
            if cold:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.read(1 << 20):
                pass


def tensorquay_load(url, cold=False, engine=None, verify=True, **cache):
    tq = _tensorquay(url, engine, **cache)
    _set_page_cache(cache.get("disk_dir", url), cold)
    return Work(lambda: tq.load(url, verify=verify))


def tensorquay_snapshot(url, disk_dir):
    from tensorquay.cache._disk.folder import disk_folder

    tq = _tensorquay(url, disk_dir=disk_dir)
    disk_folder(disk_dir).clear()
    return Work(lambda: tq.snapshot(url), tq.load)


def dcp_load(url):
    import torch
    import torch.distributed.checkpoint as dcp

    def run():
        stored = dcp.FileSystemReader(url).read_metadata().state_dict_metadata
        state = {key: torch.empty(it.size, dtype=it.properties.dtype) for key, it in stored.items()}
        dcp.load(state, checkpoint_id=url, no_dist=True)
        return state

    return Work(run)


def ranks_load(url):
    import torch
    import torch.distributed.tensor

    def run():
        ranks = [torch.load(f"{url}/rank{n}.pt", weights_only=False, mmap=True) for n in range(2)]
        return {key: torch.cat([it[key].to_local() for it in ranks]) for key in ranks[0]}

    return Work(run)


def deepspeed_load(url):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    return Work(lambda: get_fp32_state_dict_from_zero_checkpoint(url))


def safetensors_load(url, cold=False, backend="mmap"):
    from safetensors.numpy import load_file

    _set_page_cache(url, cold)
    return Work(lambda: load_file(url, backend=backend))


def runai_load(url, cold=False):
    os.environ["RUNAI_STREAMER_CONCURRENCY"] = str(_PARALLEL if "://" in url else 16)
    from runai_model_streamer import SafetensorsStreamer

    def run():
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(url)
            return {name: tensor.clone() for name, tensor in streamer.get_tensors()}

    _set_page_cache(url, cold)
    return Work(run)


def s3fs_load(url):
    from safetensors.numpy import load

    filesystem = _s3fs(url)
    return Work(lambda: load(filesystem.cat_file(url, chunksize=_PART)))


def obstore_load(url):
    from concurrent.futures import ThreadPoolExecutor

    from safetensors.numpy import load

    store, key = _obstore(url)

    def run():
        size = store.head(key)["size"]
        with ThreadPoolExecutor(_PARALLEL) as pool:
            starts = range(0, size, _PART)
            return list(pool.map(lambda at: store.get_range(key, start=at, length=_PART), starts))

    return Work(run, lambda parts: load(b"".join(parts)))


def _touch_every_page(tensors):
    for tensor in tensors.values():
        tensor.numpy().reshape(-1).view("uint8")[::4096].sum()
    return tensors


def tensorquay_mmap(url):
    importlib.import_module("torch")
    tq = _tensorquay(url)
    _set_page_cache(url)
    return Work(lambda: _touch_every_page(tq.load(url, framework="torch", mmap=True)))


def safetensors_mmap(url):
    from safetensors.torch import load_file

    _set_page_cache(url)
    return Work(lambda: _touch_every_page(load_file(url)))


def tensorquay_save(source, url, engine=None):
    tq, state = _tensorquay(url, engine), _read_back(source)
    return Work(lambda: tq.save(url, state), lambda _: state.clear() or _read_back(url))


def safetensors_save(source, url):
    from safetensors.numpy import save_file

    state = _read_back(source)

    def run():
        save_file(state, url)
        with open(url, "rb") as file:
            os.fsync(file.fileno())

    return Work(run, lambda _: _read_back(url))


def s3fs_save(source, url):
    from safetensors.numpy import save

    filesystem, state = _s3fs(url), _read_back(source)
    return Work(
        lambda: filesystem.pipe_file(url, save(state), chunksize=_PART), lambda _: _read_back(url)
    )


def obstore_save(source, url):
    store, key = _obstore(url)
    with open(source, "rb") as file:
        content = file.read()
    options = {"chunk_size": _PART, "max_concurrency": _PARALLEL}
    return Work(lambda: store.put(key, content, **options), lambda _: _read_back(url))


def _cache_hits(read, span=8 << 20, size=4096, count=200_000):
    """`read(offset, n)` at random places that are all cached."""
    generator = random.Random(0)
    offsets = [generator.randrange(span - size) for _ in range(count)]
    for offset in range(0, span, 1 << 20):
        read(offset, size)

    def run():
        for offset in offsets:
            data = read(offset, size)
        return data

    return Work(run, repeats=count)


def tensorquay_cache_hits(url):
    file = _tensorquay(url).open_random_access(url)
    return _cache_hits(lambda offset, n: file.read(offset, n))


def fsspec_cache_hits(url):
    file = _s3fs(url).open(url, block_size=1 << 20, cache_type="blockcache")
    return _cache_hits(lambda offset, n: (file.seek(offset), file.read(n))[1])


def _sequential(opener):
    import google_crc32c

    def run():
        total = 0
        with opener() as file:
            while data := file.read(64 << 10):
                total = google_crc32c.extend(total, data)
        return total.to_bytes(4)

    return Work(run)


def tensorquay_sequential(url):
    tq = _tensorquay(url)
    return _sequential(lambda: tq.open(url, "rb"))


def s3fs_sequential(url):
    filesystem = _s3fs(url)
    return _sequential(lambda: filesystem.open(url, "rb"))


def orbax_load(url):
    import orbax.checkpoint as ocp

    checkpointer = ocp.PyTreeCheckpointer()
    _set_page_cache(url)
    return Work(lambda: checkpointer.restore(url))


def flax_load(url):
    from flax.serialization import msgpack_restore

    _set_page_cache(url)

    def run():
        with open(url, "rb") as file:
            return msgpack_restore(file.read())

    return Work(run)


def tensorflow_load(url):
    import tensorflow as tf

    load_checkpoint = tf.train.load_checkpoint
    _set_page_cache(url)

    def run():
        reader = load_checkpoint(url)
        return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}

    return Work(run)


def _torch_state(source):
    import torch

    return {name: torch.from_numpy(array) for name, array in _read_back(source).items()}


def tensorquay_async_pause(source, url):
    tq, state = _tensorquay(url), _torch_state(source)
    tq.save_async(url, state).result()
    return Work(lambda: tq.save_async(url, state), lambda future: future.result() or tq.load(url))


def one_copy(source):
    state = _torch_state(source)
    copies = {name: tensor.clone() for name, tensor in state.items()}
    return Work(lambda: {name: copies[name].copy_(tensor) for name, tensor in state.items()})


def dcp_async_pause(source, url):
    import torch.distributed.checkpoint as dcp

    state = _torch_state(source)
    dcp.async_save(state, checkpoint_id=url, no_dist=True).result()

    def outcome(future):
        future.result()
        loaded = {name: tensor.new_zeros(tensor.shape) for name, tensor in state.items()}
        dcp.load(loaded, checkpoint_id=url, no_dist=True)
        return loaded

    return Work(lambda: dcp.async_save(state, checkpoint_id=url, no_dist=True), outcome)


def import_modules(names):
    return Work(lambda: [importlib.import_module(name) for name in names], lambda _: b"")
