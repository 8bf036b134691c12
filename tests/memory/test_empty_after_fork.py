"""A forked child keeps the `rt.empty` arrays that its parent frees, and no longer than it lives."""

import os
import resource
from socket import socketpair

import numpy as np
from pages import heap_bytes

import rdma_transport as rt
from support import pattern

SIZE = 1 << 20


def filled(seed):
    array = rt.empty(SIZE, np.uint8)
    array[:] = pattern(SIZE, seed)
    return array


def arrays_in_memory():
    return heap_bytes() / SIZE


def fork_reader(array, seed, pipe, generations=1):
    """Returns a function that has the last of the children check the array, and exit."""
    theirs, ours = pipe
    if not (child := os.fork()):
        if generations == 2 and os.fork():
            os._exit(0)
        ours.close()
        theirs.recv(1)
        theirs.send(b"y" if np.array_equal(array, pattern(SIZE, seed)) else b"n")
        os._exit(0)
    theirs.close()
    if generations == 2:
        os.waitpid(child, 0)

    def check():
        with ours:
            ours.send(b"?")
            assert ours.recv(1) == b"y"
        if generations == 1:
            os.waitpid(child, 0)

    return check


def fork_every_epoch(_):
    """Each child is alive when the next is forked."""
    earlier = None
    for epoch in range(20):
        check = fork_reader(filled(epoch), epoch, socketpair())
        if earlier:
            earlier()
        earlier = check
        assert arrays_in_memory() <= 2
    earlier()
    filled(0)
    return arrays_in_memory()


def test_children_keep_what_their_parent_frees_and_it_is_reclaimed_after_them(remote):
    assert remote(fork_every_epoch).hear() == 0


def leave_it_to_a_grandchild(_):
    check = fork_reader(filled(1), 1, socketpair(), generations=2)
    filled(2)
    assert arrays_in_memory() == 1
    check()


def test_a_grandchild_keeps_it_too_but_nothing_that_was_made_later(remote):
    remote(leave_it_to_a_grandchild).hear()


def free_later_arrays(_):
    earlier = [filled(seed) for seed in range(41)]
    check = fork_reader(earlier[-1], 40, socketpair())
    for seed in range(10):
        filled(seed)
    assert arrays_in_memory() == len(earlier)
    del earlier
    check()


def test_a_child_does_not_keep_later_arrays_that_share_a_mapping_with_its_own(remote):
    remote(free_later_arrays).hear()


def fork_without_descriptors(_):
    array, pipe = filled(1), socketpair()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    check = fork_reader(array, 1, pipe)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    del array
    check()


def test_a_child_keeps_it_though_no_descriptor_was_left_at_the_fork(remote):
    remote(fork_without_descriptors).hear()
