"""Makes the kernel refuse cross-process reads and writes, as many containers do."""

import ctypes
import errno
import os
import platform
import struct
from collections.abc import Callable

from rdma_transport.bench._contender import Contender, Place
from rdma_transport.bench._errors import BenchError

# The numbers of seccomp, process_vm_readv and process_vm_writev.
_CALLS = {"x86_64": (317, 310, 311), "aarch64": (277, 270, 271)}

_LOAD_WORD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000
_PR_SET_NO_NEW_PRIVS = 38
_SET_FILTER, _ON_ALL_THREADS = 1, 1


def refuse_cross_process_copies() -> None:
    """For this process and its children, for good."""
    seccomp, read, write = _CALLS[platform.machine()]
    instructions = [
        (_LOAD_WORD, 0, 0, 0),
        (_JUMP_IF_EQUAL, 2, 0, read),
        (_JUMP_IF_EQUAL, 1, 0, write),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _FAIL_WITH | errno.EPERM),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *it) for it in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(*map(ctypes.c_ulong, (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
    if libc.syscall(*map(ctypes.c_long, (seccomp, _SET_FILTER, _ON_ALL_THREADS)), program):
        raise BenchError(f"seccomp refused the filter: {os.strerror(ctypes.get_errno())}")
    # With no filter, a copy of nothing succeeds.
    if libc.process_vm_readv(*map(ctypes.c_long, (os.getpid(), 0, 0, 0, 0, 0))) != -1:
        raise BenchError("the filter does not stop process_vm_readv")


def connect_refused(connect: Callable[[Place], Contender], place: Place) -> Contender:
    refuse_cross_process_copies()
    return connect(place)
