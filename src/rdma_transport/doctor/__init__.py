"""`python -m rdma_transport.doctor`: what this host and this cluster can do, and what to fix."""

from rdma_transport.doctor._cli import main

__all__ = ["main"]
