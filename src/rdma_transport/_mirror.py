"""A host copy of a tensor on a GPU, or of Rows, for the layers that compute on the host."""

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rdma_transport import _core, _gpu
from rdma_transport._errors import TransferTimeoutError
from rdma_transport._rows import RowsView

_LONGEST_NAP = 1e-3


class Mirror:
    """Its copies follow what was on the tensor's stream when it was made, from any thread."""

    def __init__(self, tensor: Any, writing: bool, timeout: float) -> None:
        view = _core.memory_of(tensor, writing)
        self.dtype: np.dtype[Any] = view.dtype
        self.shape: tuple[int, ...] = view.shape
        whole = view.whole if isinstance(view, RowsView) else view
        self._array = _core.GpuArray(view, writing) if isinstance(whole, _gpu.View) else None
        self._rows = view if isinstance(view, RowsView) else None
        # The tensor's own memory, if that is not on a GPU after all. Then nothing is copied.
        self.on_host = view if isinstance(view, np.ndarray) else None
        self._timeout = timeout

    def read(self, into: NDArray[Any] | None = None) -> NDArray[Any]:
        host = np.empty(self.shape, self.dtype) if into is None else into
        self._copy(host, True)
        return host

    def write(self, host: NDArray[Any]) -> None:
        """Afterwards the tensor is safe to use on any stream."""
        self._copy(host, False)

    def _copy(self, host: NDArray[Any], reading: bool) -> None:
        if self._rows and isinstance(self._rows.whole, np.ndarray):
            if reading:
                host[...] = self._rows.whole[self._rows.indices]
            else:
                self._rows.whole[self._rows.indices] = host
        if self._array is None:
            return
        started = time.monotonic()
        while not self._array.is_ready():
            waited = time.monotonic() - started
            if waited >= self._timeout:
                raise TransferTimeoutError(
                    f"the work queued on a tensor's CUDA stream has not ended in {waited:.3g} s"
                )
            time.sleep(min(waited / 8, _LONGEST_NAP))
        self._array.copy(host, reading)
