"""What one member has: versions, cards and GPUs, as plain data."""

import contextlib
import functools
import os
import platform
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import rdma_transport as rt
from rdma_transport import _core
from rdma_transport._cluster import cards, ofi, rails, rdma
from rdma_transport._cluster.family import LocalPort
from rdma_transport._cluster.local_ranks import LocalRank
from rdma_transport._settings import MOST_RAILS, Settings
from rdma_transport.doctor import _cuda, _verbs
from rdma_transport.doctor._verify.children import Absent, Child, Parent, supervise

Survey = dict[str, Any]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _describe_card(port: LocalPort) -> dict[str, Any]:
    folder = rdma.SYSFS / port.device
    rate = _read(folder / f"ports/{port.port}/rate")
    emulated = _read(folder / "node_desc") == "rxe"
    speed, width = (_read(folder / f"device/current_link_{it}") for it in ("speed", "width"))
    model, firmware = _read(folder / "hca_type"), _read(folder / "fw_ver")
    words = [port.fabric, rate, model, firmware and f"firmware {firmware}"]
    words += [speed and f"{speed} x{width}", "emulated by soft-RoCE" * emulated]
    return {
        "gigabits": float(rate.partition(" ")[0] or 0),
        "emulated": emulated,
        "text": ", ".join(filter(None, words)),
    }


def _describe_cards(ports: Sequence[LocalPort], settings: Settings) -> dict[str, Any]:
    """`rails` is how many of them a link of a lone process has."""
    choices = cards.Chooser(replace(settings, gpudirect=False), LocalRank()).choose(ports)
    best = sum(choice.own and not choice.group for choice in choices)
    scarce = _core.lockable_bytes() < rails.AMPLE_MEMLOCK
    return {
        "cards": {cards.name_of(port): _describe_card(port) for port in ports},
        "rails": min(best, settings.rails or (1 if scarce else MOST_RAILS)),
    }


def _find_verbs(settings: Settings) -> dict[str, Any]:
    if not rdma.has_device():
        raise Absent("this host has no RDMA device")
    family = rdma.Verbs(settings)
    ports = family.ports("")
    found = _describe_cards(ports, settings)
    for port in ports:
        found["cards"][cards.name_of(port)].setdefault("routes", []).append(family.describe(port))
    found["left_out"] = {
        cards.name_of(port): port.problem or "the settings leave it out"
        for port in rdma.list_ports()
        if cards.name_of(port) not in found["cards"]
    }
    return found


def _find_ofi(settings: Settings) -> dict[str, Any]:
    named = settings.transport == "ofi" or settings.ofi_provider != Settings.ofi_provider
    if not (named or ofi.efa_devices()):
        raise Absent("this host has no EFA device, and RDMA_TRANSPORT_OFI_PROVIDER names no other")
    ports = ofi.usable_ports(settings)
    version = "libfabric {}.{}, provider {}".format(*_core.libfabric_version(), ports[0].fabric)
    return {"version": version, **_describe_cards([it for it in ports if it.is_card], settings)}


def _find_gpus(settings: Settings) -> dict[str, Any]:
    if not _cuda.has_driver():
        raise Absent("there is no CUDA driver")
    first = _core.survey_gpu(0)
    devices = [_core.survey_gpu(number) for number in range(first["devices"])]
    return {"version": f"CUDA {first['driver']}", "devices": devices}


_FINDERS = {"verbs": _find_verbs, "ofi": _find_ofi, "GPU": _find_gpus}


def _look(find: Callable[[Settings], dict[str, Any]], settings: Settings, parent: Parent) -> None:
    def work() -> dict[str, Any]:
        parent.begin("listing the devices")
        try:
            return find(settings)
        except rt.TransportError as error:
            raise Absent(str(error)) from None

    parent.attempt(work)


def _describe_host() -> dict[str, str]:
    cpu = [it for it in _read(Path("/proc/cpuinfo")).splitlines() if it.startswith("model name")]
    system = "Linux"
    with contextlib.suppress(OSError):
        system = platform.freedesktop_os_release()["PRETTY_NAME"]
    return {
        "versions": f"rdma_transport {rt.__version__}, Python {platform.python_version()}, "
        f"NumPy {np.__version__}",
        "system": f"{system}, kernel {platform.release()}, {' '.join(platform.libc_ver())}",
        "processor": f"{cpu[0].partition(': ')[2] if cpu else platform.machine()}, "
        f"{len(os.sched_getaffinity(0))} of {os.cpu_count()} cores",
        "memlock": _verbs.check_memlock(matters=False).summary,
    }


def take(settings: Settings, deadline: float) -> Survey:
    """Each kind of device has an `Outcome`."""
    children = [Child(functools.partial(_look, find, settings)) for find in _FINDERS.values()]
    outcomes = dict(zip(_FINDERS, supervise(children, deadline), strict=True))
    for child in children:
        child.close()
    # Containers of one machine count as hosts, since shm needs one network namespace.
    machine = _read(Path("/proc/sys/kernel/random/boot_id")), os.stat("/proc/self/ns/net").st_ino
    return {
        "host": socket.gethostname(),
        "machine": str(machine),
        "about": _describe_host(),
        **outcomes,
    }
