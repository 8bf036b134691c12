"""The names of an endpoint's guests. A name is never used again, and a rank is."""

import itertools
import re
from dataclasses import dataclass

from rdma_transport._errors import ConfigError, PeerLostError

_NAME = re.compile(r"[A-Za-z][\w.-]*:\d{1,9}#\d{1,18}", re.ASCII)
# For the whole process, so that one endpoint's name for a guest means nobody else at another.
_serials = itertools.count(1)


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Guest:
    """Its rank in the engine's peer table goes to no other guest while this object lives."""

    name: str
    rank: int


def new_name(own_name: str) -> str:
    """What the guest calls itself, and a number, as in worker:0#3."""
    serial = next(_serials)
    name = f"{own_name}#{serial}"
    return name if len(name) <= 200 and _NAME.fullmatch(name) else f"guest:0#{serial}"


class GuestNames:
    def __init__(self) -> None:
        # Those that are linked, and those that have left and still have their ranks.
        self.by_name: dict[str, Guest] = {}
        self.by_rank: dict[int, str] = {}
        # A rank that is always lost, and stands for every guest that has given up its own.
        self.lost_rank: int | None = None
        self.listening = False
        # The guest that a lone endpoint means by no `dst`. Empty if there were several.
        self.default: str | None = None

    def find(self, text: str) -> Guest | None:
        """None if the text is not in the form of a guest's name."""
        name = text.strip()
        if not _NAME.fullmatch(name):
            return None
        if self.lost_rank is None:
            raise PeerLostError(
                f"{name} is not a guest here: this endpoint has had none", peer=name
            )
        return self.by_name.get(name) or Guest(name, self.lost_rank)

    def default_dst(self) -> Guest | None:
        """For an endpoint that is alone. None means itself."""
        if self.listening:
            raise ConfigError(
                "a send needs a dst on an endpoint that listens; Transfer.peer names a sender, "
                "and guests lists them all"
            )
        if self.default == "":
            raise ConfigError("a send needs a dst: this endpoint has connected to several others")
        return self.find(self.default) if self.default else None
