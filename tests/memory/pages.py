"""Counts this process's pages, and puts others at an address that is in use."""

import contextlib
import ctypes
import mmap
from pathlib import Path

MAP_FIXED = 0x10


def status_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def heap_bytes():
    """The memory in the file behind `rt.empty`, mapped or not."""
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if "rdma_transport.heap" in str(link.readlink()):
                return link.stat().st_blocks * 512
    raise AssertionError("there is no heap")


def map_again(array):
    """One call unmaps and maps, so that no other thread can take the address between the two."""
    call = ctypes.CDLL(None).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    address = array.ctypes.data
    assert call(address, array.nbytes, access, flags | MAP_FIXED, -1, 0) == address
    assert not array.any()
