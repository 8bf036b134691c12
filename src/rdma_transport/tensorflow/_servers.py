"""What the plug-in asks of Python for a grpc+verbs server. No tensor passes through here."""

import ctypes
import functools
import logging
import threading
from typing import Any

from rdma_transport import ConfigError, interop
from rdma_transport.tensorflow import _library
from rdma_transport.tensorflow._node import Blocked, Node, split, task_of

# TensorFlow's codes.
_OK, _FAILED_PRECONDITION, _UNAVAILABLE = 0, 9, 14
# The plug-in's kBlocked.
_BLOCKED = -2

logger = logging.getLogger("rdma_transport")

# By engine. The plug-in's threads use an engine until the process ends, so none is ever removed.
_nodes: dict[int, Node] = {}
_exchanges: dict[int, int] = {}
# The tasks and ports of which a warning has told, each with the call that logged it.
_blocked: dict[tuple[str, bytes], object] = {}


def _for_c(text: str) -> bytes:
    return text.replace("\0", " ").encode(errors="replace")[:2000].decode(errors="ignore").encode()


def _make_node(encoded: bytes) -> Node:
    import tensorflow as tf

    server = tf.train.ServerDef.FromString(encoded)
    cluster = {
        f"{job.name}:{index}": split(address)
        for job in server.cluster.job
        for index, address in job.tasks.items()
    }
    name = f"{server.job_name}:{server.task_index}"
    if name not in cluster:
        raise ConfigError(f"the cluster has no task {name}")
    return Node(name, server.port or cluster[name][1], list(cluster.values()))


# ---- What the plug-in calls. ctypes would swallow an exception, so each reports its own. ----


def _open(definition: int, length: int, answer: Any) -> None:
    opening = answer.contents
    try:
        node = _make_node(ctypes.string_at(definition, length))
    except BaseException as error:
        opening.problem = _for_c(str(error) or repr(error))
        return
    engine = _library.handle_of(node.endpoint)
    _nodes[engine] = node
    interop.at_exit(_stop)
    # Anyone can ask for the card, so it has no token, and callers prove the usual key.
    opening.card = str(node.port).encode()
    opening.engine = engine


def _start(engine: int, exchange: int) -> None:
    _exchanges[engine] = exchange
    _nodes[engine].start(functools.partial(_library.load().calls.rt_plugin_linked, exchange))


def _dial(engine: int, route: bytes, task: bytes, card: bytes, addresses: bytes) -> None:
    node = _nodes[engine]
    report = functools.partial(_library.load().calls.rt_plugin_dialled, _exchanges[engine], route)
    name = task.decode(errors="replace")

    def fail(error: Exception) -> None:
        problem = f"rdma_transport: {node.endpoint.name} has no link to {name}: {error}"
        lasting = isinstance(error, ConfigError)
        report(0, _FAILED_PRECONDITION if lasting else _UNAVAILABLE, _for_c(problem))

    def fall_back(error: Blocked) -> None:
        mine = object()
        if _blocked.setdefault((name, card), mine) is mine:
            logger.warning(
                "%s gets the tensors of %s by gRPC, which is slower, since it cannot reach that "
                "task's link port (%s); open that port, or set RDMA_TRANSPORT_PORTS on every task "
                "to a range that is open",
                *(node.endpoint.name, name, error),
            )
        report(_BLOCKED, _OK, b"")

    def dial() -> None:
        try:
            hosts = dict.fromkeys(split(it)[0] for it in addresses.decode().split(",") if it)
            report(node.dial(name, int(card), list(hosts)), _OK, b"")
        except Blocked as error:
            # The card has just come over gRPC. If the task has died since, gRPC will say so.
            if node.endpoint.transport == "auto":
                fall_back(error)
            else:
                fail(error)
        except Exception as error:
            fail(error)

    try:
        # A thread of TensorFlow's must not be inside Python when that ends.
        threading.Thread(target=dial, name="rdma_transport dial", daemon=True).start()
    except RuntimeError as error:
        fail(error)


def _close(engine: int) -> None:
    _nodes[engine].endpoint.close(0)


_hooks = _library.Hooks(
    _library.Open(_open), _library.Start(_start), _library.Dial(_dial), _library.Close(_close)
)


def _stop() -> None:
    _library.load().calls.rt_plugin_stop()


@functools.cache
def register() -> None:
    _library.start(_hooks)
    # For a process with no server. `_open` registers it again, for a forked child.
    interop.at_exit(_stop)


# ---- Seeing inside ----


def stats() -> dict[str, Any]:
    """What this process's grpc+verbs servers have moved and are waiting for, as plain data."""
    peers: dict[str, dict[str, Any]] = {}
    pending = []
    for node in list(_nodes.values()):
        node.count_traffic(peers)
        pending += [
            {**it, "peer": task_of(it["peer"])}
            for it in node.endpoint.stats()["pending"]
            if it.pop("scope", "") == "rdma_transport.tensorflow"
        ]
    counts = _library.counts()
    return {
        "pending": pending,
        "waiting_requests": counts.waiting_requests,
        "tensors_by_grpc": counts.tensors_by_grpc,
        "peers": peers,
    }
