"""Check-in at a root whose address every member knows."""

import collections
import contextlib
import errno
import functools
import os
import secrets
import socket

from rdma_transport._addresses import Address, is_loopback
from rdma_transport._cluster import keys
from rdma_transport._cluster.address_table import Entry, Joined
from rdma_transport._cluster.check_in import Client, Meeting, Root
from rdma_transport._cluster.control import track
from rdma_transport._cluster.deadline import Deadline
from rdma_transport._cluster.layout import digest
from rdma_transport._cluster.listening import listen, listen_on_any_port
from rdma_transport._errors import ConfigError
from rdma_transport._members import Members
from rdma_transport._settings import Settings

# A process's second endpoint must not be taken for its first one, restarted.
_rounds: collections.Counter[tuple[object, ...]] = collections.Counter()


def _is_local(root: Address | None) -> bool:
    # Any other name for this host may mean loopback here and the network elsewhere.
    return root is None or root.host == "localhost" or is_loopback(root.host)


def _unix_path(job: str) -> bytes:
    return f"\0rdma_transport.{digest([job, str(os.geteuid())])}".encode()


def _listen_as_root(meeting: Meeting, root: Address) -> socket.socket:
    who = f"{meeting.members.name}, the root (which RDMA_TRANSPORT_ROOT can move),"
    # Links may be meant for another network than the one on which members check in.
    everywhere = meeting.settings.interface is not None
    try:
        return listen(root, this_host_only=_is_local(root), who=who, everywhere=everywhere)
    except ConfigError as error:
        if getattr(error.__context__, "errno", None) != errno.EADDRINUSE:
            raise
    raise ConfigError(
        f"{who} cannot listen on {root}: the port is in use, so another job seems to use that "
        "address"
    )


def _join_as_root(
    meeting: Meeting, root: Address | None, deadline: Deadline, sockets: contextlib.ExitStack
) -> Joined:
    with contextlib.ExitStack() as during_check_in:
        if root:
            listener = check_ins = sockets.enter_context(_listen_as_root(meeting, root))
        else:
            listener = sockets.enter_context(
                listen_on_any_port(this_host_only=True, ports=meeting.settings.ports)
            )
            check_ins = during_check_in.enter_context(track(socket.socket(socket.AF_UNIX)))
            try:
                check_ins.bind(_unix_path(meeting.job))
            except OSError:
                raise ConfigError("another process is checking in as rank 0 of this job") from None
            check_ins.listen(socket.SOMAXCONN)
        mine = Entry.of(listener, meeting.settings, root)
        server = Root(meeting, mine, secrets.token_hex(16), deadline)
        table = deadline.run(functools.partial(server.run, check_ins))
    return Joined(table.layout(), listener, mine, table=table, keys=meeting.keys)


def _join_as_client(
    meeting: Meeting, root: Address | None, deadline: Deadline, sockets: contextlib.ExitStack
) -> Joined:
    listener = sockets.enter_context(
        listen_on_any_port(this_host_only=_is_local(root), ports=meeting.settings.ports)
    )
    mine = Entry.of(listener, meeting.settings, root)
    client = Client(meeting, mine, [root] if root else _unix_path(meeting.job), deadline)
    table, returning = deadline.run(client.run)
    layout = table.layout(None if meeting.settings.interface else root)
    return Joined(layout, listener, mine, returning=returning, keys=meeting.keys)


def check_in(members: Members, settings: Settings, job: str, root: Address | None) -> Joined:
    """`root` is None on one host, where a Unix socket named for the job serves."""
    place = (job, root, members.rank)
    meeting = Meeting(members, settings, f"{job}/{_rounds[place]}", keys.choose(settings))
    deadline = Deadline(members, settings, f"at {root or 'this host'}")
    with contextlib.ExitStack() as sockets:
        join = _join_as_client if members.rank else _join_as_root
        joined = join(meeting, root, deadline, sockets)
        sockets.pop_all()
    _rounds[place] += 1
    return joined
