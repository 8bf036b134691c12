"""rt.Rows: chosen rows of a tensor, at either end of a transfer."""

import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rdma_transport as rt
from rdma_transport import collectives, interop
from support import assert_same, pattern
from support.traffic import flush

SENT = [7, 2, 3, 4, 0, 7]
FILLED = [1, 8, 5, 6, 3, 2]


def cache(row, seed=0, count=9):
    return pattern(count * row, seed).reshape(count, 2, row // 2)


@pytest.mark.parametrize("row", [10, 50_000])
@pytest.mark.parametrize("first", ["sender", "receiver"])
def test_rows_go_to_rows_and_leave_the_others_alone(pair, row, first):
    source, out, expected = cache(row), cache(row, 1), cache(row, 1)
    expected[FILLED] = source[SENT]
    rows = rt.Rows(out, FILLED)
    if first == "sender":
        pair.a.send("kv", rt.Rows(source, SENT))
        assert pair.b.recv("kv", out=rows) is rows
    else:
        receive = pair.b.irecv("kv", 0, out=rows)
        flush(pair.b, pair.a)
        rt.wait_all([receive, pair.a.isend("kv", rt.Rows(source, SENT))])
    assert_same(out, expected)


def test_rows_are_an_ordinary_tensor_to_the_other_end_also_in_a_mapping(pair):
    source, out = cache(50_000), cache(50_000, 1)
    pair.a.send("kv", {"k": rt.Rows(source[:, 0], SENT), "none": rt.Rows(source, []), "n": 6})
    got = pair.b.recv("kv")
    assert_same(got["k"], source[SENT, 0])
    assert_same(got["none"], source[:0])
    pair.b.send("kv", got)
    parts = {"k": rt.Rows(out[:, 1], FILLED), "none": rt.Rows(out, []), "n": np.array(0)}
    pair.a.recv("kv", out=parts)
    assert_same(out[FILLED, 1], source[SENT, 0])
    assert_same(out[:, 0], cache(50_000, 1)[:, 0])


@pytest.mark.framework
def test_indices_are_taken_in_any_usual_form_and_copied(me, torch):
    listed, array, tensor = [4, 2], np.array([4, 2]), torch.tensor([4, 2])
    others = [(4, 2), range(4, 0, -2), iter([4, 2]), list(array), list(tensor), tensor.int()]
    others += [array.astype(">u2"), np.array([2, 3, 4], np.uint64)[::-2]]
    chosen = [rt.Rows(cache(10), it) for it in (listed, array, tensor, *others)]
    listed[0] = array[0] = tensor[0] = 0
    for rows in chosen:
        me.send("kv", rows)
        assert_same(me.recv("kv"), cache(10)[[4, 2]])
    for empty in ([], range(0), np.array([]), torch.tensor([])):
        me.send("kv", rt.Rows(cache(10), empty))
        assert me.recv("kv").shape == (0, 2, 5)


def test_its_attributes_are_read_only():
    source = cache(10)
    rows = rt.Rows(source, SENT)
    assert rows.tensor is source
    assert rows.indices.tolist() == SENT
    for name in ("tensor", "indices"):
        with pytest.raises(AttributeError):
            setattr(rows, name, None)
    with pytest.raises(ValueError, match="WRITEABLE"):
        rows.indices.flags.writeable = True


@pytest.mark.parametrize(
    ("indices", "error", "message"),
    [
        ([0, True], TypeError, "not booleans"),
        ([np.True_], TypeError, "not booleans"),
        (np.ones(9, bool), TypeError, "not booleans"),
        ([1.0], TypeError, "1.0 is not"),
        (np.ones(2), TypeError, "not float64"),
        (np.ones((2, 1), int), TypeError, r"shape \(2, 1\)"),
        (3, TypeError, "a list, a range or an array"),
        ({1, 2}, TypeError, "a list, a range or an array"),
        ([2**63], rt.ConfigError, f"index {2**63} is out of range"),
        (np.array([2**63], np.uint64), rt.ConfigError, f"index {2**63} is out of range"),
    ],
)
def test_what_is_no_list_of_indices_is_refused(indices, error, message):
    with pytest.raises(error, match=message):
        rt.Rows(cache(10), indices)


def test_bad_rows_are_refused_at_the_call_and_nothing_is_posted(me):
    source = cache(10)
    with pytest.raises(rt.ConfigError, match="index 9 is out of range for 9 rows"):
        me.isend("kv", rt.Rows(source, [0, 9]))
    with pytest.raises(rt.ConfigError, match=r"'k' in the mapping: the index -1 .* from the end"):
        me.isend("kv", {"k": rt.Rows(source, [0, -1])})
    with pytest.raises(rt.ConfigError, match="index 7 is repeated"):
        me.irecv("kv", out=rt.Rows(source, SENT))
    with pytest.raises(TypeError, match="read-only"):
        me.irecv("kv", out=rt.Rows(b"abc", [0]))
    with pytest.raises(TypeError, match="0-d tensor has no rows"):
        me.isend("kv", rt.Rows(np.array(1), []))
    with pytest.raises(TypeError, match="one tensor, not a Rows"):
        rt.Rows(rt.Rows(source, [0]), [0])
    assert me.stats()["pending"] == []


def test_nothing_grows_with_the_cache(me):
    huge = np.broadcast_to(np.arange(4), (1 << 50, 4))
    tracemalloc.start()
    me.send("kv", rt.Rows(huge, [(1 << 50) - 1, 5]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_same(me.recv("kv"), np.array([range(4)] * 2))
    assert peak < 1 << 20


def test_a_transfer_keeps_the_cache_alive_until_it_ends(me):
    source = cache(50_000).copy()
    alive = weakref.ref(source)
    send = me.isend("kv", rt.Rows(source, SENT))
    del source
    gc.collect()
    assert alive() is not None
    assert_same(me.recv("kv"), cache(50_000)[SENT])
    send.wait()
    assert alive() is None


@pytest.mark.framework
def test_a_torch_cache_is_held_in_place_and_autograd_hears_of_the_write(me, torch):
    out = torch.zeros(9, 4)
    receive = me.irecv("kv", out=rt.Rows(out, [5, 1]))
    with pytest.raises(RuntimeError, match="not resizable"):
        out.untyped_storage().resize_(0)
    loss = (torch.ones(9, 4, requires_grad=True) * out).sum()
    me.send("kv", rt.Rows(torch.arange(12.0).reshape(4, 3).T, [2, 0]))
    receive.wait()
    assert out[[5, 1]].tolist() == [[2, 5, 8, 11], [0, 3, 6, 9]]
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@pytest.mark.framework
def test_interop_copies_rows(torch):
    out = torch.zeros(9, 2, 5, dtype=torch.uint8)
    interop.copy_from_numpy(interop.to_numpy(rt.Rows(cache(10), SENT)), rt.Rows(out, FILLED))
    assert out._version > 0
    assert_same(out.numpy()[FILLED], cache(10)[SENT])
    assert not out[[0, 4, 7]].any()
    with pytest.raises(TypeError, match="cannot be viewed as one array"):
        interop.as_array(rt.Rows(out, [0]))


def test_collectives_take_rows_also_in_place(pair):
    def check(me):
        every = [np.arange(36).reshape(9, 4) * (rank + 1) for rank in range(2)]
        mine, expected = every[me.rank].copy(), every[me.rank].copy()
        rows = rt.Rows(mine, FILLED)
        gathered = collectives.all_gather(rows, endpoint=me)
        assert_same(gathered, np.stack(every)[:, FILLED])
        assert collectives.all_reduce(rows, endpoint=me) is rows
        expected[FILLED] = sum(every)[FILLED]
        assert_same(mine, expected)
        collectives.reduce_scatter(rt.Rows(mine, [1, 8]), out=rt.Rows(mine, [0]), endpoint=me)
        expected[0] = 2 * expected[[1, 8][me.rank]]
        collectives.broadcast(rt.Rows(mine, [7, 4]), 0, endpoint=me)
        expected[[7, 4]] = every[0][[7, 4]]
        assert_same(mine, expected)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(check, (pair.a, pair.b)))


def test_registering_rows_holds_their_whole_tensor(me):
    source = np.zeros((9, 50_000), np.uint8)
    with rt.register({"k": rt.Rows(source, [1])}), pytest.raises(ValueError, match="resize"):
        source.resize(3, refcheck=False)
