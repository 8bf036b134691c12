"""What a library must provide to be measured."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rdma_transport.bench._resnet import Shape

LOOPBACK = "127.0.0.1"

Array = NDArray[Any]
# Runs so many passes. Rank 0's returns `time.perf_counter()` before the first and after each one.
Loop = Callable[[int], list[float]]


@dataclass(frozen=True)
class Place:
    """Where two processes on this host find each other."""

    rank: int
    ports: tuple[int, ...]
    folder: Path
    hosts: tuple[str, ...] = (LOOPBACK, LOOPBACK)
    interface: str = "lo"

    @property
    def addresses(self) -> list[str]:
        return [f"{host}:{port}" for host, port in zip(self.hosts, self.ports, strict=True)]


class Contender(abc.ABC):
    """One library at one rank.

    In a pass, rank 0 sends `outgoing` and fills `incoming`. Rank 1 fills its `incoming`, and only
    then sends its `outgoing`, which may be the same arrays.

    Each library writes its own loops, so that it can prepare whatever it likes beforehand, and
    nothing but its own calls and the clock is timed. Both ranks make their loops in one order.
    """

    rank: int

    def allocate(self, shape: Shape, dtype: str) -> Array:
        return np.empty(shape, dtype)

    def ping_pong(self, outgoing: Array, incoming: Array) -> Loop:
        """One tensor each way, for a library that has a quicker idiom for that."""
        return self.exchange([outgoing], [incoming])

    @abc.abstractmethod
    def exchange(self, outgoing: list[Array], incoming: list[Array]) -> Loop:
        """Any number of tensors each way, all in flight at once."""

    @abc.abstractmethod
    def close(self) -> None: ...


def as_bytes(array: Array) -> NDArray[np.uint8]:
    """A flat view."""
    return array.reshape(-1).view(np.uint8)
