"""A server holds its share of the parameters, and does as the coordinator says."""

import contextlib
import os
import threading
from typing import Any

import rdma_transport as rt
from rdma_transport.ps import _messages, _native
from rdma_transport.ps._checkpoint_file import CheckpointError
from rdma_transport.ps._checkpoints import Folder
from rdma_transport.ps._checks import real, whole
from rdma_transport.ps._coordinator import Coordinator
from rdma_transport.ps._exchange import Exchange
from rdma_transport.ps._guests import GuestNames
from rdma_transport.ps._membership import MODES, Policy
from rdma_transport.ps._messages import Message, Pull, Push, logger
from rdma_transport.ps._optimizers import Optimizer, check_optimizer, describe_optimizer
from rdma_transport.ps._schema import Schema
from rdma_transport.ps._share import Share


class Server:
    """Every member of the job "ps" makes one, with the same arguments, and calls `serve`."""

    def __init__(
        self,
        endpoint: rt.Endpoint,
        optimizer: Optimizer,
        mode: str = "sync",
        *,
        staleness: int | None = None,
        min_workers: int | None = None,
        grace: float = 10.0,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int = 1000,
        checkpoint_keep: int = 2,
        clip_norm: float | None = None,
        listen: bool | str = False,
    ) -> None:
        _, workers = _messages.roles(endpoint, "ps", listens=listen is not False)
        check_optimizer(optimizer)
        self._endpoint = endpoint
        self._optimizer = optimizer
        most = len(workers) if listen is False else None
        self._policy = _read_policy(mode, staleness, min_workers, grace, clip_norm, most)
        every = whole("checkpoint_every", checkpoint_every, 1)
        keep = whole("checkpoint_keep", checkpoint_keep, 1)
        self._folder = None if checkpoint_dir is None else Folder(checkpoint_dir, every, keep)
        if not isinstance(listen, bool | str):
            raise rt.ConfigError(f'listen must be True, False or "host:port", not {listen!r:.80}')
        self._address = None
        if listen is not False:
            self._address = endpoint.listen(None if listen is True else listen)

    @property
    def address(self) -> str | None:
        """With `listen`, the first server's admits workers from outside. It is a credential."""
        return self._address

    def serve(self) -> None:
        """Returns when the workers have left. If one server fails, all raise."""
        _Session(self._endpoint, self._optimizer, self._policy, self._folder).run(self._address)


def _read_policy(
    mode: Any, staleness: Any, least: Any, grace: Any, clip: Any, workers: int | None
) -> Policy:
    if mode not in MODES:
        raise rt.ConfigError(f"mode must be one of {', '.join(MODES)}, not {mode!r:.80}")
    if (mode == "bounded") != (staleness is not None):
        raise rt.ConfigError('mode "bounded" needs a staleness, and no other mode takes one')
    if clip is not None and not real("clip_norm", clip):
        raise rt.ConfigError("clip_norm must be above 0; None turns clipping off")
    if least is not None and whole("min_workers", least, 1) > (workers or least):
        raise rt.ConfigError(f"min_workers is {least}, but the cluster has only {workers}")
    return Policy(
        mode,
        None if staleness is None else whole("staleness", staleness, 0),
        None if least is None else int(least),
        real("grace", grace),
        None if clip is None else float(clip),
    )


