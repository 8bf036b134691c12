"""Measure latency and bandwidth between two processes, on one host or two.

`main` is the command. The other names let a program put another library through the same checked
workloads: each rank makes a `Contender`, and both call `measure` with it.
"""

from rdma_transport.bench._cli import main
from rdma_transport.bench._contender import Array, Contender, Loop, Place
from rdma_transport.bench._errors import BenchError
from rdma_transport.bench._gloo import Gloo
from rdma_transport.bench._grpc import connect_grpc
from rdma_transport.bench._measure import measure
from rdma_transport.bench._ours import Ours
from rdma_transport.bench._payloads import fill, find_damage
from rdma_transport.bench._workloads import latency, many, resnet50, stream

__all__ = [
    "Array",
    "BenchError",
    "Contender",
    "Gloo",
    "Loop",
    "Ours",
    "Place",
    "connect_grpc",
    "fill",
    "find_damage",
    "latency",
    "main",
    "many",
    "measure",
    "resnet50",
    "stream",
]
