"""Measures a path's rate, from the leader to the follower, in registered memory."""

import collections
import time
from typing import Any

import rdma_transport as rt
from rdma_transport.doctor._verify.buffers import Shape, pattern
from rdma_transport.doctor._verify.children import Parent
from rdma_transport.doctor._verify.link import Control, Link

_SECONDS = 0.15
_IN_FLIGHT = 4
_SMALLEST = 512 << 10
_LARGEST = 8 << 20


def _time_stream(link: Link, control: Control, size: int, count: int) -> float:
    """The leader's seconds for `count` tensors."""
    shape, leads = Shape(size), control.job["leads"]
    content = pattern(shape, count)
    kind = "rt.empty" if link.gpu is None else "registered"
    buffers = [link.buffer(shape, kind).fill(content if leads else None) for _ in range(_IN_FLIGHT)]
    before = link.gpu_bytes()
    # The first pass pays for registering.
    for length in (_IN_FLIGHT, count):
        started = time.perf_counter()
        pending: collections.deque[rt.Transfer] = collections.deque()
        for index in range(length):
            if len(pending) == _IN_FLIGHT:
                pending.popleft().wait()
            pending.append((link.send if leads else link.receive)(buffers[index % _IN_FLIGHT]))
        rt.wait_all(list(pending))
        control.swap()
    seconds = time.perf_counter() - started
    for buffer in buffers:
        buffer.check(content, "wrong bytes arrived")
    link.prove_gpu_path(before + (_IN_FLIGHT + count) * size)
    return control.agree(seconds)


def measure(control: Control, parent: Parent) -> dict[str, Any]:
    parent.begin("measuring the rate")
    link = Link(control)
    size, count = _SMALLEST, _IN_FLIGHT
    # Each round sizes the next, until one is long enough.
    for _ in range(3):
        seconds = _time_stream(link, control, size, count)
        rate = size * count / seconds
        if seconds > _SECONDS / 2:
            break
        size = min(max(int(rate * _SECONDS / 16) >> 12 << 12, _SMALLEST), _LARGEST)
        count = max(int(rate * _SECONDS / size), _IN_FLIGHT)
    devices = link.prove_route()
    link.close()
    return {"bytes_per_second": rate, "devices": devices}
