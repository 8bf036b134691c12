"""What members compare, to find out whether they are in the same call."""

import functools
import hashlib
from typing import Any

import numpy as np

from rdma_transport.collectives._staging import Array

# Two of them must fit in the reason for an abort.
_LONGEST = 300


def sign(text: str) -> bytes:
    """It goes at the end of a message, so it begins with a byte that text does not have."""
    if len(text) > _LONGEST:
        text = f"{text[:_LONGEST]}... ({hashlib.sha256(text.encode()).hexdigest()[:32]})"
    return b"\0" + text.encode()


@functools.lru_cache(maxsize=4096)
def sign_call(name: str, dtype: np.dtype[Any], shape: object, detail: str = "") -> bytes:
    return sign(f"{name} of {dtype.name} {shape}{detail}")


def read(message: Array | bytes) -> str:
    return bytes(message).rpartition(b"\0")[2].decode(errors="replace")
