"""Where cards, GPUs and CPUs are in this host, and how fast a card is."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rdma_transport import _core
from rdma_transport._cluster import local_ranks
from rdma_transport._errors import TransportError, warn_once
from rdma_transport._settings import Settings

ROOT = Path("/")


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _number(path: Path) -> float:
    """The number with which the file begins, or 0."""
    number = re.match(r"[0-9]+(\.[0-9]+)?", _read(path))
    return float(number[0]) if number else 0


@dataclass(frozen=True)
class Location:
    # The PCI root, the bridges and the device. Empty for CPUs and for a card in software.
    pci: tuple[str, ...] = ()
    numa_nodes: frozenset[int] = frozenset()

    @classmethod
    def of(cls, device: Path) -> "Location":
        node = _read(device / "numa_node")
        path = Path(os.path.relpath(device.resolve(), ROOT.resolve()))
        return cls(
            tuple(part for part in path.parts if ":" in part),
            frozenset([int(node)] if node.isdecimal() else []),
        )

    @property
    def slot(self) -> tuple[str, ...]:
        """Equal for the functions of one PCI device, which share its link."""
        return tuple(part.partition(".")[0] for part in self.pci)

    def shared_bridges(self, other: "Location") -> int:
        """The PCI root counts as one."""
        return len(set(self.pci) & set(other.pci))

    def distance(self, other: "Location") -> tuple[int, bool]:
        return -self.shared_bridges(other), self.numa_nodes.isdisjoint(other.numa_nodes)


# ---- Cards ----


def card_location(device: str) -> Location:
    return Location.of(ROOT / "sys/class/infiniband" / device / "device")


def card_rate(device: str, port: int) -> int:
    """In Mb/s: the port's rate, or its PCIe link's if that is less. 0 if it is not known."""
    folder = ROOT / "sys/class/infiniband" / device
    rate = _number(folder / f"ports/{port}/rate")
    transfers = _number(folder / "device/current_link_speed")
    # Below 8 GT/s, PCIe sends 10 bits for each 8.
    link = transfers * _number(folder / "device/current_link_width") * (0.8 if transfers < 8 else 1)
    return round(1000 * min(rate, link or rate))


def infiniband_guid(interface: str) -> bytes | None:
    """An IPoIB interface's hardware address has 20 bytes, and ends with its port's GUID."""
    address = _read(ROOT / "sys/class/net" / interface / "address")
    is_ipoib = re.fullmatch(r"([0-9a-f]{2}:){19}[0-9a-f]{2}", address)
    return bytes.fromhex(address.replace(":", ""))[-8:] if is_ipoib else None


# ---- This process ----


def cpu_location() -> Location:
    allowed = sum(1 << cpu for cpu in os.sched_getaffinity(0))
    return Location(
        numa_nodes=frozenset(
            int(node.name.removeprefix("node"))
            for node in ROOT.glob("sys/devices/system/node/node[0-9]*")
            if int(_read(node / "cpumap").replace(",", "") or "0", 16) & allowed
        )
    )


def gpu_location(bus: str) -> Location:
    return Location.of(ROOT / "sys/bus/pci/devices" / bus)


def survey(settings: Settings) -> dict[str, Any]:
    """Loads the driver, but makes no context."""
    rank = local_ranks.from_launcher().rank
    return _core.survey_gpu(rank if settings.cuda_device is None else settings.cuda_device)


def _gpus_by_procfs() -> list[str]:
    uuids = {}
    for folder in sorted(ROOT.glob("proc/driver/nvidia/gpus/*")):
        facts = dict(re.findall(r"^(.+?):[ \t]*(.*)$", _read(folder / "information"), re.MULTILINE))
        # A container or a cgroup may hide some, and CUDA then numbers the rest.
        if os.access(ROOT / f"dev/nvidia{facts.get('Device Minor')}", os.R_OK):
            uuids[folder.name] = facts.get("GPU UUID", "")
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return list(uuids)
    visible: list[str] = []
    for word in map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
        named = [
            bus
            for index, (bus, uuid) in enumerate(uuids.items())
            if word == str(index) or (word.startswith("GPU-") and uuid.startswith(word))
        ]
        # CUDA too stops at the first entry that names no one GPU.
        if len(named) != 1:
            break
        visible += named
    return visible


def visible_gpus(settings: Settings) -> list[str]:
    """Their PCI addresses, by CUDA's numbers.

    Only `gpudirect` asks CUDA, since starting it is slow and leaves a forked child without it.
    Otherwise they are taken to be numbered in PCI order, as GPUs of one model are.
    """
    if not settings.gpudirect:
        return _gpus_by_procfs()
    try:
        return [_core.survey_gpu(it)["bus"] for it in range(_core.survey_gpu(0)["devices"])]
    except TransportError as error:
        warn_once("gpudirect", "gpudirect is on, but no GPU can be found: %s", error)
        return []
