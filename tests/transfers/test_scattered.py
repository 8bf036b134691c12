"""Large payloads of many pieces, whose cuts differ at the two ends."""

import numpy as np
import pytest

import rdma_transport as rt
from support import assert_same, pattern
from support.traffic import lacks_locked_memory, reads_are_refused

PAGE = 16 << 10
MEMORY = {
    "plain": lambda shape: np.zeros(shape, np.uint8),
    "empty": lambda shape: rt.empty(shape, np.uint8),
}


def staged(pair):
    ends = ((pair.a, pair.b), (pair.b, pair.a))
    return np.array([it.stats()["peers"][peer.name]["bytes_staged"] for it, peer in ends])


def move(pair, tensor, out):
    """Returns the bytes that each end staged."""
    before = staged(pair)
    rt.wait_all([pair.b.irecv("w", 0, out=out), pair.a.isend("w", tensor)])
    return staged(pair) - before


def pages(make, count, seed):
    whole = make((2 * count, PAGE))
    indices = np.random.default_rng(seed).permutation(2 * count)[:count]
    return whole, indices, rt.Rows(whole, indices)


def columns(make, count, seed):
    whole, box = make((count, 2 * PAGE)), np.s_[::-1, seed : seed + PAGE]
    return whole, box, whole[box]


def dense(make, count, _):
    whole = make((count, PAGE))
    return whole, np.s_[:], whole


@pytest.mark.parametrize("memory", MEMORY)
@pytest.mark.parametrize(
    ("source", "target"), [(pages, pages), (pages, columns), (columns, dense), (dense, pages)]
)
def test_long_runs_go_from_their_memory_to_their_memory(pair, link, source, target, memory):
    # From 16 MiB on, shm reads the sender's memory.
    count = 1100 if link == "shm" else 150
    values = pattern(count * PAGE).reshape(count, PAGE)
    whole, chosen, tensor = source(MEMORY[memory], count, 1)
    whole[chosen] = values
    whole, chosen, out = target(MEMORY[memory], count, 2)
    whole[...] = 7
    at_sender, at_receiver = move(pair, tensor, out)
    assert_same(whole[chosen], values)
    whole[chosen] = 7
    assert (whole == 7).all()
    if lacks_locked_memory(link) or (link == "shm" and reads_are_refused()):
        return
    assert at_sender == 0
    # On tcp, up to 68 KiB are read with the header, and a little of each chunk with its head.
    assert at_receiver <= ((68 << 10) + values.size // 100 if link == "tcp" else 0)


@pytest.mark.parametrize("memory", MEMORY)
def test_a_mapping_of_odd_pieces_from_two_allocations_arrives_whole(pair, link, memory):
    random = np.random.default_rng(0)
    sizes = [
        *random.choice([0, 1, 63, 5001, 16384, 70_001], 1500 if link == "shm" else 100),
        5 << 20,
        1,
        0,
    ]

    def cut(wholes, rows):
        ends = np.cumsum([0, *(2 * size for size in sizes)])
        parts = {}
        for index, size in enumerate(sizes):
            room = wholes[index % 2][ends[index] : ends[index + 1]]
            if size % rows:
                parts[f"{index:04}"] = room[:size]
            else:
                parts[f"{index:04}"] = room.reshape(rows, -1)[:, : size // rows]
        return parts

    sources, targets = ([MEMORY[memory](2 * sum(sizes)) for _ in range(2)] for _ in range(2))
    for seed, whole in enumerate(sources):
        whole[:] = pattern(whole.size, seed)
    sent = cut(sources, 2)
    # The receiver's rows are adjacent where the sender's are not.
    out = {name: part.reshape(sent[name].shape) for name, part in cut(targets, 1).items()}
    move(pair, sent, out)
    pair.b.send("back", out)
    back = pair.a.recv("back")
    send = pair.a.isend("again", sent)
    again = pair.b.recv("again")
    send.wait()
    for name, part in sent.items():
        for got in (out, back, again):
            assert np.array_equal(got[name], part)


@pytest.mark.parametrize(
    "link", [pytest.param(it, marks=getattr(pytest.mark, it)) for it in ("verbs", "ofi")]
)
def test_many_short_boxes_of_one_matrix_are_not_staged(pair, link):
    source = pattern(512 * 8192).reshape(512, 8192)
    out = np.zeros((512, 4096), np.uint8)
    sent, filled = (
        {str(row): whole[row : row + 4, :4096] for row in range(0, 512, 4)}
        for whole in (source, out)
    )
    assert move(pair, sent, filled).tolist() == [0, 0] or lacks_locked_memory(link)
    assert_same(out, source[:, :4096])
