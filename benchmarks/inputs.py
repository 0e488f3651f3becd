"""The files and servers that the cases need, each made when it is first asked for."""

import os
import shutil
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import tensorquay as tq
from benchmarks.remote import BUCKET, remote_storage

_RAM_DISK = "/dev/shm"


class Inputs:
    def __init__(self, folder: Path, model: str, cleanup: ExitStack):
        self.folder, self.model, self._cleanup = folder, model, cleanup
        self._remotes = []
        for name in ("weights", "small_tensors", "tensorflow", "remote", "uploaded"):
            setattr(self, name, cache(getattr(self, name)))

    def path(self, name):
        return str(self.folder / name)

    def _saved(self, name, state, **options):
        tq.save(self.path(name), state, **options)
        return self.path(name)

    def weights(self, times=1):
        """The model, written by us so that it has checksums; `times` over under other names."""
        from huggingface_hub import hf_hub_download

        with tq.open_checkpoint(hf_hub_download(self.model, "model.safetensors")) as checkpoint:
            path = self.path(f"weights-{times}.safetensors")
            with tq.CheckpointWriter(path) as writer:
                for copy in range(times):
                    for name, array in checkpoint.iter_tensors():
                        writer.add(f"{copy}.{name}" if copy else name, array)
        return path

    def small_tensors(self, count):
        values = np.random.default_rng(0).random((count, 1024), dtype="float32")
        state = {f"layers.{n}.weight": row for n, row in enumerate(values)}
        return self._saved(f"small-{count}.safetensors", state)

    def tensorflow(self):
        return self._saved("bundle", tq.load(self.weights()), format="tensorflow")

    def remote(self, tls):
        """In memory if there is room, so that the link and not a disk sets the pace."""
        has_room = os.path.isdir(_RAM_DISK) and shutil.disk_usage(_RAM_DISK).free > 8 << 30
        folder = TemporaryDirectory(prefix="minio-", dir=_RAM_DISK if has_room else self.folder)
        storage = remote_storage(Path(self._cleanup.enter_context(folder)), tls=tls)
        self._remotes.append(self._cleanup.enter_context(storage))
        return self._remotes[-1]

    def drop_outputs(self):
        """Frees what the last contender wrote or deleted, so that the next does not pay for it."""
        Path(self.path("output.safetensors")).unlink(missing_ok=True)
        for remote in self._remotes:
            remote.empty_trash()
        os.sync()

    def uploaded(self, path, tls):
        self.remote(tls).client.upload_file(path, BUCKET, Path(path).name)
        return f"s3://{BUCKET}/{Path(path).name}"
