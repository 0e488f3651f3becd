"""What a torch device needs around a copy: waiting, taking turns, pinned memory, typed errors."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch

from tensorquay._fork import after_fork
from tensorquay.plugin_api._errors import ResourceExhaustedError

_PORTABLE = 1  # With this flag of cudaHostRegister, the memory is pinned for every GPU.


class DeviceMemoryError(ResourceExhaustedError, torch.OutOfMemoryError):  # type: ignore[misc]
    """It keeps torch's class and message, since programs look for those to retry with less."""


def wait_for(device: Any) -> None:
    """Workers copy on the default stream, and the caller may be using others."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def pin(device: Any, address: int, nbytes: int) -> Callable[[], None] | None:
    """Registers our memory. torch's own pinned memory is rounded up, and never given back."""

    def call(function: str, *arguments: int) -> bool:
        # A worker's current device is GPU 0, where the call would start a context.
        with suppress(RuntimeError, ValueError), torch.cuda.device(device):
            if not int(getattr(torch.cuda.cudart(), function)(address, *arguments)):
                return True
            # CUDA keeps the error for this thread's next kernel, which must not be the user's.
            torch.ones(1, device=device)
        return False

    def unpin() -> None:
        call("cudaHostUnregister")

    return unpin if call("cudaHostRegister", nbytes, _PORTABLE) else None


class _Using:
    """Wraps each use of a device. Only CUDA takes several threads at once: MPS would crash."""

    def __init__(self) -> None:
        self._renew()
        after_fork(self, _Using._renew)

    def _renew(self) -> None:
        self._lock = threading.RLock()

    @contextmanager
    def __call__(self, device: Any) -> Iterator[None]:
        try:
            with nullcontext() if device.type in ("cpu", "cuda") else self._lock:
                yield
        except RuntimeError as cause:  # MPS and CUDA's driver do not use torch's class.
            if isinstance(cause, torch.OutOfMemoryError) or "out of memory" in str(cause):
                raise DeviceMemoryError(str(cause), payload={"device": str(device)}) from cause
            raise


using = _Using()
