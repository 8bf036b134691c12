"""Run a command against real verbs, on the host's device or on soft-RoCE in a QEMU guest."""

from ._cli import main

__all__ = ["main"]
