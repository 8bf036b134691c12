"""One end of a link over a path, and the proof that the link takes that path."""

import collections
import os
from typing import Any

import rdma_transport as rt
from rdma_transport._cluster.launchers import LOCAL_RANKS
from rdma_transport.doctor._verify.buffers import Buffer, Shape
from rdma_transport.doctor._verify.children import Absent, Failure, Parent
from rdma_transport.doctor._verify.plan import Job

# A smaller tensor on a GPU is always staged.
LARGEST_EAGER = 64 << 10


def _open(job: Job, seconds: float, settings: dict[str, Any]) -> tuple[rt.Endpoint, str]:
    """The endpoint, and the leader's address."""
    patience = {"timeout": seconds, "connect_timeout": seconds, "peer_timeout": max(seconds, 30)}
    settings = patience | settings
    name = "leader:0" if job["leads"] else "follower:0"
    endpoint = rt.Endpoint(name=name, rank=0, size=1, **settings)
    at = "127.0.0.1:0" if job["one_host"] else None
    return endpoint, endpoint.listen(at) if job["leads"] else ""


class Control:
    """A tcp link on which the two ends keep in step, whatever becomes of the path."""

    def __init__(self, job: Job, seconds: float, parent: Parent) -> None:
        # A path may take any of the host's cards, and not only a rank's share.
        for variable in LOCAL_RANKS:
            os.environ.pop(variable, None)
        self.job, self.seconds = job, seconds
        self._endpoint, address = _open(job, seconds, {"transport": "tcp"})
        if job["leads"]:
            parent.tell("address", address)
        elif address := parent.hear():
            self._endpoint.connect(address)
        else:
            raise rt.PeerLostError("the other end did not start")
        self._peer = _greet(self._endpoint, job)

    def swap(self, text: str = "") -> str:
        """Returns the other end's text, once it has come this far too."""
        self._endpoint.send("text", text.encode(), self._peer)
        return str(self._endpoint.recv("text", self._peer).tobytes().decode())

    def agree(self, number: float) -> float:
        """The leader's number."""
        theirs = float(self.swap(repr(float(number))))
        return number if self.job["leads"] else theirs


def _greet(endpoint: rt.Endpoint, job: Job) -> str:
    """The other end's name. The follower has connected."""
    if job["leads"]:
        greeting = endpoint.irecv("hello")
        greeting.wait()
        return str(greeting.peer)
    if not (guests := endpoint.guests):
        raise rt.PeerLostError("the other end has left")
    endpoint.send("hello", True, guests[0])
    return guests[0]


class Link:
    """The link over the path itself."""

    def __init__(self, control: Control, **settings: object) -> None:
        self._control = control
        self._job = job = control.job
        self.gpu: int | None = job["settings"].get("cuda_device")
        self.endpoint, address = _open(job, control.seconds, job["settings"] | settings)
        address = control.swap(address)
        if not job["leads"]:
            self.endpoint.connect(address)
        # Waiting here, the leader learns at once if the follower has failed to connect.
        control.swap()
        self.peer = _greet(self.endpoint, job)

    def close(self) -> None:
        self._control.swap()
        self.endpoint.close(0)

    def buffer(self, shape: Shape, kind: str, offset: int = 0) -> Buffer:
        return Buffer(shape, kind, self.gpu, offset)

    def send(self, source: Buffer, step: int | None = None) -> rt.Transfer:
        return self.endpoint.isend("tensor", source.tensor, self.peer, step=step)

    def receive(self, out: Buffer | None, step: int | None = None) -> rt.Transfer:
        return self.endpoint.irecv("tensor", self.peer, step=step, out=out and out.tensor)

    def stats(self) -> dict[str, Any]:
        if (stats := self.endpoint.stats()["peers"].get(self.peer)) is None:
            raise rt.PeerLostError("the other end has left")
        return dict(stats)

    def gpu_bytes(self) -> int:
        """Those that have taken the GPU path that is being verified."""
        gpu = self.stats().get("gpu") if self._job["gpu_path"] else None
        return int(gpu["bytes"][self._job["gpu_path"]]) if gpu else 0

    def prove_gpu_path(self, expected: int, *, first: bool = False) -> None:
        """A path that the very first tensor cannot take is one that the hardware lacks."""
        wanted = self._job["gpu_path"]
        gpu = self.stats()["gpu"] if wanted and self.gpu_bytes() < expected else None
        if wanted and first:
            # Either end may have the reason, and loses it once the other has left.
            self._control.swap()
        if gpu:
            if first and wanted != "staged":
                raise Absent(gpu["why"])
            raise Failure(f"a tensor did not go by {wanted}, but by {gpu['path']}: {gpu['why']}")

    def prove_route(self, rails: int | None = None) -> list[str]:
        """Returns the devices that have carried the payload."""
        stats, settings = self.stats(), self._job["settings"]
        rails = rails or self._job["rails"]
        if stats["transport"] != settings["transport"]:
            raise Failure(f"the link is {stats['transport']}, not {settings['transport']}")
        lanes = stats["lanes"]
        if down := [lane["device"] for lane in lanes if not lane["up"]]:
            raise Failure(f"{', '.join(down)} went down")
        # A standby carries only probes and heartbeats.
        least = stats["bytes_sent"] / 100
        used = [lane["device"] for lane in lanes if lane["bytes_sent"] > least]
        named = [card.partition(":")[0] for card in settings.get("verbs_device", used)]
        strays = collections.Counter(used) - collections.Counter(named)
        on_cards = settings["transport"] in ("verbs", "ofi") and stats["bytes_sent"]
        if on_cards and (strays or len(used) < rails):
            raise Failure(
                f"the payload went by {', '.join(used) or 'no card'}, and not by "
                f"{rails} of {', '.join(named)}"
            )
        return used
