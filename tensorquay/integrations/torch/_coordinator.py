"""A coordinator on the key-value store of a process group."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

from tensorquay.plugin_api._errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    missing_extra,
)
from tensorquay.tensor_io._ranks.coordinator import Coordinator
from tensorquay.tensor_io._ranks.key_value import KeyValueCoordinator, timeout_seconds

try:
    import torch.distributed as dist
except ModuleNotFoundError as cause:
    raise missing_extra("tensorquay.integrations.torch", "torch", "torch") from cause


def coordinator(group: Any = None, *, timeout: float | str | timedelta = "10m") -> Coordinator:
    """Joins the ranks of a process group, the default one by default. Every rank must call it.

    It uses the group's store and no collectives, so a background save cannot disturb training.

    Args:
        timeout: How long a rank waits while no other shows a sign of life.
    """
    seconds = timeout_seconds(timeout)
    if not dist.is_available() or not dist.is_initialized():
        raise FailedPreconditionError(
            "there is no process group: call torch.distributed.init_process_group first. "
            "A single process needs no coordinator"
        )
    group = dist.group.WORLD if group is None else group
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise InvalidArgumentError("this rank is not in the group; only its members may call this")
    if not isinstance(group, dist.ProcessGroup):
        raise InvalidArgumentError(
            f"group must be a ProcessGroup, such as mesh.get_group(), not {type(group).__name__}"
        )
    if hasattr(group, "get_group_store"):
        store = group.get_group_store()
    else:  # Before torch 2.9 this is the only way to a group's store.
        store = dist.distributed_c10d._get_process_group_store(group)
    # A connection of our own never queues behind a blocking call of torch's. Older torch, and some
    # kinds of store, cannot make one, and then the connection is shared.
    with suppress(AttributeError, RuntimeError):
        store = store.clone()
    return KeyValueCoordinator(store, dist.get_rank(group), dist.get_world_size(group), seconds)
