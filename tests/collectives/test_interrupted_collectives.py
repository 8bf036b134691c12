"""A signal's handler raises at random instants in one member's calls."""

import collections
import random
import signal

import numpy as np
import pytest

import rdma_transport as rt
from rdma_transport import collectives
from support import SLOWNESS, loopback_cluster

CALLS = 3000
LENGTHS = [2, 2, 2, 40_000]


class Interrupt(BaseException):
    pass


def tensor_of(number, rank):
    """A sum of two different calls' tensors has unequal ends."""
    tensor = np.zeros(LENGTHS[number % len(LENGTHS)])
    tensor[-rank] = number + 1
    return tensor


def group_of(number):
    """Names take Python code to read, the first time and whenever they are written oddly."""
    return [None, [0, 1], [" worker:1", "worker:0"]][number % 3]


def _follow(parent, cluster, link):
    endpoint = rt.Endpoint(cluster, rank=1, transport=link, timeout=20 * SLOWNESS)
    wrong = 0
    for number in range(CALLS):
        tensor = tensor_of(number, 1)
        try:
            collectives.all_reduce(tensor, endpoint=endpoint, group=group_of(number))
        except rt.StepAbortedError:
            continue
        wrong += tensor[0] != tensor[-1]
    collectives.all_reduce(np.array(wrong), endpoint=endpoint)
    endpoint.close()


@pytest.mark.timeout(300, method="thread")
@pytest.mark.parametrize("link", ["shm", "tcp"])
def test_interrupts_never_give_a_wrong_sum_or_a_hang(endpoint, remote, link):
    cluster = loopback_cluster(2)
    remote(_follow, cluster, link)
    me = endpoint(cluster, rank=0, transport=link)
    armed, outcomes, chance = [], collections.Counter(), random.Random(0)

    def handler(*_):
        if armed:
            armed.clear()
            raise Interrupt

    previous = signal.signal(signal.SIGALRM, handler)
    try:
        for number in range(CALLS):
            tensor, group = tensor_of(number, 0), group_of(number)
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, 1e-4))
            try:
                # Python runs no handler between this and the call, so each one comes in the call.
                armed += [True]
                collectives.all_reduce(tensor, endpoint=me, group=group)
                armed.clear()
            except Interrupt:
                outcomes["interrupted"] += 1
            else:
                outcomes["right" if tensor[0] == tensor[-1] == number + 1 else "wrong"] += 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert collectives.all_reduce(np.array(outcomes["wrong"]), endpoint=me) == 0
    assert outcomes["interrupted"] > 0
