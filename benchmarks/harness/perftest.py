"""perftest's ib_write_bw as an entry, between two processes on this host."""

import contextlib
import re
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from rdma_transport._cluster import rdma
from rdma_transport._settings import read_settings
from rdma_transport.bench._contender import LOOPBACK
from rdma_transport.bench._errors import BenchError
from rdma_transport.bench._pair import free_ports
from rdma_transport.bench._results import Result
from rdma_transport.bench._workloads import Workload

_PATIENCE = 300
_FEWEST_WRITES = 5
# Bytes, iterations, peak and average bandwidth, and millions of messages a second.
_FIGURES = re.compile(r"^\s*\d+\s+\d+\s+[\d.]+\s+([\d.]+)\s+[\d.]+\s*$", re.MULTILINE)


def _await_listener(server: subprocess.Popen[str], port: int) -> None:
    """Without calling it, since it takes the first caller for its client."""
    deadline = time.monotonic() + _PATIENCE
    listening = re.compile(rf":{port:04X} 0+:0000 0A")
    while not any(listening.search(table.read_text()) for table in Path("/proc/net").glob("tcp*")):
        if server.poll() is not None or time.monotonic() > deadline:
            raise BenchError("ib_write_bw did not start to listen")
        time.sleep(0.1)


def _bytes_per_second(size: int, writes: int, depth: int) -> float:
    route = min(rdma.usable_ports(read_settings({})), key=lambda port: port.grade)
    [port] = free_ports(1)
    command = [
        *("ib_write_bw", "--CPU-freq", "--noPeak", f"--port={port}"),
        *(f"--ib-dev={route.device}", f"--ib-port={route.port}", f"--gid-index={route.gid_index}"),
        *(f"--size={size}", f"--iters={writes}", f"--tx-depth={min(depth, writes)}"),
    ]
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(
            subprocess.Popen(command, stdout=subprocess.DEVNULL, text=True)
        )
        stack.callback(server.kill)
        _await_listener(server, port)
        client = subprocess.run(
            [*command, LOOPBACK], capture_output=True, text=True, timeout=_PATIENCE
        )
    if client.returncode or not (figures := _FIGURES.search(client.stdout)):
        raise BenchError(f"ib_write_bw failed:\n{client.stdout}{client.stderr}")
    # Its "MB" is 2**20 bytes.
    return float(figures[1]) * 2**20


class WriteBandwidth:
    """It takes its best of several queue depths. It writes one buffer and checks nothing."""

    def __init__(self, depths: Sequence[int]) -> None:
        self._depths = depths
        self._rate = 0.0

    def __call__(self, workloads: Sequence[Workload], seconds: float) -> list[Result]:
        return [self._measure(workload, seconds) for workload in workloads]

    def _measure(self, workload: Workload, seconds: float) -> Result:
        size = workload.size // len(workload.shapes)
        self._rate = self._rate or _bytes_per_second(size, _FEWEST_WRITES, 1)
        writes = max(_FEWEST_WRITES, round(seconds * self._rate / size))
        self._rate = max(_bytes_per_second(size, writes, depth) for depth in self._depths)
        return Result.of(workload, [workload.size / self._rate], {})
