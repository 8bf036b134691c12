"""How the tool speaks for itself: on standard error, so the command's output stays its own."""

import sys

# As in timeout(1) and env(1): the wrapper failed, not the command.
WRAPPER_FAILED = 125


class SoftRoceError(Exception):
    """The run could not be set up or finished. The message is written for the user."""


def note(message: str) -> None:
    print(f"softroce: {message}", file=sys.stderr, flush=True)
