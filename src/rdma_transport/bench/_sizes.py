"""Numbers of bytes, as people type and read them."""

import re
from fractions import Fraction

KIB = 1 << 10
MIB = 1 << 20

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?b?)|b)?", re.ASCII | re.IGNORECASE)


def parse_size(text: str) -> int:
    """As in the settings, 1M and 1MiB are 2**20 bytes, and 1MB is 10**6."""
    parts = _SIZE.fullmatch(text.strip())
    if not parts:
        raise ValueError(f"{text!r} is not a size, such as 8, 4KiB or 1M")
    number, prefix, suffix = (part.lower() for part in parts.groups(""))
    power = "kmgt".index(prefix) + 1 if prefix else 0
    size = int(Fraction(number) * (1000 if suffix == "b" else 1024) ** power)
    if size < 1:
        raise ValueError(f"{text!r} is less than one byte")
    return size


def parse_sizes(text: str) -> list[int]:
    return sorted({parse_size(part) for part in text.split(",")})


def format_size(size: int) -> str:
    """Exact, so that two sizes never read alike."""
    for power, unit in ((3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size % 1024**power == 0:
            return f"{size // 1024**power} {unit}"
    return f"{size:,} B"
