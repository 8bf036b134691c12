"""What this process holds of the system's."""

import contextlib
import ctypes
import gc
import os
import resource
from pathlib import Path

from rdma_transport import _core

_CAP_IPC_LOCK = 14


def _status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(line.split()[1] for line in lines if line.startswith(f"{field}:"))


def memory(*fields):
    """In bytes, without what the allocators merely keep."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * sum(int(_status(field)) for field in fields)


def lockable_bytes():
    """None if there is no limit."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    exempt = int(_status("CapEff"), 16) >> _CAP_IPC_LOCK & 1
    return None if exempt or limit == resource.RLIM_INFINITY else limit


def descriptors():
    """What each leads to, without the numbers that tell one socket from another."""
    targets = []
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(f"/proc/self/fd/{number}").rstrip("[0123456789]"))
    return sorted(targets)


def holdings():
    gc.collect()
    mappings = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    return {
        "descriptors": descriptors(),
        "threads": len(os.listdir("/proc/self/task")),
        "shared mappings": sorted(" ".join(it[5:]) for it in mappings if it[1].endswith("s")),
        "registrations": _core.count_mrs(),
        "pinned bytes": 1024 * int(_status("VmPin")),
    }
