"""Waits for several transfers. It is in Python for the reason that _delivery.py gives."""

from collections.abc import Iterable
from typing import Any

from rdma_transport._core import Transfer, finish_all


def wait_all(transfers: Iterable[Transfer], timeout: float | None = None) -> list[Any]:
    """Returns their results, in order.

    On a failure, a time-out or Ctrl-C it cancels the rest, sees them end, and raises.
    """
    try:
        results: list[Any] = finish_all(transfers, timeout).handed_over
        return results
    finally:
        # A traceback would keep the receives alive, and with them their tensors.
        del transfers
