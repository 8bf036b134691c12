"""Load soft-RoCE into the host's kernel for the length of a run."""

import contextlib
import time
from collections.abc import Iterator

from . import _devices, _programs
from ._report import SoftRoceError, note

ACTIVE_SECONDS = 5.0


@contextlib.contextmanager
def soft_roce(interface: str) -> Iterator[None]:
    """Add a device on `interface`. On leaving, undo what was done here and no more."""
    device = f"rxe_{interface}"
    with contextlib.ExitStack() as undo:
        if not (_devices.SYSFS / "module/rdma_rxe").exists():
            _load_module()
            undo.callback(_revert, "modprobe", "-r", "rdma_rxe")
        _programs.call("rdma", "link", "add", device, "type", "rxe", "netdev", interface)
        undo.callback(_revert, "rdma", "link", "delete", device)
        _await_active(device, interface)
        yield


def _load_module() -> None:
    try:
        _programs.call("modprobe", "rdma_rxe")
    except SoftRoceError as error:
        raise SoftRoceError(
            f"{error}\nOn Ubuntu the module comes with: "
            "sudo apt-get install linux-modules-extra-$(uname -r)\n"
            "Without --load-on, a guest brings its own kernel."
        ) from None


def _await_active(device: str, interface: str) -> None:
    deadline = time.monotonic() + ACTIVE_SECONDS
    while device not in _devices.active():
        if time.monotonic() > deadline:
            raise SoftRoceError(
                f"{device} did not become active in {ACTIVE_SECONDS:g} s. Is {interface} up?"
            )
        time.sleep(0.05)


def _revert(*command: str) -> None:
    # Raising here would hide the command's own status.
    try:
        _programs.call(*command)
    except SoftRoceError as error:
        note(f"could not undo --load-on: {error}")
