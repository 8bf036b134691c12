"""Sizes on each side of the eager limits, and ways to see how far a transfer has got."""

import ctypes
import os

import pytest

from rdma_transport import _core
from support.patience import eventually

SMALL = 100
LARGE = 200_000

both_sizes = pytest.mark.parametrize("size", [SMALL, LARGE], ids=["small", "large"])
without_verbs = pytest.mark.parametrize("link", ["shm", "tcp"])


def received(endpoint, *messages):
    """How many of these messages it has had from all its peers."""
    peers = endpoint.stats()["peers"].values()
    return sum(peer["received"][message] for peer in peers for message in messages)


def pending(endpoint):
    return [(entry["op"], entry["key"]) for entry in endpoint.stats()["pending"]]


def flush(sender, receiver):
    """Returns when the receiver has seen every header that was sent before."""
    sender.send("flush", 0, receiver.name)
    receiver.recv("flush", sender.name)


def offer(sender, receiver, key, out, **options):
    """Starts a receive, and returns it when its request is waiting at the sender."""
    before = received(sender, "TENSOR_REQUEST")
    transfer = receiver.irecv(key, sender.name, out=out, **options)
    eventually(lambda: received(sender, "TENSOR_REQUEST") > before)
    return transfer


def assert_idle(*endpoints):
    for endpoint in endpoints:
        eventually(lambda endpoint=endpoint: not pending(endpoint))
        assert endpoint.stats()["buffered_bytes"] == 0


def reads_are_refused():
    return ctypes.CDLL(None).process_vm_readv(os.getpid(), None, 0, None, 0, 0) != 0


def lacks_locked_memory(link):
    """Under a low 'ulimit -l', what cannot be registered is rightly staged."""
    return link == "verbs" and _core.lockable_bytes() < 64 << 20
