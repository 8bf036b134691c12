"""Variables reach the endpoints and links that are made under them."""

import pytest

import rdma_transport as rt
from rdma_transport._cluster import rdma
from rdma_transport._settings import read_settings
from support import assert_same, loopback_cluster, pattern
from support.traffic import LARGE, flush


def transport_between(a, b):
    flush(a, b)
    return b.stats()["peers"][a.name]["transport"]


def test_the_transport_is_chosen_by_variable_unless_a_keyword_does(endpoint, link, monkeypatch):
    monkeypatch.setenv("RDMA_TRANSPORT_TRANSPORT", link)
    for keywords, expected in [({}, link), ({"transport": "auto"}, "shm")]:
        cluster = loopback_cluster()
        a, b = (endpoint(cluster, rank=rank, **keywords) for rank in range(2))
        assert transport_between(a, b) == expected


def test_auto_yields_to_a_peer_that_insists(endpoint, link):
    cluster = loopback_cluster()
    a, b = endpoint(cluster, rank=0), endpoint(cluster, rank=1, transport=link)
    assert transport_between(a, b) == link


def test_members_that_insist_on_different_transports_are_told_so(endpoint):
    cluster = loopback_cluster()
    a = endpoint(cluster, rank=0, transport="shm")
    endpoint(cluster, rank=1, transport="tcp")
    with pytest.raises(rt.ConfigError, match=r"shm.*tcp|tcp.*shm"):
        a.recv("w", 1)


def test_variables_are_read_when_the_endpoint_is_made(monkeypatch):
    monkeypatch.setenv("RDMA_TRANSPORT_TIMEOUT", "0.05")
    monkeypatch.setenv("RDMA_TRANSPORT_MAX_BUFFERED_BYTES", "1KiB")
    with rt.Endpoint() as me:
        monkeypatch.setenv("RDMA_TRANSPORT_TIMEOUT", "0.5")
        with pytest.raises(rt.TransferTimeoutError, match=r"send .* after 0\.05 s"):
            me.send("w", pattern(LARGE))


def test_connect_timeout_limits_the_wait_for_a_member_that_never_starts(endpoint, monkeypatch):
    monkeypatch.setenv("RDMA_TRANSPORT_CONNECT_TIMEOUT", "0.05")
    with pytest.raises(rt.TransferTimeoutError, match=r"connect_timeout \(0\.05 s\)"):
        endpoint(loopback_cluster(), rank=0).recv("w", 1)


def test_an_interface_that_this_host_lacks_is_refused_at_once(endpoint, monkeypatch):
    monkeypatch.setenv("RDMA_TRANSPORT_INTERFACE", "absent0")
    with pytest.raises(rt.ConfigError, match=r"absent0.*lo \(127\.0\.0\.1\)"):
        endpoint(loopback_cluster(), rank=0)


@pytest.mark.parametrize(
    ("interface", "form"),
    [
        ("lo,eth0", "a list"),
        ("^docker0", "an exclusion"),
        ("=lo", "a name after ="),
        ("l", "a prefix"),
        ("absent0", ""),
    ],
)
def test_an_interface_in_one_of_nccls_forms_is_told_what_it_takes(interface, form):
    with pytest.raises(rt.ConfigError, match="matches none") as error:
        rt.Endpoint(interface=interface)
    assert str(error.value).partition("one whole name, address or subnet, not ")[2] == form


@pytest.mark.verbs
@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("RDMA_DEVICE", "absent0", "device absent0"),
        ("RDMA_DEVICE_PORT", "200", "port 200"),
        ("RDMA_GID_INDEX", "254", "gid_index 254"),
    ],
)
def test_a_port_that_this_host_lacks_is_refused_at_once(monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(rt.ConfigError, match=f"{message}; this host has"):
        rt.Endpoint(transport="verbs")


@pytest.mark.verbs
@pytest.mark.parametrize(
    "variables",
    [
        {"QUEUE_DEPTH": 1, "TIMEOUT": 20, "RETRY_CNT": 6, "SL": 1, "MTU": 256, "PKEY": 0},
        {"QP_QUEUE_DEPTH": 1024, "QP_TIMEOUT": 19, "QP_MTU": 1024, "TRAFFIC_CLASS": 104},
    ],
    ids=["short spellings", "long spellings"],
)
def test_a_link_works_with_one_end_tuned_by_tensorflows_variables(endpoint, monkeypatch, variables):
    cluster = loopback_cluster()
    plain = endpoint(cluster, rank=0, transport="verbs")
    port = rdma.by_preference(rdma.usable_ports(read_settings({})), "127.0.0.1")[0]
    named = {"DEVICE": port.device, "DEVICE_PORT": port.port, "GID_INDEX": port.gid_index}
    for name, value in {**variables, **named}.items():
        monkeypatch.setenv(f"RDMA_{name}", str(value))
    tuned = endpoint(cluster, rank=1, transport="verbs")
    tensors = [pattern(size, seed) for seed, size in enumerate([100, 20_000, 100, LARGE] * 8)]
    for sender, receiver in [(plain, tuned), (tuned, plain)]:
        sends = [sender.isend("w", tensor) for tensor in tensors]
        for tensor in tensors:
            assert_same(receiver.recv("w"), tensor)
        rt.wait_all(sends)


@pytest.mark.verbs
@pytest.mark.parametrize("variable", ["RDMA_PKEY", "RDMA_QP_PKEY_INDEX"])
def test_a_partition_that_the_port_lacks_is_named(endpoint, monkeypatch, variable):
    monkeypatch.setenv(variable, "60000")
    cluster = loopback_cluster()
    me, _ = (endpoint(cluster, rank=rank, transport="verbs") for rank in range(2))
    with pytest.raises(rt.ConfigError, match="partition"):
        me.recv("w", 1)
