"""Turn stop signals into an exception, so that every clean-up runs."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupted(BaseException):
    """A signal asked this process to stop."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


@contextlib.contextmanager
def raising_on_stop() -> Iterator[None]:
    """Raise `Interrupted` for the first stop signal."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    stopping = False

    def handle(number: int, _frame: object) -> None:
        nonlocal stopping
        # A second Ctrl-C must not cut the clean-up short.
        if not stopping:
            stopping = True
            raise Interrupted(number)

    # An ignored signal stays ignored, or nohup would not work.
    previous = {
        number: signal.signal(number, handle)
        for number in _STOP_SIGNALS
        if signal.getsignal(number) is not signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
