"""Sends one tensor through a device, between two endpoints of this process."""

import contextlib
import socket
from collections.abc import Callable

import numpy as np

import rdma_transport as rt
from rdma_transport.doctor._finding import Finding, warnings_as

_BYTES = 256 << 10
_SECONDS = 30


def _loopback_cluster() -> dict[str, list[str]]:
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        return {"trial": [f"127.0.0.1:{it.getsockname()[1]}" for it in (one, two)]}


def _send_through_the_device(transport: str) -> bool:
    """Whether the tensor came whole."""
    tensor = np.random.default_rng(0).integers(0, 256, _BYTES, np.uint8)
    cluster = _loopback_cluster()
    with contextlib.ExitStack() as endpoints:
        ends = []
        for rank in range(2):
            ends.append(rt.Endpoint(cluster, rank=rank, transport=transport, timeout=_SECONDS))
            endpoints.callback(ends[-1].close, 0)
        return np.array_equal(
            rt.wait_all([ends[0].isend("w", tensor), ends[1].irecv("w")])[1], tensor
        )


def check(transport: str, fix_for: Callable[[str], str]) -> Finding:
    """A port can be active and yet refuse queue pairs, registrations or packets."""
    try:
        with warnings_as("trial", "note"):
            whole = _send_through_the_device(transport)
    except (rt.TransportError, OSError) as error:
        return Finding("trial", "problem", str(error), fix_for(str(error)))
    if not whole:
        return Finding("trial", "problem", "a tensor came changed", "test the card and the memory")
    return Finding("trial", "ok", "a tensor went through the device and came whole")
