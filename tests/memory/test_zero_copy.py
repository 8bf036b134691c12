"""What a large tensor costs on verbs, and what is left registered afterwards."""

import collections
import contextlib
import gc

import numpy as np
import pytest

import rdma_transport as rt
from rdma_transport import _core
from support import assert_same, eventually, pattern
from support.traffic import offer, received

pytestmark = pytest.mark.verbs

# The most that a device's measured threshold can be.
ALWAYS_REGISTERED = 1 << 20


@pytest.fixture
def link():
    return "verbs"


@pytest.fixture(params=["rt.empty", "registered"])
def allocate(request):
    with contextlib.ExitStack() as registrations:

        def registered(size, dtype):
            array = np.empty(size, dtype)
            registrations.enter_context(rt.register(array))
            return array

        yield rt.empty if request.param == "rt.empty" else registered


def counters(endpoint):
    (peer,) = endpoint.stats()["peers"].values()
    counts = collections.Counter(peer["sent"], bytes_staged=peer["bytes_staged"])
    del counts["ACK"]
    return counts


def fresh_pair(members):
    """Linked by a tensor with no payload, so that nothing has been staged."""
    a, b = members()
    a.send("link", rt.DEAD)
    b.recv("link")
    return a, b


@pytest.mark.parametrize("size", [(8 << 10) + 1, (1 << 20) + 1])
def test_with_the_receiver_first_it_is_one_request_one_write_and_no_copy(members, allocate, size):
    a, b = fresh_pair(members)
    source, out = allocate(size, np.uint8), allocate(size, np.uint8)
    for seed in range(2):
        source[:] = pattern(size, seed)
        before = counters(a), counters(b)
        receive = offer(a, b, "w", out)
        a.send("w", source)
        assert_same(receive.wait(), source)
        assert counters(a) - before[0] == {"TENSOR_WRITE": 1}
        assert counters(b) - before[1] == {"TENSOR_REQUEST": 1}
    assert counters(a)["bytes_staged"] == counters(b)["bytes_staged"] == 0


def test_with_the_sender_first_it_is_request_response_write_and_no_copy(members, allocate):
    a, b = fresh_pair(members)
    source, out = allocate(1 << 20, np.uint8), allocate(1 << 20, np.uint8)
    source[:] = pattern(1 << 20)
    before = counters(a), counters(b)
    send = a.isend("w", source)
    eventually(lambda: received(b, "BUFFER_REQUEST"))
    assert_same(b.recv("w", 0, out=out), source)
    send.wait()
    assert counters(a) - before[0] == {"BUFFER_REQUEST": 1, "TENSOR_WRITE": 1}
    assert counters(b) - before[1] == {"BUFFER_RESPONSE": 1}
    assert counters(a)["bytes_staged"] == counters(b)["bytes_staged"] == 0


@pytest.mark.parametrize(("size", "staged"), [((128 << 10) - 1, True), (ALWAYS_REGISTERED, False)])
def test_ordinary_arrays_are_staged_below_128_kib_and_not_from_1_mib(members, size, staged):
    a, b = fresh_pair(members)
    receive = offer(a, b, "w", np.zeros(size, np.uint8))
    a.send("w", pattern(size))
    assert_same(receive.wait(), pattern(size))
    assert counters(a)["bytes_staged"] == counters(b)["bytes_staged"] == size * staged


def test_memory_is_registered_once_and_for_no_longer_than_it_was_asked(members, endpoint):
    # Closing empties the pool, whose idle blocks would otherwise be released at any moment.
    gc.collect()
    endpoint().close()
    a, b = fresh_pair(members)
    size = ALWAYS_REGISTERED
    plain, kept, shared = pattern(size), pattern(size), rt.empty(size, np.uint8)
    before = _core.count_mrs()
    # Memory is registered with each device that uses it.
    devices = len({a._settings.verbs_device, b._settings.verbs_device})
    with rt.register(kept):
        for source, out in [(plain, kept), (kept, shared), (shared, plain)] * 2:
            rt.wait_all([a.isend("w", source), b.irecv("w", 0, out=out)])
        assert _core.count_mrs() == before + 2 * devices
    assert _core.count_mrs() == before + devices
    del shared, source, out
    assert _core.count_mrs() == before
