"""Runs workloads over a contender, within a time budget. Both ranks call the same functions."""

import random
import time
from collections.abc import Iterator, Sequence

import numpy as np

from rdma_transport.bench import _payloads
from rdma_transport.bench._contender import Array, Contender, Loop
from rdma_transport.bench._errors import BenchError
from rdma_transport.bench._results import Result
from rdma_transport.bench._sizes import MIB
from rdma_transport.bench._workloads import Workload, fit_to_link

SECONDS = 0.3

_WARM_UP_SHARE = 0.15
# One quick pass must not commit a slow link to a long batch.
_GROWTH = 8


def measure(
    contender: Contender, workloads: Sequence[Workload], seconds: float = SECONDS, fit: bool = True
) -> Iterator[Result | None]:
    """Yields once for each workload: None at rank 1, and where `fit` finds the link too slow."""
    meter = _Meter(contender)
    rate = meter.estimate_rate() if fit else None
    for workload in workloads:
        fitted = fit_to_link(workload, rate) if rate else workload
        yield meter.run(fitted, seconds) if fitted else None


class _Meter:
    def __init__(self, contender: Contender) -> None:
        self._contender = contender
        self._leading = contender.rank == 0
        self._said = np.zeros(1, np.int64)
        self._heard = np.zeros(1, np.int64)
        self._talk = contender.ping_pong(self._said, self._heard)

    def _swap(self, number: int) -> int:
        """Returns the other rank's number. It is also a barrier."""
        self._said[0] = number
        self._talk(1)
        return int(self._heard[0])

    def _decide(self, number: int) -> int:
        """Returns rank 0's number."""
        theirs = self._swap(number)
        return number if self._leading else theirs

    def estimate_rate(self) -> int:
        loop = self._contender.ping_pong(np.ones(MIB, np.uint8), np.ones(MIB, np.uint8))
        stamps = loop(3)
        return self._decide(int(2 * MIB / np.diff(stamps).min()) if self._leading else 0)

    def run(self, workload: Workload, seconds: float) -> Result | None:
        loop, sent, received = self._prepare(workload)
        # Fresh memory may hold an earlier workload's payload, which must not pass for this one's.
        seed = self._decide(random.getrandbits(62))
        _payloads.fill(sent, seed)
        started = time.perf_counter()
        self._repeat(loop, seconds * _WARM_UP_SHARE)
        # Where one pass uses up the budget, the last pass below is the only one timed.
        overdue = time.perf_counter() - started > 3 * seconds
        times = [] if self._decide(overdue) else self._repeat(loop, seconds)
        self._check(workload, received, seed)

        # So far every pass carried the same bytes, and one that moved nothing would not show.
        _payloads.fill(sent, seed + 1)
        times += self._run_batch(loop, self._decide(1))
        self._check(workload, received, seed + 1)
        return Result.of(workload, times) if self._leading else None

    def _prepare(self, workload: Workload) -> tuple[Loop, list[Array], list[Array]]:
        """Returns the loop, the arrays that this rank fills, and those that it checks."""

        def allocate() -> list[Array]:
            return [self._contender.allocate(shape, workload.dtype) for shape in workload.shapes]

        sent = allocate() if self._leading else []
        received = [] if self._leading and workload.kind == "stream" else allocate()
        if workload.kind == "stream":
            receipt = [np.zeros(1, np.uint8)]
            outgoing, incoming = sent or receipt, received or receipt
        else:
            outgoing, incoming = sent or received, received
        if workload.kind == "latency":
            return self._contender.ping_pong(outgoing[0], incoming[0]), sent, received
        return self._contender.exchange(outgoing, incoming), sent, received

    def _repeat(self, loop: Loop, seconds: float) -> list[float]:
        """Runs at least one pass, in batches, so that no loop has to watch the budget."""
        times: list[float] = []
        count = 1
        while count := self._decide(count):
            times += self._run_batch(loop, count)
            if self._leading:
                spent = sum(times)
                affordable = round((seconds - spent) / spent * len(times))
                count = max(0, min(affordable, _GROWTH * len(times)))
                if spent > 0.9 * seconds:
                    count = 0
        return times

    def _run_batch(self, loop: Loop, count: int) -> list[float]:
        return [float(seconds) for seconds in np.diff(loop(count))]

    def _check(self, workload: Workload, received: list[Array], seed: int) -> None:
        damage = _payloads.find_damage(received, seed)
        if self._swap(damage is not None) or damage:
            rank = self._contender.rank if damage else 1 - self._contender.rank
            raise BenchError(
                f"a payload was corrupted: in the {workload.name} {workload.kind.replace('_', ' ')}"
                f" test, rank {rank} received wrong data{f' from {damage} on' if damage else ''}"
            )
