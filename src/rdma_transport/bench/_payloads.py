"""Payloads in which stale, missing and misplaced bytes all show."""

from collections.abc import Iterator

import numpy as np

from rdma_transport.bench._contender import Array, as_bytes

# Being odd, they never map two numbers to one word, and the next seed changes even a lone byte.
_POSITION_FACTOR = 0x9E3779B97F4A7C15
_SEED_FACTOR = 0xD1B54A32D192ED03
# Small enough to stay in the cache, so that a check reads memory once.
_BLOCK_WORDS = 1 << 15


def _blocks(tensors: list[Array], seed: int) -> Iterator[tuple[int, int, Array, Array]]:
    """Yields a tensor's index, an offset in it, the bytes there, and what they should be."""
    ramp = np.arange(_BLOCK_WORDS, dtype=np.uint64) * np.uint64(_POSITION_FACTOR)
    position = 0
    for index, tensor in enumerate(tensors):
        flat = as_bytes(tensor)
        for offset in range(0, flat.size, ramp.nbytes):
            block = flat[offset : offset + ramp.nbytes]
            words = -(-block.size // 8)
            first = (seed * _SEED_FACTOR + position * _POSITION_FACTOR) % 2**64
            expected = ramp[:words] + np.uint64(first)
            yield index, offset, block, expected.view(np.uint8)[: block.size]
            position += words


def fill(tensors: list[Array], seed: int) -> None:
    for _, _, block, expected in _blocks(tensors, seed):
        block[:] = expected


def find_damage(tensors: list[Array], seed: int) -> str | None:
    """Says where they first differ from what `fill` writes for that seed."""
    for index, offset, block, expected in _blocks(tensors, seed):
        if not np.array_equal(block, expected):
            return f"byte {offset + int(np.argmax(block != expected)):,} of tensor {index}"
    return None
