"""Sends a tensor from the GPU to a second process over each link, and says which path it took."""

import contextlib
import ctypes
import json
import subprocess
import sys
from typing import Any

import rdma_transport as rt
from rdma_transport import _core
from rdma_transport._cluster import rdma, topology
from rdma_transport._settings import TRANSPORTS, Settings
from rdma_transport.bench._pair import free_ports
from rdma_transport.doctor._finding import Finding, Status, warnings_as

_SIZE = 1 << 20
_PATIENCE = 60


def _exchange(ordinal: int, rank: int, link: str, addresses: list[str]) -> dict[str, Any]:
    """There and back, so that both directions are tried."""
    tensor = _core.GpuBytes(ordinal, _SIZE)
    with rt.Endpoint({"rank": addresses}, rank=rank, transport=link, timeout=_PATIENCE) as me:
        for turn in (0, 1):
            (me.isend("gpu", tensor) if turn == rank else me.irecv("gpu", out=tensor)).wait()
        return dict(me.stats()["peers"][me.members[1 - rank]]["gpu"])


def _try_links(ordinal: int, links: list[str]) -> dict[str, dict[str, Any]]:
    ports = iter(free_ports(2 * len(links)))
    plan = {link: [f"127.0.0.1:{next(ports)}" for _ in range(2)] for link in links}
    command = [sys.executable, "-m", __name__, str(ordinal), json.dumps(plan)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as other:
        try:
            with warnings_as("cuda", "note"):
                return {link: _exchange(ordinal, 0, link, plan[link]) for link in links}
        finally:
            other.kill()


def _links(settings: Settings) -> list[str]:
    links = ["shm", "tcp"]
    with contextlib.suppress(rt.ConfigError):
        links += ["verbs"] if rdma.usable_ports(settings) else []
    return [link for link in TRANSPORTS if link in links]


def check(settings: Settings) -> Finding:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Finding("cuda", "ok", "no CUDA driver", facts={"devices": 0})
    try:
        facts = topology.survey(settings)
        paths = _try_links(facts["ordinal"], _links(settings))
    except rt.TransportError as error:
        fix = "see what nvidia-smi says, and check CUDA_VISIBLE_DEVICES; give Docker --gpus"
        return Finding("cuda", "note", f"no GPU can be used: {error}", fix, {"devices": 0})
    lines = [f"CUDA {facts['driver']} with {facts['devices']} device(s); tried {facts['name']}"]
    lines += [f"{link}: {it['path']} ({it['why']})" for link, it in paths.items()]
    wanted = {"shm": settings.cuda_ipc, "verbs": settings.gpudirect}
    fell_back = any(wanted.get(link) and it["path"] == "staged" for link, it in paths.items())
    fix = "see 'When a path is not taken' in docs/gpu.md" if fell_back else ""
    taken = {link: {"path": it["path"], "why": it["why"]} for link, it in paths.items()}
    status: Status = "note" if fell_back else "ok"
    return Finding("cuda", status, "\n".join(lines), fix, {**facts, "paths": taken})


if __name__ == "__main__":
    for name, places in json.loads(sys.argv[2]).items():
        _exchange(int(sys.argv[1]), 1, name, places)
