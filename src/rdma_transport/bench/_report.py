"""Collects a run's results, and shows them as they come."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

import rdma_transport as rt
from rdma_transport.bench import _tables
from rdma_transport.bench._ours import LINKS
from rdma_transport.bench._results import Result
from rdma_transport.bench._workloads import Workload

EMULATION_NOTICE = (
    "The processor is emulated, so these timings show that it works, and are not performance "
    "figures."
)


class Report:
    """Its contenders are named for our links, and for other libraries."""

    def __init__(self, json_file: str | None) -> None:
        self._json_file = json_file
        self._emulated = False
        self._left_out: dict[str, str] = {}
        self.extra: dict[str, Any] = {}
        self.results: dict[str, list[Result]] = {}

    def say(self, text: str) -> None:
        print(text, file=sys.stderr if self._json_file == "-" else sys.stdout, flush=True)

    def begin(self, where: str, emulated: bool) -> None:
        self._emulated = emulated
        self.say(f"rdma_transport {rt.__version__}, {where}. Latency is half a round trip.")
        if emulated:
            self.say(EMULATION_NOTICE)

    def leave_out(self, contender: str, reason: str) -> None:
        self._left_out[contender] = " ".join(reason.split())
        self.say(f"\n{contender} is left out: {self._left_out[contender]}")

    @contextlib.contextmanager
    def section(
        self, contender: str, workloads: Sequence[Workload]
    ) -> Iterator[Callable[[Result | None], None]]:
        """Yields the function to call with the outcome of each workload."""
        results: list[Result] = []
        with tqdm(
            total=len(workloads), desc=contender, unit="test", leave=False, disable=None
        ) as bar:

            def add(result: Result | None) -> None:
                if result:
                    results.append(result)
                bar.update()

            yield add
        self.results[contender] = results
        self.say(f"\n{contender}\n{_tables.describe(results)}")
        done = {(result.kind, result.name) for result in results}
        if slow := dict.fromkeys(it.name for it in workloads if (it.kind, it.name) not in done):
            self.say(f"  Too slow a link to finish in good time: {', '.join(slow)}")

    def finish(self) -> None:
        comparisons = {
            (link, rival): _tables.speedups(self.results[link], self.results[rival])
            for rival in self.results
            for link in self.results
            if link in LINKS and rival not in LINKS
        }
        if comparisons:
            columns = {f"{link} vs {rival}": it for (link, rival), it in comparisons.items()}
            self.say("\nHow many times faster rdma_transport is (the others use TCP)")
            self.say(_tables.describe_speedups(columns))
        self.say("\nAll payloads that were checked arrived intact.")
        if self._json_file:
            text = json.dumps(self._as_json(comparisons), indent=2) + "\n"
            if self._json_file == "-":
                sys.stdout.write(text)
            else:
                Path(self._json_file).write_text(text)

    def _as_json(
        self, comparisons: dict[tuple[str, str], list[tuple[Result, float]]]
    ) -> dict[str, Any]:
        return {
            "version": rt.__version__,
            "emulated": self._emulated,
            "results": {name: [it.as_json() for it in run] for name, run in self.results.items()},
            "left_out": self._left_out,
            **self.extra,
            "speedups": [
                {"link": link, "over": rival, "workload": it.kind, "name": it.name, "times": ratio}
                for (link, rival), column in comparisons.items()
                for it, ratio in column
            ],
        }
