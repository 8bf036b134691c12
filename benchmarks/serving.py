"""Measures fetching weights and cache pages, beside NIXL's prepared reads and Ray's object store.

It installs the peers that are missing, and runs everybody in turn, in fresh processes and in a
network namespace of its own. Anything else that runs meanwhile ruins the figures.

    python benchmarks/serving.py
    python benchmarks/serving.py --cases pages --links shm --contenders ours,nixl --repeats 1
"""

import argparse
import functools
import statistics
from collections.abc import Callable

from harness import command, namespaces, peers, scores
from harness.scores import Ratio
from harness.serving import nixl, ours, overheads, ray_actors
from harness.serving.cases import Times
from tqdm import tqdm

from rdma_transport.bench._errors import BenchError
from rdma_transport.bench._tables import format_table, format_time

TIMED = {
    "resnet": "ResNet-50, published already",
    "resnet-new": "ResNet-50, a new version",
    "pages": "4,096 pages, fetched",
    "pages-send": "4,096 pages, sent",
}
CASES = (*TIMED, "many", "reshard", "memory")
PACKAGES = {"ours": [], "nixl": ["nixl-cu12"], "ray": ["ray"], "ours-ray": ["ray", "torch"]}
# NIXL has no versions and no sends, so one read of its own stands beside two cases of ours.
NIXL_CASES = {"resnet": "resnet", "pages": "pages", "pages-send": "pages"}
NIXL_TARGETS = {"resnet": 2.0, "pages": 1.8, "pages-send": 1.8}
MOST_RECEIVED, MOST_MEMORY = 1.05, 64 << 20

OURS, MANY, RAY = "rdma_transport", "37,000 tensors", "Ray's object store"
OURS_IN_RAY = "rdma_transport.ray"
NIXL = {f"NIXL, errors={mode}": mode for mode in nixl.ERROR_HANDLING}

# A time for each repeat, by the entry's name and then the case.
Runs = dict[str, dict[str, list[float]]]


def entries_on(link: str, options: argparse.Namespace) -> dict[str, Callable[[], Times]]:
    entries: dict[str, Callable[[], Times]] = {}
    timed = [case for case in options.cases if case in TIMED]
    reads = list(dict.fromkeys(NIXL_CASES[case] for case in timed if case in NIXL_CASES))
    weights = [case for case in timed if case.startswith("resnet")]
    if "ours" in options.contenders and timed:
        entries[OURS] = functools.partial(ours.measure, link, timed, options.seconds)
    if "nixl" in options.contenders and reads:
        for name, mode in NIXL.items():
            entries[name] = functools.partial(nixl.measure, mode, link, reads, options.seconds)
    # On one host, Ray's store is shared memory.
    for contender, name, transport in (("ray", RAY, None), ("ours-ray", OURS_IN_RAY, "rdma")):
        if contender in options.contenders and weights and link == "shm":
            entries[name] = functools.partial(
                ray_actors.measure, transport, weights, options.seconds
            )
    if "ours" in options.contenders and "many" in options.cases:
        entries[MANY] = functools.partial(ours.measure_many, link)
    return entries


def take_turns(entries: dict[str, Callable[[], Times]], repeats: int) -> Runs:
    """An entry's processes have ended before the next one's start, so none polls meanwhile."""
    runs: Runs = {name: {} for name in entries}
    for name in tqdm([*entries] * repeats, unit="turn", leave=False, disable=None):
        try:
            times = entries[name]()
        except BenchError as error:
            raise BenchError(f"{name}: {error}") from None
        for case, time in times.items():
            runs[name].setdefault(case, []).append(time)
    return runs


def typical(times: list[float]) -> str:
    return format_time(statistics.median(times))


def find_ratios(runs: Runs, group: str, entry: str) -> list[Ratio]:
    ratios = []
    for case, mine in runs.get(entry, {}).items():
        for names, read, target in (
            (NIXL if entry == OURS else [], NIXL_CASES.get(case), NIXL_TARGETS.get(case)),
            ([RAY], case, None),
        ):
            if rivals := {it: runs[it][read] for it in names if read in runs.get(it, {})}:
                best, theirs = min(rivals.items(), key=lambda it: statistics.median(it[1]))
                repeats = [other / own for own, other in zip(mine, theirs, strict=True)]
                figures = typical(mine), best, typical(theirs)
                ratios.append(Ratio(group, TIMED[case], *figures, repeats, target))
    return ratios


def count_bytes(link: str, cases: set[str]) -> dict[str, float]:
    counts = {}
    if "reshard" in cases:
        counts["received_over_shard"] = ratio = overheads.received_over_shard(link)
        verdict = "met" if ratio <= MOST_RECEIVED else "MISSED"
        print(f"  Received over the reader's shard: {ratio:.4f} ({MOST_RECEIVED} {verdict})")
    if "memory" in cases:
        counts["publisher_extra_bytes"] = extra = overheads.publisher_memory(link)
        verdict = f"{MOST_MEMORY >> 20} MiB {'met' if extra < MOST_MEMORY else 'MISSED'}"
        print(f"  Publisher's memory with eight readers: {extra / 2**20:.1f} MiB ({verdict})")
    return counts


def main() -> None:
    parser = command.make_parser(__doc__, "serving", seconds=0.1)
    command.add_peers(parser)
    command.add_selection(parser, "--cases", CASES)
    command.add_selection(parser, "--links", ("shm", "tcp"))
    command.add_selection(parser, "--contenders", PACKAGES)
    options = parser.parse_args()
    entries = {link: entries_on(link, options) for link in options.links}
    counted = {"reshard", "memory"} & set(options.cases) if "ours" in options.contenders else set()
    if not counted and not any(entries.values()):
        raise BenchError("none of those contenders runs those cases on those links")
    packages = [it for name in options.contenders for it in PACKAGES[name]]
    command.prepare_output(options.json)
    peers.provide(options.peers, packages)
    namespaces.isolate()

    runs, counts, ratios = {}, {}, []
    for link in options.links:
        runs[link] = take_turns(entries[link], options.repeats)
        print(f"\n{link}")
        rows = [
            [f"{name}: {TIMED.get(case, case)}", typical(times)]
            for name, cases in runs[link].items()
            for case, times in cases.items()
        ]
        if rows:
            print(format_table(rows))
        counts[link] = count_bytes(link, counted)
        ratios += find_ratios(runs[link], link, OURS)
        ratios += find_ratios(runs[link], f"{link}, {OURS_IN_RAY}", OURS_IN_RAY)
    print(scores.describe_ratios(ratios))
    command.write_json(
        options.json,
        peers=peers.versions(packages),
        ratios=[ratio.as_json() for ratio in ratios],
        runs=runs,
        bytes=counts,
    )
    print(f"\nWrote {options.json}")


if __name__ == "__main__":
    command.run(main)
