"""Runs one job for each line of its input, in processes forked after the slow imports."""

import gc
import importlib
import json
import os
import pickle
import signal
import socket
import sys
import traceback
from pathlib import Path

MOST_SECONDS = 200


def run_rank(job, function, rank, port):
    """Each rank has a disk of its own: its working folder, its cache and its temporary files."""
    disk = Path(job["folder"], f"disk-{rank}")
    disk.mkdir()
    os.chdir(disk)
    os.environ.clear()
    os.environ.update(job["environment"], XDG_CACHE_HOME=f"{disk}/cache", TMPDIR=str(disk))
    sys.modules["tempfile"].tempdir = None
    if job["ranks"] > 1:
        size = str(job["ranks"])
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_PORT=str(port))
        os.environ.update(WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, MASTER_ADDR="127.0.0.1")
    log = os.open(Path(job["folder"], "log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    signal.alarm(MOST_SECONDS)
    try:
        Path(job["folder"], str(rank)).write_bytes(pickle.dumps(function(**job["arguments"])))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main():
    importlib.import_module("torch").set_num_threads(1)
    for name in ("botocore.session", "tensorquay.tensor_io._run.manager", "torch._dynamo"):
        importlib.import_module(name)
    for line in sys.stdin:
        # A bound port is handed to nobody else, and rank 0 can still listen on it.
        reserved = socket.socket()
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        job, port, ranks = json.loads(line), reserved.getsockname()[1], []
        module = importlib.import_module(f"{__package__}.{job['module']}")
        gc.freeze()  # Both trainers collect, which would walk and copy all that is imported.
        for rank in range(job["ranks"]):
            if (pid := os.fork()) == 0:
                run_rank(job, getattr(module, job["function"]), rank, port)
            ranks.append(pid)
        print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(it, 0)[1]) for it in ranks]))
        sys.stdout.flush()
        reserved.close()


if __name__ == "__main__":
    main()
