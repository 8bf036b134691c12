"""Checks of this host, each with its fix."""

import ctypes
import os
import resource
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rdma_transport._addresses import find_interfaces, interfaces
from rdma_transport._cluster import launchers, rdma, tf_config
from rdma_transport._errors import ConfigError
from rdma_transport._settings import Settings, read_settings

_CAP_IPC_LOCK = 14
_ROOMY_MEMLOCK = 1 << 30

# The two are siblings, as a launcher's processes are. A parent may read more than a sibling.
_HOLDER = """
import ctypes, sys
word = ctypes.c_long(1)
print(ctypes.addressof(word), flush=True)
sys.stdin.read()
"""
_READER = """
import ctypes, sys
word = ctypes.c_long()
span = ctypes.c_size_t * 2
one = ctypes.c_ulong(1)
here, there = span(ctypes.addressof(word), 8), span(int(sys.argv[2]), 8)
read = ctypes.CDLL(None, use_errno=True).process_vm_readv
failed = read(int(sys.argv[1]), here, one, there, one, ctypes.c_ulong(0)) < 0
print(ctypes.get_errno() if failed else 0)
"""


@dataclass(frozen=True)
class Finding:
    """A `problem` stops a job or makes it crawl. A `note` is worth knowing."""

    check: str
    status: Literal["ok", "note", "problem"]
    summary: str
    fix: str = ""
    facts: dict[str, Any] = field(default_factory=dict)


def check_settings() -> tuple[Settings, Finding]:
    try:
        settings = read_settings({})
        if settings.interface:
            find_interfaces(settings.interface)
    except ConfigError as error:
        return Settings(), Finding("settings", "problem", str(error), "correct or unset it")
    changed = {
        name: "(set)" if name == "secret" else str(value)
        for name, value in vars(settings).items()
        if value != getattr(Settings, name)
    }
    summary = ", ".join(f"{name}={value}" for name, value in changed.items()) or "all defaults"
    return settings, Finding("settings", "ok", summary, facts=changed)


def check_network() -> Finding:
    addresses: dict[str, list[str]] = {}
    for interface in interfaces():
        addresses.setdefault(interface.name, []).append(str(interface.address))
    summary = "; ".join(f"{name} {' '.join(found)}" for name, found in addresses.items())
    if not addresses:
        return Finding("network", "problem", "no interface is up", "run 'ip link set lo up'")
    return Finding("network", "ok", summary, facts=addresses)


def _describe(port: rdma.Port) -> dict[str, Any]:
    return {**vars(port), "gid": str(port.address)}


def check_verbs(settings: Settings) -> list[Finding]:
    try:
        usable = rdma.usable_ports(settings)
    except ConfigError as error:
        if rdma.has_device() or settings.transport == "verbs":
            fix = "do as it says, or set RDMA_TRANSPORT_TRANSPORT=tcp to do without"
            return [Finding("verbs", "problem", str(error), fix)]
        return [Finding("verbs", "note", "no RDMA device, so other hosts are reached over tcp")]
    ports = rdma.list_ports()
    best = rdma.by_preference(usable, "")[0]
    lines = [f"{port}, MTU {port.mtu}" if port.mtu else str(port) for port in ports]
    summary = "\n".join([f"prefers {best}", *lines])
    findings = [Finding("verbs", "ok", summary, facts={"ports": list(map(_describe, ports))})]
    if best.roce_version == 1 or (best.roce_version and best.address.is_link_local):
        fix = f"give the network interface of {best.device} an IP address, and enable RoCE v2"
        findings.append(Finding("gid", "note", "no GID can be routed beyond this cable", fix))
    if best.roce_version and best.mtu < 4096:
        fix = "set an MTU of 4200 or more on the interfaces and switches"
        findings.append(Finding("mtu", "note", f"RDMA packets hold only {best.mtu} bytes", fix))
    return findings


