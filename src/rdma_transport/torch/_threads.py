"""Threads for asynchronous work."""

import queue
import threading
import time
from collections.abc import Callable


class Threads:
    """Starts each task at once, since a future's callback may wait for a later one.

    An executor's threads would keep a failing program from exiting until their waits timed out.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle = 0
        self._stopped = False

    def start(self, task: Callable[[], object]) -> None:
        with self._lock:
            if self._idle and not self._stopped:
                self._idle -= 1
            else:
                thread = threading.Thread(
                    target=self._serve, name="rdma_transport torch", daemon=True
                )
                thread.start()
                self._threads.append(thread)
            self._tasks.put(task)
            if self._stopped:
                self._tasks.put(None)

    def _serve(self) -> None:
        while task := self._tasks.get():
            task()
            del task
            with self._lock:
                self._idle += 1

    def stop(self, timeout: float) -> None:
        """A thread that is inside torch when the interpreter ends aborts the process."""
        deadline = time.monotonic() + timeout
        with self._lock:
            self._stopped = True
            for _ in self._threads:
                self._tasks.put(None)
        # A task that is ending may start another, which then joins the list.
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))
