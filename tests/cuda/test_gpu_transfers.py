"""Tensors on a GPU at either end, within one process."""

import gc
import time
import weakref
from types import SimpleNamespace

import cupy
import gpu
import numpy as np
import pytest
from gpu import (
    LARGE,
    MIB,
    busy_stream,
    foreign,
    only_on_double,
    put,
    side_stream,
    slow_kernel,
    traffic,
)

import rdma_transport as rt
from support import assert_same, eventually, pattern
from support.traffic import assert_idle, flush, without_verbs

pytestmark = without_verbs
sizes = pytest.mark.parametrize("size", [100, LARGE])
PLACES = {"host": np.array, "gpu": put}


def values(array):
    with side_stream():
        return array if isinstance(array, np.ndarray) else array.get()


def blank(size=LARGE):
    return put(np.zeros(size, np.uint8))


def move(pair, tensor, out):
    rt.wait_all([pair.b.irecv("w", 0, out=out), pair.a.isend("w", tensor)])


@pytest.mark.parametrize("ends", ["gpu gpu", "host gpu", "gpu host"])
def test_any_mix_of_ends_in_either_order(pair, ends):
    source, target = map(PLACES.get, ends.split())
    for size in (0, 1, 9000, 65537, 2 * MIB, LARGE):
        out = target(np.zeros(size, np.uint8))
        move(pair, source(pattern(size)), out)
        assert_same(values(out), pattern(size))
        pair.a.send("w", source(pattern(size, 1)))
        assert pair.b.recv("w", out=out) is out
        assert_same(values(out), pattern(size, 1))


@sizes
def test_a_tensor_that_its_caller_never_got_goes_from_the_gpu_to_the_next_receive(pair, size):
    state = {"gpu": pattern(size, 1), "host": pattern(size, 2)}
    outs = [blank(size), {"gpu": blank(size), "host": np.zeros(size, np.uint8)}]
    receives = [pair.b.irecv("w", 0, out=out) for out in outs]
    pair.a.send("w", pattern(size))
    pair.a.send("w", state)
    assert_idle(pair.b)
    with pytest.raises(rt.TransferTimeoutError):
        rt.wait_all([*receives, pair.b.irecv("never")], 0)
    assert_same(values(pair.b.recv("w", out=blank(size))), pattern(size))
    for name, part in pair.b.recv("w").items():
        assert_same(part, state[name])


def test_a_send_that_is_dropped_in_a_cycle_keeps_its_tensor(pair):
    tensor = put(pattern(LARGE))
    reference = weakref.ref(tensor)
    cycle = [pair.a.isend("w", tensor)]
    cycle.append(cycle)
    del tensor, cycle
    gc.collect()
    assert reference() is not None
    assert_same(pair.b.recv("w"), pattern(LARGE))
    eventually(lambda: reference() is None)


@sizes
def test_a_member_sends_to_itself(pair, size):
    me = pair.a
    for source in PLACES.values():
        out = blank(size)
        rt.wait_all([me.irecv("w", 0, out=out), me.isend("w", source(pattern(size)), 0)])
        assert_same(values(out), pattern(size))


@sizes
@pytest.mark.parametrize("call", ["send", "isend"])
@pytest.mark.parametrize("wrap", [lambda it: it, foreign], ids=["cupy", "interface"])
def test_a_send_sees_a_slow_kernel_on_a_side_stream(pair, size, call, wrap):
    tensor, fresh = blank(size), put(pattern(size))
    with side_stream():
        slow_kernel()
        cupy.copyto(tensor, fresh)
        getattr(pair.a, call)("w", wrap(tensor))
    assert_same(pair.b.recv("w"), pattern(size))


@sizes
def test_out_is_not_written_before_its_queued_readers_finish(pair, size):
    out, seen = put(pattern(size)), blank(size)
    with side_stream() as stream:
        slow_kernel()
        cupy.copyto(seen, out)
        move(pair, pattern(size, 1), out)
    assert_same(values(out), pattern(size, 1))
    stream.synchronize()
    assert_same(values(seen), pattern(size))


