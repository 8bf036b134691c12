"""Hosts with several cards, as trees of sysfs and procfs and as tables of ports."""

import ipaddress
import os

from rdma_transport._cluster import rdma, topology

CPUS_PER_NODE = 16


class Host:
    """Two sockets, each with four PCIe switches. Every host of a test shares one tree."""

    def __init__(self, root, monkeypatch):
        self.root = root
        self._monkeypatch = monkeypatch
        self._cards = []
        self._devices = 0
        self._gpus = 0
        monkeypatch.setattr(topology, "ROOT", root)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        for node, mask in enumerate(["00000000,0000ffff", "00000000,ffff0000"]):
            self.write(f"sys/devices/system/node/node{node}/cpumap", mask)
        self.bind(0, 1)

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{text}\n")

    def link(self, path, target):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).symlink_to(self.root / target)

    def bind(self, *nodes):
        cpus = {node * CPUS_PER_NODE + cpu for node in nodes for cpu in range(CPUS_PER_NODE)}
        self._monkeypatch.setattr(os, "sched_getaffinity", lambda _: cpus)

    def _pci_device(self, switch, function=0):
        """Switches 8 and 9 stand for a socket's own slots, which no GPU shares."""
        self._devices += not function
        root, number = 0x10 * (switch + 1), self._devices
        bus = f"{number:04x}:{root + 3:02x}:00.{function}"
        bridges = (
            f"0000:{root:02x}:01.0/0000:{root + 1:02x}:00.0/0000:{root + 2:02x}:{number:02x}.0"
        )
        path = f"sys/devices/pci0000:{root:02x}/{bridges}/{bus}"
        self.write(f"{path}/numa_node", switch // 4 if switch < 8 else switch - 8)
        return bus, path

    def add_gpus(self):
        for switch in range(8):
            bus, path = self._pci_device(switch)
            self.link(f"sys/bus/pci/devices/{bus}", path)
            # Minor numbers need not follow the PCI order.
            facts = f"GPU UUID: \t GPU-{switch}abc-def\nDevice Minor: \t {7 - switch}"
            self.write(f"proc/driver/nvidia/gpus/{bus}/information", f"Model: \t\t X\n{facts}")
            self.write(f"dev/nvidia{7 - switch}", "")
        return self

    def add_card(self, name, rate, switch=None, *, subnet=None, function=0, width=16):
        """With a `subnet` it is a RoCE card, and otherwise an InfiniBand one."""
        folder = f"sys/class/infiniband/{name}"
        self.write(f"{folder}/ports/1/rate", f"{rate} Gb/sec (4X NDR)")
        if switch is not None:
            _, path = self._pci_device(switch, function)
            self.write(f"{path}/current_link_speed", "32.0 GT/s PCIe")
            self.write(f"{path}/current_link_width", width)
            self.link(f"{folder}/device", path)
        self._cards.append((name, subnet))
        return self

    def ports(self, host=1):
        """As host number `host` lists them."""
        ports = []
        for number, (name, subnet) in enumerate(self._cards):
            local = f"fe80::{number + 1}:{host}"
            table = [(local, 0, 64)]
            if subnet:
                routed = f"::ffff:{subnet.format(host=host)}.{16 * host + number}"
                table = [(local, 1, 64), (local, 2, 64), (routed, 1, 120), (routed, 2, 120)]
            for index, (address, roce, prefix) in enumerate(table):
                gid = ipaddress.IPv6Address(address).packed
                ports.append(rdma.Port(gid, roce, name, 1, index, 4096, 0, "", prefix=prefix))
        return ports


def roce_rails_and_a_management_card(host):
    host.add_card("mlx5_0", 25, 8, subnet="192.0.2")
    for rail in range(8):
        host.add_card(f"mlx5_{rail + 1}", 400, rail, subnet=f"10.{rail}.0")
    return host


# The card on each switch. Names need not follow the PCI order.
INFINIBAND_RAILS = [f"mlx5_{number}" for number in (2, 3, 0, 1, 10, 11, 4, 5)]


def infiniband_rails(host):
    for switch, name in sorted(enumerate(INFINIBAND_RAILS), key=lambda it: it[1]):
        host.add_card(name, 400, switch)
    return host


def inner_infiniband_and_roce_rails(host, inner_rate=100):
    for function in range(4):
        host.add_card(f"ibp{function}", inner_rate, 8, function=function, width=32)
    for rail in range(8):
        host.add_card(f"mlx5_{rail + 1}", 400, rail, subnet=f"10.{rail}.0")
    return host
