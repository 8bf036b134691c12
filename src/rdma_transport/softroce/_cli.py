"""Decide where the command runs, and turn the outcome into an exit status."""

import contextlib
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path

from . import _cluster, _devices, _host, _load, _machine, _needs, _options, _signals
from ._options import Options
from ._report import WRAPPER_FAILED, SoftRoceError, note


def main(argv: list[str] | None = None) -> int:
    """Run the tool with `argv` (by default the process's arguments); return its exit status."""
    try:
        options = _options.parse(argv)
    except SystemExit as request:
        return int(request.code or 0)

    try:
        with _signals.raising_on_stop():
            return _dispatch(options)
    except _signals.Interrupted as interruption:
        return 128 + interruption.number
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except (SoftRoceError, OSError) as error:
        note(str(error))
        return 1 if options.check else WRAPPER_FAILED


def _dispatch(options: Options) -> int:
    if options.load_on is not None:
        return _on_loaded_device(options, options.load_on)
    if not options.needs_guest and (devices := _devices.active()):
        return _on_active_device(options, devices)
    return _in_guests(options)


def _on_loaded_device(options: Options, interface: str) -> int:
    _needs.check_load(interface)
    if options.check:
        return _ready(f"on this host, with soft-RoCE loaded on {interface}")
    with _folders(options) as (_, out), _load.soft_roce(interface):
        return _host.run(options, out)


def _on_active_device(options: Options, devices: list[str]) -> int:
    if options.check:
        return _ready(f"on this host, which has {', '.join(devices)}")
    with _folders(options) as (_, out):
        return _host.run(options, out)


def _in_guests(options: Options) -> int:
    machine = _machine.current()
    _needs.check_guest(machine)
    if options.check:
        guests = "a guest" if options.hosts == 1 else "two guests"
        return _ready(f"in {guests}, {'with KVM' if _machine.has_kvm(machine) else 'emulated'}")
    with _folders(options) as (scratch, out):
        return _cluster.run(options, machine, scratch, out)


def _ready(where: str) -> int:
    print(f"softroce: ready to run {where}")
    return 0


@contextlib.contextmanager
def _folders(options: Options) -> Iterator[tuple[Path, Path]]:
    """Yield a private scratch folder and the folder shared with the command."""
    with tempfile.TemporaryDirectory(prefix="softroce-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        out = options.out or scratch / "out"
        out.mkdir(parents=True, exist_ok=True)
        yield scratch, out.resolve()
