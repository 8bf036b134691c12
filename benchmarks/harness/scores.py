"""Runs entries in turn, and turns their repeats into ratios."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from harness.entries import Entry
from harness.rows import title
from rdma_transport.bench._errors import BenchError
from rdma_transport.bench._results import Result
from rdma_transport.bench._tables import format_number, format_rate, format_table, format_time
from rdma_transport.bench._workloads import Workload

# One result for each repeat, by the entry's name and then the workload's title.
Runs = dict[str, dict[str, list[Result]]]


def take_turns(
    entries: Mapping[str, tuple[Entry, Sequence[Workload]]], repeats: int, seconds: float
) -> Runs:
    """Each repeat runs every entry, so that a slow spell of the machine falls on them all."""
    runs: Runs = {name: {} for name in entries}
    turns = tqdm([*entries] * repeats, unit="turn", leave=False, disable=None)
    for name in turns:
        turns.set_description(name)
        entry, workloads = entries[name]
        try:
            results = entry(workloads, seconds)
        except BenchError as error:
            raise BenchError(f"{name}: {error}") from None
        for workload, result in zip(workloads, results, strict=True):
            runs[name].setdefault(title(workload), []).append(result)
    return runs


def typical_cost(results: Sequence[Result]) -> float:
    return statistics.median(result.cost for result in results)


def format_figure(results: Sequence[Result]) -> str:
    cost = typical_cost(results)
    return format_rate(1 / cost) if results[0].kind == "stream" else format_time(cost)


@dataclass(frozen=True)
class Ratio:
    """How many times faster we are than a rival, in each repeat."""

    group: str
    row: str
    ours: str
    rival: str
    theirs: str
    repeats: list[float]
    target: float | None

    @property
    def median(self) -> float:
        return statistics.median(self.repeats)

    @property
    def met(self) -> bool | None:
        return None if self.target is None else self.median >= self.target

    def cells(self) -> list[str]:
        spread = f"{format_number(min(self.repeats))}-{format_number(max(self.repeats))}"
        target = "-" if self.target is None else f"{self.target:g}"
        verdict = {True: "met", False: "MISSED", None: ""}[self.met]
        times = f"{format_number(self.median)}x"
        return [self.row, self.ours, self.rival, self.theirs, times, spread, target, verdict]

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), "median": self.median, "met": self.met}


def against_best(
    runs: Runs, group: str, row: str, ours: str, rivals: Iterable[str], target: float | None
) -> list[Ratio]:
    """One ratio, or none if a side was not run. The best rival is the one of the best median."""
    present = {name: runs[name][row] for name in rivals if row in runs.get(name, {})}
    if not present or row not in runs.get(ours, {}):
        return []
    rival = min(present, key=lambda name: typical_cost(present[name]))
    mine, theirs = runs[ours][row], present[rival]
    repeats = [their.cost / my.cost for my, their in zip(mine, theirs, strict=True)]
    return [Ratio(group, row, format_figure(mine), rival, format_figure(theirs), repeats, target)]


def describe_runs(runs: Runs, columns: Mapping[str, str]) -> str:
    """Medians over the repeats. `columns` has the heading of each entry to show."""
    rows = dict.fromkeys(row for name in columns for row in runs[name])
    body = [
        [row, *(format_figure(runs[name][row]) if row in runs[name] else "-" for name in columns)]
        for row in rows
    ]
    return format_table([["", *columns.values()], *body])


def describe_ratios(ratios: Sequence[Ratio]) -> str:
    heading = ["", "ours", "against", "theirs", "speed-up", "spread", "target", ""]
    groups = dict.fromkeys(ratio.group for ratio in ratios)
    tables = {
        group: format_table([heading, *(it.cells() for it in ratios if it.group == group)])
        for group in groups
    }
    return "\n".join(f"\n{group}\n{table}" for group, table in tables.items())


def runs_as_json(runs: Runs) -> dict[str, Any]:
    return {
        name: {row: [result.as_json() for result in results] for row, results in rows.items()}
        for name, rows in runs.items()
    }
