"""Take the guests of a run through boot, command and shutdown together."""

import contextlib
import dataclasses
import math
import selectors
import socket
import time
from collections.abc import Callable
from pathlib import Path

from rdma_transport._cluster import keys

from . import _cpio, _image, _job, _machine, _qemu
from ._guest import Guest
from ._options import Options
from ._report import SoftRoceError, note

# After one guest's command fails, the other gets this long to report its side of it.
GRACE_SECONDS = 15.0
KVM_BOOT_SECONDS = 60.0
_DRAIN_SILENCE_SECONDS = 30.0


class _BootError(SoftRoceError):
    """A guest failed before any command started, so trying again is harmless."""


def run(options: Options, machine: _machine.Machine, scratch: Path, out: Path) -> int:
    """Run the command in each guest, and return the first non-zero status."""
    image = _image.ensure(machine)
    deadline = time.monotonic() + options.timeout
    setup = _qemu.Setup(options, machine, _machine.has_kvm(machine), image.kernel, out)
    if setup.kvm:
        try:
            return _Cluster(setup, deadline).run(image, scratch)
        except _BootError as error:
            # Nested virtualisation often offers a KVM that cannot run a guest.
            note(f"{error}\nThat was with KVM. Trying emulation instead.")
    return _Cluster(dataclasses.replace(setup, kvm=False), deadline).run(image, scratch)


class _Cluster:
    def __init__(self, setup: _qemu.Setup, deadline: float) -> None:
        self._setup = setup
        self._deadline = deadline
        self._selector = selectors.DefaultSelector()
        # The guests cannot write to the home that they share, so they get equal host keys.
        self._key = keys.new_key()
        hosts = setup.options.hosts
        self._guests = [Guest(index, hosts, self._selector) for index in range(hosts)]

    def run(self, image: _image.Image, scratch: Path) -> int:
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(self._selector)
            count = self._setup.options.nics if len(self._guests) == 2 else 0
            cables = [[*map(cleanup.enter_context, socket.socketpair())] for _ in range(count)]
            for guest in self._guests:
                ends = [cable[guest.index] for cable in cables]
                cleanup.callback(guest.close)
                guest.boot(self._setup, self._write_ram_disk(guest, image, scratch), ends)
            self._await_boot()
            status = self._run_command()
            self._drain()
            return status

    def _write_ram_disk(self, guest: Guest, image: _image.Image, scratch: Path) -> Path:
        job = _job.files(self._setup.options, guest.index, self._key, emulated=not self._setup.kvm)
        path = scratch / f"initrd{guest.index}"
        path.write_bytes(image.ram_disk.read_bytes() + _cpio.archive(job))
        return path

    def _await_boot(self) -> None:
        patience = KVM_BOOT_SECONDS if self._setup.kvm else math.inf
        if self._wait(lambda: all(guest.ready for guest in self._guests), patience):
            return
        late = [guest for guest in self._guests if not guest.ready]
        if time.monotonic() >= self._deadline:
            raise self._timed_out("{} to boot", late)
        raise _BootError(_describe(f"{{}} did not boot in {patience:g} s.", late))

    def _run_command(self) -> int:
        def running() -> list[Guest]:
            return [guest for guest in self._guests if guest.status is None]

        def failed() -> Guest | None:
            return next((guest for guest in self._guests if guest.status), None)

        for guest in self._guests:
            guest.tell("start")
        if not self._wait(lambda: not running() or failed() is not None):
            raise self._timed_out("the command to finish in {}", running())
        first = failed()
        if first is not None and not self._wait(lambda: not running(), GRACE_SECONDS):
            note(f"stopping {running()[0].name}: {first.name} failed with status {first.status}")
        return 0 if first is None else first.status or 0

    def _drain(self) -> None:
        for guest in self._guests:
            guest.tell("stop")
        # Silence is timed, not the transfer, because whoever reads the output may be slow.
        while pending := [guest for guest in self._guests if not guest.drained]:
            overdue = time.monotonic() > self._deadline + _DRAIN_SILENCE_SECONDS
            if overdue or not self._poll(_DRAIN_SILENCE_SECONDS):
                raise SoftRoceError(_describe("the last output of {} never arrived.", pending))

    def _wait(self, done: Callable[[], bool], patience: float = math.inf) -> bool:
        """Relay output until `done()`. Return False if patience or the run's time ends first."""
        limit = min(self._deadline, time.monotonic() + patience)
        while not done():
            remaining = limit - time.monotonic()
            if remaining <= 0:
                return False
            self._poll(min(remaining, 3600))  # epoll refuses very long waits.
        return True

    def _poll(self, seconds: float) -> bool:
        events = self._selector.select(seconds)
        for key, _ in events:
            key.data()
        if dead := [guest for guest in self._guests if guest.died]:
            if all(guest.ready for guest in self._guests):
                raise SoftRoceError(_describe("{} died.", dead))
            raise _BootError(_describe("{} died while booting.", dead))
        return bool(events)

    def _timed_out(self, awaited: str, guests: list[Guest]) -> SoftRoceError:
        limit = self._setup.options.timeout
        message = f"timed out after {limit:g} s waiting for {awaited} (--timeout sets the limit)."
        return SoftRoceError(_describe(message, guests))


def _describe(template: str, guests: list[Guest]) -> str:
    names = " and ".join(guest.name for guest in guests)
    return "\n".join([template.format(names), *(guest.console_tail() for guest in guests)])
