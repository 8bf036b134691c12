"""Checks of this host, each with its fix."""

import os
import resource
import subprocess
import sys

from rdma_transport._addresses import find_interfaces, interfaces
from rdma_transport._cluster import launchers, tf_config
from rdma_transport._errors import ConfigError
from rdma_transport._settings import Settings, read_settings
from rdma_transport.doctor import _cuda, _ofi, _verbs
from rdma_transport.doctor._finding import Finding, warnings_as

_OWN_DESCRIPTORS = 32
_DESCRIPTORS_PER_PEER = 2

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


def _as_typed(value: object) -> str:
    return f"{value[0]}-{value[-1]}" if isinstance(value, range) else str(value)


def check_settings() -> tuple[Settings, list[Finding]]:
    try:
        with warnings_as("settings", "problem", "correct its spelling, or unset it") as misspelt:
            settings = read_settings({})
        if settings.interface:
            find_interfaces(settings.interface)
    except ConfigError as error:
        problem = Finding("settings", "problem", str(error), "correct that variable, or unset it")
        return Settings(), [problem, *misspelt]
    changed = {
        name: "(set)" if name == "secret" else _as_typed(value)
        for name, value in vars(settings).items()
        if value != getattr(Settings, name)
    }
    summary = ", ".join(f"{name}={value}" for name, value in changed.items()) or "all defaults"
    return settings, [Finding("settings", "ok", summary, facts=changed), *misspelt]


def check_network() -> Finding:
    addresses: dict[str, list[str]] = {}
    for interface in interfaces():
        addresses.setdefault(interface.name, []).append(str(interface.address))
    summary = "; ".join(f"{name} {' '.join(found)}" for name, found in addresses.items())
    if not addresses:
        return Finding("network", "problem", "no interface is up", "run 'ip link set lo up'")
    return Finding("network", "ok", summary, facts=addresses)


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
    except (subprocess.SubprocessError, OSError, ValueError) as error:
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


def check_launcher() -> Finding:
    try:
        layout = tf_config.read(os.environ.get("TF_CONFIG", ""))
        launch = None if layout else launchers.detect()
    except ConfigError as error:
        fix = "correct that variable, or unset it if an earlier job left it behind"
        return Finding("launcher", "problem", str(error), fix, {"name": None, "rank": 0, "size": 1})
    if layout:
        name, rank, size = "TF_CONFIG", layout.members.rank, len(layout.members.names)
    elif launch:
        name, rank, size = launch.launcher, launch.rank, launch.size
        # torchrun also names its run.
        if name == "torchrun" and not launch.job:
            name = "RANK and WORLD_SIZE"
    else:
        summary = "none; run this under yours to check every pair of members"
        return Finding("launcher", "ok", summary, facts={"name": None, "rank": 0, "size": 1})
    facts = {"name": name, "rank": rank, "size": size}
    return Finding("launcher", "ok", f"{name}, rank {rank} of {size}", facts=facts)


def check_descriptors(members: int) -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    needed = _OWN_DESCRIPTORS + _DESCRIPTORS_PER_PEER * (members - 1)
    summary, facts = f"{limit} may be open", {"limit": limit, "needed": needed}
    if limit >= needed:
        return Finding("files", "ok", summary, facts=facts)
    summary += f", but a member that is linked to all the others needs up to {needed}"
    return Finding("files", "problem", summary, f"set 'ulimit -n {2 * needed}' or more", facts)


def examine() -> tuple[list[Finding], int]:
    """The findings, and how many members the launcher has started."""
    settings, findings = check_settings()
    launcher = check_launcher()
    members = launcher.facts["size"]
    findings += [check_network(), *_verbs.examine(settings), *_ofi.examine(settings)]
    findings += [check_reads(), _cuda.check(settings)]
    return [*findings, check_descriptors(members), launcher], members
