"""torch can move a storage under a live tensor."""

import copy
import gc
import itertools
import mmap
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rdma_transport as rt
from rdma_transport import collectives
from support import assert_same, eventually, pattern
from support.traffic import LARGE, offer, without_verbs

# The verbs suite imports no framework, to stay cheap.
pytestmark = pytest.mark.framework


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


def assert_held(tensor):
    address, size = tensor.data_ptr(), tensor.untyped_storage().nbytes()
    for wanted in (0, 2 * size):
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.untyped_storage().resize_(wanted)
    assert tensor.data_ptr() == address


def assert_free(tensor):
    count = 2 * tensor.numel()
    assert tensor.resize_(count).untyped_storage().nbytes() == count * tensor.element_size()


@without_verbs
def test_a_storage_cannot_be_resized_until_its_registration_ends(torch, pair):
    tensor = torch.zeros(LARGE, dtype=torch.uint8)
    with rt.register(tensor[8:]):
        assert_carries_both_ways(torch, pair, tensor[8:], 1)
        assert_held(tensor)
        assert_carries_both_ways(torch, pair, tensor[8:], 3)
    assert_free(tensor)


class Exporter:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def as_subclass(tensor):
    return tensor.as_subclass(type("Subclass", (type(tensor),), {}))


@pytest.mark.parametrize(
    "wrap",
    [lambda it: it, as_subclass, Exporter, lambda it: {"part": it}],
    ids=["plain", "subclass", "by dlpack", "mapping"],
)
@without_verbs
def test_borrowed_storages_stay_in_place_until_their_transfers_end(torch, pair, wrap):
    source, out = torch.ones(LARGE), torch.zeros(LARGE)
    transfers = [pair.a.isend("there", wrap(source)), pair.a.irecv("back", out=wrap(out))]
    for tensor in (source, out):
        assert_held(tensor)
        with pytest.raises(RuntimeError, match="while a transfer borrows it"):
            tensor.share_memory_()
    pair.b.send("back", pair.b.recv("there"))
    rt.wait_all(transfers)
    assert out.sum() == LARGE
    assert_free(source)
    assert out.share_memory_().is_shared()


@without_verbs
def test_a_refused_resize_is_undone_and_can_be_repeated(torch, pair):
    out = torch.zeros(3, 2).T
    receive = pair.b.irecv("w", out=out)
    with pytest.raises(RuntimeError, match="not resizable"):
        out.resize_(LARGE)
    pair.a.send("w", torch.arange(6.0).view(2, 3))
    assert receive.wait().shape == (2, 3)
    assert out.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert out.resize_(LARGE).untyped_storage().nbytes() == 4 * LARGE


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_last_of_overlapping_holders_frees_the_storage(torch, endpoint, order):
    me, tensor = endpoint(), torch.zeros(8)
    ends = [me.irecv("a", out=tensor[:4]).cancel, rt.register(tensor).close]
    ends.append(me.irecv("b", out=tensor[4:]).cancel)
    for index in order:
        assert_held(tensor)
        ends[index]()
    assert_free(tensor)


def test_threads_may_hold_one_storage_at_once(torch, endpoint):
    me, tensor = endpoint(), torch.zeros(4, 2)

    def hold(row):
        for _ in range(500):
            receive = me.irecv(f"row {row}", out=tensor[row])
            with rt.register(tensor):
                me.send(f"row {row}", np.ones(2, np.float32))
            assert not tensor.untyped_storage().resizable()
            receive.wait()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(hold, range(4)))
    assert_free(tensor)


@without_verbs
def test_a_dropped_transfer_holds_the_storage_until_it_ends(torch, pair):
    tensor = torch.ones(LARGE)
    pair.a.isend("w", tensor)
    assert_held(tensor)
    assert pair.b.recv("w").all()
    eventually(tensor.untyped_storage().resizable)


