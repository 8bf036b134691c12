"""Network namespaces. Some peers listen on every interface, so they are given only ours."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator

from benchmarks.launch import Command
from rdma_transport.bench import BenchError

VETH = "veth0"
VETH_HOSTS = ("192.0.2.1", "192.0.2.2")
# A prefix for a program that looks for interfaces in /sys, which would still show the host's.
OWN_SYSFS = ["unshare", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "-"]

_INSIDE = "RDMA_BENCHMARK_NAMESPACE"
_CARRIER_PATIENCE = 10


def _run(*command: str) -> str:
    try:
        outcome = subprocess.run(command, capture_output=True, text=True)
    except FileNotFoundError:
        raise BenchError(f"{command[0]} is missing; install util-linux and iproute2") from None
    if outcome.returncode:
        raise BenchError(f"'{' '.join(command)}' failed: {outcome.stderr.strip()}")
    return outcome.stdout


def _ip() -> str:
    return shutil.which("ip", path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin") or "ip"


def isolate() -> None:
    """Starts this program again in a namespace that has only loopback, unless it is there."""
    if os.environ.get(_INSIDE) == str(os.getpid()):
        _run(_ip(), "link", "set", "lo", "up")
        return
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    _run(*unshare, "true")
    sys.stdout.flush()
    environment = {**os.environ, _INSIDE: str(os.getpid())}
    os.execvpe("unshare", [*unshare, sys.executable, *sys.orig_argv[1:]], environment)


def require_isolation(library: str) -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise BenchError(f"{library} is started only in a namespace that has loopback alone")


def _await_carrier(prefix: Command) -> None:
    """The kernel reports it up to a second late, and until then UCX finds no device."""
    deadline = time.monotonic() + _CARRIER_PATIENCE
    while "state UP" not in _run(*prefix, _ip(), "link", "show", VETH):
        if time.monotonic() > deadline:
            raise BenchError(f"{VETH} has no carrier after {_CARRIER_PATIENCE} s")
        time.sleep(0.02)


@contextlib.contextmanager
def veth_pair() -> Iterator[Command]:
    """Yields the prefix that runs a command in a second namespace, at the pair's far end."""
    if [name for _, name in socket.if_nameindex() if name == VETH] or _INSIDE not in os.environ:
        raise BenchError("a veth pair is made only inside the benchmark's own namespace")
    # It holds the namespace until its input ends, and so never outlives this process.
    holding = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout
        holder.stdout.readline()
        far = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        peer = ["peer", "name", VETH, "netns", str(holder.pid)]
        _run(_ip(), "link", "add", "name", VETH, "type", "veth", *peer)
        for prefix, host in zip(([], far), VETH_HOSTS, strict=True):
            _run(*prefix, _ip(), "address", "add", f"{host}/24", "dev", VETH)
            _run(*prefix, _ip(), "link", "set", VETH, "up")
            _run(*prefix, _ip(), "link", "set", "lo", "up")
        for prefix in ([], far):
            _await_carrier(prefix)
        try:
            yield far
        finally:
            _run(_ip(), "link", "delete", VETH)
