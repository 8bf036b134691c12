"""The two threads that act on the ends of transfers."""

import queue
import threading
import time
from collections.abc import Callable

from rdma_transport import _core


class Callbacks:
    """One thread runs users' callbacks, in order. The other wakes awaits, and never blocks."""

    def __init__(self, engine: _core.Engine) -> None:
        self._engine = engine
        self._due: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._dispatch, name="rdma_transport endings", daemon=True),
            threading.Thread(target=self._run, name="rdma_transport callbacks", daemon=True),
        ]

    def start(self) -> None:
        """Both end when the engine has closed."""
        for thread in self._threads:
            thread.start()

    def join(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def _dispatch(self) -> None:
        try:
            self._engine.serve_endings(self._due.put)
        finally:
            self._due.put(None)

    def _run(self) -> None:
        while callbacks := self._due.get():
            callbacks()
            # It refers to a transfer, and so to its result.
            del callbacks
