"""The memory that moving one large tensor takes, beyond the tensor itself."""

import functools
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from harness.group import run_group
from rdma_transport.bench import _payloads
from rdma_transport.bench._contender import LOOPBACK
from rdma_transport.bench._errors import BenchError
from rdma_transport.bench._ours import open_endpoint
from rdma_transport.bench._pair import free_ports


def _kibibytes(file: str, field: str) -> int:
    [number] = re.findall(rf"^{field}:\s*(\d+) kB", Path(file).read_text(), re.MULTILINE)
    return int(number)


def watch_peak() -> Callable[[], int]:
    """Returns a function that says how many bytes resident memory has risen since, at most."""
    # This makes the kernel forget the peak so far.
    Path("/proc/self/clear_refs").write_text("5")
    before = _kibibytes("/proc/self/status", "VmRSS")
    return lambda: 1024 * (_kibibytes("/proc/self/status", "VmHWM") - before)


def _member(link: str, addresses: list[str], size: int, rank: int) -> int:
    tensor = np.empty(size, np.uint8)
    _payloads.fill([tensor], rank)
    rise = watch_peak()
    with open_endpoint(addresses, rank, link) as endpoint:
        (endpoint.irecv("x", 0, out=tensor) if rank else endpoint.isend("x", tensor)).wait()
    peak = rise()
    if damage := _payloads.find_damage([tensor], 0):
        raise BenchError(f"rank {rank} has wrong data from {damage} on")
    return peak


def measure(link: str, size: int) -> list[int]:
    """How far the sender's and the receiver's resident memory rose, endpoints included."""
    if 2.2 * size > 1024 * _kibibytes("/proc/meminfo", "MemAvailable"):
        raise BenchError("there is no room for two such tensors; give a smaller --size")
    addresses = [f"{LOOPBACK}:{port}" for port in free_ports(2)]
    return run_group(functools.partial(_member, link, addresses, size), 2)
