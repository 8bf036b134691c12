"""Makes what torch asks for under the name "rdma": a whole process group, or half of a pair."""

import contextlib
import sys
import traceback
from typing import Any

import torch
import torch.distributed as dist

import rdma_transport as rt
from rdma_transport.torch._backend import Backend, can_be_half
from rdma_transport.torch._communicator import Communicator, Membership
from rdma_transport.torch._links import Links
from rdma_transport.torch._process_group import ProcessGroup
from rdma_transport.torch._work import for_torch


def _backends_asked_for() -> dict[str, str]:
    """By device type. torch passes this to no backend, so it is read from the calling frame."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_new_process_group_helper":
            for value in frame.f_locals.values():
                if isinstance(value, dist.BackendConfig):
                    return dict(value.get_device_backend_map())
    return {}


def _links_of_default_group() -> Links | None:
    world = dist.group.WORLD
    for device in world._device_types if world else ():
        if isinstance(backend := world._get_backend(device), Communicator):
            return backend._links
    return None


def _wait_for_other_ranks(options: Any) -> None:
    """An error destroys the Gloo half, to which they may still be connecting."""
    keys = [f"refused/{rank}" for rank in range(options.group_size)]
    # The store goes with the first process that exits.
    with contextlib.suppress(RuntimeError):
        options.store.set(keys[options.group_rank], "")
        options.store.wait(keys, options.timeout)


def create(options: Any) -> Communicator:
    asked = _backends_asked_for()
    paired = any(name != "rdma" for name in asked.values())
    if paired and not can_be_half():
        # torch makes the halves in this order.
        if next(iter(asked.values())) == "gloo":
            _wait_for_other_ranks(options)
        pair = ",".join(f"{device}:{name}" for device, name in asked.items())
        raise rt.ConfigError(
            f'"{pair}" needs torch 2.14 or later, and this is {torch.__version__}, where a backend '
            'written in Python replaces the other one. Use "rdma" alone, and give the other '
            "backend a group of its own with new_group."
        )

    rank, size, timeout = options.group_rank, options.group_size, options.timeout.total_seconds()
    ranks = list(options.global_ranks_in_group)
    links = _links_of_default_group() if ranks else None
    owns_links = links is None
    if links is None:
        try:
            links, ranks = Links(options.store, rank, size, timeout), list(range(size))
        except rt.TransportError as error:
            raise for_torch(error) from error
    membership = Membership(links, ranks, options.group_id, timeout, owns_links)
    return Backend(membership) if paired else ProcessGroup(membership, options.store)
