"""Measures what the table of compare.py leaves out, with the same peers and checks.

    empty     streaming between rt.empty arrays, against memcpy on two threads
    refused   shm where the kernel refuses cross-process reads, against Open MPI likewise
    mapping   1,000 small tensors as one mapping, against the best peer
    plain     send and a shapeless recv, against isend and out=
    pending   the cost of a transfer with 10 to 100,000 other keys pending
    crowd     eight processes on two cores, against Gloo
    memory    the memory that moving 4 GiB takes beyond the tensors (needs 9 GiB)

For TCP between two network namespaces, run `compare.py --links veth`.
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

from harness import command, crowd, entries, footprint, group, idioms, namespaces, peers, scores
from harness.entries import Entry, Pair
from harness.refusal import connect_refused
from harness.rows import ROWS, STREAMS, title
from harness.scores import Ratio

from rdma_transport.bench._errors import BenchError
from rdma_transport.bench._sizes import MIB, format_size, parse_size
from rdma_transport.bench._tables import format_number, format_table
from rdma_transport.bench._workloads import Workload

Options = argparse.Namespace

PENDING_KEYS = (10, 1_000, 100_000)
# "Flat", and "within 1.25 times", as speed-ups.
NEARLY_AS_FAST = 0.8
MOST_EXTRA_MEMORY = 128 * MIB


def chosen(options: Options, rows: Sequence[str]) -> list[Workload]:
    return [ROWS[row] for row in rows if row in options.rows]


def contest(
    options: Options,
    ours: Mapping[str, Entry],
    rivals: Mapping[str, Entry],
    workloads: Sequence[Workload],
    target: float,
) -> list[Ratio]:
    """Each of `ours` against the best of the rivals, and in a table under its name."""
    if not workloads:
        return []
    turns = {name: (entry, workloads) for name, entry in {**ours, **rivals}.items()}
    runs = scores.take_turns(turns, options.repeats, options.seconds)
    return [
        ratio
        for name in ours
        for workload in workloads
        for ratio in scores.against_best(runs, name, title(workload), name, rivals, target)
    ]


def empty(options: Options, link: str) -> list[Ratio]:
    ours = {f"rt.empty ({link})": entries.ours(link, idioms.FromEmpty)}
    rivals = {"memcpy x2": entries.make("memcpy2", link, options.peers)}
    return contest(options, ours, rivals, chosen(options, STREAMS), 0.8)


def refused(options: Options, link: str) -> list[Ratio]:
    def refuse(pair: Pair) -> Pair:
        return dataclasses.replace(pair, connect=functools.partial(connect_refused, pair.connect))

    ours = {f"cross-process reads refused ({link})": refuse(entries.ours(link))}
    # Open MPI does not notice the refusal, and must be told to copy through its own buffers.
    rivals = {"Open MPI": refuse(entries.copying_open_mpi(link, options.peers))}
    return contest(options, ours, rivals, chosen(options, ["64KiB", *STREAMS, "resnet"]), 1.0)


def mapping(options: Options, link: str) -> list[Ratio]:
    ours = {f"one mapping ({link})": entries.ours(link, idioms.AsMapping)}
    rivals = {entries.LABELS[it]: entries.make(it, link, options.peers) for it in ("mpi", "ucxx")}
    return contest(options, ours, rivals, chosen(options, ["small"]), 3.0)


def plain(options: Options, link: str) -> list[Ratio]:
    ours = {f"plain send and recv ({link})": entries.ours(link, idioms.Plain)}
    rivals = {"isend, out=": entries.ours(link)}
    return contest(options, ours, rivals, chosen(options, STREAMS), NEARLY_AS_FAST)


def pending(options: Options, link: str) -> list[Ratio]:
    def amid(keys: int) -> Pair:
        return Pair(functools.partial(idioms.AmidPending.connect_with, keys, link), link)

    fewest, *more = PENDING_KEYS
    ours = {f"{keys:,} pending keys ({link})": amid(keys) for keys in more}
    rivals = {f"{fewest} keys": amid(fewest)}
    return contest(options, ours, rivals, chosen(options, ["8B", "small"]), NEARLY_AS_FAST)


def crowded(options: Options, link: str) -> list[Ratio]:
    name = f"{crowd.PROCESSES} processes on {crowd.CORES} cores ({link})"
    ours = {name: functools.partial(crowd.measure, link)}
    return contest(
        options, ours, {"Gloo": functools.partial(crowd.measure, None)}, crowd.WORKLOADS, 1.0
    )


@dataclasses.dataclass(frozen=True)
class Check:
    run: Callable[[Options, str], list[Ratio]]
    links: tuple[str, ...] = ("shm", "tcp")
    peers: tuple[str, ...] = ()


CHECKS = {
    "empty": Check(empty, ("shm",)),
    "refused": Check(refused, ("shm",), ("mpi",)),
    "mapping": Check(mapping, peers=("mpi", "ucxx")),
    "plain": Check(plain),
    "pending": Check(pending),
    "crowd": Check(crowded, peers=("gloo",)),
}


def memory(options: Options) -> dict[str, list[int]]:
    rises = {link: footprint.measure(link, options.size) for link in options.links}
    table = [["", "sender", "receiver", "target for both", ""]]
    for link, both in rises.items():
        cells = [f"{format_number(size / MIB)} MiB" for size in (*both, MOST_EXTRA_MEMORY)]
        table.append([link, *cells, "met" if sum(both) < MOST_EXTRA_MEMORY else "MISSED"])
    print(f"\nextra resident memory while moving {format_size(options.size)}")
    print(format_table(table))
    return rises


def parse() -> Options:
    names = [*CHECKS, "memory"]
    parser = command.make_parser(__doc__, "further", seconds=0.3)
    parser.add_argument(
        "checks", nargs="?", type=command.some_of(names), default=names, help="A,B (default: all)"
    )
    command.add_peers(parser)
    command.add_selection(parser, "--rows", ROWS)
    command.add_selection(parser, "--links", ("shm", "tcp"))
    parser.add_argument(
        "--size", type=parse_size, default="4GiB", help="what `memory` moves (default: 4GiB)"
    )
    return parser.parse_args()


def main() -> None:
    options = parse()
    checks = [check for name, check in CHECKS.items() if name in options.checks]
    packages = [it for check in checks for peer in check.peers for it in entries.PACKAGES[peer]]
    peers.provide(options.peers, packages)
    namespaces.isolate()
    command.prepare_output(options.json)
    # Eight imports of torch on two cores would take longer than all the measuring.
    group.context.set_forkserver_preload(["torch"] if "crowd" in options.checks else [])

    ratios: list[Ratio] = []
    for check in checks:
        for link in options.links:
            if link in check.links and (found := check.run(options, link)):
                print(scores.describe_ratios(found), flush=True)
                ratios += found
    extra_bytes = memory(options) if "memory" in options.checks else {}
    if not ratios and not extra_bytes:
        raise BenchError("none of those checks has those rows on those links")
    command.write_json(
        options.json,
        peers=peers.versions(packages),
        ratios=[ratio.as_json() for ratio in ratios],
        extra_bytes=extra_bytes,
    )
    print(f"\nWrote {options.json}")


if __name__ == "__main__":
    command.run(main)
