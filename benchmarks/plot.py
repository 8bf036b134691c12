"""Draws the README's plot: a panel for each workload and link, and a bar for each contender."""

from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import machine, tables
from benchmarks.pairs import LATENCY, RESNET, SMALL, STREAM
from benchmarks.peers import mpi
from benchmarks.turns import OURS, Runs

_ROWS = (LATENCY, STREAM, RESNET, SMALL)
_LINKS = {"shm": "Shared memory", "tcp": "TCP, loopback"}
# A bar shows the best of these contenders.
_BARS = {
    OURS: [OURS],
    "Open MPI": mpi.NAMES,
    "UCXX": ["UCXX"],
    "Gloo (TCP)": ["Gloo"],
    "gRPC (TCP)": ["gRPC"],
}


def _draw_panel(axes: Any, runs: Runs, link: str, row: str) -> None:
    for position, (label, contenders) in enumerate(_BARS.items()):
        if turns := tables.best_of(runs, contenders, link, row):
            speeds = [1 / it for it in turns]
            axes.barh(position, median(speeds), color="#1f6feb" if label == OURS else "#9aa4af")
            axes.plot([min(speeds), max(speeds)], [position] * 2, color="black", linewidth=0.8)
            axes.text(max(speeds), position, f"  {tables.figure(row, turns)}", va="center", size=9)
    axes.set_xlim(0, 1.5 * axes.get_xlim()[1])
    axes.set_xticks([])
    axes.set_yticks(range(len(_BARS)), _BARS)
    axes.set_ylim(len(_BARS) - 0.4, -0.6)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.set_title(row, fontsize=10, loc="left")


def draw(runs: Runs, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11.2, 4.1), layout="constrained")
    grid = figure.subplots(len(_LINKS), len(_ROWS), sharey=True)
    for panels, (link, title) in zip(grid, _LINKS.items(), strict=True):
        panels[0].set_ylabel(title, fontweight="bold")
        for axes, row in zip(panels, _ROWS, strict=True):
            _draw_panel(axes, runs, link, row)
    note = f"Longer is faster; lines span the turns. Two processes on {machine.processor()}."
    figure.supxlabel(note, fontsize=8)
    figure.savefig(path, dpi=130)
