"""Measures rdma_transport beside its peers and the machine's limits, and prints the ratios.

It installs the peers that are missing, and runs everybody in turn, in fresh processes and in a
network namespace of its own. All move the same tensors, which are checked outside the timed part.
Anything else that runs meanwhile ruins the figures.

    python benchmarks/compare.py
    python benchmarks/compare.py --rows 8B --links shm --contenders ours,mpi --repeats 1
    python benchmarks/compare.py --links veth
"""

import argparse
from pathlib import Path

from harness import command, entries, namespaces, peers, plot, scores
from harness.rows import ROWS, STREAMS, title

from rdma_transport.bench._errors import BenchError

# How many times as fast as the best of Open MPI's settings and UCXX, pinned or not.
TARGETS = {
    "8B": {"shm": 1.2, "tcp": 1.2},
    "4KiB": {"shm": 1.2, "tcp": 1.2},
    "64KiB": {"shm": 1.1, "tcp": 1.2},
    "1MiB": {"shm": 1.1, "tcp": 1.0},
    "16MiB": {"shm": 1.3, "tcp": 1.0},
    "256MiB": {"shm": 1.3, "tcp": 1.0},
    "resnet": {"shm": 1.2, "tcp": 1.1},
    "small": {"shm": 1.2, "tcp": 2.0},
}
RESNET_AGAINST_GRPC = {"shm": 5.5, "tcp": 3.0}

LIBRARIES = ("ours", "mpi", "mpi-copy", "ucxx", "gloo", "grpc")
PLOTTED = ("8B", "16MiB", "resnet", "small")


def parse() -> argparse.Namespace:
    parser = command.make_parser(__doc__, "compare", seconds=0.3)
    command.add_peers(parser)
    command.add_selection(parser, "--rows", ROWS)
    command.add_selection(parser, "--contenders", entries.LABELS)
    parser.add_argument(
        "--links",
        type=command.some_of(entries.LINKS),
        default=["shm", "tcp"],
        metavar="A,B",
        help="any of shm,tcp,veth, the last being TCP between two namespaces (default: shm,tcp)",
    )
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="a .png or .svg to draw (default: beside the JSON, when every row is run)",
    )
    options = parser.parse_args()
    if not options.plot and options.rows == list(ROWS):
        options.plot = options.json.with_suffix(".png")
    if options.plot and options.plot.suffix not in (".png", ".svg"):
        parser.error("--plot must end in .png or .svg")
    return options


def link_used(contender: str, link: str) -> str | None:
    """What the contender runs on in that link's table, if it is there at all."""
    if contender.startswith("memcpy") or contender == "mpi-copy":
        return link if link == "shm" else None
    if link == "shm":
        # TCP is the best that Gloo and gRPC have on one host.
        return {"gloo": "tcp", "grpc": "tcp", "sockets": None}.get(contender, link)
    return link


def find_ratios(runs: scores.Runs, link: str, names: dict[str, str]) -> list[scores.Ratio]:
    def ratio(ours: str, row: str, rivals: list[str], target: float | None) -> list[scores.Ratio]:
        present = [names[rival] for rival in rivals if rival in names]
        group = link if ours == "ours" else f"{link}, pinned"
        mine = names.get(ours, "")
        return scores.against_best(runs, group, title(ROWS[row]), mine, present, target)

    ratios = [
        it
        for ours in ("ours", "ours-pinned")
        for row in ROWS
        for it in ratio(ours, row, ["mpi", "mpi-copy", "ucxx"], TARGETS[row].get(link))
    ]
    return ratios + ratio("ours", "resnet", ["grpc"], RESNET_AGAINST_GRPC.get(link))


def main() -> None:
    options = parse()
    packages = [it for name in options.contenders for it in entries.PACKAGES.get(name, ())]
    peers.provide(options.peers, packages + (["matplotlib"] if options.plot else []))
    namespaces.isolate()
    for path in filter(None, (options.json, options.plot)):
        command.prepare_output(path)

    turns = {}
    tables: dict[str, dict[str, str]] = {}
    for link in options.links:
        for contender in options.contenders:
            rows = [row for row in options.rows if row in STREAMS or "memcpy" not in contender]
            if rows and (used := link_used(contender, link)):
                name = f"{entries.LABELS[contender]} ({used})"
                tables.setdefault(link, {})[contender] = name
                turns[name] = (
                    entries.make(contender, used, options.peers),
                    [ROWS[it] for it in rows],
                )
    if not turns:
        raise BenchError("none of those contenders runs those rows on those links")
    runs = scores.take_turns(turns, options.repeats, options.seconds)

    print("Medians over the repeats. Latency is half a round trip. Gloo and gRPC always use TCP.")
    for link, names in tables.items():
        columns = {name: entries.LABELS[contender] for contender, name in names.items()}
        print(f"\n{link}\n{scores.describe_runs(runs, columns)}")
    ratios = [ratio for link, names in tables.items() for ratio in find_ratios(runs, link, names)]
    print(scores.describe_ratios(ratios))
    command.write_json(
        options.json,
        peers=peers.versions(packages),
        ratios=[ratio.as_json() for ratio in ratios],
        runs=scores.runs_as_json(runs),
    )
    print(f"\nWrote {options.json}")
    if options.plot:
        draw(options, runs, tables)


def draw(options: argparse.Namespace, runs: scores.Runs, tables: dict[str, dict[str, str]]) -> None:
    links = {
        link: {contender: names[contender] for contender in LIBRARIES if contender in names}
        for link, names in tables.items()
        if names.keys() & LIBRARIES
    }
    if links:
        rows = PLOTTED if options.rows == list(ROWS) else options.rows
        note = "Two processes on {cores} cores of {processor}.".format(**command.machine())
        plot.draw(runs, links, [title(ROWS[row]) for row in rows], note, options.plot)
        print(f"Wrote {options.plot}")


if __name__ == "__main__":
    command.run(main)
