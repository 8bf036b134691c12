"""Python's part in a grpc+verbs server: its port and its links. No tensor passes through here."""

import contextlib
import ctypes
import functools
import socket
from concurrent.futures import Future
from typing import Any

from rdma_transport import _arguments, _exit
from rdma_transport._addresses import Address, all_loopback
from rdma_transport._cluster import joining
from rdma_transport._cluster.handshake import Refusal
from rdma_transport._cluster.listening import listen, listen_on_any_port
from rdma_transport._cluster.standalone import Standalone
from rdma_transport._errors import ConfigError, logger, warn_once
from rdma_transport._members import Members
from rdma_transport._settings import Settings, read_settings
from rdma_transport._threads import refuse_green_threads
from rdma_transport.tensorflow import _library

PORT_OFFSET = 1000
# Whatever is unsent at exit has been asked for, so only a peer that is stuck takes this long.
_CLOSING_TIME = 5.0
# TensorFlow's codes.
_OK, _FAILED_PRECONDITION, _UNAVAILABLE = 0, 9, 14
# The plug-in's kBlocked.
_BLOCKED = -2
_BYTES = ("bytes_sent", "bytes_received", "bytes_staged")

# By engine. The plug-in's threads use an engine until the process ends, so none is ever removed.
_nodes: dict[int, Standalone] = {}
_exchanges: dict[int, int] = {}
# The engines whose settings insist on a transport, and so rule out a fallback to gRPC.
_insisting: set[int] = set()


def _split(address: str) -> Address:
    """TensorFlow takes any text, and judges it only when it calls that task."""
    host, _, port = address.rpartition(":")
    number = int(port) if port.isdecimal() and len(port) < 6 else 0
    return Address(host.rpartition("/")[2].strip("[]") or "localhost", number)


def _listen(name: str, grpc_port: int, cluster: list[Address], settings: Settings) -> socket.socket:
    # A server that lists only itself is there for clients that may be anywhere.
    this_host_only = len(cluster) > 1 and all_loopback(cluster)
    port = grpc_port + PORT_OFFSET
    # gRPC binds its ports later, in this process and in the other tasks of this host.
    taken = {grpc_port, *(address.port for address in cluster)}
    if grpc_port and port in (settings.ports or range(65536)) and port not in taken:
        with contextlib.suppress(ConfigError):
            here = Address("127.0.0.1", port)
            return listen(here, this_host_only=this_host_only, who=name)
    return listen_on_any_port(this_host_only=this_host_only, ports=settings.ports, avoid=taken)


def _make_node(encoded: bytes, settings: Settings) -> Standalone:
    import tensorflow as tf

    server = tf.train.ServerDef.FromString(encoded)
    cluster = {
        f"{job.name}:{index}": _split(address)
        for job in server.cluster.job
        for index, address in job.tasks.items()
    }
    name = f"{server.job_name}:{server.task_index}"
    if name not in cluster:
        raise ConfigError(f"the cluster has no task {name}")
    refuse_green_threads()
    joining._check_transport(settings)
    with contextlib.ExitStack() as undo:
        grpc_port = server.port or cluster[name].port
        listener = undo.enter_context(_listen(name, grpc_port, list(cluster.values()), settings))
        logger.info("%s listens for links on port %d", name, listener.getsockname()[1])
        names = sorted(cluster)
        node = Standalone(Members(names, names.index(name)), listener, settings)
        undo.pop_all()
    return node


# ---- What the plug-in calls. ctypes would swallow an exception, so each reports its own. ----


def _open(definition: int, length: int, answer: Any) -> None:
    opening = answer.contents
    try:
        settings = read_settings({})
        node = _make_node(ctypes.string_at(definition, length), settings)
    except BaseException as error:
        opening.problem = _arguments.shorten(str(error) or repr(error), 2000)
        return
    engine = _library.handle_of(node.engine)
    _nodes[engine] = node
    _exit.register(_close_all)
    if settings.transport != "auto":
        _insisting.add(engine)
    opening.card = node.connections.card().encode()
    opening.engine = engine


