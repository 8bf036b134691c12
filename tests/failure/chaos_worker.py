"""One member's part in the chaos test: random transfers, each of which is checked."""

import collections
import itertools
import random
import threading
import time
import traceback
from typing import NamedTuple

import numpy as np
from remote_process import PEER_TIMEOUT

import rdma_transport as rt
from support import SLOWNESS, pattern

# A key is the size of its tensors: eager everywhere, eager except on verbs, pooled, registered.
# The last is read on shm, and the one before it streamed.
SIZES = (64, 20_000, 100_000, 300_000 if SLOWNESS > 1 else 4_300_000)
MOST_PENDING = 24
STEP_SECONDS = 0.2 * SLOWNESS
LONGEST_CALL = PEER_TIMEOUT + 10 * SLOWNESS
POISON = 0xA5
EXPECTED = (
    rt.PeerLostError,
    rt.StepAbortedError,
    rt.TransferCancelledError,
    rt.TransferTimeoutError,
)


class Label(NamedTuple):
    """The first words of a tensor, from which the rest follows."""

    life: int
    serial: int
    src: int
    dst: int
    step: int

    def write(self, tensor):
        tensor[:] = pattern(tensor.size, self.life << 16 | self.serial & 0xFFFF)
        tensor[:40].view(np.int64)[:] = self
        return tensor

    @classmethod
    def read(cls, tensor):
        tensor = np.ascontiguousarray(tensor)
        label = cls(*tensor[:40].view(np.int64).tolist())
        whole = 0 <= label.life < 256 and (label.write(np.empty_like(tensor)) == tensor).all()
        assert whole, f"wrong bytes in a tensor of {tensor.size}, labelled {label}"
        return label


class Pending(NamedTuple):
    transfer: rt.Transfer
    memory: np.ndarray | None
    serial: int
    sending: bool


class ChaosWorker:
    def __init__(self, me, seed, life):
        self._me = me
        self._life = life
        self._random = random.Random(f"{seed}/{life}")
        self._others = [rank for rank in range(me.size) if rank != me.rank]
        self._serials = itertools.count()
        self._pending = []
        self._poisoned = collections.deque()
        self._received = []
        self._withdrawn = []
        self._endings = collections.Counter()
        self._fault = None
        self._stopping = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def report(self):
        assert self._fault is None, self._fault
        return list(self._received), list(self._withdrawn), dict(self._endings)

    def stop(self):
        self._stopping = True
        self._thread.join(2 * LONGEST_CALL)
        assert not self._thread.is_alive(), f"it hangs, with {self._me.stats()['pending']}"
        return self.report()

    def _run(self):
        actions = [self._isend, self._send, self._irecv, self._recv, self._cancel, self._abort]
        try:
            while not self._stopping:
                self._random.choices(actions, [25, 10, 40, 10, 10, 1])[0]()
                self._reap()
            while self._pending:
                self._end(self._pending[-1])
            self._check_poison(0)
        except BaseException:
            self._fault = traceback.format_exc()

    # ---- Choices ----

    def _step(self):
        """All members count steps alike, by the clock."""
        return self._random.choice([None, int(time.monotonic() / STEP_SECONDS)])

    def _memory(self, size):
        kind = self._random.choice(["plain", "plain", "strided", "shareable"])
        if kind == "shareable":
            return rt.empty(size, np.uint8)
        return np.empty(size, np.uint8) if kind == "plain" else np.empty(2 * size, np.uint8)[::2]

    def _sending(self):
        size, dst = self._random.choice(SIZES), self._random.choice(self._others)
        step, serial = self._step(), next(self._serials)
        tensor = self._memory(size)
        label = Label(self._life, serial, self._me.rank, dst, step or 0)
        tensor[:] = label.write(np.empty(size, np.uint8))
        return serial, {"key": str(size), "tensor": tensor, "dst": dst, "step": step}

    def _receiving(self):
        size, src = self._random.choice(SIZES), self._random.choice([None, *self._others * 2])
        out = self._memory(size) if self._random.random() < 0.5 else None
        return next(self._serials), {"key": str(size), "src": src, "step": self._step(), "out": out}

    # ---- Actions ----

    def _isend(self):
        serial, call = self._sending()
        self._pending.append(Pending(self._me.isend(**call), call["tensor"], serial, True))

    def _send(self):
        _, call = self._sending()
        try:
            self._me.send(**call, timeout=0.002)
        except EXPECTED as error:
            self._endings[type(error).__name__] += 1
        self._poison(call["tensor"])

    def _irecv(self):
        serial, call = self._receiving()
        self._pending.append(Pending(self._me.irecv(**call), call["out"], serial, False))

    def _recv(self):
        serial, call = self._receiving()
        try:
            tensor = self._me.recv(**call, timeout=0.002)
        except EXPECTED as error:
            self._endings[type(error).__name__] += 1
        else:
            self._accept(tensor, serial, call["key"], call["src"], call["step"])
        self._poison(call["out"])

    def _cancel(self):
        if self._pending:
            self._end(self._random.choice(self._pending))

    def _abort(self):
        # Mostly an old step, which also clears away what nobody claimed in it.
        now = int(time.monotonic() / STEP_SECONDS)
        for step in range(now - 5, now + (self._random.random() < 0.05)):
            self._me.abort(step, "chaos")

    # ---- Checks ----

    def _reap(self):
        for pending in [it for it in self._pending if it.transfer.done()]:
            self._end(pending)
        while len(self._pending) > MOST_PENDING:
            self._end(self._pending[0])

    def _end(self, pending):
        self._pending[:] = [other for other in self._pending if other is not pending]
        transfer = pending.transfer
        if transfer.cancel() and pending.sending:
            self._withdrawn.append((self._life, pending.serial))
        try:
            tensor = transfer.wait(LONGEST_CALL)
        except EXPECTED as error:
            assert transfer.done(), f"{transfer} hangs"
            self._endings[type(error).__name__] += 1
        else:
            if not pending.sending:
                src = self._me.members.index(transfer.peer)
                self._accept(tensor, pending.serial, transfer.key, src, transfer.step)
        self._poison(pending.memory)

    def _accept(self, tensor, serial, key, src, step):
        label = Label.read(tensor)
        assert (tensor.size, label.dst, label.step) == (int(key), self._me.rank, step or 0)
        assert src in (None, label.src)
        self._received.append((serial, key, label))

    def _poison(self, memory):
        """A late read of it then gives some receiver wrong bytes, and a late write shows here."""
        if memory is not None:
            memory[:] = POISON
            self._poisoned.append(memory)
            self._check_poison(50)

    def _check_poison(self, kept):
        while len(self._poisoned) > kept:
            untouched = (self._poisoned.popleft() == POISON).all()
            assert untouched, "memory was written to after its transfer had ended"
