"""Measures the verbs link: streaming against ib_write_bw, and the work done for each tensor.

It uses this host's RDMA device if there is one, and otherwise boots a soft-RoCE guest. An
emulated guest's timings are not performance figures. The counts carry over to real cards.
"""

import argparse
import dataclasses
import os
import shutil
from pathlib import Path

from harness import command, entries, guests, idioms, scores
from harness.counting import DRIVER_COUNTS, Counted, CountedFromEmpty
from harness.native import compile_library
from harness.perftest import WriteBandwidth
from harness.rows import title

from rdma_transport.bench import _workloads
from rdma_transport.bench._errors import BenchError
from rdma_transport.bench._report import EMULATION_NOTICE
from rdma_transport.bench._sizes import KIB, MIB
from rdma_transport.bench._tables import format_table

TARGET = 0.9
STREAM = _workloads.stream(MIB, window=16)
# perftest's default, and ones that a software device copes with better.
DEPTHS = (128, 4, 1)
COUNTED = [_workloads.stream(size, window=16) for size in (8, 4 * KIB, 64 * KIB, MIB)]
COLUMNS = ("messages", *DRIVER_COUNTS, "bytes_staged")
PARTS = ("speed", "counts")


def parse() -> argparse.Namespace:
    parser = command.make_parser(__doc__, "verbs", seconds=2.0)
    command.add_selection(parser, "--parts", PARTS)
    # Marks the second run, which is where the device is.
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def speed(options: argparse.Namespace) -> dict[str, object]:
    ours = {
        "rt.empty arrays": entries.ours("verbs", idioms.FromEmpty),
        "ordinary arrays": entries.ours("verbs"),
    }
    everyone = {**ours, "ib_write_bw": WriteBandwidth(DEPTHS)}
    turns = {name: (entry, [STREAM]) for name, entry in everyone.items()}
    runs = scores.take_turns(turns, options.repeats, options.seconds)
    ratios = [
        ratio
        for name in ours
        for ratio in scores.against_best(runs, name, title(STREAM), name, ["ib_write_bw"], TARGET)
    ]
    print(scores.describe_ratios(ratios))
    return {"ratios": [ratio.as_json() for ratio in ratios], "runs": scores.runs_as_json(runs)}


def counts(options: argparse.Namespace) -> dict[str, object]:
    preload = {"LD_PRELOAD": os.path.join(os.environ["SOFTROCE_OUT"], "counting.so")}
    found = {}
    for memory, idiom in (("rt.empty", CountedFromEmpty), ("ordinary", Counted)):
        entry = dataclasses.replace(entries.ours("verbs", idiom), environment=preload)
        for result in entry(COUNTED, options.seconds / 4):
            if not result.counters["posts"]:
                raise BenchError("no post was counted, so counting.c no longer sees the library")
            found[f"{result.name}, {memory}"] = result.counters
    rows = [[name, *(f"{it[column]:,.2f}" for column in COLUMNS)] for name, it in found.items()]
    print(f"\nFor each tensor, at both ends together, with one receipt for {len(STREAM.shapes)}")
    print(format_table([["", *(column.replace("_", " ") for column in COLUMNS)], *rows]))
    return {"per_tensor": found}


def measure(options: argparse.Namespace) -> None:
    emulated = bool(os.environ.get("SOFTROCE_EMULATED"))
    if emulated:
        print(EMULATION_NOTICE)
    report = {
        **(speed(options) if "speed" in options.parts else {}),
        **(counts(options) if "counts" in options.parts else {}),
    }
    command.write_json(Path(os.environ["SOFTROCE_OUT"], "verbs.json"), emulated=emulated, **report)


def main() -> None:
    options = parse()
    if options.inside:
        measure(options)
        return
    if "speed" in options.parts and not shutil.which("ib_write_bw"):
        raise BenchError("ib_write_bw is missing; run 'apt-get install perftest'")
    guests.run_inside(options.json, "verbs.json", files=[compile_library("counting")])


if __name__ == "__main__":
    command.run(main)
