"""Turns the members' surveys into the paths to try, and the reasons for those that are not tried.

Hosts are taken in twos, so the work of each does not grow with the cluster.
"""

import collections
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict

from rdma_transport._cluster import pairing, rdma
from rdma_transport._cluster.cards import name_order
from rdma_transport._cluster.control import ControlMessage
from rdma_transport._settings import MOST_RAILS, Settings
from rdma_transport.doctor._verify.survey import Survey


class Job(TypedDict):
    """What one end of a path is to do, and what it must find."""

    path: int
    # The leader listens, and decides for both ends.
    leads: bool
    peer: int
    one_host: bool
    settings: dict[str, Any]
    # Empty for host memory.
    gpu_path: str
    # How many cards must carry the payload.
    rails: int


@dataclass
class Path:
    """One line of the report."""

    name: str
    hosts: list[str]
    status: str = "not run"
    detail: str = ""
    notes: list[str] = field(default_factory=list)
    bytes_per_second: float | None = None
    port_bytes_per_second: float | None = None
    emulated: bool = False


@dataclass(eq=False)
class Host:
    name: str
    members: dict[int, Survey]

    def facts(self, kind: str) -> dict[int, dict[str, Any]]:
        """By rank, for the members that have devices of that kind."""
        return {rank: it[kind]["facts"] for rank, it in self.members.items() if it[kind]["facts"]}

    def cards(self, kind: str) -> dict[str, dict[str, Any]]:
        found = {
            name: card for it in self.facts(kind).values() for name, card in it["cards"].items()
        }
        return {name: found[name] for name in sorted(found, key=name_order)}

    def gpus(self) -> list[dict[int, int]]:
        """For each GPU in PCI order, its number in each member that sees it."""
        found = collections.defaultdict[str, dict[int, int]](dict)
        for rank, facts in self.facts("GPU").items():
            for gpu in facts["devices"]:
                found[gpu["bus"]][rank] = gpu["ordinal"]
        return [found[bus] for bus in sorted(found)]


@dataclass
class Side:
    host: Host
    # The members that could run it, each with its settings.
    choices: Mapping[int, dict[str, Any]]


def hosts_of(surveys: Mapping[int, Survey]) -> list[Host]:
    hosts: dict[tuple[str, str], Host] = {}
    for rank, survey in sorted(surveys.items()):
        host = hosts.setdefault((survey["host"], survey["machine"]), Host(survey["host"], {}))
        host.members[rank] = survey
    return list(hosts.values())


def _in_twos(hosts: list[Host]) -> list[tuple[Host, Host]]:
    """One that is left over goes with the first, which is itself if it is alone."""
    return list(zip(hosts[::2], hosts[1::2] + hosts[:1], strict=False))


def _anyone(host: Host, kind: str = "") -> Side:
    return Side(host, {rank: {} for rank in (host.facts(kind) if kind else host.members)})


def _on_cards(host: Host, names: list[str], rails: int) -> Side:
    ranks = [rank for rank, it in host.facts("verbs").items() if it["cards"].keys() >= {*names}]
    return Side(host, {rank: {"verbs_device": names, "rails": rails} for rank in ranks})


def _on_gpu(host: Host, index: int, kind: str = "") -> Side:
    gpus, able = host.gpus(), _anyone(host, kind).choices
    numbers = gpus[index % len(gpus)].items()
    return Side(host, {rank: {"cuda_device": it} for rank, it in numbers if rank in able})


def _pair_cards(two: tuple[Host, Host], settings: Settings) -> list[list[tuple[str, str]]]:
    """As a link would pair them, in groups of one fabric and speed, the best first."""
    family = rdma.Verbs(settings)
    callers, answerers = (
        [
            pairing.Offer(
                index, family.read(ControlMessage(route)), name, round(card["gigabits"]), own=True
            )
            for name, card in host.cards("verbs").items()
            for index, route in enumerate(card["routes"])
        ]
        for host in two
    )
    groups = []
    while pairs := pairing.possible_pairs(callers, answerers, family.match):
        group = pairing.Plan(pairs, len(pairs)).expected
        groups.append([(it.caller.card, it.answerer.card) for it in group])
        callers = [it for it in callers if all(it.card != pair.caller.card for pair in group)]
        answerers = [it for it in answerers if all(it.card != pair.answerer.card for pair in group)]
    return groups


