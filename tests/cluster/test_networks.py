"""Addresses that need no configuring, on hosts made of namespaces."""

import asyncio
import contextlib
import logging
import os
import re

import numpy as np
import pytest

import rdma_transport as rt
from rdma_transport._cluster import keys
from support import SLOWNESS, assert_same, eventually, pattern

pytestmark = pytest.mark.slow

SIZE = 4 << 20
A, B, C = "192.0.2.1", "192.0.2.2", "192.0.2.3"


class Folder:
    """A store that every host can reach, whatever its network."""

    def __init__(self, path):
        self._path = path

    def set(self, key, value):
        draft = self._path / f"draft{os.getpid()}"
        draft.write_bytes(value)
        draft.rename(self._path / key.replace("/", "_"))

    def get(self, key):
        path = self._path / key.replace("/", "_")
        return path.read_bytes() if path.exists() else None


def start(**arguments):
    return rt.Endpoint(timeout=20 * SLOWNESS, connect_timeout=20 * SLOWNESS, **arguments)


def _exchange(parent, arguments):
    """Reports its links and warnings, or its error, and then stays."""
    warnings = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("rdma_transport").addHandler(handler)
    try:
        me = start(**arguments)
        others = [rank for rank in range(me.size) if rank != me.rank]
        sends = [me.isend("x", pattern(SIZE, me.rank), rank) for rank in others]
        for rank in others:
            assert_same(me.recv("x", rank), pattern(SIZE, rank))
        rt.wait_all(sends)
        links = [me.stats()["peers"][me.members[rank]]["transport"] for rank in others]
        parent.say({"links": links, "warnings": warnings})
    except rt.ConfigError as error:
        parent.say({"error": str(error)})
    parent.hear(120)


def exchange(hosts, **arguments):
    if "cluster" not in arguments:
        arguments["size"] = len(hosts)
    ranks = [host.call(_exchange, {**arguments, "rank": rank}) for rank, host in enumerate(hosts)]
    return [it.hear(60) for it in ranks]


def links(reports):
    return [report.get("links", report) for report in reports]


def warnings_of(report, topic):
    return [warning for warning in report["warnings"] if topic in warning]


def plug(site, hosts, addresses, devices=("eth0",) * 3):
    switch = site.switch()
    for host, address, device in zip(hosts, addresses, devices, strict=False):
        switch.plug(host, device, f"{address}/{64 if ':' in address else 24}")
    return switch


@pytest.fixture
def hosts(site):
    return [site.host("a"), site.host("b")]


@pytest.fixture(params=["cluster", "root", "store"])
def meeting(request, tmp_path):
    """Given each member's host as the others would write it, the arguments that find them."""

    def arguments(*names):
        return {
            "cluster": {"cluster": {"worker": [f"{it}:{5000 + n}" for n, it in enumerate(names)]}},
            "root": {"root": f"{names[0]}:5000"},
            "store": {"store": Folder(tmp_path)},
        }[request.param]

    return arguments


def test_different_nic_names(site, hosts, meeting):
    plug(site, hosts, [A, B], ["eno1", "enP5s0f1"])
    assert links(exchange(hosts, **meeting(A, B))) == [["tcp"], ["tcp"]]


def test_a_docker0_with_the_same_address_everywhere(site, hosts, meeting):
    for host in hosts:
        host.add_bridge("docker0", "172.17.0.1/16")
    plug(site, hosts, [A, B])
    assert links(exchange(hosts, **meeting(A, B))) == [["tcp"], ["tcp"]]


def test_an_address_that_swallows_packets(site, hosts, meeting):
    for number, host in enumerate(hosts, 1):
        host.add_bridge("unplugged", f"198.51.100.{number}/24")
        host.ip(f"neighbour add 198.51.100.{3 - number} lladdr 02:00:00:00:00:01 dev unplugged")
    plug(site, hosts, [A, B])
    assert links(exchange(hosts, **meeting(A, B))) == [["tcp"], ["tcp"]]


def test_a_host_name_that_resolves_to_127_0_1_1(site, hosts, meeting):
    plug(site, hosts, [A, B])
    a, b = hosts
    for host, other, address in ((a, b, B), (b, a, A)):
        host.resolve(host.name, "127.0.1.1")
        host.resolve(other.name, address)
    reports = exchange([a, a, b], **meeting("a", "a", "b"))
    assert links(reports) == [["shm", "tcp"], ["shm", "tcp"], ["tcp", "tcp"]]


