"""Clusters on loopback, and tensors to send through them."""

import contextlib
import os
import socket
import tempfile
from typing import NamedTuple

import numpy as np

import rdma_transport as rt

# Its length counts the ports that this user's tests have been given, in any process.
_PORT_COUNTER = f"{tempfile.gettempdir()}/rdma_transport-test-ports-{os.getuid()}"


class Pair(NamedTuple):
    a: rt.Endpoint
    b: rt.Endpoint
    link: str


def _next_port():
    """Suites that run side by side never get the same one. The prime keeps neighbours apart."""
    with open(_PORT_COUNTER, "ab", buffering=0) as counter:
        counter.write(b".")
        return 10000 + (os.fstat(counter.fileno()).st_ino + counter.tell()) * 7919 % 22000


def free_ports(count):
    """From below the range in which outgoing connections take theirs."""
    ports = set()
    for _ in range(100 * count):
        port = _next_port()
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.add(port)
        if len(ports) == count:
            return sorted(ports)
    raise AssertionError("no free ports")


def loopback_cluster(size=2):
    return {"worker": [f"127.0.0.1:{port}" for port in free_ports(size)]}


def pattern(size, seed=0):
    """Bytes that differ by seed, and in which a misplaced chunk shows."""
    words = np.arange(seed << 40, (seed << 40) + -(-size // 8), dtype=np.uint64)
    words += np.uint64(1)
    words *= np.uint64(0x9E3779B97F4A7C15)
    words += np.uint64(seed)
    return words.view(np.uint8)[:size]


def assert_same(got, expected):
    """The same dtype, shape and bits."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    same = got.tobytes() == expected.tobytes()
    assert same, "the bytes differ"
