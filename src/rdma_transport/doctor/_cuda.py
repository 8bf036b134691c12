"""Checks of the CUDA driver and its devices."""

import ctypes

import rdma_transport as rt
from rdma_transport._cluster import topology
from rdma_transport._settings import Settings
from rdma_transport.doctor._finding import Finding


def has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def check(settings: Settings) -> Finding:
    if not has_driver():
        return Finding("cuda", "ok", "no CUDA driver", facts={"devices": 0})
    try:
        facts = topology.survey(settings)
    except rt.TransportError as error:
        fix = "see what nvidia-smi says, and check CUDA_VISIBLE_DEVICES; give Docker --gpus"
        return Finding("cuda", "note", f"no GPU can be used: {error}", fix, {"devices": 0})
    summary = (
        f"CUDA {facts['driver']} with {facts['devices']} device(s), such as {facts['name']}; "
        "--verify tries their paths"
    )
    return Finding("cuda", "ok", summary, facts=facts)
