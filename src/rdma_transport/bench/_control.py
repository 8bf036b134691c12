"""A plain connection on which two hosts agree what to do, and which outlasts each link."""

import contextlib
import json
import socket
import time
from collections.abc import Iterator
from typing import Any

from rdma_transport._addresses import parse_address
from rdma_transport.bench._errors import BenchError

_PATIENCE = 300
_REDIAL = 0.2
_LONGEST_LINE = 1 << 16


class Control:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_PATIENCE)
        self._connection = connection

    def swap(self, **fields: object) -> dict[str, Any]:
        """Returns the other rank's fields of the same names. It is also a barrier."""
        try:
            self._connection.sendall(json.dumps(fields).encode() + b"\n")
            # Unbuffered, so as not to take the start of the next line.
            with self._connection.makefile("rb", buffering=0) as lines:
                line = lines.readline(_LONGEST_LINE)
        except OSError as error:
            raise BenchError(f"the other rank is gone: {error}") from None
        if not line:
            raise BenchError("the other rank is gone")
        with contextlib.suppress(ValueError):
            theirs = json.loads(line)
            if isinstance(theirs, dict) and theirs.keys() == fields.keys():
                return theirs
        raise BenchError("the other end is not this version of the benchmark")


@contextlib.contextmanager
def meet(address: str, rank: int) -> Iterator[Control]:
    """At rank 0's address, which is free again for endpoints once the two have met."""
    host, port = parse_address(address, "--hosts")
    try:
        connection = _dial(host, port) if rank else _accept(host, port)
    except TimeoutError:
        raise BenchError(f"rank {1 - rank} did not come to {address} in {_PATIENCE} s") from None
    except OSError as error:
        raise BenchError(f"cannot {'reach' if rank else 'listen at'} {address}: {error}") from None
    with connection:
        yield Control(connection)


def _accept(host: str, port: int) -> socket.socket:
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    with socket.create_server(address, family=family) as listener:
        listener.settimeout(_PATIENCE)
        return listener.accept()[0]


def _dial(host: str, port: int) -> socket.socket:
    deadline = time.monotonic() + _PATIENCE
    while (left := deadline - time.monotonic()) > 0:
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection((host, port), left)
        time.sleep(_REDIAL)
    raise TimeoutError
