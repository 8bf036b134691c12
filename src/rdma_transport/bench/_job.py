"""What the starting process hands to its two workers, in a folder of their own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rdma_transport.bench._contender import Contender, Place
from rdma_transport.bench._measure import SECONDS
from rdma_transport.bench._workloads import Workload

JOB_FILE = "job"
# A named pipe of JSON lines. Unlike standard output, no library writes to it.
EVENT_PIPE = "events"


@dataclass(frozen=True)
class Job:
    connect: Callable[[Place], Contender]
    workloads: Sequence[Workload]
    seconds: float = SECONDS
    fit: bool = True
