"""Two processes: CUDA IPC, deaths, faults and forks."""

import math
import os
import signal
import subprocess
import sys

import cupy
import gpu
import numpy as np
import pytest
from gpu import LARGE, MIB, only_on_double, put, side_stream, slow_kernel, traffic

import rdma_transport as rt
from support import assert_same, eventually, loopback_cluster, pattern
from support.traffic import received, without_verbs


@pytest.fixture
def with_sender(endpoint, remote):
    def start(function, link="shm", **settings):
        cluster, settings = loopback_cluster(), {"transport": link, **settings}
        other = remote(_as_sender, function, cluster, settings)
        return endpoint(cluster, rank=1, **settings), other

    return start


def _as_sender(parent, function, cluster, settings):
    with rt.Endpoint(cluster, rank=0, timeout=30, **settings) as me:
        result = function(parent, me)
    assert gpu.REAL or not gpu.state.misuse, gpu.state.misuse
    return result


def _send_fresh_allocations(parent, me):
    addresses = set()
    for seed in range(3):
        tensor, fresh = put(np.zeros(LARGE + 512, np.uint8)), put(pattern(LARGE + 512, seed))
        addresses.add(tensor.data.ptr)
        with side_stream():
            slow_kernel(0.1)
            cupy.copyto(tensor, fresh)
            me.isend("w", tensor[512:]).wait()
        del tensor, fresh
        gpu.free_unused()
    return traffic(me), len(addresses)


def _receive_three(me):
    out = put(np.zeros(LARGE, np.uint8))
    for seed in range(3):
        assert_same(me.recv("w", 0, out=out).get(), pattern(LARGE + 512, seed)[512:])


def test_ipc_follows_kernels_and_addresses_that_are_freed_and_reused(with_sender):
    me, other = with_sender(_send_fresh_allocations, cuda_ipc=True)
    _receive_three(me)
    theirs, addresses = other.hear()
    assert addresses < 3
    assert (
        theirs["bytes"] == traffic(me)["bytes"] == {"staged": 0, "ipc": 3 * LARGE, "gpudirect": 0}
    )


def test_ipc_is_off_by_default(with_sender):
    me, other = with_sender(_send_fresh_allocations)
    _receive_three(me)
    assert other.hear()[0]["why"] == traffic(me)["why"] == "the cuda_ipc setting is off"


@only_on_double
def test_a_handle_that_cannot_be_opened_falls_back(with_sender, state, caplog):
    state.failing = b"cuIpcOpen"
    me, other = with_sender(_send_fresh_allocations, cuda_ipc=True)
    _receive_three(me)
    assert other.hear()[0]["path"] == traffic(me)["path"] == "staged"
    eventually(lambda: "CUDA IPC failed: cuIpcOpenMemHandle" in caplog.text)


def _send_managed(parent, me):
    me.isend("w", put(pattern(LARGE), managed=True)).wait()
    return traffic(me)["why"]


def test_memory_that_cannot_be_exported_is_staged(with_sender):
    me, other = with_sender(_send_managed, cuda_ipc=True)
    assert_same(me.recv("w", out=put(np.zeros(LARGE, np.uint8))).get(), pattern(LARGE))
    assert "cannot export" in other.hear()


def _send_registered(parent, me):
    for seed in range(2):
        tensor = put(pattern(MIB, seed))
        with rt.register(tensor):
            rt.wait_all([me.isend("w", tensor) for _ in range(3)])
        del tensor
    parent.hear()


@only_on_double
def test_a_registered_tensor_is_opened_once_and_outlives_the_opening(with_sender, state):
    before = state.imports_made
    me, other = with_sender(_send_registered, cuda_ipc=True)
    out = put(np.zeros(MIB, np.uint8))
    for count in range(6):
        assert_same(me.recv("w", 0, out=out).get(), pattern(MIB, count // 3))
    assert state.imports_made - before < 6
    eventually(lambda: state.imports_open == 0)
    other.say()
    other.hear()


def _send_one(parent, me):
    me.isend("w", put(pattern(3 * LARGE))).wait()


@only_on_double
@pytest.mark.parametrize(("link", "ipc"), [("shm", False), ("shm", True), ("tcp", False)])
def test_a_peer_dies_in_mid_copy(with_sender, state, link, ipc):
    state.copies_allowed = 0
    me, other = with_sender(_send_one, link, cuda_ipc=ipc)
    receive = me.irecv("w", 0, out=put(np.zeros(3 * LARGE, np.uint8)))
    eventually(lambda: state.copies_queued)
    other.kill()
    eventually(lambda: not me.alive)
    assert not receive.done()
    state.copies_allowed = -1
    with pytest.raises(rt.PeerLostError):
        receive.wait()
    assert (state.copies_queued, state.imports_open) == (0, 0)


def _fault(parent, me):
    tensor = put(pattern(MIB))
    slow_kernel(faults=True)
    for _ in range(2):
        with pytest.raises(rt.TransportError, match=r"'w'.*CUDA_ERROR_ILLEGAL_ADDRESS"):
            me.isend("w", tensor).wait()
    parent.say("survived")
    parent.hear()


@without_verbs
def test_a_faulting_kernel_is_an_exception_at_both_ends(with_sender, link):
    me, other = with_sender(_fault, link)
    with pytest.raises(rt.PeerLostError):
        me.recv("w", 0, out=put(np.zeros(MIB, np.uint8)))
    assert other.hear() == "survived"


def _fork(parent, me):
    tensor = put(pattern(LARGE))
    me.isend("w", tensor).wait()
    send = me.isend("w", tensor)
    if (child := os.fork()) == 0:
        try:
            with pytest.raises(rt.ConfigError, match="child of a fork"):
                rt.Endpoint().send(
                    "w",
                    gpu.SimpleNamespace(
                        __cuda_array_interface__={
                            "shape": (1,),
                            "typestr": "|u1",
                            "data": (tensor.data.ptr, False),
                        }
                    ),
                )
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    send.wait()


def test_a_fork_harms_nothing_and_its_child_is_told(with_sender):
    me, other = with_sender(_fork)
    for _ in range(2):
        assert_same(me.recv("w", out=put(np.zeros(LARGE, np.uint8))).get(), pattern(LARGE))
    other.hear()


def test_the_cpu_faults_on_a_device_address_and_host_tensors_load_no_driver():
    program = """
import ctypes, resource, rdma_transport as rt
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
rt.send("w", bytes(1 << 20)), rt.recv("w")
print("libcuda" in open("/proc/self/maps").read(), flush=True)
memory = rt._core.GpuBytes(0, 8)
ctypes.string_at(memory.__cuda_array_interface__["data"][0], 8)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.stdout, result.returncode) == ("False\n", -signal.SIGSEGV)


def _announce_and_wait(parent, me):
    me.send("w", pattern(LARGE))
    parent.hear()


@without_verbs
def test_a_time_out_holds_when_the_sender_freezes_in_a_paced_payload(with_sender, link):
    me, other = with_sender(_announce_and_wait, link, peer_timeout=math.inf)
    with side_stream():
        out = put(np.zeros(LARGE, np.uint8))
        slow_kernel(1)
        receive = me.irecv("w", 0, out=out)
    eventually(lambda: received(me, "READY"))
    other.freeze()
    eventually(lambda: me.stats()["peers"]["worker:0"]["sent"]["GRANT"])
    with pytest.raises(rt.PeerLostError, match="in the middle of a payload"):
        rt.wait_all([receive], 0)
