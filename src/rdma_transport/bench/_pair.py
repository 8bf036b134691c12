"""Runs a job in two fresh processes on this host, and leaves neither behind."""

import contextlib
import json
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rdma_transport.bench._contender import LOOPBACK
from rdma_transport.bench._errors import BenchError, UnavailableError
from rdma_transport.bench._job import EVENT_PIPE, JOB_FILE, Job
from rdma_transport.bench._results import Result

Process = subprocess.Popen[bytes]

_TICK = 0.05
# Some libraries would wait for a frozen partner forever.
_LONGEST_SILENCE = 600


def free_ports(count: int) -> tuple[int, ...]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return tuple(listener.getsockname()[1] for listener in sockets)


def run_pair(job: Job, on_result: Callable[[Result | None], object]) -> None:
    """Calls `on_result` for each workload."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rdma-bench-")))
        (folder / JOB_FILE).write_bytes(pickle.dumps((job, free_ports(2))))
        os.mkfifo(folder / EVENT_PIPE)
        # Open for writing too, or it would read as ended until a worker had opened it.
        events = os.open(folder / EVENT_PIPE, os.O_RDWR | os.O_NONBLOCK)
        stack.callback(os.close, events)

        worker = [sys.executable, "-P", "-m", f"{__package__}._worker", str(folder)]
        processes: list[Process] = []
        stack.callback(_stop, processes)
        for rank in "01":
            processes.append(_start([*worker, rank]))
        _follow(events, processes, on_result)


def _start(command: list[str]) -> Process:
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        # They must import what this process does.
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        # Ctrl-C then reaches only this process, which speaks for all three.
        process_group=0,
    )


def _stop(processes: list[Process]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.wait()


def _follow(
    events: int, processes: list[Process], on_result: Callable[[Result | None], object]
) -> None:
    heard = time.monotonic()
    while True:
        select.select([events], [], [], _TICK)
        # Before reading, so that the last words of one that has ended are not missed.
        statuses = [process.poll() for process in processes]
        for event in map(json.loads, _read_lines(events)):
            heard = time.monotonic()
            if "failure" in event:
                _report_death(processes)
                raise (UnavailableError if event["unavailable"] else BenchError)(event["failure"])
            on_result(event["result"] and Result(**event["result"]))
        if any(statuses):
            _report_death(processes)
            raise BenchError(f"a worker exited with status {next(filter(None, statuses))}")
        if None not in statuses:
            return
        if time.monotonic() - heard > _LONGEST_SILENCE:
            raise BenchError(f"the workers have finished nothing in {_LONGEST_SILENCE} s")


def _read_lines(events: int) -> Iterator[bytes]:
    data = b""
    with contextlib.suppress(BlockingIOError):
        while True:
            data += os.read(events, select.PIPE_BUF)
    yield from data.splitlines()


def _report_death(processes: list[Process]) -> None:
    """A death is the cause of whatever the survivor complains of."""
    for process in processes:
        if (status := process.poll()) and status < 0:
            raise BenchError(f"a worker (process {process.pid}) died: {signal.strsignal(-status)}")
