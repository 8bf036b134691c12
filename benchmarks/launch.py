"""Starts a contender's processes, asks them for turns, and leaves none behind."""

import contextlib
import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from benchmarks.member import JOB_FILE, SOCKET, Member
from rdma_transport.bench import BenchError

CHECKOUT = Path(__file__).resolve().parents[1]

Command = list[str]
# Turns the commands of the ranks into those that are run.
Launcher = Callable[[list[Command]], list[Command]]
# Measures one row once.
Turn = Callable[[str], float]

_PATIENCE = 300
_GRACE = 5
_LOG_LINES = 25
# They are free in the command's own namespace, and below those that the kernel picks.
_ports = itertools.count(10_000)


def prefixed(*prefix: str) -> Launcher:
    return lambda commands: [[*prefix, *command] for command in commands]


def environment() -> dict[str, str]:
    """For a process that must import what this one does."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(CHECKOUT), *sys.path])}


@dataclass(frozen=True)
class Job:
    """Each of `size` processes runs `work`, which sets up, calls `member.serve`, and closes."""

    work: Callable[[Member], object]
    size: int = 2
    variables: Mapping[str, str] = field(default_factory=dict)
    launcher: Launcher = list
    # It keeps a core busy while it is idle, so it is stopped between its turns.
    polls: bool = False

    @contextlib.contextmanager
    def start(self, seconds: float) -> Iterator[Turn]:
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rdma-bench-")))
            ports = tuple(itertools.islice(_ports, self.size))
            (folder / JOB_FILE).write_bytes(pickle.dumps((self.work, ports, seconds)))
            ranks = _Ranks(self, folder, stack)
            ranks.connect()
            yield ranks.turn
            ranks.end()


class _Ranks:
    def __init__(self, job: Job, folder: Path, stack: contextlib.ExitStack) -> None:
        self._job, self._folder, self._stack = job, folder, stack
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._failed = False

    def connect(self) -> None:
        enter, listeners, commands = self._stack.enter_context, [], []
        for rank in range(self._job.size):
            path = str(self._folder / f"{SOCKET}{rank}")
            listeners.append(enter(socket.create_server(path, family=socket.AF_UNIX)))
            commands.append(
                [sys.executable, "-m", "benchmarks.member", str(self._folder), str(rank)]
            )
        log = enter((self._folder / "log").open("ab"))
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        self._stack.callback(self._stop)
        for command in self._job.launcher(commands):
            variables = {**environment(), **self._job.variables}
            self._processes.append(subprocess.Popen(command, env=variables, **streams))
        for listener in listeners:
            self._await([listener])
            self._connections.append(enter(Connection(listener.accept()[0].detach())))
        self._collect()
        self._signal(signal.SIGSTOP)

    def turn(self, row: str) -> float:
        self._signal(signal.SIGCONT)
        self._tell(row)
        figures = self._collect()
        self._signal(signal.SIGSTOP)
        return float(max(it for it in figures if it is not None))

    def end(self) -> None:
        if self._failed:
            return
        self._signal(signal.SIGCONT)
        self._tell(None)
        self._collect()
        self._tell(None)
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in self._processes:
                process.wait(_GRACE)

    def _signal(self, number: int) -> None:
        for process in self._processes if self._job.polls else ():
            process.send_signal(number)

    def _tell(self, message: object) -> None:
        for rank, connection in enumerate(self._connections):
            try:
                connection.send(message)
            except ConnectionError:
                raise self._failure(f"rank {rank} has ended") from None

    def _collect(self) -> list[Any]:
        """Serves the ranks' `gather` calls until each has sent its figure."""
        while True:
            messages: dict[Connection, tuple[str, Any]] = {}
            while waiting := [it for it in self._connections if it not in messages]:
                for connection in self._await(waiting):
                    try:
                        messages[connection] = connection.recv()
                    except (EOFError, ConnectionError):
                        rank = self._connections.index(connection)
                        raise self._failure(f"rank {rank} has ended") from None
            kinds, values = zip(*map(messages.get, self._connections), strict=True)
            if "gather" not in kinds:
                return list(values)
            self._tell(list(values))

    def _await(self, sources: Sequence[Any]) -> list[Any]:
        deadline = time.monotonic() + _PATIENCE
        while not (ready := wait(sources, 1)):
            if any(process.poll() is not None for process in self._processes):
                raise self._failure("a process has ended")
            if time.monotonic() > deadline:
                raise self._failure(f"a rank has said nothing for {_PATIENCE} s")
        return ready

    def _failure(self, what: str) -> BenchError:
        """Ends the job at once, so that it does not disturb the others' turns."""
        self._failed = True
        self._stop()
        lines = (self._folder / "log").read_text(errors="replace").splitlines()
        return BenchError("\n    ".join([what, *lines[-_LOG_LINES:]]))

    def _stop(self) -> None:
        # Not SIGKILL at first, so that a launcher can end its own children.
        self._signal(signal.SIGCONT)
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            try:
                process.wait(_GRACE)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