def test_a_slow_kernel_holds_up_no_other_tensor_and_keeps_its_place(pair):
    slow, quick, outs = put(pattern(MIB)), put(pattern(MIB, 1)), [blank(MIB), blank(MIB)]
    with busy_stream() as stream:
        with stream:
            first = pair.a.isend("w", slow)
        receives = [pair.b.irecv("w", 0, out=out) for out in outs]
        rt.wait_all([pair.a.isend("w", quick), receives[1]])
        assert not first.done()
    receives[0].wait()
    for seed, out in enumerate(outs):
        assert_same(values(out), pattern(MIB, seed))


@pytest.mark.parametrize("index", [np.s_[:, ::2], np.s_[::-3, 5:700], np.s_[7:9, ::-1]], ids=str)
def test_strided_tensors(pair, index):
    host = pattern(4 * 900 * 800).view(np.uint32).reshape(900, 800)
    expected = np.zeros_like(host)
    expected[index] = host[index]
    for wrap in (foreign, lambda it: it):
        out = put(np.zeros_like(host))
        move(pair, wrap(put(host)[index]), out[index])
        assert_same(values(out), expected)


def test_a_mapping_may_mix_host_and_gpu(pair):
    host = {"z": pattern(3 * MIB + 1), "a": pattern(77), "e": pattern(0), "m": pattern(MIB, 2)}
    sent = {name: it if name == "a" else put(it) for name, it in host.items()}
    out = {name: np.zeros_like(it) if name == "m" else blank(it.size) for name, it in host.items()}
    move(pair, sent, out)
    for name, expected in host.items():
        assert_same(values(out[name]), expected)
    pair.a.send("w", rt.DEAD)
    assert pair.b.recv("w", out=out) is rt.DEAD


def test_results_are_made_on_the_device_asked_for(pair):
    of_jax = SimpleNamespace(local_hardware_id=0, platform="gpu")
    for device in (None, "cuda", "cuda:0", " GPU:0", 0, of_jax):
        pair.a.send("w", {"x": pattern(1000)})
        got = pair.b.recv("w", framework="cupy", device=device)["x"]
        assert isinstance(got, cupy.ndarray)
        assert_same(values(got), pattern(1000))
    # As JAX's devices are, whatever their kind.
    others = [SimpleNamespace(local_hardware_id=0, platform=it) for it in ("cpu", "tpu")]
    for device in ("cuda:99", "cpu", "tpu", -1, True, *others):
        with pytest.raises(rt.ConfigError):
            pair.b.recv("w", framework="cupy", device=device, timeout=1)


def test_jax_arrays(pair):
    jax = pytest.importorskip("jax")
    array = jax.device_put(pattern(MIB), jax.local_devices(backend="cuda")[0])
    pair.a.isend("w", array)
    assert_same(np.asarray(pair.b.recv("w", framework="jax", device="cuda")), pattern(MIB))
    eventually(lambda: "gpu" in pair.a.stats()["peers"][pair.b.name])
    with pytest.raises(TypeError, match="read-only"):
        pair.b.recv("w", out=array)


def test_bad_tensors_are_refused(pair):
    array, host = blank(100), np.zeros(100, np.uint8)
    with pytest.raises(rt.ConfigError, match="CUDA has no memory"):
        pair.a.send("w", foreign(array, data=(host.ctypes.data, False)))
    with pytest.raises(rt.ConfigError, match="beyond"):
        pair.a.send("w", foreign(array, shape=(1 << 40,)))
    for changes in ({"data": (array.data.ptr, True)}, {"strides": (0,)}, {"shape": (-1,)}):
        with pytest.raises(TypeError):
            pair.b.recv("w", out=foreign(array, **changes))


def test_a_receive_that_waits_for_a_kernel_hands_its_tensor_back(pair):
    out = blank()
    send = pair.a.isend("w", put(pattern(LARGE)))
    with busy_stream() as stream:
        with stream:
            receive = pair.b.irecv("w", 0, out=out)
        eventually(lambda: pair.b.stats()["peers"][pair.a.name]["received"]["READY"])
        assert receive.cancel()
        send.wait()
    assert not values(out).any()
    assert_same(values(pair.b.recv("w", out=out)), pattern(LARGE))


def test_an_unmatched_send_is_cancelled_and_aborted(pair):
    assert pair.a.isend("w", blank(MIB)).cancel()
    send = pair.a.isend("w", blank(MIB), step=1)
    pair.b.abort(1)
    with pytest.raises(rt.StepAbortedError):
        send.wait()


