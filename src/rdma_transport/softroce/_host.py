"""Run the command on the host's own device."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from ._options import Options
from ._report import SoftRoceError, note
from ._signals import Interrupted

_GRACE_SECONDS = 5


def run(options: Options, out: Path) -> int:
    """Return the command's status as a shell would, which is what a guest reports."""
    environment = {
        **os.environ,
        **options.environment,
        "SOFTROCE_HOST": "0",
        "SOFTROCE_HOSTS": "1",
        "SOFTROCE_ADDRESSES": "127.0.0.1",
        "SOFTROCE_OUT": str(out),
    }
    try:
        # In a session of its own, the command can be stopped together with its children.
        process = subprocess.Popen(
            options.command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True
        )
    except OSError as error:
        note(f"cannot run {options.command[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126

    stop_signal: int = signal.SIGTERM
    try:
        status = process.wait(options.timeout)
    except subprocess.TimeoutExpired:
        raise SoftRoceError(
            f"timed out after {options.timeout:g} s waiting for the command to finish "
            "(--timeout sets the limit)"
        ) from None
    except Interrupted as interruption:
        stop_signal = interruption.number
        raise
    finally:
        _stop_group(process, stop_signal)
    return status if status >= 0 else 128 - status


def _stop_group(process: subprocess.Popen[bytes], stop_signal: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, stop_signal)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
