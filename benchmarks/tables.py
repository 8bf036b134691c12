"""Turns runs into medians, ratios and their ranges, and those into Markdown tables."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.turns import LINKS, OURS, Runs
from rdma_transport.bench import BenchError

# Its first row is the heading, whose first cell no other table of the page has.
Table = list[list[str]]


def number(value: float, digits: int = 3) -> str:
    decimals = digits - 1 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{max(0, decimals)}f}"


def figure(row: str, turns: Sequence[float]) -> str:
    """The median: a rate if the row is a stream, and otherwise a time."""
    if not turns:
        return ""
    cost = median(turns)
    if row.startswith("Streaming"):
        return f"{number(1e-9 / cost)} GB/s"
    scale, unit = (1e6, "µs") if cost < 1e-3 else (1e3, "ms")
    return f"{number(cost * scale)} {unit}"


def size(turns: Sequence[float]) -> str:
    if not turns:
        return ""
    shift, unit = (10, "KiB") if median(turns) < 1 << 20 else (20, "MiB")
    return f"{number(median(turns) / (1 << shift), 2)} {unit}"


def turns_of(runs: Runs, contender: str, link: str, row: str) -> list[float]:
    """Empty if it was not measured."""
    return runs.get(f"{contender} ({link})", runs.get(contender, {})).get(row, [])


def best_of(runs: Runs, contenders: Iterable[str], link: str, row: str) -> list[float]:
    measured = filter(None, (turns_of(runs, it, link, row) for it in contenders))
    return min(measured, key=median, default=[])


def speedup(ours: Sequence[float], theirs: Sequence[float], spread: bool = True) -> str:
    """The median of the turns' ratios, in bold if it is a loss, and their range."""
    if not (ours and theirs):
        return ""
    ratios = [other / own for own, other in zip(ours, theirs, strict=True)]
    middle, least, most = (
        f"{it:.2f}" if it < 10 else f"{it:.0f}" for it in (median(ratios), min(ratios), max(ratios))
    )
    middle = f"**{middle}**" if float(middle) < 1 else middle
    return f"{middle} ({least}\N{EN DASH}{most})" if spread else middle


@dataclass(frozen=True)
class Row:
    """One contender of ours against the rival that has the best median."""

    label: str
    against: str
    row: str
    rivals: Sequence[str]
    ours: str = OURS
    their_row: str = ""

    def sides(self, runs: Runs, link: str) -> tuple[list[float], list[float]]:
        ours = turns_of(runs, self.ours, link, self.row)
        return ours, best_of(runs, self.rivals, link, self.their_row or self.row) if ours else []


def versus(title: str, runs: Runs, rows: Iterable[Row]) -> Table:
    heading = [cell for link in LINKS for cell in (f"{link}: ours", "Theirs", "Speed-up")]
    table = [[title, "Against", *heading]]
    for it in rows:
        cells = []
        for link in LINKS:
            ours, theirs = it.sides(runs, link)
            cells += [figure(it.row, ours), figure(it.row, theirs), speedup(ours, theirs)]
        table.append([it.label, it.against, *cells])
    return table


def merge(tables: Iterable[Table]) -> list[Table]:
    """Joins those that have the same heading."""
    merged: dict[str, Table] = {}
    for heading, *rows in tables:
        merged.setdefault(heading[0], [heading]).extend(rows)
    return list(merged.values())


def markdown(table: Table) -> str:
    heading, *rows = (f"| {' | '.join(row)} |".replace("  ", " ") for row in table)
    return "\n".join([heading, "|---" * len(table[0]) + "|", *rows])


def update_page(page: Path, tables: Iterable[Table]) -> None:
    """Replaces rows by their first cells, in order. Other suites' rows of a table stay."""
    text = page.read_text()
    for table in tables:
        old = re.search(rf"(?<=\n\n)\| {re.escape(table[0][0])} \|.*(\n\|.*)*", text)
        if not old:
            raise BenchError(f"{page} has no table that begins with {table[0][0]!r}")
        new, lines = markdown(table).splitlines(), []
        for line in old.group().splitlines():
            same = [it for it in new if it.split("|")[1] == line.split("|")[1]]
            lines.append(new.pop(new.index(same[0])) if same else line)
        text = text[: old.start()] + "\n".join(lines + new) + text[old.end() :]
    page.write_text(text)
