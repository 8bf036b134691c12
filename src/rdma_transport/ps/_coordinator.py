"""Decides, for all the servers, which gradients make each step and whether it counts."""

import time

import rdma_transport as rt
from rdma_transport.ps import _messages
from rdma_transport.ps._checkpoint_file import CheckpointError
from rdma_transport.ps._checkpoints import Folder
from rdma_transport.ps._control import ControlChannel
from rdma_transport.ps._layout import Model, differences
from rdma_transport.ps._membership import Member, Membership, Policy, Request
from rdma_transport.ps._messages import Ticket, logger


def _request_of(member: Member) -> Request:
    assert member.request
    return member.request


def _tickets(members: list[Member]) -> list[Ticket]:
    return [(member.name, _request_of(member).ticket) for member in members]


class Coordinator:
    """It runs on a thread of the first server, and never touches a tensor."""

    def __init__(self, endpoint: rt.Endpoint, policy: Policy, folder: Folder | None) -> None:
        servers, workers = _messages.roles(endpoint, "ps")
        self._name = endpoint.name
        self._policy = policy
        self._folder = folder
        self._membership = Membership(workers, policy)
        self._control = ControlChannel(endpoint, servers, self._membership)
        self._model: Model | None = None
        self._origin = ""
        self._step = 0
        self._saved_step: int | None = None
        # Includes workers of an earlier run that this cluster does not have.
        self._applied: dict[str, int] = {}

    def run(self) -> None:
        """Any error is raised by every server, this one included."""
        failure = None
        try:
            self._compare_servers()
            self._control.order("begin")
            self._resume()
            self._train()
        except Exception as error:
            if not isinstance(error, rt.TransportError):
                logger.exception("the coordinator on %s failed", self._name)
            failure = _messages.describe_error(error, self._name)
        finally:
            self._control.hang_up(failure)

    def _compare_servers(self) -> None:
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
            self._model, self._origin = found.model, f"the checkpoint {found.path}"
            self._step = self._saved_step = found.step
            self._applied = found.local_steps
            for member in self._membership.members.values():
                self._membership.set_applied(member, self._applied.get(member.name, 0))
            logger.info("%s resumes at step %d from %s", self._name, self._step, found.path)

    def _train(self) -> None:
        while not self._membership.is_over(time.monotonic()):
            if self._seed() if self._model is None else self._work():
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
        return self._membership.describe_wait(self._step, self._model is not None)

    # ---- Serving the workers ----

    def _seed(self) -> bool:
        seeder = self._membership.seeder(time.monotonic())
        if seeder is None:
            return False
        request = _request_of(seeder)
        if request.kind == "join":
            # Its request stays, so that nobody else is asked meanwhile.
            self._control.tell(seeder.name, request.ticket, "seed")
            self._membership.set_kind(seeder, "asked")
        if request.kind == "asked":
            return False
        self._control.order("seed", model=request.model, ticket=_tickets([seeder])[0])
        if self._all_received([seeder]):
            self._model, self._origin = request.model, seeder.name
            if seeder.request is request:
                self._membership.set_kind(seeder, "pull")
        return True

    def _work(self) -> bool:
        """False if there is nothing to do."""
        self._admit()
        now = time.monotonic()
        if pulling := self._membership.next_pulls(now):
            self._control.order("lend", pulls=_tickets(pulling))
            for member in pulling:
                self._confirm(member)
        if pushing := self._membership.next_step(now):
            self._take_step(pushing)
        return bool(pushing)

    def _admit(self) -> None:
        assert self._model is not None
        for member in self._membership.asking("join", "seed"):
            request = _request_of(member)
            if found := differences(request.model, self._model, member.name, self._origin):
                error = rt.TensorMismatchError(f"the parameters differ: {found}", peer=member.name)
                self._control.refuse(member, error)
            elif request.kind == "seed":
                self._decline(member)
            else:
                self._membership.set_kind(member, "pull")
        for member in self._membership.take_new_pushes() if self._policy.mode == "sync" else []:
            basis = _request_of(member).basis
            if basis != self._step:
                logger.info("step %d was taken without the gradient of %s", basis, member.name)
                self._decline(member)

    def _decline(self, member: Member) -> None:
        self._control.revoke(member, "the tensors came too late")
        self._control.answer(member, "late")

    def _take_step(self, pushing: list[Member]) -> None:
        now = time.monotonic()
        pulling = [it for it in pushing if self._membership.may_pull_after_push(it, now)]
        requests = [member.request for member in pushing]
        self._control.order(
            "prepare", step=self._step, pushes=_tickets(pushing), pulls=_tickets(pulling)
        )
        if not self._all_received(pushing):
            self._control.order("undo")
            return
        self._control.order("commit")
        self._step += 1
        answered = set(pulling)
        for member, request in zip(pushing, requests, strict=True):
            self._membership.set_applied(member, member.applied + 1)
            if member.request is not request:
                continue
            if member in answered:
                self._confirm(member)
            else:
                self._membership.set_kind(member, "pull")
        if self._folder and self._step % self._folder.every == 0:
            self._save_if_possible()

    def _all_received(self, senders: list[Member]) -> bool:
        """If not, those who are still there are told to send again."""
        requests = [member.request for member in senders]
        reports = self._control.reports(f"receive step {self._step}")
        trouble = next(filter(None, (report["trouble"] for report in reports.values())), None)
        if trouble:
            logger.warning("%s takes back step %d: %s", self._name, self._step, trouble)
            for member, request in zip(senders, requests, strict=True):
                if member.request is request:
                    self._control.revoke(member, "the step is being repeated")
                    self._control.answer(member, "again")
        return not trouble

    def _confirm(self, member: Member) -> None:
        self._control.answer(member, "done", step=self._step, applied=member.applied)

    # ---- Checkpoints ----

    def _save_if_possible(self) -> None:
        """A full disk should not cost what has been trained since the last checkpoint."""
        if error := self._try_to_save():
            logger.error("%s goes on without a checkpoint: %s", self._name, error)

    def _save(self) -> None:
        if error := self._try_to_save():
            raise error

    def _try_to_save(self) -> rt.TransportError | None:
        if not self._folder or self._model is None or self._saved_step == self._step:
            return None
        self._applied |= {it.name: it.applied for it in self._membership.members.values()}
        try:
            draft = self._folder.begin(self._step)
            self._control.order("save", draft=draft, step=self._step, local_steps=self._applied)
            reports = self._control.reports(f"save step {self._step}")
            for report in reports.values():
                if report["trouble"]:
                    raise CheckpointError(report["trouble"])
            self._folder.publish(draft, self._step)
        except CheckpointError as error:
            self._folder.sweep()
            return error
        self._saved_step = self._step
        return None
