"""The control messages by which members agree on what to do.

Workers make requests of the coordinator, a thread of the first server, and get replies. It gives
the same orders to every server, and gets reports. Tensors go straight between workers and servers.

Each request has a ticket: a number never used before, which is the `step` of all its tensors. So
nothing left over from an earlier attempt or process can be taken for a later one, and aborting the
ticket frees everyone who waits for those tensors.

Each `init` starts a session, whose number is in the worker's messages. It is the `step` of a
guest's introductions and of the answers to look-ups, and is aborted when the session ends.
"""

import contextlib
import json
import logging
import secrets
from collections.abc import Iterable
from typing import Any, NamedTuple

import rdma_transport as rt
from rdma_transport.ps._checkpoint_file import CheckpointError

SCOPE = "rdma_transport.ps"
VERSION = 2
# The keys of a push's assigned values and rows, and of the rows that are pulled.
EXTRAS_KEY = "values and rows"
ROWS_KEY = "rows"

Message = dict[str, Any]


class Push(NamedTuple):
    """The masks are of the tensors that have a dense gradient, a sparse one, and new values."""

    worker: str
    ticket: int
    dense: int
    sparse: int
    assigned: int


class Pull(NamedTuple):
    """The masks are of the tensors that it needs whole, and by the rows changed since `basis`."""

    worker: str
    ticket: int
    whole: int
    rows: int
    basis: int


logger = logging.getLogger("rdma_transport.ps")

_ERRORS: dict[str, type[rt.TransportError]] = {
    kind.__name__: kind
    for kind in (
        CheckpointError,
        rt.ConfigError,
        rt.PeerLostError,
        rt.TensorMismatchError,
        rt.TransferTimeoutError,
    )
}


def new_number() -> int:
    return secrets.randbits(63)


def pack(entry: Push | Pull) -> list[str]:
    """A mask may be too long for a number in JSON."""
    return [entry.worker, *(f"{number:x}" for number in entry[1:])]


def unpack(packed: list[str]) -> tuple[str, list[int]]:
    return packed[0], [int(number, 16) for number in packed[1:]]


def check_endpoint(endpoint: object) -> None:
    if not isinstance(endpoint, rt.Endpoint):
        raise TypeError(f"give an endpoint, as rt.init() returns, not {endpoint!r:.80}")


def roles(endpoint: rt.Endpoint, job: str, listens: bool = False) -> tuple[list[str], list[str]]:
    """The servers and the workers, of which there may be none if it `listens` for others."""
    check_endpoint(endpoint)
    members = endpoint.members
    jobs = {it: [name for name in members if name.startswith(f"{it}:")] for it in ("ps", "worker")}
    for name, found in jobs.items():
        if not found and not (listens and name == "worker"):
            raise rt.ConfigError(
                f'the cluster has no job "{name}"; name the ranks, as in '
                'rt.init(jobs={"ps": 1, "worker": 2})'
            )
    if endpoint.name not in jobs[job]:
        role = "Server" if job == "ps" else "Worker"
        raise rt.ConfigError(f'a ps.{role} must be in the job "{job}", and {endpoint.name} is not')
    return jobs["ps"], jobs["worker"]


def encode(message: Message) -> bytes:
    return json.dumps({**message, "version": VERSION}).encode()


def decode(receive: rt.Transfer) -> Message:
    """Of a receive that has ended."""
    message: Message = json.loads(receive.wait().tobytes())
    if message["version"] != VERSION:
        raise rt.ConfigError(
            f"{receive.peer} speaks version {message['version']} of the parameter server's "
            f"protocol, not {VERSION}; install the same release of rdma_transport everywhere",
            peer=receive.peer,
        )
    return message


def describe_error(error: BaseException, member: str) -> Message:
    """For others to raise. To them, any error but the library's own means that `member` is lost."""
    if isinstance(error, rt.TransportError) and type(error).__name__ in _ERRORS:
        return {"error": type(error).__name__, "text": str(error), "peer": error.peer}
    text = f"{member} stopped on {type(error).__name__}: {error}".removesuffix(": ")
    return {"error": "PeerLostError", "text": text, "peer": member}


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:200].removesuffix(": ")


def error_of(message: Message) -> rt.TransportError:
    return _ERRORS[message["error"]](message["text"], peer=message["peer"])


def ended_within(queue: rt.CompletionQueue, seconds: float) -> list[rt.Transfer]:
    try:
        return queue.wait(max(seconds, 0))
    except rt.TransferTimeoutError:
        return []


def succeeds_within(transfer: rt.Transfer, seconds: float) -> bool:
    """False while it is pending. A failure is raised."""
    try:
        transfer.wait(seconds)
    except rt.TransferTimeoutError:
        if transfer.exception():
            raise
        return transfer.done()
    return True


def longest_quiet_wait(endpoint: rt.Endpoint) -> float:
    """A longer one would log keys and tickets, where this package has better things to say."""
    return min(endpoint.stall_warning / 2, 0.5)


def withdraw(transfers: Iterable[rt.Transfer]) -> None:
    """Returns when they have let go of their memory."""
    listed = list(transfers)
    for transfer in listed:
        transfer.cancel()
    for transfer in listed:
        with contextlib.suppress(rt.TransportError):
            rt.wait_all([transfer])
