"""Slurm's lists of hosts, read without scontrol, and what else its variables imply."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping

from rdma_transport._cluster import ancestors
from rdma_transport._errors import ConfigError, warn_once

_SPAN = r"\d{1,18}(?:-\d{1,18})?"
_PATTERN = rf"(?:[\w.-]|\[{_SPAN}(?:,{_SPAN})*\])+"
_LIST = re.compile(rf"{_PATTERN}(?:[,\s]+{_PATTERN})*,?", re.ASCII)
# The nodes of one component of a heterogeneous job. srun still writes the older word.
_COMPONENT = re.compile(r"SLURM_JOB_NODELIST_(?:HET|PACK)_GROUP_(\d{1,9})")
# A shell or a Python that was given no command or script, and so reads what is typed.
_PROMPT = re.compile(
    r"(?:\S*/|-)?(?:(?:a|ba|c|da|fi|k|tc|z)?sh|python[\d.]*)"
    r"(?: (?:-[il]+|--(?:rcfile|init-file) \S+|--[a-z-]+))*"
)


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


def first_host(nodes: str, role: str, environment: Mapping[str, str]) -> str:
    """Which of a step's nodes has rank 0: the first, of the first component if there are any."""
    components = [name for name in environment if _COMPONENT.fullmatch(name)]
    for name in sorted(components, key=lambda name: int(name.rpartition("_")[2])):
        members = set(hosts(environment[name], name))
        if host := next((host for host in hosts(nodes, role) if host in members), None):
            return host
    return next(hosts(nodes, role))


def typed_at_a_prompt(task_pid: str) -> bool:
    """Under `srun --pty`, whether a person started this process, so that no other task has one."""
    for pid in ancestors.upward_from(os.getpid()):
        if _PROMPT.fullmatch(" ".join(ancestors.read(pid, "cmdline"))):
            return True
        if str(pid) == task_pid:
            return False
    warn_once(
        "pty",
        "this process takes itself for the only one of its srun --pty, whose command it cannot "
        "see; to form a cluster of all the tasks, leave out --pty and unset SLURM_PTY_PORT",
    )
    return True
