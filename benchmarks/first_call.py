"""What a fresh process pays: the first load of a bfloat16 model, small folders, and the command.

No memory is touched beforehand, and unless a case says otherwise no client is made.
"""

import importlib
import os
import subprocess
import sys
import time
import uuid

from benchmarks import contenders
from benchmarks.contenders import Work, _s3fs, _set_page_cache, _tensorquay

MODEL = "HuggingFaceTB/SmolLM2-135M"
_IDLE_SECONDS = 5
_STEPS_BEFORE = 4  # By then each save also deletes a step.


def _after_torch(url, module, load, with_import):
    """`load` gets the module, whose import is timed too if `with_import`."""
    for name in ("torch",) if with_import else ("torch", module):
        importlib.import_module(name)
    _set_page_cache(url)
    return Work(lambda: load(importlib.import_module(module)))


def tensorquay_load(url, with_import=True):
    return _after_torch(url, "tensorquay", lambda tq: tq.load(url, framework="torch"), with_import)


def safetensors_load(url, with_import=True):
    def load(library):  # Its tensors are views of the file until they are copied.
        return {name: tensor.clone() for name, tensor in library.load_file(url).items()}

    return _after_torch(url, "safetensors.torch", load, with_import)


def s3fs_load(url):
    def load(s3fs):
        pool = {"max_pool_connections": contenders._PARALLEL}
        filesystem = s3fs.S3FileSystem(max_concurrency=contenders._PARALLEL, config_kwargs=pool)
        data = filesystem.cat_file(url, chunksize=contenders._PART)
        return importlib.import_module("safetensors.torch").load(data)

    return _after_torch(url, "s3fs", load, with_import=True)


def runai_load(url):
    importlib.import_module("torch")
    return Work(lambda: contenders.runai_load(url).run())


def tensorquay_idle(url):
    return _after_idling(contenders.tensorquay_load(url))


def safetensors_idle(url):
    return _after_idling(contenders.safetensors_load(url))


def _after_idling(work):
    time.sleep(_IDLE_SECONDS)
    return work


def _small_state():
    import numpy as np

    values = np.random.default_rng(0).random((16, 128, 128), dtype="float32")
    return {f"layers.{n}.weight": layer for n, layer in enumerate(values)}


def _counted(run, outcome=lambda result: result):
    """Counts the requests of `run` in botocore, which s3fs goes through too."""
    from botocore.endpoint import Endpoint

    sent, prepare = [], Endpoint.prepare_request
    Endpoint.prepare_request = lambda *arguments: sent.append(None) or prepare(*arguments)
    return Work(run, outcome, requests=lambda: len(sent))


def _new(url):
    return f"{url}/{uuid.uuid4().hex}/checkpoint"


def tensorquay_small_save(url):
    tq, url, state = _tensorquay(url), _new(url), _small_state()
    return _counted(lambda: tq.save(url, state), lambda _: tq.load(url))


def tensorquay_small_load(url):
    tq = _tensorquay(url)
    return _counted(lambda: tq.load(f"{url}/folder"))


def tensorquay_step(url):
    tq, state = _tensorquay(url), _small_state()
    run = tq.CheckpointManager(_new(url), keep=2)
    for step in range(_STEPS_BEFORE):
        run.save(step, state)
    return _counted(lambda: run.save(_STEPS_BEFORE, state), lambda _: run.load())


def s3fs_small_save(url):
    from safetensors.numpy import load, save

    filesystem, url, state = _s3fs(url), _new(url), _small_state()
    return _counted(
        lambda: filesystem.pipe_file(url, save(state)), lambda _: load(filesystem.cat_file(url))
    )


def s3fs_small_load(url):
    from safetensors.numpy import load

    filesystem = _s3fs(url)
    return _counted(lambda: load(filesystem.cat_file(f"{url}/one.safetensors")))


def _process(*arguments):
    command = [sys.executable, *arguments]
    return Work(lambda: subprocess.run(command, check=True, capture_output=True), lambda _: b"")


def tensorquay_inspect(url):
    return _process("-m", "tensorquay", "inspect", url)


def numpy_import():
    return _process("-c", "import numpy")


def _model(inputs):
    """Written by us, so that it has checksums."""
    from huggingface_hub import hf_hub_download

    import tensorquay as tq

    if not os.path.exists(path := inputs.path("bfloat16.safetensors")):
        tq.convert(hf_hub_download(MODEL, "model.safetensors"), path)
    return path


def _case(title, functions, arguments, targets, **options):
    from benchmarks.cases import Case, enter

    entrants = {label: enter(f"first_call.{it}", **arguments) for label, it in functions.items()}
    return Case(title, entrants, targets, touched_bytes=0, **options)


def local_load(inputs, with_import):
    from benchmarks.cases import OURS, faster

    title = f"First local load, bfloat16{', with imports' if with_import else ''}"
    functions = {OURS: "tensorquay_load", (peer := "safetensors, copied"): "safetensors_load"}
    job = {"url": _model(inputs), "with_import": with_import}
    return _case(title, functions, job, [faster(peer, 1 if with_import else 1.5)])


def remote_load(inputs):
    from benchmarks.cases import OURS, faster

    functions = {OURS: "tensorquay_load", "Run:ai": "runai_load", "s3fs + safetensors": "s3fs_load"}
    return _case(
        "First S3 load, bfloat16, with imports and client",
        functions,
        {"url": inputs.uploaded(_model(inputs), False)},
        [faster("Run:ai", 2), faster("s3fs + safetensors", 3)],
        environment=inputs.remote(False).environment,
    )


def idle_load(inputs):
    from benchmarks.cases import OURS, faster

    title = f"First local load, float32, after {_IDLE_SECONDS} s idle"
    functions = {OURS: "tensorquay_idle", "safetensors": "safetensors_idle"}
    return _case(title, functions, {"url": inputs.weights()}, [faster("safetensors", 1.5)])


def _small(inputs, title, ours, theirs, most_requests):
    """Both have their client already, so that the round trips are what is timed."""
    import tensorquay as tq
    from benchmarks.cases import OURS
    from benchmarks.remote import BUCKET

    remote, url = inputs.remote(False), f"s3://{BUCKET}/team/project/small"
    for name in ("folder", "one.safetensors"):
        tq.save(f"{url}/{name}", _small_state(), storage_options=remote.login)
    functions = {OURS: ours, "s3fs, one file": theirs}
    options = {"environment": remote.environment, "most_requests": most_requests}
    return _case(title, functions, {"url": url}, [], **options)


def small_save(inputs):
    return _small(inputs, "1 MB folder on S3, save", "tensorquay_small_save", "s3fs_small_save", 8)


def small_load(inputs):
    return _small(inputs, "1 MB folder on S3, load", "tensorquay_small_load", "s3fs_small_load", 5)


def manager_step(inputs):
    return _small(inputs, "A manager's 1 MB step on S3", "tensorquay_step", "s3fs_small_save", 16)


def inspect(inputs):
    from benchmarks.cases import OURS, Case, Ratio, enter

    entrants = {
        OURS: enter("first_call.tensorquay_inspect", url=_model(inputs)),
        (peer := "import numpy"): enter("first_call.numpy_import"),
    }
    return Case("inspect, bfloat16, whole process", entrants, [Ratio(peer, 2.5)], touched_bytes=0)
