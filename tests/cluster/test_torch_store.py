"""torch's TCPStore listens on every interface, so these run in namespaces."""

import datetime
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


def _job(parent, through):
    import torch
    from torch import distributed

    try:
        if through == "init":
            me = rt.Endpoint(connect_timeout=60)
        else:
            import rdma_transport.torch  # noqa: F401

            distributed.init_process_group("rdma", timeout=datetime.timedelta(seconds=60))
    except (rt.ConfigError, distributed.DistError) as error:
        return str(error)
    parent.say("joined")
    parent.hear(110)
    if through == "init":
        me.send("x", 3)
        total = me.recv("x")
    else:
        total = torch.tensor(distributed.get_rank() + 1)
        distributed.all_reduce(total)
    parent.say(int(total))
    parent.hear(90)


@pytest.mark.parametrize("through", ["init", "the backend"])
def test_a_second_job_with_the_same_master_port_is_refused(site, through):
    host = site.host("a")
    host.resolve("a", "127.0.0.1")

    def start():
        return [host.call(_job, through, environment={**MASTER, "RANK": it}) for it in "01"]

    first = start()
    assert [it.hear(90) for it in first] == ["joined", "joined"]
    at_rank_0, at_rank_1 = (it.hear(90) for it in start())
    # init_process_group fails on the port before the backend is called.
    assert ("another job" if through == "init" else "EADDRINUSE") in at_rank_0
    assert "another job seems to use" in at_rank_1
    for it in first:
        it.say()
    assert [it.hear(90) for it in first] == [3, 3]
