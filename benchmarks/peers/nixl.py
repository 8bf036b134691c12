"""NIXL as a contender. Its memory is registered and its request is made once, and posted again."""

import functools
import importlib
from typing import Any

import numpy as np

from benchmarks import namespaces
from benchmarks.launch import Job
from benchmarks.member import Member
from benchmarks.peers import ucx
from benchmarks.reads import PAGES, SOURCE, WEIGHTS, Memory, time_reads
from rdma_transport.bench import Array, BenchError

ROWS = (WEIGHTS, PAGES)
# The contenders, by their `ucx_error_handling_mode`.
NAMES = {f"NIXL, errors={mode}": mode for mode in ("none", "peer")}


def _descriptors(arrays: list[Array]) -> Array:
    return np.array([(it.ctypes.data, it.nbytes, 0) for it in arrays], np.uint64)


def _read(agent: Any, request: Any) -> None:
    state = agent.transfer(request)
    while state == "PROC":
        state = agent.check_xfer_state(request)
    if state != "DONE":
        raise BenchError("a read of NIXL's failed")


def _work(error_handling: str, member: Member) -> None:
    namespaces.require_isolation("NIXL")
    api = importlib.import_module("nixl_cu12._api")
    settings = api.nixl_agent_config(enable_prog_thread=True, backends=[])
    agent = api.nixl_agent(f"rank{member.rank}", settings)
    agent.create_backend("UCX", {"ucx_error_handling_mode": error_handling})
    memories = {row: Memory.of(row, member.rank) for row in ROWS}
    for memory in memories.values():
        agent.register_memory(_descriptors(memory.tensors), "DRAM")
    mine = {row: _descriptors(memory.pieces) for row, memory in memories.items()}
    metadata, theirs = member.gather((agent.get_agent_metadata(), mine))[SOURCE]
    if member.rank == SOURCE:
        member.serve()
    else:
        source, reads, handles = agent.add_remote_agent(metadata), {}, []
        for row in ROWS:
            local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", mine[row], "DRAM")
            remote = agent.prep_xfer_dlist(source, theirs[row], "DRAM")
            every = np.arange(len(mine[row]), dtype=np.int32)
            request = agent.make_prepped_xfer("READ", local, every, remote, every)
            reads[row] = functools.partial(_read, agent, request)
            handles += request, local, remote
        member.serve(lambda row: time_reads(reads[row], memories[row], member.seconds))
        for handle in handles:
            handle.release()
        agent.remove_remote_agent(source)
    member.gather()


def job(name: str, link: str) -> Job:
    return Job(functools.partial(_work, NAMES[name]), variables=ucx.environment(link), polls=True)
