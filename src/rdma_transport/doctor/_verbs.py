"""Checks of RDMA devices, their ports and addresses, and the limit on locked memory."""

import dataclasses
import resource
import socket
from pathlib import Path
from typing import Any

import rdma_transport as rt
from rdma_transport._cluster import cards, local_ranks, ofi, rdma
from rdma_transport._settings import Settings
from rdma_transport.doctor import _cards, _trial
from rdma_transport.doctor._finding import Finding

_CAP_IPC_LOCK = 14
_ROOMY_MEMLOCK = 1 << 30
_FULL_MTU = 4096

_DO_WITHOUT = "set RDMA_TRANSPORT_TRANSPORT=tcp to do without RDMA"
# By a phrase of the complaint. The first that fits wins.
_FIXES = {
    "no RDMA device": "load the card's driver, and in a container pass /dev/infiniband in",
    "RDMA port with": "correct or unset RDMA_DEVICE, RDMA_DEVICE_PORT and RDMA_GID_INDEX",
    "not active": "check the cable and 'rdma link'; RoCE needs its network interface up, and "
    "InfiniBand a subnet manager such as opensm",
    "no address": "give the port's network interface an IP address",
    "cannot be opened": "let this user open /dev/infiniband/uverbs*; give Docker --device "
    "/dev/infiniband",
    "built without": "install libibverbs-dev, and then rdma_transport again",
    "libibverbs": "install libibverbs and ibverbs-providers, and in a container pass "
    "/dev/infiniband in",
    "partition": "correct or unset RDMA_PKEY",
    "ulimit -l": "raise 'ulimit -l'",
    "RDMA_MTU is": "lower or unset RDMA_MTU",
}


def _fix_for(complaint: str) -> str:
    fix = next((fix for phrase, fix in _FIXES.items() if phrase in complaint), None)
    return f"{fix}; or {_DO_WITHOUT}" if fix else _DO_WITHOUT


def _interface_of(port: rdma.Port) -> str | None:
    try:
        return socket.if_indextoname(port.interface)
    except OSError:
        return None


def _facts_of(port: rdma.Port) -> dict[str, Any]:
    return {**dataclasses.asdict(port), "gid": str(port.address), "interface": _interface_of(port)}


def _line_of(port: rdma.Port, preferred: bool) -> str:
    if port.problem:
        return str(port)
    where = f" on {name}" if (name := _interface_of(port)) else ""
    return f"{port}{where}, MTU {port.mtu}{', preferred' if preferred else ''}"


def check_ports(ports: list[rdma.Port], best: rdma.Port) -> list[Finding]:
    summary = "\n".join(_line_of(port, port == best) for port in ports)
    facts = {"ports": list(map(_facts_of, ports)), "preferred": _facts_of(best)}
    findings = [Finding("verbs", "ok", summary, facts=facts)]
    interface = _interface_of(best) or f"the network interface of {best.device}"
    if best.roce_version == 1 or (best.roce_version and best.address.is_link_local):
        fix = f"give {interface} an IP address, enable RoCE v2, and unset RDMA_GID_INDEX"
        summary = f"GID {best.gid_index} cannot be routed, so it reaches only its own subnet"
        findings.append(Finding("gid", "note", summary, fix))
    if best.roce_version and best.mtu < _FULL_MTU:
        fix = f"set an MTU of 4200 or more on {interface}, on the other hosts and on the switches"
        findings.append(Finding("mtu", "note", f"RDMA packets hold only {best.mtu} bytes", fix))
    return findings


def _may_lock_any_amount() -> bool:
    for line in Path("/proc/self/status").read_text().splitlines():
        if line.startswith("CapEff:"):
            # Capabilities inside a user namespace do not lift the limit.
            users = Path("/proc/self/uid_map")
            whole = not users.exists() or users.read_text().split()[2:3] == [str(2**32 - 1)]
            return whole and bool(int(line.split()[1], 16) >> _CAP_IPC_LOCK & 1)
    return False


def check_memlock(matters: bool) -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY or _may_lock_any_amount():
        return Finding("memlock", "ok", "no limit on locked memory", facts={"bytes": None})
    summary = f"{limit >> 10} KiB may be locked"
    if limit >= _ROOMY_MEMLOCK or not matters:
        return Finding("memlock", "ok", summary, facts={"bytes": limit})
    return Finding(
        "memlock",
        "problem",
        f"{summary}, so on a card larger tensors are copied on their way, and fewer peers fit",
        "set 'ulimit -l unlimited': memlock in /etc/security/limits.conf, LimitMEMLOCK=infinity "
        "for systemd and slurmd, or --ulimit memlock=-1 for Docker",
        {"bytes": limit},
    )


def _without_ports(settings: Settings, complaint: str) -> Finding:
    if settings.transport not in ("auto", "verbs"):
        summary = f"not used, since the transport setting insists on {settings.transport}"
        has_card = rdma.has_device() and not ofi.efa_devices()
        return Finding("verbs", "note", f"{summary}; {complaint}" if has_card else summary)
    if ofi.is_wanted(settings):
        return Finding("verbs", "note", "no port for verbs; EFA devices go by ofi")
    if rdma.has_device() or settings.transport == "verbs":
        return Finding("verbs", "problem", complaint, _fix_for(complaint))
    fix = f"if this host has a card, {_FIXES['no RDMA device']}"
    return Finding("verbs", "note", "no RDMA device, so other hosts are reached over tcp", fix)


def examine(settings: Settings) -> list[Finding]:
    wanted = settings.transport in ("auto", "verbs")
    locks_memory = wanted or ofi.is_wanted(settings)
    try:
        allowed = rdma.Verbs(settings).ports("")
    except rt.ConfigError as error:
        memlock = check_memlock(locks_memory and rdma.has_device())
        return [_without_ports(settings, str(error)), memlock]
    trial = [_trial.check("verbs", _fix_for)] if wanted else []
    ports = rdma.list_ports()
    chooser = cards.Chooser(settings, local_ranks.from_launcher())
    best, _ = chooser.rank_ports(allowed)[0]
    active = [port for port in ports if not port.problem]
    down = {cards.name_of(port): port.problem for port in ports if port.problem and port.port}
    # The ofi transport makes its own choice, and the check of it shows that.
    by_ofi = settings.transport == "ofi"
    choice = [] if by_ofi else _cards.check(chooser, active, allowed, settings, down)
    return [*check_ports(ports, best), *choice, *trial, check_memlock(locks_memory)]
