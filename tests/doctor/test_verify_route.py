"""`--verify` believes a link's counters, and not its settings, about the cards that it used."""

import pytest

from rdma_transport.doctor._verify.children import Failure
from rdma_transport.doctor._verify.link import Link

PAYLOAD, HEARTBEATS = 1 << 20, 5000


class Counted(Link):
    def __init__(self, named, down="", **sent):
        settings = {"transport": "verbs", "verbs_device": named}
        self._job = {"settings": settings, "rails": len(named)}
        self._lanes = [{"device": it, "up": it != down, "bytes_sent": sent[it]} for it in sent]

    def stats(self):
        return {"transport": "verbs", "bytes_sent": PAYLOAD, "lanes": self._lanes}


def test_the_named_cards_pass_and_a_standby_does_not_count():
    assert Counted(["a:1", "b:1"], a=PAYLOAD / 2, b=PAYLOAD / 2).prove_route() == ["a", "b"]
    assert Counted(["a:1"], a=PAYLOAD, b=HEARTBEATS).prove_route() == ["a"]


@pytest.mark.parametrize(
    ("link", "complaint"),
    [
        (Counted(["b:1"], a=PAYLOAD), "went by a, and not by 1 of b"),
        (Counted(["a:1", "b:1"], a=PAYLOAD, b=HEARTBEATS), "went by a, and not by 2 of a, b"),
        (Counted(["a:1", "b:1"], down="b", a=PAYLOAD, b=PAYLOAD), "b went down"),
    ],
)
def test_another_card_an_idle_one_or_a_failover_is_no_pass(link, complaint):
    with pytest.raises(Failure, match=complaint):
        link.prove_route()
