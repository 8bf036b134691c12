"""A cluster's members and where each one listens."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rdma_transport._addresses import Address, parse_address
from rdma_transport._errors import ConfigError
from rdma_transport._members import JOB, Members, list_names

ClusterSpec = Mapping[str, Sequence[str] | Mapping[int, str] | Mapping[str, str]]


@dataclass(frozen=True)
class Layout:
    members: Members
    # By rank: every address at which the member may be reachable.
    addresses: list[list[Address]]
    # Equal on members that mean the same cluster.
    identity: str
    # By rank: a text that is equal for the members of one host, as every member sees it.
    hosts: Sequence[str] = ()


def digest(lines: Sequence[str]) -> str:
    return hashlib.sha256("".join(f"{line}\n" for line in lines).encode()).hexdigest()


def check_job(job: object, role: str) -> str:
    if not isinstance(job, str) or not re.fullmatch(JOB, job):
        raise ConfigError(
            f"a job's name in {role} must be a letter and then letters, digits, '_', '-' or '.', "
            f"not {job!r:.80}"
        )
    return job


def read_index(index: object, role: str) -> int:
    text = str(index).strip().removesuffix(".0")
    if not re.fullmatch(r"\d{1,9}", text, re.ASCII):
        raise ConfigError(f"{role} must be an integer from 0 up, not {index!r:.80}")
    return int(text)


def _tasks(job: str, tasks: object, role: str) -> list[tuple[int, object]]:
    if isinstance(tasks, Mapping):
        indexed = {read_index(index, f"a task of {job} in {role}"): tasks[index] for index in tasks}
        if len(indexed) < len(tasks):
            raise ConfigError(f"a task of {job} appears twice in {role}")
        return sorted(indexed.items())
    if isinstance(tasks, str | bytes) or not isinstance(tasks, Sequence):
        raise ConfigError(f"{job} in {role} must be a list of host:port, not {tasks!r:.80}")
    return list(enumerate(tasks))


def _canonical(address: Address) -> Address:
    return address._replace(host="localhost") if address.host == "127.0.0.1" else address


def _check_distinct(addresses: Mapping[str, Address], role: str) -> None:
    owners: dict[Address, str] = {}
    for name, address in addresses.items():
        owner = owners.setdefault(_canonical(address), name)
        if owner != name:
            raise ConfigError(f"{owner} and {name} in {role} both have the address {address}")


def from_spec(cluster: object, me: object, role: str = "cluster") -> Layout:
    """`me` is a name or a rank."""
    if not isinstance(cluster, Mapping):
        raise ConfigError(
            f'{role} must map jobs to addresses, as {{"worker": ["host:5000"]}} does, '
            f"not {cluster!r:.80}"
        )
    addresses = {
        f"{job}:{index}": parse_address(text, f"the address of {job}:{index} in {role}")
        for job, tasks in cluster.items()
        for index, text in _tasks(check_job(job, role), tasks, role)
    }
    names = list(addresses)
    if not names:
        raise ConfigError(f"{role} has no members")
    if me is None and len(names) > 1:
        raise ConfigError(f"name must say which member this is: {list_names(names)}")
    _check_distinct(addresses, role)
    return Layout(
        Members(names, 0 if me is None else me),
        [[address] for address in addresses.values()],
        digest([f"{name} {_canonical(address)}" for name, address in addresses.items()]),
        [_canonical(address).host for address in addresses.values()],
    )


def alone(name: str = "worker:0") -> Layout:
    return Layout(Members([name], 0), [[]], "")
