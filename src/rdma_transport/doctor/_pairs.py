"""Measures every pair of members briefly."""

import contextlib
import re
import statistics
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rdma_transport as rt

_SECONDS = 0.2
_MOST_ROUNDS = 2000
_SMALL = 8
_LARGE = 4 << 20

Pair = dict[str, Any]


def partners(rank: int, size: int) -> Iterator[int]:
    """In each round every member has at most one partner, and each pair meets once."""
    for total in range(size):
        if (partner := (total - rank) % size) != rank:
            yield partner


def why_absent(error: rt.TransportError, seconds: float) -> str:
    """A time-out's own text gives what was left of a shared deadline, which would mislead."""
    parts = re.split(r"timed out(?::| after \S+ s\.) ", str(error), maxsplit=1)
    return f"no answer in {seconds:.3g} s. {parts[1]}" if parts[1:] else str(error)


def call_the_roll(
    endpoint: rt.Endpoint, others: Iterable[int], seconds: float, *, verifies: bool
) -> dict[int, str]:
    """Why each absent member is. Waiting for them one by one would make the rest seem absent."""
    scope = endpoint.scope("rdma_transport.doctor")
    deadline = time.monotonic() + seconds
    calls = {it: [scope.irecv("here", it), scope.isend("here", verifies, it)] for it in others}
    absent = {}
    for rank, (answer, call) in calls.items():
        try:
            (theirs,) = rt.wait_all([answer], max(0, deadline - time.monotonic()))
        except rt.TransportError as error:
            call.cancel()
            absent[rank] = why_absent(error, seconds)
            continue
        if bool(theirs) != verifies:
            names = [endpoint.members[rank], endpoint.name]
            absent[rank] = (
                f"the options differ: {names[verifies]} has --verify, and {names[not verifies]} "
                "does not; give it to every member or to none"
            )
    return absent


class _Meeting:
    """Each pair has a step of its own, so that either side can call it off."""

    def __init__(self, endpoint: rt.Endpoint, partner: int) -> None:
        self._scope = endpoint.scope("rdma_transport.doctor")
        self._partner = partner
        self._step = min(endpoint.rank, partner) * endpoint.size + max(endpoint.rank, partner)

    def call_off(self, reason: str) -> None:
        self._scope.abort(self._step, reason)

    def echo(self, size: int) -> None:
        tensor = np.empty(size, np.uint8)
        while self._scope.recv("ping", self._partner, step=self._step, out=tensor) is not rt.DEAD:
            rt.wait_all([self._scope.isend("pong", tensor, self._partner, step=self._step)])

    def _round_trip(self, tensor: NDArray[np.uint8], returned: NDArray[np.uint8]) -> float:
        started = time.perf_counter()
        pong = self._scope.irecv("pong", self._partner, step=self._step, out=returned)
        rt.wait_all([self._scope.isend("ping", tensor, self._partner, step=self._step), pong])
        return time.perf_counter() - started

    def time_one_way(self, size: int) -> float:
        """The median half of a round trip."""
        tensor = np.random.default_rng(self._step).integers(0, 256, size, np.uint8)
        returned = np.empty_like(tensor)
        times: list[float] = []
        # The first round pays for fresh pages, and waits for the partner's last meeting.
        while len(times) < 2 or (sum(times[1:]) < _SECONDS and len(times) < _MOST_ROUNDS):
            tensor += 1
            times.append(self._round_trip(tensor, returned))
            if not np.array_equal(returned, tensor):
                raise rt.TransportError("a tensor came back changed; suspect this pair's hardware")
        self._scope.send("ping", rt.DEAD, self._partner, step=self._step)
        return statistics.median(times[1:]) / 2


def _meet(endpoint: rt.Endpoint, partner: int) -> Pair:
    """Empty on the side that only echoes, unless it fails."""
    meeting = _Meeting(endpoint, partner)
    try:
        if partner < endpoint.rank:
            meeting.echo(_SMALL)
            meeting.echo(_LARGE)
            return {}
        latency = meeting.time_one_way(_SMALL)
        bandwidth = _LARGE / meeting.time_one_way(_LARGE)
    except rt.TransportError as error:
        with contextlib.suppress(rt.TransportError):
            meeting.call_off(str(error))
        return {"error": str(error)}
    link = endpoint.stats()["peers"][endpoint.members[partner]]["transport"]
    return {"link": link, "latency_seconds": latency, "bytes_per_second": bandwidth}


def measure(endpoint: rt.Endpoint, absent: dict[int, str]) -> list[Pair]:
    """The pairs that this member leads, and any in which it met an error."""
    names = endpoint.members
    pairs = []
    for partner in partners(endpoint.rank, endpoint.size):
        if outcome := {"error": absent[partner]} if partner in absent else _meet(endpoint, partner):
            ranks = sorted((endpoint.rank, partner))
            pairs.append({"members": [names[rank] for rank in ranks], **outcome})
    return pairs
