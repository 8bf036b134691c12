"""Measures striping: two cards against the faster one alone, between two soft-RoCE guests.

netem sets each cable's rate. Where a cable has none, the emulator is the limit, and its one
processor is shared by both cards.
"""

import argparse
import os
import statistics
import subprocess
import time
from pathlib import Path

import numpy as np
from harness import command, guests

import rdma_transport as rt
from rdma_transport.bench._tables import format_table

SIZE = 32 << 20
# In Mbit/s, with 0 for no limit. The first cable also carries the handshake.
RATES = [(80, 80), (40, 80), (8, 80), (1, 80), (80, 0), (8, 0), (1, 0), (0, 0)]
CONTENDERS = {"one": "rxe1", "two": "rxe0,rxe1"}


def parse() -> argparse.Namespace:
    parser = command.make_parser(__doc__, "cards", seconds=2.0)
    # Marks the runs in the guests.
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def throughput(endpoint: rt.Endpoint, tensor: np.ndarray, seconds: float) -> float:
    """In bytes a second, as rank 0 sees it. Rank 1 receives until it is told to stop."""
    start, count = time.monotonic(), 0
    if endpoint.rank:
        while endpoint.recv("more"):
            endpoint.send("arrived", endpoint.recv("w", out=tensor).size)
        return 0
    while time.monotonic() - start < seconds:
        endpoint.send("more", True)
        endpoint.isend("w", tensor).wait()
        count += int(endpoint.recv("arrived"))
    elapsed = time.monotonic() - start
    endpoint.send("more", False)
    return count / elapsed


def compare(port: int, options: argparse.Namespace) -> dict[str, list[float]]:
    """On new links, which know nothing of the rates."""
    hosts, tensor = os.environ["SOFTROCE_ADDRESSES"].split(","), np.ones(SIZE, np.uint8)
    endpoints = {
        name: rt.Endpoint(
            {"worker": [f"{host}:{port + index}" for host in hosts]},
            rank=int(os.environ["SOFTROCE_HOST"]),
            verbs_device=devices,
        )
        for index, (name, devices) in enumerate(CONTENDERS.items())
    }
    runs: dict[str, list[float]] = {name: [] for name in endpoints}
    for endpoint in endpoints.values():
        endpoint.send("linked", True)
        endpoint.recv("linked")
    for _ in range(options.repeats):
        for name, endpoint in endpoints.items():
            runs[name].append(throughput(endpoint, tensor, options.seconds))
    for endpoint in endpoints.values():
        endpoint.close()
    return runs


def measure(options: argparse.Namespace) -> None:
    found = []
    for number, rates in enumerate(RATES):
        for card, rate in enumerate(rates):
            netem = f"tc qdisc replace dev eth{card} root netem rate {rate}mbit"
            subprocess.run(netem.split(), check=True)
        found.append({"rates": rates, **compare(5000 + len(CONTENDERS) * number, options)})
    if os.environ["SOFTROCE_HOST"] != "0":
        return
    rows = [["Cables, Mbit/s", "Two cards, times one", "Range"]]
    for it in found:
        ratios = [two / one for one, two in zip(it["one"], it["two"], strict=True)]
        cables = " and ".join(str(rate or "unlimited") for rate in it["rates"])
        spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
        rows.append([cables, f"{statistics.median(ratios):.2f}", spread])
    print(format_table(rows))
    command.write_json(Path(os.environ["SOFTROCE_OUT"], "cards.json"), runs=found)


def main() -> None:
    options = parse()
    if options.inside:
        measure(options)
        return
    guests.run_inside(options.json, "cards.json", ["--hosts", "2", "--nics", "2"])


if __name__ == "__main__":
    command.run(main)
