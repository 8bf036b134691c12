"""Settings that the real device cannot meet. test_strict_card.py sees the good ones arrive."""

from pathlib import Path

import pytest

import rdma_transport as rt
from rdma_transport._cluster import rdma
from support import assert_same, loopback_cluster, pattern

pytestmark = pytest.mark.verbs


def test_listed_ports_are_the_kernels():
    ports = [port for port in rdma.list_ports() if not port.problem]
    assert ports
    for port in ports:
        folder = Path(f"/sys/class/infiniband/{port.device}/ports/{port.port}")
        assert (folder / "state").read_text() == "4: ACTIVE\n"
        gid = (folder / f"gids/{port.gid_index}").read_text()
        assert bytes.fromhex(gid.replace(":", "")) == port.gid
        kind = (folder / f"gid_attrs/types/{port.gid_index}").read_text()
        assert (kind == "RoCE v2\n") == (port.roce_version == 2)


@pytest.mark.parametrize(
    ("variable", "value", "complaint"),
    [
        ("RDMA_DEVICE", "mlx9_9", "device mlx9_9"),
        ("RDMA_DEVICE_PORT", "200", "port 200"),
        ("RDMA_GID_INDEX", "250", "gid_index 250"),
    ],
)
def test_absent_port_is_refused_at_once_with_those_present(monkeypatch, variable, value, complaint):
    port = rdma.list_ports()[0]
    present = f"{port.device}:{port.port}" if variable == "RDMA_DEVICE" else str(port)
    monkeypatch.setenv(variable, value)
    with pytest.raises(rt.ConfigError, match=complaint) as error:
        rt.Endpoint(loopback_cluster(), rank=0, transport="verbs")
    assert present in str(error.value)


def test_absent_partition_is_named(endpoint, monkeypatch):
    monkeypatch.setenv("RDMA_QP_PKEY_INDEX", "60000")
    cluster = loopback_cluster()
    a, _ = (endpoint(cluster, rank=rank, transport="verbs") for rank in (0, 1))
    with pytest.raises(rt.ConfigError, match=r"RDMA_PKEY is 60000, but .* ends at index \d+"):
        a.recv("w", 1)


@pytest.mark.parametrize("depths", [(1, 1), (1, 256), (9, 64)])
def test_ends_may_differ_in_queue_depth(endpoint, depths):
    cluster = loopback_cluster()
    a, b = (
        endpoint(cluster, rank=rank, transport="verbs", verbs_queue_depth=depth)
        for rank, depth in enumerate(depths)
    )
    sizes = [1, 8192, 50_000, 0] * 10 + [300_000]
    sends = [it.isend("w", pattern(size, seed)) for seed, size in enumerate(sizes) for it in (a, b)]
    for seed, size in enumerate(sizes):
        assert_same(a.recv("w"), pattern(size, seed))
        assert_same(b.recv("w"), pattern(size, seed))
    rt.wait_all(sends)
