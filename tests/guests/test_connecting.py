"""listen and connect: who links to whom, and under which name."""

import json
import multiprocessing
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rdma_transport as rt
from rdma_transport import collectives
from support import SLOWNESS, assert_same, free_ports, pattern
from support.namespaces import Site

HERE = "127.0.0.1:0"


@pytest.mark.parametrize("size", [100, 300_000])
def test_tensors_go_both_ways_and_peer_says_whom_to_answer(linked, link, size):
    server, client, to_server, to_client = linked
    request = server.irecv("request")
    client.send("request", pattern(size, 1), to_server)
    assert_same(request.wait(), pattern(size, 1))
    assert (request.peer, client.guests) == (to_client, [to_server])
    server.send(rt.Key("answer", dst=to_client), pattern(size, 2), f" {to_client}\n")
    assert_same(client.recv("answer", to_server, out=np.zeros(size, np.uint8)), pattern(size, 2))
    traffic = server.stats()["peers"][to_client]
    assert (traffic["transport"], traffic["bytes_received"]) == (link, size)


def test_two_clusters_link_and_stay_as_they_were(members):
    ours, theirs = members(), members()
    name = theirs[0].connect(ours[0].listen(HERE))
    assert name not in theirs[0].members
    with ThreadPoolExecutor(4) as threads:
        ranks = enumerate(ours + theirs)
        sums = threads.map(
            lambda it: collectives.all_reduce(np.array([it[0]]), endpoint=it[1]), ranks
        )
        assert [int(it[0]) for it in sums] == [1, 1, 5, 5]
    for me in (ours[0], theirs[0]):
        assert (me.rank, me.size, me.alive) == (0, 2, ["worker:1"])
        assert me.members == ["worker:0", "worker:1"]
        me.send("to the other member", 7)
    assert ours[1].recv("to the other member") == 7
    with pytest.raises(rt.ConfigError, match="is not a member"):
        collectives.barrier(endpoint=theirs[0], group=["worker:0", name])
    with pytest.raises(rt.ConfigError, match="rank from 0 to 1"):
        theirs[0].send("x", 1, 3)


def test_a_guest_hears_only_of_users_aborts_while_it_is_linked(lone):
    server, client = lone(), lone()
    server.abort(1)
    name = client.connect(server.listen(HERE))
    server.scope("rdma_transport.test").abort(2)
    server.abort(3)
    with pytest.raises(rt.StepAbortedError):
        client.recv("x", name, step=3)
    for scope, step in ((client, 1), (client.scope("rdma_transport.test"), 2)):
        scope.send("x", step, client.name, step=step)
        assert scope.recv("x", client.name, step=step) == step


def test_calls_that_cross_or_repeat_make_one_link(lone):
    a, b = lone(), lone()
    calls = [(a, b.listen(HERE)), (b, a.listen(HERE))] * 3
    start = threading.Barrier(len(calls))

    def connect(call):
        start.wait()
        return call[0].connect(call[1])

    with ThreadPoolExecutor(len(calls)) as threads:
        names = list(threads.map(connect, calls))
    assert names == [*a.guests, *b.guests] * 3
    a.send("x", 5, names[0])
    assert b.recv("x", names[1]) == 5


def test_listening_again_gives_the_same_address(lone):
    server = lone()
    address = server.listen(HERE)
    place = address.removeprefix("rdma://").partition("/")[0]
    assert [server.listen(), server.listen(HERE), server.listen(place)] == [address] * 3
    with pytest.raises(rt.ConfigError, match="this endpoint's own address"):
        server.connect(address)
    with pytest.raises(rt.ConfigError, match="the port is in use"):
        lone().listen(place)
    assert server.guests == []


def test_a_fixed_port_takes_the_secret_and_may_open_late(lone):
    place = f"127.0.0.1:{free_ports(1)[0]}"
    server, client = lone(secret="one"), lone(secret="one")
    with pytest.raises(rt.TransferTimeoutError, match="nothing listens there"):
        client.connect(place, timeout=0.2 * SLOWNESS)
    with ThreadPoolExecutor(1) as threads:
        early = threads.submit(client.connect, place)
        address = server.listen(at=place)
        assert [early.result()] == client.guests
    other = lone(secret="another")
    with pytest.raises(rt.ConfigError, match="different secrets"):
        other.connect(place)
    assert len(server.guests) == 1
    assert [other.connect(address)] == other.guests


def test_a_members_port_takes_no_guest(endpoint, lone):
    place = f"127.0.0.1:{free_ports(1)[0]}"
    endpoint({"worker": [place]})
    with pytest.raises(rt.ConfigError, match=r"for members; guests need its listen"):
        lone().connect(place)


def test_transports_that_differ_are_named(endpoint):
    server, client = (endpoint(rank=0, size=1, transport=it) for it in ("shm", "tcp"))
    with pytest.raises(rt.ConfigError, match="insists on transport"):
        client.connect(server.listen(HERE))


