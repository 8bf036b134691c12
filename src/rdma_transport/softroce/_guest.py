"""One running guest: its QEMU process, and what it has reported."""

import contextlib
import selectors
import socket
from collections.abc import Callable, Sequence
from pathlib import Path

from . import _qemu
from ._relay import Relay

_CONSOLE_BYTES = 64 * 1024
_CONSOLE_LINES = 40


class Guest:
    """Registers its sockets with `selector`; each key's data is the function to call."""

    def __init__(self, index: int, hosts: int, selector: selectors.BaseSelector) -> None:
        self.index = index
        self.name = f"guest {index}" if hosts > 1 else "the guest"
        self.ready = False
        self.status: int | None = None
        self.died = False
        prefix = b"[%d] " % index if hosts > 1 else b""
        self._relays = (Relay(1, prefix), Relay(2, prefix))
        self._selector = selector
        self._cleanup = contextlib.ExitStack()
        self._console = b""
        self._unfinished_report = b""

    def boot(self, setup: _qemu.Setup, ram_disk: Path, cables: Sequence[socket.socket]) -> None:
        for relay in self._relays:
            self._cleanup.callback(relay.flush)
        _, console = self._connect(self._take_console)
        self._control, control = self._connect(self._take_reports)
        ports = [control, *(self._connect(relay.feed)[1] for relay in self._relays)]
        process = _qemu.start(setup, self.index, ram_disk, console, ports, cables)
        # A guest has no disk and caches no writes, so it needs no orderly shutdown.
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)
        for end in (console, *ports):
            end.close()

    def close(self) -> None:
        self._cleanup.close()

    def tell(self, word: str) -> None:
        # If QEMU is gone, the console says so, and says why.
        with contextlib.suppress(ConnectionError):
            self._control.sendall(f"{word}\n".encode())

    @property
    def drained(self) -> bool:
        return all(relay.ended for relay in self._relays)

    def console_tail(self) -> str:
        lines = self._console.decode(errors="replace").splitlines()
        # QEMU warns thus about every lone guest, and it is never the cause.
        lines = [line for line in lines if line.strip() and "has no peer" not in line]
        if not lines:
            return f"The console of {self.name} is empty."
        tail = "".join(f"\n  {line}" for line in lines[-_CONSOLE_LINES:])
        return f"The console of {self.name} ends with:{tail}"

    def _connect(self, take: Callable[[bytes], None]) -> tuple[socket.socket, socket.socket]:
        ours, theirs = map(self._cleanup.enter_context, socket.socketpair())

        def receive() -> None:
            try:
                data = ours.recv(256 * 1024)
            except ConnectionError:
                data = b""
            if not data:
                self._selector.unregister(ours)
            take(data)

        self._selector.register(ours, selectors.EVENT_READ, receive)
        return ours, theirs

    def _take_console(self, data: bytes) -> None:
        self.died = not data
        self._console = (self._console + data)[-_CONSOLE_BYTES:]

    def _take_reports(self, data: bytes) -> None:
        *reports, self._unfinished_report = (self._unfinished_report + data).split(b"\n")
        for report in reports:
            if report == b"ready":
                self.ready = True
            elif report.startswith(b"exit "):
                self.status = int(report.removeprefix(b"exit "))
