"""The result of `--verify`, as text to paste into a bug report."""

import collections
from typing import Any

from rdma_transport._members import list_names
from rdma_transport.doctor._verify.plan import Host

Report = dict[str, Any]

_INDENT = " " * 11


def describe_host(host: Host) -> dict[str, Any]:
    about = dict(next(iter(host.members.values()))["about"])
    for kind in ("verbs", "ofi", "GPU"):
        for facts in host.facts(kind).values():
            about |= {kind: facts["version"]} if "version" in facts else {}
            about |= {it["bus"]: it["name"] for it in facts.get("devices", [])}
            about |= {name: card["text"] for name, card in facts.get("cards", {}).items()}
    return {"name": host.name, "members": len(host.members), "about": about}


def _rate(path: dict[str, Any]) -> str:
    rate, port = path["bytes_per_second"], path["port_bytes_per_second"]
    if rate is None:
        return ""
    words = [f"{rate / 1e9:.3g} GB/s"]
    if port:
        words.append(f"{100 * rate / port:.3g}% of {port * 8 / 1e9:g} Gb/s")
        words += ["loopback"] * (len(path["hosts"]) == 1)
    return ", ".join(words + ["emulated"] * path["emulated"])


def _path_lines(alike: list[dict[str, Any]]) -> list[str]:
    """Of the same path on many hosts, the slowest stands for all."""
    path = min(alike, key=lambda it: it["bytes_per_second"] or 0)
    where = " - ".join(path["hosts"])
    if len(alike) > 1 and path["status"] == "ok":
        where += f", the slowest of {len(alike)}"
    elif len(alike) > 1:
        where = list_names([" - ".join(it["hosts"]) for it in alike])
    status = "FAILED" if path["status"] == "failed" else path["status"]
    title = f"{path['name']} ({where})" if where else path["name"]
    notes = dict.fromkeys(f"note: {note}" for it in alike for note in it["notes"])
    lines = [*path["detail"].splitlines(), *list(notes)[:4]]
    head = ": ".join(filter(None, [title, _rate(path)]))
    return [f"  {status:<8} {head}", *(_INDENT + line for line in lines)]


def as_text(report: Report) -> str:
    lines = ["rdma_transport doctor --verify"]
    lines += [f"  {it:<12} {report[it]}" for it in ("settings", "launcher") if it in report]
    hosts = collections.defaultdict(list)
    for host in report["hosts"]:
        hosts[tuple(host["about"].items())].append(host["name"])
    for about, names in hosts.items():
        lines += ["", list_names(names), *(f"  {name:<12} {text}" for name, text in about)]
    groups = collections.defaultdict(list)
    for path in report["paths"]:
        groups[path["name"], path["status"], path["status"] != "ok" and path["detail"]].append(path)
    lines += ["", "Paths"]
    for alike in groups.values():
        lines += _path_lines(alike)
    counts = collections.Counter(path["status"] for path in report["paths"])
    verdict = (
        f"{'Passed' if report['healthy'] else 'FAILED'}: {counts['ok']} ok, {counts['failed']} "
        f"failed and {counts['not run']} not run, in {report['seconds']:.0f} s."
    )
    return "\n".join([*lines, "", verdict])