def test_a_hold_changes_nothing_else_about_a_storage(torch, endpoint):
    me, shared, fixed = endpoint(), torch.zeros(4).share_memory_(), torch.from_numpy(np.zeros(4))
    address = shared.data_ptr()
    receive = me.irecv("w", out={"shared": shared, "fixed": fixed})
    assert shared.is_shared() and shared.share_memory_().data_ptr() == address
    assert_free(copy.deepcopy(fixed))
    receive.cancel()
    assert_held(fixed)


@pytest.mark.parametrize("holder", ["transfer", "registration"])
@pytest.mark.parametrize(
    "export",
    [
        lambda it: it.numpy(),
        lambda it: it[2:].numpy(force=True),
        lambda it: as_subclass(it).numpy(),
        np.asarray,
    ],
    ids=["plain", "view", "subclass", "asarray"],
)
def test_an_export_to_numpy_during_a_hold_forbids_resizing_for_good(
    torch, endpoint, holder, export
):
    me, tensor = endpoint(), torch.zeros(8)
    end = me.irecv("w", out=tensor).cancel if holder == "transfer" else rt.register(tensor).close
    array = export(tensor)
    end()
    assert_held(tensor)
    tensor.fill_(3)
    assert (array == 3).all()


def test_views_copies_and_refused_exports_during_a_hold_forbid_nothing(torch, endpoint):
    tensor = torch.zeros(8, dtype=torch.complex64)
    receive = endpoint().irecv("w", out=tensor)
    kept = [tensor[2:], tensor.clone().numpy(), tensor.conj().numpy(force=True)]
    with pytest.raises(RuntimeError, match="conjugate bit"):
        tensor.conj().numpy()
    receive.cancel()
    assert_free(tensor)
    del kept


def test_a_forked_child_may_resize_what_its_parent_has_lent(torch, endpoint):
    tensor = torch.zeros(4)
    receive = endpoint().irecv("w", out=tensor)
    if not (child := os.fork()):
        os._exit(not tensor.untyped_storage().resizable())
    assert os.waitpid(child, 0)[1] == 0
    assert_held(tensor)
    receive.cancel()


def test_a_tensor_that_keeps_its_own_registration_is_collected(torch):
    tensor = torch.zeros(4)
    tensor.registration, view = rt.register(tensor), tensor.detach()
    del tensor
    gc.collect()
    assert_free(view)


def test_a_collective_frees_its_tensor_however_it_ends(torch, endpoint):
    me, tensor = endpoint(), torch.ones(4, 2).T
    collectives.all_reduce(tensor, endpoint=me)
    assert tensor.untyped_storage().resizable()
    with pytest.raises(TypeError, match="xor") as kept:
        collectives.all_reduce(tensor, "xor", endpoint=me)
    assert tensor.untyped_storage().resizable(), kept


@without_verbs
def test_an_unregistered_storage_may_be_freed_and_grown_between_transfers(torch, pair):
    tensor = torch.zeros(LARGE, dtype=torch.uint8)
    for seed in (1, 3, 5):
        assert_carries_both_ways(torch, pair, tensor, seed)
        tensor.untyped_storage().resize_(0)
        tensor.untyped_storage().resize_(LARGE)


@without_verbs
def test_a_registered_tensor_may_be_given_another_storage(torch, pair):
    tensor = torch.zeros(LARGE, dtype=torch.uint8)
    with rt.register(tensor):
        for seed in (1, 3, 5):
            assert_carries_both_ways(torch, pair, tensor, seed)
            tensor.set_(torch.zeros(LARGE, dtype=torch.uint8))


@without_verbs
def test_sharing_a_storage_ends_its_registration(torch, pair):
    pages = np.frombuffer(mmap.mmap(-1, LARGE), np.uint8)
    tensor = torch.from_numpy(pages)
    storage = weakref.ref(tensor.untyped_storage())
    with rt.register(tensor):
        assert_carries_both_ways(torch, pair, tensor, 1)
        tensor.share_memory_()
        assert tensor.data_ptr() != pages.ctypes.data
        assert_carries_both_ways(torch, pair, tensor, 3)
        del tensor
        assert storage() is None
        assert_carries_both_ways(torch, pair, torch.from_numpy(pages), 5)