def test_ipv6_only(site, hosts, meeting):
    for host in hosts:
        host.ip("address del 127.0.0.1/8 dev lo")
    plug(site, hosts, ["2001:db8::1", "2001:db8::2"])
    reports = exchange([*hosts, hosts[1]], **meeting("[2001:db8::1]", *["[2001:db8::2]"] * 2))
    assert links(reports) == [["tcp", "tcp"], ["tcp", "shm"], ["tcp", "shm"]]


def test_ipv6_only_on_one_host(site, meeting):
    host = site.host("a")
    host.ip("address del 127.0.0.1/8 dev lo")
    assert links(exchange([host, host], **meeting("[::1]", "[::1]"))) == [["shm"], ["shm"]]


def test_ipv4_only(site, hosts, meeting):
    for host in hosts:
        host.configure("sh", "-c", "echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6")
    plug(site, hosts, [A, B])
    assert links(exchange(hosts, **meeting(A, B))) == [["tcp"], ["tcp"]]


def test_srun_across_hosts_needs_no_setting(site, hosts):
    plug(site, hosts, [A, B])
    hosts[0].resolve("gpu09", "127.0.1.1")
    hosts[1].resolve("gpu09", A)
    step = {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NODELIST": "gpu[09-10]",
    }
    ranks = [
        host.call(_exchange, {}, environment={**step, "SLURM_PROCID": str(rank)})
        for rank, host in enumerate(hosts)
    ]
    assert links(it.hear(60) for it in ranks) == [["tcp"], ["tcp"]]


# ---- Listening ----


def test_one_port_for_each_member(site, hosts, meeting):
    plug(site, hosts, [A, B])
    reports = exchange([*hosts, hosts[1]], **meeting(A, B, B))
    assert [len(host.listening()) for host in hosts] == [1, 2]
    assert [host.configure("ss", "-Hlxu") for host in hosts] == ["", ""]
    assert links(reports) == [["tcp", "tcp"], ["tcp", "shm"], ["tcp", "shm"]]


def test_a_loopback_cluster_listens_on_loopback_alone(site, meeting):
    host = site.host("a")
    plug(site, [host], [A])
    reports = exchange([host, host], **meeting("localhost", "127.0.0.1"))
    assert [it.rpartition(":")[0] for it in host.listening()] == ["127.0.0.1", "127.0.0.1"]
    assert links(reports) == [["shm"], ["shm"]]


# ---- Keys ----


def isolate(host):
    """Gives it a host key of its own. Its home is still shared."""
    host.configure("mount", "-t", "tmpfs", "none", "/dev/shm")
    host.configure("sh", "-c", f"umask 077; echo {host.name} >/dev/shm/{keys.host_file_name(0)}")


def _try_to_exchange(parent, arguments):
    try:
        _exchange(parent, arguments)
    except rt.PeerLostError as error:
        parent.say({"error": str(error)})
    parent.hear(120)


def test_hosts_that_share_a_home_need_no_setting(site, hosts, meeting):
    plug(site, hosts, [A, B])
    for host in hosts:
        isolate(host)
    assert links(exchange(hosts, **meeting(A, B))) == [["tcp"], ["tcp"]]


def test_hosts_that_share_no_home_need_a_store_or_a_secret(site, hosts, meeting, tmp_path):
    plug(site, hosts, [A, B])
    ranks = []
    for rank, host in enumerate(hosts):
        isolate(host)
        (home := tmp_path / f"home{rank}").mkdir()
        arguments = {**meeting(A, B), "rank": rank, "size": 2}
        ranks.append(host.call(_try_to_exchange, arguments, environment={"HOME": str(home)}))
    report = ranks[1].hear(60)
    if "store" in arguments:
        assert report["links"] == ["tcp"]
        assert not list(tmp_path.glob("home*/*"))
    else:
        assert re.search("caller uses .*home1.*answerer .*home0.*_SECRET", report["error"])