class Plan:
    """`jobs` has the two ends of each path that is to be tried, by its place in `paths`."""

    def __init__(self, hosts: list[Host], settings: Settings) -> None:
        self.paths: list[Path] = []
        self.jobs: dict[int, list[tuple[int, Job]]] = {}
        self.hosts: dict[int, list[Host]] = {}
        self._settings = settings
        self._load: collections.Counter[int] = collections.Counter()
        for host in hosts:
            self._add("shm", "shm", [_anyone(host)] * 2)
        for two in _in_twos(hosts):
            self._add("tcp", "tcp", map(_anyone, two))
        for two in _in_twos(self._having("verbs", hosts)):
            self._add_verbs(two)
        for two in _in_twos(self._having("ofi", hosts)):
            self._add_ofi(two)
        self._add_gpus(self._having("GPU", hosts))

    def _skip(self, name: str, hosts: Iterable[Host], why: str, status: str = "not run") -> None:
        self.paths.append(Path(name, [it.name for it in dict.fromkeys(hosts)], status, why))

    def _add(
        self, name: str, transport: str, sides: Iterable[Side], gpu_path: str = "", rails: int = 1
    ) -> None:
        sides = list(sides)
        hosts, number = [side.host for side in sides], len(self.paths)
        if not all(side.choices for side in sides):
            self._skip(name, hosts, "no one member sees all of its devices")
            return
        ranks = []
        for side in sides:
            ranks.append(min(side.choices, key=self._load.__getitem__))
            self._load[ranks[-1]] += 1
        common = {
            "transport": transport,
            "cuda_ipc": gpu_path == "ipc",
            "gpudirect": gpu_path == "gpudirect",
        }
        self.hosts[number], self.jobs[number] = hosts, []
        for end, (side, rank) in enumerate(zip(sides, ranks, strict=True)):
            job = Job(
                path=number,
                leads=not end,
                peer=ranks[1 - end],
                one_host=hosts[0] is hosts[1],
                settings=common | side.choices[rank],
                gpu_path=gpu_path,
                rails=rails,
            )
            self.jobs[number].append((rank, job))
        self.paths.append(Path(name, [it.name for it in dict.fromkeys(hosts)]))

    def _having(self, kind: str, hosts: list[Host]) -> list[Host]:
        """Lists the others. What the settings ask for must be there."""
        settings = self._settings
        asked = {
            "verbs": settings.verbs_device and not settings.verbs_device.excludes,
            "ofi": settings.ofi_provider != Settings.ofi_provider,
            "GPU": settings.cuda_ipc or settings.gpudirect,
        }[kind] or settings.transport == kind
        for host in hosts:
            outcomes = [member[kind] for member in host.members.values()]
            for status, text in dict.fromkeys((it["status"], it["text"]) for it in outcomes):
                if status != "ok":
                    excused = status == "absent" and not asked
                    self._skip(kind, [host], text, "not run" if excused else "failed")
        return [host for host in hosts if host.facts(kind)]

    def _add_verbs(self, two: tuple[Host, Host]) -> None:
        groups = _pair_cards(two, self._settings)
        pairs = sorted(itertools.chain(*groups), key=lambda pair: name_order(pair[0]))
        for pair in pairs:
            sides = [_on_cards(host, [card], 1) for host, card in zip(two, pair, strict=True)]
            self._add(f"verbs {' to '.join(dict.fromkeys(pair))}", "verbs", sides)
        for host, end in {two[0]: 0, two[1]: 1}.items():
            cards = host.cards("verbs")
            # The other host has no card for these, so they go by loopback.
            for card in (it for it in cards if all(it != pair[end] for pair in pairs)):
                self._add(f"verbs {card}", "verbs", [_on_cards(host, [card], 1)] * 2)
            left_out = [it["left_out"].items() for it in host.facts("verbs").values()]
            for card, why in dict(itertools.chain(*left_out)).items():
                if card not in cards:
                    self._skip(f"verbs {card}", [host], why)
        best = groups[0][:MOST_RAILS] if groups else []
        rails = min(len(best), self._rails("verbs", two))
        if rails > 1:
            sides = [_on_cards(two[end], [it[end] for it in best], rails) for end in (0, 1)]
            self._add(f"verbs, {rails} cards together", "verbs", sides, rails=rails)
        else:
            why = "rails or 'ulimit -l' allows one" if best[1:] else "there are no two of a kind"
            self._skip("verbs, cards together", two, why)

    def _rails(self, kind: str, two: tuple[Host, Host]) -> int:
        return int(min(it["rails"] for host in two for it in host.facts(kind).values()))

    def _add_ofi(self, two: tuple[Host, Host]) -> None:
        rails = max(self._rails("ofi", two), 1)
        name = f"ofi, {rails} cards together" if rails > 1 else "ofi"
        self._add(name, "ofi", [_anyone(host, "ofi") for host in two], rails=rails)
        if any(len(host.cards("ofi")) > rails for host in two):
            self._skip(
                "ofi, the other cards", two, f"a link takes {rails}, and chooses them itself"
            )

    def _add_gpus(self, hosts: list[Host]) -> None:
        """Staging is tried on each transport, and the direct paths on each GPU."""
        for host in hosts:
            self._add("GPU 0 staged, shm", "shm", [_on_gpu(host, 0)] * 2, "staged")
            for index in range(len(host.gpus())):
                sides = [_on_gpu(host, index), _on_gpu(host, index + 1)]
                name = f"GPU {index} to {(index + 1) % len(host.gpus())}, CUDA IPC"
                self._add(name, "shm", sides, "ipc")
            if not host.facts("verbs"):
                self._skip("GPUDirect", [host], "it needs verbs")
        for transport, kind in (("tcp", ""), ("verbs", "verbs"), ("ofi", "ofi")):
            for two in _in_twos([host for host in hosts if _anyone(host, kind).choices]):
                sides = [_on_gpu(host, 0, kind) for host in two]
                self._add(f"GPU 0 staged, {transport}", transport, sides, "staged")
                for index in range(max(len(it.gpus()) for it in two) if kind == "verbs" else 0):
                    sides = [_on_gpu(host, index, kind) for host in two]
                    self._add(f"GPU {index}, GPUDirect", transport, sides, "gpudirect")

    def turns(self, numbers: Iterable[int]) -> list[list[int]]:
        """Those paths, in groups that share no host."""
        turns: list[tuple[list[int], set[Host]]] = []
        for number in numbers:
            free = [turn for turn in turns if turn[1].isdisjoint(self.hosts[number])]
            if not free:
                turns.append(([], set()))
            paths, hosts = free[0] if free else turns[-1]
            paths.append(number)
            hosts.update(self.hosts[number])
        return [paths for paths, _ in turns]
