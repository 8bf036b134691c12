"""Gathers the findings of every member at rank 0, and prints them."""

import argparse
import dataclasses
import json
import socket
import sys
from typing import Any

import rdma_transport as rt
from rdma_transport.doctor import _host, _pairs

Report = dict[str, Any]


def _member(name: str | None, findings: list[_host.Finding]) -> Report:
    return {
        "name": name,
        "host": socket.gethostname(),
        "findings": [dataclasses.asdict(finding) for finding in findings],
    }


def _gather(endpoint: rt.Endpoint, mine: Report) -> Report | None:
    """None on the members that have handed theirs to rank 0."""
    scope = endpoint.scope("doctor")
    try:
        if endpoint.rank:
            scope.send("report", json.dumps(mine).encode(), 0)
            scope.recv("thanks", 0)
            return None
    except rt.TransportError:
        return mine
    for name in endpoint.members[1:]:
        try:
            theirs = json.loads(scope.recv("report", name).tobytes())
            scope.send("thanks", True, name)
        except rt.TransportError as error:
            finding = _host.Finding("report", "problem", str(error), "see that member's output")
            theirs = {"members": [_member(name, [finding]) | {"host": "?"}], "pairs": []}
        mine["members"] += theirs["members"]
        mine["pairs"] += theirs["pairs"]
    return mine


def _examine() -> Report | None:
    findings = _host.examine()
    if findings[-1].facts["size"] == 1:
        return {"members": [_member(None, findings)], "pairs": []}
    try:
        endpoint = rt.Endpoint()
    except rt.TransportError as error:
        findings.append(_host.Finding("check-in", "problem", str(error), "do as it says"))
        return {"members": [_member(None, findings)], "pairs": []}
    with endpoint:
        mine = {"members": [_member(endpoint.name, findings)], "pairs": _pairs.measure(endpoint)}
        return _gather(endpoint, mine)


def _print_member(member: Report, shown: list[Report]) -> None:
    print(f"{member['name']} on {member['host']}" if member["name"] else member["host"])
    for finding in member["findings"]:
        # Members are mostly alike, so after the first only differences and problems are news.
        if finding in shown and finding["status"] != "problem":
            continue
        summary = finding["summary"].replace("\n", "\n" + " " * 21)
        print(f"  {finding['status']:<8} {finding['check']:<9} {summary}")
        if finding["fix"]:
            print(f"{'fix:':>20} {finding['fix']}")


def _print(report: Report) -> None:
    for place, member in enumerate(report["members"]):
        _print_member(member, report["members"][0]["findings"] if place else [])
    if report["pairs"]:
        print("\nPairs (several are measured at once)")
    for pair in report["pairs"]:
        figures = pair.get("error") or (
            f"{pair['link']:<6} {pair['latency_seconds'] * 1e6:9.1f} µs"
            f" {pair['bytes_per_second'] / 1e9:8.3f} GB/s"
        )
        print(f"  {' - '.join(pair['members']):<28} {figures}")


def _is_healthy(report: Report) -> bool:
    statuses = [it["status"] for member in report["members"] for it in member["findings"]]
    return "problem" not in statuses and not any("error" in pair for pair in report["pairs"])


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m rdma_transport.doctor",
        description="Checks this host and says how to fix each problem. Under a launcher it also "
        "measures every pair of members. The exit status is 1 if there is a problem.",
    )
    parser.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="write JSON, by default to stdout"
    )
    destination = parser.parse_args(argv).json
    report = _examine()
    if report is None:
        return 0
    report |= {"version": rt.__version__, "healthy": _is_healthy(report)}
    if destination == "-":
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    if destination not in (None, "-"):
        try:
            with open(destination, "w") as file:
                json.dump(report, file, indent=2)
        except OSError as error:
            print(f"cannot write {destination}: {error.strerror}", file=sys.stderr)
            return 2
    return 0 if report["healthy"] else 1
