"""Works out which cluster an endpoint is in, and starts listening."""

import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from rdma_transport._cluster import layout as layouts
from rdma_transport._cluster import rdma
from rdma_transport._cluster.addresses import find_interfaces, is_loopback
from rdma_transport._cluster.layout import Layout
from rdma_transport._cluster.line import track
from rdma_transport._cluster.listening import listen_as_member
from rdma_transport._errors import ConfigError, warn_once
from rdma_transport._settings import Settings


class Store(Protocol):
    def set(self, key: str, value: Any, /) -> object: ...
    def get(self, key: str, /) -> Any: ...


@dataclass(frozen=True)
class Request:
    """The constructor's arguments that describe a cluster."""

    cluster: object
    name: str | None
    jobs: Mapping[str, int] | None
    store: Store | None
    rank: int | None
    size: int | None


def _check_transport(settings: Settings) -> None:
    if settings.interface:
        find_interfaces(settings.interface)
    if settings.transport == "verbs" or (settings.transport == "auto" and rdma.has_device()):
        try:
            rdma.usable_ports(settings)
        except ConfigError as error:
            if settings.transport == "verbs":
                raise ConfigError(f"transport verbs cannot be had: {error}") from None
            warn_once(str(error), "this host has an RDMA device that cannot be used: %s", error)


def _from_cluster(request: Request) -> Layout:
    if request.jobs is not None or request.store is not None:
        raise ConfigError("cluster describes the members outright, so jobs and store do not apply")
    layout = layouts.from_spec(
        request.cluster, request.rank if request.name is None else request.name
    )
    members = layout.members
    if request.rank not in (None, members.rank) or request.size not in (None, len(members.names)):
        raise ConfigError(
            f"{members.name} is rank {members.rank} of {len(members.names)} in cluster, which "
            f"contradicts rank={request.rank} and size={request.size}"
        )
    return layout


def join(request: Request, settings: Settings) -> tuple[Layout, socket.socket | None]:
    _check_transport(settings)
    if request.cluster is None:
        return layouts.alone(), None
    layout = _from_cluster(request)
    listener = track(listen_as_member(layout))
    if settings.secret is None and not is_loopback(listener.getsockname()[0]):
        warn_once(
            "secret",
            "%s listens beyond this host without a secret, so anyone who can reach its port can "
            "join; set RDMA_TRANSPORT_SECRET to the same value on every member",
            layout.members.name,
        )
    return layout, listener
