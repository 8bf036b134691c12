"""Draws a comparison: a panel for each workload and link, and a bar for each contender."""

import importlib
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.entries import LABELS
from harness.scores import Runs, format_figure
from rdma_transport.bench._results import Result

_LINK_TITLES = {"shm": "Shared memory", "tcp": "TCP, loopback", "veth": "TCP, veth pair"}
_OURS, _PEER = "#1f6feb", "#9aa4af"


def _draw_panel(axes: Any, bars: Mapping[str, Sequence[Result]], labels: list[str]) -> None:
    speeds = [[1 / result.cost for result in results] for results in bars.values()]
    fastest = max(map(max, speeds))
    for position, ((contender, results), repeats) in enumerate(
        zip(bars.items(), speeds, strict=True)
    ):
        axes.barh(
            position, statistics.median(repeats), color=_OURS if contender == "ours" else _PEER
        )
        axes.plot([min(repeats), max(repeats)], [position] * 2, color="black", linewidth=0.8)
        figure = format_figure(results).replace(" us", " µs")
        axes.text(max(repeats) + 0.04 * fastest, position, figure, va="center", fontsize=9)
    axes.set_xlim(0, 1.6 * fastest)
    axes.set_xticks([])
    axes.set_yticks(range(len(bars)), labels or [""] * len(bars))
    axes.tick_params(length=0)
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(
    runs: Runs, links: Mapping[str, Mapping[str, str]], rows: Sequence[str], note: str, path: Path
) -> None:
    """`links` has, for each link, the entry of each contender."""
    figure = importlib.import_module("matplotlib.figure").Figure(
        figsize=(1.6 + 2.4 * len(rows), 0.5 + 1.8 * len(links)), layout="constrained"
    )
    grid = figure.subplots(len(links), len(rows), squeeze=False)
    for panels, (link, entries) in zip(grid, links.items(), strict=True):
        panels[0].set_ylabel(_LINK_TITLES[link], fontweight="bold")
        # One that has no such link is shown with the link that it used.
        labels = [LABELS[it] if f"({link})" in name else name for it, name in entries.items()]
        for axes, row in zip(panels, rows, strict=True):
            bars = {contender: runs[name][row] for contender, name in entries.items()}
            _draw_panel(axes, bars, labels if axes is panels[0] else [])
            axes.set_title(row, fontsize=10, loc="left")
    figure.supxlabel(f"Longer is faster; lines span the repeats. {note}", fontsize=8)
    figure.savefig(path, dpi=130)
