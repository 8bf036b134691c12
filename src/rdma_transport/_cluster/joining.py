"""Works out which cluster an endpoint is in, starts listening, and checks in."""

import collections
import importlib.util
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from rdma_transport._addresses import Address, find_interfaces
from rdma_transport._cluster import launchers, ofi, rdma, root, store, tf_config, torch_store
from rdma_transport._cluster import layout as layouts
from rdma_transport._cluster.address_table import Joined
from rdma_transport._cluster.launchers import Launch
from rdma_transport._cluster.layout import Layout
from rdma_transport._cluster.listening import listen_as_member
from rdma_transport._cluster.store_client import Store
from rdma_transport._errors import ConfigError, warn_once
from rdma_transport._members import Members, own_name
from rdma_transport._settings import Settings

MOST_MEMBERS = 1 << 20
# For a root whose port nobody gives. They are below those that Linux gives to outgoing connections.
_DERIVED_PORTS = range(20000, 32000)

# By job, host and rank: the endpoints made so far, whose roots may still hold their ports.
_roots_made: collections.Counter[tuple[str, str, int]] = collections.Counter()


@dataclass(frozen=True)
class Request:
    """The constructor's arguments that describe a cluster."""

    cluster: object = None
    name: str | None = None
    jobs: Mapping[str, int] | None = None
    store: Store | None = None
    rank: int | None = None
    size: int | None = None

    def check(self, members: Members, source: str) -> None:
        size = len(members.names)
        named = members.rank if self.name is None else members.rank_of(self.name)
        if {named, self.rank} - {None, members.rank} or self.size not in (None, size):
            given = {"name": self.name, "rank": self.rank, "size": self.size}
            said = ", ".join(
                f"{key}={value!r}" for key, value in given.items() if value is not None
            )
            raise ConfigError(
                f"by {source} this is {members.name}, rank {members.rank} of {size}, which "
                f"contradicts {said}"
            )


def _check_transport(settings: Settings) -> None:
    if settings.interface:
        find_interfaces(settings.interface)
    if settings.transport == "ofi":
        try:
            ofi.usable_ports(settings)
        except ConfigError as error:
            raise ConfigError(f"transport ofi cannot be had: {error}") from None
    # An EFA device is left to the first link to another host, so that only that loads libfabric.
    expects_verbs = settings.transport == "auto" and rdma.has_device() and not ofi.efa_devices()
    if settings.transport == "verbs" or expects_verbs:
        try:
            rdma.usable_ports(settings)
        except ConfigError as error:
            if settings.transport == "verbs":
                raise ConfigError(f"transport verbs cannot be had: {error}") from None
            warn_once(str(error), "this host has an RDMA device that cannot be used: %s", error)
        else:
            rdma.warn_of_named_ports(settings)


# ---- Clusters that are described outright ----


def _described(request: Request) -> tuple[Layout, str] | None:
    if request.cluster is not None:
        me = request.rank if request.name is None else request.name
        return layouts.from_spec(request.cluster, me), "cluster"
    if request.store is not None or None not in (request.rank, request.size):
        return None
    layout = tf_config.read(os.environ.get("TF_CONFIG", ""))
    # srun and mpirun often start a wrapper that writes TF_CONFIG for each task. torchrun does not.
    if layout and os.environ.get("TORCHELASTIC_RUN_ID"):
        raise ConfigError("both TF_CONFIG and torchrun describe a cluster; unset TF_CONFIG")
    # An evaluator has no address, and is meant to be alone.
    if layout and len(layout.addresses) == 1 and layout.addresses[0]:
        launchers.refuse_several("TF_CONFIG")
    return (layout, "TF_CONFIG") if layout else None


def _join_described(request: Request, layout: Layout, source: str) -> Joined:
    if request.jobs is not None or request.store is not None:
        raise ConfigError(
            f"{source} describes the members outright, so jobs and store do not apply"
        )
    request.check(layout.members, source)
    return Joined(layout, listen_as_member(layout) if layout.addresses[0] else None)


# ---- Clusters whose members check in ----


