"""Runs one job of JAX processes for each line of its input, by forking them.

They then need not import JAX and Flax, which takes seconds.
"""

import importlib
import json
import os
import pickle
import signal
import socket
import sys
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

import jax
from jax._src.lib import xla_client


def keep_to_loopback(size):
    """By itself gloo would listen on the address of the host's name."""
    if size > 1:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
    make = xla_client._xla.make_gloo_tcp_collectives
    xla_client._xla.make_gloo_tcp_collectives = partial(make, hostname="127.0.0.1")


def run_process(job, rank, address):
    """Leaves what the function returned in a file named after the rank."""
    os.environ.clear()
    os.environ.update(job["environment"], TEST_ADDRESS=address, TEST_RANK=str(rank))
    log = os.open(Path(job["folder"], "log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    signal.alarm(job["seconds"])
    try:
        keep_to_loopback(job["size"])
        if job["joined"]:  # With all four of its first arguments, JAX looks for no cluster.
            jax.distributed.initialize(
                address, job["size"], rank, [0], coordinator_bind_address=address
            )
        function = getattr(importlib.import_module(job["module"]), job["function"])
        result = function(*job["arguments"])
        Path(job["folder"], str(rank)).write_bytes(pickle.dumps(result))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    sys.exit()  # As a script does, it waits for its saves and then leaves the job.


def reserve_port():
    """JAX's service can still listen on it, and the system gives it to nobody else meanwhile."""
    holder = socket.socket()
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        holder.setsockopt(socket.SOL_SOCKET, option, True)
    holder.bind(("127.0.0.1", 0))
    return holder


def run_job(job, port):
    """Like a scheduler, kills all processes once one has failed. Gives their statuses."""
    address, ranks = f"127.0.0.1:{port}", {}
    for rank in range(job["size"]):
        if (process := os.fork()) == 0:
            run_process(job, rank, address)
        ranks[process] = rank
    codes = [0] * job["size"]
    while ranks:
        process, status = os.wait()
        codes[ranks.pop(process)] = os.waitstatus_to_exitcode(status)
        for process in ranks if any(codes) else ():
            os.kill(process, signal.SIGKILL)
    return codes


def main():
    for name in ("botocore.session", "tensorquay.integrations.jax", "pytest", *sys.argv[1:]):
        with suppress(ModuleNotFoundError):
            importlib.import_module(name)
    for line in sys.stdin:
        with reserve_port() as holder:
            print(run_job(json.loads(line), holder.getsockname()[1]), flush=True)


if __name__ == "__main__":
    main()
