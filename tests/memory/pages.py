"""Puts other pages at an address that is in use."""

import ctypes
import mmap

MAP_FIXED = 0x10


def map_again(array):
    """One call unmaps and maps, so that no other thread can take the address between the two."""
    call = ctypes.CDLL(None).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    address = array.ctypes.data
    assert call(address, array.nbytes, access, flags | MAP_FIXED, -1, 0) == address
    assert not array.any()
