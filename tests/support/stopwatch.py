"""Times what must happen within a limit, on a machine that may itself be held up."""

import contextlib
import subprocess
import sys
import time
from types import SimpleNamespace

# A process of its own, so that a call that keeps the GIL is not excused.
_WITNESS = """
import select, sys, time
paused, over, before = 0, False, time.monotonic()
print(flush=True)
while not over:
    over = select.select([sys.stdin], [], [], 0.01)[0]
    now = time.monotonic()
    paused += now - before if now - before > 0.2 else 0
    before = now
print(paused)
"""


@contextlib.contextmanager
def stopwatch():
    """Afterwards it has `elapsed`, and `running`, which leaves out the machine's own pauses."""
    times = SimpleNamespace()
    command = [sys.executable, "-I", "-S", "-c", _WITNESS]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as witness:
        witness.stdout.readline()
        started = time.monotonic()
        yield times
        times.elapsed = time.monotonic() - started
        times.running = times.elapsed - float(witness.communicate()[0])
