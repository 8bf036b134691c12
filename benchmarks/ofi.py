"""Measures streaming over ofi with libfabric's tcp provider, against a plain loop on the same.

LD_LIBRARY_PATH chooses another libfabric for both.
"""

import dataclasses
import functools

from harness import command, entries, scores
from harness.fabric import PlainLibfabric
from harness.native import compile_library
from harness.rows import ROWS, title

TARGET = 0.8
STREAMS = ("1MiB", "16MiB", "256MiB")
OURS, PLAIN = "rdma_transport", "plain libfabric"


def main() -> None:
    parser = command.make_parser(__doc__, "ofi", seconds=0.5)
    command.add_selection(parser, "--rows", STREAMS)
    options = parser.parse_args()
    command.prepare_output(options.json)
    workloads = [ROWS[row] for row in options.rows]
    provider = {"RDMA_TRANSPORT_OFI_PROVIDER": "tcp"}
    everyone = {
        OURS: dataclasses.replace(entries.ours("ofi"), environment=provider),
        PLAIN: entries.Pair(functools.partial(PlainLibfabric, compile_library("fabric")), "ofi"),
    }
    turns = {name: (entry, workloads) for name, entry in everyone.items()}
    runs = scores.take_turns(turns, options.repeats, options.seconds)
    ratios = [
        ratio
        for workload in workloads
        for ratio in scores.against_best(runs, "ofi", title(workload), OURS, [PLAIN], TARGET)
    ]
    print(scores.describe_ratios(ratios))
    as_json = [ratio.as_json() for ratio in ratios]
    command.write_json(options.json, ratios=as_json, runs=scores.runs_as_json(runs))
    print(f"\nWrote {options.json}")


if __name__ == "__main__":
    command.run(main)
