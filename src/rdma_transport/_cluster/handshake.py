"""Two processes make sure of each other: version, key, cluster and names."""

import hmac
import math
import os
import secrets
from dataclasses import dataclass

from rdma_transport import _core
from rdma_transport._cluster.control import MAX_MESSAGE, BootstrapSocket, ControlMessage, Garbled
from rdma_transport._cluster.keys import ADVICE, Keys
from rdma_transport._settings import TRANSPORTS, Settings

_LONGEST_TIMEOUT = 1e9
_MOST_KEYS = 4
_CPU_MASK_BYTES = 128


class Refusal(Exception):
    """One side will not have the other.

    `cause` is "busy" (try again), "stranger" (that address is someone else's), "secret" or
    "config". For a guest it may also be "closing" or "gone".
    """

    def __init__(self, cause: str, reason: str) -> None:
        super().__init__(reason)
        self.cause = cause


def _require(message: ControlMessage, *kinds: str) -> ControlMessage:
    if message.get("type") not in kinds:
        raise Garbled(f"it did not send {kinds[0]!r} when that was due")
    return message


def _version_problem(caller: int, answerer: int) -> str:
    if caller == answerer:
        return ""
    return (
        f"the caller speaks protocol version {caller} and the answerer version {answerer}; "
        "install one release of rdma_transport on both"
    )


async def expect(sock: BootstrapSocket, *kinds: str, limit: int = MAX_MESSAGE) -> ControlMessage:
    message = await sock.receive(limit)
    if message.get("type") == "refuse":
        raise Refusal(message.text("cause"), message.text("reason"))
    return _require(message, *kinds)


async def refuse(sock: BootstrapSocket, cause: str, reason: str) -> Refusal:
    """Tells the caller, and returns the error to raise."""
    await sock.send("refuse", cause=cause, reason=reason)
    return Refusal(cause, reason)


def _proof(key: bytes, role: bytes, first: bytes, second: bytes) -> bytes:
    # Both hellos are covered whole, and the role stops a proof from being played back.
    return hmac.digest(key, b"\0".join([role, first, second]), "sha256")


@dataclass(frozen=True)
class Handshake:
    """The first control messages of every call, whatever it is for."""

    keys: Keys
    # What to say if the keys differ, where their sources would tell nothing.
    complaint: str = ""

    async def _say_hello(self, sock: BootstrapSocket, fields: dict[str, object]) -> bytes:
        return await sock.send(
            "hello",
            version=_core.PROTOCOL_VERSION,
            nonce=secrets.token_hex(16),
            secret=bool(self.keys.values),
            key_source=self.keys.source,
            **fields,
        )

    def _is_one_sided(self, theirs: ControlMessage) -> bool:
        return theirs.field("secret", bool) != bool(self.keys.values)

    def _mismatch(self, theirs: ControlMessage, *, calling: bool) -> str:
        if self.complaint:
            return self.complaint
        other = theirs.text("key_source")[:300] if "key_source" in theirs else "an unnamed source"
        caller, answerer = (self.keys.source, other) if calling else (other, self.keys.source)
        sources = f"the caller uses {caller}, and the answerer {answerer}"
        if self._is_one_sided(theirs):
            return f"only one side has a secret: {sources}; leave auth on, and {ADVICE}"
        return f"the two sides have different secrets: {sources}; {ADVICE}"

    def _proven_key(self, proofs: list[bytes], *covered: bytes) -> bytes | None:
        for key in self.keys.values:
            if any(hmac.compare_digest(proof, _proof(key, *covered)) for proof in proofs):
                return key
        return None

    async def call(self, sock: BootstrapSocket, **fields: object) -> ControlMessage:
        mine = await self._say_hello(sock, fields)
        theirs = await expect(sock, "hello")
        if problem := _version_problem(_core.PROTOCOL_VERSION, theirs.count("version")):
            raise Refusal("config", problem)
        if self._is_one_sided(theirs):
            raise Refusal("secret", self._mismatch(theirs, calling=True))
        if self.keys.values:
            first, *others = (
                {"proof": _proof(key, b"caller", mine, theirs.raw).hex()}
                for key in self.keys.values
            )
            await sock.send("proof", **first, others=others)
            proof = (await expect(sock, "proof")).hex("proof", 32)
            if not self._proven_key([proof], b"answerer", mine, theirs.raw):
                raise Refusal("secret", "it failed to prove the secret")
        return theirs

    @staticmethod
    async def hear(sock: BootstrapSocket) -> ControlMessage:
        theirs = _require(await sock.receive(), "hello")
        if problem := _version_problem(theirs.count("version"), _core.PROTOCOL_VERSION):
            raise await refuse(sock, "config", problem)
        return theirs

    async def answer(self, sock: BootstrapSocket, theirs: ControlMessage, **fields: object) -> None:
        if self._is_one_sided(theirs):
            raise await refuse(sock, "secret", self._mismatch(theirs, calling=False))
        mine = await self._say_hello(sock, fields)
        if not self.keys.values:
            return
        message = _require(await sock.receive(), "proof")
        offered = [message, *(message.messages("others") if "others" in message else [])][
            :_MOST_KEYS
        ]
        proofs = [it.hex("proof", 32) for it in offered]
        key = self._proven_key(proofs, b"caller", theirs.raw, mine)
        if key is None:
            raise await refuse(sock, "secret", self._mismatch(theirs, calling=False))
        await sock.send("proof", proof=_proof(key, b"answerer", theirs.raw, mine).hex())


@dataclass(frozen=True)
class Introduction:
    """What a member says of itself in its hello."""

    name: str
    incarnation: str
    transports: tuple[str, ...]
    peer_timeout: float
    # How many endpoints its process has closed at this address.
    generation: int = 0
    # A bit for each CPU on which it may run. All are clear if it has not said.
    cpus: bytes = bytes(_CPU_MASK_BYTES)

    @classmethod
    def new(cls, name: str, settings: Settings) -> "Introduction":
        """This process's own, with a fresh incarnation."""
        transports = TRANSPORTS if settings.transport == "auto" else (settings.transport,)
        mask = sum(1 << cpu for cpu in os.sched_getaffinity(0) if cpu < 8 * _CPU_MASK_BYTES)
        cpus = mask.to_bytes(_CPU_MASK_BYTES, "little")
        return cls(name, secrets.token_hex(16), transports, settings.peer_timeout, cpus=cpus)

    def fields(self) -> dict[str, object]:
        return {
            "name": self.name,
            "incarnation": self.incarnation,
            "transports": self.transports,
            "peer_timeout": min(self.peer_timeout, _LONGEST_TIMEOUT),
            "generation": self.generation,
            "cpus": self.cpus.hex(),
        }

    @classmethod
    def read(cls, hello: ControlMessage) -> "Introduction":
        peer_timeout = hello.field("peer_timeout", float)
        if not (math.isfinite(peer_timeout) and peer_timeout > 0):
            raise Garbled("its 'peer_timeout' is out of range")
        return cls(
            hello.text("name"),
            hello.hex("incarnation", 16).hex(),
            tuple(kind for kind in hello.field("transports", list) if type(kind) is str),
            # A peer must not be able to make us spin on heartbeats.
            min(max(peer_timeout, 0.01), _LONGEST_TIMEOUT),
            hello.count("generation", 2**31) if "generation" in hello else 0,
            hello.hex("cpus", _CPU_MASK_BYTES) if "cpus" in hello else cls.cpus,
        )
