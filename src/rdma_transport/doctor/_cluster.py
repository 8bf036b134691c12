"""Joins the launcher's cluster, and gathers every member's report at rank 0."""

import dataclasses
import json
import socket
from typing import Any

import rdma_transport as rt
from rdma_transport.doctor import _pairs
from rdma_transport.doctor._finding import Finding, warnings_as

Report = dict[str, Any]

_UNREACHED = (
    "check that both were started, with the same options, cluster and secret, and that no "
    "firewall is between them; RDMA_TRANSPORT_INTERFACE chooses the network, and --timeout "
    "waits longer"
)
_FELL_BACK = (
    "both have RDMA ports, and their 'log' lines say why those were not used; "
    "RDMA_DEVICE and RDMA_GID_INDEX choose others"
)


def report_of(name: str | None, findings: list[Finding], pairs: list[_pairs.Pair]) -> Report:
    listed = [dataclasses.asdict(finding) for finding in findings]
    member = {"name": name, "host": socket.gethostname(), "findings": listed}
    return {"members": [member], "pairs": pairs}


def _hand_over(scope: rt.Scope, mine: Report) -> bool:
    try:
        scope.send("report", json.dumps(mine).encode(), 0)
        scope.recv("thanks", 0)
    except rt.TransportError:
        return False
    return True


def _collect(scope: rt.Scope, name: str, why_absent: str | None) -> Report:
    if why_absent is None:
        try:
            theirs: Report = json.loads(scope.recv("report", name).tobytes())
            scope.send("thanks", True, name)
        except rt.TransportError as error:
            why_absent = str(error)
        else:
            return theirs
    finding = Finding("report", "problem", why_absent, "see that member's own output")
    report = report_of(name, [finding], [])
    report["members"][0]["host"] = None
    return report


def _would_use_a_card(member: Report) -> bool:
    facts = {it["check"]: it["facts"] for it in member["findings"] if it["status"] == "ok"}
    return ("verbs" in facts or "ofi" in facts) and "transport" not in facts.get("settings", {})


def judge_pairs(report: Report, names: list[str]) -> list[_pairs.Pair]:
    """Each pair once, in rank order, with its status and fix."""
    ranks = {name: rank for rank, name in enumerate(names)}
    capable = {member["name"] for member in report["members"] if _would_use_a_card(member)}
    judged: dict[tuple[int, ...], _pairs.Pair] = {}
    for pair in report["pairs"]:
        fell_back = pair.get("link") == "tcp" and capable.issuperset(pair["members"])
        fix = _UNREACHED if "error" in pair else _FELL_BACK if fell_back else ""
        place = tuple(ranks[name] for name in pair["members"])
        if "error" not in judged.get(place, {}):
            judged[place] = {**pair, "status": "problem" if fix else "ok", "fix": fix}
    return [judged[place] for place in sorted(judged)]


def _gather(endpoint: rt.Endpoint, report: Report, absent: dict[int, str]) -> Report | None:
    scope = endpoint.scope("rdma_transport.doctor")
    if endpoint.rank == 0:
        for rank, name in enumerate(endpoint.members[1:], 1):
            theirs = _collect(scope, name, absent.get(rank))
            report = {part: report[part] + theirs[part] for part in report}
    elif 0 not in absent and _hand_over(scope, report):
        return None
    return report | {"pairs": judge_pairs(report, endpoint.members)}


def examine(findings: list[Finding], seconds: float) -> Report | None:
    """None on the members that have handed their reports to rank 0."""
    with warnings_as("log", "note") as logged:
        try:
            # A member that started late may still be calling the roll when its turn comes.
            endpoint = rt.Endpoint(connect_timeout=seconds, timeout=3 * seconds)
        except rt.TransportError as error:
            fix = (
                "start the doctor on every member, with the same variables; --timeout waits longer"
            )
            problem = Finding("check-in", "problem", str(error), fix)
            return report_of(None, [*findings, *logged, problem], [])
        try:
            others = _pairs.partners(endpoint.rank, endpoint.size)
            absent = _pairs.call_the_roll(endpoint, others, seconds, verifies=False)
            pairs = _pairs.measure(endpoint, absent)
            report = _gather(endpoint, report_of(endpoint.name, findings + logged, pairs), absent)
            endpoint.close(seconds)
            return report
        finally:
            endpoint.close(0)
