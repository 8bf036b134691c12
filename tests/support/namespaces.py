"""Hosts made of network namespaces. They have no route to this machine's own network."""

import contextlib
import ctypes
import functools
import os
import subprocess
from pathlib import Path

import pytest

from support.patience import SLOWNESS, eventually
from support.processes import Remote

_KINDS = ("net", "uts", "mnt")
_UNSHARE = ["unshare", "--net", "--uts", "--mount", "--propagation", "private"]
# Whatever a command starts ends with it, and cannot signal anything else.
_OWN_PROCESSES = [
    *("setpriv", "--pdeathsig", "KILL"),
    *("unshare", "--pid", "--fork", "--kill-child", "--mount-proc"),
]
# The namespaces last until `cat` loses its input, so they cannot outlive the test run.
_HOLD = """set -e
ip link set lo up
echo "$0" > /proc/sys/kernel/hostname
mount --bind "$1/hosts" /etc/hosts
mount --bind "$1/nsswitch.conf" /etc/nsswitch.conf
for devices in /sys/class/infiniband /sys/class/infiniband_verbs; do
    if [ -d $devices ]; then mount -t tmpfs none $devices; fi
done
echo ready
exec cat
"""


@functools.cache
def why_no_namespaces():
    trial = [*_UNSHARE, *_OWN_PROCESSES, "ip", "link", "add", "name", "trial", "type", "veth"]
    try:
        done = subprocess.run(trial, capture_output=True, text=True)
    except OSError as error:
        return f"making network namespaces needs util-linux and iproute2: {error}"
    return f"making network namespaces needs root: {done.stderr}" if done.returncode else None


def _enter_and_call(parent, holder, environment, function, *arguments):
    libc = ctypes.CDLL(None, use_errno=True)
    for kind in _KINDS:
        with open(f"/proc/{holder}/ns/{kind}") as namespace:
            if libc.setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace")
    os.environ.update(environment)
    return function(parent, *arguments)


class Host:
    """It starts with loopback alone and no RDMA device, and resolves only the names given it."""

    def __init__(self, name, folder, cleanup):
        self.name = name
        self._cleanup = cleanup
        self._hosts = folder / "hosts"
        self._hosts.write_text("127.0.0.1 localhost\n")
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        self._holder = cleanup.enter_context(
            subprocess.Popen(
                [*_UNSHARE, "sh", "-c", _HOLD, name, folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        )
        cleanup.callback(self._holder.kill)
        assert self._holder.stdout.readline() == b"ready\n", f"{name} could not be made"
        self.pid = self._holder.pid
        self._enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount"]

    def resolve(self, name, address):
        with self._hosts.open("a") as hosts:
            hosts.write(f"{address} {name}\n")

    def configure(self, *command):
        """For ip, tc and ss. Returns what the command printed."""
        done = subprocess.run([*self._enter, *command], capture_output=True, text=True)
        assert done.returncode == 0, f"{command} failed on {self.name}: {done.stderr}"
        return done.stdout

    def ip(self, *lines):
        batch = "\n".join(lines).encode()
        subprocess.run([*self._enter, "ip", "-batch", "-"], input=batch, check=True)

    def add_address(self, device, address):
        unchecked = " nodad" if ":" in address else ""
        self.ip(f"address add {address} dev {device}{unchecked}", f"link set dev {device} up")

    def add_bridge(self, device, address):
        """One that leads nowhere, as docker0 does while no container runs."""
        self.ip(f"link add name {device} type bridge")
        self.add_address(device, address)

    def listening(self):
        """Each listening TCP socket, as `address:port`."""
        return sorted(line.split()[3] for line in self.configure("ss", "-Hltn").splitlines())

    def bytes_received(self, device):
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.split()[0] == f"{device}:")

    def call(self, function, *arguments, environment=None):
        """A `Remote` on this host."""
        remote = Remote(_enter_and_call, self.pid, environment or {}, function, *arguments)
        return self._cleanup.enter_context(contextlib.closing(remote))

    def start(self, *command, environment=None):
        """A program on this host, in a process namespace of its own."""
        process = subprocess.Popen(
            [*self._enter, *_OWN_PROCESSES, *map(str, command)],
            env={**os.environ, **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process


def output_of(process, seconds=90):
    """Waits for what `Host.start` gave, and returns its status and all that it printed."""
    try:
        printed, _ = process.communicate(timeout=seconds * SLOWNESS)
    except subprocess.TimeoutExpired:
        process.kill()
        pytest.fail(f"it did not end in {seconds} s:\n{process.communicate()[0]}")
    return process.returncode, printed


class Switch:
    def __init__(self, host):
        self._host = host
        self._ports = {}
        host.ip("link add name switch type bridge mcast_snooping 0", "link set dev switch up")

    def plug(self, host, device, *addresses):
        port = self._ports[host] = f"port{len(self._ports)}"
        self._host.ip(
            f"link add name {port} type veth peer name {device} netns {host.pid}",
            f"link set dev {port} master switch up",
        )
        for address in addresses:
            host.add_address(device, address)
        eventually(lambda: "state UP" in host.configure("ip", "link", "show", "dev", device))

    def cut(self, host):
        """Packets vanish, and neither end sees its link go down."""
        self._host.ip(f"link set dev {self._ports[host]} nomaster")

    def mend(self, host):
        self._host.ip(f"link set dev {self._ports[host]} master switch")


class Site(contextlib.ExitStack):
    """Makes hosts and switches, and ends them and their processes. Skips where it may not."""

    def __init__(self, folder):
        if why_no_namespaces():
            pytest.skip(why_no_namespaces())
        super().__init__()
        self._folder = folder
        self._count = 0

    def host(self, name):
        self._count += 1
        folder = self._folder / f"host{self._count}"
        folder.mkdir()
        return Host(name, folder, self)

    def switch(self):
        return Switch(self.host("switch"))
