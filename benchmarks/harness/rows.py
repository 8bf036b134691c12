"""The workloads that are compared, by the names that the options take."""

from rdma_transport.bench import _workloads
from rdma_transport.bench._sizes import KIB, MIB
from rdma_transport.bench._workloads import Workload

ROWS = {
    "8B": _workloads.latency(8),
    "4KiB": _workloads.latency(4 * KIB),
    "64KiB": _workloads.latency(64 * KIB),
    "1MiB": _workloads.stream(MIB),
    "16MiB": _workloads.stream(16 * MIB),
    "256MiB": _workloads.stream(256 * MIB),
    "resnet": _workloads.resnet50(),
    "small": _workloads.many(1000, 4 * KIB),
}
STREAMS = [row for row, workload in ROWS.items() if workload.kind == "stream"]


def title(workload: Workload) -> str:
    return f"{workload.name} {workload.kind.replace('_', ' ')}"
