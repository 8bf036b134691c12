"""Chosen rows of a tensor on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpu import put

import rdma_transport as rt
from rdma_transport import collectives, interop
from support import assert_same, pattern
from support.traffic import without_verbs

SENT = [7, 2, 3, 4, 0, 7]
FILLED = [1, 8, 5, 6, 3, 2]


def cache(row, seed=0):
    return pattern(9 * row, seed).reshape(9, row)


@pytest.mark.parametrize("row", [10, 500_000])
@without_verbs
def test_rows_go_between_gpus_and_the_host_in_one_mapping(pair, row):
    source, expected = cache(row), cache(row, 1)
    outs = {"a": put(expected), "b": expected.copy(), "c": put(expected)}
    sent = {"a": put(source), "b": put(source), "c": source}
    receive = pair.b.irecv("kv", 0, out={name: rt.Rows(it, FILLED) for name, it in outs.items()})
    send = pair.a.isend("kv", {name: rt.Rows(it, SENT) for name, it in sent.items()})
    rt.wait_all([receive, send])
    expected[FILLED] = source[SENT]
    for out in outs.values():
        assert_same(interop.to_numpy(out), expected)


def test_interop_copies_strided_rows():
    source, out, expected = put(cache(10)), put(cache(10, 1)), cache(10, 1)
    values = interop.to_numpy(rt.Rows(source[:, ::2], SENT))
    interop.copy_from_numpy(values, rt.Rows(out[:, 5:], FILLED))
    expected[FILLED, 5:] = cache(10)[SENT, ::2]
    assert_same(out.get(), expected)


@without_verbs
def test_rows_are_reduced_in_place(pair):
    def reduce(me):
        values = put(np.ones((9, 4), np.int32))
        collectives.all_reduce(rt.Rows(values, FILLED), endpoint=me)
        return values.get()[:, 0].tolist()

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(reduce, (pair.a, pair.b))) == [[1, 2, 2, 2, 1, 2, 2, 1, 2]] * 2