@only_on_double
@pytest.mark.parametrize("ending", ["cancel", "abort", "close"])
def test_no_copy_is_left_queued_when_a_transfer_ends_in_mid_copy(pair, state, ending):
    out, tensor = blank(), put(pattern(LARGE))
    state.copies_allowed = 6
    transfers = [pair.b.irecv("w", 0, step=1, out=out), pair.a.isend("w", tensor, step=1)]
    eventually(lambda: state.copies_allowed == 0 and state.copies_queued)
    if ending == "cancel":
        assert not any(transfer.cancel() for transfer in transfers)
    elif ending == "abort":
        pair.a.abort(1)
        flush(pair.a, pair.b)
    time.sleep(0.05)
    assert not all(transfer.done() for transfer in transfers)
    state.copies_allowed = -1
    if ending == "close":
        pair.a.close(0)
    eventually(lambda: all(transfer.done() for transfer in transfers))
    assert state.copies_queued == 0
    if ending == "cancel":
        assert_same(values(out), pattern(LARGE))


@only_on_double
def test_staging_is_bounded_pinned_and_overlapped(pair, state):
    size = 40 * MIB
    tensor, out = put(pattern(size)), blank(size)
    pageable, state.copies_allowed = state.pageable_bytes, 12
    transfers = [pair.b.irecv("w", 0, out=out), pair.a.isend("w", tensor)]
    eventually(lambda: state.copies_allowed == 0)
    # Twelve copies cannot have read all twenty chunks, and the first is already in place.
    assert_same(out.values[:MIB], pattern(MIB))
    state.copies_allowed = -1
    rt.wait_all(transfers)
    assert state.pageable_bytes == pageable
    assert state.locked_bytes <= 16 * MIB
    on_shm = pair.link == "shm"
    why = "the cuda_ipc setting is off" if on_shm else f"{pair.link} carries only host memory"
    counts = {"staged": size, "ipc": 0, "gpudirect": 0}
    assert traffic(pair.a) == traffic(pair.b) == {"bytes": counts, "path": "staged", "why": why}


def test_more_transfers_than_chunks_both_ways(pair):
    size, transfers, outs = 70_000, [], []
    for seed in range(60):
        sender, receiver = (pair.a, pair.b) if seed % 2 else (pair.b, pair.a)
        outs.append(blank(size))
        transfers.append(sender.isend(str(seed), put(pattern(size, seed))))
        transfers.append(receiver.irecv(str(seed), out=outs[-1]))
    rt.wait_all(transfers)
    for seed, out in enumerate(outs):
        assert_same(values(out), pattern(size, seed))


@only_on_double
def test_the_driver_is_never_called_under_the_lock(pair, state):
    calls = []
    # stats() takes the engine's lock, so this would never return.
    state.on_call = gpu.double.Hook(lambda: calls.append(pair.b.stats()))
    for size in (100, 3 * MIB):
        pair.b.send("w", put(pattern(size)))
        pair.a.recv("w")
        rt.wait_all([pair.b.isend("w", put(pattern(size))), pair.a.irecv("w")])
        move(pair, pattern(size), blank(size))
    assert calls


@only_on_double
def test_a_failed_copy_is_an_exception_and_the_link_goes_on(pair, state):
    state.failing = b"cuMemcpyAsync"
    for size in (100, LARGE):
        with pytest.raises(rt.TransportError, match=r"'w'.* failed on the GPU: cuMemcpyAsync"):
            move(pair, pattern(size), blank(size))
        with pytest.raises(rt.TransportError, match="failed on the GPU: cuMemcpyAsync"):
            pair.a.send("x", blank(size))
    flush(pair.a, pair.b)


@only_on_double
def test_pages_that_cannot_be_pinned_still_serve(pair, state, caplog):
    state.failing = b"cuMemHostRegister"
    out = blank()
    move(pair, put(pattern(LARGE)), out)
    assert_same(values(out), pattern(LARGE))
    eventually(lambda: "cannot be pinned" in caplog.text)


@only_on_double
def test_a_stream_that_is_being_captured_is_refused(pair):
    tensor = blank(100)
    with side_stream() as stream, pytest.raises(rt.ConfigError, match="CUDA graph"):
        gpu.double.capture(stream.ptr, True)
        pair.a.send("w", tensor)
