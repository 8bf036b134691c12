"""Striping: two cards against the faster one alone, between two soft-RoCE guests.

netem limits each cable's rate, so that the emulator is not the limit. Each guest runs this module.
"""

import compileall
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np

import rdma_transport as rt
from benchmarks.launch import CHECKOUT
from benchmarks.tables import Table, speedup, turns_of
from benchmarks.turns import Contest, Runs
from rdma_transport.bench import Array, BenchError

REPEATS, SECONDS = 3, 3.2

# In Mbit/s. The cable that varies also carries the handshake.
_FAST = 80
_RATES = {f"{rate} Mbit/s": rate for rate in (80, 40, 8, 1)}
_DEVICES = {"one card": "rxe1", "two cards": "rxe0,rxe1"}


def _turn(me: rt.Endpoint, tensor: Array, row: str) -> float:
    """Seconds for one tensor, as rank 0 sees it."""
    started = perf_counter()
    if me.rank:
        me.send("arrived", me.recv("w", out=tensor).size)
    else:
        me.isend("w", tensor).wait()
        me.recv("arrived")
    return perf_counter() - started


def _in_a_guest(contest: Contest, rows: list[str]) -> None:
    hosts, rank = os.environ["SOFTROCE_ADDRESSES"].split(","), int(os.environ["SOFTROCE_HOST"])
    tensor, ports = (
        np.ones(int(contest.seconds * _FAST * 1e6 / 8), np.uint8),
        iter(range(5000, 6000)),
    )
    for row in rows:
        for card, rate in enumerate((_RATES[row], _FAST)):
            netem = f"tc qdisc replace dev eth{card} root netem rate {rate}mbit"
            subprocess.run(netem.split(), check=True)
        # New links, which know nothing of the rates.
        endpoints = {
            name: rt.Endpoint(
                {"worker": [f"{it}:{port}" for it in hosts]}, rank=rank, verbs_device=cards
            )
            for (name, cards), port in zip(_DEVICES.items(), ports, strict=False)
        }
        for me in endpoints.values():
            me.send("linked", True)
            me.recv("linked")
        contest.take_turns(
            {name: (functools.partial(_turn, me, tensor), [row]) for name, me in endpoints.items()}
        )
        for me in endpoints.values():
            me.close()
    if contest.failed:
        sys.exit(1)
    if rank == 0:
        Path(os.environ["SOFTROCE_OUT"], "runs.json").write_text(json.dumps(contest.runs))


def measure(contest: Contest) -> None:
    # A guest cannot write bytecode, and compiles slowly.
    for folder in (Path(rt.__file__).parent, CHECKOUT / "benchmarks"):
        compileall.compile_dir(folder, quiet=1)
    with tempfile.TemporaryDirectory() as out:
        softroce = [sys.executable, "-m", "rdma_transport.softroce", "--hosts=2", "--nics=2"]
        softroce += ["--timeout=600", f"--out={out}", f"--env=PYTHONPATH={CHECKOUT}", "--"]
        inside = [sys.executable, "-m", __name__, str(contest.repeats), str(contest.seconds)]
        if subprocess.run(
            [*softroce, *inside, *contest.chosen(_RATES)], stdout=sys.stderr
        ).returncode:
            raise BenchError("the guests failed, for the reason above")
        contest.runs.update(json.loads(Path(out, "runs.json").read_text()))


def tables(runs: Runs) -> list[Table]:
    cells = [
        speedup(*(turns_of(runs, name, "", row) for name in ("two cards", "one card")))
        for row in _RATES
    ]
    return [[["The second cable", *_RATES], ["Speed-up over one card", *cells]]]


if __name__ == "__main__":
    _in_a_guest(Contest(int(sys.argv[1]), float(sys.argv[2])), sys.argv[3:])