def _may_lock_any_amount() -> bool:
    for line in Path("/proc/self/status").read_text().splitlines():
        if line.startswith("CapEff:"):
            # Capabilities inside a user namespace do not lift the limit.
            whole = Path("/proc/self/uid_map").read_text().split()[2] == str(2**32 - 1)
            return whole and bool(int(line.split()[1], 16) >> _CAP_IPC_LOCK & 1)
    return False


def check_memlock() -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY or _may_lock_any_amount():
        return Finding("memlock", "ok", "no limit on locked memory", facts={"bytes": None})
    summary = f"{limit >> 10} KiB may be locked"
    if limit >= _ROOMY_MEMLOCK or not rdma.has_device():
        return Finding("memlock", "ok", summary, facts={"bytes": limit})
    return Finding(
        "memlock",
        "problem",
        f"{summary}, so larger tensors are copied on their way over verbs",
        "set 'ulimit -l unlimited': memlock in /etc/security/limits.conf, LimitMEMLOCK=infinity "
        "for systemd and slurmd, or --ulimit memlock=-1 for Docker",
        {"bytes": limit},
    )


def _read_sibling() -> int:
    python = [sys.executable, "-I", "-S", "-c"]
    pipe = subprocess.PIPE
    with subprocess.Popen([*python, _HOLDER], stdin=pipe, stdout=pipe, text=True) as holder:
        address = holder.stdout.readline() if holder.stdout else ""
        command = [*python, _READER, str(holder.pid), address]
        return int(subprocess.run(command, stdout=pipe, check=True, timeout=60).stdout)


def check_reads() -> Finding:
    try:
        code = _read_sibling()
    except (subprocess.SubprocessError, OSError) as error:
        return Finding("reads", "note", f"could not be tried: {error}", facts={"allowed": None})
    if not code:
        summary = "processes on this host may read each other's memory"
        return Finding("reads", "ok", summary, facts={"allowed": True})
    return Finding(
        "reads",
        "note",
        f"process_vm_readv is refused ({os.strerror(code)}), so shm copies large tensors twice",
        "allocate them with rdma_transport.empty, or allow it: 'sysctl kernel.yama.ptrace_scope=0',"
        " or --cap-add SYS_PTRACE for Docker",
        {"allowed": False},
    )


def check_cuda() -> Finding:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Finding("cuda", "ok", "no CUDA driver", facts={"devices": 0})
    count, version = ctypes.c_int(), ctypes.c_int()
    code = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    if code:
        summary = f"the CUDA driver does not start (error {code})"
        return Finding("cuda", "note", summary, "see what nvidia-smi says", {"devices": 0})
    cuda.cuDriverGetVersion(ctypes.byref(version))
    driver = f"{version.value // 1000}.{version.value % 1000 // 10}"
    return Finding(
        "cuda",
        "note",
        f"CUDA {driver} with {count.value} device(s); only host memory can be transferred",
        "move tensors to the CPU before sending them",
        {"devices": count.value, "driver": driver},
    )


def check_launcher() -> Finding:
    try:
        layout = tf_config.read(os.environ.get("TF_CONFIG", ""))
        launch = None if layout else launchers.detect()
    except ConfigError as error:
        return Finding("launcher", "problem", str(error), "correct or unset it", {"size": 1})
    if layout:
        name, rank, size = "TF_CONFIG", layout.members.rank, len(layout.members.names)
    elif launch:
        name, rank, size = launch.launcher, launch.rank, launch.size
    else:
        summary = "none; run this under yours to check every pair of members"
        return Finding("launcher", "ok", summary, facts={"name": None, "rank": 0, "size": 1})
    facts = {"name": name, "rank": rank, "size": size}
    return Finding("launcher", "ok", f"{name}, rank {rank} of {size}", facts=facts)


def examine() -> list[Finding]:
    settings, finding = check_settings()
    return [
        finding,
        check_network(),
        *check_verbs(settings),
        check_memlock(),
        check_reads(),
        check_cuda(),
        check_launcher(),
    ]
