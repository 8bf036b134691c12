"""What is measured and checked, with both ranks in this process."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rdma_transport.bench import _payloads, _tables, _workloads
from rdma_transport.bench._contender import as_bytes
from rdma_transport.bench._errors import BenchError
from rdma_transport.bench._measure import measure
from rdma_transport.bench._ours import Ours
from rdma_transport.bench._results import Result
from rdma_transport.bench._sizes import KIB, MIB, format_size, parse_size

SIZE = 1000
WORKLOADS = {
    "latency": _workloads.latency(SIZE),
    "stream": _workloads.stream(SIZE, window=3),
    "round trip": _workloads.many(3, SIZE),
}


class Faulty(Ours):
    """Spoils the last tensor of the workload that it receives, after every batch."""

    def __init__(self, endpoint, spoil):
        super().__init__(endpoint)
        self._spoil = spoil

    def ping_pong(self, outgoing, incoming):
        return self._spoiling(super().ping_pong(outgoing, incoming), incoming)

    def exchange(self, outgoing, incoming):
        return self._spoiling(super().exchange(outgoing, incoming), incoming[-1])

    def _spoiling(self, loop, tensor):
        first = []

        def spoiled(count):
            stamps = loop(count)
            first.append(tensor.copy())
            self._spoil(tensor, first[0])
            return stamps

        return spoiled if tensor.nbytes == SIZE else loop


def flip_a_bit(tensor, first):
    tensor[SIZE - 1] ^= 1


def keep_the_first_payload(tensor, first):
    tensor[:] = first


@pytest.fixture
def run_both():
    with ThreadPoolExecutor(2) as threads:
        yield lambda contenders, workloads: [
            threads.submit(list, measure(it, workloads, 0.01, fit=False)) for it in contenders
        ]


def test_rank_0_gets_a_result_for_each_workload(pair, run_both):
    first, second = run_both([Ours(pair.a), Ours(pair.b)], list(WORKLOADS.values()))
    assert second.result() == [None] * 3
    results = first.result()
    assert [(it.kind, it.size) for it in results] == [
        ("latency", SIZE),
        ("stream", 3 * SIZE),
        ("round_trip", 3 * SIZE),
    ]
    assert all(0 < it.median <= it.percentile_99 for it in results)
    # The passes that it reports did take place.
    assert pair.a.stats()["peers"][pair.b.name]["bytes_sent"] >= sum(
        it.passes * it.size for it in results
    )


@pytest.mark.parametrize("link", ["shm"])
@pytest.mark.parametrize("spoil", [flip_a_bit, keep_the_first_payload])
@pytest.mark.parametrize(
    ("kind", "rank"),
    [("latency", 0), ("latency", 1), ("stream", 1), ("round trip", 0), ("round trip", 1)],
)
def test_a_corrupted_payload_stops_both_ranks(pair, run_both, spoil, kind, rank):
    contenders = [Ours(pair.a), Ours(pair.b)]
    contenders[rank] = Faulty(contenders[rank].endpoint, spoil)
    for outcome in run_both(contenders, [WORKLOADS[kind]]):
        with pytest.raises(BenchError, match=f"corrupted: .* {kind} test, rank {rank} received"):
            outcome.result()


def test_damage_is_located():
    tensors = [np.empty(5, np.uint8), np.empty((300, 1000), np.float32)]
    _payloads.fill(tensors, 7)
    assert _payloads.find_damage(tensors, 7) is None
    as_bytes(tensors[1])[1_199_999] ^= 0x80
    assert _payloads.find_damage(tensors, 7) == "byte 1,199,999 of tensor 1"


def test_tensors_that_changed_places_are_damage():
    tensors = [np.empty(MIB, np.uint8) for _ in range(2)]
    _payloads.fill(tensors, 7)
    assert _payloads.find_damage(tensors[::-1], 7)


def test_the_next_seed_changes_even_one_byte():
    tensors = [np.empty(1, np.uint8)]
    for seed in range(256):
        _payloads.fill(tensors, seed)
        assert _payloads.find_damage(tensors, seed + 1)


def test_resnet50_has_its_known_size():
    shapes = _workloads.resnet50().shapes
    assert (len(shapes), sum(map(math.prod, shapes))) == (161, 25_557_032)


def test_latency_is_half_a_pass_and_bandwidth_is_over_all_passes():
    latency = Result.of(_workloads.latency(8), [2.0] * 99 + [202.0])
    assert (latency.median, latency.percentile_99) == pytest.approx((1, 2))
    assert Result.of(_workloads.stream(100, window=4), [1.0, 1.0, 4.0]).bytes_per_second == 200


def test_a_speedup_does_not_depend_on_the_window():
    ours = Result.of(_workloads.stream(KIB, window=8), [1.0])
    theirs = Result.of(_workloads.stream(KIB, window=2), [1.0])
    assert _tables.speedups([ours], [theirs]) == [(ours, 4.0)]


def test_a_slow_link_goes_without_only_what_nobody_asked_for():
    assert _workloads.fit_to_link(_workloads.plan(None)[-1], MIB) is None
    latency, stream = (_workloads.fit_to_link(it, MIB) for it in _workloads.plan([16 * MIB]))
    assert latency.shapes == stream.shapes == ((16 * MIB,),)


@pytest.mark.parametrize(
    ("text", "size", "shown"),
    [
        ("8", 8, "8 B"),
        ("4KiB", 4096, "4 KiB"),
        ("1.5k", 1536, "1,536 B"),
        (" 1 M", 1 << 20, "1 MiB"),
        ("1MB", 10**6, "1,000,000 B"),
    ],
)
def test_sizes_are_read_and_shown(text, size, shown):
    assert (parse_size(text), format_size(size)) == (size, shown)
