"""torch's TCPStore listens on every interface, so these run in namespaces."""

import os

import pytest
from callers import assert_all_talk, in_background

import rdma_transport as rt

pytestmark = [pytest.mark.framework, pytest.mark.slow]

MASTER = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}


def _through_tcp_stores(parent):
    from torch.distributed import TCPStore

    stores = [TCPStore("127.0.0.1", 29500, is_master=not rank) for rank in range(3)]
    starting = [
        in_background(rt.Endpoint, store=store, rank=rank, jobs={"ps": 1, "worker": 2})
        for rank, store in enumerate(stores)
    ]
    assert_all_talk([it.result() for it in starting])
    with pytest.raises(rt.TransferTimeoutError, match="worker:1 has not checked in"):
        rt.Endpoint(store=stores[0], rank=0, size=2, connect_timeout=1)

    os.environ.update(MASTER, RANK="1", MASTER_PORT="29501")
    with pytest.raises(rt.TransferTimeoutError, match=r"worker:0 has not .* 127.0.0.1:29501"):
        rt.Endpoint(connect_timeout=0.3)
    return [it.result().name for it in starting]


def test_a_tcp_store(site):
    assert site.host("a").call(_through_tcp_stores).hear(90) == ["ps:0", "worker:0", "worker:1"]


def _beside_a_process_group(parent):
    import torch
    from torch import distributed

    before = rt.Endpoint()
    distributed.init_process_group("gloo")
    after = rt.Endpoint()
    total = torch.tensor(before.rank + 1)
    distributed.all_reduce(total)
    before.send("x", 10 + before.rank)
    after.send("x", 20 + after.rank)
    parent.say([int(total), int(after.recv("x")), int(before.recv("x"))])
    parent.hear(90)


def test_without_torchrun_rank_0_serves_master_port_and_shares_it(site):
    host = site.host("a")
    host.resolve("a", "127.0.0.1")
    ranks = [host.call(_beside_a_process_group, environment={**MASTER, "RANK": it}) for it in "01"]
    assert [it.hear(90) for it in ranks] == [[3, 21, 11], [3, 20, 10]]
