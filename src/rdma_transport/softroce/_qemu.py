"""Start QEMU for one guest."""

import os
import socket
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import _programs
from ._machine import Machine
from ._options import Options

_MOST_DEFAULT_CPUS = 4
# A crash must end QEMU, not hang it. The rest drops hardening and self-tests that cost time.
_KERNEL_ARGUMENTS = (
    "quiet panic=-1 oops=panic mitigations=off nokaslr init_on_alloc=0 cryptomgr.notests"
)


@dataclass(frozen=True)
class Setup:
    """What all the guests of a run have in common."""

    options: Options
    machine: Machine
    kvm: bool
    kernel: Path
    out: Path


def start(
    setup: Setup,
    index: int,
    ram_disk: Path,
    console: socket.socket,
    ports: Sequence[socket.socket],
    cables: Sequence[socket.socket],
) -> subprocess.Popen[bytes]:
    """Boot guest `index`. QEMU gets its own copies of the sockets. A lone guest has no cables."""
    arguments = [
        *_die_with_parent(),
        _programs.require(setup.machine.qemu),
        *("-nodefaults", "-no-user-config", "-no-reboot"),
        *("-display", "none", "-serial", "stdio"),
        *_processor_arguments(setup),
        *("-m", f"{setup.options.memory_mib}M"),
        *("-kernel", str(setup.kernel), "-initrd", str(ram_disk)),
        *("-append", f"{setup.machine.kernel_arguments} {_KERNEL_ARGUMENTS}"),
        *_share_arguments("host", Path("/"), ",readonly=on"),
        *_share_arguments("out", setup.out),
        *_port_arguments(ports),
        *_network_arguments(index, setup.options.nics, cables),
    ]
    return subprocess.Popen(
        arguments,
        stdin=subprocess.DEVNULL,
        stdout=console.fileno(),
        stderr=subprocess.STDOUT,
        pass_fds=[end.fileno() for end in (*ports, *cables)],
        # Ctrl-C should reach only this process, or it would look like a guest's death.
        start_new_session=True,
    )


def _die_with_parent() -> list[str]:
    # No clean-up runs after SIGKILL, so the kernel has to end QEMU then.
    setpriv = _programs.find("setpriv")
    return [setpriv, "--pdeathsig", "KILL"] if setpriv else []


def _processor_arguments(setup: Setup) -> list[str]:
    share = len(os.sched_getaffinity(0)) // setup.options.hosts
    # Emulated processors can miss the kernel's patches to its own code, which crashes the guest.
    count = setup.options.cpus or (max(1, min(share, _MOST_DEFAULT_CPUS)) if setup.kvm else 1)
    emulated = setup.machine.emulated_cpu + (setup.machine.avx_flags if setup.options.avx else "")
    return [
        *("-machine", setup.machine.board),
        *("-accel", "kvm" if setup.kvm else "tcg,thread=multi"),
        *("-cpu", "host" if setup.kvm else emulated),
        *("-smp", str(count)),
    ]


def _share_arguments(tag: str, folder: Path, extra: str = "") -> list[str]:
    path = str(folder).replace(",", ",,")
    # Without remapping, files on different file systems could share an inode number.
    return [
        *("-fsdev", f"local,id={tag},path={path},security_model=none,multidevs=remap{extra}"),
        *("-device", f"virtio-9p-pci,fsdev={tag},mount_tag={tag}"),
    ]


def _port_arguments(ports: Sequence[socket.socket]) -> list[str]:
    arguments = ["-device", f"virtio-serial-pci,max_ports={len(ports) + 1}"]
    for number, port in enumerate(ports, start=1):
        arguments += ["-chardev", f"socket,id=port{number},fd={port.fileno()}"]
        arguments += ["-device", f"virtserialport,chardev=port{number},nr={number}"]
    return arguments


def _network_arguments(index: int, nics: int, cables: Sequence[socket.socket]) -> list[str]:
    # The guest numbers its interfaces in this order.
    arguments = []
    for nic in range(nics):
        # The empty romfile spares the user a package of network boot firmware.
        card = f"virtio-net-pci,romfile=,mac=02:00:00:00:{nic:02x}:{index + 1:02x}"
        if cables:
            arguments += ["-netdev", f"socket,id=cable{nic},fd={cables[nic].fileno()}"]
            card += f",netdev=cable{nic}"
        arguments += ["-device", card]
    return arguments
