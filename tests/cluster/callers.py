"""Speaks the handshake and check-in by hand, from their documents."""

import contextlib
import hashlib
import hmac
import json
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

from support import SLOWNESS, eventually

ENTRY = {"stack": "elsewhere", "hosts": ["127.0.0.1"]}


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