def test_a_member_that_moves_to_rank_0s_host_keeps_the_stores_key(site, hosts, tmp_path):
    plug(site, hosts, [A, B])
    arguments = [{"store": Folder(tmp_path), "rank": rank, "size": 2} for rank in (0, 1)]
    survivor = hosts[0].call(_echo, arguments[0])
    for host in (hosts[1], hosts[0], hosts[0]):
        life = host.call(_echo, arguments[1])
        life.say()
        survivor.say()
        assert [survivor.hear(60), life.hear(60)] == [life.process.pid, survivor.process.pid]
        life.kill()


def _echo(parent, arguments):
    me = start(**arguments)

    def swap():
        with contextlib.suppress(rt.PeerLostError):
            me.send("pid", os.getpid(), 1 - me.rank)
            return int(me.recv("pid", 1 - me.rank))

    for _ in range(3):
        parent.hear(60)
        parent.say(eventually(swap, 30))


def _listen(parent, arguments):
    me = start(**arguments)
    parent.say()
    parent.hear(120)
    me.send("x", me.rank, 1 - me.rank)
    return int(me.recv("x"))


def _claim(parent, arguments):
    with pytest.raises(rt.ConfigError, match="running as worker:1, so another job"):
        start(**arguments).recv("x", 0)


def test_a_process_on_another_host_cannot_take_an_unlinked_rank(site, hosts, meeting):
    hosts.append(site.host("c"))
    plug(site, hosts, [A, B, C])
    arguments = [{**meeting(A, B), "rank": rank, "size": 2} for rank in (0, 1)]
    ranks = [host.call(_listen, it) for host, it in zip(hosts, arguments, strict=False)]
    for it in ranks:
        it.hear(60)
    hosts[2].call(_claim, arguments[1]).hear(60)
    for it in ranks:
        it.say()
    assert [it.hear(60) for it in ranks] == [1, 0]


# ---- Sharing a host ----


def test_the_same_name_and_kernel_do_not_make_one_host(site, meeting):
    twins = [site.host("twin"), site.host("twin")]
    plug(site, twins, [A, B])
    assert links(exchange(twins, **meeting(A, B))) == [["tcp"], ["tcp"]]


def test_different_addresses_do_not_make_two_hosts(site):
    host = site.host("a")
    site.switch().plug(host, "eth0", f"{A}/24", f"{B}/24")
    reports = exchange([host, host], cluster={"worker": [f"{A}:5000", f"{B}:5000"]})
    assert links(reports) == [["shm"], ["shm"]]


def _forward(parent, here, there):
    async def pour(reader, writer):
        while chunk := await reader.read(1 << 16):
            writer.write(chunk)
            await writer.drain()
        writer.close()

    async def relay(reader, writer):
        try:
            far_reader, far_writer = await asyncio.open_connection(*there)
            await asyncio.gather(pour(reader, far_writer), pour(far_reader, writer))
        except OSError:
            writer.close()

    async def serve():
        async with await asyncio.start_server(relay, *here):
            await asyncio.sleep(120)

    asyncio.run(serve())


def test_a_tunnel_on_loopback_does_not_make_one_host(site, hosts):
    plug(site, hosts, [A, B])
    for rank, address in enumerate([A, B]):
        member, outside = ("127.0.0.1", 5000 + rank), (address, 6000)
        hosts[rank].call(_forward, outside, member)
        hosts[1 - rank].call(_forward, member, outside)
    reports = exchange(hosts, cluster={"worker": ["127.0.0.1:5000", "127.0.0.1:5001"]})
    assert links(reports) == [["tcp"], ["tcp"]]
    assert all(warnings_of(report, "on another host") for report in reports)


def test_insisting_on_shm_across_hosts_fails(site, hosts):
    plug(site, hosts, [A, B])
    for report in exchange(hosts, root=f"{A}:5000", transport="shm"):
        assert "shm cannot be had" in report["error"]
        assert "on another host" in report["error"]


# ---- Falling back ----


def test_a_fallback_to_tcp_logs_why_once(site, hosts):
    plug(site, hosts, [A, B])
    first, *_ = exchange([*hosts, hosts[1], hosts[1]], root=f"{A}:5000")
    assert first["links"] == ["tcp"] * 3
    (warning,) = warnings_of(first, "slower than")
    assert "slower than verbs: on worker:0, this host has no RDMA device" in warning


