"""The text that `listen` returns and `connect` takes. No error quotes what may be a token."""

import re
import secrets
from dataclasses import dataclass, field

from rdma_transport._addresses import Address, parse_address
from rdma_transport._cluster.address_table import MOST_HOSTS
from rdma_transport._errors import ConfigError

_SCHEME = "rdma://"
_TOKEN_DIGITS = 32
_LONGEST = 8192
_FORM = re.compile(
    rf"{_SCHEME}(?P<hosts>[^/]+):(?P<port>\d{{1,5}})/(?P<token>[0-9a-f]{{{_TOKEN_DIGITS}}})",
    re.ASCII | re.IGNORECASE,
)
# Files, shells and editors add these.
_WRAPPING = "\ufeff\u200b'\""


def new_token() -> str:
    return secrets.token_hex(_TOKEN_DIGITS // 2)


@dataclass(frozen=True)
class GuestAddress:
    """Where an endpoint listens, on one port. Without a token, the caller proves the usual key."""

    places: tuple[Address, ...]
    token: str = field(default="", repr=False)

    def __str__(self) -> str:
        hosts = ",".join(str(place).rpartition(":")[0] for place in self.places)
        return f"{hosts}:{self.places[0].port}"

    def with_token(self) -> str:
        return f"{_SCHEME}{self}/{self.token}"


def _clean(given: object, role: str) -> str:
    if isinstance(given, bytes | bytearray):
        given = given.decode(errors="replace")
    if not isinstance(given, str):
        raise ConfigError(f"{role} must be text, not {type(given).__name__}")
    if len(given) > _LONGEST:
        raise ConfigError(f"{role} has {len(given)} characters; the limit is {_LONGEST}")
    return given.strip().strip(_WRAPPING).strip()


def _place(text: str) -> Address | None:
    try:
        return parse_address(text, "")
    except ConfigError:
        return None


def parse(given: object) -> GuestAddress:
    text = _clean(given, "an address")
    # A long line may have been wrapped.
    if parts := _FORM.fullmatch("".join(text.split())):
        hosts = parts["hosts"].split(",")
        places = tuple(filter(None, (_place(f"{host}:{parts['port']}") for host in hosts)))
        if len(places) == len(hosts) <= MOST_HOSTS:
            return GuestAddress(places, parts["token"].lower())
    elif place := _place(text):
        return GuestAddress((place,))
    raise ConfigError(
        f"an address is host:port, or all that listen() returned: {_SCHEME}hosts:port/ and a token "
        f"of {_TOKEN_DIGITS} hexadecimal digits. This one, of {len(text)} characters, is neither, "
        "and is not shown since it may hold a token"
    )


def parse_at(given: object) -> Address:
    """Port 0 stands for any."""
    text = _clean(given, "at")
    any_port = text.endswith(":0")
    if place := _place(f"{text[:-1]}1" if any_port else text):
        return place._replace(port=0) if any_port else place
    raise ConfigError(
        "at must be host:port, with an IPv6 address in brackets, and a port from 0 (any) to 65535"
    )
