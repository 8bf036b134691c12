"""Shows that a worker's copy of an embedding has been written to, without reading it each step."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from rdma_transport.ps import _native
from rdma_transport.ps._layout import Array

# An array is read once in as many steps as it has this many bytes.
_BYTES_A_STEP = 256 << 10


def _checksum(rows: Array, ids: Array | None = None) -> int:
    return _native.checksum_rows(rows.reshape(len(rows), -1).view(np.uint8), ids)


class Checksums:
    """Each is a sum over rows, so it follows a pull of rows at the cost of those rows.

    Any other write leaves the array apart from its checksum for good, even if its row is pulled.
    """

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays
        self._expected: dict[str, int] = {}
        self._written: list[str] = []
        self._steps = 0

    def keep(self, names: Iterable[str]) -> None:
        """After a step. Sums those that have no checksum, and drops all others'."""
        self._expected = {
            name: self._expected[name] if name in self._expected else _checksum(array)
            for name in names
            if (array := self._arrays[name]).ndim and array.size
        }

    def put_rows(self, name: str, ids: Array, rows: Array) -> None:
        """The ids are distinct."""
        array = self._arrays[name]
        if name in self._expected and len(ids):
            change = _checksum(rows, ids) - _checksum(array.take(ids, axis=0), ids)
            self._expected[name] = (self._expected[name] + change) % 2**64
        array[ids] = rows

    def check(self, names: Iterable[str]) -> None:
        """Drops their checksums too, so it comes before they are received whole."""
        for name in self._expected.keys() & names:
            if self._expected.pop(name) != _checksum(self._arrays[name]):
                self._written.append(name)

    def take_written(self, edited: Collection[str], is_last: bool) -> list[str]:
        """Checks those that are due, but for the `edited`, which are known to have changed."""
        for name, expected in list(self._expected.items()):
            array = self._arrays[name]
            is_due = is_last or self._steps % (array.nbytes // _BYTES_A_STEP + 1) == 0
            if name in edited:
                del self._expected[name]
            elif is_due and expected != _checksum(array):
                self._written.append(name)
        self._steps += 1
        written, self._written = self._written, []
        return written