def _start(engine: int, exchange: int) -> None:
    _exchanges[engine] = exchange
    linked = _library.load().calls.rt_plugin_linked
    _nodes[engine].guests.on_link = functools.partial(linked, exchange)


def _dial(engine: int, route: bytes, task: bytes, card: bytes, addresses: bytes) -> None:
    node = _nodes[engine]
    report = functools.partial(_library.load().calls.rt_plugin_dialled, _exchanges[engine], route)
    name = task.decode(errors="replace")

    def fail(error: BaseException) -> None:
        lasting = isinstance(error, Refusal) and error.cause in ("secret", "config")
        problem = f"rdma_transport: {node.members.name} has no link to {name}: {error}"
        report(
            0, _FAILED_PRECONDITION if lasting else _UNAVAILABLE, _arguments.shorten(problem, 2000)
        )

    def fall_back(error: ConnectionError) -> None:
        warn_once(
            f"blocked {card!r}",
            "%s gets the tensors of %s by gRPC, which is slower, since it cannot reach that "
            "task's link port (%s); open that port, or set RDMA_TRANSPORT_PORTS on every task to "
            "a range that is open",
            node.members.name,
            name,
            error,
        )
        report(_BLOCKED, _OK, b"")

    def finish(call: Future[int]) -> None:
        try:
            report(call.result(), _OK, b"")
        except ConnectionError as error:
            # The card has just come over gRPC. If the task has died since, gRPC will say so.
            if engine in _insisting:
                fail(error)
            else:
                fall_back(error)
        except Exception as error:
            fail(error)

    try:
        hosts = dict.fromkeys(_split(it).host for it in addresses.decode().split(",") if it)
        node.connections.reach_guest(name, card.decode(), list(hosts)).add_done_callback(finish)
    except Exception as error:
        fail(error)


def _close(engine: int) -> None:
    _nodes[engine].close(0)


_hooks = _library.Hooks(
    _library.Open(_open), _library.Start(_start), _library.Dial(_dial), _library.Close(_close)
)


def _close_all() -> None:
    _library.load().calls.rt_plugin_stop()
    for node in list(_nodes.values()):
        # Python must not free the engine as it ends, under the plug-in's threads.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(node))
        node.close(0 if _exit.failing() else _CLOSING_TIME)


@functools.cache
def register() -> None:
    _library.start(_hooks)
    # For a process with no server. `_open` registers it again, for a forked child.
    _exit.register(_close_all)


# ---- Seeing inside ----


def _add_traffic(total: dict[str, Any], start: dict[str, Any], end: dict[str, Any]) -> None:
    total["transport"] = end["transport"]
    for field in _BYTES:
        total[field] = total.get(field, 0) + end[field] - start[field]
    for field in ("sent", "received"):
        counts = total.setdefault(field, dict.fromkeys(end[field], 0))
        for kind in counts:
            counts[kind] += end[field][kind] - start[field][kind]


def stats() -> dict[str, Any]:
    """What this process's grpc+verbs servers have moved and are waiting for, as plain data."""
    peers: dict[str, dict[str, Any]] = {}
    pending = []
    for node in list(_nodes.values()):
        for name, start, end in node.guests.traffic():
            _add_traffic(peers.setdefault(name, {}), start, end)
        names = node.members.names
        pending += [
            {"op": it.op, "key": it.key, "step": it.step, "peer": names[it.peer], "age": it.age}
            for it in node.engine.subjects()
            if it.scope == "rdma_transport.tensorflow" and it.peer is not None
        ]
    counts = _library.counts()
    return {
        "pending": pending,
        "waiting_requests": counts.waiting_requests,
        "tensors_by_grpc": counts.tensors_by_grpc,
        "peers": peers,
    }
