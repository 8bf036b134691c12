"""Contenders take turns, so that a slow spell of the machine falls on them all."""

import contextlib
import math
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from tqdm import tqdm

from benchmarks.launch import Job, Turn
from rdma_transport.bench import BenchError

OURS = "rdma_transport"
LINKS = ("shm", "tcp")

# A figure for each turn, by contender and then by row. A contender's name ends with its link, as
# in "UCXX (shm)", unless it has no choice. Less is better: a stream's figure is seconds for a byte.
Runs = dict[str, dict[str, list[float]]]


@dataclass
class Contest:
    repeats: int
    seconds: float
    # Regular expressions that choose what runs.
    contenders: str = ""
    rows: str = ""
    runs: Runs = field(default_factory=dict)
    failed: list[str] = field(default_factory=list)

    def chosen(self, rows: Collection[str]) -> list[str]:
        return [row for row in rows if re.search(self.rows, row)]

    def run(self, entries: Mapping[str, tuple[Job, Collection[str]]]) -> None:
        """Starts each contender's job once, and measures its rows. One that fails is left out."""
        turns: dict[str, tuple[Turn, list[str]]] = {}
        with contextlib.ExitStack() as jobs:
            for name, (job, rows) in entries.items():
                if (chosen := self.chosen(rows)) and re.search(self.contenders, name):
                    # The first guards the job's end, and the second its start.
                    jobs.enter_context(self._alone_at_fault(name))
                    with self._alone_at_fault(name):
                        turns[name] = jobs.enter_context(job.start(self.seconds)), chosen
            self.take_turns(turns)

    def take_turns(self, turns: Mapping[str, tuple[Turn, Collection[str]]]) -> None:
        """The turns that are compared, those of one row, follow one another."""
        every_row = dict.fromkeys(row for _, rows in turns.values() for row in rows)
        order = [(row, name) for row in every_row for name in turns if row in turns[name][1]]
        for row, name in tqdm(order * self.repeats, unit="turn", leave=False, disable=None):
            if name not in self.failed:
                with self._alone_at_fault(name):
                    figure = turns[name][0](row)
                    self.runs.setdefault(name, {}).setdefault(row, []).append(figure)

    def require_same(self, row: str, tolerance: float) -> None:
        """For a row that is a checksum of what each contender has computed."""
        found = {name: rows[row][0] for name, rows in self.runs.items() if row in rows}
        if found and not math.isclose(min(found.values()), max(found.values()), rel_tol=tolerance):
            raise BenchError(f"the contenders differ in {row!r}: {found}")

    def fail(self, name: str, reason: str) -> None:
        print(f"{name} failed: {reason}", file=sys.stderr, flush=True)
        self.failed.append(name)
        self.runs.pop(name, None)

    @contextlib.contextmanager
    def _alone_at_fault(self, name: str) -> Iterator[None]:
        try:
            yield
        except (BenchError, OSError) as error:
            self.fail(name, str(error))
