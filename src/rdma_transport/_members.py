"""Who is in a cluster, and the ways of naming them."""

import difflib
import operator
import re
from collections.abc import Sequence
from typing import Any

from rdma_transport._errors import ConfigError, hide_tokens, show
from rdma_transport._guest_names import GuestNames

JOB = r"[A-Za-z][A-Za-z0-9_.-]*"
_SHORT = re.compile(rf"({JOB}):(\d{{1,9}})", re.ASCII)
_DEVICE = re.compile(
    rf"/job:({JOB})(?:/replica:0)?/task:(\d{{1,9}})(?:/(?:device:)?\w+:(?:\d+|\*))?", re.ASCII
)


def list_names(names: Sequence[str], most: int = 8) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def _canonical(text: str) -> str | None:
    parts = _SHORT.fullmatch(text.strip()) or _DEVICE.fullmatch(text.strip())
    return f"{parts[1]}:{int(parts[2])}" if parts else None


def own_name(name: object) -> str:
    """For an endpoint that is alone, and so may call itself anything."""
    if canonical := isinstance(name, str) and _canonical(name):
        return canonical
    raise ConfigError(f'name must be a job and a number, such as "worker:0", not {show(name)}')


class Members:
    """Names in rank order, and which of them this endpoint is."""

    def __init__(self, names: Sequence[str], me: object) -> None:
        self.names = tuple(names)
        self._ranks = {name: rank for rank, name in enumerate(self.names)}
        self.guests = GuestNames()
        self.rank = self.rank_of(me)
        self.name = self.names[self.rank]

    def name_of(self, rank: int) -> str:
        """Of a member or a guest."""
        if rank < len(self.names):
            return self.names[rank]
        return self.guests.by_rank.get(rank, "a former guest")

    def identify(self, peer: Any) -> str:
        """The one name of a member or a guest, however it was written."""
        guest = self.guests.find(peer) if isinstance(peer, str) else None
        return guest.name if guest else self.names[self.rank_of(peer)]

    def others(self) -> list[int]:
        return [rank for rank in range(len(self.names)) if rank != self.rank]

    def rank_of(self, peer: Any) -> int:
        if isinstance(peer, str):
            return self._rank_of_name(peer)
        try:
            rank = -1 if isinstance(peer, bool) else operator.index(peer)
        except TypeError:
            rank = -1
        if not 0 <= rank < len(self.names):
            raise ConfigError(
                f"a member is a name or a rank from 0 to {len(self.names) - 1}, not {show(peer)}"
                + self._hint_if_alone()
            )
        return rank

    def _hint_if_alone(self) -> str:
        if len(self.names) > 1 or self.guests.by_name:
            return ""
        return (
            "; this endpoint is alone, as it is when no launcher is found, such as torchrun, "
            "mpirun or srun"
        )

    def _rank_of_name(self, text: str) -> int:
        rank = self._ranks.get(_canonical(text) or "")
        if rank is None:
            text = hide_tokens(text)
            known = [*self.names[:1000], *list(self.guests.by_name)[:1000]]
            close = difflib.get_close_matches(text[:200], known, n=1)
            advice = f" Did you mean {close[0]}?" if close else ""
            if "://" in text:
                advice = " Give an address to connect(), which returns the peer's name."
            raise ConfigError(
                f"{text!r:.200} is not a member; they are {list_names(self.names)}"
                f"{self._hint_if_alone()}.{advice}",
                peer=text,
            )
        return rank
