"""Slurm's lists of hosts, read without scontrol."""

import itertools
import re
from collections.abc import Iterator

from rdma_transport._errors import ConfigError

_SPAN = r"\d{1,18}(?:-\d{1,18})?"
_PATTERN = rf"(?:[\w.-]|\[{_SPAN}(?:,{_SPAN})*\])+"
_LIST = re.compile(rf"{_PATTERN}(?:[,\s]+{_PATTERN})*,?", re.ASCII)


def _numbers(ranges: str) -> Iterator[str]:
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        # The first number's zeros set the width.
        yield from (
            str(number).zfill(len(first)) for number in range(int(first), int(last or first) + 1)
        )


def _expand(pattern: str) -> Iterator[str]:
    head, bracket, rest = pattern.partition("[")
    if not bracket:
        yield pattern
        return
    ranges, _, tail = rest.partition("]")
    for number in _numbers(ranges):
        yield from (head + number + ending for ending in _expand(tail))


def hosts(text: str, role: str) -> Iterator[str]:
    """`nodeA,nodeB[001-003,009]` is nodeA, nodeB001, nodeB002, nodeB003 and nodeB009."""
    if not _LIST.fullmatch(text.strip()):
        raise ConfigError(f"{role} must be a list of hosts such as a,b[01-04], not {text!r:.200}")
    for ranges in re.findall(r"\[(.*?)\]", text):
        for first, last in re.findall(r"(\d+)-(\d+)", ranges):
            if int(last) < int(first):
                raise ConfigError(f"{role} has the range {first}-{last}, which runs backwards")
    return itertools.chain.from_iterable(map(_expand, re.findall(_PATTERN, text, re.ASCII)))
