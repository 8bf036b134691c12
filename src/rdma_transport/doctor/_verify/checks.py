"""The checked transfers. Both ends of a path run the same code, in step."""

import contextlib
import itertools
import time
from typing import Any

import rdma_transport as rt
from rdma_transport.doctor._verify.buffers import KINDS, Buffer, Shape, compare, pattern
from rdma_transport.doctor._verify.children import Failure, Parent
from rdma_transport.doctor._verify.link import LARGEST_EAGER, Control, Link

_KIB, _MIB = 1 << 10, 1 << 20
# The core changes method at powers of two up to 16 MiB, and at these sizes: inline data, a slot of
# a card, a batch, a chunk of the ring, tcp's read-ahead, and a frame.
_THRESHOLDS = (224, 8 * _KIB + 512, 60 * _KIB, 64 * _KIB - 64, 68 * _KIB, 96 * _KIB)
SIZES = sorted(
    {size + off for size in (*_THRESHOLDS, *(1 << it for it in range(25))) for off in (-1, 0, 1)}
)
# Rows of 4 KiB or more are written or read one by one.
_STRIDED = [Shape(width, 17) for width in (3, 513, 4095, 4096, 4097, 65537)]
_OFFSETS = (0, 1, 7, 63, 4095)
# Up to here, each size is tried in each kind of memory. Above, the kinds take turns.
_THRICE = 128 * _KIB + 1
# Larger sizes are tried while there is time.
_ALWAYS = _MIB + 1
_AT_RECEIVER = ("cancelling a receive", "aborting a receive")
_AT_SENDER = ("cancelling a send", "aborting a send")
# A cancel that has no answer in a thirtieth of peer_timeout cuts the link. A frozen sender is meant
# to meet that, and one that only waits for a processor is not.
_SHORT_PEER_TIMEOUT, _LONG_PEER_TIMEOUT = 30, 600
# Enough tensors to outlast a close on the fastest card.
_STREAM = 64
_FROZEN_SECONDS = 1.6
_SETTLING_SECONDS = 0.2
_WRONG = "wrong bytes arrived"
_LATE = "late bytes landed in memory that was given back"


def _has_arrived(transfer: rt.Transfer) -> bool:
    """Waits for its end."""
    try:
        transfer.wait()
    except (rt.TransferCancelledError, rt.StepAbortedError):
        return False
    return True


