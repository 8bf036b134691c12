"""A grpc+verbs server's endpoint. It is alone, and the other tasks are its guests."""

import contextlib
import random
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from ipaddress import ip_address
from typing import Any

from rdma_transport import ConfigError, Endpoint, Transfer, TransferCancelledError
from rdma_transport.tensorflow import _library

PORT_OFFSET = 1000
# Whatever is unsent at exit has been asked for, so only a peer that is stuck takes this long.
_CLOSING_TIME = 5.0
_PROBE_TIME = 5.0
_LINKING_TIME = 120.0
# The plug-in's thread hears of a loss later than Python, so this many old ranks are kept.
_FORMER_GUESTS = 1024
_BYTES = ("bytes_sent", "bytes_received", "bytes_staged")


class Blocked(ConnectionError):
    """A task's port for links cannot be reached."""


def split(address: str) -> tuple[str, int]:
    """TensorFlow takes any text, and judges it only when it calls that task."""
    host, _, port = address.rpartition(":")
    number = int(port) if port.isdecimal() and len(port) < 6 else 0
    return host.rpartition("/")[2].strip("[]") or "localhost", number


def _join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def task_of(guest: str) -> str:
    return guest.partition("#")[0]


def _is_loopback(host: str) -> bool:
    try:
        return all(ip_address(it[4][0]).is_loopback for it in socket.getaddrinfo(host, None))
    except (OSError, ValueError):
        return False


def add_traffic(total: dict[str, Any], more: Mapping[str, Any]) -> None:
    total["transport"] = more["transport"]
    for field in _BYTES:
        total[field] = total.get(field, 0) + more[field]
    for field in ("sent", "received"):
        counts = total.setdefault(field, {})
        for kind, count in more[field].items():
            counts[kind] = counts.get(kind, 0) + count


class Node:
    def __init__(self, name: str, grpc_port: int, cluster: Sequence[tuple[str, int]]) -> None:
        self.endpoint = Endpoint(name=name, rank=0, size=1, timeout=_CLOSING_TIME)
        self._greetings = self.endpoint.scope("rdma_transport.tensorflow greetings")
        self._on_link: Callable[[int], object] = lambda rank: None
        # It guards the next two: the guests that the plug-in knows, and the traffic of older ones.
        self._lock = threading.Lock()
        self._guests: dict[str, _library.Resolved] = {}
        self._old_traffic: dict[str, dict[str, Any]] = {}
        try:
            self.port = self._listen(grpc_port, cluster)
        except BaseException:
            self.endpoint.close(0)
            raise

    def _listen(self, grpc_port: int, cluster: Sequence[tuple[str, int]]) -> int:
        # A server that lists only itself is there for clients that may be anywhere.
        local = len(cluster) > 1 and all(map(_is_loopback, {host for host, _ in cluster}))
        host = "localhost" if local else "0.0.0.0"
        # gRPC binds its ports later, in this process and in the other tasks of this host.
        taken = {grpc_port, *(port for _, port in cluster)} - {0}
        allowed, usual = self.endpoint.ports, grpc_port + PORT_OFFSET
        ports = [usual] if grpc_port and usual in (allowed or range(65536)) else []
        ports += random.Random().sample(allowed, len(allowed)) if allowed else []
        for port in ports:
            if port not in taken:
                with contextlib.suppress(ConfigError):
                    self.endpoint.listen(f"{host}:{port}")
                    return port
        if allowed:
            raise ConfigError(
                f"no port of {allowed[0]}-{allowed[-1]} (RDMA_TRANSPORT_PORTS) is free"
            )
        return split(self.endpoint.listen(f"{host}:0").rpartition("/")[0])[1]

    def start(self, on_link: Callable[[int], object]) -> None:
        """`on_link` is called once with each guest's rank."""
        self._on_link = on_link
        self._await_greeting()

    def _await_greeting(self) -> None:
        self._greetings.irecv("hello").add_done_callback(self._on_greeting)

    def _on_greeting(self, greeting: Transfer) -> None:
        if not isinstance(greeting.exception(), TransferCancelledError):
            self._await_greeting()
        if greeting.peer:
            self._adopt(greeting.peer)

    def _adopt(self, name: str) -> int:
        with self._lock:
            if name not in self._guests:
                self._forget_former_guests()
                self._guests[name] = _library.resolve(self.endpoint, False, "hello", name)
                self._on_link(self._guests[name].rank)
            return self._guests[name].rank

    def _forget_former_guests(self) -> None:
        if len(self._guests) > _FORMER_GUESTS:
            linked = set(self.endpoint.guests)
            for name in [it for it in self._guests if it not in linked][:-_FORMER_GUESTS]:
                self._count(name, self._old_traffic)
                del self._guests[name]

    def dial(self, task: str, port: int, hosts: Sequence[str]) -> int:
        """The rank of a link to the task, which is on one of `hosts`."""
        failures = []
        for host in hosts:
            address = _join(host, port)
            try:
                # `connect` would wait for a port that is closed now to open.
                socket.create_connection((host, port), _PROBE_TIME).close()
            except OSError as error:
                failures.append(f"{address}: {error.strerror or 'no answer'}")
                continue
            name = self.endpoint.connect(address, _LINKING_TIME)
            self._greetings.send("hello", 0, name)
            rank = self._adopt(name)
            if task_of(name) == task:
                return rank
            failures.append(f"{address} leads to {task_of(name)}")
        raise Blocked("; ".join(failures) or "its address is not known")

    def _count(self, name: str, by_task: dict[str, dict[str, Any]]) -> None:
        traffic = _library.peer_stats(self.endpoint, self._guests[name].rank)
        if traffic["transport"]:
            add_traffic(by_task.setdefault(task_of(name), {}), traffic)

    def count_traffic(self, by_task: dict[str, dict[str, Any]]) -> None:
        """Adds that of every link that there has been."""
        with self._lock:
            for task, traffic in self._old_traffic.items():
                add_traffic(by_task.setdefault(task, {}), traffic)
            for name in self._guests:
                self._count(name, by_task)
