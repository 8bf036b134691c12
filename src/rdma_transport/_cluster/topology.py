"""Which GPU this process uses, and how near each RDMA card is to it."""

import os
from pathlib import Path
from typing import Any

from rdma_transport import _core
from rdma_transport._cluster.launchers import LOCAL_RANKS
from rdma_transport._errors import TransportError, warn_once
from rdma_transport._settings import Settings

SYSFS = Path("/sys")


def survey(settings: Settings) -> dict[str, Any]:
    """Loads the driver, but makes no context."""
    ranks = (os.environ.get(name, "") for name in LOCAL_RANKS)
    local_rank = next((int(rank) for rank in ranks if rank.isdecimal() and len(rank) < 9), 0)
    return _core.survey_gpu(local_rank if settings.cuda_device is None else settings.cuda_device)


def _node(device: Path) -> str:
    try:
        return (device / "numa_node").read_text()
    except OSError:
        return ""


def distance(card: str, settings: Settings) -> tuple[int, bool]:
    """Smaller the more PCI bridges it shares with the GPU, and then on the same NUMA node."""
    if not settings.gpudirect:
        return 0, False
    try:
        gpu = (SYSFS / "bus/pci/devices" / survey(settings)["bus"]).resolve()
    except TransportError as error:
        warn_once("gpudirect", "gpudirect is on, but no GPU can be found: %s", error)
        return 0, False
    device = (SYSFS / "class/infiniband" / card / "device").resolve()
    shared = Path(os.path.commonpath([gpu, device])).parts
    return -sum(":" in part for part in shared), _node(gpu) != _node(device)
