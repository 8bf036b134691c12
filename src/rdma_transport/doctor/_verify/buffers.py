"""Tensors with known bytes in and around them, on the host or on a GPU."""

import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.random import default_rng
from numpy.typing import NDArray

import rdma_transport as rt
from rdma_transport import _core
from rdma_transport._mirror import Mirror
from rdma_transport.doctor._verify.children import Failure

Bytes = NDArray[np.uint8]

KINDS = ("ordinary", "rt.empty", "registered")
# No pattern has this byte.
_BLANK = 255
_GUARD = 4096
_ROW_GAP = 61
# A prime, so that a page or a fragment in the wrong place differs from the right one.
_PERIOD = 262_139
_TWO_PERIODS = np.tile(default_rng(0).integers(0, _BLANK, _PERIOD, np.uint8), 2)


class Shape(NamedTuple):
    """Several rows have gaps between them."""

    width: int
    rows: int = 1

    @property
    def size(self) -> int:
        return self.rows * self.width

    def __str__(self) -> str:
        return f"{self.rows} rows of " * (self.rows > 1) + f"{self.width} bytes"


def pattern(shape: Shape, seed: int) -> Bytes:
    start = seed * 7919 % _PERIOD
    period = _TWO_PERIODS[start : start + min(shape.size, _PERIOD)]
    return np.resize(period, (shape.rows, shape.width))


def compare(found: Bytes, expected: Bytes, what: str, start: int = 0) -> None:
    if found.shape != expected.shape:
        raise Failure(f"{what}: the shape is {found.shape}, not {expected.shape}")
    if not np.array_equal(found, expected):
        wrong = np.flatnonzero(found != expected)
        first = wrong[0]
        raise Failure(
            f"{what}: {len(wrong)} in all, and the first, at offset {first - start}, is "
            f"{found.flat[first]:#04x} and not {expected.flat[first]:#04x}"
        )


class Buffer:
    """A tensor between two guards, `offset` bytes off alignment."""

    def __init__(self, shape: Shape, kind: str, gpu: int | None, offset: int = 0) -> None:
        self._start = _GUARD + offset
        self._shape = shape.rows, shape.width
        self._strides = shape.width + (_ROW_GAP if shape.rows > 1 else 0), 1
        self._size = self._start + shape.rows * self._strides[0] + _GUARD
        self._whole: Any
        self.tensor: Any
        if gpu is None:
            self._whole = (rt.empty if kind == "rt.empty" else np.empty)(self._size, np.uint8)
            self.tensor = self._inside(self._whole)
        else:
            self._whole = _core.GpuBytes(gpu, self._size)
            interface = self._whole.__cuda_array_interface__
            interface["data"] = interface["data"][0] + self._start, False
            interface |= {"shape": self._shape, "strides": self._strides}
            self.tensor = SimpleNamespace(owner=self._whole, __cuda_array_interface__=interface)
        self._wants_registering = kind == "registered" and shape.size > 0
        self._registration: rt.Registration | None = None

    def _inside(self, whole: Bytes) -> Bytes:
        return np.ndarray(self._shape, np.uint8, whole, self._start, self._strides)

    def _image(self, content: Bytes | None) -> Bytes:
        image = np.full(self._size, _BLANK, np.uint8)
        if content is not None:
            self._inside(image)[...] = content
        return image

    def fill(self, content: Bytes | None = None) -> "Buffer":
        """None makes it blank."""
        if isinstance(self._whole, np.ndarray):
            self._whole[...] = _BLANK
            self.tensor[...] = _BLANK if content is None else content
        else:
            Mirror(self._whole, True, math.inf).write(self._image(content))
        if self._wants_registering and not self._registration:
            self._registration = rt.register(self.tensor)
        return self

    def check(self, content: Bytes | None, what: str) -> None:
        """The guards and the gaps too."""
        whole = self._whole
        found = whole if isinstance(whole, np.ndarray) else Mirror(whole, False, math.inf).read()
        compare(found, self._image(content), what, self._start)
