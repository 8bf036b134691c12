"""Every setting, declared once: its default, its help text, and how it is read."""

import contextlib
import dataclasses
import difflib
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from rdma_transport._addresses import Address, parse_address
from rdma_transport._arguments import as_float
from rdma_transport._device_list import DeviceList, parse_device_list
from rdma_transport._errors import ConfigError, show, warn_once

PREFIX = "RDMA_TRANSPORT_"
TRANSPORTS = ("shm", "verbs", "ofi", "tcp")
MOST_RAILS = 8

_Value = TypeVar("_Value")
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_DECIMAL_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_NO_LIMIT = 1 << 62


# Readers take a keyword's value or a variable's text, and raise ValueError with what they expect.


def _number(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        return math.nan
    try:
        return as_float(value)
    except ValueError:
        return math.nan


def _seconds(value: object) -> float:
    seconds = _number(value.strip().removesuffix("s") if isinstance(value, str) else value)
    if not seconds > 0:
        raise ValueError("a number of seconds above 0, or inf")
    return seconds


def _spin(value: object) -> float:
    text = value.strip().lower() if isinstance(value, str) else ""
    parts = re.fullmatch(r"(.*?)\s*([mu\u00b5\u03bc]?)s", text)
    seconds = _number(parts[1]) / {"": 1, "m": 1e3}.get(parts[2], 1e6) if parts else _number(value)
    # A bare 100 may mean seconds, as in the other settings, or microseconds, as in the default.
    if not seconds >= 0 or (not parts and 1 <= seconds < math.inf):
        raise ValueError("a time such as 200us, 5ms or 2s, a fraction of a second, 0, or inf")
    return seconds


def _size(value: object) -> int:
    unit = 1
    text = value.strip().lower() if isinstance(value, str) else ""
    if parts := re.fullmatch(r"([\d._]+)\s*(?:([kmgt])(i?b?)|b)", text):
        value = parts[1]
        unit = _DECIMAL_UNITS[parts[2]] if parts[3] == "b" else _UNITS[parts[2] or ""]
    size = _number(value) * unit
    if not size >= 0:
        raise ValueError("a number of bytes, such as 1000000 or 512MiB")
    return int(min(size, _NO_LIMIT))


def _integer(low: int, high: int) -> Callable[[object], int]:
    def read(value: object) -> int:
        in_hex = isinstance(value, str) and re.fullmatch(r"\s*0x[0-9a-f]+\s*", value, re.IGNORECASE)
        number = _number(int(str(value), 16) if in_hex else value)
        if not (low <= number <= high and number.is_integer()):
            raise ValueError(f"an integer from {low} to {high}")
        return int(number)

    return read


def _rails(value: object) -> int | None:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return None
    try:
        return _integer(1, MOST_RAILS)(value)
    except ValueError as expected:
        raise ValueError(f"{expected}, or auto") from None


def _choice(*choices: _Value) -> Callable[[object], _Value]:
    def read(value: object) -> _Value:
        word = value.strip().lower() if isinstance(value, str) else None
        for choice in choices:
            if choice in (word, _number(value)):
                return choice
        raise ValueError(f"one of {', '.join(map(str, choices))}")

    return read


def _transport(value: object) -> str:
    try:
        return _choice("auto", *TRANSPORTS)(value)
    except ValueError as expected:
        if isinstance(value, str) and value.strip().lower() in ("efa", "libfabric"):
            raise ValueError(f"{expected} (ofi is the one for EFA and libfabric)") from None
        raise


def _switch(value: object) -> bool:
    word = (value.strip() if isinstance(value, str) else show(value)).lower()
    if word not in ("1", "on", "true", "yes", "0", "off", "false", "no"):
        raise ValueError("one of on, off")
    return word in ("1", "on", "true", "yes")


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("non-empty text")
    return value.strip()


def _provider(value: object) -> str:
    """libfabric ignores the case of a provider's name."""
    return _text(value).lower()


def _address(value: object) -> Address:
    try:
        return parse_address(value, "")
    except ValueError:
        raise ValueError("host:port, with an IPv6 address in brackets") from None


def _ports(value: object) -> range:
    if isinstance(value, range) and value.step == 1:
        value = f"{value.start}-{value.stop - 1}"
    if isinstance(value, numbers.Integral):
        value = f"{_number(value):g}"
    # As firewalls, sysctl and prose write a range. With a comma it might be a list of two.
    form = r"(\d{1,5})(?:(?:\s*(?:[-:\u2013\u2014]|\.\.|to)\s*|\s+)(\d{1,5}))?(?:/tcp)?"
    text = value.strip().strip("'\"").lower() if isinstance(value, str) else ""
    parts = re.fullmatch(form, text)
    ports = range(int(parts[1]), int(parts[2] or parts[1]) + 1) if parts else range(0)
    if not ports or ports[0] < 1 or ports[-1] > 65535:
        raise ValueError("a port or a range of ports from 1 to 65535, such as 30000-30063")
    return ports


def _folder(value: object) -> str:
    return os.path.abspath(
        os.path.expanduser(_text(os.fspath(value) if isinstance(value, os.PathLike) else value))
    )


def _secret(value: object) -> bytes:
    # A secret read from a file often ends in a newline on some hosts only.
    with contextlib.suppress(UnicodeError):
        secret = os.fsencode(value.strip()) if isinstance(value, str) else value
        if isinstance(secret, bytes) and secret:
            return secret
    raise ValueError("non-empty text or bytes")


def _setting(default: Any, read: Callable[[object], object], help: str, *also: str) -> Any:
    """`also` are the variables that TensorFlow's verbs transport read."""
    return dataclasses.field(
        default=default,
        repr=read is not _secret,
        metadata={"read": read, "help": help, "also": also},
    )


@dataclass(frozen=True)
class Settings:
    transport: str = _setting(
        "auto",
        _transport,
        "`shm`, `verbs`, `ofi` or `tcp` insists on it; `auto` takes the first of them that works",
    )
    timeout: float = _setting(1800.0, _seconds, "seconds, for calls and awaits that give none")
    connect_timeout: float = _setting(
        300.0, _seconds, "seconds to wait for a member that has never been reached"
    )
    peer_timeout: float = _setting(30.0, _seconds, "seconds of silence after which a peer is lost")
    stall_warning: float = _setting(
        10.0, _seconds, "a wait of this many seconds logs what it waits for, and at each doubling"
    )
    spin: float = _setting(
        100e-6, _spin, "how long a wait polls before it sleeps; inf makes all threads poll"
    )
    max_buffered_bytes: int = _setting(
        1 << 30, _size, "buffered sends held for one peer, bookkeeping included"
    )
    auth: bool = _setting(True, _switch, "`off` admits any caller, without a key")
    secret: bytes | None = _setting(None, _secret, "shared secret that members must prove")
    interface: str | None = _setting(
        None, _text, "network interface to use: a name, an address or a subnet"
    )
    rails: int | None = _setting(None, _rails, "the most cards that one pair of peers uses")
    root: Address | None = _setting(
        None, _address, "`host:port` at which rank 0 listens for members to check in"
    )
    ports: Sequence[int] | None = _setting(
        None, _ports, "range for every port that the library chooses itself"
    )
    trace: str | None = _setting(None, _folder, "folder for a timeline of transfers and messages")
    cuda_ipc: bool = _setting(False, _switch, "copy between GPU tensors on one host by CUDA IPC")
    gpudirect: bool = _setting(False, _switch, "let the RDMA card read and write GPU memory")
    cuda_device: int | None = _setting(
        None, _integer(0, 255), "the GPU whose nearest cards are preferred"
    )
    verbs_device: DeviceList | None = _setting(
        None, parse_device_list, "RDMA devices to use, or after `^` to leave out", "RDMA_DEVICE"
    )
    verbs_port: int | None = _setting(
        None, _integer(1, 255), "port of that device", "RDMA_DEVICE_PORT"
    )
    verbs_gid_index: int | None = _setting(
        None, _integer(0, 255), "entry of the port's GID table", "RDMA_GID_INDEX"
    )
    verbs_pkey_index: int = _setting(
        0, _integer(0, 65535), "entry of the partition table", "RDMA_PKEY", "RDMA_QP_PKEY_INDEX"
    )
    verbs_queue_depth: int = _setting(
        64,
        _integer(1, 65536),
        "messages in flight each way; at least 8 are used, and at most what the card allows",
        "RDMA_QUEUE_DEPTH",
        "RDMA_QP_QUEUE_DEPTH",
    )
    verbs_timeout: int = _setting(
        18,
        _integer(0, 31),
        "the card retransmits after 4.096 µs times 2 to this power",
        "RDMA_TIMEOUT",
        "RDMA_QP_TIMEOUT",
    )
    verbs_retry_count: int = _setting(
        7,
        _integer(0, 7),
        "retransmissions before the card gives up",
        "RDMA_RETRY_CNT",
        "RDMA_QP_RETRY_COUNT",
    )
    verbs_service_level: int = _setting(
        0, _integer(0, 15), "service level", "RDMA_SL", "RDMA_QP_SL"
    )
    verbs_mtu: int | None = _setting(
        None,
        _choice(256, 512, 1024, 2048, 4096),
        "path MTU, if less than the ports' own",
        "RDMA_MTU",
        "RDMA_QP_MTU",
    )
    verbs_traffic_class: int = _setting(
        0, _integer(0, 255), "traffic class (DSCP times 4, on RoCE)", "RDMA_TRAFFIC_CLASS"
    )
    ofi_provider: str = _setting("efa", _provider, "libfabric provider of the `ofi` transport")


FIELDS = {field.name: field for field in dataclasses.fields(Settings)}


def suggest(name: str, known: list[str], prefix: str = "") -> str:
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    return f"; did you mean {prefix}{close[0]}?" if close else ""


def _read(name: str, source: str, value: object) -> object:
    try:
        return FIELDS[name].metadata["read"](value)
    except ValueError as expected:
        shown = "what was given" if name == "secret" else show(value)
        raise ConfigError(f"{source} must be {expected}, not {shown}") from None


def _from_environment(name: str, environment: Mapping[str, str]) -> object:
    for variables in ([PREFIX + name.upper()], FIELDS[name].metadata["also"]):
        given = {
            variable: _read(name, variable, environment[variable])
            for variable in variables
            if environment.get(variable, "").strip()
        }
        if len(set(given.values())) > 1:
            raise ConfigError(f"{' and '.join(given)} mean the same, but have different values")
        if given:
            return next(iter(given.values()))
    return FIELDS[name].default


def _warn_of_misspellings(environment: Mapping[str, str]) -> None:
    known = [name.upper() for name in FIELDS]
    for variable in environment:
        name = variable.removeprefix(PREFIX)
        if name != variable and name not in known:
            warn_once(variable, "%s is not a setting%s", variable, suggest(name, known, PREFIX))


def read_settings(
    keywords: Mapping[str, object], environment: Mapping[str, str] = os.environ
) -> Settings:
    """A keyword wins over its variable, unless it is None."""
    for name in keywords:
        if name not in FIELDS:
            raise ConfigError(f"{name} is not a setting{suggest(name, list(FIELDS))}")
    _warn_of_misspellings(environment)
    values: dict[str, Any] = {
        name: _from_environment(name, environment)
        if keywords.get(name) is None
        else _read(name, name, keywords[name])
        for name in FIELDS
    }
    return Settings(**values)
