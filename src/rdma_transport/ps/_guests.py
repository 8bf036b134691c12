"""Workers from outside the cluster: how one reaches the servers, and how they learn its names.

A guest knocks at the first server, whose coordinator answers with the others' addresses. Each
server has a name of its own for it, so it then introduces itself to each by its session.
"""

import rdma_transport as rt
from rdma_transport.ps import _messages


def reach_servers(endpoint: rt.Endpoint, first: str, session: int) -> list[str]:
    """For the worker. Returns its names for the servers."""
    scope = endpoint.scope(_messages.SCOPE)
    scope.send("knock", _messages.encode({"session": session}), first)
    answer = scope.irecv("addresses", first, step=session)
    try:
        rt.wait_all([answer])
    except rt.TransferTimeoutError:
        raise rt.TransferTimeoutError(
            f"no parameter server has answered at that address within {endpoint.timeout:g} s; "
            "give the address of the first ps.Server, which must listen and be serving"
        ) from None
    servers = [first, *map(endpoint.connect, _messages.decode(answer)["addresses"])]
    for server in servers:
        scope.send("introduction", b"", server, step=session)
    rt.wait_all(scope.irecv("welcome", server, step=session) for server in servers)
    return servers


class GuestNames:
    """For a server. Turns the coordinator's name for a worker into this server's."""

    def __init__(self, scope: rt.Scope) -> None:
        self._scope = scope
        self._introductions: dict[str, rt.Transfer] = {}

    def expect(self, worker: str, session: int) -> None:
        def welcome(introduction: rt.Transfer) -> None:
            if not introduction.exception():
                self._scope.isend("welcome", b"", introduction.peer, step=session)

        self.forget(worker)
        self._introductions[worker] = self._scope.irecv("introduction", step=session)
        self._introductions[worker].add_done_callback(welcome)

    def forget(self, worker: str) -> None:
        if introduction := self._introductions.pop(worker, None):
            introduction.cancel()

    def close(self) -> None:
        _messages.withdraw(self._introductions.values())

    def __getitem__(self, worker: str) -> str:
        """A guest makes no request before every server has welcomed it."""
        introduction = self._introductions.get(worker)
        return (introduction and introduction.peer) or worker