def listen_and_wait(parent, link):
    me = rt.Endpoint(rank=0, size=1, transport=link)
    parent.say(me.listen(HERE))
    parent.hear(100)


def test_a_frozen_or_dead_address_fails_and_says_why(lone, remote, link):
    server, client = remote(listen_and_wait, link), lone()
    address = server.hear()
    server.freeze()
    with pytest.raises(rt.TransferTimeoutError, match=r"after 0\.2 s: no answer.*frozen"):
        client.connect(address, timeout=0.2)
    with ThreadPoolExecutor(1) as threads:
        closing = lone()
        call = threads.submit(closing.connect, address)
        closing.close()
        assert isinstance(call.exception(20 * SLOWNESS), rt.TransferCancelledError)
    server.kill()
    with pytest.raises(rt.PeerLostError, match="nothing listens there"):
        client.connect(address)
    with pytest.raises(rt.TransferCancelledError, match="the endpoint is closed"):
        closing.listen(HERE)


def test_a_lone_endpoint_needs_no_dst_only_where_one_peer_can_be_meant(lone):
    first, second, client = lone(), lone(), lone()
    client.send("self", 1)
    assert client.recv("self") == 1
    names = [client.connect(first.listen(HERE))]
    client.send("x", 2)
    assert first.recv("x") == 2
    with pytest.raises(rt.ConfigError, match="needs a dst on an endpoint that listens"):
        first.send("x", 3)
    names.append(client.connect(second.listen(HERE)))
    with pytest.raises(rt.ConfigError, match="connected to several"):
        client.send("x", 4)
    client.disconnect(names[0])
    client.send("x", 5)
    assert second.recv("x") == 5
    waiting = client.irecv("x")
    second.close()
    for late in (waiting, client.isend("x", 6), client.irecv("x")):
        with pytest.raises(rt.PeerLostError, match=names[1]):
            late.wait()


def test_a_trace_names_each_guest_and_has_no_token(lone, tmp_path):
    server, client = lone(trace=tmp_path), lone()
    address, names = server.listen(HERE), []
    for index in range(3):
        name = client.connect(address)
        names += server.guests
        client.send(f"key {index}", index)
        server.recv(f"key {index}")
        client.disconnect(name)
    server.close()
    [text] = [path.read_text() for path in tmp_path.iterdir()]
    writes = [it["args"] for it in json.loads(text) if it["name"] == "TENSOR_WRITE"]
    assert [it["peer"] for it in writes] == names
    assert address[-32:] not in text


def send_and_end(address):
    me = rt.Endpoint(name="child:4", rank=0, size=1)
    me.connect(address)
    me.send("result", pattern(300_000, 3))


def serve_children(parent, method):
    rt.init(rank=0, size=1, timeout=30 * SLOWNESS)
    address = rt.listen()
    # A Remote is no daemon, and so may have children.
    child = multiprocessing.get_context(method).Process(target=send_and_end, args=[address])
    child.start()
    result = rt.irecv("result")
    assert_same(result.wait(), pattern(300_000, 3))
    child.join()
    rt.disconnect(result.peer)
    with pytest.raises(rt.ConfigError, match="the whole address"):
        rt.Endpoint(rank=0, size=1).connect("127.0.0.1:" + address[:-33].rpartition(":")[2])
    return child.exitcode, result.peer.partition("#")[0], rt.guests()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_connect_with_only_loopback_and_another_jobs_variables(tmp_path, method):
    job = {"RANK": "3", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    job["TF_CONFIG"] = '{"cluster": {"ps": ["localhost:1"]}, "task": {"type": "ps", "index": 0}}'
    with Site(tmp_path) as site:
        parent = site.host("alone").call(serve_children, method, environment=job)
        assert parent.hear(60) == (0, "child:4", [])


def serve_once(parent):
    with rt.Endpoint(rank=0, size=1, transport="tcp", ports="30000") as me:
        parent.say(me.listen())
        return int(me.recv("x", timeout=30 * SLOWNESS))


def call_once(parent, address):
    with rt.Endpoint(rank=0, size=1, ports="30000") as me:
        me.listen()
        me.send("x", 9, me.connect(address))


def test_an_address_that_both_hosts_have_is_passed_over(tmp_path):
    with Site(tmp_path) as site:
        switch, hosts = site.switch(), [site.host("first"), site.host("second")]
        for number, host in enumerate(hosts, 1):
            host.add_bridge("docker0", "172.17.0.1/16")
            switch.plug(host, "eth0", f"192.0.2.{number}/24")
        server = hosts[0].call(serve_once)
        address = server.hear()
        assert address.startswith("rdma://172.17.0.1,192.0.2.1:30000/")
        hosts[1].call(call_once, address).hear()
        assert server.hear() == 9


def run_example(parent):
    page = Path(__file__).parents[2] / "docs" / "serving.md"
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(example, names)
    return names["answer"].tolist(), names["update"].step


def test_the_example_in_the_manual_runs(tmp_path):
    with Site(tmp_path) as site:
        assert site.host("alone").call(run_example).hear() == ([0, 2, 4, 6], 12)
