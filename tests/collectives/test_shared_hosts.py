"""Members that share hosts. Each loopback address stands for a host."""

import itertools

import numpy as np
import pytest
from calling import HALVES, on_all, reduced, values
from test_collective_values import check_every_collective

from support import assert_same, loopback_cluster

# Runs of like and unlike lengths, a host that comes twice, and no runs at all.
SPREADS = ["aabb", "aabbcc", "aaabcc", "abbbbc", "aabbaa", "abab", "abcaa"]


@pytest.fixture
def spread(endpoint):
    def make(hosts):
        addresses = loopback_cluster(len(hosts))["worker"]
        cluster = {
            "worker": [
                f"127.0.0.{ord(host) - ord('a') + 1}:{address.rpartition(':')[2]}"
                for host, address in zip(hosts, addresses, strict=True)
            ]
        }
        return [endpoint(cluster, rank=rank) for rank in range(len(hosts))]

    return make


@pytest.mark.parametrize("hosts", SPREADS)
def test_every_collective_gives_the_bits_of_rank_order(spread, hosts, short_segments):
    def check(me):
        ranks = list(range(len(hosts)))
        for shape in [(0,), (3,), (65,), (1, 300), (9001,)]:
            check_every_collective(me, ranks, shape)
        for dtype, op in itertools.product([*HALVES, "complex64"], ["mean", "product"]):
            every = [values(5003, dtype, rank) for rank in ranks]
            total = reduced(op, every)
            assert_same(me.all_reduce(every[me.rank].copy(), op), total)
            share = np.array_split(total, len(hosts))[me.rank]
            assert_same(me.reduce_scatter(every[me.rank], op), share)

    on_all(spread(hosts), check)


SIZE = 3 << 20
# The fewest copies of the tensor that can cross between three hosts.
CROSSINGS = {
    "all_reduce": (lambda me, x: me.all_reduce(x), 4),
    "broadcast": (lambda me, x: me.broadcast(x, 4), 2),
    "all_gather": (lambda me, x: me.all_gather(x[: SIZE // 6]), 2),
    # One more third than that: parts are folded in rank order, and so end on the last host.
    "reduce_scatter": (lambda me, x: me.reduce_scatter(x), 2 + 2 / 3),
}


@pytest.mark.parametrize("name", CROSSINGS)
def test_a_large_tensor_crosses_between_hosts_no_more_than_it_must(spread, name):
    hosts, (call, copies) = "aabbcc", CROSSINGS[name]
    everyone = spread(hosts)
    on_all(everyone, lambda me: call(me, np.ones(SIZE, np.uint8)))
    crossed = sum(
        counts["bytes_received"]
        for me in everyone
        for peer, counts in me.stats()["peers"].items()
        if hosts[me.members.index(peer)] != hosts[me.rank]
    )
    assert 0 <= crossed - copies * SIZE < 5000