def _names(jobs: object, size: int | None) -> list[str]:
    if not isinstance(jobs, Mapping):
        raise ConfigError(f'jobs must be such as {{"ps": 1, "worker": 2}}, not {jobs!r:.80}')
    counts = {
        layouts.check_job(job, "jobs"): layouts.read_index(count, f"the size of job {job}")
        for job, count in jobs.items()
    }
    total = sum(counts.values())
    if not 0 < total <= MOST_MEMBERS:
        raise ConfigError(f"a cluster has 1 to {MOST_MEMBERS} members, not {total}")
    if size not in (None, total):
        raise ConfigError(f"jobs names {total} members, but {size} processes were started")
    return [f"{job}:{index}" for job, count in counts.items() for index in range(count)]


def _members(request: Request, launch: Launch | None) -> Members:
    size = request.size if request.size is not None else launch.size if launch else None
    size = None if size is None else layouts.read_index(size, "size")
    me: object = (
        request.rank if request.rank is not None else launch.rank if launch else request.name
    )
    if request.jobs is None and size is None and request.store is not None:
        raise ConfigError("with a store and no launcher, give rank and size")
    if request.size is not None and size == 1 and request.jobs is None and request.name:
        return Members([own_name(request.name)], 0 if me == request.name else me)
    jobs = {"worker": 1 if size is None else size} if request.jobs is None else request.jobs
    names = _names(jobs, size)
    if me is None and len(names) > 1:
        raise ConfigError(
            f"the cluster has {len(names)} members, but nothing says which this is: start it under "
            "torchrun, mpirun or srun, or give rank"
        )
    members = Members(names, 0 if me is None else me)
    request.check(members, launch.launcher if launch else "its rank")
    return members


def _detect(request: Request) -> Launch | None:
    if None not in (request.rank, request.size):
        return None
    if request.size is not None:
        return launchers.detect(size=layouts.read_index(request.size, "size"))
    return launchers.detect(size=None if request.jobs is None else len(_names(request.jobs, None)))


def _check_in_at(address: Address, job: str, members: Members, settings: Settings) -> Joined:
    # Members take the first of `ports` last, so the root's goes first, then the next roots'.
    if settings.ports and address.port in settings.ports:
        place = settings.ports.index(address.port)
        settings = replace(settings, ports=[*settings.ports[place:], *settings.ports[:place]])
    return root.check_in(members, settings, job, address)


def _check_in_at_chosen_port(
    host: str, first_port: int | None, job: str, members: Members, settings: Settings
) -> Joined:
    """Every member works out the same port, and each further endpoint takes the next one."""
    made = _roots_made[job, host, members.rank]
    ports = settings.ports or _DERIVED_PORTS
    if first_port is None:
        port = ports[(zlib.crc32(job.encode()) + made) % len(ports)]
    elif made and settings.ports:
        first = ports.index(first_port) if first_port in ports else -1
        port = ports[(first + made) % len(ports)]
    else:
        port = first_port + made
    joined = _check_in_at(Address(host, port), job, members, settings)
    _roots_made[job, host, members.rank] += 1
    return joined


def _check_in(request: Request, settings: Settings) -> Joined:
    launch = _detect(request)
    members = _members(request, launch)
    if settings.root and not launch and request.size is None and request.jobs is None:
        raise ConfigError(
            f"root (RDMA_TRANSPORT_ROOT) is {settings.root}, but nothing gives this process a rank "
            "and a size: set RANK and WORLD_SIZE, or give rank= and size=; to run alone, unset root"
        )
    if len(members.names) == 1:
        return Joined(layouts.alone(members.name))
    if request.store is not None:
        return store.check_in(request.store, members, settings)
    if settings.root:
        return _check_in_at(settings.root, "", members, settings)
    launch = launch or launchers.locate(members.rank, len(members.names))
    if launch.master and importlib.util.find_spec("torch"):
        return torch_store.check_in(launch, launch.master, members, settings)
    if launch.one_host:
        return root.check_in(members, settings, f"{launch.launcher} {launch.job}", None)
    if launch.root_host:
        return _check_in_at_chosen_port(launch.root_host, None, launch.job, members, settings)
    if launch.master and not launch.master_is_served:
        return _check_in_at_chosen_port(*launch.master, launch.job, members, settings)
    raise ConfigError(
        f"{members.name} is one of {len(members.names)}, but cannot tell where the others are: set "
        "RDMA_TRANSPORT_ROOT on every member to rank 0's host and a free port, as in node0:29400"
    )


def join(request: Request, settings: Settings) -> Joined:
    _check_transport(settings)
    described = _described(request)
    return _join_described(request, *described) if described else _check_in(request, settings)
