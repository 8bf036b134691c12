"""Measure latency and bandwidth between two processes, on one host or two."""

from rdma_transport.bench._cli import main

__all__ = ["main"]
