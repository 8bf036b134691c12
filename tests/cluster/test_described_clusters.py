"""Addresses and names as people write them in `cluster=`."""

import socket

import pytest

import rdma_transport as rt
from rdma_transport._addresses import parse_address
from rdma_transport._cluster import layout
from support import eventually, free_ports, loopback_cluster


@pytest.mark.parametrize(
    ("text", "address"),
    [
        (" Node-1.Example:5000\r\n", ("node-1.example", 5000)),
        ("my_service.svc.:05000", ("my_service.svc.", 5000)),
        ("grpc://192.0.2.1:1", ("192.0.2.1", 1)),
        ("[2001:DB8::1]:65535", ("2001:db8::1", 65535)),
        ("[FE80::1%enP1s0]:5000", ("fe80::1%enP1s0", 5000)),
    ],
)
def test_addresses(text, address):
    assert parse_address(text, "it") == address


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *((text, "host:port") for text in ("a", "a:", ":1", "a:http", "a :1", "http://a:1", 5000)),
        *((text, "in brackets") for text in ("::1:5000", "[::1]", "[node]:1")),
        *((text, "1 to 65535") for text in ("a:0", "a:65536")),
        *((f"{host}:1", "four numbers") for host in ("192.0.2.010", "192.2", "192.0.2.256")),
    ],
)
def test_malformed_addresses(text, cause):
    with pytest.raises(rt.ConfigError, match=cause):
        parse_address(text, "it")


@pytest.mark.parametrize(
    "name", ["ps:1", " ps:01\r\n", "/job:ps/task:1", "/job:ps/replica:0/task:1/device:GPU:0", 2]
)
def test_names_and_ranks_follow_the_order_given(name):
    members = layout.from_spec({"worker": ("a:1",), "ps": ["b:1", "c:1"]}, name).members
    assert (members.names, members.rank) == (("worker:0", "ps:0", "ps:1"), 2)


@pytest.mark.parametrize(
    ("cluster", "name", "cause"),
    [
        (["a:1"], "worker:0", "must map jobs to addresses"),
        ({"worker": []}, "worker:0", "has no members"),
        ({"worker": {"a:1", "b:1"}}, "worker:0", "must be a list"),
        ({"my job": ["a:1"]}, None, "a job's name.*not 'my job'"),
        ({"worker": ["a:1", "b:1"]}, None, "name must say which member"),
        ({"worker": ["a:1", "b:1"]}, "worker1", "Did you mean worker:1"),
        ({"worker": ["localhost:1", "127.0.0.1:1"]}, "worker:0", "both have the address"),
    ],
)
def test_malformed_clusters(cluster, name, cause):
    with pytest.raises(rt.ConfigError, match=cause):
        layout.from_spec(cluster, name)


def test_localhost_and_its_address_are_one_cluster(endpoint):
    ports = free_ports(2)
    a = endpoint({"worker": [f"localhost:{port}" for port in ports]}, "worker:0")
    b = endpoint({"worker": [f"127.0.0.1:{port}" for port in ports]}, "worker:1")
    a.send("x", 3)
    assert b.recv("x") == 3


def test_a_busy_port(endpoint):
    (port,) = free_ports(1)
    with (
        socket.create_server(("127.0.0.1", port)),
        pytest.raises(rt.ConfigError, match=f"127.0.0.1:{port}: the port is in use"),
    ):
        endpoint({"worker": [f"127.0.0.1:{port}"]})


def test_a_member_that_never_starts_is_named(endpoint):
    def failure():
        a = endpoint(loopback_cluster(), rank=0, connect_timeout=0.1)
        with pytest.raises(rt.TransferTimeoutError, match="worker:1 was not reached") as raised:
            a.recv("x", "worker:1")
        return str(raised.value)

    # On a busy machine the time can be up before the first call has been refused.
    eventually(lambda: "nothing listens" in failure())