class Checks:
    def __init__(self, control: Control, parent: Parent) -> None:
        self._control = control
        self._parent = parent
        self._leads = control.job["leads"]
        self._serials = itertools.count()
        self._given_back: list[tuple[str, Buffer]] = []
        self._facts = {"transfers": 0, "largest": 0, "cut_short": 0}

    def run(self, deadline: float) -> dict[str, Any]:
        self._parent.begin("linking")
        link = Link(self._control)
        self._prove_path(link)
        size = self._sweep(link, (2 * time.monotonic() + deadline) / 3)
        link.prove_route()
        link.close()
        self._interrupt_in_every_way(Shape(size))
        # Between two hosts, each has its own card to stop the late write.
        for receives in [self._leads, not self._leads][: 2 - self._control.job["one_host"]]:
            self._close_in_mid_stream(receives, Shape(size))
            self._freeze_sender(receives, Shape(size))
        for doing, buffer in self._given_back:
            self._parent.begin(doing)
            buffer.check(None, _LATE)
        return self._facts

    # ---- Whole transfers ----

    def _exchange(self, link: Link, shape: Shape, source_kind: str, out_kind: str | None) -> None:
        """One tensor each way at once. With no `out_kind` the library allocates."""
        serial = next(self._serials)
        mine, theirs = (pattern(shape, 2 * serial + it) for it in (self._leads, not self._leads))
        source = link.buffer(shape, source_kind, _OFFSETS[serial % 5]).fill(mine)
        out = link.buffer(shape, out_kind, _OFFSETS[serial // 5 % 5]).fill() if out_kind else None
        received, _ = rt.wait_all([link.receive(out), link.send(source)])
        if out:
            out.check(theirs, _WRONG)
        else:
            compare(received, theirs, _WRONG)
        self._facts["transfers"] += 1

    def _prove_path(self, link: Link) -> None:
        """One way at a time, since a link keeps only its latest reason for a GPU's path."""
        self._parent.begin("sending the first tensor")
        shape = Shape(_MIB)
        content = pattern(shape, 2 * next(self._serials))
        for count, receives in enumerate([self._leads, not self._leads], 1):
            buffer = link.buffer(shape, "rt.empty").fill(None if receives else content)
            (link.receive if receives else link.send)(buffer).wait()
            if receives:
                buffer.check(content, _WRONG)
            link.prove_gpu_path(count * _MIB, first=True)
        self._facts["transfers"] += 1
        link.prove_route(rails=1)
        stats = link.stats()
        if stats["transport"] == "verbs" and link.gpu is None and stats["bytes_staged"] >= _MIB:
            raise Failure("it was copied in messages, and not written by RDMA; see 'ulimit -l'")

    def _sweep(self, link: Link, deadline: float) -> int:
        """Returns a size that takes long enough to be interrupted, and no longer."""
        # Without `out` a tensor lands on the host, which is not the GPU's path.
        out_kinds = itertools.cycle([*KINDS, None] if link.gpu is None else KINDS)
        source_kinds = itertools.cycle(KINDS)
        suitable, seconds = _ALWAYS, 0.0
        for shape in [*_STRIDED, *map(Shape, SIZES)]:
            in_time = time.monotonic() + 4 * seconds < deadline
            if shape.width > _ALWAYS and not self._control.agree(in_time):
                break
            started = time.monotonic()
            for _ in range(len(KINDS) if shape.size <= _THRICE else 1):
                source_kind, out_kind = next(source_kinds), next(out_kinds)
                self._parent.begin(
                    f"sending {shape} from {source_kind} to {out_kind or 'new'} memory"
                )
                before = link.gpu_bytes()
                self._exchange(link, shape, source_kind, out_kind)
                if shape.rows == 1 and shape.size > LARGEST_EAGER:
                    link.prove_gpu_path(before + 2 * shape.size)
            seconds = time.monotonic() - started
            self._facts["largest"] = shape.size
            if _ALWAYS < shape.size <= 8 * _MIB + 1 and seconds < 0.1:
                suitable = shape.size
        return int(self._control.agree(suitable))

    # ---- Transfers that are cut short ----

    def _give_back(self, out: Buffer) -> None:
        """Reuses the memory as its owner may, and keeps it to look at last."""
        self._given_back.append((self._parent.doing, out.fill()))

    def _interrupt_in_every_way(self, shape: Shape) -> None:
        self._parent.begin(f"sending {shape}")
        link = Link(self._control, peer_timeout=_LONG_PEER_TIMEOUT)
        seconds = self._control.agree(self._interrupt(link, shape, "", 0, self._leads))
        # Before the send, then as it starts, and in its middle.
        cases: list[tuple[str, float | None]] = [(how, None) for how in _AT_RECEIVER]
        cases += [(how, it * seconds) for how in _AT_RECEIVER + _AT_SENDER for it in (0, 0.3, 0.6)]
        for index, (how, delay) in enumerate(cases):
            self._parent.begin(f"{how} of {shape}")
            self._interrupt(link, shape, how, delay, receives=self._leads == index % 2)
        link.prove_route(rails=1)
        link.close()

    def _interrupt(
        self, link: Link, shape: Shape, how: str, delay: float | None, receives: bool
    ) -> float:
        """Returns the seconds that the transfer took."""
        step = next(self._serials)
        content = pattern(shape, 2 * step)
        # Memory from rt.empty stays registered, so the card would take a late write to it.
        kind = KINDS[step // 2 % 2]
        buffer = link.buffer(shape, kind, 1).fill(None if receives else content)
        acts = how in (_AT_RECEIVER if receives else _AT_SENDER)

        def act() -> None:
            if how.startswith("cancelling"):
                transfer.cancel()
            else:
                link.endpoint.abort(step, "a check of the doctor's")

        if receives:
            transfer = link.receive(buffer, step)
        if acts and delay is None:
            act()
        self._control.swap()
        started = time.monotonic()
        if not receives:
            transfer = link.send(buffer, step)
        if acts and delay is not None:
            time.sleep(delay)
            act()
        if not receives:
            arrived = _has_arrived(transfer)
            seconds = time.monotonic() - started
            # A read of the source after this would show at the receiver.
            buffer.fill()
            if how == "cancelling a send":
                self._control.swap("" if arrived else "withdrawn")
            return seconds
        if how == "cancelling a send" and self._control.swap():
            transfer.cancel()
        arrived = _has_arrived(transfer)
        seconds = time.monotonic() - started
        if arrived and delay is None:
            raise Failure("the receive went on all the same")
        if arrived:
            buffer.check(content, _WRONG)
        self._give_back(buffer)
        self._facts["cut_short"] += not arrived
        if how == "cancelling a receive" and not arrived:
            again = link.buffer(shape, kind).fill()
            link.receive(again, step).wait()
            again.check(content, f"{_WRONG} at the next receive")
        return seconds

    def _close_in_mid_stream(self, receives: bool, shape: Shape) -> None:
        """Writes are on their way as the receiver closes, so only its card can stop them."""
        self._parent.begin("closing in the middle of a stream")
        link = Link(self._control)
        content = pattern(shape, 2 * next(self._serials))
        buffer = link.buffer(shape, "rt.empty").fill(None if receives else content)
        self._control.swap()
        stream = [(link.receive if receives else link.send)(buffer) for _ in range(_STREAM)]
        if receives:
            stream[0].wait()
            link.endpoint.close(0)
            self._give_back(buffer)
            self._facts["cut_short"] += bool(stream[-1].exception())
        else:
            with contextlib.suppress(rt.PeerLostError, rt.TransferCancelledError):
                rt.wait_all(stream)
        link.close()

    def _freeze_sender(self, receives: bool, shape: Shape) -> None:
        """The sender wakes to a request for a tensor, after the receiver has given up on it."""
        self._parent.begin("giving up on a frozen sender")
        link = Link(self._control, peer_timeout=_SHORT_PEER_TIMEOUT)
        content = pattern(shape, 2 * next(self._serials))
        buffer = link.buffer(shape, "rt.empty").fill(None if receives else content)
        if receives:
            self._control.swap()
            time.sleep(_SETTLING_SECONDS)
            try:
                rt.wait_all([link.receive(buffer)], 0.1)
            except (rt.TransferTimeoutError, rt.PeerLostError):
                self._facts["cut_short"] += 1
            else:
                # On shm the receiver can read the tensor by itself.
                buffer.check(content, _WRONG)
            self._give_back(buffer)
        else:
            transfer = link.send(buffer)
            self._control.swap()
            self._parent.freeze(_FROZEN_SECONDS)
            with contextlib.suppress(rt.TransferTimeoutError, rt.PeerLostError):
                transfer.wait(_SETTLING_SECONDS)
        link.close()
