"""Runs one contender once, in this fresh process, and prints what it measured as JSON."""

import importlib
import json
import mmap
import os
import re
import sys
import time
import zlib
from pathlib import Path


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def stolen_seconds():
    """How long a virtual machine's host has kept its processors from running."""
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


def fingerprint(result):
    """Equal for equal names, shapes and bytes, whichever library holds them."""
    if not isinstance(result, dict):
        return zlib.crc32(result)
    total = 0
    for name, tensor in sorted(result.items()):
        total = zlib.crc32(f"{name}{tuple(tensor.shape)}".encode(), total)
        flat = tensor.reshape(-1)
        is_torch = hasattr(flat, "numpy")  # NumPy cannot take torch's bfloat16.
        data = flat.view(sys.modules["torch"].uint8).numpy() if is_torch else flat.view("uint8")
        total = zlib.crc32(data, total)
    return total


def reclaim_from_host(nbytes):
    """A virtual machine may hand its free memory back to the host, and get it again slowly.

    Whoever ran next would pay for that, by the luck of how long the memory had been free.
    """
    with mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY) as scratch:
        scratch.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(0, nbytes, mmap.PAGESIZE):
            scratch[offset] = 1


def main(name, arguments, touched_bytes):
    module, _, function = name.rpartition(".")
    contenders = importlib.import_module(f"benchmarks.{module or 'contenders'}")
    work = getattr(contenders, function)(**json.loads(arguments))
    if int(touched_bytes):
        reclaim_from_host(int(touched_bytes))
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak of the set-up.
    before, cpu, started = memory("VmRSS"), time.process_time(), time.perf_counter()
    stolen = stolen_seconds()
    result = work.run()
    seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
    peak = memory("VmHWM") - before
    stolen = stolen_seconds() - stolen
    measured = {
        "wall": seconds,
        "stolen": stolen,
        "seconds": work.seconds(seconds, result) / work.repeats,
        "cpu": cpu,
        "memory": peak,
    }
    if work.requests:
        measured["requests"] = work.requests()
    elif "tensorquay" in sys.modules and name != "import_modules":
        measured["requests"] = sys.modules["tensorquay"].stats().requests
    print(json.dumps({**measured, "fingerprint": fingerprint(work.outcome(result))}))


if __name__ == "__main__":
    main(*sys.argv[1:])
