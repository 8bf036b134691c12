"""Speaks the handshake and check-in by hand, from their documents."""

import contextlib
import hashlib
import hmac
import json
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

from support import SLOWNESS, eventually

ENTRY = {"stack": "elsewhere", "hosts": ["127.0.0.1"]}
# Of the keys of a process's first check-in through a store.
PREFIX = "rdma_transport//0/"


def digest(lines):
    return hashlib.sha256("".join(f"{line}\n" for line in lines).encode()).hexdigest()


def frame(body):
    return b"RDMT" + struct.pack("<I", len(body)) + body


def proof(secret, role, first, second):
    return hmac.digest(secret, b"\0".join([role, first, second]), "sha256").hex()


def member_hello(rank, **changes):
    return {
        "type": "hello",
        "version": 2,
        "nonce": "00" * 16,
        "secret": False,
        "key_source": "a test",
        "name": f"worker:{rank}",
        "incarnation": "11" * 16,
        "transports": ["shm", "verbs", "tcp"],
        "peer_timeout": 30,
        "generation": 0,
        "cpus": "00" * 128,
        **changes,
    }


def link_hello(cluster, rank, **changes):
    """From `rank` to worker:0, in a cluster on loopback."""
    addresses = [address.replace("127.0.0.1", "localhost") for address in cluster["worker"]]
    identity = digest(f"worker:{index} {address}" for index, address in enumerate(addresses))
    return {**member_hello(rank), "cluster": identity, "to": "worker:0", **changes}


def check_in_hello(rank, size, port, **changes):
    return {
        "type": "hello",
        "version": 2,
        "nonce": "00" * 16,
        "secret": False,
        "job": "/0",
        "names": digest(f"worker:{index}" for index in range(size)),
        "rank": rank,
        **ENTRY,
        "port": port,
        **changes,
    }


def port_of(address):
    return int(address.rpartition(":")[2])


class Talk(contextlib.AbstractContextManager):
    def __init__(self, connection):
        self.socket = connection
        connection.settimeout(20 * SLOWNESS)
        self._incoming = connection.makefile("rb")

    def __exit__(self, *exception):
        self._incoming.close()
        self.socket.close()

    def say(self, message):
        """Returns the JSON as it was sent."""
        body = json.dumps(message).encode()
        self.socket.sendall(frame(body))
        return body

    def hear(self):
        """None once the other side has hung up. The JSON stays in `heard`."""
        try:
            head = self._incoming.read(8)
        except ConnectionResetError:
            return None
        if not head:
            return None
        magic, length = struct.unpack("<4sI", head)
        assert magic == b"RDMT"
        self.heard = self._incoming.read(length)
        return json.loads(self.heard)

    def hear_the_rest(self):
        return list(iter(self.hear, None))

    def finish(self):
        """Hangs up, and waits until the other side has too."""
        with contextlib.suppress(ConnectionError):
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_WR)
            self._incoming.read()


def call(address):
    """Waits for the listener, which a test may only just have started."""

    def connect():
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port_of(address)))

    return Talk(eventually(connect))


class Plain:
    """`get` raises for an absent key. Two with one dict are as two processes' clients."""

    def __init__(self, values=None):
        self.values = {} if values is None else values

    def set(self, key, value):
        self.values[key] = value

    def get(self, key):
        return self.values[key]


class Blocking(Plain):
    def __init__(self):
        super().__init__()
        self._changed = threading.Condition()

    def set(self, key, value):
        with self._changed:
            self.values[key] = value
            self._changed.notify_all()

    def get(self, key):
        with self._changed:
            self._changed.wait_for(lambda: key in self.values, 30 * SLOWNESS)
            return self.values[key]


def await_record(store):
    return json.loads(eventually(lambda: store.values.get(f"{PREFIX}root"), 20))


def check_in_by_hand(record, rank, size, port):
    """At the root that a store's record describes. Returns once the root has admitted it."""
    job = digest([record["token"], "local" if record["local"] else "remote"])
    talk = call(f":{record['port']}")
    first = talk.say(check_in_hello(rank, size, port, job=job, secret=True))
    talk.hear()
    token = record["token"].encode()
    talk.say({"type": "proof", "proof": proof(token, b"caller", first, talk.heard)})
    assert [talk.hear()["type"] for _ in range(2)] == ["proof", "waiting"]
    return talk


def in_background(function, *arguments, **keywords):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments, **keywords)
    pool.shutdown(wait=False)
    return future


def assert_all_talk(members):
    for sender in members:
        for receiver in members:
            sender.send("all", sender.rank, receiver.rank)
            assert receiver.recv("all", sender.rank) == sender.rank
