"""Results as text."""

import math
from collections.abc import Mapping, Sequence

from rdma_transport.bench._results import Result


def format_number(value: float) -> str:
    """Three significant digits or more, and never an exponent."""
    decimals = max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0
    return f"{value:,.{decimals}f}"


def format_time(seconds: float) -> str:
    # Not the Greek letter, which some locales cannot print.
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{format_number(seconds * scale)} {unit}"


def format_rate(bytes_per_second: float) -> str:
    scale, unit = (1e9, "GB/s") if bytes_per_second >= 1e9 else (1e6, "MB/s")
    return f"{format_number(bytes_per_second / scale)} {unit}"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned left, and the others right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["   ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
    return "\n".join(f"  {line}".rstrip() for line in lines)


def title_of(result: Result) -> str:
    return f"{result.name} {result.kind.replace('_', ' ')}"


def describe(results: Sequence[Result]) -> str:
    """One contender's results."""
    by_size: dict[str, list[str]] = {}
    round_trips = []
    for result in results:
        median, worst = format_time(result.median), format_time(result.percentile_99)
        if result.kind == "round_trip":
            contents = f"{result.tensors} tensors, {format_number(result.size / 1e6)} MB each way"
            round_trips.append(f"  {title_of(result)} ({contents}): {median}")
        elif result.kind == "latency":
            by_size.setdefault(result.name, ["-"] * 3)[:2] = median, worst
        else:
            by_size.setdefault(result.name, ["-"] * 3)[2] = format_rate(result.bytes_per_second)
    heading = ["size", "median latency", "99th percentile", "streaming"]
    table = format_table([heading, *([name, *cells] for name, cells in by_size.items())])
    return "\n".join([table, *round_trips])


def speedups(ours: Sequence[Result], theirs: Sequence[Result]) -> list[tuple[Result, float]]:
    """How many times faster each of ours is, where they ran the same workload."""
    costs = {title_of(result): result.cost for result in theirs}
    return [(it, costs[title_of(it)] / it.cost) for it in ours if title_of(it) in costs]


def describe_speedups(columns: Mapping[str, list[tuple[Result, float]]]) -> str:
    rows: dict[str, dict[str, str]] = {}
    for heading, column in columns.items():
        for result, ratio in column:
            rows.setdefault(title_of(result), {})[heading] = f"{format_number(ratio)}x"
    body = [[title, *(row.get(it, "-") for it in columns)] for title, row in rows.items()]
    return format_table([["", *columns], *body])
