"""Runs the layers' hooks when the process ends."""

import atexit
from collections.abc import Callable


def register(hook: Callable[[], object]) -> None:
    atexit.register(hook)
