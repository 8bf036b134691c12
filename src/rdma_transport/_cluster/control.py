"""Control messages, and the bootstrap socket that carries them until there is a link."""

import asyncio
import json
import socket
import struct
import weakref
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Self, TypeVar

from rdma_transport._addresses import Address, Target, as_ip, resolve

MAGIC = b"RDMT"
MAX_MESSAGE = 64 << 10

_HEAD = struct.Struct("<4sI")
_Kind = TypeVar("_Kind")
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def track(connection: socket.socket) -> socket.socket:
    """Makes it non-blocking, and has a forked child close its copy."""
    connection.setblocking(False)
    _sockets.add(connection)
    return connection


def close_tracked() -> None:
    for connection in list(_sockets):
        connection.close()


class Garbled(ConnectionError):
    """What came is not this protocol."""


class ControlMessage(dict[str, Any]):
    """One JSON object from the other side. Nothing in it is trusted."""

    raw = b""

    def field(self, name: str, kind: type[_Kind]) -> _Kind:
        value = self.get(name)
        if kind is float and type(value) is int and abs(value) < 2**64:
            value = float(value)
        if type(value) is not kind:
            raise Garbled(f"its {name!r} is missing or malformed")
        return value

    def count(self, name: str, limit: int = 2**64) -> int:
        value = self.field(name, int)
        if not 0 <= value < limit:
            raise Garbled(f"its {name!r} is out of range")
        return value

    def text(self, name: str) -> str:
        """For messages: short, and with nothing that would upset a terminal or a log."""
        shown = self.field(name, str)[:1000]
        return "".join(letter if letter.isprintable() else "?" for letter in shown)

    def opaque(self, name: str) -> bytes:
        """Bytes in hexadecimal, however many."""
        try:
            return bytes.fromhex(self.field(name, str))
        except ValueError:
            raise Garbled(f"its {name!r} is not in hexadecimal") from None

    def hex(self, name: str, length: int) -> bytes:
        try:
            value = bytes.fromhex(self.field(name, str))
        except ValueError:
            value = b""
        if len(value) != length:
            raise Garbled(f"its {name!r} is not {length} bytes in hexadecimal")
        return value

    def messages(self, name: str) -> list["ControlMessage"]:
        items = self.field(name, list)
        if not all(type(item) is dict for item in items):
            raise Garbled(f"its {name!r} is malformed")
        return [ControlMessage(item) for item in items]


def encode(kind: str, **fields: object) -> bytes:
    """A control message as it travels, with its head."""
    raw = json.dumps({"type": kind, **fields}).encode()
    return _HEAD.pack(MAGIC, len(raw)) + raw


def decode(raw: bytes) -> ControlMessage:
    try:
        fields = json.loads(raw)
    except (ValueError, RecursionError):
        fields = None
    if type(fields) is not dict:
        raise Garbled("it sent something other than a JSON object")
    message = ControlMessage(fields)
    message.raw = raw
    return message


class BootstrapSocket:
    """A connection that sends and receives control messages."""

    here = there = Address("this host", 0)
    same_host = True
    # Whether the other side has shaken hands.
    trusted = False

    def __init__(self, connection: socket.socket) -> None:
        self.socket = track(connection)
        self._loop = asyncio.get_running_loop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.socket.close()

    def introduce(self) -> None:
        """Records who is at each end, while the connection is sure to be up."""
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.here = Address(*self.socket.getsockname()[:2])
        self.there = Address(*self.socket.getpeername()[:2])
        here, there = as_ip(self.here.host), as_ip(self.there.host)
        self.same_host = here == there or bool(there and there.is_loopback)

    async def send(self, kind: str, **fields: object) -> bytes:
        """Returns the JSON as it was sent."""
        encoded = encode(kind, **fields)
        await self.send_encoded(encoded)
        return encoded[_HEAD.size :]

    async def send_encoded(self, encoded: bytes) -> None:
        await self._loop.sock_sendall(self.socket, encoded)

    async def receive(self, limit: int = MAX_MESSAGE) -> ControlMessage:
        magic, length = _HEAD.unpack(await self._read(_HEAD.size))
        if magic != MAGIC or length > limit:
            raise Garbled("it does not speak this protocol")
        return decode(await self._read(length))

    # Never more than asked for: what follows the handshake belongs to the link.
    async def _read(self, length: int) -> bytes:
        received = bytearray()
        while len(received) < length:
            more = await self._loop.sock_recv(self.socket, min(length - len(received), MAX_MESSAGE))
            if not more:
                raise ConnectionError("it hung up during the handshake")
            received += more
        return bytes(received)


async def _connect(target: Target) -> BootstrapSocket:
    family, address = target
    sock = BootstrapSocket(socket.socket(family, socket.SOCK_STREAM))
    try:
        # Otherwise the port that this call happens to come from is closed to a listener.
        sock.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        await asyncio.get_running_loop().sock_connect(sock.socket, address)
        sock.introduce()
        # Calling a local port on which nobody listens yet can reach the caller itself.
        if sock.here == sock.there:
            raise ConnectionRefusedError
    except BaseException as error:
        sock.socket.close()
        if isinstance(error, OSError):
            refused = isinstance(error, ConnectionRefusedError)
            cause = "nothing listens there" if refused else error.strerror
            raise OSError(f"{Address(*address[:2])}: {cause}") from None
        raise
    return sock


async def _connect_after(delay: float, target: Target) -> BootstrapSocket:
    await asyncio.sleep(delay)
    return await _connect(target)


async def connect_to_each(
    addresses: Sequence[Address], failures: list[str]
) -> AsyncGenerator[BootstrapSocket, None]:
    """Calls them all, the earlier ones with a head start, and yields each that answers."""
    targets: list[Target] = []
    for address in addresses:
        try:
            targets += await resolve(address)
        except OSError as error:
            failures.append(str(error))
    calls = [
        asyncio.ensure_future(_connect_after(0.02 * place, target))
        for place, target in enumerate(sorted(targets) if len(addresses) == 1 else targets)
    ]
    try:
        for call in asyncio.as_completed(calls):
            try:
                sock = await call
            except OSError as error:
                failures.append(str(error))
            else:
                yield sock
    finally:
        for unused in calls:
            if not unused.cancel() and not unused.cancelled() and not unused.exception():
                unused.result().socket.close()
