"""Checks of the arguments that the transfer methods share."""

import math
import numbers
import operator
from typing import Any

from rdma_transport._errors import ConfigError, show
from rdma_transport._keys import Key
from rdma_transport._members import Members


def as_float(number: Any) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def check_timeout(timeout: object) -> float:
    if type(timeout) is float or type(timeout) is int or isinstance(timeout, numbers.Real):
        seconds = as_float(timeout)
        if seconds >= 0 and not isinstance(timeout, bool):
            return seconds
    raise ConfigError(f"a timeout must be a number of seconds from 0 up, not {show(timeout)}")


def check_step(step: Any) -> int:
    try:
        number = -1 if isinstance(step, bool) else operator.index(step)
    except TypeError:
        number = -1
    if not 0 <= number < 2**64:
        raise ConfigError(f"a step must be an integer from 0 to 2**64 - 1, not {show(step)}")
    return number


def shorten(text: str, limit: int) -> bytes:
    """At most `limit` bytes of UTF-8 that C can hold as a string."""
    encoded = text.replace("\0", " ").encode(errors="replace")
    if len(encoded) <= limit:
        return encoded
    return encoded[: limit - 3].decode(errors="ignore").encode() + b"..."


def unpack_key(
    key: object, sending: bool, peer: object, step: object, members: Members
) -> tuple[str, object, object]:
    """The text that is matched, and the peer and step that the key and the call agree on."""
    if isinstance(key, str):
        return str.__str__(key), peer, step
    if not isinstance(key, Key):
        raise ConfigError(f"a key must be text or a Key, not {show(key)}")
    here, there = (key.src, key.dst) if sending else (key.dst, key.src)
    if here is not None and members.identify(here) != members.name:
        role = "source" if sending else "destination"
        raise ConfigError(f"the {role} of {str(key)!r} is {here}, but this is {members.name}")
    if there is not None and peer is not None and members.identify(there) != members.identify(peer):
        raise ConfigError(f"{str(key)!r} names the peer {there}, but the call names {peer}")
    if key.step is not None and step is not None and check_step(key.step) != check_step(step):
        raise ConfigError(f"{str(key)!r} is of step {key.step}, but the call says {step}")
    return key._channel, peer if there is None else there, step if key.step is None else key.step
