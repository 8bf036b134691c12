"""torch can move a storage under a live tensor."""

import mmap
import weakref

import numpy as np
import pytest

import rdma_transport as rt
from support import assert_same, pattern
from support.traffic import LARGE, offer, without_verbs

# The verbs suite imports no framework, to stay cheap. test_zero_copy.py has the verbs half.
pytestmark = [pytest.mark.framework, without_verbs]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def assert_carries_both_ways(torch, pair, tensor, seed):
    """Through torch's own operations, since an export to NumPy would fix the storage's size."""
    tensor.copy_(torch.from_numpy(pattern(len(tensor), seed)))
    receive = offer(pair.a, pair.b, "w", np.zeros(len(tensor), np.uint8))
    pair.a.send("w", tensor)
    assert_same(receive.wait(), pattern(len(tensor), seed))

    receive = offer(pair.a, pair.b, "w", tensor)
    pair.a.send("w", pattern(len(tensor), seed + 1))
    receive.wait()
    assert_same(tensor.clone().numpy(), pattern(len(tensor), seed + 1))


def test_a_storage_cannot_be_resized_under_a_registration_or_after_it(torch, pair):
    tensor = torch.zeros(LARGE, dtype=torch.uint8)
    address = tensor.data_ptr()
    with rt.register(tensor[8:]):
        assert_carries_both_ways(torch, pair, tensor[8:], 1)
        for size in (0, 2 * LARGE):
            with pytest.raises(RuntimeError, match="not resizable"):
                tensor.untyped_storage().resize_(size)
        assert tensor.data_ptr() == address
        assert_carries_both_ways(torch, pair, tensor[8:], 3)
    assert not tensor.untyped_storage().resizable()


def test_an_unregistered_storage_may_be_freed_and_grown_between_transfers(torch, pair):
    tensor = torch.zeros(LARGE, dtype=torch.uint8)
    for seed in (1, 3, 5):
        assert_carries_both_ways(torch, pair, tensor, seed)
        tensor.untyped_storage().resize_(0)
        tensor.untyped_storage().resize_(LARGE)


def test_a_registered_tensor_may_be_given_another_storage(torch, pair):
    tensor = torch.zeros(LARGE, dtype=torch.uint8)
    with rt.register(tensor):
        for seed in (1, 3, 5):
            assert_carries_both_ways(torch, pair, tensor, seed)
            tensor.set_(torch.zeros(LARGE, dtype=torch.uint8))


def test_a_registration_ends_when_the_address_that_its_storage_left_is_used_again(torch, pair):
    pages = np.frombuffer(mmap.mmap(-1, LARGE), np.uint8)
    tensor = torch.from_numpy(pages)
    storage = weakref.ref(tensor.untyped_storage())
    with rt.register(tensor):
        assert_carries_both_ways(torch, pair, tensor, 1)
        tensor.share_memory_()
        assert tensor.data_ptr() != pages.ctypes.data
        assert_carries_both_ways(torch, pair, tensor, 3)
        del tensor
        assert storage() is not None
        assert_carries_both_ways(torch, pair, torch.from_numpy(pages), 5)
        assert storage() is None
