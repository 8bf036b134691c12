"""What is measured, whichever library moves it."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from rdma_transport.bench._resnet import Shape, resnet50_shapes
from rdma_transport.bench._sizes import KIB, MIB, format_size

Kind = Literal["latency", "stream", "round_trip"]

DEFAULT_SIZES = (8, 4 * KIB, 64 * KIB, MIB, 16 * MIB)

# Each tensor of a window has memory of its own, so large ones do not just sit in a core's cache.
_WINDOW_BYTES = 64 * MIB
_WINDOW_TENSORS = 64
_LONGEST_WINDOW = 0.5
_LONGEST_PASS = 5.0


@dataclass(frozen=True)
class Workload:
    """In one pass rank 0 sends these tensors. Rank 1 acknowledges a stream, and echoes the rest."""

    kind: Kind
    name: str
    shapes: tuple[Shape, ...]
    dtype: str = "uint8"
    # Nobody asked for it by name, so a slow link may go without.
    optional: bool = False

    @property
    def size(self) -> int:
        """The bytes that rank 0 sends in one pass."""
        return sum(map(math.prod, self.shapes)) * np.dtype(self.dtype).itemsize


def latency(size: int) -> Workload:
    return Workload("latency", format_size(size), ((size,),))


def stream(size: int, window: int | None = None) -> Workload:
    window = window or max(1, min(_WINDOW_BYTES // size, _WINDOW_TENSORS))
    return Workload("stream", format_size(size), ((size,),) * window)


def resnet50() -> Workload:
    return Workload("round_trip", "ResNet-50", resnet50_shapes(), "float32")


def many(count: int, size: int) -> Workload:
    return Workload("round_trip", f"{count:,} tensors of {format_size(size)}", ((size,),) * count)


def plan(sizes: Sequence[int] | None) -> list[Workload]:
    """What the command runs for its `--sizes`."""
    if sizes:
        return [make(size) for size in sizes for make in (latency, stream)]
    return [dataclasses.replace(it, optional=True) for it in (*plan(DEFAULT_SIZES), resnet50())]


def fit_to_link(workload: Workload, bytes_per_second: float) -> Workload | None:
    """Shortens a window that would take long. None means that the link is too slow for it."""
    if workload.kind == "stream":
        share = _LONGEST_WINDOW * bytes_per_second / workload.size
        window = max(1, int(share * len(workload.shapes)))
        workload = dataclasses.replace(workload, shapes=workload.shapes[:window])
    moved = workload.size * (1 if workload.kind == "stream" else 2)
    return None if workload.optional and moved > _LONGEST_PASS * bytes_per_second else workload
