"""Time limits, which stretch under emulation."""

import os
import time

SLOWNESS = 5 if os.environ.get("SOFTROCE_EMULATED") else 1


def eventually(condition, seconds=10):
    """Returns the first true value of `condition()`, or fails."""
    deadline = time.monotonic() + seconds * SLOWNESS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} did not come true in {seconds} s"
        time.sleep(0.005)
    return value
