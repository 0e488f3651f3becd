"""Takes real models through S3 and back, and fails unless bits, memory and requests are right.

python -m benchmarks.real_models openai-community/gpt2 HuggingFaceTB/SmolLM2-135M-Instruct
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import safetensors
from click.testing import CliRunner
from huggingface_hub import hf_hub_download

import tensorquay as tq
from tensorquay.cli import _tensorquay
from tensorquay.tensor_io._model.dtypes import BY_SAFETENSORS_NAME
from tests.support.servers.relay import run_relay
from tests.support.servers.s3 import run_s3_server

# A small budget, or a second copy of a small model would hide inside it.
_BUDGET = 32 << 20
_ROUND_TRIP = """
import sys
from pathlib import Path
import tensorquay as tq
from benchmarks.measure import memory
tq.fs.stat(sys.argv[1])
Path("/proc/self/clear_refs").write_text("5")
before = memory("VmRSS")
tq.save(sys.argv[2], tq.load(sys.argv[1]))
print(memory("VmHWM") - before)
"""


def check(holds, claim):
    print(f"  {'ok' if holds else 'FAILED'}: {claim}")
    return holds


def as_the_library_reads(content):
    described = safetensors.deserialize(content)
    return {name: (t["dtype"], tuple(t["shape"]), bytes(t["data"])) for name, t in described}


def round_trip(bucket, url, expected):
    name_of = BY_SAFETENSORS_NAME.key_of
    ours = {n: (name_of(a.dtype), a.shape, a.tobytes()) for n, a in tq.load(url).items()}
    yield check(ours == expected, f"{len(ours)} tensors load from S3 bit-equal to safetensors")
    environment = {**os.environ, "TENSORQUAY_IO_MAX_BUFFER_BYTES": str(_BUDGET)}
    command = [sys.executable, "-c", _ROUND_TRIP, url, f"{bucket.url}/copy.safetensors"]
    peak = json.loads(subprocess.check_output(command, env=environment))
    saved = as_the_library_reads(bucket.get("copy.safetensors"))
    yield check(saved == expected, "safetensors reads our copy on S3 bit-equal")
    size = sum(len(tensor[2]) for tensor in expected.values())
    claim = f"load and save peak at {peak / 1e6:.0f} MB for {size / 1e6:.0f} MB of tensors"
    yield check(peak <= 1.1 * size + _BUDGET, f"{claim}, with a 32 MiB budget")


def one_small_tensor(bucket, url, expected):
    name = [name for name in sorted(expected) if len(expected[name][2]) < 4096][-1]
    with run_relay(bucket.endpoint) as relay:
        options = {"endpoint_url": relay.endpoint}
        tq.load(url, names=name, storage_options=options)
        count, nbytes = len(relay.requests), relay.body_bytes
        claim = f"{name} costs {count} requests and {nbytes / 2**20:.2f} MiB"
        yield check(count <= 4 and nbytes <= 3 << 20, claim)
        relay.reset()
        tq.load(url, names=name, storage_options=options)
        yield check(relay.body_bytes == 0, f"and {relay.body_bytes} body bytes the second time")


def through_every_format(url):
    with tempfile.TemporaryDirectory() as folder:
        bundle, archive, last = (f"{folder}/{n}" for n in ("bundle", "a.npz", "a.safetensors"))
        commands = [
            ["convert", url, bundle, "--format", "tensorflow"],
            ["convert", bundle, archive],
            ["convert", archive, last],
            ["diff", url, last],
        ]
        statuses = [CliRunner().invoke(_tensorquay, command).exit_code for command in commands]
    yield check(not any(statuses), "after TensorFlow, npz and safetensors, diff finds nothing")


def main(models):
    outcomes = []
    with run_s3_server() as server:
        for model in models:
            print(model)
            content = Path(hf_hub_download(model, "model.safetensors")).read_bytes()
            bucket = server.new_bucket()
            os.environ.update(bucket.environment)
            bucket.put("model.safetensors", content)
            url, expected = f"{bucket.url}/model.safetensors", as_the_library_reads(content)
            outcomes += round_trip(bucket, url, expected)
            outcomes += one_small_tensor(bucket, url, expected)
            outcomes += through_every_format(url)
    return 0 if outcomes and all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
