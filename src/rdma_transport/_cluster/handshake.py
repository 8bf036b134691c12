"""Two processes make sure of each other: version, secret, cluster and names."""

import hmac
import math
import secrets
from dataclasses import dataclass

from rdma_transport import _core
from rdma_transport._cluster.line import MAX_NOTE, Garbled, Line, Note
from rdma_transport._settings import TRANSPORTS, Settings

_LONGEST_TIMEOUT = 1e9
_ADVICE = "set RDMA_TRANSPORT_SECRET to the same value on every member"
_ONE_SIDED = f"only one side has a secret; {_ADVICE}"
_DIFFERENT = f"the two sides have different secrets; {_ADVICE}"


class Refusal(Exception):
    """One side will not have the other.

    `cause` is "busy" (try again), "stranger" (that address is someone else's), "secret" or
    "config".
    """

    def __init__(self, cause: str, reason: str) -> None:
        super().__init__(reason)
        self.cause = cause


def _require(note: Note, *kinds: str) -> Note:
    if note.get("type") not in kinds:
        raise Garbled(f"it did not send {kinds[0]!r} when that was due")
    return note


def _version_problem(caller: int, answerer: int) -> str:
    if caller == answerer:
        return ""
    return (
        f"the caller speaks protocol version {caller} and the answerer version {answerer}; "
        "install one release of rdma_transport on both"
    )


async def expect(line: Line, *kinds: str, limit: int = MAX_NOTE) -> Note:
    note = await line.receive(limit)
    if note.get("type") == "refuse":
        raise Refusal(note.text("cause"), note.text("reason"))
    return _require(note, *kinds)


async def refuse(line: Line, cause: str, reason: str) -> Refusal:
    """Tells the caller, and returns the error to raise."""
    await line.send("refuse", cause=cause, reason=reason)
    return Refusal(cause, reason)


@dataclass(frozen=True)
class Greeter:
    """The first notes of every call, whatever it is for."""

    secret: bytes | None

    async def _say_hello(self, line: Line, fields: dict[str, object]) -> bytes:
        return await line.send(
            "hello",
            version=_core.PROTOCOL_VERSION,
            nonce=secrets.token_hex(16),
            secret=self.secret is not None,
            **fields,
        )

    def _proof(self, role: bytes, first: bytes, second: bytes) -> bytes:
        # Both hellos are covered whole, and the role stops a proof from being played back.
        return hmac.digest(self.secret or b"", b"\0".join([role, first, second]), "sha256")

    async def call(self, line: Line, **fields: object) -> Note:
        mine = await self._say_hello(line, fields)
        theirs = await expect(line, "hello")
        if problem := _version_problem(_core.PROTOCOL_VERSION, theirs.count("version")):
            raise Refusal("config", problem)
        if theirs.field("secret", bool) != (self.secret is not None):
            raise Refusal("secret", _ONE_SIDED)
        if self.secret is not None:
            await line.send("proof", proof=self._proof(b"caller", mine, theirs.raw).hex())
            proof = (await expect(line, "proof")).hex("proof", 32)
            if not hmac.compare_digest(proof, self._proof(b"answerer", mine, theirs.raw)):
                raise Refusal("secret", "it failed to prove the secret")
        return theirs

    async def hear(self, line: Line) -> Note:
        theirs = _require(await line.receive(), "hello")
        if problem := _version_problem(theirs.count("version"), _core.PROTOCOL_VERSION):
            raise await refuse(line, "config", problem)
        return theirs

    async def answer(self, line: Line, theirs: Note, **fields: object) -> None:
        if theirs.field("secret", bool) != (self.secret is not None):
            raise await refuse(line, "secret", _ONE_SIDED)
        mine = await self._say_hello(line, fields)
        if self.secret is None:
            return
        proof = _require(await line.receive(), "proof").hex("proof", 32)
        if not hmac.compare_digest(proof, self._proof(b"caller", theirs.raw, mine)):
            raise await refuse(line, "secret", _DIFFERENT)
        await line.send("proof", proof=self._proof(b"answerer", theirs.raw, mine).hex())


@dataclass(frozen=True)
class Introduction:
    """What a member says of itself in its hello."""

    name: str
    incarnation: str
    transports: tuple[str, ...]
    peer_timeout: float

    @classmethod
    def new(cls, name: str, settings: Settings) -> "Introduction":
        """This process's own, with a fresh incarnation."""
        transports = TRANSPORTS if settings.transport == "auto" else (settings.transport,)
        return cls(name, secrets.token_hex(16), transports, settings.peer_timeout)

    def fields(self) -> dict[str, object]:
        return {
            "name": self.name,
            "incarnation": self.incarnation,
            "transports": self.transports,
            "peer_timeout": min(self.peer_timeout, _LONGEST_TIMEOUT),
        }

    @classmethod
    def read(cls, hello: Note) -> "Introduction":
        peer_timeout = hello.field("peer_timeout", float)
        if not (math.isfinite(peer_timeout) and peer_timeout > 0):
            raise Garbled("its 'peer_timeout' is out of range")
        return cls(
            hello.text("name"),
            hello.hex("incarnation", 16).hex(),
            tuple(kind for kind in hello.field("transports", list) if type(kind) is str),
            # A peer must not be able to make us spin on heartbeats.
            min(max(peer_timeout, 0.01), _LONGEST_TIMEOUT),
        )
