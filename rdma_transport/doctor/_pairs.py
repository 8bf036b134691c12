"""Measures every pair of members briefly."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rdma_transport as rt

_SECONDS = 0.2
_MOST_ROUNDS = 2000
_LARGE = 4 << 20


def partners(rank: int, size: int) -> Iterator[int]:
    """In each round every member has at most one partner, and each pair meets once."""
    for total in range(size):
        if (partner := (total - rank) % size) != rank:
            yield partner


def _echo(scope: rt.Scope, partner: int, size: int) -> None:
    tensor = np.empty(size, np.uint8)
    while scope.recv("ping", partner, out=tensor) is not rt.DEAD:
        scope.isend("pong", tensor, partner).wait()


def _time_one_way(scope: rt.Scope, partner: int, tensor: NDArray[np.uint8]) -> float:
    """The median half of a round trip."""
    returned = np.empty_like(tensor)
    times: list[float] = []
    # The first round pays for the link and for fresh pages.
    while len(times) < 2 or (sum(times[1:]) < _SECONDS and len(times) < _MOST_ROUNDS):
        tensor += 1
        started = time.perf_counter()
        echo = scope.irecv("pong", partner, out=returned)
        rt.wait_all([scope.isend("ping", tensor, partner), echo])
        times.append(time.perf_counter() - started)
        if not np.array_equal(returned, tensor):
            raise rt.TransportError("a tensor came back changed; suspect this pair's hardware")
    scope.send("ping", rt.DEAD, partner)
    return statistics.median(times[1:]) / 2


def _lead(endpoint: rt.Endpoint, scope: rt.Scope, partner: int) -> dict[str, Any]:
    large = np.random.default_rng(partner).integers(0, 256, _LARGE, np.uint8)
    latency = _time_one_way(scope, partner, large[:8])
    bandwidth = _LARGE / _time_one_way(scope, partner, large)
    link = endpoint.stats()["peers"][endpoint.members[partner]]["transport"]
    return {"link": link, "latency_seconds": latency, "bytes_per_second": bandwidth}


def measure(endpoint: rt.Endpoint) -> list[dict[str, Any]]:
    """The pairs that this member leads, and any in which it met an error."""
    pairs = []
    for partner in partners(endpoint.rank, endpoint.size):
        scope = endpoint.scope("doctor")
        pair: dict[str, Any] = {
            "members": [endpoint.members[rank] for rank in sorted((endpoint.rank, partner))]
        }
        try:
            if endpoint.rank < partner:
                pairs.append(pair | _lead(endpoint, scope, partner))
            else:
                _echo(scope, partner, 8)
                _echo(scope, partner, _LARGE)
        except rt.TransportError as error:
            pairs.append(pair | {"error": str(error)})
    return pairs
