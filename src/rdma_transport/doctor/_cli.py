"""The command line, and the report as people read it."""

import argparse
import json
import math
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import rdma_transport as rt
from rdma_transport.doctor import _cluster, _host
from rdma_transport.doctor._cluster import Report
from rdma_transport.doctor._verify import coordinator
from rdma_transport.doctor._verify.report import as_text

_INDENT = " " * 21


def _print_entry(status: str, subject: str, text: str, fix: str) -> None:
    print(f"  {status:<8} {subject:<9} " + text.replace("\n", "\n" + _INDENT))
    if fix:
        print(f"{'fix: ':>{len(_INDENT)}}{fix}")


def _print_member(member: Report, shown: list[Report]) -> None:
    print(" on ".join(filter(None, [member["name"], member["host"]])))
    for finding in member["findings"]:
        # Members are mostly alike, so after the first only differences and problems are news.
        if finding not in shown or finding["status"] == "problem":
            _print_entry(finding["status"], finding["check"], finding["summary"], finding["fix"])


def _print(report: Report) -> None:
    for place, member in enumerate(report["members"]):
        _print_member(member, report["members"][0]["findings"] if place else [])
    if report["pairs"]:
        print("\nPairs, one way (several are measured at once)")
    titles = [" - ".join(pair["members"]) for pair in report["pairs"]]
    width = max(map(len, titles), default=0)
    fixes = set()
    for title, pair in zip(titles, report["pairs"], strict=True):
        figures = pair.get("error") or (
            f"{pair['link']:<5} {pair['latency_seconds'] * 1e6:9.1f} us"
            f" {pair['bytes_per_second'] / 1e9:8.3f} GB/s"
        )
        fix = "" if pair["fix"] in fixes else pair["fix"]
        fixes.add(fix)
        _print_entry(pair["status"], f"{title:<{width}} ", figures, fix)
    print("\nNo problems." if report["healthy"] else "\nThere are problems; see 'fix:' above.")


def _is_healthy(report: Report) -> bool:
    findings = [finding for member in report["members"] for finding in member["findings"]]
    return all(entry["status"] != "problem" for entry in findings + report["pairs"])


def _seconds(text: str) -> float:
    try:
        seconds = float(text.strip().removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number of seconds above 0, not {text!r}")
    return seconds


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m rdma_transport.doctor",
        description="Checks this host and says how to fix each problem. Under a launcher it also "
        "measures every pair of members. The exit status is 1 if there is a problem.",
    )
    parser.add_argument(
        "--verify",
        action="store_true",
        help="put every transport, card and GPU path through checked transfers",
    )
    parser.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="write JSON, by default to stdout"
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=60.0,
        metavar="SECONDS",
        help="how long to wait for the other members; --verify then has as long for its checks "
        "(default: 60)",
    )
    return parser.parse_args(argv)


def _examine(seconds: float) -> Report | None:
    findings, members = _host.examine()
    alone = members == 1
    report = (
        _cluster.report_of(None, findings, []) if alone else _cluster.examine(findings, seconds)
    )
    return report and {"version": rt.__version__, "healthy": _is_healthy(report), **report}


def _cannot_write(destination: str, error: OSError) -> int:
    print(f"cannot write {destination}: {error.strerror}", file=sys.stderr)
    return 2


def _try_to_write(path: Path) -> None:
    """Changes nothing. A pipe is not tried, since closing it would end its reader."""
    if not path.exists():
        tempfile.TemporaryFile(dir=path.parent).close()
    elif not path.is_fifo():
        path.open("a").close()


def _publish(report: Report, show: Callable[[Report], None], destination: str | None) -> int:
    if destination == "-":
        print(json.dumps(report, indent=2))
    else:
        show(report)
    if destination not in (None, "-"):
        try:
            Path(destination).write_text(json.dumps(report, indent=2) + "\n")
        except OSError as error:
            return _cannot_write(destination, error)
    return 0 if report["healthy"] else 1


def main(argv: list[str] | None = None) -> int:
    options = _parse(argv)
    # The folder need not exist on the hosts of the other ranks.
    if options.json not in (None, "-") and _host.check_launcher().facts["rank"] == 0:
        try:
            _try_to_write(Path(options.json))
        except OSError as error:
            return _cannot_write(options.json, error)
    try:
        report = (coordinator.verify if options.verify else _examine)(options.timeout)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    show = (lambda it: print(as_text(it))) if options.verify else _print
    return 0 if report is None else _publish(report, show, options.json)