class _Session:
    """One call of `serve`."""

    _exchange: Exchange
    _job: int

    def __init__(
        self, endpoint: rt.Endpoint, optimizer: Optimizer, policy: Policy, folder: Folder | None
    ) -> None:
        self._endpoint = endpoint
        self._optimizer = optimizer
        self._policy = policy
        self._folder = folder
        self._scope = endpoint.scope(_messages.SCOPE)
        self._servers, _ = _messages.roles(endpoint, "ps", listens=True)
        self._index = self._servers.index(endpoint.name)
        self._order_step = _messages.new_number()
        self._orders = endpoint.completion_queue()
        self._quiet_wait = _messages.longest_quiet_wait(endpoint)
        self._guests = GuestNames(self._scope)
        self._lookups: _native.LookupService | None = None
        self._prepared_step = 0
        # The second ends what serves one share, which a later seed or checkpoint may replace.
        self._cleanup, self._of_share = contextlib.ExitStack(), contextlib.ExitStack()

    def run(self, address: str | None) -> None:
        settings = {
            **self._policy._asdict(),
            "optimizer": describe_optimizer(self._optimizer),
            "checkpoint_dir": "one" if self._folder else "none",
            "listen": address is not None,
        }
        hello = _messages.encode(
            {
                "kind": "hello",
                "order_step": self._order_step,
                "settings": settings,
                "address": address,
            }
        )
        self._scope.send("hello", hello, self._servers[0])
        with self._cleanup:
            if self._index == 0:
                coordinator = Coordinator(
                    self._endpoint, self._optimizer, self._policy, self._folder
                )
                thread = threading.Thread(
                    target=coordinator.run, name="rdma_transport.ps coordinator", daemon=True
                )
                thread.start()
                self._cleanup.callback(thread.join)
            self._cleanup.callback(self._guests.close)
            self._cleanup.callback(self._of_share.close)
            try:
                failure = self._obey()
            except BaseException as error:
                with contextlib.suppress(rt.TransportError):
                    self._report("failed", **_messages.describe_error(error, self._endpoint.name))
                raise
        if failure:
            raise _messages.error_of(failure)

    def _obey(self) -> Message | None:
        """Returns the failure that ended the job, if any."""
        # Once it has spoken, the coordinator keeps the time, and says what everyone waits for.
        order = self._next_order(patient=self._index == 0)
        while order["kind"] != "stop":
            getattr(self, f"_on_{order['kind']}")(order)
            order = self._next_order(patient=True)
        failure: Message | None = order["failure"]
        return failure

    def _next_order(self, patient: bool) -> Message:
        receive = self._scope.irecv("order", self._servers[0], step=self._order_step)
        try:
            if patient:
                self._orders.add(receive)
                while not _messages.ended_within(self._orders, self._quiet_wait):
                    pass
            return _messages.decode(receive)
        except BaseException:
            _messages.withdraw([receive])
            raise

    def _report(self, kind: str = "done", **fields: Any) -> None:
        message = _messages.encode({"kind": kind, **fields})
        self._scope.send("report", message, self._servers[0], step=self._order_step)

    def _hold(self, schema: Schema) -> None:
        self._of_share.close()
        clips = self._policy.clip_norm is not None
        share = Share(schema, self._index, len(self._servers), self._optimizer, clips)
        self._exchange = Exchange(self._scope, share)
        self._of_share.callback(self._exchange.lending.close)

    def _serve_lookups(self, step: int) -> None:
        """Starts to, or goes on with the values of this step."""
        tables = [table.rows for table in self._exchange.share.tables.values()]
        if tables and not self._lookups:
            self._lookups = _native.LookupService(
                self._endpoint, _messages.SCOPE, self._job, tables
            )
            thread = threading.Thread(
                target=self._lookups.serve, name="rdma_transport.ps lookups", daemon=True
            )
            thread.start()
            self._of_share.callback(setattr, self, "_lookups", None)
            self._of_share.callback(thread.join)
            self._of_share.callback(self._lookups.stop)
        if self._lookups:
            self._lookups.advance(step)

    def _pushes(self, packed: list[list[str]]) -> list[Push]:
        return [Push(self._guests[name], *it) for name, it in map(_messages.unpack, packed)]

    def _pulls(self, packed: list[list[str]]) -> list[Pull]:
        return [Pull(self._guests[name], *it) for name, it in map(_messages.unpack, packed)]

    # ---- Orders ----

    def _on_begin(self, order: Message) -> None:
        self._job = order["job"]
        logger.info("%s is serving", self._endpoint.name)

    def _on_waiting(self, order: Message) -> None:
        if self._index:
            name = self._endpoint.name
            logger.warning("%s has waited %.3g s: %s", name, order["seconds"], order["text"])

    def _on_expect(self, order: Message) -> None:
        self._guests.expect(order["worker"], order["session"])

    def _on_forget(self, order: Message) -> None:
        self._guests.forget(order["worker"])

    def _on_seed(self, order: Message) -> None:
        self._hold(order["schema"])
        [push] = self._pushes([order["push"]])
        self._serve_lookups(0)
        self._report(trouble=self._exchange.seed(push.worker, push.ticket))

    def _on_lend(self, order: Message) -> None:
        self._exchange.lending.lend_rest(self._pulls(order["pulls"]))

    def _on_prepare(self, order: Message) -> None:
        self._prepared_step = order["step"]
        pushes, pulls = self._pushes(order["pushes"]), self._pulls(order["pulls"])
        trouble = self._exchange.prepare(pushes, pulls, order["step"])
        clips = self._policy.clip_norm is not None and not trouble
        self._report(trouble=trouble, squares=self._exchange.sum_of_squares() if clips else 0)

    def _on_commit(self, order: Message) -> None:
        self._exchange.commit(order["scale"], order["forget_before"])
        self._serve_lookups(self._prepared_step + 1)

    def _on_undo(self, order: Message) -> None:
        self._exchange.undo()

    def _on_probe(self, order: Message) -> None:
        assert self._folder
        self._folder.probe(order["draft"], self._endpoint.name)
        self._report()

    def _on_load(self, order: Message) -> None:
        assert self._folder
        checkpoint = self._folder.open(order["checkpoint"])
        if not order.get("over_seed"):
            self._hold(checkpoint.schema)
        checkpoint.restore(self._exchange.share)
        self._serve_lookups(checkpoint.step)
        self._report()

    def _on_save(self, order: Message) -> None:
        assert self._folder
        whole_job = {
            "step": order["step"],
            "local_steps": order["local_steps"],
            "parts": len(self._servers),
        }
        try:
            unsound = self._folder.write(
                order["draft"], self._index, whole_job, self._exchange.share
            )
        except CheckpointError as error:
            self._report(trouble=str(error))
        else:
            self._report(trouble=None, not_finite=unsound[:1])
