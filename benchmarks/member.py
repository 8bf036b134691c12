"""One process of a job, and its connection to the command. launch.py is the other end."""

import ctypes
import os
import pickle
import signal
import statistics
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Client, Connection
from pathlib import Path
from time import perf_counter
from typing import Any

JOB_FILE, SOCKET = "job", "socket"

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Member:
    rank: int
    # A free port for each rank, and a folder that they share.
    ports: tuple[int, ...]
    folder: Path
    # About how long a turn should last.
    seconds: float
    connection: Connection

    @property
    def addresses(self) -> list[str]:
        return [f"127.0.0.1:{port}" for port in self.ports]

    def gather(self, value: object = None) -> list[Any]:
        """Returns every rank's value. It is also a barrier, at which nobody polls."""
        self.connection.send(("gather", value))
        return self.connection.recv()

    def serve(self, turn: Callable[[str], float | None] = lambda row: None) -> None:
        """Measures each row that the command asks for. The greatest figure of any rank counts."""
        self.connection.send(("figure", None))
        while row := self.connection.recv():
            self.connection.send(("figure", turn(row)))

    def time(self, call: Callable[[], object]) -> float:
        """Seconds for a call that every rank makes: the median of batches that fill the turn."""
        times: list[float] = []
        count, spent = 1, 0.0
        while spent < self.seconds or len(times) < 2:
            # The ranks leave `gather` at different times, and this call lines them up.
            call()
            started = perf_counter()
            for _ in range(count):
                call()
            taken = max(self.gather(perf_counter() - started))
            times.append(taken / count)
            spent += taken
            count = max(1, min(8 * count, int(self.seconds / 4 / times[-1])))
        # The first batch is one cold call.
        return statistics.median(times[1:])


def main(folder: Path, rank: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    connection = Client(str(folder / f"{SOCKET}{rank}"))
    try:
        work, ports, seconds = pickle.loads((folder / JOB_FILE).read_bytes())
        work(Member(rank, ports, folder, seconds, connection))
    except Exception:
        traceback.print_exc()
        # A library's own clean-up may wait for the other ranks.
        os._exit(1)
    connection.send(("figure", None))
    # Whatever a library does at exit, its peers have finished by then.
    connection.recv()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
