"""Which of several cards this process would use, and why."""

from collections.abc import Mapping, Sequence

from rdma_transport._cluster import cards
from rdma_transport._cluster.family import LocalPort
from rdma_transport._cluster.topology import Location
from rdma_transport._settings import MOST_RAILS, Settings
from rdma_transport.doctor._finding import Finding


def _nodes(location: Location) -> str:
    return ", ".join(map(str, sorted(location.numa_nodes)))


def _process(chooser: cards.Chooser) -> str:
    rank, size = chooser.local
    who = f"as rank {rank} of {size} on this host" if size > 1 else "as this host's only process"
    if chooser.gpu:
        return f"{who}, with the GPU at {chooser.gpu}:"
    nodes = _nodes(chooser.location)
    return f"{who}, on the CPUs of NUMA node {nodes}:" if nodes else f"{who}:"


def _place(card: Location, process: Location) -> str:
    # The first is the PCI root.
    if card.shared_bridges(process) > 1:
        return "on the GPU's PCIe switch"
    if card.shared_bridges(process):
        return "on the GPU's PCIe root"
    return f"on NUMA node {_nodes(card)}" if card.numa_nodes else "at no known place"


def _verdict(choice: cards.Choice, index: int, best: cards.Card, settings: Settings) -> str:
    if choice.group:
        if choice.card.rate < best.rate:
            return "spare, since it is slower"
        return f"spare, since a link uses one fabric and {best.fabric} leads"
    if not choice.own:
        nearer = "further from the GPU or " if settings.gpudirect else ""
        return f"spare, since it is {nearer}in another rank's share"
    rails = settings.rails or MOST_RAILS
    return "chosen" if index < rails else f"chosen, but a link uses at most {rails}"


def check(
    chooser: cards.Chooser,
    active: Sequence[LocalPort],
    allowed: Sequence[LocalPort],
    settings: Settings,
    down: Mapping[str, str],
) -> list[Finding]:
    """`down` has the problem of each card that is not active. One card alone gives no finding."""
    names = dict.fromkeys([*map(cards.name_of, active), *down])
    if len(names) < 2:
        return []
    choices = chooser.choose(allowed)
    lines, verdicts = [_process(chooser)], {}
    for index, choice in enumerate(choices):
        card = choice.card
        verdicts[card.name] = _verdict(choice, index, choices[0].card, settings)
        rate = f"{card.rate / 1000:g} Gb/s" if card.rate else "unknown rate"
        place = _place(card.location, chooser.location)
        lines.append(f"{card.name} ({card.fabric}, {rate}, {place}): {verdicts[card.name]}")
    for name in names:
        if name not in verdicts:
            verdicts[name] = (
                f"left out, since {down[name]}" if name in down else "left out by the settings"
            )
            lines.append(f"{name}: {verdicts[name]}")
    facts = {"local_rank": chooser.local.rank, "local_size": chooser.local.size, "cards": verdicts}
    return [Finding("cards", "ok", "\n".join(lines), facts=facts)]
