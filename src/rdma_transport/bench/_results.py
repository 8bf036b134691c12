"""What one workload came to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from rdma_transport.bench._workloads import Kind, Workload


@dataclass(frozen=True)
class Result:
    """Times are in seconds for one pass, or for half of one in the case of latency."""

    kind: Kind
    name: str
    tensors: int
    size: int
    passes: int
    median: float
    percentile_99: float
    mean: float

    @classmethod
    def of(cls, workload: Workload, times: Sequence[float]) -> Self:
        samples = np.array(times) / (2 if workload.kind == "latency" else 1)
        return cls(
            kind=workload.kind,
            name=workload.name,
            tensors=len(workload.shapes),
            size=workload.size,
            passes=len(samples),
            median=float(np.median(samples)),
            percentile_99=float(np.percentile(samples, 99)),
            mean=float(samples.mean()),
        )

    @property
    def bytes_per_second(self) -> float:
        return self.size / self.mean

    @property
    def cost(self) -> float:
        """What comparisons divide: less is better, whatever the length of a stream's window."""
        return 1 / self.bytes_per_second if self.kind == "stream" else self.median

    def as_json(self) -> dict[str, Any]:
        common = {"workload": self.kind, "name": self.name, "passes": self.passes}
        if self.kind == "stream":
            return {
                **common,
                "bytes": self.size // self.tensors,
                "window": self.tensors,
                "bytes_per_second": self.bytes_per_second,
            }
        return {
            **common,
            "bytes": self.size,
            "tensors": self.tensors,
            "median_seconds": self.median,
            "p99_seconds": self.percentile_99,
        }
