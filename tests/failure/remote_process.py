"""An endpoint in another process, and things to ask of it."""

import rdma_transport as rt
from support import SLOWNESS, Remote, assert_same, eventually, pattern

SMALL = 100
LARGE = 300_000
# Short enough to wait for, and long enough that a busy machine is not taken for a frozen one.
PEER_TIMEOUT = 0.5 + 0.5 * SLOWNESS


def _serve(parent, cluster, rank, settings):
    patient = {"timeout": 20 * SLOWNESS, "peer_timeout": 30 * SLOWNESS}
    while True:
        me = rt.Endpoint(cluster, rank=rank, **{**patient, **settings})
        while order := parent.hear(300):
            function, arguments, keywords = order
            try:
                parent.say(function(me, *arguments, **keywords))
            except rt.TransportError as error:
                parent.say(error)


class Member(Remote):
    def __init__(self, cluster, rank, **settings):
        super().__init__(_serve, cluster, rank, settings)

    def order(self, function, *arguments, **keywords):
        """Has it call `function(endpoint, ...)`, and does not wait."""
        self.say((function, arguments, keywords))

    def reopen(self):
        """Has it make a new endpoint in place of one that it has closed."""
        self.say(None)

    def outcome(self, seconds=30):
        """What the oldest order returned. A TransportError is raised again here."""
        answer = self.hear(seconds)
        if isinstance(answer, rt.TransportError):
            raise answer
        return answer

    def ask(self, function, *arguments, **keywords):
        self.order(function, *arguments, **keywords)
        return self.outcome()


def give(me, key, dst, size=LARGE, seed=0, step=None):
    me.send(key, pattern(size, seed), dst, step=step)


def take(me, key, src, size=LARGE, seed=0, step=None):
    assert_same(me.recv(key, src, step=step), pattern(size, seed))


def await_link(me, rank):
    eventually(lambda: me.members[rank] in me.alive)


def await_loss(me, rank):
    eventually(lambda: me.members[rank] not in me.alive)


def converse(me, other, rank, size=LARGE):
    """A tensor each way between an endpoint here and the member of that rank."""
    other.order(give, "converse", me.rank, size, 1)
    take(me, "converse", rank, size, 1)
    other.outcome()
    other.order(take, "converse", me.rank, size, 2)
    give(me, "converse", rank, size, 2)
    other.outcome()
