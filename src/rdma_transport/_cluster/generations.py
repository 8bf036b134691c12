"""Passes tensors from an endpoint to the next one that its process opens at the same address.

Members that all close and open again do so at different times, and one that is quick may send to
another's old endpoint. So each says in its hello how many endpoints it has closed at its address.
An endpoint that closes without having received from a member that is ahead keeps what has arrived
from it, and that member keeps the rest for the next endpoint.
"""

import collections
import os

from rdma_transport import _core, _exit
from rdma_transport._cluster.address_table import Joined
from rdma_transport._errors import logger

_closed: collections.Counter[tuple[str, str]] = collections.Counter()
_kept: dict[tuple[str, str], _core.Engine] = {}


def _place(joined: Joined) -> tuple[str, str]:
    return joined.layout.identity, joined.layout.members.name


def current(joined: Joined) -> int:
    return _closed[_place(joined)]


def inherit(joined: Joined, engine: _core.Engine) -> None:
    if predecessor := _kept.get(_place(joined)):
        engine.inherit(predecessor)
        del _kept[_place(joined)]


def retire(joined: Joined, engine: _core.Engine) -> None:
    """For an engine that has closed."""
    # Members that check in meet anew each time.
    if joined.entry or not joined.listener:
        return
    _closed[_place(joined)] += 1
    if engine.subjects():
        _kept[_place(joined)] = engine
        _exit.register(_report_kept)


def _report_kept() -> None:
    for engine in _kept.values():
        subjects = engine.subjects()
        logger.warning(
            "%s was not opened again, so what it kept (%d) was never received, beginning with %s",
            *(engine.members.name, len(subjects)),
            engine.diagnosis.name(subjects[0]._replace(op="tensor")),
        )


def _forget() -> None:
    _closed.clear()
    _kept.clear()


os.register_at_fork(after_in_child=_forget)
