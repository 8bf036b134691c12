"""An engine whose peers are all guests, for processes that agree on no list of members."""

import contextlib
import secrets
import socket
import time

from rdma_transport import _core
from rdma_transport._cluster import keys
from rdma_transport._cluster.address_table import Joined
from rdma_transport._cluster.connection_manager import ConnectionManager
from rdma_transport._cluster.guests import GuestRanks
from rdma_transport._cluster.layout import Layout
from rdma_transport._members import Members
from rdma_transport._settings import Settings
from rdma_transport._tracing import Tracer


class Standalone:
    """`known` gives its name, and the rank that tells its trace from the others'."""

    def __init__(self, known: Members, listener: socket.socket, settings: Settings) -> None:
        # Its cluster has no other member, and an identity that no caller or probe can quote.
        layout = Layout(Members([known.name], 0), [[]], secrets.token_hex(16))
        joined = Joined(layout, listener, keys=keys.choose(settings))
        self.members = known
        self.engine = _core.Engine(self.members, settings)
        self.guests = GuestRanks(self.engine)
        with contextlib.ExitStack() as undo:
            undo.callback(self.engine.close)
            self._tracer = Tracer(self.engine, self.members, settings.trace)
            undo.callback(self._tracer.stop)
            self.connections = ConnectionManager(self.engine, joined, settings, self.guests)
            undo.pop_all()
        self._closed = False

    def close(self, timeout: float) -> None:
        """Says goodbye, and waits so long for what was sent to be delivered."""
        if self.engine.inert or self._closed:
            return
        self._closed = True
        self.engine.leave()
        deadline = time.monotonic() + timeout
        try:
            while time.monotonic() < deadline and not self.engine.drain(0.1):
                pass
        finally:
            self.connections.stop()
            self.engine.close()
            self._tracer.stop()
