"""What the tests do on a GPU, the same on a real one and on the double."""

import contextlib
import os
from types import SimpleNamespace

import cupy
import pytest

REAL = os.environ["CUDA_SUITE"] == "gpu"
MIB = 1 << 20
# More chunks than one transfer has under way at once, and a part of one.
LARGE = 9 * MIB + 12345
KERNEL_TIME = 0.25

only_on_double = pytest.mark.skipif(REAL, reason="it steers the double")
if not REAL:
    import double

    state = double.state

_KERNELS = """
extern "C" __global__ void work(unsigned long long nanoseconds, int faults) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    } while (now - start < nanoseconds);
    if (faults) *(volatile int *)8 = 0;
}
"""


def slow_kernel(seconds=KERNEL_TIME, faults=False):
    if REAL:
        arguments = (cupy.uint64(seconds * 1e9), cupy.int32(faults))
        cupy.RawKernel(_KERNELS, "work")((1,), (1,), arguments)
    else:
        double.launch(cupy.cuda.get_current_stream().ptr, seconds, None, None, 0, faults)


@contextlib.contextmanager
def busy_stream():
    """A stream whose kernel outlasts the block. Only the double's can then be cut short."""
    stream = side_stream()
    with stream:
        slow_kernel(3 if REAL else 30)
    try:
        yield stream
    finally:
        if not REAL:
            state.kernels_end = True
        stream.synchronize()
        if not REAL:
            state.kernels_end = False


def side_stream():
    return cupy.cuda.Stream(non_blocking=True)


def put(host, managed=False):
    """A copy on the GPU that is complete."""
    if managed and REAL:
        with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
            array = cupy.asarray(host)
    else:
        array = cupy.asarray(host, double.MANAGED) if managed else cupy.asarray(host)
    cupy.cuda.get_current_stream().synchronize()
    return array


def foreign(array, **changes):
    """Another library's array, which has only the interface."""
    interface = {**array.__cuda_array_interface__, **changes}
    return SimpleNamespace(owner=array, __cuda_array_interface__=interface)


def free_unused():
    if REAL:
        cupy.get_default_memory_pool().free_all_blocks()


def traffic(endpoint):
    [peer] = endpoint.stats()["peers"].values()
    return peer["gpu"]
