"""Copy one of a guest's output streams to the caller's."""

import os
import select

from ._scripts import END_OF_OUTPUT


class Relay:
    """Passes bytes on as they come, or as whole prefixed lines when guests share the output."""

    def __init__(self, descriptor: int, prefix: bytes = b"") -> None:
        self.ended = False
        self._descriptor = descriptor
        self._prefix = prefix
        self._undecided = b""  # May be the start of the end mark.
        self._line = bytearray()

    def feed(self, data: bytes) -> None:
        if self.ended:
            return
        data, mark, _ = (self._undecided + data).partition(END_OF_OUTPUT)
        self._undecided = b""
        self.ended = bool(mark)
        start = data.rfind(END_OF_OUTPUT[:1])
        if not self.ended and start >= 0 and END_OF_OUTPUT.startswith(data[start:]):
            data, self._undecided = data[:start], data[start:]
        self._pass_on(data)

    def flush(self) -> None:
        """Write what was held back, since no more will come."""
        undecided, self._undecided = self._undecided, b""
        self._pass_on(undecided)
        if self._line:
            self._pass_on(b"\n")

    def _pass_on(self, data: bytes) -> None:
        if not self._prefix:
            self._write(data)
            return
        self._line += data
        if b"\n" in data:
            *lines, self._line = self._line.split(b"\n")
            self._write(b"".join(self._prefix + line + b"\n" for line in lines))

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                # Some CI runners hand out non-blocking pipes.
                select.select([], [self._descriptor], [])