def test_only_the_side_that_did_not_ask_for_tcp_is_told(site, hosts):
    plug(site, hosts, [A, B])
    ranks = [
        hosts[rank].call(_exchange, {"root": f"{A}:1", "rank": rank, "size": 2, "transport": kind})
        for rank, kind in enumerate(["auto", "tcp"])
    ]
    (told,), untold = (warnings_of(it.hear(60), "slower than") for it in ranks)
    assert told.endswith("on worker:1, the transport setting insists on tcp")
    assert untold == []


# ---- The interface setting ----


@pytest.mark.parametrize("through", ["root", "store"])
@pytest.mark.parametrize("written", ["name", "subnet", "address"])
def test_interface_chooses_the_network(site, hosts, tmp_path, through, written):
    fast = ["198.51.100.1", "198.51.100.2"]
    plug(site, hosts, [A, B])
    plug(site, hosts, fast, ["ib0", "ib0"])
    choices = {"name": ["ib0"] * 2, "subnet": ["198.51.100.0/24"] * 2, "address": fast}[written]
    place = {"root": f"{A}:5000"} if through == "root" else {"store": Folder(tmp_path)}
    ranks = [
        hosts[rank].call(_exchange, {**place, "rank": rank, "size": 2, "interface": choice})
        for rank, choice in enumerate(choices)
    ]
    assert links(it.hear(60) for it in ranks) == [["tcp"], ["tcp"]]
    for host in hosts:
        assert host.bytes_received("ib0") > SIZE > 50 * host.bytes_received("eth0")


def _call_the_root(parent, rank):
    me = start(root=f"{A}:5000", rank=rank, size=2, interface="ib0")
    # A receive from anyone would call too, so rank 0 waits to be told.
    if rank:
        me.send("x", pattern(SIZE))
        parent.hear()
    eventually(lambda: me.alive, 30)
    return me.recv("x").size


def test_interface_also_holds_for_calls_to_the_root(site, hosts):
    plug(site, hosts, [A, B])
    plug(site, hosts, ["198.51.100.1", "198.51.100.2"], ["ib0", "ib0"])
    root, _ = (host.call(_call_the_root, rank) for rank, host in enumerate(hosts))
    assert root.hear(60) == SIZE
    assert hosts[0].bytes_received("ib0") > SIZE


def test_an_interface_that_is_not_there_lists_those_that_are(site):
    host = site.host("a")
    plug(site, [host], [A])
    (report,) = exchange([host], interface="ib0")
    assert "interface 'ib0' matches none" in report["error"]
    assert f"eth0 ({A})" in report["error"]


def test_an_interface_with_only_a_link_local_address_is_refused(site):
    host = site.host("a")
    plug(site, [host], ["fe80::1"])
    member = host.call(_exchange, {"root": "a:5000", "rank": 1, "size": 2, "interface": "eth0"})
    assert "'eth0' has no address, other than link-local" in member.hear()["error"]


# ---- A cut link ----


def _survive_a_cut(parent, rank):
    cluster = {"worker": [f"{A}:5000", f"{B}:5000"]}
    me = start(cluster=cluster, rank=rank, peer_timeout=2 * SLOWNESS)
    tensor, out = pattern(64 << 20), np.zeros(64 << 20, np.uint8)
    transfer = me.irecv("cut", 0, out=out) if rank else me.isend("cut", tensor)
    with pytest.raises(rt.PeerLostError) as raised:
        transfer.wait(40 * SLOWNESS)
    out[:] = 7
    parent.say(raised.value.peer)

    eventually(lambda: me.alive, 30)
    me.send("mended", pattern(SIZE, rank))
    assert_same(me.recv("mended"), pattern(SIZE, 1 - rank))
    parent.say(bool((out == 7).all()))
    parent.hear()


def test_a_link_cut_in_mid_transfer(site, hosts):
    switch = plug(site, hosts, [A, B])
    slowly = ["root", "tbf", "rate", "16mbit", "burst", "64k", "latency", "50ms"]
    hosts[0].configure("tc", "qdisc", "add", "dev", "eth0", *slowly)
    ranks = [host.call(_survive_a_cut, rank) for rank, host in enumerate(hosts)]
    eventually(lambda: hosts[1].bytes_received("eth0") > 1 << 20, 30)
    switch.cut(hosts[1])
    assert [it.hear() for it in ranks] == ["worker:1", "worker:0"]

    hosts[0].configure("tc", "qdisc", "del", "dev", "eth0", "root")
    switch.mend(hosts[1])
    assert [it.hear(60) for it in ranks] == [True, True]
