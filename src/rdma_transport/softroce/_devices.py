"""Find the host's usable RDMA devices in sysfs."""

import os
from pathlib import Path

SYSFS = Path("/sys")
NODES = Path("/dev/infiniband")


def active() -> list[str]:
    """Name the devices that this user can open and connect queue pairs on."""
    names = []
    for verbs in SYSFS.glob("class/infiniband_verbs/uverbs*"):
        name = _read(verbs / "ibdev")
        # A container often shows its host's devices in sysfs without their nodes.
        if name and os.access(NODES / verbs.name, os.R_OK | os.W_OK) and _is_active(name):
            names.append(name)
    return sorted(names)


def _is_active(name: str) -> bool:
    device = SYSFS / "class/infiniband" / name
    # The other node types are iWARP, EFA and the like, which plain verbs cannot connect.
    if _read(device / "node_type") != "1: CA":
        return False
    return any(_read(state) == "4: ACTIVE" for state in device.glob("ports/*/state"))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
