"""NIXL as a contender. Its memory is registered and its request is made once, and posted again."""

import functools
import importlib
import os
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from harness import namespaces, ucx
from harness.serving.cases import READER, SOURCE, Memory, Times, run_ends, time_reads
from rdma_transport.bench._contender import Array
from rdma_transport.bench._errors import BenchError

ERROR_HANDLING = ("none", "peer")


def _agent(name: str, link: str, error_handling: str) -> Any:
    namespaces.require_isolation("NIXL")
    os.environ.update(ucx.environment(link), NIXL_LOG_LEVEL="ERROR")
    api = importlib.import_module("nixl_cu12._api")
    agent = api.nixl_agent(name, api.nixl_agent_config(enable_prog_thread=True, backends=[]))
    agent.create_backend("UCX", {"ucx_error_handling_mode": error_handling})
    return agent


def _descriptors(arrays: list[Array]) -> Array:
    return np.array([(it.ctypes.data, it.nbytes, 0) for it in arrays], np.uint64)


def _register(agent: Any, cases: Sequence[str], rank: int) -> dict[str, Memory]:
    memories = {case: Memory.of(case, rank) for case in cases}
    for memory in memories.values():
        agent.register_memory(_descriptors(memory.tensors), "DRAM")
    return memories


def _source(link: str, error_handling: str, cases: Sequence[str], pipe: Connection) -> Times:
    agent = _agent("source", link, error_handling)
    memories = _register(agent, cases, SOURCE)
    pieces = {case: _descriptors(memory.pieces) for case, memory in memories.items()}
    pipe.send((agent.get_agent_metadata(), pieces))
    pipe.recv()
    return {}


def _read(agent: Any, request: Any) -> None:
    state = agent.transfer(request)
    while state == "PROC":
        state = agent.check_xfer_state(request)
    if state != "DONE":
        raise BenchError("a read of NIXL's failed")


def _reader(
    link: str, error_handling: str, cases: Sequence[str], seconds: float, pipe: Connection
) -> Times:
    agent = _agent("reader", link, error_handling)
    memories = _register(agent, cases, READER)
    metadata, pieces = pipe.recv()
    source, times = agent.add_remote_agent(metadata), {}
    for case, memory in memories.items():
        local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", _descriptors(memory.pieces), "DRAM")
        remote = agent.prep_xfer_dlist(source, pieces[case], "DRAM")
        every = np.arange(len(memory.pieces), dtype=np.int32)
        request = agent.make_prepped_xfer("READ", local, every, remote, every)
        times[case] = time_reads(functools.partial(_read, agent, request), memory, seconds)
        for handle in (request, local, remote):
            handle.release()
    agent.remove_remote_agent(source)
    pipe.send(None)
    return times


def measure(error_handling: str, link: str, cases: Sequence[str], seconds: float) -> Times:
    return run_ends(
        functools.partial(_source, link, error_handling, cases),
        functools.partial(_reader, link, error_handling, cases, seconds),
    )
