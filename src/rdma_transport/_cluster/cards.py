"""Ranks this host's cards, and takes this process's share of them. A card here is one port."""

import collections
import functools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rdma_transport._cluster import topology
from rdma_transport._cluster.family import LocalPort, Port
from rdma_transport._cluster.local_ranks import LocalRank
from rdma_transport._cluster.topology import Location
from rdma_transport._settings import Settings


def name_of(port: LocalPort) -> str:
    return f"{port.device}:{port.port}"


def name_order(name: str) -> str:
    """A sort key that puts mlx5_2 before mlx5_10."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(8), name)


def speed_classes(rates: Iterable[int]) -> dict[int, int]:
    """For each rate, the fastest of its class. Half of that, or less, begins the next class."""
    classes: dict[int, int] = {}
    fastest = 0
    for rate in sorted(set(rates), reverse=True):
        fastest = classes[rate] = fastest if 0 < fastest < 2 * rate else rate
    return classes


@dataclass(frozen=True)
class Card:
    name: str
    fabric: str
    rate: int
    location: Location


class Choice(NamedTuple):
    card: Card
    # Whether it is in this process's share of its group. The others are spares.
    own: bool
    # Cards of one fabric and one speed class form a group. The best group is 0.
    group: int


def _share_by_turns(cards: Sequence[Card], ranks: Sequence[Location], me: int) -> list[Card]:
    """Each rank takes its nearest card, and then they take turns at those that are left."""
    users: collections.Counter[Card] = collections.Counter()
    share = []
    turn = 0
    while free := [card for card in cards if turn < len(ranks) or not users[card]]:
        place = ranks[turn % len(ranks)]
        card = min(free, key=lambda it: (place.distance(it.location), users[it]))
        users[card] += 1
        if turn % len(ranks) == me:
            share.append(card)
        turn += 1
    return share


def _share_of_nearest(cards: Sequence[Card], place: Location, local: LocalRank) -> list[Card]:
    """For a process that does not know where the others are, and takes them to be evenly spread."""
    distances = sorted(place.distance(card.location) for card in cards)
    furthest = distances[max(len(cards) // local.size, 1) - 1]
    near = [card for card in cards if place.distance(card.location) <= furthest]
    domains = len(cards) // len(near)
    rivals = math.ceil(local.size / domains)
    # This differs among a domain's ranks whether they were placed in blocks or round-robin.
    index = (local.rank + local.rank // math.lcm(rivals, domains)) % rivals
    start = index * len(near) // rivals
    return near[start : max((index + 1) * len(near) // rivals, start + 1)]


class Chooser:
    """One endpoint's view of its host's cards."""

    def __init__(self, settings: Settings, local: LocalRank) -> None:
        self._settings = settings
        self.local = local
        # The ports whose last probe failed.
        self.failed: set[LocalPort] = set()

    @functools.cached_property
    def _gpus(self) -> list[str]:
        return topology.visible_gpus(self._settings)

    @property
    def gpu(self) -> str | None:
        """The PCI address of this process's GPU."""
        given = self._settings.cuda_device
        number = self.local.rank if given is None else given
        return self._gpus[number % len(self._gpus)] if self._gpus else None

    @functools.cached_property
    def location(self) -> Location:
        return topology.gpu_location(self.gpu) if self.gpu else topology.cpu_location()

    def _distance(self, card: Card) -> tuple[int, bool]:
        return self.location.distance(card.location)

    def _share(self, cards: Sequence[Card]) -> list[Card]:
        rank, size = self.local
        if len(self._gpus) >= size and self.gpu == self._gpus[rank]:
            places = [topology.gpu_location(bus) for bus in self._gpus[:size]]
            share = _share_by_turns(cards, places, rank)
        else:
            share = _share_of_nearest(cards, self.location, self.local)
        if self._settings.gpudirect and self.gpu:
            # A card reaches the memory of a distant GPU slowly, or not at all.
            nearest = min(map(self._distance, share))
            return [card for card in share if self._distance(card) == nearest]
        return share

    def _rank_group(self, cards: Sequence[Card], group: int) -> list[Choice]:
        in_order = sorted(cards, key=lambda card: (card.location.pci, name_order(card.name)))
        share = self._share(in_order)
        own = sorted((card for card in cards if card in share), key=self._distance)
        # The second port of a card adds less than another card, since the two share a PCIe link.
        slots = [card.location.slot or card.name for card in own]
        earlier = {card: slots[:index].count(slots[index]) for index, card in enumerate(own)}
        own.sort(key=earlier.__getitem__)
        # Each rank's spares start after its own card, so that they do not all take the same one.
        start = in_order.index(own[0])
        spares = [card for card in in_order[start:] + in_order[:start] if card not in share]
        spares.sort(key=self._distance)
        return [Choice(card, card in share, group) for card in own + spares]

    def choose(self, ports: Sequence[LocalPort]) -> list[Choice]:
        """The cards of those ports, best first. Among equals, the ports' order stays."""
        cards = [
            Card(
                name,
                port.fabric,
                topology.card_rate(port.device, port.port),
                topology.card_location(port.device),
            )
            for name, port in {name_of(port): port for port in ports}.items()
        ]
        classes = speed_classes(card.rate for card in cards)
        groups = collections.defaultdict(list)
        for card in cards:
            groups[classes[card.rate], card.fabric].append(card)
        best_first = sorted(groups, key=lambda key: (-key[0], -len(groups[key])))
        return [
            choice
            for group, key in enumerate(best_first)
            for choice in self._rank_group(groups[key], group)
        ]

    def rank_ports(self, ports: Sequence[Port]) -> list[tuple[Port, Choice]]:
        """Every card's best port before any card's second, so that a short list has each card."""
        ranked = [
            (index, port, choice)
            for choice in self.choose(ports)
            for index, port in enumerate(it for it in ports if name_of(it) == choice.card.name)
        ]
        return [(port, choice) for _, port, choice in sorted(ranked, key=lambda it: it[0])]
