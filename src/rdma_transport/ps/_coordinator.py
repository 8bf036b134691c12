"""Decides, for all the servers, which gradients make each step and whether it counts."""

import math
import time
from typing import Any

import rdma_transport as rt
from rdma_transport.ps import _messages
from rdma_transport.ps._checkpoint import Checkpoint
from rdma_transport.ps._checkpoint_file import CheckpointError
from rdma_transport.ps._checkpoints import Folder
from rdma_transport.ps._control import ControlChannel
from rdma_transport.ps._history import History, changes_of
from rdma_transport.ps._membership import Member, Membership, Policy, Request
from rdma_transport.ps._messages import Message, Pull, Push, logger
from rdma_transport.ps._optimizers import Optimizer, unused_patterns, why_not_sparse
from rdma_transport.ps._schema import Schema, differences, names_of

# A worker that lags by more steps than this, beyond two for each worker, pulls everything.
_SPARE_HISTORY = 16


def _request_of(member: Member) -> Request:
    assert member.request
    return member.request


def _push_of(member: Member) -> list[str]:
    it = _request_of(member)
    return _messages.pack(Push(member.name, it.ticket, it.dense, it.sparse, it.assigned))


class Coordinator:
    """It runs on a thread of the first server, and never touches a tensor."""

    _history: History

    def __init__(
        self, endpoint: rt.Endpoint, optimizer: Optimizer, policy: Policy, folder: Folder | None
    ) -> None:
        servers, workers = _messages.roles(endpoint, "ps", listens=True)
        self._optimizer = optimizer
        self._name = endpoint.name
        self._policy = policy
        self._folder = folder
        self._membership = Membership(workers, policy)
        self._control = ControlChannel(endpoint, servers, self._membership)
        self._schema: Schema | None = None
        # What a worker is told with its first values.
        self._terms: dict[str, Any] = {}
        # A checkpoint of version 1, until a worker has joined. It may lack a module's buffers.
        self._incomplete: Checkpoint | None = None
        self._origin = ""
        self._step = 0
        self._saved_step: int | None = None
        # Includes workers of an earlier run that this cluster does not have.
        self._applied: dict[str, int] = {}

    def run(self) -> None:
        """Any error is raised by every server, this one included."""
        failure = None
        try:
            hellos = self._compare_servers()
            self._control.order("begin", job=self._control.job)
            self._resume()
            if hellos[self._name]["address"]:
                self._control.admit_guests([it["address"] for it in hellos.values()][1:])
            self._train()
        except Exception as error:
            if not isinstance(error, rt.TransportError):
                logger.exception("the coordinator on %s failed", self._name)
            failure = _messages.describe_error(error, self._name)
        finally:
            self._control.hang_up(failure)

    def _compare_servers(self) -> dict[str, Message]:
        hellos = self._control.reports("call serve")
        ours = hellos[self._name]["settings"]
        for server, hello in hellos.items():
            for setting, value in hello["settings"].items():
                if value != ours[setting]:
                    raise rt.ConfigError(
                        f"the servers differ in {setting}: {self._name} has {ours[setting]}, "
                        f"and {server} has {value}",
                        peer=server,
                    )
        return hellos

    def _resume(self) -> None:
        if not self._folder:
            return
        # Found now, and not after the first thousand steps.
        self._control.order("probe", draft=self._folder.begin(0))
        try:
            self._control.reports("look at the checkpoint folder")
        finally:
            self._folder.sweep()
        if found := self._folder.newest():
            self._control.order("load", checkpoint=found.path.name)
            self._control.reports(f"read {found.path}")
            self._step = self._saved_step = found.step
            self._hold(found.schema, f"the checkpoint {found.path}")
            self._incomplete = found if found.version == 1 else None
            self._applied = found.local_steps
            for member in self._membership.members.values():
                self._membership.set_applied(member, self._applied.get(member.name, 0))
            logger.warning(
                "%s resumes at step %d from %s, in place of the workers' initial values; to start "
                "from those, give another checkpoint_dir",
                *(self._name, self._step, found.path),
            )
            if not found.is_finite:
                logger.warning(
                    "%s has values that are not finite; move it away to resume from the one before",
                    found.path,
                )

    def _hold(self, schema: Schema, origin: str) -> None:
        self._schema, self._origin = schema, origin
        names = names_of(schema)
        self._history = History(names, self._step)
        no_sparse: dict[str, int] = {}
        for name, bit in names.bits.items():
            if why := why_not_sparse(self._optimizer, name):
                no_sparse[why] = no_sparse.get(why, 0) | bit
        masks = {why: f"{mask:x}" for why, mask in no_sparse.items()}
        self._terms = {"mode": self._policy.mode, "no_sparse": masks}
        for pattern in unused_patterns(self._optimizer, list(names.bits)):
            logger.warning("%s: the group %r matches no parameter", self._name, pattern)

    def _train(self) -> None:
        while not self._membership.is_over(time.monotonic()):
            if self._seed() if self._schema is None else self._work():
                continue
            try:
                self._control.listen(self._describe_wait)
            except rt.TransferTimeoutError:
                self._save_if_possible()
                raise
        if absent := self._membership.remaining():
            logger.warning("%s ends the job without %s", self._name, ", ".join(map(str, absent)))
        self._save()

    def _describe_wait(self) -> str:
        return self._membership.describe_wait(self._step, self._schema is not None)

    # ---- Serving the workers ----

    def _seed(self) -> bool:
        seeder = self._membership.seeder(time.monotonic())
        if seeder is None:
            return False
        request = _request_of(seeder)
        assert request.schema
        if request.kind == "join":
            if error := self._check(seeder):
                self._control.refuse(seeder, error)
                return True
            # Its request stays, so that nobody else is asked meanwhile.
            self._control.tell(seeder.name, request.ticket, "seed")
            self._membership.set_kind(seeder, "asked")
        if request.kind == "asked":
            return False
        self._control.order("seed", schema=request.schema, push=_push_of(seeder))
        if self._all_received([seeder]) is not None:
            if older := self._incomplete:
                self._control.order("load", checkpoint=older.path.name, over_seed=True)
                self._control.reports(f"read {older.path}")
            self._hold(request.schema, self._origin if older else seeder.name)
            self._incomplete = None
            if seeder.request is request:
                self._membership.set_kind(seeder, "pull")
        return True

    def _work(self) -> bool:
        """False if there is nothing to do."""
        self._admit()
        if self._schema is None:
            return True
        now = time.monotonic()
        if pulling := self._membership.next_pulls(now):
            pulls = self._pulls_of(pulling)
            self._control.order("lend", pulls=list(map(_messages.pack, pulls.values())))
            for member, pull in pulls.items():
                self._confirm(member, pull)
        if pushing := self._membership.next_step(now):
            self._take_step(pushing)
        return bool(pushing)

    def _check(self, member: Member) -> rt.TransportError | None:
        """Why it cannot join."""
        request = _request_of(member)
        assert request.schema
        ours, theirs = self._incomplete.schema if self._incomplete else self._schema, request.schema
        if self._incomplete and ours:
            lacking = set(request.untrained).difference(ours["model"])
            model = {name: it for name, it in theirs["model"].items() if name not in lacking}
            theirs = {**theirs, "model": model}
        if ours and (found := differences(theirs, ours, member.name, self._origin)):
            return rt.TensorMismatchError(f"the parameters differ: {found}", peer=member.name)
        for name in theirs["tables"]:
            if why := why_not_sparse(self._optimizer, name):
                return rt.ConfigError(f"the table {name!r} has only sparse gradients, and {why}")
        return None

    def _admit(self) -> None:
        for member in self._membership.asking("join", "seed"):
            request = _request_of(member)
            if error := self._check(member):
                self._control.refuse(member, error)
            elif self._incomplete and request.schema != self._schema:
                # The servers start again from a worker's values, and read the checkpoint over them.
                self._schema = None
                return
            elif request.kind == "seed":
                self._decline(member)
            else:
                self._incomplete = None
                self._membership.set_kind(member, "pull")
        for member in self._membership.take_new_pushes() if self._policy.mode == "sync" else []:
            basis = _request_of(member).basis
            if basis != self._step:
                logger.info("step %d was taken without the gradient of %s", basis, member.name)
                self._decline(member)

    def _decline(self, member: Member) -> None:
        unapplied = self._history.assigned_alone(_request_of(member))
        self._control.revoke(member, "the tensors came too late")
        self._control.answer(member, "late", unapplied=f"{unapplied:x}")

    def _pulls_of(
        self, members: list[Member], coming: tuple[int, int] = (0, 0)
    ) -> dict[Member, Pull]:
        pulls = {}
        for member in members:
            request = _request_of(member)
            whole, rows = self._history.needs(request, coming)
            pulls[member] = Pull(member.name, request.ticket, whole, rows, request.basis)
        return pulls

    def _take_step(self, pushing: list[Member]) -> None:
        now = time.monotonic()
        requests = list(map(_request_of, pushing))
        changes = changes_of(requests)
        pulling = [it for it in pushing if self._membership.may_pull_after_push(it, now)]
        pulls = self._pulls_of(pulling, changes)
        self._control.order(
            "prepare",
            step=self._step,
            pushes=list(map(_push_of, pushing)),
            pulls=list(map(_messages.pack, pulls.values())),
        )
        reports = self._all_received(pushing)
        if reports is None:
            self._control.order("undo")
            return
        self._control.order("commit", scale=self._scale(reports), forget_before=self._history.first)
        self._history.record(requests, _SPARE_HISTORY + 2 * len(self._membership.members))
        self._step += 1
        for member, request in zip(pushing, requests, strict=True):
            self._membership.set_applied(member, member.applied + 1)
            if member.request is not request:
                continue
            if member in pulls:
                self._confirm(member, pulls[member])
            else:
                self._membership.set_kind(member, "pull")
        if self._folder and self._step % self._folder.every == 0:
            self._save_if_possible()

    def _scale(self, reports: list[Message]) -> float:
        """As `torch.nn.utils.clip_grad_norm_`, under which a NaN spreads to every gradient."""
        if self._policy.clip_norm is None:
            return 1.0
        norm = math.sqrt(sum(report["squares"] for report in reports))
        return min(self._policy.clip_norm / (norm + 1e-6), 1.0)

    def _all_received(self, senders: list[Member]) -> list[Message] | None:
        """The servers' reports. If None, those who are still there are told to send again."""
        requests = [member.request for member in senders]
        reports = self._control.reports(f"receive step {self._step}")
        trouble = next(filter(None, (report["trouble"] for report in reports.values())), None)
        if trouble:
            logger.warning("%s takes back step %d: %s", self._name, self._step, trouble)
            for member, request in zip(senders, requests, strict=True):
                if member.request is request:
                    self._control.revoke(member, "the step is being repeated")
                    self._control.answer(member, "again")
        return None if trouble else list(reports.values())

    def _confirm(self, member: Member, pull: Pull) -> None:
        self._control.answer(
            member,
            "done",
            step=self._step,
            applied=member.applied - (member.head_start or 0),
            whole=f"{pull.whole:x}",
            rows=f"{pull.rows:x}",
            **({} if _request_of(member).intact else self._terms),
        )

    # ---- Checkpoints ----

    def _save_if_possible(self) -> None:
        """A full disk should not cost what has been trained since the last checkpoint."""
        if error := self._try_to_save():
            logger.error("%s goes on without a checkpoint: %s", self._name, error)

    def _save(self) -> None:
        if error := self._try_to_save():
            raise error

    def _try_to_save(self) -> rt.TransportError | None:
        if not self._folder or self._schema is None or self._saved_step == self._step:
            return None
        members = self._membership.members.values()
        self._applied |= {it.name: it.applied for it in members if it.head_start is None}
        try:
            draft = self._folder.begin(self._step)
            self._control.order("save", draft=draft, step=self._step, local_steps=self._applied)
            reports = self._control.reports(f"save step {self._step}")
            for report in reports.values():
                if report["trouble"]:
                    raise CheckpointError(report["trouble"])
            unsound = [name for report in reports.values() for name in report["not_finite"]]
            self._folder.publish(draft, self._step, is_finite=not unsound)
        except CheckpointError as error:
            self._folder.sweep()
            return error
        if unsound:
            logger.warning(
                "%s: %r is not finite at step %d, so the last finite checkpoint is kept too",
                *(self._name, unsound[0], self._step),
            )
        self._saved_step = self._step
        return None
